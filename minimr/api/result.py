"""What a run gives back."""

import os
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, Generic, TypeVar

from minimr.config.project import Project
from minimr.data.batch import Batch
from minimr.data.columns import ColumnNames
from minimr.data.record_file import RecordFile
from minimr.io.read.published import read_back, versions_of
from minimr.ops.given import Given
from minimr.plan.node import Node
from minimr.record import RunRecord
from minimr.task.intermediate import batches_in

T = TypeVar("T", covariant=True)


class Result(Generic[T]):
    """Iterates lazily over the output records, as often as needed. It can also be another job's input."""

    def __init__(
        self,
        record: RunRecord,
        returned: RecordFile | None,
        columns: ColumnNames,
        inputs: list[str],
        project: Project,
        outputs: Sequence[RunRecord] = (),
    ) -> None:
        """The records are `returned`, or else in the record's output. `outputs` has the record beside each one."""
        self.record = record
        self.counters = record["counters"]
        self.columns = columns
        self.inputs = inputs  # The files and folders that its records come from.
        self._returned, self._project, self._outputs = returned, project, outputs
        self._written = versions_of(record["output"]) if returned is None else None

    def of_each_output(self) -> "list[Result[Any]]":
        """A result for each output of the run, in the order of their steps."""
        return [
            Result(own, None, tuple(own["output"]["columns"] or ()) or None, self.inputs, self._project)
            for own in self._outputs
        ]

    def __iter__(self) -> Iterator[T]:
        return chain.from_iterable(self.batches())

    def batches(self) -> Iterator[Sequence[T]]:
        """The records, a list at a time."""
        return (list(batch.records()) for batch in self._batches())

    def _batches(self) -> Iterator[Batch]:
        if self._returned is None:
            assert self._written is not None
            yield from read_back(self._written)
            return
        for block in self._returned.blocks:
            with self._project:
                batches = [batch for batch, _ in batches_in(self._returned.read(block)[0], block.records)]
            yield from batches

    def to_pandas(self) -> Any:
        """The records as a DataFrame: a column for each key of dicts, or for each position of tuples."""
        from minimr.data.frames import to_pandas

        return to_pandas(list(self._batches()), self.columns)

    def plan_node(self) -> Node:
        return Given(self, self.inputs)

    def report(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        """Writes the run's report as html, svg, text, json or trace. By default the extension decides."""
        from minimr.report.rendering import write_report
        from minimr.report.verdict import Verdict

        write_report([Verdict(self.record)], os.fspath(path), format, self.inputs)

    def _repr_html_(self) -> str:
        """A notebook shows the verdict and the timeline."""
        from minimr.report.svg import svg
        from minimr.report.verdict import Verdict

        return str(svg([Verdict(self.record)]))

    def __repr__(self) -> str:
        return f"<minimr.Result of {self.record['name']!r}, {self.record['seconds']:.2f} s>"
