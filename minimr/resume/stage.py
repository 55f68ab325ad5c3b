"""What a run that keeps its work knows of each stage, and what the run record says of that."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from minimr.plan.stages import Stage
from minimr.record import ReuseNote, RunRecord
from minimr.resume.journal import DAMAGED, TaskKey
from minimr.task.budget import Budget
from minimr.task.task import FusedTask

if TYPE_CHECKING:
    from minimr.resume.fingerprint import Fingerprint


class KeptStage:
    """A stage as it was when it was added, with its tasks' keys once they are needed."""

    def __init__(self, stage: Stage, step: str, revised: list[tuple[int, int]]) -> None:
        self.specs, self.kind, self.step = stage.specs, stage.kind, step
        self.revised = revised  # Spans that it reads which were made again differently, with their digests.
        self.keys: list[TaskKey | str] = []  # Or why a task has none.
        self.code: dict[bytes, Fingerprint] = {}  # By `TaskKey.code`.
        self.budgets: dict[int, Budget] = {}  # By task, where that differs from the run's.
        self.reason = ""  # Why the first task that had to run did.
        self.unkept = ""  # Why some of its finished work could not be kept.
        # The spans that this run has adopted or done, each with its task and how many records it has read.
        self.spans: dict[int, tuple[int, int]] = {}
        self.committed: set[int] = set()  # Those that it has done.

    @property
    def reads_shuffle(self) -> bool:
        return self.kind in ("reduce", "sort")

    def naming(self, task: int) -> str:
        """The end of a clause about the task's input."""
        return f": {label}" if (label := self.specs[task].label) else ""

    def parts_of_steps(self, task: int) -> dict[str, str]:
        """By step that the task works for: whether that is its map, its reduce or its sort."""
        fused = self.specs[task].task
        if not isinstance(fused, FusedTask):  # It only prepares for other tasks.
            return {}
        parts = dict.fromkeys([fused.step, *(operator.step for operator in fused.operators)], "map")
        return parts | {self.step: self.kind if self.reads_shuffle else "map"}


def note_reuse(stages: Iterable[KeptStage], record: RunRecord) -> None:
    notes: dict[str, ReuseNote] = {}
    shares: defaultdict[str, dict[str, tuple[int, int]]] = defaultdict(dict)
    for stage in stages:
        note = notes.setdefault(stage.step, ReuseNote(step=stage.step, reused=0, run=0, reason=""))
        note["reused"] += len(stage.spans) - len(stage.committed)
        note["run"] += len(stage.committed)
        note["reason"] = note["reason"] or stage.reason or (DAMAGED if stage.committed else "")
        for span, (task, records) in stage.spans.items():
            for step, part in stage.parts_of_steps(task).items():
                reused, whole = shares[step].get(part, (0, 0))
                shares[step][part] = reused + records * (span not in stage.committed), whole + records
    if notes:
        record["reuse"] = list(notes.values())
        for noted in record["steps"]:
            noted["reused"] = shares[noted["name"]]
