"""Placements that try every set of blocks: the paper's greedy one, and the best one there is.

A block is given as its histogram less the mean one, so the length of a set's sum is its distance from the
target for that many blocks.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import combinations
from math import comb, factorial, hypot, prod

from minimr.errors import InvalidJob

Vector = tuple[float, ...]
Members = tuple[int, ...]

_MOST_ADDITIONS = 200_000_000  # Some seconds' work.
_FEW_BLOCKS = 16
_FEW_PLACEMENTS = 20_000


def distance(blocks: Iterable[Vector]) -> float:
    return hypot(*map(sum, zip(*blocks)))


def paper_greedy(blocks: Sequence[Vector], capacities: Sequence[int]) -> list[Members]:
    """The fullest node takes the set nearest to its target, and so on with the nodes and blocks left."""
    _refuse_if_endless(capacities, len(blocks[0]))
    left = list(range(len(blocks)))
    held: list[Members] = [()] * len(capacities)
    for node in sorted(range(len(capacities)), key=lambda node: -capacities[node]):
        sets = combinations(left, capacities[node])
        held[node] = min(sets, key=lambda members: distance(map(blocks.__getitem__, members)))
        left = sorted(set(left).difference(held[node]))
    return held


def _refuse_if_endless(capacities: Sequence[int], groups: int) -> None:
    left, additions = sum(capacities), 0
    for capacity in sorted(capacities, reverse=True):
        # Capped, since the exact count for a large file takes long itself. The constants are overheads.
        sets = comb(left, min(capacity, left - capacity, 40))
        additions += sets * (capacity + 8) * (groups + 4)
        left -= capacity
        if additions > _MOST_ADDITIONS:
            raise InvalidJob(
                f"The paper's method tries every set of {max(capacities)} blocks out of {sum(capacities)}, "
                "which is too many to finish. Use the default method, or fewer and larger blocks."
            )


def can_try_all(capacities: Sequence[int]) -> bool:
    if sum(capacities) > _FEW_BLOCKS:
        return False
    alike = Counter(filter(None, capacities)).values()
    return factorial(sum(capacities)) // prod(map(factorial, (*capacities, *alike))) <= _FEW_PLACEMENTS


def lowest_deviation(blocks: Sequence[Vector], capacities: Sequence[int]) -> list[Members]:
    @cache
    def best(left: Members, sizes: Members) -> tuple[float, tuple[Members, ...]]:
        if not left:
            return 0.0, ()
        options = []
        # Nodes of one size are interchangeable, so only the company of the first block left is chosen.
        for size in set(sizes):
            at = sizes.index(size)
            for company in combinations(left[1:], size - 1):
                rest = tuple(block for block in left[1:] if block not in company)
                deviation, sets = best(rest, sizes[:at] + sizes[at + 1 :])
                members = (left[0], *company)
                options.append((deviation + distance(map(blocks.__getitem__, members)), (members, *sets)))
        return min(options)

    _, sets = best(tuple(range(len(blocks))), tuple(sorted(filter(None, capacities))))
    unclaimed = list(sets)
    held: list[Members] = []
    for capacity in capacities:
        sizes = list(map(len, unclaimed))
        held.append(unclaimed.pop(sizes.index(capacity)) if capacity else ())
    return held
