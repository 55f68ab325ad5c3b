"""An output: written in a locked staging folder beside it, and published by a rename."""

import os
import shutil
from collections.abc import Mapping, Sequence

from minimr.errors import InvalidJob
from minimr.formats.writers import Part, extension_of, format_of_file, join_parts
from minimr.job.spec import Output
from minimr.record import SUCCESS_NAME, OutputRecord, beside
from minimr.runtime.scratch import lock_folder


class Publisher:
    def __init__(self, output: Output, overwrite: bool, inputs: Sequence[str]) -> None:
        self.path = output.path
        self.one_file = format_of_file(self.path) is not None
        self.format = output.format or format_of_file(self.path) or "tsv"
        if os.path.lexists(self.path) and not overwrite:
            raise InvalidJob(f"The output {self.path} exists. To replace it, set `overwrite` (--overwrite).")
        parent, name = os.path.split(self.path)
        self.staging = os.path.join(parent, f".{name}.minimr-staging")
        os.makedirs(self.staging, exist_ok=True)
        lock = lock_folder(self.staging)
        if lock is None:
            raise InvalidJob(f"Another run is writing to {self.path}.")
        self._lock = lock
        self._new = os.path.join(self.staging, "new")

    def assemble(self, parts: Sequence[Part]) -> OutputRecord:
        """Puts the winning attempts' parts in their final form, still out of sight."""
        if self.one_file:
            join_parts(parts, self.format, self._new)
        else:
            os.mkdir(self._new)
            for number, part in enumerate(parts):
                os.rename(part.path, os.path.join(self._new, f"part-{number:05}.{extension_of(self.format)}"))
        columns = next((list(part.columns) for part in parts if part.columns), None)
        return OutputRecord(
            path=self.path,
            format=self.format,
            columns=columns,
            header=any(part.header for part in parts),
            records=sum(part.records for part in parts),
        )

    def publish(self, companions: Mapping[str, str]) -> None:
        """`companions` are the texts of the record, the report and so on, by their names in a folder."""
        for name, text in (companions if self.one_file else {**companions, SUCCESS_NAME: ""}).items():
            path = beside(self.path, name) if self.one_file else os.path.join(self._new, name)
            with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
                file.write(text)
        if os.path.isdir(self.path):
            os.rename(self.path, os.path.join(self.staging, "old"))
        os.rename(self._new, self.path)

    def close(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)
        os.close(self._lock)
