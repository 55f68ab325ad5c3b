"""The terms between a planner and the master."""

from collections.abc import Generator, Mapping, Sequence
from math import ceil
from typing import Any, NamedTuple, TypeVar

from minimr.data.shipping import Shared
from minimr.errors import JobFailed
from minimr.shuffle.runs import SortedRun
from minimr.task.bad_records import FunctionName
from minimr.task.budget import Budget
from minimr.task.context import Task, TaskResult
from minimr.task.failures import failure_of

T = TypeVar("T")

_LARGEST_SPLIT = 256_000_000
_SMALLEST_SPLIT = 256_000
_APART_SPLIT = 64_000_000
_LARGEST_RANGE = 1_000_000_000


class Replan(JobFailed):
    """Running has shown that the plan was wrong. The job starts over, with these fields of `ResolvedJob` changed."""

    def __init__(self, **changes: Any) -> None:
        super().__init__("The job must be planned again.")
        self.changes = changes


def planning_failure(error: Exception, where: str) -> JobFailed:
    """Words the fault of a plugin that runs in the master as that of one that runs in a worker."""
    failure = failure_of(error, where)
    failed = JobFailed(failure.message)
    failed.traceback = failure.traceback
    return failed


class TaskSpec(NamedTuple):
    task: Task
    weight: float = 1  # Its share of the stage's work. The heaviest reducers start first.
    label: str | None = None  # What a map reads.
    size: int | None = None
    homes: tuple[str, ...] = ()  # The store nodes that hold its block.
    prefers: int | None = None  # The worker that should run it, if that one is free.


class StagePart(NamedTuple):
    """For `explain`: the pipelines of a stage that end in one sink, each as lines of text."""

    name: str  # Such as "2", or "2a" if the stage has several.
    pipelines: Sequence[Sequence[str]]


class Stage(NamedTuple):
    """Tasks that can all run at once."""

    step: int
    kind: str
    specs: Sequence[TaskSpec]
    needs: tuple[int, ...] = ()  # The stages whose scratch files its tasks read.
    divisible: bool = False  # Whether an idle worker may take over a task's tail.
    first_index: int = 0
    retained: frozenset[int] | None = None  # If set, no stage to come will read any other earlier one.
    parts: Sequence[StagePart] = ()  # Empty if it only prepares for another stage.
    concurrency: int | None = None  # If set, only so many workers run its tasks.
    most_inputs: Mapping[FunctionName, int] = {}  # For each function whose input has a known bound.
    steps: frozenset[str] = frozenset()  # All that its tasks, or later ones of the same pipelines, work for.


class Done(NamedTuple):
    """What the tasks of one or more stages did."""

    stages: tuple[int, ...]
    # In input order, each with the number of its task. A takeover makes two of one number.
    numbered: list[tuple[int, TaskResult]]
    names: tuple[str, ...] = ()  # Of its `StagePart`s.

    @classmethod
    def of(cls, parts: Sequence["Done"]) -> "Done":
        stages = tuple(dict.fromkeys(stage for part in parts for stage in part.stages))
        names = tuple(dict.fromkeys(name for part in parts for name in part.names))
        return cls(stages, [entry for part in parts for entry in part.numbered], names)

    @property
    def name(self) -> str:
        return " and ".join(f"stage {name}" for name in self.names)

    @property
    def size(self) -> int:
        """Bytes shuffled."""
        return sum(run.size for run in self.runs)

    @property
    def results(self) -> list[TaskResult]:
        return [result for _, result in self.numbered]

    @property
    def runs(self) -> list[SortedRun]:
        return Shared(run for result in self.results for run in result.runs)


Planning = Generator[Stage, Done, T]


class Sizing(NamedTuple):
    """How finely to divide work."""

    workers: int
    budget: Budget
    split_size: int | None
    apart: bool = False  # Whether one file's tasks must not depend on the other files or on the workers.

    def split_for(self, size: int) -> int:
        if self.apart:
            return self.split_size or _APART_SPLIT
        # Each further split repeats keys that the reducers must merge. Takeovers even out the ends of few.
        return self.split_size or max(ceil(size / self._shares(size, _LARGEST_SPLIT, 1)), _SMALLEST_SPLIT)

    def reducers_for(self, size: int) -> int:
        # Every reducer visits every run, so a large job wants few. Slices keep their memory bounded.
        return self.workers if size < 1_000_000 else min(self._shares(size, _LARGEST_RANGE, 2), 100_000)

    def _shares(self, size: int, largest: int, each: int) -> int:
        return self.workers * max(each, ceil(size / largest / self.workers))
