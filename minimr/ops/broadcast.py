"""A join without a shuffle: `BroadcastSink` stores the small side, and `BroadcastJoin` probes a copy of it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from minimr.data.batch import Batch, Tuples
from minimr.data.column import concat, take
from minimr.data.record_file import RecordFile, SharedRecords
from minimr.data.typed import memory_of, typed
from minimr.ops.join_sides import SIDE_NAMES, JoinLayout, Side, check_comparable
from minimr.ops.matching import Joining, Matcher
from minimr.plan.context import PlanContext
from minimr.plan.pipeline import Records
from minimr.plan.stages import Done
from minimr.shuffle.groups import Groups
from minimr.shuffle.map_output import ExternalSorter
from minimr.shuffle.sides import FILTERS, KEEPS_UNMATCHED, LEFT, RIGHT
from minimr.task.context import TaskContext
from minimr.task.operator import Operator
from minimr.task.stream import BatchStream, Each, InputStream, Stream, records_of
from minimr.util.tags import tagged

_ALWAYS_SMALL = 1_000_000
_INDEX_ENTRY = 100


def copyable_sides(how: str) -> list[int]:
    """No one task sees all partners of a copied row, so none could call it unmatched, or matched once."""
    return [RIGHT] if how in FILTERS else [side for side in (RIGHT, LEFT) if not KEEPS_UNMATCHED[how][side]]


def side_to_copy(how: str, sizes: Sequence[int]) -> int | None:
    side = min(copyable_sides(how), key=sizes.__getitem__, default=None)
    return side if side is not None and sizes[side] <= max(sizes[1 - side] / 2, _ALWAYS_SMALL) else None


def is_worth_copying(context: PlanContext, sides: Sequence[Records], small: int, copied: Done) -> bool:
    tables: list[BroadcastTable] = [result.value for result in copied.results]
    rows, large = sum(table.rows for table in tables), sides[1 - small]
    # The joins that are fused with this one hold their small sides at the same time.
    fused = {
        own: None
        for pipeline in large.pipelines
        for own in pipeline.operators
        if isinstance(own, BroadcastJoin)
    }
    tables += [table for other in fused for table in other.tables]
    if sum(table.memory + table.rows * _INDEX_ENTRY for table in tables) > context.sizing.budget.copied_side:
        return False
    kept = sides[small].size * rows / max(sum(result.records_in for result in copied.results), 1)
    # Every worker indexes the whole copy, which must cost less than shuffling the other side.
    return kept <= _ALWAYS_SMALL or kept * context.sizing.workers <= large.size


def broadcast(
    context: PlanContext, layout: JoinLayout, large: Records, small: int, copied: Done, line: str
) -> Records:
    context.notes.update({"strategy": "broadcast", "copied": SIDE_NAMES[small]})
    operator = BroadcastJoin(
        layout.sides[1 - small], [result.value for result in copied.results], layout.joining
    )
    pipelines = [
        own._replace(
            step=context.step if own.step is None else own.step,
            needs=own.needs + copied.stages,
            afterwards=(*own.afterwards, lambda done: check_comparable(layout.sides, copied, done)),
        )
        for own in large.then(operator, f"{line} with the copy of {copied.name} (broadcast)").pipelines
    ]
    return Records(pipelines, layout.columns, layout.is_uniform)


@tagged("join")
class BroadcastTable(NamedTuple):
    """One task's share of the small side: batches of keys and rows, in input order."""

    file: SharedRecords
    memory: int

    @property
    def rows(self) -> int:
        return self.file.records


@tagged("join")
class BroadcastSink(NamedTuple):
    side: Side

    def write(self, stream: Stream, context: TaskContext) -> None:
        file, memory = RecordFile(context.file, context.budget.batch // 4), 0
        for keys, rows in self.side.read(stream, context):
            real, _ = self.side.split_nulls(keys, context)
            both = take(Tuples([keys, typed(rows, context.uses_arrow)], rows.size), real)
            file.append(both, both.size)
            memory += memory_of(both)
        context.result.records_out = file.records
        context.result.value = BroadcastTable(file.share(), memory)


@tagged("join")
class ShuffleBroadcastTable(NamedTuple):
    """A task that turns a side which proved too large to copy into runs, without calling any function again."""

    table: BroadcastTable

    def run(self, context: TaskContext) -> None:
        context.enter("route")
        sorter = ExternalSorter(context, None, context.file)
        for both in self.table.file.items(context.reader):
            sorter.add(*both.parts)
        sorter.close()
        context.result.records_in = context.result.records_out = self.table.rows


@tagged("join")
class BroadcastJoin(Operator):
    """Joins its records, the large `side`, with the small side, which each worker loads once."""

    name = "join"

    def __init__(self, side: Side, tables: Sequence[BroadcastTable], joining: Joining) -> None:
        self.side = side
        self.tables = tables
        self.joining = joining
        self.functions = side.key.functions
        self.step = side.step
        # A key function's records can be taken over one by one, until a whole batch of them is joined.
        self.reads_ahead = 8192 if self.functions else 256

    def apply(self, stream: Stream, context: TaskContext) -> Stream:
        return _Probed(self, stream, context)


@tagged("join")
class _Probed(BatchStream):
    def __init__(self, join: BroadcastJoin, stream: Stream, context: TaskContext) -> None:
        self._join = join
        self._stream = stream
        super().__init__((batch for _, batch in self._joined(stream, context)), context)

    def segments(self, each: Each = records_of) -> Iterator[Iterable[Any]]:
        if isinstance(self._stream, InputStream) and not self._join.functions:
            # A slow function after the join can then be taken over at any record.
            return self._stream.expanded(self._rows_by_position)
        return super().segments(each)

    def _rows_by_position(self, batch: Batch) -> Iterator[tuple[int, Any]]:
        batches = self._joined(BatchStream([batch], self._context), self._context)
        return chain.from_iterable(zip(positions, joined.records()) for positions, joined in batches)

    def _joined(self, stream: Stream, context: TaskContext) -> Iterator[tuple[Iterable[int], Batch]]:
        join, small = self._join, 1 - self._join.side.number
        if join.step not in context.cache:
            context.enter("shuffle")
            nothing = Tuples([[], Tuples([[]] * join.joining.widths[small], 0)], 0)
            both = concat(
                [nothing, *(own for table in join.tables for own in table.file.items(context.reader))]
            )
            build = Groups.of(both.parts[0], both.parts[1], in_order=False)
            context.cache[join.step] = Matcher(
                join.joining, small, build, context.budget.batch, is_reused=True
            )
            del both, build
        for keys, rows in join.side.read(stream, context):
            context.enter("join")
            join.side.split_nulls(keys, context)  # The small side has no null key, so those find no partner.
            matcher = context.cache[join.step]
            yield from matcher.probe(matcher.find(keys), rows)[1]
