"""The loop between a job's flow, the scheduler and a back end."""

from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from minimr.errors import InvalidJob, JobFailed
from minimr.flow.stages import Done, Flow, Stage
from minimr.job.spec import Settings
from minimr.runtime import events as ev
from minimr.runtime import messages as m
from minimr.runtime.backends import Backend
from minimr.runtime.observer import Observer, Progress
from minimr.runtime.recorder import Recorder
from minimr.runtime.scheduler import Scheduler
from minimr.shuffle.blobs import BlobReader, DataLost, Location
from minimr.tasks.attempt import Failure
from minimr.tasks.context import Outcome
from minimr.tasks.map import too_many_bad_records

T = TypeVar("T")

_POLL_SECONDS = 0.1
_FAILED_STARTS_PER_WORKER = 5


class WorkerTraceback(Exception):
    """The cause of a `JobFailed`: where in the user's code it happened, as the worker saw it."""


class Master(Generic[T]):
    def __init__(
        self,
        flow: Callable[[], Flow[T]],
        backend: Backend,
        settings: Settings,
        recorder: Recorder,
        observer: Observer,
    ) -> None:
        self._new_flow = flow
        self._flow = flow()
        self._backend = backend
        self._settings = settings
        self._recorder = recorder
        self._observer = observer
        timeout = None if backend.name == "inline" else settings.timeout
        self._scheduler = Scheduler(settings.retries, timeout, settings.locality == "strict")
        self._events: deque[ev.Event] = deque()
        self._stages: list[Stage] = []
        self._known: list[Done] = []  # What each stage did, kept for a replay even while its files are lost.
        self._flow_position = 0  # How many stages the flow has yielded.
        self._stages_begun = 0
        self._stage_began = 0.0
        self._outcomes: dict[int, Outcome] = {}  # Of the attempts that count.
        self._beats: dict[int, m.Beat] = {}
        self._ready: set[int] = set()
        self._failed_starts = 0
        self._bad_records = 0
        self._locations: dict[int, dict[int, Location]] = {}
        self._shown = 0.0
        self._result: list[T] = []

    def run(self) -> T:
        self._resume(None)
        while True:
            while self._events and not self._result:
                for command in self._scheduler.handle(self._events.popleft()):
                    self._carry_out(command)
            if self._result:
                return self._result[0]
            self._show_progress()
            messages = self._backend.receive(_POLL_SECONDS)
            self._events.append(ev.Tick(self._recorder.now()))
            for worker, message in messages:
                self._hear(worker, message)

    def outcomes(self) -> list[Outcome]:
        """Of all committed work, in input order."""
        stages = range(len(self._scheduler.stages))
        return [outcome for stage in stages for outcome in self._done(stage).outcomes]

    def reader(self, stage: int) -> BlobReader:
        return BlobReader(self._locations_of(stage), "", self._backend.fetch)

    def _done(self, stage: int) -> Done:
        works = self._scheduler.committed(stage)
        return Done(
            stage, [(w.order.number, self._outcomes[w.winner]) for w in works if w.winner in self._outcomes]
        )

    def _locations_of(self, stage: int) -> dict[int, Location]:
        if stage not in self._locations:
            works = [work for work in self._scheduler.stages[stage].works if work.winner is not None]
            self._locations[stage] = {
                w.id: at for w in works if (at := self._outcomes[w.winner or 0].location)
            }
        return self._locations[stage]

    def _resume(self, done: Done | None) -> None:
        try:
            stage = self._flow.send(done)  # type: ignore[arg-type]
        except StopIteration as stop:
            self._result.append(stop.value)
            return
        except DataLost as lost:
            self._flow_position = -1
            self._events.append(ev.OutputLost(lost.source))
            return
        self._stages.append(stage)
        self._flow_position = len(self._stages)
        self._stages_begun += 1
        self._stage_began = self._recorder.now()
        orders = [ev.Order(number, assignment.homes) for number, assignment in enumerate(stage.assignments)]
        if stage.kind == "reduce":
            orders.sort(key=lambda order: -stage.assignments[order.number].weight)
        self._events.append(ev.StageAdded(orders, stage.needs, stage.divisible and self._settings.takeover))

    def _stage_done(self, number: int) -> None:
        del self._stages[number + 1 :]
        if self._flow_position != number + 1:
            self._replay(number)
        self._known[number:] = [self._done(number)]
        self._resume(self._known[number])

    def _replay(self, number: int) -> None:
        """Brings a new flow to where it waits for stage `number`."""
        self._flow = self._new_flow()
        next(self._flow)
        for stage in range(number):
            self._flow.send(self._known[stage])

    def _hear(self, worker: int, message: m.FromWorker) -> None:
        match message:
            case m.Ready(_, host, failure):
                if failure:
                    raise _error(failure)
                self._ready.add(worker)
                self._failed_starts = 0
                self._recorder.joined(worker, host)
                self._events.append(ev.WorkerJoined(worker, self._backend.nodes_of(worker)))
            case m.Died(cause, host):
                self._died(worker, cause)
                self._events += [ev.WorkerLost(worker, cause), *([ev.HostLost(host)] if host else [])]
            case m.Printed(text, stream):
                self._observer.printed(text, stream)
            case m.Beat() if self._runs(message.attempt, worker):
                self._beats[message.attempt] = message
                self._recorder.sample(worker, message.cpu, message.rss)
                self._events.append(ev.Progressed(message.attempt, message.seconds_left))
            case m.Ceded(attempt, position) if self._runs(attempt, worker):
                self._events.append(ev.Ceded(attempt, position))
            case m.Succeeded(attempt, outcome) if self._runs(attempt, worker):
                self._recorder.reported(attempt, outcome)
                self._outcomes[attempt] = outcome
                self._events.append(
                    ev.Finished(attempt, outcome.digest, outcome.location and outcome.location.host)
                )
            case m.Failed(attempt, failure, outcome, error) if self._runs(attempt, worker):
                self._recorder.reported(attempt, outcome)
                if failure.lost_source not in self._scheduler.works:
                    self._recorder.ended(attempt, "failed", failure.message)
                    raise _error(failure, error)
                self._events.append(ev.OutputLost(failure.lost_source or 0, attempt))

    def _runs(self, attempt: int, worker: int) -> bool:
        return attempt in self._scheduler.running and self._scheduler.running[attempt].worker == worker

    def _died(self, worker: int, cause: str) -> None:
        if worker not in self._ready:
            self._failed_starts += 1
            if self._failed_starts > _FAILED_STARTS_PER_WORKER * max(self._backend.workers, 1):
                raise JobFailed(f"The job cannot start: while it loaded the job's code, {cause}.")
        self._ready.discard(worker)

    def _carry_out(self, command: ev.Command) -> None:
        match command:
            case ev.Start(attempt, worker, work):
                self._start(attempt, worker, work)
            case ev.AskToCede(attempt, worker):
                self._backend.send(worker, m.Cede(attempt))
            case ev.Kill(worker):
                self._ready.discard(worker)
                self._backend.kill(worker)
            case ev.Ended(attempt, state, cause):
                self._ended(attempt, state, cause)
            case ev.StageDone(stage):
                self._stage_done(stage)
            case ev.GiveUp(work, cause):
                raise JobFailed(self._given_up(work, cause))

    def _start(self, attempt: int, worker: int, number: int) -> None:
        work = self._scheduler.works[number]
        stage = self._stages[work.stage]
        assignment, nodes = stage.assignments[work.order.number], self._backend.nodes_of(worker)
        locations: dict[int, Location] = {}
        for need in stage.needs:
            locations |= self._locations_of(need)
        cache = self._scheduler.stages[work.stage].works[0].id
        self._recorder.started(
            attempt, worker, work, stage, assignment, not nodes.isdisjoint(assignment.homes)
        )
        assign = m.Assign(attempt, work.id, cache, assignment.task, work.start, work.stop, locations, nodes)
        self._backend.send(worker, assign)

    def _ended(self, attempt: int, state: str, cause: str) -> None:
        self._recorder.ended(attempt, state, cause)
        self._beats.pop(attempt, None)
        if state == "superseded":
            self._locations.clear()
            self._bad_records -= len(self._outcomes[attempt].bad_records)
        elif state == "succeeded":
            notes = self._outcomes[attempt].bad_records
            self._bad_records += len(notes)
            if self._bad_records > self._settings.max_bad_records:
                raise JobFailed(too_many_bad_records(notes[-1], self._settings.max_bad_records))

    def _given_up(self, number: int, cause: str) -> str:
        work = self._scheduler.works[number]
        stage = self._stages[work.stage]
        label = stage.assignments[work.order.number].label
        step = self._recorder.record["steps"][stage.step]["name"]
        task = f"The {stage.kind} task {stage.first_index + work.order.number} of step {step!r}"
        times = "once" if work.failures == 1 else f"{work.failures} times"
        return f"{task}{f' ({label})' if label else ''} failed {times}: {cause}."

    def _show_progress(self) -> None:
        now = self._recorder.now()
        if now - self._shown < _POLL_SECONDS or not self._scheduler.stages:
            return
        self._shown = now
        stage, works = self._stages[len(self._scheduler.stages) - 1], self._scheduler.stages[-1].works
        beats = {self._scheduler.running[attempt].work.id: beat for attempt, beat in self._beats.items()}
        pieces = [0] * len(stage.assignments)
        progress = [0.0] * len(stage.assignments)
        units = 0
        for work in works:
            pieces[work.order.number] += 1
            if work.winner is not None:
                progress[work.order.number] += 1
                units += self._outcomes[work.winner].units
            elif work.id in beats:
                progress[work.order.number] += beats[work.id].fraction
                units += beats[work.id].units
        weights = [max(assignment.weight, 1) for assignment in stage.assignments]
        fraction = sum(w * done / n for w, done, n in zip(weights, progress, pieces)) / max(sum(weights), 1)
        step = self._recorder.record["steps"][stage.step]["name"]
        tasks = len(works) - self._scheduler.stages[-1].uncommitted, len(works), len(self._scheduler.running)
        self._observer.progressed(
            Progress(self._stages_begun, step, stage.kind, fraction, *tasks, units, now - self._stage_began)
        )


def _error(failure: Failure, error: Any = None) -> Exception:
    raised = InvalidJob(failure.message) if failure.invalid_job else JobFailed(failure.message)
    raised.traceback = failure.traceback
    raised.__cause__ = error or (WorkerTraceback(f"\n\n{failure.traceback}") if failure.traceback else None)
    return raised
