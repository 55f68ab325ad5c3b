"""Delimited text to Arrow columns and back, for the usual chunk. What is in any doubt is left to Python.

pyarrow's own conversions differ from Python's: `NA` is null, `0x1F` is an integer, and `1.0` is written as `1`.
So it only splits and joins text here, and a column is converted only if its characters leave no room to differ.
"""

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any

import pyarrow as pa
from pyarrow import compute as pc
from pyarrow import csv

from minimr.data.kernels.arrow import Array, from_values, lengths, take
from minimr.io.read.layout import Layout

# For a name in `types`: the Arrow type, and all characters that its values may have.
_CONVERTED = {
    "int": (pa.int64(), b"0123456789-"),
    "float": (pa.float64(), b"0123456789-+.eE"),
    "date": (pa.date32(), b"0123456789-"),
}


def split(data: bytes, layout: Layout, width: int, positions: Sequence[int]) -> list[Array] | None:
    """The texts at these positions, from rows of UTF-8 that are `width` fields wide. An empty line has empty fields."""
    names = [str(position) for position in positions]
    try:
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, column_names=list(map(str, range(width)))
            ),
            csv.ParseOptions(
                delimiter=layout.delimiter,
                quote_char=layout.quote or False,
                newlines_in_values=bool(layout.quote),
                ignore_empty_lines=False,
            ),
            csv.ConvertOptions(
                check_utf8=False, include_columns=names, column_types=dict.fromkeys(names, pa.string())
            ),
        )
    except pa.ArrowInvalid:
        return None
    return [own.chunk(0) if own.num_chunks == 1 else pa.concat_arrays(own.chunks) for own in table.columns]


def is_well_quoted(data: bytes, quote: bytes, delimiter: bytes) -> bool:
    """Whether each quote opens a field, closes one, or is doubled inside one. pyarrow would read `"x"y` as `xy`."""
    pieces = pc.split_pattern(from_values([b"\n" + data + b"\n"], {bytes}), quote).values
    # Every second piece lies between two fields in quotes, or is the nothing inside a doubled quote.
    outside = take(pieces, range(0, len(pieces), 2))
    edges = (pc.binary_slice(outside, *end).view(pa.string()) for end in ((0, 1), (-1, 1 << 30)))
    return len(pieces) % 2 == 1 and not any(
        _characters(own).translate(None, delimiter + b"\r\n") for own in edges
    )


def is_empty(texts: Array) -> bool:
    return not _characters(texts)


def holds(texts: Array, text: str) -> bool:
    return bool(pc.any(pc.equal(texts, _text(text))).as_py())


def _characters(texts: Array) -> bytes:
    offsets, data = texts.buffers()[1:]
    ends = memoryview(offsets).cast("B")[4 * texts.offset :][: 4 * len(texts) + 4].cast("i")
    return bytes(memoryview(data)[ends[0] : ends[-1]]) if data else b""


@lru_cache(maxsize=64)
def _text(text: str | None) -> Any:
    return pa.nulls(1, pa.string())[0] if text is None else from_values([text], {str})[0]  # type: ignore[index]


def without(texts: Array, nulls: Collection[str]) -> Array:
    """With None in place of the `nulls`."""
    if not nulls or (set(nulls) == {""} and (lengths(texts) or (0,))[0]):
        return texts
    known = from_values(list(nulls), {str})
    return pc.if_else(pc.is_in(texts, known), _text(None), texts)


def converted(texts: Array, kind: str | None) -> Array | None:
    if kind not in _CONVERTED:
        return texts if kind == "str" else None
    target, allowed = _CONVERTED[kind]
    characters = _characters(texts)
    if characters.translate(None, allowed) or (kind == "date" and b"0000-" in characters):
        return None
    try:
        return texts.cast(target)
    except pa.ArrowInvalid:
        return None


def plain_texts(column: Array, special: bytes) -> Array | None:
    """What `str` makes of each value, and nothing of None. None if that has any of the `special` characters."""
    kind = column.type
    if not (kind in (pa.string(), pa.float64(), pa.date32()) or pa.types.is_integer(kind)):
        return None
    texts = column.cast(pa.string())
    characters = _characters(texts := texts.fill_null(_text("")) if texts.null_count else texts)
    if kind == pa.date32() and (
        len(characters) != 10 * (len(column) - column.null_count) or b"0000-" in characters
    ):
        return None  # Python has no such year.
    if kind == pa.float64():
        # The two turn to powers of ten at different sizes.
        if characters.translate(None, b"0123456789-.") or b"0.0000" in characters:
            return None
        if characters.count(b".") < len(column) - column.null_count:
            is_whole = pc.equal(pc.floor(column), column)
            texts = pc.if_else(is_whole, pc.binary_join_element_wise(texts, _text("0"), _text(".")), texts)
            texts = texts.fill_null(_text(""))
    return None if any(bytes([mark]) in characters for mark in special) else texts


def may_start_blank(texts: Array) -> bool:
    characters = _characters(texts)
    has_spaces = b" " in characters or b"\t" in characters
    return bool(pc.min(texts).as_py() < "!") if has_spaces else not (lengths(texts) or (0,))[0]


def joined(columns: Sequence[Array], delimiter: str, end: str) -> bytes:
    last = pc.binary_join_element_wise(columns[-1], _text(""), _text(end))
    return _characters(pc.binary_join_element_wise(*columns[:-1], last, _text(delimiter)))
