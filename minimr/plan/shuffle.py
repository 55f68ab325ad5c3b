"""From the maps' runs to each reducer's share of them, by whichever route the partitioner allows."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from itertools import accumulate, groupby, pairwise, repeat
from math import sqrt
from typing import NamedTuple, cast

from minimr.data.blobs import dumps
from minimr.data.shipping import Shared
from minimr.keys import Key, rank
from minimr.plan.context import PlanContext
from minimr.plan.pipeline import Pipeline, SourceSpec
from minimr.plan.settings import Distribution
from minimr.plan.stages import Done, Planning, TaskSpec, planning_failure
from minimr.plugins import (
    PAST_KEY,
    Cut,
    Load,
    LoadPartitioner,
    RangePlan,
    check_plan,
    cost_of,
    name_of,
    preferred_workers,
)
from minimr.record import HotKey
from minimr.shuffle.key_statistics import KeyStatisticsTask, MapOutput, PlanTask, RouteTask, StoredPlan
from minimr.shuffle.reader import KeyRange
from minimr.shuffle.runs import Routing, SortedRun
from minimr.task.context import TaskResult
from minimr.task.task import Source

Sides = Sequence[Sequence[SortedRun]]

_LOADS_PER_REDUCER = 200
_MOST_LOADS = 50_000
# The indexes are fine enough if one chunk of each run together make this many loads, or 3% of a reducer's work.
_LOADS_IN_OPEN_CHUNKS = 6
_LEAST_STRIDE = 4
_KEYS_PER_TASK = 20_000


class Shares(NamedTuple):
    """What each reducer reads."""

    key_ranges: list[list[KeyRange]]  # By reducer.
    needs: tuple[int, ...]
    plan_bytes: int
    cut_keys: Sequence[Key] = ()
    weights: Sequence[float] | None = None
    divisible: bool = False
    workers: Sequence[int | None] = ()  # By reducer, if the plan prefers any.


class Shuffle:
    """One shuffle, from before its maps until its reducers are assigned."""

    def __init__(self, context: PlanContext, size: int, distribution: Distribution | None = None) -> None:
        """`size` is that of the maps' input."""
        self.context = context
        reducers, self._partitioning, _ = distribution or context.distribution
        self.partitioner = partitioner = self._partitioning.plugin
        self._reducers = reducers
        self.routing: Routing | None = None
        if not getattr(partitioner, "needs_sizes", True):
            count = reducers or context.sizing.reducers_for(size)
            # The workers have the partitioner from before planning, so a plan that refers to it needs a copy.
            with _partitioner_errors():
                plan = copy(partitioner).plan([], count)
                self._workers = preferred_workers(plan, partitioner, count)
            self.routing = Routing(check_plan(plan, partitioner, count), count, name_of(partitioner))

    def describe(self, what: str) -> str:
        return f"shuffle {what}, under {self._partitioning.name}"

    def reducing(
        self,
        shares: Shares,
        sources: Sequence[Source],
        size: int,
        line: str,
        hot_keys: Callable[[Done], list[HotKey]],
    ) -> Pipeline:
        """The reducers, given a source for each one's share. `hot_keys` is asked once they have run."""
        notes = self.context.notes
        weights, workers = shares.weights or repeat(1), shares.workers or repeat(None)
        specs = [
            SourceSpec(source, weight, prefers=worker)
            for source, weight, worker in zip(sources, weights, workers)
        ]
        notes.update({"plan_bytes": shares.plan_bytes, "reducers": len(specs)})
        afterwards = (lambda done: notes.update({"hot_keys": hot_keys(done)}),)
        return Pipeline(
            specs, size, (line,), (), "reduce", self.context.step, shares.needs, shares.divisible, afterwards
        )

    @property
    def plans_by_load(self) -> bool:
        return self.routing is None and hasattr(self.partitioner, "plan_loads")

    @property
    def has_cost(self) -> bool:
        return cost_of(self.partitioner) is not None

    def reducers(self, maps: Sequence[Done]) -> int:
        return self._reducers or self.context.sizing.reducers_for(sum(r.size for d in maps for r in d.runs))

    def share(
        self, maps: Sequence[Done], in_order: bool, how: str | None, cuttable: bool
    ) -> Planning[Shares]:
        """`maps` has one entry for each side."""
        if self.context.run.is_dry:
            return Shares([[]], (), 0)
        if self.routing:
            shares = _routed([done.runs for done in maps], self.routing.reducers, _stages(maps), self.routing)
            return shares._replace(workers=self._workers, weights=_routed_weights(maps, self.routing))
        if self.plans_by_load:
            return self.by_load(
                (yield from self.key_statistics(maps, how, cuttable)), maps, in_order, cuttable
            )
        return (yield from self._by_sizes(maps, in_order, cuttable))

    def key_statistics(self, maps: Sequence[Done], how: str | None, cuttable: bool) -> Planning[list[Load]]:
        sides, reducers = [done.runs for done in maps], self.reducers(maps)
        records = sum(run.rows for runs in sides for run in runs)
        if reducers == 1 or not records:
            return []
        # Each load holds a key, as an index entry does, so long keys leave room for fewer.
        entry = max(run.contents.memory / run.contents.chunks for runs in sides for run in runs)
        affordable = max(self.context.sizing.budget.indexes, 1_000_000) / entry
        loads = int(max(min(_LOADS_PER_REDUCER * reducers, _MOST_LOADS, affordable), 2 * reducers))
        stride = 1 if how or self.has_cost else _stride(sides[0], records / loads)
        # A sample still unpacks every key, which is about a tenth of the work of merging it.
        keys = records // min(stride, 10) if stride else sum(run.contents.chunks for run in sides[0])
        parts = min(self.context.sizing.workers, 1 + keys // _KEYS_PER_TASK)
        # A cost has no known scale, so each task goes by the work that it has seen, and makes more loads for that.
        least_work, loads = (0, min(loads, 4 * loads // parts + 1)) if self.has_cost else (records, loads)
        outputs = [_output(side, done.results, self.has_cost) for side, done in enumerate(maps)]
        whole = KeyRange([output.runs for output in outputs])
        task = KeyStatisticsTask(outputs, whole, how, cuttable, least_work, loads, stride, self.partitioner)
        tasks = [
            TaskSpec(task._replace(key_range=whole._replace(low=low, high=high)))
            for low, high in pairwise([None, *_rough_cuts(maps, parts), None])
        ]
        done = yield from self.context.run_tasks("plan", tasks, _stages(maps))
        return [load for result in done.results for load in result.value]

    def plan_loads(self, loads: Sequence[Load], reducers: int, in_order: bool, cut_sides: int) -> RangePlan:
        with _partitioner_errors():
            plan = cast(LoadPartitioner, self.partitioner).plan_loads(loads, reducers, in_order=in_order)
        check_plan(plan, self.partitioner, reducers, ranges=True, in_order=in_order, cut_sides=cut_sides)
        return plan

    def by_load(self, loads: Sequence[Load], maps: Sequence[Done], in_order: bool, cuttable: bool) -> Shares:
        if self.context.run.is_dry:
            return Shares([[]], (), 0)
        reducers = self.reducers(maps)
        plan = self.plan_loads(loads, reducers, in_order, len(maps) * cuttable)
        shares = _ranged(plan, [done.runs for done in maps], reducers, _stages(maps))
        with _partitioner_errors():
            workers = preferred_workers(plan, self.partitioner, reducers)
        # A key that cannot be cut sets the floor, so its reducer must start first.
        weights = [0.0] * reducers
        for load in loads:
            if load.single and load.rows < 2:
                reducer = plan.reducer_for(load.key)
                weights[reducer] = max(weights[reducer], load.work)
        mean = sum(load.work for load in loads) / reducers
        return shares._replace(
            weights=[max(weight, mean / 2) or 1 for weight in weights], divisible=True, workers=workers
        )

    def _by_sizes(self, maps: Sequence[Done], in_order: bool, cuttable: bool) -> Planning[Shares]:
        sides, reducers = [done.runs for done in maps], self.reducers(maps)
        before_combining = not getattr(self.partitioner, "after_combining", False)
        outputs = [
            _output(side, list(results), before_combining)._replace(worker=worker)
            for side, done in enumerate(maps)
            for worker, results in groupby(sorted((r for r in done.results if r.runs), key=_worker), _worker)
        ]
        task = PlanTask(outputs, len(maps), self.partitioner, reducers, in_order, len(maps) * cuttable)
        planning = yield from self.context.run_tasks("plan", [TaskSpec(task)], _stages(maps))
        planned: StoredPlan = planning.results[0].value
        if planned.ranges:
            return _ranged(planned.ranges, sides, reducers, _stages(maps))._replace(workers=planned.workers)
        inputs = [(side, result) for side, done in enumerate(maps) for result in done.results if result.runs]
        # Runs are routed where they were made, which is where a plan takes them to be.
        route = RouteTask([], planned._replace(workers=()), reducers, name_of(self.partitioner))
        tasks = [TaskSpec(route._replace(runs=own.runs), prefers=own.worker) for _, own in inputs]
        routed = yield from self.context.run_tasks("route", tasks, _stages(maps) + planning.stages)
        sides = [[] for _ in maps]
        for (side, _), result in zip(inputs, routed.results):
            sides[side] += result.runs
        return _routed(sides, reducers, routed.stages, None)._replace(
            plan_bytes=planned.size, workers=planned.workers
        )


def _worker(result: TaskResult) -> int:
    return result.worker


def _output(side: int, results: Sequence[TaskResult], before_combining: bool) -> MapOutput:
    return MapOutput(side, Shared(run for result in results for run in result.runs), before_combining)


def _stride(runs: Sequence[SortedRun], grain: float) -> int | None:
    """How many rows one may stand for, where a load has `grain` of them. None if the indexes are fine enough."""
    if sum(run.rows / run.contents.chunks for run in runs) <= _LOADS_IN_OPEN_CHUNKS * grain:
        return None
    # The runs' errors are independent, so together they grow with the root of their number.
    stride = int(grain / 2 / sqrt(len(runs)))
    return stride if stride >= _LEAST_STRIDE else 1


@contextmanager
def _partitioner_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise planning_failure(error, "in the partitioner") from error


def _stages(maps: Sequence[Done]) -> tuple[int, ...]:
    return Done.of(maps).stages


def _routed(sides: Sides, reducers: int, needs: tuple[int, ...], routing: Routing | None) -> Shares:
    key_ranges = [[KeyRange(sides, partition=reducer)] for reducer in range(reducers)]
    return Shares(key_ranges, needs, len(dumps(routing.plan)) if routing else 0)


def _routed_weights(maps: Sequence[Done], routing: Routing) -> list[float]:
    """Only the maps' heaviest keys are known here. The other records are taken to be spread evenly."""
    heavy = [entry for result in Done.of(maps).results for entry in result.heavy]
    weights = [1 + sum(run.rows for run in Done.of(maps).runs) / routing.reducers] * routing.reducers
    with _partitioner_errors():
        for key, records in heavy:
            if (reducer := routing.plan.reducer_for(key)) in range(routing.reducers):
                weights[int(reducer)] += records
    return weights


def _ranged(plan: RangePlan, sides: Sides, reducers: int, needs: tuple[int, ...]) -> Shares:
    key_ranges: list[list[KeyRange]] = [[] for _ in range(reducers)]
    for owner, (low, high) in zip(plan.owners, pairwise([None, *plan.cuts, None])):
        key_ranges[owner].append(KeyRange(sides, low, high))
    return Shares(key_ranges, needs, len(dumps(plan)), cut_keys(plan))


def cut_keys(plan: RangePlan) -> list[Key]:
    return [cut.key for cut in plan.cuts if 0 < cut.row < PAST_KEY]


def _rough_cuts(maps: Sequence[Done], parts: int) -> list[Cut]:
    samples = [sample for done in maps for result in done.results for sample in result.key_sample]
    if not samples:
        return []
    samples.sort(key=lambda sample: rank(sample[0]))
    totals = list(accumulate(rows for _, rows in samples))
    keys = [samples[bisect_left(totals, totals[-1] * part / parts)][0] for part in range(1, parts)]
    return [Cut(key) for key in {rank(key): key for key in keys}.values()]
