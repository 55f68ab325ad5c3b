"""What the run record beside a file says about it, if minimr wrote the file."""

import os
import re

from minimr.formats.extensions import FORMATS, extension_of, format_of_file
from minimr.record import BAD_RECORDS_NAME, RECORD_NAME, REPORT_NAME, OutputRecord, beside


class RunRecords:
    """Reads each record once."""

    def __init__(self) -> None:
        self._outputs: dict[str, OutputRecord | None] = {}

    def output_of(self, path: str) -> OutputRecord | None:
        for place in dict.fromkeys((path, os.path.realpath(path))):
            folder, name = os.path.split(place)
            if part := re.fullmatch(r"part-\d+(?:-\d+)*\.(\w+)(?:\.gz|\.bz2|\.xz)?", name):
                output = self._load(os.path.join(folder, RECORD_NAME))
                if output and part[1] == extension_of(output["format"]):
                    return output
            # top.csv and top.tsv would share a record's name, so the record must be of this one.
            output = self._load(beside(place, RECORD_NAME)) if format_of_file(name) else None
            if output and format_of_file(output["path"]) == format_of_file(name):
                return output
        return None

    def is_companion(self, path: str) -> bool:
        """Whether this is the record, the report or the bad records of a one-file output."""
        for name in (RECORD_NAME, REPORT_NAME, BAD_RECORDS_NAME):
            if path.endswith(suffix := "." + name.removeprefix("_")):
                return self._load(beside(path.removesuffix(suffix) + ".any", RECORD_NAME)) is not None
        return False

    def _load(self, path: str) -> OutputRecord | None:
        if path not in self._outputs:
            self._outputs[path] = _read_output(path) if os.path.isfile(path) else None
        return self._outputs[path]


def _read_output(path: str) -> OutputRecord | None:
    import json

    try:
        with open(path, encoding="utf-8") as file:
            output: OutputRecord = json.load(file)["output"]
        complete = output.keys() >= {"path", "format", "columns", "header"}
        return output if complete and output["format"] in FORMATS else None
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
