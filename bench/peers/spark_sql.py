"""Spark's DataFrames, which run no Python for each row."""

from pathlib import Path

from data import LINEITEM, ORDERS, SELECTED

from peers import main
from peers.spark import session


def join(folder: Path, output: Path) -> None:
    spark = session()
    orders, items = (
        spark.read.csv(str(folder / name), schema=", ".join(f"{c} string" for c in columns), sep="|")
        for name, columns in (("orders.tbl", ORDERS), ("lineitem.tbl", LINEITEM))
    )
    orders.join(items, orders.o_orderkey == items.l_orderkey).select(SELECTED).write.csv(
        str(output), sep="\t"
    )


if __name__ == "__main__":
    main(join)
