"""Key ranges of equal work, cut inside a key where the step allows it.

The planner searches for the smallest capacity at which filling ranges from left to right needs no more
ranges than there are reducers.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from heapq import nlargest
from itertools import accumulate

from minimr.keys import Key, rank
from minimr.plugins import Cut, Load, RangePlan

# Every piece repeats the copied side, so a key that is this small a share of a range stays whole.
_SMALLEST_CUT_SHARE = 0.02


class Auto:
    """Balances key ranges by work, cuts hot keys, and lets idle workers take over slow ranges."""

    name = "auto"
    ordered = True

    def plan(self, sizes: Iterable[tuple[Key, int]], reducers: int) -> RangePlan:
        return self.plan_loads([Load(key, size, single=True) for key, size in sizes], reducers, in_order=True)

    def plan_loads(self, loads: Sequence[Load], reducers: int, *, in_order: bool) -> RangePlan:
        loners = [] if in_order else _loners(loads, reducers)
        apart = set(loners)
        shared = [load for position, load in enumerate(loads) if position not in apart]
        ranges = RangePlan(_even_cuts(shared, reducers - len(loners)))
        return _with_own_reducers(ranges, [loads[position].key for position in loners], reducers)


def _loners(loads: Sequence[Load], reducers: int) -> list[int]:
    """Positions of the keys that cannot be cut and fill a reducer alone."""
    whole = (position for position, load in enumerate(loads) if load.single and load.rows < 2)
    rest = sum(load.work for load in loads)
    loners: list[int] = []
    for position in nlargest(reducers - 1, whole, key=lambda position: loads[position].work):
        if loads[position].work < rest / (reducers - len(loners)):
            break
        loners.append(position)
        rest -= loads[position].work
    return loners


def _with_own_reducers(ranges: RangePlan, keys: list[Key], reducers: int) -> RangePlan:
    """Lifts each of `keys` out of its range, for one of the last reducers."""
    ends = list(zip(ranges.cuts, ranges.owners))
    for own, key in enumerate(keys, reducers - len(keys)):
        ends += [(Cut(key, 0), ranges.reducer_for(key)), (Cut(key), own)]
    ends.sort(key=lambda end: (rank(end[0].key), end[0].row))
    return RangePlan([cut for cut, _ in ends], [*(owner for _, owner in ends), ranges.owners[-1]])


def _even_cuts(loads: Sequence[Load], ranges: int) -> list[Cut]:
    totals = [0.0, *accumulate(load.work for load in loads)]
    low, high = 0.0, totals[-1]
    best: list[Cut] = []
    for _ in range(40):
        if high - low <= high * 1e-5:
            break
        capacity = (low + high) / 2
        cuts = _fill(loads, totals, capacity, ranges)
        if cuts is None:
            low = capacity
        else:
            best, high = cuts, capacity
    return best


def _fill(loads: Sequence[Load], totals: list[float], capacity: float, ranges: int) -> list[Cut] | None:
    """Cuts that fill one range after the other, or None if that takes more than `ranges`."""
    cuts: list[Cut] = []
    position = row = 0
    while position < len(loads):
        if len(cuts) == ranges:
            return None
        start = (position, row)
        room = capacity
        if row:
            rest = loads[position].copied + _row_work(loads[position]) * (loads[position].rows - row)
            if rest <= room:
                position, row, room = position + 1, 0, room - rest
        if not row:
            reach = bisect_right(totals, totals[position] + room) - 1
            position, room = reach, room - (totals[reach] - totals[position])
        if position < len(loads):
            load = loads[position]
            forced = (position, row) == start
            if load.rows > 1 and load.work > capacity * _SMALLEST_CUT_SHARE:
                row += max(int((room - load.copied) / _row_work(load)), int(forced))
                if row >= load.rows:
                    position, row = position + 1, 0
            elif forced:
                position += 1
        cuts.append(
            Cut(loads[position].key, row, loads[position].side) if row else Cut(loads[position - 1].key)
        )
    return cuts[:-1]


def _row_work(load: Load) -> float:
    return (load.work - load.copied) / load.rows
