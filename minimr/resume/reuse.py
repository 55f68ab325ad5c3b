"""Keeping a run's finished work, and reusing an earlier run's: `resume` and `checkpoint`.

The job is always planned afresh. Each task then gets a key, from its input, its code and its options, and the
spans that were committed under that key need not run. A task that reads other tasks' files names them by their
span's number, which is never given out twice. So it has its old key only if all that it reads was reused too.

The key has what can be known beforehand. A span also notes what its worker was seen to use, such as files, variables
and modules, and is reused only if all of that is unchanged too.

A run that has not asked for either does nothing but remember what it commits, until it has lasted `KEEP_AFTER`.
"""

import decimal
import locale
import os
import pickle
import re
import shlex
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from minimr.data.blobs import SHARED_DISK, Location, checksum_of, dumps, is_private, read_local
from minimr.errors import JobFailed
from minimr.io.fs.durable import link_or_copy, sync
from minimr.io.fs.remote import Url, is_url
from minimr.io.fs.scratch import scratch_parent
from minimr.ops.read import Read
from minimr.plan.planner import Planner
from minimr.plan.resolved import ResolvedJob
from minimr.plan.stages import Stage
from minimr.record import ReuseNote, RunRecord
from minimr.resume.journal import Divided, Entry, Freed, JobName, KeptFolder, Line, Planned, TaskKey, Used
from minimr.resume.usage_logs import UsageLogs, UsedSoFar
from minimr.scheduler.events import KeptSpan
from minimr.scheduler.outputs import JobOutputs, outputs_of
from minimr.scheduler.protocol import Backend, Ready, Succeeded
from minimr.scheduler.scheduler import TaskSpan
from minimr.task.budget import Budget
from minimr.task.context import TaskOptions
from minimr.task.range_tracker import END, START
from minimr.task.task import FusedTask
from minimr.util.signals import uninterrupted
from minimr.util.units import format_size
from minimr.version import VERSION

if TYPE_CHECKING:
    from minimr.resume.fingerprint import Fingerprint, Fingerprints
    from minimr.resume.loaded_code import Loaded, LoadedCode

KEEP_AFTER = 5.0  # Seconds.
_SIMILAR_SIZE = 0.1
_SLOW_HOST_SECONDS = 5
_DAMAGED = "its kept files were damaged or gone"


class _StageKeys:
    """A stage as it was when it was added, with its tasks' keys once they are needed."""

    def __init__(self, stage: Stage, step: str, revised: list[tuple[int, int]]) -> None:
        self.stage = stage
        self.step = step
        self.revised = revised  # Spans that it reads which were made again differently, with their digests.
        self.keys: list[TaskKey | str] = []  # Or why a task has none.
        self.code: dict[bytes, Fingerprint] = {}  # By `TaskKey.code`.
        self.refusals: dict[int, str] = {}  # By task, why work under its key could not be used.
        self.budgets: dict[int, Budget] = {}  # By task, where that differs from the run's.
        self.reason = ""  # Why the first task that had to run did.
        self.unkept = ""  # Why some of its finished work could not be kept.
        self.adopted: set[int] = set()  # Spans.
        self.committed: set[int] = set()
        self.sizes: dict[int, tuple[int, int]] = {}  # By span, its task and how many records it has read.

    def parts_of_steps(self, task: int) -> dict[str, str]:
        """By step that the task works for: whether that is its map, its reduce or its sort."""
        fused = self.stage.specs[task].task
        if not isinstance(fused, FusedTask):  # It only prepares for other tasks.
            return {}
        parts = dict.fromkeys([fused.step, *(operator.step for operator in fused.operators)], "map")
        return parts | {self.step: self.stage.kind if self.stage.kind in ("reduce", "sort") else "map"}


class _Commit(NamedTuple):
    stage: _StageKeys
    span: TaskSpan
    result: Succeeded
    revised: bool
    used: UsedSoFar


class KeptWork:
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
        self._outputs = outputs
        self.folder = folder
        self._lasting_folders = {folder.path}  # On any host. A task's file elsewhere goes with the run.
        self.run = os.urandom(4).hex()
        self._resolved = resolved
        self._planner = planner
        self._backend = backend
        self._budget = budget
        self._is_checkpoint = bool(resolved.settings.checkpoint)
        self._reuses = self._is_checkpoint or resolved.settings.resume
        self._began, self._began_at = time.monotonic(), time.time()
        sources = (node.source.path.patterns for node in planner.graph.nodes if isinstance(node, Read))
        self._job = JobName(
            (resolved.plan.name, *planner.graph.step_names.values()),
            tuple(_shown(path) for patterns in sources for path in patterns),
            tuple(_shown(output.path) for output in outputs_of(resolved.plan).values()),
        )
        self._input_size = sum(source.size for source in planner.inputs)
        self._entries: dict[int, Entry] = {}  # By span, the oldest first.
        self._by_key: defaultdict[TaskKey, dict[int, None]] = defaultdict(dict)
        self._earlier: list[Planned | Divided] = []
        self._freed: set[int] = set()
        self._logs = UsageLogs()
        self._used: dict[int, UsedSoFar] = {}  # By attempt, until it is committed.
        self._loaded_digests: dict[tuple[bytes, Loaded], Mapping[str, bytes] | str] = {}
        self._ready: list[float] = []  # When each worker has said that it is.
        with resolved.plan.project:
            self._modules = sys.modules.copy()
        for line in folder.read():
            self._index(line)
        self.earlier_uses = self._logs.earlier_uses() if self._reuses else frozenset()
        self.first_span = max(self._entries, default=-1) + 1
        self._stages: list[_StageKeys] = []
        self._stages_journaled = 0
        self._choices_journaled = 0
        self._adoptable: dict[int, Succeeded] = {}  # By span.
        self._digests: dict[int, int] = {}  # Of the spans that this run has used or done.
        self._revised: set[int] = set()
        self._newly_freed: set[int] = set()
        self._commits: list[_Commit] = []  # Not yet in the journal.
        self._unclosed: dict[
            int, _Commit
        ] = {}  # By attempt, those that wait for a `per_worker` object's `close`.
        self._written: list[Location] = []
        self._recall_division()

    def fingerprint_functions(self) -> None:
        """Before they run, for functions that do so in this process and can change what they refer to."""
        with self._resolved.plan.project:
            self._fingerprints.modules_referred_to()

    @property
    def size(self) -> int:
        return sum(entry.size for span, entry in self._entries.items() if span not in self._freed)

    @property
    def has_work(self) -> bool:
        return bool(self._entries)

    def _index(self, line: Line) -> None:
        if isinstance(line, Entry):
            self._entries[line.span] = line
            self._by_key[line.key][line.span] = None
            self._freed.discard(line.span)
        elif isinstance(line, Freed):
            self._freed |= line.spans
        elif isinstance(line, Used):
            self._logs.recall(line)
        else:
            self._earlier.append(line)

    def _recall_division(self) -> None:
        """Has the planner divide the job as an earlier run did, since only then are the tasks the same."""
        # A checkpoint's reducers run again anyway if the input has changed, and may then suit today's workers.
        leeway = 0 if self._is_checkpoint else _SIMILAR_SIZE * self._input_size
        for line in self._earlier:
            if (
                isinstance(line, Divided)
                and line.job.is_like(self._job)
                and abs(line.input_size - self._input_size) <= leeway
            ):
                self._planner.choices = dict(line.choices)

    def hear(self, message: Ready | Succeeded) -> None:
        if isinstance(message, Ready):
            self._lasting_folders.update(filter(None, [message.kept]))
            if message.outdated is not None:
                self._logs.answer(message.outdated)
                self._ready.append(time.monotonic())
        elif message.usage:
            self._used[message.attempt] = self._logs.extend(message.usage)

    def awaits_workers(self) -> bool:
        """On this machine, one answers for all. Each host of a cluster may have its own copy of a file."""
        if not self.earlier_uses:
            return False
        if not self._ready:
            return True
        lacks_hosts = self._backend.place != "local" and len(self._ready) < self._backend.workers
        return lacks_hosts and time.monotonic() - self._ready[0] < _SLOW_HOST_SECONDS

    def is_keeping(self) -> bool:
        return self._reuses or time.monotonic() - self._began >= KEEP_AFTER

    def commit_after(self) -> float:
        """The seconds that an attempt may now work before it commits. The commit takes a moment too."""
        elapsed = time.monotonic() - self._began
        if self._backend.name == "inline" and not self.is_keeping():
            return KEEP_AFTER - elapsed  # This process can begin the journal only between two attempts.
        return 0.9 * max(KEEP_AFTER, elapsed / 10)

    # Keys

    @cached_property
    def _fingerprints(self) -> "Fingerprints":
        from minimr.resume.fingerprint import Fingerprints

        return Fingerprints(self._planner.functions(), self._modules)

    @cached_property
    def _loaded_code(self) -> "LoadedCode":
        from minimr.resume.loaded_code import LoadedCode

        return LoadedCode(self._fingerprints, self._began_at)

    @cached_property
    def _script_state(self) -> "Fingerprint":
        """What can change a function's results, although the function does not name it."""
        from minimr.resume.fingerprint import Fingerprint

        numbers, found = decimal.getcontext(), Fingerprint()
        for name, value in {
            "the version of minimr": VERSION,
            "the version of Python": sys.version_info[:2],
            "Python's -O flag": sys.flags.optimize,
            "Python's UTF-8 mode": sys.flags.utf8_mode,
            "the decimal context": (
                numbers.prec,
                numbers.rounding,
                numbers.Emin,
                numbers.Emax,
                repr(numbers.traps),
            ),
            "the locale": locale.setlocale(locale.LC_ALL),
            "the time zone": (os.environ.get("TZ"), time.tzname, time.timezone),
        }.items():
            found.add_part(f"{name} has changed", self._fingerprints.of(value).digest)
        return found

    def _keys(self, own: _StageKeys) -> list[TaskKey | str]:
        if own.keys:
            return own.keys
        from minimr.resume.fingerprint import NoFingerprint, NoStamp

        # The tasks of a pipeline differ only in their sources.
        rests: dict[tuple[int, ...], tuple[Fingerprint, bytes]] = {}
        with self._resolved.plan.project:
            for spec in own.stage.specs:
                source, *rest = spec.task if isinstance(spec.task, FusedTask) else [spec.task]
                try:
                    if (same := tuple(map(id, rest))) not in rests:
                        rests[same] = self._fingerprints.of_task(rest)
                    code, digest = self._fingerprints.of_task((source, own.revised))
                except NoStamp:
                    own.keys.append(f"its input has no ETag or time of change{_naming(spec.label)}")
                    continue
                except NoFingerprint as error:
                    own.keys.append(f"it cannot be fingerprinted: {error}")
                    continue
                code.include(rests[same][0])
                code.include(self._script_state)
                own.code.setdefault(code.digest, code)
                own.keys.append(TaskKey(digest, code.digest, rests[same][1]))
        return own.keys

    def _digests_of(self, loaded: "Loaded", own: _StageKeys, key: TaskKey) -> Mapping[str, bytes] | str:
        """Of the code that a task had loaded, as it is in this run. Or why there are none."""
        from minimr.resume.fingerprint import NoFingerprint

        if (key.code, loaded) not in self._loaded_digests:
            try:
                self._loaded_digests[key.code, loaded] = self._loaded_code.digests(loaded, own.code[key.code])
            except NoFingerprint as error:
                self._loaded_digests[key.code, loaded] = f"it cannot be fingerprinted: {error}"
        return self._loaded_digests[key.code, loaded]

    # Reusing

    def begin_stage(self, number: int, stage: Stage, read: Iterable[int]) -> list[tuple[KeptSpan, ...]]:
        """Each task's kept spans. The stage replaces any from `number` on, and can `read` the files of these spans."""
        revised_spans = sorted(self._revised.intersection(read)) if self._revised else []
        revised = [(span, self._digests[span]) for span in revised_spans]
        own = _StageKeys(stage, self._planner.notes[stage.step]["name"], revised)
        self._stages[number:] = [own]
        self._stages_journaled = min(self._stages_journaled, number)
        if not self._reuses:
            return [()] * len(stage.specs)
        # Two tasks of a job can be alike, but must not share one span.
        taken = {span for earlier in self._stages for span in earlier.adopted | earlier.committed}
        spans = []
        with self._resolved.plan.project:
            for task, key in enumerate(self._keys(own)):
                entries = [] if isinstance(key, str) else self._choose(key, own, task, taken)
                taken.update(entry.span for entry in entries)
                for entry in entries:
                    own.adopted.add(entry.span)
                    own.sizes[entry.span] = task, self._adoptable[entry.span].task_result.records_in
                ends = [START, *(end for entry in entries for end in (entry.start, entry.stop)), END]
                has_gap = ends[::2] != ends[1::2]
                if has_gap and not own.reason:
                    own.reason = own.refusals.get(task) or self._reason(own, task, key)
                spans.append(tuple(map(self._span, entries)))
        return spans

    def _choose(self, key: TaskKey, own: _StageKeys, task: int, taken: set[int]) -> list[Entry]:
        """The task's usable entries, in input order and without overlaps.

        Where two runs have done the same, the older counts, since later stages were planned from that.
        """
        chosen: list[Entry] = []
        for entry in map(self._entries.__getitem__, self._by_key.get(key, ())):
            overlaps = any(entry.start < other.stop and other.start < entry.stop for other in chosen)
            if entry.span in taken or overlaps:
                continue
            # A place in a shuffle is a number of slices, whose size depends on the budget.
            is_bound = own.stage.kind in ("reduce", "sort") and (entry.start, entry.stop) != (START, END)
            too_large = self._resolved.settings.memory and entry.budget.data > self._budget.data
            if is_bound and (too_large or own.budgets.get(task, entry.budget) != entry.budget):
                own.refusals[task] = "it was begun with another `memory`"
            elif refusal := self._change(entry, own) or self._restore(entry, own, task):
                own.refusals[task] = refusal
            else:
                chosen.append(entry)
                if is_bound:
                    own.budgets[task] = entry.budget
        return sorted(chosen, key=lambda entry: entry.start)

    def _change(self, entry: Entry, own: _StageKeys) -> str:
        """What the work has used that is now different, as a clause. Empty if nothing is."""
        if isinstance(now := self._digests_of(entry.loaded, own, entry.key), str):
            return now
        if now != entry.code:
            return _first_change(entry.code, now) or "the script has imported other modules"
        return self._logs.change(entry)

    def _restore(self, entry: Entry, own: _StageKeys, task: int) -> str:
        """Loads its result, and puts its parts and bad records where this run's go. Else says why it cannot."""
        try:
            result: Succeeded = pickle.loads(entry.result)
            if result.skipped.errors:  # Their cause may have passed.
                return "it had skipped errors under `max_errors`"
            if result.skipped.records and self._outputs.bad_records_folder and not result.skipped.path:
                return "its bad records were not kept"
            if not all(self._outputs.is_intact(part) for part in result.task_result.parts if part.remote):
                return _DAMAGED
            folders = dict.fromkeys(entry.files, self._outputs.bad_records_folder)
            for part in result.local_parts:
                folders[part.path] = own.stage.specs[task].task.sink.folder  # type: ignore[attr-defined]
            moved = {
                old: self._put_back(old, *entry.files[old], into) for old, into in folders.items() if into
            }
        except OSError:
            return _DAMAGED
        except Exception as error:  # Unpickling runs the user's code.
            return f"its kept result cannot be loaded ({type(error).__name__})"
        self._adoptable[entry.span] = result.with_files(moved)
        return ""

    def _put_back(self, old: str, kept: str, checksum: int, folder: str) -> str:
        if not is_private(os.path.dirname(kept)) or checksum_of(kept) != checksum:
            raise OSError(f"{kept} is damaged")
        path = os.path.join(folder, f"{os.urandom(6).hex()}-{os.path.basename(old)}")
        # With links, an edit of one output would show in every other that the checkpoint has served.
        if self._is_checkpoint:
            sync(shutil.copyfile(kept, path))
        else:
            link_or_copy(kept, path)
        return path

    def _span(self, entry: Entry) -> KeptSpan:
        self._digests[entry.span] = entry.digest
        if entry.revised:
            self._revised.add(entry.span)
        at = entry.location
        readable = at is None or (entry.span not in self._freed and self._is_there(at, entry.digest >> 32))
        return KeptSpan(entry.span, entry.start, entry.stop, entry.digest, at and at.host, readable)

    def _is_there(self, location: Location, size: int) -> bool:
        """Its checksums are left to its readers."""
        last = [(size - 1, 1)]
        try:
            if location.host == SHARED_DISK:
                return all(read_local(location.path, last))
            return all(self._backend.fetch(location, last))
        except OSError:
            return False

    def adopt(self, span: int, attempt: int) -> Succeeded:
        return self._adoptable.pop(span)._replace(attempt=attempt)

    def budget_for(self, span: TaskSpan) -> Budget | None:
        return self._stages[span.stage].budgets.get(span.task.number)

    def _reason(self, own: _StageKeys, task: int, key: TaskKey | str) -> str:
        """Why a task must run, from how its key differs from those that earlier runs had for the stage."""
        if isinstance(key, str):
            return key
        planned = (line for line in self._earlier if isinstance(line, Planned))
        stage = own.step, own.stage.kind
        alike = [line for line in planned if (line.step, line.kind) == stage and line.job.is_like(self._job)]
        known = {other for line in alike for other in line.keys}
        if not alike:
            return "no earlier run had come so far" if self.first_span else "no work was kept"
        if key in known:
            return next((line.unkept for line in reversed(alike) if line.unkept), "it was not finished")
        if all(other.code != key.code for other in known):
            before = (parts for line in reversed(alike) for parts in line.parts)
            changes = (_first_change(parts, own.code[key.code].parts) for parts in before)
            return next(filter(None, changes), "its code has changed")
        if all(other.options != key.options for other in known):
            return "its options have changed"
        return f"its input is new or has changed{_naming(own.stage.specs[task].label)}"

    def note_reuse(self, record: RunRecord) -> None:
        notes: dict[str, ReuseNote] = {}
        shares: defaultdict[str, dict[str, tuple[int, int]]] = defaultdict(dict)
        for own in self._stages if self._reuses else ():
            note = notes.setdefault(own.step, ReuseNote(step=own.step, reused=0, run=0, reason=""))
            note["reused"] += len(own.adopted - own.committed)
            note["run"] += len(own.committed)
            lost = _DAMAGED if own.committed else ""
            note["reason"] = note["reason"] or own.reason or lost
            for span, (task, records) in own.sizes.items():
                for step, part in own.parts_of_steps(task).items():
                    reused, whole = shares[step].get(part, (0, 0))
                    shares[step][part] = reused + records * (span not in own.committed), whole + records
        if notes:
            record["reuse"] = list(notes.values())
            for noted in record["steps"]:
                noted["reused"] = shares[noted["name"]]

    # Keeping

    def commit(self, span: TaskSpan, result: Succeeded) -> None:
        digest = result.task_result.digest
        if self._digests.setdefault(span.id, digest) != digest:
            self._digests[span.id] = digest
            self._revised.add(span.id)
        self._newly_freed.discard(span.id)
        self._stages[span.stage].committed.add(span.id)
        self._stages[span.stage].sizes[span.id] = span.task.number, result.task_result.records_in
        self._written += filter(None, [result.task_result.location])
        used, result = self._used.pop(result.attempt), result._replace(usage=None)
        commit = _Commit(self._stages[span.stage], span, result, span.id in self._revised, used)
        if result.unclosed:
            self._unclosed[result.attempt] = commit
        else:
            self._commits.append(commit)

    def note_closed(self, attempts: Iterable[int]) -> None:
        commits = (self._unclosed.pop(attempt) for attempt in attempts if attempt in self._unclosed)
        self._commits += [commit for commit in commits if commit.span.winner == commit.result.attempt]

    def save(self) -> None:
        """Brings the journal up to date, if the run keeps its work."""
        if not (self._commits or self._newly_freed) or not self.is_keeping():
            return
        commits, self._commits = self._commits, []
        with self._resolved.plan.project:
            done: list[Line] = list(filter(None, map(self._entry, commits)))
        if self._newly_freed:
            done.append(Freed(frozenset(self._newly_freed)))
            self._newly_freed.clear()
        lines: list[Line] = list(map(self._planned, self._stages[self._stages_journaled :]))
        if len(self._planner.choices) != self._choices_journaled:
            lines.append(self._divided())
        self._stages_journaled, self._choices_journaled = len(self._stages), len(self._planner.choices)
        try:
            self.folder.append([*lines, *self._logs.unjournaled(), *done])
        except OSError as error:
            if self._is_checkpoint:
                raise JobFailed(
                    f"Cannot write to the `checkpoint` folder {self.folder.path}: {error.strerror}."
                ) from None
            return
        self._logs.note_journaled()
        if lines and not self._is_checkpoint:
            self.folder.register()
        for line in done:
            self._index(line)

    def _planned(self, own: _StageKeys) -> Planned:
        keys = [key for key in self._keys(own) if not isinstance(key, str)]
        return Planned(
            self._job, own.step, own.stage.kind, keys, [code.parts for code in own.code.values()], own.unkept
        )

    def _divided(self) -> Divided:
        return Divided(self._job, self._input_size, dict(self._planner.choices))

    def _entry(self, commit: _Commit) -> Entry | None:
        """Makes the commit's files outlast the run. None if it cannot be kept."""
        own, span, result, revised, used = commit
        key, at = self._keys(own)[span.task.number], result.task_result.location
        if isinstance(key, str) or (at and os.path.dirname(at.path) not in self._lasting_folders):
            return None
        uploaded = [part.path for part in result.task_result.parts if part.remote]
        if uploaded and self._is_checkpoint:  # The planner has stored their records instead.
            return None
        loaded = self._loaded_code.loaded(used.modules, used.definitions)
        if isinstance(code := self._digests_of(loaded, own, key), str):
            if not own.unkept:
                own.unkept, self._stages_journaled = code, min(self._stages_journaled, span.stage)
            return None
        self._outputs.spared.update(uploaded)
        parents = [] if self._is_checkpoint else list(map(os.path.dirname, self._job.outputs))
        files = {}
        try:
            for number, path in enumerate(result.files):
                kept = self.folder.hold(path, f"{self.run}-{result.attempt}.{number}", parents)
                files[path] = kept, result.checksums.get(path) or checksum_of(kept)
            pickled = dumps(result)
        except (OSError, JobFailed):
            return None
        budget = own.budgets.get(span.task.number, self._budget)
        digest = result.task_result.digest
        place = span.id, span.start, span.stop, budget, digest, revised
        return Entry(self._job, key, *place, at, files, pickled, used.log, used.uses, loaded, code)

    def note_freed(self, spans: Collection[int]) -> None:
        self._newly_freed.update(spans)

    def end(self, succeeded: bool) -> None:
        """Decides what stays. The back end must still be up, to remove the files on other hosts."""
        with suppress(OSError, JobFailed):
            if self._is_checkpoint or not succeeded:
                self.save()
        known = [*self._written, *filter(None, (entry.location for entry in self._entries.values()))]
        if succeeded:
            self._outputs.spared.clear()
            self._entries = self._still_wanted() if self._is_checkpoint else {}
        if succeeded and self._entries:
            entries = self._entries.values()
            others = [line for line in self._earlier if not line.job.is_like(self._job)]
            own: list[Line] = [self._divided(), *map(self._planned, self._stages)]
            with suppress(OSError):
                self.folder.rewrite([*others, *own, *self._logs.lines_for(entries), *entries])
        staying = {entry.location for entry in self._entries.values()}
        if spent := [at for at in set(known) - staying if at.host != SHARED_DISK]:
            self._backend.discard(spent)

    def _still_wanted(self) -> dict[int, Entry]:
        """A checkpoint keeps what this run has used, and all that belongs to other jobs."""
        used = {span for own in self._stages for span in own.adopted | own.committed}
        entries = self._entries.items()
        return {span: entry for span, entry in entries if span in used or not entry.job.is_like(self._job)}

    def close(self) -> None:
        self.folder.close(list(self._entries.values()))

    def options(self, options: TaskOptions) -> TaskOptions:
        path, shared = self.folder.path, self._is_checkpoint
        return options._replace(kept=path, run=self.run, shared=shared, earlier_uses=self.earlier_uses)

    def advice(self) -> str:
        """For the message of a run that has not succeeded."""
        if not self.has_work:
            return ""
        kept = f"The finished work ({format_size(self.size)}) is kept"
        if self._is_checkpoint:
            return f"{kept} in the checkpoint. Run the job again to go on from there."
        return f"{kept} for a week. To go on from there, {how_to_resume()}"


def _first_change(before: Mapping[str, bytes], now: Mapping[str, bytes]) -> str:
    """Of two sets of `Fingerprint.parts`, the clause of the first that differs."""
    return next((change for change, digest in now.items() if before.get(change, digest) != digest), "")


def _naming(label: str | None) -> str:
    return f": {label}" if label else ""


def keep_work(
    resolved: ResolvedJob,
    planner: Planner,
    backend: Backend,
    budget: Budget,
    outputs: JobOutputs,
    cleanup: ExitStack,
    tell: Callable[[str], None],
) -> KeptWork | None:
    """None if the run has nowhere to keep its work."""
    settings = resolved.settings
    with uninterrupted():
        if (folder := _open_folder(resolved, tell)) is None:
            return None
        kept = KeptWork(folder, resolved, planner, backend, budget, outputs)
        cleanup.callback(kept.close)
    if backend.name == "inline":
        kept.fingerprint_functions()
    if kept.has_work and not settings.checkpoint and not settings.resume:
        tell(
            f"An earlier run has kept {format_size(kept.size)} of finished work, which stays until this one "
            f"succeeds. To reuse it, {how_to_resume()}"
        )
    return kept


def _open_folder(resolved: ResolvedJob, tell: Callable[[str], None]) -> KeptFolder | None:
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
