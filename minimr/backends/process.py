"""Worker processes on this machine. They stay warm from job to job, and one's death harms no other."""

import os
import pickle

from minimr.backends.local import LocalBackend
from minimr.backends.pool import ProcessPool
from minimr.backends.shipping.shipment import Shipment
from minimr.errors import JobFailed
from minimr.scheduler import protocol as m


class ProcessBackend(LocalBackend):
    name = "processes"
    _shipment: Shipment  # During a job.

    def __init__(self, pool: ProcessPool) -> None:
        super().__init__(pool.size)
        self._pool = pool
        # The workers that owe an answer: to this job's `Setup`, to an `Assign`, and to a `Close`.
        self._loading: set[int] = set()
        self._busy: set[int] = set()
        self._closing: set[int] = set()
        self._job = 0

    def begin(self, launch: m.Launch) -> None:
        super().begin(launch)
        self._job += 1
        self._shipment = shipment = Shipment(launch)
        setup = m.Setup(self._job, self.env, os.getcwd(), shipment.path, dict(os.environ), shipment.functions)
        self._setup = pickle.dumps(setup, pickle.HIGHEST_PROTOCOL)
        for worker in range(self.workers):
            self._set_up(worker)

    def _set_up(self, worker: int) -> None:
        self._pool.start([worker])
        self._shipment.forget(worker)
        self._loading.add(worker)
        self._pool.children[worker].send(self._setup)

    def send(self, worker: int, message: m.ToWorker) -> None:
        if isinstance(message, m.Assign):
            self._busy.add(worker)
        elif isinstance(message, m.Close):
            self._closing.add(worker)
        if child := self._pool.children.get(worker):
            child.send(self._shipment.encode(message, worker))

    def receive(self, timeout: float) -> m.News:
        self._pool.wait(timeout)
        unread, news = self._pool.unread, m.News()
        for _ in range(len(unread)):
            worker, child, data = unread[0]
            if child is self._pool.children.get(worker):
                if data is None:
                    # A death is told alone: no task may go to a replacement that is not yet ready.
                    return news or [(worker, self._replace_dead(worker))]
                news += [(worker, message) for message in self._decode(worker, data)]
            unread.popleft()
        return news

    def _decode(self, worker: int, data: bytes) -> list[m.FromWorker]:
        """Answers what is meant for the back end itself, and gives what the master is to hear."""
        try:
            message = self._shipment.decode(data)
        except JobFailed:
            self._pool.unread.popleft()  # Or the next job would fail on it too.
            raise
        match message:
            case m.Question():
                self._pool.children[worker].send(self._shipment.answer(message))
                return []
            case m.Ready(job) if job != self._job:
                return []
            case m.Ready():
                self._loading.discard(worker)
            case m.Succeeded() | m.Failed():
                self._busy.discard(worker)
            case m.Closed():
                self._closing.discard(worker)
        return [message]

    def _replace_dead(self, worker: int) -> m.Died:
        child = self._pool.children[worker]
        self.kill(worker)
        cause = child.cause_of_death(f"worker {worker} (process {child.process.pid})")
        return m.Died(cause, stopped_for=child.stopped_for)

    def kill(self, worker: int) -> None:
        self._pool.stop([worker])
        self._busy.discard(worker)
        self._closing.discard(worker)
        self._set_up(worker)

    def end(self) -> None:
        # Loading that no worker has finished may never end, and the next job would wait behind it.
        is_stuck = self._loading >= self._pool.children.keys()
        self._pool.stop(self._loading if is_stuck else self._busy | self._closing)
        self._loading, self._busy, self._closing = set(), set(), set()
        for child in self._pool.children.values():
            child.send(pickle.dumps(m.Rest()))
        self._setup = b""
        vars(self).pop("_shipment", None)
        super().end()

    def close(self) -> None:
        self._pool.stop(list(self._pool.children))
