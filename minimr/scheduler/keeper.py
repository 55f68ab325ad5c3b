"""All that the master knows of resuming."""

from collections.abc import Collection, Iterable

from minimr.plan.stages import Stage
from minimr.scheduler.events import KeptSpan
from minimr.scheduler.protocol import Ready, Succeeded
from minimr.scheduler.scheduler import TaskSpan
from minimr.task.budget import Budget


class WorkKeeper:
    """Keeps the work that a run commits, and has what earlier runs have kept. This base keeps and has none."""

    first_span = 0  # Earlier runs have given out the numbers below this.

    def hear(self, message: Ready | Succeeded) -> None:
        """Is shown each of these, also from an attempt that no longer counts."""

    def awaits_workers(self) -> bool:
        """Whether it must hear from more of them before it can tell which work still holds."""
        return False

    def begin_stage(self, number: int, stage: Stage, read: Iterable[int]) -> list[tuple[KeptSpan, ...]]:
        """Each task's kept spans. The stage replaces any from `number` on, and can `read` these spans' files."""
        return [()] * len(stage.specs)

    def adopt(self, span: int, attempt: int) -> Succeeded:
        """The result of a kept span, as if this attempt had given it."""
        raise KeyError(span)

    def budget_for(self, span: TaskSpan) -> Budget | None:
        """The budget that the rest of a kept task must run under, if it is not the job's."""
        return None

    def commit_after(self) -> float | None:
        """The seconds that an attempt may now work before it commits."""
        return None

    def commit(self, span: TaskSpan, result: Succeeded) -> None:
        """A result that is `unclosed` is held back until `note_closed`."""

    def note_closed(self, attempts: Iterable[int]) -> None:
        """Their worker has closed its `per_worker` objects."""

    def note_freed(self, spans: Collection[int]) -> None:
        """Their files have been removed."""

    def save(self) -> None:
        """Makes what it has been told outlast the run."""
