"""`types` and `missing`, applied to a column at a time."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date
from decimal import Decimal
from typing import Any

from minimr.columns import find_column
from minimr.errors import brief
from minimr.formats.layout import Layout
from minimr.formats.spellings import (
    COMMA,
    DAY_FIRST,
    EITHER_MARK,
    EITHER_ORDER,
    MONTH_FIRST,
    POINT,
    parse_date,
    parse_number,
)

Faults = dict[int, str]  # By position, why a record cannot be read.

_MOST_KNOWN = 2000
_COMMAS = (COMMA, EITHER_MARK)  # Under these, Python would misread 1.234.
_PLAIN: dict[str, Callable[[str], Any]] = {
    "int": int,
    "float": float,
    "decimal": Decimal,
    "date": date.fromisoformat,
}


def without_missing(column: Sequence[Any], missing: frozenset[str]) -> Sequence[Any]:
    if missing.isdisjoint(column):
        return column
    return list(map(dict.fromkeys(missing).get, column, column))


class Converter:
    def __init__(self, name: str, layout: Layout) -> None:
        self._name = name
        self._kind = dict(layout.types)[name]
        self._missing = frozenset(layout.missing)
        self._nulls = self._missing | {""}
        self._declared = _declared(name, layout)
        self._spelling = self._declared or _spelling(name, layout)
        self._known: dict[str, Decimal | None] = {}

    def texts(self, column: Sequence[str], faults: Faults) -> Sequence[Any]:
        """A value that does not convert becomes None, and is noted in `faults`."""
        if self._kind == "str":
            return without_missing(column, self._nulls)
        if self._kind != "decimal":
            return self._parsed(column, faults)
        # A Decimal is slow to make, and many columns, such as rates, have few different ones.
        with suppress(KeyError):
            return list(map(self._known.__getitem__, column))
        own: Faults = {}
        values = self._parsed(column, own)
        if not own and len(self._known) < _MOST_KNOWN and max(map(len, column)) < 50:
            self._known.update(zip(column, values))
        faults.update(own | faults)
        return values

    def _parsed(self, column: Sequence[str], faults: Faults) -> Sequence[Any]:
        nulls = self._nulls
        if self._spelling not in _COMMAS or "." not in "".join(column):
            plain = _PLAIN[self._kind]
            if not self._missing or self._missing.isdisjoint(column):
                with suppress(ValueError, ArithmeticError):
                    return list(map(plain, column))
            with suppress(ValueError, ArithmeticError):
                if self._spelling == COMMA:
                    return [None if text in nulls else plain(text.replace(",", ".")) for text in column]
                return [None if text in nulls else plain(text) for text in column]
        return [self._careful(text, position, faults) for position, text in enumerate(column)]

    def values(self, column: Sequence[Any], faults: Faults) -> Sequence[Any]:
        """For formats whose values have types of their own."""
        kinds = set(map(type, column))
        if kinds == {str}:
            return self.texts(column, faults)
        if not self._missing and {kind.__name__.lower() for kind in kinds} <= {self._kind, "nonetype"} - {
            "str"
        }:
            return column
        converted = []
        for position, value in enumerate(column):
            if isinstance(value, (list, dict, bytes)):
                faults.setdefault(position, self._cause(value, f"is not one {self._kind} value"))
                value = None
            elif isinstance(value, (int, float, Decimal)) and self._kind in ("int", "float", "decimal"):
                # A true number has no spelling to doubt.
                value = self._careful(str(value), position, faults, POINT)
            elif value is not None:
                value = self._careful(str(value), position, faults)
            converted.append(value)
        return converted

    def _careful(self, text: str, position: int, faults: Faults, spelling: str | None = None) -> Any:
        spelling = spelling or self._spelling
        if self._kind == "str":
            return None if text in self._nulls else text
        if text in self._nulls or text.strip() in self._nulls:
            return None
        if spelling not in _COMMAS or "." not in text:
            with suppress(ValueError, ArithmeticError):
                return _PLAIN[self._kind](text)
        try:
            if self._kind == "date":
                return parse_date(text.strip(), spelling, bool(self._declared))
            return parse_number(text.strip(), self._kind, spelling)
        except ValueError as error:
            faults.setdefault(position, self._cause(text, str(error)))
        except ArithmeticError:
            faults.setdefault(position, self._cause(text, "is out of range"))
        return None

    def _cause(self, value: Any, problem: str) -> str:
        return (
            f"In column {self._name!r}, {brief(value, 60)} {problem}. If it means no value, list it under "
            "`missing`; to parse it yourself, take the column out of `types`."
        )


def _choices(name: str, layout: Layout) -> tuple[str, ...]:
    is_date = dict(layout.types)[name] == "date"
    return (DAY_FIRST, MONTH_FIRST, EITHER_ORDER) if is_date else (POINT, COMMA, EITHER_MARK)


def _declared(name: str, layout: Layout) -> str | None:
    names = layout.columns or (name,)
    for column, spelling in reversed(layout.declared):
        if spelling in _choices(name, layout) and (
            column is None or find_column(column, names) == names.index(name)
        ):
            return spelling
    return None


def _spelling(name: str, layout: Layout) -> str | None:
    """The column's own. Failing that, other date columns settle an order, but other numbers only raise doubt."""
    types, proven = dict(layout.types), dict(layout.spellings)
    names, choices = tuple(proven), _choices(name, layout)
    spellings = {typed: proven[names[at]] for typed in types if (at := find_column(typed, names)) is not None}
    if spellings.get(name) in choices:
        return spellings[name]
    if types[name] != "date":
        return EITHER_MARK if has_decimal_commas(layout) else None
    others = {spellings.get(other) for other, kind in types.items() if kind == "date"} & set(choices)
    return others.pop() if len(others) == 1 else None


def has_decimal_commas(layout: Layout) -> bool:
    return any(spelling in _COMMAS for _, spelling in layout.spellings)
