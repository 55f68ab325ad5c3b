"""A worker process. The main thread runs tasks; a control thread listens to the master and reports progress."""

import gc
import importlib
import io
import os
import pickle
import sys
import threading
import time
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import psutil

from minimr.job.project import is_local
from minimr.runtime import messages as m
from minimr.runtime.executor import Executor
from minimr.runtime.pace import Pace
from minimr.shuffle import shipping
from minimr.shuffle.blobs import Fetch
from minimr.shuffle.codec import dumps
from minimr.tasks.attempt import failure_of
from minimr.tasks.context import TaskContext

_BEAT_SECONDS = 0.04


class Worker:
    fetch: Fetch | None = None

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        # Also held while a tail is ceded, so that the master hears of that before the attempt's end.
        self._sending = threading.RLock()
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        self._current: tuple[TaskContext, Pace] | None = None
        self._executor: Executor | None = None
        self._code = LocalCode()
        self._process = psutil.Process()
        self._busy = threading.Event()

    def send(self, message: Any) -> None:
        data = dumps(message)
        with self._sending:
            try:
                self._connection.send_bytes(data)
            except OSError:
                os._exit(1)

    def serve(self) -> None:
        sys.stdout, sys.stderr = _Relay(self, "stdout"), _Relay(self, "stderr")
        for target in (self._listen, self._beat):
            threading.Thread(target=target, daemon=True).start()
        while True:
            message = self._inbox.get()
            if isinstance(message, m.Setup):
                self._set_up(message)
            elif isinstance(message, m.Assign):
                self._run(message)
            else:
                self._executor = None
                gc.collect()
            del message

    def receive(self, message: Any) -> None:
        """Called on the control thread."""
        if not isinstance(message, m.Cede):
            self._inbox.put(message)
            return
        with self._sending:
            current = self._current
            ours = current is not None and current[0].attempt == message.attempt
            self.send(m.Ceded(message.attempt, current[0].lease.cede() if current and ours else None))

    def _listen(self) -> None:
        try:
            while True:
                self.receive(pickle.loads(self._connection.recv_bytes()))
        finally:
            os._exit(0)

    def _beat(self) -> None:
        while self._busy.wait():
            then, cpu = time.monotonic(), time.process_time()
            time.sleep(_BEAT_SECONDS)
            with self._sending:
                if self._current:
                    self._report(*self._current, (time.process_time() - cpu) / (time.monotonic() - then))

    def _report(self, context: TaskContext, pace: Pace, cpu: float) -> None:
        fraction, seconds_left = pace.estimate(context.elapsed())
        units = context.lease.units_begun()
        self.send(m.Beat(context.attempt, fraction, units, seconds_left, cpu, self._note_rss(context)))

    def _note_rss(self, context: TaskContext) -> int:
        rss: int = self._process.memory_info().rss
        context.outcome.peak_rss = max(context.outcome.peak_rss, rss)
        return rss

    def _set_up(self, setup: m.Setup) -> None:
        try:
            os.chdir(setup.folder)
            if os.environ != setup.environment:
                os.environ.clear()
                os.environ.update(setup.environment)
            self._code.refresh(list(setup.path))
            shipping.functions[:] = shipping.unship(setup.functions)
            self._code.note_imports()
            self._executor = Executor(setup.site._replace(fetch=self.fetch))
            self.send(m.Ready(setup.job, setup.site.host))
        except Exception as error:
            self.send(
                m.Ready(setup.job, setup.site.host, failure_of(error, "while a worker loaded the job's code"))
            )

    def _run(self, assign: m.Assign) -> None:
        assert self._executor is not None
        context = self._executor.context_for(assign)
        self._current = (context, Pace(context.lease))
        self._busy.set()
        result = self._executor.execute(assign, context)
        self._note_rss(context)
        self._code.note_imports()
        _flush_streams()
        with self._sending:
            self._current = None
            self._busy.clear()
            self.send(result._replace(error=None) if isinstance(result, m.Failed) else result)


class LocalCode:
    """Drops the user's modules between jobs if they have changed, or if other folders now come first."""

    def __init__(self) -> None:
        self._known = set(sys.modules)
        self._stamps: dict[str, tuple[str | None, object]] = {}
        self._path: list[str] = []

    def refresh(self, path: list[str]) -> None:
        if path != self._path or any(_stamp(file) != stamp for file, stamp in self._stamps.values()):
            for name in self._stamps:
                sys.modules.pop(name, None)
            self._known -= self._stamps.keys()
            self._stamps = {}
        sys.path[:] = self._path = path
        importlib.invalidate_caches()

    def note_imports(self) -> None:
        if len(sys.modules) == len(self._known):
            return
        for name, module in list(sys.modules.items()):
            if name not in self._known and hasattr(module, "__dict__") and is_local(module):
                file = vars(module).get("__file__")
                self._stamps[name] = (file, _stamp(file))
        self._known = set(sys.modules)


def _stamp(path: str | None) -> object:
    try:
        status = os.stat(path or "")
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size


class _Relay(io.TextIOWrapper):
    """Hands what users' functions print to the master, whole lines at a time."""

    def __init__(self, worker: Worker, stream: str) -> None:
        super().__init__(_RelayedBytes(worker, stream), "utf-8", "backslashreplace", line_buffering=True)


class _RelayedBytes(io.BytesIO):
    def __init__(self, worker: Worker, stream: str) -> None:
        super().__init__()
        self._worker = worker
        self._stream = stream

    def write(self, data: Any) -> int:
        self._worker.send(m.Printed(bytes(data).decode(errors="replace"), self._stream))
        return len(data)

    def fileno(self) -> int:
        return 2


def _flush_streams() -> None:
    sys.stdout.flush()
    sys.stderr.flush()


def _die_with_master(lifeline: int) -> None:
    """The kernel signals this process group when the pipe closes, even if C code holds the GIL for ever."""
    import fcntl

    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def main(descriptor: int, lifeline: int, kind: type[Worker] = Worker) -> None:
    for inherited in (descriptor, lifeline):
        os.set_inheritable(inherited, False)
    _die_with_master(lifeline)
    # Tasks make millions of short-lived containers. The collector must still run, for users' cycles.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    sys.dont_write_bytecode = True
    try:
        kind(Connection(descriptor)).serve()
    except SystemExit as stop:
        _flush_streams()
        os._exit(stop.code if isinstance(stop.code, int) else int(stop.code is not None))
