"""The Python values that numpy's and pandas' stand for.

Their scalars look like Python's, but add up differently: two numpy booleans make True, and 8-bit integers
wrap around. So keys, the built-in reducers and the writers all convert them first. Types are recognised by
the name of their module, and so neither library is ever imported here.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import cache
from typing import Any


def is_foreign(kind: type) -> bool:
    """Whether this is one of numpy's or pandas' types."""
    return (module := kind.__module__) != "builtins" and str(module).partition(".")[0] in ("numpy", "pandas")


@cache
def number_type(kind: type) -> type | None:
    """For a numpy number or boolean, the Python type that holds the same value."""
    names = {base.__name__ for base in kind.__mro__} if is_foreign(kind) else set()
    if "timedelta64" in names:  # To numpy, this is an integer.
        return None
    python_types = {
        "bool": bool,
        "bool_": bool,
        "integer": int,
        "floating": float,
        "complexfloating": complex,
    }
    return next((python for name, python in python_types.items() if name in names), None)


def plain(value: Any) -> Any:
    """The Python value for a numpy or pandas scalar. Anything else comes back as it is.

    So does a time with nanoseconds, which no Python type holds, and pandas' subclasses of Python's times.
    """
    kind: type = type(value)
    if not is_foreign(kind):
        return value
    if python := number_type(kind):
        return python(value)
    if kind.__name__ in ("NAType", "NaTType", "MaskedConstant"):
        return None
    if kind.__name__ in ("datetime64", "timedelta64"):
        coarse, nanoseconds = split_nanoseconds(value)
        return value if nanoseconds else coarse
    return value.item() if kind.__name__ in ("str_", "bytes_") else value


def plain_column(values: Sequence[Any], kinds: set[type]) -> Sequence[Any]:
    """`plain` for each value, given the set of their types."""
    if not any(map(is_foreign, kinds)):
        return values
    converters = set(map(number_type, kinds))
    return list(map((converters.pop() if len(converters) == 1 else None) or plain, values))


def split_nanoseconds(value: Any) -> tuple[Any, int]:
    """A numpy or pandas time as Python's own, and the nanoseconds that are left over."""
    if isinstance(value, datetime):
        return value.to_pydatetime(warn=False), value.nanosecond  # type: ignore[attr-defined]
    if isinstance(value, timedelta):
        rest = value.nanoseconds  # type: ignore[attr-defined]
        return timedelta(value.days, value.seconds, value.microseconds), rest
    if type(item := value.item()) is not int:
        return item, 0
    # numpy gives a bare count where the unit is finer than Python's, or the year is beyond its range.
    coarse = value.astype(f"{value.dtype.char}8[us]")
    if value.dtype.str.endswith(("[Y]", "[M]")) or type(coarse.item()) is int:
        raise TypeError(f"Python has no time that equals {value!r}")
    return coarse.item(), int((value - coarse).astype("m8[ns]").astype("int64"))


def plain_data(value: Any) -> Any:
    """`plain` at every depth. An array becomes a list, a Series a dict, and a DataFrame a list of dicts."""
    kind = type(value)
    if isinstance(value, dict):
        return {plain(name): plain_data(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(plain_data, value))
    if not is_foreign(kind):
        return value
    if kind.__name__ == "DataFrame":
        return plain_data(value.to_dict("records"))
    if kind.__name__ == "Series":
        if not value.index.is_unique:
            raise TypeError("the labels of this Series repeat")
        return plain_data(dict(value.items()))
    if kind.__name__ in ("void", "record") and value.dtype.names:
        return {name: plain_data(value[name]) for name in value.dtype.names}
    if kind.__name__ == "ndarray" and value.dtype.kind in "biuf":
        return value.tolist()
    if kind.__name__ == "ndarray" and not value.ndim:
        return plain_data(value[()])
    return list(map(plain_data, value)) if getattr(value, "ndim", 0) else plain(value)
