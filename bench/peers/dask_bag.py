"""Dask Bag, on whichever scheduler is current."""

from operator import add, itemgetter
from pathlib import Path

import dask
import dask.bag

from peers import WORKERS, main
from peers.functions import item, median_price, order, pair_line, price_by_part, words

_first = itemgetter(0)


def _lines(path: Path) -> dask.bag.Bag:
    return dask.bag.read_text(str(path), blocksize="32MiB")


def count(folder: Path, output: Path) -> None:
    pairs = _lines(folder / "words.txt").map(words).flatten()
    totals = pairs.foldby(_first, lambda total, pair: total + pair[1], 0, add, 0)
    totals.map(pair_line).to_textfiles(str(output / "*.txt"))


def median(folder: Path, output: Path) -> None:
    groups = _lines(folder / "lineitem.tbl").map(price_by_part).flatten().groupby(_first)
    medians = groups.map(lambda group: list(median_price(group[0], [price for _, price in group[1]])))
    medians.flatten().map(pair_line).to_textfiles(str(output / "*.txt"))


def join(folder: Path, output: Path) -> None:
    """`Bag.join` takes no bag of several partitions, so the small side is gathered into one."""
    orders = _lines(folder / "orders.tbl").map(order).repartition(npartitions=1)
    joined = _lines(folder / "lineitem.tbl").map(item).join(orders, _first)
    lines = joined.map(lambda pair: "\t".join((pair[0][0], *pair[0][1], *pair[1][1])))
    lines.to_textfiles(str(output / "*.txt"))


if __name__ == "__main__":
    with dask.config.set(scheduler="processes", num_workers=WORKERS):
        main(count, median, join)
