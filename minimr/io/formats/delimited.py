"""csv, tsv and tbl. A chunk whose rows are all alike is split whole, by a few calls into C; any other, row by row."""

import io
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import repeat, zip_longest
from operator import itemgetter
from typing import Any

from minimr.data.batch import Columns, Rows
from minimr.data.column import Column, values_of
from minimr.data.columns import positions_of
from minimr.errors import InvalidJob
from minimr.io.formats import Parsed, Part
from minimr.io.formats.fields import is_blank, is_header, split_fields
from minimr.io.formats.lines import Head, Parser
from minimr.io.formats.rows import RowFormat, RowText, no_columns
from minimr.io.fs.storage import File
from minimr.io.read.boundaries import chunks, raw_records
from minimr.io.read.conversion import Faults, converters, without_missing
from minimr.io.read.layout import BLOCK, Layout, ReadOptions
from minimr.io.read.streams import open_whole, with_line_feeds, wrong_encoding
from minimr.record import OutputRecord

ByPosition = dict[int, Sequence[Any]]  # By position in the file.

_APART = b"\x1f"  # Stands between fields while a chunk with quotes is split.


class Delimited(RowFormat):
    keys = (
        *RowFormat.keys,
        *("columns", "delimiter", "header", "quote", "escape", "types", "missing", "decimal", "date_order"),
    )
    tabular = True

    def table(self, head: Head, layout: Layout, options: ReadOptions, output: OutputRecord | None) -> Layout:
        from minimr.io.formats.dialect import own_table, table_layout

        try:
            (options.delimiter or "").encode(layout.codec)
        except UnicodeError:
            raise InvalidJob(
                f"The `delimiter` {options.delimiter!r} does not exist in {layout.encoding}."
            ) from None
        layout = layout._replace(
            delimiter=options.delimiter or self.delimiter,
            quote="" if options.quote == "none" else options.quote or self.quote,
            quote_stated=bool(options.quote),
            escape=options.escape or "",
        )
        if output:
            return own_table(head, layout._replace(spare=int(self.closed)), options, output)
        return table_layout(head, layout, options, self)

    def sample(self, data: bytes, layout: Layout, name: str) -> list[tuple[str, Sequence[Any]]]:
        """Columns without names go by their positions."""
        if layout.columns:
            return list(zip(layout.columns, TableParser(layout, layout.columns, name)(data).batch.columns()))
        fields = zip_longest(*parse_tuples(layout, data).batch.records()[:1000])
        return [(str(position), column) for position, column in enumerate(fields)]

    def parser(self, layout: Layout, columns: Sequence[str] | None, name: str) -> Parser:
        if layout.columns is not None:
            return TableParser(layout, columns, name, self.closed)
        if columns is not None:
            raise no_columns(name)
        return partial(parse_tuples, layout)

    def is_passed_over(self, record: bytes, layout: Layout) -> bool:
        return is_blank(record, layout) or is_header(record, layout)

    def refit(self, part: Part, columns: tuple[str, ...]) -> Iterator[bytes]:
        return refitted_rows(self, part, columns)


class Csv(Delimited):
    """A record is a dict by column. Fields are separated by commas, and may be in quotes."""

    delimiter, quote, headed = ",", '"', True


class Tsv(Delimited):
    """As csv, with tabs."""

    delimiter, quote, headed = "\t", '"', True


class Tbl(Delimited):
    """Fields that end in a bar, with no header and no quotes, as TPC-H has them."""

    delimiter, closed = "|", True


def _quoted_rows(text: str, layout: Layout) -> list[list[str]] | None:
    """None where the standard reader balks or would differ. Its size limit is global, so it stays as it is."""
    import csv

    if layout.padded or len(text) > 16 * BLOCK:
        return None
    lines = io.StringIO(text, newline="")
    try:
        return list(csv.reader(lines, delimiter=layout.delimiter, quotechar=layout.quote, strict=True))
    except csv.Error:
        return None


def _picker(layout: Layout, positions: list[int]) -> Callable[[str], list[str]]:
    """Takes a few fields from each line, which is faster than making a string of every field.

    The lines must have the right number of delimiters. Before each line's fields comes the text that did not
    match since the line before, so that is empty unless a line lacks its closing delimiter.
    """
    mark, last = re.escape(layout.delimiter), positions[-1]
    field = f"[^{mark}]*" + "+" * (sys.version_info >= (3, 11))  # A repeat that cannot backtrack is faster.
    fields = [f"({field})" if position in positions else field for position in range(last + 1)]
    more = len(layout.columns or ()) - 1 - last
    if not more and not layout.spare:
        fields[last] = "(.*)"
    rest = f"{mark}.*" * bool(more) + mark * layout.spare
    return re.compile(f"^{mark.join(fields)}{rest}\n", re.MULTILINE).split


def _filled_records(data: bytes, layout: Layout, passed: Counter[str]) -> list[bytes]:
    special = any(mark and mark.encode() in data for mark in (layout.quote, layout.escape))
    filled = []
    for record in (raw.data for raw in raw_records(data, layout)) if special else data.splitlines():
        if is_blank(record, layout):
            passed["empty rows passed over"] += layout.delimiter.encode(layout.codec) in record
        elif is_header(record, layout):
            passed["repeated headers passed over"] += 1
        else:
            filled.append(record)
    return filled


def _is_plain_utf8(data: bytes, layout: Layout) -> bool:
    """And has no byte-order mark, which pyarrow would drop."""
    if data.isascii():
        return True
    try:
        return layout.codec == "utf-8" and "\ufeff" not in data.decode()
    except UnicodeError:
        return False


def _cause(error: ValueError, layout: Layout) -> str:
    return wrong_encoding(layout.encoding) if isinstance(error, UnicodeError) else str(error)


def _may_join_rows(data: bytes, layout: Layout) -> bool:
    """Whether these lines could each be a row. Many programs write tabs with no quoting at all."""
    if layout.delimiter != "\t" or layout.quote_stated or layout.verbatim:
        return False
    tabs = set(map(bytes.count, filter(None, data.splitlines()), repeat(b"\t")))
    return len(tabs) == 1 and tabs != {0}


def _split_record(record: bytes, layout: Layout, most: int = sys.maxsize) -> list[Any]:
    if not layout.escape and (b"\n" in record or b"\r" in record) and _may_join_rows(record, layout):
        raise ValueError(
            "A field that starts with a quote runs over several lines, which could each be a row. If quotes "
            "are plain data in this file, set `quote: none`. If they enclose fields, set `quote: '\"'`."
        )
    return split_fields(layout.decode(record), layout, most)


class TableParser:
    """Gives all columns, or the `wanted` ones. With `closed`, a row may end in a delimiter that is no field."""

    def __init__(self, layout: Layout, wanted: Sequence[str] | None, file: str, closed: bool = False) -> None:
        names = layout.columns or ()
        self._layout = layout
        self._closed = closed
        self._width = len(names)
        self._stride = self._width + layout.spare
        self._names = (layout.order or names) if wanted is None else wanted
        self._given = positions_of(self._names, names, file)
        # A typed column is checked even if nobody wants it, so that the same records are bad in every job.
        typed = converters(layout)
        self._converters = dict(zip(positions_of(list(typed), names, file), typed.values()))
        self._needed = sorted({0, *self._given, *self._converters})
        few = 3 * len(self._needed) <= self._width and layout.spare <= 1 and self._needed[-1] < 200
        self._pick = _picker(layout, self._needed) if few else None
        self._missing = frozenset(layout.missing)
        self._mark = layout.delimiter.encode(layout.codec)
        self._all_but_marks = bytes(set(range(256)) - set(self._mark + b"\n"))
        self._blank_line = re.compile(rf"(?:^|[\r\n])[ \t{re.escape(layout.delimiter)}]*(?:\r|\n|\Z)")

    def __call__(self, data: bytes) -> Parsed:
        layout, passed = self._layout, Counter[str]()
        faults: Faults = {}
        if layout.arrow and (arrays := self._arrays(data)):
            typed = {position: self._typed(position, texts, faults) for position, texts in arrays.items()}
            return Parsed(Columns(self._names, [typed[at] for at in self._given], len(arrays[0])), faults)
        try:
            if layout.escape and layout.escape.encode() in data:
                columns = None
            elif layout.quote and layout.quote.encode() in data:
                columns = self._well_quoted(data) or self._quoted(data)
            else:
                columns = self._plain(with_line_feeds(data))
        except UnicodeError:
            columns = None
        if columns is None or self._may_pass_over(columns[0], data):
            columns = self._row_by_row(data, faults, passed)
        size = len(columns[0])
        for position, column in columns.items():
            if position in self._converters:
                texts = [field or "" for field in column] if layout.escape else column
                columns[position] = self._converters[position].texts(texts, faults)
            elif self._missing:
                columns[position] = without_missing(column, self._missing)
        batch = Columns(self._names, [columns[position] for position in self._given], size)
        return Parsed(batch, faults, list((+passed).items()))

    def _arrays(self, data: bytes) -> dict[int, Any] | None:
        """Arrow arrays of text. None unless each line is plainly a row, which pyarrow reads as Python does."""
        from minimr.io.formats import arrow_text

        layout = self._layout
        if layout.padded or layout.escape or len(self._mark) > 1 or not _is_plain_utf8(data, layout):
            return None
        has_quotes = layout.quote and layout.quote.encode() in data
        if has_quotes and not arrow_text.is_well_quoted(data, layout.quote.encode(), self._mark):
            return None
        spare = range(self._width, self._stride)
        arrays = arrow_text.split(data, layout, self._stride, [*self._needed, *spare])
        if not arrays or not all(map(arrow_text.is_empty, arrays[len(self._needed) :])):
            return None
        if has_quotes and self._may_be_unquoted_tabs(data, len(arrays[0])):
            return None
        if layout.header and arrow_text.holds(arrays[0], layout.header[0]):
            return None
        if arrow_text.may_start_blank(arrays[0]) and self._has_blank_line(data):
            return None
        return dict(zip(self._needed, arrays))

    def _typed(self, position: int, texts: Any, faults: Faults) -> Column:
        from minimr.io.formats import arrow_text

        if position not in self._converters:
            return arrow_text.without(texts, self._missing)
        converter = self._converters[position]
        array = arrow_text.converted(arrow_text.without(texts, {"", *self._missing}), converter.plain_kind)
        return converter.texts(values_of(texts), faults) if array is None else array

    def _rows_in(self, data: bytes) -> int | None:
        """None unless every line has the right number of delimiters."""
        skeleton = data.translate(None, self._all_but_marks)
        size = len(skeleton) // self._stride
        alike = len(self._mark) == 1 and skeleton == (self._mark * (self._stride - 1) + b"\n") * size
        return size if alike else None

    def _by_position(self, fields: list[str]) -> ByPosition | None:
        """From the fields of all rows, and an empty one at the end."""
        fields.pop()
        if any(any(fields[position :: self._stride]) for position in range(self._width, self._stride)):
            return None
        return {position: fields[position :: self._stride] for position in self._needed}

    def _plain(self, data: bytes) -> ByPosition | None:
        if (size := self._rows_in(data)) is None:
            return None
        text, delimiter = self._layout.decode(data), self._layout.delimiter
        columns: ByPosition | None
        if self._pick:
            fields, step = self._pick(text), len(self._needed) + 1
            if len(fields) != size * step + 1 or any(fields[::step]):
                return None
            columns = {position: fields[number::step] for number, position in enumerate(self._needed, 1)}
        else:
            columns = self._by_position(text.replace("\n", delimiter).split(delimiter))
        if columns and self._layout.padded:
            return {position: list(map(str.strip, texts, repeat(" "))) for position, texts in columns.items()}
        return columns

    def _may_be_unquoted_tabs(self, data: bytes, rows: int) -> bool:
        """Whether a field runs over several lines, which `_may_join_rows` must then look at."""
        return (
            self._mark == b"\t" and not self._layout.verbatim and with_line_feeds(data).count(b"\n") != rows
        )

    def _well_quoted(self, data: bytes) -> ByPosition | None:
        """For the usual chunk, in which each quote opens a field, closes one, or is doubled inside one.

        Split at the quotes, every second piece is then inside a field. Only the others have delimiters.
        """
        layout, quote = self._layout, self._layout.quote.encode()
        pieces = data.split(quote)
        if layout.padded or not len(pieces) % 2 or _APART in data:
            return None
        outside = with_line_feeds(quote.join(pieces[::2]))
        if (size := self._rows_in(outside)) is None:
            return None
        marked = outside.translate(bytes.maketrans(self._mark + b"\n", _APART * 2))
        between = marked.split(quote)
        doubled = between.count(b"") - (not between[0])
        fields = len(between) - 1 - doubled
        if not marked.count(_APART + quote) + (not between[0]) == marked.count(quote + _APART) == fields:
            return None
        if self._may_be_unquoted_tabs(data, size):
            return None
        pieces[::2] = [between[0], *[piece or quote for piece in between[1:]]] if doubled else between
        return self._by_position(layout.decode(b"".join(pieces)).split(_APART.decode()))

    def _quoted(self, data: bytes) -> ByPosition | None:
        rows = _quoted_rows(self._layout.decode(data), self._layout)
        if not rows or set(map(len, rows)) != {self._stride}:
            return None
        if self._may_be_unquoted_tabs(data, len(rows)):
            return None
        fields = list(zip(*rows))
        if any(map(any, fields[self._width :])):
            return None
        return {position: fields[position] for position in self._needed}

    def _may_pass_over(self, first_column: Sequence[str], data: bytes) -> bool:
        layout = self._layout
        if layout.verbatim:
            return False
        if layout.header and (layout.header[0] in first_column or b"\xef\xbb\xbf" in data):
            return True
        # A blank row's first field sorts before every visible character.
        return min(first_column) < "!" and self._has_blank_line(data)

    def _has_blank_line(self, data: bytes) -> bool:
        return bool(
            self._blank_line.search(self._layout.decode(data).replace("\r\n", "\n").removesuffix("\n"))
        )

    def _row_by_row(self, data: bytes, faults: Faults, passed: Counter[str]) -> ByPosition:
        rows = []
        for position, record in enumerate(_filled_records(data, self._layout, passed)):
            try:
                rows.append(self._fields(record))
            except ValueError as error:
                faults[position] = _cause(error, self._layout)
                rows.append([""] * self._width)
        return {position: list(map(itemgetter(position), rows)) for position in self._needed}

    def _fields(self, record: bytes) -> list[Any]:
        layout, width = self._layout, self._width
        fields = _split_record(record, layout, self._stride + 1000)
        count = len(fields)
        if self._closed and layout.spare and fields[-1] == "":
            count -= 1  # Where rows have a closing bar, it is not taken for an empty last field.
        if count == width or (
            width < count <= self._stride and not "".join(map(str, fields[width:])).strip()
        ):
            return fields
        if width < count <= self._stride and layout.header:
            raise ValueError(
                f"Column {count} has a value, but no name in the header. If it is a column, name all of "
                f"them in `columns`, with `header: true`. A field that holds {layout.delimiter!r} needs quotes."
            )
        advice = "Check `columns` and `delimiter`."
        if layout.start > layout.top:
            advice = "If the first line is not the header, set `skip_rows`. Else check `delimiter`."
        if count > width and layout.quote:
            advice = f"A field that holds {layout.delimiter!r} needs quotes. {advice}"
        if layout.quote and layout.quote.encode() in record:
            advice += " If quotes are plain data in this file, set `quote: none`."
        found = "1 field" if count == 1 else f"{count} fields" if count < width + 1000 else "too many fields"
        raise ValueError(f"The row has {found}, not {width}. {advice}")


def parse_tuples(layout: Layout, data: bytes) -> Parsed:
    """For a table whose columns have no names. Its rows may differ in length."""
    faults: Faults = {}
    passed = Counter[str]()
    rows = _alike_rows(data, layout) if layout.verbatim and not layout.escape else None
    if rows is None:
        rows = []
        for position, record in enumerate(_filled_records(data, layout, passed)):
            try:
                fields = _split_record(record, layout) if record else []
            except ValueError as error:
                faults[position], fields = _cause(error, layout), []
            rows.append(fields[:-1] if layout.spare and fields[-1:] == [""] else fields)
    records = list(map(tuple, rows))
    if missing := frozenset(layout.missing):
        records = [tuple(without_missing(record, missing)) for record in records]
    return Parsed(Rows(records), faults, list((+passed).items()))


def _alike_rows(data: bytes, layout: Layout) -> list[list[str]] | None:
    try:
        if layout.quote:
            return _quoted_rows(layout.decode(data), layout)
        text = layout.decode(with_line_feeds(data))
    except UnicodeError:
        return None
    lines = text.split(layout.delimiter + "\n")
    if not layout.spare or lines.pop() or len(lines) != text.count("\n"):
        return None
    return list(map(str.split, lines, repeat(layout.delimiter)))


def refitted_rows(format: RowFormat, part: Part, columns: tuple[str, ...]) -> Iterator[bytes]:
    text, own = RowText(format), {name: at for at, name in enumerate(part.shape.columns or ())}
    layout = format.own_layout()._replace(max_record_size=sys.maxsize // 8)
    getters = [itemgetter(own.get(name, len(own))) for name in columns]
    padding = ("",) * (len(own) + 1)  # A row may lack the part's last columns.
    with open_whole(File.local(part.path)) as stream:
        for chunk in chunks(stream, layout, 0, 1):
            rows = [row + padding for row in parse_tuples(layout, chunk.data).batch.records()]
            if rows := rows[bool(part.shape.header) and chunk.offset == 0 :]:
                yield text.columns([list(map(getter, rows)) for getter in getters])
