"""Lowering the deviation by exchanging blocks between two nodes at a time.

A block is given as its histogram less the mean one. A node's excess is the sum of its blocks, and the
deviation is the sum of the excesses' lengths. Effort is counted in comparisons, not seconds, so that a
seed gives the same placement on every machine.
"""

from collections.abc import Iterable, Sequence
from itertools import combinations, repeat
from math import dist, hypot
from operator import add, mul, sub
from random import Random
from typing import NamedTuple

from minimr_plugins.placement.exhaustive import Vector

_MOST_CANDIDATES = 64  # Of a node's blocks, in one search for an exchange.
_OVERHEAD = 12  # What preparing one block's comparisons costs, in comparisons.


class Exchange(NamedTuple):
    gain: float
    one: int  # A node, and the position of a block on it.
    one_at: int
    other: int
    other_at: int


def spread(blocks: Sequence[Vector], capacities: Sequence[int]) -> list[list[int]]:
    """A good start: the most unusual block first, each to the node whose excess it cancels best."""
    held: list[list[int]] = [[] for _ in capacities]
    excess = {node: (0.0,) * len(blocks[0]) for node, capacity in enumerate(capacities) if capacity}
    for number in sorted(range(len(blocks)), key=lambda number: -hypot(*blocks[number])):
        block = blocks[number]
        _, _, node = min((sum(map(mul, own, block)), len(held[node]), node) for node, own in excess.items())
        held[node].append(number)
        excess[node] = tuple(map(add, excess[node], block))
        if len(held[node]) == capacities[node]:
            del excess[node]
    return held


class Search:
    def __init__(self, blocks: Sequence[Vector], held: Iterable[Iterable[int]], rng: Random) -> None:
        self.held = [list(members) for members in held]
        self.effort = 0
        self._blocks = blocks
        self._rng = rng
        self._nodes = [node for node, members in enumerate(self.held) if members]
        self._excess = {node: self._sum(node) for node in self._nodes}
        # The best exchange of each two nodes, until either changes.
        self._known: dict[int, dict[int, Exchange]] = {node: {} for node in self._nodes}

    @property
    def deviation(self) -> float:
        return sum(hypot(*excess) for excess in self._excess.values())

    def descend(self, least_gain: float, most_effort: int) -> None:
        """Makes any exchange that helps, until none does. Quick, but moves many blocks."""
        helped = True
        while helped:
            helped = False
            for one, other in combinations(self._worst_first(), 2):
                if self.effort > most_effort:
                    return
                exchange = self._best_between(one, other)
                if exchange.gain > least_gain:
                    self._make(exchange)
                    helped = True

    def descend_steeply(self, least_gain: float) -> None:
        """Always makes the best exchange of the worst node that has one, and so moves few blocks."""
        while len(self._nodes) > 1:
            offers = (
                max(self._best_between(one, other) for other in self._nodes if other != one)
                for one in self._worst_first()
            )
            exchange = next((offer for offer in offers if offer.gain > least_gain), None)
            if exchange is None:
                return
            self._make(exchange)

    def shake(self, exchanges: int) -> None:
        """Makes random exchanges, to leave a placement that no single one improves."""
        for _ in range(exchanges):
            one, other = self._rng.sample(self._nodes, 2)
            one_at, other_at = (self._rng.randrange(len(self.held[node])) for node in (one, other))
            self._make(Exchange(0, one, one_at, other, other_at))

    def _worst_first(self) -> list[int]:
        return sorted(self._nodes, key=lambda node: -hypot(*self._excess[node]))

    def _sum(self, node: int) -> Vector:
        return tuple(map(sum, zip(*map(self._blocks.__getitem__, self.held[node]))))

    def _candidates(self, node: int) -> tuple[Sequence[int], list[Vector]]:
        members = self.held[node]
        positions: Sequence[int] = range(len(members))
        if len(members) > _MOST_CANDIDATES:
            positions = self._rng.sample(positions, _MOST_CANDIDATES)
        return positions, [self._blocks[members[at]] for at in positions]

    def _best_between(self, one: int, other: int) -> Exchange:
        if other in self._known[one]:
            return self._known[one][other]
        ours, theirs = self._excess[one], self._excess[other]
        (one_ats, given), (other_ats, taken) = self._candidates(one), self._candidates(other)
        options = []
        for at, block in zip(one_ats, given):
            # Written as distances to the block taken, so that the loop over those runs in C.
            ours_after = map(dist, repeat(tuple(map(sub, block, ours))), taken)
            theirs_after = map(dist, repeat(tuple(map(add, block, theirs))), taken)
            after = list(map(add, ours_after, theirs_after))
            lowest = min(after)
            options.append((lowest, at, other_ats[after.index(lowest)]))
        self.effort += (len(given) + 2) * (len(taken) + _OVERHEAD)
        lowest, one_at, other_at = min(options)
        exchange = Exchange(hypot(*ours) + hypot(*theirs) - lowest, one, one_at, other, other_at)
        self._known[one][other] = self._known[other][one] = exchange
        return exchange

    def _make(self, exchange: Exchange) -> None:
        _, one, one_at, other, other_at = exchange
        given, taken = self.held[one][one_at], self.held[other][other_at]
        self.held[one][one_at], self.held[other][other_at] = taken, given
        change = tuple(map(sub, self._blocks[taken], self._blocks[given]))
        for node, apply in ((one, add), (other, sub)):
            self._excess[node] = tuple(map(apply, self._excess[node], change))
            for partner in self._known[node]:
                del self._known[partner][node]
            self._known[node] = {}
