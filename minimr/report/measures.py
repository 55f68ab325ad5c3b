"""The figures of a run: how full each reducer was, and how much time went unused."""

from collections.abc import Sequence

from msgspec import Struct

from minimr.report.model import HotKey, Run, Step, Task

# A failed run names reducers that never started. They get a row each, unless they would swamp the rest.
_MOST_UNSTARTED = 64


class Reducer:
    """One range of the plan: its planned task, the takeovers of it, and all attempts at those."""

    def __init__(self, index: int, attempts: list[Task]) -> None:
        self.index = index
        self.attempts = attempts
        self.done = [task for task in attempts if task.succeeded]
        self.seconds = sum(task.seconds for task in self.done)
        self.keys = sum(task.keys for task in self.done)
        self.records_in = sum(task.records_in for task in self.done)
        self.records_out = sum(task.records_out for task in self.done)
        self.load = self.records_in + self.records_out


class Floor(Struct):
    """A key that stayed whole, with an estimate of its part in the task that had it."""

    hot: HotKey
    task: Task
    share: float

    @property
    def seconds(self) -> float:
        return self.share * self.task.seconds

    @property
    def load(self) -> float:
        return self.share * (self.task.records_in + self.task.records_out)


class StepMeasures:
    def __init__(self, step: Step) -> None:
        self.step = step
        attempts: dict[int, list[Task]] = {}
        for task in step.tasks:
            if task.kind == "reduce":
                attempts.setdefault(task.index, []).append(task)
        if step.reducers <= len(attempts) + _MOST_UNSTARTED:
            attempts = {index: [] for index in range(step.reducers)} | attempts
        self.reducers = [Reducer(index, attempts[index]) for index in sorted(attempts)]
        self.reduces = self.done("reduce")
        self.records = sum(reducer.records_in for reducer in self.reducers)
        loads = [reducer.load for reducer in self.reducers if reducer.done]
        self.mean_load = sum(loads) / max(len(loads), 1)
        floors = (self._floor_of(hot) for hot in step.hot_keys[:20] if hot.handling == "whole")
        self.floors = [floor for floor in floors if floor]

    def done(self, *kinds: str) -> list[Task]:
        return [task for task in self.step.tasks if task.succeeded and task.kind in kinds]

    @property
    def imbalance(self) -> float | None:
        """The fullest reducer's records in and out, over the mean. Unknown until all have finished."""
        if not self.mean_load or not all(reducer.done for reducer in self.reducers):
            return None
        return max(reducer.load for reducer in self.reducers) / self.mean_load

    def _floor_of(self, hot: HotKey) -> Floor | None:
        named = set(hot.reducers)
        holders = [
            task
            for task in self.reduces
            if task.records_in >= hot.records and (not named or task.index in named)
        ]
        if not hot.records or not holders or (len(holders) > 1 and not named):
            return None
        task = max(holders, key=lambda task: task.records_in)
        share, extra = hot.records / task.records_in, task.records_out - task.records_in
        # A key that is on both sides of a join many times makes far more rows than it has records.
        if self.step.join and task.records_in < extra <= (hot.records / 2) ** 2:
            share = max(share, extra / task.records_out)
        return Floor(hot, task, share)


class Measures:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.tasks = run.tasks
        self.steps = [StepMeasures(step) for step in run.steps]
        self.workers = sorted({task.worker for task in self.tasks} | {w.worker for w in run.workers})
        self.seconds = max(run.seconds, 1e-4, *(task.end for task in self.tasks))
        self.task_seconds = total_seconds(self.tasks)
        self.busy = min(self.task_seconds / (self.seconds * max(len(self.workers), 1)), 1)
        self.floor = max((f for s in self.steps for f in s.floors), key=lambda f: f.seconds, default=None)
        # The shuffle that matters is the one whose reducers worked longest.
        shuffles = [step for step in self.steps if step.imbalance]
        self.main = max(shuffles, key=lambda step: total_seconds(step.reduces), default=None)
        self.imbalance = self.main.imbalance if self.main else None
        self.cut_key = next((hot for step in run.steps for hot in step.hot_keys if hot.pieces > 1), None)

    def unused(self, tasks: Sequence[Task]) -> float:
        """How much sooner these tasks would have ended if all workers had shared them evenly."""
        return max(elapsed(tasks) - total_seconds(tasks) / max(len(self.workers), 1), 0)


def total_seconds(tasks: Sequence[Task]) -> float:
    return sum(task.seconds for task in tasks)


def elapsed(tasks: Sequence[Task]) -> float:
    """The time during which at least one of the tasks ran."""
    covered = reached = 0.0
    for start, end in sorted((task.start, task.end) for task in tasks):
        covered += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return covered
