"""DuckDB: what native code makes of the same work."""

from pathlib import Path

import duckdb
from data import LINEITEM, ORDERS, SELECTED

from peers import WORKERS, main


def _read(path: Path, names: list[str]) -> duckdb.DuckDBPyRelation:
    duckdb.execute(f"SET threads = {WORKERS}")
    return duckdb.read_csv(str(path), sep="|", header=False, names=names, all_varchar=True)


def _write(query: str, output: Path) -> None:
    duckdb.sql(query).write_csv(str(output), sep="\t", header=False)


def count(folder: Path, output: Path) -> None:
    _read(folder / "words.txt", ["line"]).create_view("lines")
    _write("SELECT w, count(*) FROM (SELECT unnest(string_split(line, ' ')) w FROM lines) GROUP BY w", output)


def median(folder: Path, output: Path) -> None:
    _read(folder / "lineitem.tbl", LINEITEM).create_view("items")
    _write("SELECT l_partkey, median(l_extendedprice::DOUBLE) FROM items GROUP BY l_partkey", output)


def join(folder: Path, output: Path) -> None:
    _read(folder / "orders.tbl", ORDERS).create_view("orders")
    _read(folder / "lineitem.tbl", LINEITEM).create_view("items")
    _write(f"SELECT {', '.join(SELECTED)} FROM orders JOIN items ON o_orderkey = l_orderkey", output)


if __name__ == "__main__":
    main(count, median, join)
