"""The benchmark's jobs in other engines. Each runs as `python -m peers.NAME JOB INPUT OUTPUT`."""

import sys
from collections.abc import Callable
from pathlib import Path

WORKERS = 2


def main(*jobs: Callable[[Path, Path], None]) -> None:
    name, folder, output = sys.argv[1:]
    {job.__name__: job for job in jobs}[name](Path(folder), Path(output))
