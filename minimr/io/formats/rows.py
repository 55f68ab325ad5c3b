"""Writing records as the rows of a table: their columns, and their text in the delimited formats."""

from collections.abc import Iterable, Sequence
from itertools import chain, groupby
from typing import Any, ClassVar

from minimr.data.batch import Batch, Rows, Tuples, as_table
from minimr.data.column import Column, arrow_kernels, is_array, values_of
from minimr.data.columns import MOST_COLUMNS, columns_of
from minimr.data.scalars import is_foreign, plain_data
from minimr.data.values import cannot_hold, flat_columns, flat_items, flattened, texts_of
from minimr.errors import JobFailed
from minimr.io.formats import Part, Shape
from minimr.io.formats.lines import Encoder, LineFormat
from minimr.io.read.boundaries import raw_records
from minimr.io.read.layout import Layout

_FEWEST_FOR_ARROW = 64


def mixed_records(format: str) -> JobFailed:
    return JobFailed(f"The {format} output cannot hold both dicts and other records. Write jsonl.")


def common_columns(parts: Sequence[Part], format: str) -> tuple[str, ...] | None:
    found = dict.fromkeys(part.shape.columns for part in parts)
    columns = tuple(dict.fromkeys(name for own in found for name in own or ()))
    if columns and any(part.records and part.shape.columns is None for part in parts):
        raise mixed_records(format)
    return columns or None


class Tabulator:
    """Lays records out as one table. A dict may bring a new column at any time, which then comes last."""

    def __init__(self, format: str, columns: Sequence[Any] | None) -> None:
        self.keys: tuple[Any, ...] = ()
        self.names: tuple[str, ...] | None = None  # The keys as text. None unless the records are dicts.
        self._format = format
        self._has_tuples = False
        self.widen([columns or ()])

    def widen(self, shapes: Iterable[Iterable[Any]]) -> None:
        keys = tuple(dict.fromkeys(chain(self.keys, *shapes)))
        if len(keys) == len(self.keys):
            return
        if self._has_tuples:
            raise mixed_records(self._format)
        if len(keys) > MOST_COLUMNS:
            raise JobFailed(f"The records have over {MOST_COLUMNS:,} different keys. Write jsonl.")
        self.keys, self.names = keys, tuple(texts_of(keys, self._format))
        if len(set(self.names)) < len(keys):
            raise cannot_hold(self._format, keys, "two of these keys would be one column name.")

    def arrays(self, batch: Batch) -> Batch | None:
        """The batch as several columns, if those are in order and all are Arrow's, or a table's and some are."""
        batch = _by_field(batch)
        if batch.names:
            self.widen([batch.names])
            fits = batch.names == self.keys and any(map(_is_plain_array, batch.parts))
            return batch if fits and len(batch.parts) > 1 else None
        parts = _unnested(batch) if isinstance(batch, Tuples) and not self.keys else []
        if len(parts) < 2 or not all(map(_is_plain_array, parts)):
            return None
        self._has_tuples = True
        return Tuples(parts, batch.size)

    def lay_out(self, batch: Batch) -> tuple[Sequence[Sequence[Any]], Sequence[Sequence[Any]]]:
        """The batch as columns; or, if it has tuples of several shapes, as no columns and rows."""
        if isinstance(batch := _by_field(batch), Rows):
            batch = as_table(batch.records()) or batch
        if batch.names:
            if batch.names == self.keys:
                return batch.columns(), []
            self.widen([batch.names])
            columns = dict(zip(batch.names, batch.columns()))
            return [columns[key] if key in columns else [None] * batch.size for key in self.keys], []
        if (
            not self.keys
            and isinstance(batch, Tuples)
            and (flat := flat_items(map(values_of, _unnested(batch))))
        ):
            self._has_tuples = True
            return flat, []
        records = batch.records()
        kinds = set(map(type, records))
        if any(map(is_foreign, kinds)):
            records = list(map(plain_data, records))
            kinds = set(map(type, records))
        are_dicts = {issubclass(kind, dict) for kind in kinds}
        if are_dicts == {True}:
            return self._dict_columns(records), []
        if True in are_dicts or self.keys:
            raise mixed_records(self._format)
        self._has_tuples = True
        flat = flat_columns(records)
        return flat or [], [] if flat else list(map(flattened, records))

    def _dict_columns(self, records: Sequence[dict[Any, Any]]) -> Sequence[Sequence[Any]]:
        shapes = dict.fromkeys(map(tuple, records))
        if () in shapes:
            raise cannot_hold(self._format, {}, "a row needs a column. Write jsonl.")
        self.widen(shapes)
        return columns_of(records, self.keys)


def _by_field(batch: Batch) -> Batch:
    """A list, a named tuple or a dataclass makes the same row as a tuple."""
    return Tuples(batch.objects.parts, batch.size) if batch.objects else batch


def _unnested(tuples: Tuples) -> list[Column]:
    return [own for part in tuples.parts for own in (_unnested(part) if isinstance(part, Tuples) else [part])]


def _is_plain_array(column: Column) -> bool:
    return is_array(column) and len(column) >= _FEWEST_FOR_ARROW and arrow_kernels().is_plain(column)


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


class RowText:
    """Fields as delimited text, a column at a time."""

    def __init__(self, format: "RowFormat") -> None:
        self._format = format.name
        self._quotes = bool(format.quote)
        self.delimiter = format.delimiter
        self._end = format.delimiter * format.closed + "\n"
        self._special = self.delimiter + "\r\n" + '"' * self._quotes
        self._ordinary = bytes(set(range(256)) - set(self._special.encode()))
        self._guarding = False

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
        # Where the last batch needed quotes, this one probably does too.
        if not self._guarding and (data := self._plain(texts)):
            return data
        whole_lines = whole_lines and len(texts) == 1
        self._guarding = False
        texts = [self._guarded(column, whole_lines) for column in texts]
        if self._may_look_blank(texts[0]):
            # Other readers pass over a blank row, unless it has a quoted field.
            texts[0] = [row[0] if "".join(row).strip(" \t") else _quoted(row[0]) for row in zip(*texts)]
        return self._encoded(self._joined(texts))

    def arrays(self, table: Batch) -> bytes | None:
        """The same from Arrow's arrays, without making Python's values of those that Arrow can write."""
        from minimr.io.formats import arrow_text

        texts = []
        for position, column in enumerate(table.parts):
            own = arrow_text.plain_texts(column, self._special.encode()) if is_array(column) else None
            if own is None:
                guarded = self._guarded(texts_of(table.column(position), self._format), False)
                own = arrow_kernels().from_values(guarded, {str})
            if own is None:
                return None
            texts.append(own)
        if self._quotes and arrow_text.may_start_blank(texts[0]):
            return None
        return arrow_text.joined(texts, self.delimiter, self._end)

    def _plain(self, pieces: Sequence[Sequence[Any]]) -> bytes | None:
        """The rows, or None unless all fields are text that needs no quotes."""
        try:
            data = self._joined(pieces).encode()
        except (TypeError, UnicodeError):
            return None
        marks = len(pieces[0]) * (len(pieces) - 1 + len(self._end))
        clean = len(data.translate(None, self._ordinary)) == marks and not self._may_look_blank(pieces[0])
        return data if clean else None

    def _joined(self, texts: Sequence[Sequence[str]]) -> str:
        lines = texts[0] if len(texts) == 1 else map(self.delimiter.join, zip(*texts))
        return self._end.join(lines) + self._end

    def _may_look_blank(self, first_column: Sequence[str]) -> bool:
        return self._quotes and min(first_column) < "!"

    def _guarded(self, column: Sequence[str], whole_lines: bool) -> Sequence[str]:
        special = self._special[1:] if whole_lines else self._special
        try:
            joined = "".join(column)
        except TypeError:
            joined = "".join(column := texts_of(column, self._format))
        if not any(map(joined.__contains__, special)):
            return column
        self._guarding = True
        if self._quotes:
            mark = self.delimiter
            return [
                self._field(text) if mark in text or '"' in text or "\n" in text or "\r" in text else text
                for text in column
            ]
        text = next(text for text in column if any(map(text.__contains__, special)))
        held = "a line break" if "\n" in text or "\r" in text else repr(self.delimiter)
        raise cannot_hold(self._format, text, f"it has no way to quote {held}. Write csv, tsv or jsonl.")

    def _field(self, text: str) -> str:
        # In tsv, a quote within a field stays bare, which tools that know no quoting read right too.
        quote = '"' in text and (self.delimiter != "\t" or text.startswith('"'))
        return _quoted(text) if quote or self.delimiter in text or "\n" in text or "\r" in text else text

    def _encoded(self, text: str) -> bytes:
        try:
            return text.encode()
        except UnicodeEncodeError as error:
            around = text[max(error.start - 20, 0) : error.end + 20]
            raise cannot_hold(self._format, around, "UTF-8 has no lone surrogates. Write jsonl.") from None


class RowEncoder(Encoder):
    def __init__(self, format: "RowFormat", columns: Sequence[str] | None) -> None:
        self._format = format
        self._text = RowText(format)
        self._table = Tabulator(format.name, columns)
        self.columns = self._table.names

    def header(self) -> bytes:
        return self._text.header(self.columns) if self.columns and self._format.headed else b""

    def encode(self, batch: Batch) -> bytes:
        if (arrays := self._table.arrays(batch)) and (data := self._text.arrays(arrays)):
            self.columns = self._table.names
            return data
        columns, rows = self._table.lay_out(batch)
        self.columns = self._table.names
        lines = self._format.whole_lines and not self.columns
        return self._text.columns(columns, lines) if columns else self._text.rows(rows, lines)

    def lines(self, batch: Batch) -> list[bytes]:
        data = self.encode(batch)
        if len(lines := data.split(b"\n")[:-1]) == batch.size:
            return lines
        return [record.data for record in raw_records(data, self._format.own_layout())]


class RowFormat(LineFormat):
    """A format that writes a record as a line of fields."""

    delimiter: ClassVar[str] = "\t"
    quote: ClassVar[str] = ""
    headed: ClassVar[bool] = False  # Whether the first row names the columns.
    closed: ClassVar[bool] = False  # Whether a delimiter also follows the last field.
    whole_lines: ClassVar[bool] = False  # Whether a row of one field may hold the delimiter.

    def own_layout(self) -> Layout:
        """Of a file that minimr has written."""
        return Layout(
            self.name, delimiter=self.delimiter, quote=self.quote, spare=int(self.closed), verbatim=True
        )

    def encoder(self, columns: Sequence[str] | None) -> Encoder:
        return RowEncoder(self, columns)

    def common_shape(self, parts: Sequence[Part]) -> Shape:
        return Shape(common_columns(parts, self.name))

    def fits(self, part: Part, shape: Shape) -> bool:
        return part.shape.columns == shape.columns and not part.shape.ragged


def no_columns(file: str) -> JobFailed:
    return JobFailed(f"{file} has no named columns. Set `format` or `columns`.")
