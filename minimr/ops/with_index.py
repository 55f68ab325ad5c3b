"""`with_index`: each record with its number, from 0 in the dataset's order.

A task cannot know how many records come before its own. So the records are stored first, which counts them, and
the tasks that read them back number them from those counts. The master sees only the counts.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from minimr.data.batch import InputBatch, Tuples
from minimr.data.columns import ColumnNames, Names
from minimr.plan.context import PlanContext
from minimr.plan.node import Node
from minimr.plan.pipeline import Records
from minimr.plan.settings import PlanStep
from minimr.plan.stages import Planning
from minimr.task.context import TaskContext
from minimr.task.intermediate import IntermediateSource


class WithIndex(Node):
    keeps_ids = True

    def __init__(self, source: Node, step: PlanStep) -> None:
        super().__init__([source], step)

    def columns(self, inputs: Sequence[ColumnNames]) -> ColumnNames:
        return None

    def needs(self, wanted: Names) -> list[Names]:
        return [None]

    def describe(self) -> str:
        return "number the records"

    def plan(self, context: PlanContext, inputs: Sequence[Records]) -> Planning[Records]:
        stored = yield from context.store(inputs[0])
        parts = stored.stored or ()
        firsts = accumulate((part.file.records for part in parts), initial=0)
        numbered = [part._replace(first_number=first) for part, first in zip(parts, firsts)]
        [pipeline] = context.read_stored(numbered, stored).pipelines
        sources = [spec._replace(source=IndexedSource(*spec.source)) for spec in pipeline.sources]  # type: ignore[misc]
        return Records(
            [pipeline._replace(sources=sources, lines=(*pipeline.lines, self.describe()), kind="map")]
        )


class IndexedSource(IntermediateSource):
    def read(self, context: TaskContext) -> Iterator[InputBatch]:
        for first, item in self.numbered(context):
            yield item._replace(batch=Tuples([range(first, first + item.size), item.batch], item.size))
