"""Fields: the ways to name a key or a value of a record."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from minimr.data.batch import Tuples, as_tuples
from minimr.data.column import Column, is_array, values_of
from minimr.data.columns import kinds_of
from minimr.keys import Key
from minimr.util.callables import function_name

Field = str | int | Callable[[Any], Any] | None  # None is the whole record.


def position_of(field: str | int) -> int | None:
    return int(field) if isinstance(field, int) or field.removeprefix("-").isdecimal() else None


class KeyFields(NamedTuple):
    """A key, or a value: one field, or a tuple of several."""

    fields: tuple[Field, ...]
    as_tuple: bool

    @classmethod
    def of(cls, given: Any) -> "KeyFields":
        return cls(tuple(given), True) if isinstance(given, (list, tuple)) else cls((given,), False)

    def combine(self, columns: Sequence[Column], size: int) -> Column:
        """Given a column for each field."""
        if not self.fields and not self.as_tuple:
            return [0] * size
        return Tuples(columns, size) if self.as_tuple else columns[0]

    @property
    def functions(self) -> list[Any]:
        return [field for field in self.fields if callable(field)]

    @property
    def names(self) -> frozenset[Any] | None:
        """The columns that it reads, or None for whole records."""
        return None if None in self.fields or self.functions else frozenset(self.fields)

    def __str__(self) -> str:
        return ", ".join(function_name(field) if callable(field) else str(field) for field in self.fields)


def as_key(value: Any) -> Key:
    """A list, such as a JSON array, cannot be a key but can be ordered like a tuple."""
    return tuple(map(as_key, value)) if isinstance(value, (list, tuple)) else value


def comparable(column: Column) -> Column:
    """`as_key` of each value."""
    if isinstance(column, Tuples):
        return column.like(list(map(comparable, column.parts)), len(column))
    if is_array(column) and not column.type.num_fields:
        return column
    values = values_of(column)
    if split := as_tuples(values, kinds := kinds_of(values)):
        return comparable(split)
    return list(map(as_key, values)) if any(issubclass(kind, (list, tuple)) for kind in kinds) else values
