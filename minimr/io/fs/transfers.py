"""Writing, moving and deleting files at URLs, alike on object stores and on servers that have folders."""

import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from fsspec import AbstractFileSystem

from minimr.errors import JobFailed
from minimr.io.formats import Part
from minimr.io.fs.remote import REQUESTS_AT_ONCE, Url, concurrently

T = TypeVar("T")

CONDITION_FAILED = "PreconditionFailed"

_MIB = 1 << 20
_LEAST_BLOCK = 5 * _MIB  # S3 takes a file in at most 10,000 blocks of at least this size.
_MOST_BLOCKS = 9_000
_COPIES_OF_A_BLOCK = 4  # That a file system holds while it sends one.
_MOST_BUFFERED = 128 * _MIB
_LONGEST_COPY = 3600  # Seconds.


def has_folders(url: Url) -> bool:
    """As an SFTP server has, and an object store has not. fsspec's object stores are asynchronous."""
    return not url.call("reach", lambda fs, _: fs.async_impl)


def for_each(url: Url, action: Callable[[Any], T], items: Sequence[Any], most: int | None = None) -> list[T]:
    """Side by side on an object store. Elsewhere, each thread would need a connection of its own."""
    threads = min(most or REQUESTS_AT_ONCE, REQUESTS_AT_ONCE)
    return concurrently(action, items, 1 if has_folders(url) else threads)


def _write(url: Url, action: Callable[[Any, str], T]) -> T:
    def write(fs: Any, path: str) -> T:
        if not fs.async_impl:  # Asked to make a folder, an object store would make the bucket.
            fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        return action(fs, path)

    return url.call("write", write)


def put(url: Url, data: bytes) -> None:
    _write(url, lambda fs, path: fs.pipe_file(path, data))


def put_if(url: Url, data: bytes, etag: str | None) -> str | None:
    """S3's conditional write: only if the object has this ETag, or with None, only if there is no object.

    Gives None if it has written, and else S3's name for the reason.
    """

    def write(fs: Any, path: str) -> str | None:
        try:
            fs.pipe_file(path, data, **({"IfMatch": etag} if etag else {"IfNoneMatch": "*"}))
        except OSError as error:
            reason = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
            if reason not in (CONDITION_FAILED, "NotImplemented", "InvalidArgument"):
                raise
            return str(reason)
        return None

    return _write(url, write)


def upload_parts(parts: Sequence[Part], folder: Url, memory: int | None) -> list[Part]:
    """Moves local files into the folder, a block at a time, with buffers of about `memory` bytes in all."""
    memory = min(memory or _MOST_BUFFERED, _MOST_BUFFERED)
    largest = max((part.fingerprint[0] for part in parts), default=0)
    block = max(_LEAST_BLOCK, memory // _COPIES_OF_A_BLOCK, largest // _MOST_BLOCKS) // _MIB * _MIB
    threads = max(1, memory // (_COPIES_OF_A_BLOCK * min(block, largest + 1)))

    def upload(part: Part) -> Part:
        def send(fs: Any, path: str) -> None:
            with open(part.path, "rb") as source, fs.open(path, "wb", block_size=block) as target:
                shutil.copyfileobj(source, target, _MIB)

        _write(url := folder / os.path.basename(part.path), send)
        os.unlink(part.path)
        return part._replace(path=str(url), remote=True)

    return for_each(folder, upload, parts, threads)


def copy_or_move(source: Url, url: Url, size: int) -> None:
    """Makes a file of `size` bytes appear whole at `url`. A file system that cannot copy, as SFTP, renames."""

    def start(fs: Any, path: str) -> bool:
        copies = fs.async_impl or type(fs).mv is AbstractFileSystem.mv
        (fs.cp_file if copies else fs.mv)(source.call("reach", lambda _, own: own), path)
        return bool(copies)

    if not _write(url, start):
        return
    # Azure answers before it has finished a copy.
    pause, deadline = 0.01, time.monotonic() + _LONGEST_COPY
    while (info := url.info()) is None or info["size"] < size:
        if time.monotonic() > deadline or source.info() is None:
            raise JobFailed(f"Cannot write {url}: the copy of {source} has not arrived.")
        time.sleep(pause)
        pause = min(2 * pause, 5)


def delete(folder: Url, names: Sequence[str]) -> None:
    """Deletes files by their paths below `folder`, and the folders there that are then empty."""

    def delete_file(fs: Any, path: str) -> None:
        with suppress(FileNotFoundError):
            fs.rm_file(path)

    def delete_folder(fs: Any, path: str) -> None:
        with suppress(Exception):  # It is not empty. Each file system has its own error for that.
            fs.rmdir(path)

    for_each(folder, lambda name: (folder / name).call("delete", delete_file), names)
    if has_folders(folder):
        parents = {name[:end] for name in names for end, letter in enumerate(name) if letter == "/"}
        for parent in sorted(parents, reverse=True):
            (folder / parent).call("delete", delete_folder)
