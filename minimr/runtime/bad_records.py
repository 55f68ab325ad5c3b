"""The records that an attempt skips. They go to a file, and only a few of them stay in memory."""

import json
import os
from typing import NamedTuple, TextIO

from minimr.errors import JobFailed
from minimr.record import BadRecordNote

MOST_SAMPLES = 20
_SAMPLE_CHARACTERS = 200


class Skipped(NamedTuple):
    records: int = 0
    samples: tuple[BadRecordNote, ...] = ()
    last: BadRecordNote | None = None
    path: str | None = None  # Has them all, as JSON lines.


class BadRecordLog:
    """Takes the place of a task's list of notes, of which the task needs only the length and the last."""

    def __init__(self, folder: str | None, attempt: int) -> None:
        self._path = folder and os.path.join(folder, f"skipped-{attempt}")
        self._file: TextIO | None = None
        self._records = 0
        self._samples: list[BadRecordNote] = []
        self._last: list[BadRecordNote] = []

    def __len__(self) -> int:
        return self._records

    def __getitem__(self, index: int) -> BadRecordNote:
        return self._last[index]

    def append(self, note: BadRecordNote) -> None:
        self._records += 1
        self._last = [note]
        if len(self._samples) < MOST_SAMPLES:
            self._samples.append(_shortened(note))
        if self._path:
            try:
                self._file = self._file or open(self._path, "w", 1, "ascii")  # noqa: SIM115
                self._file.write(json.dumps(note) + "\n")
            except OSError as error:
                raise JobFailed(f"Cannot write the skipped records to {self._path}: {error}") from None

    def close(self) -> None:
        if self._file:
            self._file.close()

    def summary(self) -> Skipped:
        if not self._last:
            return Skipped()
        return Skipped(self._records, tuple(self._samples), _shortened(self._last[0]), self._path)


def _shortened(note: BadRecordNote) -> BadRecordNote:
    return {**note, "text": note["text"][:_SAMPLE_CHARACTERS]}
