"""`order_by` and `sort_values` as keys to sort by."""

from collections.abc import Sequence
from typing import Any

from minimr.columns import Row
from minimr.errors import JobFailed, brief
from minimr.keys import Key, descending
from minimr.tasks.calls import Function


class OrderKey:
    def __init__(self, terms: Sequence[str]) -> None:
        self._terms = [_parsed(term.strip()) for term in terms]

    def __call__(self, record: Any) -> Key:
        key: tuple[Any, ...] = ()
        for name, position, down in self._terms:
            field = _field(record, name, position)
            if isinstance(field, (list, tuple)):
                field = as_key(field)
            key += descending(field) if down else (field,)
        # A bare key sorts and groups much faster than a tuple of one.
        return key if len(key) != 1 else key[0]


def _parsed(term: str) -> tuple[str, int | None, bool]:
    """A column's name, the tuple position that it may also mean, and whether it descends."""
    name, _, direction = term.rpartition(" ")
    if not name or direction.lower() not in ("asc", "desc"):
        name, direction = term, "asc"
    name = name.strip()
    return name, int(name) if name.removeprefix("-").isdecimal() else None, direction.lower() == "desc"


def as_key(value: Any) -> Key:
    """A list, such as a JSON array, cannot be a key but can be ordered like a tuple."""
    return tuple(map(as_key, value)) if isinstance(value, (list, tuple)) else value


def key_by(function: Function, value: Any) -> Key:
    return as_key(function(value))


def _field(record: Any, name: str, position: int | None) -> Any:
    if isinstance(record, dict):
        return record[name] if name in record else Row(record)[name]
    try:
        if position is None:
            return getattr(record, name)
        return (record if isinstance(record, (tuple, list)) else (record,))[position]
    except (AttributeError, IndexError):
        raise JobFailed(
            f"`order_by` names {name!r}, which the record {brief(record)} does not have. "
            "Order dicts by column, and tuples by position from 0."
        ) from None
