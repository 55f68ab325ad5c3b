"""Records as the parts of an output."""

import os
import shutil
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

from minimr.columns import rows_of

FORMATS = ("tsv", "csv", "tbl", "jsonl", "text", "parquet")
_BY_EXTENSION = {
    "tsv": "tsv",
    "csv": "csv",
    "tbl": "tbl",
    "jsonl": "jsonl",
    "txt": "text",
    "parquet": "parquet",
}


def format_of_file(path: str) -> str | None:
    """The format that an output path's extension names, in which case the output is one file."""
    return _BY_EXTENSION.get(os.path.splitext(path)[1][1:].lower())


def extension_of(format: str) -> str:
    return "txt" if format == "text" else format


class Part(NamedTuple):
    path: str
    records: int
    columns: tuple[str, ...] | None  # None where the records were not dicts.
    header: bool


class Writer:
    """Writes to an open file, which it leaves open. `columns` are the records' columns, if known already."""

    def __init__(self, file: BinaryIO, format: str, columns: Sequence[str] | None = None) -> None:
        self._file = file
        self._delimiter = {"tbl": "|", "csv": ","}.get(format, "\t")
        self._records = 0
        self._columns = tuple(columns) if columns else None

    def write(self, records: Sequence[Any]) -> None:
        self._records += len(records)
        rows = (r.values() if isinstance(r, dict) else r if isinstance(r, tuple) else [r] for r in records)
        self._file.write("".join(self._delimiter.join(map(str, row)) + "\n" for row in rows).encode())

    def write_columns(self, names: Sequence[str], columns: Sequence[Sequence[Any]]) -> None:
        """The same as writing a dict for each row."""
        try:
            self._file.write(("\n".join(map(self._delimiter.join, zip(*columns))) + "\n").encode())
            self._records += len(columns[0])
        except TypeError:
            self.write(list(rows_of(names, zip(*columns))))

    def finish(self, path: str) -> Part:
        return Part(path, self._records, self._columns, False)


def join_parts(parts: Sequence[Part], format: str, path: str) -> None:
    """Writes the parts as the one file `path`."""
    with open(path, "wb") as whole:
        for part in parts:
            with open(part.path, "rb") as file:
                shutil.copyfileobj(file, whole)
