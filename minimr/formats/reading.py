"""Chunks as batches of records, and bad records between them."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

from minimr.errors import JobFailed
from minimr.formats.batch import BadRecord, Batch, Place
from minimr.formats.cutting import Chunk, RawRecord, raw_records
from minimr.formats.fields import is_blank
from minimr.formats.layout import Layout
from minimr.formats.parsed import Parsed, Parser, parse_lines

_LONGEST_BAD_TEXT = 1_000_000


def _parser(layout: Layout, columns: Sequence[str] | None, name: str) -> Parser:
    if layout.format == "jsonl":
        from minimr.formats.jsonl import JsonParser

        return JsonParser(layout, columns)
    if layout.columns is None and columns is not None:
        raise JobFailed(f"{name} has no named columns. Set `format` or `columns`.")
    if layout.format == "text":
        return partial(parse_lines, layout)
    from minimr.formats.delimited import TableParser, parse_tuples

    return partial(parse_tuples, layout) if layout.columns is None else TableParser(layout, columns, name)


class _Origins:
    """Where a chunk's records came from, worked out when an error first asks."""

    def __init__(self, chunk: Chunk, layout: Layout) -> None:
        self._chunk = chunk
        self._layout = layout

    @cached_property
    def _records(self) -> list[RawRecord]:
        records = raw_records(self._chunk.data, self._layout)
        return [record for record in records if not is_blank(record.data, self._layout)]

    def line(self, first: int, position: int = 0) -> int | None:
        return self._chunk.first_line() + self._records[first + position].line

    def text(self, position: int) -> str:
        return self._records[position].data[:_LONGEST_BAD_TEXT].decode(self._layout.codec, "backslashreplace")


class ChunkReader:
    def __init__(self, layout: Layout, columns: Sequence[str] | None, name: str) -> None:
        self._layout = layout
        self._columns = columns
        self._name = name

    @cached_property
    def _parse(self) -> Parser:
        # Not made before there is data, since a file without records lacks no column.
        return _parser(self._layout, self._columns, self._name)

    def read(self, chunk: Chunk, block: int, blocks: int) -> Iterator[Batch | BadRecord]:
        parsed, origins = self._parse(chunk.data), _Origins(chunk, self._layout)
        place = Place(block, 0, parsed.size, blocks)
        return batches(parsed, place, self._columns is not None, self._name, origins.line, origins.text)


def batches(
    parsed: Parsed,
    place: Place,
    by_column: bool,
    name: str,
    line_of: Callable[[int, int], int | None],
    text_of: Callable[[int], str],
) -> Iterator[Batch | BadRecord]:
    """`line_of` takes the position of a batch's first record in `parsed`, and a position in the batch."""
    first = 0
    for stop in (*sorted(parsed.faults), parsed.size):
        if first < stop:
            data = parsed.data
            if stop - first < parsed.size:
                data = [column[first:stop] for column in data] if by_column else data[first:stop]
            yield Batch(
                place._replace(first=place.first + first), stop - first, data, name, partial(line_of, first)
            )
        if stop < parsed.size:
            at = place._replace(first=place.first + stop)
            yield BadRecord(at, name, partial(line_of, stop, 0), parsed.faults[stop], text_of(stop))
        first = stop + 1
