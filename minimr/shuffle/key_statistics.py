"""Tasks between the maps and the reducers. They read the runs' keys, so that the master never has to.

Merging every key of every run is the exact way to know the work in a key range. Where that work is just the number
of records, a sample of each run tells it nearly as well, and often the runs' indexes alone do.
"""

import pickle
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from operator import add, attrgetter
from random import Random
from typing import NamedTuple

from minimr.data import kernels
from minimr.data.blobs import Blob, dumps
from minimr.data.column import Column, concat, packed, take, value_at, values_of
from minimr.data.kernels import python
from minimr.data.typed import memory_of
from minimr.errors import JobFailed
from minimr.keys import Key, Rank
from minimr.plugins import (
    KeyCounts,
    Load,
    Partitioner,
    RangePlan,
    check_plan,
    cost_of,
    is_ranges,
    preferred_workers,
    work_of,
)
from minimr.shuffle.groups import Groups
from minimr.shuffle.reader import HIGHEST, LOWEST, KeyRange, RunCursor, ShuffleReader, bound_of, windows
from minimr.shuffle.runs import ORDINARY_ROW, Chunk, Routing, RunWriter, SortedRun
from minimr.shuffle.sides import FILTERS, LEFT, RIGHT, rows_out
from minimr.task.context import TaskContext
from minimr.util.tags import tagged
from minimr.util.units import format_size


class MapOutput(NamedTuple):
    """Some maps' runs, whose keys are counted together."""

    side: int
    runs: Sequence[SortedRun]
    before_combining: bool = False  # Whether a key's records are wanted, and not just its shuffled values.
    worker: int = 0


class Tally(NamedTuple):
    """One slice's ascending keys. `shuffled` and `records` have a count for each `MapOutput` and key."""

    keys: Column
    shuffled: list[Sequence[int]]
    records: list[Sequence[int]]
    bulk: Sequence[float] = ()  # If any key has large values: each one's work beyond their number.


def _summed(counts: Sequence[Sequence[int]]) -> Sequence[int]:
    return counts[0] if len(counts) == 1 else list(map(sum, zip(*counts)))


class _Counted(NamedTuple):
    """Some keys of one run."""

    output: int
    keys: Column
    shuffled: Sequence[int]
    records: Sequence[int]
    excess: float


def tallies(
    outputs: Sequence[MapOutput], key_range: KeyRange, context: TaskContext, stride: int = 1
) -> Iterator[Tally]:
    """The keys between the range's cuts. With a `stride`, one row in so many is read, and stands for the others."""
    for window in windows(
        key_range._replace(sides=[own.runs for own in outputs]), context.reader, context.budget
    ):
        reader = ShuffleReader(window, context.reader, context.budget, keys_only=True)
        sampler = _RowSampler(stride)
        for low, high in reader.spans():
            found = []
            for number, cursors in enumerate(reader.sides):
                for cursor in cursors:
                    for chunk, groups in cursor.take(low, high):
                        keys, sizes = sampler.thin(cursor, chunk, groups)
                        has_more = outputs[number].before_combining and groups.weights is not None
                        found.append(
                            _Counted(
                                number, keys, sizes, groups.records() if has_more else sizes, _excess(chunk)
                            )
                        )
            if any(len(own.keys) for own in found):
                yield _tally(found, len(outputs))


def _tally(found: Sequence[_Counted], outputs: int) -> Tally:
    keys = concat([own.keys for own in found])
    order, bounds = kernels.group(keys)
    distinct, suited = take(keys, kernels.picked(order, bounds[:-1], keys)), kernels.suited_to(keys)

    def by_key(counts: Iterable[Sequence[int]]) -> Sequence[int]:
        numbers = array("q")
        for own in counts:
            numbers += packed(own)
        return kernels.totals(kernels.picked(memoryview(numbers), order, keys), bounds, suited)

    def of_output(number: int, counts: Callable[[_Counted], Sequence[int]]) -> Sequence[int]:
        return by_key(
            counts(own) if own.output == number else memoryview(bytes(8 * len(own.keys))) for own in found
        )

    shuffled = records = [of_output(number, attrgetter("shuffled")) for number in range(outputs)]
    if any(own.records is not own.shuffled for own in found):
        records = [of_output(number, attrgetter("records")) for number in range(outputs)]
    if not any(own.excess for own in found):
        return Tally(distinct, shuffled, records)
    excess_bytes = by_key([int(count * own.excess * ORDINARY_ROW) for count in own.shuffled] for own in found)
    return Tally(distinct, shuffled, records, [excess / ORDINARY_ROW for excess in excess_bytes])


def _excess(chunk: Chunk) -> float:
    """The work of each of the chunk's rows, beyond one."""
    return max(chunk.value_blob[1] / chunk.rows / ORDINARY_ROW - 1, 0)


class _RowSampler:
    """Takes rows at equal distances through each run, so that the rows before any key are known to one stride."""

    def __init__(self, stride: int) -> None:
        self._stride = stride
        self._rng = Random(0)
        self._next: dict[RunCursor, int] = {}  # How many rows of each run are still to be passed over.

    def thin(self, cursor: RunCursor, chunk: Chunk, groups: Groups) -> tuple[Column, Sequence[int]]:
        """Keys, of which one may come several times, and the rows that each stands for."""
        stride = int(self._stride / (1 + _excess(chunk)))
        if stride < 2 or chunk.keys == 1:
            return groups.keys, groups.sizes()
        if cursor not in self._next:
            # Runs often have the same keys, and would all err alike if they began alike.
            self._next[cursor] = self._rng.randrange(stride)
        first = self._next[cursor] % stride
        self._next[cursor] = (first - groups.rows) % stride
        positions = [bisect_right(groups.bounds, row) - 1 for row in range(first, groups.rows, stride)]
        return take(groups.keys, positions), [stride] * len(positions)


def _index_tallies(key_range: KeyRange, context: TaskContext) -> Iterator[Tally]:
    """Like `tallies` for one side, from the indexes alone: a chunk's work is put half on either of its ends."""
    for window in windows(key_range, context.reader, context.budget):
        low, high = bound_of(window.low, LOWEST), bound_of(window.high, HIGHEST)
        keys: dict[Rank, Key] = {}
        rows: Counter[Rank] = Counter()  # Known only where a key fills a chunk.
        bulk: dict[Rank, float] = {}
        for cursor in ShuffleReader(window, context.reader, context.budget, keys_only=True).sides[0]:
            for chunk, first, last in zip(cursor.chunks, cursor.firsts, cursor.lasts):
                known = chunk.rows if chunk.keys == 1 else 0
                half = (chunk.rows * (1 + _excess(chunk)) - known) / 2
                for ranked, end, own_rows in ((first, chunk.first, known), (last, chunk.last, 0)):
                    if low < (ranked, 1) < high:
                        keys.setdefault(ranked, end)
                        rows[ranked] += own_rows
                        bulk[ranked] = bulk.get(ranked, 0) + half
        if ranks := sorted(keys):
            counts: list[Sequence[int]] = [[rows[ranked] for ranked in ranks]]
            yield Tally(
                [keys[ranked] for ranked in ranks], counts, counts, [bulk[ranked] for ranked in ranks]
            )


@tagged("plan")
class KeyStatisticsTask(NamedTuple):
    """Sums up the work in a key range as a short list of loads: heavy keys singly, light ones in batches."""

    outputs: Sequence[MapOutput]  # One for each side.
    key_range: KeyRange
    how: str | None  # The kind of join, if it is one.
    cuttable: bool
    least_work: float  # Of the whole step, as far as it is known beforehand.
    loads: int  # About how many the whole step should come to.
    stride: int | None  # See `tallies`. None reads only the indexes.
    partitioner: Partitioner

    def run(self, context: TaskContext) -> None:
        context.enter("plan")
        loads: list[Load] = []
        seen, cost = 0.0, cost_of(self.partitioner)
        for tally in (
            tallies(self.outputs, self.key_range, context, self.stride)
            if self.stride
            else _index_tallies(self.key_range, context)
        ):
            rows = tally.shuffled
            usual = self._usual_work(tally, rows)
            work = work_of(cost, values_of(tally.keys), _summed(tally.records)) if cost else usual
            # Only counts come as a view of an Arrow array.
            totals = (kernels.suited_to(tally.keys) if type(work) is memoryview else python).running(work)
            seen += totals[-1]
            grain = max(seen, self.least_work) / self.loads
            start = 0
            while start < len(work):
                stop = bisect_right(totals, totals[start] + grain, start) - 1
                if stop > start + 1:
                    loads.append(Load(value_at(tally.keys, stop - 1), totals[stop] - totals[start]))
                else:
                    own_rows = [side[start] for side in rows]
                    loads.append(
                        self._single(value_at(tally.keys, start), own_rows, work[start], usual[start])
                    )
                start = max(stop, start + 1)
            context.result.keys += len(work)
        context.result.value = loads

    def _usual_work(self, tally: Tally, rows: list[Sequence[int]]) -> Sequence[float]:
        work: Sequence[float] = rows[0]
        if self.how:
            how = self.how
            work = kernels.suited_to(tally.keys).of_pairs(
                lambda left, right: left + right + rows_out(how, left, right), *rows
            )
        return list(map(add, work, tally.bulk)) if tally.bulk else work

    def _single(self, key: Key, rows: list[int], work: float, usual_work: float) -> Load:
        if not self.how:
            return Load(key, work, True, rows[0] if self.cuttable else 0)
        side = LEFT if rows[LEFT] >= rows[RIGHT] else RIGHT
        # In a semi join cut on the right, the output does not shrink with the piece either.
        copied = rows[1 - side] * (2 if self.how in FILTERS and side == RIGHT else 1)
        return Load(key, work, True, rows[side], side, copied * (work / usual_work))


class RunSizes:
    """The `KeySizes` of the maps' runs. The pairs are kept in memory after the first pass, if they fit."""

    def __init__(
        self, outputs: Sequence[MapOutput], sides: int, partitioner: Partitioner, context: TaskContext
    ) -> None:
        self.workers = sorted({output.worker for output in outputs})
        self._outputs = outputs
        self._sides = sides
        self._bytes_per_key = getattr(partitioner, "bytes_per_key", 0)
        self._context = context
        self._kept: list[tuple[list[Key], list[int]]] | None = None

    def __iter__(self) -> Iterator[tuple[Key, int]]:
        return chain.from_iterable(zip(*batch) for batch in self._kept or self._pairs())

    def counts(self) -> Iterator[KeyCounts]:
        for tally, _ in self._read(self._outputs):
            by_key = zip(values_of(tally.keys), zip(*tally.records), _summed(tally.shuffled))
            for key, counts, shuffled in by_key:
                sides, workers = [0] * self._sides, dict[int, int]()
                for output, records in zip(self._outputs, counts):
                    if records:
                        sides[output.side] += records
                        workers[output.worker] = workers.get(output.worker, 0) + records
                yield KeyCounts(key, sum(counts), tuple(sides), workers, shuffled)

    def _pairs(self) -> Iterator[tuple[list[Key], list[int]]]:
        runs = [run for output in self._outputs for run in output.runs]
        before_combining = any(output.before_combining for output in self._outputs)
        kept: list[tuple[list[Key], list[int]]] = []
        for tally, memory in self._read([MapOutput(0, runs, before_combining)]):
            batch = list(values_of(tally.keys)), list(tally.records[0])
            kept.append(batch)
            if memory > self._context.budget.buffer:
                kept.clear()
            yield batch
        self._kept = kept

    def _read(self, outputs: Sequence[MapOutput]) -> Iterator[tuple[Tally, int]]:
        """Each tally, with the memory that all pairs so far would take."""
        keys = memory = 0
        budget, per_key = self._context.budget, self._bytes_per_key
        for tally in tallies(outputs, KeyRange([]), self._context):
            keys += len(tally.keys)
            memory += memory_of(tally.keys) + 16 * len(tally.keys)
            if per_key and memory + keys * per_key > max(budget.data, 1_000_000):
                raise JobFailed(
                    f"This partitioner keeps a table of all keys, and the first {keys:,} need more than the "
                    f"{format_size(budget.data)} that `memory` leaves for data. Use the partitioner `auto` "
                    "or `skd`, which keep only key ranges, or raise `memory`."
                )
            yield tally, memory
        self._context.result.keys = keys


class StoredPlan(NamedTuple):
    source: int
    blob: Blob  # The pickled plan, which may be too large for the master.
    size: int
    ranges: RangePlan | None
    workers: Sequence[int | None]  # By reducer, if the plan prefers any.


@tagged("plan")
class PlanTask(NamedTuple):
    """Calls a partitioner's `plan`."""

    outputs: Sequence[MapOutput]  # One for each side and worker.
    sides: int
    partitioner: Partitioner
    reducers: int
    in_order: bool
    cut_sides: int

    def run(self, context: TaskContext) -> None:
        context.enter("plan")
        plan = self.partitioner.plan(
            RunSizes(self.outputs, self.sides, self.partitioner, context), self.reducers
        )
        check_plan(plan, self.partitioner, self.reducers, in_order=self.in_order, cut_sides=self.cut_sides)
        data, workers = dumps(plan), preferred_workers(plan, self.partitioner, self.reducers)
        ranges = RangePlan(plan.cuts, plan.owners) if is_ranges(plan) else None
        context.result.value = StoredPlan(
            context.file.source, context.file.append(data), len(data), ranges, workers
        )


@tagged("plan")
class RouteTask(NamedTuple):
    """Rewrites runs by reducer, for a plan that is not made of key ranges."""

    runs: Sequence[SortedRun]
    planned: StoredPlan
    reducers: int
    partitioner: str

    def run(self, context: TaskContext) -> None:
        context.enter("route")
        if "plan" not in context.cache:
            context.cache["plan"] = pickle.loads(
                context.reader.read(self.planned.source, [self.planned.blob])[0]
            )
        routing = Routing(context.cache["plan"], self.reducers, self.partitioner)
        for run in self.runs:
            writer = RunWriter(context.file, context.budget.chunk, run.memory / run.rows)
            for groups in ShuffleReader(KeyRange([[run]]), context.reader, context.budget).sorted_groups():
                writer.add_routed(groups, routing)
            context.result.runs.append(writer.finish())
        context.result.records_in = context.result.records_out = sum(run.rows for run in self.runs)
