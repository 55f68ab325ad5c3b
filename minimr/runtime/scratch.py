"""A run's scratch folder: private to its owner, locked while in use, and cleared by the next run if not."""

import fcntl
import os
import shutil
import tempfile

from minimr.shuffle.blobs import scratch_failure

_PREFIX = "minimr-scratch-"


def lock_folder(path: str) -> int | None:
    """A descriptor that holds the folder's lock until it is closed, or None if the lock is taken."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Whoever held the lock before may have removed the folder.
        if os.path.samestat(os.fstat(descriptor), os.stat(path)):
            return descriptor
    except (BlockingIOError, FileNotFoundError):
        pass
    os.close(descriptor)
    return None


def scratch_parent(setting: str | None) -> str:
    """The folder that the `scratch` setting means, made if it is missing."""
    try:
        parent = setting or tempfile.gettempdir()
        os.makedirs(parent, exist_ok=True)
    except OSError as error:
        raise scratch_failure(setting or "of this system", error) from None
    return parent


class Scratch:
    def __init__(self, parent: str | None) -> None:
        parent = scratch_parent(parent)
        try:
            _clear_dead_runs(parent)
            lock = None
            while lock is None:  # Another run may clear the folder in the moment before it is locked.
                self.path = tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
                lock = _lock_if_there(self.path)
        except OSError as error:
            raise scratch_failure(parent, error) from None
        self._lock = lock

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        os.close(self._lock)


def _lock_if_there(path: str) -> int | None:
    try:
        return lock_folder(path)
    except FileNotFoundError:
        return None


def _clear_dead_runs(parent: str) -> None:
    for name in os.listdir(parent):
        path = os.path.join(parent, name)
        try:
            lock = lock_folder(path) if name.startswith(_PREFIX) else None
        except OSError:
            continue  # Another user's, or gone already.
        if lock is not None:
            if os.fstat(lock).st_uid == os.getuid():
                shutil.rmtree(path, ignore_errors=True)
            os.close(lock)
