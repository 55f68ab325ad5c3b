"""Times the everyday jobs as whole processes on minimr and its peers, in turns, and checks that the outputs agree."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import cache
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean, median
from zlib import crc32

import data
from everyday.jobs import JOBS, JOBS_APART, JOINS, LIST_FUNCTIONS
from measure import add_kernels, checkout_of, kernels_setting, parts_of, print_table, timed

ENGINES = {"minimr": "on_minimr", "loop": "loop", "pool": "pool", "dask": "on_dask", "spark": "on_spark"}
VARIANTS = {"other": "on_minimr", "unwatched": "unwatched", "unmeasured": "unmeasured"}
ALL_JOBS = JOBS | JOBS_APART
CANNOT_RUN = {
    "pool": {"one large gzip", "distinct", "order_by", *JOINS, "Parquet batches"},
    "dask": {"order_by", *LIST_FUNCTIONS},  # A Bag cannot be sorted.
    "spark": {"Parquet batches", *LIST_FUNCTIONS},
}
HEADERS = {
    ",".join(data.SALES),
    ",".join([*data.SALES, "total"]),
    "\t".join(data.SELECTED),
    "url\thits\tbytes",
}


def folder_of(job: str, scale: float) -> Path:
    source = ALL_JOBS[job].source
    if source.endswith(".tbl"):
        return data.tpch(0.5 * scale, 1.2 if job == "skewed join" else None)
    if source == "common.log":
        return data.common_log(int(1_200_000 * scale))
    return (
        data.words(int(100_000_000 * scale))
        if source == "words.txt"
        else data.everyday(int(1_200_000 * scale))
    )


def fingerprint(job: str, output: Path) -> tuple[int, int]:
    """The number of records and a checksum of them, in which their order counts only for `order_by`."""
    files = parts_of(output)
    if ALL_JOBS[job].output == "parquet":
        import pyarrow.compute as compute
        import pyarrow.parquet

        table = pyarrow.parquet.read_table(files)
        shouted = compute.sum(compute.count_substring(table["shout"], "A")).as_py()
        return len(table), shouted + compute.sum(compute.round(compute.multiply(table["total"], 100))).as_py()
    count = total = 0
    for path in files:
        with open(path) as file:
            for line in file:
                line = repr(json.loads(line)) if ALL_JOBS[job].output == "jsonl" else line.rstrip("\n")
                if line not in HEADERS:
                    count += 1
                    total = crc32(line.encode(), total) if job == "order_by" else total + crc32(line.encode())
    return count, total


@cache
def start_up() -> float:
    """The master's CPU in a job of next to no records."""
    code = (
        "import minimr, sys, time; job = minimr.read(sys.argv[1]).group_by(len).count(); began = time.process_time(); "
        "job.write(sys.argv[2], workers=2); print(time.process_time() - began)"
    )
    with tempfile.TemporaryDirectory() as folder:
        return float(subprocess.check_output([sys.executable, "-c", code, __file__, f"{folder}/out"]))


def serial_share(output: Path) -> float:
    """The master's CPU, and the time when only one task ran, over all CPU. Start-up aside."""
    tasks = [
        task for step in json.loads(Path(f"{output}.run.json").read_text())["steps"] for task in step["tasks"]
    ]
    edges = sorted([(task["start"], 1) for task in tasks] + [(task["end"], -1) for task in tasks])
    alone, running = 0.0, 0
    for (moment, change), (following, _) in pairwise(edges):
        running += change
        alone += (following - moment) * (running == 1)
    master = max(json.loads((output.parent / "master.json").read_text()) - start_up(), 0)
    return (master + alone) / (master + sum(task["cpu"] for task in tasks))


def time_job(job: str, rounds: dict[str, int], arguments: argparse.Namespace) -> dict[str, list[float]]:
    times, answers = defaultdict(list), {}
    for turn in range(max(rounds.values())):
        for engine in (
            name for name in rounds if turn < rounds[name] and job not in CANNOT_RUN.get(name, ())
        ):
            output = Path(tempfile.mkdtemp(prefix="bench-")) / "out"
            module = f"everyday.{(ENGINES | VARIANTS)[engine]}"
            command = [sys.executable, "-m", module, job, folder_of(job, arguments.scale).resolve(), output]
            if engine in ("minimr", "unwatched", "unmeasured"):
                command.append(json.dumps(kernels_setting(arguments.kernels)))
            try:
                seconds = timed(command, arguments.against if engine == "other" else None)
                times[engine].append(seconds.wall)
                times[f"{engine} CPU"].append(seconds.cpu)
                if engine == "minimr" and job not in LIST_FUNCTIONS:
                    times["serial"].append(serial_share(output))
                if engine not in answers and len(rounds) > 1:
                    answers[engine] = fingerprint(job, output)
            finally:
                shutil.rmtree(output.parent)
        if len(set(answers.values())) > 1:
            raise SystemExit(f"The outputs of {job} differ: {answers}")
    print(
        job,
        {engine: [round(t, 3) for t in own] for engine, own in times.items()},
        file=sys.stderr,
        flush=True,
    )
    return times


def ratio(times: dict[str, list[float]], engine: str) -> float | None:
    """The median over the rounds, each of which ran both."""
    return median(own / ours for own, ours in zip(times[engine], times["minimr"])) if times[engine] else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=ALL_JOBS, default=list(JOBS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, help="beside minimr; `minimr` runs it alone")
    parser.add_argument("--rounds", type=int, default=3, help="of minimr, its variants and the loop")
    parser.add_argument("--peer-rounds", type=int, default=1, help="of the others")
    parser.add_argument("--scale", type=float, default=1, help="of the inputs")
    parser.add_argument("--against", type=checkout_of, help="another checkout of minimr, shown as `other`")
    parser.add_argument("--unwatched", action="store_true", help="also run without watching what tasks use")
    parser.add_argument("--unmeasured", action="store_true", help="also run without the profiler and counts")
    add_kernels(parser)
    arguments = parser.parse_args()
    variants = ["other"] * bool(arguments.against) + ["unwatched"] * arguments.unwatched
    variants += ["unmeasured"] * arguments.unmeasured
    engines = arguments.engines or ([] if variants else ENGINES)
    peers = [*variants, *(engine for engine in engines if engine != "minimr")]
    rounds = {
        name: arguments.rounds if name in ("minimr", "loop", *VARIANTS) else arguments.peer_rounds
        for name in ["minimr", *peers]
    }
    results = {job: time_job(job, rounds, arguments) for job in arguments.jobs}
    ratios = {peer: [ratio(times, peer) for times in results.values()] for peer in peers}
    rows = [
        [
            job,
            f"{median(times['minimr']):.2f} s",
            *(f"{own[n]:.2f}" if own[n] else "" for own in ratios.values()),
            f"{median(times['serial']):.1%}" if times["serial"] else "",
        ]
        for n, (job, times) in enumerate(results.items())
    ]
    means = (f"{geometric_mean(filter(None, own)):.3f}" if any(own) else "" for own in ratios.values())
    print_table(["Job", "minimr", *peers, "Serial share"], [*rows, ["Geometric mean", "", *means, ""]])


if __name__ == "__main__":
    main()
