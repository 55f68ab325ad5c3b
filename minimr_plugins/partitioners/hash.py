"""The SKD paper's HKD."""

from collections.abc import Iterable
from typing import NamedTuple

from minimr.keys import Key, stable_hash


class HashPlan(NamedTuple):
    reducers: int

    def reducer_for(self, key: Key) -> int:
        # A CRC is linear, so its low bits repeat the patterns of the keys; the product's high bits do not.
        return (stable_hash(key) * 0x9E3779B1 & 0xFFFFFFFF) * self.reducers >> 32


class Hash:
    """Sends each key where its hash points: even in keys, blind to their sizes."""

    name = "hash"
    needs_sizes = False

    def plan(self, sizes: Iterable[tuple[Key, int]], reducers: int) -> HashPlan:
        return HashPlan(reducers)
