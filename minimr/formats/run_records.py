"""What the run record beside a file says about it, if minimr wrote the file."""

import os
import re

from minimr.formats.extensions import FORMATS, extension_of, format_of_file
from minimr.record import BAD_RECORDS_NAME, RECORD_NAME, REPORT_NAME, OutputRecord, beside


class RunRecords:
    """Reads each record once."""

    def __init__(self) -> None:
        self._outputs: dict[str, list[OutputRecord]] = {}

    def output_of(self, path: str) -> OutputRecord | None:
        for place in dict.fromkeys((path, os.path.realpath(path))):
            folder, name = os.path.split(place)
            if part := re.fullmatch(r"part-\d+(?:-\d+)*\.(\w+)(?:\.gz|\.bz2|\.xz)?", name):
                for output in self._load(os.path.join(folder, RECORD_NAME)):
                    if part[1] == extension_of(output["format"]):
                        return output
            outputs = self._load(beside(place, RECORD_NAME)) if format_of_file(name) else []
            # The file may have been renamed with its record, or compressed.
            if alike := [
                output for output in outputs if format_of_file(output["path"]) == format_of_file(name)
            ]:
                return next(
                    (output for output in alike if os.path.basename(output["path"]) == name), alike[0]
                )
        return None

    def is_companion(self, path: str) -> bool:
        """Whether this is the record, the report or the bad records of a one-file output."""
        for name in (RECORD_NAME, REPORT_NAME, BAD_RECORDS_NAME):
            if path.endswith(suffix := "." + name.removeprefix("_")):
                return bool(self._load(beside(path.removesuffix(suffix) + ".any", RECORD_NAME)))
        return False

    def _load(self, path: str) -> list[OutputRecord]:
        if path not in self._outputs:
            self._outputs[path] = outputs_in(path)
        return self._outputs[path]


def outputs_in(record_path: str) -> list[OutputRecord]:
    """What a run record describes, its own output first. Nothing, if it is absent or damaged."""
    if not os.path.isfile(record_path):
        return []
    import json

    try:
        with open(record_path, encoding="utf-8") as file:
            record = json.load(file)
        outputs: list[OutputRecord] = [record["output"], *record.get("siblings", ())]
        needed = {"path", "format", "columns", "header"}
        return [output for output in outputs if output.keys() >= needed and output["format"] in FORMATS]
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []
