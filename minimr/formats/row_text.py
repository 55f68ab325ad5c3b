"""Rows as the lines of csv, tsv, tbl or text."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from minimr.formats.layout import DELIMITERS
from minimr.formats.values import cannot_hold, texts_of

FIELD_SEPARATOR = "\x1f"


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


class RowText:
    def __init__(self, format: str) -> None:
        self._format = format
        self._quotes = format in ("csv", "tsv")
        self.delimiter = DELIMITERS.get(format, "\t")
        self._end = "|\n" if format == "tbl" else "\n"
        self._special = self.delimiter + "\r\n" + '"' * self._quotes
        self._ordinary = bytes(set(range(256)) - set(self._special.encode()))

    def header(self, names: Sequence[str]) -> bytes:
        # Unquoted, a leading space would pass for padding, and a byte-order mark for the file's own.
        fields = [_quoted(name) if name[:1] in (" ", "\ufeff", "") else self._field(name) for name in names]
        return self._encoded(self.delimiter.join(fields) + "\n")

    def rows(self, rows: Iterable[Sequence[Any]], whole_lines: bool) -> bytes:
        """Rows may differ in length."""
        runs = ((width, list(alike)) for width, alike in groupby(rows, len))
        return b"".join(
            self.columns(list(zip(*run)), whole_lines) if width else b"\n" * len(run) for width, run in runs
        )

    def columns(self, columns: Sequence[Sequence[Any]], whole_lines: bool = False) -> bytes:
        """With `whole_lines`, a row of one field is a line of text, in which a tab is data."""
        texts = [column if type(column[0]) is str else texts_of(column, self._format) for column in columns]
        if data := self.plain(texts, len(texts)):
            return data
        whole_lines = whole_lines and len(texts) == 1
        texts = [self._guarded(texts_of(column, self._format), whole_lines) for column in texts]
        if self._may_look_blank(texts[0]):
            # Other readers pass over a blank row, unless it has a quoted field.
            texts[0] = [row[0] if "".join(row).strip(" \t") else _quoted(row[0]) for row in zip(*texts)]
        return self._encoded(self._joined(texts))

    def plain(self, pieces: Sequence[Sequence[Any]], width: int) -> bytes | None:
        """The rows, or None unless all fields are text that needs no quotes.

        If there are fewer pieces than `width`, some hold several fields, joined by `FIELD_SEPARATOR`.
        """
        try:
            data = self._joined(pieces).encode()
        except (TypeError, UnicodeError):
            return None
        if len(pieces) < width:
            data = data.replace(FIELD_SEPARATOR.encode(), self.delimiter.encode())
        marks = len(pieces[0]) * (width - 1 + len(self._end))
        clean = len(data.translate(None, self._ordinary)) == marks and not self._may_look_blank(pieces[0])
        return data if clean else None

    def _joined(self, texts: Sequence[Sequence[str]]) -> str:
        lines = texts[0] if len(texts) == 1 else map(self.delimiter.join, zip(*texts))
        return self._end.join(lines) + self._end

    def _may_look_blank(self, first_column: Sequence[str]) -> bool:
        return self._quotes and min(first_column) < "!"

    def _guarded(self, column: Sequence[str], whole_lines: bool) -> Sequence[str]:
        special = self._special[1:] if whole_lines else self._special
        if not any(map("".join(column).__contains__, special)):
            return column
        if self._quotes:
            return list(map(self._field, column))
        text = next(text for text in column if any(map(text.__contains__, special)))
        held = "a line break" if "\n" in text or "\r" in text else repr(self.delimiter)
        raise cannot_hold(self._format, text, f"it has no way to quote {held}. Write csv, tsv or jsonl.")

    def _field(self, text: str) -> str:
        # In tsv, a quote within a field stays bare, which tools that know no quoting read right too.
        quote = '"' in text and (self._format == "csv" or text.startswith('"'))
        return _quoted(text) if quote or self.delimiter in text or "\n" in text or "\r" in text else text

    def _encoded(self, text: str) -> bytes:
        try:
            return text.encode()
        except UnicodeEncodeError as error:
            around = text[max(error.start - 20, 0) : error.end + 20]
            raise cannot_hold(self._format, around, "UTF-8 has no lone surrogates. Write jsonl.") from None
