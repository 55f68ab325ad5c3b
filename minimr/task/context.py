"""What an attempt at a task has to work with, and what it reports."""

import os
import time
from collections import ChainMap
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from minimr.data.batch import Cursor, Origin
from minimr.data.blobs import BlobReader, BlobWriter, Fetch, Location
from minimr.data.columns import ColumnNames, ExactNames
from minimr.data.record_file import SharedRecords
from minimr.errors import brief
from minimr.io.formats import Part
from minimr.keys import Key
from minimr.record import CallsRecord
from minimr.task.bad_records import BadRecordLog, Suspects
from minimr.task.budget import Budget
from minimr.task.failures import StepError
from minimr.task.meter import Meter, SlowItems
from minimr.task.narrow_rows import NarrowRows
from minimr.task.pacing import Pacer, RateRequest, RateSchedule
from minimr.task.range_tracker import RangeTracker
from minimr.task.usage import Use
from minimr.task.user_context import UserContext

if TYPE_CHECKING:
    from minimr.task.tracing import Trace

# These stand where the number of a piece of work says whose scratch file is meant.
_PRIVATE_SOURCE, CACHED = -1, -2


class IntermediateData(NamedTuple):
    """One task's records, kept in its scratch file for later tasks or for the caller."""

    file: SharedRecords
    columns: ColumnNames  # The keys of the records, if all were dicts.
    script_classes: Sequence[str] = ()
    first_number: int = 0  # Where the records have been numbered, the first one's.
    made_from: Any = None  # The source that its task has read, if errors are to name lines in that.


class TaskResult:
    """What an attempt did. Its size does not grow with the records."""

    def __init__(self) -> None:
        self.records_in = self.records_out = self.keys = self.bytes_spilled = self.units = 0
        self.passed: list[int] = []  # How many records its source gave, and then each operator.
        self.runs: list[Any] = []  # Each a `SortedRun`.
        self.key_sample: list[tuple[Key, float]] = []
        self.heavy: list[tuple[Key, int]] = []  # Its heaviest keys, with their records before any combining.
        self.watched: dict[int, int] = {}  # The records of each hot key that a reducer was asked to count.
        # By step, join side and part of the key, where -1 is the whole.
        self.key_kinds: dict[tuple[str, int, int], set[str]] = {}
        # By step and field: None if a record had it, else the columns of one that did not.
        self.fields: dict[tuple[str, str | int], tuple[str, ...] | None] = {}
        # Each as the step, a column that it reads, and another spelling of that: the ones that were read in its
        # place, and the ones that a record had as well as the column.
        self.taken_for: set[tuple[str, str, str]] = set()
        self.side_by_side: set[tuple[str, str, str]] = set()
        self.data: IntermediateData | None = None
        self.parts: list[Part] = []
        self.value: Any = None  # The answer of a task that plans or scans.
        self.counters: dict[str, float] = {}
        self.digest = 0  # Of its scratch file; 0 if it wrote none.
        self.location: Location | None = None
        # Times are seconds from the attempt's start.
        self.phases: list[tuple[str, float]] = []
        self.spills: list[float] = []
        self.calls: list[CallsRecord] = []
        self.seconds = self.cpu = 0.0
        self.peak_rss = 0
        self.worker = 0
        self.failed_on = ""  # The record that a failure names, less shortened than in its message.
        self.profile: Any = None  # Where its time went; see `profiler`.


class TaskOptions(NamedTuple):
    """What every task of one job goes by."""

    budget: Budget
    max_bad_records: int
    profile: bool
    max_errors: float = 0
    record_timeout: float | None = None
    kernels: str = "python"  # Or "arrow"; or "auto", to turn to Arrow once a task has shuffled many records.
    kept: str | None = None  # A folder of finished work, whose files outlast the job.
    run: str = ""  # Starts the names of this run's files in there.
    shared: bool = False  # Whether all hosts see the same files in there.
    earlier_uses: frozenset[Use] = frozenset()  # What that work has used, for each worker to check.


class WorkerEnvironment(NamedTuple):
    """A worker's place in one job."""

    host: str
    scratch: str
    options: TaskOptions
    fetch: Fetch | None = None
    book: Callable[[RateRequest], float] = RateSchedule().book  # A worker process asks the master's.
    nodes: frozenset[str] = frozenset()  # The store nodes that are local to it.


class TaskContext:
    """One attempt's files, budget and place in the input, and the result that it fills in."""

    def __init__(
        self,
        env: WorkerEnvironment,
        work: int,
        attempt: int,
        location: Location,
        tracker: RangeTracker,
        locations: dict[int, Location],
        cache: dict[str, Any],
        bad_records_folder: str | None,
    ) -> None:
        self.env = env
        self.budget = env.options.budget
        self.uses_arrow = env.options.kernels == "arrow"
        self.attempt = attempt
        self.tracker = tracker
        self.cache = cache  # Shared by the tasks of one stage on this worker.
        self.result = TaskResult()
        self.user_context = UserContext()
        self.is_guarded = False  # Whether calls must be undone if they fail; see `calling`.
        self.feeds_function: Container[object] = ()  # The operators whose records a function may change.
        self.narrow_rows: list[NarrowRows] = []  # So that an error can show the whole record.
        self.pacers: dict[object, Pacer] = {}  # By operator.
        self.meters: dict[object, Meter] = {}
        self.slowest = SlowItems()
        self.takes: int | None = None  # Set if a limit ends the task after so many records.
        self.empty_units = 0  # Of the tracker's units, those that stand for no record.
        self.trace: Trace | None = None
        self.suspects = Suspects()
        self.reading: Iterator[Any] | None = None  # A source's open input, from one commit to the next.
        self.location = location
        self.file = BlobWriter(location.path, work)
        self.private_file = BlobWriter(os.path.join(env.scratch, f"{attempt}.private"), _PRIVATE_SOURCE)
        private = {_PRIVATE_SOURCE: Location(env.host, self.private_file.path)}
        self.reader = BlobReader(ChainMap(private, locations), env.host, env.fetch)
        self.exact_names: ExactNames = frozenset()
        self.cursor: Cursor | Origin | None = None  # Where in the input the task is; see `origin`.
        self.bad_records = BadRecordLog(bad_records_folder, attempt, env.options.max_bad_records)
        self.closers: list[Callable[[], object]] = [
            self.file.close,
            self.private_file.close,
            self.bad_records.close,
        ]
        self._began = time.monotonic()

    @classmethod
    @contextmanager
    def for_example(cls, budget: Budget) -> Iterator["TaskContext"]:
        """Outside any job, to try a source, an operator or a sink by itself."""
        from tempfile import TemporaryDirectory

        with TemporaryDirectory() as folder:
            location, env = (
                Location("", os.path.join(folder, "0")),
                WorkerEnvironment("", folder, TaskOptions(budget, 0, False)),
            )
            context = cls(env, 0, 0, location, RangeTracker(), {0: location}, {}, None)
            context.enter("map")
            with closing(context.file), closing(context.private_file):
                yield context

    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def look(self) -> None:
        """To be called by any thread of the engine's as it wakes, while the profiler has put its own `look` here.

        Only the first thread to get the GIL after a long operator sees the task where that has ended.
        """

    def meter(self, step: str, role: str, functions: Sequence[Any]) -> Meter:
        """For the user's functions that the step calls in this role. Without `profile`, it has none to time."""
        key = step, role, *map(id, functions)
        if key not in self.meters:
            self.meters[key] = Meter(step, role, functions if self.env.options.profile else ())
        return self.meters[key]

    @property
    def origin(self) -> Origin | None:
        """The record of the input that is being worked on, if there is just one."""
        cursor = self.cursor
        return cursor.origin if isinstance(cursor, Cursor) else cursor

    @contextmanager
    def at(self, origin: Origin | None) -> Iterator[None]:
        """For work on another record than the one that was read last. An error leaves `origin` in place."""
        before, self.cursor = self.cursor, origin
        yield
        self.cursor = before

    def failure(self, step: str, *given: Any) -> StepError:
        """To be raised from an error in this step, whose function was perhaps `given` a record."""
        origin = self.origin
        for rows in self.narrow_rows:
            given = tuple(map(rows.whole, given))
        lines = [str(origin)] if origin else [f"on the record {brief(record, 400)}" for record in given]
        if given:
            self.result.failed_on = brief(given[0], 50_000)
        elif origin and origin.named.noun != "key":
            self.result.failed_on = brief(origin.record, 50_000)
        shown = [brief(record, 400) for record in given if origin]
        became = "".join(f", where the record is {text}" for text in shown if not lines[0].endswith(text))
        return StepError("\n  ".join([*lines, f"in the step {step!r}{became}"]))

    def records_read(self) -> int:
        """Ends a map's range."""
        return self.tracker.close() - self.bad_records.skipped.unreadable - self.empty_units

    def enter(self, phase: str) -> None:
        phases = self.result.phases
        if not phases or phases[-1][0] != phase:
            phases.append((phase, self.elapsed()))

    @contextmanager
    def phase(self, phase: str) -> Iterator[None]:
        """A phase inside another, which is not about the current record."""
        before = self.result.phases[-1][0]
        self.enter(phase)
        with self.at(None):
            yield
        self.enter(before)

    def note_spill(self, size: int) -> None:
        self.result.bytes_spilled += size
        self.result.spills.append(self.elapsed())


class Task(Protocol):
    def run(self, context: TaskContext) -> None: ...
