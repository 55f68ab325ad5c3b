"""The schema of a source's files: from the files themselves, from `types`, and from the manifest of their folder."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import chain, islice

from minimr.data.batch import InputBatch, Split
from minimr.data.columns import ColumnIndex, find_column
from minimr.data.schema import ColumnType, Schema, stacked
from minimr.errors import JobFailed
from minimr.io.fs.storage import File
from minimr.io.read.inspection import Inspected
from minimr.io.read.layout import Layout, ReadOptions
from minimr.io.read.splits import FileSplit, columns_with_folders, pieces_of

_TEXT = ColumnType("str")
_MOST_VALUES, _MOST_FILES = 1000, 16  # That are read to tell whether an untyped column holds numbers.


def schema_of_files(files: Sequence[Inspected], kinds: Iterable[Inspected], options: ReadOptions) -> Schema:
    """`kinds` has one of the `files` for each layout and set of folder columns."""
    unlike = {
        (own.columns, own.order, own.schema, own.folder_types, *dict(file.folders)): (file, own)
        for file, own in kinds
    }
    schemas = [_schema(file, layout, options.types or {}) for file, layout in unlike.values()]
    schema = stacked(schemas * 2 if len(schemas) == 1 < len(files) else schemas)
    schema.untyped = {name: cache(partial(_first_in_files, files, options, name)) for name in schema.untyped}
    return schema


def schema_of_stored(layouts: Sequence[Layout], splits: Sequence[Split]) -> Schema | None:
    """Of stored files, whose blocks are the `splits`. None unless all are tables."""
    if any(layout.columns is None for layout in layouts):
        return None
    schemas = [_schema(File.named(""), layout, dict(layout.types)) for layout in layouts]
    schema = stacked(schemas)
    first = [name for name in schema.untyped if all(name in own for own in schemas)]
    schema.untyped = {name: cache(partial(_first_texts, splits[:1], name)) for name in first}
    return schema


def _schema(file: File, layout: Layout, stated: Mapping[str, str]) -> Schema:
    """`stated` is the source's `types`, which may also name the columns of the file's folders."""
    names, own = columns_with_folders(file, layout) or (), set(layout.columns or ())
    types = {name: ColumnType(kind) for name, kind in layout.folder_types}
    types |= zip(layout.columns or (), layout.schema)
    find = ColumnIndex.of(names).find
    types |= {names[at]: ColumnType(kind) for name, kind in stated.items() if (at := find(name)) is not None}
    # A format with a delimiter has only text, and so has a folder's name.
    texts = [name for name in names if layout.delimiter or name not in own]
    known = {name: (kind,) for name, kind in (dict.fromkeys(texts, _TEXT) | types).items()}
    return Schema(names, known, {name: list for name in texts if name not in types})


def _first_in_files(files: Sequence[Inspected], options: ReadOptions, name: str) -> list[str]:
    having = (own for own in files if find_column(name, columns_with_folders(*own) or ()) is not None)
    splits = (FileSplit(tuple(pieces_of(*own)), options) for own in islice(having, _MOST_FILES))
    return _first_texts(splits, name)


def _first_texts(splits: Iterable[Split], name: str) -> list[str]:
    """Of one column."""

    def values(split: Split) -> Iterator[object]:
        for item in split.read(0, [name]):
            yield from item.batch.column(0) if isinstance(item, InputBatch) else [None]

    # The tasks report a file that cannot be read. A cached dataset's may be gone, and no longer matters.
    with suppress(JobFailed, OSError):
        first = islice(chain.from_iterable(map(values, splits)), _MOST_VALUES)
        return [value for value in first if isinstance(value, str)]
    return []
