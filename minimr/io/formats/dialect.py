"""A table's delimiter, header and columns, from its first rows. What they leave in doubt is refused."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple, NoReturn

from minimr.data.columns import folded
from minimr.errors import JobFailed
from minimr.io.formats.fields import is_blank, split_fields, trimmed
from minimr.io.formats.lines import Head
from minimr.io.formats.rows import RowFormat
from minimr.io.read.boundaries import RawRecord, raw_records
from minimr.io.read.conversion import kind_of
from minimr.io.read.layout import Layout, ReadOptions
from minimr.io.read.streams import count_lines, wrong_encoding
from minimr.record import OutputRecord

_SAMPLE_ROWS = 30
MOST_COLUMNS = 100_000


class SampleRow(NamedTuple):
    record: RawRecord
    fields: list[str]  # Empty if its quotes are wrong.
    filled: int  # Fields up to the last that holds something.


def sample_rows(head: Head, layout: Layout, most: int = _SAMPLE_ROWS) -> list[SampleRow]:
    records = (record for record in raw_records(head.data, layout) if not is_blank(record.data, layout))
    rows = []
    for record in islice(records, most):
        try:
            fields = split_fields(record.data.decode(layout.codec, "replace"), layout, MOST_COLUMNS)
        except ValueError:
            fields = []
        fields = ["\\N" if field is None else field for field in fields] if layout.escape else fields
        filled = len(fields)
        while filled and not fields[filled - 1].strip():
            filled -= 1
        rows.append(SampleRow(record, fields, filled))
    return rows


class Reading(NamedTuple):
    """The first rows under one delimiter."""

    layout: Layout
    rows: list[SampleRow]

    def agreement(self, width: int) -> float:
        return sum(row.filled <= width <= len(row.fields) for row in self.rows) / max(len(self.rows), 1)


def refuse(head: Head, row: SampleRow, cause: str) -> NoReturn:
    raise JobFailed(f"{head.path}, line {head.line + row.record.line}: {cause}")


_NO_VALUE = ("", "-", "?", "\\n", "na", "n/a", "#n/a", "nan", "null", "none")
_MOST_COMPARED = 200  # Columns.
_COMMENTS = re.compile(rb'(?:\s*"?#[^\r\n]*[\r\n])*\s*(?="?#[^\r\n]*[\r\n]+(?P<row>[^#\r\n][^\r\n]*))')
_MOST_TITLES = 15  # Not counting comments.


def _cell(row: SampleRow, position: int) -> str:
    return row.fields[position].strip() if position < len(row.fields) else ""


def _kinds(rows: Sequence[SampleRow], position: int, missing: Sequence[str] = ()) -> list[str]:
    cells = (_cell(row, position) for row in rows)
    return [kind_of(cell) for cell in cells if cell.lower() not in _NO_VALUE and cell not in missing]


def _positions(row: SampleRow) -> range:
    return range(min(row.filled, _MOST_COMPARED))


def _is_words(row: SampleRow) -> bool:
    return row.filled > 1 and all(_kinds([row], position) == ["text"] for position in _positions(row))


def _named_values(rows: Sequence[SampleRow], missing: Sequence[str] = ()) -> Iterator[int]:
    """The columns in which the first row has a word, and the others have only numbers or dates."""
    for position in _positions(rows[0]):
        below = _kinds(rows[1:], position, missing) if _kinds(rows[:1], position, missing) == ["text"] else []
        if below and "text" not in below:
            yield position


def stands_out(rows: Sequence[SampleRow], missing: Sequence[str] = ()) -> bool:
    """Whether the first row differs from the others as a header does."""
    return next(_named_values(rows, missing), None) is not None


def _below_comments(head: Head, delimiters: list[str]) -> Head:
    """Passes over all but the last of the comments at the top. That one may be the header, as in `#id,name`."""
    if not (comments := _COMMENTS.match(head.data)):
        return head
    lines = list(filter(None, head.data[: comments.end("row")].splitlines()))
    widths = ({line.count(delimiter.encode()) for line in lines} for delimiter in delimiters)
    if not re.match(rb"\s*#[ #]", head.data) and any(len(own) == 1 and own != {0} for own in widths):
        return head  # They are rows of the table, whose first column has values such as #1.
    return head.after(comments.end(), count_lines(comments[0]))


def _table_start(reading: Reading) -> int | None:
    """How many rows lie above the table, if its first row is not the file's.

    The table's width is that of most rows. It starts with the first row that fills that width, or with a later
    row of names, if a comment or a blank row lies right above that.
    """
    rows = reading.rows
    widths = Counter(row.filled for row in rows[1:] or rows)
    width = max(widths, key=lambda filled: (widths[filled], filled))
    if width < 2:
        return None
    most = max(
        len(row.fields) for row in rows if (row.filled == width and row is not rows[0]) or len(rows) == 1
    )
    first = next((number for number, row in enumerate(rows) if width <= row.filled <= most), 0)
    for number in range(first + 1, min(_MOST_TITLES + 1, len(rows) - 1)):
        above, row = rows[number - 1], rows[number]
        # In a double-spaced file, a blank row means nothing.
        gap = above.record.end < row.record.start and row.record.end == rows[number + 1].record.start
        if (gap or _is_comment(above)) and _is_words(row) and not _is_comment(row):
            named = _named_values(rows[number:])
            if any(set(_kinds(rows[:number], position)) <= {"text"} for position in named):
                return number
            if gap and all(_cell(title, 0).endswith(":") or _is_comment(title) for title in rows[:number]):
                return number
    return first if 0 < first <= _MOST_TITLES else None


def _is_comment(row: SampleRow) -> bool:
    return _cell(row, 0).startswith("#")


def _below_titles(head: Head, readings: list[Reading], missing: Sequence[str]) -> Head | None:
    """The one rule for lines above a table: they are passed over if they cannot be its header, and its first row can.

    A line cannot be the header if it is a comment, if it is two or more fields narrower than the table, or if it is
    narrower and a blank row follows. Other lines above a row of names are in doubt.
    """
    for reading in readings:
        if (number := _table_start(reading)) is None:
            continue
        titles, table = reading.rows[:number], reading.rows[number:]
        header, width, usual = table[0], table[0].filled, reading is readings[0]
        gap = titles[-1].record.end < header.record.start
        if Reading(reading.layout, table).agreement(width) < 0.75 or (len(table) < 2 and not gap):
            continue
        # Under another delimiter, the supposed title may be the header.
        firsts = ((other, other.rows[0].filled) for other in readings if other is not reading)
        if any(filled > 1 and other.agreement(filled) > 0.5 for other, filled in firsts):
            continue
        named, widest = stands_out(table, missing), max(title.filled for title in titles)
        # As wide as the table and without the spaces of prose, a comment may well be the header.
        last = titles[-1]
        comments = all(map(_is_comment, titles)) and (last.filled != width or b" " in last.record.data[2:])
        narrow = widest <= width - 2 or (widest < width and gap and (named or widest == 1))
        # Without names above numbers, the rows may be one column of prose, or the header may lack names.
        prose = all(field.startswith(" ") for field in header.fields[1:])
        plain = (
            (usual or reading.layout.delimiter in ";\t") and not prose and (gap or widest == 1 or comments)
        )
        if (comments or narrow) and (named or plain) and _data_in_first_row(table, missing) is None:
            return head.after(header.record.start, header.record.line)
        if widest > width and not gap and not comments:
            continue  # A header with rows that are too short, which are then bad records.
        # As it stands, the file may be a valid table of one column. One weak sign does not outweigh that.
        signs = gap + (reading.layout.delimiter in ";\t") + (" " in _cell(titles[0], 0))
        if not usual and not named and len(titles[0].fields) == 1 and signs < 2:
            continue
        own, line = readings[0].layout.delimiter, head.line + header.record.line
        one_column = "|" if own == "\t" else "\t"
        advice = f"If the file has one column, set `delimiter` to one that it lacks, such as {one_column!r}."
        if widest != 1:
            advice = "If this one is, set `header: true`, and `columns` if it lacks a name."
        filled = titles[0].filled
        doubt = f"This row has {filled} field{'s' * (filled != 1)}, and line {line} has {width}."
        if filled == width:
            doubt = f"This row may be the header, or a title above line {line}."
        refuse(head, titles[0], f"{doubt} If that line is the header, set `skip_rows: {line - 1}`. {advice}")
    return None


def _data_in_first_row(rows: list[SampleRow], missing: Sequence[str]) -> str | None:
    """A number or date above others of its kind, unless such values are labels, as in country,2019,2020."""
    first, below = rows[0], rows[1:]
    kinds = {at: kind for at in _positions(first) if (kind := kind_of(_cell(first, at))) != "text"}
    alike = []
    for position, kind in kinds.items():
        cell, others = _cell(first, position), _kinds(below, position, missing)
        lengths = {len(_cell(row, position)) for row in below}
        if below and re.fullmatch(r"0\d+", cell) and len(cell) not in lengths:
            continue  # Codes that are padded with zeros have one length.
        if 2 * others.count(kind) > len(others) or not below:
            alike.append(position)
    if not alike or stands_out(rows, missing):
        return None
    all_series = below and all(_is_series(row, alike) for row in below)
    if 0 not in kinds and _is_series(first, alike) and not all_series:
        return None
    if _are_years([first], alike) and not (below and _are_years(below, alike)):
        return None
    return _cell(first, alike[0])


def _are_years(rows: Sequence[SampleRow], positions: Sequence[int]) -> bool:
    cells = (_cell(row, position) for row in rows for position in positions)
    return all(re.fullmatch(r"(1[89]|2[01])\d\d|", cell) for cell in cells)


def _is_series(row: SampleRow, positions: Sequence[int]) -> bool:
    """Whether the numbers go in equal steps. Two will do if they are years, or follow a data frame's index."""
    try:
        numbers = [float(_cell(row, position)) for position in positions]
    except ValueError:
        return False
    steps = {round(after - before, 9) for before, after in pairwise(numbers)}
    if not _cell(row, 0) and numbers == list(range(len(numbers))):
        return True
    if len(numbers) < 3:
        return steps == {1} and _are_years([row], positions)
    return len(steps) == 1 and steps != {0}


def own_table(head: Head, layout: Layout, options: ReadOptions, output: OutputRecord) -> Layout:
    """For a file that minimr wrote, about which nothing need be guessed."""
    columns = tuple(output["columns"]) if output["columns"] else None
    if (output["header"] and not options.skip_rows) if options.header is None else options.header:
        for header in sample_rows(head, layout, 1):
            columns = tuple(header_fields(head, layout, header))
            layout = layout._replace(start=head.offset + header.record.end)
        if options.columns and columns and set(options.columns) == set(columns):
            return layout._replace(columns=columns)
    return layout._replace(columns=options.columns or columns)


def table_layout(head: Head, layout: Layout, options: ReadOptions, format: RowFormat) -> Layout:
    """For a file that minimr did not write."""
    delimiters, headed = [layout.delimiter], format.headed
    if headed and (hint := re.match(rb'"?sep=([^"\w\r\n])"?[ ,;\t]*(\r\n?|\n)', head.data, re.I)):
        delimiters = [options.delimiter or hint[1].decode(layout.codec, "replace")]
        head = head.after(hint.end(), 1)
    elif headed and not options.delimiter:
        delimiters += [other for other in ",;\t|" if other not in delimiters and other.encode() in head.data]
    if headed and options.header is None and not options.columns:
        head, layout = _passing_over(head, _below_comments(head, delimiters), layout)
    readings = [
        _reading(head, layout._replace(delimiter=delimiter), options, headed) for delimiter in delimiters
    ]
    if not all(reading.rows for reading in readings):
        blank = next(reading.layout for reading in readings if not reading.rows)
        if not head.complete and not options.columns and headed:
            raise JobFailed(f"{head.path} begins with a long run of blank rows. Set `skip_rows`.")
        return blank._replace(columns=options.columns or (() if head.complete else None), start=head.offset)
    if options.columns:
        reading = _likeliest(head, readings, None if options.header else len(options.columns))
        return _with_given_columns(head, reading, options.columns, options.header, format.closed)
    if not headed and not options.header:
        closed = all(row.fields[-1] == "" for row in readings[0].rows)
        return readings[0].layout._replace(start=head.offset, spare=int(closed))
    if options.header is False:
        return _likeliest(head, readings, None).layout._replace(start=head.offset)
    if not options.header and (table := _below_titles(head, readings, options.missing)):
        head, layout = _passing_over(head, table, layout)
        readings = [_reading(head, layout._replace(delimiter=own), options, headed) for own in delimiters]
        readings = [reading for reading in readings if reading.rows]
    reading = _likeliest(head, readings, None)
    if not options.header:
        header_fields(head, reading.layout, reading.rows[0])  # Wrong bytes are the better explanation.
        if (value := _data_in_first_row(reading.rows, options.missing)) is not None:
            doubt = f"The first row looks like a record, not a header: it holds {value!r}."
            advice = "If the file has no header, set `columns`. If it is the header, set `header: true`."
            refuse(head, reading.rows[0], f"{doubt} {advice}")
    return _with_header(head, reading)


def _passing_over(head: Head, rest: Head, layout: Layout) -> tuple[Head, Layout]:
    lines = head.data[: rest.offset - head.offset].splitlines()
    return rest, layout._replace(titles=layout.titles + sum(bool(line.strip(b" \t,;")) for line in lines))


def _reading(head: Head, layout: Layout, options: ReadOptions, headed: bool) -> Reading:
    rows = sample_rows(head, layout)
    if layout.delimiter not in " \t":
        # A header shows the style by itself. Without one, a space could be one value's own.
        shown = rows if options.columns or options.header is False or not headed else rows[:1]
        mark = layout.delimiter.encode(layout.codec)
        bare = [re.sub(rb'"[^"]*"', b"_", row.record.data).rstrip(b" " + mark) for row in shown]
        if any(mark in row for row in bare) and all(
            row.count(mark) == row.count(mark + b" ") for row in bare
        ):
            layout = layout._replace(padded=True)
            rows = sample_rows(head, layout)
    return Reading(layout, rows)


def _likeliest(head: Head, readings: list[Reading], width: int | None) -> Reading:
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
    perfect = [readings[number] for number, score in scores.items() if score == 1]
    if best is usual:
        # Tabs are seldom data, and bars often are, as in a list of tags.
        rivals = (
            "" if usual.layout.delimiter != "," else ";\t" if width and not usual.layout.padded else ";\t|"
        )
        perfect = [reading for reading in perfect if reading is usual or reading.layout.delimiter in rivals]
    elif usual.layout.delimiter == "\t" and best.layout.padded and not width and usual.agreement(1) == 1:
        # A comma and a space is how prose is written, and this is a valid table of one column.
        if not stands_out(best.rows):
            return usual
        perfect = [usual, best]
    if len(perfect) > 1 and (width or len(usual.rows) > 1):
        one, other = (reading.layout.delimiter for reading in perfect[:2])
        refuse(head, usual.rows[0], f"Both {one!r} and {other!r} could separate the fields. Set `delimiter`.")
    return best


def _spare(rows: list[SampleRow], width: int) -> int:
    """Empty fields after the last column are the file's style if most rows have them."""
    extras = Counter(len(row.fields) - width for row in rows if row.filled <= width < len(row.fields))
    return max(extras) if 2 * extras.total() >= max(len(rows), 1) else 0


def _with_given_columns(
    head: Head, reading: Reading, columns: tuple[str, ...], header: bool | None, closed: bool
) -> Layout:
    layout, rows = reading
    start, first = head.offset, rows[0].fields[: rows[0].filled]
    by_folded = {folded(name): name for name in columns}
    if header is not False and len(first) == len(columns) > 1 and set(map(folded, first)) == set(by_folded):
        # The file has a header after all.
        start += rows[0].record.end
        if len(by_folded) == len(columns):
            columns = tuple(by_folded[folded(name)] for name in first)
    elif header:
        start += rows[0].record.end
    elif header is None and len(first) == 1 and len(rows) > 2 and rows[1].filled > 1:
        gaps = [above.record.end < below.record.start for above, below in pairwise(rows[:3])]
        if gaps == [True, False]:
            advice = f"set `skip_rows: {head.line + rows[1].record.line - 1}`. If it is a record, set `header: false`"
            refuse(
                head, rows[0], f"This row has one value, and a blank row follows. If it is a title, {advice}."
            )
    spare = _spare(rows, len(columns))
    if closed:
        spare = int(any(row.filled <= len(columns) == len(row.fields) - 1 for row in rows))
    repeated = trimmed(first) if start > head.offset else ()
    return layout._replace(start=start, columns=columns, spare=spare, header=repeated)


def header_fields(head: Head, layout: Layout, row: SampleRow) -> list[str]:
    try:
        text = layout.decode(row.record.data)
        fields = [field or "" for field in split_fields(text, layout, MOST_COLUMNS)]
    except ValueError as error:
        refuse(head, row, wrong_encoding(layout.encoding) if isinstance(error, UnicodeError) else str(error))
    if "\0" in text and not layout.verbatim:
        refuse(head, row, wrong_encoding(layout.encoding))
    if len(fields) > MOST_COLUMNS:
        refuse(head, row, f"The header has more than {MOST_COLUMNS:,} columns.")
    return fields


def _with_header(head: Head, reading: Reading) -> Layout:
    layout, (header, *rows) = reading
    fields = header_fields(head, layout, header)
    advice = (
        "If this line is not the header, set `skip_rows`. To name the columns yourself, set `columns` too."
    )
    stripped = Counter(map(str.strip, fields))
    names = [name.strip() if stripped[name.strip()] == 1 else name for name in fields[: header.filled or 1]]
    if len(names) < len(fields):
        names += [""] * (_used_width(head, layout, len(fields)) - len(names))
    for position, name in enumerate(fields):
        if not name.strip():
            used = sum(bool("".join(row.fields[position : position + 1]).strip()) for row in rows)
            # An unnamed first column is how data frames save their index.
            if position and 2 * used > len(rows):
                refuse(head, header, f"Column {position + 1} has values but no name. {advice}")
            if position < len(names):
                names[position] = f"column_{position + 1}"
    for name, count in Counter(names).items():
        if count > 1:
            times = "twice" if count == 2 else f"{count} times"
            refuse(head, header, f"The header has {name!r} {times}. {advice}")
    spare = max(len(fields) - len(names), _spare(rows, len(names)))
    start = head.offset + header.record.end
    return layout._replace(start=start, columns=tuple(names), spare=spare, header=trimmed(fields))


def _used_width(head: Head, layout: Layout, width: int) -> int:
    """Of a table whose header ends in empty names. A few rows may still have values there, as a last row of totals."""
    rows = sample_rows(head, layout, len(head.data))
    if not head.complete and not head.file.is_packed and not layout.recoded:
        with head.file.open() as file:
            file.seek(max(head.file.size - 4096, 0))
            last = file.read().rstrip(b"\r\n").splitlines()[1:][-1:]
        rows += sample_rows(head._replace(data=b"".join(last)), layout)
    return max((row.filled for row in rows if len(row.fields) == width), default=0)
