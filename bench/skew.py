"""The SKD paper's experiment, with `auto` beside its three partitioners. Takeovers are off: this measures plans."""

import argparse
import csv
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable
from itertools import islice, product
from pathlib import Path
from typing import Any

import data
from measure import imbalance, print_table, reducer_loads

import minimr
from minimr.util.units import format_size

PARTITIONERS = ("hash", "greedy", "skd", "auto")
KEYS = 150_000
ROWS = 1_500_000


class Bench:
    def __init__(self, engine: minimr.Engine, folder: Path) -> None:
        self._engine = engine
        self._folder = folder

    def write(self, orders: Iterable[object], items: Iterable[object]) -> None:
        for name, keys in (("orders", orders), ("items", items)):
            with open(self._folder / f"{name}.tbl", "w") as file:
                file.writelines(f"{key}|{number}|\n" for number, key in enumerate(keys))

    def join(self, partitioner: str, reducers: int, how: str = "inner") -> dict[str, Any]:
        left, right = (
            {"path": self._folder / f"{name}.tbl", "columns": ["key", name], "key": "key"}
            for name in ("orders", "items")
        )
        return self.run({"join": {"left": left, "right": right, "how": how}}, partitioner, reducers)

    def run(self, keys: dict[str, Any], partitioner: str, reducers: int) -> dict[str, Any]:
        job = minimr.Job(name=partitioner, **keys)
        result = self._engine.run(
            job, partitioner=partitioner, reducers=reducers, output=self.output(partitioner)
        )
        return dict(result.record["steps"][0])

    def output(self, partitioner: str) -> Path:
        return self._folder / partitioner

    def imbalances(self, reducers: int, how: str = "inner") -> list[str]:
        return [f"{imbalance(self.join(name, reducers, how)):.3f}" for name in PARTITIONERS]


def zipf_items(exponent: float) -> list[int]:
    return list(islice(data.zipf_draws(range(KEYS), exponent), ROWS))


def sweep(bench: Bench) -> None:
    def rows() -> Iterable[list[object]]:
        for exponent, layout in product((0, 0.5, 0.8, 1.0, 1.2, 1.5), ("scattered", "in one stretch")):
            items = zipf_items(exponent)
            bench.write(range(KEYS), items if layout == "scattered" else sorted(items))
            yield [exponent, layout, *bench.imbalances(8), *bench.imbalances(64)]

    print_table(["Zipf", "Hot rows", *(f"{name}, {n}" for n in (8, 64) for name in PARTITIONERS)], rows())


def hard_cases(bench: Bench) -> None:
    usual = list(islice(data.zipf_draws(range(KEYS), 0), 600_000))
    cases = {
        "60% null keys, full join": (
            range(KEYS),
            [key if n % 5 < 2 else "" for n, key in enumerate(usual)],
            "full",
        ),
        "Half the rows on one key, at the file's end": (
            range(KEYS),
            usual[:300_000] + [7] * 300_000,
            "inner",
        ),
        "One key 1,000 by 1,000": ([7] * 1000, [7] * 1000, "inner"),
        "The same among 150,000 others": ([*range(KEYS), *[7] * 999], [*range(KEYS), *[7] * 999], "inner"),
    }
    rows = []
    for name, (orders, items, how) in cases.items():
        bench.write(orders, items)
        rows.append([name, *bench.imbalances(16, how)])
    print_table(["On 16 reducers", *PARTITIONERS], rows)


def print_reducers(steps: dict[str, dict[str, Any]]) -> None:
    """The paper's Figure 1 as a table."""
    rows = [
        [name, label, *(f"{load / 1000:,.0f}" for load in reducer_loads(step, measure))]
        for label, measure in (("keys", "keys"), ("records in", "records_in"))
        for name, step in steps.items()
    ]
    print_table(["Partitioner", "Thousands of", *map(str, range(8))], rows)


def tpch(bench: Bench, scale: float) -> None:
    """The paper's own job: orders joined with lineitem on 8 reducers, as generated and with the keys drawn anew."""
    runs = {
        zipf: {name: bench.run(data.join_job(data.tpch(scale, zipf)), name, 8) for name in PARTITIONERS}
        for zipf in (None, 0.8, 1.0, 1.2)
    }
    rows = [
        [f"Zipf {zipf}" if zipf else "As generated", *(f"{imbalance(step):.3f}" for step in steps.values())]
        for zipf, steps in runs.items()
    ]
    rows.append(["Size of the plan", *(format_size(step["plan_bytes"]) for step in runs[1.2].values())])
    print_table(["lineitem's order keys", *PARTITIONERS], rows)
    print_reducers(runs[0.8])


def quadratic(engine: minimr.Engine, ratings: Path, output: Path) -> None:
    """A reducer whose work is the square of its values, as when it looks at all pairs."""

    def squared(key: object, records: int) -> int:
        return records**2

    def modelled(column: str, partitioner: Any) -> str:
        job = minimr.Job(
            input=ratings,
            map=lambda row: [(row[column], None)],
            reduce=lambda key, values: [squared(key, len(values))],
        )
        engine.run(job, partitioner=partitioner, reducers=16, output=output)
        work = [sum(map(int, part.read_text().split())) for part in output.glob("part-*")]
        return f"{16 * max(work) / sum(work):.3f}"

    rows = []
    for column in ("userId", "movieId"):
        with open(ratings, newline="") as file:
            work = [count**2 for count in Counter(row[column] for row in csv.DictReader(file)).values()]
        tried = (modelled(column, own) for own in ("hash", "auto", {"name": "auto", "cost": squared}))
        rows.append([f"`{column}`", *tried, f"{max(16 * max(work) / sum(work), 1):.3f}"])
    print_table(["Key", "hash", "auto", "auto with `cost`", "Floor"], rows)


def by_reducer(bench: Bench, picture: Path | None) -> None:
    """The paper's Figure 1, and its Figure 2 as a picture."""
    bench.write(range(KEYS), zipf_items(1.2))
    if picture:  # Or the first timeline alone would have the workers' start in it.
        bench.join("hash", 8)
    print_reducers({name: bench.join(name, 8) for name in PARTITIONERS})
    if picture:
        report = [sys.executable, "-m", "minimr", "report", "--format", "svg", "-o", picture]
        subprocess.run([*report, *map(bench.output, PARTITIONERS)], check=True)


def plan_sizes(bench: Bench) -> None:
    rows = []
    for keys in (15_000, 150_000, 1_500_000):
        bench.write(range(keys), range(keys))
        rows.append([f"{keys:,}", *(format_size(bench.join(name, 8)["plan_bytes"]) for name in PARTITIONERS)])
    print_table(["Keys", *PARTITIONERS], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ("tpch", "reducers", "plans", "hard", "sweep")
    parser.add_argument("--parts", nargs="*", choices=parts, default=list(parts))
    parser.add_argument("--scale", type=float, default=0.1, help="of TPC-H (default: 0.1)")
    parser.add_argument("--ratings", type=Path, help="MovieLens's ratings.csv, for the quadratic reducer")
    parser.add_argument("--picture", type=Path, help="where to draw the four timelines, as SVG")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, minimr.Engine(takeover=False, overwrite=True) as engine:
        bench = Bench(engine, Path(folder))
        if arguments.ratings:
            quadratic(engine, arguments.ratings, bench.output("quadratic"))
        if "tpch" in arguments.parts:
            tpch(bench, arguments.scale)
        if "reducers" in arguments.parts:
            by_reducer(bench, arguments.picture)
        for name, part in (("plans", plan_sizes), ("hard", hard_cases), ("sweep", sweep)):
            if name in arguments.parts:
                part(bench)


if __name__ == "__main__":
    main()
