"""A third party's partitioner. `pip install ./examples/plugin` makes it known as `heavy-first`."""

from collections.abc import Iterable
from heapq import nlargest
from typing import NamedTuple

from minimr.keys import Key, Rank, rank, stable_hash


class HeavyFirstPlan(NamedTuple):
    # By `rank`, because a dict cannot find a key that is NaN.
    own_reducers: dict[Rank, int]
    reducers: int

    def reducer_for(self, key: Key) -> int:
        taken = len(self.own_reducers)
        return self.own_reducers.get(rank(key), taken + stable_hash(key) % (self.reducers - taken))


class HeavyFirst:
    """Gives each of the heaviest keys a reducer of its own, and hashes the rest over the others."""

    name = "heavy-first"

    def __init__(self, keys: int = 1) -> None:
        self.keys = keys

    def plan(self, sizes: Iterable[tuple[Key, int]], reducers: int) -> HeavyFirstPlan:
        heaviest = nlargest(min(self.keys, reducers - 1), sizes, key=lambda pair: pair[1])
        return HeavyFirstPlan({rank(key): reducer for reducer, (key, _) in enumerate(heaviest)}, reducers)
