"""The back end as the master sees it: the hosts and worker processes of each job, as they come and go."""

import os
import pickle
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from queue import Empty
from typing import Any
from uuid import uuid4

from minimr.backends.child import Interpreter
from minimr.backends.dask.agent import WINDOW, Acceptance, Agent, Begin, size_of, weight
from minimr.backends.dask.link import Host, Link
from minimr.backends.dask.modules import Library
from minimr.backends.dask.nodes import deal_nodes
from minimr.backends.dask.worker import Overdue, read_in_pieces
from minimr.backends.shipping.shipment import Shipment
from minimr.data.blobs import Blob, Location
from minimr.errors import InvalidJob, JobFailed
from minimr.scheduler import protocol as m
from minimr.scheduler.protocol import Answer, News, Question

_MOST_HEARTBEATS_A_SECOND = 250  # From all workers together, since each passes through the scheduler.
_REVIEW_SECONDS = 0.05
_GROW_AFTER_SECONDS = 0.5  # A shorter job is not worth a new Dask worker.


class Slot:
    """A worker of the job: one thread of a host, served by one process after another."""

    def __init__(self, host: Host, thread: int) -> None:
        self.host, self.thread = host, thread
        self.ready = self.busy = self.closing = False
        self.nodes: frozenset[str] = frozenset()  # As the scheduler was last told.
        self.task: Future[Any] | None = None  # Of its last attempt.
        self.queued_at: float | None = None  # Set while Dask has not started that.
        self.patience = 2.0  # How long it may be queued while another worker is idle.

    @property
    def process(self) -> int | None:
        """A number is never used twice, so whatever is said to or by a replaced process goes unheard."""
        return self.host.processes.get(self.thread)


class DaskBackend:
    """Gives the master a worker for each thread of each Dask worker.

    A host is first invited to the job. Once it has accepted, it is employed: its threads become slots, whose
    processes report `Ready`. `receive` also looks for hosts that have come or gone, and for slots that are stuck.
    """

    name = "dask"

    def __init__(self, cluster: Any) -> None:
        self._cluster = cluster
        self._link = Link(cluster)
        self.place = f"dask {self._link.address}"
        self._library = Library()
        self._numbers = count(1)  # Of jobs, processes and caches.
        self._mail: deque[tuple[Host, int, bytes]] = deque()
        self._clear()

    def _clear(self) -> None:
        """Forgets a job."""
        self._slots: dict[int, Slot] = {}
        self._worker_numbers = count()
        self._workers: dict[int | None, int] = {}  # By process.
        self._invited: dict[Host, Future[Any] | None] = {}  # With the answer, until that has been judged.
        self._queued: News = []
        self._accepted: dict[Host, Acceptance] = {}
        self._nodes: dict[Host, frozenset[str]] = {}
        self._unserved: list[str] = []  # Nodes that need a host and have none.
        self._refused: set[str] = set()  # What the user has been told.
        self._began = self._reviewed = self._last_able = time.monotonic()

    @property
    def workers(self) -> int:
        return max(len(self._slots) or sum(host.threads for host in list(self._link.hosts.values())), 1)

    def hosts(self) -> set[str]:
        return {host.id for host in self._invited}

    def _await_hosts(self) -> list[Host]:
        """Waits until every Dask worker has answered, and there is one."""
        if self._link.lost or self._link.refusals:  # They may have been mended since.
            self.close()
            self._link, self._mail = Link(self._cluster), deque()
        link, patience = self._link, self._link.timeouts.workers
        deadline = time.monotonic() + patience
        while True:
            link.wait(link.greet_workers(), patience)
            self._check_scheduler()
            if link.refusals:
                raise InvalidJob(_listing(list(link.refusals.values())))
            if hosts := sorted(link.hosts.copy().values(), key=str):
                return hosts
            if time.monotonic() > deadline:
                link.want(0)
                raise InvalidJob(
                    f"The Dask cluster at {link.address} has no workers, and none came within {patience:g} s. "
                    f"Start one with: dask worker {link.address}"
                )
            link.want(1)
            time.sleep(_REVIEW_SECONDS)

    def _check_scheduler(self) -> None:
        if self._link.lost:
            raise JobFailed(f"The Dask scheduler at {self._link.address} was lost: {self._link.why_lost}.")

    def default_memory(self) -> int:
        return min(host.memory for host in self._await_hosts())

    def begin(self, launch: m.Launch) -> None:
        self._shipment, self._strict = Shipment(launch), launch.strict
        hosts = self._await_hosts()
        self._clear()
        if self._library.open(launch.project):  # Only a new interpreter holds nothing of the old code.
            self._stop_processes()
        nodes = [node for node in launch.nodes if os.path.isdir(node)]
        # With strict locality, a host reads only nodes that it can see.
        inputs = [p for p in launch.inputs if os.path.exists(p) and not (launch.strict and p in nodes)]
        self._sizes = list(map(size_of, inputs))
        self._begin = Begin(
            job=next(self._numbers),
            folder=os.getcwd(),
            scratch=launch.scratch,
            options=launch.options,
            functions=self._shipment.functions,
            interpreter=Interpreter.like_this_one(),
            local_modules=self._library.names,
            inputs=inputs,
            outputs=launch.outputs,
            nodes=nodes,
        )
        self._invite(hosts)
        if problems := list(filter(None, map(self._judge, hosts))):
            raise InvalidJob(_listing(problems))
        if self._accepted and self._unserved:
            raise InvalidJob(f"With `locality: strict`, {self._lack()}.")
        for host in self._accepted:
            self._employ(host)

    def _invite(self, hosts: list[Host]) -> None:
        heartbeat_seconds = self.workers / _MOST_HEARTBEATS_A_SECOND
        for host in hosts:
            self._invited[host] = self._link.call(host, Agent.begin, self._begin, heartbeat_seconds)

    def _judge(self, host: Host) -> str | None:
        """Notes the host's acceptance, or says why it is unfit for the job."""
        asked, self._invited[host] = self._invited[host], None
        answer = asked and self._link.wait(asked)
        if isinstance(answer, str):
            return f"The Dask worker {host} {answer}."
        if answer:
            for path, ours, theirs in zip(self._begin.inputs, self._sizes, answer.sizes):
                if theirs != ours and size_of(path) == ours:  # A file that is growing has no one size.
                    return f"The Dask worker {host} has another file at {path}."
            self._accepted[host] = answer
            self._deal()
        return None

    def _deal(self) -> None:
        offers = {host: answer.offer for host, answer in self._accepted.items()}
        self._nodes = deal_nodes(self._begin.nodes, offers)
        served = frozenset[str]().union(*self._nodes.values())
        self._unserved = [node for node in self._begin.nodes if self._strict and node not in served]

    def _employ(self, host: Host) -> None:
        """Makes the host's slots, and starts the Dask task that holds it for the job."""
        processes = []
        for thread in range(host.threads):
            self._slots[worker := next(self._worker_numbers)] = Slot(host, thread)
            processes.append(self._new_process(worker))
        key = f"minimr-job-{uuid4().hex}"
        self._link.submit(host, key, "hold", key, self._begin.job, processes)

    def _new_process(self, worker: int) -> int:
        slot = self._slots[worker]
        process = slot.host.processes.setdefault(slot.thread, next(self._numbers))
        self._workers[process] = worker
        self._shipment.forget(worker)
        return process

    def _vacate(self, slot: Slot) -> None:
        """Stops the slot's process."""
        self._workers.pop(slot.process, None)
        self._link.call(slot.host, Agent.stop, [slot.host.processes.pop(slot.thread, None)])
        slot.ready, slot.busy, slot.closing, slot.queued_at = False, False, False, None

    def _stop_processes(self) -> None:
        stops = []
        for host in self._link.hosts.copy().values():
            stops.append(self._link.call(host, Agent.stop, list(host.processes.values())))
            host.processes.clear()
        self._link.settle(stops)

    def kill(self, worker: int) -> None:
        if slot := self._slots.get(worker):
            self._vacate(slot)
            self._link.call(slot.host, Agent.start, self._new_process(worker))

    def nodes_of(self, worker: int) -> frozenset[str]:
        return self._slots[worker].nodes if worker in self._slots else frozenset()

    def machines(self) -> Mapping[int, str]:
        """Several Dask workers can share a machine, whose name starts their labels."""
        return {worker: slot.host.label.partition(":")[0] for worker, slot in self._slots.items()}

    def expect(self, workers: int) -> None:
        have = len(self._slots)
        if not have or time.monotonic() - self._began > _GROW_AFTER_SECONDS:
            self._link.want(min(workers, 2 * have + 8) if workers > have else 0)

    def send(self, worker: int, message: m.ToWorker) -> None:
        if slot := self._slots.get(worker):
            data = self._shipment.encode(message, worker)
            if isinstance(message, m.Assign):
                key = f"{message.name}-{uuid4().hex}"
                slot.task = self._link.submit(slot.host, key, "attempt", slot.process, message.attempt, data)
                slot.busy, slot.queued_at = True, time.monotonic()
                self._queued.append((worker, m.Queued(message.attempt)))
            else:
                slot.closing |= isinstance(message, m.Close)
                self._tell(slot, data)

    def receive(self, timeout: float) -> News:
        news, self._queued = self._queued, []
        mail = self._link.mail
        with suppress(Empty):
            self._mail.append(mail.get(timeout=0 if news or self._mail else min(timeout, _REVIEW_SECONDS)))
        self._mail += [mail.get() for _ in range(mail.qsize())]
        # Deaths must come first, or what precedes one might earn a task for a process that is not there.
        if time.monotonic() - self._reviewed > _REVIEW_SECONDS:
            self._reviewed = time.monotonic()
            if changes := self._review_hosts() or self._review_slots():
                return news + changes
        only_queued = len(news)
        while self._mail:
            host, process, data = self._mail[0]
            if (worker := self._workers.get(process)) is not None:
                message = self._shipment.decode(data)
                if isinstance(message, m.Died) and len(news) > only_queued:
                    break
                news += [(worker, heard) for heard in self._handle_message(worker, message)]
            self._mail.popleft()
            host.unreceipted += weight(data)
            if host.unreceipted > WINDOW // 2:
                self._link.call(host, Agent.receipt, host.unreceipted)
                host.unreceipted = 0
        return news

    def _handle_message(self, worker: int, message: Any) -> list[m.FromWorker]:
        """Answers what is meant for the back end itself, and gives what the master is to hear."""
        slot = self._slots[worker]
        match message:
            case Question(number, str(name)):  # The source of a module.
                self._tell(slot, pickle.dumps(Answer(number, self._library.module(name))))
                return []
            case Question():
                self._tell(slot, self._shipment.answer(message))
                return []
            case Overdue(number, host):
                if host not in self.hosts():
                    self._tell(slot, pickle.dumps(Answer(number, "its host is gone")))
                return []
            case m.Ready(job) if job != self._begin.job:
                return []
            case m.Ready(_, _, failure):
                if failure:
                    failure = failure._replace(message=f"{failure.message}\n  on the Dask worker {slot.host}")
                slot.ready, slot.nodes = True, self._nodes[slot.host]
                message = message._replace(
                    host=slot.host.label, failure=failure, kept=self._accepted[slot.host].kept
                )
            case m.Died():
                self.kill(worker)
            case m.Started():
                slot.queued_at = None
            case m.Succeeded() | m.Failed():
                slot.busy = False
            case m.Closed():
                slot.closing = False
        return [message]

    def _tell(self, slot: Slot, data: bytes) -> None:
        self._link.call(slot.host, Agent.send, slot.process, data)

    def _review_hosts(self) -> News:
        """Takes in those that have come, and lets go of one that is lost."""
        self._check_scheduler()
        problems = set(self._link.refusals.copy().values())
        self._invite([host for host in self._link.hosts.copy().values() if host not in self._invited])
        for host, asked in self._invited.items():
            if host.lost:
                return self._lose(host)
            if asked and asked.done():
                if problem := self._judge(host):
                    problems.add(problem)
                else:
                    self._employ(host)
        # A host that comes late and is unfit must not fail a job that is under way.
        untold, self._refused = problems - self._refused, problems | self._refused
        return [(-1, m.Printed(f"minimr: {why} The job goes on without it.\n", "stderr")) for why in untold]

    def _lose(self, host: Host) -> News:
        # The idle go first, or the scheduler would hand them the work of the others.
        lost = sorted((slot.busy, worker) for worker, slot in self._slots.items() if slot.host is host)
        cause, news = f"the Dask worker {host} was lost{host.trouble}", News()
        for _, worker in lost:
            slot = self._slots.pop(worker)
            self._workers.pop(slot.process, None)
            last = worker == lost[-1][1]
            news.append((worker, m.Died(cause, host.id if last else None, slot.queued_at is None)))
        del self._invited[host]
        self._accepted.pop(host, None)
        self._deal()
        return news

    def _review_slots(self) -> News:
        """Refills a vacated slot, tells of nodes that were dealt anew, or frees an attempt that is stuck in a queue."""
        now, slots = time.monotonic(), self._slots.values()
        if slots and (not self._unserved or any(slot.busy for slot in slots)):
            self._last_able = now
        elif now - self._last_able > (patience := self._link.timeouts.workers):
            raise JobFailed(f"The job cannot go on: {self._lack()}, and none came within {patience:g} s.")
        any_idle = any(slot.ready and not slot.busy for slot in slots)
        for worker, slot in self._slots.items():
            if slot.process is None and slot.task and slot.task.done():
                self._link.call(slot.host, Agent.start, self._new_process(worker))
            elif slot.ready and not slot.busy and slot.nodes != self._nodes[slot.host]:
                return [(worker, self._handle_message(worker, m.Ready(self._begin.job, ""))[0])]
            elif any_idle and slot.queued_at and now - slot.queued_at > slot.patience and not self._mail:
                # Its Dask task stays queued, and by ending at once will show that the slot is free again.
                # Patience grows, or on a busy cluster the attempt might be moved for ever.
                self._vacate(slot)
                slot.patience *= 2
                return [(worker, m.Died("other Dask tasks held its slot", blame=False))]
        return []

    def _lack(self) -> str:
        if not self._accepted:
            return f"the Dask cluster at {self._link.address} has lost all its workers"
        return f"no Dask worker holds the store node {self._unserved[0]}"

    def _by_host(self, locations: Sequence[Location]) -> dict[Host, dict[int, str]]:
        """For each host that is still there, its paths by their positions in `locations`."""
        hosts = {host.id: host for host in self._link.hosts.copy().values()}
        found: dict[Host, dict[int, str]] = {}
        for number, location in enumerate(locations):
            if location.host in hosts:
                found.setdefault(hosts[location.host], {})[number] = location.path
        return found

    def fetch(self, location: Location, blobs: Sequence[Blob]) -> list[bytes]:
        def read(piece: list[Blob]) -> Any:
            for host in self._by_host([location]):
                found = self._link.wait(self._link.call(host, Agent.read, location.path, piece))
                if found is not None:
                    return found
            return "its host is gone"

        return read_in_pieces(blobs, read)

    def discard(self, locations: Sequence[Location]) -> None:
        for host, paths in self._by_host(locations).items():
            self._link.call(host, Agent.discard, list(paths.values()))

    def keep(self, locations: Sequence[Location]) -> tuple[list[Location], Callable[[], None]]:
        link, cache, held = self._link, next(self._numbers), self._by_host(locations)

        def release() -> None:
            link.settle([link.call(host, Agent.remove, cache) for host in held])
            link.close(cache)

        link.users.add(cache)  # The link renews the agents' leases, so it outlasts this back end.
        asked = {host: link.call(host, Agent.keep, cache, self._begin.scratch, held[host]) for host in held}
        folders = {host.id: link.wait(answer) for host, answer in asked.items()}
        if not all(folders.get(location.host) for location in locations):
            release()
            raise OSError("A Dask worker is gone, or cannot keep its files.")
        return [Location(at.host, f"{folders[at.host]}/{n}") for n, at in enumerate(locations)], release

    def end(self) -> None:
        link, slots = self._link, self._slots.values()
        link.want(0)
        # Loading that no worker has finished may never end, and the next job would wait behind it.
        loaded = any(slot.ready for slot in slots)
        for slot in slots:
            if slot.busy or slot.closing or not loaded:
                self._vacate(slot)
        ends = [link.call(host, Agent.end, self._begin.job) for host in self._invited]
        # A task that is released before Dask has seen it end would be missing from the task stream.
        link.settle(ends + [slot.task for slot in slots if slot.ready and slot.task])
        for host in self._invited:
            host.cancel_tasks()
        self._clear()

    def close(self) -> None:
        self._stop_processes()
        self._link.close()


def _listing(lines: list[str], most: int = 10) -> str:
    rest = [f"And {len(lines) - most} more."] if len(lines) > most else []
    return "\n".join(sorted(lines)[:most] + rest)
