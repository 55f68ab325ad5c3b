from collections.abc import Iterator
from datetime import date
from typing import Any

DAY = date(1995, 3, 15)


def in_segment(customer: dict[str, Any]) -> bool:
    return customer["c_mktsegment"] == "BUILDING"


def ordered_before(order: dict[str, Any]) -> bool:
    return order["o_orderdate"] < DAY


def shipped_after(item: dict[str, Any]) -> bool:
    return item["l_shipdate"] > DAY


def revenue(item: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    order = item["o_orderkey"], item["o_orderdate"], item["o_shippriority"]
    yield order, item["l_extendedprice"] * (1 - item["l_discount"])


def row(pair: tuple[Any, Any]) -> Iterator[dict[str, Any]]:
    (key, day, priority), total = pair
    yield {"l_orderkey": key, "revenue": total, "o_orderdate": day, "o_shippriority": priority}
