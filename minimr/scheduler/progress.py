"""How far the current stage has come, and what the master tells whoever is watching a run."""

import sys
from contextlib import suppress
from typing import NamedTuple, TextIO

from minimr.plan.stages import Stage
from minimr.scheduler.map_outputs import MapOutputTracker
from minimr.scheduler.protocol import Heartbeat
from minimr.scheduler.scheduler import Scheduler


class Progress(NamedTuple):
    """Of the stage that is running."""

    stage: int
    step: str
    kind: str
    fraction: float
    tasks_done: int
    tasks: int
    running: int
    units: int  # Records of a map, keys of a reduce, rows of a join.
    seconds: float  # Since the stage began.


class Observer:
    """Shows no progress, and passes on what users' functions print."""

    def __init__(self) -> None:
        self._open_lines: list[TextIO] = []  # The files in which a task has left its last line open.

    def progressed(self, progress: Progress) -> None:
        pass

    def tell(self, text: str) -> None:
        """Prints a line of the engine's own."""
        self.pass_on(f"minimr: {text}\n", "stderr")

    def pass_on(self, text: str, stream: str) -> None:
        with suppress(OSError, ValueError):  # A closed pipe or terminal is no reason to lose the job.
            self.printed(text, stream)

    def printed(self, text: str, stream: str) -> None:
        """`text` is whole lines, or the last that a task printed. So it never continues a line that is open."""
        if text and (file := getattr(sys, stream)):
            for other in list(self._open_lines):
                if other is file or (other.isatty() and file.isatty()):
                    self._open_lines.remove(other)
                    print(file=other, flush=True)
            file.write(text)
            if not text.endswith(("\n", "\r")):
                self._open_lines.append(file)

    def close(self) -> None:
        pass


_SHORTEST_GAP_SECONDS = 0.1
# A reading visits every span of the stage, so large stages are read less often.
_GAP_SECONDS_PER_SPAN = 2e-5


class StageProgress:
    """Sums up committed work and running attempts' heartbeats as one `Progress`."""

    def __init__(self, scheduler: Scheduler, map_outputs: MapOutputTracker) -> None:
        self.heartbeats: dict[int, Heartbeat] = {}  # The latest of each running attempt.
        self._scheduler = scheduler
        self._map_outputs = map_outputs
        self._stages_begun = 0
        self._began = 0.0
        self._due = _SHORTEST_GAP_SECONDS

    def begin_stage(self, now: float) -> None:
        self._stages_begun += 1
        self._began = now

    def is_due(self, now: float) -> bool:
        return now >= self._due

    def read(self, stage: Stage, step: str, now: float) -> Progress:
        """`stage` is the scheduler's last."""
        state, running = self._scheduler.stages[-1], self._scheduler.running
        self._due = now + max(_SHORTEST_GAP_SECONDS, _GAP_SECONDS_PER_SPAN * len(state.spans))
        heartbeats = {running[attempt].span.id: beat for attempt, beat in self.heartbeats.items()}
        progress = [0.0] * len(stage.specs)
        units = 0
        for span in state.spans:
            if span.readable and span.winner is not None:
                progress[span.task.number] += span.share
                units += self._map_outputs.task_result(span.winner).units
            elif span.id in heartbeats:
                progress[span.task.number] += span.share * heartbeats[span.id].fraction
                units += heartbeats[span.id].units
        weights = [max(spec.weight, 1) for spec in stage.specs]
        fraction = sum(weight * done for weight, done in zip(weights, progress)) / max(sum(weights), 1)
        tasks = len(state.spans) - state.missing, len(state.spans), len(running)
        return Progress(self._stages_begun, step, stage.kind, fraction, *tasks, units, now - self._began)
