"""A file's stored bytes, wherever they lie: on a disk, at a URL or in an archive."""

import io
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, BinaryIO, NamedTuple
from zlib import crc32

from minimr.errors import JobFailed, MinimrError
from minimr.io.fs.compression import Unpacking, compression_of
from minimr.io.fs.remote import RemoteBytes, SizedReader, Url, changed, stamp_of, without_secrets
from minimr.record import OutputRecord

SMALL_FILE = 1_000_000  # Up to this size, a remote file is fetched in one request.
_AHEAD = 8
_HOST = os.uname().nodename
_TARS = {".tar": None, ".tgz": "gzip", ".tbz2": "bz2", ".txz": "xz", ".tzst": "zstd"}


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Names the file in whatever goes wrong."""
    try:
        yield
    except EOFError:
        raise JobFailed(f"{name} is cut short: its compressed data ends too early.") from None
    except MinimrError:
        raise
    except Exception as error:  # Each decompressor has an error class of its own.
        cause = without_secrets(str(getattr(error, "strerror", None) or error))
        raise JobFailed(f"Cannot read {name}: {cause}.") from None


class Version(NamedTuple):
    """What a file was like when the job began. A local one may grow since, but not change in any other way."""

    size: int
    changed: int | str | None  # Its mtime, or what `stamp_of` finds for a remote file.
    host: str = ""  # That the inode is valid on, since others may number it differently.
    inode: int = 0
    edges: int = 0  # A checksum of its first and last bytes.
    # It shows a rewrite that kept the mtime, so a later run must know it. A chmod or a new hard link moves it
    # too, and those must not fail this run, so `check` leaves it out.
    ctime: int = 0
    copied: str | None = None  # For the copy of a remote file, what `stamp_of` found for the original.

    @classmethod
    def of(cls, path: str) -> "Version":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            status = os.fstat(descriptor)
            edges = _edges(descriptor, status.st_size)
        finally:
            os.close(descriptor)
        return cls(status.st_size, status.st_mtime_ns, _HOST, status.st_ino, edges, status.st_ctime_ns)

    def check(self, descriptor: int, path: str) -> None:
        status = os.fstat(descriptor)
        if status.st_size < self.size:
            raise JobFailed(f"{path} has become shorter since the job began.")
        replaced = self.host == _HOST and self.inode != status.st_ino
        rewritten = status.st_mtime_ns != self.changed and (
            status.st_size == self.size or _edges(descriptor, self.size) != self.edges
        )
        if replaced or rewritten:
            raise changed(path)


def _edges(descriptor: int, size: int) -> int:
    if size <= 2048:
        return crc32(os.pread(descriptor, size, 0))
    return crc32(os.pread(descriptor, 1024, 0) + os.pread(descriptor, 1024, size - 1024))


class Window(SizedReader):
    """Some bytes of another file, as a file of their own."""

    def __init__(self, file: BinaryIO, start: int, size: int) -> None:
        super().__init__(size)
        self._file = file
        self._start = start

    def readinto(self, buffer: Any) -> int:
        if (size := min(len(buffer), self._size - self._position)) <= 0:
            return 0
        self._file.seek(self._start + self._position)
        size = self._file.readinto(memoryview(buffer)[:size])  # type: ignore[attr-defined]
        if not size:
            raise OSError("it has become shorter since the job began")
        self._position += size
        return int(size)


class File(NamedTuple):
    """One version of one file. It can be pickled, and then holds the credentials that its URL needs."""

    path: str  # As users see it.
    version: Version
    source: "str | File | None" = None  # Where it lies, if not at `path`: a `Url`, a copy or an archive.
    member: int = 0  # In a tar archive, its offset. In a zip archive, its number.
    folders: tuple[tuple[str, str | None], ...] = ()  # The columns that its key=value folders stand for.
    output: OutputRecord | None = None  # Set if a manifest says that minimr wrote it.
    data: bytes | None = None  # Set once it has been fetched whole.

    @classmethod
    def local(cls, path: str) -> "File":
        try:
            return cls(path, Version.of(path))
        except OSError as error:
            raise JobFailed(f"Cannot read {path}: {error.strerror}.") from None

    @classmethod
    def named(cls, name: str) -> "File":
        """Stands for bytes that lie elsewhere, where only a name is needed."""
        return cls(name, Version(0, 0))

    @classmethod
    def remote(cls, url: Url, info: dict[str, Any]) -> "File":
        return cls(str(url), Version(info["size"], stamp_of(info)), url)

    @property
    def size(self) -> int:
        return self.version.size

    @property
    def archive(self) -> "File | None":
        return self.source if isinstance(self.source, File) else None

    @property
    def in_solid_archive(self) -> bool:
        """Whether all members before it must be unpacked to reach it."""
        return self.archive is not None and _tar_compression(self.archive.path) is not None

    @property
    def is_packed(self) -> bool:
        """Whether a place in its content can be reached only by unpacking all before it."""
        in_zip = self.archive is not None and _is_zip(self.archive.path)
        return compression_of(self.path) is not None or in_zip or self.in_solid_archive

    def fetched(self) -> "File":
        """For a file that is about to be opened several times: a small one is then read only once."""
        if self.data is not None or self.size > SMALL_FILE:
            return self
        if isinstance(self.source, Url):
            data = self.source.content() if self.size else b""
            if data is None or len(data) != self.size:
                raise changed(self.path)
            return self._replace(data=data)
        with self._opened() as file, reading(self.path):
            return self._replace(data=file.read(self.size))

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Checks the version also at the end, since a file can be rewritten while it is open."""
        if (data := self.fetched().data) is not None:
            yield io.BytesIO(data)
            return
        with self._opened() as file:
            # A local file may have grown.
            yield file if self.source else io.BufferedReader(Window(file, 0, self.size))

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        if isinstance(self.source, File):
            with _member(self.source, self) as member:
                yield member
        elif isinstance(self.source, Url):
            try:
                yield io.BufferedReader(RemoteBytes(self.source, self.size))
            except (JobFailed, GeneratorExit):
                self._check_remote(self.source)
                raise
            self._check_remote(self.source)
        else:
            with reading(self.path):
                file = open(self.source or self.path, "rb", buffering=0)  # noqa: SIM115
            with file:
                self.version.check(file.fileno(), self.path)
                yield file
                self.version.check(file.fileno(), self.path)

    def _check_remote(self, url: Url) -> None:
        if (info := url.info()) is None or File.remote(url, info).version != self.version:
            raise changed(self.path)

    def identity(self) -> tuple[Any, ...] | None:
        """The same in every run for as long as the file stays the same. None if nothing would tell a change."""
        version = self.version
        state: object = (version.changed, version.ctime, version.edges)
        if self.source:
            remote = version.changed if isinstance(self.source, Url) else version.copied
            state = self.archive.identity() if self.archive else remote
        return None if state is None else (self.path, self.size, state, self.folders, self.output)


def prefetched(files: Sequence[File]) -> Iterator[File]:
    """The files, of which small remote ones are fetched a few ahead, since a request is mostly waiting."""
    if len(files) < 2 or not any(isinstance(file.source, Url) for file in files):
        yield from files
        return
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_AHEAD) as pool:
        coming: deque[Any] = deque()
        for file in files:
            coming.append(pool.submit(file.fetched).result if isinstance(file.source, Url) else file.fetched)
            if len(coming) > _AHEAD:
                yield coming.popleft()()
        while coming:
            yield coming.popleft()()


def unpacking(file: BinaryIO, compression: str | None) -> BinaryIO:
    return io.BufferedReader(Unpacking(file, compression), 64 * 1024) if compression else file


def _is_zip(path: str) -> bool:
    return path[-4:].lower() == ".zip"


def _tar_compression(path: str) -> str | None:
    return compression_of(path) or _TARS.get(os.path.splitext(path)[1].lower())


def is_archive(path: str) -> bool:
    name = path[-12:].lower()
    return name.endswith((".zip", *_TARS)) or (compression_of(name) is not None and ".tar." in name[-8:])


@contextmanager
def open_archive(archive: File) -> Iterator[Any]:
    """A `ZipFile`, or the unpacked bytes of a tar archive."""
    with archive.open() as file:
        if _is_zip(archive.path):
            from zipfile import ZipFile

            with reading(archive.path):
                opened = ZipFile(file)
            yield opened
        else:
            yield unpacking(file, _tar_compression(archive.path))


# The archive that was read last stays open, or each member would cost a new pass over it.
_idle: list[tuple[File, Any, ExitStack]] = []


@contextmanager
def _member(archive: File, file: File) -> Iterator[BinaryIO]:
    try:
        last, opened, stack = _idle.pop()
    except IndexError:
        last, stack = None, ExitStack()
    with stack:
        if last != archive:
            stack.close()
            opened = stack.enter_context(open_archive(archive))
        with reading(file.path):
            if _is_zip(archive.path):
                member = opened.open(opened.infolist()[file.member])
            else:
                member = io.BufferedReader(Window(opened, file.member, file.size))
        with member:
            yield member
        _idle.append((archive, opened, stack.pop_all()))


def close_archives() -> None:
    while _idle:
        _idle.pop()[2].close()
