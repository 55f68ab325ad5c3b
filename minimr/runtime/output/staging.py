"""The hidden folder beside an output. Its lock admits one run, and its contents tell how far that run came.

    new        the finished output: a folder, or one file
    _run.json  and the other companions, of a one-file output
    old        exists only while an output is being replaced in several steps, and holds what has made way

If `old` is found with `new` still there, the replacement is undone; without it, it is completed.
"""

import os
import shutil
from contextlib import suppress
from zlib import crc32

from minimr.errors import InvalidJob
from minimr.runtime.output.disk import exchange, make_folders, sync
from minimr.runtime.output.target import Target
from minimr.runtime.scratch import lock_folder

_LONGEST_NAME = 200
_TRIES = 5


class Staging:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._parent, name = os.path.split(target.path)
        if len(os.fsencode(name)) > _LONGEST_NAME:
            name = f"{crc32(os.fsencode(name)):08x}"
        self.path = os.path.join(self._parent, f".{name}.minimr-staging")
        self.new = os.path.join(self.path, "new")
        self._old = os.path.join(self.path, "old")
        self._made: list[str] = []
        self._lock: int | None = None

    def open(self) -> None:
        """Takes the lock, and clears up after a run that died."""
        for tries_left in reversed(range(_TRIES)):
            try:
                make_folders(self._parent, self._made)
                with suppress(FileExistsError):
                    os.mkdir(self.path)
                self._lock = lock_folder(self.path)
                break
            except FileNotFoundError:  # A run that is ending has just removed the folder, or its parents.
                if not tries_left:
                    raise
        if self._lock is None:
            raise InvalidJob(f"Another run is writing to {self._target.shown}.")
        self._settle()
        for entry in list(os.scandir(self.path)):
            if entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry.path)
            else:
                os.unlink(entry.path)

    def swap_in(self) -> None:
        target = self._target
        if target.one_file:
            # The old companions go first, so that no record ever lies beside a file that it does not describe.
            os.mkdir(self._old)
            for name, path in target.companions.items():
                with suppress(FileNotFoundError):
                    os.rename(path, os.path.join(self._old, name))
            os.rename(self.new, target.path)
            self._settle()
        elif not os.path.exists(target.path):
            os.rename(self.new, target.path)
        elif not exchange(self.new, target.path):
            os.rename(target.path, self._old)
            os.rename(self.new, target.path)
        for folder in {self._parent, *map(os.path.dirname, self._made)}:
            sync(folder)
        self._made.clear()

    def _settle(self) -> None:
        if not os.path.exists(self._old):
            return
        undo = os.path.exists(self.new)
        for name, path in self._target.companions.items():
            with suppress(FileNotFoundError):
                os.rename(os.path.join(self._old if undo else self.path, name), path)
        if undo and not self._target.one_file and not os.path.exists(self._target.path):
            os.rename(self._old, self._target.path)
        else:
            shutil.rmtree(self._old)

    def close(self) -> None:
        if self._lock is not None:
            # If the old output cannot be put back now, it stays here for the next run to restore.
            with suppress(OSError):
                self._settle()
                shutil.rmtree(self.path, ignore_errors=True)
            os.close(self._lock)
            self._lock = None
        for folder in reversed(self._made):
            with suppress(OSError):  # Someone else has put something there.
                os.rmdir(folder)
