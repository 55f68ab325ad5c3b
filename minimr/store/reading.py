"""Opening stored files. Readers never wait for a writer's turn, and no writer takes their blocks away."""

import fcntl
import os
import weakref
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import BinaryIO

from minimr.errors import InvalidJob, JobFailed, suggestion
from minimr.store.layout import Layout, copies_of, slug_of
from minimr.store.manifest import Manifest, damaged, decode_manifest
from minimr.store.replicas import Copies


class StoredFile:
    """One state of a file. Until it is closed or dropped, a lock on its manifest keeps its blocks in place."""

    def __init__(self, manifest: Manifest, nodes: list[str], pin: BinaryIO) -> None:
        self.manifest = manifest
        self.nodes = nodes[: manifest.node_count]
        self.close = weakref.finalize(self, pin.close)

    def __enter__(self) -> "StoredFile":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def copies(self, number: int) -> Copies:
        return copies_of(self.manifest, number, self.nodes)

    def contents(self) -> Iterator[bytes]:
        return (self.copies(number).read()[0] for number in range(len(self.manifest.blocks)))


def open_file(layout: Layout, name: str) -> StoredFile:
    stored = open_slug(layout, slug_of(name))
    if stored is None:
        raise no_such_file(layout, name)
    return stored


def no_such_file(layout: Layout, name: str) -> InvalidJob:
    if not os.path.exists(layout.node_list):
        return InvalidJob(f"There is no stored file {name!r}, and no store in {layout.folder}.")
    return InvalidJob(f"The store {layout.folder} has no file {name!r}.{suggestion(name, names(layout))}")


def names(layout: Layout, strictly: bool = False) -> list[str]:
    """Unless `strictly`, a manifest that cannot be read is passed over."""
    found = []
    for slug in layout.slugs():
        with nullcontext() if strictly else suppress(JobFailed):
            if stored := open_slug(layout, slug):
                with stored:
                    found.append(stored.manifest.name)
    return sorted(found)


def open_slug(layout: Layout, slug: str) -> StoredFile | None:
    path = layout.manifest(slug)
    pin = _pinned(path)
    if pin is None:
        return None
    try:
        manifest, nodes = decode_manifest(pin.read(), path), layout.nodes()
        if slug_of(manifest.name) != slug:
            raise damaged(path, f"it describes another file, {manifest.name!r}")
        if manifest.node_count > len(nodes):
            raise damaged(layout.node_list, f"{manifest.name!r} is on more nodes than it lists")
    except BaseException:
        pin.close()
        raise
    return StoredFile(manifest, nodes, pin)


def _pinned(path: str) -> BinaryIO | None:
    while True:
        try:
            file = open(path, "rb")  # noqa: SIM115
        except FileNotFoundError:
            return None
        fcntl.flock(file, fcntl.LOCK_SH)
        # Between the opening and the lock, a writer may have replaced it and cleared its blocks away.
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                return file
        file.close()
