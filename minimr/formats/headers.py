"""Whether a table's first row is its header, and not a title or a record. `header: true` skips all this."""

import re
from collections.abc import Sequence
from itertools import pairwise

from minimr.formats.sample import Head, Reading, SampleRow, refuse
from minimr.formats.spellings import kind_of

_NO_VALUE = ("", "-", "?", "\\n", "na", "n/a", "#n/a", "nan", "null", "none")
_MOST_COMPARED = 200  # Columns.
_MOST_TITLES = 10
_INSIST = "If it is the header, set `header: true`."


def _cell(row: SampleRow, position: int) -> str:
    return row.fields[position].strip() if position < len(row.fields) else ""


def _kinds(rows: Sequence[SampleRow], position: int, missing: Sequence[str] = ()) -> list[str]:
    cells = (_cell(row, position) for row in rows)
    return [kind_of(cell) for cell in cells if cell.lower() not in _NO_VALUE and cell not in missing]


def _positions(row: SampleRow) -> range:
    return range(min(row.filled, _MOST_COMPARED))


def _is_words(row: SampleRow) -> bool:
    return row.filled > 1 and all(_kinds([row], position) == ["text"] for position in _positions(row))


def _named_values(rows: Sequence[SampleRow], missing: Sequence[str] = ()) -> list[int]:
    """The columns in which the first row has a word, and the others have only numbers or dates."""
    return [
        position
        for position in _positions(rows[0])
        if _kinds(rows[:1], position, missing) == ["text"]
        and (below := _kinds(rows[1:], position, missing))
        and "text" not in below
    ]


def stands_out(rows: Sequence[SampleRow]) -> bool:
    """Whether the first row differs from the others as a header does."""
    return bool(_named_values(rows))


def _skip(head: Head, header: SampleRow) -> str:
    return f"`skip_rows: {head.line + header.record.line - 1}`"


def below_title(head: Head, readings: list[Reading]) -> Head | None:
    """A title is certain only as lone cells, then a blank row, then rows that the format's own delimiter widens."""
    for reading in readings:
        rows, delimiter = reading.rows, reading.layout.delimiter
        titles = next((number for number, row in enumerate(rows) if row.filled != 1), len(rows))
        table = rows[titles:]
        if not titles or len(table) < 2 or table[0].filled < 2:
            continue
        agreement = Reading(reading.layout, table).agreement(table[0].filled)
        if agreement < 0.75:
            continue
        # Under another delimiter, the supposed title may be the header.
        if any(
            other.rows[0].filled > 1 and other.agreement(other.rows[0].filled) > 0.5 for other in readings
        ):
            return None
        header = table[0].record
        gap = rows[titles - 1].record.end < header.start
        if reading is readings[0]:
            prose = all(field.startswith(" ") for field in table[0].fields[1:]) and not stands_out(table)
            if agreement == 1 and gap and not prose:
                return head.after(header.start, header.line)
            unused = "|" if delimiter == "\t" else "\t"
            fix, one_column = (
                "",
                f"quote its values, or set `delimiter` to one that it lacks, such as {unused!r}",
            )
        else:
            # As it stands, the file may be a valid table of one column. One weak sign does not outweigh that.
            signs = gap + (delimiter in ";\t") + (" " in rows[0].fields[0].strip())
            if signs < 2 and len(rows[0].fields) == 1 and not stands_out(table):
                continue
            fix = f" and `delimiter: {delimiter!r}`"
            one_column = f"set `delimiter: {readings[0].layout.delimiter!r}`"
        if gap or titles <= len(table):
            refuse(
                head,
                rows[0],
                f"The first row has one field, and later rows have {table[0].filled}. If it is a title above "
                f"the header, set {_skip(head, table[0])}{fix}. If the file has one column, {one_column}.",
            )
    return None


def check_header(head: Head, reading: Reading, missing: Sequence[str]) -> None:
    rows = reading.rows
    if (header := _later_header(reading)) is not None:
        refuse(
            head,
            rows[0],
            f"This looks like a title, and line {head.line + header.record.line} like the header. "
            f"If so, set {_skip(head, header)}. If this line is the header, set `header: true`.",
        )
    if (value := _data_in_first_row(rows, missing)) is not None:
        refuse(
            head,
            rows[0],
            f"The first row looks like a record, not a header: it holds {value!r}. "
            f"If the file has no header, set `columns`. {_INSIST}",
        )


def _later_header(reading: Reading) -> SampleRow | None:
    """A row of words below a title that has delimiters in it. It takes two signs, of three."""
    rows = reading.rows
    spaced = reading.layout.delimiter.encode(reading.layout.codec) + b" "
    for number, row in enumerate(rows[1 : min(_MOST_TITLES + 1, len(rows) - 1)], 1):
        if not _is_words(row):
            continue
        above = rows[:number]
        # In a double-spaced file, a blank row means nothing.
        gap = above[-1].record.end < row.record.start and row.record.end == rows[number + 1].record.start
        remarks = not _is_remark(row) and all(
            _is_remark(title) or (spaced in title.record.data and spaced not in row.record.data and gap)
            for title in above
        )
        if gap and remarks:
            return row
        if gap or remarks:
            named = _named_values(rows[number:])
            if any(set(_kinds(above, position)) <= {"text"} for position in named):
                return row
    return None


def _is_remark(row: SampleRow) -> bool:
    return _cell(row, 0).startswith("#") or _cell(row, 0).endswith(":")


def _data_in_first_row(rows: list[SampleRow], missing: Sequence[str]) -> str | None:
    """A number or date above others of its kind, unless such values are labels, as in country,2019,2020."""
    first, below = rows[0], rows[1:]
    kinds = {at: kind for at in _positions(first) if (kind := kind_of(_cell(first, at))) != "text"}
    alike = []
    for position, kind in kinds.items():
        cell, others = _cell(first, position), _kinds(below, position, missing)
        if (
            below
            and re.fullmatch(r"0\d+", cell)
            and all(len(_cell(row, position)) != len(cell) for row in below)
        ):
            continue  # Codes that are padded with zeros have one length.
        if 2 * others.count(kind) > len(others) or (not below and 0 in kinds):
            alike.append(position)
    if not alike or _named_values(rows, missing):
        return None
    if (
        0 not in kinds
        and _is_series(first, alike)
        and not (below and all(_is_series(row, alike) for row in below))
    ):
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
