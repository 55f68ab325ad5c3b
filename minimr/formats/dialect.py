"""A table's delimiter, header and columns, from its first rows. What they leave in doubt is refused."""

import re
from collections import Counter
from itertools import islice
from typing import NamedTuple, NoReturn

from minimr.columns import folded
from minimr.errors import JobFailed
from minimr.formats.cutting import RawRecord, raw_records
from minimr.formats.fields import is_blank, split_fields
from minimr.formats.layout import DELIMITERS, Layout
from minimr.formats.options import ReadOptions
from minimr.formats.streams import wrong_encoding

_SAMPLE_ROWS = 30
_MOST_COLUMNS = 100_000


class Head(NamedTuple):
    """A file's first whole lines."""

    path: str
    offset: int
    line: int
    data: bytes
    complete: bool  # Nothing follows.

    def after(self, size: int, lines: int) -> "Head":
        return self._replace(offset=self.offset + size, line=self.line + lines, data=self.data[size:])


class SampleRow(NamedTuple):
    record: RawRecord
    fields: list[str]  # Empty if its quotes are wrong.

    @property
    def filled(self) -> int:
        """Fields up to the last that holds something."""
        return next((n for n in range(len(self.fields), 0, -1) if self.fields[n - 1].strip()), 0)


def sample_rows(head: Head, layout: Layout, most: int = _SAMPLE_ROWS) -> list[SampleRow]:
    records = (record for record in raw_records(head.data, layout) if not is_blank(record.data, layout))
    rows = []
    for record in islice(records, most):
        try:
            fields = split_fields(record.data.decode(layout.codec, "replace"), layout, _MOST_COLUMNS)
        except ValueError:
            fields = []
        rows.append(SampleRow(record, fields))
    return rows


class _Reading(NamedTuple):
    """The first rows under one delimiter."""

    layout: Layout
    rows: list[SampleRow]

    def agreement(self, width: int) -> float:
        return sum(row.filled <= width <= len(row.fields) for row in self.rows) / max(len(self.rows), 1)


def _refuse(head: Head, row: SampleRow, cause: str) -> NoReturn:
    raise JobFailed(f"{head.path}, line {head.line + row.record.line}: {cause}")


def table_layout(head: Head, layout: Layout, options: ReadOptions) -> Layout:
    """For a file that minimr did not write."""
    delimiters = [options.delimiter or DELIMITERS[layout.format]]
    if layout.quoted and (hint := re.match(rb'"?sep=([^"\w\r\n])"?[ ,;\t]*(\r\n?|\n)', head.data, re.I)):
        delimiters = [options.delimiter or hint[1].decode(layout.codec, "replace")]
        head = head.after(hint.end(), 1)
    elif layout.quoted and not options.delimiter:
        delimiters += [other for other in ",;\t|" if other not in delimiters and other.encode() in head.data]
    readings = [_reading(head, layout._replace(delimiter=delimiter), options) for delimiter in delimiters]
    if not all(reading.rows for reading in readings):
        blank = next(reading.layout for reading in readings if not reading.rows)
        if not head.complete and not options.columns and layout.quoted:
            raise JobFailed(f"{head.path} begins with a long run of blank rows. Set `skip_rows`.")
        return blank._replace(columns=options.columns or (() if head.complete else None), start=head.offset)
    if options.columns:
        return _with_given_columns(head, _likeliest(head, readings, len(options.columns)), options.columns)
    if not layout.quoted:
        closed = all(row.fields[-1] == "" for row in readings[0].rows)
        return readings[0].layout._replace(start=head.offset, spare=int(closed))
    if (titled := _below_title(head, readings)) is not None:
        return table_layout(titled, layout, options)
    return _with_header(head, _likeliest(head, readings, None))


def _reading(head: Head, layout: Layout, options: ReadOptions) -> _Reading:
    rows = sample_rows(head, layout)
    if layout.delimiter not in " \t":
        # A header shows the style by itself. Without one, a space could be one value's own.
        shown = rows if options.columns or not layout.quoted else rows[:1]
        mark = layout.delimiter.encode(layout.codec)
        bare = [re.sub(rb'"[^"]*"', b"_", row.record.data).rstrip(b" " + mark) for row in shown]
        if any(mark in row for row in bare) and all(
            row.count(mark) == row.count(mark + b" ") for row in bare
        ):
            layout = layout._replace(padded=True)
            rows = sample_rows(head, layout)
    return _Reading(layout, rows)


def _likeliest(head: Head, readings: list[_Reading], width: int | None) -> _Reading:
    """`width` is None if the first row is a header."""
    usual = readings[0]
    scores = {}
    for number, reading in enumerate(readings):
        expected = width or len(reading.rows[0].fields)
        if expected > 1:
            # A header that the rows disagree with is still a header: those rows are the bad ones.
            scores[number] = reading.agreement(width or reading.rows[0].filled or expected)
    if not scores or (width and not any(scores.values())):
        return usual
    best = readings[max(scores, key=scores.__getitem__)]
    if best is usual and usual.layout.format == "csv" and scores[0] == 1:
        for number, score in scores.items():
            rival = readings[number].layout.delimiter
            if number and score == 1 and rival in ";\t" and len(usual.rows) > 1:
                _refuse(
                    head, usual.rows[0], f"Both ',' and {rival!r} could separate the fields. Set `delimiter`."
                )
    return best


def _below_title(head: Head, readings: list[_Reading]) -> Head | None:
    """A title is certain only as lone cells, then a blank row, then rows that are all wider."""
    for reading in readings:
        rows = reading.rows
        titles = next((number for number, row in enumerate(rows) if row.filled != 1), len(rows))
        table = rows[titles:]
        if not titles or len(table) < 2 or table[0].filled < 2:
            continue
        agreement = _Reading(reading.layout, table).agreement(table[0].filled)
        if agreement < 0.75:
            continue
        # Under another delimiter, the supposed title may be the header.
        if any(
            other.rows[0].filled > 1 and other.agreement(other.rows[0].filled) > 0.5 for other in readings
        ):
            return None
        header = table[0].record
        if agreement == 1 and rows[titles - 1].record.end < header.start:
            return head.after(header.start, header.line)
        if titles <= len(table):
            one_column = "" if reading is readings[0] else " If the file has one column, set `delimiter`."
            _refuse(
                head,
                rows[0],
                f"The first row has one field, and later rows have {table[0].filled}. If it is a title above "
                f"the header, set `skip_rows: {head.line + header.line - 1}`.{one_column}",
            )
    return None


def _spare(rows: list[SampleRow], width: int) -> int:
    """Empty fields after the last column are the file's style if most rows have them."""
    extras = Counter(len(row.fields) - width for row in rows if row.filled <= width < len(row.fields))
    return max(extras) if 2 * extras.total() >= max(len(rows), 1) else 0


def _with_given_columns(head: Head, reading: _Reading, columns: tuple[str, ...]) -> Layout:
    layout, rows = reading
    start, first = head.offset, rows[0].fields[: rows[0].filled]
    by_folded = {folded(name): name for name in columns}
    if len(first) == len(columns) > 1 and set(map(folded, first)) == set(by_folded):
        # The file has a header after all.
        start += rows[0].record.end
        if len(by_folded) == len(columns):
            columns = tuple(by_folded[folded(name)] for name in first)
    spare = _spare(rows, len(columns))
    if layout.format == "tbl":
        spare = int(any(row.filled <= len(columns) == len(row.fields) - 1 for row in rows))
    return layout._replace(start=start, columns=columns, spare=spare)


def header_fields(head: Head, layout: Layout, row: SampleRow) -> list[str]:
    try:
        text = row.record.data.decode(layout.codec)
        fields = split_fields(text, layout, _MOST_COLUMNS)
    except ValueError as error:
        _refuse(head, row, wrong_encoding(layout.encoding) if isinstance(error, UnicodeError) else str(error))
    if "\0" in text and not layout.verbatim:
        _refuse(head, row, wrong_encoding(layout.encoding))
    if len(fields) > _MOST_COLUMNS:
        _refuse(head, row, f"The header has more than {_MOST_COLUMNS:,} columns.")
    return fields


def _with_header(head: Head, reading: _Reading) -> Layout:
    layout, (header, *rows) = reading
    fields = header_fields(head, layout, header)
    advice = (
        "If this line is not the header, set `skip_rows`. To name the columns yourself, set `columns` too."
    )
    stripped = Counter(map(str.strip, fields))
    names = [name.strip() if stripped[name.strip()] == 1 else name for name in fields[: header.filled or 1]]
    for position, name in enumerate(fields):
        if not name.strip():
            used = sum(bool("".join(row.fields[position : position + 1]).strip()) for row in rows)
            # An unnamed first column is how data frames save their index.
            if position and 2 * used > len(rows):
                _refuse(head, header, f"Column {position + 1} has values but no name. {advice}")
            if position < len(names):
                names[position] = f"column_{position + 1}"
    for name, count in Counter(names).items():
        if count > 1:
            _refuse(
                head,
                header,
                f"The header has {name!r} {'twice' if count == 2 else f'{count} times'}. {advice}",
            )
    spare = max(len(fields) - len(names), _spare(rows, len(names)))
    return layout._replace(start=head.offset + header.record.end, columns=tuple(names), spare=spare)
