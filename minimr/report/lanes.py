"""The rows of a timeline, which the page, the picture and the text all draw."""

from collections.abc import Iterable

from msgspec import Struct

from minimr.report.measures import Measures, Reducer, StepMeasures
from minimr.report.model import Step, Task
from minimr.report.words import clipped, counted

_MOST_TRACKS = 8


class Lane(Struct):
    label: str
    tasks: list[Task]
    reducer: Reducer | None = None

    def tracks(self) -> list[list[Task]]:
        """The tasks in rows without overlap: a takeover runs beside the task that it relieves."""
        tracks: list[list[Task]] = []
        for task in sorted(self.tasks, key=lambda task: task.start):
            free = min(tracks, key=lambda track: track[-1].end, default=None)
            if free is None or (free[-1].end > task.start and len(tracks) < _MOST_TRACKS):
                tracks.append([task])
            else:
                free.append(task)
        return tracks


class Section(Struct):
    title: str
    lanes: list[Lane]
    mean_load: float = 0


def by_reducer(run: Measures, each_worker: bool = True) -> list[Section]:
    """For each step its maps, a lane for each reducer, and then any sorting."""
    return [
        Section(title_of(step.step), _lanes_of(step, each_worker), step.mean_load)
        for step in run.steps
        if step.step.tasks
    ]


def by_worker(run: Measures) -> list[Section]:
    tasks = _of_workers(run.tasks)
    return [Section("", [Lane(f"worker {worker}", tasks.get(worker, [])) for worker in run.workers])]


def title_of(step: Step) -> str:
    if step.strategy == "broadcast":
        return f"Step {clipped(step.name)}: {clipped(step.copied)} side copied to every worker, no reducers"
    if not step.partitioner:
        return f"Step {clipped(step.name)}: no reducers"
    reducers = f", {counted(step.reducers, 'reducer')}" if step.reducers else ""
    return f"Step {clipped(step.name)}: {clipped(step.partitioner)} partitioner{reducers}"


def _lanes_of(step: StepMeasures, each_worker: bool) -> list[Lane]:
    others = [task for task in step.step.tasks if task.kind != "reduce"]
    reducing = min((task.start for task in step.step.tasks if task.kind == "reduce"), default=float("inf"))
    before = [task for task in others if task.kind == "map" or task.start <= reducing]
    after = [task for task in others if task.kind != "map" and task.start > reducing]
    reducers = [Lane(f"reducer {reducer.index}", reducer.attempts, reducer) for reducer in step.reducers]
    return [*_shared(before, each_worker), *reducers, *_shared(after, each_worker)]


def _shared(tasks: list[Task], each_worker: bool) -> list[Lane]:
    """Tasks that any worker may take get lanes by worker, named for their main kind."""
    kinds = {task.kind for task in tasks}
    name = next((kind for kind in ("map", "sort", "limit", "scan") if kind in kinds), "plan")
    if not each_worker:
        return [Lane(name, tasks)] if tasks else []
    return [Lane(f"{name}, worker {worker}", own) for worker, own in sorted(_of_workers(tasks).items())]


def _of_workers(tasks: Iterable[Task]) -> dict[int, list[Task]]:
    grouped: dict[int, list[Task]] = {}
    for task in tasks:
        grouped.setdefault(task.worker, []).append(task)
    return grouped


def folded(lanes: list[Lane], most: int, culprit: Task | None) -> list[Lane]:
    """If there are over `most` reducers, neighbours share a lane, with the load of their fullest."""
    count = sum(lane.reducer is not None for lane in lanes)
    if count <= most:
        return lanes
    size = -(-count // (most // 2))
    groups: list[list[Lane]] = []
    open_group = False
    for lane in lanes:
        alone = lane.reducer is None or culprit in lane.tasks
        if alone or not open_group or len(groups[-1]) == size:
            groups.append([])
        groups[-1].append(lane)
        open_group = not alone
    return [group[0] if len(group) == 1 else _merged(group) for group in groups]


def _merged(group: list[Lane]) -> Lane:
    reducers = [lane.reducer for lane in group if lane.reducer]
    return Lane(
        f"reducers {reducers[0].index}-{reducers[-1].index}",
        [task for lane in group for task in lane.tasks],
        max(reducers, key=lambda reducer: reducer.load),
    )
