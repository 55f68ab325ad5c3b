"""Stored files as a step's input: one split for each block."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase

from minimr.errors import InvalidJob
from minimr.io.read.known_types import schema_of_stored
from minimr.io.read.layout import Layout, ReadOptions
from minimr.ops.read import Splits, differing
from minimr.plan.context import PlanContext
from minimr.plan.stages import Planning
from minimr.store.blocks import StoredSplit
from minimr.store.description import aligned
from minimr.store.layout import DEFAULT_FOLDER, StoreLayout, default_folder, explained, slug_of
from minimr.store.manifest import Manifest
from minimr.store.placement import choose_sample
from minimr.store.reading import StoredFile, names, open_file

BlockOfFile = tuple[int, int]  # The file's position among those read, and the block's number in it.


def store_folder(setting: str | None, job_folder: str) -> str:
    """The default is where `minimr store` has it: in the current folder. Failing that, beside the job file."""
    folder, beside = setting or default_folder(), os.path.join(job_folder, DEFAULT_FOLDER)
    return beside if folder == DEFAULT_FOLDER and not os.path.isdir(folder) else folder


class StoredInput:
    """Reads the files as they are now, whatever writers do later, until it is dropped."""

    def __init__(
        self, patterns: Sequence[str], folder: str, options: ReadOptions, block_sample: float | None = None
    ) -> None:
        layout = StoreLayout(folder)
        with explained("read the store"):
            wanted = sorted({name for pattern in patterns for name in _matches(layout, pattern)})
            self._files = [open_file(layout, name) for name in wanted]
            self.paths: Sequence[str] = [
                layout.folder,
                *filter(os.path.isdir, layout.nodes().values()),
                # A manifest is as readable as the file that was put, and so says who may read what quotes it.
                *(layout.manifest(slug_of(name)) for name in wanted),
            ]
        layouts = aligned([(_path(stored), stored.manifest.source) for stored in self._files], options)
        blocks = [
            (file, n) for file, stored in enumerate(self._files) for n in range(len(stored.manifest.blocks))
        ]
        # All files give their columns, so that a sample has those of the whole.
        described = [
            (_path(stored), own) for stored, own in zip(self._files, layouts) if stored.manifest.blocks
        ]
        if block_sample:
            blocks = _sample([stored.manifest for stored in self._files], blocks, block_sample)
        self._splits = [_split(self._files[file], number, layouts[file]) for file, number in blocks]
        self.size = sum(split.size for split in self._splits)
        # In the store's order, by which the back end deals them to workers.
        homes = {home for split in self._splits for home in split.homes}
        self.nodes: Sequence[str] = [node for node in layout.folders() if node in homes]
        self.columns = schema_of_stored([own for _, own in described], self._splits)
        tables = [(path, own.order or own.columns) for path, own in described]
        self.tables: Sequence[tuple[str, tuple[str, ...]]] = differing(tables)
        self.uniform = bool(self.columns) and not self.tables

    def identity(self) -> list[StoredSplit]:
        return self._splits

    def split(self, context: PlanContext) -> Planning[Splits]:
        yield from ()
        return Splits(self._splits)


def _matches(layout: StoreLayout, pattern: str) -> list[str]:
    if set(pattern).isdisjoint("*?["):
        return [pattern]
    found = [name for name in names(layout, strictly=True) if fnmatchcase(name, pattern)]
    if not found:
        raise InvalidJob(f"No file in the store {layout.folder} matches {pattern!r}.")
    return found


def _path(stored: StoredFile) -> str:
    return f"store:{stored.manifest.name}"


def _sample(manifests: Sequence[Manifest], blocks: Sequence[BlockOfFile], share: float) -> list[BlockOfFile]:
    """That share of the blocks, and at least one. Files whose histograms count the same groups are sampled as one."""
    pools: dict[tuple[str, ...], list[BlockOfFile]] = {}
    for file, number in blocks:
        sampling = manifests[file].sampling
        pools.setdefault((sampling.key, *sampling.groups) if sampling else (), []).append((file, number))
    wanted = max(round(len(blocks) * share), 1)
    chosen: list[BlockOfFile] = []
    seen = 0
    for pool in pools.values():
        # Rounding the running total spreads the sample over many small files, each of which is due less than a block.
        seen += len(pool)
        if count := (2 * seen * wanted + len(blocks)) // (2 * len(blocks)) - len(chosen):
            own = [manifests[file].blocks[number] for file, number in pool]
            exact = [block.counts for block in own if block.counts]
            histograms = exact if len(exact) == len(own) else [block.histogram for block in own]
            chosen += map(pool.__getitem__, choose_sample(manifests[pool[0][0]], histograms, count))
    return sorted(chosen)


def _split(stored: StoredFile, number: int, layout: Layout) -> StoredSplit:
    block, copies = stored.manifest.blocks[number], stored.copies(number)
    # A node that has lost its replica would only fetch the block from another.
    homes = tuple(node for node in copies.nodes if os.path.isfile(copies.on(node)))
    return StoredSplit(_path(stored), layout, copies, block.offset, block.first_line, homes)
