"""Wording a task's failure: the step, the record, and the user's own frames of the traceback."""

import collections
import os
import traceback
from typing import NamedTuple

from minimr.data.blobs import DataLost, Unpicklable
from minimr.data.columns import MissingColumn, header_hint
from minimr.errors import InvalidJob, JobFailed, MinimrError, is_engine_file, suggestion

_COLLECTIONS = os.path.dirname(collections.__file__) + os.sep


class StepError(Exception):
    """Says where in the job its `__cause__` was raised. Its text is that place."""


class TooManySkipped(JobFailed):
    """Its message has the place of the fault. The step that was pulling records at the time is not to blame."""


class Failure(NamedTuple):
    """An exception as text, since the exception itself might not survive pickling."""

    message: str
    traceback: str = ""
    invalid_job: bool = False
    lost_source: int | None = None  # Set if another task's output could not be read.
    unpicklable: bool = False


def unwrapped(error: BaseException, place: str = "") -> tuple[BaseException, str]:
    """The error as it was first raised, and the place that the innermost `StepError` gives for it."""
    while isinstance(error, StepError) and error.__cause__:
        error, place = error.__cause__, str(error)
    return error, "" if isinstance(error, TooManySkipped) else place


def failure_of(error: BaseException, error_context: str = "") -> Failure:
    error, error_context = unwrapped(error, error_context)
    if isinstance(error, DataLost):
        return Failure("Its input in the scratch folder was damaged or missing.", lost_source=error.source)
    place = f"\n  {error_context}" if error_context else ""
    if isinstance(error, MinimrError):
        return Failure(
            f"{error}{place}",
            error.traceback,
            isinstance(error, InvalidJob),
            unpicklable=isinstance(error, Unpicklable),
        )
    if isinstance(error, RuntimeError) and isinstance(error.__cause__, StopIteration):
        error = error.__cause__
    summary = traceback.TracebackException.from_exception(error)
    if isinstance(error, MissingColumn):
        name = str(error.args[0])
        message = f"The record has no column {name!r}.{suggestion(name, map(str, error.known))}"
        message += header_hint(name, error.known)
    else:
        message = "".join(summary.format_exception_only()).strip()
    # A fault in the engine itself has no other frames, and keeps its own.
    if _foreign_frames(summary.stack):
        _drop_engine_frames(summary)
        return Failure(message + place, "".join(summary.format()))
    return Failure(message + place, "" if " on the " in f" {error_context}" else "".join(summary.format()))


def _foreign_frames(stack: traceback.StackSummary) -> list[traceback.FrameSummary]:
    """Leaves out the engine's, and those of `collections` that only call back into it."""
    callees = [*(frame.filename for frame in stack[1:]), ""]
    return [
        frame
        for frame, callee in zip(stack, callees)
        if not is_engine_file(callee if frame.filename.startswith(_COLLECTIONS) else frame.filename)
    ]


def _drop_engine_frames(summary: traceback.TracebackException) -> None:
    summary.stack[:] = _foreign_frames(summary.stack)
    for earlier in (summary.__cause__, summary.__context__):
        if earlier is not None:
            _drop_engine_frames(earlier)
