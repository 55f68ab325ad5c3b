"""The two formats without any structure: lines of text, and whole files."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from minimr.data.batch import InputBatch, Named, Place, Rows
from minimr.errors import JobFailed
from minimr.io.formats import Format, Parsed, Part, Piece, Reading, Request
from minimr.io.formats.lines import Parser
from minimr.io.formats.rows import RowFormat, no_columns
from minimr.io.fs.storage import File
from minimr.io.read.layout import BLOCK, Layout
from minimr.io.read.streams import open_whole, with_line_feeds, wrong_encoding
from minimr.util.units import format_size

_LARGEST_READ_AT_ONCE = 1_000_000


def parse_lines(layout: Layout, data: bytes) -> Parsed:
    faults = {}
    try:
        lines = layout.decode(with_line_feeds(data)).split("\n")
        lines.pop()
    except UnicodeError:
        lines = []
        for position, line in enumerate(data.splitlines()):
            try:
                lines.append(layout.decode(line))
            except UnicodeError:
                lines.append("")
                faults[position] = wrong_encoding(layout.encoding)
    return Parsed(Rows(lines), faults)


class Text(RowFormat):
    """A record is a line without its end."""

    whole_lines = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.extension = "txt"

    def parser(self, layout: Layout, columns: Sequence[str] | None, name: str) -> Parser:
        if columns is not None:
            raise no_columns(name)
        return partial(parse_lines, layout)

    def refit(self, part: Part, columns: tuple[str, ...]) -> Iterator[bytes]:
        from minimr.io.formats.delimited import refitted_rows

        return refitted_rows(self, part, columns)


class WholeFile(NamedTuple):
    """A record of `format: file`. A compressed file's `data` has been unpacked."""

    path: str
    data: bytes


class UnreadFile(WholeFile):
    """A large file's record, whose `data` is read when it is first asked for. Many functions need only the path."""

    def __new__(cls, path: str, read: Callable[[], bytes]) -> "UnreadFile":
        return tuple.__new__(cls, (path, read))

    @cached_property
    def data(self) -> bytes:
        read: Any = super().__getitem__(1)
        return bytes(read())

    def __iter__(self) -> Iterator[Any]:
        yield self.path
        yield self.data

    def __getitem__(self, index: Any) -> Any:
        return self.path if index in (0, -2) else (*self,)[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple) and (*self,) == (*other,)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((*self,))

    def __repr__(self) -> str:
        return f"WholeFile(path={self.path!r}, data=...)"

    def __reduce__(self) -> tuple[Any, ...]:
        read: Any = super().__getitem__(1)
        # Only a plain file can be opened by any process, and after the job. A URL's credentials must not be stored.
        if "data" in vars(self) or read.args[0].source is not None:
            return WholeFile, (*self,)
        return UnreadFile, (self.path, read)


def _read_whole(file: File, limit: int) -> bytes:
    parts, size = [], file.size if file.size > limit and not file.is_packed else 0
    with open_whole(file) as stream:
        while size <= limit and (data := stream.read(1 << 20)):
            parts.append(data)
            size += len(data)
    if size > limit:
        raise JobFailed(f"{file.path}: The file is over `max_record_size` ({format_size(limit)}).")
    return b"".join(parts)


class WholeFiles(Format):
    """A record is a whole file, with `path` and `data`."""

    reads_empty = True

    def read(self, piece: Piece, request: Request) -> Reading:
        file, limit = piece.file, piece.layout.max_record_size
        if not request.first_block:
            read = partial(_read_whole, file, limit)
            # A member of a solid archive can be reached cheaply only now.
            is_large = file.size > _LARGEST_READ_AT_ONCE and not file.in_solid_archive
            record = UnreadFile(file.path, read) if is_large else WholeFile(file.path, read())
            place = Place(0, 0, 1, 1)
            yield InputBatch(place, Rows([record]), file.path, None, partial(range, 1), _describe)

    def blocks(self, file: File, size: int = BLOCK) -> int:
        return 1


def _describe(record: WholeFile) -> Named:
    if isinstance(record, UnreadFile):
        return Named("whole file")
    return Named("file's", f"{len(record.data):,} bytes")
