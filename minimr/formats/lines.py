"""Lines, which end in LF, CRLF or CR, and their numbers."""

import os
from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache, partial
from typing import BinaryIO

from minimr.formats.streams import Stream, open_file

_STRIDE = 1 << 20


def count_lines(data: bytes) -> int:
    """The line ends in `data`."""
    feeds = data.count(b"\n")
    return feeds + data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else feeds


def with_line_feeds(data: bytes) -> bytes:
    """`data` with an LF, and nothing else, at the end of every line."""
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data if data.endswith(b"\n") else data + b"\n"


def pass_lines(stream: Stream, size: int) -> int:
    """Reads `size` bytes and counts their line ends."""
    lines, after_return = 0, False
    while size and (data := stream.read(min(size, _STRIDE))):
        lines += count_lines(data) - (after_return and data.startswith(b"\n"))
        size, after_return = size - len(data), data.endswith(b"\r")
    return lines


class LineIndex:
    """Counts lines only when asked, and then from the nearest place that it has counted to before."""

    def __init__(self, opener: Callable[[], BinaryIO], name: str, first_line: int = 1) -> None:
        self._opener = opener
        self._name = name
        self._known = [(0, first_line)]

    def line_at(self, offset: int) -> int:
        """The number of the line that starts at `offset`."""
        position = bisect_right(self._known, (offset + 1, 0))
        known, line = self._known[position - 1]
        if known < offset:
            with self._opener() as file:
                file.seek(known)
                line += pass_lines(Stream(file, self._name), offset - known)
            self._known.insert(position, (offset, line))
        return line


def line_in_file(path: str, offset: int) -> int:
    status = os.stat(path)
    return _index(path, (status.st_ino, status.st_size, status.st_ctime_ns)).line_at(offset)


# Shared by a worker's tasks, or each would count the file from its start again.
@lru_cache(maxsize=16)
def _index(path: str, version: tuple[int, int, int]) -> LineIndex:
    return LineIndex(partial(open_file, path), path)
