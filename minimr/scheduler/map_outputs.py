"""What the attempts that count have produced, and which workers know where it is."""

from collections.abc import Iterable

from minimr.config.spec import Settings
from minimr.data.blobs import Location
from minimr.errors import JobFailed
from minimr.plan.stages import Done
from minimr.scheduler.protocol import Succeeded
from minimr.scheduler.scheduler import Scheduler
from minimr.task.bad_records import ErrorLimit, summed, too_many_bad_records
from minimr.task.context import TaskResult


class MapOutputTracker:
    """Holds each committed attempt's result, and fails the job once those have skipped too many records."""

    def __init__(self, scheduler: Scheduler, settings: Settings) -> None:
        self._scheduler = scheduler
        self._settings = settings
        self._unreadable = 0
        self.error_limit = ErrorLimit(settings.max_errors)
        self._results: dict[int, Succeeded] = {}
        self._told: dict[int, set[int]] = {}  # By worker, the stages whose locations it has.

    def enter(self, result: Succeeded) -> None:
        self._results[result.attempt] = result

    def commit(self, attempt: int) -> None:
        """Counts the skipped records of a result that has been entered."""
        skipped = self._results[attempt].skipped
        self._unreadable += skipped.unreadable
        if skipped.last_unreadable and self._unreadable > self._settings.max_bad_records:
            raise JobFailed(too_many_bad_records(skipped.last_unreadable, self._settings.max_bad_records))
        if skipped.tallies:
            self.error_limit = self.error_limit._replace(
                before=summed([self.error_limit.before, skipped.tallies])
            )
            self.error_limit._replace(sees_all=False).check()

    def revoke(self, attempt: int) -> None:
        """Its work has been done again or dropped, so the locations that workers know may be stale."""
        skipped = self._results.pop(attempt).skipped
        self._unreadable -= skipped.unreadable
        self.error_limit = self.error_limit._replace(
            before=summed([self.error_limit.before], [skipped.tallies])
        )
        self._told.clear()

    def result(self, attempt: int) -> Succeeded:
        return self._results[attempt]

    def task_result(self, attempt: int) -> TaskResult:
        return self._results[attempt].task_result

    def done(self, stage: int) -> Done:
        return Done((stage,), [(number, result.task_result) for number, result in self._committed(stage)])

    def results(self) -> list[Succeeded]:
        """Of all committed work, in input order."""
        stages = range(len(self._scheduler.stages))
        return [result for stage in stages for _, result in self._committed(stage)]

    def _committed(self, stage: int) -> list[tuple[int, Succeeded]]:
        spans = self._scheduler.committed(stage)
        return [(span.task.number, self._results[span.winner]) for span in spans if span.winner is not None]

    def locations(self, stages: Iterable[int]) -> dict[int, Location]:
        spans = (span for stage in stages for span in self._scheduler.stages[stage].spans)
        return {span.id: at for span in spans if (at := self.location(span.id))}

    def location(self, span: int) -> Location | None:
        winner = self._scheduler.spans[span].winner
        return None if winner is None else self.task_result(winner).location

    def news_for(self, worker: int, stages: Iterable[int]) -> dict[int, Location]:
        """The locations that the worker lacks. Sending all with each task would grow with tasks squared."""
        told = self._told.setdefault(worker, set())
        untold = set(stages) - told
        told |= untold
        return self.locations(untold)

    def forget(self, worker: int) -> None:
        self._told.pop(worker, None)
