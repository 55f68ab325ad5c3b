"""A run's scratch folder: private to its owner, locked while in use, and cleared by the next run if not.

Beside the scratch folders lie those of kept work, which `resume.journal` fills. They are cleared here too.
"""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from zlib import crc32

from minimr.data.blobs import is_private, scratch_failure
from minimr.io.fs.locks import FolderLock
from minimr.util.machine import is_in_memory

KEPT_PREFIX = "minimr-kept-"
JOURNAL_NAME = "journal"
_KEPT_SECONDS = 7 * 24 * 3600
# macOS removes what has lain in these for three days, and kept work must last longer.
_PURGED_EARLY = ("/private/var/folders/", "/private/tmp/")


def cache_folder() -> str | None:
    for cache in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(cache):
            return os.path.join(cache, "minimr")
    return None


def scratch_parent(setting: str | None) -> str:
    """The folder that the `scratch` setting means, made if it is missing."""
    try:
        if setting:
            os.makedirs(setting, exist_ok=True)
            return setting
        # Spilling into memory would defeat its purpose.
        for folder in filter(None, (tempfile.gettempdir(), "/var/tmp", cache_folder())):
            with suppress(OSError):
                os.makedirs(folder, 0o700, exist_ok=True)
                is_purged = f"{os.path.realpath(folder)}/".startswith(_PURGED_EARLY)
                if os.access(folder, os.W_OK | os.X_OK) and not is_in_memory(folder) and not is_purged:
                    return folder
        return tempfile.gettempdir()
    except OSError as error:
        raise scratch_failure(setting or "of this system", error) from None


class Scratch:
    def __init__(self, parent: str | None) -> None:
        parent = scratch_parent(parent)
        try:
            _clear_dead_runs(parent)
            while True:
                self.path = tempfile.mkdtemp(prefix=_prefix(), dir=parent)
                self._lock = FolderLock(self.path)
                # Another run may clear it in the moment before it is locked.
                with suppress(FileNotFoundError):
                    if self._lock.acquire():
                        break
        except OSError as error:
            raise scratch_failure(parent, error) from None

    def remove(self) -> None:
        self._lock.release()


def _prefix() -> str:
    """A host clears up only after itself, since it may not see another host's locks."""
    return f"minimr-scratch-{host_marker()}-"


def _clear_dead_runs(parent: str) -> None:
    prefix = _prefix()
    for name in os.listdir(parent):
        lock = FolderLock(folder := os.path.join(parent, name))
        if name.startswith(KEPT_PREFIX) and (has_expired(folder) or _has_no_journal(folder)):
            remove_kept(folder)
        with suppress(OSError):  # It is gone already, or not yet locked.
            if name.startswith(prefix) and os.lstat(folder).st_uid == os.getuid() and lock.acquire(False):
                lock.release()


def host_marker() -> str:
    return f"{crc32(os.fsencode(os.uname().nodename)):08x}"


def has_expired(kept: str) -> bool:
    with suppress(OSError):
        return time.time() - os.lstat(kept).st_mtime > _KEPT_SECONDS
    return False


def _has_no_journal(kept: str) -> bool:
    """Whether a master on this host has made the folder, and has not lasted long enough to keep anything."""
    marker, journal = os.path.join(kept, host_marker()), os.path.join(kept, JOURNAL_NAME)
    return os.path.exists(marker) and not os.path.exists(journal)


def remove_kept(kept: str) -> bool:
    """Unless a run is using it, or it is another user's."""
    lock = FolderLock(kept)
    with suppress(OSError):
        if is_private(kept) and lock.acquire():
            try:
                for item in list(os.scandir(kept)):  # A link leads to more of the work, on another disk.
                    if item.is_symlink() and is_private(linked := os.readlink(item.path)):
                        shutil.rmtree(linked, ignore_errors=True)
            finally:
                lock.release()
            return True
    return False


def make_kept_folder(kept: str, scratch: str) -> None:
    """On a host that is not the master's, unless the worker's `scratch` is the better place."""
    parent = os.path.dirname(kept)
    with suppress(OSError):
        if is_in_memory(scratch) or not is_in_memory(parent):
            _clear_dead_runs(parent)
            os.mkdir(kept, 0o700)
