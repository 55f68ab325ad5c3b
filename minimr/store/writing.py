"""Changing a store, so that a kill at any step leaves each file in its old state or its new one.

A change notes the file in `pending/`, adds blocks beside the old ones, and takes effect when the manifest is
renamed. A sweep then removes the blocks that the manifest does not name, and last the note. The old manifest
stays linked in `pending/`, where a reader's lock on it puts the sweep off until a later writer comes.
"""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from minimr.errors import JobFailed
from minimr.store.durable import make_folder, sync_folder, write_whole
from minimr.store.layout import BLOCK_FILE, SLUG, Layout, list_folder, slug_of
from minimr.store.manifest import Manifest, encode_manifest
from minimr.store.reading import open_slug

_NOTE = re.compile(rf"({SLUG.pattern})\.[0-9a-f]{{16}}")


@contextmanager
def writers_turn(layout: Layout) -> Iterator[None]:
    """Waits until no other process or thread writes to the store."""
    layout.nodes()  # Refuses a newer or damaged store before anything is made in it.
    make_folder(layout.folder)
    with open(layout.lock, "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        make_folder(layout.files)
        make_folder(layout.pending)
        _sweep(layout)
        try:
            yield
        finally:
            _sweep(layout)


class Change:
    """To one file, within a `writers_turn`."""

    def __init__(self, layout: Layout, name: str) -> None:
        self._layout = layout
        self._slug = slug_of(name)
        self._manifest = layout.manifest(self._slug)
        self._unsynced: set[str] = set()
        if os.path.exists(self._manifest):
            os.link(self._manifest, self._new_note())
        else:
            open(self._new_note(), "xb").close()
        sync_folder(layout.pending)

    def write_block(self, path: str, data: bytes) -> None:
        make_folder(os.path.dirname(path))
        write_whole(path, [data], f"{path}.draft")
        self._unsynced.add(os.path.dirname(path))

    def sync_blocks(self) -> None:
        while self._unsynced:
            sync_folder(self._unsynced.pop())

    def commit(self, manifest: Manifest) -> None:
        self.sync_blocks()
        write_whole(self._manifest, [encode_manifest(manifest)], self._new_note())
        sync_folder(self._layout.files)

    def remove(self) -> None:
        os.unlink(self._manifest)
        sync_folder(self._layout.files)

    def _new_note(self) -> str:
        return os.path.join(self._layout.pending, f"{self._slug}.{os.urandom(8).hex()}")


def _sweep(layout: Layout) -> None:
    notes: dict[str, list[str]] = {}
    for entry in list_folder(layout.pending):
        if match := _NOTE.fullmatch(entry):
            notes.setdefault(match[1], []).append(os.path.join(layout.pending, entry))
    for slug, paths in notes.items():
        # A reader's lock, a failing disk or a damaged manifest: the notes stay for another time.
        with suppress(OSError, JobFailed):
            for path in paths:
                with open(path, "r+b") as note:
                    fcntl.flock(note, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A killed writer's rename may not be on disk yet, and a power cut would bring the old state back.
            sync_folder(layout.files)
            _remove_unnamed_blocks(layout, slug)
            if not any(map(layout.is_away, layout.nodes())):
                for path in paths:
                    os.unlink(path)


def _remove_unnamed_blocks(layout: Layout, slug: str) -> None:
    # By real path, so that two nodes which a link has made one folder cannot clear each other out.
    named: set[str] = set()
    if stored := open_slug(layout, slug):
        with stored:
            real = {node: os.path.realpath(node) for node in stored.nodes}
            blocks = map(stored.copies, range(len(stored.manifest.blocks)))
            named = {copies.on(real[node]) for copies in blocks for node in copies.nodes}
    for node in layout.nodes():
        folder = os.path.join(os.path.realpath(node), slug)
        for entry in filter(BLOCK_FILE.fullmatch, list_folder(folder)):
            if os.path.join(folder, entry) not in named:
                os.unlink(os.path.join(folder, entry))
        with suppress(OSError):
            os.rmdir(folder)
