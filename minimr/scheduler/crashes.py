"""Finding the record that ends a task's workers, as in section 4.6 of the MapReduce paper.

One death proves nothing: the worker may have been killed from outside. So the retry is traced, and only a record
in which two attempts have died is the culprit. `task.tracing` is the workers' side.
"""

from minimr.config.spec import Settings
from minimr.data.blobs import Location
from minimr.record import BadRecordNote
from minimr.scheduler.protocol import Backend
from minimr.scheduler.scheduler import TaskSpan
from minimr.task.bad_records import Suspects, too_many_errors, where

DEATHS_TO_FIND = 3  # The retries that it takes to convict one record of a batch.


class CrashTracker:
    """Reads the trace that a dead attempt has left, and tells later attempts which records to watch or skip."""

    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.traces: dict[int, Location] = {}  # By running attempt.
        self._backend = backend
        self._settings = settings
        self._struck: set[int] = set()  # Spans that have lost a worker.
        # By stage and task, since a suspect may be in a tail that has been taken over.
        self._suspects: dict[tuple[int, int], Suspects] = {}
        self._last_seen: dict[int, BadRecordNote] = {}  # By span.
        self._culprits = 0

    def suspects(self, span: TaskSpan) -> Suspects | None:
        """None if the span need not be traced."""
        nothing_yet = Suspects() if span.id in self._struck else None
        return self._suspects.get((span.stage, span.task.number), nothing_yet)

    def explained(self, cause: str) -> str:
        if (limit := self._settings.record_timeout) and "SIGALRM" in cause:
            return f"one call took longer than the `record_timeout` of {limit:g} s"
        return cause

    def died(self, attempt: int, span: TaskSpan, cause: str) -> bool:
        """Whether this death has shown a record that the next attempt will skip."""
        from minimr.task.tracing import TRACE_SIZE, Evidence

        self._struck.add(span.id)
        self._last_seen.pop(span.id, None)
        try:
            evidence = Evidence.of(self._backend.fetch(self.traces[attempt], [(0, TRACE_SIZE)])[0])
        except (KeyError, OSError):
            return False
        if not evidence.marks:
            return False
        known, task = self.suspects(span) or Suspects(), (span.stage, span.task.number)
        self._suspects[task] = known._replace(marks=known.marks | evidence.marks)
        # Of several records in progress, none can be named until it was there at two deaths.
        convicted = evidence.last in known.marks & evidence.marks
        if evidence.note is None or not (convicted or evidence.marks == {evidence.last}):
            return False
        self._last_seen[span.id] = note = evidence.note
        note["cause"] = cause
        if not convicted or not self._settings.max_errors:
            return False
        self._culprits += 1
        if self._culprits > self._settings.max_errors >= 1:
            raise too_many_errors(note, self._settings.max_errors)
        culprits = {**known.culprits, evidence.last: cause}
        self._suspects[task] = self._suspects[task]._replace(culprits=culprits)
        return True

    def last_seen(self, span: TaskSpan, cause: str) -> str:
        """Lines for the message of a task that has been given up."""
        if (note := self._last_seen.get(span.id)) is None or note["cause"] != cause:
            return ""
        advice = "" if self._settings.max_errors else "\n  To skip such records, set `max_errors`."
        return f"\n  {where(note)}{advice}"
