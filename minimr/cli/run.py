"""`minimr run`."""

import argparse
import os
import sys
from contextlib import redirect_stdout, suppress
from typing import TYPE_CHECKING, Any

from minimr.api.engine import Engine
from minimr.api.job import Job
from minimr.config.job import absolute
from minimr.config.spec import SETTINGS
from minimr.config.yaml_reader import read_document, read_value
from minimr.errors import InvalidJob, JobFailed
from minimr.util.terminal import inert

if TYPE_CHECKING:
    from minimr.api.result import Result

_FLAGS = ("workers", "reducers", "partitioner", "output", "overwrite", "resume", "cluster", "config")


def configure(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    parser.add_argument("--quiet", action="store_true", help="show no progress or summary")


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("job", metavar="JOB.yaml")
    add("--workers", metavar="N", help="worker processes; 0 runs in this process (default: usable cores)")
    add("--reducers", metavar="N", help="key ranges in the plan (default: from the data and workers)")
    add("--partitioner", metavar="P", help="auto, hash, greedy, skd, an installed name or module:Class")
    add("--output", metavar="PATH", help="a folder, or one file such as top.csv")
    add("--overwrite", action="store_true", default=None, help="replace an existing output")
    add("--resume", action="store_true", default=None, help="reuse the finished work of the last failed run")
    add("--cluster", metavar="ADDRESS", help="a Dask scheduler, such as tcp://scheduler:8786")
    add("--config", metavar="FILE", help="settings that apply where the job file has none")
    add("--set", metavar="KEY=VALUE", action="append", default=[], help="any key, such as memory=256MB")


def job_and_settings(arguments: argparse.Namespace) -> tuple[Job, dict[str, Any]]:
    """The job file with its `--set` keys changed, and the settings that the command line gives."""
    document = read_document(arguments.job)
    settings: dict[str, Any] = {}
    for assignment in arguments.set:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InvalidJob(f"--set takes KEY=VALUE, not {assignment!r}.")
        path = key.strip().split(".")
        value = read_value(path[-1], text)
        is_file = path in (["input"], ["input", "path"], ["output", "path"]) and isinstance(value, str)
        if is_file and value != "-" and not value.startswith(("step:", "store:")):
            value = absolute(value, os.getcwd())  # Or it would be relative to the job file.
        (document.lines or {}).pop(tuple(path), None)  # A wrong value is then not the file's fault.
        is_setting = len(path) == 1 and path[0] in (*SETTINGS, "output")
        _assign(settings if is_setting else document.keys, path, value)
    settings |= {flag: value for flag in _FLAGS if (value := getattr(arguments, flag)) is not None}
    return Job.from_document(document), settings


def execute(arguments: argparse.Namespace) -> None:
    # Standard output is for the records alone, whatever users' code prints.
    with redirect_stdout(sys.stderr), Engine() as engine:
        job, settings = job_and_settings(arguments)
        configured = read_document(arguments.config).keys if arguments.config else {}
        if arguments.quiet or "progress" not in {*settings, *job.settings, *configured}:
            settings["progress"] = not arguments.quiet
        result = engine.run_quietly(job, settings)
    if "output" not in result.record:
        _print_records(result)
    if not arguments.quiet:
        _print_summary(result)


def _assign(keys: Any, path: list[str], value: Any) -> None:
    """A shorthand on the way, such as `input: a.csv`, becomes the mapping that it stands for."""
    try:
        for key in path[:-1]:
            place: Any = int(key) if isinstance(keys, list) else key
            inner = keys[place] if isinstance(keys, list) else keys.setdefault(key, {})
            if isinstance(inner, str):
                inner = keys[place] = {"name" if key == "partitioner" else "path": inner}
            keys = inner
        keys[path[-1]] = value
    except (ValueError, IndexError, TypeError, AttributeError):
        raise InvalidJob(f"--set cannot reach {'.'.join(path)} in this job.") from None


def _print_records(result: "Result[Any]") -> None:
    from minimr.data.batch import Rows
    from minimr.io.formats.delimited import Tsv
    from minimr.io.write.writers import holding

    if sys.__stdout__ is None:
        raise JobFailed("The job has no `output`, and standard output is closed.")
    encoder, printed = Tsv("tsv").encoder(result.columns), None
    for records in filter(None, result.batches()):
        with holding("tsv"):
            data = encoder.encode(Rows(records))
        if printed is None:
            printed, data = encoder.columns or (), encoder.header() + data
        elif new := (encoder.columns or ())[len(printed) :]:
            raise JobFailed(
                f"A record has the new column {new[0]!r} after the header was printed. "
                "Give every record the same keys, or set an `output`."
            )
        _print(data)
    if printed is None:
        _print(encoder.header())
    sys.stdout.flush()


def _print(lines: bytes) -> None:
    if sys.stdout.isatty():  # Records must not steer the terminal.
        sys.stdout.write(inert(lines.decode(errors="backslashreplace")))
    else:
        sys.stdout.buffer.write(lines)


def _print_summary(result: "Result[Any]") -> None:
    from minimr.report.rendering import print_summary

    with suppress(Exception):  # The job has succeeded, even if that cannot be told.
        print_summary(result.record, sys.stderr)
