"""The files of a source: found, inspected, and divided into splits."""

import os
from collections.abc import Sequence

from minimr.columns import find_column, folded
from minimr.errors import JobFailed
from minimr.formats.finding import find_files
from minimr.formats.layout import Layout
from minimr.formats.options import ReadOptions
from minimr.formats.run_records import RunRecords
from minimr.formats.splits import FileSplit, InputFile, plan_splits, scan_boundaries

__all__ = [
    "FileSplit",
    "InputFile",
    "find_files",
    "inspect_files",
    "plan_splits",
    "scan_boundaries",
    "source_columns",
]


def inspect_files(paths: Sequence[str], options: ReadOptions) -> list[InputFile]:
    """Reads the top of each file. A column has the spelling and the place of its first appearance."""
    # Workers never inspect files, and start faster without this.
    from minimr.formats.inspection import check_types, layout_of

    records = RunRecords()
    known: dict[str, int] = {}
    aligned: dict[Layout, Layout] = {}  # Files that are alike share one layout, in memory and in pickles.
    files = []
    for path in paths:
        try:
            size, layout = os.path.getsize(path), layout_of(path, options, records.output_of(path))
        except OSError as error:
            raise JobFailed(f"Cannot read {path}: {error.strerror}.") from None
        if layout not in aligned:
            aligned[layout] = _aligned(layout, known)
        files.append(InputFile(path, size, aligned[layout]))
    check_types(options.types or (), [(file.path, file.layout) for file in files])
    return files


def _aligned(layout: Layout, known: dict[str, int]) -> Layout:
    """Adds the layout's new columns to `known`."""
    if not layout.columns:
        return layout
    own, earlier = layout.columns, tuple(known)
    distinct = len(set(map(folded, own))) == len(own)
    spelled = {}
    for name in own:
        position = find_column(name, earlier) if distinct and name not in known else None
        spelled[name] = name if position is None else earlier[position]
        known.setdefault(spelled[name], len(known))
    columns = tuple(spelled.values())
    order = tuple(sorted(columns, key=known.__getitem__))
    return layout._replace(
        columns=columns,
        order=None if order == columns else order,
        types=tuple((spelled[name], kind) for name, kind in layout.types),
        spellings=tuple((spelled[name], spelling) for name, spelling in layout.spellings),
    )


def source_columns(files: Sequence[InputFile]) -> tuple[str, ...] | None:
    """The columns of all files together, or None if only reading the records can tell."""
    if any(file.columns is None for file in files):
        return None
    return tuple(dict.fromkeys(name for file in files for name in file.columns or ()))
