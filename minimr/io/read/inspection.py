"""A file's layout, from its name, its first lines, its run record, the job's keys and the source's other files."""

import codecs
import os
from collections.abc import Iterable, Iterator, Sequence

from minimr.data.columns import ColumnIndex, folded, header_hint
from minimr.data.schema import TYPE_NAMES, wide_name
from minimr.errors import InvalidJob, JobFailed, suggestion
from minimr.io.formats import format_named, format_of_file
from minimr.io.fs.compression import unpacked_name
from minimr.io.fs.storage import File, close_archives, is_archive, prefetched
from minimr.io.read.conversion import EITHER_MARK, has_decimal_commas
from minimr.io.read.layout import Layout, ReadOptions
from minimr.io.read.run_records import RunRecords

Inspected = tuple[File, Layout]

_MOST_SEARCHED = 16  # Files, for a column that only their records can show.
# What a clone holds in place of a large file that has not been downloaded.
_POINTERS = {
    b"version https://git-lfs.github.com/spec/": ("Git LFS", "git lfs pull"),
    b"/annex/objects/": ("git-annex", "git annex get"),
}
_LARGEST_POINTER = 1024
_READABLE = frozenset(TYPE_NAMES.values())


def format_for(file: File, options: ReadOptions) -> str:
    """As far as the file's name and the job's keys tell."""
    named = options.format or (file.output["format"] if file.output else format_of_file(file.path))
    of_a_table = options.columns or options.delimiter or options.types or options.quote or options.escape
    return "csv" if named in (None, "text") and of_a_table and not options.format else named or "text"


def check_one_format(name: str, files: Iterable[File], options: ReadOptions, is_folder: bool) -> None:
    """Refuses a folder or archive that mixes formats. A glob may mix them, but not lines of text with others."""
    by_format: dict[str, list[File]] = {}
    for file in files:
        if file.size and not is_archive(file.path):
            by_format.setdefault(format_for(file, options), []).append(file)
    if len(by_format) < 2 or not (is_folder or "text" in by_format):
        return
    kinds = ", ".join(f"{own[0].path} is {format}" for format, own in by_format.items())
    # The data is likelier to be the tables than the text beside them, and then the larger files.
    main = max(by_format, key=lambda format: (format != "text", sum(file.size for file in by_format[format])))
    file = by_format[main][0]
    if is_archive(name):
        way = "Extract the archive, and name the files to read with a glob"
    else:
        glob = f"{name.rstrip('/')}/**/*" if is_folder else name.removesuffix("*") + "*"
        path = (file.archive or file).path
        ending = path[len(os.path.splitext(unpacked_name(path))[0]) :]  # With that of its compression.
        narrowed = f", such as {glob + ending!r}" if is_folder or name.endswith("*") else ""
        way = f"Name the files to read with a glob{narrowed}"
    raise InvalidJob(f"{name} mixes formats: {kinds}. {way}, or set `format` if they are all alike.")


def _check_not_pointer(file: File, options: ReadOptions) -> File:
    """Returns the file, fetched if it had to be read."""
    if options.format != "file" and 0 < file.size < _LARGEST_POINTER:
        with (file := file.fetched()).open() as stored:
            first = stored.read()
        for start, (tool, command) in _POINTERS.items():
            if first.startswith(start):
                raise JobFailed(
                    f"{file.path} is a {tool} pointer, not the data. Fetch that with `{command}`."
                )
    return file


def layout_of(file: File, options: ReadOptions, records: RunRecords, any_type: bool = False) -> Layout:
    """With `any_type`, other `types` may be applied later."""
    file, local = _check_not_pointer(file, options), file.source is None
    output = file.output or (records.output_of(file.path) if local else None)
    name = format_for(file._replace(output=output) if output else file, options)
    format, output = format_named(name), output if output and output["format"] == name else None
    check_keys(file.path, name, options)
    written = output.get("schema", {}) if output else {}
    layout = Layout(
        name,
        codec_name(options.encoding),
        verbatim=output is not None,
        max_record_size=options.max_record_size,
        errors=options.errors or "strict",
        folder_types=tuple(
            (key, written[key]) for key, _ in file.folders if wide_name(written.get(key, "")) in _READABLE
        ),
    )
    if not file.size and not format.reads_empty:
        known = options.columns or tuple((output and output["columns"]) or ())
        return layout._replace(columns=known, delimiter=getattr(format, "delimiter", "") * format.tabular)
    unstated = options.header is None and not options.skip_rows and "header" in format.keys
    if unstated and local and not output and records.starts_with_record(file.path):
        options = options.replace(header=False)
    return format.inspect(file, layout, options, output, any_type)


def inspected(files: Sequence[File], options: ReadOptions) -> Iterator[Inspected]:
    """Reads the top of each file. An archive gives its members."""
    records = RunRecords()
    shared: dict[Layout, Layout] = {}  # Files that are alike share one layout, in memory and in pickles.
    try:
        for file, fetched in zip(files, prefetched(files)):
            members = [(file, fetched)]
            if is_archive(file.path):
                from minimr.io.fs.archives import members_of

                found = members_of(_check_not_pointer(fetched, options), options.format != "file")
                check_one_format(file.path, found, options, is_folder=True)
                members = [(member._replace(source=file), member) for member in found]
            for member, readable in members:
                layout = layout_of(readable, options, records)
                yield member, shared.setdefault(layout, layout)
    finally:
        close_archives()


def check_keys(path: str, format: str, options: ReadOptions) -> None:
    useful = (*format_named(format).keys, "format", "max_record_size")
    for key, value in vars(options).items():
        if value and key not in useful:
            raise InvalidJob(f"{path} is read as {format}, which has no use for `{key}`. Check `format`.")


def codec_name(encoding: str | None) -> str:
    return codecs.lookup(encoding or "utf-8").name.removesuffix("-sig")


def check_names(options: ReadOptions, files: Sequence[Inspected]) -> None:
    """Refuses a name in `types`, `decimal` or `date_order` that is a column in none of the files."""
    for key in ("types", "decimal", "date_order"):
        if (names := getattr(options, key)) and not isinstance(names, str):
            _check_names(key, names, files)


def _check_names(key: str, names: Iterable[str], files: Sequence[Inspected]) -> None:
    lacking, known = list(names), dict[str, None]()
    for number, (file, layout) in enumerate(files):
        format = format_named(layout.format)
        columns = format.known_columns(file, layout) if format.tabular or number < _MOST_SEARCHED else None
        if columns is None and not format.tabular:
            return  # The column may come later.
        if columns is None:
            raise InvalidJob(f"`{key}` needs named columns, and {file.path} has none. Set `columns`.")
        find = ColumnIndex.of(own := (*columns, *dict(file.folders))).find
        if not (lacking := [name for name in lacking if find(name) is None]):
            return
        known |= dict.fromkeys(own)
    if known:
        (file, layout), name = files[0], lacking[0]
        hint = suggestion(name, known) + (header_hint(name, known) if layout.header else "")
        raise InvalidJob(f"`{key}` names {name!r}, but {file.path} has no such column.{hint}")


def reconciled(files: Sequence[Inspected], options: ReadOptions) -> list[Layout]:
    """A column has the spelling and the place of its first appearance."""
    # By identity, since hashing a layout takes as long as it has columns.
    distinct: dict[int, tuple[str, Layout]] = {}
    for file, layout in files:
        distinct.setdefault(id(layout), (file.path, layout))
    firsts = list(distinct.values())
    if options.header is None and not options.columns:
        _check_headers(firsts)
    known: dict[str, int] = {}
    commas = any(has_decimal_commas(layout) for _, layout in firsts)
    aligned = {id(layout): _aligned(_doubting(layout) if commas else layout, known) for _, layout in firsts}
    return [aligned[id(layout)] for _, layout in files]


def _check_headers(files: Sequence[tuple[str, Layout]]) -> None:
    first, names = "", set[object]()
    for path, layout in files:
        own = set(map(folded, layout.columns or ()))
        if own and names and names.isdisjoint(own) and layout.header:
            raise JobFailed(
                f"{path}: Its first row shares no column name with {first}, so one of them may have no header. "
                "Set `columns` to name the columns, or `header: true` if each file has a header."
            )
        first = first if names else path
        names |= own


def _doubting(layout: Layout) -> Layout:
    """Where another file has decimal commas, 1.200 is unclear in a column that proves no mark itself."""
    find = ColumnIndex.of(tuple(dict(layout.notations))).find
    numbers = [name for name, kind in layout.types if kind in ("int", "float", "decimal")]
    doubts = tuple((name, EITHER_MARK) for name in numbers if find(name) is None)
    return layout._replace(notations=layout.notations + doubts)


def _aligned(layout: Layout, known: dict[str, int]) -> Layout:
    """Adds the layout's new columns to `known`."""
    if not layout.columns:
        return layout
    own, earlier = layout.columns, tuple(known)
    distinct = len(set(map(folded, own))) == len(own)
    meant, find = {}, ColumnIndex.of(tuple(earlier)).find
    for name in own:
        position = find(name) if distinct and name not in known else None
        meant[name] = name if position is None else earlier[position]
        known.setdefault(meant[name], len(known))
    columns = tuple(meant.values())
    order = tuple(sorted(columns, key=known.__getitem__))
    return layout._replace(
        columns=columns,
        order=None if order == columns else order,
        types=tuple((meant[name], kind) for name, kind in layout.types),
        notations=tuple((meant.get(name, name), notation) for name, notation in layout.notations),
    )
