"""What a task, a fetch and a chunk cost on a cluster, and what that means for a far larger job.

Each map writes one run. With keys scattered through the input, every reducer visits every run: it fetches the index,
then the chunks in its range, one of which the next reducer reads too. Before that, one planning task on each worker
visits every run for its keys. Fetches are counted one after another, though a reducer makes several at once.
"""

import pickle
import time
import timeit
from collections.abc import Iterator
from math import ceil
from typing import Any, NamedTuple

from cluster_hosts import Hosts
from measure import print_table

import minimr
from minimr.data.shipping import ship
from minimr.plan.stages import Sizing
from minimr.shuffle.runs import Index, SortedRun
from minimr.task.budget import Budget

CHUNK_ROWS = 6500  # Of the join's line items, at this `MEMORY`.
INPUT_BYTES = 10**12
WORKERS = 100
MEMORY = 4 * 10**9


class Sample(NamedTuple):
    """A join that has run."""

    input_bytes: int
    shuffle_bytes: int
    rows: int
    cpu: float  # Of all its tasks.


class Costs(NamedTuple):
    """In seconds."""

    round_trip: float
    master: float
    scheduler: float
    fetch: float
    chunk: float
    index_entry: float
    listed_run: float


def _task_costs(engine: minimr.Engine, hosts: Hosts, tasks: int = 600) -> tuple[float, float, float]:
    def clocks() -> tuple[float, float, float]:
        return time.perf_counter(), time.process_time(), sum(hosts.scheduler.cpu_times()[:2])

    job = minimr.Job(input=minimr.records(range(tasks)), map=lambda _: None, split_size=1)
    before = clocks()
    record = engine.run(job).record
    wall, master, scheduler = (now - then for now, then in zip(clocks(), before))
    count = len(record["steps"][0]["tasks"])
    return wall * len(record["workers"]) / count, master / count, scheduler / count


def _visit_cost(engine: minimr.Engine, rows: int, runs: int = 60, extra_reducers: int = 30) -> list[float]:
    """The seconds and CPU that one more reducer pays for a run of one chunk: it fetches the index, then that."""

    def emit(run: int) -> Iterator[tuple[str, str]]:
        for row in range(rows):
            yield f"{row:07}", f"{run * rows + row:020}"

    def reducing(reducers: int) -> tuple[float, float]:
        job = minimr.Job(input=minimr.records(range(runs)), map=emit, reduce=lambda key, values: None)
        record = engine.run(
            job, split_size=1, reducers=reducers, partitioner="skd", takeover=False, kernels="arrow"
        ).record
        tasks = [task for task in record["steps"][0]["tasks"] if task["kind"] == "reduce"]
        return sum(task["end"] - task["start"] for task in tasks), sum(task["cpu"] for task in tasks)

    pairs = zip(reducing(1 + extra_reducers), reducing(1))
    return [(many - one) / (runs * extra_reducers) for many, one in pairs]


def _each(work: Any, items: int) -> float:
    return min(timeit.repeat(work, number=1, repeat=20)) / items


def measure_costs(engine: minimr.Engine, hosts: Hosts) -> Costs:
    (small_seconds, small_cpu), (_, full_cpu) = _visit_cost(engine, 62), _visit_cost(engine, CHUNK_ROWS)
    index = pickle.dumps([(0, str(n), str(n + 1), n, n, (n, n), (n, n)) for n in range(500)])
    runs = [SortedRun(n, Index((n, n), False, n, n), n, n, 1.0) for n in range(5000)]
    return Costs(
        *_task_costs(engine, hosts),
        fetch=small_seconds / 2,
        chunk=full_cpu - small_cpu,
        index_entry=_each(lambda: pickle.loads(index), 500),
        listed_run=_each(lambda: ship(runs), len(runs)),
    )


def print_costs(costs: Costs, sample: Sample) -> None:
    rows = [
        ("An empty task, from one start to the next on its worker", f"{costs.round_trip * 1e3:.2f} ms"),
        ("Of that, the master's CPU", f"{costs.master * 1e3:.2f} ms"),
        ("Of that, the Dask scheduler's CPU", f"{costs.scheduler * 1e3:.2f} ms"),
        ("A small fetch (two in three are from another host)", f"{costs.fetch * 1e3:.2f} ms"),
        (f"A reducer's CPU to take in a chunk of {CHUNK_ROWS:,} rows", f"{costs.chunk * 1e3:.2f} ms"),
        ("Loading one chunk's entry in a run's index", f"{costs.index_entry * 1e6:.2f} µs"),
        ("Naming one run to the workers, in the master", f"{costs.listed_run * 1e6:.2f} µs"),
        ("The join's tasks, CPU for 1 GB of input", f"{sample.cpu / sample.input_bytes * 1e9:.1f} s"),
        (
            "The join's shuffle files, for 1 GB of input",
            f"{sample.shuffle_bytes / sample.input_bytes * 1e3:.0f} MB",
        ),
    ]
    print_table(["Cost", "Measured"], rows)


def print_estimate(costs: Costs, sample: Sample) -> None:
    growth = INPUT_BYTES / sample.input_bytes
    shuffle, chunks = sample.shuffle_bytes * growth, ceil(sample.rows * growth / CHUNK_ROWS)
    sizing = Sizing(WORKERS, Budget.of(MEMORY), None)
    maps, reducers = ceil(INPUT_BYTES / sizing.split_for(INPUT_BYTES)), sizing.reducers_for(int(shuffle))
    visits, tasks = maps * reducers, maps + reducers
    print(
        f"\n{maps:,} maps, {reducers:,} reducers, {chunks:,} chunks, {shuffle / 1e9:,.0f} GB of shuffle files"
    )
    shared = {
        "The join's own work": (f"{growth:,.0f} × {sample.cpu:.1f} s", growth * sample.cpu),
        "Fetches": (f"2 × {visits:,} × {costs.fetch * 1e3:.2f} ms", 2 * visits * costs.fetch),
        "Chunks that two reducers share": (f"{visits:,} × {costs.chunk * 1e3:.2f} ms", visits * costs.chunk),
        "Planning's visits": (
            f"{WORKERS} × {maps:,} × {2e3 * costs.fetch:.2f} ms",
            WORKERS * maps * 2 * costs.fetch,
        ),
        "Indexes": (
            f"{reducers:,} × {chunks:,} × {costs.index_entry * 1e6:.2f} µs",
            reducers * chunks * costs.index_entry,
        ),
        "Starting tasks": (f"{tasks:,} × {costs.round_trip * 1e3:.2f} ms", tasks * costs.round_trip),
    }
    rows = [(name, f"{how} / {WORKERS}", f"{total / WORKERS:,.1f}") for name, (how, total) in shared.items()]
    rows.append(("**Each worker, in all**", "", f"**{sum(t for _, t in shared.values()) / WORKERS:,.0f}**"))
    master = f"{tasks:,} × {costs.master * 1e3:.2f} ms + {maps:,} × {costs.listed_run * 1e6:.2f} µs"
    rows += [
        ("The master, meanwhile", master, f"{tasks * costs.master + maps * costs.listed_run:,.1f}"),
        (
            "The Dask scheduler, meanwhile",
            f"{tasks:,} × {costs.scheduler * 1e3:.2f} ms",
            f"{tasks * costs.scheduler:,.1f}",
        ),
    ]
    print_table(["Part", "Arithmetic", "Seconds"], rows)
