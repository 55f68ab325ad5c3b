"""Which node gets which block: the nodes' shares, the plugin's choice within them, and how even the result is.

A plugin numbers the nodes that it is offered from 0. Those positions become the store's node numbers here.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import dist
from operator import index
from typing import Any, NamedTuple

from minimr.errors import InvalidJob, JobFailed, MinimrError, brief
from minimr.plugins import PLACEMENTS, Placement, installed, placement
from minimr.store.layout import StoreLayout, list_folder, slug_of
from minimr.store.manifest import Manifest

Histograms = Sequence[Sequence[float]]
Replicas = list[list[int]]  # Each block's nodes.

BUNDLED = ("histogram", "random")
_DEFAULT_NODES = 4


class ChosenPlacement(NamedTuple):
    """A plugin, and what a manifest keeps of it."""

    name: str
    options: dict[str, Any] | None
    plugin: Placement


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


def node_loads(histograms: Histograms, nodes: Sequence[int]) -> list[NodeLoad]:
    """Of each node that has a block. `nodes` gives each block's node."""
    mean = [sum(group) / len(histograms) for group in zip(*histograms)]
    held: dict[int, list[Sequence[float]]] = {}
    for histogram, node in zip(histograms, nodes):
        held.setdefault(node, []).append(histogram)
    return [
        NodeLoad(node, len(own), list(map(sum, zip(*own))), [count * len(own) for count in mean])
        for node, own in sorted(held.items())
    ]


def score(histograms: Histograms, nodes: Sequence[int]) -> Score:
    loads = node_loads(histograms, nodes)
    most = max((load.blocks for load in loads), default=0)
    return Score(
        sum((load.distance for load in loads if load.blocks == most), 0.0),
        sum((load.distance for load in loads), 0.0),
    )


class Targets:
    """The nodes that a command may write to, and how many files have blocks on each.

    That count stands for a node's fullness, since it takes one listing and not every manifest.
    """

    def __init__(self, folders: Mapping[int, str], but_for: str = "") -> None:
        """`but_for` is the slug of a file that is being placed, and so does not count."""
        self.nodes = list(folders)
        self._files = Counter({node: len(set(list_folder(at)) - {but_for}) for node, at in folders.items()})
        self._positions = {node: position for position, node in enumerate(self.nodes)}

    def replicas(self, home: int, count: int) -> list[int]:
        """Further replicas go to the next nodes round, which thereby get an even count and mix of them too."""
        return [self.nodes[(self._positions[home] + step) % len(self.nodes)] for step in range(count)]

    def crowding(self, home: int, replicas: int) -> int:
        """The files on the nodes that a block with this home would lie on."""
        return sum(self._files[node] for node in self.replicas(home, replicas))

    def spare(self, holders: Sequence[int], held: Counter[int]) -> int | None:
        """The best node for one more replica of a block. `held` counts the file's replicas, and gains this one."""
        free = (node for node in self.nodes if node not in holders)
        node = min(free, key=lambda node: (held[node], self._files[node]), default=None)
        if node is not None:
            self._files[node] += not held[node]
            held[node] += 1
        return node


class Spread(NamedTuple):
    """How a new file is to lie on the nodes."""

    nodes: int | None  # If set, the store is to have at least so many, and the file uses no more.
    replicas: int
    capacities: list[int] | None

    def weights(self, layout: StoreLayout) -> list[int]:
        """A share for each node that the file can lie on, counting those that are yet to be made."""
        wanted = self.wanted(layout)
        usable = min(len(layout.healthy_nodes()) + max(wanted - len(layout.nodes()), 0), wanted)
        if self.capacities and usable < wanted:
            raise layout.too_few_nodes(wanted, "these `capacities`")
        if usable < self.replicas:
            raise layout.too_few_nodes(self.replicas, f"`replicas: {self.replicas}`")
        return self.capacities or [1] * usable

    def wanted(self, layout: StoreLayout) -> int:
        return self.nodes or len(layout.nodes()) or _DEFAULT_NODES

    def assign(self, layout: StoreLayout, manifest: Manifest, count: int, positions: Sequence[int]) -> None:
        """Within a `writers_turn`: gives the manifest's blocks their nodes, by the plugin's positions among `count`."""
        slug = slug_of(manifest.name)
        layout.grow_to(self.wanted(layout))
        targets = Targets(dict(list(layout.healthy_nodes().items())[:count]), slug)
        nodes, extra = targets.nodes, len(positions) % count
        if len(nodes) < count:
            raise layout.too_few_nodes(count, "this placement")
        if not self.capacities:
            # The first positions have one block more. They go to the nodes with the fewest files, and among
            # equals each new file starts further round.
            start = len(set(layout.slugs()) - {slug}) * extra % count
            order = sorted(
                nodes[start:] + nodes[:start], key=lambda node: targets.crowding(node, self.replicas)
            )
            nodes = sorted(order[:extra]) + sorted(order[extra:])
        else:
            given = dict(zip(nodes, self.capacities))
            manifest.capacities = [given.get(node, 0) for node in range(len(layout.folders()))]
        manifest.node_count = max(nodes) + 1
        for block, position in zip(manifest.blocks, positions):
            block.nodes = targets.replicas(nodes[position], self.replicas)


def shares(blocks: int, weights: Sequence[int]) -> list[int]:
    """Block counts in proportion to the weights, by largest remainder. In a tie, the earlier gets the block."""
    total = sum(weights)
    counts = [blocks * weight // total for weight in weights]
    by_remainder = sorted(range(len(weights)), key=lambda position: -(blocks * weights[position] % total))
    for position in by_remainder[: blocks - sum(counts)]:
        counts[position] += 1
    return counts


def place(plugin: Placement, histograms: Histograms, weights: Sequence[int]) -> list[int]:
    capacities = shares(len(histograms), weights)
    return _checked(plugin, "place", histograms, capacities, capacities) if histograms else []


def place_again(plugin: Placement, histograms: Histograms, homes: list[int], nodes: list[int]) -> list[int]:
    """Each block's new node, with as many blocks on each as in `homes`. The plugin sees `nodes` in this order."""
    counts = Counter(homes)
    capacities = [counts[node] for node in nodes]
    if not homes:
        return []
    if hasattr(plugin, "improve"):
        positions = _checked(plugin, "improve", histograms, list(map(nodes.index, homes)), capacities)
    else:
        positions = _checked(plugin, "place", histograms, capacities, capacities)
    return [nodes[position] for position in positions]


def with_fewest_moves(proposed: list[int], current: list[int]) -> list[int]:
    """Nodes with equal counts trade their whole sets, so that each set goes where most of it lies already."""
    counts = Counter(current)
    renamed: dict[int, int] = {}
    shared = [pair for pair, _ in Counter(zip(proposed, current)).most_common()]
    for new, old in (*shared, *((new, old) for new in counts for old in counts)):
        if new not in renamed and counts[new] == counts[old] and old not in renamed.values():
            renamed[new] = old
    return [renamed[node] for node in proposed]


def missing_placement(manifest: Manifest) -> InvalidJob:
    return InvalidJob(
        f"{manifest.name!r} was placed by {manifest.placement!r}, which cannot be made again from that name. "
        "Give it, or another, as the `placement` of `balance`."
    )


def choose_sample(manifest: Manifest, histograms: Histograms, count: int) -> list[int]:
    """The positions of `count` blocks that stand for all, in the eyes of the manifest's placement."""
    if manifest.sampling is None:
        return [(2 * number + 1) * len(histograms) // (2 * count) for number in range(count)]
    # Only an installed name is followed: a manifest is data, and must not make a job import whatever it names.
    name, options = manifest.placement, manifest.placement_options or {}
    plugin = placement(name, **options) if name != "histogram" and name in installed(PLACEMENTS) else None
    if not hasattr(plugin, "sample"):
        plugin = placement("histogram", seed=manifest.seed)
    chosen = _ask(plugin, "sample", histograms, count)
    if not len(chosen) == count == len(set(chosen).intersection(range(len(histograms)))):
        raise JobFailed(f"{_who(plugin)} gave {brief(chosen)} as a sample of {count} different blocks.")
    return chosen


def _checked(
    plugin: Any, method: str, histograms: Histograms, given: list[int], wanted: list[int]
) -> list[int]:
    nodes = _ask(plugin, method, histograms, list(given))
    if Counter(nodes) != Counter(dict(enumerate(wanted))):
        raise JobFailed(
            f"{_who(plugin)} gave {brief(nodes)}, which does not fill the capacities {brief(wanted)}."
        )
    return nodes


def _ask(plugin: Any, method: str, histograms: Histograms, argument: Any) -> list[int]:
    try:
        return list(map(index, getattr(plugin, method)(list(map(list, histograms)), argument)))
    except MinimrError:
        raise
    except Exception as error:
        raise JobFailed(f"{_who(plugin)} failed: {type(error).__name__}: {error}") from error


def _who(plugin: Any) -> str:
    return f"The placement {type(plugin).__name__}"
