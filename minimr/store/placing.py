"""Asking a placement plugin where blocks go, and putting them there."""

from collections import Counter
from collections.abc import Sequence
from operator import index
from typing import Any

from msgspec.structs import replace

from minimr.errors import JobFailed, MinimrError, brief
from minimr.plugins import Placement
from minimr.store.layout import Layout, copies_of
from minimr.store.reading import StoredFile
from minimr.store.writing import Change

Histograms = Sequence[Sequence[float]]


def replica_nodes(first: int, replicas: int, nodes: int) -> list[int]:
    """Further replicas go to the next nodes round, which thereby get an even count and mix of them too."""
    return [(first + step) % nodes for step in range(replicas)]


def place(plugin: Placement, histograms: Histograms, nodes: int) -> list[int]:
    share, extra = divmod(len(histograms), nodes)
    capacities = [share + (node < extra) for node in range(nodes)]
    return _checked(plugin, "place", histograms, capacities, capacities) if histograms else []


def place_again(plugin: Placement, histograms: Histograms, current: list[int], nodes: int) -> list[int]:
    """A placement with the same block counts, and as many blocks as is easy where they are now."""
    counts = Counter(current)
    capacities = [counts[node] for node in range(nodes)]
    if not current:
        return []
    if hasattr(plugin, "improve"):
        proposed = _checked(plugin, "improve", histograms, current, capacities)
    else:
        proposed = _checked(plugin, "place", histograms, capacities, capacities)
    # Nodes with equal counts may trade their whole sets, so each set goes where most of it lies already.
    renamed: dict[int, int] = {}
    shared = [pair for pair, _ in Counter(zip(proposed, current)).most_common()]
    for new, old in (*shared, *((new, old) for new in counts for old in counts)):
        if new not in renamed and counts[new] == counts[old] and old not in renamed.values():
            renamed[new] = old
    return [renamed[node] for node in proposed]


def _checked(
    plugin: Any, method: str, histograms: Histograms, given: list[int], wanted: list[int]
) -> list[int]:
    who = f"The placement {type(plugin).__name__}"
    try:
        nodes = list(map(index, getattr(plugin, method)(list(map(list, histograms)), list(given))))
    except MinimrError:
        raise
    except Exception as error:
        raise JobFailed(f"{who} failed: {type(error).__name__}: {error}") from error
    if Counter(nodes) != Counter(dict(enumerate(wanted))):
        raise JobFailed(f"{who} gave {brief(nodes)}, which does not fill the capacities {brief(wanted)}.")
    return nodes


def move_blocks(layout: Layout, stored: StoredFile, homes: Sequence[int], placement: str) -> None:
    """Within a `writers_turn`."""
    old = stored.manifest
    nodes = layout.writable_nodes(old.node_count)
    blocks = [
        replace(block, nodes=replica_nodes(home, old.replicas, old.node_count))
        for block, home in zip(old.blocks, homes)
    ]
    new, change = replace(old, blocks=blocks, placement=placement), Change(layout, old.name)
    for number, block in enumerate(blocks):
        if block.nodes != old.blocks[number].nodes:
            data, copies = stored.copies(number).read()[0], copies_of(new, number, nodes)
            # Also a replica that stays is checked, as the one that goes may be the last good one.
            for node in copies.nodes:
                if not isinstance(copies.inspect(node), bytes):
                    change.write_block(copies.on(node), data)
    change.commit(new)
