"""The contract between the engine and a file format. The bundled formats and plugins all fulfil it.

A format that can be read defines `records`, and one that can be written defines `writer`. That is enough for
compression, URLs, archives, partitions and takeovers to work. The other methods make a format faster: they
let a file be split, and parts be joined without being read.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, count, islice
from typing import Any, BinaryIO, ClassVar, NamedTuple

from minimr.config.formats import BUNDLED, format_reference, installed_formats
from minimr.data.batch import BadRecord, Batch, Columns, InputBatch, Place, Rows
from minimr.data.columns import columns_of
from minimr.errors import InvalidJob, JobFailed
from minimr.io.fs.compression import compression_of, packing, unpacked_name
from minimr.io.fs.storage import File, reading
from minimr.io.read.conversion import Faults, with_types
from minimr.io.read.layout import BLOCK, Layout, ReadOptions
from minimr.io.read.streams import open_whole
from minimr.record import OutputRecord
from minimr.util.units import ceil_div

__all__ = ["Batch", "Format", "Layout", "Shape", "Writer"]

USUAL_PACKING = 4  # How many times as large compressed data becomes.
_BY_EXTENSION = {name: name for name in BUNDLED if name not in ("text", "file")}
_BY_EXTENSION |= {"txt": "text", "ndjson": "jsonl", "geojson": "json"}


class Piece(NamedTuple):
    """Whole records of one file: a range of its bytes, or of its layout's `groups`."""

    file: File
    layout: Layout
    start: int
    end: int | None  # None if the file is read whole, as one stream.
    size: int
    blocks: int  # An estimate if the file is read whole.


def _uncounted(block: int, counter: str, number: int) -> None:
    pass


class Request(NamedTuple):
    """What a split wants of one of its pieces."""

    columns: Sequence[str] | None  # If set, the batches are tables of just these.
    first_block: int  # Earlier ones are not wanted.
    add_count: Callable[[int, str, int], None] = _uncounted  # For a block, adds to a counter.
    scratch: str | None = None


Reading = Iterator[InputBatch | BadRecord]


class Parsed(NamedTuple):
    """A parsed chunk. A bad row keeps its position, and `faults[i]` says what is wrong with it."""

    batch: Batch
    faults: Faults
    passed_over: Sequence[tuple[str, int]] = ()  # Counters.


class Shape(NamedTuple):
    """What a written file holds, as far as that matters for putting it together with others."""

    columns: tuple[str, ...] | None = None  # None where the records were not dicts.
    header: int = 0  # The stored bytes before the first record.
    ragged: bool = False  # Columns were added after its first rows, so it must be written again.
    # Of a `typed` format: its own description, each column with its type's name, and the columns that are all None.
    schema: bytes = b""
    types: tuple[tuple[str, str], ...] = ()
    blank: tuple[str, ...] = ()


class Part(NamedTuple):
    """One file that a task has written."""

    path: str
    records: int
    shape: Shape
    folder: str = ""  # Its key=value folders within the output.
    fingerprint: Sequence[int] = ()
    remote: bool = False  # It has been uploaded, and `path` is a URL.
    name: str = ""  # Its path within the output, if its record has said so.
    # The partition columns, with each type that its task has seen there.
    key_types: tuple[tuple[str, str], ...] = ()


class Writer:
    """Writes records to a binary file, which it leaves open. `columns` are the records', if they are known."""

    def __init__(self, file: BinaryIO, columns: Sequence[str] | None) -> None:
        self.file = file
        self.columns = tuple(columns) if columns else None

    def write(self, batch: Batch) -> None:
        raise NotImplementedError

    @property
    def held(self) -> int:
        """The bytes of records that are not yet in the file, before any compression."""
        return 0

    def flush(self) -> None:
        """Writes those, as far as it can."""

    def finish(self) -> Shape:
        """Writes whatever is still held back."""
        return Shape(self.columns)


class Format:
    """One instance serves all files, so it keeps no state."""

    keys: tuple[str, ...] = ()  # The keys of a source that it has a use for.
    # Whether a file's columns are known before it is read. If so, all files are inspected before any is.
    tabular: ClassVar[bool] = False
    typed: ClassVar[bool] = False  # Whether a file says of what type each column is.
    # If it compresses by itself: the values of `compression` that it takes. It is then never compressed whole.
    codecs: ClassVar[tuple[str, ...] | None] = None
    one_file: ClassVar[bool] = False  # Whether it cannot be written as a folder.
    has_lines: ClassVar[bool] = False  # Whether its records end at line ends, so that any stream can be cut.
    reads_empty: ClassVar[bool] = False  # Whether a file of no bytes has records.
    # A module that writing needs, and what to install for it.
    library: ClassVar[tuple[str, str] | None] = None

    def __init__(self, name: str) -> None:
        self.name = self.extension = name

    def outer(self, compression: str | None) -> str | None:
        """The compression of a whole file, under an output's `compression`."""
        return compression if self.codecs is None else None

    def inspect(
        self, file: File, layout: Layout, options: ReadOptions, output: OutputRecord | None, any_type: bool
    ) -> Layout:
        """Completes the layout. `output` is set if minimr wrote the file; with `any_type`, `types` may come later."""
        return with_types(layout, options)

    def records(self, file: BinaryIO, layout: Layout) -> Iterable[Any]:
        """The records in a file, which has been unpacked."""
        raise InvalidJob(f"The format {self.name} can only be written.")

    def can_cut(self, file: File, layout: Layout) -> bool:
        """Whether a piece may be any range of bytes that starts and ends with a line."""
        return False

    def known_columns(self, file: File, layout: Layout) -> tuple[str, ...] | None:
        """All names that the file's records have, if that is quick to tell."""
        return layout.columns

    def blocks(self, file: File, size: int = BLOCK) -> int:
        """An estimate of its blocks of `size` bytes, for a file that is read whole."""
        return ceil_div(weight_of(file), size)

    def read(self, piece: Piece, request: Request) -> Reading:
        """A block must hold the same records each time, whichever block the reading starts from."""
        file, done, size = piece.file, 0, 1
        with open_whole(file) as stream:
            with reading(file.path):
                records = iter(self.records(stream.file, piece.layout))
            for number in count():
                with reading(file.path):
                    taken = list(islice(records, size))
                if not taken:
                    return
                if number >= request.first_block:
                    parsed = self.parsed(taken, piece.layout, request.columns)
                    expected = (number + 1) * file.size // max(stream.stored_bytes_read(), 1)
                    place = Place(number, 0, len(taken), max(number + 1, expected))
                    ids = partial(range, done, done + len(taken))
                    yield from batches(parsed, place, file.path, no_line, partial(_text_of, taken), ids)
                done += len(taken)
                size = max(1, min(4 * size, 1024, BLOCK * done // max(stream.file.tell(), 1)))

    def parsed(self, records: list[Any], layout: Layout, columns: Sequence[str] | None) -> Parsed:
        """Some of what `records` gave, as a batch."""
        if columns is None:
            return Parsed(Rows(records), {})
        return Parsed(Columns(columns, columns_of(records, columns), len(records)), {})

    def writer(self, file: BinaryIO, columns: Sequence[str] | None, codec: str | None) -> Writer:
        """`codec` matters only to a format that has `codecs`."""
        raise NotImplementedError

    def merged(self, batches: Sequence[Batch]) -> Batch:
        """The batches as one, in the form that is cheapest to set aside and to write."""
        return Rows(list(chain.from_iterable(batch.records() for batch in batches)))

    def common_shape(self, parts: Sequence[Part]) -> Shape:
        """That all parts of one output must have."""
        names = dict.fromkeys(name for part in parts for name in part.shape.columns or ())
        return Shape(tuple(names) or None)

    def beside(self, shape: Shape, written: File) -> Shape:
        """That which parts of this shape must get, to stand beside a file that the output keeps."""
        return shape

    def fits(self, part: Part, shape: Shape) -> bool:
        """Whether a part can stay as it is, in a folder of that shape."""
        return True

    def join(self, parts: Sequence[Part], shape: Shape, file: BinaryIO, compression: str | None) -> Shape:
        """Writes the parts' records as one file. The parts have that compression, and so must the file."""
        target = packing(file, self.outer(compression))
        writer = self.writer(target, shape.columns, compression)
        for part in parts:
            with open_whole(File.local(part.path)) as stream:
                records = iter(self.records(stream.file, Layout(self.name)))
                while taken := list(islice(records, 1024)):
                    writer.write(Rows(taken))
        shape = writer.finish()
        target.flush()
        return shape


def weight_of(file: File) -> int:
    """About its size once it is unpacked."""
    return file.size * (USUAL_PACKING if compression_of(file.path) else 1)


def no_line(first: int, position: int) -> None:
    return None


def _text_of(records: Sequence[Any], position: int) -> str:
    return repr(records[position])


def batches(
    parsed: Parsed,
    place: Place,
    name: str,
    line_of: Callable[[int, int], int | None],
    text_of: Callable[[int], str],
    ids: Callable[[], Sequence[int]],
) -> Iterator[InputBatch | BadRecord]:
    """`line_of` takes the position of a batch's first record in `parsed`, and a position in the batch."""
    first, whole = 0, parsed.batch
    for stop in (*sorted(parsed.faults), whole.size):
        if first < stop:
            batch = whole if stop - first == whole.size else whole.slice(first, stop)
            at = place._replace(first=place.first + first)
            yield InputBatch(at, batch, name, partial(line_of, first), partial(_from, ids, first))
        if stop < whole.size:
            at = place._replace(first=place.first + stop)
            yield BadRecord(at, name, partial(line_of, stop, 0), parsed.faults[stop], text_of(stop))
        first = stop + 1


def _from(ids: Callable[[], Sequence[int]], first: int) -> Sequence[int]:
    return ids()[first:]


def append_file(path: str, target: BinaryIO, start: int = 0, end: int | None = None) -> None:
    """Where it can, the system copies the bytes without passing them through this process."""
    target.flush()
    with open(path, "rb") as file:
        end = os.fstat(file.fileno()).st_size if end is None else end
        while start < end:
            try:
                copied = os.copy_file_range(file.fileno(), target.fileno(), end - start, start)
            except (AttributeError, OSError):
                copied = os.write(target.fileno(), os.pread(file.fileno(), min(end - start, 1 << 20), start))
            if not copied:
                raise JobFailed(f"The part {path} has become shorter.")
            start += copied
    target.seek(0, os.SEEK_END)


@cache
def format_named(name: str) -> Format:
    from minimr.plugins import load_object

    try:
        kind = load_object(format_reference(name))
    except ValueError as error:
        raise InvalidJob(f"{error}.") from None
    if not (isinstance(kind, type) and issubclass(kind, Format)):
        raise InvalidJob(f"The format {name!r} must be a subclass of minimr.io.formats.Format.")
    return kind(name)


def format_of_file(path: str) -> str | None:
    """The format that a path's extension names. A plugin's extension is its name."""
    extension = os.path.splitext(unpacked_name(path))[1][1:].lower()
    if extension in _BY_EXTENSION or extension in ("", "log", *BUNDLED):
        return _BY_EXTENSION.get(extension)
    return extension if extension in installed_formats() else None
