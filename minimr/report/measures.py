"""The figures of a run: its tasks by stage and by reducer, what each spent its time on, and how even they were."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from minimr.record import KIND_OF_PHASE, HotKey, Phase, RunRecord, SlowItem, StepRecord, TaskRecord
from minimr.report.words import clipped, is_unnamed, step_names

_FAN_OUT, _MANY_ROWS = 5, 10_000
# With this much memory, a map's spill is a sort that it had to do in any case, and more would not save it.
_AMPLE_MEMORY = 100_000_000
_TIMED_SECONDS = 0.1  # A shorter call may only have waited for a core.
_MANY_SPILLS = 8  # For each map.


class TimeUse(NamedTuple):
    """Something that time goes on. Work without samples has its phase's kind, which may be map or reduce."""

    kind: str
    step: int | None = None
    name: str = ""
    role: str = ""


class TaskMeasures:
    """One attempt. Two are equal only if they are the same."""

    def __init__(self, record: TaskRecord, step: int) -> None:
        self.record = record
        self.step = step
        self.kind, self.index, self.worker = record["kind"], record["index"], record["worker"]
        self.start = max(record["start"], 0)
        self.end = max(record["end"], self.start)
        self.seconds = self.end - self.start
        self.succeeded = record["state"] == "succeeded"
        self.load = record["records_in"] + record["records_out"]
        self.slowest = record.get("slowest", [])
        self.spent: dict[TimeUse, float] = {}  # Adds up to `seconds`.
        self.mostly_functions = False  # Whether its stage spent most of its time in the user's.

    @property
    def title(self) -> str:
        return f"reducer {self.index}" if self.kind == "reduce" else f"{clipped(self.kind)} task {self.index}"

    @property
    def phases(self) -> list[Phase]:
        """As they are drawn. An attempt that never reported has just one."""
        phases = self.record["phases"] or [Phase(name=self.kind, start=self.start, end=self.end)]
        # A join and the functions after it take turns too quickly for the engine to time them apart.
        if self.mostly_functions:
            return [{**phase, "name": "map"} if phase["name"] == "join" else phase for phase in phases]
        return phases

    @property
    def longest_call(self) -> float:
        """Of those for a batch or on threads. The first may have waited for imports or a `per_worker` factory."""
        once = sum(s for activity, s in self.spent.items() if activity.kind in ("start-up", "setup"))
        longest = max((own["longest"] for own in self.record.get("calls", ())), default=0)
        return max(min(longest, self.seconds) - once, 0)

    def time_of(self, item: SlowItem) -> float:
        return min(max(item["seconds"], 0), self.seconds)


class ReducerMeasures:
    """One range of the plan: its planned task, the takeovers of it, and all attempts at those."""

    def __init__(self, index: int, attempts: list[TaskMeasures]) -> None:
        self.index = index
        self.attempts = attempts
        self.done = [task for task in attempts if task.succeeded]
        self.work = total_seconds(self.done)
        self.seconds = elapsed(self.done)  # Less than `work`, where a takeover ran beside it.
        self.keys = sum(task.record["keys"] for task in self.done)
        self.records_in = sum(task.record["records_in"] for task in self.done)
        self.load = sum(task.load for task in self.done)


class WholeKey(NamedTuple):
    """A hot key that one task had to itself."""

    hot: HotKey
    task: TaskMeasures
    share: float  # Of the task's load.
    seconds: float  # As timed, or else by that share.
    is_timed: bool

    @property
    def load(self) -> float:
        return self.share * self.task.load


class StepMeasures:
    """One step's attempts, its reducers, and how evenly those were loaded."""

    def __init__(self, record: StepRecord, number: int, name: str) -> None:
        self.record = record
        self.name = name
        self.number = number
        self.tasks = [TaskMeasures(task, number) for task in record["tasks"]]
        attempts: dict[int, list[TaskMeasures]] = {}
        for task in self.tasks:
            if task.kind == "reduce":
                attempts.setdefault(task.index, []).append(task)
        self.reducers = [ReducerMeasures(index, attempts[index]) for index in sorted(attempts)]
        self.reduces = [task for reducer in self.reducers for task in reducer.done]
        self.records = sum(reducer.records_in for reducer in self.reducers)
        self.keys = sum(reducer.keys for reducer in self.reducers)
        loads = [reducer.load for reducer in self.reducers if reducer.done]
        self.mean_load = sum(loads) / max(len(loads), 1)
        self.mean_work = total_seconds(self.reduces) / max(len(loads), 1)
        self.fullest = max(self.reducers, key=lambda reducer: reducer.load, default=None)
        # The fullest reducer's records in and out over the mean, and the same in time.
        self.imbalance = self.time_imbalance = 0.0
        all_ran = len(loads) == len(self.reducers) >= record.get("reducers", 0)
        if self.mean_load and all_ran and not record.get("reused", {}).get("reduce", (0, 0))[0]:
            self.imbalance = max(loads) / self.mean_load
            self.time_imbalance = max(r.work for r in self.reducers) / self.mean_work if self.mean_work else 1

    @cached_property
    def whole_keys(self) -> list[WholeKey]:
        """The heaviest first. They are known once the tasks' time has been divided."""
        whole = filter(None, map(self._whole, self.record["hot_keys"][:20]))
        return sorted(whole, key=lambda key: (-key.seconds * key.is_timed, -key.load))

    @property
    def title(self) -> str:
        """A step without a name is called after its operation, and "a map of the step reduce" would puzzle."""
        name = clipped(self.name, 70)
        return f"step {self.number + 1} ({name})" if is_unnamed(name) else f"step {name}"

    def _in_a_batch(self, reducers: set[int]) -> list[tuple[float, TaskMeasures]]:
        """A batch of groups that took far longer than the rest, where the hottest key went, has that key in it."""
        batches = [own for task in self.reduces for own in task.record.get("calls", ()) if own["size"] > 1]
        task = max(self.reduces, key=lambda task: task.longest_call, default=None)
        others = sum(own["calls"] for own in batches) - 1
        if not task or others < 1 or task.index not in reducers:
            return []
        usual = max(sum(own["seconds"] for own in batches) - task.longest_call, 0) / others
        return (
            [(task.longest_call - usual, task)] if task.longest_call > max(2 * usual, _TIMED_SECONDS) else []
        )

    def _whole(self, hot: HotKey) -> WholeKey | None:
        """None if the key's task cannot be told, or if the key is not large enough to explain that task's time."""
        named, records = set(hot.get("reducers", ())), hot["records"]
        # How many times the records of one of the other keys it has. Reducers may get only combined ones.
        others = (records / hot["share"] if hot.get("share") else self.records) - records
        size = records * (self.keys - 1) / max(others, 1) if self.keys > 1 else records
        timed = [
            (task.time_of(item), task)
            for task in self.reduces
            for item in task.slowest
            if (item["kind"], item["name"]) == ("key", hot["key"])
        ]
        if not timed and hot is self.record["hot_keys"][0] and "join" not in self.record:
            timed = self._in_a_batch(named)
        if timed:  # However it was shuffled, a function then had it whole.
            seconds, task = max(timed, key=lambda pair: pair[0])
            usual = (total_seconds(self.reduces) - seconds) / max(self.keys - 1, 1)
            # Not even a quadratic function would explain its time by its size, so it is slow, not hot.
            if size < 2 or (size < 10 and seconds > 2 * size**2 * usual):
                return None
            return WholeKey(hot, task, min(records / (task.record["records_in"] or 1), 1), seconds, True)
        holders = [
            task
            for task in self.reduces
            if task.record["records_in"] >= records and (not named or task.index in named)
        ]
        if handling(hot) != "whole" or not records or not holders or (len(holders) > 1 and not named):
            return None
        task = max(holders, key=lambda task: task.record["records_in"])
        taken, given = task.record["records_in"], task.record["records_out"]
        share = records / taken
        # A key that is on both sides of a join many times makes far more rows than it has records.
        if "join" in self.record and taken < given - taken <= (records / 2) ** 2:
            share, size = max(share, (given - taken) / given), size**2
        if size < 3 and share * task.load < self.mean_load:
            return None
        seconds = task.seconds
        if "join" not in self.record and given < taken / 2:
            # The functions were called once for the key, and would have been timed if that had taken long.
            seconds -= sum(own for activity, own in task.spent.items() if activity.kind == "function")
        return WholeKey(hot, task, share, share * max(seconds, 0), False)


class StageMeasures:
    """Tasks that could all run at once."""

    def __init__(self, step: StepMeasures, attempts: list[TaskMeasures], run: RunRecord) -> None:
        self.step = step
        self.kind = attempts[0].kind
        self._memory = run.get("memory", 0)
        self.attempts = attempts
        self.done = [task for task in attempts if task.succeeded]
        self.work = total_seconds(self.done)
        self.planned: dict[int, list[TaskMeasures]] = {}  # By index, in the order of their starts.
        for task in sorted(self.done, key=lambda task: task.start):
            self.planned.setdefault(task.index, []).append(task)
        self.last_start = max((tasks[0].start for tasks in self.planned.values()), default=0)
        by_key = self.kind == "reduce" and "join" not in step.record
        self.units = sum(task.record["keys" if by_key else "records_in"] for task in self.done)
        under_auto = self.kind == "reduce" and step.record["partitioner"] == "auto"
        # Older records do not say.
        self.divisible = attempts[0].record.get("divisible", under_auto or self.kind in ("map", "sort"))
        # Whether idle workers could relieve busy ones.
        self.takeovers = self.divisible and run.get("takeover", True)
        self.records_in = sum(task.record["records_in"] for task in self.done)
        self.records_out = sum(task.record["records_out"] for task in self.done)

    @cached_property
    def whole_keys(self) -> list[WholeKey]:
        return [key for key in self.step.whole_keys if key.task in self.done]

    @cached_property
    def hot_names(self) -> set[str]:
        """The keys whose many records explain their time here: in the maps, that of a combiner."""
        hot = self.step.record["hot_keys"] if self.kind == "map" else (key.hot for key in self.whole_keys)
        return {key["key"] for key in hot}

    @cached_property
    def _fans_out(self) -> bool:
        return self.records_out >= max(_FAN_OUT * self.records_in, _MANY_ROWS) and any(
            phase["name"] == "join" for task in self.done for phase in task.record["phases"]
        )

    @cached_property
    def _reads_many_spills(self) -> bool:
        """Whether the maps left so many small runs that reading them takes far longer than their size explains."""
        maps = [task for task in self.step.tasks if task.kind == "map"]
        many = sum(len(task.record.get("spills", ())) for task in maps) > _MANY_SPILLS * len(maps)
        phases = (phase["name"] for task in self.step.reduces for phase in task.record["phases"])
        merged = "merge" in phases
        return self.kind != "map" and (merged or (many and self._memory < _AMPLE_MEMORY / 3))

    def divide_time(self, activities: Sequence[TimeUse]) -> None:
        """Fills in each task's `spent`. One with no samples counts like the others, or else by its phases."""
        sampled = {
            task: summed(
                (activities[n], s) for n, s in task.record.get("activities", ()) if n < len(activities)
            )
            for task in self.attempts
        }
        pooled = summed(entry for own in sampled.values() for entry in own.items())
        in_functions = sum(seconds for activity, seconds in pooled.items() if activity.kind == "function")
        for task in self.attempts:
            task.mostly_functions = in_functions > 0.6 * sum(pooled.values())
            phases = (
                (TimeUse(KIND_OF_PHASE.get(p["name"], p["name"]), task.step), p["end"] - p["start"])
                for p in task.phases
            )
            weights = sampled[task] or pooled or summed(phases) or {TimeUse(task.kind, task.step): 1}
            scale = task.seconds / sum(weights.values())
            task.spent = summed((self._counted_as(found), s * scale) for found, s in weights.items())

    def _counted_as(self, activity: TimeUse) -> TimeUse:
        kind = activity.kind
        if self._fans_out and kind not in (
            "function",
            "setup",
            "rate",
            "backoff",
            "start-up",
            "unpack",
            "compress",
        ):
            return TimeUse("fan-out", self.step.number)
        if kind == "spill" and self.kind == "map" and self._memory >= _AMPLE_MEMORY:
            return activity._replace(kind="sort")
        if kind in ("shuffle", "plan") and self._reads_many_spills:
            return activity._replace(kind="spill")
        return activity


class Measures:
    """A run record as objects. All reports start from this."""

    def __init__(self, run: RunRecord) -> None:
        self.run = run
        self.steps = [
            StepMeasures(run["steps"][n], n, name) for n, name in enumerate(step_names(run["steps"]))
        ]
        self.tasks = [task for step in self.steps for task in step.tasks]
        self.workers = sorted({t.worker for t in self.tasks} | {w["worker"] for w in run.get("workers", ())})
        self.seconds = max(run["seconds"], 1e-4, *(task.end for task in self.tasks))
        self.task_seconds = total_seconds(self.tasks)
        self.busy = min(self.task_seconds / (self.seconds * max(len(self.workers), 1)), 1)
        # The shuffle that matters is the one whose reducers worked longest.
        shuffles = [step for step in self.steps if step.imbalance]
        self.main = max(shuffles, key=lambda step: total_seconds(step.reduces), default=None)
        self.cut_key = next((hot for s in run["steps"] for hot in s["hot_keys"] if hot["pieces"] > 1), None)
        self.activities = [
            TimeUse(a["kind"], a["step"] if a["step"] < len(self.steps) else None, a["name"], a["role"])
            for a in run.get("activities", ())
        ]
        grouped: dict[tuple[int, str, int | None], list[TaskMeasures]] = {}
        for task in self.tasks:
            grouped.setdefault((task.step, task.kind, task.record.get("stage")), []).append(task)
        self.stages = [StageMeasures(self.steps[key[0]], tasks, run) for key, tasks in grouped.items()]
        for stage in self.stages:
            stage.divide_time(self.activities)
        heaviest = (step.whole_keys[0] for step in self.steps if step.whole_keys)
        self.heaviest = max(heaviest, key=lambda key: key.seconds, default=None)


def handling(hot: HotKey) -> str:
    return hot.get("handling") or ("cut" if hot["pieces"] > 1 else "whole")


def needs_whole_keys(step: StepRecord) -> bool:
    return step.get("needs_whole_keys", step.get("reducer") == "plain")


def summed(entries: Iterable[tuple[TimeUse, float]]) -> dict[TimeUse, float]:
    totals: defaultdict[TimeUse, float] = defaultdict(float)
    for activity, seconds in entries:
        if seconds > 1e-12:
            totals[activity] += seconds
    return dict(totals)


def largest(seconds: Mapping[TimeUse, float]) -> TimeUse:
    return max(seconds, key=seconds.__getitem__)


def total_seconds(tasks: Iterable[TaskMeasures]) -> float:
    return sum(task.seconds for task in tasks)


def cpu_share(tasks: Sequence[TaskMeasures]) -> float:
    """How much of their time the tasks were on a core, or would have been if one had been free."""
    wanted = sum(task.record["cpu"] + task.record.get("core_wait", 0) for task in tasks)
    return min(wanted / (total_seconds(tasks) or 1), 1)


def elapsed(tasks: Iterable[TaskMeasures]) -> float:
    """The time during which at least one of the tasks ran."""
    covered = reached = 0.0
    for start, end in sorted((task.start, task.end) for task in tasks):
        covered += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return covered
