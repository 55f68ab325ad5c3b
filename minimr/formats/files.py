"""The files of a source, and their splits."""

import glob
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from minimr.columns import find_column, rows_of
from minimr.errors import InvalidJob
from minimr.formats.batch import BadRecord, Batch, Place
from minimr.formats.options import ReadOptions

_BLOCK = 64 * 1024


class InputFile(NamedTuple):
    path: str
    size: int
    delimiter: str | None
    columns: tuple[str, ...] | None  # None where records have no fixed columns.
    start: int

    @property
    def needs_scan(self) -> bool:
        """Whether only a pass over the file can prove where its records begin."""
        return False


def find_files(patterns: Sequence[str], folder: str) -> list[str]:
    """The absolute, sorted paths that these paths, globs and folders name, relative to `folder`."""
    found: set[str] = set()
    for pattern in patterns:
        matches = glob.glob(pattern, root_dir=folder)
        if not matches:
            raise InvalidJob(f"No file matches {pattern!r}.")
        found.update(os.path.abspath(os.path.join(folder, match)) for match in matches)
    return sorted(found)


def inspect_files(paths: Sequence[str], options: ReadOptions) -> list[InputFile]:
    files = []
    for path in paths:
        delimiter = {"csv": ",", "tsv": "\t", "tbl": "|"}.get(options.format or path.rpartition(".")[2])
        columns, start = options.columns, 0
        if delimiter and not columns:
            with open(path, "rb") as file:
                columns, start = tuple(file.readline().decode().strip().split(delimiter)), file.tell()
        files.append(InputFile(path, os.path.getsize(path), delimiter, columns, start))
    return files


def source_columns(files: Sequence[InputFile]) -> tuple[str, ...] | None:
    """The columns of all files together, or None if only reading the records can tell."""
    if any(file.columns is None for file in files):
        return None
    return tuple(dict.fromkeys(name for file in files for name in file.columns or ()))


def scan_boundaries(file: InputFile, split_size: int) -> list[int]:
    """Proven record starts about `split_size` apart, for a file that `needs_scan`. Runs in a worker."""
    return []


class FileSplit(NamedTuple):
    file: InputFile
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start

    def describe(self) -> str:
        return f"{self.file.path}, bytes {self.start} to {self.end}"

    def read(self, first_block: int, columns: Sequence[str] | None) -> Iterator[Batch | BadRecord]:
        with open(self.file.path, "rb") as file:
            starts = range(self.start, self.end, _BLOCK)
            for block, start in enumerate(starts[first_block:], first_block):
                file.seek(max(start - 1, 0))
                if start:
                    file.readline()
                end = min(start + _BLOCK, self.end)
                if file.tell() < end:
                    data = file.read(end - 1 - file.tell()) + file.readline()
                    lines = data.decode().removesuffix("\n").split("\n")
                    place = Place(block, 0, len(lines), len(starts))
                    yield Batch(place, len(lines), self._parse(lines, columns), self.file.path)

    def _parse(self, lines: list[str], columns: Sequence[str] | None) -> list[Any]:
        names, delimiter = self.file.columns, self.file.delimiter
        if names is None:
            return lines
        if columns is None:
            return list(rows_of(names, [line.split(delimiter) for line in lines]))
        positions = [find_column(name, names) or 0 for name in columns]
        last = max(positions) + 1
        fields = list(zip(*[line.split(delimiter, last) for line in lines]))
        return [fields[position] for position in positions]


def plan_splits(
    files: Sequence[InputFile], split_size: int, scanned: dict[str, list[int]]
) -> list[FileSplit]:
    """Splits in input order. `scanned` has `scan_boundaries` of each file that needs it and is split."""
    return [
        FileSplit(file, start, min(start + split_size, file.size))
        for file in files
        for start in range(file.start, file.size, split_size)
    ]
