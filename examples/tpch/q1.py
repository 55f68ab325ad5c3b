from collections.abc import Iterator
from datetime import date, timedelta
from decimal import ROUND_HALF_UP, Decimal
from typing import Any

LAST_DAY = date(1998, 12, 1) - timedelta(days=90)


def shipped(item: dict[str, Any]) -> bool:
    return item["l_shipdate"] <= LAST_DAY


def amounts(item: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """`reduce: sum` adds tuples position by position."""
    price, discount = item["l_extendedprice"], item["l_discount"]
    discounted = price * (1 - discount)
    key = item["l_returnflag"], item["l_linestatus"]
    yield key, (item["l_quantity"], price, discounted, discounted * (1 + item["l_tax"]), discount, 1)


def summary(totals: tuple[Any, Any]) -> Iterator[dict[str, Any]]:
    (flag, status), (quantity, price, discounted, charge, discount, count) = totals

    def mean(total: Decimal) -> Decimal:
        return (total / count).quantize(Decimal("0.01"), ROUND_HALF_UP)

    yield {
        "l_returnflag": flag,
        "l_linestatus": status,
        "sum_qty": quantity,
        "sum_base_price": price,
        "sum_disc_price": discounted,
        "sum_charge": charge,
        "avg_qty": mean(quantity),
        "avg_price": mean(price),
        "avg_disc": mean(discount),
        "count_order": count,
    }
