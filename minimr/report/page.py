"""The report page. Its words are plain HTML from a template; its own script draws the timeline from embedded data."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from jinja2 import Environment, FileSystemBytecodeCache, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from minimr.io.fs.scratch import cache_folder
from minimr.record import BAD_RECORDS_NAME
from minimr.report import tables, words
from minimr.report.measures import TaskMeasures
from minimr.report.text import place_of, places_of
from minimr.report.timeline import OTHER_PHASE, PHASES, THEME, Lane, Section, by_reducer, by_worker
from minimr.report.verdict import Verdict, conclusion
from minimr.util.terminal import inert
from minimr.util.units import format_size

_TEMPLATES = os.path.join(os.path.dirname(__file__), "templates")
# These keep the page of a large run small. The record itself has everything.
_MOST_SAMPLES = 20_000
_MOST_SPILLS = 30_000
_MOST_PHASES = 120_000
_TICKS = 1_000_000  # Times are whole millionths of the longest run.


def page(verdicts: Sequence[Verdict], workers: int | None = None) -> str:
    shared = {"verdicts": verdicts, "data": _Encoder(verdicts).json(), "workers": workers}
    if len(verdicts) > 1:
        return render("comparison.html", **shared, conclusion=conclusion(verdicts))
    verdict, run = verdicts[0], verdicts[0].run
    return render(
        "run.html",
        **shared,
        verdict=verdict,
        run=run,
        chart=_forecast_chart(verdict, workers),
        error=_error_parts(run.get("error", "")),
        bad_records_path=places_of(run).get(BAD_RECORDS_NAME) if run.get("bad_records") else None,
        place_of=place_of,
        local=[
            task.record["local"]
            for task in verdict.measures.tasks
            if task.succeeded and "local" in task.record
        ],
    )


def render(template: str, **values: Any) -> str:
    """Every value is escaped, and its control characters are spelled out."""
    return _environment().get_template(template).render(values)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(_TEMPLATES),
        bytecode_cache=_compiled_templates(),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else inert(str(value)),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals |= {"asset": _asset, "theme": THEME, "tables": tables}
    environment.filters |= {"size": format_size, "code": _with_code, "basename": os.path.basename}
    for word in (words.clipped, words.counted, words.duration, words.number, words.percent):
        environment.filters[word.__name__] = word
    return environment


class _TemplateCache(FileSystemBytecodeCache):
    def dump_bytecode(self, bucket: Any) -> None:
        with suppress(OSError):
            os.makedirs(self.directory, 0o700, exist_ok=True)
            super().dump_bytecode(bucket)

    def load_bytecode(self, bucket: Any) -> None:
        with suppress(OSError):
            super().load_bytecode(bucket)


def _compiled_templates() -> _TemplateCache | None:
    """Compiling takes longer than a small job does, so it is done once for each user."""
    folder = cache_folder()
    return _TemplateCache(os.path.join(folder, "templates")) if folder else None


@cache
def _asset(name: str) -> Markup:
    with open(os.path.join(_TEMPLATES, name), encoding="utf-8") as file:
        return Markup(file.read())


def _with_code(message: str) -> Markup:
    """Messages have their settings between backticks."""
    return Markup(re.sub(r"`([^`\n]{1,80})`", r"<code>\1</code>", str(escape(inert(message)))))


class _Error(NamedTuple):
    message: str
    place: str
    traceback: str


def _error_parts(error: str) -> _Error:
    """Apart, so that a long message cannot bury the rest."""
    text, _, traceback = error.partition("\n\nTraceback ")
    lines = text.split("\n")
    first = len(lines)
    while first > max(len(lines) - 4, 1) and re.match(r"  (in|on|while) ", lines[first - 1]):
        first -= 1
    place = "\n".join(line.strip() for line in lines[first:])
    return _Error("\n".join(lines[:first]), place, traceback and f"Traceback {traceback}")


def _forecast_chart(verdict: Verdict, wanted: int | None) -> list[tuple[int, float]]:
    """Workers and seconds: for the run's own number, and for the usual core counts above it."""
    if not verdict.outlook(wanted):
        return []
    own = verdict.forecast.workers
    counts = sorted({own, wanted or own, *(1 << own.bit_length() + power for power in range(5))})
    return [(count, verdict.forecast.seconds(count)) for count in counts]


class _Encoder:
    """What the page's script draws, as compact JSON."""

    def __init__(self, verdicts: Sequence[Verdict]) -> None:
        self._verdicts = verdicts
        tasks = max(sum(len(verdict.measures.tasks) for verdict in verdicts), 1)
        samples = sum(len(worker["samples"]) for v in verdicts for worker in v.run.get("workers", ()))
        self._tick = max(verdict.measures.seconds for verdict in verdicts) / _TICKS
        self._texts: dict[str, int] = {"": 0}
        self._longest_text = 400 if tasks < 2000 else 80
        self._spills_each = max(_MOST_SPILLS // tasks, 1)
        self._phases_each = _MOST_PHASES // tasks
        self._sample_stride = 1 + samples // _MOST_SAMPLES
        self._numbers: dict[TaskMeasures, int] = {}

    def json(self) -> Markup:
        data = {
            "tick": self._tick,
            "end": _TICKS,
            "runs": list(map(self._run, self._verdicts)),
            "texts": [words.clipped(text, self._longest_text) for text in self._texts],
            "colours": PHASES,
            "otherColour": OTHER_PHASE,
        }
        # Without a "<", no text can end the script element that holds it.
        return Markup(json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c"))

    def _run(self, verdict: Verdict) -> dict[str, Any]:
        measures, culprit = verdict.measures, verdict.marked.culprit
        self._numbers = {task: number for number, task in enumerate(measures.tasks)}
        return {
            "end": self._time(measures.seconds),
            "tasks": [self._task(task, step.title) for step in measures.steps for task in step.tasks],
            "culprit": self._numbers[culprit] if culprit else None,
            "label": verdict.marked.label,
            "reducer": list(map(self._section, by_reducer(measures))),
            "worker": list(map(self._section, by_worker(measures))),
            "samples": {
                f"worker {worker['worker']}": [
                    (self._time(moment), cpu, rss)
                    for moment, cpu, rss in worker["samples"][:: self._sample_stride]
                ]
                for worker in verdict.run.get("workers", ())
            },
        }

    def _time(self, seconds: float) -> int:
        return round(seconds / self._tick)

    def _text(self, text: str) -> int:
        return self._texts.setdefault(text, len(self._texts))

    def _section(self, section: Section) -> dict[str, Any]:
        return {
            "title": section.title,
            "mean": section.mean_load,
            "lanes": [self._lane(lane, section) for lane in section.lanes],
        }

    def _lane(self, lane: Lane, section: Section) -> list[Any]:
        tracks = [[self._numbers[task] for task in track] for track in lane.tracks()]
        if (reducer := lane.reducer) is None:
            return [lane.label, tracks]
        figures = reducer.load, reducer.keys, self._time(reducer.work)
        return [lane.label, tracks, *figures, int(reducer is section.fullest)]

    def _task(self, task: TaskMeasures, step: str) -> list[Any]:
        """In the order in which data.js unpacks it."""
        record, spills = task.record, task.record.get("spills", [])
        error = words.first_line(record.get("error", ""), 400)
        slowest = "".join(f"{item['name']}, {words.duration(item['seconds'])}" for item in task.slowest[:1])
        return [
            *map(self._text, (step, task.kind, record["state"], record.get("input", ""), error, slowest)),
            *(task.index, record["attempt"], task.worker, record.get("taken_from"), record.get("local")),
            *map(self._time, (task.start, task.seconds, record["cpu"])),
            *(record["peak_rss"], record["keys"], record["records_in"], record["records_out"]),
            record["bytes_spilled"],
            self._phases(task),
            list(map(self._time, spills[:: 1 + len(spills) // (self._spills_each + 1)])),
        ]

    def _phases(self, task: TaskMeasures) -> list[int]:
        """Names and lengths in turn. If there are too many to tell apart, each name comes once."""
        lengths = [(phase["name"], max(phase["end"] - phase["start"], 0)) for phase in task.phases]
        if len(lengths) > self._phases_each:
            totals: dict[str, float] = {}
            for name, seconds in lengths:
                totals[name] = totals.get(name, 0) + seconds
            lengths = list(totals.items())
        return [value for name, seconds in lengths for value in (self._text(name), self._time(seconds))]
