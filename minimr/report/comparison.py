"""Several runs beside each other."""

from collections.abc import Sequence

from minimr.report.model import Run
from minimr.report.verdict import Verdict, judge
from minimr.report.words import clipped, duration, percent, times
from minimr.units import format_size

COLUMNS = ("run", "wall time", "workers busy", "imbalance", "slowest reducer", "plan size")


def judge_all(runs: Sequence[Run], paths: Sequence[str] = ()) -> list[Verdict]:
    """Labels the runs by the first thing that tells them all apart."""
    verdicts = [judge(run) for run in runs]
    partitioners = [
        ", ".join(dict.fromkeys(s.partitioner for s in run.steps if s.partitioner)) for run in runs
    ]
    names = [run.name for run in runs]
    numbered = [f"{number}: {name}" for number, name in enumerate(names, 1)]
    for choice in (names, partitioners, paths, numbered):
        labels = [clipped(label) for label in choice]
        if len(set(labels) - {""}) == len(runs):
            for verdict, label in zip(verdicts, labels):
                verdict.label = label
            break
    return verdicts


def conclusion(verdicts: Sequence[Verdict]) -> tuple[str, str]:
    """A headline, and the sentences under it."""
    finished = sorted((v for v in verdicts if v.run.state == "succeeded"), key=lambda v: v.run.seconds)
    failures = " ".join(f"{v.label} did not finish." for v in verdicts if v.run.state != "succeeded")
    if len(finished) < 2:
        return f"{len(finished)} of {len(verdicts)} runs finished.", failures
    first, last = finished[0], finished[-1]
    quick, slow = duration(first.run.seconds), duration(last.run.seconds)
    speed = f"{first.label} was fastest, at {quick}; {last.label} took {slow}."
    if last.run.seconds <= 1.05 * first.run.seconds:
        speed = f"The runs took about the same time, {quick} to {slow}."
    loads = sorted((v.measures.imbalance, v.label) for v in finished if v.measures.imbalance)
    if not loads or loads[-1][0] < 1.1 * loads[0][0]:
        return speed, failures
    (least, even), (most, uneven) = loads[0], loads[-1]
    loaded = f"{times(most)} times the mean load under {uneven}, and {times(least)} under {even}"
    return f"The fullest reducer had {loaded}.", f"{speed} {failures}".strip()


def row_of(verdict: Verdict) -> list[str]:
    """The run's cells under `COLUMNS`."""
    measures, main = verdict.measures, verdict.measures.main
    ending = "" if verdict.run.state == "succeeded" else f" ({clipped(verdict.run.state)})"
    cells = [verdict.label + ending, duration(verdict.run.seconds), percent(measures.busy)]
    if not main or not main.imbalance:
        return [*cells, "-", "-", "-"]
    slowest = max(reducer.seconds for reducer in main.reducers)
    return [*cells, f"{times(main.imbalance)}×", duration(slowest), format_size(main.step.plan_bytes)]
