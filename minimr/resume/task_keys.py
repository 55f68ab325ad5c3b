"""A task's key: digests of its input, its code and its options."""

import decimal
import locale
import os
import sys
import time
from collections.abc import Mapping
from functools import cached_property

from minimr.resume.fingerprint import Fingerprint, Fingerprints, NoFingerprint, NoStamp
from minimr.resume.journal import TaskKey
from minimr.resume.loaded_code import Loaded, LoadedCode
from minimr.resume.stage import KeptStage
from minimr.task.task import FusedTask
from minimr.version import VERSION


class TaskKeys:
    """For one run, which began at the time `since`. Use it within the job's project.

    Where there is no key or no digest, a clause that says why stands in its place.
    """

    def __init__(self, fingerprints: Fingerprints, since: float) -> None:
        self.fingerprints = fingerprints
        self.loaded_code = LoadedCode(fingerprints, since)
        self._digests: dict[tuple[bytes, Loaded], Mapping[str, bytes] | str] = {}

    def of(self, stage: KeptStage) -> list[TaskKey | str]:
        if stage.keys:
            return stage.keys
        # The tasks of a pipeline differ only in their sources.
        rests: dict[tuple[int, ...], tuple[Fingerprint, bytes]] = {}
        for task, spec in enumerate(stage.specs):
            source, *rest = spec.task if isinstance(spec.task, FusedTask) else [spec.task]
            try:
                if (same := tuple(map(id, rest))) not in rests:
                    rests[same] = self.fingerprints.of_task(rest)
                code, digest = self.fingerprints.of_task((source, stage.revised))
            except NoStamp:
                stage.keys.append(f"its input has no ETag or time of change{stage.naming(task)}")
            except NoFingerprint as error:
                stage.keys.append(f"it cannot be fingerprinted: {error}")
            else:
                code.include(rests[same][0])
                code.include(self._script_state)
                stage.code.setdefault(code.digest, code)
                stage.keys.append(TaskKey(digest, code.digest, rests[same][1]))
        return stage.keys

    def digests_of(self, loaded: Loaded, code: Fingerprint) -> Mapping[str, bytes] | str:
        """Of what a task with this `code` had `loaded`, as it is in this run."""
        if (code.digest, loaded) not in self._digests:
            try:
                self._digests[code.digest, loaded] = self.loaded_code.digests(loaded, code)
            except NoFingerprint as error:
                self._digests[code.digest, loaded] = f"it cannot be fingerprinted: {error}"
        return self._digests[code.digest, loaded]

    @cached_property
    def _script_state(self) -> Fingerprint:
        """What can change a function's results, although the function does not name it."""
        own, found = decimal.getcontext(), Fingerprint()
        for name, value in {
            "the version of minimr": VERSION,
            "the version of Python": sys.version_info[:2],
            "Python's -O flag": sys.flags.optimize,
            "Python's UTF-8 mode": sys.flags.utf8_mode,
            "the decimal context": (own.prec, own.rounding, own.Emin, own.Emax, repr(own.traps)),
            "the locale": locale.setlocale(locale.LC_ALL),
            "the time zone": (os.environ.get("TZ"), time.tzname, time.timezone),
        }.items():
            found.add_part(f"{name} has changed", self.fingerprints.of(value).digest)
        return found
