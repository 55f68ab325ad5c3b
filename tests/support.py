"""What the tests share."""

import subprocess
import sys
from itertools import product

import minimr
from minimr.backends.inline import InlineBackend
from minimr.scheduler import protocol as messages
from minimr.task.range_tracker import RangeTracker

PARTITIONERS = ("auto", "hash", "greedy", "skd")
KERNELS = ("arrow", "python", "auto")


def everywhere(split_sizes=(1, 10_000)):
    """Settings under which every job must give the same result."""
    for partitioner, reducers in product(PARTITIONERS, (1, 2, 7)):
        for split_size, memory in product(split_sizes, (2_000, "200MB")):
            yield {
                "partitioner": partitioner,
                "reducers": reducers,
                "split_size": split_size,
                "memory": memory,
            }


def cli(*arguments, cwd=None, timeout=120, **options):
    command = [sys.executable, "-m", "minimr", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=timeout, **options)


def tasks_of(result, kind=None, state="succeeded"):
    tasks = [task for step in result.record["steps"] for task in step["tasks"]]
    return [task for task in tasks if kind in (None, task["kind"]) and state in (None, task["state"])]


def imbalance(result):
    """The fullest reducer's records in and out, over the mean."""
    loads = {}
    for task in tasks_of(result, "reduce"):
        loads[task["index"]] = loads.get(task["index"], 0) + task["records_in"] + task["records_out"]
    return max(loads.values()) * len(loads) / sum(loads.values())


def join_job(left, right, how="inner", key="k", **keys):
    left, right = ({"path": minimr.records(rows), "key": key} for rows in (left, right))
    return minimr.Job(join={"left": left, "right": right, "how": how}, **keys)


def force_takeovers(monkeypatch, rng, chance=0.3):
    """Makes tasks on the inline back end cede their tails at random points, where their stage allows it."""
    from minimr.scheduler.master import Master

    running = {}
    start, advance, offers = Master._start, RangeTracker.claim, RangeTracker.offers

    def noting_start(master, attempt, worker, number):
        stage = master._scheduler.stages[master._scheduler.spans[number].stage]
        running.update(backend=master._backend, attempt=attempt, divisible=stage.divisible)
        start(master, attempt, worker, number)

    def maybe_cede(tracker):
        inline = isinstance(running["backend"], InlineBackend)
        if inline and running["divisible"] and rng.random() < chance and (position := tracker.try_split()):
            running["backend"].outbox.append(messages.SplitOff(running["attempt"], position))

    def claiming(tracker, *arguments):
        maybe_cede(tracker)
        return advance(tracker, *arguments)

    def ceding(tracker, units):
        for unit in units:
            maybe_cede(tracker)
            yield unit

    monkeypatch.setattr(Master, "_start", noting_start)
    monkeypatch.setattr(RangeTracker, "claim", claiming)
    monkeypatch.setattr(
        RangeTracker,
        "offers",
        lambda tracker, *a: ((ours, ceding(tracker, it)) for ours, it in offers(tracker, *a)),
    )


def reads_missing_vectors():
    """Whether this pyarrow can read back a None among lists of a fixed size. Version 25, the last for 3.10, cannot."""
    import pyarrow
    from pyarrow import parquet

    file, vectors = pyarrow.BufferOutputStream(), pyarrow.array([None, [1]], pyarrow.list_(pyarrow.int8(), 1))
    try:
        parquet.write_table(pyarrow.table({"v": vectors}), file)
        parquet.read_table(pyarrow.BufferReader(file.getvalue()))
    except pyarrow.ArrowException:
        return False
    return True
