"""A worker process. The main thread runs tasks; a control thread listens to the master and reports progress."""

import gc
import os
import pickle
import signal
import sys
import threading
import time
from itertools import count
from queue import SimpleQueue
from typing import Any, NoReturn

import minimr.ops.group  # Most jobs need these two, and the master is still planning while a worker starts.
import minimr.ops.read  # noqa: F401
from minimr.backends.connection import Connection
from minimr.backends.environment import EnvironmentVariables
from minimr.backends.executor import Executor
from minimr.backends.shipping.local_code import LocalCode
from minimr.backends.shipping.script_state import StateRestorer
from minimr.data import shipping
from minimr.data.blobs import Fetch, dumps
from minimr.errors import JobFailed
from minimr.scheduler import protocol as m
from minimr.scheduler.relay import Relay
from minimr.task.context import TaskContext, TaskResult
from minimr.task.failures import failure_of
from minimr.task.randomness import streams
from minimr.task.range_tracker import RangeTracker
from minimr.task.task import exit_status
from minimr.task.usage import Watch
from minimr.util.machine import peak_resident_bytes, resident_bytes


class ProgressEstimator:
    def __init__(self, tracker: RangeTracker) -> None:
        self._tracker = tracker
        self._moved_at = 0.0
        self._begun = 0.0
        self._speed = 0.0

    def estimate(self, now: float) -> tuple[float, float]:
        """The fraction done and the seconds left, `now` seconds into the attempt."""
        begun, left, unit = self._tracker.progress()
        if not begun:
            # Time spent getting ready says nothing about the records.
            self._moved_at = now
            return 0, 0
        waited = max(now - self._moved_at, 1e-6)
        if begun > self._begun:
            self._speed = (begun - self._begun) / waited
            self._begun, self._moved_at = begun, now
        else:
            self._speed = min(self._speed, unit / waited)
        return begun / (begun + left), left / self._speed


_HEARTBEAT_SECONDS = 0.04
_GROWTH_TO_COLLECT = 2_000_000


class Worker:
    fetch: Fetch | None = None
    preset_threads: str | None = None

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        # Also held while a tail is split off, so that the master hears of that before the attempt's end.
        self._sending = threading.RLock()
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._current: tuple[TaskContext, ProgressEstimator] | None = None
        self._executor: Executor | None = None
        self._code = LocalCode()
        self._relay = Relay(self.send)
        self._restorer = StateRestorer(self._relay, self.ask)
        self._process = os.getpid()
        self._questions = count()
        self._answers: dict[int, SimpleQueue[Any]] = {}  # Any number of threads may be waiting.
        self._has_worked = False
        self._collected_at = 0  # Resident bytes.
        self._variables = EnvironmentVariables(self.preset_threads)
        self._is_closing = False  # A `Close` waits in the inbox.
        self._busy = threading.Event()
        # It watches in every job, since what one leaves in a cache can serve a later one that keeps its work.
        self._watch = Watch()

    def send(self, message: Any) -> None:
        data = dumps(message)
        with self._sending:
            try:
                self._connection.send_bytes(data)
            except OSError:
                _follow_master()

    def ask(self, subject: Any) -> Any:
        if os.getpid() != self._process:
            raise JobFailed(
                "A process that a function has forked cannot get the script's variables. "
                "Import your modules, and use their large variables, before the fork."
            )
        number, answer = self._expect_answer()
        self.send(m.Question(number, subject))
        return answer.get()

    def _expect_answer(self) -> tuple[int, SimpleQueue[Any]]:
        number = next(self._questions)
        return number, self._answers.setdefault(number, SimpleQueue())

    def serve(self) -> None:
        self._relay.install()
        # A fork that kept the connection open would hide this process's death.
        os.register_at_fork(after_in_child=self._connection.close)
        for target in (self._listen, self._send_heartbeats):
            threading.Thread(target=target, daemon=True).start()
        try:
            with self._watch:
                while True:
                    self._handle(self._inbox.get())
        finally:
            self._relay.flush()

    def _handle(self, message: m.Setup | m.Assign | m.Close | m.Rest) -> None:
        match message:
            case m.Setup():
                self._set_up(message)
                self._has_worked = True
            case m.Assign():
                self._run(message)
            case m.Close():
                self._is_closing = False
                closed = self._executor.close_objects() if self._executor else m.Closed()
                self._relay.flush()
                self.send(closed)
            case m.Rest():
                if (
                    self._executor
                ):  # An interrupted job has had no time to ask for this, and hears no failure.
                    self._executor.close_objects()
                self._executor = None
                # A full collection takes longer than many a short job, of which a loop may run hundreds.
                if resident_bytes() > self._collected_at + _GROWTH_TO_COLLECT:
                    gc.collect()
                    self._collected_at = resident_bytes()

    def receive(self, message: Any) -> None:
        """Called on the control thread, which does what cannot wait for the running task."""
        self._look()
        match message:
            case m.Answer(number, value):
                if waiting := self._answers.pop(number, None):
                    waiting.put(value)
            case m.TrySplit(attempt, ways):
                with self._sending:
                    context = self._current and self._current[0]
                    tail = context.tracker.try_split(ways) if context and context.attempt == attempt else None
                    self.send(m.SplitOff(attempt, tail))
            case m.Close():
                self._is_closing = True
                if current := self._current:
                    current[0].tracker.wind_down()
                self._inbox.put(message)
            case _:
                self._inbox.put(message)

    def _look(self) -> None:
        if current := self._current:
            current[0].look()

    def _listen(self) -> None:
        try:
            while True:
                self.receive(pickle.loads(self._connection.recv_bytes()))
        except (EOFError, OSError):
            _follow_master()
        finally:
            os._exit(1)

    def _send_heartbeats(self) -> None:
        while self._busy.wait():
            then, cpu = time.monotonic(), time.process_time()
            time.sleep(_HEARTBEAT_SECONDS)
            self._look()
            with self._sending:
                if self._current:
                    self._report(*self._current, (time.process_time() - cpu) / (time.monotonic() - then))

    def _report(self, context: TaskContext, estimator: ProgressEstimator, cpu: float) -> None:
        fraction, seconds_left = estimator.estimate(context.elapsed())
        units = context.tracker.units_begun()
        rss, tallies = self._note_rss(context), context.bad_records.tallies.copy()
        self.send(m.Heartbeat(context.attempt, fraction, units, seconds_left, cpu, rss, tallies))

    def _note_rss(self, context: TaskContext) -> int:
        rss = resident_bytes()
        context.result.peak_rss = max(context.result.peak_rss, rss)
        return rss

    def _set_up(self, setup: m.Setup) -> None:
        try:
            if not os.path.isdir(
                setup.env.scratch
            ):  # As when a short job has ended before this worker started.
                raise JobFailed(f"The scratch folder {setup.env.scratch} is gone.")
            self._relay.install()
            os.chdir(setup.folder)
            self._variables.begin_job(setup.environment)
            self._code.refresh(list(setup.path), force=self._restorer.forget())
            state = pickle.loads(setup.functions)
            sys.argv[:] = state.argv
            self._watch.begin_job()
            if setup.env.options.kept and self._watch.outdated(self._watch.inherited):
                sys.exit()  # Any cache may hold what has changed, so the master is to start a new process.
            outdated = self._watch.outdated(setup.env.options.earlier_uses)
            shipping.functions[:] = self._restorer.restore(state)
            self._code.note_imports()
            env = setup.env._replace(fetch=self.fetch, book=self.ask)
            self._executor = Executor(env, self._watch, self.send)
            self.send(m.Ready(setup.job, setup.env.host, outdated=outdated, code_bytes=len(setup.functions)))
        except Exception as error:
            if self._restorer.refused and self._has_worked:
                # An earlier job may have changed what is unlike the script's. This worker's replacement will tell.
                sys.exit()
            failure = failure_of(error, "while a worker loaded the job's code")
            self.send(m.Ready(setup.job, setup.env.host, failure))

    def _run(self, assign: m.Assign) -> None:
        assert self._executor is not None
        context = self._executor.context_for(assign)
        self._current = (context, ProgressEstimator(context.tracker))
        if self._is_closing:
            context.tracker.wind_down()
        self._variables.share_among(assign.peers)
        # When a task commits depends on the clock, and a seeded script's numbers must not.
        if not self._executor.goes_on(assign):
            streams.begin_task(*assign.place, *assign.start)
        self._busy.set()
        peak = peak_resident_bytes()
        result = self._executor.execute(assign, context)
        if self._restorer.refused:  # Neither `max_errors` nor a function's own `except` may hide that.
            result = m.Failed(assign.attempt, failure_of(self._restorer.refused), TaskResult())
        if peak_resident_bytes() > peak:  # Samples miss a short spike.
            context.result.peak_rss = peak_resident_bytes()
        self._note_rss(context)
        self._code.note_imports()
        self._relay.flush()
        with self._sending:
            self._current = None
            self._busy.clear()
            try:
                self.send(result._replace(error=None) if isinstance(result, m.Failed) else result)
            except JobFailed as error:  # A plugin's plan, say, that cannot be pickled.
                self.send(m.Failed(assign.attempt, failure_of(error), TaskResult()))


def _follow_master() -> NoReturn:
    """The master is gone. What users' functions have started goes too."""
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _die_with_master(lifeline: int) -> None:
    """Kills this process group when the pipe closes, even if C code holds the GIL for ever."""
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    else:
        # Elsewhere the kernel can only send SIGIO, which macOS ignores. So a shell watches the pipe.
        watch = ["sh", "-c", "read line; kill -s KILL 0"]
        os.posix_spawn("/bin/sh", watch, {}, file_actions=[(os.POSIX_SPAWN_DUP2, lifeline, 0)])


def main(descriptor: int, lifeline: int, kind: type[Worker] = Worker) -> None:
    for inherited in (descriptor, lifeline):
        os.set_inheritable(inherited, False)
    _die_with_master(lifeline)
    sys.dont_write_bytecode = True
    # Once glibc has seen so large a block freed, it keeps smaller ones for reuse instead of asking the kernel for each.
    bytes(4_000_000)
    # Tasks hold millions of containers, which are costly to search again and again. Young objects are still
    # searched often, so that the cycles which a function leaves behind do not pile up.
    gc.set_threshold(700, 20, 20)
    status = 1
    try:
        kind(Connection(descriptor)).serve()
    except SystemExit as stop:
        status = exit_status(stop)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        # An ordinary exit would wait for the threads that users' functions have started.
        os._exit(status)
