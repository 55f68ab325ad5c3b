"""The built-in reducers `top`, `std` and `quantile`."""

from collections.abc import Sequence
from copy import copy
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import pairwise
from math import inf, isqrt, lcm, nan
from numbers import Rational
from typing import Any

from minimr.data import kernels
from minimr.data.batch import Tuples
from minimr.data.column import Column, Descending, arrow_kernels, has_arrays, take, values_of
from minimr.data.fields import Field, as_key, comparable
from minimr.data.scalars import plain, plain_column
from minimr.data.typed import typed_keys
from minimr.errors import brief
from minimr.keys import Rank, rank
from minimr.ops.group_values import from_segments, with_sorted_values
from minimr.ops.value_key import ValueKey
from minimr.shuffle.aggregate import Aggregate
from minimr.shuffle.groups import Groups
from minimr.shuffle.reader import Segment
from minimr.task.context import TaskContext
from minimr.util.tags import tagged

Ranked = list[tuple[Any, Any]]


@tagged("aggregate")
class Top(Aggregate):
    """A state is up to `k` pairs of a sort key and its value, the greatest first. Ties keep their order."""

    name = "top"

    def __init__(self, k: int, by: ValueKey) -> None:
        self.k = k
        self.by = by
        self.step = "top"

    def start(self) -> Ranked:
        return []

    def add(self, state: Ranked, value: Any) -> Ranked:
        pair = self.by(value), value
        is_out = len(state) == self.k and _rank_of(pair) <= _rank_of(state[-1])
        return state if is_out else self.merge(state, [pair])

    def merge(self, state: Ranked, other: Ranked) -> Ranked:
        return sorted(state + other, key=_rank_of, reverse=True)[: self.k]

    def finish(self, state: Ranked) -> list[Any]:
        return [value for _, value in state]

    def in_task(self, context: TaskContext) -> Aggregate:
        own = copy(self)
        own._keys_of, own._context = self.by.reader(self.step, context), context
        return own

    def fold_groups(self, groups: Groups) -> Column:
        return self._greatest(groups, self._keys_of(groups.values), groups.values)

    def merge_groups(self, groups: Groups) -> Column:
        if groups.are_single:
            return groups.values
        pairs, bounds = list[tuple[Any, Any]](), [0]
        for states in groups.tuples():
            for state in states:
                pairs += state
            bounds.append(len(pairs))
        return self._greatest(Groups(groups.keys, bounds, pairs), *zip(*pairs))

    def _greatest(self, groups: Groups, keys: Column, values: Column) -> list[Ranked]:
        """Sorts the values of all keys at once. Only those that are kept become Python objects."""
        arrow, numbers = self._context.uses_arrow, groups.group_numbers()
        descending = Descending([typed_keys(comparable(keys), arrow)], groups.rows)
        both = Tuples([arrow_kernels().integers(numbers) if arrow else numbers, descending], groups.rows)
        order, kept, bounds = kernels.group(both)[0], list[int](), [0]
        for start, stop in pairwise(groups.bounds):
            kept += order[start : min(start + self.k, stop)]
            bounds.append(len(kept))
        pairs = list(zip(values_of(take(keys, kept)), values_of(take(values, kept))))
        return [pairs[start:stop] for start, stop in pairwise(bounds)]

    _context: TaskContext
    _keys_of: Any


def _rank_of(pair: tuple[Any, Any]) -> Rank:
    return rank(as_key(pair[0]))


Moments = tuple[int, int, int, int]


@tagged("aggregate")
class Deviation(Aggregate):
    """The standard deviation of a sample. Nothing is rounded until the end, so no order of the values changes it.

    A state is `(count, scale, sum, sum of squares)`, of the values times a scale that makes them all integers.
    After a value that is not finite, the scale is 0.

    >>> std = Deviation()
    >>> state = std.merge(std.add(std.start(), 0.5), std.add(std.start(), 2))
    >>> state, std.finish(state)
    ((2, 2, 5, 17), 1.0606601717798212)
    """

    name = "std"
    minds_order = False

    def start(self) -> Moments:
        return 0, 1, 0, 0

    def add(self, state: Moments, value: Any) -> Moments:
        return self.merge(state, _moments([value]))

    def merge(self, state: Moments, other: Moments) -> Moments:
        if not (scale := lcm(state[1], other[1])):
            return state[0] + other[0], 0, 0, 0
        a, b = scale // state[1], scale // other[1]
        return state[0] + other[0], scale, a * state[2] + b * other[2], a * a * state[3] + b * b * other[3]

    def finish(self, state: Moments) -> float | None:
        count, scale, total, squares = state
        if count < 2 or not scale:
            return None if count < 2 else nan
        divisor = count * (count - 1)
        try:
            return isqrt((count * squares - total * total) * divisor << 200) / (divisor * scale << 100)
        except OverflowError:
            return inf

    def fold_groups(self, groups: Groups) -> Column:
        return self.for_each(groups, _moments)


def _moments(values: Sequence[Any]) -> Moments:
    scale = 1
    if (kinds := set(map(type, values))) != {int}:
        try:
            ratios = [value.as_integer_ratio() for value in plain_column(values, kinds)]
        except AttributeError:
            raise _no_number(next(v for v in values if not hasattr(plain(v), "as_integer_ratio"))) from None
        except (OverflowError, ValueError):
            return len(values), 0, 0, 0
        scale = lcm(*{denominator for _, denominator in ratios})
        values = [numerator * (scale // denominator) for numerator, denominator in ratios]
    return len(values), scale, sum(values), sum([value * value for value in values])


def _no_number(value: Any) -> TypeError:
    if value is None:
        return TypeError("a value is None, as an empty typed field is; filter it out, or use `aggregate`")
    return TypeError(f"{brief(value, 80)} is no number; convert it, or give its column a type under `types`")


@tagged("aggregate")
class Quantile(Aggregate):
    """Sorts all of a key's values, on disk if it must, and interpolates between the two around the quantile.

    Its only state is its result.
    """

    shrinks = merges = minds_order = False

    def __init__(self, q: float) -> None:
        self.q = q
        self.name = "median" if q == 0.5 else "quantile"

    def fold_groups(self, groups: Groups) -> Column:
        return self.for_each(with_sorted_values(groups, has_arrays(groups.values)), self._of_sorted)

    def fold_spilled(self, segments: Sequence[Segment], context: TaskContext) -> Column:
        values = from_segments(segments, True, context)
        try:
            return [self._of_sorted(values) if values else None]
        except (TypeError, ArithmeticError) as error:
            raise self.failure(values_of(segments[0].load().keys)[0], error) from None

    def finish_all(self, states: Column) -> Column:
        return states

    def _of_sorted(self, values: Sequence[Any]) -> Any:
        # Values are sorted by their kind first, so the ends show any that does not belong.
        first, last = plain(values[0]), plain(values[-1])
        for end in (first, last):
            if not isinstance(end, (Rational, float, Decimal, date, timedelta)):
                raise _no_number(end)
        if isinstance(first, (date, timedelta)) != isinstance(last, (date, timedelta)):
            raise _no_number(last)
        position, share = divmod((len(values) - 1) * self.q, 1)
        low, high = plain(values[int(position)]), plain(values[int(position) + bool(share)])
        if type(low) is date and type(high) is date:
            low, high = datetime.combine(low, time()), datetime.combine(high, time())
        if isinstance(low, (date, timedelta)):
            return low + (high - low) * share
        if isinstance(low, Decimal) and not isinstance(high, float):
            exact = (len(values) - 1) * Decimal(repr(self.q)) - int(position)
            return low + (high - low) * exact if share else low
        return float(low) if low == high else float(low) * (1 - share) + float(high) * share


def compared(value: Sequence[Field], reducer: Any) -> Sequence[Field]:
    """The fields of a record whose order matters to a reducer or a `ValueKey`, if a value is the fields `value`."""
    order = reducer.by if isinstance(reducer, Top) else reducer
    if isinstance(order, ValueKey):
        if tuple(value) == (None,):
            return order.key.fields
        return value if order.key.fields == (None,) else ()
    return value if isinstance(reducer, str) and reducer in ("min", "max") else ()
