"""Finding bad replicas, and restoring them from good ones."""

from collections.abc import Iterator
from typing import NamedTuple

from minimr.errors import JobFailed
from minimr.store.layout import Layout
from minimr.store.reading import StoredFile, open_slug
from minimr.store.writing import Change


class Fault(NamedTuple):
    """A bad replica; or, with no `name`, `block` and `node`, a manifest that cannot be read."""

    message: str
    name: str | None = None
    block: int | None = None
    node: int | None = None
    repaired: bool = False
    lost: bool = False  # No good copy is left.


def check(layout: Layout, repair: bool) -> Iterator[Fault]:
    """With `repair`, only within a `writers_turn`."""
    layout.nodes()
    for slug in layout.slugs():
        try:
            stored = open_slug(layout, slug)
        except JobFailed as error:
            yield Fault(str(error), lost=True)
            continue
        if stored:
            with stored:
                change = Change(layout, stored.manifest.name) if repair else None
                for number in range(len(stored.manifest.blocks)):
                    yield from _check_block(layout, stored, number, change)
                if change:
                    change.sync_blocks()


def _check_block(layout: Layout, stored: StoredFile, number: int, change: Change | None) -> Iterator[Fault]:
    copies, good = stored.copies(number), None
    bad: dict[int, str] = {}
    for node in stored.manifest.blocks[number].nodes:
        found = copies.inspect(stored.nodes[node])
        if isinstance(found, bytes):
            good = found
        else:
            bad[node] = found
    for node, state in bad.items():
        folder, repaired = stored.nodes[node], False
        message = f"On node {node}, {copies.label} is {state}"
        if layout.is_away(folder):
            message += f"; mount the node's disk, or create {folder} on a new one"
        elif change and good is not None:
            try:
                change.write_block(copies.on(folder), good)
                message, repaired = f"{message}; repaired", True
            except OSError as error:
                message += f"; it cannot be written either ({error.strerror})"
        message += "; there is no good copy." if good is None else "."
        yield Fault(message, stored.manifest.name, number, node, repaired, good is None)
