"""A report in the format that was asked for. Each format is imported only when it is wanted."""

import os
from collections.abc import Sequence
from typing import TextIO
from urllib.parse import quote

from minimr.errors import InvalidJob, suggestion
from minimr.io.fs.permissions import readers_of, write_text
from minimr.record import RunRecord
from minimr.report.verdict import Verdict
from minimr.report.words import columns_of

FORMATS = ("text", "html", "svg", "json", "trace")
_BY_EXTENSION = {".txt": "text", ".svg": "svg", ".json": "trace", ".trace": "trace"}


def report(verdicts: Sequence[Verdict], format: str, workers: int | None = None) -> str:
    """`workers` is the number to give a forecast for."""
    if format == "html":
        from minimr.report.page import page

        return page(verdicts, workers)
    if format == "text":
        from minimr.report.text import text

        return text(verdicts, workers=workers)
    if format == "svg":
        from minimr.report.svg import svg

        return svg(verdicts, workers)
    if format in ("json", "trace"):
        from minimr.report.export import findings, trace

        return findings(verdicts, workers) if format == "json" else trace(verdicts)
    raise InvalidJob(f"There is no report format {format!r}.{suggestion(format, FORMATS)}")


def write_report(
    verdicts: Sequence[Verdict],
    path: str,
    format: str | None = None,
    sources: Sequence[str] = (),
    workers: int | None = None,
    records: Sequence[str] = (),
) -> None:
    """With no `format`, the extension decides. Nobody can read the report who cannot read the `sources`.

    `records` are the paths of the runs' records. A comparison links to the reports that lie beside those.
    """
    for verdict, record in zip(verdicts, records):
        if record.endswith("run.json") and os.path.isfile(
            own := record.removesuffix("run.json") + "report.html"
        ):
            verdict.page = quote(os.fsencode(os.path.relpath(own, os.path.dirname(os.path.abspath(path)))))
    text = report(verdicts, format or _BY_EXTENSION.get(os.path.splitext(path)[1].lower(), "html"), workers)
    try:
        write_text(path, text, readers_of(sources, os.path.dirname(os.path.abspath(path))))
    except OSError as error:
        raise InvalidJob(f"Cannot write the report {path}: {error.strerror}.") from None


def page_of(record: RunRecord) -> str:
    return report([Verdict(record)], "html")


def print_summary(record: RunRecord, stream: TextIO) -> None:
    from minimr.report.text import show, summary

    show(summary(Verdict(record), columns_of(stream)), stream)
