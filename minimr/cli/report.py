"""`minimr report`."""

import argparse
import os
import sys
from collections.abc import Iterable

from minimr.errors import InvalidJob
from minimr.io.formats import format_of_file
from minimr.report.forecast import MOST_WORKERS
from minimr.report.loading import find_record, load
from minimr.report.rendering import FORMATS, report, write_report
from minimr.report.text import show, text
from minimr.report.verdict import judge_all
from minimr.report.words import columns_of


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", metavar="RUN", nargs="+", help="an output or a run record; several are compared")
    add("-o", "--output", metavar="FILE", help="where to write the report (default: standard output)")
    add("--format", choices=FORMATS, help="default: by the extension of FILE, or text with no FILE")
    add("--workers", metavar="N", type=positive, help="forecast the time on this many workers")


def positive(text: str) -> int:
    if not text.strip().isdecimal() or len(text) > 20 or not 1 <= int(text) <= MOST_WORKERS:
        raise argparse.ArgumentTypeError(f"expected a number from 1 to {MOST_WORKERS:,}, not {text!r}")
    return int(text)


def execute(arguments: argparse.Namespace) -> None:
    records, workers = [find_record(path) for path in arguments.runs], arguments.workers
    verdicts = judge_all([load(path) for path in records], paths=arguments.runs)
    if workers and not any(verdict.succeeded for verdict in verdicts):
        raise InvalidJob("A forecast needs a run that has succeeded.")
    if arguments.output and arguments.output != "-":
        check_target(arguments.output, [*records, *arguments.runs])
        write_report(verdicts, arguments.output, arguments.format, records, workers, records)
    elif arguments.format in (None, "text"):
        show(text(verdicts, columns_of(sys.stdout), workers), sys.stdout)
    else:
        sys.stdout.buffer.write(report(verdicts, arguments.format, workers).encode())


def check_target(path: str, kept: Iterable[str]) -> None:
    """Refuses to write a report over data, or over one of the files that must be `kept`."""
    if not os.path.isdir(os.path.dirname(os.path.abspath(path))):
        raise InvalidJob(f"Cannot write the report {path}: its folder does not exist.")
    if os.path.isfile(path) and (
        _is_data(path) or any(os.path.samefile(path, other) for other in filter(os.path.exists, kept))
    ):
        raise InvalidJob(f"The report would replace {path}, which is not a report. Give it another name.")


def _is_data(path: str) -> bool:
    if path.endswith(".json"):
        with open(path, "rb") as file:
            return not file.read(20).startswith((b'{"traceEvents"', b'{\n "label"', b'{\n "headline"'))
    return format_of_file(path) not in (None, "text") or os.path.basename(path).startswith("part-")
