"""The key groups of a histogram: ranges between given edges, or between edges found in the sample."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from decimal import Decimal
from itertools import accumulate, pairwise
from numbers import Real
from typing import NamedTuple

from minimr.errors import InvalidJob, JobFailed, brief
from minimr.keys import Key, Rank, rank

_NUMBER = re.compile(r"\s*[-+]?(?:(\d{1,100})|(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)\s*", re.ASCII)
_MOST_POINTS = 200_000  # Keys that stand for the whole sample while edges are chosen.


def as_number(key: Key) -> Key:
    """Text that spells a number as that number, so that "9" comes before "10". Anything else as it is."""
    if isinstance(key, str) and (match := _NUMBER.fullmatch(key)):
        return int(key) if match[1] else float(key)
    return float(key) if isinstance(key, Decimal) else key


def _as_text(key: Key) -> str:
    return key.isoformat() if isinstance(key, date) else str(key)


class Bins:
    """Each edge starts a group. Lower keys, and empty ones, form a group before those."""

    def __init__(self, edges: Sequence[Key]) -> None:
        if not edges or not all(
            isinstance(e, (str, Real, Decimal, date)) and e != "" and e == e for e in edges
        ):
            raise InvalidJob(f"`bins` are numbers, dates or texts, such as 1,2,3,4, not {brief(edges)}.")
        self._numeric = all(isinstance(as_number(edge), Real) for edge in edges)
        self._edges = list(map(as_number if self._numeric else _as_text, edges))
        if any(low >= high for low, high in pairwise(self._edges)):
            raise InvalidJob(f"`bins` must ascend, and {brief(self._edges)} do not.")

    def group_of(self, key: Key) -> int:
        if key is None or (isinstance(key, str) and not key.strip()):
            return 0
        value = as_number(key) if self._numeric else _as_text(key)
        if self._numeric and not isinstance(value, Real):
            raise JobFailed(
                f"The `bins` are numbers, but the key {brief(key)} is not. "
                "If it means that there is no value, list it under `missing`."
            )
        return bisect_right(self._edges, value)

    @property
    def labels(self) -> list[str]:
        return [f"< {self._edges[0]}", *(f">= {edge}" for edge in self._edges)]


class Tally(NamedTuple):
    """One block's sample: its distinct keys in order, and how many records come before each, and in all."""

    keys: list[Key]
    before: list[int]

    @classmethod
    def of(cls, counts: dict[Key, int]) -> "Tally":
        keys = sorted(counts, key=rank)
        return cls(keys, [0, *accumulate(map(counts.__getitem__, keys))])

    def histogram(self, edges: Sequence[Rank]) -> list[int]:
        cuts = [0, *(bisect_left(self.keys, edge, key=rank) for edge in edges), len(self.keys)]
        return [self.before[high] - self.before[low] for low, high in pairwise(cuts)]

    def points(self, most: int) -> Iterator[tuple[Key, float]]:
        """Up to `most` keys, with weights, that are spread as all are."""
        if len(self.keys) <= most:
            return zip(self.keys, (high - low for low, high in pairwise(self.before)))
        step = self.before[-1] / most
        return ((self.keys[bisect_right(self.before, (n + 0.5) * step) - 1], step) for n in range(most))


def even_starts(tallies: Iterable[Tally], blocks: int, groups: int) -> list[Key]:
    """The lowest key of each of up to `groups` ranges that hold about equally many records."""
    weights: dict[Rank, float] = {}
    keys: dict[Rank, Key] = {}
    for tally in tallies:
        for key, weight in tally.points(max(_MOST_POINTS // blocks, 2 * groups)):
            ranked = rank(key)
            keys.setdefault(ranked, key)
            weights[ranked] = weights.get(ranked, 0) + weight
    starts: list[Key] = []
    left, load, share = sum(weights.values()), 0.0, 0.0
    for position, (ranked, weight) in enumerate(sorted(weights.items())):
        unopened = groups - len(starts)
        if unopened and (load + weight / 2 > share or len(weights) - position <= unopened):
            starts.append(keys[ranked])
            load, share = 0.0, left / unopened
        load += weight
        left -= weight
    return starts
