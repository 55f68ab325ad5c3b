"""What a run comes to, with the one change most likely to help; and what several come to, side by side."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from minimr.record import RunRecord, SlowItem
from minimr.report.accounting import Account
from minimr.report.advice import against_losses
from minimr.report.diagnosis import FEW_RECORDS, SKEWED, Cause, Diagnosis
from minimr.report.forecast import Forecast
from minimr.report.measures import Measures, StepMeasures, TaskMeasures, TimeUse, summed
from minimr.report.words import clipped, counted, duration, first_line, name_of, percent, times, uncapital

_SKEW = ("hot key", "uneven plan")


class Figure(NamedTuple):
    name: str
    value: str
    note: str


class Share(NamedTuple):
    activity: TimeUse
    name: str
    seconds: float


class Verdict:
    """A run with all that reports say about it. `finding` is the headline, and `also` what else to know."""

    def __init__(self, run: RunRecord) -> None:
        self.run = run
        self.name = self.label = clipped(run.get("name", "job"))  # The label tells it from others beside it.
        self.succeeded = run["state"] == "succeeded"
        self.is_resumed = any(note["reused"] for note in run.get("reuse", ()))
        self.page = ""  # A link to the run's own report, for a comparison.
        self.measures = measures = Measures(run)
        self.account = Account(measures)
        self.lines = self.account.lines
        self.causes = list(map(self._placed, Diagnosis(self.account).causes)) if self.succeeded else []
        self.is_brief = self.succeeded and not any(map(_is_worth_tuning, self.causes))
        if self.is_brief:
            self.finding = _brief(measures)
        else:
            self.finding = self.causes[0] if self.succeeded else _failure(measures)
        others = [cause for cause in self.causes if cause is not self.finding]
        large = [c for c in others[:1] if c.seconds >= 0.2 * measures.seconds and _is_worth_tuning(c)]
        # Skew and lost workers are worth knowing of even while they are cheap.
        self.also = large + [c for c in others if c.kind in (*_SKEW, "retries") and c not in large][:2]
        self.marked = next((cause for cause in (self.finding, *self.also) if cause.culprit), self.finding)

    def _placed(self, cause: Cause) -> Cause:
        if cause.step is None or len(self.measures.steps) == 1:
            return cause
        title = self.measures.steps[cause.step].title
        return cause._replace(headline=f"In {title}, {uncapital(cause.headline)}")

    @cached_property
    def forecast(self) -> Forecast:
        return Forecast(self.account)

    def outlook(self, workers: int | None = None) -> list[str]:
        """The forecast and what it assumes, if there is one to give. By default it is for a far larger machine."""
        if not self.succeeded or (self.is_brief and not workers):
            return []
        usual = 1 << (4 * self.forecast.workers - 1).bit_length()  # A power of two, as core counts are.
        rest = " It covers only the work that was not reused." if self.is_resumed else ""
        return [self.forecast.sentence(workers or usual), self.forecast.assumptions + rest]

    @property
    def figures(self) -> list[Figure]:
        measures, main, key = self.measures, self.measures.main, self.measures.heaviest
        figures = [
            Figure("wall time", duration(self.run["seconds"]), counted(len(measures.tasks), "task")),
            Figure("workers busy", percent(measures.busy), counted(len(measures.workers), "worker")),
        ]
        if not measures.tasks:
            return figures[:1]
        # A handful of records is always uneven, which says nothing.
        if not main or not main.fullest or (self.is_brief and main.records < FEW_RECORDS):
            return figures
        slowest = max(main.reducers, key=lambda reducer: reducer.work)
        figures += [
            Figure(
                "imbalance",
                f"{times(main.imbalance)}×",
                f"in records; reducer {main.fullest.index} is fullest",
            ),
            Figure("in time", f"{times(main.time_imbalance)}×", f"reducer {slowest.index} worked longest"),
        ]
        if key:
            figures.append(Figure("heaviest key", duration(key.seconds), clipped(key.hot["key"], 24)))
        return figures

    @property
    def balance(self) -> str:
        """What the engine did to keep the workers evenly busy."""
        measures, sentences = self.measures, []
        main = measures.main
        if main and len(main.reducers) > 1 and max(main.imbalance, main.time_imbalance) < SKEWED:
            sentences.append("The reducers were evenly loaded.")
        if cut := measures.cut_key:
            sentences.append(f"The hot key {clipped(cut['key'])} was cut into {cut['pieces']} pieces.")
        if any(step.get("strategy") == "broadcast" for step in self.run["steps"]):
            sentences.append("A join copied its small side, and so needed no reducers.")
        if takeovers := sum(task.succeeded for task in measures.tasks if task.record.get("takeover")):
            sentences.append(f"Idle workers helped busy ones in {counted(takeovers, 'takeover')}.")
        return " ".join(sentences) if self.succeeded else ""

    @property
    def shares(self) -> list[Share]:
        """The whole wall time, the largest share first."""
        merged = summed(
            (activity if activity.kind == "function" else activity._replace(step=None), seconds)
            for activity, seconds in self.account.shares.items()
        )
        names = {found: name_of(found.kind, found.name, found.role) for found in merged}
        uses = Counter(names.values())
        for found, name in names.items():
            step = None if found.step is None else self.measures.steps[found.step]
            if step and found.name == "<lambda>" and "place" in step.record:
                names[found] += f" at {clipped(step.record['place'])}"
            elif step and uses[name] > 1:
                names[found] += f" of {step.title}"
        shares = [Share(found, names[found], seconds) for found, seconds in merged.items()]
        return sorted(shares, key=lambda share: -share.seconds)

    @property
    def slowest(self) -> list[SlowItem]:
        items = (item for task in self.measures.tasks if task.succeeded for item in task.slowest)
        return sorted(items, key=lambda item: -item["seconds"])

    def step_seconds(self, step: int | None) -> dict[TimeUse, float]:
        return {found: seconds for found, seconds in self.account.shares.items() if found.step == step}


def _is_worth_tuning(cause: Cause) -> bool:
    return cause.seconds >= (1 if cause.kind == "start-up" else 0.15)


def _brief(run: Measures) -> Cause:
    if not run.tasks and run.run.get("reuse"):
        return Cause("brief", "", 0, "All the work was reused from an earlier run.")
    return Cause("brief", "", 0, "The run was too short to need tuning.")


def _failure(run: Measures) -> Cause:
    stopped = "failed" if run.run["state"] == "failed" else "was stopped"
    # An attempt that was made again is not what ended the job.
    latest = {(task.step, task.kind, task.index, task.record.get("takeover")): task for task in run.tasks}
    broken = [task for task in latest.values() if task.record["state"] in ("failed", "lost", "timed out")]
    done = f"{counted(sum(task.succeeded for task in run.tasks), 'task')} had finished"
    detail = f"It ended after {duration(run.run['seconds'])}, when {done}. No output was published."
    advice = (
        f"Mend what the error names, and {'resume the job' if 'resume' in run.run else 'run the job again'}."
    )
    task = max(broken, key=lambda task: task.end, default=None)
    step = _failed_step(run, task)
    number = step.number if step else None
    where = f" in {step.title}" if step and len(run.steps) > 1 else f" in {task.title}" if task else ""
    if not task:
        return Cause("failure", "", 0, f"The job {stopped}{where}.", detail, advice, number)
    state = task.record["state"]
    return Cause(
        "failure",
        task.title,
        0,
        f"The job {stopped}{where}.",
        detail,
        f"{advice} With `workers: 0`, a debugger can stop in the function."
        if state == "failed"
        else against_losses(state),
        number,
        task,
        f"{state}: {first_line(task.record.get('error') or task.title, 70)}",
    )


def _failed_step(run: Measures, task: TaskMeasures | None) -> StepMeasures | None:
    """Several steps can be fused into a task, and the error says which one raised."""
    message = run.run.get("error", "").partition("\n\nTraceback ")[0]
    place = message.rpartition("\n  in the step ")[2]
    named = (step for step in run.steps if place.startswith(repr(step.record["name"])))
    return next(named, run.steps[task.step] if task else None)


def judge_all(
    runs: Sequence[RunRecord], labels: Sequence[str] = (), paths: Sequence[str] = ()
) -> list[Verdict]:
    """Labels the runs by the first thing that tells them all apart."""
    verdicts = list(map(Verdict, runs))
    partitioners = [
        ", ".join(dict.fromkeys(filter(None, (s["partitioner"] for s in r["steps"])))) for r in runs
    ]
    names = [verdict.name for verdict in verdicts]
    numbered = [f"{number}: {name}" for number, name in enumerate(names, 1)]
    for choice in (labels, names, partitioners, paths, numbered):
        if len(set(map(clipped, choice)) - {""}) == len(runs):
            for verdict, label in zip(verdicts, choice):
                verdict.label = clipped(label)
            break
    return verdicts


def conclusion(verdicts: Sequence[Verdict]) -> tuple[str, str]:
    """A headline for several runs, and the sentences under it."""
    finished = sorted((v for v in verdicts if v.succeeded), key=lambda v: v.run["seconds"])
    failures = " ".join(f"{v.label} did not finish." for v in verdicts if not v.succeeded)
    if len(finished) < 2:
        return f"{len(finished)} of {len(verdicts)} runs finished.", failures
    first, last = finished[0], finished[-1]
    quick, slow = duration(first.run["seconds"]), duration(last.run["seconds"])
    speed = f"{first.label} was fastest, at {quick}; {last.label} took {slow}."
    if last.run["seconds"] <= 1.05 * first.run["seconds"]:
        speed = f"The runs took about the same time, {quick} to {slow}."
    loads = sorted((v.measures.main.imbalance, v.label) for v in finished if v.measures.main)
    if not loads or loads[-1][0] < 1.1 * loads[0][0]:
        return speed, failures
    (least, even), (most, uneven) = loads[0], loads[-1]
    loaded = f"{times(most)} times the mean load under {uneven}, and {times(least)} under {even}"
    return f"The fullest reducer had {loaded}.", f"{speed} {failures}".strip()
