"""Putting Python's values into the form of column that suits them, and measuring columns.

    values of one plain type, or None    an Arrow array, if the task uses Arrow
    other values that cannot change      the list itself
    tuples of one length                 `Tuples`, with a column for each position
    dicts with the same keys             `Columns`, with a column for each key
    anything else                        `Pickles`

>>> column = typed([(1, [2]), (3, [])], arrow=False)
>>> type(column).__name__, column.parts[0], type(column.parts[1]).__name__
('Tuples', [1, 3], 'Pickles')
"""

from collections.abc import Sequence
from itertools import chain
from operator import length_hint
from sys import getsizeof
from typing import Any

from minimr.data.batch import Rows, Tuples, as_table, as_tuples, python_values
from minimr.data.column import (
    FEWEST_IN_ARRAY,
    Column,
    Composite,
    Descending,
    Pickles,
    arrow_kernels,
    is_array,
    values_of,
)
from minimr.data.columns import Alike, kinds_of
from minimr.data.copying import ATOMS, FIXED_SIZE, FIXED_SIZE_TYPES, detach, has_fixed_size
from minimr.keys import SIMPLE_TYPES, are_made_of, checked_key

_DEEPEST = 3  # Levels of tuples and dicts that become columns.
_PICKLE_GROWTH = 6  # Objects take several times as much room as their pickle.


def typed(column: Column, arrow: bool, depth: int = _DEEPEST) -> Column:
    """The same values, in a column that shares nothing mutable with anyone."""
    if isinstance(column, Rows):
        return typed(column.parts[0], arrow, depth)
    if isinstance(column, Pickles):
        return column
    if isinstance(column, Composite):
        return column.like([typed(part, arrow, depth) for part in column.parts], len(column))
    if is_array(column):
        return column
    kinds: set[type] = {int} if type(column) is range else kinds_of(column)
    if kinds <= ATOMS:
        return _as_array(column, kinds, arrow)
    if depth and (split := as_tuples(column, kinds) or as_table(column, kinds)):
        return typed(split, arrow, depth - 1)
    if all(kind in ATOMS or has_fixed_size(kind) for kind in kinds):
        return column
    return Pickles.of(column)


def with_arrays(column: Column) -> Column:
    """With arrays for those of its columns that are known to have one type. They are pickled much faster."""
    if isinstance(column, Composite):
        return column.like(list(map(with_arrays, column.parts)), len(column))
    return _as_array(column, kinds_of(column), True) if type(column) is Alike else column


def _as_array(values: Sequence[Any], kinds: set[type], arrow: bool) -> Column:
    array = arrow_kernels().from_values(values, kinds) if arrow and len(values) >= FEWEST_IN_ARRAY else None
    return values if array is None else array


def typed_keys(keys: Column, arrow: bool) -> Column:
    """As `typed`, with Python's values for numpy's. Raises `JobFailed` for what cannot be a key."""
    if isinstance(keys, Rows):
        return typed_keys(keys.parts[0], arrow)
    if isinstance(keys, (Tuples, Descending)):
        return keys.like([typed_keys(part, arrow) for part in keys.parts], len(keys))
    if is_array(keys) and arrow and arrow_kernels().is_key(keys):
        return keys
    values = python_values(keys, "key", None)
    kinds = kinds_of(values)
    if split := as_tuples(values, kinds):
        return typed_keys(split, arrow)
    if not (kinds <= SIMPLE_TYPES or are_made_of(values, SIMPLE_TYPES)):
        values = list(map(checked_key, values))
        kinds = kinds_of(values)
    return _as_array(values, kinds, arrow)


def memory_of(column: Column) -> int:
    """Roughly the bytes that its values take as Python objects. In any other form they take less."""
    if isinstance(column, Pickles):
        return 200 * len(column) + _PICKLE_GROWTH * sum(map(len, values_of(column.parts[0])))
    if isinstance(column, Composite):
        return (40 + 8 * len(column.parts)) * len(column) + sum(map(memory_of, column.parts))
    if is_array(column):
        return int(arrow_kernels().memory_of(column))
    kinds = kinds_of(column)
    if kinds <= FIXED_SIZE_TYPES:
        return FIXED_SIZE * len(column)
    if kinds == {str}:
        return "".join(column).__sizeof__() + 65 * len(column)
    if kinds == {tuple}:
        return 64 * len(column) + memory_of(list(chain.from_iterable(column)))
    if kinds <= ATOMS:
        return sum(map(getsizeof, column)) + 16 * len(column)
    return sum(detach(value)[1] for value in column)


def largest_of(column: Column) -> int:
    """Roughly the bytes of its largest value."""
    if not len(column):
        return 0
    if isinstance(column, Composite):
        growth = _PICKLE_GROWTH if isinstance(column, Pickles) else 1
        return 40 + growth * sum(map(largest_of, column.parts))
    if not is_array(column):
        return 50 + max(map(length_hint, column))
    lengths = arrow_kernels().lengths(column)
    return 50 + lengths[1] if lengths else memory_of(column) // len(column)
