"""What the formats have in common whose records are lines: they are read in chunks, and their parts concatenate."""

import codecs
import io
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from time import perf_counter
from typing import Any, BinaryIO, NamedTuple

from minimr.data.batch import Batch, Place
from minimr.errors import JobFailed
from minimr.io.formats import (
    USUAL_PACKING,
    Format,
    Parsed,
    Part,
    Piece,
    Reading,
    Request,
    Shape,
    Writer,
    append_file,
    batches,
    format_named,
)
from minimr.io.formats.signatures import first_bytes
from minimr.io.fs.compression import compress, compression_of, packing
from minimr.io.fs.storage import File
from minimr.io.read.boundaries import RawRecord, TextChunk, chunks, crossing, raw_records
from minimr.io.read.conversion import notations_of, with_types
from minimr.io.read.layout import BLOCK, Layout, ReadOptions
from minimr.io.read.streams import ByteStream, LineIndex, count_lines, line_in_file, open_whole, pass_lines
from minimr.record import OutputRecord
from minimr.util.units import ceil_div

Parser = Callable[[bytes], Parsed]

_LONGEST_BAD_TEXT = 1_000_000


class Head(NamedTuple):
    """A file's first whole lines."""

    file: File
    offset: int
    line: int
    data: bytes
    complete: bool  # Nothing follows.

    @property
    def path(self) -> str:
        return self.file.path

    def after(self, size: int, lines: int) -> "Head":
        return self._replace(offset=self.offset + size, line=self.line + lines, data=self.data[size:])


def head_of(file: File, layout: Layout, skip_rows: int, size: int) -> Head:
    """At least `size` bytes of lines from the layout's `top` on, if there are so many."""
    head = Head(file, layout.top, 1, b"", False)
    if not size and not skip_rows:
        return head
    with open_whole(file, layout) as stream:
        stream.read(head.offset)
        for chunk in chunks(stream, layout._replace(quote="", escape=""), head.offset, 1):
            head = head._replace(data=head.data + chunk.data)
            if head.line <= skip_rows:
                skipped = b"".join(head.data.splitlines(keepends=True)[: skip_rows + 1 - head.line])
                head = head.after(len(skipped), count_lines(skipped))
            if len(head.data) >= max(size, 1):
                return head
    return head._replace(complete=True)


class Encoder:
    """Turns batches into lines. A batch of dicts may bring new columns, which come after the known ones."""

    columns: tuple[str, ...] | None = None

    def encode(self, batch: Batch) -> bytes:
        raise NotImplementedError

    def header(self) -> bytes:
        return b""

    def lines(self, batch: Batch) -> list[bytes]:
        """One for each record, without its last line feed."""
        return self.encode(batch).split(b"\n")[:-1]


class LineWriter(Writer):
    def __init__(self, file: BinaryIO, encoder: Encoder) -> None:
        self.file = file
        self._encoder = encoder
        self._first: Shape | None = None

    def write(self, batch: Batch) -> None:
        data = self._encoder.encode(batch)
        self._begin()
        self.file.write(data)

    def _begin(self) -> Shape:
        if self._first is None:
            # Compressed by itself, so that it can be left out when parts are joined.
            self.file.write(self._encoder.header())
            self.file.flush()
            self._first = Shape(self._encoder.columns, self.file.tell())
        return self._first

    def finish(self) -> Shape:
        first, columns = self._begin(), self._encoder.columns
        return first._replace(columns=columns, ragged=columns != first.columns)


class LineFormat(Format):
    """A format whose records end at line ends, other than those that are quoted or escaped."""

    keys: tuple[str, ...] = ("encoding", "errors", "skip_rows")
    has_lines = True

    def parser(self, layout: Layout, columns: Sequence[str] | None, name: str) -> Parser:
        """For chunks of whole records. With `columns`, it gives tables of just those."""
        raise NotImplementedError

    def encoder(self, columns: Sequence[str] | None) -> Encoder:
        raise NotImplementedError

    def is_passed_over(self, record: bytes, layout: Layout) -> bool:
        return False

    def table(self, head: Head, layout: Layout, options: ReadOptions, output: OutputRecord | None) -> Layout:
        """What a `tabular` format learns from a file's first lines."""
        return layout

    def sample(self, data: bytes, layout: Layout, name: str) -> list[tuple[str, Sequence[Any]]]:
        """The untyped values of some records, by column."""
        return []

    def inspect(
        self, file: File, layout: Layout, options: ReadOptions, output: OutputRecord | None, any_type: bool
    ) -> Layout:
        file = file.fetched()
        first = first_bytes(file, layout, bool(options.encoding))
        if layout.recoded:
            with open_whole(file, layout) as stream:
                first = stream.read(4)
        if first.startswith(codecs.BOM_UTF8) and layout.codec == "utf-8" and not layout.verbatim:
            layout = layout._replace(top=len(codecs.BOM_UTF8))
        typed = any_type or options.types
        head = head_of(file, layout, options.skip_rows, BLOCK if self.tabular or typed else 0)
        layout = self.table(head, layout._replace(top=head.offset, start=head.offset), options, output)
        if typed and (data := head.data[layout.start - head.offset :]):
            layout = layout._replace(
                notations=notations_of(self.sample(data, layout, file.path), options, any_type)
            )
        return with_types(layout, options)

    def can_cut(self, file: File, layout: Layout) -> bool:
        # With `escape`, a line's start does not show whether a field goes on there.
        return not (layout.recoded or layout.escape or file.is_packed)

    def read(self, piece: Piece, request: Request) -> Reading:
        if piece.end is None:
            yield from _read_whole(piece, request)
            return
        file, layout, start = piece.file, piece.layout, piece.start
        reader = ChunkReader(layout, file.path, request)
        with file.open() as stored:
            if (goal := start + request.first_block * layout.block) > start:
                near = crossing(stored, start, goal, file.size, layout).record_start(False)
                start = min(near or start, piece.end)
            stored.seek(start)
            stream = ByteStream(stored, file.path, piece.end - start)
            for chunk in chunks(
                stream, layout, start, partial(line_in_file, file), layout.block, piece.start
            ):
                yield from reader.read(chunk, piece.blocks)

    def writer(self, file: BinaryIO, columns: Sequence[str] | None, codec: str | None) -> Writer:
        return LineWriter(file, self.encoder(columns))

    def refit(self, part: Part, columns: tuple[str, ...]) -> Iterator[bytes]:
        """The rows of a part that does not fit, less its header, under these columns."""
        raise NotImplementedError

    def join(self, parts: Sequence[Part], shape: Shape, file: BinaryIO, compression: str | None) -> Shape:
        if header := self.encoder(shape.columns).header():
            file.write(compress(header, compression))
        shape = Shape(shape.columns, file.tell())
        for part in parts:
            if part.records and self.fits(part, shape):
                append_file(part.path, file, part.shape.header)
            elif part.records:
                target = packing(file, compression)
                target.writelines(self.refit(part, shape.columns or ()))
                target.flush()
        return shape


def _read_whole(piece: Piece, request: Request) -> Reading:
    file, layout = piece.file, piece.layout
    reader, began, block = ChunkReader(layout, file.path, request), perf_counter(), layout.block
    with open_whole(file, layout) as stream:
        for chunk in chunks(stream, layout, layout.start, 1 + pass_lines(stream, layout.start), block):
            count = chunk.number + 1
            done = chunk.offset + len(chunk.data) - layout.start
            packing = done / max(stream.stored_bytes_read(), 1)
            if count * block <= done < 16 * BLOCK and compression_of(file.path):
                packing = max(packing, USUAL_PACKING)  # Decompressors read far ahead at first.
            blocks = max(count + (done >= count * block), ceil_div(int(file.size * packing), block))
            # A takeover would unpack it all again. Where that is much of the work, no tail is offered.
            if stream.seconds > max((perf_counter() - began) / 3, 0.2):
                blocks = count
            yield from reader.read(chunk, blocks)


def read_bytes(data: bytes, offset: int, line: int, layout: Layout, name: str, request: Request) -> Reading:
    """Whole records that have been taken from that offset and line of a file."""
    start = max(layout.start - offset, 0)
    file, lines = io.BytesIO(data), LineIndex(partial(io.BytesIO, data), name, line)
    file.seek(start)
    reader, blocks = ChunkReader(layout, name, request), ceil_div(len(data) - start, layout.block)
    for chunk in chunks(
        ByteStream(file, name), layout, offset + start, lambda at: lines.line_at(at - offset), layout.block
    ):
        yield from reader.read(chunk, blocks)


class _Origins:
    """Where a chunk's records came from, worked out when an error first asks."""

    def __init__(self, chunk: TextChunk, layout: Layout, size: int) -> None:
        self._size = size
        self._chunk = chunk
        self._layout = layout

    @cached_property
    def _records(self) -> list[RawRecord]:
        layout, format = self._layout, line_format(self._layout)
        return [r for r in raw_records(self._chunk.data, layout) if not format.is_passed_over(r.data, layout)]

    def line(self, first: int, position: int = 0) -> int | None:
        return self._chunk.first_line() + self._records[first + position].line

    def offsets(self) -> list[int]:
        lines = self._chunk.data.splitlines(keepends=True)
        if len(lines) == self._size:  # The usual case, in which each line is a record.
            return list(accumulate(map(len, lines[:-1]), initial=self._chunk.offset))
        return [self._chunk.offset + record.start for record in self._records]

    def text(self, position: int) -> str:
        return self._records[position].data[:_LONGEST_BAD_TEXT].decode(self._layout.codec, "backslashreplace")


def line_format(layout: Layout) -> LineFormat:
    format = format_named(layout.format)
    assert isinstance(format, LineFormat)
    return format


class ChunkReader:
    """Parses the chunks of one piece, as far as they are wanted."""

    def __init__(self, layout: Layout, name: str, request: Request) -> None:
        self._layout = layout
        self._name = name
        self._request = request

    def _parser(self, layout: Layout) -> Parser:
        # Not made before there is data, since a file without records lacks no column.
        columns = self._request.columns
        try:
            return _shared_parser(layout, None if columns is None else tuple(columns))
        except JobFailed:
            return line_format(layout).parser(layout, columns, self._name)

    def read(self, chunk: TextChunk, blocks: int) -> Reading:
        request, layout = self._request, self._layout
        if (block := chunk.number) < request.first_block:
            return
        # The first records stay whole, so that an error about a misspelt column can list the others.
        parsed = self._parser(layout._replace(wanted=None) if chunk.offset == layout.start else layout)(
            chunk.data
        )
        origins = _Origins(chunk, layout, parsed.batch.size)
        place = Place(block, 0, parsed.batch.size, blocks)
        for counter, amount in parsed.passed_over:
            request.add_count(block, counter, amount)
        if layout.titles and chunk.offset == layout.start:
            request.add_count(block, "title lines passed over", layout.titles)
        yield from batches(parsed, place, self._name, origins.line, origins.text, origins.offsets)


# Making a parser takes longer than reading a small file. It is told a file's name only for its errors.
@lru_cache(maxsize=8)
def _shared_parser(layout: Layout, columns: tuple[str, ...] | None) -> Parser:
    return line_format(layout).parser(layout, columns, "")
