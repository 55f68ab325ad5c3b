"""`distinct`: keeping some of the records that share a key, in input order, without shuffling the records themselves.

A `NumberingSink` stores the records and shuffles only each one's key and number. The reducers choose numbers,
such as each key's first, and those are shuffled again, by number. A `ChosenSource` then reads the stored records
whose numbers were chosen.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from datetime import date
from typing import Any, NamedTuple

from minimr.data import kernels
from minimr.data.batch import Batch, InputBatch, Place, Tuples
from minimr.data.column import Column, take, values_of
from minimr.data.columns import ColumnNames, Names, kinds_of
from minimr.data.content_keys import any_content_key, content_keys
from minimr.data.fields import KeyFields
from minimr.data.typed import memory_of, typed, typed_keys
from minimr.ops.aggregates import First
from minimr.ops.group import GroupSource
from minimr.ops.group_values import LoadValues
from minimr.ops.hot_keys import plan_reducers
from minimr.plan.context import PlanContext
from minimr.plan.node import Node, both, check_fields
from minimr.plan.pipeline import Pipeline, Records
from minimr.plan.settings import PlanStep
from minimr.plan.shuffle import Shuffle
from minimr.plan.stages import Planning
from minimr.plugins import Cut
from minimr.shuffle.map_output import ExternalSorter, sorter_for
from minimr.shuffle.reader import KeyRange, windows
from minimr.shuffle.runs import Routing, SortedRun
from minimr.shuffle.slices import open_key_range
from minimr.task.context import TaskContext
from minimr.task.fields import FieldReader
from minimr.task.intermediate import IntermediateSource, IntermediateWriter, batches_in
from minimr.task.stream import CountedStream, Stream
from minimr.util.tags import tagged

_NUMBERS_PER_TASK = 1 << 40
_BATCHES_BETWEEN_LOOKS = 16
_MOST_KEY_MEMORY = 32_000_000


class Distinct(Node):
    """The first record of each key. Without a `key`, of each whole record."""

    def __init__(self, source: Node, step: PlanStep, key: KeyFields | None) -> None:
        super().__init__([source], step, key.functions if key else ())
        self.key = key

    def columns(self, inputs: Sequence[ColumnNames]) -> ColumnNames:
        check_fields(self.key.fields if self.key else (), inputs[0], "distinct")
        return inputs[0]

    def needs(self, wanted: Names) -> list[Names]:
        return [both(wanted, self.key.names if self.key else None)]

    def describe(self) -> str:
        return "distinct: find each key's first number"

    def prepare(self, context: PlanContext) -> None:
        context.note_shuffle()

    def plan(self, context: PlanContext, inputs: Sequence[Records]) -> Planning[Records]:
        return choose(context, inputs[0], self.key, self.describe())


# Given a stream of `(key, numbers)`, gives some of those numbers at a time.
Chooser = Callable[[Stream], Iterator[Sequence[int]]]


def choose(
    context: PlanContext, records: Records, key: KeyFields | None, line: str, chooser: Chooser | None = None
) -> Planning[Records]:
    """Each key's first record, or those whose numbers the `chooser` gives."""
    shuffle, first = Shuffle(context, records.size), None if chooser else First()
    what = f"each record's number by {key or 'the record'}, and store the records"
    sink = NumberingSink(shuffle.routing, key, first, context.name)
    maps = yield from context.end(records, sink, shuffle.describe(what))
    groups = yield from plan_reducers(shuffle, maps, first, GroupSource(first), f"{line} in {maps.name}")
    if chooser:
        groups = context.apply(groups, LoadValues(False))
    chosen = yield from context.end(groups, ChoiceSink(chooser or _firsts), "shuffle by number")
    lines = (f"read the records of {maps.name} whose numbers are in {chosen.name}",)
    like = records._replace(
        pipelines=[Pipeline([], 0, lines, needs=maps.stages + chosen.stages)], step=context.step
    )
    stored, numbers = context.read_stored([r.data for r in maps.results if r.data], like), chosen.runs

    def with_choice(pipeline: Pipeline) -> Pipeline:
        sources = [spec._replace(source=ChosenSource(spec.source, numbers)) for spec in pipeline.sources]  # type: ignore[arg-type]
        return pipeline._replace(sources=sources)

    return stored.changed(with_choice)


def _firsts(stream: Stream) -> Iterator[Sequence[int]]:
    return (batch.parts[1] for batch in stream.batches())


@tagged("shuffle")
class NumberingSink(NamedTuple):
    routing: Routing | None
    key: KeyFields | None  # None for the whole record.
    first: First | None  # Without it, all numbers are shuffled, and any record can be its own key.
    step: str

    def write(self, stream: Stream, context: TaskContext) -> None:
        writer = IntermediateWriter(context)
        buffer = sorter_for(context, self.routing, self.first)
        start = number = context.file.source * _NUMBERS_PER_TASK
        reader = FieldReader(self.key.fields if self.key else [None], self.step, context)
        counted = CountedStream(stream)
        repeats = Repeats(counted.count, context)
        for columns, batch in reader.columns(counted, True, drops=repeats.test if self.first else None):
            keys = typed_keys(self._keys(columns, batch, context.uses_arrow), context.uses_arrow)
            if self.first and (firsts := repeats.firsts(keys)):
                if stream.borrowed:
                    repeats.remember(take(Tuples(columns, batch.size) if columns[1:] else columns[0], firsts))
                keys, batch = take(keys, firsts), batch.take(firsts)
            buffer.add(keys, range(number, number + batch.size))
            writer.write(batch)
            number += batch.size
        buffer.close()
        writer.close(start)
        context.result.records_out = counted.count()

    def _keys(self, columns: Sequence[Column], batch: Batch, arrow: bool) -> Column:
        if not self.first:
            return list(map(any_content_key, batch.records()))
        if self.key:
            return self.key.combine([content_keys(typed(own, arrow)) for own in columns], batch.size)
        return content_keys(typed(batch, arrow))


@tagged("shuffle")
class Repeats:
    """Finds records whose key their own task has had before, and which need not even be stored.

    It looks only while a third of the records are such. The reducers find all others.
    """

    def __init__(self, records_read: Callable[[], int], context: TaskContext) -> None:
        self._records_read = records_read
        self._keys: set[Any] = set()
        self._room = min(context.budget.buffer // 4, _MOST_KEY_MEMORY)
        self._stored = 0
        self._pause = 0  # Batches until it looks again.
        self._are_many = False

    def firsts(self, keys: Column) -> list[int] | None:
        """In a batch, the position of each key's first record. None stands for all positions."""
        firsts = None
        self._pause -= 1
        if self._pause < 0:
            order, bounds = kernels.group(keys, in_order=False)
            kept, read = len(bounds), len(keys)
            if self._are_many:  # Then `test` may have dropped most of them.
                kept, read = kept + self._stored, self._records_read()
            self._are_many = 3 * kept < 2 * read
            self._pause = 0 if self._are_many else _BATCHES_BETWEEN_LOOKS
            firsts = sorted(kernels.picked(order, bounds[:-1], keys)) if self._are_many else None
        self._stored += len(firsts or keys)
        return firsts

    def remember(self, fields: Column) -> None:
        """Only plain values, since for others `==` might say something else than their content keys do."""
        if self._room > 0 and _are_plain(fields):
            self._room -= memory_of(fields)
            self._keys.update(values_of(fields))

    def test(self, key_of: Callable[[Any], Any]) -> Callable[[Any], bool] | None:
        """Tells a record with a remembered key, before it is copied."""

        def is_stored(record: Any) -> bool:
            key = key_of(record)
            try:
                return key in keys
            except TypeError:
                return False

        keys = self._keys
        return is_stored if keys and self._are_many else None


def _are_plain(column: Column) -> bool:
    if isinstance(column, Tuples):
        return all(map(_are_plain, column.parts))
    return kinds_of(values_of(column)) <= {str, bytes, int, float, date, type(None)}


@tagged("shuffle")
class ChoiceSink(NamedTuple):
    """Shuffles the chosen numbers."""

    chooser: Chooser

    def write(self, stream: Stream, context: TaskContext) -> None:
        sorter = ExternalSorter(context, None, context.file)
        for numbers in self.chooser(stream):
            sorter.add(numbers, Tuples([], len(numbers)))
            context.result.records_out += len(numbers)
        sorter.close()


@tagged("shuffle")
class ChosenSource(NamedTuple):
    stored: IntermediateSource
    chosen: Sequence[SortedRun]

    def read(self, context: TaskContext) -> Iterator[InputBatch]:
        context.enter("map")
        blocks = self.stored.blocks(context)
        numbers: list[int] = []
        more: Iterator[Sequence[int]] = iter(())
        current = None
        for position in range(context.tracker.start[0], len(blocks)):
            if not context.tracker.covers(position):
                return
            data, block = blocks[position]
            first = data.first_number + block.first
            if data is not current:
                last = next(block for other, block in reversed(blocks) if other is data)
                current, numbers = data, []
                more = self._numbers(first, data.first_number + last.first + last.records, context)
            while (not numbers or numbers[-1] < first + block.records) and (following := next(more, None)):
                numbers += following
            total, given = bisect_left(numbers, first + block.records), 0
            for batch, _ in batches_in(data.file.pickles(block, context.reader), block.records):
                stop = bisect_left(numbers, first + batch.size, given)
                if stop > given:
                    kept = (
                        batch
                        if stop - given == batch.size
                        else batch.take([n - first for n in numbers[given:stop]])
                    )
                    yield InputBatch(Place(position, given, total, len(blocks)), kept)
                first, given = first + batch.size, stop
            del numbers[:total]

    def _numbers(self, start: int, stop: int, context: TaskContext) -> Iterator[Sequence[int]]:
        for window in windows(
            KeyRange([self.chosen], Cut(start, 0), Cut(stop, 0)), context.reader, context.budget
        ):
            yield from (values_of(groups.keys) for groups in open_key_range(window, context).sorted_groups())

    def finish(self, context: TaskContext) -> None:
        context.result.records_in = context.records_read()
