"""Does the report find a cause that has been planted in a random step of a random chain?

Each job is a generated module with one costly line. It runs without that cost and with it, and the difference is the
true cost. The headline must name the line's step, with its seconds to within 25%, and must give that line or none.
"""

import argparse
import importlib
import random
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from measure import print_table

import minimr
from minimr.report.verdict import Verdict

WORKERS = 2
WALL_SECONDS = 1.6  # Of the cause.
LEAST_RIGHT = 0.95
PLANTED = "  # Planted."
HEADER = """\
import asyncio, hashlib, heapq, os, time
import minimr


def prepare(size):
    global SIZE, SPAN
    SIZE, SPAN = size, range(size)
"""
# Statements whose time grows with SIZE. A range is searched item by item for a float, as a list would be.
COSTS = {
    "operator": ["found = 0.5 in SPAN", "found = 0.5 not in SPAN"],
    "library call": ["sum(SPAN)", "heapq.nsmallest(3, SPAN)", "hashlib.pbkdf2_hmac('md5', b'', b'', SIZE)"],
    "loop": ["for _ in SPAN: found = n + 1", "found = any(other < 0 for other in SPAN)"],
    "sleep": ["time.sleep(SIZE / 1e6)"],
}
CHEAP = ["text = str(n)", "half = n // 2", "size = len(repr(n))", "pair = divmod(n, 7)", "os.getcwd()"]


class Shape(NamedTuple):
    """A call that gives the numbers that it gets, so that every step of a chain has the same work."""

    call: str
    header: str  # Of its function, up to where `n` is a number.
    ending: str
    by_key: bool = False
    threads: int = 1


SHAPES = {
    "map": Shape(".map({f})", "def {f}(n):", "return n"),
    "filter": Shape(".filter({f})", "def {f}(n):", "return n >= 0"),
    "generator": Shape(".flat_map({f})", "def {f}(n):", "yield n"),
    "list": Shape(".flat_map({f})", "def {f}(n):", "return [n]"),
    "batches": Shape(".map_batches({f}, 250)", "def {f}(batch):\n    for n in batch:", "yield n"),
    "threads": Shape(".map({f}, threads=4)", "def {f}(n):", "return n", threads=4),
    "async": Shape(".map({f}, threads=4)", "async def {f}(n):", "return n", threads=4),
    "distinct": Shape(".distinct({f})", "def {f}(n):", "return n"),
    "order_by": Shape(".order_by({f})", "def {f}(n):", "return -n"),
    "reducer": Shape(".group_by(abs).reduce({f})", "def {f}(n, values):", "yield n", True),
    "combiner": Shape(
        ".flat_map(lambda n: [(n, 1), (n, 1)]).reduce_by_key(lambda n, values: [n], {f})",
        "def {f}(n, values):",
        "return sum(values)",
        True,
    ),
}
IDLE_CALLS = [".map(abs)", ".map(lambda n: n)", ".filter(lambda n: n >= 0)"]


class Plan(NamedTuple):
    source: str  # Of a module with `prepare(size)`, `cost(n)` and `chain()`.
    title: str
    step: int
    calls: int  # Of the planted line.
    overlap: int  # How many of those can be under way at once.
    sleeps: bool


def generated(rng: random.Random) -> Plan:
    cause = rng.choice([*COSTS, "key", "record"])
    kind = cause if cause in COSTS else rng.choice(list(COSTS))
    fitting = [
        name
        for name, shape in SHAPES.items()
        if cause in COSTS or (shape.by_key == (cause == "key") and name != "batches")
    ]
    slow = rng.choice(fitting)
    names = rng.choices([*SHAPES, "map", "filter", *IDLE_CALLS], k=rng.randint(1, 4))
    names.insert(position := rng.randint(0, len(names)), slow)
    # The engine's own time for a call on a thread, or for a key, must not outweigh the cause.
    most = (
        1000 if {"threads", "async"} & {*names} else 10_000 if {"reducer", "combiner"} & {*names} else 50_000
    )
    records = rng.choice([size for size in (1000, 10_000, 50_000) if size <= most])
    every = rng.choice(
        [n for n in (1, 1, 7, 100) if 100 <= records // n <= (5000 if kind == "sleep" else records)] or [100]
    )
    test = (
        f"n == {rng.randrange(records)}" if cause not in COSTS else f"n % {every} == 0" if every > 1 else ""
    )
    statement = rng.choice(COSTS[kind])
    source, chain = f"{HEADER}\n\ndef cost(n):\n    {statement}\n", f"minimr.records(range({records}))"
    for number, name in enumerate(names):
        if name in IDLE_CALLS:
            chain += name
            continue
        shape, body = SHAPES[name], rng.sample(CHEAP, rng.randint(0, 2))
        if number == position:
            line = statement.replace("time.", "await asyncio.") if name == "async" else statement
            body.insert(rng.randint(0, len(body)), (f"if {test}:\n    " if test else "") + line + PLANTED)
        indent = "    " * (1 + shape.header.count("\n"))
        lines = "".join(f"{indent}{line}\n" for text in [*body, shape.ending] for line in text.split("\n"))
        source += f"\n\n{shape.header.format(f=f'step{number}')}\n{lines}"
        chain += shape.call.format(f=f"step{number}")
    calls = len(range(0, records, every)) if cause in COSTS else 1
    # Only a call that lets go of the GIL gains from threads, and one that computes would need more cores.
    overlap = min(calls, WORKERS * (SHAPES[slow].threads if kind == "sleep" else 1))
    step = position + names[: position + 1].count("combiner")
    title = f"{cause if cause in COSTS else f'{cause} ({kind})'} in {slow}, {calls:,} of {records:,}"
    return Plan(
        f"{source}\n\ndef chain():\n    return {chain}\n", title, step, calls, overlap, kind == "sleep"
    )


def size_for(module: Any, seconds: float, sleeps: bool) -> int:
    """That which makes the planted line take about so long."""
    size = int(seconds * 1e6) if sleeps else 1000
    for aim in () if sleeps else (min(seconds, 1e-3), seconds):
        size = max(int(size * aim / _time_of(module, size)), 1)
    return size


def _time_of(module: Any, size: int) -> float:
    module.prepare(size)
    began, calls = time.thread_time(), 0
    while (taken := time.thread_time() - began) < 0.03:
        for _ in range(more := calls + 1):
            module.cost(1000)
        calls += more
    return taken / calls


def judged(plan: Plan, record: Any, true: float) -> tuple[str, list[bool]]:
    """The headline, and whether the step, the seconds and the line are right."""
    finding = Verdict(record).finding
    took = re.search(r"took ([\d.]+) (m?s)", finding.headline)
    claimed = float(took[1]) / (1000 if took[2] == "ms" else 1) if took else 0
    line = re.search(r"Line (\d+) of", finding.detail)
    is_line_right = not line or plan.source.splitlines()[int(line[1]) - 1].endswith(PLANTED)
    marks = [finding.step == plan.step, abs(claimed / true - 1) <= 0.25, is_line_right]
    return f"{finding.headline}{f' Line {line[1]}.' if line else ''}", marks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=40)
    parser.add_argument("--only", type=int, nargs="+", metavar="N", help="the numbers of the jobs to run")
    parser.add_argument("--show", action="store_true", help="also print each job's module")
    arguments = parser.parse_args()
    rows, all_marks = [], []
    with tempfile.TemporaryDirectory() as folder, minimr.Engine(workers=WORKERS) as engine:
        sys.path.insert(0, folder)
        engine.run(minimr.records(range(100)).map(abs, threads=2).distinct().order_by(abs))
        for number in arguments.only or range(1, arguments.jobs + 1):
            plan = generated(random.Random(f"{arguments.seed} {number}"))
            if arguments.show:
                print(plan.source)
            Path(folder, f"planted_{number}.py").write_text(plan.source)
            importlib.invalidate_caches()
            module = importlib.import_module(f"planted_{number}")
            size = size_for(module, WALL_SECONDS * plan.overlap / plan.calls, plan.sleeps)
            module.prepare(1)
            without = engine.run(module.chain()).record
            module.prepare(size)
            record = engine.run(module.chain()).record
            headline, marks = judged(plan, record, true := record["seconds"] - without["seconds"])
            all_marks.append(marks)
            rows.append(
                [str(number), plan.title, headline, f"{true:.2f} s", *("yes" if ok else "NO" for ok in marks)]
            )
            print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    print_table(["Job", "The cause", "The headline", "Its cost", "Step", "Seconds", "Line"], rows)
    steps, seconds, lines = map(sum, zip(*all_marks))
    right = sum(map(all, all_marks))
    print(
        f"\nOf {len(rows)}: {steps} steps, {seconds} times and {lines} lines are right; all three in {right}."
    )
    raise SystemExit(right < LEAST_RIGHT * len(rows))


if __name__ == "__main__":
    main()
