"""`limit`: each task stores its first records, and so many of those as come before the limit are read on."""

from collections.abc import Iterator, Sequence
from itertools import islice

from minimr.data.batch import Batch
from minimr.plan.context import PlanContext
from minimr.plan.node import Node
from minimr.plan.pipeline import Records
from minimr.plan.settings import PlanStep
from minimr.plan.stages import Planning
from minimr.task.context import TaskContext
from minimr.task.operator import Operator
from minimr.task.stream import BatchStream, RecordStream, Stream


class Limit(Node):
    keeps_ids = True
    takes: int

    def __init__(self, source: Node, step: PlanStep, count: int) -> None:
        super().__init__([source], step)
        self.takes = count

    def describe(self) -> str:
        return f"limit {self.takes:,}"

    def plan(self, context: PlanContext, inputs: Sequence[Records]) -> Planning[Records]:
        stored, left = inputs[0]._replace(step=context.step), self.takes
        if stored.stored is None:
            first = context.apply(stored, FirstRecords(left), self.describe())
            stored = yield from context.store(first, bool(context.demand.readers), enough=left)
        parts = []
        for part in stored.stored or ():
            if left > 0:
                parts.append(part._replace(file=part.file._replace(records=min(part.file.records, left))))
            left -= part.file.records
        return context.read_stored(parts, stored.changed(lambda pipeline: pipeline._replace(kind="limit")))


class FirstRecords(Operator):
    name = "limit"
    passes_records = True

    def __init__(self, count: int) -> None:
        self.count = self.takes = count

    def apply(self, stream: Stream, context: TaskContext) -> Stream:
        if stream.by_record:
            return RecordStream([islice(stream.records(), self.count)], context)
        return BatchStream(self._first(stream.batches()), context)

    def _first(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        left = self.count
        while left and (batch := next(batches, None)):
            yield batch.between(0, min(left, batch.size))
            left -= min(left, batch.size)
