from collections.abc import Iterator
from typing import Any


def late_in_transit(item: dict[str, Any]) -> bool:
    return (
        item["l_shipmode"] in ("MAIL", "SHIP")
        and item["l_shipdate"] < item["l_commitdate"] < item["l_receiptdate"]
        and item["l_receiptdate"].year == 1994
    )


def urgency(item: dict[str, Any]) -> Iterator[tuple[str, tuple[int, int]]]:
    urgent = item["o_orderpriority"] in ("1-URGENT", "2-HIGH")
    yield item["l_shipmode"], (1, 0) if urgent else (0, 1)
