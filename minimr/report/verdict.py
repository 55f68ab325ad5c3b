"""What a run comes to, in plain words, with the one change most likely to help."""

from msgspec import Struct

from minimr.report.findings import FEW_RECORDS, SKEWED, Finding, against_losses, findings, matters
from minimr.report.measures import Measures, elapsed, total_seconds
from minimr.report.model import Run
from minimr.report.words import clipped, counted, duration, percent, times, uncapital

_BRIEF_SECONDS = 0.25
_AGAINST_IDLING = {
    "scan": "Split the input into several files, which are scanned in parallel.",
    "map": "Give the maps smaller pieces, with a lower `split_size` or more files.",
    "plan": "",
    "combine": "Raise `reducers`, so that hot keys are combined in more pieces.",
    "reduce": "Raise `reducers`, so that the work comes in smaller pieces.",
    "sort": "Raise `reducers`, or set a `limit` if only the first records matter.",
    "limit": "",
}


class Figure(Struct):
    name: str
    value: str
    note: str


class Verdict(Struct):
    """A run with all that reports say about it."""

    run: Run
    measures: Measures
    finding: Finding
    label: str  # Tells the run from the others in a comparison.

    @property
    def figures(self) -> list[Figure]:
        measures, floor = self.measures, self.measures.floor
        figures = [
            Figure("wall time", duration(self.run.seconds), counted(len(measures.tasks), "task")),
            Figure("workers busy", percent(measures.busy), counted(len(measures.workers), "worker")),
        ]
        # A handful of records is always uneven, which says nothing.
        if self.finding.cause == "brief" and not (measures.main and measures.main.records >= FEW_RECORDS):
            return figures
        if measures.imbalance:
            figures.append(
                Figure("imbalance", f"{times(measures.imbalance)}×", "fullest reducer over the mean")
            )
        if floor:
            note = f"heaviest uncut key: {clipped(floor.hot.key, 24)}"
            figures.append(Figure("floor", duration(floor.seconds), note))
        return figures


def judge(run: Run) -> Verdict:
    measures = Measures(run)
    finding = _main_finding(measures) if run.state == "succeeded" else _failure(measures)
    return Verdict(run, measures, finding, clipped(run.name))


def _main_finding(run: Measures) -> Finding:
    found = list(findings(run))
    if not found:
        return _untroubled(run)
    # Skew, spills and lost workers are worth knowing of even while they are cheap.
    main, *others = sorted(found, key=lambda finding: -finding.saving if matters(finding.saving, run) else 0)
    if others:
        main.detail += f" Also, {uncapital(others[0].headline)}"
    return main


def _failure(run: Measures) -> Finding:
    stopped = "failed" if run.run.state == "failed" else "was stopped"
    # An attempt that was made again is not what ended the job.
    latest = {
        (number, task.kind, task.index, task.takeover): (task, step)
        for number, step in enumerate(run.run.steps)
        for task in step.tasks
    }
    broken = [pair for pair in latest.values() if pair[0].state in ("failed", "lost", "timed out")]
    done = f"{counted(sum(task.succeeded for task in run.tasks), 'task')} had finished"
    detail = f"It ended after {duration(run.run.seconds)}, when {done}. No output was published."
    advice = "Mend what the error names, and run the job again."
    if not broken:
        return Finding("failure", f"The job {stopped}.", detail, advice)
    task, step = max(broken, key=lambda pair: pair[0].end)
    cause = task.error.partition("\n")[0] or task.title
    return Finding(
        "failure",
        f"The job {stopped} in {task.title} of the step {clipped(step.name)}.",
        detail,
        f"{advice} With `workers: 0`, a debugger can stop in the function."
        if task.state == "failed"
        else against_losses(task),
        culprit=task,
        label=f"{task.state}: {clipped(cause, 70)}",
    )


def _untroubled(run: Measures) -> Finding:
    working, balance = elapsed(run.tasks), _balance(run)
    if working < _BRIEF_SECONDS:
        detail = f"Tasks ran for {duration(working)} of its {duration(run.run.seconds)}."
        return Finding("brief", "The run was too short to need tuning.", f"{detail} {balance}".strip(), "")
    if working < run.seconds / 2:
        return Finding(
            "overhead",
            "Most of the time went outside the tasks.",
            f"Tasks ran for {duration(working)}. The rest went on starting workers, loading the job's code "
            f"and publishing. {balance}".strip(),
            "For many short jobs, keep the workers warm in one `minimr.Engine`.",
        )
    idle = {kind: run.unused([task for task in run.tasks if task.kind == kind]) for kind in _AGAINST_IDLING}
    kind = max(idle, key=idle.__getitem__)
    if matters(idle[kind] / 2, run):
        detail = f"Evenly shared, they would have ended {duration(idle[kind])} sooner. {balance}".strip()
        return Finding("idle", f"Workers stood idle during the {kind} tasks.", detail, _AGAINST_IDLING[kind])
    cpu = sum(task.cpu for task in run.tasks)
    mapping = total_seconds([task for task in run.tasks if task.kind == "map"])
    busy = f"The workers were busy {percent(run.busy)} of the time."
    if cpu < 0.4 * run.task_seconds:
        return Finding(
            "waiting",
            "No task held up the rest, but the tasks mostly waited.",
            f"They were on a core for {percent(cpu, run.task_seconds)} of their time. {balance}".strip(),
            "Raise `workers` if the functions wait for a network or disk; not if they waited for a free core.",
        )
    if mapping > 0.7 * run.task_seconds:
        return Finding(
            "maps",
            f"No task held up the rest, and the maps were {percent(mapping, run.task_seconds)} of the work.",
            f"{busy} {balance}".strip(),
            "Make the maps do less for each record, or give the job more cores.",
        )
    even = run.busy >= 0.6 and (run.imbalance or 1) < SKEWED
    headline = "The work was evenly shared." if even else "No task held up the rest."
    if even and run.cut_key:
        headline = f"The work was evenly shared, although the key {clipped(run.cut_key.key)} is hot."
    return Finding("balanced", headline, f"{busy} {balance}".strip(), "")


def _balance(run: Measures) -> str:
    """What is worth saying of the reducers of a run that lost no time to them."""
    sentences = []
    if run.main and run.imbalance and len(run.main.reducers) > 1 and run.imbalance < SKEWED:
        sentences.append(f"The fullest reducer had {times(run.imbalance)} times the mean load.")
    if cut := run.cut_key:
        sentences.append(f"The hot key {clipped(cut.key)} was cut into {cut.pieces} pieces.")
    if any(step.strategy == "broadcast" for step in run.run.steps):
        sentences.append("A join copied its small side, and so needed no reducers.")
    if takeovers := sum(task.succeeded for task in run.tasks if task.takeover):
        sentences.append(f"Idle workers evened out the rest in {counted(takeovers, 'takeover')}.")
    return " ".join(sentences)
