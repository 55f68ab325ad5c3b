"""The files that tell of a run: with its output, or aside if it failed."""

import os
import stat
import sys
from contextlib import suppress

from minimr.errors import JobFailed
from minimr.io.fs.permissions import EVERYONE, OWNER, mode_of, readers_of, write_text
from minimr.io.fs.scratch import cache_folder
from minimr.plan.resolved import ResolvedJob
from minimr.record import RECORD_NAME, REPORT_NAME, RunRecord, record_text
from minimr.scheduler.outputs import outputs_of


def draw(record: RunRecord) -> str | None:
    """The run's page. A fault in drawing it must not fail a job that has succeeded."""
    try:
        from minimr.report.rendering import page_of

        return page_of(record)
    except Exception as error:
        with suppress(OSError):
            print(f"minimr: The report could not be drawn: {error!r}", file=sys.stderr)
    return None


def save_failure(error: JobFailed, record: RunRecord, resolved: ResolvedJob, inputs: list[str]) -> None:
    """Keeps the record and report, and says where in the error. No trouble here may hide that error."""
    for step in record["steps"]:
        if "place" in step:
            named = f"\n  in the step {step['name']!r}"
            error.args = (str(error).replace(named, f"{named} at {step['place']}"),)
    record["error"] = f"{error}\n\n{error.traceback}".rstrip()
    cache = cache_folder()
    aside = cache and os.path.join(cache, "last-failure")
    for folder, mode in ((_beside_output(resolved), EVERYONE), (aside, OWNER)):
        if folder:
            with suppress(Exception):
                if not all(mode_of(output.path) & 0o044 for output in outputs_of(resolved.plan).values()):
                    mode = OWNER  # An old output is private, and the report quotes the same data.
                texts = {RECORD_NAME: record_text(record), REPORT_NAME: draw(record) or ""}
                _replace(folder, mode & readers_of(inputs, folder), texts)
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
    paths = [output.path for output in outputs_of(resolved.plan).values()]
    return failure_folder(paths[-1]) if paths and os.path.isdir(os.path.dirname(paths[-1])) else None


def _replace(folder: str, mode: int, texts: dict[str, str]) -> None:
    os.makedirs(folder, mode, exist_ok=True)
    _remove_documents(folder)
    for name, text in texts.items():
        write_text(os.path.join(folder, name), text, mode)


def _remove_documents(folder: str) -> None:
    # In a shared folder, someone else may have put a link or a folder of their own under this name.
    status = os.lstat(folder)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
        raise PermissionError(f"{folder} is not a folder of this user's")
    for name in (RECORD_NAME, REPORT_NAME):
        with suppress(FileNotFoundError):
            os.remove(os.path.join(folder, name))
