"""Reading an output back."""

import os
import sys
from collections.abc import Iterator
from typing import Any

from minimr.errors import JobFailed
from minimr.formats.batch import BadRecord
from minimr.formats.files import find_files, inspect_files, plan_splits
from minimr.formats.options import ReadOptions


def read_back(path: str) -> Iterator[list[Any]]:
    """The records of an output folder or file, in order, a list at a time."""
    if not os.path.exists(path):
        raise JobFailed(f"The output {path} is no longer there.")
    # What could be written can be read, whatever its size.
    options = ReadOptions(max_record_size=sys.maxsize // 8)
    for split in plan_splits(inspect_files(find_files([path], os.getcwd()), options), sys.maxsize, {}):
        for item in split.read(0, None):
            if isinstance(item, BadRecord):
                raise JobFailed(f"{item.path}, line {item.line_of()}: {item.cause}")
            yield item.data
