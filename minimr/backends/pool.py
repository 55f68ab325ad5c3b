"""This machine's worker processes. The file imports little, so that they start while the engine is still loading."""

import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from minimr.backends.child import Child
from minimr.errors import JobFailed
from minimr.util.machine import usable_cores
from minimr.util.signals import uninterrupted

_MOST_UNREAD = 256  # Messages. Workers then wait, so that what they print cannot fill the master's memory.


class ProcessPool:
    """Processes by the number of their worker, and one queue of all that they have sent."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.children: dict[int, Child] = {}
        # Each message with its worker and process. None says that the process has ended.
        self.unread: deque[tuple[int, Child, bytes | None]] = deque()
        self._arrivals: SimpleQueue[None] = SimpleQueue()  # Wakes `wait`.
        # The master needs a core until its job begins. A worker that started on that one would only slow both.
        self.start(range(min(size, max(usable_cores() - 1, 1))))

    def start(self, workers: Iterable[int]) -> None:
        """Starts a process for each of these that has none. If that fails, the pool is left empty."""
        try:
            for worker in workers:
                if worker not in self.children or not self.children[worker].is_ours:
                    with uninterrupted():
                        self.children[worker] = Child(partial(self._enqueue, worker))
        except BaseException as error:
            self.stop(list(self.children))
            if isinstance(error, OSError):
                raise JobFailed(f"Cannot start {self.size} workers: {error}. Try fewer `workers`.") from None
            raise

    def _enqueue(self, worker: int, child: Child, data: bytes | None) -> None:
        """Called on the child's own thread."""
        while len(self.unread) > _MOST_UNREAD and not child.is_killed:
            time.sleep(0.005)
        self.unread.append((worker, child, data))
        self._arrivals.put(None)

    def wait(self, timeout: float) -> None:
        """Until something is `unread`, or the time is up."""
        for child in self.children.values():
            child.watch()
        with suppress(Empty):
            self._arrivals.get(timeout=0 if self.unread else timeout)
            while True:
                self._arrivals.get_nowait()

    def stop(self, workers: Iterable[int]) -> None:
        with uninterrupted():
            children = [self.children.pop(worker) for worker in workers if worker in self.children]
            for child in children:
                child.kill()
            for child in children:
                child.stop()
