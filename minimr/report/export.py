"""Reports for programs: the findings as JSON, and the timeline in Chrome's trace-event format."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from minimr.report.measures import TaskMeasures
from minimr.report.verdict import Verdict, conclusion
from minimr.report.words import clipped

Json = dict[str, Any]

_MOST_LINES, _MOST_SLOW = 50, 20


def findings(verdicts: Sequence[Verdict], workers: int | None = None) -> str:
    if len(verdicts) == 1:
        return as_json(findings_of(verdicts[0], workers))
    return as_json({"headline": conclusion(verdicts)[0], "runs": [findings_of(v, workers) for v in verdicts]})


def as_json(value: Json) -> str:
    return json.dumps(value, indent=1) + "\n"


def findings_of(verdict: Verdict, workers: int | None = None) -> Json:
    """Each list has the largest first. Times are shares of the wall time, but for those of keys and records."""
    run, main, finding = verdict.run, verdict.measures.main, verdict.finding

    def step_name(number: int | None) -> str | None:
        return None if number is None else verdict.measures.steps[number].name

    def slowest(kind: str) -> list[Json]:
        items = [item for item in verdict.slowest if item["kind"] == kind][:_MOST_SLOW]
        return [{kind: item["name"], "seconds": item["seconds"]} for item in items]

    found: Json = {
        "label": verdict.label,
        "state": run["state"],
        "resumed": verdict.is_resumed,
        "seconds": run["seconds"],
        "headline": finding.headline,
        "detail": finding.detail,
        "advice": finding.advice,
        "causes": [
            {
                "kind": cause.kind,
                "name": cause.name,
                "seconds": _floor(cause.seconds),
                "step": step_name(cause.step),
                "headline": cause.headline,
                "detail": cause.detail,
                "advice": cause.advice,
            }
            for cause in verdict.causes
        ],
        "shares": [
            {
                "kind": share.activity.kind,
                "name": share.activity.name,
                "seconds": _floor(share.seconds),
                "step": step_name(share.activity.step),
            }
            for share in verdict.shares
        ],
        "steps": [
            {
                "name": step.name,
                "seconds": _floor(sum(verdict.step_seconds(step.number).values())),
                "records_in": step.record.get("records_in"),
                "records_out": step.record.get("records_out"),
                "reused": {
                    part: own / whole for part, (own, whole) in step.record.get("reused", {}).items() if whole
                },
            }
            for step in verdict.measures.steps
        ],
        "profile": [
            {
                "function": line.function,
                "file": os.path.basename(line.file),
                "line": line.line,
                "seconds": _floor(line.seconds),
                "worker_seconds": _floor(line.worker_seconds),
                "path": line.file,
                "source": line.source,
                "step": step_name(line.activity.step),
            }
            for line in verdict.lines[:_MOST_LINES]
        ],
        "slowest_keys": slowest("key"),
        "slowest_records": slowest("record"),
        "imbalance": main and {"records": round(main.imbalance, 3), "time": round(main.time_imbalance, 3)},
    }
    if workers and verdict.succeeded:
        forecast = verdict.forecast
        found["forecast"] = {
            "workers": workers,
            "seconds": round(forecast.seconds(workers), 3),
            "floor": {"seconds": round(forecast.floor.seconds, 3), "cause": forecast.floor.reason},
            "assumes": forecast.assumptions,
        }
    return found


def _floor(seconds: float) -> float:
    """Rounded down, so that parts never add up to more than their whole."""
    return int(seconds * 1e5) / 1e5


def trace(verdicts: Sequence[Verdict]) -> str:
    """For Perfetto: a process for each run, and a thread for each worker."""
    events = [{"pid": pid, **event} for pid, v in enumerate(verdicts, 1) for event in _events(v)]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}) + "\n"


def _micros(seconds: float) -> int:
    return round(seconds * 1e6)


def _thread(worker: int) -> int:
    return worker + 1  # Viewers take thread 0 for the kernel's idle task.


def _events(verdict: Verdict) -> Iterator[Json]:
    yield {"ph": "M", "name": "process_name", "tid": 0, "args": {"name": verdict.label}}
    for worker in verdict.measures.workers:
        yield {"ph": "M", "name": "thread_name", "tid": _thread(worker), "args": {"name": f"worker {worker}"}}
    for step in verdict.measures.steps:
        for task in step.tasks:
            for event in _task_events(task, clipped(step.name, 70)):
                yield {"tid": _thread(task.worker), **event}
    for record in verdict.run.get("workers", ()):
        for moment, cpu, rss in record["samples"]:
            for name, values in (("CPU", {"cores": cpu}), ("memory", {"bytes": rss})):
                title = f"worker {record['worker']} {name}"
                yield {"ph": "C", "name": title, "tid": 0, "ts": _micros(moment), "args": values}


def _task_events(task: TaskMeasures, step: str) -> Iterator[Json]:
    start, end = _micros(task.start), _micros(task.start + task.seconds)
    left_out = ("phases", "spills", "start", "end", "activities")
    details = {name: v for name, v in task.record.items() if name not in left_out}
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
    for phase in task.record["phases"]:
        begin = min(max(_micros(phase["start"]), reached), end)
        reached = min(max(_micros(phase["end"]), begin), end)
        yield {"ph": "X", "name": clipped(phase["name"]), "cat": "phase", "ts": begin, "dur": reached - begin}
    for moment in task.record.get("spills", ()):
        yield {"ph": "i", "s": "t", "name": "spill", "cat": "spill", "ts": _micros(moment)}
