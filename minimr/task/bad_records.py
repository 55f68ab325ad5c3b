"""The records that an attempt skips. They go to a file, and only a few of them stay in memory.

Each line of that file is a `BadRecordNote`. If a function failed on a record that JSON can hold, the line also has
that under "record", so that a later job can read it.
"""

import json
import os
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, TextIO

from minimr.data.batch import BadRecord
from minimr.data.values import json_line
from minimr.errors import JobFailed, MinimrError, brief
from minimr.record import BadRecordNote
from minimr.task.failures import TooManySkipped

MOST_SAMPLES = 20
_SAMPLE_CHARACTERS = 200
_FIRST_CALLS = 1000

FunctionName = tuple[str, str]  # Of its step and its operator.


class CallCounts:
    """How many records or keys one function has passed, and on how many it has failed."""

    __slots__ = ("errors", "last_error", "passed")

    def __init__(self) -> None:
        self.passed = self.errors = 0
        self.last_error: BadRecordNote | None = None


Tallies = Mapping[FunctionName, CallCounts]


def summed(added: Iterable[Tallies], removed: Iterable[Tallies] = ()) -> dict[FunctionName, CallCounts]:
    totals: dict[FunctionName, CallCounts] = {}
    for sign, several in ((1, added), (-1, removed)):
        for function, tally in (item for tallies in several for item in tallies.items()):
            total = totals.setdefault(function, CallCounts())
            total.passed += sign * tally.passed
            total.errors += sign * tally.errors
            total.last_error = tally.last_error or total.last_error
    return totals


class ErrorLimit(NamedTuple):
    """`max_errors`: a count for the whole job or, below 1, a share of each function's input."""

    allowed: float = 0
    most_inputs: Mapping[FunctionName, int] = {}  # Where the plan knows a bound.
    before: Mapping[FunctionName, CallCounts] = {}  # Of the committed work.
    sees_all: bool = True  # False if other attempts are under way, whose calls may have succeeded.

    def check(self, *running: Tallies, goes_on: Container[str] | None = None) -> None:
        """Fails the job if the limit is sure to be passed. With `goes_on`, all steps but those have ended."""
        tallies = summed([self.before, *running])
        errors = sum(tally.errors for tally in tallies.values())
        for function, tally in sorted(tallies.items(), key=lambda entry: -entry[1].errors):
            if not tally.errors or not (note := tally.last_error):
                continue
            if self.allowed >= 1:
                if errors > self.allowed:
                    raise too_many_errors(note, self.allowed)
                continue
            has_ended = goes_on is not None and function[0] not in goes_on
            inputs = tally.passed + tally.errors if has_ended else self.most_inputs.get(function)
            if inputs and tally.errors / inputs > self.allowed:
                raise too_many_errors(note, self.allowed, f"{tally.errors:,} of {inputs:,} have failed. ")
            if self.sees_all and tally.errors >= _FIRST_CALLS and not tally.passed:
                raise too_many_errors(note, self.allowed, f"The first {_FIRST_CALLS:,} have all failed. ")


class Skipped(NamedTuple):
    unreadable: int = 0  # Under `max_bad_records`.
    errors: int = 0  # Under `max_errors`.
    samples: tuple[BadRecordNote, ...] = ()
    last_unreadable: BadRecordNote | None = None
    tallies: Mapping[FunctionName, CallCounts] = {}  # Only under `max_errors`.
    path: str | None = None  # Has them all, as JSON lines.

    @property
    def records(self) -> int:
        return self.unreadable + self.errors


class Suspects(NamedTuple):
    """The calls in which a task's earlier attempts have died; see `task.tracing`."""

    marks: frozenset[int] = frozenset()
    culprits: Mapping[int, str] = {}  # Those to skip, each with what it does to a worker.


class BadRecordLog:
    def __init__(self, folder: str | None, attempt: int, most_unreadable: int) -> None:
        self.tallies: dict[FunctionName, CallCounts] = {}
        self.skipped = Skipped(tallies=self.tallies)
        self.limit = ErrorLimit()
        self._path = folder and os.path.join(folder, f"skipped-{attempt}")
        self._most_unreadable = most_unreadable
        self._file: TextIO | None = None

    def skip(self, bad: BadRecord) -> None:
        note = BadRecordNote(file=bad.path, line=bad.line_of(), cause=bad.cause, text=bad.text)
        if self.skipped.unreadable == self._most_unreadable:
            raise TooManySkipped(too_many_bad_records(note, self._most_unreadable))
        self._keep(
            note,
            self.skipped._replace(unreadable=self.skipped.unreadable + 1, last_unreadable=_shortened(note)),
        )

    def tally(self, function: FunctionName) -> CallCounts:
        return self.tallies.setdefault(function, CallCounts())

    def skip_error(self, note: BadRecordNote, operator: str = "reduce", *given: Any) -> None:
        """The record is `given` unless the function was called for a key."""
        whole = {}
        for record in given:
            with suppress(MinimrError):  # JSON cannot hold it, so its `repr` must do.
                text = json_line(record).decode().rstrip()
                whole["record"] = json.loads(text)
                note["text"] = note["text"] if type(record) is str else text
        tally = self.tally((note["step"], operator))
        tally.last_error = _shortened(note)
        tally.errors += 1
        self.limit.check(self.tallies)
        self._keep(note, self.skipped._replace(errors=self.skipped.errors + 1), **whole)

    def _keep(self, note: BadRecordNote, counted: Skipped, **more: Any) -> None:
        samples = (*counted.samples, _shortened(note))[:MOST_SAMPLES]
        self.skipped = counted._replace(samples=samples, path=self._path)
        if self._path:
            try:
                self._file = self._file or open(self._path, "w", 1, "ascii")  # noqa: SIM115
                self._file.write(json.dumps({**note, **more}) + "\n")
            except OSError as error:
                raise JobFailed(f"Cannot write the skipped records to {self._path}: {error}") from None

    def close(self) -> None:
        if self._file:
            self._file.close()


def too_many_bad_records(note: BadRecordNote, allowed: int) -> str:
    advice = f"That is more than `max_bad_records` allows ({allowed})."
    if not allowed:
        advice = "To skip such records, set `max_bad_records`."
    line = f", line {note['line']}" if note["line"] else ""
    return f"{note['file']}{line}: {note['cause']}\n  record: {brief(note['text'])}\n  {advice}"


def too_many_errors(note: BadRecordNote, allowed: float, count: str = "") -> JobFailed:
    error = TooManySkipped(
        f"{note['cause']}\n  {where(note)}\n  {count}That is more than `max_errors` allows ({allowed})."
    )
    error.traceback = note.get("traceback", "")
    return error


def where(note: BadRecordNote) -> str:
    """The place of a record on which a function has failed."""
    line = f", line {note['line']}" if note["line"] else ""
    file = f"in {note['file']}{line}, " if note["file"] else ""
    return f"{file}on {brief(note['text'], 400)}\n  in the step {note.get('step')!r}"


def _shortened(note: BadRecordNote) -> BadRecordNote:
    return {**note, "text": note["text"][:_SAMPLE_CHARACTERS]}
