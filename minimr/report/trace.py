"""Chrome's trace-event format, which Perfetto opens: a process for each run, a thread for each worker."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import asdict

from minimr.report.model import Task
from minimr.report.verdict import Verdict
from minimr.report.words import clipped

Event = dict[str, Any]


def trace(verdicts: Sequence[Verdict]) -> str:
    events = [{"pid": pid, **event} for pid, v in enumerate(verdicts, 1) for event in _events(v)]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}) + "\n"


def _micros(seconds: float) -> int:
    return round(seconds * 1e6)


def _thread(worker: int) -> int:
    return worker + 1  # Viewers take thread 0 for the kernel's idle task.


def _events(verdict: Verdict) -> Iterator[Event]:
    yield {"ph": "M", "name": "process_name", "tid": 0, "args": {"name": verdict.label}}
    for worker in verdict.measures.workers:
        yield {"ph": "M", "name": "thread_name", "tid": _thread(worker), "args": {"name": f"worker {worker}"}}
    for step in verdict.run.steps:
        for task in step.tasks:
            for event in _task_events(task, clipped(step.name)):
                yield {"tid": _thread(task.worker), **event}
    for record in verdict.run.workers:
        for moment, cpu, rss in record.samples:
            for name, values in (("CPU", {"cores": cpu}), ("memory", {"bytes": rss})):
                title = f"worker {record.worker} {name}"
                yield {"ph": "C", "name": title, "tid": 0, "ts": _micros(moment), "args": values}


def _task_events(task: Task, step: str) -> Iterator[Event]:
    start, end = _micros(task.start), _micros(task.start + task.seconds)
    left_out = ("phases", "spills", "start", "end")
    details = {name: v for name, v in asdict(task).items() if name not in left_out and v not in (None, "")}
    yield {
        "ph": "X",
        "name": task.title,
        "cat": "task",
        "ts": start,
        "dur": end - start,
        "args": {"step": step, **details},
    }
    # Slices on one thread must nest exactly, whatever rounding did to the times.
    reached = start
    for phase in task.phases:
        begin = min(max(_micros(phase.start), reached), end)
        reached = min(max(_micros(phase.end), begin), end)
        yield {"ph": "X", "name": clipped(phase.name), "cat": "phase", "ts": begin, "dur": reached - begin}
    for moment in task.spills:
        yield {"ph": "i", "s": "t", "name": "spill", "cat": "spill", "ts": _micros(moment)}
