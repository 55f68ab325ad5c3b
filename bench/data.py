"""The benchmarks' input: seeded, made on first use, and kept in bench/.cache."""

import random
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

CACHE = Path(__file__).parent / ".cache"
ORDERS = [
    "o_orderkey", "o_custkey", "o_orderstatus", "o_totalprice", "o_orderdate", "o_orderpriority", "o_clerk",
    "o_shippriority", "o_comment",
]  # fmt: skip
LINEITEM = [
    "l_orderkey", "l_partkey", "l_suppkey", "l_linenumber", "l_quantity", "l_extendedprice", "l_discount",
    "l_tax", "l_returnflag", "l_linestatus", "l_shipdate", "l_commitdate", "l_receiptdate", "l_shipinstruct",
    "l_shipmode", "l_comment",
]  # fmt: skip
SELECTED = ["o_orderkey", "o_custkey", "o_orderdate", "l_partkey", "l_extendedprice"]


def cached(name: str, make: Callable[[Path], None]) -> Path:
    """A folder that `make` fills once. An interrupted attempt is never mistaken for it."""
    folder = CACHE / name
    if not folder.exists():
        unfinished = CACHE / f"{name}.unfinished"
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        make(unfinished)
        unfinished.rename(folder)
    return folder


def zipf_draws(items: Sequence[T], exponent: float, seed: int = 1) -> Iterator[T]:
    """Endless draws. The items are ranked at random, so that the frequent ones are not neighbours."""
    rng = random.Random(seed)
    ranked = rng.sample(items, len(items))
    weights = list(accumulate(rank**-exponent for rank in range(1, len(ranked) + 1)))
    while True:
        yield from rng.choices(ranked, cum_weights=weights, k=100_000)


def tpch(scale: float, zipf: float | None = None) -> Path:
    """A folder with orders.tbl and lineitem.tbl. With `zipf`, lineitem's order keys are drawn anew."""

    def generate(folder: Path) -> None:
        program = Path(sys.executable).with_name("tpchgen-cli")
        options = ["--scale-factor", str(scale), "--tables", "orders,lineitem", "--output-dir", str(folder)]
        subprocess.run([program, *options], check=True, capture_output=True)

    def redraw(folder: Path) -> None:
        (folder / "orders.tbl").hardlink_to(real / "orders.tbl")
        with open(real / "orders.tbl") as orders:
            keys = zipf_draws([line.partition("|")[0] for line in orders], zipf or 0)
        with open(real / "lineitem.tbl") as items, open(folder / "lineitem.tbl", "w") as skewed:
            skewed.writelines(key + line[line.index("|") :] for line, key in zip(items, keys))

    real = cached(f"tpch-{scale:g}", generate)
    return real if zipf is None else cached(f"tpch-{scale:g}-zipf-{zipf:g}", redraw)


def join_job(folder: Path) -> dict[str, Any]:
    """The keys of a job that joins orders with lineitem."""
    return {
        "join": {
            "left": {"path": str(folder / "orders.tbl"), "columns": ORDERS, "key": "o_orderkey"},
            "right": {"path": str(folder / "lineitem.tbl"), "columns": LINEITEM, "key": "l_orderkey"},
            "select": SELECTED,
        }
    }


def words(size: int) -> Path:
    """A folder with words.txt: lines of twelve words, drawn by Zipf's law from 200,000."""

    def generate(folder: Path) -> None:
        rng = random.Random(1)
        letters = "abcdefghijklmnopqrstuvwxyz"
        vocabulary = sorted({"".join(rng.choices(letters, k=rng.randint(4, 9))) for _ in range(200_000)})
        written = 0
        with open(folder / "words.txt", "w") as file:
            for line in zip(*[zipf_draws(vocabulary, 1.0)] * 12):
                written += file.write(" ".join(line) + "\n")
                if written >= size:
                    break

    return cached(f"words-{size}", generate)
