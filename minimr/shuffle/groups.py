"""Values grouped by key. This is what a map sorts its output into, what a run holds, and what a reducer reads."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise
from types import ModuleType
from typing import Any, NamedTuple

from minimr.data import kernels
from minimr.data.column import (
    Column,
    Positions,
    arrow_kernels,
    concat,
    has_arrays,
    is_array,
    take,
    value_at,
    values_of,
)
from minimr.keys import Rank, rank


class Groups(NamedTuple):
    """Distinct ascending keys. The values of `keys[i]` are those from `bounds[i]` up to `bounds[i + 1]`.

    >>> groups = Groups.of(["b", "a", "b"], [1, 2, 3])
    >>> list(groups.keys), list(groups.bounds), list(groups.values), list(groups.tuples())
    (['a', 'b'], [0, 1, 3], [2, 1, 3], [(2,), (1, 3)])
    """

    keys: Column
    bounds: Positions
    values: Column
    weights: Column | None = None  # Where values have been combined: how many records each stands for.

    @classmethod
    def of(
        cls, keys: Column, values: Column, weights: Column | None = None, in_order: bool = True
    ) -> "Groups":
        """Sorts values that each come with their key. Those of one key keep their order."""
        order, bounds = kernels.group(keys, in_order)
        firsts = order if len(bounds) > len(order) else kernels.picked(order, bounds[:-1], keys)
        return cls(
            take(keys, firsts), bounds, take(values, order), None if weights is None else take(weights, order)
        )

    @classmethod
    def merged(cls, parts: Sequence["Groups"]) -> "Groups":
        """A key's values keep the order of the parts."""
        if len(parts) == 1:
            return parts[0]
        weights = None
        if any(part.weights is not None for part in parts):
            weights = concat([[1] * part.rows if part.weights is None else part.weights for part in parts])
        return cls.of(
            concat([part.row_keys() for part in parts]), concat([part.values for part in parts]), weights
        )

    @property
    def suited_kernels(self) -> ModuleType:
        return kernels.suited_to(self.keys, self.values)

    @property
    def rows(self) -> int:
        return self.bounds[-1]

    @property
    def are_single(self) -> bool:
        """Whether each key has one value."""
        return self.rows == len(self.keys)

    def with_one_each(self, values: Column) -> "Groups":
        """With one value in place of each key's, which stands for all their records."""
        weights = self.weights
        if not self.are_single:
            weights = arrow_kernels().integers(self.records()) if has_arrays(self.keys) else self.records()
        return Groups(self.keys, range(len(self.keys) + 1), values, weights)

    def sizes(self) -> Sequence[int]:
        own = self.suited_kernels
        sizes: Sequence[int] = own.sizes(self.bounds)
        return own.view(sizes) if is_array(sizes) else sizes

    def records(self) -> Sequence[int]:
        """For each key, before any combining."""
        return (
            self.sizes()
            if self.weights is None
            else kernels.totals(self.weights, self.bounds, self.suited_kernels)
        )

    def with_over(self, counts: Sequence[int], least: int) -> Positions:
        """The positions of the keys whose count is more than `least`."""
        return kernels.at_least(counts, least + 1, self.suited_kernels)

    def group_numbers(self) -> Positions:
        """For each value, the position of its key."""
        numbers: Positions = (
            range(self.rows) if self.are_single else self.suited_kernels.group_numbers(self.bounds)
        )
        return numbers

    def row_keys(self) -> Column:
        return take(self.keys, self.group_numbers())

    def tuples(self) -> Iterator[tuple[Any, ...]]:
        """Each key's values, as Python objects."""
        values = tuple(values_of(self.values))
        return (
            zip(values) if self.are_single else (values[start:stop] for start, stop in pairwise(self.bounds))
        )

    def between(self, start: int, stop: int) -> "Groups":
        """The keys at the positions from `start` up to `stop`."""
        if stop - start == len(self.keys):
            return self
        first, last = self.bounds[start], self.bounds[stop]
        is_single = last - first == stop - start
        own = self.bounds[start : stop + 1]
        bounds = range(len(own)) if is_single else self.suited_kernels.shifted(own, -first)
        return self._with_rows(take(self.keys, range(start, stop)), bounds, range(first, last))

    def only(self, positions: Positions) -> "Groups":
        """The keys at these ascending positions."""
        own = self.suited_kernels
        rows = own.members(self.bounds, positions)[0]
        return self._with_rows(take(self.keys, positions), own.bounds_of(self.bounds, positions), rows)

    def rows_of_one_key(self, start: int, stop: int) -> "Groups":
        return self._with_rows(self.keys, [0, stop - start], range(start, stop))

    def _with_rows(self, keys: Column, bounds: Positions, rows: Positions) -> "Groups":
        return Groups(
            keys, bounds, take(self.values, rows), None if self.weights is None else take(self.weights, rows)
        )

    def in_pieces(self, start: int, rows: int) -> Iterator[tuple[int, "Groups"]]:
        """From position `start` on, whole keys with about so many values at a time, each with their position."""
        while start < len(self.keys):
            stop = min(bisect_left(self.bounds, self.bounds[start] + rows, start), len(self.keys))
            yield start, self.between(start, stop)
            start = stop

    def position_of(self, ranked: Rank, after: bool = False) -> int:
        """Where this key is or would be; or with `after`, the position that follows it."""
        find = bisect_right if after else bisect_left
        return find(range(len(self.keys)), ranked, key=lambda position: rank(value_at(self.keys, position)))
