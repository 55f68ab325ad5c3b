"""Placement that ignores what blocks hold."""

import random
from collections.abc import Sequence

from minimr_plugins.placement.slots import slots


class Random:
    """Every placement that fills the capacities is equally likely. The same seed gives the same one."""

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed

    def place(self, histograms: Sequence[Sequence[float]], capacities: Sequence[int]) -> list[int]:
        nodes = slots(len(histograms), capacities)
        random.Random(self.seed).shuffle(nodes)
        return nodes
