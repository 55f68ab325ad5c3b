"""The skewed TPC-H join on three isolated Dask workers, beside Dask Bag; and an estimate for 1 TB."""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

import data
from cluster_costs import Sample, measure_costs, print_costs, print_estimate
from cluster_hosts import Hosts, isolated_hosts
from measure import fingerprint, imbalance, print_table
from peers import dask_bag

import minimr

HOSTS = 3


def size_below(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.path.getsize(os.path.join(parent, name))
    return total


def watched_run(engine: minimr.Engine, job: minimr.Job, hosts: Hosts) -> tuple[Any, int]:
    """The run record, and the most that the hosts' scratch spaces held."""
    peak = 0
    with ThreadPoolExecutor() as pool:
        running = pool.submit(engine.run, job)
        while wait([running], 0.1).not_done:
            peak = max(peak, size_below(hosts.disks))
    return running.result().record, peak


def estimate(job: minimr.Job, tables: Path, hosts: Hosts) -> None:
    with minimr.Engine(cluster=hosts.address) as engine:
        record, shuffle_bytes = watched_run(engine, job, hosts)
        costs = measure_costs(engine, hosts)
    tasks = record["steps"][0]["tasks"]
    rows = sum(task["records_out"] for task in tasks if task["kind"] == "map")
    sample = Sample(size_below(tables), shuffle_bytes, rows, sum(task["cpu"] for task in tasks))
    print_costs(costs, sample)
    print_estimate(costs, sample)


def median_seconds(run: Callable[[], object], output: Path, expected: tuple[int, int], repeat: int) -> float:
    times = []
    for _ in range(repeat):
        shutil.rmtree(output)
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
        if (found := fingerprint(output)) != expected:
            raise SystemExit(f"The rows differ from the local run's: {found} against {expected}")
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=0.5)
    parser.add_argument("--reducers", type=int, default=12)
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--parts", nargs="*", choices=("bag", "costs"), default=("bag", "costs"))
    arguments = parser.parse_args()
    tables = data.tpch(arguments.scale, zipf=1.2)
    with tempfile.TemporaryDirectory() as folder, isolated_hosts(HOSTS, Path(folder)) as hosts:
        output = Path(folder) / "out"
        keys = data.join_job(tables) | {"reducers": arguments.reducers, "overwrite": True}
        job = minimr.Job(**keys, output=output)
        minimr.run(job)
        expected = fingerprint(output)
        records = []
        # As in a first job, this includes connecting and starting the worker processes.
        ours = median_seconds(
            lambda: records.append(minimr.run(job, cluster=hosts.address).record),
            output,
            expected,
            arguments.repeat,
        )
        fullest = max(imbalance(record["steps"][0]) for record in records)
        print(f"{expected[0]:,} rows, the same as the local run's, on {len(records[0]['workers'])} hosts")
        print(
            f"The fullest of {arguments.reducers} reducers, records in and out, over the mean: {fullest:.3f}"
        )
        rows = [("minimr", f"{ours:.1f}", "1.0")]
        if "bag" in arguments.parts:
            bag = median_seconds(lambda: dask_bag.join(tables, output), output, expected, arguments.repeat)
            rows.append(("Dask Bag", f"{bag:.1f}", f"{bag / ours:.1f}"))
            shutil.rmtree(output)
        print_table(["Engine", "Seconds", "Times minimr's"], rows)
        if "costs" in arguments.parts:
            estimate(job, tables, hosts)


if __name__ == "__main__":
    main()
