"""A block's bytes: cut from a file, kept as replicas, and read by a map task.

Each block can be parsed alone, and put together they are the file. No byte is handed out before its
checksum has matched.
"""

import os
import stat
from collections.abc import Iterator, Sequence
from functools import partial
from hashlib import sha256
from itertools import pairwise
from typing import Any, NamedTuple

from minimr.data.batch import NO_TASK, ReadContext
from minimr.errors import InvalidJob, JobFailed
from minimr.io.formats import Reading, Request, format_named
from minimr.io.formats.lines import read_bytes
from minimr.io.fs.compression import compression_of
from minimr.io.fs.storage import File
from minimr.io.read.boundaries import chunks, line_start
from minimr.io.read.layout import BLOCK, Layout
from minimr.io.read.streams import ByteStream, count_lines, line_in_file
from minimr.record import BAD_REPLICAS
from minimr.util.units import ceil_div


class Extent(NamedTuple):
    offset: int
    size: int
    first_line: int
    sha256: str


class Original(NamedTuple):
    """A file on its way into the store, and where its blocks lie in it."""

    path: str
    layout: Layout
    extents: list[Extent]

    def read(self, number: int) -> bytes:
        extent = self.extents[number]
        with open(self.path, "rb") as file:
            file.seek(extent.offset)
            data = file.read(extent.size)
        if sha256(data).hexdigest() != extent.sha256:
            raise _changed(self.path)
        return data

    def records(self, number: int, columns: Sequence[str] | None) -> Reading:
        offset, _, first_line, _ = self.extents[number]
        return read_bytes(self.read(number), offset, first_line, self.layout, self.path, Request(columns, 0))


def stamp_of(path: str) -> tuple[int, ...]:
    """Its size, and more that changes when the file does."""
    try:
        status = os.stat(path)
    except OSError as error:
        raise InvalidJob(f"Cannot read {path}: {error.strerror}.") from None
    if not stat.S_ISREG(status.st_mode):
        raise InvalidJob(f"{path} is not a plain file. The store takes one file at a time, and no pipes.")
    return status.st_size, status.st_ino, status.st_mtime_ns


def cut(path: str, stamp: tuple[int, ...], layout: Layout, block_size: int) -> Original:
    """`stamp` is from before the file's layout was found. The header is in the first block."""
    refusal = f"{path} cannot be cut into blocks"
    if not format_named(layout.format).has_lines:
        raise InvalidJob(f"{refusal}: a piece of a {layout.format} file cannot be read alone.")
    if compression_of(path):
        raise InvalidJob(f"{refusal} while it is compressed. Unpack it first.")
    if layout.recoded:
        raise InvalidJob(f"{refusal} in {layout.encoding}. Save it as UTF-8 first.")
    offsets = sorted({0, *_record_starts(File.local(path), layout, block_size), stamp[0]})
    extents, line = [], 1
    with open(path, "rb") as file:
        for start, end in pairwise(offsets):
            data = file.read(end - start)
            extents.append(Extent(start, len(data), line, sha256(data).hexdigest()))
            line += count_lines(data)
        if file.read(1) or stamp_of(path) != stamp:
            raise _changed(path)
    return Original(path, layout, extents)


def _record_starts(file: File, layout: Layout, distance: int) -> Iterator[int]:
    with file.open() as stored:
        if not (layout.quote or layout.escape):
            start = layout.start
            while (start := line_start(stored, start + distance, file.size, layout)) < file.size:
                yield start
            return
        steps, last = ceil_div(distance, 4 * BLOCK), 0
        stored.seek(layout.start)
        lines = partial(line_in_file, file)
        for chunk in chunks(ByteStream(stored, file.path), layout, layout.start, lines, distance // steps):
            if chunk.number >= last + steps:
                last = chunk.number
                yield chunk.offset


def _changed(path: str) -> JobFailed:
    return JobFailed(f"{path} changed while it was being stored. Nothing was stored.")


class Copies(NamedTuple):
    """All that a worker needs to read one block."""

    label: str
    size: int
    sha256: str
    nodes: Sequence[str]  # Folders, in the order to try them.
    path: str  # Within each of those.

    def on(self, node: str) -> str:
        return os.path.join(node, self.path)

    def inspect(self, node: str) -> bytes | str:
        """The block's bytes on this node, or what is wrong with them."""
        try:
            with open(self.on(node), "rb") as file:
                data = file.read(self.size + 1)
        except FileNotFoundError:
            return "missing"
        except OSError as error:
            return f"unreadable ({error.strerror})"
        return data if sha256(data).hexdigest() == self.sha256 else "damaged"

    def is_good(self, node: str) -> bool:
        return isinstance(self.inspect(node), bytes)

    def read(self) -> tuple[bytes, int]:
        """The first good copy, and how many bad ones were passed over."""
        faults: list[str] = []
        for node in self.nodes:
            found = self.inspect(node)
            if isinstance(found, bytes):
                return found, len(faults)
            faults.append(f"{self.on(node)} is {found}")
        raise JobFailed(f"There is no good copy of {self.label}: {'; '.join(faults)}.")


class StoredSplit(NamedTuple):
    """A stored block as a map task's input."""

    path: str  # As a job names the file.
    layout: Layout
    copies: Copies
    offset: int
    first_line: int
    homes: tuple[str, ...]  # The nodes whose workers the scheduler should choose.

    @property
    def size(self) -> int:
        return self.copies.size

    def identity(self) -> tuple[Any, ...]:
        """The file's name and version, the block's number, and how it is parsed. Moving the block changes none."""
        return self.path, self.copies.path, self.layout

    def describe(self) -> str:
        return self.copies.label

    def read(
        self, first_block: int, columns: Sequence[str] | None, context: ReadContext = NO_TASK
    ) -> Reading:
        # A worker tries its own replicas first.
        nodes = sorted(
            self.copies.nodes, key=lambda node: (node not in self.homes, node not in context.nodes)
        )
        data, bad = self.copies._replace(nodes=nodes).read()
        if bad:
            context.increment(BAD_REPLICAS, bad)
        return read_bytes(
            data, self.offset, self.first_line, self.layout, self.path, Request(columns, first_block)
        )
