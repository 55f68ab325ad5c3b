"""What may have slowed a run. Each check gives a finding, with the time that mending it could save."""

from collections.abc import Iterator

from msgspec import Struct

from minimr.report.measures import Floor, Measures, Reducer, StepMeasures, elapsed, total_seconds
from minimr.report.model import Step, Task
from minimr.report.words import capital, clipped, counted, duration, percent, times, uncapital
from minimr.units import format_size

SKEWED = 1.5
# Under this many records, chance alone makes reducers uneven.
FEW_RECORDS = 1000


class Finding(Struct):
    cause: str
    headline: str
    detail: str
    advice: str
    saving: float = 0
    culprit: Task | None = None
    label: str = ""  # Written on the timeline, at the culprit.


def matters(seconds: float, run: Measures) -> bool:
    return seconds >= max(0.1 * run.seconds, 0.1)


def findings(run: Measures) -> Iterator[Finding]:
    for step in run.steps:
        # These explain the same wait, so only one is told. Of equal savings, the first wins.
        rivals = (_skew(step, run), _too_few_reducers(step, run), _slow_reducer(step, run))
        reducers = max(filter(None, rivals), key=lambda finding: finding.saving, default=None)
        plan = _slow_plan(step, run)
        if reducers and plan and "partitioner: auto" in reducers.advice:
            # One change mends both.
            reducers.saving += plan.saving
            reducers.detail += f" {plan.headline}"
            plan = None
        for finding in filter(None, (reducers, _slow_map(step, run), plan)):
            if len(run.steps) > 1:
                where = f"In the step {clipped(step.step.name)}"
                finding.headline = f"{where}, {uncapital(finding.headline)}"
            yield finding
    yield from filter(None, (_spills(run), _retries(run)))


def _longest(tasks: list[Task]) -> Task:
    return max(tasks, key=lambda task: task.seconds)


def _skew(step: StepMeasures, run: Measures) -> Finding | None:
    if not step.imbalance:
        return None
    fullest = max(step.reducers, key=lambda reducer: reducer.load)
    unused = run.unused(step.reduces)
    costly = matters(unused, run)
    floor = max(step.floors, key=lambda floor: floor.load, default=None)
    # With a single reducer nothing looks uneven, yet one key can still be most of the work.
    dominant = floor and costly and floor.seconds > 0.6 * elapsed(step.reduces)
    if not dominant and (step.imbalance < SKEWED or (fullest.load < FEW_RECORDS and not costly)):
        return None
    if floor and (dominant or floor.load >= step.mean_load):
        finding = _hot_key(step, floor)
    elif step.step.partitioner != "auto":
        finding = _pile_up(step, fullest)
    else:
        return None
    if costly and finding.culprit is _longest(step.reduces):
        finding.detail += f" Evenly shared, the reducers' work would have ended {duration(unused)} sooner."
        finding.saving = unused
    elif not costly:
        finding.detail += (
            f" On {counted(len(run.workers), 'worker')} that cost little ({duration(unused)} of waiting); "
            "it costs more with more workers or data."
        )
    return finding


def _standing(step: StepMeasures, reducer: Reducer) -> str:
    if all(reducer.seconds >= other.seconds for other in step.reducers):
        return "slowest"
    return "fullest" if all(reducer.load >= other.load for other in step.reducers) else "overloaded"


def _load_of(step: StepMeasures, reducer: Reducer) -> str:
    mean = total_seconds(step.reduces) / len(step.reducers)
    if len(step.reducers) == 1:
        return f"The only reducer took {duration(reducer.seconds)}."
    return (
        f"Reducer {reducer.index} had {times(reducer.load / step.mean_load)} times the mean load, "
        f"and took {duration(reducer.seconds)} against a mean of {duration(mean)}."
    )


def _hot_key(step: StepMeasures, floor: Floor) -> Finding:
    reducer = next(reducer for reducer in step.reducers if reducer.index == floor.task.index)
    key, standing = clipped(floor.hot.key), _standing(step, reducer)
    holds = f"holds {percent(floor.hot.records, step.records)} of the records"
    if floor.share > floor.hot.records / floor.task.records_in:
        holds = "matches many rows on both sides"
    keeper = "A plain reducer" if step.step.reducer == "plain" else "The plan"
    return Finding(
        "hot key",
        f"Reducer {reducer.index} was {standing} because the key {key} {holds}.",
        f"{_load_of(step, reducer)} {keeper} kept that key whole, "
        f"which set a floor of about {duration(floor.seconds)}.",
        _to_cut_a_key(step.step),
        culprit=floor.task,
        label=f"{standing}: key {clipped(floor.hot.key, 24)} {holds}",
    )


def _to_cut_a_key(step: Step) -> str:
    auto = step.partitioner == "auto"
    if step.reducer == "plain":
        return (
            "Add a combiner (`combine`) or use a built-in reducer such as `sum`, so that the key's records "
            f"are folded in parallel.{'' if auto else ' With that, use `partitioner: auto`.'}"
        )
    if auto:
        return "Filter that key out early if you do not need it, or raise `reducers` so that `auto` cuts it."
    if step.join or step.reducer:
        return "Use `partitioner: auto`, which cuts a hot key into pieces for several reducers."
    return "Use `partitioner: auto`, which cuts a hot key in a join, or under a combiner or built-in reducer."


def _pile_up(step: StepMeasures, fullest: Reducer) -> Finding:
    standing, ratio = _standing(step, fullest), times(fullest.load / step.mean_load)
    own = [floor.hot for floor in step.floors if floor.task.index == fullest.index]
    heaviest = (
        f" Its heaviest key is {clipped(own[0].key)}, with {counted(own[0].records, 'record')}."
        if own
        else ""
    )
    return Finding(
        "uneven plan",
        f"Reducer {fullest.index} was {standing} because the plan gave it too many records.",
        _load_of(step, fullest) + heaviest,
        "Use `partitioner: auto`, which plans from the work that the maps really produced.",
        culprit=_longest(fullest.done),
        label=f"{standing}: {ratio} times the mean load"
        + (f", key {clipped(own[0].key, 24)}" if own else ""),
    )


def _too_few_reducers(step: StepMeasures, run: Measures) -> Finding | None:
    workers, unused = len(run.workers), run.unused(step.reduces)
    keys = sum(reducer.keys for reducer in step.reducers)
    if len(step.reduces) >= workers or keys <= len(step.reducers) or not matters(unused, run):
        return None
    return Finding(
        "too few reducers",
        f"Workers stood idle: {workers} of them had {counted(len(step.reducers), 'reducer')} to run.",
        f"Reducing took {duration(elapsed(step.reduces))}; all workers together could save {duration(unused)}.",
        f"Raise `reducers` to {workers} or more, or leave it unset.",
        unused,
    )


def _slow_reducer(step: StepMeasures, run: Measures) -> Finding | None:
    unused = run.unused(step.reduces)
    if not matters(unused, run):
        return None
    task = _longest(step.reduces)
    reducer = next(reducer for reducer in step.reducers if reducer.index == task.index)
    if task.seconds < SKEWED * total_seconds(step.reduces) / len(step.reduces) or not step.mean_load:
        return None
    advice = "Use `partitioner: auto`, under which idle workers take over the rest of a slow reducer's keys."
    if step.step.partitioner == "auto":
        advice = (
            "Find the slow key and speed up the function on it: idle workers cannot take over part of a call."
        )
    return Finding(
        "slow keys",
        f"Reducer {task.index} was slowest because its keys took longer than others.",
        f"{_load_of(step, reducer)} Waiting for it cost {duration(unused)}.",
        advice,
        unused,
        task,
        f"slowest: {duration(task.seconds)} for {counted(task.keys, 'key')}",
    )


def _slow_map(step: StepMeasures, run: Measures) -> Finding | None:
    maps = step.done("map")
    unused = run.unused(maps)
    if not matters(unused, run):
        return None
    task = _longest(maps)
    # Workers that were still starting also leave time unused, which is no map's fault.
    waited = min(unused, task.seconds - total_seconds(maps) / max(len(maps), len(run.workers)))
    if not matters(waited, run):
        return None
    source = f" ({clipped(task.input, 70)})" if task.input else ""
    return Finding(
        "slow map",
        f"{capital(task.title)} kept the other workers waiting.",
        f"It took {duration(task.seconds)} for {counted(task.records_in, 'record')}{source}, "
        f"and the waiting cost about {duration(waited)}.",
        "Give the maps smaller pieces, with a lower `split_size` or more files, or speed up the slow records.",
        waited,
        task,
        f"slowest: {task.title}, {duration(task.seconds)}",
    )


def _slow_plan(step: StepMeasures, run: Measures) -> Finding | None:
    tasks = step.done("plan", "route")
    seconds = elapsed(tasks)
    if step.step.partitioner in ("auto", None) or not matters(seconds / 2, run):
        return None
    return Finding(
        "slow plan",
        f"Planning the shuffle took {percent(seconds, run.seconds)} of the run.",
        f"The reducers waited {duration(seconds)} for a plan of {format_size(step.step.plan_bytes)} "
        "that was made from every key's size.",
        "Use `partitioner: auto`, which plans key ranges on all workers at once.",
        seconds / 2,  # `auto` has to plan too.
        _longest(tasks),
        f"planning: {duration(seconds)}",
    )


def _spills(run: Measures) -> Finding | None:
    tasks = [task for task in run.tasks if task.bytes_spilled]
    if not tasks:
        return None
    size = format_size(sum(task.bytes_spilled for task in tasks))
    seconds = sum(p.end - p.start for task in tasks for p in task.phases if p.name in ("spill", "merge"))
    budget = f" from {format_size(run.run.memory)}" if run.run.memory else ""
    took = f", which took {percent(seconds, run.task_seconds)} of all task time" if seconds > 0 else ""
    worst = max(tasks, key=lambda task: task.bytes_spilled)
    return Finding(
        "spills",
        f"Memory ran short, so {size} was spilled to disk.",
        f"{counted(len(tasks), 'task')} spilled{took}.",
        f"Raise `memory`{budget}, if the machine has room.",
        seconds / len(run.workers),
        worst,
        f"spilled most: {format_size(worst.bytes_spilled)}",
    )


def _retries(run: Measures) -> Finding | None:
    wasted = [task for task in run.tasks if not task.succeeded]
    if not wasted:
        return None
    worst = _longest(wasted)
    reason = f": {clipped(worst.error, 160).rstrip('.')}" if worst.error else ""
    return Finding(
        "retries",
        f"{counted(len(wasted), 'attempt')} had to be made again.",
        f"That threw away {duration(total_seconds(wasted))} of work. "
        f"The longest was {worst.title} ({clipped(worst.state)}){reason}.",
        against_losses(worst),
        elapsed(wasted),
        worst,
        f"{clipped(worst.state)}, and run again",
    )


def against_losses(task: Task) -> str:
    if task.state == "timed out":
        return "Raise `timeout`, or find what makes the function hang."
    return "Find why the worker went away. If the system killed it for memory, lower `memory` or `workers`."
