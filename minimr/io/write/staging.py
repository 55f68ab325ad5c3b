"""Publishing an output on a disk: it is made in a hidden folder beside its place, and renamed from there.

    .out.minimr-staging/     Its lock admits one run.
        3fa9c2d41b07/        The workspace.
        new                  The finished output: a folder, or one file.
        old                  The old folder, for a moment, on a file system that cannot swap two folders.
        sidecars-1234/       Sidecars that are not in their place, of the output whose inode is 1234.

So wherever a run stops, the next can put back an output that is missing, and then that output's own sidecars.
"""

import errno
import json
import os
import stat
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from minimr.errors import InvalidJob
from minimr.io.formats import Part
from minimr.io.fs.durable import link_or_copy, sync, sync_all
from minimr.io.fs.locks import FolderLock
from minimr.io.fs.permissions import EVERYONE, OWNER, mode_of, readers_of, write_text
from minimr.io.fs.storage import File
from minimr.io.read.run_records import shortened
from minimr.io.write.committer import Existing, names_collide
from minimr.io.write.named_files import folders_of
from minimr.io.write.target import Target
from minimr.record import MANIFEST_NAME, REPORT_NAME, SUCCESS_NAME

_CURRENT_FOLDER = -100  # AT_FDCWD
_SWAP = 2  # RENAME_EXCHANGE on Linux, RENAME_SWAP on macOS.
_TRIES = 5


class LocalDestination:
    """A `Destination` on a disk. Nothing is more readable than the job's inputs, or than what it replaces."""

    name_tag = ""

    def __init__(self, target: Target) -> None:
        self.path = target.path
        self.sidecars: Mapping[str, str] = {}
        self._target = target
        self._parent, name = os.path.split(target.path)
        self._staging = os.path.join(self._parent, f".{shortened(name)}.minimr-staging")
        # Named afresh by each run, in case a dead run's worker is still writing.
        self.workspace = self.local_folder = os.path.join(self._staging, os.urandom(6).hex())
        self._new = os.path.join(self._staging, "new")
        self._old = os.path.join(self._staging, "old")
        self._lock = FolderLock(self._staging)
        self._made: list[str] = []  # Parent folders that were missing.
        self._existing = Existing()
        self._old_sidecars: list[str] = []

    def check(self, taken: Collection[str]) -> Existing:
        self._existing = self._target.existing()
        self._old_sidecars, self.sidecars = self._target.sidecars(taken)
        return self._existing

    def open(self) -> None:
        self._readers = readers_of(self._target.inputs, self._parent)
        mode = self._readers if mode_of(self.path) & 0o044 else OWNER
        for tries_left in reversed(range(_TRIES)):
            try:
                _make_folders(self._parent, self._made)
                with suppress(FileExistsError):
                    os.mkdir(self._staging, mode)
                self._lock.acquire()
                break
            except FileNotFoundError:  # A run that is ending has just removed the folder, or its parents.
                if not tries_left:
                    raise
        if not self._lock.held:
            message = f"Another run is writing to {self._target.shown}."
            if not self._lock.supported:
                message += f" If not, remove {self._staging}: this file system has no locks."
            raise InvalidJob(message)
        self._recover()
        self._lock.empty()
        with suppress(OSError):  # A dead run may have left the folder more open.
            os.chmod(self._staging, os.stat(self._staging).st_mode & (mode | stat.S_ISGID))
        os.mkdir(self.workspace)

    def kept_file(self, name: str) -> File:
        return File.local(os.path.join(self.path, name))

    def fetch(self, parts: Sequence[Part], suffix: str) -> list[Part]:
        # A part that an earlier run has kept may have any name.
        for part in parts:
            os.rename(part.path, part.path + suffix)
        return [part._replace(path=part.path + suffix) for part in parts]

    def prepare(self, parts: Mapping[str, Part], kept: Collection[str], manifest: dict[str, Any]) -> None:
        one_file = self._target.one_file
        # The new files may have no bit of a mode that the old parts lack.
        allowed = self._readers
        listed = self._existing.manifest["files"] if self._existing.manifest else {}
        for name in self._existing.files:
            if (name in listed or os.path.basename(name).startswith("part-")) and not one_file:
                allowed &= mode_of(os.path.join(self.path, name))
        # A warm worker has the umask of the moment when it started, and the workspace has the present one.
        part_mode = os.stat(self.workspace).st_mode & 0o666 & allowed
        written = [] if one_file else self._make_subfolders([*parts, *kept])
        for name, part in parts.items():
            if os.path.lexists(path := self._new if one_file else os.path.join(self._new, name)):
                raise names_collide(self._target.shown, name)
            os.rename(part.path, path)
            with suppress(OSError):  # Not every file system has modes.
                os.chmod(path, part_mode)
        for name in kept:
            if name in self._existing.files:
                link_or_copy(os.path.join(self.path, name), os.path.join(self._new, name))
        for name, text in () if one_file else ((MANIFEST_NAME, json.dumps(manifest)), (SUCCESS_NAME, "")):
            written.append(os.path.join(self._new, name))
            write_text(written[-1], text, allowed)
        with suppress(OSError):  # There is no old output, or the file system has no modes.
            old_mode = stat.S_IMODE(os.stat(self.path).st_mode) & (self._readers | ~EVERYONE)
            os.chmod(self._new, old_mode | (stat.S_IRUSR if one_file else OWNER))
        self._sidecar_readers = allowed & mode_of(self._new)
        self._drafts = self._sidecars_aside(self._new)
        os.mkdir(self._drafts)
        sync_all(written)  # The workers have synced the parts.

    def _make_subfolders(self, names: Collection[str]) -> list[str]:
        """Makes `new` with all folders that these files need, and gives their paths."""
        folders = {"", *folders_of(names)}
        for folder in sorted(folders):
            try:
                os.mkdir(os.path.join(self._new, folder), self._readers)  # Their names quote data too.
            except FileExistsError:
                raise names_collide(self._target.shown, folder) from None
        return [os.path.join(self._new, folder) for folder in folders]

    def draft(self, sidecar: str) -> str:
        final = self.sidecars[sidecar]
        # The report comes after `publish`, and `_recover` must not find half of it.
        folder = self.workspace if sidecar == REPORT_NAME else self._drafts
        path = os.path.join(folder, os.path.basename(final))
        # Earlier releases kept a folder's sidecars inside it.
        write_text(
            path, "", self._sidecar_readers & mode_of(final) & mode_of(os.path.join(self.path, sidecar))
        )
        self._sidecar_readers &= mode_of(path)  # The report, which comes last, quotes the others.
        return path

    def publish(self) -> None:
        # The old sidecars go first, so that no record ever lies beside an output that it does not describe.
        aside = self._sidecars_aside(self.path)
        os.mkdir(aside)
        for path in self._old_sidecars:
            os.rename(path, os.path.join(aside, os.path.basename(path)))
        if self._target.one_file or not os.path.exists(self.path):
            os.rename(self._new, self.path)
        elif not exchange(self._new, self.path):
            os.rename(self.path, self._old)
            os.rename(self._new, self.path)
        self._put_in_place(self._drafts)
        for folder in {self._parent, *map(os.path.dirname, self._made)}:
            sync(folder)
        self._made.clear()

    def _sidecars_aside(self, output: str) -> str:
        inode = os.lstat(output).st_ino if os.path.lexists(output) else "none"
        return os.path.join(self._staging, f"sidecars-{inode}")

    def _put_in_place(self, folder: str) -> None:
        for name in os.listdir(folder) if os.path.isdir(folder) else ():
            if not os.path.lexists(path := os.path.join(self._parent, name)):
                os.rename(os.path.join(folder, name), path)

    def _recover(self) -> None:
        """Undoes or completes a `publish` that was cut short."""
        is_half_swapped = os.path.exists(self._old) and os.path.exists(self._new)
        if is_half_swapped and not self._target.one_file and not os.path.lexists(self.path):
            os.rename(self._old, self.path)
        self._put_in_place(self._sidecars_aside(self.path))

    def close(self) -> None:
        if self._lock.held:
            try:
                self._recover()
            except OSError:  # The old output stays here for the next run to put back.
                self._lock.release(remove=False)
            self._lock.release()
        for folder in reversed(self._made):
            with suppress(OSError):  # Someone else has put something there.
                os.rmdir(folder)


def exchange(first: str, second: str) -> bool:
    """Swaps two paths in one step. False if that could not be done, and then nothing has changed."""
    try:
        import ctypes

        library = ctypes.CDLL(None)
        a, b = os.fsencode(first), os.fsencode(second)
        if sys.platform == "darwin":
            return not library.renamex_np(a, b, _SWAP)
        return not library.renameat2(_CURRENT_FOLDER, a, _CURRENT_FOLDER, b, _SWAP)
    except (ImportError, OSError, AttributeError):
        return False


def _make_folders(path: str, made: list[str]) -> None:
    """Like `os.makedirs`, but adds each folder that it makes to `made`, even if it then fails."""
    if not os.path.isdir(path):
        _make_folders(os.path.dirname(path), made)
        try:
            os.mkdir(path)
        except FileExistsError:
            if not os.path.isdir(path):
                raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), path) from None
        else:
            made.append(path)
