"""Fusion: operators are added to a pipeline until a shuffle or an output ends it, and only then do its tasks run."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from minimr.data.columns import ColumnNames
from minimr.data.schema import Schema
from minimr.plan.stages import Done
from minimr.task.context import IntermediateData
from minimr.task.operator import Operator
from minimr.task.record_ids import RecordIds
from minimr.task.task import Source


class SourceSpec(NamedTuple):
    """A `TaskSpec` whose task has only its source so far."""

    source: Source
    weight: float = 1
    label: str | None = None
    size: int | None = None
    homes: tuple[str, ...] = ()
    prefers: int | None = None


StepCount = tuple[int, Literal["records_in", "records_out"]]  # A step's number, and a key of its record.


class Pipeline(NamedTuple):
    """Tasks that differ only in their sources, and that have no sink yet."""

    sources: Iterable[SourceSpec]  # Endless, perhaps, if a limit follows.
    size: int  # Bytes of input.
    lines: tuple[str, ...]  # What it does so far, for `explain`.
    operators: tuple[Operator, ...] = ()
    kind: str = "map"
    step: int | None = None  # If set, its tasks are this step's. Otherwise they are the sink's.
    needs: tuple[int, ...] = ()  # The stages whose scratch files it reads.
    divisible: bool = True
    afterwards: tuple[Callable[[Done], None], ...] = ()  # To be shown what its tasks did.
    from_files: bool = False  # Whether each record's file is known.
    ids: RecordIds | None = None  # Set if each record has an id, and a sample may ask for it.
    records: int | None = None  # How many its sources give, if that is known.
    counted: tuple[tuple[int, StepCount], ...] = ()  # What the records after so many operators count toward.

    @property
    def concurrency(self) -> int | None:
        """On how many workers its tasks may run, if not on all."""
        return min(filter(None, (own.options.concurrency for own in self.operators)), default=None)

    def then(self, operator: Operator, line: str = "") -> "Pipeline":
        return self._replace(
            operators=(*self.operators, operator),
            lines=(*self.lines, line) if line else self.lines,
            kind="map" if self.kind == "limit" else self.kind,
            ids=None if operator.reads_ahead else self.ids,
        )


class Records(NamedTuple):
    """A node's records, as the pipelines that will give them one after the other.

    >>> from minimr.ops.map import Map
    >>> files = Records([Pipeline([], 30, ("read a",)), Pipeline([], 12, ("read b",))])
    >>> files.size, [pipeline.lines for pipeline in files.then(Map(str), "map str").pipelines]
    (42, [('read a', 'map str'), ('read b', 'map str')])
    """

    pipelines: Sequence[Pipeline]
    columns: ColumnNames = None
    uniform: bool = False  # Whether each record has exactly those columns.
    step: int = 0  # The last that has worked on them.
    tables: Sequence[tuple[str, tuple[str, ...]]] = ()  # If the files differ in their columns: each one's.
    stored: Sequence[IntermediateData] | None = None  # Set if the pipelines do nothing but read this.
    is_known: bool = False  # Whether all have been seen, so that `columns` is None only if they are no dicts.
    # The columns that `types` names, for records such as JSON's whose other columns only reading can tell.
    stated: Schema | None = None

    @property
    def schema(self) -> ColumnNames:
        """The columns as far as they tell types."""
        return self.stated if self.columns is None else self.columns

    @property
    def size(self) -> int:
        return sum(pipeline.size for pipeline in self.pipelines)

    def then(self, operator: Operator, line: str = "") -> "Records":
        return self.changed(lambda pipeline: pipeline.then(operator, line))

    def changed(self, change: Callable[[Pipeline], Pipeline]) -> "Records":
        """With other records from each pipeline."""
        return self._replace(pipelines=list(map(change, self.pipelines)), stored=None, is_known=False)
