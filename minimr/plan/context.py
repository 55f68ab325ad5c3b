"""What the planner offers to a node: facts about its place in the plan, and a few ways to get work done."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from minimr.data.columns import ColumnNames, Names, merged_columns
from minimr.data.schema import derived
from minimr.errors import InvalidJob
from minimr.plan.fusion import Ending, StageBuilder
from minimr.plan.pipeline import Pipeline, Records, SourceSpec
from minimr.plan.settings import Distribution, PlannedRun
from minimr.plan.stages import Done, Planning, Sizing, Stage, TaskSpec
from minimr.record import StepRecord
from minimr.task.context import IntermediateData
from minimr.task.intermediate import IntermediateSink, IntermediateSource, StoredRange
from minimr.task.operator import Operator
from minimr.task.record_ids import RecordIds
from minimr.task.task import Sink


class Input(Protocol):
    """What a node without inputs reads. It is found before any work."""

    @property
    def size(self) -> int: ...

    @property
    def columns(self) -> ColumnNames: ...

    @property
    def paths(self) -> Sequence[str]:
        """The local files and folders that it reads, which no output may replace."""

    @property
    def nodes(self) -> Sequence[str]:
        """The nodes of the store that it reads from."""


class Demand(NamedTuple):
    """What later nodes ask of a node."""

    columns: Names
    readers: int
    ids: bool
    whole: bool  # False if only limits read it, so that the job may end before it has given all records.
    top: int | None  # Set if its only reader is a limit.


class PlanContext:
    """One node's means of planning. The methods that run tasks are generators, to be used with `yield from`.

    >>> import minimr
    >>> from minimr.plan.node import Node
    >>> class Pause(Node):
    ...     def plan(self, context, inputs):
    ...         return (yield from context.store(inputs[0], line="pause"))
    >>> print(minimr.Dataset(Pause([minimr.records([1]).plan_node()], None)).map(str).explain())
    Stage 1, fused into one task for each split or reducer
      read the given records
      pause
    <BLANKLINE>
    Stage 2
      read the records of stage 1
      map str
      return the records
    """

    # Set for each pass over the plan.
    sizing: Sizing
    stages: StageBuilder

    def __init__(
        self, run: PlannedRun, demand: Demand, step: int, notes: StepRecord, distribution: Distribution
    ) -> None:
        self.run = run
        self.demand = demand
        self.step = step
        self.notes = notes  # The step's part of the run record.
        self.name = notes["name"]
        self.distribution = distribution
        self.input: Input | None = None  # For `Node.prepare` to set.
        self.made_from: Sequence[str] = ()  # Files from which an earlier job has made its records.
        self.needed_objects: Sequence[Any] = ()  # The user's, to be sent beside the node's functions.
        self.outcome: Any = None  # What the node leaves for the end of the run.
        self.retained: tuple[int, ...] = ()  # The stages whose files that needs.

    def apply(self, records: Records, operator: Operator, line: str = "") -> Records:
        """Adds an operator to the pipelines. Nothing runs yet."""
        return records.then(operator.in_step(self.name), line)

    def end(self, records: Records, sink: Sink, line: str) -> Planning[Done]:
        """Runs the pipelines into a sink."""
        return (yield from self.end_all([(records, sink, line)]))[0]

    def end_all(self, ends: Sequence[tuple[Records, Sink, str]]) -> Planning[list[Done]]:
        endings = [Ending(own.pipelines, [sink] * len(own.pipelines), line) for own, sink, line in ends]
        return list(map(Done.of, (yield from self.stages.run(endings, self.step))))

    def run_tasks(self, kind: str, specs: Sequence[TaskSpec], needs: tuple[int, ...] = ()) -> Planning[Done]:
        """Runs tasks that prepare for others and give no records, such as those that count keys."""
        return (yield Stage(self.step, kind, specs, needs))

    def store(
        self,
        records: Records,
        with_origins: bool = True,
        enough: int | None = None,
        line: str = "store the records in scratch space",
        with_lines: bool = False,
    ) -> Planning[Records]:
        """Runs the pipelines into scratch space, or only until `enough` have come out, and reads that.

        `with_origins`, the records keep their files and ids, and `with_lines` or under a checkpoint also
        their lines.
        """
        if records.stored is not None:
            return records
        pipelines = [
            own if with_origins else own._replace(from_files=False, ids=None) for own in records.pipelines
        ]
        ending = Ending(pipelines, [IntermediateSink(own.from_files, own.ids) for own in pipelines], line)
        [all_done] = yield from self.stages.run([ending], records.step, enough, self.sizing.workers)
        parts, done = list[IntermediateData](), Done.of(all_done)
        needs = done.stages
        for pipeline, own in zip(pipelines, all_done):
            # A line is found by reading again, so all that the pipeline has read must stay, as in a checkpoint.
            sources = (
                [spec.source for spec in pipeline.sources]
                if pipeline.from_files and (with_lines or self.sizing.apart)
                else []
            )
            needs += pipeline.needs if sources else ()
            parts += [r.data._replace(made_from=sources and sources[n]) for n, r in own.numbered if r.data]
        like = Pipeline(
            [],
            0,
            (f"read the records of {done.name}",),
            needs=needs,
            from_files=any(own.from_files for own in pipelines),
            ids=RecordIds(None) if all(own.ids for own in pipelines) else None,
        )
        columns = records.columns or merged_columns([part.columns for part in parts])
        if columns and records.columns is None and records.stated:
            columns = derived({name: [(records.stated, name)] for name in columns})
        return self.read_stored(parts, records._replace(pipelines=[like], columns=columns))

    def read_stored(self, parts: Sequence[IntermediateData], like: Records, apart: bool = False) -> Records:
        """`like`, whose one pipeline now reads these parts. If they are to stay `apart`, no task reads two."""
        label = f"the records of step {self.run.notes[like.step]['name']!r}"
        size = sum(part.file.size for part in parts)
        groups = [[part] for part in parts] if apart or self.sizing.apart else [parts]
        splits = (split for group in groups for split in _divided(group, self.sizing.split_for(size)))
        sources = [SourceSpec(IntermediateSource(ranges), own, label, own) for ranges, own in splits]
        # An empty input still has one task, so that it gives an output.
        sources = sources or [SourceSpec(IntermediateSource([]), 0, label, 0)]
        records = sum(part.file.records for part in parts)
        pipeline = like.pipelines[0]._replace(sources=sources, size=size, records=records)
        return like._replace(pipelines=[pipeline], stored=parts, is_known=True)

    def note_shuffle(self, operation: str = "reduce", in_order: bool = False) -> None:
        """For `Node.prepare`, so that even the record of a run that fails early says what the step is."""
        reducers, partitioner, _ = self.distribution
        self.notes.update({"operation": operation, "partitioner": partitioner.name})
        if reducers:
            self.notes["fixed_reducers"] = True
        if in_order and not getattr(partitioner.plugin, "ordered", False):
            raise InvalidJob(
                f"`sort: true` needs a partitioner of key ranges, such as auto or skd, not {partitioner.name}."
            )


def _divided(parts: Sequence[IntermediateData], split_size: int) -> Iterator[tuple[list[StoredRange], int]]:
    """Splits of about this size, each with its size."""
    ranges: list[StoredRange] = []
    size = 0
    for part in parts:
        file = part.file
        step = max(1, file.blocks * split_size // file.size)
        for start in range(0, file.blocks, step):
            ranges.append((part, range(start, min(start + step, file.blocks))))
            size += file.size * len(ranges[-1][1]) // file.blocks
            if size * 2 >= split_size:
                yield ranges, size
                ranges, size = [], 0
    if ranges:
        yield ranges, size
