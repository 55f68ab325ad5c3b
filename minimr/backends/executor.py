"""Running tasks, the same way under every back end."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from minimr.data.blobs import SHARED_DISK, Location, checksum_of, is_private
from minimr.data.shipping import unship
from minimr.scheduler.protocol import Assign, Closed, Failed, Succeeded, Tracing
from minimr.task.bad_records import Suspects
from minimr.task.context import TaskContext, TaskResult, WorkerEnvironment
from minimr.task.failures import failure_of
from minimr.task.range_tracker import RangeTracker
from minimr.task.task import run_attempt
from minimr.task.usage import Watch
from minimr.task.user_context import UserContext

# The rest of a task has to get ready again, which must stay a small share of its time.
_WORK_PER_PREPARATION = 4
_LONG_ATTEMPT_SECONDS = 1


class Executor:
    """`send` reaches the master from a worker process. Without it, a crash or hang cannot be survived."""

    def __init__(
        self, env: WorkerEnvironment, watch: Watch | None, send: Callable[[Tracing], None] | None = None
    ) -> None:
        self._watch = watch
        self._env = env
        self._send = send
        self._cache: tuple[int, dict[str, Any]] = (-1, {})
        self._locations: dict[int, Location] = {}
        self._user_context = UserContext()  # The last attempt's.
        self._keeps = _can_keep(env)
        # Where the last attempt stopped to commit, and its source's open reading.
        self._paused: tuple[object, Iterator[Any] | None] = (None, None)

    def goes_on(self, assign: Assign) -> bool:
        """Whether this is the rest of the last attempt's task."""
        return self._paused[0] == (assign.cache, assign.place, assign.start)

    def context_for(self, assign: Assign) -> TaskContext:
        if self._cache[0] != assign.cache:
            self._cache = (assign.cache, {})
        self._locations.update(assign.locations)
        options = self._env.options._replace(budget=assign.budget or self._env.options.budget)
        env = self._env._replace(nodes=assign.nodes, options=options)
        if self._keeps:
            path = os.path.join(str(options.kept), f"{options.run}-{assign.attempt}")
            location = Location(SHARED_DISK if options.shared else env.host, path)
        else:
            location = Location(env.host, os.path.join(env.scratch, str(assign.attempt)))
        context = TaskContext(
            env,
            assign.span,
            assign.attempt,
            location,
            RangeTracker(assign.start, assign.stop),
            self._locations,
            self._cache[1],
            assign.bad_records_folder,
        )
        context.bad_records.limit = assign.error_limit
        context.user_context.worker_index = assign.worker_index
        context.user_context.opened, self._user_context = self._user_context.opened, context.user_context
        context.reading = self._paused[1] if self.goes_on(assign) else None
        return context

    def close_objects(self) -> Closed:
        """Closes every `per_worker` object, the last one first, and reports the first failure."""
        failure, opened = None, self._user_context.opened
        with self._user_context.branch():
            while opened:
                try:
                    opened.popitem()[0].release()
                except Exception as error:
                    failure = failure or failure_of(error, "while a `per_worker` object was closed")
        return Closed(failure)

    def execute(self, assign: Assign, context: TaskContext) -> Succeeded | Failed:
        return self._attempt(assign, context)._replace(unclosed=bool(context.user_context.opened))

    def _attempt(self, assign: Assign, context: TaskContext) -> Succeeded | Failed:
        self._paused = (None, None)
        if self._watch:
            self._watch.begin_task()
        try:
            task = unship(assign.task) if isinstance(assign.task, bytes) else assign.task
            self._guard(assign, context)
            with _committing(context, assign.commit_after):
                result = run_attempt(task, context)
            if rest := context.tracker.rest:
                self._paused = ((assign.cache, assign.place, rest.start), context.reading)
            usage = self._watch.report() if self._watch else None
            usage = usage if self._env.options.kept else None  # A later job's first report has it again.
            succeeded = Succeeded(assign.attempt, result, context.bad_records.skipped, rest, usage=usage)
            # The master does this for a short attempt, and only if the run comes to keep its work.
            if self._keeps and result.seconds > _LONG_ATTEMPT_SECONDS:
                with suppress(OSError):
                    return succeeded._replace(checksums={path: checksum_of(path) for path in succeeded.files})
            return succeeded
        except (SystemExit, KeyboardInterrupt):
            raise
        except BaseException as error:
            timings = TaskResult()
            timings.phases, timings.seconds = context.result.phases, context.elapsed()
            timings.profile, timings.failed_on = context.result.profile, context.result.failed_on
            timings.cpu, timings.records_in = context.result.cpu, context.tracker.close()
            return Failed(assign.attempt, failure_of(error, str(context.origin or "")), timings, error)

    def _guard(self, assign: Assign, context: TaskContext) -> None:
        options = self._env.options
        context.is_guarded = bool(options.max_errors or options.record_timeout or assign.suspects)
        context.suspects = assign.suspects or Suspects()
        if self._send and (options.record_timeout or assign.suspects):
            from minimr.task.tracing import Trace

            path = os.path.join(self._env.scratch, f"{assign.attempt}.trace")
            trace = context.trace = Trace(path, options.record_timeout)
            context.user_context.untimed = trace.untimed
            context.closers += [trace.close, partial(_unless_exiting, path)]
            self._send(Tracing(assign.attempt, Location(self._env.host, path)))


def _can_keep(env: WorkerEnvironment) -> bool:
    if env.options.kept and not os.path.exists(env.options.kept):
        from minimr.io.fs.scratch import make_kept_folder

        make_kept_folder(env.options.kept, env.scratch)
    return bool(env.options.kept and is_private(env.options.kept))


def _unless_exiting(trace: str) -> None:
    """Removes a trace, unless a function has called `sys.exit` and the master is about to read it."""
    if sys.exc_info()[0] is not SystemExit:
        os.unlink(trace)


@contextmanager
def _committing(context: TaskContext, seconds: float | None) -> Iterator[None]:
    """Ends the attempt after about so many seconds, so that what it has done can be committed."""
    over = threading.Event()

    def wait(seconds: float) -> None:
        tracker = context.tracker
        while not over.wait(max(seconds - context.elapsed(), seconds / 20, 0.005)):
            context.look()
            if context.elapsed() >= _WORK_PER_PREPARATION * tracker.preparation():
                tracker.wind_down()
                return

    if seconds is not None:
        threading.Thread(target=wait, args=(seconds,), daemon=True).start()
    try:
        yield
    finally:
        over.set()
