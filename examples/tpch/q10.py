from collections.abc import Iterator
from datetime import date
from decimal import Decimal
from typing import Any


def in_quarter(order: dict[str, Any]) -> bool:
    return date(1993, 10, 1) <= order["o_orderdate"] < date(1994, 1, 1)


def returned(item: dict[str, Any]) -> bool:
    return item["l_returnflag"] == "R"


def loss(item: dict[str, Any]) -> Iterator[tuple[int, Decimal]]:
    yield item["o_custkey"], item["l_extendedprice"] * (1 - item["l_discount"])


def row(pair: tuple[int, Decimal]) -> Iterator[dict[str, Any]]:
    yield {"c_custkey": pair[0], "revenue": pair[1]}
