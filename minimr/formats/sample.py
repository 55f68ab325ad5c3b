"""A table's first rows, from which its layout is worked out."""

from itertools import islice
from typing import NamedTuple, NoReturn

from minimr.errors import JobFailed
from minimr.formats.cutting import RawRecord, raw_records
from minimr.formats.fields import is_blank, split_fields
from minimr.formats.layout import Layout

_SAMPLE_ROWS = 30
MOST_COLUMNS = 100_000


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
            fields = split_fields(record.data.decode(layout.codec, "replace"), layout, MOST_COLUMNS)
        except ValueError:
            fields = []
        rows.append(SampleRow(record, fields))
    return rows


class Reading(NamedTuple):
    """The first rows under one delimiter."""

    layout: Layout
    rows: list[SampleRow]

    def agreement(self, width: int) -> float:
        return sum(row.filled <= width <= len(row.fields) for row in self.rows) / max(len(self.rows), 1)


def refuse(head: Head, row: SampleRow, cause: str) -> NoReturn:
    raise JobFailed(f"{head.path}, line {head.line + row.record.line}: {cause}")
