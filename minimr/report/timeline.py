"""The rows and colours of a timeline, which the page, the picture and the text all draw."""

from collections.abc import Iterable
from typing import NamedTuple

from minimr.report.measures import Measures, ReducerMeasures, StepMeasures, TaskMeasures
from minimr.report.words import capital, clipped, counted
from minimr.util.units import ceil_div

_MOST_TRACKS = 8

# Each is for a light and for a dark background.
THEME = {
    "paper": ("#ffffff", "#171b21"),
    "desk": ("#f5f6f8", "#0e1116"),
    "ink": ("#1c2430", "#e4e8ee"),
    "soft": ("#5b6675", "#9aa5b4"),
    "rule": ("#e3e7ec", "#2a313b"),
    "bar": ("#aab5c4", "#566274"),
    "alarm": ("#bf3a24", "#ff9078"),
    "wash": ("#fdf0ec", "#35221f"),
    "calm": ("#2b7a5b", "#6cc7a0"),
}

# Blues before the shuffle and greens after it, all legible on either background.
PHASES = {
    "scan": "#b4c9e2",
    "read": "#b4c9e2",
    "listing": "#b4c9e2",
    "unpack": "#b4c9e2",
    "map": "#7ea9dc",
    "combine": "#62bcc9",
    "sort": "#4b7bb8",
    "plan": "#b0a3dc",
    "route": "#8574c4",
    "shuffle": "#e6bb62",
    "reduce": "#3f9b78",
    "join": "#c47fae",
    "write": "#97cfb0",
    "spill": "#e0853f",
    "merge": "#b56a38",
}
OTHER_PHASE = "#98a2b0"


class Lane(NamedTuple):
    label: str
    tasks: list[TaskMeasures]
    reducer: ReducerMeasures | None = None

    def tracks(self) -> list[list[TaskMeasures]]:
        """The tasks in rows without overlap: a takeover runs beside the task that it relieves."""
        tracks: list[list[TaskMeasures]] = []
        for task in sorted(self.tasks, key=lambda task: task.start):
            free = min(tracks, key=lambda track: track[-1].end, default=None)
            if free is None or (free[-1].end > task.start and len(tracks) < _MOST_TRACKS):
                tracks.append([task])
            else:
                free.append(task)
        return tracks


class Section(NamedTuple):
    title: str
    lanes: list[Lane]
    mean_load: float = 0
    fullest: ReducerMeasures | None = None  # Set if it stands out.


def by_reducer(run: Measures, each_worker: bool = True) -> list[Section]:
    """For each step its maps, a lane for each reducer, and then any sorting."""
    return [
        Section(
            _title_of(step, run),
            _lanes_of(step, each_worker),
            step.mean_load,
            step.fullest if _stands_out(step) else None,
        )
        for step in run.steps
        if step.tasks
    ]


def by_worker(run: Measures) -> list[Section]:
    tasks = _of_workers(run.tasks)
    return [Section("", [Lane(f"worker {worker}", tasks.get(worker, [])) for worker in run.workers])]


def _stands_out(step: StepMeasures) -> bool:
    """Whether the fullest reducer is worth a mark: it is much fuller than the rest, or hard to find among them."""
    return step.imbalance >= (1.1 if len(step.reducers) > 16 else 1.5) and step.records >= 100


def _title_of(step: StepMeasures, run: Measures) -> str:
    record = step.record
    if record.get("strategy") == "broadcast":
        how = f"{clipped(record.get('copied', 'one'))} side copied to every worker, no reducers"
    elif record["partitioner"]:
        reducers = f", {counted(record['reducers'], 'reducer')}" if "reducers" in record else ""
        if len(step.reducers) < record.get("reducers", 0):
            reducers += f", of which {len(step.reducers) or 'none'} ran"
            reducers += (
                " and the others were reused"
                if run.run["state"] == "succeeded" and run.run.get("reuse")
                else ""
            )
        how = f"{clipped(record['partitioner'])} partitioner{reducers}"
    else:
        how = "sorted" if any(task.kind == "sort" for task in step.tasks) else "no reducers"
    called = {found.step for task in step.tasks for found in task.spent if found.kind == "function"}
    called.update(record.get("fused_with", ()))  # Older records do not say.
    fused = [clipped(other.name, 70) for other in run.steps if other is not step and other.number in called]
    title = capital(step.title) + (f", fused with {', '.join(fused)}" if fused else "")
    return f"{title if len(run.steps) > 1 else 'Tasks'}: {how}"


def _lanes_of(step: StepMeasures, each_worker: bool) -> list[Lane]:
    others = [task for task in step.tasks if task.kind != "reduce"]
    reducing = min((task.start for task in step.tasks if task.kind == "reduce"), default=float("inf"))
    before = [task for task in others if task.kind == "map" or task.start <= reducing]
    after = [task for task in others if task.kind != "map" and task.start > reducing]
    reducers = [Lane(f"reducer {reducer.index}", reducer.attempts, reducer) for reducer in step.reducers]
    return [*_shared(before, each_worker), *reducers, *_shared(after, each_worker)]


def _shared(tasks: list[TaskMeasures], each_worker: bool) -> list[Lane]:
    """Tasks that any worker may take get lanes by worker, named for their main kind."""
    kinds = {task.kind for task in tasks}
    name = next((kind for kind in ("map", "sort", "limit", "scan") if kind in kinds), "plan")
    if not each_worker:
        return [Lane(name, tasks)] if tasks else []
    return [Lane(f"{name}, worker {worker}", own) for worker, own in sorted(_of_workers(tasks).items())]


def _of_workers(tasks: Iterable[TaskMeasures]) -> dict[int, list[TaskMeasures]]:
    grouped: dict[int, list[TaskMeasures]] = {}
    for task in tasks:
        grouped.setdefault(task.worker, []).append(task)
    return grouped


def folded(section: Section, most: int, culprit: TaskMeasures | None) -> list[Lane]:
    """If there are over `most` reducers, neighbours share a lane, with the load of their fullest."""
    lanes = section.lanes
    count = sum(lane.reducer is not None for lane in lanes)
    if count <= most:
        return lanes
    size = ceil_div(count, most // 2)
    groups: list[list[Lane]] = []
    open_group = False
    for lane in lanes:
        alone = lane.reducer in (None, section.fullest) or culprit in lane.tasks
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
