from collections.abc import Iterator
from typing import Any


def ordinary(order: dict[str, Any]) -> bool:
    return "requests" not in order["o_comment"].partition("special")[2]


def orders(row: dict[str, Any]) -> Iterator[tuple[str, int]]:
    yield row["c_custkey"], 0 if row["o_orderkey"] is None else 1


def customers(pair: tuple[str, int]) -> Iterator[tuple[int, int]]:
    yield pair[1], 1
