"""What a task is doing, by its stack: a line of the user's code, or the work that the engine's is `tagged` with."""

import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from opcode import opname
from types import CodeType, FrameType
from typing import Any, NamedTuple

from minimr.io.fs.compression import Packing, Unpacking, compress
from minimr.record import KIND_OF_PHASE
from minimr.task.context import Task
from minimr.task.line_timer import CodeLine, is_users_file
from minimr.task.meter import Meter
from minimr.task.operator import Operator
from minimr.task.user_context import PerWorker
from minimr.util.callables import code_of, wrapped_function
from minimr.util.tags import codes_in, tag_of

_BETWEEN_CALLS = ("FOR_ITER", "JUMP_BACKWARD", "JUMP_ABSOLUTE")  # In a loop that calls a function.
_PACKING_LIBRARIES = ("zipfile", "tarfile", "gzip", "bz2", "lzma", "compression", "_compression", "backports")
_PACKING = {code for owner in (compress, Packing, Unpacking) for code in codes_in(owner)}
_SET_UP = PerWorker.__call__.__code__


class Activity(NamedTuple):
    kind: str
    step: str = ""  # If empty, the step that the task belongs to.
    name: str = ""
    role: str = ""


Spent = tuple[Activity, CodeLine | None]


class Frame:
    """A frame as it was, since its thread goes on while the sample is worked out."""

    def __init__(self, live: FrameType) -> None:
        self.live, self.code, self._at, self.line = live, live.f_code, live.f_lasti, live.f_lineno
        self.kind = tag_of(self.code).kind

    @property
    def instruction(self) -> str:
        name = opname[self.code.co_code[self._at]]
        return "RESUME" if self._at < 0 or name == "YIELD_VALUE" else name  # Python 3.10 has no RESUME.


Stack = list[Frame]  # From the innermost out.


def stack_of(frame: FrameType | None, outermost: CodeType | None = None) -> Stack:
    """As far out as the attempt goes. With `workers: 0`, the user's script is beyond that."""
    stack = []
    while frame is not None and (own := Frame(frame)).code is not outermost:
        stack.append(own)
        frame = frame.f_back
    return stack


def stack_in_call(meter: Meter, threads: Iterable[FrameType], turn: int) -> Stack:
    """That of one of the calls that threads are making, or that an event loop has suspended. Each has its turn."""
    stacks = (stack for frame in _rotated(threads, turn) for stack in _with_coroutines(stack_of(frame), turn))
    return next((stack for stack in stacks if any(frame.code in meter.codes for frame in stack)), [])


class StackReader:
    def __init__(self, task: Task, meters: Collection[Meter]) -> None:
        self._meters = meters
        self._operators: list[Operator] = list(getattr(task, "operators", ()))
        self._sinks_step: str = getattr(task, "step", "")
        source, sink = (tag_of(type(getattr(task, end, None))).kind for end in ("source", "sink"))
        self._sorts = "sort" in (source, sink)
        self._reading = source or "read"  # What a reducer reads is the shuffle's, and not the job's input.

    def users(self, stack: Stack) -> Stack:
        codes = {id(code) for meter in list(self._meters) for code in meter.codes}  # Hashing code is slow.
        return [frame for frame in stack if is_users_file(frame.code.co_filename) or id(frame.code) in codes]

    def meter_in(self, stack: Stack) -> Meter | None:
        """That of the call which is under way, if any."""
        own = self.users(stack)
        meters = [meter for meter in list(self._meters) if own and own[-1].code in meter.codes]
        # A function in C has no frame, and one function may serve several steps. The loop that calls it knows.
        for frame in stack[stack.index(own[-1]) if own else 0 :] if len(meters) != 1 else ():
            if frame.kind == "read" or (frame.kind == "call" and frame.instruction in _BETWEEN_CALLS):
                break
            if frame.kind == "call" and (meter := frame.live.f_locals.get("meter")):
                return meter if meter.functions else None
        return meters[0] if meters else None

    def read(self, stack: Stack, meter: Meter | None, phase: str) -> Spent:
        own = self.users(stack)
        line = CodeLine(own[0].code.co_name, own[0].code.co_filename, own[0].line or 0) if own else None
        for frame in stack:
            if frame.code is _SET_UP:
                name = _name_of(frame.live.f_locals["self"].factory)
                return Activity("setup", meter.step if meter else "", name), line
        if any(frame.code.co_filename.startswith("<frozen importlib") for frame in stack):
            return Activity("start-up"), line
        tagged = next((frame for frame in stack if frame.kind), None)
        if meter and (own or not tagged or tagged.kind != "convert"):
            return function_of(meter, own[-1].code if own else None), line
        if own:  # A plugin, or a record's own method.
            return Activity("function", self._sinks_step, own[-1].code.co_name), line
        if not tagged or phase in ("spill", "merge"):
            return Activity(KIND_OF_PHASE.get(phase, "read" if phase == "map" else "shuffle")), None
        return self._engine_work(tagged, stack[: stack.index(tagged)], phase), None

    def _engine_work(self, tagged: Frame, inner: Stack, phase: str) -> Activity:
        kind, step = tagged.kind, self._sinks_step if tag_of(tagged.code).sink else ""
        if kind == "call":  # A table's records are made only when a loop asks for them.
            kind = "read" if inner and tagged.instruction == "FOR_ITER" else "pass"
        if kind == "read":
            kind = KIND_OF_PHASE.get("" if phase == "join" else phase, self._reading)
        if kind in ("read", "write") and any(map(_packs, inner)):
            kind = "unpack" if kind == "read" else "compress"
        if kind in ("read", "unpack") and self._operators:
            step = self._operators[0].step
        elif kind in ("join", "convert"):
            name = "join" if kind == "join" else "map_batches"
            step = next((operator.step for operator in self._operators if operator.name == name), "")
        elif kind in ("shuffle", "sort") and self._sorts:
            return Activity("sort", step, "order_by")
        elif kind == "shuffle" and phase == "sort":
            kind = "sort"
        return Activity(kind, step)


def function_of(meter: Meter, code: CodeType | None = None) -> Activity:
    """Of several functions, the one with this code."""
    function = next((own for own in meter.functions if code and code_of(own) is code), meter.functions[0])
    return Activity("function", meter.step, _name_of(function), meter.role)


def _name_of(function: Any) -> str:
    with suppress(Exception):
        return str(wrapped_function(function).__name__)
    return type(function).__name__


def _rotated(given: Iterable[Any], turn: int) -> list[Any]:
    items = list(given)
    first = turn % (len(items) or 1)
    return items[first:] + items[:first]


def _with_coroutines(stack: Stack, turn: int) -> Iterator[Stack]:
    yield stack
    for frame in stack:
        if frame.code.co_name == "run_forever":
            for task in _rotated(sys.modules["asyncio"].all_tasks(frame.live.f_locals["self"]), turn):
                suspended, call = [], task.get_coro()
                while inner := getattr(call, "cr_frame", None) or getattr(call, "ag_frame", None):
                    suspended.append(Frame(inner))
                    call = getattr(call, "cr_await", None) or getattr(call, "ag_await", None)
                yield suspended[::-1]


def _packs(frame: Frame) -> bool:
    library = str(frame.live.f_globals.get("__name__")).partition(".")[0]
    return frame.code in _PACKING or library in _PACKING_LIBRARIES
