"""A join's rows as one object each: a string if all fields are text, else a tuple.

Sorting, shuffling and looking up rows cost about one cache miss for each object touched, so one string is
much cheaper than a string for each field.
"""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from minimr.shuffle.table import Column

_SEPARATOR = "\x1f"

PackedRow = str | tuple[Any, ...]


def pack_rows(columns: Sequence[Column], rows: int) -> Sequence[PackedRow]:
    if not columns:
        return [""] * rows
    if all(set(map(type, column)) == {str} and _SEPARATOR not in "".join(column) for column in columns):
        return list(map(_SEPARATOR.join, zip(*columns)))
    return list(zip(*columns))


def unpack_rows(rows: Sequence[Any], width: int) -> list[Column]:
    if not rows or not width:
        return [[] for _ in range(width)]
    try:
        fields = _SEPARATOR.join(rows).split(_SEPARATOR)
    except TypeError:
        rows = [row.split(_SEPARATOR) if type(row) is str else row for row in rows]
        return [list(map(itemgetter(position), rows)) for position in range(width)]
    return [fields[position::width] for position in range(width)]
