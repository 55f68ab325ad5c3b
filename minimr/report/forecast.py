"""How long a run would take on another number of workers, from its record alone.

What the master does by itself takes as long as before, and each stage takes what its `StageModel` says.
"""

from minimr.report.accounting import SCHEDULING, START_UP, Account
from minimr.report.measures import cpu_share
from minimr.report.stage_model import StageModel, TimeShare
from minimr.report.words import about, counted, name_of

MOST_WORKERS = 100_000
_WAITS_BELOW = 0.25  # The share of its time on a core, under which a task counts as waiting.
_LOADING_CPU, _TASK_CPU = (
    0.008,
    0.003,
)  # About what a warm worker takes to load a job, and any to begin a task.


class Forecast:
    """On the run's own number of workers, it gives the run's own time."""

    def __init__(self, account: Account) -> None:
        self._account = account
        run = account.run
        self.workers = max(len(run.workers), 1)
        # Functions that wait need no core, so more workers for them would be started on the same machine.
        waits = run.run.get("backend") == "processes" and cpu_share(run.tasks) < _WAITS_BELOW
        self._cores = run.run.get("cores") if waits else None
        # Only a worker's first task ever tells what its start took. One may also have been idle in an earlier job.
        started = {
            own["worker"]: own["start_cpu"] for own in run.run.get("workers", ()) if "start_cpu" in own
        }
        is_cold = started and all(task.worker in started for task in run.tasks)
        self._start_cpu = min(started.values()) if is_cold else _LOADING_CPU
        stages = [stage for stage in run.stages if stage.done]
        self._stages = [StageModel(stage, self.workers) for stage in stages]
        by_kind = {(stage.step, stage.kind): model for stage, model in zip(stages, self._stages)}
        ends = ((by_kind.get((step, "map")), by_kind.get((step, "reduce"))) for step in run.steps)
        self._shuffles = [(maps, reducers) for maps, reducers in ends if maps and reducers]
        # What the model misses on the run's own workers, such as gaps between tasks, is shared like work.
        self._missed = run.seconds - sum(part.seconds for part in self._modelled(self.workers))

    def seconds(self, workers: int) -> float:
        seconds = sum(part.seconds for part in self._parts(workers))
        if cores := self._cores:
            # The workers take turns at the cores to start, and to import what their first tasks need.
            def more_turns(most: int) -> float:
                return (max(min(workers, most), cores) - max(min(self.workers, most), cores)) / cores

            start_up = self._account.serial.get(START_UP, 0)
            # The first is ready after about 70% of that time, so work that needs few of them begins sooner.
            needed = self._account.run.task_seconds / workers / max(seconds - start_up, 1e-9)
            turns = more_turns(MOST_WORKERS) * (0.7 + 0.4 * min(needed, 1))
            seconds += max(self._start_cpu * turns, -start_up)
            seconds += sum(
                (own.import_cpu + _TASK_CPU) * max(more_turns(own.busy(workers)), 0) for own in self._stages
            )
        return seconds

    @property
    def floor(self) -> TimeShare:
        """The time on any number of workers, with the largest reason for it."""
        parts = self._parts(MOST_WORKERS)
        return max(parts)._replace(seconds=sum(part.seconds for part in parts))

    @property
    def assumptions(self) -> str:
        cores = f"share this machine's {counted(self._cores, 'core')}" if self._cores else "each have a core"
        return (
            f"This is a forecast from one run on {counted(self.workers, 'worker')}. It assumes the same input and "
            f"settings, that the workers {cores}, and that disks, memory and any servers keep up."
        )

    def sentence(self, workers: int) -> str:
        floor = self.floor
        return (
            f"On {counted(workers, 'worker')} it would take {about(self.seconds(workers))}. "
            f"Its floor is {about(floor.seconds)}, set mostly by {floor.reason}."
        )

    def _parts(self, workers: int) -> list[TimeShare]:
        missed = TimeShare(self._missed * min(self.workers / workers, 1), name_of(SCHEDULING.kind))
        return [*self._modelled(workers), missed]

    def _modelled(self, workers: int) -> list[TimeShare]:
        serial = [
            TimeShare(seconds, name_of(activity.kind)) for activity, seconds in self._account.serial.items()
        ]
        merging = [reducers.more_merging(maps, workers) for maps, reducers in self._shuffles]
        return serial + merging + [part for stage in self._stages for part in stage.parts(workers)]
