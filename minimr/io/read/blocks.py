"""Cutting a file into blocks that can each be parsed alone. Put together, the blocks are the file.

A description is JSON, and is kept in the store's manifests. Its keys:

    format            text, csv, tsv, tbl, jsonl or parquet
    encoding          Python's name for it
    top               the offset after the byte-order mark and `skip_rows`
    start             the offset of the first record; before it may lie a title and a header
    delimiter         one character, or "" for a format without fields
    padded            whether spaces around fields are dropped
    columns           the names in the file's order, or null
    spare             how many empty fields may follow the last column, as after a closing bar
    verbatim          whether minimr wrote the file, so that a blank row is a record
    types             column to type
    missing           texts that mean None
    spellings         column to "point", "comma", "day first" or "month first", as its first values prove,
                      or to "either mark" or "either order" where they conflict;
                      where `columns` is null, a table's columns go by their positions, from "0"
    max_record_size   in bytes
    declared          only if `decimal` or `date_order` was set: pairs of a column (null for all) and a notation

These are left out where they have their usual values:

    quote             one character or "", if it is not the format's own; `quote_stated` if the job named it
    escape, errors    as the source's keys
    header            the header's fields, so that a repetition of it is passed over
    titles            the lines that were passed over above the header

`aligned` may add `order`, the columns as records have them, which no manifest holds.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from minimr.data.batch import BadRecord, InputBatch
from minimr.data.columns import folded
from minimr.errors import InvalidJob
from minimr.io.formats import Request, format_named
from minimr.io.formats.lines import LineFormat, read_bytes
from minimr.io.fs.compression import compression_of
from minimr.io.fs.storage import File, is_archive
from minimr.io.read.boundaries import chunks, line_start
from minimr.io.read.conversion import COMMA, EITHER_MARK, POINT, notation_of, with_types
from minimr.io.read.layout import BLOCK, Layout, ReadOptions
from minimr.io.read.run_records import RunRecords
from minimr.io.read.streams import ByteStream, line_in_file
from minimr.util.units import ceil_div

Description = Mapping[str, Any]

_MARK_SIZE = len(b"\xef\xbb\xbf")


def describe(path: str, options: ReadOptions) -> dict[str, Any]:
    """Of a compressed file, this describes the unpacked bytes."""
    from minimr.io.read.inspection import check_names, layout_of

    if is_archive(path):
        raise InvalidJob(f"{path} is an archive. Extract it, and store its files.")
    layout = layout_of(file := File.local(path), options, RunRecords(), any_type=True)
    check_names(options, [(file, layout)])
    return _description(layout)


def _usual(format: str) -> dict[str, Any]:
    keys = ("order", "declared", "quote_stated", "escape", "errors", "header", "titles")
    return {key: Layout._field_defaults[key] for key in keys} | {
        "quote": getattr(format_named(format), "quote", "")
    }


def _description(layout: Layout) -> dict[str, Any]:
    description = layout._asdict() | {
        "columns": None if layout.columns is None else list(layout.columns),
        "types": dict(layout.types),
        "missing": list(layout.missing),
        "spellings": dict(layout.notations),
        "declared": list(map(list, layout.declared)),
        "header": list(layout.header),
    }
    usual = [key for key, value in _usual(layout.format).items() if getattr(layout, key) == value]
    left_out = (*usual, "groups", "schema", "folder_types", "arrow", "notations")
    return {key: value for key, value in description.items() if key not in left_out}


def _layout(description: Description) -> Layout:
    fields = {key: value for key, value in description.items() if key != "spellings"}
    return Layout(**_usual(description["format"]) | fields)._replace(
        columns=columns_of(description),
        types=tuple(description["types"].items()),
        missing=tuple(description["missing"]),
        notations=tuple(description["spellings"].items()),
        declared=tuple(map(tuple, description.get("declared", ()))),
        header=tuple(description.get("header", ())),
        order=tuple(description.get("order") or ()) or None,
    )


def columns_of(description: Description) -> tuple[str, ...] | None:
    """None where records have no fixed columns."""
    return None if description["columns"] is None else tuple(description["columns"])


def with_options(
    description: Description, options: ReadOptions, name: str = "the stored file"
) -> dict[str, Any]:
    """The description under a job's own keys. Those that would need the file cut anew raise `InvalidJob`."""
    from minimr.io.read.inspection import check_keys, check_names, codec_name

    layout = _layout(description)
    if options.format == "text" and layout.format != "text":
        layout = Layout("text", layout.encoding, layout.top, layout.top)
    recoded = layout._replace(
        encoding=codec_name(options.encoding or layout.encoding), errors=options.errors or layout.errors
    )
    has_header = layout.start > layout.top and not (options.columns and options.header is False)
    for key, fits in (
        ("format", options.format in (None, layout.format)),
        ("delimiter", options.delimiter in (None, layout.delimiter)),
        ("quote", options.quote in (None, layout.quote or "none")),
        ("escape", options.escape in (None, layout.escape)),
        ("skip_rows", not options.skip_rows or layout.top > _MARK_SIZE),
        ("header", options.header is None or options.header == has_header),
        (
            "encoding",
            not recoded.recoded and (recoded.encoding == layout.encoding or layout.top != _MARK_SIZE),
        ),
    ):
        if not fits:
            raise InvalidJob(
                f"`{key}` differs from how {name} was cut into blocks. Store it again with that key."
            )
    check_keys(name, layout.format, options)
    layout = _renamed(recoded, options.columns, bool(options.header)) if options.columns else recoded
    layout = layout._replace(quote_stated=layout.quote_stated or bool(options.quote))
    if format_named(layout.format).tabular:
        check_names(options, [(File.named(name), layout)])
    layout = _without_evidence(layout, set(options.missing) - set(layout.missing))
    types = dict(layout.types) | dict(with_types(layout, options).types)
    merged = options.replace(types=types, missing=options.missing or layout.missing)
    return _description(with_types(layout, merged))


def aligned(files: Sequence[tuple[str, Description]], options: ReadOptions) -> list[dict[str, Any]]:
    """The descriptions of one source's stored files, given by name, as they are read together."""
    from minimr.io.read.inspection import reconciled

    layouts = [
        (File.named(name), _layout(with_options(description, options, name))) for name, description in files
    ]
    return list(map(_description, reconciled(layouts, options)))


def _without_evidence(layout: Layout, markers: set[str]) -> Layout:
    """A marker such as -999.0 that was not known when the file was stored may be all that proved a mark."""
    unsafe = {notation_of([marker]) for marker in markers} & {POINT, COMMA}
    return layout._replace(
        notations=tuple((name, EITHER_MARK if way in unsafe else way) for name, way in layout.notations)
    )


def _renamed(layout: Layout, columns: tuple[str, ...], header: bool) -> Layout:
    if layout.columns and set(map(folded, layout.columns)) == set(map(folded, columns)):
        return layout
    new_names = dict(zip(layout.columns or map(str, range(len(columns))), columns))
    return layout._replace(
        columns=columns,
        # `columns` says that there is no header, so the row that was taken for one is a record.
        start=layout.start if layout.verbatim or header else layout.top,
        header=layout.header if header else (),
        types=tuple((new_names[name], kind) for name, kind in layout.types if name in new_names),
        notations=tuple((new_names[name], way) for name, way in layout.notations if name in new_names),
        declared=tuple((name and new_names.get(name, name), way) for name, way in layout.declared),
    )


def boundaries(path: str, description: Description, block_size: int) -> Iterator[int]:
    """Where each block but the first begins, so neither 0 nor the file's size. The header is in the first."""
    layout = _layout(description)
    if not isinstance(format_named(layout.format), LineFormat):
        raise InvalidJob(
            f"{path} cannot be cut into blocks: a piece of a {layout.format} file cannot be read alone."
        )
    if compression_of(path):
        raise InvalidJob(f"{path} cannot be cut into blocks while it is compressed. Unpack it first.")
    if layout.recoded:
        raise InvalidJob(f"{path} cannot be cut into blocks in {layout.encoding}. Save it as UTF-8 first.")
    return _record_starts(File.local(path), layout, block_size)


def _record_starts(file: File, layout: Layout, distance: int) -> Iterator[int]:
    with file.open() as stored:
        if not (layout.quote or layout.escape):
            start = layout.start
            while (start := line_start(stored, start + distance, file.size, layout)) < file.size:
                yield start
            return
        steps, last = ceil_div(distance, 4 * BLOCK), 0
        stored.seek(layout.start)
        lines = partial(line_in_file, file)
        for chunk in chunks(ByteStream(stored, file.path), layout, layout.start, lines, distance // steps):
            if chunk.number >= last + steps:
                last = chunk.number
                yield chunk.offset


def read_block(
    description: Description,
    data: bytes,
    offset: int,
    first_line: int,
    name: str,
    first_block: int,
    columns: Sequence[str] | None,
) -> Iterator[InputBatch | BadRecord]:
    """Reads the stored block that began at `offset` as `Split.read` does. `name` stands for the file.

    `first_line` is the number of its first line: 1 plus `count_lines` of the blocks before it.
    """
    return read_bytes(data, offset, first_line, _layout(description), name, Request(columns, first_block))
