"""A key of a group's values, by which `sort_values` and `top` order them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from minimr.data.batch import Tuples, as_batch
from minimr.data.column import Column, values_of
from minimr.data.fields import Field, KeyFields, position_of
from minimr.task.context import TaskContext
from minimr.task.fields import FieldReader


class ValueKey:
    """A column, a position, a function, or a list of those. None is the value itself.

    >>> ValueKey(["n", len])({"n": 5})
    (5, 1)
    """

    def __init__(self, given: Field | Sequence[Field]) -> None:
        self.key = KeyFields.of(given)

    def __call__(self, value: Any) -> Any:
        parts = tuple([_field_of(value, field) for field in self.key.fields])
        return parts if self.key.as_tuple else parts[0]

    def reader(self, step: str, context: TaskContext) -> Callable[[Column], Column]:
        """Gives the keys of many values. In a task, a column's name is looked up as that of any other key."""
        names = [field for field in self.key.fields if not callable(field)]
        reader = FieldReader(names, step, context)

        def timed(function: Callable[[Any], Any], values: Sequence[Any]) -> list[Any]:
            meter = context.meter(step, "key", [function])
            meter.on_slow = lambda values, origin, seconds: context.slowest.add(context.origin, seconds)
            return meter.result(lambda values: [function(value) for value in values], values)

        def keys_of(values: Column) -> Column:
            columns = iter(reader.table(as_batch(values)).parts if names else ())
            parts = [
                timed(field, values_of(values)) if callable(field) else next(columns)
                for field in self.key.fields
            ]
            return Tuples(parts, len(values)) if self.key.as_tuple else parts[0]

        return keys_of if self.key.fields != (None,) else lambda values: values


def _field_of(value: Any, field: Field) -> Any:
    if field is None or callable(field):
        return value if field is None else field(value)
    if isinstance(value, Mapping):
        return value[field]
    return getattr(value, str(field)) if (position := position_of(field)) is None else value[position]
