"""The time of a user's function in one attempt, by the clock.

Where records take some milliseconds, every call is timed. Where they are quicker, that would slow the job, so one call
is timed about every two milliseconds, and stands for those since the last. A rare long call must not be counted a
thousand times, so what one stands for has a bound. The profiler's samples find the long calls that were not timed.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, islice, repeat
from math import inf
from operator import length_hint
from time import perf_counter
from typing import Any, TypeVar

from minimr.data.batch import Named, Origin
from minimr.errors import is_engine_file
from minimr.task.line_timer import LineTimer
from minimr.util.callables import code_of
from minimr.util.tags import tagged

T = TypeVar("T")
Call = Callable[[Any], Any]
Item = Origin | Named

GOLDEN_RATIO = 0.618034  # Its multiples vary a gap, so that it never falls in step with the data.
_GAP, _GAP_PER_READING = 2e-3, 4e-4  # Between timed calls, so that timing costs under 1%.
_MOST_GAPS = 25  # A timed call stands for no more time than so many gaps.
_MOST_READINGS = 1000  # For the outputs of one call. Samples must do for the rest.
_TRACED_SECONDS = 3e-6  # The lines of a quicker function cannot be timed.
_QUICK_SECONDS, _SLOW_SECONDS, _MOST_SLOW = 1e-4, 0.04, 3
_CLOCK_SECONDS = min(-perf_counter() + perf_counter() for _ in range(20))


class SlowItems:
    """The records and keys that have spent longest in functions."""

    def __init__(self) -> None:
        self.found: list[tuple[float, Item]] = []
        self._last: tuple[float, Item | None] = 0.0, None

    def add(self, item: Item | None, seconds: float) -> None:
        """The calls for one item follow each other, and None ends them."""
        so_far, last = self._last
        if isinstance(item, Origin) and isinstance(last, Origin):
            is_same = item.source is last.source and item.position == last.position
        else:
            is_same = type(item) is type(last) and item == last
        self._last = so_far * is_same + seconds, item
        if last and not is_same and so_far >= _SLOW_SECONDS:
            # A key is named at once, so that all the values around it can be freed.
            if isinstance(last, Origin) and not last.source.path:
                last = last.named
            self.found = sorted([*self.found, (so_far, last)], key=lambda slow: -slow[0])[:_MOST_SLOW]


class Meter:
    """Of the `functions` that a step calls for a record, key or batch. Only the task's own thread may use it."""

    def __init__(self, step: str, role: str, functions: Sequence[Any]) -> None:
        self.step = step
        self.role = role
        # The engine's own functions are not timed, and count as its other work.
        self.functions = [
            own for own in functions if not (code := code_of(own)) or not is_engine_file(code.co_filename)
        ]
        self.codes = set(filter(None, map(code_of, self.functions)))
        self.yields = False  # Whether its outputs go straight from a generator function to their reader.
        self.lines = LineTimer(self.codes)
        self.timed_seconds = self.untimed_seconds = 0.0
        self._calls = 0  # Up to the last timed one.
        self.read_at = self._ended_at = perf_counter()  # The first is infinite while the clock runs.
        # Hears of each call that is not quick. Without an origin, the task is still at that record.
        self.on_slow: Callable[[Any, Origin | None, float], None] = lambda record, origin, seconds: None
        self._untimed, self._planned = repeat(True, 0), 0  # The calls before the next timed one.
        self._stands_for = 0
        self._spent, self._readings, self._is_traced = 0.0, 0, False  # Of the current call.

    @property
    def calls(self) -> int:
        return self._calls + self._planned - length_hint(self._untimed)

    @tagged("read")
    def in_turns(
        self, records: Iterable[Any], call: Call, timed: Call
    ) -> Iterator[tuple[Call, Iterable[Any]]]:
        """The records in stretches, each with what to call for them."""
        records = iter(records)
        if not self.functions:
            yield call, records
            return
        while True:
            if left := length_hint(self._untimed):
                yield call, compress(islice(records, left), self._untimed)
            if length_hint(self._untimed) or not (one := list(islice(records, 1))):
                return
            yield timed, one
            one.clear()

    def result(self, call: Callable[[Any], T], record: Any) -> T:
        """Times one call. Without `in_turns`, it stands for no other.

        >>> meter = Meter("step", "map", [abs])
        >>> sum(meter.result(abs, -1) for _ in range(1000)), meter.calls, meter.untimed_seconds
        (1000, 1000, 0.0)
        """
        try:
            return self.timing(call, record)
        finally:
            self._end_call(record)

    def outputs(self, call: Callable[[Any], Iterable[T]], record: Any) -> Iterable[T]:
        """Times a call whose work may go on while its outputs are taken."""
        try:
            outputs = self.timing(call, record)
        except Exception:
            self._end_call(record)
            raise
        if type(outputs) is not list:
            return self._each(iter(outputs), record)
        self._end_call(record)
        return outputs

    def _each(self, outputs: Iterator[T], record: Any) -> Iterator[T]:
        try:
            while self._readings < _MOST_READINGS:
                if not (one := self.timing(list, islice(outputs, 1))):
                    return
                yield one.pop()  # A record that is still held here would have to be copied.
            yield from outputs
        finally:
            self._end_call(record)

    def timing(self, call: Callable[[Any], T], argument: Any) -> T:
        """Times a part of the current call."""
        self.read_at = inf
        if self._is_traced:
            self.lines.start()
        began = perf_counter()
        try:
            return call(argument)
        finally:
            self.read_at = perf_counter()
            self._spent += self.read_at - began - _CLOCK_SECONDS
            self._readings += 1
            if self._is_traced:
                self.lines.stop()

    def _end_call(self, record: Any) -> None:
        spent, now, calls = self._spent, self.read_at, self.calls - self._calls + 1
        gap = max(_GAP, _GAP_PER_READING * self._readings)
        self._calls += calls
        self._stands_for += calls - 1
        self.timed_seconds += spent
        if self._is_traced:  # It was slower than it would have been, so it stands for no other.
            self.lines.end_call()
        else:
            self.untimed_seconds += min(self._stands_for * spent, _MOST_GAPS * gap)
            self._stands_for = 0
        if spent > _QUICK_SECONDS:
            self.on_slow(record, None, spent)
        # A task's first calls say little about its pace, so the stretches grow slowly.
        untimed = min(gap * calls / (now - self._ended_at + 1e-9), self._calls / 10)
        self._planned = int(untimed * (0.5 + self._calls * GOLDEN_RATIO % 1))
        self._untimed = repeat(True, self._planned)
        self._ended_at, self._spent, self._readings = now, 0.0, 0
        is_slow = self.timed_seconds + self.untimed_seconds > _TRACED_SECONDS * self._calls
        self._is_traced = is_slow and bool(self.functions) and self.lines.is_due(now)
