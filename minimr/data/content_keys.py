"""Keys that stand for the content of records, which `distinct` and `sample` compare."""

from collections.abc import Callable, Iterator, Sequence
from copyreg import dispatch_table
from itertools import repeat
from operator import itemgetter, methodcaller
from typing import Any

from minimr.data.batch import Columns, Tuples
from minimr.data.blobs import dumps
from minimr.data.column import Column, arrow_kernels, is_array, values_of
from minimr.data.columns import kinds_of
from minimr.data.copying import FIXED_SIZE_TYPES
from minimr.data.scalars import is_foreign, plain_data
from minimr.errors import JobFailed
from minimr.keys import Key, rank

# Only shorter values stand for themselves, so that none is taken for the short form of a long one.
_SHORTENED = 80
_DIGITS = 64  # Of a SHA-256.


def content_key(value: Any, of_other: Callable[[Any], Key] | None = None) -> Key:
    """A key that is the same for equal records, also if those are dicts, lists or sets, and that is short.

    Any other object is left as it is, or passed to `of_other`.
    """
    kind: Any = type(value)
    if kind is int:
        return value
    if isinstance(value, (str, bytes, bytearray)):
        return _shortened(bytes(value) if isinstance(value, bytearray) else value)
    others = repeat(of_other)
    if isinstance(value, dict):
        are_texts = set(map(type, value)) == {str}
        names = sorted(value, key=None if are_texts else repr)
        first = _name_of_dict(names) if are_texts else content_key(names, of_other)
        return (first, *map(content_key, map(value.__getitem__, names), others))
    if isinstance(value, (tuple, list)):
        return ("list" if isinstance(value, list) else "tuple", *map(content_key, value, others))
    if isinstance(value, (set, frozenset)):
        return frozenset(map(content_key, value, others))
    if is_foreign(kind) and getattr(value, "ndim", False):
        return content_key(plain_data(value), of_other)
    if hasattr(kind, "__dataclass_fields__") and not kind.__dataclass_params__.frozen:
        fields = [getattr(value, name) for name in kind.__dataclass_fields__]
        return (kind.__qualname__, *map(content_key, fields, others))
    return of_other(value) if of_other else value


def any_content_key(record: Any) -> Key:
    """A `content_key` for any record that can be pickled."""
    try:
        return content_key(record, _state_key)
    except RecursionError:  # It holds itself.
        return _shortened(dumps(record))


def _state_key(value: Any) -> Key:
    """An object that is no key goes by what pickle would store of it.

    The pickle itself will not do: it depends on the order of sets, and on which equal parts are one object.
    """
    try:
        rank(value)
        return value
    except JobFailed:
        if callable(value) and hasattr(value, "__qualname__"):
            return value.__qualname__
    try:
        reduced = dispatch_table.get(type(value), methodcaller("__reduce_ex__", 4))(value)
    except TypeError:  # Only cloudpickle can take it.
        return type(value).__qualname__
    parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
    return content_key(parts, _state_key)


def _shortened(value: str | bytes) -> str | bytes:
    """A long value's start and its SHA-256, so that a document is not sorted and shuffled whole."""
    if len(value) < _SHORTENED:
        return value
    import hashlib

    if isinstance(value, bytes):
        return value[: _SHORTENED - _DIGITS] + hashlib.sha256(value).hexdigest().encode()
    return value[: _SHORTENED - _DIGITS] + hashlib.sha256(value.encode("utf-8", "surrogatepass")).hexdigest()


def content_keys(column: Column) -> Column:
    """`content_key` of each value of a `typed` column. Dicts and tuples need not be made for that."""
    if isinstance(column, Columns) and set(map(type, column.names)) == {str}:
        names, parts = zip(*sorted(zip(column.names, column.parts), key=itemgetter(0)))
        return Tuples([[_name_of_dict(names)] * len(column), *map(content_keys, parts)], len(column))
    if isinstance(column, Tuples):
        return Tuples([["tuple"] * len(column), *map(content_keys, column.parts)], len(column))
    arrow = is_array(column) and arrow_kernels()
    if arrow and arrow.is_key(column) and (arrow.lengths(column) or (0, 0))[1] < _SHORTENED:
        return column
    values = values_of(column)
    kinds = kinds_of(values)
    if kinds == {str}:
        return values if max(map(len, values)) < _SHORTENED else list(map(_shortened, values))
    return values if kinds <= FIXED_SIZE_TYPES else list(map(content_key, values))


def _name_of_dict(names: Sequence[str]) -> Key:
    return _shortened("dict" + repr(tuple(names)))
