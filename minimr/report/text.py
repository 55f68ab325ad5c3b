"""Reports for a terminal."""

import os
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import TextIO

from minimr.io.read.run_records import own_sidecars, sidecars_of
from minimr.record import BAD_RECORDS_NAME, RECORD_NAME, REPORT_NAME, SIDECARS, BadRecordNote, RunRecord
from minimr.report import tables
from minimr.report.timeline import Lane, by_reducer, folded
from minimr.report.verdict import Verdict, conclusion
from minimr.report.words import clipped, counted, duration, percent
from minimr.util.terminal import inert, table

_SUMMARY_REDUCERS = 32
_SUMMARY_COUNTERS = 20
_REPORT_REDUCERS = 2000
_PLAIN = str.maketrans({"█": "#", "▒": "=", "·": ".", "×": "x", "…": "~"})


def summary(verdict: Verdict, width: int = 100) -> str:
    """What `minimr run` ends with."""
    return _joined(
        _verdict(verdict, width),
        _table(tables.steps(verdict)) if len(verdict.run["steps"]) > 1 else (),
        _table(tables.reuse(verdict)),
        () if verdict.is_brief else _table(tables.shares(verdict, 4)),
        _timeline(verdict, verdict.measures.seconds, width, _SUMMARY_REDUCERS),
        _table(tables.counters(verdict.run, _SUMMARY_COUNTERS)),
        _bad_records(verdict),
        _places(verdict.run),
    )


def text(verdicts: Sequence[Verdict], width: int = 100, workers: int | None = None) -> str:
    hot_keys = _table(tables.hot_keys(verdicts))
    if len(verdicts) > 1:
        return _joined(_timelines(verdicts, width), hot_keys, [""], _runs(verdicts, width, workers)).lstrip()
    verdict, run = verdicts[0], verdicts[0].run
    return _joined(
        _verdict(verdict, width),
        _titled("Forecast", _wrapped(" ".join(verdict.outlook(workers)), width - 2)),
        _table(tables.steps(verdict)),
        _table(tables.reuse(verdict)),
        _table(tables.shares(verdict, 20)),
        _table(tables.lines(verdict)),
        _table(tables.slowest(verdict)),
        _timeline(verdict, verdict.measures.seconds, width, _REPORT_REDUCERS),
        hot_keys,
        _table(tables.counters(run, len(run["counters"]))),
        _bad_records(verdict),
    )


def table_of_runs(verdicts: Sequence[Verdict], width: int = 100) -> str:
    return _joined(_runs(verdicts, width, None))


def show(report: str, stream: TextIO) -> None:
    """Also on a stream that does not know block characters."""
    if not (stream.encoding or "utf").lower().startswith("utf"):
        report = report.translate(_PLAIN).encode("ascii", "backslashreplace").decode()
    stream.write(report)


def _joined(*parts: Iterable[str]) -> str:
    return "".join(inert(line).rstrip() + "\n" for part in parts for line in part)


def _wrapped(paragraph: str, width: int) -> list[str]:
    return textwrap.wrap(paragraph, max(width, 20), break_long_words=False, break_on_hyphens=False)


def _titled(title: str, lines: Sequence[str]) -> list[str]:
    return ["", title, *(f"  {line}" for line in lines)] if lines else []


def _table(shown: tables.Table) -> list[str]:
    styles = shown.columns
    most = {heading: 80 if style == "code" else 300 for heading, style in styles.items()}
    rows = [[clipped(row.get(heading, ""), most[heading]) for heading in styles] for row in shown.rows]
    aligned = "".join(">" if style == "number" else "<" for style in styles.values())
    lines = [*table([list(styles), *rows], aligned), *filter(None, [shown.note])] if rows else []
    return _titled(shown.title, lines) if shown.title else lines


def _timelines(verdicts: Sequence[Verdict], width: int) -> Iterator[str]:
    seconds = max(verdict.measures.seconds for verdict in verdicts)
    for verdict in verdicts:
        yield from ["", *_wrapped(f"{verdict.label}: {verdict.finding.headline}", width)]
        yield from list(_timeline(verdict, seconds, width, _SUMMARY_REDUCERS))[1:]


def _runs(verdicts: Sequence[Verdict], width: int, workers: int | None) -> Iterator[str]:
    yield from _table(tables.runs(verdicts, workers))
    if len(verdicts) > 1:
        yield from ["", *_wrapped(" ".join(conclusion(verdicts)), width)]


def _verdict(verdict: Verdict, width: int) -> Iterator[str]:
    run, measures, finding = verdict.run, verdict.measures, verdict.finding
    figures = "".join(f", {figure.name} {figure.value}" for figure in verdict.figures[2:4])
    busy = (
        f": {counted(len(measures.workers), 'worker')} {percent(measures.busy)} busy"
        if measures.tasks
        else ""
    )
    skipped = f", {counted(run['bad_records'], 'record')} skipped" if run.get("bad_records") else ""
    state = ("resumed and " if verdict.is_resumed else "") + clipped(run["state"])
    yield f"{verdict.label} {state} in {duration(run['seconds'])}{skipped}{busy}{figures}"
    for paragraph in (finding.headline, finding.detail, verdict.balance):
        yield from _wrapped(paragraph, width)
    yield from (f"  {line}" for line in run["error"].split("\n")) if "error" in run else ()
    if finding.advice:
        yield from _wrapped(f"Try: {finding.advice}", width)
    if "resume" in run:
        yield run["resume"]
    for cause in verdict.also:
        yield from _wrapped(f"Also: {cause.headline} {cause.detail if cause.culprit else ''}", width)


def _timeline(verdict: Verdict, seconds: float, width: int, most: int) -> Iterator[str]:
    culprit = verdict.marked.culprit
    sections = [(s, folded(s, most, culprit)) for s in by_reducer(verdict.measures, each_worker=False)]
    indent = max((len(lane.label) for _, lanes in sections for lane in lanes), default=0)
    cells = max(min(width - indent - 40, 60), 16)
    for section, lanes in sections:
        yield from ("", *_wrapped(section.title, width))
        for lane in lanes:
            fullest = " fullest" if lane.reducer and lane.reducer is section.fullest else ""
            yield f"  {lane.label:<{indent}} {_bar(lane, seconds, cells)} {_remark(lane)}{fullest}"
            if culprit in lane.tasks:
                yield f"  {'':<{indent}} ^ {verdict.marked.label}"
    if sections:
        yield f"  {'':<{indent}} 0{duration(seconds):>{cells - 1}}"


def _bar(lane: Lane, seconds: float, cells: int) -> str:
    bar = ["·"] * cells
    # Unfinished attempts come last, so that their retries do not hide them.
    for task in sorted(lane.tasks, key=lambda task: not task.succeeded):
        first = max(min(round(task.start / seconds * cells), cells - 1), 0)
        last = max(min(round(task.end / seconds * cells), cells), first + 1)
        bar[first:last] = ("×" if not task.succeeded else "█" if lane.reducer else "▒") * (last - first)
    return "".join(bar)


def _remark(lane: Lane) -> str:
    reducer = lane.reducer
    if reducer is None:
        return f"{counted(len(lane.tasks), 'task'):>10}"
    if not reducer.done:
        return "unfinished"
    shared = len(lane.tasks) > len(reducer.attempts)
    records = counted(reducer.records_in, "record")
    return f"{duration(reducer.seconds):>10} {records:>17}{' at most' if shared else ''}"


def _bad_records(verdict: Verdict) -> Iterator[str]:
    run = verdict.run
    if run.get("bad_records"):
        yield from ("", f"Skipped {counted(run['bad_records'], 'bad record')}")
        for note in run.get("bad_record_samples", [])[:3]:
            cause = clipped(note["cause"].partition("\n")[0], 120)
            yield f"  {place_of(note, verdict)}: {cause}"


def place_of(note: BadRecordNote, verdict: Verdict) -> str:
    """Where a bad record came from, and which step failed on it."""
    names = {step.record["name"]: step.name for step in verdict.measures.steps}
    place = [
        clipped(note["file"], 80),
        f"line {note['line']}" if note["line"] else "",
        f"step {clipped(names.get(note['step'], note['step']), 70)}" if "step" in note else "",
    ]
    return ", ".join(filter(None, place))


def places_of(run: RunRecord) -> dict[str, str]:
    """The paths of the report and of the bad records, if the run has kept them."""
    if "report" in run:
        beside = os.path.join(os.path.dirname(run["report"]), BAD_RECORDS_NAME)
        return {REPORT_NAME: run["report"], BAD_RECORDS_NAME: beside}
    if "output" not in run:
        return {}
    path = run["output"]["path"]
    one_file = not os.path.isdir(path)
    path = path if one_file else os.path.realpath(path)
    if os.path.isfile(os.path.join(path, RECORD_NAME)):  # Earlier releases kept them in the folder.
        return {name: os.path.join(path, name) for name in SIDECARS}
    return own_sidecars(path, one_file) or sidecars_of(path, one_file)[0]


def _places(run: RunRecord) -> Iterator[str]:
    if output := run.get("output"):
        yield from ("", f"Output: {clipped(output['path'], 4096)} ({counted(output['records'], 'record')})")
    if places := places_of(run):
        yield f"Report: {clipped(places[REPORT_NAME], 4096)}"
        if run.get("bad_records"):
            yield f"Bad records: {clipped(places[BAD_RECORDS_NAME], 4096)}"
