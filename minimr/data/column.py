"""A column: one value for each of many records.

A column is a Python sequence, an Arrow array, or a `Composite` of other columns. It is an array only where that
loses nothing, so the form of a column never changes a result, only how fast it comes. These functions take any form.

>>> column = concat([Pickles.of([[1], [2]]), [{"a": 3}]])
>>> values_of(take(column, [2, 0]))
[{'a': 3}, [1]]
"""

import pickle
from array import array
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import itemgetter
from types import ModuleType
from typing import Any, TypeVar

from minimr.data.blobs import dumps
from minimr.data.columns import Alike
from minimr.keys import descending

Column = Any
Positions = Sequence[int]
Self = TypeVar("Self", bound="Composite")

FEWEST_IN_ARRAY = 8  # For fewer values, a call into Arrow costs more than it saves.
_SEQUENCES = (list, tuple, range, memoryview, array)


class Composite:
    """Values that are each made of the items at one position of the `parts`, such as tuples."""

    def __init__(self, parts: Sequence[Column], size: int) -> None:
        self.parts = parts
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __bool__(self) -> bool:
        return True

    def records(self) -> Sequence[Any]:
        """Its values, as Python objects."""
        raise NotImplementedError

    @property
    def shape(self) -> tuple[Any, ...]:
        """Equal for two columns whose parts mean the same."""
        return type(self), len(self.parts)

    def like(self: Self, parts: Sequence[Column], size: int) -> Self:
        return type(self)(parts, size)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(map(compacted, self.parts)), self.size)


class Pickles(Composite):
    """Any objects, each as its pickle. That is their size, and a copy of them for whoever asks."""

    @classmethod
    def of(cls, values: Sequence[Any]) -> "Pickles":
        return cls(
            [[bytes(value) if type(value) is Frozen else dumps(value) for value in values]], len(values)
        )

    def records(self) -> Sequence[Any]:
        return list(map(pickle.loads, values_of(self.parts[0])))


class Frozen(bytes):
    """A value that has been pickled already, on its way into `Pickles`."""

    __slots__ = ()


class Descending(Composite):
    """Keys that sort in the opposite order to those of its part."""

    def records(self) -> Sequence[Any]:
        return list(map(descending, values_of(self.parts[0])))


def is_array(column: Column) -> bool:
    return not isinstance(column, (*_SEQUENCES, Composite))


def is_flat(column: Column) -> bool:
    """Whether its values are not made anew, as lists or dicts, for each reader."""
    return not isinstance(column, Composite) and not (is_array(column) and column.type.num_fields)


def arrow_kernels() -> ModuleType:
    """Imported only once there is an array, since that takes a worker 0.15 s and 40 MB."""
    from minimr.data.kernels import arrow

    return arrow


def leaves(column: Column) -> Iterator[Column]:
    """The sequences and arrays that it is made of."""
    if isinstance(column, Composite):
        yield from chain.from_iterable(map(leaves, column.parts))
    else:
        yield column


def has_arrays(column: Column) -> bool:
    return any(map(is_array, leaves(column)))


def values_of(column: Column) -> Sequence[Any]:
    """As Python objects."""
    if isinstance(column, _SEQUENCES):
        return column
    values: Sequence[Any] = (
        column.records() if isinstance(column, Composite) else arrow_kernels().values_of(column)
    )
    return values


def value_at(column: Column, position: int) -> Any:
    return values_of(take(column, range(position, position + 1)))[0]


def take(column: Column, positions: Positions) -> Column:
    """The values at these positions."""
    if isinstance(column, Composite):
        return column.like([take(part, positions) for part in column.parts], len(positions))
    if type(positions) is range and positions.step == 1:
        part = column[positions.start : positions.stop]
        return Alike(part) if type(column) is Alike else part
    if is_array(column):
        return arrow_kernels().take(column, positions)
    return itemgetter(*positions)(column) if len(positions) > 1 else [column[at] for at in positions]


def concat(columns: Sequence[Column]) -> Column:
    """The values of each column in turn. Where they differ in type, the result is a Python list."""
    columns = [column for column in columns if len(column)] or columns[:1]
    if len(columns) == 1:
        return columns[0]
    shapes = {column.shape if isinstance(column, Composite) else None for column in columns}
    if len(shapes) == 1 and None not in shapes:
        parts = [concat(alike) for alike in zip(*(column.parts for column in columns))]
        return columns[0].like(parts, sum(map(len, columns)))
    if any(type(column) is Pickles for column in columns):
        return concat([own if type(own) is Pickles else Pickles.of(values_of(own)) for own in columns])
    if (
        shapes == {None}
        and any(map(is_array, columns))
        and (joined := arrow_kernels().concat(columns)) is not None
    ):
        return joined
    return list(chain.from_iterable(map(values_of, columns)))


def compacted(column: Column) -> Column:
    """Ready to be pickled. A slice of an array would bring the whole array along."""
    if isinstance(column, memoryview):
        return column.tolist()
    return arrow_kernels().compacted(column) if is_array(column) else column


def packed(numbers: Positions) -> "array[int]":
    """A copy that both kernels read without converting it."""
    return array("q", numbers.tobytes() if isinstance(numbers, memoryview) else numbers)
