"""Forecasts from a run on 2 workers, beside real runs on 16. The functions sleep, so any machine will do."""

import argparse
import json
import lzma
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from measure import print_table

import minimr
from minimr.record import RunRecord
from minimr.report.verdict import Verdict

FEW, MANY = 2, 16
TOLERANCE = 0.2


class Job(NamedTuple):
    name: str
    dataset: Callable[[], minimr.Dataset[Any]]
    partitioner: str = "auto"


def waits(seconds: float, for_each: float = 0) -> Callable[[Any], Any]:
    """A function that gives back its record or batch, after so long and a time for each item of it."""

    def wait(given: Any) -> Any:
        time.sleep(seconds + (for_each and for_each * len(given)))
        return given

    return wait


def total(values: Sequence[int]) -> int:
    time.sleep(0.005 * len(values))
    return sum(values)


def totals(batch: list[tuple[int, list[int]]]) -> list[int]:
    return [total(values) for _, values in batch]


def reducer(key: Any, values: Sequence[int]) -> Iterator[tuple[Any, int]]:
    yield key, total(values)


def first_value(key: Any, values: Sequence[int]) -> Iterator[tuple[Any, int]]:
    yield key, values[0]


def one_slow_key(key: Any, values: Sequence[int]) -> Iterator[tuple[Any, int]]:
    time.sleep(3 if key == 7 else 0.02)
    yield key, len(values)


class Total(minimr.Aggregate):
    def start(self) -> int:
        return 0

    def add(self, state: int, value: int) -> int:
        time.sleep(0.002)
        return state + value

    def merge(self, state: int, other: int) -> int:
        return state + other


class TotalAtTheEnd(Total):
    def add(self, state: int, value: int) -> int:
        return state + value

    def finish(self, state: int) -> int:
        return total([1] * state)


def slow_source() -> Iterator[int]:
    for n in range(300):
        time.sleep(0.004)
        yield n


def numbers(count: int) -> minimr.Dataset[int]:
    return minimr.records(range(count))


def skewed(count: int = 1200) -> minimr.Dataset[dict[str, int]]:
    """A quarter of the rows have the key 50, and each other key has six."""
    return minimr.records([{"k": n // 8 if n % 4 else 50, "v": 1} for n in range(count)])


def groups(count: int = 1200) -> Any:
    return skewed(count).group_by("k", value="v")


def joined() -> minimr.Dataset[Any]:
    return skewed().join(minimr.records([{"k": k, "w": k} for k in range(150)]), on="k").map(waits(0.005))


def with_model() -> minimr.Dataset[Any]:
    model = minimr.per_worker(lambda: waits(0.8)(waits(0.2)))
    return numbers(200).map(waits(0.02)).map_batches(lambda batch: model()(batch), size=20, concurrency=4)


def three_stages() -> minimr.Dataset[Any]:
    pairs = numbers(400).map(waits(0.01)).map(lambda n: (n % 100, 1)).reduce_by_key(reducer)
    return pairs.map(lambda pair: (pair[0] % 5, 1)).reduce_by_key(reducer).map(waits(0.4))


JOBS = [
    Job("Even", lambda: numbers(400).map(waits(0.025))),
    Job("A slow source", lambda: minimr.records(slow_source()).map(waits(0.02))),
    Job("20 batches", lambda: numbers(1000).map_batches(waits(0.5), size=50)),
    Job("6 batches", lambda: numbers(600).map_batches(waits(0, 0.012), size=100)),
    Job("Batches of groups", lambda: groups().sum().map_batches(waits(0.1, 0.04), size=32)),
    Job("Threads", lambda: numbers(600).map(waits(0.25), threads=16)),
    Job("Threads, one round", lambda: numbers(200).map(waits(1), threads=32)),
    Job("Batches on threads", lambda: numbers(1600).map_batches(waits(0.4), size=20, threads=4)),
    Job("A rate that limits 16", lambda: numbers(240).map(waits(0.04), rate=120)),
    Job("A rate that limits 2", lambda: numbers(300).map(waits(0.05), threads=8, rate=100)),
    Job("Concurrency, with a set-up", with_model),
    Job("Three stages", three_stages),
    Job("Hot key: reducer", lambda: groups().reduce(reducer)),
    Job("Hot key: reducer, `hash`", lambda: groups().reduce(reducer), "hash"),
    Job("Hot key: reducer, `greedy`", lambda: groups().reduce(reducer), "greedy"),
    Job("Hot key: `sort_values`", lambda: groups().reduce(first_value, sort_values=waits(0.005))),
    Job("Hot key: combiner", lambda: groups(400).reduce(first_value, combine=lambda _, own: total(own))),
    Job("Hot key: `aggregate`", lambda: skewed().group_by("k").aggregate(m=("v", total))),
    Job("Hot key: `Aggregate.add`", lambda: skewed().map(waits(0.003)).group_by("k", "v").reduce(Total())),
    Job("Hot key: `Aggregate.finish`", lambda: groups().reduce(TotalAtTheEnd())),
    Job("Hot key: `list`, then a map", lambda: groups().list().map(lambda group: total(group[1]))),
    Job("Hot key: batches of groups", lambda: groups().list().map_batches(totals, size=8)),
    Job("Hot key: join", joined),
    Job("Hot key: join, `hash`", joined, "hash"),
    Job("Slow key", lambda: numbers(200).group_by(lambda n: n // 2).reduce(one_slow_key)),
]


def error_of(few: RunRecord, real: float) -> float:
    return Verdict(few).forecast.seconds(MANY) / real - 1


def anonymous(run: RunRecord) -> RunRecord:
    """Without this machine's name and paths."""
    activities = [own | {"lines": []} for own in run["activities"]]
    return run | {
        "activities": activities,
        "workers": [w | {"host": "", "samples": []} for w in run["workers"]],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the jobs with one of these in their name")
    parser.add_argument("--warm", action="store_true", help="start the workers once, not for each run")
    parser.add_argument("--record", type=Path, metavar="FILE.json.xz", help="save the runs, for the tests")
    arguments = parser.parse_args()
    jobs = [job for job in JOBS if any(word in job.name for word in arguments.words or [""])]
    runs: dict[str, list[RunRecord]] = {job.name: [] for job in jobs}
    for workers in (FEW, MANY):
        with ExitStack() as stack:
            run: Any = minimr.run
            if arguments.warm:
                run = stack.enter_context(minimr.Engine(workers=workers)).run
                run(numbers(100 * workers).map(waits(0.1), threads=4))
            for job in jobs:
                runs[job.name].append(run(job.dataset(), workers=workers, partitioner=job.partitioner).record)
    if arguments.record:
        kept = {name: (anonymous(few), many["seconds"]) for name, (few, many) in runs.items()}
        arguments.record.write_bytes(lzma.compress(json.dumps(kept).encode()))
    rows = []
    for name, (few, many) in runs.items():
        error = error_of(few, real := many["seconds"])
        times = (f"{seconds:.2f} s" for seconds in (few["seconds"], real * (1 + error), real))
        rows.append([name, *times, f"{error:+.0%}", "pass" if abs(error) <= TOLERANCE else "FAIL"])
    print_table(["Job", f"On {FEW}", "Forecast", f"On {MANY}", "Error", "Result"], rows)
    raise SystemExit(any(row[-1] != "pass" for row in rows))


if __name__ == "__main__":
    main()
