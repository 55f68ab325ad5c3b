"""The tables that both the text report and the page show. One with no rows is left out of either."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from minimr.record import HotKey, RunRecord, StepRecord
from minimr.report.measures import handling
from minimr.report.verdict import Verdict
from minimr.report.words import clipped, duration, name_of, number, percent, times
from minimr.util.units import format_size

# How a cell is set: as a name, a number, users' code or data, or a remark.
_STYLES = {
    **dict.fromkeys(("step", "run", "line", "function", "name", "spent on", "reused"), "name"),
    **dict.fromkeys(("key", "source", "called for"), "code"),
    **dict.fromkeys(("most of it", "handling", "the rest ran because"), "remark"),
}


class Table(NamedTuple):
    """Each row maps headings to cells. The columns are in the first row's order, and an empty one is left out.

    >>> Table("Steps", [{"step": "parse", "reused": "", "wall time": "2 s"}]).columns
    {'step': 'name', 'wall time': 'number'}
    """

    title: str
    rows: Sequence[Mapping[str, str]]
    note: str = ""

    @property
    def columns(self) -> dict[str, str]:
        """By heading, the style."""
        headings = dict.fromkeys(heading for row in self.rows for heading in row)
        return {h: _STYLES.get(h, "number") for h in headings if any(row.get(h) for row in self.rows)}


def steps(verdict: Verdict) -> Table:
    """A fused step has its own share of the tasks that it ran in."""

    def time_of(step: int | None) -> dict[str, str]:
        spent = verdict.step_seconds(step)
        seconds, most = sum(spent.values()), max(spent, key=spent.__getitem__, default=None)
        return {
            "wall time": duration(seconds) if spent else "-",
            "share": percent(seconds, verdict.measures.seconds) if spent else "",
            "most of it": name_of(most.kind, most.name, most.role) if most else "",
        }

    rows = [
        {"step": clipped(step.name, 70), **_records_of(step.record), **time_of(step.number)}
        for step in verdict.measures.steps
    ]
    rows.append({"step": "outside the steps", **time_of(None)})
    return Table("Steps", rows)


def _records_of(step: StepRecord) -> dict[str, str]:
    taken, given = step.get("records_in"), step.get("records_out")
    if taken is None or given is None:
        return {"records in": "", "records out": "", "change": ""}
    change = "" if not taken or given == taken else f"{times(given / taken)}×"
    if given < taken:
        change = f"-{_share(taken - given, taken)}"
    return {"records in": number(taken), "records out": number(given), "change": change}


def _share(part: int, whole: int) -> str:
    """Only all of it is 100%."""
    return f"{1000 * part // whole / 10}%" if 0.99 * whole < part < whole else percent(part, whole)


def reuse(verdict: Verdict) -> Table:
    """Older records count tasks, which a step that was fused into another has none of."""
    reasons = {note["step"]: note for note in verdict.run.get("reuse", ())}
    rows = []
    for step in verdict.measures.steps:
        note = reasons.get(step.record["name"])
        parts = {
            part: _share(*records) for part, records in step.record.get("reused", {}).items() if records[1]
        }
        reused = ", ".join(f"{share} of its {clipped(part)}" for part, share in parts.items())
        if len(set(parts.values())) == 1:
            [reused] = set(parts.values())
        elif note and not parts:
            reused = f"{note['reused']:,} of {note['reused'] + note['run']:,} tasks"
        why = clipped(note["reason"], 200) if note and note["run"] else ""
        if reused:
            rows.append({"step": clipped(step.name, 70), "reused": reused, "the rest ran because": why})
    return Table(
        "Reused from earlier runs",
        rows,
        "" if verdict.succeeded else "These are shares of the finished work.",
    )


def shares(verdict: Verdict, most: int) -> Table:
    whole = verdict.measures.seconds
    shown = [(share.name, share.seconds) for share in verdict.shares[:most] if share.seconds >= 0.005 * whole]
    if (rest := whole - sum(seconds for _, seconds in shown)) >= 0.005 * whole:
        shown.append(("the rest", rest))
    rows = [{"spent on": name, "wall time": duration(s), "share": percent(s, whole)} for name, s in shown]
    return Table("Where the wall time went", rows)


def lines(verdict: Verdict) -> Table:
    rows = [
        {
            "line": f"{clipped(os.path.basename(line.file))}:{line.line}",
            "wall time": duration(line.seconds),
            "function": clipped(line.function),
            "source": clipped(line.source, 200),
        }
        for line in verdict.lines[:10]
    ]
    return Table("Your code, by line", rows)


def slowest(verdict: Verdict) -> Table:
    rows = [
        {
            "took": duration(item["seconds"]),
            "called for": f"{clipped(item['kind'])} {clipped(item['name'], 600)}",
        }
        for item in verdict.slowest[:5]
    ]
    return Table("Slowest calls", rows)


def hot_keys(verdicts: Sequence[Verdict]) -> Table:
    """A key that several runs have with as many records gets one row, which tells how each handled it."""
    rows: dict[tuple[str, str, int], dict[str, str]] = {}
    ways: dict[tuple[str, str, int], dict[str, list[str]]] = {}
    for verdict in verdicts:
        with_keys = [step for step in verdict.measures.steps if step.record["hot_keys"]]
        for step in with_keys:
            for hot in step.record["hot_keys"][:20]:
                same = step.name, hot["key"], hot["records"]
                rows[same] = {
                    "key": clipped(hot["key"], 200),
                    "records": number(hot["records"]),
                    "share": percent(hot["share"]) if "share" in hot else "",
                    "step": clipped(step.name, 70) if len(with_keys) > 1 else "",
                }
                way = _handled(hot, step.record, len(verdicts) == 1)
                ways.setdefault(same, {}).setdefault(way, []).append(verdict.label)
    for same, row in rows.items():
        told = (
            way if len(verdicts) == 1 else f"{way} ({' / '.join(runs)})" for way, runs in ways[same].items()
        )
        row["handling"] = "; ".join(told)
    return Table("Hot keys", list(rows.values()))


def _handled(hot: HotKey, step: StepRecord, names_reducer: bool) -> str:
    where = "".join(f" by reducer {index}" for index in hot.get("reducers", [])[:1] if names_reducer)
    return {
        "cut": f"cut into {hot['pieces']} pieces",
        "whole": f"kept whole{where}"
        + (", as a plain reducer needs" if step.get("reducer") == "plain" else ""),
        "combined": "combined in the maps, so little was shuffled",
        "copied": "copied to every worker",
    }.get(handling(hot), clipped(handling(hot)))


def counters(run: RunRecord, most: int) -> Table:
    every = list(run["counters"].items())
    rows = [{"name": clipped(name, 200), "value": number(value)} for name, value in every[:most]]
    return Table("Counters", rows, f"The run record has {len(every) - most:,} more." if every[most:] else "")


def runs(verdicts: Sequence[Verdict], workers: int | None = None) -> Table:
    rows = []
    for verdict in verdicts:
        run, main = verdict.run, verdict.measures.main
        standing = "resumed" if verdict.succeeded and verdict.is_resumed else clipped(run["state"])
        rows.append(
            {
                "run": verdict.label + ("" if standing == "succeeded" else f" ({standing})"),
                "wall time": duration(run["seconds"]),
                "workers busy": percent(verdict.measures.busy),
                "imbalance": f"{times(main.imbalance)}×" if main else "",
                "in time": f"{times(main.time_imbalance)}×" if main else "",
                "slowest reducer": duration(max(reducer.seconds for reducer in main.reducers))
                if main
                else "",
                "plan size": format_size(main.record["plan_bytes"]) if main else "",
            }
        )
        if workers and verdict.succeeded:
            rows[-1][f"forecast on {workers}"] = duration(verdict.forecast.seconds(workers))
    return Table("", rows)
