"""`write`: each task writes its records as parts of an output, which the run publishes when all have succeeded."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from minimr.data.batch import Batch
from minimr.data.columns import ColumnNames, Names, column_meant, present
from minimr.data.frames import schema_of
from minimr.data.schema import Schema, types_of
from minimr.errors import JobFailed
from minimr.io.fs.remote import Url, is_url, without_secrets
from minimr.io.write.named_files import FileWriter
from minimr.io.write.writers import RollingWriter, Writing, stored
from minimr.ops.shards import in_shards
from minimr.plan.context import PlanContext
from minimr.plan.node import Node
from minimr.plan.pipeline import Records
from minimr.plan.settings import PlanStep
from minimr.plan.stages import Planning
from minimr.task.context import TaskContext
from minimr.task.intermediate import IntermediateSink
from minimr.task.stream import BatchStream, Stream, in_small_batches
from minimr.util.tags import tagged

if TYPE_CHECKING:
    from minimr.config.spec import Output


class Write(Node):
    """Also passes its records on. Its path is relative to `folder`, or with None to the working folder.

    Its outcome is the parts.
    """

    keeps_ids = is_output = True

    def __init__(self, source: Node, step: PlanStep | None, output: "Output", folder: str | None) -> None:
        super().__init__([source], step)
        self.output = output
        self.folder = folder

    def needs(self, wanted: Names) -> list[Names]:
        return [None]

    def describe(self) -> str:
        return f"write {without_secrets(self.output.path)}"

    def plan(self, context: PlanContext, inputs: Sequence[Records]) -> Planning[Records]:
        records, is_read = inputs[0]._replace(step=context.step), bool(context.demand.readers)
        # A checkpoint can keep a local part, but not one that goes to an object store.
        uploads = context.run.settings.checkpoint and is_url(self.output.path)
        # Only the records' counts can say which task must write which part.
        rows = None if self.output.partition_by else self.output.rows_per_file
        if is_read or rows or (uploads and any(own.operators for own in records.pipelines)):
            records = yield from context.store(records, with_origins=is_read)
        for name in self.output.schema.types if self.output.schema and records.uniform else ():
            column_meant(name, records.columns or (name,), "For `schema`, the output")
        staged = context.run.sinks.get(self)
        sink = staged.given(inputs[0]) if isinstance(staged, OutputSink) else IntermediateSink()
        done = yield from context.end(
            in_shards(records, rows, context) if rows else records, sink, self.describe()
        )
        context.outcome = [part for result in done.results for part in result.parts]
        return records


@tagged("write", sink=True)
class OutputSink(NamedTuple):
    """Writes parts under the attempt's number. The master names the parts of the attempts that won.

    All that takes time is done here, in parallel: encoding, compressing, and syncing or uploading.
    """

    folder: str  # The output's workspace. If it is a `Url`, the parts are written in scratch space first.
    writing: Writing
    columns: tuple[str, ...] | None = None  # If they are known, even an empty part has a header.

    def given(self, records: Records) -> "OutputSink":
        """Each task is sent the columns' types only if it has a use for them."""
        if self.writing.kind.typed or self.writing.partition_by:
            return self._replace(columns=Schema(records.columns or (), types_of(records.schema)))
        return self._replace(columns=records.columns and tuple(records.columns))

    def identity(self) -> tuple[Any, ...]:
        return tuple(self.writing), self.columns and tuple(self.columns), types_of(self.columns)

    def write(self, stream: Stream, context: TaskContext) -> None:
        local = context.env.scratch if isinstance(self.folder, Url) else self.folder
        path = os.path.join(local, f"attempt-{context.attempt}")
        batches, columns = self._batches(stream, context)
        writer: Any
        with self._explained():
            if self.writing.partition_by:
                from minimr.io.write.partitions import partition_writer

                writer = partition_writer(self.writing, path, columns, context.budget.data // 4)
            elif self.writing.has_parts:
                writer = RollingWriter(self.writing, path, columns)
            else:
                writer = FileWriter(path)
        context.closers.append(writer.close)
        for batch in batches:
            with self._explained():
                writer.write(batch)
        context.enter("write")
        with self._explained():
            parts = stored(writer.finish(), self.folder, self.writing, context.budget.data // 4)
        context.result.parts = parts
        context.result.records_out = sum(part.records for part in parts)
        for name, others in getattr(writer, "lacking", {}).items():
            context.result.fields["partition_by", name] = others

    def _batches(self, stream: Stream, context: TaskContext) -> tuple[Iterator[Batch], ColumnNames]:
        """With the declared types; and the columns that the files have even without any record."""
        columns, declared = self.columns, dict(self.writing.schema)
        filled = stream.batches()
        for first in filled:
            if first.size:
                filled, names = chain([first], filled), tuple(self.columns or ())
                columns = self.columns
                break
            columns = self.columns or (schema_of(first) if first.names else columns)
        else:
            columns = columns or Schema(types_of(columns), types_of(columns))
            names = tuple(
                dict.fromkeys([*(columns or ()), *(own for own in declared if not present(columns, [own]))])
            )
        batches = in_small_batches(BatchStream(filled, context))
        if declared:
            from minimr.io.write.declared import as_declared

            batches = (as_declared(batch, declared, self.writing.kind) for batch in batches)
            # The plan's own type for a column must not come back under another spelling of its name.
            declared |= {
                column_meant(own, names, ""): kind for own, kind in declared.items() if present(names, [own])
            }
        types = {**types_of(columns), **{name: (kind,) for name, kind in declared.items()}}
        return batches, Schema(names, types) if names or types else None

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise JobFailed(f"Cannot write the output in {self.folder}: {error}") from None
