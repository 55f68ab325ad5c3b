"""JSON Lines, and JSON documents.

msgspec parses what it can, since it is several times as fast. It refuses NaN, lone surrogates and numbers beyond
a float's range, so a chunk that it refuses goes to the standard library, which also words the errors.
"""

import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache, reduce
from itertools import islice
from operator import iadd
from typing import Any, BinaryIO, TextIO

import msgspec

from minimr.data.batch import Batch, Columns, Rows
from minimr.data.columns import columns_of, find_column, present
from minimr.data.values import is_plain_json, json_line
from minimr.io.formats import Format, Parsed, format_named
from minimr.io.formats.lines import Encoder, LineFormat, Parser, head_of
from minimr.io.formats.signatures import first_bytes
from minimr.io.formats.text import parse_lines
from minimr.io.fs.storage import File, reading
from minimr.io.read.conversion import Faults, converters, notations_of, with_types
from minimr.io.read.layout import BLOCK, Layout, ReadOptions
from minimr.io.read.streams import open_whole, with_line_feeds, wrong_encoding
from minimr.record import OutputRecord
from minimr.util.units import format_size

MAX_DEPTH = 200
_NESTED = f"the JSON is nested more than {MAX_DEPTH} deep"
_TOO_DEEP = f"The JSON is nested more than {MAX_DEPTH} deep."
_ESCAPE_OR_MARK = re.compile(r'\\.|["\[\]{}]')
_OPENINGS = (
    bytes.maketrans(b"{", b"["),
    bytes(set(range(256)) - set(b"[{\n")),
)  # `translate` leaves only those.
_TOO_MANY_OPENINGS = b"[" * (MAX_DEPTH + 1)
_MOST_KEYS = 200
_SPACE = re.compile(r"[ \t\r\n]*").match
_decode = msgspec.json.Decoder().decode
_encode_lines = msgspec.json.Encoder().encode_lines


class JsonLines(LineFormat):
    """A record is a line's JSON value."""

    keys = (*LineFormat.keys, "types", "missing", "decimal", "date_order")

    def parser(self, layout: Layout, columns: Sequence[str] | None, name: str) -> Parser:
        return JsonParser(layout, columns)

    def is_passed_over(self, record: bytes, layout: Layout) -> bool:
        return not record.strip(b" \t")

    def sample(self, data: bytes, layout: Layout, name: str) -> list[tuple[str, Sequence[Any]]]:
        return _by_column(decode_lines(layout, data).batch.records())

    def known_columns(self, file: File, layout: Layout) -> tuple[str, ...] | None:
        head = head_of(file, layout._replace(top=layout.start), 0, 16 * BLOCK)
        found = self.sample(head.data, layout, file.path) if head.data else []
        return tuple(name for name, _ in found) if head.complete else None

    def encoder(self, columns: Sequence[str] | None) -> Encoder:
        return JsonEncoder()


def _by_column(records: Sequence[Any]) -> list[tuple[str, Sequence[Any]]]:
    columns: dict[str, list[Any]] = {}
    for record in records:
        for name, value in record.items() if isinstance(record, dict) else ():
            columns.setdefault(name, []).append(value)
    return list(columns.items())


def _too_deep(line: str) -> bool:
    if line.count("[") + line.count("{") <= MAX_DEPTH:
        return False
    depth, in_string = 0, False
    for match in _ESCAPE_OR_MARK.finditer(line):
        mark = match[0]
        if mark == '"':
            in_string = not in_string
        elif not in_string and len(mark) == 1:
            depth += 1 if mark in "[{" else -1
            if depth > MAX_DEPTH:
                return True
    return False


def _decoder(layout: Layout, exact: bool) -> json.JSONDecoder:
    """With `exact`, a fraction is a Decimal."""
    return json.JSONDecoder(
        parse_float=Decimal if exact else None,
        parse_constant=lambda word: None if word in layout.missing else float(word),
    )


def _shallow_lines(data: bytes, layout: Layout) -> list[bytes]:
    """Those that are not empty, in UTF-8. Raises ValueError if one is too deep."""
    data = with_line_feeds(data if layout.codec == "utf-8" else layout.decode(data).encode())
    lines = io.BytesIO(data).readlines()
    may_be_deep = max(map(len, lines), default=0) > 2 * MAX_DEPTH and _TOO_MANY_OPENINGS in data.translate(
        *_OPENINGS
    )
    if may_be_deep and any(map(_too_deep, map(bytes.decode, lines))):
        raise ValueError(_TOO_DEEP)
    return list(filter(b"\n".__ne__, lines)) if b"\n" in lines else lines


def _value(line: str, decoder: json.JSONDecoder, position: int, faults: Faults) -> Any:
    try:
        if not _too_deep(line):
            return decoder.decode(line)
        cause = _TOO_DEEP
    except json.JSONDecodeError as error:
        cause = f"The line is not one JSON value ({error.msg}: character {error.pos + 1})."
        cause += " If the file is one document, set `format: json`." * (
            line.strip() in ("[", "{") or line[:2] == "[{"
        )
    except (ValueError, ArithmeticError):
        cause = "A number has too many digits."
    faults.setdefault(position, cause)
    return None


def decode_lines(layout: Layout, data: bytes, exact: bool = False) -> Parsed:
    with suppress(ValueError, msgspec.DecodeError):
        if not exact:
            return Parsed(Rows(list(map(_decode, _shallow_lines(data, layout)))), {})
    lines, unreadable, _ = parse_lines(layout, data)
    decoder, values = _decoder(layout, exact), list[Any]()
    faults: Faults = {}
    for number, line in enumerate(lines.records()):
        if number in unreadable:
            faults[len(values)] = unreadable[number]
            values.append(None)
        elif line.strip(" \t"):
            # Files that were joined by `cat` may each have begun with a byte-order mark.
            values.append(_value(line.removeprefix("\ufeff"), decoder, len(values), faults))
    return Parsed(Rows(values), faults)


class JsonParser:
    """`types` and `missing` apply to the fields of a line's outermost object."""

    def __init__(self, layout: Layout, wanted: Sequence[str] | None) -> None:
        self._layout = layout
        self._requested_columns = wanted
        self._converters = converters(layout)

    def __call__(self, data: bytes) -> Parsed:
        if self._layout.wanted and not self._layout.missing:
            with suppress(ValueError, msgspec.DecodeError):
                return self._table(_shallow_lines(data, self._layout))
        batch, faults, _ = decode_lines(self._layout, data)
        return self.typed(
            batch.records(), faults, lambda: decode_lines(self._layout, data, True).batch.records()
        )

    def _table(self, lines: list[bytes]) -> Parsed:
        """The `wanted` columns, without making dicts. Raises unless all lines are objects with the first one's keys."""
        if type(first := _decode(lines[0] if lines else b"")) is not dict or len(first) > _MOST_KEYS:
            raise ValueError
        keys, types = tuple(first), dict(self._layout.types)
        names = present(keys, {*(self._layout.wanted or ()), *types}) or ()
        values: list[Any] = reduce(
            iadd, map(msgspec.structs.astuple, map(_row_decoder(keys, names), lines)), []
        )
        columns = {name: values[keys.index(name) :: len(keys)] for name in names}
        faults: Faults = {}
        for name, kind in types.items():
            if (key := _key_for(name, first)) is not None:
                if kind != "float" and float in map(type, columns[key]):
                    raise ValueError  # See `_convert`.
                columns[key] = list(self._converters[name].values(columns[key], faults))
        if not columns:
            raise ValueError
        return Parsed(Columns(names, list(columns.values()), len(lines), dict), faults)

    def typed(self, values: Sequence[Any], faults: Faults, exactly: Callable[[], Sequence[Any]]) -> Parsed:
        """`exactly` gives the same values with Decimals in place of floats."""
        records = list(values)
        if self._converters or self._requested_columns is not None:
            records = _as_objects(records, faults)
            self._convert(records, exactly, faults)
        if self._layout.missing:
            self._blank_out(records)
        if self._requested_columns is None:
            return Parsed(Rows(records), faults)
        return Parsed(
            Columns(self._requested_columns, columns_of(records, self._requested_columns), len(records)),
            faults,
        )

    def _convert(
        self, records: list[dict[str, Any]], exactly: Callable[[], Sequence[Any]], faults: Faults
    ) -> None:
        exact = None
        for name, kind in self._layout.types:
            keys: list[Any] = [name] * len(records)
            if not all(map(dict.__contains__, records, keys)):
                keys = [_key_for(name, record) for record in records]
            column = list(map(dict.get, records, keys))
            if kind != "float" and float in map(type, column):
                # A float has lost digits, and the zero of 0.10.
                exact = exact or _as_objects(list(exactly()), faults)
                column = list(map(dict.get, exact, keys))
            for record, key, value in zip(records, keys, self._converters[name].values(column, faults)):
                if key is not None:
                    record[key] = value

    def _blank_out(self, records: list[Any]) -> None:
        missing = self._layout.missing
        for record in records:
            if type(record) is dict:
                record.update([(key, None) for key, value in record.items() if value in missing])


def _as_objects(records: list[Any], faults: Faults) -> list[dict[str, Any]]:
    if set(map(type, records)) != {dict}:
        for position, record in enumerate(records):
            if type(record) is not dict:
                faults.setdefault(position, "The value is not a JSON object, so it has no columns.")
                records[position] = {}
    return records


def _key_for(name: str, record: dict[str, Any]) -> str | None:
    keys = tuple(record)
    position = find_column(name, keys)
    return None if position is None else keys[position]


class JsonEncoder(Encoder):
    """Its `columns` stay None: any records can follow one another, so no part ever needs to be written again."""

    def encode(self, batch: Batch) -> bytes:
        with suppress(ValueError, OverflowError, RecursionError):  # Such as for a lone surrogate.
            if not batch.names:
                if is_plain_json(records := batch.records()):
                    return _encode_lines(records)
            elif all(map(is_plain_json, columns := batch.columns())) and (row := _row_class(batch.names)):
                return _encode_lines(list(map(row, *columns)))
        return b"".join(map(json_line, batch.records()))


@lru_cache(maxsize=16)
def _row_class(names: tuple[Any, ...], optional: frozenset[str] = frozenset()) -> Any:
    """msgspec reads and writes its instances as objects, and makes them several times as fast as dicts."""
    if not all(type(name) is str and re.fullmatch(r'[^"\\\x00-\x1f]*', name) for name in names):
        return None
    renamed = {f"field{number}": name for number, name in enumerate(names)}
    fields: Any = [(field, Any, None) if name in optional else field for field, name in renamed.items()]
    return msgspec.defstruct(
        "Row", fields, rename=renamed, gc=False, forbid_unknown_fields=True, kw_only=bool(optional)
    )


@lru_cache(maxsize=16)
def _row_decoder(keys: tuple[str, ...], required: tuple[str, ...]) -> Callable[[bytes], Any]:
    if not (row := _row_class(keys, frozenset(keys) - set(required))):
        raise ValueError
    return msgspec.json.Decoder(row).decode


class Json(Format):
    """A record is an item of the top-level array, a line's value, or else the whole document."""

    keys = JsonLines.keys

    def inspect(
        self, file: File, layout: Layout, options: ReadOptions, output: OutputRecord | None, any_type: bool
    ) -> Layout:
        first_bytes(file := file.fetched(), layout, bool(options.encoding))
        with open_whole(file, layout) as stream:
            first = stream.read(16 * BLOCK).removeprefix(b"\xef\xbb\xbf")
        lines = first.split(b"\n", options.skip_rows)[-1].lstrip().splitlines()
        if options.skip_rows or (any(map(bytes.strip, lines[1:])) and _is_value(lines[0], layout)):
            return format_named("jsonl").inspect(
                file, layout._replace(format="jsonl"), options, None, any_type
            )
        if options.types:
            with open_whole(file) as stream, reading(file.path):
                records = [value for value, _ in islice(self.records(stream.file, layout), 200)]
            layout = layout._replace(notations=notations_of(_by_column(records), options, any_type))
        return with_types(layout, options)

    def records(self, file: BinaryIO, layout: Layout) -> Iterator[tuple[Any, str]]:
        """Each value, with its text."""
        text = io.TextIOWrapper(file, layout.encoding, layout.errors, "")
        try:
            yield from _Document(text, layout).values()
        except UnicodeError:
            raise ValueError(wrong_encoding(layout.encoding)[:-1]) from None
        finally:
            text.detach()

    def parsed(self, records: list[Any], layout: Layout, columns: Sequence[str] | None) -> Parsed:
        values, texts = zip(*records)
        deep = {at: _TOO_DEEP for at, text in enumerate(texts) if len(text) > MAX_DEPTH and _too_deep(text)}
        exact = _decoder(layout, True).decode
        return JsonParser(layout, columns).typed(values, deep, lambda: list(map(exact, texts)))


def _is_value(line: bytes, layout: Layout) -> bool:
    try:
        json.loads(line.decode(layout.codec, "replace"))
    except (ValueError, RecursionError):
        return False
    return True


class _Document:
    """Reads one value at a time, so that an array may be far larger than memory."""

    def __init__(self, file: TextIO, layout: Layout) -> None:
        self._file = file
        self._limit = layout.max_record_size
        self._decode = _decoder(layout, False).raw_decode
        self._text = file.read(BLOCK).removeprefix("\ufeff")
        self._at = 0
        self._lines = 1  # The number of the line in which `_text` starts.

    def values(self) -> Iterator[tuple[Any, str]]:
        if self._next() != "[":
            while self._next():
                yield self._value()
            return
        self._at += 1
        mark = "," if self._next() != "]" else self._take()
        while mark == ",":
            self._next()
            yield self._value()
            mark = self._take()
        if mark != "]":
            raise self._error("a comma or the array's end is missing", self._at - 1)
        if self._next():
            raise self._error(
                "more follows the array. If each line is a value, set `format: jsonl`", self._at
            )

    def _more(self) -> bool:
        more = self._file.read(max(len(self._text) - self._at, BLOCK))
        self._lines += self._text.count("\n", 0, self._at)
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _next(self) -> str:
        """The next character that is no space, or nothing at the end."""
        while True:
            self._at = _SPACE(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._more():
                return self._text[self._at : self._at + 1]

    def _take(self) -> str:
        mark = self._next()
        self._at += 1
        return mark

    def _value(self) -> tuple[Any, str]:
        ended = False
        while True:
            try:
                value, end = self._decode(self._text, self._at)
                # A number near the end may go on, as 1.5 does after "1.".
                if end - self._at <= self._limit and (ended or end + 2 < len(self._text)):
                    start, self._at = self._at, end
                    return value, self._text[start:end]
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos + 16 > len(self._text)
                if ended or not cut_off:
                    # From Python 3.14 on, the parser goes as deep as the stack allows.
                    is_deep = _too_deep(self._text[self._at : error.pos])
                    cause = _NESTED if is_deep else f"this is not valid JSON ({error.msg})"
                    raise self._error(cause, error.pos) from None
            except RecursionError:
                raise self._error(_NESTED, self._at) from None
            if len(self._text) - self._at > self._limit + 2 or ended:
                raise self._error(
                    f"the record is over `max_record_size` ({format_size(self._limit)})", self._at
                )
            ended = not self._more()

    def _error(self, cause: str, position: int) -> ValueError:
        line = self._lines + self._text.count("\n", 0, position)
        return ValueError(f"in line {line}, at {self._text[position : position + 20]!r}, {cause}")
