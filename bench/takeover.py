"""Work that no size reveals: functions that sleep 40 s in all, on 8 workers, so that the ideal is 5 s."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from measure import print_table

import minimr

WORKERS = 8
SLEEP = 40.0


def slow_neighbours(keys: int) -> minimr.Job:
    slow = range(keys // 3, keys // 3 + keys // 50)

    def reduce(key: int, values: Sequence[int]) -> Iterator[tuple[int, int]]:
        if key in slow:
            time.sleep(SLEEP / len(slow))
        yield key, len(values)

    return minimr.Job(input=minimr.records([(key, 1) for key in range(keys)]), reduce=reduce)


def slow_mapper(lines: int, folder: Path) -> minimr.Job:
    (folder / "lines.txt").write_text("".join(f"line {number}\n" for number in range(lines)))
    return minimr.Job(input=folder / "lines.txt", map=lambda line: time.sleep(SLEEP / lines) or [line])


def timed(job: minimr.Job, records: int, **settings: Any) -> str:
    """Includes starting the workers."""
    began = time.perf_counter()
    result = minimr.run(job, workers=WORKERS, **settings)
    seconds = time.perf_counter() - began
    if len(set(result)) != records:
        raise SystemExit("Records are missing.")
    return f"{seconds:.1f} s ({seconds / (SLEEP / WORKERS):.2f}×)"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        jobs = {
            "40 slow neighbours among 2,000 keys": (slow_neighbours(2_000), 2_000),
            "2,000 slow neighbours among 100,000 keys": (slow_neighbours(100_000), 100_000),
            "A slow mapper on 300 short lines": (slow_mapper(300, Path(folder)), 300),
        }
        runs = (timed, partial(timed, takeover=False))
        rows = ([name, *(run(*job) for run in runs)] for name, job in jobs.items())
        print_table(["Job", "By default", "With `takeover: false`"], rows)


if __name__ == "__main__":
    main()
