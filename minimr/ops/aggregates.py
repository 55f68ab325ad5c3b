"""The built-in reducers. Each is an `Aggregate`, and hands whole columns to the kernels where those can take them."""

from collections.abc import Callable, Sequence
from datetime import datetime
from itertools import chain, repeat
from math import inf
from operator import is_, ne, truediv
from typing import Any

from minimr.data import kernels
from minimr.data.batch import Tuples
from minimr.data.column import (
    FEWEST_IN_ARRAY,
    Column,
    Composite,
    Positions,
    arrow_kernels,
    is_array,
    take,
    values_of,
)
from minimr.data.scalars import is_foreign, plain
from minimr.data.sums import Terms, partial_sum, rounded
from minimr.keys import canonical, rank
from minimr.ops.statistics import Deviation, Quantile
from minimr.shuffle.aggregate import Aggregate
from minimr.shuffle.groups import Groups
from minimr.util.tags import tagged


class FloatSums(Composite):
    """Partial sums of floats, each exactly the sum of two: its rounded value, and what the rounding has lost."""

    def records(self) -> Sequence[Any]:
        return [Terms(pair) if pair[1] else pair[0] for pair in zip(*map(values_of, self.parts))]


@tagged("aggregate")
def _arrow_sums(values: Column, bounds: Positions) -> Column | None:
    """Each group's partial sum; position by position for tuples. None unless Arrow can add them exactly."""
    if isinstance(values, Tuples):
        parts = [_arrow_sums(part, bounds) for part in values.parts]
        return None if any(part is None for part in parts) else Tuples(parts, len(bounds) - 1)
    arrays = values.parts if isinstance(values, FloatSums) else [values]
    if len(values) < FEWEST_IN_ARRAY or not all(map(is_array, arrays)):
        return None
    if (floats := arrow_kernels().float_totals(arrays, bounds)) is not None:
        return FloatSums(floats, len(bounds) - 1)
    return arrow_kernels().totals(values, bounds) if is_array(values) else None


@tagged("aggregate")
class Sum(Aggregate):
    """A state is a partial sum, which is itself something to add up; see `sums`."""

    name = "sum"
    minds_order = False

    def start(self) -> Any:
        return None

    def add(self, state: Any, value: Any) -> Any:
        return partial_sum([value] if state is None else [state, value])

    def merge(self, state: Any, other: Any) -> Any:
        return state if other is None else Sum.add(self, state, other)

    def finish(self, state: Any) -> Any:
        return rounded(state)

    def fold_groups(self, groups: Groups) -> Column:
        sums = _arrow_sums(groups.values, groups.bounds)
        return self.for_each(groups, partial_sum) if sums is None else sums

    def merge_groups(self, groups: Groups) -> Column:
        return groups.values if groups.are_single else Sum.fold_groups(self, groups)

    def finish_all(self, states: Column) -> Column:
        if isinstance(states, FloatSums):
            return states.parts[0]
        if isinstance(states, Tuples):
            return states.like([Sum.finish_all(self, part) for part in states.parts], len(states))
        if is_array(states) and str(states.type) == "int64":
            return states
        return list(map(rounded, values_of(states)))


@tagged("aggregate")
class Count(Sum):
    name = "count"

    def start(self) -> Any:
        return 0

    def add(self, state: Any, value: Any) -> Any:
        return state + 1

    def fold_groups(self, groups: Groups) -> Column:
        return groups.suited_kernels.sizes(groups.bounds)


@tagged("aggregate")
class Mean(Sum):
    """A state is `(partial sum, count)`, and so states add up position by position."""

    name = "mean"

    def add(self, state: Any, value: Any) -> Any:
        return super().add(state, (value, 1))

    def finish(self, state: Any) -> Any:
        return _divided(*rounded(state))

    def fold_groups(self, groups: Groups) -> Column:
        return Tuples(
            [super().fold_groups(groups), groups.suited_kernels.sizes(groups.bounds)], len(groups.keys)
        )

    def finish_all(self, states: Column) -> Column:
        sums = super().finish_all(states)
        if isinstance(sums, Tuples) and is_array(sums.parts[0]):
            return list(map(truediv, *map(values_of, sums.parts)))
        return [_divided(total, count) for total, count in values_of(sums)]


def _divided(total: Any, count: int) -> Any:
    return tuple(_divided(part, count) for part in total) if type(total) is tuple else total / count


@tagged("aggregate")
class Extreme(Aggregate):
    """A state is the least, or the greatest, value so far."""

    minds_order = False
    _NOTHING = object()

    def __init__(self, pick: Callable[..., Any]) -> None:
        self.name = pick.__name__
        self._pick = pick

    def start(self) -> Any:
        return self._NOTHING

    def add(self, state: Any, value: Any) -> Any:
        return self._pick_with_care([own for own in (state, value) if own is not self._NOTHING])

    def merge(self, state: Any, other: Any) -> Any:
        return self.add(state, other)

    def fold_groups(self, groups: Groups) -> Column:
        if (found := kernels.extremes(groups.values, groups.bounds, self._pick is max)) is not None:
            return take(groups.values, found)
        values = values_of(groups.values)
        needs_care = _holds_foreign(values) or _partly_ordered(values)
        return self.for_each(
            groups._replace(values=values), self._pick_with_care if needs_care else self._pick
        )

    def merge_groups(self, groups: Groups) -> Column:
        return groups.values if groups.are_single else self.fold_groups(groups)

    def finish_all(self, states: Column) -> Column:
        return states

    def _pick_with_care(self, values: Sequence[Any]) -> Any:
        values = list(map(_plain_parts, values))
        return self._pick(values, key=_comparable) if _partly_ordered(values) else self._pick(values)


def _holds_foreign(values: Sequence[Any]) -> bool:
    kinds = set(map(type, values))
    nested = chain.from_iterable(values) if kinds == {tuple} else ()
    return any(map(is_foreign, kinds.union(map(type, nested))))


def _plain_parts(value: Any) -> Any:
    return tuple(map(plain, value)) if type(value) is tuple else plain(value)


def _partly_ordered(values: Sequence[Any]) -> bool:
    """Whether NaNs, sets or time zones would make `min` depend on the order of the values."""
    kinds = set(map(type, values))
    if kinds <= {int, str}:
        return False
    if any(issubclass(kind, (set, frozenset)) for kind in kinds):
        return True
    if any(issubclass(kind, datetime) for kind in kinds) and any(getattr(v, "tzinfo", None) for v in values):
        return True
    # An array's comparison with itself is an array again, which is no NaN.
    if any(map(is_, map(ne, values, values), repeat(True))):
        return True
    if not any(issubclass(kind, (tuple, list)) for kind in kinds):
        return False
    return _partly_ordered(list(chain.from_iterable(v for v in values if isinstance(v, (tuple, list)))))


def _comparable(value: Any) -> Any:
    """Puts NaN above all numbers and sets in key order. What Python cannot compare, it still cannot."""
    if isinstance(value, (tuple, list)):
        return tuple(map(_comparable, value)), False
    if isinstance(value, (set, frozenset)):
        return list(rank(frozenset(value))), False
    if isinstance(value, datetime):
        return canonical(value), False
    return (inf, True) if (value != value) is True else (value, False)


@tagged("aggregate")
class Listing(Aggregate):
    name = "list"
    shrinks = False

    def start(self) -> Any:
        return []

    def add(self, state: Any, value: Any) -> Any:
        return self.merge(state, [value])

    def merge(self, state: Any, other: Any) -> Any:
        state += other
        return state

    def fold_groups(self, groups: Groups) -> Column:
        return list(map(list, groups.tuples()))


@tagged("aggregate")
class First(Aggregate):
    """A state is the first value so far."""

    name = "first"
    _NOTHING = object()

    def start(self) -> Any:
        return self._NOTHING

    def add(self, state: Any, value: Any) -> Any:
        return value if state is self._NOTHING else state

    def merge(self, state: Any, other: Any) -> Any:
        return self.add(state, other)

    def fold_groups(self, groups: Groups) -> Column:
        return take(groups.values, groups.bounds[:-1])

    merge_groups = fold_groups

    def finish_all(self, states: Column) -> Column:
        return states


@tagged("aggregate")
class Last(First):
    name = "last"

    def add(self, state: Any, value: Any) -> Any:
        return state if value is self._NOTHING else value

    def fold_groups(self, groups: Groups) -> Column:
        return take(groups.values, [bound - 1 for bound in groups.bounds[1:]])

    merge_groups = fold_groups


BUILT_IN: dict[str, Aggregate] = {
    aggregate.name: aggregate
    for aggregate in (
        Sum(),
        Count(),
        Extreme(min),
        Extreme(max),
        Mean(),
        Listing(),
        First(),
        Last(),
        Deviation(),
        Quantile(0.5),
    )
}
