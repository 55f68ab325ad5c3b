"""How far nodes are from holding the same mix of keys."""

from collections.abc import Sequence
from math import dist
from typing import NamedTuple


class NodeLoad(NamedTuple):
    node: int
    blocks: int
    histogram: list[float]
    target: list[float]  # The mean histogram, times `blocks`.

    @property
    def distance(self) -> float:
        return dist(self.histogram, self.target)


class Score(NamedTuple):
    fd: float  # The paper's measure, which counts only the nodes with the most blocks.
    deviation: float  # Counts all nodes.


def node_loads(histograms: Sequence[Sequence[float]], nodes: Sequence[int]) -> list[NodeLoad]:
    """Of each node that has a block. `nodes` gives each block's node."""
    mean = [sum(group) / len(histograms) for group in zip(*histograms)]
    held: dict[int, list[Sequence[float]]] = {}
    for histogram, node in zip(histograms, nodes):
        held.setdefault(node, []).append(histogram)
    return [
        NodeLoad(node, len(own), list(map(sum, zip(*own))), [count * len(own) for count in mean])
        for node, own in sorted(held.items())
    ]


def score(histograms: Sequence[Sequence[float]], nodes: Sequence[int]) -> Score:
    loads = node_loads(histograms, nodes)
    most = max((load.blocks for load in loads), default=0)
    return Score(
        sum((load.distance for load in loads if load.blocks == most), 0.0),
        sum((load.distance for load in loads), 0.0),
    )
