"""Running calls that wait, such as for a server, many at a time: on threads, or on an event loop."""

import asyncio
import contextvars
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, Protocol

from minimr.task import event_loop
from minimr.task.user_context import calling_for


class RecordCalls(Protocol):
    """The calls for one record, until one returns or no retry is left."""

    def waits(self) -> Iterator[float]: ...
    def guard(self) -> AbstractContextManager[None]: ...
    def call(self) -> Any: ...
    def outputs(self, result: Any) -> Iterable[Any]: ...
    def may_retry(self, error: Exception) -> bool: ...
    def note_call(self, began: float) -> None: ...
    def run(self, sleep: Callable[[float], None]) -> Iterable[Any]: ...


class CallPool:
    """Runs at most `threads` calls at once. A call's future gives its outputs."""

    def __init__(self, threads: int, is_async: bool, has_rate: bool) -> None:
        self._threads = threads
        self._is_async = is_async
        self._has_rate = has_rate
        self._pool = ThreadPoolExecutor(threads)
        self._turns = asyncio.Semaphore(threads)
        self._unfinished: set[Future[Iterable[Any]]] = set()
        self._changed = threading.Condition()
        self._closed = threading.Event()

    def submit(self, tries: RecordCalls, file: str | None) -> "Future[Iterable[Any]]":
        variables = contextvars.copy_context()
        variables.run(calling_for.set, (file,))
        if self._is_async:
            future = variables.run(event_loop.start, self._await(tries))
        else:
            future = self._pool.submit(variables.run, tries.run, self._sleep)
        self._unfinished.add(future)
        future.add_done_callback(self._note_end)
        return future

    def _note_end(self, future: "Future[Iterable[Any]]") -> None:
        with self._changed:
            self._unfinished.discard(future)
            self._changed.notify()

    def has_room_before(self, future: "Future[Iterable[Any]]") -> bool:
        """Waits until this call has ended or a thread is free, and tells whether the call is still running."""
        with self._changed:
            while not future.done() and len(self._unfinished) >= self._threads:
                self._changed.wait()
        return not future.done()

    def _sleep(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise CancelledError

    async def _await(self, tries: RecordCalls) -> Iterable[Any]:
        """`run` for the event loop, which must not be held up while the master is asked for the rate."""
        async with self._turns:
            while True:
                waits = tries.waits()
                while seconds := (
                    await asyncio.to_thread(next, waits, 0.0) if self._has_rate else next(waits, 0.0)
                ):
                    await asyncio.sleep(seconds)
                began = time.monotonic()
                try:
                    with tries.guard():
                        return tries.outputs(await event_loop.awaited(tries.call()))
                except Exception as error:
                    if not tries.may_retry(error):
                        raise
                finally:
                    tries.note_call(began)

    def close(self, wait: bool) -> None:
        """A call that is running on a thread cannot be stopped. With `wait`, it ends first."""
        self._closed.set()
        for future in self._unfinished.copy():
            future.cancel()
        self._pool.shutdown(wait)
