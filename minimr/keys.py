"""What may be a key, the one order of all keys, and a hash that every process agrees on.

`rank` turns a key into nested tuples of numbers, text and bytes that Python can always compare. Keys of
different kinds sort as `KINDS` lists them, and two keys are one exactly if their ranks are equal.

The engine groups keys in dicts, by Python's equality. Where that differs from `rank`, `dict_keys` first
replaces the key by one for which the two agree.
"""

import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import copy
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from itertools import chain, compress, repeat
from numbers import Complex, Integral, Rational
from operator import attrgetter, is_, ne
from typing import Any
from zlib import crc32

from minimr.data.columns import items_by_position
from minimr.data.scalars import is_foreign, plain, split_nanoseconds
from minimr.errors import JobFailed, brief

Key = Any
Rank = tuple[Any, ...]

KINDS = (
    "None", "number", "NaN", "text", "bytes", "date", "datetime", "datetime with zone", "time",
    "timedelta", "UUID", "Enum", "frozenset", "tuple", "dataclass", "Period", "Interval",
)  # fmt: skip
(
    _NONE, _NUMBER, _NAN, _TEXT, _BYTES, _DATE, _NAIVE, _AWARE, _TIME,
    _TIMEDELTA, _UUID, _ENUM, _FROZENSET, _TUPLE, _DATACLASS, _PERIOD, _INTERVAL,
) = range(len(KINDS))  # fmt: skip

_ORDERED_TYPES = frozenset({str, int, bool, bytes, date, type(None)})  # Where `<` works, it follows `rank`.
SIMPLE_TYPES = _ORDERED_TYPES | {float, Decimal}
_MICROSECOND = timedelta(microseconds=1)


class Null(Enum):
    """A key that sorts right after None, and equals nothing that a user can yield."""

    OTHER = 1


def rank(key: Key) -> Rank:
    """The key's place in the total order. Raises `JobFailed` for what cannot be a key."""
    kind = type(key)
    if kind is str:
        return (_TEXT, key)
    if kind is int:
        return (_NUMBER, key)
    if isinstance(key, tuple):
        return (_TUPLE, *map(rank, key))
    if key is None:
        return (_NONE,)
    if is_foreign(kind):
        return _rank_of_foreign(key)
    if isinstance(key, Decimal):
        return (_NAN,) if key.is_nan() else (_NUMBER, key)
    if isinstance(key, (float, Complex)):
        return _rank_of_number(key)
    if isinstance(key, str):
        return (_TEXT, str.__str__(key))
    if isinstance(key, bytes):
        return (_BYTES, bytes(key))
    if isinstance(key, (date, time, timedelta)):
        return _rank_of_time(key)
    return _rank_of_object(key)


def _rank_of_foreign(key: Any) -> Rank:
    try:
        if (python := plain(key)) is not key:
            return rank(python)
        if isinstance(key, (datetime, timedelta)) or type(key).__name__ in ("datetime64", "timedelta64"):
            coarse, nanoseconds = split_nanoseconds(key)
            return (*rank(coarse)[:2], nanoseconds)
        if type(key).__name__ == "Period":
            return (_PERIOD, key.freqstr, key.ordinal)
        if type(key).__name__ == "Interval":
            return (_INTERVAL, rank(key.left), rank(key.right), key.closed)
    except TypeError as error:
        raise JobFailed(f"A key cannot be used: {error}.") from None
    return _rank_of_object(key)


def _rank_of_number(number: Any) -> Rank:
    if number != number:
        return (_NAN,)
    if isinstance(number, float):
        return (_NUMBER, float(number))
    if isinstance(number, Rational):
        return (_NUMBER, int(number) if isinstance(number, Integral) else number)
    value = complex(number)
    return (_NUMBER, value.real, value.imag) if value.imag else (_NUMBER, value.real)


def _rank_of_time(key: date | time | timedelta) -> Rank:
    if isinstance(key, timedelta):
        return (_TIMEDELTA, key // _MICROSECOND, 0)
    if not isinstance(key, (datetime, time)):
        return (_DATE, key.toordinal())
    offset = key.utcoffset()
    clock = ((key.hour * 60 + key.minute) * 60 + key.second) * 10**6 + key.microsecond
    clock -= (offset or timedelta()) // _MICROSECOND
    if isinstance(key, time):
        return (_TIME, int(offset is not None), clock)
    moment = key.toordinal() * 86_400 * 10**6 + clock
    return (_NAIVE if offset is None else _AWARE, moment, 0)


def _rank_of_object(key: Any) -> Rank:
    kind = type(key)
    if isinstance(key, frozenset):
        return (_FROZENSET, *sorted(map(rank, key)))
    if key is Null.OTHER:
        return (_NONE, 1)
    if isinstance(key, Enum):
        names = kind._member_names_
        # A combination of flags is no member, and comes after them.
        position = names.index(key.name) if key.name in names else len(names) + key.value
        return (_ENUM, kind.__module__, kind.__qualname__, position)
    if "uuid" in sys.modules and isinstance(key, sys.modules["uuid"].UUID):
        return (_UUID, key.int)
    params = getattr(kind, "__dataclass_params__", None)
    if params and params.frozen and params.eq:
        import dataclasses

        fields = (getattr(key, field.name) for field in dataclasses.fields(key) if field.compare)
        return (_DATACLASS, kind.__module__, kind.__qualname__, *map(rank, fields))
    advice = {"list": "a tuple", "set": "a frozenset", "bytearray": "bytes"}.get(
        kind.__name__, "None, a number, text, bytes, a date, or a tuple or frozen dataclass of such values"
    )
    raise JobFailed(f"A key cannot be of type {kind.__name__}: {brief(key)}. Use {advice}.")


def needs_canonical_key(ranked: Rank) -> bool:
    """NaN != NaN, so a dict would split this key. So it would a time with nanoseconds, which has two types."""
    if ranked[0] == _NAN or (ranked[0] in (_NAIVE, _AWARE, _TIMEDELTA) and ranked[2]):
        return True
    return any(type(part) is tuple and needs_canonical_key(part) for part in ranked)


def canonical(key: Key) -> Key:
    """The key with Python's values for numpy's, and a fixed offset for a clock time that occurs twice.

    Python calls the two 01:30s of the night when clocks go back equal, though they are an hour apart.
    """
    if type(key) in SIMPLE_TYPES:
        return key
    key = plain(key)
    if isinstance(key, datetime):
        offset = key.utcoffset()
        if offset is None or offset == key.replace(fold=1 - key.fold).utcoffset():
            return key
        return key.astimezone(timezone(offset, key.tzname() or ""))
    if isinstance(key, (tuple, frozenset)):
        parts = list(map(canonical, key))
        if all(map(is_, parts, key)):
            return key
        return tuple.__new__(type(key), parts) if isinstance(key, tuple) else frozenset(parts)
    for name in getattr(type(key), "__dataclass_fields__", ()):
        if (part := canonical(own := getattr(key, name, None))) is not own:
            key = copy(key)
            object.__setattr__(key, name, part)
    return key


def compare_natively(keys: Sequence[Key]) -> bool:
    """Whether `<` on any two of these keys either agrees with `rank` or raises TypeError."""
    if by_position := items_by_position(keys):
        return all(map(compare_natively, by_position))
    all_kinds = set(map(type, keys))
    if not (kinds := all_kinds - _ORDERED_TYPES):
        return True
    tuples = {kind for kind in kinds if issubclass(kind, tuple) and kind.__lt__ is tuple.__lt__}
    if not kinds - tuples <= {float, Decimal, datetime}:
        return False
    if kinds - tuples and any(map(ne, keys, keys)):
        return False
    if datetime in kinds and any(map(getattr, keys, repeat("tzinfo"), repeat(None))):
        return False
    nested = keys if tuples == all_kinds else compress(keys, map(tuples.__contains__, map(type, keys)))
    return not tuples or compare_natively(list(chain.from_iterable(nested)))


def checked_key(key: Key) -> Key:
    """`canonical`, or else an error that says why this is no key."""
    rank(key)
    return canonical(key)


def are_made_of(keys: Sequence[Any], kinds: frozenset[type]) -> bool:
    """Whether each is of these kinds, an Enum, a datetime whose offset is fixed, or a tuple of such values."""
    for kind in set(map(type, keys)) - kinds:
        own = compress(keys, map(is_, map(type, keys), repeat(kind)))
        if issubclass(kind, tuple):
            is_plain = are_made_of(list(chain.from_iterable(own)), kinds)
        elif kind is datetime:
            is_plain = set(map(type, map(attrgetter("tzinfo"), own))) <= {type(None), timezone}
        else:
            is_plain = issubclass(kind, Enum) and getattr(kind, "_member_type_", None) in (object, int, str)
        if not is_plain:
            return False
    return True


def dict_keys(keys: Sequence[Key]) -> Sequence[Key]:
    """For canonical keys, ones that are equal in a dict exactly if they are one key."""
    if compare_natively(keys) or are_made_of(keys, _ORDERED_TYPES):
        return keys
    return [(Null.OTHER, ranked) if needs_canonical_key(ranked := rank(key)) else key for key in keys]


def sort_order(keys: Sequence[Key]) -> list[int]:
    """The positions of `keys` in key order. Equal keys keep their order."""
    if compare_natively(keys):
        with suppress(TypeError):
            return sorted(range(len(keys)), key=keys.__getitem__)
    return sorted(range(len(keys)), key=list(map(rank, keys)).__getitem__)


def sorted_keys(keys: Iterable[Key]) -> list[Key]:
    listed = list(keys)
    return [listed[position] for position in sort_order(listed)]


def descending(key: Key) -> tuple[Any, ...]:
    """A key that sorts in the opposite order. It never is the start of another, so more terms can follow."""
    if type(key) is int or (type(key) is float and key == key):
        return (-_NUMBER, -key, "")
    ranked = rank(key)
    if ranked[0] in (_FROZENSET, _TUPLE, _DATACLASS, _INTERVAL):
        return (*_inverted(ranked),)
    # Text as the end mark keeps the key simple, and is above a complex number's further part.
    return (*map(_inverted, ranked), "")


_INVERTED_UTF8 = bytes(max(0xFE - byte, 0) for byte in range(256))


def _inverted(part: Any) -> Key:
    # Each sequence gets an end mark above all its items, so that a prefix comes after what extends it.
    if type(part) is tuple:
        return (*map(_inverted, part), (1,))
    if type(part) is bytes:
        part = part.decode("latin-1")
    if type(part) is str:
        return part.encode("utf-8", "surrogatepass").translate(_INVERTED_UTF8) + b"\xff"
    return part.copy_negate() if isinstance(part, Decimal) else -part


def stable_hash(key: Key) -> int:
    """The same for equal keys, in every process and run."""
    if type(key) is str:
        return crc32(key.encode("utf-8", "surrogatepass"))
    return _hash_of_rank(rank(key), 0) if not isinstance(key, str) else stable_hash(str.__str__(key))


def stable_hashes(keys: Sequence[Key]) -> Iterable[int]:
    if set(map(type, keys)) == {str}:
        return map(crc32, map(str.encode, keys, repeat("utf-8"), repeat("surrogatepass")))
    return map(stable_hash, keys)


def _hash_of_rank(ranked: Rank, state: int) -> int:
    for part in ranked:
        if type(part) is tuple:
            state = _hash_of_rank(part, state)
        elif type(part) is str:
            state = crc32(part.encode("utf-8", "surrogatepass"), state)
        elif type(part) is bytes:
            state = crc32(part, state)
        else:
            # Python defines the hash of a number by its value alone, whatever its type or the process.
            state = crc32(b"%d" % hash(part), state)
    return state
