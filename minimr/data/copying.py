"""Holding on to a value that a user's function has given: a copy that it cannot change later, and its size.

A value that cannot change needs no copy, and most are such.
"""

import pickle
from collections.abc import Collection
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from sys import getsizeof
from typing import Any

from minimr.data.blobs import dumps
from minimr.data.column import Frozen
from minimr.data.columns import Row
from minimr.data.scalars import number_type

FIXED_SIZE_TYPES = frozenset({int, float, bool, type(None), date, datetime, time, timedelta})
FIXED_SIZE = 40  # With the list slot that points to it.
ATOMS = FIXED_SIZE_TYPES | {str, bytes, Decimal}
_LONG_TEXT = 256  # A character takes one to four bytes, which is worth finding out only for so many.


@lru_cache(maxsize=256)
def has_fixed_size(kind: type) -> bool:
    """Whether values of this type are small and cannot be changed."""
    return kind in FIXED_SIZE_TYPES or number_type(kind) is not None or issubclass(kind, Enum)


def _immutable_size(fields: Collection[Any], depth: int = 3) -> int:
    """Roughly the bytes of a tuple of these fields; or 0 unless it is plain that none of them can be changed."""
    size = 0
    for field in fields:
        if type(field) is str:
            size += len(field)
        elif type(field) not in FIXED_SIZE_TYPES:
            if type(field) in ATOMS:
                size += field.__sizeof__()
            elif type(field) is tuple and depth and (inner := _immutable_size(field, depth - 1)):
                size += inner
            else:
                return 0
    if size >= _LONG_TEXT:
        size = max(size, sum(map(getsizeof, fields)))
    return size + 56 + 64 * len(fields)


def frozen(value: Any) -> tuple[Any, int]:
    """`value`, a copy of it, or else its pickle; and roughly the bytes that it takes in memory as an object."""
    kind: Any = type(value)
    if kind is dict or kind is Row:
        if size := _immutable_size(value.values()):
            return kind(value), size + 100
    elif kind is tuple or kind is list:
        if size := _immutable_size(value):
            return kind(value), size
    elif kind in ATOMS or has_fixed_size(kind):
        return value, getsizeof(value) + 16
    elif (
        isinstance(value, (tuple, frozenset))
        and not hasattr(value, "__dict__")
        and (size := _immutable_size(value))
    ):
        return value, size
    data = Frozen(dumps(value))
    # Arrays know their size; other objects take several times their pickle.
    return data, 200 + len(data) * (1 if hasattr(value, "nbytes") else 6)


def detach(value: Any) -> tuple[Any, int]:
    """`value` or a copy of it that nobody else can change, and roughly its bytes in memory."""
    copy, size = frozen(value)
    return pickle.loads(copy) if type(copy) is Frozen else copy, size
