"""What the page's script draws, as compact JSON."""

import json
from collections.abc import Sequence
from typing import Any

from minimr.report.lanes import Lane, Section, by_reducer, by_worker
from minimr.report.markup import Markup
from minimr.report.model import Task
from minimr.report.palette import OTHER_PHASE, PHASES
from minimr.report.verdict import Verdict
from minimr.report.words import clipped

# These keep the page of a large run small. The record itself has everything.
_MOST_SAMPLES = 20_000
_MOST_SPILLS = 30_000
_MOST_PHASES = 120_000
_TICKS = 1_000_000  # Times are whole millionths of the longest run.


def page_data(verdicts: Sequence[Verdict]) -> Markup:
    encoder = _Encoder(verdicts)
    runs = [encoder.run(verdict) for verdict in verdicts]
    data = {
        "tick": encoder.tick,
        "end": _TICKS,
        "runs": runs,
        "texts": [clipped(text, encoder.longest_text) for text in encoder.texts],
        "colours": PHASES,
        "otherColour": OTHER_PHASE,
    }
    # Without a "<", no text can end the script element that holds it.
    return Markup(json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c"))


class _Encoder:
    def __init__(self, verdicts: Sequence[Verdict]) -> None:
        tasks = max(sum(len(verdict.measures.tasks) for verdict in verdicts), 1)
        samples = sum(len(worker.samples) for verdict in verdicts for worker in verdict.run.workers)
        self.tick = max(verdict.measures.seconds for verdict in verdicts) / _TICKS
        self.texts: dict[str, int] = {"": 0}
        self.longest_text = 400 if tasks < 2000 else 80
        self._spills_each = max(_MOST_SPILLS // tasks, 1)
        self._phases_each = _MOST_PHASES // tasks
        self._sample_stride = 1 + samples // _MOST_SAMPLES
        self._numbers: dict[Task, int] = {}

    def run(self, verdict: Verdict) -> dict[str, Any]:
        measures, culprit = verdict.measures, verdict.finding.culprit
        self._numbers = {task: number for number, task in enumerate(measures.tasks)}
        return {
            "end": self._time(measures.seconds),
            "tasks": [self._task(task, step.name) for step in verdict.run.steps for task in step.tasks],
            "culprit": self._numbers[culprit] if culprit else None,
            "label": verdict.finding.label,
            "reducer": list(map(self._section, by_reducer(measures))),
            "worker": list(map(self._section, by_worker(measures))),
            "samples": {
                f"worker {worker.worker}": [
                    (self._time(moment), cpu, rss)
                    for moment, cpu, rss in worker.samples[:: self._sample_stride]
                ]
                for worker in verdict.run.workers
            },
        }

    def _time(self, seconds: float) -> int:
        return round(seconds / self.tick)

    def _text(self, text: str) -> int:
        return self.texts.setdefault(text, len(self.texts))

    def _section(self, section: Section) -> dict[str, Any]:
        return {
            "title": section.title,
            "mean": section.mean_load,
            "lanes": list(map(self._lane, section.lanes)),
        }

    def _lane(self, lane: Lane) -> list[Any]:
        tracks = [[self._numbers[task] for task in track] for track in lane.tracks()]
        return [lane.label, tracks, *([lane.reducer.load, lane.reducer.keys] if lane.reducer else [])]

    def _task(self, task: Task, step: str) -> list[Any]:
        """In the order in which data.js unpacks it."""
        return [
            *map(self._text, (step, task.kind, task.state, task.input, task.error)),
            *(task.index, task.attempt, task.worker, task.taken_from),
            None if task.local is None else int(task.local),
            *map(self._time, (task.start, task.seconds, task.cpu)),
            *(task.peak_rss, task.keys, task.records_in, task.records_out, task.bytes_spilled),
            self._phases(task),
            [
                self._time(moment)
                for moment in task.spills[:: 1 + len(task.spills) // (self._spills_each + 1)]
            ],
        ]

    def _phases(self, task: Task) -> list[int]:
        """Names and lengths in turn. If there are too many to tell apart, each name comes once."""
        lengths = [(phase.name, max(phase.end - phase.start, 0)) for phase in task.spans]
        if len(lengths) > self._phases_each:
            totals: dict[str, float] = {}
            for name, seconds in lengths:
                totals[name] = totals.get(name, 0) + seconds
            lengths = list(totals.items())
        return [value for name, seconds in lengths for value in (self._text(name), self._time(seconds))]
