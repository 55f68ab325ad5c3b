"""Keeping a run's finished work, and reusing an earlier run's: `resume` and `checkpoint`.

The job is always planned afresh. Each task then gets a key, from its input, its code and its options, and the
spans that were committed under that key need not run. A task that reads other tasks' files names them by their
span's number, which is never given out twice. So it has its old key only if all that it reads was reused too.

The key has what can be known beforehand. A span also notes what its worker was seen to use, such as files, variables
and modules, and is reused only if all of that is unchanged too.

A run that has not asked for either does nothing but remember what it commits, until it has lasted `KEEP_AFTER`.
Only then does it import `task_keys`.
"""

import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from minimr.data.blobs import SHARED_DISK, Location, checksum_of, dumps
from minimr.errors import JobFailed
from minimr.io.fs.remote import Url, is_url
from minimr.io.fs.scratch import scratch_parent
from minimr.ops.read import Read
from minimr.plan.planner import Planner
from minimr.plan.resolved import ResolvedJob
from minimr.plan.stages import Stage
from minimr.record import RunRecord
from minimr.resume.history import History
from minimr.resume.journal import Divided, Entry, Freed, JobName, KeptFolder, Line, Planned
from minimr.resume.stage import KeptStage, note_reuse
from minimr.resume.usage_logs import UsedSoFar
from minimr.scheduler.events import KeptSpan
from minimr.scheduler.keeper import WorkKeeper
from minimr.scheduler.outputs import JobOutputs, outputs_of
from minimr.scheduler.protocol import Backend, Ready, Succeeded
from minimr.scheduler.scheduler import TaskSpan
from minimr.task.budget import Budget
from minimr.task.context import TaskOptions
from minimr.util.units import format_size

if TYPE_CHECKING:
    from minimr.resume.adoption import Adoption
    from minimr.resume.task_keys import TaskKeys

KEEP_AFTER = 5.0  # Seconds.
_SIMILAR_SIZE = 0.1
_SLOW_HOST_SECONDS = 5


class _Commit(NamedTuple):
    stage: KeptStage
    span: TaskSpan
    result: Succeeded
    revised: bool
    used: UsedSoFar


class KeptWork(WorkKeeper):
    """One run's use of a `KeptFolder`. No trouble with keeping work may fail a job that does not ask for it."""

    def __init__(
        self,
        folder: KeptFolder,
        resolved: ResolvedJob,
        planner: Planner,
        backend: Backend,
        budget: Budget,
        outputs: JobOutputs,
    ) -> None:
        self._folder, self._planner, self._backend = folder, planner, backend
        self._budget, self._outputs = budget, outputs
        self._settings, self._project = resolved.settings, resolved.plan.project
        self._is_checkpoint = bool(self._settings.checkpoint)
        self._reuses = self._is_checkpoint or self._settings.resume
        self._run = os.urandom(4).hex()
        self._began, self._began_at = time.monotonic(), time.time()
        with self._project:
            self._modules = sys.modules.copy()
        self._history = History(_name_of(resolved, planner), folder.read())
        self.first_span = max(self._history.entries, default=-1) + 1
        self._earlier_uses = self._history.logs.earlier_uses() if self._reuses else frozenset()
        self._ready: list[float] = []  # When each worker has said which of those are out of date.
        self._lasting_folders = {folder.path}  # On any host. A task's file elsewhere goes with the run.
        self._written: list[Location] = []
        self._stages: list[KeptStage] = []
        self._digests: dict[int, int] = {}  # Of the spans that this run has adopted or done.
        self._revised: set[int] = set()  # Those that have ever given other bytes.
        # An attempt's result passes through these in turn, on its way to the journal.
        self._used: dict[int, UsedSoFar] = {}  # Until it is committed.
        self._unclosed: dict[int, _Commit] = {}  # Until its worker's `per_worker` objects are closed.
        self._commits: list[_Commit] = []
        self._newly_freed: set[int] = set()
        self._stages_journaled = self._choices_journaled = 0
        self._input_size = sum(source.size for source in planner.inputs)
        self._recall_division()

    def _recall_division(self) -> None:
        """Has the planner divide the job as an earlier run did, since only then are the tasks the same."""
        # A checkpoint's reducers run again anyway if the input has changed, and may then suit today's workers.
        leeway = 0 if self._is_checkpoint else _SIMILAR_SIZE * self._input_size
        for line in self._history.divided:
            if abs(line.input_size - self._input_size) <= leeway:
                self._planner.choices = dict(line.choices)

    @cached_property
    def _keys(self) -> "TaskKeys":
        from minimr.resume.fingerprint import Fingerprints
        from minimr.resume.task_keys import TaskKeys

        return TaskKeys(Fingerprints(self._planner.functions(), self._modules), self._began_at)

    def begin(self, tell: Callable[[str], None]) -> None:
        if (
            self._backend.name == "inline"
        ):  # Functions that run in this process can change what they refer to.
            with self._project:
                self._keys.fingerprints.modules_referred_to()
        if self._history.entries and not self._reuses:
            tell(
                f"An earlier run has kept {format_size(self._history.size)} of finished work, which stays until "
                f"this one succeeds. To reuse it, {how_to_resume()}"
            )

    def options(self, options: TaskOptions) -> TaskOptions:
        path, shared = self._folder.path, self._is_checkpoint
        return options._replace(kept=path, run=self._run, shared=shared, earlier_uses=self._earlier_uses)

    def hear(self, message: Ready | Succeeded) -> None:
        if isinstance(message, Ready):
            self._lasting_folders.update(filter(None, [message.kept]))
            if message.outdated is not None:
                self._history.logs.answer(message.outdated)
                self._ready.append(time.monotonic())
        elif message.usage:
            self._used[message.attempt] = self._history.logs.extend(message.usage)

    # Reusing

    @cached_property
    def _adoption(self) -> "Adoption":
        from minimr.resume.adoption import Adoption

        return Adoption(self._history, self._keys, self._settings, self._budget, self._backend, self._outputs)

    def awaits_workers(self) -> bool:
        """On this machine, one answers for all. Each host of a cluster may have its own copy of a file."""
        if not self._earlier_uses:
            return False
        if not self._ready:
            return True
        lacks_hosts = self._backend.place != "local" and len(self._ready) < self._backend.workers
        return lacks_hosts and time.monotonic() - self._ready[0] < _SLOW_HOST_SECONDS

    def begin_stage(self, number: int, stage: Stage, read: Iterable[int]) -> list[tuple[KeptSpan, ...]]:
        revised_spans = sorted(self._revised.intersection(read)) if self._revised else []
        revised = [(span, self._digests[span]) for span in revised_spans]
        own = KeptStage(stage, self._planner.notes[stage.step]["name"], revised)
        self._stages[number:] = [own]
        self._stages_journaled = min(self._stages_journaled, number)
        if not self._reuses:
            return super().begin_stage(number, stage, read)
        taken = self._spans()  # Two tasks of a job can be alike, but must not share one span.
        with self._project:
            chosen = [self._adoption.choose(own, task, taken) for task in range(len(stage.specs))]
        for entry in (entry for entries in chosen for entry in entries):
            self._digests[entry.span] = entry.digest
            if entry.revised:
                self._revised.add(entry.span)
        return [tuple(map(self._adoption.span_of, entries)) for entries in chosen]

    def _spans(self) -> set[int]:
        return {span for stage in self._stages for span in stage.spans}

    def adopt(self, span: int, attempt: int) -> Succeeded:
        return self._adoption.results.pop(span)._replace(attempt=attempt)

    def budget_for(self, span: TaskSpan) -> Budget | None:
        return self._stages[span.stage].budgets.get(span.task.number)

    def note_reuse(self, record: RunRecord) -> None:
        if self._reuses:
            note_reuse(self._stages, record)

    # Keeping

    def is_keeping(self) -> bool:
        return self._reuses or time.monotonic() - self._began >= KEEP_AFTER

    def commit_after(self) -> float:
        elapsed = time.monotonic() - self._began
        if self._backend.name == "inline" and not self.is_keeping():
            return KEEP_AFTER - elapsed  # This process can begin the journal only between two attempts.
        return 0.9 * max(KEEP_AFTER, elapsed / 10)  # The commit takes a moment too.

    def commit(self, span: TaskSpan, result: Succeeded) -> None:
        stage, done = self._stages[span.stage], result.task_result
        if self._digests.setdefault(span.id, done.digest) != done.digest:
            self._digests[span.id] = done.digest
            self._revised.add(span.id)
        self._newly_freed.discard(span.id)
        stage.spans[span.id] = span.task.number, done.records_in
        stage.committed.add(span.id)
        self._written += filter(None, [done.location])
        used = self._used.pop(result.attempt)
        commit = _Commit(stage, span, result._replace(usage=None), span.id in self._revised, used)
        if result.unclosed:
            self._unclosed[result.attempt] = commit
        else:
            self._commits.append(commit)

    def note_closed(self, attempts: Iterable[int]) -> None:
        commits = (self._unclosed.pop(attempt) for attempt in attempts if attempt in self._unclosed)
        self._commits += [commit for commit in commits if commit.span.winner == commit.result.attempt]

    def note_freed(self, spans: Collection[int]) -> None:
        self._newly_freed.update(spans)

    def save(self) -> None:
        """Brings the journal up to date, if the run keeps its work."""
        if not (self._commits or self._newly_freed) or not self.is_keeping():
            return
        commits, self._commits = self._commits, []
        with self._project:
            done: list[Line] = list(filter(None, map(self._entry, commits)))
        if self._newly_freed:
            done.append(Freed(frozenset(self._newly_freed)))
            self._newly_freed.clear()
        lines: list[Line] = list(map(self._planned, self._stages[self._stages_journaled :]))
        if len(self._planner.choices) != self._choices_journaled:
            lines.append(self._divided())
        self._stages_journaled, self._choices_journaled = len(self._stages), len(self._planner.choices)
        try:
            self._folder.append([*lines, *self._history.logs.unjournaled(), *done])
        except OSError as error:
            if self._is_checkpoint:
                raise JobFailed(
                    f"Cannot write to the `checkpoint` folder {self._folder.path}: {error.strerror}."
                ) from None
            return
        self._history.logs.note_journaled()
        if lines and not self._is_checkpoint:
            self._folder.register()
        for line in done:
            self._history.add(line)

    def _planned(self, stage: KeptStage) -> Planned:
        with self._project:
            keys = [key for key in self._keys.of(stage) if not isinstance(key, str)]
        parts = [code.parts for code in stage.code.values()]
        return Planned(self._history.job, stage.step, stage.kind, keys, parts, stage.unkept)

    def _divided(self) -> Divided:
        return Divided(self._history.job, self._input_size, dict(self._planner.choices))

    def _entry(self, commit: _Commit) -> Entry | None:
        """Makes the commit's files outlast the run. None if it cannot be kept."""
        stage, span, result, revised, used = commit
        job, key, at = self._history.job, self._keys.of(stage)[span.task.number], result.task_result.location
        if isinstance(key, str) or (at and os.path.dirname(at.path) not in self._lasting_folders):
            return None
        uploaded = [part.path for part in result.task_result.parts if part.remote]
        if uploaded and self._is_checkpoint:  # The planner has stored their records instead.
            return None
        loaded = self._keys.loaded_code.loaded(used.modules, used.definitions)
        if isinstance(code := self._keys.digests_of(loaded, stage.code[key.code]), str):
            if not stage.unkept:
                stage.unkept, self._stages_journaled = code, min(self._stages_journaled, span.stage)
            return None
        self._outputs.spared.update(uploaded)
        parents = [] if self._is_checkpoint else list(map(os.path.dirname, job.outputs))
        files = {}
        try:
            for number, path in enumerate(result.files):
                kept = self._folder.hold(path, f"{self._run}-{result.attempt}.{number}", parents)
                files[path] = kept, result.checksums.get(path) or checksum_of(kept)
            pickled = dumps(result)
        except (OSError, JobFailed):
            return None
        budget = stage.budgets.get(span.task.number, self._budget)
        place = span.id, span.start, span.stop, budget, result.task_result.digest, revised
        return Entry(job, key, *place, at, files, pickled, used.log, used.uses, loaded, code)

    def end(self, succeeded: bool) -> None:
        """Decides what stays. The back end must still be up, to remove the files on other hosts."""
        with suppress(OSError, JobFailed):
            if self._is_checkpoint or not succeeded:
                self.save()
        history = self._history
        known = [*self._written, *filter(None, (entry.location for entry in history.entries.values()))]
        if succeeded:
            self._outputs.spared.clear()
            history.entries = self._still_wanted() if self._is_checkpoint else {}
        entries = history.entries.values()
        if succeeded and entries:
            own: list[Line] = [self._divided(), *map(self._planned, self._stages)]
            with suppress(OSError):
                self._folder.rewrite(
                    [*history.of_other_jobs, *own, *history.logs.lines_for(entries), *entries]
                )
        staying = {entry.location for entry in entries}
        if spent := [at for at in set(known) - staying if at.host != SHARED_DISK]:
            self._backend.discard(spent)

    def _still_wanted(self) -> dict[int, Entry]:
        """A checkpoint keeps what this run has used, and all that belongs to other jobs."""
        used, job, entries = self._spans(), self._history.job, self._history.entries.items()
        return {span: entry for span, entry in entries if span in used or not entry.job.is_like(job)}

    def close(self) -> None:
        self._folder.close(list(self._history.entries.values()))

    def advice(self) -> str:
        """For the message of a run that has not succeeded."""
        if not self._history.entries:
            return ""
        kept = f"The finished work ({format_size(self._history.size)}) is kept"
        if self._is_checkpoint:
            return f"{kept} in the checkpoint. Run the job again to go on from there."
        return f"{kept} for a week. To go on from there, {how_to_resume()}"


def open_folder(resolved: ResolvedJob, tell: Callable[[str], None]) -> KeptFolder | None:
    """None if the run has nowhere to keep its work."""
    settings, outputs = resolved.settings, [output.path for output in outputs_of(resolved.plan).values()]
    if settings.checkpoint:
        return KeptFolder.of_checkpoint(settings.checkpoint)
    trouble = "the job has no output. Set `checkpoint` instead"
    if outputs:
        try:
            return KeptFolder.of_outputs(outputs, scratch_parent(settings.scratch))
        except OSError as error:
            trouble = error.strerror or str(error)
    if settings.resume:
        tell(f"No work can be resumed or kept: {trouble}.")
    return None


def _name_of(resolved: ResolvedJob, planner: Planner) -> JobName:
    sources = (node.source.path.patterns for node in planner.graph.nodes if isinstance(node, Read))
    return JobName(
        (resolved.plan.name, *planner.graph.step_names.values()),
        tuple(_shown(path) for patterns in sources for path in patterns),
        tuple(_shown(output.path) for output in outputs_of(resolved.plan).values()),
    )


def _shown(path: str) -> str:
    """As plain text, without the credentials that a URL may carry."""
    return "".join(Url(path) if is_url(path) else path)


def how_to_resume() -> str:
    if "minimr.cli.run" not in sys.modules or sys.argv[1:2] != ["run"]:
        return "run the job with resume=True."
    command = shlex.join([argument for argument in sys.argv[1:] if argument != "--resume"])
    # A URL's query or password may be a secret, and so may any of its options.
    if re.search(r"storage_options|[@?]|://.*[=&;#]", command):
        return "run the same command with --resume."
    return f"run: minimr {command} --resume"
