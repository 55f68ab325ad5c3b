"""The loop between a job's planner, the scheduler and a back end.

Each message is acted on in full before the next is looked at, so the scheduler's state is always current.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from minimr.config.spec import Settings
from minimr.data.blobs import DataLost, Unpicklable
from minimr.errors import InvalidJob, JobFailed, MinimrError
from minimr.ops.write import OutputSink
from minimr.plan.pipeline import Records
from minimr.plan.stages import Done, Planning, Stage, planning_failure
from minimr.scheduler import events as ev
from minimr.scheduler import protocol as m
from minimr.scheduler.crashes import DEATHS_TO_FIND, CrashTracker
from minimr.scheduler.keeper import WorkKeeper
from minimr.scheduler.map_outputs import MapOutputTracker
from minimr.scheduler.progress import Observer, StageProgress
from minimr.scheduler.protocol import Backend
from minimr.scheduler.recorder import Recorder
from minimr.scheduler.relay import replay_log, replay_warning
from minimr.scheduler.scheduler import Scheduler, TaskSpan
from minimr.task.context import CACHED
from minimr.task.failures import Failure, unwrapped
from minimr.task.user_context import any_can_close

_POLL_SECONDS = 0.1
_SUSPENSION_SECONDS = 1
_FAILED_STARTS_PER_WORKER = 5
_TRACING_SECONDS = 5.0
_CLOSING_SECONDS = 10.0  # For which a job that has failed waits for `close`.


class PlanCursor:
    """A planner cannot step back, so a new one is fed the stages that still stand."""

    def __init__(self, new_planning: Callable[[], Planning[Records]], done: Callable[[int], Done]) -> None:
        self.stages: list[Stage] = []
        self.result: Records | None = None  # Set once the planner has ended.
        self._new_planning = new_planning
        self._done = done
        self._planning: Planning[Records] | None = None  # If set, it waits for the last of `stages`.

    def advance(self, finished: int) -> Stage | None:
        """The stage after the first `finished` ones, or None at the end. The planner may raise `DataLost`."""
        planning = self._planning if finished == len(self.stages) else None
        self._planning = None
        del self.stages[finished:]
        first = finished - 1 if planning else 0
        try:
            if planning is None:
                planning = self._new_planning()
                stage = next(planning)
            for number in range(first, finished):
                stage = planning.send(self._done(number))
        except StopIteration as stop:
            self.result = stop.value
            return None
        except (MinimrError, DataLost):
            raise
        except Exception as error:
            raise planning_failure(error, "while the job's next tasks were planned") from error
        self._planning = planning
        self.stages.append(stage)
        return stage


class WorkerTraceback(Exception):
    """The cause of a `JobFailed`: where in the user's code it happened, as the worker saw it."""


class Master:
    """Runs a plan's stages to the end, and gives what the planner returns.

    `_handle_message` turns workers' messages into the scheduler's events, and `_carry_out` does what that commands.
    Attempts write the records that they skip in `bad_records_folder`, if there is one.
    """

    def __init__(
        self,
        new_planning: Callable[[], Planning[Records]],
        backend: Backend,
        settings: Settings,
        recorder: Recorder,
        observer: Observer,
        bad_records_folder: str | None,
        kept: WorkKeeper,
    ) -> None:
        self._kept = kept
        self._crashes = CrashTracker(backend, settings)
        self._backend = backend
        self._settings = settings
        self._recorder = recorder
        self._observer = observer
        self._bad_records_folder = bad_records_folder
        timeout = None if backend.name == "inline" else settings.timeout
        retries = max(settings.retries, DEATHS_TO_FIND if settings.max_errors else 0)
        self._scheduler = Scheduler(retries, timeout, settings.locality == "strict", kept.first_span)
        self.map_outputs = MapOutputTracker(self._scheduler, settings)
        self._cursor = PlanCursor(new_planning, self.map_outputs.done)
        self._progress = StageProgress(self._scheduler, self.map_outputs)
        self._events: deque[ev.Event] = deque()
        self._ready: set[int] = set()
        self._finishing: dict[int, TaskSpan] = {}  # By attempt, from its result until its commit.
        self._adopted: set[int] = set()  # Attempts that stand for kept work, and so are not in the record.
        self._machines: Mapping[int, str] = {}
        self._unclosed: dict[int, list[int]] = {}  # By worker with `per_worker` objects open, its attempts.
        self._closing: dict[int, float] = {}  # By worker, when it was asked to.
        self._failed_starts = 0
        self._warnings_shown: set[m.Warned] = set()
        self._suspended = 0.0  # Seconds for which this process was stopped, as by Ctrl-Z.
        self._clock_read = recorder.now()

    def run(self) -> Records:
        try:
            return self._run()
        except Exception:
            self._close_after_failure()
            raise

    def _run(self) -> Records:
        while self._kept.awaits_workers():
            self._backend.expect(self._backend.workers)
            for worker, message in self._backend.receive(_POLL_SECONDS):
                self._handle_message(worker, message)
        self._advance(0)
        self._drain_events()
        while not self._cursor.result or self._unclosed:
            if self._cursor.result:
                self._ask_to_close(self._unclosed)
            self._show_progress()
            self._backend.expect(self._scheduler.demand())
            asked = self._clock()
            for worker, message in self._backend.receive(_POLL_SECONDS):
                self._handle_message(worker, message)
                self._drain_events()
            # All that had arrived by then has been heard, so a busy master causes no timeout.
            self._events.append(ev.Tick(asked))
            self._drain_events()
            if self._settings.max_errors:
                self._check_errors()
            self._kept.save()
        for worker, machine in self._machines.items():  # A short job ends before some are ready.
            self._recorder.joined(worker, machine)
        return self._cursor.result

    def _check_errors(self) -> None:
        """Counts the running attempts' errors too, but fails the job only once each of those has been heard."""
        beats = self._progress.heartbeats
        limit = self.map_outputs.error_limit._replace(sees_all=len(beats) == len(self._scheduler.running))
        limit.check(*(beat.tallies for beat in beats.values()))

    def _ask_to_close(self, workers: Iterable[int]) -> None:
        now, timeout = self._clock(), self._settings.timeout
        for worker in workers:
            if worker not in self._closing:
                self._closing[worker] = now
                self._backend.send(worker, m.Close())
            elif timeout and now - self._closing[worker] > timeout:
                raise JobFailed(
                    f"Closing a `per_worker` object took longer than the `timeout` of {timeout:g} s."
                )

    def _close_after_failure(self) -> None:
        """A worker that is still in its first attempt has not yet said whether it has something to close."""
        self._ask_to_close((self._ready if any_can_close() else self._unclosed.keys()) - self._closing.keys())
        deadline = time.monotonic() + _CLOSING_SECONDS
        while self._closing and time.monotonic() < deadline:
            try:
                messages = self._backend.receive(_POLL_SECONDS)
            except MinimrError:  # The workers cannot be reached, and the first failure says why.
                return
            for worker, message in messages:
                if isinstance(message, m.Died):
                    self._closing.pop(worker, None)
                elif isinstance(message, m.Closed) and message.failure:
                    self._closing.pop(worker, None)
                    self._observer.tell(message.failure.message)
                elif isinstance(message, (m.Closed, m.Printed, m.Logged, m.Warned)):
                    self._handle_message(worker, message)

    def _clock(self) -> float:
        """The scheduler's time, which stands still while the job is suspended, so that nothing times out.

        The loop reads it many times a second, so a long gap between two readings is taken for a suspension.
        """
        now = self._recorder.now()
        if now - self._clock_read > _SUSPENSION_SECONDS:
            self._suspended += now - self._clock_read
        self._clock_read = now
        return now - self._suspended

    def _drain_events(self) -> None:
        """Gives the scheduler all events, also those that its own commands lead to."""
        while self._events and not self._cursor.result:
            for command in self._scheduler.handle(self._events.popleft(), self._clock()):
                self._carry_out(command)

    def _advance(self, finished: int) -> None:
        """Plans the stage after the first `finished` ones, and gives it to the scheduler."""
        try:
            stage = self._cursor.advance(finished)
        except DataLost as lost:
            _check_cache(lost.source)
            self._events.appendleft(ev.OutputLost(lost.source))
            return
        if stage is None or stage.steps:  # A stage that only prepares for another ends no step.
            limit = self.map_outputs.error_limit
            limit.check(goes_on=stage.steps if stage else ())
            self.map_outputs.error_limit = limit._replace(most_inputs=stage.most_inputs if stage else {})
        if stage is not None:
            self._progress.begin_stage(self._recorder.now())
            read = (span.id for need in stage.needs for span in self._scheduler.stages[need].spans)
            kept = self._kept.begin_stage(finished, stage, read)
            tasks = [
                ev.QueuedTask(n, spec.homes, spec.prefers, kept[n]) for n, spec in enumerate(stage.specs)
            ]
            if stage.kind == "reduce":
                tasks.sort(key=lambda task: -stage.specs[task.number].weight)
            divisible = stage.divisible and self._settings.takeover
            self._events.appendleft(
                ev.StageAdded(tasks, stage.needs, divisible, stage.retained, stage.concurrency)
            )

    def _handle_message(self, worker: int, message: m.FromWorker) -> None:
        if isinstance(message, (m.Ready, m.Succeeded)):
            self._kept.hear(message)
        match message:
            case m.Ready(_, host, failure):
                if failure:
                    raise _error(failure)
                self._ready.add(worker)
                self._failed_starts = 0
                self.map_outputs.forget(worker)
                self._recorder.joined(worker, host, message.code_bytes)
                self._list_workers()
                self._events.append(ev.WorkerJoined(worker, self._backend.nodes_of(worker)))
            case m.Died():
                self._died(worker, message)
            case m.Closed(failure) if worker in self._closing:
                del self._closing[worker]
                attempts = self._unclosed.pop(worker, [])
                if failure:
                    raise _error(failure)
                self._events.append(ev.ObjectsClosed(worker))
                self._kept.note_closed(attempts)
            case m.Printed(text, stream):
                self._observer.pass_on(text, stream)
            case m.Logged():
                replay_log(message)
            case m.Warned():
                replay_warning(message, self._warnings_shown)
            case m.Queued(attempt) | m.Started(attempt) if self._runs(attempt, worker):
                self._events.append(ev.ClockSet(attempt, isinstance(message, m.Started)))
            case m.Tracing(attempt, location) if self._runs(attempt, worker):
                self._crashes.traces[attempt] = location
            case m.Heartbeat() if self._runs(message.attempt, worker):
                self._progress.heartbeats[message.attempt] = message
                self._recorder.sample(worker, message.cpu, message.rss)
                self._events.append(ev.Progressed(message.attempt, message.seconds_left))
            case m.SplitOff(attempt, position) if self._runs(attempt, worker):
                self._events.append(ev.TailGiven(attempt, position))
            case m.Succeeded(attempt, task_result) if self._runs(attempt, worker):
                self._recorder.reported(attempt, task_result)
                task_result.worker = worker
                self.map_outputs.enter(message)
                holder = task_result.location and task_result.location.host
                self._finishing[attempt] = self._scheduler.running[attempt].span
                if message.unclosed:
                    self._unclosed.setdefault(worker, []).append(attempt)
                self._events.append(
                    ev.Finished(attempt, task_result.digest, holder, message.rest, message.unclosed)
                )
            case m.Failed(attempt, failure, task_result, error) if self._runs(attempt, worker):
                self._recorder.reported(attempt, task_result)
                if message.unclosed:
                    self._unclosed.setdefault(worker, [])
                if failure.lost_source is None:
                    self._recorder.ended(attempt, "failed", failure.message)
                    raise _error(failure, error)
                _check_cache(failure.lost_source)
                self._events.append(ev.OutputLost(failure.lost_source, attempt))

    def _list_workers(self) -> None:
        if (machines := self._backend.machines()) != self._machines:
            self._machines = machines
            self._events.append(ev.WorkersListed(machines))

    def _forget(self, worker: int) -> None:
        """If it had objects to close, its work is done again, even if the plan had ended."""
        self._ready.discard(worker)
        self._closing.pop(worker, None)
        if self._unclosed.pop(worker, None):
            self._cursor.result = None

    def _runs(self, attempt: int, worker: int) -> bool:
        return attempt in self._scheduler.running and self._scheduler.running[attempt].worker == worker

    def _died(self, worker: int, death: m.Died) -> None:
        if worker not in self._ready:
            self._failed_starts += 1
            if self._failed_starts > _FAILED_STARTS_PER_WORKER * max(self._backend.workers, 1):
                raise JobFailed(f"The job cannot start: while it loaded the job's code, {death.cause}.")
        if death.stopped_for:
            self._observer.tell(f"{death.cause}, and has been replaced.")
        self._forget(worker)
        cause, cured = self._crashes.explained(death.cause), False
        if death.blame and not death.host_lost:  # Only then can one of its records be the cause.
            attempts = (own for own in self._scheduler.running.values() if own.worker == worker)
            cured = any(self._crashes.died(own.id, own.span, cause) for own in attempts)
        self._events.append(ev.WorkerLost(worker, cause, death.blame, cured, death.stopped_for))
        self._list_workers()
        if death.host_lost:
            self._events.append(ev.HostLost(death.host_lost))

    def _carry_out(self, command: ev.Command) -> None:
        match command:
            case ev.Start(attempt, worker, span):
                self._start(attempt, worker, span)
            case ev.AskToSplit(attempt, worker, ways):
                self._backend.send(worker, m.TrySplit(attempt, ways))
            case ev.Kill(worker):
                self._forget(worker)
                self._backend.kill(worker)
            case ev.Ended(attempt, state, cause):
                if attempt not in self._adopted:
                    self._recorder.ended(attempt, state, cause)
                self._progress.heartbeats.pop(attempt, None)
                self._crashes.traces.pop(attempt, None)
                if state == "succeeded":
                    self._kept.commit(self._finishing.pop(attempt), self.map_outputs.result(attempt))
                    self.map_outputs.commit(attempt)
                elif state == "superseded":
                    self.map_outputs.revoke(attempt)
            case ev.Adopted(attempt, number):
                self._adopted.add(attempt)
                self.map_outputs.enter(self._kept.adopt(number, attempt))
                self.map_outputs.commit(attempt)
            case ev.Free(spans):
                self._backend.discard(list(filter(None, map(self.map_outputs.location, spans))))
                self._kept.note_freed(spans)
            case ev.StageDone(stage):
                self._advance(stage + 1)
            case ev.GiveUp(number, cause):
                raise JobFailed(self._given_up(number, cause))

    def _start(self, attempt: int, worker: int, number: int) -> None:
        span = self._scheduler.spans[number]
        stage = self._cursor.stages[span.stage]
        spec, nodes = stage.specs[span.task.number], self._backend.nodes_of(worker)
        self._recorder.started(attempt, worker, span, stage, spec, not nodes.isdisjoint(spec.homes))
        indexes = self._scheduler.indexes(self._scheduler.stages[span.stage])
        peers = (own for own in indexes if self._machines.get(own) == self._machines.get(worker))
        assign = m.Assign(
            attempt=attempt,
            span=span.id,
            cache=self._scheduler.stages[span.stage].spans[0].id,
            task=spec.task,
            start=span.start,
            stop=span.stop,
            locations=self.map_outputs.news_for(worker, stage.needs),
            nodes=nodes,
            bad_records_folder=self._bad_records_folder,
            place=(span.stage, span.task.number),
            name=f"{self._recorder.step_name(stage)}-{stage.kind}",
            commit_after=self._commit_after(span, stage),
            suspects=self._crashes.suspects(span),
            budget=self._kept.budget_for(span),
            error_limit=self.map_outputs.error_limit._replace(sees_all=len(self._machines) == 1),
            worker_index=indexes.get(worker, 0),
            peers=len(list(peers)) if stage.concurrency else None,
        )
        self._backend.send(worker, assign)

    def _commit_after(self, span: TaskSpan, stage: Stage) -> float | None:
        """The seconds after which the attempt is to stop and commit what it has done, if it may."""
        # A partitioner that allows no takeovers gives one part of the output for each reducer.
        writes = isinstance(getattr(stage.specs[span.task.number].task, "sink", None), OutputSink)
        # Work that is being made again must cover exactly what it covered before.
        if span.winner is not None or not (stage.divisible or (stage.kind == "reduce" and not writes)):
            return None
        if (seconds := self._kept.commit_after()) is not None:
            return seconds
        # Tracing is slow, and after a death by chance it ends with the first commit.
        return _TRACING_SECONDS if self._crashes.suspects(span) else None

    def _given_up(self, number: int, cause: str) -> str:
        span = self._scheduler.spans[number]
        stage = self._cursor.stages[span.stage]
        label = stage.specs[span.task.number].label
        step = self._recorder.step_name(stage)
        task = f"The {stage.kind} task {stage.first_index + span.task.number} of step {step!r}"
        times = "once" if span.failures == 1 else f"{span.failures} times"
        source = f" ({label})" if label else ""
        return f"{task}{source} failed {times}: {cause}.{self._crashes.last_seen(span, cause)}"

    def _show_progress(self) -> None:
        now = self._recorder.now()
        if self._progress.is_due(now):
            stage = self._cursor.stages[len(self._scheduler.stages) - 1]
            progress = self._progress.read(stage, self._recorder.step_name(stage), now)
            with suppress(OSError):
                self._observer.progressed(progress)


class CacheLost(JobFailed):
    """A cached file is damaged or gone. The job can run again, and make it anew."""


def _check_cache(lost_source: int) -> None:
    if lost_source == CACHED:
        raise CacheLost("A cached dataset's files are damaged or gone.")


def _error(failure: Failure, error: Any = None) -> Exception:
    kind = InvalidJob if failure.invalid_job else Unpicklable if failure.unpicklable else JobFailed
    raised = kind(failure.message)
    raised.traceback = failure.traceback
    if error:  # It was raised in this process, so a debugger can go to its frames.
        raised.__cause__ = unwrapped(error)[0]
    elif failure.traceback:
        raised.__cause__ = WorkerTraceback(f"\n\n{failure.traceback}")
    return raised
