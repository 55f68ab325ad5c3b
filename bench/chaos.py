"""Kills its own workers at random during real jobs, and compares each output with that of a clean run.

python bench/chaos.py [--jobs 100] [--seed 1]
"""

import argparse
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any

import psutil

import minimr

PARTITIONERS = ("auto", "hash", "greedy", "skd")
ROWS = 40_000
MOST_KILLS = 4


def words(line: str) -> Iterator[tuple[str, int]]:
    minimr.increment("lines")
    for word in line.split():
        yield word, 1


def by_first_word(line: str) -> Iterator[tuple[str, str]]:
    yield line.split()[0], line


def in_order_seen(word: str, lines: Sequence[str]) -> Iterator[tuple[str, int, str]]:
    minimr.increment("keys")
    yield from ((word, position, line) for position, line in enumerate(lines))


def scattered(line: str) -> Iterator[tuple[float, str]]:
    yield random.random(), line


def values_alone(_: float, lines: Sequence[str]) -> Iterator[str]:
    yield from lines


def by_region(row: dict[str, str]) -> Iterator[tuple[str, int]]:
    yield row["region"] or "none", int(row["amount"])


def make_jobs(folder: Path, rng: random.Random) -> dict[str, dict[str, Any]]:
    def skewed() -> int:
        return int(rng.paretovariate(0.4)) % 5000

    text, sales, shops = folder / "text.txt", folder / "sales.csv", folder / "shops.csv"
    text.write_text("".join(f"w{skewed()} w{skewed()} w{skewed()} n{row}\n" for row in range(ROWS)))
    sales.write_text("shop,amount\n" + "".join(f"{skewed()},{row}\n" for row in range(ROWS)))
    shops.write_text("shop,region\n" + "".join(f"{shop},r{shop % 50}\n" for shop in range(0, 6000, 3)))
    sides = {"left": {"path": sales, "key": "shop"}, "right": {"path": shops, "key": "shop"}}
    return {
        "word count": {"input": text, "map": words, "reduce": sum},
        "group": {"input": text, "map": by_first_word, "reduce": in_order_seen},
        "random keys": {"input": text, "map": scattered, "reduce": values_alone},
        "full join": {"join": sides | {"how": "full"}},
        "join, sum, order": {
            "steps": [
                {"join": sides | {"how": "left"}},
                {"map": by_region, "reduce": sum, "order_by": ["1 desc", "0"]},
            ]
        },
    }


@contextmanager
def killing(rng: random.Random, seconds: float, kills: list[int]) -> Iterator[None]:
    """Kills at random moments within about `seconds` of each other."""
    over = threading.Event()

    def kill() -> None:
        for _ in range(rng.randint(1, MOST_KILLS)):
            if over.wait(rng.uniform(0, seconds)):
                return
            # psutil makes sure that the number still belongs to the same child.
            with suppress(psutil.NoSuchProcess, IndexError):
                victim = rng.choice(psutil.Process().children())
                victim.kill()
                kills.append(victim.pid)

    thread = threading.Thread(target=kill)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def summary(result: minimr.Result, output: Path, ordered: bool) -> object:
    lines = [line for part in sorted(output.glob("part-*")) for line in part.read_text().splitlines()]
    return lines if ordered else sorted(lines), result.counters


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    kills: list[int] = []
    lost: Counter[str] = Counter()
    wrong = struck = 0
    with tempfile.TemporaryDirectory() as name, minimr.Engine(workers=3, retries=MOST_KILLS + 1) as engine:
        folder = Path(name)
        output, scratch = folder / "out", folder / "scratch"
        jobs = make_jobs(folder, rng)
        clean = {}
        for kind, partitioner in islice(cycle(product(jobs, PARTITIONERS)), arguments.jobs):
            job, ordered = minimr.Job(**jobs[kind], partitioner=partitioner), "order" in kind
            # JSON lines have no header, so the number of parts does not show in the lines.
            settings = {"output": {"path": output, "format": "jsonl"}, "overwrite": True, "scratch": scratch}
            if (kind, partitioner) not in clean:
                began = time.monotonic()
                result = engine.run(job, **settings)
                clean[kind, partitioner] = summary(result, output, ordered), time.monotonic() - began
            expected, seconds = clean[kind, partitioner]
            settings |= {"reducers": rng.choice((2, 3, 7)), "split_size": rng.choice((100_000, 400_000))}
            before = len(kills)
            with killing(rng, seconds / 2, kills):
                result = engine.run(job, **settings)
            struck += len(kills) > before
            lost.update(t["kind"] for s in result.record["steps"] for t in s["tasks"] if t["state"] == "lost")
            if summary(result, output, ordered) != expected or any(scratch.iterdir()):
                wrong += 1
                print(f"WRONG: {kind} under {partitioner} with {settings}")
    print(f"{arguments.jobs} jobs, {wrong} wrong; {len(kills)} kills in {struck} jobs")
    print(
        f"{lost.total()} attempts lost:", ", ".join(f"{count} {kind}" for kind, count in lost.most_common())
    )
    return 1 if wrong or psutil.Process().children() else 0


if __name__ == "__main__":
    sys.exit(main())
