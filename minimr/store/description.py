"""How a stored file is parsed: its `Layout` as its manifest describes it, and under a job's own keys.

A description is JSON. Its keys:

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
"""

from collections.abc import Mapping, Sequence
from typing import Any

from minimr.data.columns import folded
from minimr.errors import InvalidJob
from minimr.io.formats import format_named
from minimr.io.fs.storage import File, is_archive
from minimr.io.read.conversion import COMMA, EITHER_MARK, POINT, notation_of, with_types
from minimr.io.read.inspection import check_keys, check_names, codec_name, layout_of, reconciled
from minimr.io.read.layout import Layout, ReadOptions
from minimr.io.read.run_records import RunRecords

_MARK_SIZE = len(b"\xef\xbb\xbf")
_ALWAYS_DESCRIBED = (
    "format", "encoding", "top", "start", "delimiter", "padded", "columns", "spare", "verbatim", "missing",
    "max_record_size",
)  # fmt: skip


def layout_to_store(path: str, options: ReadOptions) -> Layout:
    if is_archive(path):
        raise InvalidJob(f"{path} is an archive. Extract it, and store its files.")
    layout = layout_of(file := File.local(path), options, RunRecords(), any_type=True)
    check_names(options, [(file, layout)])
    return layout


def _usual(format: str) -> Layout:
    return Layout(format, quote=getattr(format_named(format), "quote", ""))


def description_of(layout: Layout) -> dict[str, Any]:
    usual = _usual(layout.format)._asdict()
    fields = {
        key: own for key, own in layout._asdict().items() if key in _ALWAYS_DESCRIBED or own != usual[key]
    }
    fields["types"], fields["spellings"] = dict(layout.types), dict(fields.pop("notations", ()))
    return fields


def layout_described(description: Mapping[str, Any]) -> Layout:
    fields = {key: _as_tuples(value) for key, value in description.items()}
    fields["notations"] = fields.pop("spellings")
    return _usual(fields["format"])._replace(**fields)


def _as_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return tuple(value.items())
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def with_options(layout: Layout, options: ReadOptions, name: str) -> Layout:
    """A stored file's layout under a job's own keys. Those that would need the file cut anew raise `InvalidJob`."""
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
    return with_types(layout, merged)


def aligned(files: Sequence[tuple[str, Mapping[str, Any]]], options: ReadOptions) -> list[Layout]:
    """The layouts of one source's stored files, given by name and description, as they are read together."""
    found = [(File.named(name), with_options(layout_described(own), options, name)) for name, own in files]
    return reconciled(found, options)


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
