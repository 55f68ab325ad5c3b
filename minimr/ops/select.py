"""`select`: dicts of some columns. A table stays in columns, and its others are not even read."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from minimr.data.batch import Batch, Columns
from minimr.data.columns import ColumnNames, Names
from minimr.data.schema import derived
from minimr.plan.context import PlanContext
from minimr.plan.node import Node, check_fields
from minimr.plan.pipeline import Records
from minimr.plan.settings import PlanStep
from minimr.plan.stages import Planning
from minimr.task.context import TaskContext
from minimr.task.fields import FieldReader
from minimr.task.operator import Operator
from minimr.task.stream import Each, InputStream, RecordStream, Stream, records_of


class Select(Node):
    streams = keeps_ids = True

    def __init__(self, source: Node, step: PlanStep, names: Sequence[str]) -> None:
        super().__init__([source], step)
        self.names = tuple(names)

    def columns(self, inputs: Sequence[ColumnNames]) -> ColumnNames:
        check_fields(self.names, inputs[0], "select")
        return derived({name: [(inputs[0], name)] for name in self.names})

    def needs(self, wanted: Names) -> list[Names]:
        return [frozenset(self.names)]

    def describe(self) -> str:
        return f"select {', '.join(self.names)}"

    def plan(self, context: PlanContext, inputs: Sequence[Records]) -> Planning[Records]:
        yield from ()
        records = context.apply(inputs[0], SelectColumns(self.names), self.describe())
        columns = derived({name: [(inputs[0].schema, name)] for name in self.names})
        return records._replace(columns=columns, uniform=True, tables=())


class SelectColumns(Operator):
    name = "select"

    def __init__(self, columns: Sequence[str]) -> None:
        self.columns = columns

    def apply(self, stream: Stream, context: TaskContext) -> Stream:
        selected = _Selected(stream, FieldReader(self.columns, self.step, context))
        return RecordStream(selected.segments(), context) if stream.borrowed else selected


class _Selected(Stream):
    def __init__(self, stream: Stream, reader: FieldReader) -> None:
        self._stream = stream
        self._reader = reader
        self.by_record = stream.by_record

    def segments(self, each: Each = records_of) -> Iterator[Iterable[Any]]:
        if isinstance(self._stream, InputStream):
            return self._stream.segments(partial(self._rows, each))
        return (map(self._reader.row, segment) for segment in self._stream.segments())

    def _rows(self, each: Each, batch: Batch) -> Iterable[Any]:
        """A table's are made of its columns."""
        if isinstance(batch, Columns):
            return each(self._reader.table(batch))
        return map(self._reader.row, batch.each())

    def batches(self) -> Iterator[Batch]:
        return map(self._reader.table, self._stream.batches())
