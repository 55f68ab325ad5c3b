"""Keeping the run record while the job runs."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, pairwise

from minimr.plan.stages import Stage, TaskSpec
from minimr.record import (
    BAD_REPLICAS,
    FORMAT,
    ActivityRecord,
    LineRecord,
    Phase,
    RunRecord,
    StepRecord,
    TaskRecord,
    WorkerRecord,
)
from minimr.scheduler.protocol import Succeeded
from minimr.scheduler.scheduler import TaskSpan
from minimr.task.bad_records import MOST_SAMPLES
from minimr.task.context import TaskResult
from minimr.task.line_timer import CodeLine
from minimr.task.profiler import Profile
from minimr.task.range_tracker import START
from minimr.task.stacks import Activity
from minimr.util.machine import usable_cores
from minimr.version import VERSION

_MOST_PHASES = 16
_MOST_SPILLS = 50
_MOST_SAMPLES = 400
_MOST_LINES = 20  # Of one function.


class Recorder:
    """Is told what happens, and keeps it in `record`, whose size grows with the tasks but not with their time."""

    def __init__(self, name: str) -> None:
        self.began = time.monotonic()  # To be set earlier, if workers have been started for this run.
        self.record = RunRecord(
            format=FORMAT,
            state="failed",
            seconds=0,
            counters={},
            steps=[],
            name=name,
            version=VERSION,
            started=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
        )
        self._tasks: dict[int, TaskRecord] = {}
        self._tries: Counter[int] = Counter()
        self._takeovers: Counter[tuple[int, int]] = Counter()
        self._takeover_of: dict[int, int] = {}
        self._workers: dict[int, WorkerRecord] = {}
        self._sample_gap = 0.0
        self._activities: dict[Activity, int] = {}
        self._lines: defaultdict[int, defaultdict[CodeLine, float]] = defaultdict(lambda: defaultdict(float))
        self._steps: dict[int, str] = {}  # By attempt.

    def now(self) -> float:
        return round(time.monotonic() - self.began, 5)

    def step_name(self, stage: Stage) -> str:
        return self.record["steps"][stage.step]["name"]

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        """Notes something that the master does by itself."""
        start = self.now()
        try:
            yield
        finally:
            self.record.setdefault("master", []).append(Phase(name=name, start=start, end=self.now()))

    def watch(self, steps: list[StepRecord], backend: str, memory: int) -> None:
        self.record.update(
            {"steps": steps, "backend": backend, "memory": memory, "workers": [], "cores": usable_cores()}
        )

    def joined(self, worker: int, host: str, code_bytes: int = 0) -> None:
        if code_bytes:
            self.record["code_bytes"] = code_bytes
        if worker not in self._workers:
            self._workers[worker] = WorkerRecord(worker=worker, host=host, ready=self.now(), samples=[])
            self.record["workers"].append(self._workers[worker])

    def sample(self, worker: int, cpu: float, rss: int) -> None:
        """When a worker has too many samples, neighbours are merged, and later ones are taken further apart."""
        samples, now = self._workers[worker]["samples"], self.now()
        if samples and now - samples[-1][0] < self._sample_gap:
            samples[-1] = (samples[-1][0], samples[-1][1], max(samples[-1][2], rss))
            return
        samples.append((round(now, 3), round(cpu, 2), rss))
        if len(samples) > _MOST_SAMPLES:
            self._sample_gap = 2 * now / _MOST_SAMPLES
            halves = zip(samples[::2], samples[1::2])
            samples[:] = [(a[0], round((a[1] + b[1]) / 2, 2), max(a[2], b[2])) for a, b in halves]

    def started(
        self, attempt: int, worker: int, span: TaskSpan, stage: Stage, spec: TaskSpec, local: bool
    ) -> None:
        self._tries[span.id] += 1
        now = self.now()
        task = self._tasks[attempt] = TaskRecord(
            kind=stage.kind,
            index=stage.first_index + span.task.number,
            attempt=self._tries[span.id],
            worker=worker,
            state="running",
            start=now,
            end=now,
            cpu=0,
            peak_rss=0,
            keys=0,
            records_in=0,
            records_out=0,
            bytes_spilled=0,
            phases=[],
            stage=span.stage,
            divisible=stage.divisible,
        )
        self._steps[attempt] = self.step_name(stage)
        if stage.concurrency:
            task["concurrency"] = stage.concurrency
        if spec.label:
            task["input"] = spec.label
        if spec.homes:
            task["local"] = local
        if span.taken_from is not None:
            if span.id not in self._takeover_of:
                self._takeovers[span.stage, span.task.number] += 1
                self._takeover_of[span.id] = self._takeovers[span.stage, span.task.number]
            task.update({"takeover": self._takeover_of[span.id], "taken_from": span.taken_from})
        elif spec.size is not None and span.start == START:
            task["bytes_in"] = spec.size
        self.record["steps"][stage.step]["tasks"].append(task)

    def reported(self, attempt: int, task_result: TaskResult) -> None:
        """Workers time their attempts from zero, so no two clocks ever have to agree."""
        task = self._tasks[attempt]
        start = task["start"]
        task.update(
            {
                "end": round(min(start + task_result.seconds, self.now()), 5),
                "cpu": round(task_result.cpu, 4),
                "peak_rss": task_result.peak_rss,
                "keys": task_result.keys,
                "records_in": task_result.records_in,
                "records_out": task_result.records_out,
                "bytes_spilled": task_result.bytes_spilled,
            }
        )
        task["phases"] = _phases(task_result.phases, start, task["end"])
        if task_result.calls:
            task["calls"] = task_result.calls
        if task_result.failed_on:
            task["failed_on"] = task_result.failed_on
        if task_result.profile:
            self._note_profile(task, self._steps[attempt], task_result.profile)
        if task.get("local") and BAD_REPLICAS in task_result.counters:
            task["local"] = False
        if task_result.spills:
            every = 1 + len(task_result.spills) // _MOST_SPILLS
            task["spills"] = [round(start + moment, 4) for moment in task_result.spills[::every]]
        if task_result.peak_rss and task_result.seconds < 0.1:  # Too short to be sure of a heartbeat.
            cpu = task_result.cpu / max(task_result.seconds, 1e-3)
            self.sample(task["worker"], cpu, task_result.peak_rss)

    def _note_profile(self, task: TaskRecord, step: str, profile: Profile) -> None:
        """A task keeps its time by activity. The time by line is summed over the run."""
        spent: defaultdict[int, float] = defaultdict(float)
        for (activity, line), seconds in profile.seconds.items():
            placed = activity._replace(step=activity.step or step)
            number = self._activities.setdefault(placed, len(self._activities))
            spent[number] += seconds
            if line:
                self._lines[number][line] += seconds
        if spent:
            task["activities"] = [(number, round(seconds, 5)) for number, seconds in spent.items()]
        if profile.start_cpu and task["worker"] in self._workers:
            self._workers[task["worker"]]["start_cpu"] = round(profile.start_cpu, 4)
        if profile.core_wait is not None:
            task["core_wait"] = round(profile.core_wait, 4)
        if profile.slowest:
            task["slowest"] = profile.slowest

    def _activity_records(self) -> Iterator[ActivityRecord]:
        steps = {step["name"]: number for number, step in enumerate(self.record["steps"])}
        for (kind, step, name, role), number in self._activities.items():
            slowest = sorted(self._lines[number].items(), key=lambda entry: -entry[1])[:_MOST_LINES]
            lines = [
                LineRecord(function=function, file=file, line=line, source=source, seconds=round(seconds, 5))
                for (function, file, line, source), seconds in slowest
            ]
            yield ActivityRecord(kind=kind, step=steps[step], name=name, role=role, lines=lines)

    def ended(self, attempt: int, state: str, cause: str = "") -> None:
        task = self._tasks[attempt]
        if task["state"] == "running" and not task["phases"]:
            task["end"] = self.now()
        task["state"] = state
        if cause:
            task["error"] = cause

    def finish(self, state: str, results: Sequence[Succeeded]) -> RunRecord:
        """`results` are those of the attempts that count."""
        for attempt, task in self._tasks.items():
            if task["state"] == "running":
                self.ended(attempt, "cancelled")
        counters: dict[str, float] = {}
        for result in results:
            for name, count in result.task_result.counters.items():
                counters[name] = counters.get(name, 0) + count
        samples = (note for result in results for note in result.skipped.samples)
        self.record.update(
            {
                "state": state,
                "seconds": self.now(),
                "activities": list(self._activity_records()),
                "counters": dict(sorted(counters.items())),
                "bad_records": sum(result.skipped.records for result in results),
                "bad_record_samples": list(islice(samples, MOST_SAMPLES)),
            }
        )
        return self.record


def _phases(entered: Sequence[tuple[str, float]], start: float, end: float) -> list[Phase]:
    """Where phases alternate too often to draw, each few in a row are summed up by name."""
    moments = [start, *(min(start + moment, end) for _, moment in entered[1:]), end]
    spans = [(name, stop - begin) for (name, _), (begin, stop) in zip(entered, pairwise(moments))]
    window = 1 if len(spans) <= _MOST_PHASES else 2 * (len(spans) // _MOST_PHASES + 1)
    phases = []
    for first in range(0, len(spans), window):
        totals: dict[str, float] = {}
        for name, seconds in spans[first : first + window]:
            totals[name] = totals.get(name, 0) + seconds
        for name, seconds in totals.items():
            phases.append(Phase(name=name, start=round(start, 5), end=min(round(start + seconds, 5), end)))
            start += seconds
    return phases
