"""Dividing files into splits at record boundaries, and reading a split as batches of records.

A split is a list of pieces, and each piece owns a fixed run of the split's block numbers. So a worker that takes
over a split's tail goes straight to the piece in which that starts.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from minimr.data.batch import NO_TASK, BadRecord, Batch, Columns, InputBatch, Place, ReadContext
from minimr.data.schema import wide_name
from minimr.errors import JobFailed
from minimr.io.formats import Piece, Reading, Request, format_named, weight_of
from minimr.io.fs.storage import File, close_archives, prefetched, reading
from minimr.io.read.boundaries import Crossing, chunks, crossing
from minimr.io.read.conversion import Faults, converters, with_types
from minimr.io.read.layout import BLOCK, Layout, ReadOptions
from minimr.io.read.run_records import RunRecords
from minimr.io.read.streams import open_whole, pass_lines
from minimr.util.units import ceil_div

_MOST_FILES = 1000  # In one split, since opening a file takes time however small it is.
_UNPACKED_SIZE = 16 * BLOCK


class Uninspected(NamedTuple):
    """A small file whose layout concerns no other, and is left for its reader to find."""

    file: File
    size: int
    blocks: int


class Unpacked(NamedTuple):
    """Bytes of a compressed file, which one task has unpacked and stored for all others."""

    file: File
    layout: Layout
    size: int
    blocks: int
    # The offset and line of these whole records. None for all of an archive's member.
    place: tuple[int, int] | None
    stored: Any  # What `ReadContext.load` needs.


AnyPiece = Piece | Uninspected | Unpacked


def crossings(file: File, layout: Layout, goals: range) -> list[Crossing]:
    """The line starts from each goal on. Each is told from the one before, so that no task reads the whole file."""
    found: list[Crossing] = []
    with file.open() as stored, reading(file.path):
        while goals:
            earlier = found[-1].offset if found else goals.start - goals.step
            found.append(crossing(stored, earlier, goals.start, file.size, layout))
            goals = goals[(found[-1].offset - goals.start) // goals.step + 1 :]
    return found


def goals_of(file: File, layout: Layout, split_size: int) -> range:
    """Near which offsets a file is to be cut."""
    if file.size <= split_size or not format_named(layout.format).can_cut(file, layout):
        return range(0)
    return range(layout.start + split_size, file.size, split_size)


def pieces_of(
    file: File, layout: Layout, split_size: int = sys.maxsize, crossed: Iterable[Crossing] = ()
) -> Iterator[Piece]:
    """`crossed` are the `crossings` of all the file's goals."""
    format = format_named(layout.format)
    if not file.size and not format.reads_empty:
        return
    if layout.groups is not None:
        start = size = blocks = 0
        for stop, (own_size, own_blocks) in enumerate(layout.groups, 1):
            size, blocks = size + own_size, blocks + own_blocks
            if stop == len(layout.groups) or size + layout.groups[stop][0] // 2 > split_size:
                yield Piece(file, layout._replace(groups=(), schema=()), start, stop, size, blocks)
                start, size, blocks = stop, 0, 0
    elif not format.can_cut(file, layout):
        yield Piece(file, layout, 0, None, file.size, format.blocks(file, layout.block))
    else:
        start, inside = layout.start, False
        for cut in (*crossed, Crossing(file.size)):
            end, inside = cut.record_start(inside), cut.inside[inside]
            if end and start < end:
                yield Piece(file, layout, start, end, end - start, ceil_div(end - start, layout.block))
                start = end


def unpacked(file: File, layout: Layout, store: Callable[[bytes], Any]) -> Iterator[AnyPiece]:
    """Reads a file that cannot be cut, and gives pieces that need not read it again."""
    format = format_named(layout.format)
    if format.has_lines and file.size:
        with open_whole(file, layout) as stream:
            line = 1 + pass_lines(stream, layout.start)
            for chunk in chunks(stream, layout, layout.start, line, _UNPACKED_SIZE):
                size, place = len(chunk.data), (chunk.offset, chunk.first_line())
                yield Unpacked(file, layout, size, ceil_div(size, layout.block), place, store(chunk.data))
    elif file.in_solid_archive and 0 < file.size <= layout.max_record_size:
        with file.open() as stored, reading(file.path):
            yield Unpacked(
                file, layout, file.size, format.blocks(file, layout.block), None, store(stored.read())
            )
    else:
        yield from pieces_of(file, layout)


def plan_splits(
    pieces: Iterable[AnyPiece], options: ReadOptions, split_size: int, apart: bool = False
) -> list["FileSplit"]:
    """Splits in input order. With `apart`, none has pieces of two files, but for the members of one archive."""
    groups: list[list[AnyPiece]] = []
    filled, last = 0, None
    for piece in pieces:
        file, stored = piece.file, isinstance(piece, Unpacked)
        weight = piece.size if stored or piece.size < file.size else weight_of(file)
        same, last = last is (file.archive or file), file.archive or file
        full = not groups or filled + weight // 2 > split_size or len(groups[-1]) >= _MOST_FILES
        # A later member of a compressed tar can be reached only through those before it.
        if (full or (apart and not same)) and not (same and file.in_solid_archive and not stored):
            groups.append([])
            filled = 0
        groups[-1].append(piece)
        filled += weight
    return [FileSplit(tuple(group), options) for group in groups]


class FileSplit(NamedTuple):
    """Pieces of files, in order."""

    pieces: tuple[AnyPiece, ...]
    options: ReadOptions

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)

    @property
    def homes(self) -> tuple[str, ...]:
        return ()

    def identity(self) -> str | None:
        """A text that is the same in every run over the same bytes. None if one of its files has no stamp."""
        layouts = {id(p.layout): p.layout for p in self.pieces if not isinstance(p, Uninspected)}
        # Each layout is spelled out once, since a thousand files may share it.
        numbers = {layout: number for number, layout in enumerate(dict.fromkeys(layouts.values()))}
        by_id = {key: numbers[layout] for key, layout in layouts.items()}
        found: list[Any] = [self.options, *numbers]
        for piece in self.pieces:
            where = piece[2:-1] if isinstance(piece, Unpacked) else piece[2:]
            if (stamp := piece.file.identity()) is None:
                return None
            found.append((stamp, by_id.get(id(piece[1])), where))
        return repr(found)

    def describe(self) -> str:
        first, last = self.pieces[0], self.pieces[-1]
        if others := len({piece.file.path for piece in self.pieces}) - 1:
            return f"{first.file.path} and {others} more file{'s' if others > 1 else ''}"
        if isinstance(first, Unpacked) and first.place:
            return f"{first.file.path}, unpacked bytes {first.place[0]} to {first.place[0] + self.size}"
        if not (isinstance(first, Piece) and isinstance(last, Piece) and last.end):
            return f"{first.file.path}, bytes 0 to {first.file.size}"
        if first.layout.groups is not None:
            return f"{first.file.path}, row groups {first.start} to {last.end - 1}"
        return f"{first.file.path}, bytes {first.start} to {last.end}"

    def read(
        self, first_block: int, columns: Sequence[str] | None, context: ReadContext = NO_TASK
    ) -> Reading:
        starts = list(accumulate((max(piece.blocks, 1) for piece in self.pieces), initial=0))
        owned = [range(*pair) for pair in pairwise(starts)]
        # The last piece may have more blocks than it was thought to have.
        wanted = [
            pair for pair in zip(self.pieces, owned) if pair[1].stop > first_block or pair[1] is owned[-1]
        ]
        records, files = RunRecords(), prefetched([p.file for p, _ in wanted if not isinstance(p, Unpacked)])
        try:
            for piece, blocks in wanted:
                limit = None if blocks is owned[-1] else len(blocks)
                add_count = partial(_count_in, context.add_count, blocks.start, limit)
                request = Request(columns, max(first_block - blocks.start, 0), add_count, context.scratch)
                if not isinstance(piece, Unpacked):
                    piece = piece._replace(file=next(files))
                items = self._read(piece, request, records, context.load)
                yield from _renumbered(items, blocks.start, limit, starts[-1])
        finally:
            close_archives()

    def _read(
        self, piece: AnyPiece, request: Request, records: RunRecords, load: Callable[[Any], bytes]
    ) -> Reading:
        file = piece.file
        if isinstance(piece, Uninspected):
            from minimr.io.read.inspection import layout_of

            layout = layout_of(file := file.fetched(), self.options, records)
        else:
            layout = piece.layout
        folders = _FolderColumns(file, layout, self.options, request.columns) if file.folders else None
        request = request._replace(columns=folders.from_file) if folders else request
        items: Reading
        if isinstance(piece, Unpacked) and piece.place:
            from minimr.io.formats.lines import read_bytes

            items = read_bytes(load(piece.stored), *piece.place, layout, file.path, request)
        else:
            file = file._replace(data=load(piece.stored)) if isinstance(piece, Unpacked) else file
            whole = piece if isinstance(piece, Piece) else next(pieces_of(file, layout), None)
            items = format_named(layout.format).read(whole, request) if whole else iter(())
        return map(folders.added_to, items) if folders else items


def _count_in(
    add: Callable[[int, str, int], None], base: int, limit: int | None, block: int, counter: str, number: int
) -> None:
    add(base + min(block, (limit or sys.maxsize) - 1), counter, number)


def _renumbered(items: Reading, base: int, limit: int | None, total: int) -> Reading:
    """From a piece's block numbers to its split's. Blocks beyond the piece's `limit` count as more of its last."""
    current, before, size = -1, 0, 0
    for item in items:
        block, first, block_size, blocks = item.place
        if limit and block >= limit - 1:
            if block != current:
                current, before, size = block, before + size, block_size
            block, first, block_size = limit - 1, before + first, before + block_size
        yield item._replace(place=Place(base + block, first, block_size, total if limit else base + blocks))


def columns_with_folders(file: File, layout: Layout) -> tuple[str, ...] | None:
    """A column that the file has itself is not taken from a folder."""
    own = layout.order or layout.columns
    if not own or not file.folders:
        return own
    present = set(own)
    return (*own, *(name for name, _ in file.folders if name not in present))


class _FolderColumns:
    """Adds the columns that a file's key=value folders stand for to its dicts."""

    def __init__(
        self, file: File, layout: Layout, options: ReadOptions, wanted: Sequence[str] | None
    ) -> None:
        self._values: dict[str, Any] = {
            name: None if text in options.missing else text
            for name, text in file.folders
            if name not in (layout.columns or ())
        }
        faults: Faults = {}
        own = with_types(Layout("", columns=tuple(self._values)), options)
        stated = dict(own.types)
        written = {name: wide_name(kind) for name, kind in layout.folder_types if name not in stated}
        # minimr has written those, so the source's way of writing numbers and dates does not apply.
        own_types = Layout("", types=tuple(pair for pair in written.items() if pair[0] in self._values))
        for name, converter in (converters(own) | converters(own_types)).items():
            self._values[name] = converter.texts([self._values[name] or ""], faults)[0]
            if faults:
                raise JobFailed(f"{file.path}: {faults[0]}")
        self._requested_columns = wanted
        self.from_file = wanted and [name for name in wanted if name not in self._values]

    def added_to(self, item: InputBatch | BadRecord) -> InputBatch | BadRecord:
        return item if isinstance(item, BadRecord) else item._replace(batch=self._widened(item.batch))

    def _widened(self, batch: Batch) -> Batch:
        if batch.names is None:
            for record in batch.records():
                if isinstance(record, dict):
                    record.update([pair for pair in self._values.items() if pair[0] not in record])
            return batch
        wanted = self._requested_columns
        if wanted is not None and not wanted:
            return batch
        added = {name: value for name, value in self._values.items() if wanted is None or name in wanted}
        names = (*batch.names, *added)
        if batch.names and (table := batch.arrow()) is not None:
            from minimr.data.frames import arrow_batch, import_pyarrow
            from minimr.data.inference import inferred

            for name, value in added.items():
                column = import_pyarrow().repeat(inferred([value], name)[0], batch.size)
                table = table.append_column(name, column)
            batch = arrow_batch(table)
        else:
            columns = [*batch.columns(), *([value] * batch.size for value in added.values())]
            batch = Columns(names, columns, batch.size)
        order = tuple(wanted or names)
        return batch if order == names else batch.select(list(map(names.index, order)), order)
