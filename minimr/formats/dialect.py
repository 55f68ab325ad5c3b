"""A table's delimiter, header and columns, from its first rows. What they leave in doubt is refused."""

import re
from collections import Counter

from minimr.columns import folded
from minimr.errors import JobFailed
from minimr.formats.fields import split_fields
from minimr.formats.headers import below_title, check_header, stands_out
from minimr.formats.layout import DELIMITERS, Layout
from minimr.formats.options import ReadOptions
from minimr.formats.sample import MOST_COLUMNS, Head, Reading, SampleRow, refuse, sample_rows
from minimr.formats.streams import wrong_encoding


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
        reading = _likeliest(head, readings, None if options.header else len(options.columns))
        return _with_given_columns(head, reading, options.columns, options.header)
    if not layout.quoted and not options.header:
        closed = all(row.fields[-1] == "" for row in readings[0].rows)
        return readings[0].layout._replace(start=head.offset, spare=int(closed))
    if options.header is False:
        return _likeliest(head, readings, None).layout._replace(start=head.offset)
    if not options.header and (titled := below_title(head, readings)) is not None:
        return table_layout(titled, layout, options)
    reading = _likeliest(head, readings, None)
    if not options.header:
        header_fields(head, reading.layout, reading.rows[0])  # Wrong bytes are the better explanation.
        check_header(head, reading, options.missing)
    return _with_header(head, reading)


def _reading(head: Head, layout: Layout, options: ReadOptions) -> Reading:
    rows = sample_rows(head, layout)
    if layout.delimiter not in " \t":
        # A header shows the style by itself. Without one, a space could be one value's own.
        shown = rows if options.columns or options.header is False or not layout.quoted else rows[:1]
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
            "" if usual.layout.format != "csv" else ";\t" if width and not usual.layout.padded else ";\t|"
        )
        perfect = [reading for reading in perfect if reading is usual or reading.layout.delimiter in rivals]
    elif usual.layout.format == "tsv" and best.layout.padded and not width and usual.agreement(1) == 1:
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
    head: Head, reading: Reading, columns: tuple[str, ...], header: bool | None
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
    spare = _spare(rows, len(columns))
    if layout.format == "tbl":
        spare = int(any(row.filled <= len(columns) == len(row.fields) - 1 for row in rows))
    return layout._replace(start=start, columns=columns, spare=spare)


def header_fields(head: Head, layout: Layout, row: SampleRow) -> list[str]:
    try:
        text = row.record.data.decode(layout.codec)
        fields = split_fields(text, layout, MOST_COLUMNS)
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
            refuse(
                head,
                header,
                f"The header has {name!r} {'twice' if count == 2 else f'{count} times'}. {advice}",
            )
    spare = max(len(fields) - len(names), _spare(rows, len(names)))
    return layout._replace(start=head.offset + header.record.end, columns=tuple(names), spare=spare)
