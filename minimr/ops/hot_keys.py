"""Giving a shuffle's keys to reducers, when a few keys may have most of the values.

A reducer must get a key whole. But if the values can be combined, a hot key is first cut into pieces, and a stage
of `CombineTask`s turns each piece into one state. The key's reducer then has only those few states to merge.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from minimr.data.column import Column, concat
from minimr.data.typed import memory_of, typed
from minimr.keys import Key, Rank, rank
from minimr.plan.hot_keys import HotKeys
from minimr.plan.pipeline import Records
from minimr.plan.shuffle import Shuffle
from minimr.plan.stages import Done, Planning, TaskSpec
from minimr.plugins import PAST_KEY, Cut, Load
from minimr.shuffle.aggregate import Aggregate
from minimr.shuffle.groups import Groups
from minimr.shuffle.reader import HIGHEST, LOWEST, KeyRange, Segment, SpilledGroup, bound_of
from minimr.shuffle.runs import RunWriter, SortedRun
from minimr.shuffle.slices import read_slices, rows_in
from minimr.task.context import TaskContext
from minimr.util.tags import tagged

# Combining a key in pieces takes a stage of its own, which pays only if the key is this share of a reducer.
_HOT_SHARE = 0.5
# With very many reducers, even a key of a few values is that. Combining it takes no time.
_LEAST_HOT_WORK = 100
# Every combining task opens every run, so there are no more of them than it takes to keep the workers even.
_COMBINES_PER_WORKER = 16


def plan_reducers(
    shuffle: Shuffle, maps: Done, aggregate: Aggregate | None, source: Any, line: str, in_order: bool = False
) -> Planning[Records]:
    """A pipeline with a copy of `source`, a `GroupSource`, for each reducer."""
    combined, hot_loads = None, []
    states: list[list[SortedRun]] = []
    shuffle.context.notes["reducer"] = aggregate.name if aggregate else "plain"
    aggregate = aggregate if aggregate and aggregate.merges else None
    shuffle.context.notes["needs_whole_keys"] = aggregate is None
    if shuffle.plans_by_load:
        # A cost is that of the reducer, which combining in pieces would not lower.
        loads = yield from shuffle.key_statistics(
            [maps], None, aggregate is not None and not shuffle.has_cost
        )
        least = max(_HOT_SHARE * sum(load.work for load in loads) / shuffle.reducers([maps]), _LEAST_HOT_WORK)
        hot_loads = [load for load in loads if load.rows > 1 and load.work > least]
        hot = HotKeys(maps.results, [load.key for load in sorted(hot_loads, key=lambda load: -load.work)])
        if aggregate and hot_loads:
            combined, states = yield from _combine(shuffle, hot_loads, maps, hot, aggregate)
        # What remains of a hot key is the small work of finishing it.
        rest = [
            load._replace(work=1 if load.rows > 1 and load.work > least else load.work, rows=0)
            for load in loads
        ]
        shares = shuffle.by_load(rest, [maps], in_order, cuttable=False)
    else:
        shares = yield from shuffle.share([maps], in_order, None, False)
        hot = HotKeys(maps.results, ())
    source = source._replace(watched=hot.watched)
    sources = []
    for planned in shares.key_ranges:
        # A hot key's states stand in place of its records.
        pieces = [piece for key_range in planned for piece in _pieces(key_range, hot_loads)]
        key_ranges = [piece if at is None else piece._replace(sides=[states[at]]) for piece, at in pieces]
        folded = frozenset(number for number, (_, at) in enumerate(pieces) if at is not None)
        sources.append(source._replace(key_ranges=key_ranges, folded=folded))
    needs = (*shares.needs, *(combined.stages if combined else ()))
    is_folded = bool(aggregate and aggregate.shrinks)
    pipeline = shuffle.reducing(
        shares._replace(needs=needs),
        sources,
        maps.size,
        line,
        lambda done: hot.describe(done, combined, is_folded),
    )
    return Records([pipeline])


def _combine(
    shuffle: Shuffle, loads: list[Load], maps: Done, hot: HotKeys, aggregate: Aggregate
) -> Planning[tuple[Done, list[list[SortedRun]]]]:
    """Also gives, for each hot key, the runs of the tasks that had a piece of it."""
    most = _COMBINES_PER_WORKER * shuffle.context.sizing.workers
    plan = shuffle.plan_loads(loads, min(shuffle.reducers([maps]), most), in_order=True, cut_sides=1)
    whole = KeyRange([maps.runs])
    pieces = [
        {at: piece for piece, at in _pieces(whole._replace(low=low, high=high), loads) if at is not None}
        for low, high in pairwise([None, *plan.cuts, None])
    ]
    tasks = [TaskSpec(CombineTask(list(own.values()), hot.watched, aggregate)) for own in pieces]
    done = yield from shuffle.context.run_tasks("combine", tasks, maps.stages)
    states: list[list[SortedRun]] = [[] for _ in loads]
    for number, result in done.numbered:
        for at in pieces[number]:
            states[at] += result.runs
    return done, states


def _pieces(whole: KeyRange, hot: Sequence[Load]) -> list[tuple[KeyRange, int | None]]:
    """The range cut before and after each of the ascending hot keys, and for a piece within one, its position."""
    low, high = bound_of(whole.low, LOWEST), bound_of(whole.high, HIGHEST)
    start = bisect_left(hot, low[0], key=_rank_of_load)
    stop = bisect_right(hot, high[0], start, key=_rank_of_load)
    edges = [None, *(Cut(load.key, row) for load in hot[start:stop] for row in (0, PAST_KEY)), None]
    pieces = []
    for number, (before, after) in enumerate(pairwise(edges)):
        before = before if bound_of(before, LOWEST) > low else whole.low
        after = after if bound_of(after, HIGHEST) < high else whole.high
        if bound_of(before, LOWEST) < bound_of(after, HIGHEST):
            pieces.append(
                (whole._replace(low=before, high=after), start + number // 2 if number % 2 else None)
            )
    return pieces


def _rank_of_load(load: Load) -> Rank:
    return rank(load.key)


@tagged("shuffle")
class CombineTask(NamedTuple):
    """Turns its pieces of hot keys into one state each, for the key's reducer to finish."""

    key_ranges: Sequence[KeyRange]
    watched: Sequence[Key]
    aggregate: Aggregate

    def run(self, context: TaskContext) -> None:
        result, aggregate = context.result, self.aggregate.in_task(context)
        for part in read_slices(self.key_ranges, self.watched, context):
            assert isinstance(part.data, SpilledGroup)
            context.enter("combine")
            state = typed(
                state_of_segments(part.data.sides[0], aggregate, aggregate.shrinks), context.uses_arrow
            )
            writer = RunWriter(context.file, context.budget.chunk, memory_of(state))
            writer.add(Groups([part.data.key()], [0, 1], state))
            result.runs.append(writer.finish())
            result.records_in += rows_in(part.data)
            result.keys = result.records_out = len(result.runs)


def state_of_segments(segments: Sequence[Segment], aggregate: Aggregate, are_states: bool) -> Column:
    """Combines a key's segments one at a time. States merge in pairs, so a growing one is copied little."""
    stack: list[Column] = []

    def merge_from(start: int) -> None:
        stack[start:] = [
            aggregate.merge_groups(Groups(groups.keys, [0, len(stack[start:])], concat(stack[start:])))
        ]

    for number, segment in enumerate(segments, 1):
        groups = segment.load()
        stack.append(aggregate.merge_groups(groups) if are_states else aggregate.fold_groups(groups))
        while number % 2 == 0:
            merge_from(-2)
            number //= 2
    merge_from(0)
    return stack[0]
