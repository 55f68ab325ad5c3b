"""The functions that every Python engine is given."""

import statistics
from collections.abc import Iterable, Iterator


def words(line: str) -> Iterator[tuple[str, int]]:
    for word in line.split():
        yield word, 1


def price_by_part(line: str) -> Iterator[tuple[str, float]]:
    fields = line.split("|")
    yield fields[1], float(fields[5])


def median_price(part: str, prices: Iterable[float]) -> Iterator[tuple[str, float]]:
    yield part, statistics.median(prices)


def order(line: str) -> tuple[str, tuple[str, str]]:
    fields = line.split("|")
    return fields[0], (fields[1], fields[4])


def item(line: str) -> tuple[str, tuple[str, str]]:
    fields = line.split("|")
    return fields[0], (fields[1], fields[5])


def pair_line(pair: tuple[str, object]) -> str:
    return f"{pair[0]}\t{pair[1]}"
