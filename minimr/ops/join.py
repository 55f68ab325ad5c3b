"""`join`: the rows of two inputs, paired by key.

Either way of joining comes down to a `Matcher`: it builds an index of one side's rows by key, and each row of the
other side probes that.

    repartition   A `JoinSink` shuffles each side by key. A `JoinSource` then joins a slice of keys at a time, and
                  builds on the side that has fewer rows in it. Neither side need fit in memory.
    broadcast     If one side is small, every worker builds on a copy of it, and the other side probes as it is
                  read, with no shuffle; see `broadcast`.

>>> import minimr
>>> orders = minimr.records([{"id": 1, "item": "tea"}, {"id": 2, "item": "jam"}])
>>> orders.join(minimr.records([{"id": 2, "name": "Ada"}]), on="id").collect(workers=0)
[{'id': 2, 'item': 'jam', 'name': 'Ada'}]
"""

from array import array
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from minimr.data import kernels
from minimr.data.batch import Batch, InputBatch, Tuples, named_record
from minimr.data.column import Column, Positions, concat, packed, take
from minimr.data.columns import ColumnNames, Names
from minimr.keys import Key
from minimr.ops.broadcast import (
    BroadcastSink,
    ShuffleBroadcastTable,
    broadcast,
    copyable_sides,
    is_worth_copying,
    side_to_copy,
)
from minimr.ops.join_sides import (
    NULL_KEYS,
    SIDE_NAMES,
    JoinLayout,
    JoinSpec,
    Side,
    check_comparable,
    lay_out_sides,
    output_columns,
)
from minimr.ops.matching import Joining, Matcher
from minimr.plan.context import PlanContext
from minimr.plan.hot_keys import HotKeys
from minimr.plan.node import Node
from minimr.plan.pipeline import Records
from minimr.plan.settings import PlanStep
from minimr.plan.shuffle import Shuffle
from minimr.plan.stages import Done, Planning, TaskSpec
from minimr.shuffle.groups import Groups
from minimr.shuffle.map_output import ExternalSorter
from minimr.shuffle.reader import KeyRange, Segment, Slice, SpilledGroup
from minimr.shuffle.runs import Routing
from minimr.shuffle.sides import FILTERS, KEEPS_UNMATCHED, LEFT, RIGHT
from minimr.shuffle.slices import read_slices, rows_in
from minimr.task.context import TaskContext
from minimr.task.stream import Stream
from minimr.util.tags import tagged

Batches = Iterator[Batch]
_named_row = partial(named_record, noun="joined row")


class Join(Node):
    """With `in_order`, the keys come out sorted."""

    def __init__(self, left: Node, right: Node, step: PlanStep, spec: JoinSpec, in_order: bool) -> None:
        super().__init__([left, right], step, [function for key in spec.keys for function in key.functions])
        self.spec = spec
        self.in_order = in_order

    def columns(self, inputs: Sequence[ColumnNames]) -> ColumnNames:
        return output_columns(self.spec, inputs)

    def needs(self, wanted: Names) -> list[Names]:
        return self.spec.needs(wanted)

    def describe(self) -> str:
        keys, how = self.spec.keys, self.spec.how
        return f"{how} join" + (f" on {keys[LEFT]} = {keys[RIGHT]}" if how != "cross" else "")

    def prepare(self, context: PlanContext) -> None:
        context.note_shuffle("join", self.in_order)
        context.notes["join"] = self.spec.how

    def plan(self, context: PlanContext, inputs: Sequence[Records]) -> Planning[Records]:
        sides = []
        for records in inputs:
            # Where a function makes the records, only running it tells their columns and their size.
            if records.columns is None and not records.is_known:
                records = yield from context.store(records._replace(step=records.step or context.step), False)
            sides.append(records)
        layout = lay_out_sides(self.spec, sides, context.demand.columns, context.name)
        shuffle = Shuffle(context, sum(records.size for records in sides))
        may_copy = context.distribution.may_broadcast and not self.in_order and shuffle.plans_by_load
        # What has not run has no size yet.
        is_unsure = (
            may_copy and context.run.is_dry and not all(p.size for own in sides for p in own.pipelines)
        )
        small = (
            side_to_copy(self.spec.how, [own.size for own in sides]) if may_copy and not is_unsure else None
        )
        if small is None:
            maps = yield from _shuffle_sides(shuffle, layout, sides, [LEFT, RIGHT])
            check_comparable(layout.sides, *maps.values())
        else:
            # Only reading it tells its true size, after any filter.
            line = f"copy to every worker as the {SIDE_NAMES[small]} side, if it fits in memory"
            copied = yield from context.end(sides[small], BroadcastSink(layout.sides[small]), line)
            if is_worth_copying(context, sides, small, copied):
                return broadcast(context, layout, sides[1 - small], small, copied, self.describe())
            maps = yield from _shuffle_sides(shuffle, layout, sides, [1 - small])
            check_comparable(layout.sides, copied, *maps.values())
            tasks = [TaskSpec(ShuffleBroadcastTable(result.value)) for result in copied.results]
            maps[small] = (yield from context.run_tasks("route", tasks, copied.stages))._replace(
                names=copied.names
            )
        instead = (
            "; if a side proves small, it is copied instead"
            if is_unsure and copyable_sides(self.spec.how)
            else ""
        )
        line = f"{self.describe()} of {maps[LEFT].name} and {maps[RIGHT].name} (repartition{instead})"
        return (
            yield from self._reducers(
                shuffle, layout, [maps[LEFT], maps[RIGHT]], sum(own.size for own in sides), line
            )
        )

    def _reducers(
        self, shuffle: Shuffle, layout: JoinLayout, maps: list[Done], size: int, line: str
    ) -> Planning[Records]:
        shuffle.context.notes["strategy"] = "repartition"
        shares = yield from shuffle.share(maps, self.in_order, self.spec.how, cuttable=True)
        hot = HotKeys(maps[LEFT].results + maps[RIGHT].results, shares.cut_keys)
        sources = [JoinSource(own, hot.watched, layout.joining, self.in_order) for own in shares.key_ranges]
        pipeline = shuffle.reducing(
            shares, sources, size, line, lambda done: hot.describe(done, null=NULL_KEYS)
        )
        return Records([pipeline], layout.columns, layout.is_uniform)


def _shuffle_sides(
    shuffle: Shuffle, layout: JoinLayout, inputs: Sequence[Records], sides: list[int]
) -> Planning[dict[int, Done]]:
    ends = [
        (
            inputs[n],
            JoinSink(side, shuffle.routing),
            shuffle.describe(f"by {str(side.key) or 'one key'}"),
        )
        for n, side in enumerate(layout.sides)
        if n in sides
    ]
    return dict(zip(sides, (yield from shuffle.context.end_all(ends))))


@tagged("join")
class JoinSink(NamedTuple):
    side: Side
    routing: Routing | None

    def write(self, stream: Stream, context: TaskContext) -> None:
        # Null keys have runs of their own, so that the others' keys stay of one type.
        sorter, null_sorter = (ExternalSorter(context, self.routing, context.file) for _ in range(2))
        for keys, rows in self.side.read(stream, context):
            real, nulls = self.side.split_nulls(keys, context)
            sorter.add(take(keys, real), take(rows, real))
            if nulls and self.side.keeps_unmatched:
                null_sorter.add([NULL_KEYS[self.side.number]] * len(nulls), take(rows, nulls))
        sorter.close()
        null_sorter.close()
        context.result.records_out = sum(run.rows for run in context.result.runs)


@tagged("join")
class JoinSource(NamedTuple):
    key_ranges: Sequence[KeyRange]
    watched: Sequence[Key]
    joining: Joining
    in_order: bool

    def read(self, context: TaskContext) -> Iterator[InputBatch]:
        tracker = context.tracker
        for part in read_slices(self.key_ranges, self.watched, context):
            context.enter("join")
            if isinstance(part.data, SpilledGroup):
                keys = int(part.data.first_piece)
                size, batches = self._join_spilled_group(part.data, context)
            else:
                keys, size, batches = self._join_slice(part.data, context)
            # A slice that yields no rows is still one unit, so that exactly one task counts its input.
            if not size:
                context.empty_units += len(tracker.claim(part.place(1), 1))
            first = 0
            for joined in batches:
                if not tracker.covers(part.block, first):
                    break
                if (part.block, first + joined.size) > tracker.start:
                    yield InputBatch(part.place(size, first), joined, describe=_named_row)
                first += joined.size
            if tracker.opens(part.block) and tracker.covers(part.block):
                context.result.keys += keys
                context.result.records_in += rows_in(part.data)

    def finish(self, context: TaskContext) -> None:
        context.tracker.close()

    def _join_slice(self, data: Slice, context: TaskContext) -> tuple[int, int, Batches]:
        """How many keys it has, how many rows it gives, and those."""
        left, right = (sum(groups.rows for groups in side) for side in data.sides)
        side = RIGHT if self.joining.how in FILTERS or right < left else LEFT
        nothing = [[Groups([], [0], Tuples([[]] * width, 0))] for width in self.joining.widths]
        build, probe = (
            Groups.merged(data.sides[side] or nothing[side]),
            data.sides[1 - side] or nothing[1 - side],
        )
        matcher = Matcher(self.joining, side, build, context.budget.slice // 4)
        # A key is looked up once for each run, however many rows it has there.
        keys, numbers = _keys_and_numbers(probe)
        found = matcher.find(keys)
        lacking = take(keys, kernels.at_least(found, len(build.keys), kernels.suited_to(keys)))
        distinct = len(build.keys) + len(kernels.group(lacking, in_order=False)[1]) - 1
        rows, order = concat([own.values for own in probe]), take(keys, numbers) if self.in_order else None
        size, batches = matcher.probe(kernels.picked(found, numbers, keys), rows, order)
        return distinct, size, (batch for _, batch in batches)

    def _join_spilled_group(self, data: SpilledGroup, context: TaskContext) -> tuple[int, Batches]:
        how = self.joining.how
        rows = [sum(segment.rows for segment in side) for side in data.sides]
        # Every piece has the copied side's rows, so only the first may pass them on without a partner.
        ours = [data.cut_side in (None, side) or data.first_piece for side in (LEFT, RIGHT)]
        if how in FILTERS:
            if ours[LEFT] and bool(data.totals[RIGHT]) == (how == "semi"):
                return rows[LEFT], self._alone(LEFT, data.sides[LEFT])
        elif all(data.totals):
            return rows[LEFT] * rows[RIGHT], self._product(data.sides, rows, context)
        else:
            side = LEFT if data.totals[LEFT] else RIGHT
            if ours[side] and KEEPS_UNMATCHED[how][side]:
                return rows[side], self._alone(side, data.sides[side])
        return 0, iter(())

    def _alone(self, side: int, segments: Sequence[Segment]) -> Batches:
        return (self.joining.joined(side, segment.load().values, None) for segment in segments)

    def _product(self, sides: Sequence[Sequence[Segment]], rows: list[int], context: TaskContext) -> Batches:
        """Holds a slice's worth of the smaller side at a time, and streams the larger past it."""
        build = LEFT if rows[LEFT] <= rows[RIGHT] else RIGHT
        for block in _blocks(sides[build], context.budget.slice):
            held = concat([segment.load().values for segment in block])
            matcher = Matcher(
                self.joining._replace(how="inner"),
                build,
                Groups([0], [0, len(held)], held),
                context.budget.slice // 4,
            )
            for segment in sides[1 - build]:
                yield from (batch for _, batch in matcher.probe([0] * segment.rows, segment.load().values)[1])


def _keys_and_numbers(runs: Sequence[Groups]) -> tuple[Column, Positions]:
    """The keys of each run in turn; and for each row, the position of its key among those."""
    keys, sizes = concat([own.keys for own in runs]), array("q")
    for own in runs:
        sizes += packed(own.sizes())
    suited = kernels.suited_to(keys)
    return keys, suited.group_numbers(suited.running(sizes))


def _blocks(segments: Sequence[Segment], memory: float) -> Iterator[list[Segment]]:
    block: list[Segment] = []
    filled = 0.0
    for segment in segments:
        block.append(segment)
        filled += segment.rows * segment.row_memory
        if filled >= memory:
            yield block
            block, filled = [], 0
    if block:
        yield block
