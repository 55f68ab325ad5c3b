"""Where an attempt's time goes.

The time of each of the user's functions comes from its `Meter`. Samples divide that among its lines, and divide the
rest among the kinds of work that the engine's code is `tagged` with and the long calls that were not timed. For that,
a thread looks at the task's stack some dozens of times a second. All is wall time, so waiting counts.
"""

import _thread
import gc
import linecache
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from math import inf
from types import CodeType
from typing import NamedTuple, TypeVar

from minimr.data.batch import Origin
from minimr.record import SlowItem
from minimr.task.context import Task, TaskContext
from minimr.task.line_timer import CodeLine
from minimr.task.meter import GOLDEN_RATIO, Item, Meter
from minimr.task.stacks import Activity, Spent, StackReader, function_of, stack_in_call, stack_of
from minimr.util.callables import code_of
from minimr.util.machine import core_wait

T = TypeVar("T")

# Between looks. The gap grows with the attempt's age, so that short ones are seen and long ones pay little.
_SHORTEST_GAP, _LONGEST_GAP = 0.01, 0.04
# Python makes a thread wait 5 ms for the GIL, unless the holder lets go sooner. Most looks would then land on
# the task's reads and writes, so the wait is cut to this.
_SWITCH_SECONDS = 0.0002
_LATE_SECONDS = 0.001  # A look that the task has held up for so long may land some lines after the cause.
_ENGINES_SAMPLES = "the engine's samples"

_attempts = count()
_one_look = _thread.allocate_lock()


class Profile(NamedTuple):
    seconds: dict[Spent, float]  # They add up to the attempt's.
    slowest: list[SlowItem]
    start_cpu: float = 0  # For the first attempt of a process: the CPU seconds that it took to start.
    core_wait: float | None = None


@contextmanager
def profiling(task: Task, context: TaskContext) -> Iterator[None]:
    """Surrounds the attempt, on the thread that runs it."""
    # Without the GIL, it is not safe to read the frames of a thread that is running.
    if not context.env.options.profile or not getattr(sys, "_is_gil_enabled", lambda: True)():
        yield
        return
    sampler = Sampler(task, context, sys._getframe(2).f_code)  # The caller's, past `contextmanager`.
    try:
        vars(context)["look"] = sampler.look
        sampler.start()
        yield
    finally:
        del vars(context)["look"]
        context.result.profile = sampler.stop()


class Sampler:
    """Never fails the task, and takes no more looks once `stop` has returned."""

    def __init__(self, task: Task, context: TaskContext, outermost: CodeType) -> None:
        self._context = context
        self._outermost = outermost
        self._reader = StackReader(task, context.meters.values())
        self._thread = _thread.get_ident()
        self._process = os.getpid()
        self._start_cpu = 0 if next(_attempts) else time.process_time()
        self._running, self._looking = _thread.allocate_lock(), _thread.allocate_lock()
        self._running.acquire()
        self._usual_switch = sys.getswitchinterval()
        self._threads = _thread._count() + 1
        self._core_wait = core_wait()
        self._looks, self._has_stopped = context.attempt, False
        first_gap = _SHORTEST_GAP * (self._looks * GOLDEN_RATIO % 1)
        self._plan_look(time.perf_counter(), time.process_time(), first_gap)
        # By the meter in whose time they were taken, or None for the engine's.
        self._samples: defaultdict[Meter | None, defaultdict[Spent, float]] = defaultdict(_totals)
        self._in_untimed_calls: defaultdict[Meter, float] = defaultdict(float)

    def start(self) -> None:
        self._switch_quickly(True)
        # Unlike `threading`, this does not wait until the thread runs, which takes long on a busy machine.
        with suppress(RuntimeError):
            _thread.start_new_thread(self._sample, ())

    def _switch_quickly(self, wanted: bool) -> None:
        if self._usual_switch > 2 * _SWITCH_SECONDS:
            sys.setswitchinterval(_SWITCH_SECONDS if wanted else self._usual_switch)

    def _sample(self) -> None:
        while not self._running.acquire(timeout=max(self._due - time.perf_counter(), 0)):
            self.look()

    def look(self) -> None:
        """Takes a sample if one is due."""
        now = time.perf_counter()
        with self._looking:
            if now < self._due or self._has_stopped:
                return
            cpu = time.process_time()
            with suppress(Exception):
                _without_collection(partial(self._take_sample, now, cpu - self._cpu))
            # Threads that the job has started would lose time by taking turns so often.
            self._switch_quickly(_thread._count() <= self._threads)
            self._looks += 1
            usual = min(max(self._context.elapsed() / 10, _SHORTEST_GAP), _LONGEST_GAP)
            self._plan_look(now, cpu, usual * (0.5 + self._looks * GOLDEN_RATIO % 1))

    def _plan_look(self, last: float, cpu: float, gap: float) -> None:
        """From the start of the last, so that a look which a long operator has interrupted is followed at once."""
        self._last, self._due, self._cpu = last, last + gap, cpu

    def _take_sample(self, now: float, cpu: float) -> None:
        """It stands for all the time since the last, of which the process has computed for `cpu` seconds."""
        context, seconds, delay, turn = self._context, now - self._last, now - self._due, self._looks
        frames, origin, phases = sys._current_frames(), context.origin, context.result.phases
        read_at = {meter: meter.read_at for meter in list(context.meters.values()) if meter.functions}
        del frames[_thread.get_ident()]  # Or it would refer to itself.
        stack = stack_of(frames.pop(self._thread), self._outermost)
        held_up = min(delay, cpu - (seconds - delay))  # By an operator or a call into C.
        # The time before a function's entry was not spent in it.
        entered = [stack.pop(0)] if stack and stack[0].instruction == "RESUME" else []
        is_entry = bool(self._reader.users(entered)) and not self._reader.users(stack)
        timed = next((meter for meter, moment in read_at.items() if moment == inf), None)
        meter = None if is_entry else timed or self._reader.meter_in(stack)
        # The engine's loops allow a look after each call. Only a generator's `yield` leads straight on.
        generators = [own for own in read_at if own.yields]
        if not meter and origin and held_up > _LONGEST_GAP and len(generators) == 1:
            meter, timed, stack = generators[0], None, []
        elif is_entry:
            return
        if meter and not (timed or is_entry) and (age := now - read_at[meter]) > _SHORTEST_GAP / 2:
            loop = next((frame for frame in stack if frame.kind == "call"), None)
            meter.on_slow(loop and loop.live.f_locals.get("record"), origin, min(seconds, age))
        is_in_doubt = held_up > _LATE_SECONDS
        for pacer in list(context.pacers.values()):
            if meter and pacer.function == (meter.step, meter.role):
                # Each sample stands for one of the step's threads.
                kinds, thread = list(pacer.waiting.values()), turn % (pacer.threads or 1)
                if thread < len(kinds):
                    self._samples[meter][Activity(kinds[thread], meter.step), None] += seconds
                    return
                if pacer.threads:
                    stack = stack_in_call(meter, frames.values(), turn)
                    # A thread that computes has stopped at a call, which need not be where its time went.
                    is_in_doubt = cpu > seconds / 4 and bool(self._reader.users(stack[:1]))
        activity, line = self._reader.read(stack, meter, phases[-1][0] if phases else "")
        self._samples[meter][activity, None if is_in_doubt else line] += seconds
        # A quick call that lets go of the GIL, as for a file's size, draws the looks that are due around it.
        if meter and not timed and (delay > _SWITCH_SECONDS or _stays_in_call(meter)):
            self._in_untimed_calls[meter] += seconds

    def stop(self) -> Profile | None:
        if os.getpid() != self._process:  # A fork has no sampling thread, and may have copied a held lock.
            return None
        with self._looking:
            self._has_stopped = True
            self._running.release()
            self._switch_quickly(False)
        elapsed, slowest = self._context.elapsed(), []
        with suppress(Exception):
            self._context.slowest.add(None, 0)
            slowest = [self._named(item, seconds, elapsed) for seconds, item in self._context.slowest.found]
        for_core = None if self._core_wait is None else min((core_wait() or 0) - self._core_wait, elapsed)
        spent, running = _totals(), 1 - (for_core or 0) / elapsed
        for meter, seconds in self._by_meter(elapsed).items():
            parts = (
                self._of_function(meter, seconds, running)
                if meter
                else _divided(seconds, self._engines_samples())
            )
            for found, part in parts:
                spent[found] += part
        return Profile(
            {(activity, line and _with_source(line)): s for (activity, line), s in spent.items()},
            slowest,
            self._start_cpu,
            for_core,
        )

    def _by_meter(self, elapsed: float) -> dict[Meter | None, float]:
        """The time that the clock does not explain is divided like the samples that it does not explain."""
        meters = [meter for meter in self._context.meters.values() if meter.functions]
        clocked: dict[Meter | None, float] = {m: max(m.timed_seconds + m.untimed_seconds, 0) for m in meters}
        rest = elapsed - sum(clocked.values())
        if rest <= 0:  # The estimates can exceed the whole by chance.
            return dict(_divided(elapsed, clocked))
        unexplained: dict[Meter | None, float] = {
            meter: max(self._in_untimed_calls[meter] - meter.untimed_seconds, 0) for meter in meters
        }
        # The engine has always done something, even if no look has found it.
        unexplained[None] = sum(self._samples[None].values()) or min(rest, _SHORTEST_GAP)
        return {meter: clocked.get(meter, 0) + part for meter, part in _divided(rest, unexplained)}

    def _of_function(self, meter: Meter, seconds: float, running: float) -> list[tuple[Spent, float]]:
        """`running` is the share of the attempt in which it did not wait for a core."""
        function, code = function_of(meter), code_of(meter.functions[0])
        samples: Mapping[Spent, float] = self._samples[meter] or {(function, None): 1}
        parts = _divided(seconds, samples)
        own = sum(seconds for (activity, _), seconds in parts if activity == function)
        lines = meter.lines.shares(running * own / max(meter.calls, 1)) if len(meter.functions) == 1 else {}
        if not lines and code and code.co_name == "<lambda>":
            only = CodeLine(code.co_name, code.co_filename, code.co_firstlineno)
            return [((found, line or (only if found == function else None)), s) for (found, line), s in parts]
        if not lines:
            return parts
        others = [part for part in parts if part[0][0] != function]
        shares = [*lines.items(), (None, 1 - sum(lines.values()))]
        return others + [((function, line), own * share) for line, share in shares]

    def _engines_samples(self) -> Mapping[Spent, float]:
        """A task that was too short for any goes by those of the stage's earlier tasks, or else by its phase."""
        earlier: defaultdict[Spent, float] = self._context.cache.setdefault(_ENGINES_SAMPLES, _totals())
        for found, seconds in self._samples[None].items():
            earlier[found] += seconds
        phases = self._context.result.phases
        by_phase = self._reader.read([], None, phases[0][0] if phases else "")
        return self._samples[None] or earlier or {by_phase: 1}

    def _named(self, item: Item, seconds: float, elapsed: float) -> SlowItem:
        mean = (elapsed - seconds) / max(self._context.tracker.units_begun() - 1, 1)
        place = ""
        if isinstance(item, Origin):
            # Finding a line's number can mean reading the file up to it, which only an outlier is worth.
            if seconds < max(10 * mean, elapsed / 10):
                item = Origin(item.source._replace(line_of=None), item.position)
            place, item = item.place, item.named
        name = f"{item.text if item.noun in ('key', 'record') else item} {place}".rstrip()
        return SlowItem(kind="key" if item.noun == "key" else "record", name=name, seconds=round(seconds, 4))


def _totals() -> defaultdict[Spent, float]:
    return defaultdict(float)


def _divided(seconds: float, samples: Mapping[T, float]) -> list[tuple[T, float]]:
    whole = sum(samples.values())
    return [(found, seconds * weight / whole) for found, weight in samples.items() if seconds > 0]


def _stays_in_call(meter: Meter) -> bool:
    before = meter.calls
    time.sleep(_SWITCH_SECONDS)
    return meter.calls == before


def _without_collection(look: Callable[[], None]) -> None:
    """Before Python 3.12, the garbage collector may run while the object for another thread's frame is being made.

    A finalizer or callback can then let that thread go on and leave the frame, which crashes the interpreter.
    """
    if sys.version_info >= (3, 12):
        look()
    elif _one_look.acquire(blocking=False):  # Another job's look would turn the collector on again.
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            look()
        finally:
            if was_enabled:
                gc.enable()
            _one_look.release()


def _with_source(line: CodeLine) -> CodeLine:
    linecache.checkcache(line.file)  # A warm worker may have read an earlier version.
    return line._replace(source=linecache.getline(line.file, line.line).strip()[:200])
