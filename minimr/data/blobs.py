"""Scratch files: checksummed blobs of pickled data, appended by one attempt and read back from any host."""

import os
import pickle
import stat
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, BinaryIO, NamedTuple

from minimr.errors import JobFailed

Blob = tuple[int, int]  # Offset and size.


SHARED_DISK = ""  # The host of a file that every host can open by itself.


class Location(NamedTuple):
    host: str
    path: str


# Reads blobs from another host, and raises OSError if it cannot.
Fetch = Callable[[Location, Sequence[Blob]], list[bytes]]


class DataLost(Exception):
    """The scratch file that the span numbered `source` wrote is damaged or gone."""

    def __init__(self, source: int) -> None:
        super().__init__(source)
        self.source = source


class Unpicklable(JobFailed):
    """A record cannot leave its task."""


def scratch_failure(folder: str, error: OSError) -> JobFailed:
    return JobFailed(
        f"Cannot write to the scratch folder {folder}: {error.strerror}. "
        "Make room there, or set `scratch` to another folder."
    )


class BlobWriter:
    """Writes the scratch file of the span numbered `source`. The file appears with the first blob."""

    def __init__(self, path: str, source: int) -> None:
        self.path = path
        self.source = source
        self.size = 0
        self._checksum = 0
        self._file: BinaryIO | None = None

    @classmethod
    def temporary(cls, folder: str | None) -> "BlobWriter":
        """Its file has no name, and goes with this object."""
        import tempfile

        writer = cls(os.path.join(folder or tempfile.gettempdir(), ""), -1)
        try:
            writer._file = tempfile.TemporaryFile(dir=writer.path)  # noqa: SIM115
        except OSError as error:
            raise scratch_failure(os.path.dirname(writer.path), error) from None
        weakref.finalize(writer, writer._file.raw.close)
        return writer

    def read(self, blob: Blob) -> memoryview:
        assert self._file is not None
        return _checked(os.pread(self._file.fileno(), blob[1], blob[0]), blob, self.source)

    def append(self, data: bytes) -> Blob:
        checksum = _crc32(data).to_bytes(4, "little")
        try:
            if self._file is None:
                self._file = open(self.path, "w+b")  # noqa: SIM115
            self._file.write(data)
            self._file.write(checksum)
            self._file.flush()
        except OSError as error:
            raise scratch_failure(os.path.dirname(self.path), error) from None
        self._checksum = _crc32(checksum, self._checksum)
        blob = (self.size, len(data) + 4)
        self.size += blob[1]
        return blob

    @property
    def digest(self) -> int:
        """Tells whether another attempt wrote the same bytes."""
        return self.size << 32 | self._checksum

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            # Every blob is flushed, so what is still buffered belongs to a write that has already failed.
            file.raw.close()  # type: ignore[attr-defined]


def read_local(path: str, blobs: Sequence[Blob]) -> list[bytes]:
    # Opened for each read, so that any number of runs needs one descriptor.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return [os.pread(descriptor, size, offset) for offset, size in blobs]
    finally:
        os.close(descriptor)


def checksum_of(path: str) -> int:
    """Of a whole file, with its size."""
    checksum = 0
    with open(path, "rb", 0) as file:
        while data := file.read(1 << 20):
            checksum = _crc32(data, checksum)
        return file.tell() << 32 | checksum


class BlobReader:
    def __init__(self, locations: Mapping[int, Location], host: str, fetch: Fetch | None) -> None:
        self._locations = locations
        self._host = host
        self._fetch = fetch
        self.may_fetch = fetch is not None

    def at(self, source: int, location: Location) -> "BlobReader":
        """A reader of one file that no work of this job wrote."""
        return BlobReader({source: location}, self._host, self._fetch)

    def read(self, source: int, blobs: Sequence[Blob]) -> list[memoryview]:
        if not blobs:
            return []
        location = self._locations[source]
        try:
            if self._fetch is None or location.host in (self._host, SHARED_DISK):
                found = read_local(location.path, blobs)
            else:
                found = self._fetch(location, blobs)
        except OSError as error:
            raise DataLost(source) from error
        return [_checked(data, blob, source) for data, blob in zip(found, blobs)]


def _checked(data: bytes, blob: Blob, source: int) -> memoryview:
    content = memoryview(data)[:-4]
    if len(data) != blob[1] or _crc32(content).to_bytes(4, "little") != data[-4:]:
        raise DataLost(source)
    return content


def dumps(value: Any) -> bytes:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception:
        # Classes defined inside a function can only travel by value.
        import cloudpickle

        try:
            return bytes(cloudpickle.dumps(value, pickle.HIGHEST_PROTOCOL))
        except Exception as error:
            raise Unpicklable(
                f"A record cannot be passed on, because it cannot be pickled: {error}"
            ) from None


def is_private(path: str) -> bool:
    """Whether this is no link, and only this user can change it."""
    try:
        status = os.lstat(path)
    except OSError:
        return False
    others = status.st_mode & stat.S_IWOTH or (
        status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)
    )
    return status.st_uid == os.geteuid() and not stat.S_ISLNK(status.st_mode) and not others


def _is_own_group(number: int) -> bool:
    """Many systems give each user a group of their own, and let it write in every new folder."""
    import grp
    import pwd

    with suppress(KeyError):
        group = grp.getgrgid(number)
        return os.geteuid() != 0 and group.gr_name == pwd.getpwuid(os.geteuid()).pw_name and not group.gr_mem
    return False


def _crc32(data: bytes | memoryview, start: int = 0) -> int:
    if len(data) < 32_000:
        return zlib.crc32(data, start)
    from zlib_ng import zlib_ng  # Several times as fast, but a small job would feel its import.

    return zlib_ng.crc32(data, start)
