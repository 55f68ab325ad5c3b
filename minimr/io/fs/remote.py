"""Files at URLs, through fsspec, which is imported only when a job has one."""

import io
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from minimr.errors import InvalidJob, JobFailed
from minimr.io.fs import web

T = TypeVar("T")

REQUESTS_AT_ONCE = 16
_TRIES = 4
_FIRST_PAUSE = 0.2
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, ValueError, TypeError)
# Digests and version numbers come before times, which may be in whole seconds.
_STAMPS = (
    "ETag",
    "etag",
    "generation",
    "blob_id",
    "sha",
    "mtime",
    "LastModified",
    "last_modified",
    "Last-Modified",
)
_NO_CHARACTER = "\uffff"


class AccessDenied(JobFailed):
    """The credentials do not allow a request."""


def changed(path: str) -> JobFailed:
    return JobFailed(f"{path} has been replaced or changed since the job began.")


def concurrently(call: Callable[[Any], T], items: Sequence[Any], threads: int = REQUESTS_AT_ONCE) -> list[T]:
    """For calls that mostly wait for a server or a disk."""
    if len(items) < 2 or threads < 2:
        return list(map(call, items))
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(call, items))


def is_url(path: str) -> bool:
    return "://" in path and path.partition("/")[0].endswith(":")


def shown(path: str) -> str:
    """A path as it may be shown: a URL loses its password, and its query, which may be a signature.

    >>> shown("https://me:secret@host/a.csv?sig=it's secret"), shown("s3://bucket/a?.csv")
    ('https://host/a.csv', 's3://bucket/a?.csv')
    """
    # Other than on the web, a question mark is a wildcard or part of a name, unless a signature follows.
    path = re.sub(r"(?is)(https?://[^?]*)\?.*", r"\1", path)
    path = re.sub(r"(?is)(://[^?]*)\?(.*&)?[\w-]*(sig|signature|token)=.*", r"\1", path)
    return re.sub(r"(?i)(https?://)[^/]*@|(://)[^/:]*:[^/]*@", r"\1\2", path)


def without_secrets(text: str) -> str:
    """The text, with each URL in it as it may be `shown`."""
    return re.sub(r"\S+", lambda word: shown(word[0]) if "://" in word[0] else word[0], text)


class Url(str):
    """As text, a URL without its credentials, so that no message or record can show them."""

    address: str
    options: Mapping[str, Any]

    def __new__(cls, address: str, options: Mapping[str, Any] | None = None) -> "Url":
        url = super().__new__(cls, shown(address) if "@" in address or "?" in address else address)
        url.address, url.options = address, options or {}
        return url

    def __reduce__(self) -> tuple[Any, ...]:
        return Url, (self.address, self.options)

    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self.address.rstrip('/')}/{name}", self.options)

    @property
    def parent(self) -> "Url":
        return Url(self.address.rstrip("/").rpartition("/")[0], self.options)

    @property
    def is_web(self) -> bool:
        return self[:8].lower().startswith(("http://", "https://"))

    @property
    def is_s3(self) -> bool:
        return self.startswith(("s3://", "s3a://"))

    @property
    def is_object_store(self) -> bool:
        """Whether its folders are only parts of names, so that one paged listing covers any depth."""
        return self.is_s3 or self.startswith(("gs://", "gcs://"))

    def _resolved(self) -> tuple[Any, str]:
        """The file system, and the path in it."""
        from fsspec.core import url_to_fs

        if self.is_web:
            return web.file_system(self, self.options), web.encoded(self.address)
        if re.match(r"(zip|tar)://|.*::\w+://", self.address):
            return url_to_fs(self.address, **self.options)  # type: ignore[no-any-return]
        # fsspec would take any `::` for a link in a chain of file systems, like those above.
        fs, path = url_to_fs(self.address.replace("::", _NO_CHARACTER), **self.options)
        return fs, path.replace(_NO_CHARACTER, "::")

    def call(self, doing: str, action: Callable[[Any, str], T]) -> T:
        """Calls `action` with the file system and the path in it, and again after an error that may pass."""
        pause = _FIRST_PAUSE
        while True:
            try:
                return action(*self._resolved())
            except ImportError as error:
                advice = "Install minimr's `s3` extra, or s3fs itself" if self.is_s3 else error
                raise InvalidJob(f"{self} needs a package that is missing. {advice}.") from None
            except Exception as error:  # Each file system has error classes of its own.
                if _is_lasting(error) or pause >= _FIRST_PAUSE * 3 ** (_TRIES - 1):
                    # Without the error as its cause, since its text and its frames may hold credentials.
                    kind = AccessDenied if _is_denial(error) else JobFailed
                    raise kind(f"Cannot {doing} {self}: {self._cause(error)}.") from None
            time.sleep(pause)
            pause *= 3

    def _cause(self, error: Exception) -> str:
        text = "it does not exist" if isinstance(error, FileNotFoundError) else str(error) or repr(error)
        text = without_secrets(text)
        for secret in _secrets(self.options):
            text = text.replace(secret, "***")
        return text.rstrip(".")

    def content(self) -> bytes | None:
        """None if there is no such file."""

        def fetch(fs: Any, path: str) -> bytes | None:
            try:
                return bytes(fs.cat_file(path))
            except (FileNotFoundError, NotADirectoryError):
                return None

        return self.call("read", fetch)

    def info(self) -> dict[str, Any] | None:
        """fsspec's facts about the file or folder, or None if there is none."""

        def ask(fs: Any, path: str) -> dict[str, Any] | None:
            fs.invalidate_cache()
            try:
                info = dict(fs.info(path))
            except FileNotFoundError as error:
                # For the web, fsspec says this whatever has gone wrong.
                if self.is_web and error.__cause__ and getattr(error.__cause__, "status", 0) != 404:
                    raise error.__cause__ from None
                return None
            return info | {"type": "directory"} if self.is_web and web.is_index_page(info) else info

        return self.call("read", ask)

    def children(self, required: bool = False) -> dict[str, dict[str, Any]]:
        """The facts about what this folder holds, by name. One that does not exist is empty, unless `required`.

        A folder's name ends in a slash, since an object may have the same name. On the web, the facts include
        the "address" that was linked, and a name may lead into a subfolder.
        """

        def listing(fs: Any, path: str) -> dict[str, dict[str, Any]]:
            fs.invalidate_cache()
            try:
                if self.is_web:
                    return web.links(fs, path)
                listed = fs.ls(path, detail=True)
            except (FileNotFoundError, NotADirectoryError):
                if required:
                    raise
                return {}
            found = {}
            for info in listed:
                if (own := info["name"].rstrip("/")) != path.rstrip("/"):
                    info = fs.info(own) if info["type"] == "link" else info
                    found[own.rpartition("/")[2] + "/" * (info["type"] == "directory")] = info
            return found

        return self.call("list", listing)

    def below(self, required: bool = False) -> dict[str, dict[str, Any]]:
        """The facts about all files below this folder, by relative path."""

        def listing(fs: Any, path: str) -> dict[str, dict[str, Any]]:
            fs.invalidate_cache()
            root = path.rstrip("/") + "/"
            return {
                name[len(root) :]: info
                for name, info in fs.find(path, detail=True).items()
                if name.startswith(root) and not name.endswith("/")  # Consoles mark a folder so.
            }

        if self.is_object_store:
            return self.call("list", listing)
        # Elsewhere fsspec's `find` walks the folders, and leaves out those that it fails to list.
        found: dict[str, dict[str, Any]] = {}
        for name, info in self.children(required).items():
            if name.endswith("/"):
                found |= {name + inner: own for inner, own in (self / name[:-1]).below(required=True).items()}
            else:
                found[name] = info
        return found


def _is_denial(error: Exception) -> bool:
    return isinstance(error, PermissionError) or getattr(error, "status", None) in (401, 403)


def _is_lasting(error: Exception) -> bool:
    status = getattr(error, "status", None)
    if isinstance(status, int) and 400 <= status < 500:
        return status not in (408, 429)
    return isinstance(error, _LASTING) or "Credentials" in type(error).__name__


def _secrets(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif isinstance(value, str) and len(value) > 3 and not re.search("endpoint|region", str(key)):
            yield value


def stamp_of(info: Mapping[str, Any]) -> str | None:
    """What changes when the file does, or None if its file system tells nothing of the kind."""
    # adlfs puts quotes around an ETag in `info`, but not in a listing.
    return next((str(info[key]).strip('"') for key in _STAMPS if info.get(key)), None)


class SizedReader(io.RawIOBase):
    """A file of known size, whose `readinto` reads at `_position` and advances it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position


class RemoteBytes(SizedReader):
    """Fetches ranges of bytes as they are read."""

    def __init__(self, url: Url, size: int) -> None:
        super().__init__(size)
        self._url = url
        self._fetched = (0, b"")
        self._reach = 0

    def readinto(self, buffer: Any) -> int:
        start, data = self._fetched
        if not start <= self._position < start + len(data):
            if self._position >= self._size:
                return 0
            # Requests grow while the reading is sequential, since each has a high fixed cost.
            self._reach = min(4 * self._reach, 8_000_000) if self._position == start + len(data) else 0
            self._reach = max(self._reach, len(buffer), 128_000)
            start, end = self._position, min(self._position + self._reach, self._size)
            data = self._url.call("read", lambda fs, path: fs.cat_file(path, start=start, end=end))
            if len(data) != end - start:
                raise changed(self._url)
            self._fetched = start, data
        part = memoryview(data)[self._position - start :][: len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)
