"""PySpark's RDD interface."""

from operator import add
from pathlib import Path

from peers import main
from peers.functions import item, median_price, order, pair_line, price_by_part, words
from peers.spark import session


def count(folder: Path, output: Path) -> None:
    lines = session().sparkContext.textFile(str(folder / "words.txt"))
    lines.flatMap(words).reduceByKey(add).map(pair_line).saveAsTextFile(str(output))


def median(folder: Path, output: Path) -> None:
    groups = session().sparkContext.textFile(str(folder / "lineitem.tbl")).flatMap(price_by_part).groupByKey()
    groups.flatMap(lambda group: median_price(*group)).map(pair_line).saveAsTextFile(str(output))


def join(folder: Path, output: Path) -> None:
    context = session().sparkContext
    orders = context.textFile(str(folder / "orders.tbl")).map(order)
    items = context.textFile(str(folder / "lineitem.tbl")).map(item)
    lines = orders.join(items).map(lambda row: "\t".join((row[0], *row[1][0], *row[1][1])))
    lines.saveAsTextFile(str(output))


if __name__ == "__main__":
    main(count, median, join)
