"""What passes between the master and a worker, each message as one pickle, and the back end that carries it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from minimr.config.project import Project
from minimr.data.blobs import Blob, Location
from minimr.io.formats import Part
from minimr.task.bad_records import CallCounts, ErrorLimit, FunctionName, Skipped, Suspects
from minimr.task.budget import Budget
from minimr.task.context import Task, TaskOptions, TaskResult, WorkerEnvironment
from minimr.task.failures import Failure
from minimr.task.range_tracker import Position, Remainder
from minimr.task.usage import Usage, Use


class Setup(NamedTuple):
    """Begins a job on a worker."""

    job: int
    env: WorkerEnvironment
    folder: str  # The working directory.
    path: Sequence[str]  # For imports.
    environment: Mapping[str, str]
    functions: bytes  # A pickled `ScriptState`.


class Assign(NamedTuple):
    """Starts an attempt at a task's input from `start` to `stop`."""

    attempt: int
    span: int
    cache: int  # Tasks with the same number may share what they have loaded.
    task: Task | bytes  # Pickled apart, so that a failure to load it is the attempt's.
    start: Position
    stop: Position
    locations: Mapping[int, Location]  # Adds to those that the worker has been told since it was `Ready`.
    nodes: frozenset[str] = frozenset()  # The store nodes that are local to the worker.
    bad_records_folder: str | None = None
    place: tuple[int, int] = (0, 0)  # The stage, and the task within it.
    name: str = ""  # Of its step and kind, for a back end that shows its tasks.
    commit_after: float | None = None  # Seconds after which it should stop, and leave the rest to another.
    suspects: Suspects | None = None  # Set if its calls must be traced.
    budget: Budget | None = None  # In place of the job's, where `start` and `stop` were found under another.
    error_limit: ErrorLimit = ErrorLimit()
    worker_index: int = 0
    peers: int | None = None  # Under `concurrency`, how many workers of this machine run the stage.


class TrySplit(NamedTuple):
    """Asks an attempt to give up its tail, for a takeover. It answers with `SplitOff`."""

    attempt: int
    ways: int = 2  # It is to give up one of so many equal shares.


class Close(NamedTuple):
    """Asks a worker to end its attempt soon, and to close its `per_worker` objects. It answers with `Closed`."""


class Closed(NamedTuple):
    failure: Failure | None = None


class Rest(NamedTuple):
    """The job is over: let go of its data."""


class Ready(NamedTuple):
    """The worker has loaded the job's code, or says why it cannot."""

    job: int
    host: str
    failure: Failure | None = None
    kept: str | None = None  # From the back end, if the host keeps finished work in a folder of its own.
    # Those of `TaskOptions.earlier_uses` that it finds changed. None if the worker has not been asked.
    outdated: frozenset[Use] | None = None
    code_bytes: int = 0


class Queued(NamedTuple):
    """From a back end whose attempts wait for a slot. Until `Started`, the wait counts for no time limit."""

    attempt: int


class Started(NamedTuple):
    attempt: int


class Heartbeat(NamedTuple):
    attempt: int
    fraction: float
    units: int  # Records of a map, keys of a reduce, rows of a join.
    seconds_left: float
    cpu: float  # Share of one core since the last heartbeat.
    rss: int
    tallies: Mapping[FunctionName, CallCounts] = {}


class SplitOff(NamedTuple):
    attempt: int
    position: Position | None


class Succeeded(NamedTuple):
    attempt: int
    task_result: TaskResult
    skipped: Skipped = Skipped()
    rest: Remainder | None = None  # What it has left undone, in order to commit.
    checksums: Mapping[str, int] = {}  # Of some of its `files`.
    usage: Usage | None = None  # Set if the job can keep its work.
    unclosed: bool = False  # Whether its worker has `per_worker` objects to close.

    @property
    def local_parts(self) -> list[Part]:
        return [part for part in self.task_result.parts if not part.remote]

    @property
    def files(self) -> list[str]:
        """What it has written on the master's disks."""
        parts = [part.path for part in self.local_parts]
        return parts + ([self.skipped.path] if self.skipped.path else [])

    def with_files(self, moved: Mapping[str, str]) -> "Succeeded":
        self.task_result.parts = [
            part._replace(path=moved.get(part.path, part.path)) for part in self.task_result.parts
        ]
        return self._replace(skipped=self.skipped._replace(path=moved.get(self.skipped.path or "")))


class Tracing(NamedTuple):
    """Where to look for the record that the attempt was at, should its worker die."""

    attempt: int
    location: Location


class Failed(NamedTuple):
    attempt: int
    failure: Failure
    task_result: TaskResult  # Only its timings.
    error: BaseException | None = None  # The exception itself, if it happened in this process.
    unclosed: bool = False


class Question(NamedTuple):
    """From a worker to its back end, which the master does not hear. The worker waits for the `Answer`."""

    number: int
    subject: Any


class Answer(NamedTuple):
    number: int  # The question's.
    value: Any


class Printed(NamedTuple):
    text: str
    stream: str  # stdout or stderr


class Logged(NamedTuple):
    fields: dict[str, Any]  # Of a `logging.LogRecord`.
    handled: bool  # By a handler that only the worker has.


class Warned(NamedTuple):
    text: str
    category: tuple[tuple[str, str], ...]  # The module and name of its class, then those of each base class.
    file: str
    line: int
    module: str | None


class Died(NamedTuple):
    """From the back end, which replaces the worker if it can."""

    cause: str
    host_lost: str | None = None  # A host whose scratch files went with it.
    blame: bool = True  # False if its attempt never got a slot, which costs no retry.
    stopped_for: float = 0  # The seconds for which a signal had held it, if that is why it was killed.


ToWorker = Assign | TrySplit | Close
FromWorker = (
    Ready
    | Queued
    | Started
    | Heartbeat
    | SplitOff
    | Closed
    | Tracing
    | Succeeded
    | Failed
    | Printed
    | Logged
    | Warned
    | Died
)
News = list[tuple[int, FromWorker]]  # Each message with its worker.


class Launch(NamedTuple):
    """What a back end needs to know of one job."""

    functions: Sequence[Any]
    project: Project
    scratch: str | None
    options: TaskOptions
    inputs: Sequence[str]  # Paths that every worker must be able to read.
    outputs: Sequence[str]  # Folders that every worker must be able to write in.
    nodes: Sequence[str]  # The folders of the store nodes that the job reads.
    strict: bool  # Whether every one of those needs a worker.


class Backend(Protocol):
    """Numbered workers, with their scratch space. It serves one job at a time, from `begin` to `end`."""

    name: str
    # Where its workers are. Only a back end with the same `place` can read the files that it keeps.
    place: str

    @property
    def workers(self) -> int:
        """How many there are, or soon will be."""

    def default_memory(self) -> int: ...

    def begin(self, launch: Launch) -> None:
        """Makes scratch space and ships the code. Each worker then reports `Ready`, as does any later one."""

    def expect(self, workers: int) -> None:
        """Hears how many workers the job could keep busy now. A cluster may grow to that."""

    def nodes_of(self, worker: int) -> frozenset[str]: ...

    def machines(self) -> Mapping[int, str]:
        """The machine of each worker, whether it is ready or still starting."""

    def send(self, worker: int, message: ToWorker) -> None:
        """Never fails: a dead worker is reported by `receive`."""

    def receive(self, timeout: float) -> News: ...

    def kill(self, worker: int) -> None:
        """Stops the worker's task and replaces the worker. Nothing more is heard from the old one."""

    def fetch(self, location: Location, blobs: Sequence[Blob]) -> list[bytes]:
        """Reads from any worker's scratch file, or raises OSError."""

    def keep(self, locations: Sequence[Location]) -> tuple[list[Location], Callable[[], None]]:
        """Lets scratch files outlast the job and the back end, on their own hosts, or raises OSError.

        Gives their new locations, and a function that removes them.
        """

    def discard(self, locations: Sequence[Location]) -> None:
        """Removes scratch files that nothing needs any more. It neither waits nor fails."""

    def end(self) -> None:
        """Stops what still runs and clears the scratch space, even if `begin` failed."""

    def close(self) -> None: ...


def share_nodes(nodes: Sequence[str], worker: int, workers: int) -> frozenset[str]:
    """Deals nodes to workers on one machine, so that each node has a worker and each worker a node."""
    groups = min(workers, len(nodes))
    return frozenset(nodes[worker % groups :: groups]) if nodes else frozenset()
