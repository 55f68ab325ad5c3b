"""`shuffle`: each record draws a number, and the records are sorted by those.

A record that has an id (see `record_ids`) draws by that. Any other draws by its content, and by how many equal
records come before it, which takes a `Group` to count. Either way, its number is its id from then on.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from minimr.data.batch import Batch, InputBatch, Tuples, as_batch, parts_of
from minimr.data.column import values_of
from minimr.data.columns import ColumnNames, Names
from minimr.data.fields import KeyFields
from minimr.ops.group import Group
from minimr.ops.sort import Sort
from minimr.plan.context import PlanContext
from minimr.plan.node import Node
from minimr.plan.pipeline import Pipeline, Records
from minimr.plan.settings import PlanStep
from minimr.plan.stages import Planning
from minimr.task.context import TaskContext
from minimr.task.operator import Operator
from minimr.task.record_ids import IdReader, RecordIds, content_hash, drawn_number, salt_of
from minimr.task.stream import BatchStream, RecordStream, Stream
from minimr.task.task import Source
from minimr.util.tags import tagged


class RandomOrder(Sort):
    """Sorts `(number, record)` by position 0."""

    wants_ids = is_salted = True

    def __init__(self, source: Node, step: PlanStep, seed: int) -> None:
        super().__init__(source, step, [0])
        self.seed = seed
        self.has_ids = True

    def columns(self, inputs: Sequence[ColumnNames]) -> ColumnNames:
        return inputs[0]

    def needs(self, wanted: Names) -> list[Names]:
        return [wanted if self.inputs[0].has_ids else None]

    def describe(self) -> str:
        return "a random order"

    def prepare(self, context: PlanContext) -> None:
        if not self.inputs[0].has_ids:
            context.note_shuffle()

    def plan(self, context: PlanContext, inputs: Sequence[Records]) -> Planning[Records]:
        pairs = yield from self._with_numbers(context, inputs[0])
        [ordered] = (yield from super().plan(context, [Records(pairs.pipelines, step=pairs.step)])).pipelines
        sources = [spec._replace(source=WithoutNumbers(spec.source)) for spec in ordered.sources]
        pipeline = ordered._replace(sources=sources, ids=RecordIds(None))
        return inputs[0]._replace(pipelines=[pipeline], stored=None)

    def _with_numbers(self, context: PlanContext, records: Records) -> Planning[Records]:
        salt = salt_of("shuffle", self.seed, self.depth)

        def drawing(pipeline: Pipeline) -> Pipeline:
            assert pipeline.ids is not None
            return pipeline.then(DrawById(salt, pipeline.ids).in_step(context.name))

        if self.inputs[0].has_ids:
            return records.changed(drawing)
        assert self.step is not None
        key, value, draw = KeyFields.of(content_hash), KeyFields.of(None), partial(draw_by_content, salt)
        equal_records = Group(self.inputs[0], self.step, key, value, draw, None, False, False)
        return (yield from equal_records.plan(context, [records]))


def draw_by_content(salt: int, content: int, records: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    for repeat, record in enumerate(records):
        yield drawn_number(salt + content, repeat), record


@tagged("sort")
class DrawById(Operator):
    name = "shuffle"

    def __init__(self, salt: int, ids: RecordIds) -> None:
        self.salt = salt
        self.ids = ids

    def apply(self, stream: Stream, context: TaskContext) -> Stream:
        draw, id_of = partial(drawn_number, self.salt), IdReader(self.ids).id_of

        def each(records: Iterable[Any]) -> Iterator[tuple[int, Any]]:
            return ((draw(id_of(context.origin)), record) for record in records)

        def whole(batch: Batch) -> Batch:
            assert batch.origin is not None
            ids = self.ids.in_batch(batch.origin.source)[batch.origin.position :][: batch.size]
            return Tuples([list(map(draw, ids)), batch], batch.size)

        if stream.by_record:
            return RecordStream(map(each, stream.segments()), context, stream.borrowed)
        return BatchStream((whole(batch) for batch in stream.batches() if batch.size), context)


@tagged("sort")
class WithoutNumbers(NamedTuple):
    pairs: Source

    def read(self, context: TaskContext) -> Iterator[InputBatch]:
        for item in self.pairs.read(context):
            numbers, records = parts_of(item.batch, 2)
            yield item._replace(batch=as_batch(records), ids=partial(values_of, numbers))

    def finish(self, context: TaskContext) -> None:
        self.pairs.finish(context)
