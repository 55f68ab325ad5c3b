"""Choosing the kept spans that a run can take for its own, and saying why the other tasks must run."""

import os
import pickle
import shutil
from collections.abc import Mapping

from minimr.config.spec import Settings
from minimr.data.blobs import SHARED_DISK, Location, checksum_of, is_private, read_local
from minimr.io.fs.durable import link_or_copy, sync
from minimr.resume.history import History
from minimr.resume.journal import DAMAGED, Entry, TaskKey
from minimr.resume.stage import KeptStage
from minimr.resume.task_keys import TaskKeys
from minimr.scheduler.events import KeptSpan
from minimr.scheduler.outputs import JobOutputs
from minimr.scheduler.protocol import Backend, Succeeded
from minimr.task.budget import Budget
from minimr.task.range_tracker import END, START


class Adoption:
    """Use it within the job's project. A method that gives a clause gives an empty one if all is well."""

    def __init__(
        self,
        history: History,
        keys: TaskKeys,
        settings: Settings,
        budget: Budget,
        backend: Backend,
        outputs: JobOutputs,
    ) -> None:
        self.results: dict[int, Succeeded] = {}  # By span, from when it is chosen until the master takes it.
        self._history, self._keys = history, keys
        self._settings, self._budget = settings, budget
        self._backend, self._outputs = backend, outputs
        self._had_work = bool(history.entries)

    def choose(self, stage: KeptStage, task: int, taken: set[int]) -> list[Entry]:
        """The task's usable entries, in input order and without overlaps. They are added to those `taken`.

        Where two runs have done the same, the older counts, since later stages were planned from that.
        """
        key, chosen, refusal = self._keys.of(stage)[task], list[Entry](), ""
        for entry in () if isinstance(key, str) else self._history.entries_under(key):
            overlaps = any(entry.start < other.stop and other.start < entry.stop for other in chosen)
            if entry.span in taken or overlaps:
                continue
            # A place in a shuffle is a number of slices, whose size depends on the budget.
            is_bound = stage.reads_shuffle and (entry.start, entry.stop) != (START, END)
            too_large = self._settings.memory and entry.budget.data > self._budget.data
            if is_bound and (too_large or stage.budgets.get(task, entry.budget) != entry.budget):
                refusal = "it was begun with another `memory`"
            elif problem := self._change(entry, stage) or self._restore(entry, stage, task):
                refusal = problem
            else:
                chosen.append(entry)
                taken.add(entry.span)
                stage.spans[entry.span] = task, self.results[entry.span].task_result.records_in
                if is_bound:
                    stage.budgets[task] = entry.budget
        chosen.sort(key=lambda entry: entry.start)
        ends = [START, *(end for entry in chosen for end in (entry.start, entry.stop)), END]
        has_gap = ends[::2] != ends[1::2]
        if has_gap and not stage.reason:
            stage.reason = key if isinstance(key, str) else refusal or self._reason(stage, task, key)
        return chosen

    def _change(self, entry: Entry, stage: KeptStage) -> str:
        """What the span has used that is now different, as a clause."""
        if isinstance(now := self._keys.digests_of(entry.loaded, stage.code[entry.key.code]), str):
            return now
        if now != entry.code:
            return _first_change(entry.code, now) or "the script has imported other modules"
        return self._history.logs.change(entry)

    def _restore(self, entry: Entry, stage: KeptStage, task: int) -> str:
        """Loads its result, and puts its parts and bad records where this run's go. Else says why it cannot."""
        try:
            result: Succeeded = pickle.loads(entry.result)
            if result.skipped.errors:  # Their cause may have passed.
                return "it had skipped errors under `max_errors`"
            if result.skipped.records and self._outputs.bad_records_folder and not result.skipped.path:
                return "its bad records were not kept"
            if not all(self._outputs.is_intact(part) for part in result.task_result.parts if part.remote):
                return DAMAGED
            folders = dict.fromkeys(entry.files, self._outputs.bad_records_folder)
            for part in result.local_parts:
                folders[part.path] = stage.specs[task].task.sink.folder  # type: ignore[attr-defined]
            moved = {
                old: self._put_back(old, *entry.files[old], into) for old, into in folders.items() if into
            }
        except OSError:
            return DAMAGED
        except Exception as error:  # Unpickling runs the user's code.
            return f"its kept result cannot be loaded ({type(error).__name__})"
        self.results[entry.span] = result.with_files(moved)
        return ""

    def _put_back(self, old: str, kept: str, checksum: int, folder: str) -> str:
        if not is_private(os.path.dirname(kept)) or checksum_of(kept) != checksum:
            raise OSError(f"{kept} is damaged")
        path = os.path.join(folder, f"{os.urandom(6).hex()}-{os.path.basename(old)}")
        # With links, an edit of one output would show in every other that the checkpoint has served.
        if self._settings.checkpoint:
            sync(shutil.copyfile(kept, path))
        else:
            link_or_copy(kept, path)
        return path

    def span_of(self, entry: Entry) -> KeptSpan:
        at, is_freed = entry.location, entry.span in self._history.freed
        readable = at is None or (not is_freed and self._is_there(at, entry.digest >> 32))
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

    def _reason(self, stage: KeptStage, task: int, key: TaskKey) -> str:
        """Why a task must run, from how its key differs from those that earlier runs had for the stage."""
        alike = [line for line in self._history.planned if (line.step, line.kind) == (stage.step, stage.kind)]
        known = {other for line in alike for other in line.keys}
        if not alike:
            return "no earlier run had come so far" if self._had_work else "no work was kept"
        if key in known:
            return next((line.unkept for line in reversed(alike) if line.unkept), "it was not finished")
        if all(other.code != key.code for other in known):
            before = (parts for line in reversed(alike) for parts in line.parts)
            changes = (_first_change(parts, stage.code[key.code].parts) for parts in before)
            return next(filter(None, changes), "its code has changed")
        if all(other.options != key.options for other in known):
            return "its options have changed"
        return f"its input is new or has changed{stage.naming(task)}"


def _first_change(before: Mapping[str, bytes], now: Mapping[str, bytes]) -> str:
    """Of two sets of `Fingerprint.parts`, the clause of the first that differs."""
    return next((change for change, digest in now.items() if before.get(change, digest) != digest), "")
