"""Joining Parquet files of one schema without decoding them.

A file is its row groups, then a footer that says where each lies. So the row groups can be copied as they are,
and only the footer's offsets change. pyarrow cannot change them, so the footer is read and written here. It is
in Thrift's compact encoding, and the numbers below are those of the fields in the format's parquet.thrift.
"""

import io
import os
from collections.abc import Sequence
from typing import Any, BinaryIO

from minimr.io.formats import append_file

_MAGIC = b"PAR1"
_BOOLS, _INTS, _BINARY, _LISTS, _STRUCT = (1, 2), (4, 5, 6), 8, (9, 10), 12
_FIXED_SIZES = {1: 1, 2: 1, 3: 1, 7: 8}  # A bool in a list, a byte and a double.
_NUM_ROWS, _ROW_GROUPS = 3, 4  # Of the file.
_COLUMNS, _GROUP_OFFSETS, _ORDINAL = 1, (5,), 7  # Of a row group.
_DETAILS, _CHUNK_OFFSETS = 3, (2,)  # Of a column's chunk.
_PAGE_OFFSETS = (9, 10, 11)  # Of a chunk's details.

# By field number: its type and its value. A list's value is its items' type, and them.
Struct = dict[int, list[Any]]


def concatenate(paths: Sequence[str], target: BinaryIO) -> None:
    """The files are minimr's own, which have no page indexes or Bloom filters."""
    target.write(_MAGIC)
    groups: list[Struct] = []
    rows = 0
    for path in paths:
        with open(path, "rb") as file:
            file.seek(-8, os.SEEK_END)
            size = int.from_bytes(file.read(4), "little")
            end = file.seek(-8 - size, os.SEEK_END)
            footer = _read(io.BytesIO(file.read(size)), _STRUCT)
        distance = target.tell() - len(_MAGIC)
        append_file(path, target, len(_MAGIC), end)
        rows += footer[_NUM_ROWS][1]
        for group in footer[_ROW_GROUPS][1][1]:
            group.pop(_ORDINAL, None)
            _shift(group, _GROUP_OFFSETS, distance)
            for chunk in group[_COLUMNS][1][1]:
                _shift(chunk, _CHUNK_OFFSETS, distance)
                _shift(chunk[_DETAILS][1], _PAGE_OFFSETS, distance)
            groups.append(group)
    footer[_NUM_ROWS][1], footer[_ROW_GROUPS][1] = rows, (_STRUCT, groups)
    data = _encoded(footer, _STRUCT)
    target.write(data + len(data).to_bytes(4, "little") + _MAGIC)


def _shift(struct: Struct, numbers: Sequence[int], distance: int) -> None:
    for number in numbers:
        if number in struct and struct[number][1]:  # Zero means that there is none.
            struct[number][1] += distance


def _read_count(file: BinaryIO) -> int:
    count = shift = 0
    while (byte := file.read(1)[0]) & 0x80:
        count, shift = count | (byte & 0x7F) << shift, shift + 7
    return count | byte << shift


def _read(file: BinaryIO, kind: int) -> Any:
    if kind in _INTS:
        count = _read_count(file)
        return (count >> 1) ^ -(count & 1)
    if kind in _LISTS:
        size, item = divmod(file.read(1)[0], 16)
        return item, [_read(file, item) for _ in range(size if size < 15 else _read_count(file))]
    if kind != _STRUCT:
        return file.read(_read_count(file) if kind == _BINARY else _FIXED_SIZES[kind])
    struct: Struct = {}
    number = 0
    while byte := file.read(1)[0]:
        step, kind = divmod(byte, 16)
        number = number + step if step else _read(file, _INTS[0])
        struct[number] = [kind, None if kind in _BOOLS else _read(file, kind)]  # A bool's type is its value.
    return struct


def _count(count: int) -> bytes:
    return bytes([count]) if count < 0x80 else bytes([count & 0x7F | 0x80]) + _count(count >> 7)


def _encoded(value: Any, kind: int) -> bytes:
    if kind in _INTS:
        return _count((value << 1) ^ (value >> 63))
    if kind in _LISTS:
        item, items = value
        start = (
            bytes([len(items) << 4 | item]) if len(items) < 15 else bytes([0xF0 | item]) + _count(len(items))
        )
        return start + b"".join(_encoded(own, item) for own in items)
    if kind != _STRUCT:
        return (_count(len(value)) if kind == _BINARY else b"") + bytes(value)
    fields, last = [], 0
    for number, (own, content) in value.items():
        near = 0 < number - last < 16
        fields.append(
            bytes([(number - last) << 4 | own]) if near else bytes([own]) + _encoded(number, _INTS[0])
        )
        fields.append(b"" if own in _BOOLS else _encoded(content, own))
        last = number
    return b"".join(fields) + b"\0"
