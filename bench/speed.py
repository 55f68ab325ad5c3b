"""Times four jobs as whole processes in minimr and its peers, in alternating runs, and checks that they agree."""

import argparse
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import data
from measure import BENCH, fingerprint, minimr_command, print_table, seconds_of
from peers import WORKERS

# A repartition join is what minimr runs when a partitioner is named; by default it may copy orders instead.
SHUFFLES = ("auto", "hash", "skd", "greedy")
ENGINES = ("minimr", "plain", "spark_rdd", "dask_bag", "duck", "mrjob", "spark_sql", *SHUFFLES)
JOBS = ("count", "median", "join", "skewed-join")


class Task(NamedTuple):
    kind: str
    folder: Path
    keys: dict[str, Any]


def task_of(job: str, scale: float) -> Task:
    if job == "count":
        folder = data.words(int(200_000_000 * scale))
        return Task(
            job, folder, {"input": str(folder / "words.txt"), "map": "peers.functions:words", "reduce": "sum"}
        )
    folder = data.tpch(scale, 1.2 if job == "skewed-join" else None)
    if job == "median":
        source = {"path": str(folder / "lineitem.tbl"), "format": "text"}
        functions = {"map": "peers.functions:price_by_part", "reduce": "peers.functions:median_price"}
        return Task(job, folder, {"input": source, **functions})
    return Task("join", folder, data.join_job(folder))


def command_of(engine: str, task: Task, output: Path) -> list[str] | None:
    if engine in ("spark_sql", *SHUFFLES) and task.kind != "join":
        return None
    if engine in ("minimr", *SHUFFLES):
        choice = [] if engine == "minimr" else ["--partitioner", engine]
        return minimr_command(
            task.keys, output.parent, "--workers", str(WORKERS), "--output", str(output), *choice
        )
    if engine != "mrjob":
        return [sys.executable, "-m", f"peers.{engine}", task.kind, str(task.folder), str(output)]
    options = [
        "--runner",
        "local",
        "--num-cores",
        str(WORKERS),
        "--no-bootstrap-mrjob",
        "--python-bin",
        sys.executable,
    ]
    script = [sys.executable, str(BENCH / "peers" / "mrjob_count.py")]
    return (
        [*script, *options, "--output-dir", str(output), str(task.folder / "words.txt")]
        if task.kind == "count"
        else None
    )


def time_job(job: str, engines: list[str], rounds: int, scale: float) -> dict[str, list[float]]:
    task = task_of(job, scale)
    times = defaultdict(list)
    answers = {}
    for _ in range(rounds):
        for engine in engines:
            folder = Path(tempfile.mkdtemp(prefix="bench-"))
            try:
                if command := command_of(engine, task, folder / "out"):
                    times[engine].append(seconds_of(command))
                    print(f"{job}, {engine}: {times[engine][-1]:.2f} s", file=sys.stderr)
                    if engine not in answers:
                        answers[engine] = fingerprint(folder / "out", 3 if job == "median" else None)
            finally:
                shutil.rmtree(folder)
        if len(set(answers.values())) > 1:
            raise SystemExit(f"The outputs of {job} differ: {answers}")
    print(f"{job}: all {len(answers)} outputs agree, with {answers[engines[0]][0]:,} rows", file=sys.stderr)
    return times


def cell(times: list[float], ours: list[float]) -> str:
    """The ratio is the median over the rounds, each of which ran both."""
    if not times:
        return ""
    return f"{median(times):.2f} s" + (
        f" ({median(t / o for t, o in zip(times, ours)):.2f}×)" if times is not ours else ""
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=0.5, help="of TPC-H; 0.5 also means 100 MB of words")
    arguments = parser.parse_args()
    engines = list(dict.fromkeys(["minimr", *arguments.engines]))
    results = [time_job(job, engines, arguments.rounds, arguments.scale) for job in arguments.jobs]
    rows = [[engine, *(cell(times[engine], times["minimr"]) for times in results)] for engine in engines]
    print_table(["Engine", *arguments.jobs], rows)


if __name__ == "__main__":
    main()
