"""A run's index: its chunks by partition and key, in pages, so that a range can be found without all of it."""

import pickle
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from minimr.keys import Key, Rank, rank
from minimr.shuffle.blobs import Blob, BlobReader, BlobWriter
from minimr.shuffle.codec import dumps

_PAGE_SIZE = 64_000
_ENTRY_SIZE = 50
_ENTRY_MEMORY = 700


class Chunk(NamedTuple):
    partition: int
    first: Key
    last: Key
    keys: int
    rows: int
    key_blob: Blob
    value_blob: Blob


class Index(NamedTuple):
    blob: Blob  # The only page, or else the list of the pages' blobs.
    paged: bool
    chunks: int
    memory: int

    @classmethod
    def write(cls, chunks: Sequence[Chunk], file: BlobWriter) -> "Index":
        start = file.size
        pages: list[Blob] = []
        page: list[tuple[Any, ...]] = []
        filled = 0
        for chunk in sorted(chunks, key=itemgetter(0)):
            if filled >= _PAGE_SIZE:
                pages.append(file.append(dumps(page)))
                page, filled = [], 0
            page.append(tuple(chunk))
            filled += _ENTRY_SIZE + 2 * chunk.key_blob[1] // chunk.keys
        blob = file.append(dumps(page))
        if pages:
            blob = file.append(dumps([*pages, blob]))
        return cls(blob, bool(pages), len(chunks), file.size - start + len(chunks) * _ENTRY_MEMORY)

    def around(self, reader: BlobReader, source: int, partition: int, low: Rank, high: Rank) -> list[Any]:
        """As tuples, the partition's chunks from `low` to `high`, and perhaps some beside those."""

        @lru_cache(maxsize=4)
        def load(blob: Blob) -> Any:
            return pickle.loads(reader.read(source, [blob])[0])

        pages = [self.blob]
        if self.paged:
            pages = load(self.blob)
            start = bisect_left(pages, (partition, low), key=lambda page: _place(load(page)[-1], 2))
            stop = bisect_right(pages, (partition, high), start, key=lambda page: _place(load(page)[0], 1))
            pages = pages[start:stop]
        return [entry for page in pages for entry in load(page) if entry[0] == partition]


def _place(entry: tuple[Any, ...], field: int) -> tuple[int, Rank]:
    return entry[0], rank(entry[field])
