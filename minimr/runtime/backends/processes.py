"""Worker processes on this machine. They stay warm from job to job, and one's death harms no other."""

import os
import pickle
import sys
from multiprocessing.connection import wait

from minimr.errors import InvalidJob
from minimr.runtime.backends import Launch
from minimr.runtime.backends.child import Child
from minimr.runtime.backends.local import LocalBackend
from minimr.runtime.messages import Assign, Cede, Died, Failed, FromWorker, Ready, Rest, Setup, Succeeded
from minimr.shuffle.shipping import ship


class Shipment:
    """A job's functions, pickled once. Tasks then refer to them by number."""

    def __init__(self, launch: Launch) -> None:
        self._project = launch.project
        self._numbers = {id(function): number for number, function in enumerate(launch.functions)}
        with self._project:
            self.path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
            try:
                self.functions = ship(list(launch.functions))
            except Exception as error:
                raise InvalidJob(
                    f"The job's functions cannot be sent to the workers: {error}. Build connections, locks "
                    "and the like with minimr.per_worker, or run with `workers: 0`."
                ) from error

    def encode(self, message: Assign | Cede) -> bytes:
        if isinstance(message, Assign):
            with self._project:
                message = message._replace(task=ship(message.task, self._numbers))
        return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)

    def decode(self, data: bytes) -> FromWorker:
        with self._project:
            message: FromWorker = pickle.loads(data)
        return message


class ProcessBackend(LocalBackend):
    name = "processes"

    def __init__(self, workers: int) -> None:
        super().__init__(workers)
        self.children: dict[int, Child] = {}
        self._busy: set[int] = set()
        self._job = 0
        self._setup = b""
        self._shipment: Shipment | None = None
        self._refill()

    def _refill(self) -> None:
        for worker in range(self.workers):
            if worker not in self.children:
                self.children[worker] = Child()

    def begin(self, launch: Launch) -> None:
        super().begin(launch)
        self._job += 1
        self._shipment = shipment = Shipment(launch)
        setup = Setup(self._job, self.site, os.getcwd(), shipment.path, dict(os.environ), shipment.functions)
        self._setup = pickle.dumps(setup, pickle.HIGHEST_PROTOCOL)
        self._refill()
        for child in self.children.values():
            child.send(self._setup)

    def send(self, worker: int, message: Assign | Cede) -> None:
        assert self._shipment is not None
        if isinstance(message, Assign):
            self._busy.add(worker)
        self.children[worker].send(self._shipment.encode(message))

    def receive(self, timeout: float) -> list[tuple[int, FromWorker]]:
        workers = {child.connection: worker for worker, child in self.children.items()}
        ready = wait(list(workers), timeout)
        # One message at a time: acting on it may replace a worker whose next message would be stale.
        for connection, worker in workers.items():
            if connection in ready or self.children[worker].process.poll() is not None:
                self.children[worker] = self.children.pop(worker)  # The others come first next time.
                return self._read(worker)
        return []

    def _read(self, worker: int) -> list[tuple[int, FromWorker]]:
        assert self._shipment is not None
        connection = self.children[worker].connection
        try:
            # A process that the worker forked can keep the connection open after the worker's death.
            data = connection.recv_bytes() if connection.poll() else None
        except (EOFError, OSError):
            data = None
        if data is None:
            return [(worker, Died(self._replace(worker)))]
        message = self._shipment.decode(data)
        if isinstance(message, (Succeeded, Failed)):
            self._busy.discard(worker)
        return [] if isinstance(message, Ready) and message.job != self._job else [(worker, message)]

    def _replace(self, worker: int) -> str:
        self._busy.discard(worker)
        cause = self.children.pop(worker).stop()
        self._refill()
        self.children[worker].send(self._setup)
        return cause

    def kill(self, worker: int) -> None:
        self._replace(worker)

    def end(self) -> None:
        while self._busy:
            self.children.pop(self._busy.pop()).stop()
        for child in self.children.values():
            child.send(pickle.dumps(Rest()))
        self._setup, self._shipment = b"", None
        super().end()

    def close(self) -> None:
        while self.children:
            self.children.popitem()[1].stop()
