"""What the scheduler hears, and what it orders."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from minimr.task.range_tracker import Position, Remainder


class KeptSpan(NamedTuple):
    """A span of a task's input that an earlier run has committed."""

    span: int  # It keeps its number, by which its result refers to its file.
    start: Position
    stop: Position
    digest: int
    host: str | None
    readable: bool


class QueuedTask(NamedTuple):
    """One task of a new stage."""

    number: int
    homes: tuple[str, ...] = ()  # The store nodes that hold its block.
    prefers: int | None = None  # A worker.
    kept: tuple[KeptSpan, ...] = ()  # In order, and without overlaps.


class StageAdded(NamedTuple):
    tasks: Sequence[QueuedTask]  # In the order in which they should start.
    needs: tuple[int, ...] = ()  # The stages whose files it reads.
    divisible: bool = False  # Whether an idle worker may take over the tail of a task.
    retained: frozenset[int] | None = None  # If set, no stage to come will read any other earlier one.
    concurrency: int | None = None  # If set, only so many workers run it.


class WorkersListed(NamedTuple):
    """The machine of each worker that there is, whether it is ready or still starting."""

    machines: Mapping[int, str]


class WorkerJoined(NamedTuple):
    worker: int
    nodes: frozenset[str] = frozenset()


class WorkerLost(NamedTuple):
    worker: int
    cause: str
    blame: bool = True  # Whether it costs its attempt a retry.
    cured: bool = False  # The cause has been removed, so the span's earlier failures no longer count.
    stopped_for: float = 0  # The seconds for which a signal had held it.


class ClockSet(NamedTuple):
    """The attempt waits for a slot, or has got one. `timeout` counts from then."""

    attempt: int
    running: bool


class Progressed(NamedTuple):
    attempt: int
    seconds_left: float


class TailGiven(NamedTuple):
    attempt: int
    position: Position | None  # None if it had nothing to give.


class Finished(NamedTuple):
    attempt: int
    digest: int = 0  # Of its output, to tell whether a second making gave the same bytes.
    host: str | None = None  # Where its scratch file is, if it wrote one.
    rest: Remainder | None = None
    unclosed: bool = False  # It counts only if its worker lives to close its `per_worker` objects.


class ObjectsClosed(NamedTuple):
    worker: int


class OutputLost(NamedTuple):
    span: int  # A number that no span has stands for the reader's own spill.
    reader: int | None = None  # The attempt that found out, and has ended. None is the master.


class HostLost(NamedTuple):
    """All scratch files on this host are gone."""

    host: str


class Tick(NamedTuple):
    """All that happened before this moment has been told."""

    now: float


Event = (
    StageAdded
    | WorkersListed
    | WorkerJoined
    | WorkerLost
    | ClockSet
    | Progressed
    | TailGiven
    | Finished
    | ObjectsClosed
    | OutputLost
    | HostLost
    | Tick
)


class Start(NamedTuple):
    attempt: int
    worker: int
    span: int


class AskToSplit(NamedTuple):
    attempt: int
    worker: int
    ways: int = 2  # It is to give up one of so many equal shares.


class Kill(NamedTuple):
    worker: int


class Ended(NamedTuple):
    """An attempt's state for the run record. One that has succeeded ends again if it is superseded."""

    attempt: int
    state: str
    cause: str = ""


class Adopted(NamedTuple):
    """Kept work counts as if an attempt of this number had just done it."""

    attempt: int
    span: int


class Free(NamedTuple):
    """These spans' scratch files can go."""

    spans: list[int]


class StageDone(NamedTuple):
    """All stages up to this one, which is now the last, are committed."""

    stage: int


class GiveUp(NamedTuple):
    """The span has used up its retries, so the job fails."""

    span: int
    cause: str


Command = Start | AskToSplit | Kill | Ended | Adopted | Free | StageDone | GiveUp
