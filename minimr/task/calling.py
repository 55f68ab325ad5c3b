"""The one way to call a user's function: for a record, a key or a batch.

`Calling` has four loops, which give the same records:

- The plain one calls the function and passes on what it gives.
- The careful one copies what the next function must not share (see `sharing`). Under `max_errors` it can undo a
  call, as it holds back the call's outputs and counts until the call has returned.
- The patient one makes `Tries` for each record: it waits for the rate, retries, and leaves a trace (see `tracing`).
- The threaded one has many `Tries` under way at once, and keeps their order.

A `Meter` times their calls. All call from a generator, so that a function which raises StopIteration cannot end
a loop in silence.
"""

import pickle
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain, repeat, starmap
from math import inf
from sys import getrefcount
from traceback import walk_tb
from types import CoroutineType, FunctionType, GeneratorType
from typing import TYPE_CHECKING, Any

from minimr.data.batch import Batch, Origin
from minimr.data.blobs import DataLost, Unpicklable
from minimr.data.copying import detach
from minimr.data.record_file import RecordFile
from minimr.errors import MinimrError, brief
from minimr.record import BadRecordNote
from minimr.task.bad_records import CallCounts
from minimr.task.context import TaskContext
from minimr.task.failures import StepError, failure_of
from minimr.task.meter import Call, Item, Meter
from minimr.task.narrow_rows import NarrowRows, columns_read
from minimr.task.operator import Function, Operator
from minimr.task.pacing import CallOptions, Pacer
from minimr.task.sharing import ALONE, IMMUTABLE, are_immutable, copy_of, is_shared, unshared
from minimr.task.stream import Each, RecordStream, Stream, records_of
from minimr.task.user_context import is_from_factory
from minimr.util.callables import is_async
from minimr.util.tags import tagged

if TYPE_CHECKING:
    from minimr.task.threads import CallPool

_GENERATOR_FLAG = 0x20  # inspect.CO_GENERATOR, whose module takes a worker 5 ms to import.
_BACKLOG = 8  # Results that may wait behind a slow call, for each thread.
_FEW_OUTPUTS = 32  # So many of one call are held without a look at their size.
_AS_THEY_ARE = (list, GeneratorType)  # Results that need no check.
_LONGEST_TEXT = 1_000_000
# These say that the job or the machine is at fault, and not the record.
_NEVER_SKIPPED = (MinimrError, StepError, DataLost, MemoryError)


class Calling(Operator):
    """Calls a function for each record. A subclass says what the result stands for.

    >>> from minimr.ops.map import Filter, FlatMap, Map
    >>> [list(kind(str.split).outputs("a b", ["a", "b"])) for kind in (Map, FlatMap, Filter)]
    [[['a', 'b']], ['a', 'b'], ['a b']]
    """

    name = "key"
    by_key = False  # Whether the records are `(key, values)`, and an error is put down to the key.
    may_share = True  # Whether the function may still hold what this gives.

    def __init__(self, function: Function, options: CallOptions = Operator.options) -> None:
        self.function = function
        self.functions = (function,)
        self.options = options

    def caller(self, context: TaskContext) -> Callable[[Any], Any]:
        """What is called with each record."""
        return self.function

    def outputs(self, record: Any, result: Any) -> Iterable[Any]:
        """The records that the function's result stands for."""
        if self.passes_records:
            return (record,) if result else ()
        return (result,) if self.gives_result else result

    def failed(self, record: Any, error: Exception, context: TaskContext) -> Iterable[Any]:
        """What stands for the outputs of a call that has raised: nothing if the record may be skipped."""
        if not may_skip(error, context):
            raise context.failure(self.step, *() if self.by_key else (record,)) from _from_the_call(error)
        subject = self.subject(record)
        note = error_note(self.step, subject, error, context)
        context.bad_records.skip_error(note, self.name, *() if self.by_key else (subject,))
        return ()

    def subject(self, record: Any) -> Any:
        """What a bad record's note shows."""
        return record[0] if self.by_key else record

    def guard(self, record: Any, context: TaskContext) -> "CallGuard":
        return CallGuard(self.step, self.subject(record), context)

    def size_of(self, record: Any) -> int:
        """How many records one call is for."""
        return 1

    def copy(self, record: Any) -> Any:
        """Of a record or an output, which a call might change."""
        return copy_of(record)

    def item(self, record: Any, origin: Origin | None) -> Item | None:
        """What a report calls the record of a slow call."""
        return None if self.reads_ahead else origin

    def meter(self, context: TaskContext) -> Meter:
        def on_slow(record: Any, origin: Origin | None, seconds: float) -> None:
            context.slowest.add(self.item(record, origin or context.origin), seconds)

        meter = context.meter(self.step, self.name, self.functions)
        meter.on_slow = on_slow
        return meter

    def apply(self, stream: Stream, context: TaskContext) -> Stream:
        if self.options.threads:
            records = map(copy_of, stream.records()) if stream.borrowed else stream.records()
            return RecordStream(self.threaded(records, self.new_pool(context), context), context)
        names = self.columns_read(context)
        if self.passes_records and names and not stream.borrowed:
            return _Filtered(stream, partial(self.results, context=context), names, context)
        each = narrow_rows(names, context) if names and not self.passes_records else records_of
        segments = (self.results(segment, context) for segment in stream.segments(each))
        return RecordStream(segments, context, stream.borrowed or not self.passes_records)

    def columns_read(self, context: TaskContext) -> list[str] | None:
        """If `NarrowRows` of these will do. A small job keeps its whole rows, for a debugger to show."""
        is_plain = not (context.is_guarded or self.options.retry or self.by_key)
        return columns_read([self.function]) if is_plain and context.uses_arrow else None

    def results(self, records: Iterable[Any], context: TaskContext) -> Iterator[Any]:
        """The outputs of each record in turn."""
        if self.functions and (context.trace or self.options.retry or self.options.rate):
            return self._patient(records, context)
        copies = self.may_share and self in context.feeds_function and not self.passes_records
        if context.is_guarded and self.functions:
            return self._careful(records, context, True, copies)
        if not (self.gives_result or self.passes_records) and (
            generators := self._generators(records, context)
        ):
            outputs = chain.from_iterable(generators)
            return unshared(outputs) if copies else outputs
        return self._careful(records, context, False, True) if copies else self._plain(records, context)

    def _in_turns(
        self, records: Iterable[Any], meter: Meter, context: TaskContext
    ) -> Iterator[tuple[Call, Iterable[Any]]]:
        call = self.caller(context)

        def whole_call(record: Any) -> Any:
            result = _resolved(result) if type(result := call(record)) is CoroutineType else result
            return self.outputs(record, result) if has_outputs else result

        has_outputs = not (self.gives_result or self.passes_records)
        return meter.in_turns(
            records, call, partial(meter.outputs if has_outputs else meter.result, whole_call)
        )

    @tagged("call")
    def _plain(self, records: Iterable[Any], context: TaskContext) -> Iterator[Any]:
        meter, gives_result, passes_records = self.meter(context), self.gives_result, self.passes_records
        for call, some in self._in_turns(records, meter, context):
            for record in some:
                try:
                    result = call(record)
                    # Any call into C lets the profiler look, before the record has moved on.
                    callable(record)
                    # The first three cases only spare the commonest results a call of `outputs`.
                    if gives_result and type(result) is not CoroutineType:
                        yield result
                    elif passes_records and result is True:
                        yield record
                    elif not (passes_records and result is False):
                        yield from self.outputs(
                            record, _resolved(result) if type(result) is CoroutineType else result
                        )
                except Exception as error:
                    yield from self.failed(record, error, context)

    def _generators(self, records: Iterable[Any], context: TaskContext) -> Iterator[Iterable[Any]] | None:
        """A generator function's results need no check, and a frame of ours would slow a word count by a tenth.

        Its errors then come out wherever its results are read, and `step_that_raised` finds their step.
        """
        function = self.function
        if (
            self.reads_ahead
            or type(function) is not FunctionType
            or not function.__code__.co_flags & _GENERATOR_FLAG
        ):
            return None
        meter, each = self.meter(context), starmap if self.by_key else map
        meter.yields = True
        turns = meter.in_turns(records, function, partial(meter.outputs, self.caller(context)))
        return chain.from_iterable((each if call is function else map)(call, some) for call, some in turns)

    @tagged("call")
    def _careful(
        self, records: Iterable[Any], context: TaskContext, undoes: bool, copies: bool
    ) -> Iterator[Any]:
        meter, gives_result, passes_records = self.meter(context), self.gives_result, self.passes_records
        counts = context.user_context.counts_by_thread if undoes else {}
        tally = context.bad_records.tally((self.step, self.name)) if undoes else CallCounts()
        outputs: Any
        for call, some in self._in_turns(records, meter, context):
            for record in some:
                if counts:
                    context.user_context.settle()
                try:
                    result = call(record)
                    callable(record)  # As in the plain loop.
                    if type(result) is CoroutineType:
                        result = _resolved(result)
                    if gives_result:
                        if copies and (kind := type(result)) not in IMMUTABLE and result is not record:
                            is_held = getrefcount(result) > ALONE
                            # The loop only spares flat tuples and dicts a call of `is_shared`.
                            is_new_dict = kind is dict and not is_held
                            is_tuple = isinstance(result, tuple)
                            for field in (
                                result if is_tuple else result.values() if is_new_dict else (result,)
                            ):
                                if type(field) not in IMMUTABLE:
                                    del field
                                    result = copy_of(result) if is_shared(result, is_held, record) else result
                                    break
                        tally.passed += 1
                        yield result
                        continue
                    if passes_records:
                        outputs = (record,) if result else ()
                    elif (
                        type(
                            outputs := result
                            if type(result) in _AS_THEY_ARE
                            else self.outputs(record, result)
                        )
                        is not list
                    ):
                        outputs = _held(outputs, context) if undoes else unshared(iter(outputs))
                    elif copies and not are_immutable(map(type, outputs)):
                        # Each leaves the list before it is looked at, so that the list does not count as holding it.
                        outputs, result = outputs[::-1], None
                        outputs = unshared(map(list.pop, repeat(outputs, len(outputs))))
                    tally.passed += 1
                    yield from outputs
                except Exception as error:
                    counts.clear()
                    yield from self.failed(record, error, context)

    def _patient(self, records: Iterable[Any], context: TaskContext) -> Iterator[Any]:
        for record in records:
            yield from self.outcome(record, Tries(self, record, context).run, context)

    def outcome(self, record: Any, get: Callable[[], Iterable[Any]], context: TaskContext) -> Iterable[Any]:
        """The outputs that `get` gives for the record, or what stands for them if it raises."""

        def outputs_for(record: Any) -> Iterable[Any]:
            try:
                outputs = get()
            except Exception as error:
                return self.failed(record, error, context)
            self.passed(record, context)
            return outputs

        return context.meter(self.step, self.name, self.functions).result(outputs_for, record)

    def passed(self, record: Any, context: TaskContext) -> None:
        if context.is_guarded:
            context.bad_records.tally((self.step, self.name)).passed += self.size_of(record)

    def new_pool(self, context: TaskContext) -> "CallPool":
        from minimr.task.threads import CallPool

        pool = CallPool(self.options.threads or 1, is_async(self.function), bool(self.options.rate))
        # No call may still be using an object when that is closed.
        context.closers.append(lambda: pool.close(wait=bool(context.user_context.opened)))
        return pool

    def threaded(
        self, records: Iterable[Any], pool: "CallPool", context: TaskContext
    ) -> Iterator[Iterable[Any]]:
        """Each record's outputs, apart. One is read only for a free thread, so the rest can be taken over."""
        user_context, threads = context.user_context, self.options.threads or 1
        pending: deque[tuple[Any, Any, Origin | None, str | None]] = deque()
        # The step's time is that for which it holds up the task.
        timing = context.meter(self.step, self.name, self.functions).timing
        # Of the task's input: those for one call on each thread, and those that the first such round still lacks.
        # A takeover that left a few records more than the threads can take would cost a whole round of calls.
        round_units, unbegun = 1, 0

        def has_room() -> bool:
            with context.tracker.in_multiples_of(round_units, unbegun):
                return timing(pool.has_room_before, pending[0][0])

        def finish(most: int) -> Iterator[Iterable[Any]]:
            """Until a thread is free, and no more than so many calls are pending."""
            while pending and (len(pending) > most or not has_room()):
                future, record, origin, file = pending.popleft()
                # The operators that follow work on this record, not on the one that was read last.
                reading, user_context.file = user_context.file, file
                with context.at(origin):
                    yield self.outcome(record, future.result, context)
                user_context.file = reading

        for number, record in enumerate(records, 1):
            if number < threads or number % threads == 0:
                begun = context.tracker.units_begun()
                round_units = begun * threads // number
                unbegun = max(round_units - begun, 0)
            tries = Tries(self, record, context)
            # A suspect runs alone, so that a second death can be put down to it.
            if is_alone := tries.is_suspect:
                yield from finish(0)
            with context.tracker.in_multiples_of(round_units, unbegun):  # Starting a thread can take a while.
                future = timing(partial(pool.submit, file=user_context.file), tries)
            pending.append((future, record, context.origin, user_context.file))
            if (
                number == threads and context.takes is not None
            ):  # The first round may be all that a limit needs.
                yield from finish(max(threads - context.takes, 0))
            yield from finish(0 if is_alone else _BACKLOG * threads)
        yield from finish(0)


def narrow_rows(names: Iterable[str], context: TaskContext) -> NarrowRows:
    context.narrow_rows.append(rows := NarrowRows(names))
    return rows


class _Filtered(RecordStream):
    """What passes a filter that reads only these `names`. Of a table, no whole row is made unless a reader wants it."""

    def __init__(
        self,
        stream: Stream,
        passing: Callable[[Iterable[Any]], Iterator[Any]],
        names: list[str],
        context: TaskContext,
    ) -> None:
        super().__init__((), context, borrowed=False)
        self._stream = stream
        self._passing = passing
        self._names = names

    def segments(self, each: Each = records_of) -> Iterator[Iterable[Any]]:
        if not isinstance(each, NarrowRows):
            return map(self._passing, self._stream.segments())
        each.names += self._names
        return map(self._passing, self._stream.segments(each))

    def batches(self) -> Iterator[Batch]:
        rows = narrow_rows((), self._context)
        for batch in map(rows.batch_of, self.segments(rows)):
            if batch.size:
                with self._context.at(None):
                    yield batch


class Tries:
    """The calls for one record. It is made on the task's thread, and run on any."""

    def __init__(self, operator: Calling, record: Any, context: TaskContext, may_retry: bool = True) -> None:
        self._operator = operator
        self._record = record
        self._context = context
        self._origin = context.origin
        self._retries = operator.options.retry * may_retry
        self._failures = 0
        # A call may change the record before it fails, so a retry needs it as it was.
        self._original = operator.copy(record) if self._retries else record
        self._guard = operator.guard(record, context) if context.is_guarded or self._retries else None
        self.is_suspect = self._guard is not None and self._guard.is_suspect
        function = operator.step, operator.name
        if operator not in context.pacers:
            context.pacers[operator] = Pacer(
                function, operator.options, operator.reads_ahead or 1, context.env.book, context.user_context
            )
            context.result.calls.append(context.pacers[operator].record)
        self._pacer = context.pacers[operator]

    def run(self, sleep: Callable[[float], None] = time.sleep) -> Iterable[Any]:
        while True:
            for seconds in self.waits():
                sleep(seconds)
            began = time.monotonic()
            try:
                with self.guard():
                    return self.outputs(_resolved(self.call()))
            except Exception as error:
                if not self.may_retry(error):
                    raise
            finally:
                self.note_call(began)

    def note_call(self, began: float) -> None:
        operator, seconds, earlier = self._operator, time.monotonic() - began, self._pacer.record
        # Calls that overlap are all long beside the task's time for a record, so one must stand out among them.
        if not operator.options.threads or seconds * earlier["calls"] > 10 * earlier["seconds"]:
            self._context.slowest.add(operator.item(self._record, self._origin), seconds)
        self._pacer.note_call(operator.size_of(self._record), seconds)

    def waits(self) -> Iterator[float]:
        return self._pacer.waits(self._failures)

    def guard(self) -> AbstractContextManager[None]:
        return self._guard or nullcontext()

    def call(self) -> Any:
        return self._operator.caller(self._context)(self._record)

    def outputs(self, result: Any) -> Iterable[Any]:
        operator = self._operator
        outputs = operator.outputs(self._record, result)
        if (operator.by_key and type(outputs) is tuple) or operator.reads_ahead:
            return outputs
        # Only the task's own thread may write to its file.
        return list(map(copy_of, outputs)) if operator.options.threads else _held(outputs, self._context)

    def may_retry(self, error: Exception) -> bool:
        is_listed = isinstance(error, self._operator.options.retry_on)
        if self._failures == self._retries or not is_listed or isinstance(error, (*_NEVER_SKIPPED, Culprit)):
            return False
        self._failures += 1
        self._record = self._operator.copy(self._original)
        return True


def _resolved(result: Any) -> Any:
    if not hasattr(result, "__await__") and not hasattr(result, "__aiter__"):
        return result
    from minimr.task.event_loop import resolved

    return resolved(result)


def _from_the_call(error: Exception) -> Exception:
    """Without the frames that only lead up to the call, which differ as it was timed or not."""
    ours, trace = (__file__, Meter.timing.__code__.co_filename), error.__traceback__
    while trace and trace.tb_next and trace.tb_next.tb_frame.f_code.co_filename in ours:
        trace = trace.tb_next
    return error.with_traceback(trace)


def step_that_raised(error: BaseException, operators: Iterable[Operator]) -> str | None:
    """The first step whose function is in the error's traceback."""
    # Python turns a StopIteration that leaves a generator into another error.
    raised = filter(None, (error, error.__cause__))
    codes = {frame.f_code for own in raised for frame, _ in walk_tb(own.__traceback__)}
    steps = (own.step for own in operators for f in own.functions if getattr(f, "__code__", None) in codes)
    return next(steps, None)


def _held(outputs: Iterable[Any], context: TaskContext) -> Iterable[Any]:
    """Runs a generator to its end. What does not fit in memory waits on disk."""
    held, outputs = [], iter(outputs)
    for output in outputs:  # Most calls give a few flat records, which need no copy.
        for field in output if type(output) is tuple else (output,):
            if type(field) not in IMMUTABLE:
                output = copy_of(output)
                break
        held.append(output)
        if len(held) == _FEW_OUTPUTS:
            break
    else:
        return held
    on_disk, room = RecordFile(context.private_file), float(context.budget.batch)
    outputs, held = chain(held, outputs), []
    for output in outputs:
        try:
            output, size = detach(output)
        except Unpicklable:  # The next function may still be able to use it.
            room, size = inf, 0
        held.append(output)
        if (room := room - size) < 0:
            on_disk.append(held, len(held))
            held, room = [], context.budget.batch
    return chain(chain.from_iterable(on_disk), held) if on_disk.records else held


class CallGuard:
    """One guarded call. It is made on the task's thread, and entered on the thread that runs the call.

    The `subject` is the record, the key, or the first record of a batch.
    """

    def __init__(self, step: str, subject: Any, context: TaskContext, is_batch: bool = False) -> None:
        self._context = context
        self._mark = context.trace.mark_of(step, subject, is_batch) if context.trace else 0
        self.is_suspect = self._mark in context.suspects.marks
        self._file = context.user_context.file
        if context.trace:
            # Finding a line can take a pass over the file.
            note = None if is_batch else _note(step, subject, 400, self.is_suspect, context)
            self._note = pickle.dumps((self._mark, note))

    def __enter__(self) -> None:
        if cause := self._context.suspects.culprits.get(self._mark):
            raise Culprit(cause)
        if self._context.trace:
            self._slot = self._context.trace.begin(self._mark, self._note)
        self._counts = self._context.user_context.branch()
        self._counts.file = self._file
        self._counts.__enter__()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._counts.__exit__()
        if kind is None:
            self._context.user_context.count(self._counts.counters())
        # `sys.exit` is about to end the worker, and the trace must show where.
        if self._context.trace and kind is not SystemExit:
            self._context.trace.end(self._slot)


class Culprit(Exception):
    """Raised in place of a call that is known to end its worker."""


def may_skip(error: BaseException, context: TaskContext) -> bool:
    is_the_records_fault = not isinstance(error, _NEVER_SKIPPED) and not is_from_factory(error)
    return is_the_records_fault and bool(context.env.options.max_errors)


def error_note(step: str, subject: Any, error: BaseException, context: TaskContext) -> BadRecordNote:
    note = _note(step, subject, _LONGEST_TEXT, True, context)
    if isinstance(error, Culprit):
        return {**note, "cause": str(error), "traceback": ""}
    failure = failure_of(error)
    return {**note, "cause": failure.message, "traceback": failure.traceback}


def _note(step: str, subject: Any, characters: int, with_line: bool, context: TaskContext) -> BadRecordNote:
    origin = context.origin
    return BadRecordNote(
        file=str((origin and origin.source.path) or ""),
        line=origin.line if origin and with_line else None,
        cause="",
        text=subject[:characters] if type(subject) is str else brief(subject, characters),
        step=step,
    )
