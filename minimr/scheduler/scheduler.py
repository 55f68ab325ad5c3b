"""Decides who does what. Events go in and commands come out; there is no I/O and no clock.

Stages run one after the other. Each `TaskSpan` is a part of one task's input, and is committed by one
attempt. A takeover splits a span in two. Lost output puts its span back in the queue, where it stays until
a later stage needs it. If a span comes back with other bytes than before, all later stages are dropped, since
they were planned from, and may have read, the old ones.

Three features reuse these rules. A long attempt saves its progress by splitting its own span where it has got to.
Work that an earlier run has kept enters as committed. And a file that is freed simply counts as lost.
So does work whose worker dies before it has closed its `per_worker` objects, but that is always done again.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from math import inf

from minimr.scheduler import events as ev
from minimr.scheduler.events import QueuedTask
from minimr.scheduler.indexes import WorkerIndexes
from minimr.task.range_tracker import END, START, Position, Remainder

# The queue has a line for each store node and each worker, and these two.
NO_BLOCK = None  # Work that reads no stored block.
ANY_BLOCK = ""


class TaskSpan:
    """Part of a task's input, committed by exactly one attempt."""

    def __init__(self, id: int, stage: int, task: QueuedTask, start: Position, stop: Position) -> None:
        self.id = id
        self.stage = stage
        self.task = task
        self.start = start
        self.stop = stop
        self.share = 1.0  # Roughly, of its task.
        self.taken_from: int | None = None  # In a takeover, the worker that gave it up.
        # The attempt that counts. It still does when its file is lost, unless the file is needed again.
        self.winner: int | None = None
        self.digest: int | None = None
        self.readable = False  # Whether it is done, and its file is still there.
        self.host: str | None = None
        self.failures = 0
        self.adopted = False  # Its winner was an earlier run's.


class StageState:
    """A stage's spans, and the queue of those that wait. A span stands in every line that it may be taken from."""

    def __init__(self, needs: tuple[int, ...], divisible: bool, concurrency: int | None = None) -> None:
        self.concurrency = concurrency
        self.needs = needs
        self.divisible = divisible
        self.spans: list[TaskSpan] = []
        self.missing = 0  # Spans that have not been done, or whose file is lost.
        self.all_adopted = False  # Its lost files are then made again only if they are needed.
        self.queue: dict[int, TaskSpan] = {}
        # Entries that have left `queue` are skipped.
        self._lines: defaultdict[str | int | None, deque[TaskSpan]] = defaultdict(deque)

    def enqueue(self, span: TaskSpan, first: bool = False) -> None:
        self.queue[span.id] = span
        preferred = () if span.task.prefers is None else (span.task.prefers,)
        for name in (*span.task.homes, *preferred, ANY_BLOCK if span.task.homes else NO_BLOCK):
            line = self._lines[name]
            (line.appendleft if first else line.append)(span)

    def reserve(self, span: TaskSpan, worker: int) -> None:
        self._lines[worker].appendleft(span)

    def take(self, lines: Iterable[str | int | None]) -> TaskSpan | None:
        for line in map(self._lines.__getitem__, lines):
            while line:
                if span := self.queue.pop(line.popleft().id, None):
                    return span
        return None


class Attempt:
    """One try at a span, on one worker."""

    def __init__(self, id: int, span: TaskSpan, worker: int, began: float) -> None:
        self.id = id
        self.span = span
        self.worker = worker
        self.began = began
        self.seconds_left = 0.0
        self.asked = False  # To give up its tail, and has not yet answered.
        self.helpers = 0  # The idle workers among which it is sharing out its tail, one after the other.


# A takeover costs a second reading of a block and one more part, so shorter tails are left alone.
_WORTH_TAKING_SECONDS = 0.15
_SHORTEST_SHARE_SECONDS = 0.03


class Scheduler:
    """`handle` takes one event, and gives the commands that follow from it."""

    def __init__(
        self, retries: int, timeout: float | None = None, strict: bool = False, first_span: int = 0
    ) -> None:
        """With `strict`, only a block's own nodes read it. `first_span` is above the number of any kept span."""
        self.stages: list[StageState] = []
        self.spans: dict[int, TaskSpan] = {}
        self.running: dict[int, Attempt] = {}
        self.idle: dict[int, frozenset[str]] = {}  # By worker, its store nodes.
        self._nodes: dict[int, frozenset[str]] = {}  # The same for all workers.
        self._machines: Mapping[int, str] = {}
        self._indexes: dict[int | None, WorkerIndexes] = {}  # By concurrency.
        self._unclosed: dict[int, list[TaskSpan]] = {}  # By worker.
        self._never_closed: set[TaskSpan] = set()  # To be done again, whether or not their files are needed.
        self._retries = retries
        self._timeout = timeout
        self._strict = strict
        self._now = 0.0
        self._announced = True  # Whether `StageDone` has been given since there was last work to do.
        self._read_by_master: set[int] = set()  # Stages whose lost files the master waits for.
        self._span_ids = count(first_span)
        self._attempt_ids = count()
        self._commands: list[ev.Command] = []

    def handle(self, event: ev.Event, now: float | None = None) -> list[ev.Command]:
        """`now` dates the attempts that start. Only a `Tick` times any out."""
        self._now = self._now if now is None else now
        match event:
            case ev.StageAdded(tasks, needs, divisible, retained, concurrency):
                if retained is not None:
                    self._free_all_but({*needs, *retained})
                self.stages.append(stage := StageState(needs, divisible, concurrency))
                for task in tasks:
                    self._add_task(len(self.stages) - 1, task)
                stage.all_adopted = all(own.adopted for own in stage.spans)
                self._announced = False
            case ev.WorkersListed(machines):
                self._machines = machines
            case ev.ObjectsClosed(worker):
                self._unclosed.pop(worker, None)
            case ev.WorkerJoined(worker, nodes):
                self.idle[worker] = self._nodes[worker] = nodes
            case ev.WorkerLost(worker, cause, blame, cured, stopped_for):
                if blame and worker in self.idle:  # No attempt takes the blame, and `close` may be the cause.
                    for span in self._unclosed.get(worker, [])[:1]:
                        self._blame(span, f"{cause} before its `per_worker` objects were closed")
                self._forget(worker)
                # On a busy machine, this news can come before the tick that would have timed it out.
                state = "timed out" if stopped_for > (self._timeout or inf) else "lost"
                for attempt in [a for a in self.running.values() if a.worker == worker]:
                    if cured:
                        attempt.span.failures = 0
                    self._retry(attempt, state if blame else "cancelled", cause, blame and not cured)
            case ev.ClockSet(number, running) if number in self.running:
                self.running[number].began = self._now if running else inf
            case ev.Progressed(number, seconds_left) if number in self.running:
                self.running[number].seconds_left = seconds_left
            case ev.TailGiven(number, position) if number in self.running:
                self._split(self.running[number], position)
            case ev.Finished(number, digest, host, rest, unclosed) if number in self.running:
                if unclosed:
                    self._unclosed.setdefault(self.running[number].worker, []).append(
                        self.running[number].span
                    )
                if rest:
                    self._leave(self.running[number], rest)
                self._commit(self.running[number], digest, host)
            case ev.OutputLost(span, None):
                self._read_by_master.add(self.spans[span].stage)
                self._note_damage(self.spans[span])
            case ev.OutputLost(span, reader) if reader in self.running:
                self._turn_back(self.running[reader], self.spans.get(span))
            case ev.HostLost(host):
                for lost in [span for span in self.spans.values() if span.readable and span.host == host]:
                    self._lose(lost)
            case ev.Tick(moment):
                self._now = max(self._now, moment)
                self._time_out(moment)
        self._proceed()
        commands, self._commands = self._commands, []
        return commands

    def committed(self, stage: int) -> list[TaskSpan]:
        """In input order."""
        spans = (span for span in self.stages[stage].spans if span.winner is not None)
        return sorted(spans, key=lambda span: (span.task.number, span.start))

    def indexes(self, stage: StageState) -> Mapping[int, int]:
        """The workers that may run the stage, each with its `worker_index`."""
        return self._indexes.setdefault(stage.concurrency, WorkerIndexes(stage.concurrency)).among(
            self._machines
        )

    def demand(self) -> int:
        """How many workers could be busy: one for each task, and one for every two seconds of tails to take over."""
        divisible = (a for a in self.running.values() if self.stages[a.span.stage].divisible)
        tails = sum(int(attempt.seconds_left / 2) for attempt in divisible)
        frontier = list(self._frontier())
        demand = len(self.running) + sum(len(stage.queue) for stage in frontier) + tails
        return min(demand, sum(stage.concurrency or demand for stage in frontier) or demand)

    def _add_task(self, number: int, task: QueuedTask) -> None:
        """Adopts its kept spans, and queues the gaps between them."""
        stage, start = self.stages[number], START
        first = len(stage.spans)
        for kept in task.kept:
            if start < kept.start:
                self._add_span(number, task, start, kept.start)
            span, start = self._add_span(number, task, kept.start, kept.stop, kept.span), kept.stop
            span.winner, span.digest, span.host = next(self._attempt_ids), kept.digest, kept.host
            span.adopted, span.readable = True, kept.readable
            if kept.readable:
                del stage.queue[span.id]
                stage.missing -= 1
            self._commands.append(ev.Adopted(span.winner, span.id))
        if start < END:
            self._add_span(number, task, start, END)
        for span in stage.spans[first:]:
            span.share /= len(stage.spans) - first

    def _free_all_but(self, retained: set[int]) -> None:
        retained |= {span.stage for spans in self._unclosed.values() for span in spans}
        # What they were made from stays too, so that one lost file or one mended step costs only one stage.
        retained = retained.union(*(self.stages[number].needs for number in retained))
        stages = (stage for number, stage in enumerate(self.stages) if number not in retained)
        spans = (span for stage in stages if stage.missing < len(stage.spans) for span in stage.spans)
        if spent := [span for span in spans if span.readable and span.host is not None]:
            for span in spent:
                self._lose(span)
            self._commands.append(ev.Free([span.id for span in spent]))

    def _add_span(
        self, stage: int, task: QueuedTask, start: Position, stop: Position, id: int | None = None
    ) -> TaskSpan:
        span = TaskSpan(next(self._span_ids) if id is None else id, stage, task, start, stop)
        self.spans[span.id] = span
        self.stages[stage].spans.append(span)
        self.stages[stage].missing += 1
        self.stages[stage].enqueue(span)
        return span

    def _forget(self, worker: int) -> None:
        self.idle.pop(worker, None)
        self._nodes.pop(worker, None)
        for span in self._unclosed.pop(worker, ()):
            self._never_closed.add(span)
            if span.readable:
                self._lose(span)

    def _end(self, attempt: Attempt, state: str, cause: str = "") -> None:
        del self.running[attempt.id]
        if attempt.worker in self._nodes:
            self.idle[attempt.worker] = self._nodes[attempt.worker]
        self._commands.append(ev.Ended(attempt.id, state, cause))

    def _kill(self, attempt: Attempt) -> None:
        self._forget(attempt.worker)
        self._commands.append(ev.Kill(attempt.worker))

    def _retry(self, attempt: Attempt, state: str, cause: str, blame: bool = True) -> None:
        self._end(attempt, state, cause)
        if blame:
            self._blame(attempt.span, cause)
        # At the front, so that a job that cannot succeed fails before it has done everything else.
        self.stages[attempt.span.stage].enqueue(attempt.span, first=True)

    def _blame(self, span: TaskSpan, cause: str) -> None:
        span.failures += 1
        if span.failures > self._retries:
            self._commands.append(ev.GiveUp(span.id, cause))

    def _time_out(self, moment: float) -> None:
        if self._timeout is not None:
            for attempt in [a for a in self.running.values() if moment - a.began > self._timeout]:
                self._kill(attempt)
                self._retry(attempt, "timed out", f"it ran longer than the `timeout` of {self._timeout:g} s")

    def _split(self, attempt: Attempt, position: Position | None) -> None:
        attempt.asked = False
        share = 1 / (max(attempt.helpers, 1) + 1)
        if position is None:
            attempt.seconds_left = attempt.helpers = 0
        else:
            attempt.seconds_left *= 1 - share
            attempt.helpers = max(attempt.helpers - 1, 0)
            self._cut(attempt.span, position, share).taken_from = attempt.worker

    def _leave(self, attempt: Attempt, rest: Remainder) -> None:
        """The same worker goes on with the rest, since it has the input open."""
        self.stages[attempt.span.stage].reserve(self._cut(attempt.span, *rest), attempt.worker)

    def _cut(self, span: TaskSpan, position: Position, share: float) -> TaskSpan:
        tail = self._add_span(span.stage, span.task, position, span.stop)
        span.stop, tail.share = position, span.share * share
        span.share -= tail.share
        return tail

    def _commit(self, attempt: Attempt, digest: int, host: str | None) -> None:
        span = attempt.span
        if span.winner is not None:
            self._commands.append(ev.Ended(span.winner, "superseded", "its output was lost"))
            if span.digest != digest:
                self._drop_stages_after(span.stage)
        self._end(attempt, "succeeded")
        self._never_closed.discard(span)
        span.winner, span.digest, span.host, span.readable = attempt.id, digest, host, True
        span.adopted = self.stages[span.stage].all_adopted = False
        self.stages[span.stage].missing -= 1

    def _drop_stages_after(self, last: int) -> None:
        for attempt in [a for a in self.running.values() if a.span.stage > last]:
            self._kill(attempt)
            self._end(attempt, "cancelled")
        for span in (span for stage in self.stages[last + 1 :] for span in stage.spans):
            del self.spans[span.id]
            if span.winner is not None:
                cause = "its input was made again, differently"
                self._commands.append(ev.Ended(span.winner, "superseded", cause))
        del self.stages[last + 1 :]
        self._never_closed = {span for span in self._never_closed if span.stage <= last}
        for spans in self._unclosed.values():
            spans[:] = [span for span in spans if span.stage <= last]
        self._read_by_master.clear()

    def _turn_back(self, reader: Attempt, source: TaskSpan | None) -> None:
        """The reader could not read `source`'s file. It is queued again, and waits until that has been made anew."""
        if source is None or source is reader.span:
            self._retry(reader, "lost", "what it spilled to the scratch folder was damaged or missing")
            return
        self._retry(reader, "lost", "its input in the scratch folder was damaged or missing", blame=False)
        # A reader that began before the output was made again has only looked in the old place.
        if source.winner is not None and reader.id > source.winner:
            self._note_damage(source)

    def _note_damage(self, span: TaskSpan) -> None:
        if span.readable:
            self._lose(span)
            if not span.adopted:
                self._blame(span, "its output in the scratch folder was damaged or missing")

    def _lose(self, span: TaskSpan) -> None:
        span.readable = False
        self.stages[span.stage].missing += 1
        self.stages[span.stage].enqueue(span)

    def _frontier(self) -> Iterator[StageState]:
        """The stages to work on, the latest first.

        Usually that is the last stage. If it needs lost files, it is the stages that make those, and so on back.
        """
        wanted = self._read_by_master | {span.stage for span in self._never_closed}
        if self.stages and not self.stages[-1].all_adopted:
            wanted.add(len(self.stages) - 1)
        while wanted:
            number = max(wanted)
            wanted.remove(number)
            stage = self.stages[number]
            if stage.queue and (incomplete := [need for need in stage.needs if self.stages[need].missing]):
                wanted.update(incomplete)
            elif stage.missing:
                yield stage

    def _proceed(self) -> None:
        frontier = list(self._frontier())
        # Earliest first: if its output comes back different, the later stages are dropped.
        for stage in reversed(frontier):
            self._announced = False
            self._dispatch(stage)
            self._ask_for_tails(stage)
        if not frontier and not self._announced and not self.running:
            self._announced = True
            self._read_by_master.clear()
            self._commands.append(ev.StageDone(len(self.stages) - 1))

    def _idle_for(self, stage: StageState) -> dict[int, frozenset[str]]:
        if not stage.concurrency:
            return self.idle
        return {worker: self.idle[worker] for worker in self.indexes(stage) if worker in self.idle}

    def _dispatch(self, stage: StageState) -> None:
        others = [NO_BLOCK] if self._strict else [NO_BLOCK, ANY_BLOCK]
        # Every idle worker gets its pick of its own blocks before any takes another node's.
        for anywhere in (False, True):
            for worker, nodes in list(self._idle_for(stage).items()) if stage.queue else ():
                if span := stage.take(others if anywhere else [worker, *sorted(nodes)]):
                    attempt = Attempt(next(self._attempt_ids), span, worker, self._now)
                    self.running[attempt.id] = attempt
                    del self.idle[worker]
                    self._commands.append(ev.Start(attempt.id, worker, span.id))

    def _ask_for_tails(self, stage: StageState) -> None:
        """Asks the slowest attempts to give up the ends of their work, and deals the idle workers out among them."""
        if not stage.divisible or not (idle := len(self._idle_for(stage))):
            return
        free = max(idle - sum(attempt.helpers for attempt in self.running.values() if attempt.asked), 0)
        slowest = sorted(self._relievable(stage), key=lambda attempt: -attempt.seconds_left)[:free]
        seconds = sum(attempt.seconds_left for attempt in slowest) or 1
        for attempt in slowest:
            # Halving again and again would cost each new attempt the time until its first heartbeat.
            worthwhile = attempt.helpers or int(attempt.seconds_left / _SHORTEST_SHARE_SECONDS)
            its_share = int((free - len(slowest)) * (attempt.seconds_left / seconds)) + 1
            attempt.helpers = min(worthwhile, its_share)
            attempt.asked = True
            self._commands.append(ev.AskToSplit(attempt.id, attempt.worker, attempt.helpers + 1))

    def _relievable(self, stage: StageState) -> Iterator[Attempt]:
        for attempt in self.running.values():
            span = attempt.span
            # Work that is being made again must cover exactly what it covered before.
            fresh = span.winner is None and self.stages[span.stage] is stage
            if (
                fresh
                and not attempt.asked
                and (attempt.helpers or attempt.seconds_left > _WORTH_TAKING_SECONDS)
            ):
                homes = span.task.homes
                has_helper = (nodes.intersection(homes) for nodes in self.idle.values())
                if not (self._strict and homes) or any(has_helper):
                    yield attempt
