"""The files that tell of a run: with its output, or aside if it failed."""

import json
import os
import stat
from contextlib import suppress

from minimr.errors import JobFailed
from minimr.job.resolved import ResolvedJob
from minimr.job.spec import Output
from minimr.record import RECORD_NAME, REPORT_NAME, RunRecord
from minimr.report.model import run_of
from minimr.report.page import page
from minimr.report.verdict import judge


def documents(record: RunRecord) -> dict[str, str]:
    return {RECORD_NAME: json.dumps(record, default=float), REPORT_NAME: page([judge(run_of(record))])}


def save_failure(error: JobFailed, record: RunRecord, resolved: ResolvedJob) -> None:
    """Keeps the record and report, and says where in the error. No trouble here may hide that error."""
    record["error"] = f"{error}\n\n{error.traceback}".rstrip()
    for folder, mode in ((_beside_output(resolved), 0o777), (_in_cache(), 0o700)):
        if folder:
            with suppress(Exception):
                _replace(folder, mode, documents(record))
                error.args = (f"{error}\nThe report of this run is {os.path.join(folder, REPORT_NAME)}",)
                return


def forget_failure(resolved: ResolvedJob) -> None:
    """Removes what an earlier failure left beside the output."""
    if folder := _beside_output(resolved):
        with suppress(OSError):
            _remove_documents(folder)
            os.rmdir(folder)


def failure_folder(output: str) -> str:
    """The leading underscore keeps the folder out of any input."""
    parent, name = os.path.split(os.path.normpath(output))
    return os.path.join(parent, f"_{name}.failed")


def _beside_output(resolved: ResolvedJob) -> str | None:
    for step in reversed(resolved.steps):
        if isinstance(step.output, Output):
            return (
                failure_folder(step.output.path) if os.path.isdir(os.path.dirname(step.output.path)) else None
            )
    return None


def _in_cache() -> str | None:
    for cache in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(cache):
            return os.path.join(cache, "minimr", "last-failure")
    return None


def _replace(folder: str, mode: int, texts: dict[str, str]) -> None:
    os.makedirs(folder, mode, exist_ok=True)
    _remove_documents(folder)
    for name, text in texts.items():
        with open(os.path.join(folder, name), "x", encoding="utf-8") as file:
            file.write(text)


def _remove_documents(folder: str) -> None:
    # In a shared folder, someone else may have put a link or a folder of their own under this name.
    status = os.lstat(folder)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise PermissionError(f"{folder} is not a folder of this user's")
    for name in (RECORD_NAME, REPORT_NAME):
        with suppress(FileNotFoundError):
            os.remove(os.path.join(folder, name))
