"""Users' objects as bytes."""

import pickle
from collections.abc import Sequence
from typing import Any

from minimr.errors import JobFailed

_SEPARATOR = "\0"


def dumps(value: Any) -> bytes:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception:
        # Classes defined inside a function can only travel by value.
        import cloudpickle

        try:
            return bytes(cloudpickle.dumps(value, pickle.HIGHEST_PROTOCOL))
        except Exception as error:
            raise JobFailed(f"A record cannot be passed on, because it cannot be pickled: {error}") from None


def pack(column: Sequence[Any]) -> Any:
    """One string for a column of text, which is several times as fast to write and read as a list."""
    if column and type(column[0]) is str and set(map(type, column)) == {str}:
        text = _SEPARATOR.join(column)
        if text.count(_SEPARATOR) == len(column) - 1:
            return text
    return list(column)


def unpack(packed: Any) -> list[Any]:
    column: list[Any] = packed.split(_SEPARATOR) if type(packed) is str else packed
    return column
