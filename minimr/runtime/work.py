"""The scheduler's books: stages, their pieces of work, and the attempts at those."""

from collections import defaultdict, deque
from collections.abc import Iterable

from minimr.runtime.events import Order
from minimr.tasks.lease import Position

# The queue has a line for each store node, and these two.
HOMELESS = None  # Work that reads no stored block.
ANY_BLOCK = ""


class Work:
    """A span of one task's input."""

    def __init__(self, id: int, stage: int, order: Order, start: Position, stop: Position) -> None:
        self.id = id
        self.stage = stage
        self.order = order
        self.start = start
        self.stop = stop
        self.taken_from: int | None = None  # The worker that ceded it.
        # The attempt that counts. It still does when its file is lost, unless the file is needed again.
        self.winner: int | None = None
        self.digest: int | None = None
        self.readable = False
        self.host: str | None = None
        self.failures = 0


class StageState:
    def __init__(self, needs: tuple[int, ...], divisible: bool) -> None:
        self.needs = needs
        self.divisible = divisible
        self.works: list[Work] = []
        self.missing = 0  # Works that have not been done, or whose file is lost.
        self.queue: dict[int, Work] = {}
        # Entries that have left `queue` are skipped.
        self._lines: defaultdict[str | None, deque[Work]] = defaultdict(deque)

    def enqueue(self, work: Work, first: bool = False) -> None:
        self.queue[work.id] = work
        for name in (*work.order.homes, ANY_BLOCK if work.order.homes else HOMELESS):
            line = self._lines[name]
            (line.appendleft if first else line.append)(work)

    def take(self, lines: Iterable[str | None]) -> Work | None:
        for line in map(self._lines.__getitem__, lines):
            while line:
                if work := self.queue.pop(line.popleft().id, None):
                    return work
        return None


class Attempt:
    def __init__(self, id: int, work: Work, worker: int, began: float) -> None:
        self.id = id
        self.work = work
        self.worker = worker
        self.began = began
        self.seconds_left = 0.0
        self.asked = False
