"""When a call may start: no sooner than the job's `rate` allows, and after a failure only once some time has passed.

The master keeps one `RateSchedule`, which books start times at even gaps. Workers ask it how long to wait, so no
two clocks have to agree, and a worker that is idle or dead leaves its share to the others.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from minimr.record import CallsRecord
from minimr.task.user_context import UserContext

RETRIES, RETRY_WAIT, RATE_WAIT = "retries", "seconds waited for retries", "seconds waited for the rate"
_FIRST_WAIT, _LONGEST_WAIT = 0.25, 30.0
_BOOKED_SECONDS = 0.02  # A high rate is booked so far ahead, or the asking would limit it.
_LATE_SECONDS = 0.05  # A start time that was missed by more is given up, or calls would come in bursts.


class CallOptions(NamedTuple):
    """How a step's function is called."""

    threads: int | None = None
    retry: int = 0
    retry_on: tuple[type[Exception], ...] = (Exception,)
    rate: float | None = None
    concurrency: int | None = None

    def identity(self) -> tuple[()]:
        """None of these changes a result, so kept work is reused under other values."""
        return ()


class RateRequest(NamedTuple):
    function: tuple[str, str]  # The names of its step and its operator.
    rate: float
    calls: int = 1


class RateSchedule:
    """
    >>> schedule = RateSchedule()
    >>> [round(schedule.book(RateRequest(("fetch", "map"), rate=0.1))) for _ in range(3)]
    [0, 10, 20]
    """

    def __init__(self) -> None:
        self._next: dict[tuple[str, str], float] = {}

    def book(self, request: RateRequest) -> float:
        """The seconds until the first of these calls may start."""
        now = time.monotonic()
        first = max(self._next.get(request.function, now), now)
        self._next[request.function] = first + request.calls / request.rate
        return first - now


class Pacer:
    """The waits of one function's calls in one attempt, and their `record` for the forecast. Any thread may use it."""

    def __init__(
        self,
        function: tuple[str, str],
        options: CallOptions,
        size: int,
        book: Callable[[RateRequest], float],
        user_context: UserContext,
    ) -> None:
        self.function = function
        self.threads = options.threads
        self.waiting: dict[object, str] = {}  # For the profiler: what each waiting call waits for.
        self._rate = options.rate
        self._book = book
        self._count = user_context.count
        self._starts: deque[float] = deque()  # Booked and not yet used.
        self._last_start = 0.0
        self._at_once = 1
        self._lock, self._noting = threading.Lock(), threading.Lock()
        self.record = CallsRecord(
            function=function,
            threads=options.threads or 1,
            rate=options.rate and float(options.rate),
            size=size,
            calls=0,
            records=0,
            seconds=0.0,
            longest=0.0,
            smallest=(size, 0.0),
        )

    def note_call(self, records: int, seconds: float) -> None:
        with self._noting:
            record = self.record
            record["calls"] += 1
            record["records"] += records
            record["seconds"] += seconds
            record["longest"] = max(record["longest"], seconds)
            if records <= record["smallest"][0]:
                record["smallest"] = records, seconds

    def waits(self, failures: int) -> Iterator[float]:
        """The seconds to sleep before a call that has failed so often. Each is worked out after the last sleep."""
        if failures:
            from random import SystemRandom  # The script's seed would give all workers the same waits.

            seconds = min(_FIRST_WAIT * 2 ** min(failures - 1, 20), _LONGEST_WAIT)
            seconds *= SystemRandom().uniform(0.5, 1)
            self._count({RETRIES: 1, RETRY_WAIT: seconds})
            with self._waiting_for("backoff"):
                yield seconds
        if self._rate:
            with self._waiting_for("rate"):
                yield from self._until_start(self._rate)

    @contextmanager
    def _waiting_for(self, kind: str) -> Iterator[None]:
        self.waiting[call := object()] = kind
        try:
            yield
        finally:
            del self.waiting[call]

    def _until_start(self, rate: float) -> Iterator[float]:
        while True:
            began, start = time.monotonic(), self._next_start(rate)
            self._count({RATE_WAIT: max(start - began, 0)})
            if (seconds := start - time.monotonic()) > 0:
                yield seconds
            if time.monotonic() - start < _LATE_SECONDS:
                return

    def _next_start(self, rate: float) -> float:
        with self._lock:
            earliest = time.monotonic() - _BOOKED_SECONDS
            while self._starts and self._starts[0] < earliest:
                self._starts.popleft()
            if not self._starts:
                # Start times that go unused are lost to all workers, so only one that keeps up books more.
                keeps_up = self._last_start >= earliest
                self._at_once = max(min(2 * self._at_once, int(rate * _BOOKED_SECONDS)), 1) if keeps_up else 1
                seconds = self._book(RateRequest(self.function, rate, self._at_once))
                first = time.monotonic() + seconds
                self._starts.extend(first + number / rate for number in range(self._at_once))
                self._last_start = self._starts[-1]
            return self._starts.popleft()
