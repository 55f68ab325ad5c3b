"""A task: a source, a chain of operators and a sink.

All that lies between two shuffles runs in one task. Nothing is pickled in between: the sink pulls records
through the operators, one at a time or in batches, and the source reads only as fast as they are pulled.
"""

import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple, NoReturn, Protocol

from minimr.data.batch import InputBatch
from minimr.data.columns import ExactNames
from minimr.task.calling import step_that_raised
from minimr.task.context import Task, TaskContext, TaskResult
from minimr.task.failures import StepError
from minimr.task.operator import Operator
from minimr.task.profiler import profiling
from minimr.task.sharing import only_reads
from minimr.task.stream import CountedStream, InputStream, Stream


class Source(Protocol):
    """A split of the input, or a key range of a shuffle."""

    def read(self, context: TaskContext) -> Iterator[InputBatch]:
        """The batches that reach into the range that `context.tracker` allows."""
        ...

    def finish(self, context: TaskContext) -> None:
        """Notes in the task's result how much was read."""


class Sink(Protocol):
    """A shuffle, a part of an output, or intermediate data.

    One whose `records_out` is the number of records that it gets may say so by `counts_input`, to spare a count.
    """

    def write(self, stream: Stream, context: TaskContext) -> None: ...


class FusedTask(NamedTuple):
    source: Source
    operators: Sequence[Operator]
    sink: Sink
    step: str  # The sink's.
    exact_names: ExactNames = frozenset()

    def run(self, context: TaskContext) -> None:
        context.exact_names = self.exact_names
        callers = [operator for operator in self.operators if operator.functions]
        context.feeds_function = {
            own for number, own in enumerate(callers, 1) if _may_change(callers[number:])
        }
        context.takes = next((own.takes for own in self.operators if own.takes is not None), None)
        batches = self.source.read(context)
        stream: Stream = InputStream(batches, context, self._longest_stride())
        counts: list[Callable[[], int]] = [context.records_read]
        for number, operator in enumerate(self.operators, 1):
            stream = operator.apply(stream, context)
            if number == len(self.operators) and getattr(self.sink, "counts_input", False):
                counts.append(lambda: context.result.records_out)
            elif operator.gives_result and not (context.is_guarded or operator.options.threads):
                counts.append(counts[-1])
            else:
                stream = CountedStream(stream)
                counts.append(stream.count)
        try:
            self.sink.write(stream, context)
        except StepError:
            raise
        except Exception as error:
            raise context.failure(step_that_raised(error, self.operators) or self.step) from error
        # A limit ends a task before its source has run out.
        getattr(batches, "close", lambda: None)()
        self.source.finish(context)
        context.result.passed = [count() for count in counts]

    def _longest_stride(self) -> int | None:
        """Records that an operator has taken in can no longer be handed over, so they should be few if slow."""
        for number, operator in enumerate(self.operators):
            if operator.reads_ahead and any(later.functions for later in self.operators[number:]):
                return operator.reads_ahead
        return None


def _may_change(callers: Sequence[Operator]) -> bool:
    """Whether these could change a record that they are given. One that reads ahead works on copies."""
    given = takewhile(lambda operator: not operator.reads_ahead, callers)
    return not all(only_reads(function) for operator in given for function in operator.functions)


def run_attempt(task: Task, context: TaskContext) -> TaskResult:
    """Runs the task. Its scratch file is left behind only if it succeeds."""
    result = context.result
    cpu, process = time.process_time(), os.getpid()
    unwanted = [context.private_file.path, context.file.path]
    try:
        with context.user_context, profiling(task, context):
            task.run(context)
        unwanted.pop()
    finally:
        if os.getpid() != process:
            _end_fork(sys.exc_info()[1])
        context.meters.clear()  # They refer to the context, which could then not be freed at once.
        for close in context.closers:
            with suppress(OSError):
                close()
        for path in unwanted:
            with suppress(FileNotFoundError):
                os.unlink(path)
        result.seconds, result.cpu = context.elapsed(), time.process_time() - cpu
    result.units = context.tracker.close()
    result.counters = context.user_context.counters()
    if context.file.size:
        result.digest, result.location = context.file.digest, context.location
    return result


def _end_fork(error: BaseException | None) -> NoReturn:
    """A fork made by a user's function must not clean up or report for the process that it came from."""
    try:
        if error is not None and not isinstance(error, SystemExit):
            traceback.print_exception(error)
    finally:
        os._exit(exit_status(error) if isinstance(error, SystemExit) else int(error is not None))


def exit_status(stop: SystemExit) -> int:
    return stop.code & 0xFF if isinstance(stop.code, int) else int(stop.code is not None)
