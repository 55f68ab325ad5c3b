from collections.abc import Iterator
from datetime import date
from typing import Any


def in_quarter(order: dict[str, Any]) -> bool:
    return date(1993, 7, 1) <= order["o_orderdate"] < date(1993, 10, 1)


def late(item: dict[str, Any]) -> bool:
    return item["l_commitdate"] < item["l_receiptdate"]


def priority(order: dict[str, Any]) -> Iterator[tuple[str, int]]:
    yield order["o_orderpriority"], 1
