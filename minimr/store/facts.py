"""What `ls` and `stat` tell of stored files, as plain data."""

from collections.abc import Iterator
from typing import Any

from minimr.errors import JobFailed
from minimr.store.deviation import NodeLoad, node_loads, score
from minimr.store.layout import Layout
from minimr.store.manifest import Manifest
from minimr.store.reading import StoredFile, open_slug


def listing(layout: Layout) -> Iterator[dict[str, Any]]:
    layout.nodes()
    for slug in layout.slugs():
        try:
            stored = open_slug(layout, slug)
        except JobFailed as error:
            yield {"name": slug.rpartition("-")[0], "error": str(error)}
            continue
        if stored:
            stored.close()
            manifest = stored.manifest
            yield _outline(manifest) | {"blocks": len(manifest.blocks), "nodes": manifest.node_count}


def statistics(stored: StoredFile) -> dict[str, Any]:
    manifest, sampling = stored.manifest, stored.manifest.sampling
    histograms, homes = histograms_and_homes(manifest)
    loads = {load.node: load for load in node_loads(histograms, homes)}
    nodes = [(folder, loads.get(node, NodeLoad(node, 0, [], []))) for node, folder in enumerate(stored.nodes)]
    return {
        "blocks": [
            {"offset": block.offset, "size": block.size, "nodes": block.nodes, "histogram": block.histogram}
            for block in manifest.blocks
        ],
        **score(histograms, homes)._asdict(),
        **_outline(manifest),
        "sample": sampling.fraction if sampling else None,
        "unreadable": sampling.unreadable if sampling else 0,
        "groups": sampling.groups if sampling else [],
        "nodes": [load._asdict() | {"folder": folder, "distance": load.distance} for folder, load in nodes],
    }


def histograms_and_homes(manifest: Manifest) -> tuple[list[list[int]], list[int]]:
    return [block.histogram for block in manifest.blocks], [block.nodes[0] for block in manifest.blocks]


def _outline(manifest: Manifest) -> dict[str, Any]:
    return {
        "name": manifest.name,
        "size": manifest.size,
        "replicas": manifest.replicas,
        "placement": manifest.placement,
        "key": manifest.sampling.key if manifest.sampling else None,
    }
