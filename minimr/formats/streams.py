"""A file's bytes, unpacked, and in an encoding that can be cut at line ends."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import BinaryIO

from minimr.errors import JobFailed
from minimr.formats.extensions import compression_of
from minimr.formats.layout import Layout


def wrong_encoding(encoding: str) -> str:
    return f"The bytes are not {encoding} text. Set `encoding` to the file's own, such as cp1252 or utf-16."


class Stream:
    """Reads `size` bytes at most from `file`, if that is given, and fails if there are fewer."""

    def __init__(self, file: BinaryIO, name: str, size: int | None = None) -> None:
        self.name = name
        self._file = file
        self._left = size

    def read(self, size: int) -> bytes:
        """Gives fewer bytes only at the end."""
        if self._left is None:
            return self._read(size)
        size = min(size, self._left)
        data = self._read(size)
        if len(data) < size:
            raise JobFailed(f"{self.name} has become shorter since the job began.")
        self._left -= size
        return data

    def _read(self, size: int) -> bytes:
        with _reading(self.name):
            return self._file.read(size)


class WholeStream(Stream):
    """A file from its first byte."""

    def __init__(self, raw: BinaryIO, file: BinaryIO, name: str, encoding: str | None) -> None:
        super().__init__(file, name)
        self.stored_bytes_read = raw.tell
        self._text = io.TextIOWrapper(file, encoding, newline="") if encoding else None
        self._pending = b""

    def read(self, size: int) -> bytes:
        if self._text is None:
            return super().read(size)
        if len(self._pending) < size:
            self._pending += self._recode(self._text, size - len(self._pending))
        data, self._pending = self._pending[:size], self._pending[size:]
        return data

    def _recode(self, text: io.TextIOWrapper, characters: int) -> bytes:
        with _reading(self.name):
            try:
                return text.read(characters).encode()
            except UnicodeError:
                raise JobFailed(f"{self.name}: {wrong_encoding(text.encoding)}") from None


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except EOFError:
        raise JobFailed(f"{name} is cut short: its compressed data ends too early.") from None
    except JobFailed:
        raise
    except Exception as error:  # Each decompressor has an error class of its own.
        raise JobFailed(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from None


def open_file(path: str) -> BinaryIO:
    with _reading(path):
        return open(path, "rb")


@contextmanager
def open_whole(path: str, layout: Layout) -> Iterator[WholeStream]:
    with ExitStack() as stack:
        raw = file = stack.enter_context(open_file(path))
        if module := compression_of(path):
            file = stack.enter_context(import_module(module).open(raw, "rb"))
        yield WholeStream(raw, file, path, layout.encoding if layout.recoded else None)


def is_seekable(path: str, layout: Layout) -> bool:
    """Whether the layout's offsets are places in the file as it is stored."""
    return not layout.recoded and compression_of(path) is None
