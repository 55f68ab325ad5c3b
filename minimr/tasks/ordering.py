"""`order_by` and `sort_values` as keys to sort by."""

from collections.abc import Sequence
from typing import Any

from minimr.columns import Row
from minimr.errors import JobFailed, brief
from minimr.keys import Key, descending
from minimr.tasks.calls import Function


class OrderKey:
    def __init__(self, terms: Sequence[str]) -> None:
        self._terms: list[tuple[str, bool]] = []  # A column or tuple position, and whether it descends.
        for term in map(str.strip, terms):
            name, _, direction = term.rpartition(" ")
            directed = bool(name) and direction.lower() in ("asc", "desc")
            self._terms.append((name.strip(), direction.lower() == "desc") if directed else (term, False))

    def __call__(self, record: Any) -> Key:
        if len(self._terms) == 1:  # A bare key sorts and groups much faster than a tuple of one.
            name, down = self._terms[0]
            return descending(as_key(_field(record, name))) if down else as_key(_field(record, name))
        fields = [(as_key(_field(record, name)), down) for name, down in self._terms]
        return tuple([descending(field) if down else field for field, down in fields])


def as_key(value: Any) -> Key:
    """A list, such as a JSON array, cannot be a key but can be ordered like a tuple."""
    return tuple(map(as_key, value)) if isinstance(value, (list, tuple)) else value


def key_by(function: Function, value: Any) -> Key:
    return as_key(function(value))


def _field(record: Any, name: str) -> Any:
    if isinstance(record, dict):
        return record[name] if name in record else Row(record)[name]
    try:
        if not name.removeprefix("-").isdecimal():
            return getattr(record, name)
        return (record if isinstance(record, (tuple, list)) else (record,))[int(name)]
    except (AttributeError, IndexError):
        raise JobFailed(
            f"`order_by` names {name!r}, which the record {brief(record)} does not have. "
            "Order dicts by column, and tuples by position from 0."
        ) from None
