"""A report in the format that was asked for."""

import os
from collections.abc import Callable, Sequence

from minimr.errors import InvalidJob, suggestion
from minimr.report.page import page
from minimr.report.svg import svg
from minimr.report.text import text
from minimr.report.trace import trace
from minimr.report.verdict import Verdict

FORMATS: dict[str, Callable[[Sequence[Verdict]], str]] = {
    "text": text,
    "html": page,
    "svg": svg,
    "trace": trace,
}
_BY_EXTENSION = {".txt": "text", ".svg": "svg", ".json": "trace", ".trace": "trace"}


def write_report(verdicts: Sequence[Verdict], path: str, format: str | None = None) -> None:
    """With no `format`, the extension decides, and the page is the default."""
    format = format or _BY_EXTENSION.get(os.path.splitext(path)[1].lower(), "html")
    if format not in FORMATS:
        raise InvalidJob(f"There is no report format {format!r}.{suggestion(format, FORMATS)}")
    report = FORMATS[format](verdicts)
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(report)
    except OSError as error:
        raise InvalidJob(f"Cannot write the report {path}: {error.strerror}.") from None
