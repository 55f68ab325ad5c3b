"""The part that runs in a Dask worker: one master's worker processes and files.

The master reaches it with `Client.run` and with Dask tasks, and hears from it through Dask's events.
It never unpickles anything of the user's.
"""

import asyncio
import math
import os
import pickle
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from distributed import Status, secede

import minimr.version
from minimr.backends.child import Child, Interpreter
from minimr.backends.dask import worker as w
from minimr.backends.dask.nodes import Offer, own_offer
from minimr.data.blobs import Blob, Location, read_local
from minimr.errors import MinimrError
from minimr.io.fs.durable import link_or_copy
from minimr.io.fs.scratch import Scratch
from minimr.scheduler.protocol import Answer, Died, Rest, Setup, Started
from minimr.task.context import TaskOptions, WorkerEnvironment
from minimr.util.machine import default_memory

# The most that an agent sends ahead of the master's receipts, so that nobody's memory fills with prints.
WINDOW = 2_000_000
# The scheduler's log keeps the last thousand events, so each is small.
_LARGEST_EVENT = 32_000
_POLL_SECONDS = 0.05
_agents: dict[str, "Agent"] = {}


class Contact(NamedTuple):
    """Names an agent, and tells it how to reach its master."""

    name: str
    host: str
    topic: str
    lease_seconds: float


class Begin(NamedTuple):
    """Invites a host to a job."""

    job: int
    folder: str
    scratch: str | None
    options: TaskOptions
    functions: bytes
    interpreter: Interpreter
    local_modules: frozenset[str]
    inputs: Sequence[str]
    outputs: Sequence[str]
    nodes: Sequence[str]


class Acceptance(NamedTuple):
    """A host's answer to `Begin`, if it is fit for the job."""

    sizes: list[int | None]  # Of the inputs, as it sees them.
    offer: Offer
    kept: str | None  # Where it keeps finished work.


def versions() -> tuple[str, str]:
    return f"minimr {minimr.version.VERSION}", "Python {}.{}".format(*sys.version_info)


def describe(dask_worker: Any) -> tuple[str, str, int, int]:
    """Its `Location.host`, its name for people, its threads, and the default memory of each."""
    threads, limit = dask_worker.state.nthreads, dask_worker.memory_manager.memory_limit
    memory = min(default_memory(threads), (limit or sys.maxsize) // 2 // threads)
    name = dask_worker.port if dask_worker.name == dask_worker.address else dask_worker.name
    return f"{dask_worker.address}#{dask_worker.id}", f"{os.uname().nodename}:{name}", threads, memory


async def serve(requests: bytes, dask_worker: Any) -> bytes:
    """Calls the agent's methods in turn, and renews its lease."""
    contact, calls = pickle.loads(requests)
    if not contact.host.endswith(dask_worker.id):
        raise OSError("another Dask worker has taken its address")
    agent = _agents.get(contact.name) or Agent(contact, dask_worker)
    agent.renewed = time.monotonic()
    return pickle.dumps(await asyncio.to_thread(lambda: [method(agent, *given) for method, given in calls]))


def run_task(name: str, method: str, *arguments: Any) -> None:
    """Dask runs a task again if its worker restarts. The new one has no such agent, so nothing runs twice."""
    if agent := _agents.get(name):
        getattr(agent, method)(*arguments)


def size_of(path: str) -> int | None:
    with suppress(OSError):
        return os.path.getsize(path) if os.path.isfile(path) else None
    return None


def weight(data: bytes) -> int:
    """What a message counts for in the window."""
    return len(data) + 500


def _read(host: str, path: str, blobs: Sequence[Blob]) -> bytes | str:
    """The blobs end to end, or why not."""
    if not any(agent.contact.host == host and agent.owns(path) for agent in list(_agents.values())):
        return "that is not a file of minimr's"
    if any(min(blob) < 0 for blob in blobs) or sum(size for _, size in blobs) > w.LARGEST_PIECE:
        return "that is more than one piece"
    try:
        return b"".join(read_local(path, blobs))
    except OSError as error:
        return str(error)


async def _handle_read(host: str, path: str, blobs: Sequence[Blob]) -> bytes | str:
    return await asyncio.to_thread(_read, host, path, blobs)


class Process:
    """A worker process, whose messages go on to the master unless they are for the agent."""

    def __init__(self, agent: "Agent", number: int, interpreter: Interpreter) -> None:
        self.attempts_ended = threading.Semaphore(0)
        self._agent, self._number = agent, number
        self.child = Child(self._handle_message, w.__name__, interpreter)

    def _handle_message(self, child: Child, data: bytes | None) -> None:
        if data is None:
            self._ended(child)
        elif data == w.ATTEMPT_ENDED:
            self.attempts_ended.release()
        elif data.startswith(w.FETCH):
            self._agent.dask_worker.loop.add_callback(self._fetch, *pickle.loads(data[1:]))
        else:
            while self._agent.unreceipted > WINDOW and not child.is_killed:
                time.sleep(0.005)
            self._agent.post(self._number, data)

    def _ended(self, child: Child) -> None:
        child.stop()
        cause = child.cause_of_death(f"process {child.process.pid} on {self._agent.label}")
        self.attempts_ended.release(2)  # One task may be on its way out while the next comes in.
        self._agent.post(self._number, pickle.dumps(Died(cause, stopped_for=child.stopped_for)))

    async def _fetch(self, number: int, location: Location, blobs: Sequence[Blob]) -> None:
        try:
            peer = self._agent.dask_worker.rpc(location.host.partition("#")[0])
            found = await peer.minimr_read(host=location.host, path=location.path, blobs=blobs)
        except Exception as error:
            found = str(error)
        self.child.send(pickle.dumps(Answer(number, found)))


class Agent:
    """Runs one master's worker processes in this Dask worker, and serves their files to other hosts.

    All that it has started or kept ends with its Dask worker, and with its master.
    During a job, Dask tells that the master has gone by cancelling `hold`. Between jobs a lease runs out.
    """

    def __init__(self, contact: Contact, dask_worker: Any) -> None:
        self.contact, self.dask_worker, self.label = contact, dask_worker, describe(dask_worker)[1]
        self.renewed = time.monotonic()
        self.unreceipted = 0
        self._processes: dict[int, Process] = {}
        self._begin: Begin | None = None
        self._setup = b""
        self._folders: dict[int, Scratch] = {}  # Each job's scratch space and each cache, by its number.
        self._held: int | None = None  # The job whose `hold` task is running.
        self._changing, self._posting = threading.RLock(), threading.Lock()
        dask_worker.handlers["minimr_read"] = _handle_read
        _agents[contact.name] = self
        # Not a daemon, so that a Dask worker's exit waits until the files are gone.
        threading.Thread(target=self._watch, name="minimr-agent", daemon=False).start()

    def _watch(self) -> None:
        while threading.main_thread().is_alive() and self._is_wanted():
            time.sleep(_POLL_SECONDS)
            for process in list(self._processes.values()):
                process.child.watch()
        with self._changing:
            del _agents[self.contact.name]
            self._begin = None
            self.stop(list(self._processes))
            for number in list(self._folders):
                self.remove(number)

    def _is_wanted(self) -> bool:
        if self.dask_worker.status in (Status.closing, Status.closed, Status.failed):
            return False
        return self._held is not None or time.monotonic() - self.renewed < self.contact.lease_seconds

    def post(self, process: int, data: bytes) -> None:
        with self._posting:
            self.unreceipted += weight(data)
            for start in range(0, len(data), _LARGEST_EVENT):
                end = start + _LARGEST_EVENT
                event = (self.contact.name, process, data[start:end], end >= len(data))
                self.dask_worker.log_event(self.contact.topic, event)

    def receipt(self, weight: int) -> None:
        with self._posting:
            self.unreceipted -= weight

    def begin(self, begin: Begin, heartbeat_seconds: float) -> Acceptance | str:
        """Makes scratch space. A text says why the host is unfit for the job."""
        for path in begin.inputs:
            if not os.access(path, os.R_OK):
                return f"cannot read the input {path}"
        for path in begin.outputs:
            if not os.access(path, os.W_OK | os.X_OK):
                return f"cannot see, or cannot write in, the output's folder {path}"
        home = self.dask_worker.local_directory
        try:
            scratch = self._folders[begin.job] = Scratch(begin.scratch or home)
        except MinimrError as error:
            return f"has no scratch space. {str(error).rstrip('.')}"
        if (kept := begin.options.kept) and not begin.options.shared:
            # It goes beside this host's scratch folder, which need not be where the master's is.
            kept = os.path.join(os.path.dirname(scratch.path), os.path.basename(kept))
            begin = begin._replace(options=begin.options._replace(kept=kept))
        env = WorkerEnvironment(self.contact.host, scratch.path, begin.options)
        folder = begin.folder if os.access(begin.folder, os.X_OK) else home
        # The import path and the environment are the Dask worker's. The master's may hold secrets.
        imports = [os.path.abspath(entry) for entry in sys.path]
        setup = Setup(begin.job, env, folder, imports, dict(os.environ), begin.functions)
        self._setup = pickle.dumps(w.ClusterSetup(setup, begin.local_modules, heartbeat_seconds))
        self._begin = begin
        return Acceptance(list(map(size_of, begin.inputs)), own_offer(begin.nodes), begin.options.kept)

    def hold(self, key: str, job: int, processes: Sequence[int]) -> None:
        """The Dask task that lasts as long as the job, but gives up its slot at once.

        An adaptive cluster retires no worker that has such a task, so the map output here stays.
        """
        task = self.dask_worker.state.tasks[key]
        with self._changing:
            if not self._begin or self._begin.job != job:
                return
            self._held = job
            for number in processes:
                self.start(number)
        secede()  # type: ignore[no-untyped-call]
        # It leaves only when it is cancelled, or the task stream would show it as work.
        while task.state != "cancelled" and _agents.get(self.contact.name) is self:
            time.sleep(0.01)
        if self._held == job:  # The master has not ended the job, so it is gone.
            self._held, self.renewed = None, -math.inf

    def attempt(self, number: int, attempt: int, assign: bytes) -> None:
        """The Dask task that holds a slot while a process works."""
        if process := self._processes.get(number):
            self.post(number, pickle.dumps(Started(attempt)))
            process.child.send(assign)
            process.attempts_ended.acquire()

    def start(self, number: int) -> None:
        """Sets a process up for the job, starting it first unless it is warm."""
        with self._changing:
            try:
                if self._begin and not (number in self._processes and self._processes[number].child.is_ours):
                    self._processes[number] = Process(self, number, self._begin.interpreter)
            except OSError as error:
                self.post(number, pickle.dumps(Died(f"its worker could not be started ({error})")))
            self.send(number, self._setup)

    def send(self, number: int, data: bytes) -> None:
        if process := self._processes.get(number):
            process.child.send(data)

    def stop(self, numbers: Sequence[int]) -> None:
        with self._changing:
            processes = [self._processes.pop(number) for number in numbers if number in self._processes]
            for process in processes:
                process.child.kill()
            for process in processes:
                process.child.join()

    def end(self, job: int) -> None:
        with self._changing:
            self._begin, self._held, self._setup = None, None, pickle.dumps(Rest())
            for number in self._processes:
                self.send(number, self._setup)
            self.remove(job)

    def owns(self, path: str) -> bool:
        folders = [folder.path for folder in list(self._folders.values())]
        if (begin := self._begin) and begin.options.kept:
            folders.append(begin.options.kept)
        return os.path.realpath(path).startswith(tuple(os.path.realpath(f) + os.sep for f in folders))

    def read(self, path: str, blobs: Sequence[Blob]) -> bytes | str:
        return _read(self.contact.host, path, blobs)

    def discard(self, paths: Sequence[str]) -> None:
        for path in filter(self.owns, paths):
            with suppress(OSError):
                os.unlink(path)

    def keep(self, number: int, parent: str | None, paths: Mapping[int, str]) -> str | None:
        """Gives a new folder in which each file is named by its key, or None if that fails."""
        with suppress(OSError, MinimrError):
            folder = self._folders[number] = Scratch(parent or self.dask_worker.local_directory)
            for name, path in paths.items():
                link_or_copy(path, f"{folder.path}/{name}")
            return folder.path
        return None

    def remove(self, number: int) -> None:
        if folder := self._folders.pop(number, None):
            folder.remove()
