"""Making what was written survive a power cut."""

import errno
import os
import shutil
import sys
from contextlib import suppress

from minimr.io.fs.remote import concurrently

_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)
_FEW_FILES = 16


def sync_descriptor(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        # There, fsync leaves the bytes in the drive's cache. Not every file system has this call.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync(path: str) -> None:
    """Syncs a file's bytes or a folder's names, where the file system can."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def sync_all(paths: list[str]) -> None:
    """Many files are synced side by side, so that the file system can write them in one commit."""
    concurrently(sync, paths, _FEW_FILES if len(paths) > _FEW_FILES else 1)


def link_or_copy(source: str, target: str) -> None:
    """Gives a file a second name, which must be new.

    Across disks, or on one without hard links, that is a synced copy with the same mode and times.
    """
    try:
        os.link(source, target)
    except OSError:
        # Private until it has the source's mode. A target that exists fails here, as it did for the link.
        os.close(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        try:
            sync(shutil.copy2(source, target))
        except BaseException:
            os.unlink(target)
            raise
