"""Writing a run: key-sorted chunks, then their index.

A chunk is two blobs, the keys with their bounds and then the values, so that planning can skip the values. A key
lies either within one chunk or in chunks that hold nothing else.
"""

import pickle
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from minimr.data.blobs import Blob, BlobReader, BlobWriter, dumps
from minimr.data.column import compacted, packed, take, values_of
from minimr.errors import JobFailed, brief
from minimr.keys import Key, Rank, rank
from minimr.plugins import Plan
from minimr.shuffle.groups import Groups

_PAGE_SIZE = 64_000
_ENTRY_SIZE = 50
_ENTRY_MEMORY = 700


class Chunk(NamedTuple):
    partition: int
    first: Key
    last: Key
    keys: int
    rows: int
    records: int  # Before any combining; known only if it has one key.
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


_ASKED_AGAIN = 32


class Routing(NamedTuple):
    plan: Plan
    reducers: int
    partitioner: str

    def reducers_for(self, keys: Sequence[Key]) -> list[int]:
        """Each key's reducer. A plan that would send one key to two reducers fails the job."""
        answers, valid = self._ask(keys), range(self.reducers)
        if len(answers) != len(keys):
            raise self._fault(f"gives {len(answers)} answers for {len(keys)} keys")
        if set(map(type, answers)) != {int} or min(answers) not in valid or max(answers) not in valid:
            for key, reducer in zip(keys, answers):
                if reducer not in valid:
                    raise self._fault(
                        f"sends the key {brief(key)} to reducer {brief(reducer)}, "
                        f"but the reducers are numbered 0 to {self.reducers - 1}"
                    )
        # Asking again in another order shows up a plan that draws or counts.
        sample = range(len(keys))[:: -1 - len(keys) // _ASKED_AGAIN]
        for position, again in zip(sample, self._ask([keys[position] for position in sample])):
            if again != answers[position]:
                raise self._fault(f"sends the key {brief(keys[position])} to more than one reducer")
        return list(map(int, answers))

    def _ask(self, keys: Sequence[Key]) -> list[int]:
        ask_all, ask = getattr(self.plan, "reducers_for", None), self.plan.reducer_for
        return list(ask_all(keys)) if ask_all else [ask(key) for key in keys]

    def _fault(self, what: str) -> JobFailed:
        return JobFailed(f"The partitioner {self.partitioner!r} {what}.")


ORDINARY_ROW = 512  # Up to so many bytes a row counts as one unit of work, and above that in proportion.
_CHUNK_OF_LARGE_ROWS = 128_000
_MOST_ROWS = 16_384
_SAMPLED_KEYS = 8


class SortedRun(NamedTuple):
    """All that the master knows of a run. The index stays in the file."""

    source: int
    contents: Index
    rows: int
    size: int
    row_overhead: float  # Bytes that a row takes in memory beyond its bytes on disk.

    @property
    def memory(self) -> float:
        return self.size + self.rows * self.row_overhead


class RunWriter:
    """Takes groups in ascending order of partition and key."""

    def __init__(self, file: BlobWriter, chunk_memory: int, row_memory: float) -> None:
        self._file = file
        self._start = file.size
        self._chunk_memory = chunk_memory
        self._row_memory = row_memory
        self._usual_rows = max(1, min(_MOST_ROWS, int(chunk_memory / max(row_memory, 1))))
        self._chunks: list[Chunk] = []

    def add_routed(self, groups: Groups, routing: Routing | None) -> None:
        if routing is None:
            self.add(groups)
            return
        positions: defaultdict[int, list[int]] = defaultdict(list)
        for position, reducer in enumerate(routing.reducers_for(values_of(groups.keys))):
            positions[reducer].append(position)
        for reducer, own in sorted(positions.items()):
            self.add(groups.only(own), reducer)

    def add(self, groups: Groups, partition: int = 0) -> None:
        bounds, position, row, most = groups.bounds, 0, 0, self._usual_rows
        while row < groups.rows:
            stop = position if row > bounds[position] else bisect_right(bounds, row + most, position) - 1
            if stop > position:
                part = groups.between(position, stop)
            else:
                first, last = row - bounds[position], min(row + most, bounds[position + 1]) - bounds[position]
                part = groups.between(position, position + 1).rows_of_one_key(first, last)
            own_bounds = range(part.rows + 1) if part.are_single else packed(part.bounds)
            key_data = dumps(
                (compacted(part.keys), own_bounds, None if part.weights is None else compacted(part.weights))
            )
            value_data = dumps(compacted(part.values))
            size, limit = len(key_data) + len(value_data), self._chunk_memory
            # Planning takes a chunk's rows to be of one size, so large rows must not share one with many small ones.
            excess = size / (min(limit, _CHUNK_OF_LARGE_ROWS) if size > ORDINARY_ROW * part.rows else limit)
            if excess > 2 and part.rows > 1:
                # These rows are far larger than the run's average.
                most = max(1, int(part.rows / excess))
                continue
            blobs = self._file.append(key_data), self._file.append(value_data)
            records = part.records()[0] if len(part.keys) == 1 else 0
            ends = values_of(take(part.keys, [0, len(part.keys) - 1]))
            self._chunks.append(
                Chunk(partition, ends[0], ends[1], len(part.keys), part.rows, records, *blobs)
            )
            row += part.rows
            position = bisect_right(bounds, row, position) - 1
            if excess < 0.5:
                most = min(2 * most, self._usual_rows)

    def key_sample(self) -> list[tuple[Key, float]]:
        """A few keys that part the run evenly, each with the rows that it stands for."""
        sampled = self._chunks[:: max(1, len(self._chunks) // _SAMPLED_KEYS)]
        rows = sum(chunk.rows for chunk in self._chunks)
        return [(chunk.last, rows / len(sampled)) for chunk in sampled]

    def finish(self) -> SortedRun:
        rows = sum(chunk.rows for chunk in self._chunks)
        size = self._file.size - self._start
        overhead = max(self._row_memory - size / max(rows, 1), 16)
        index = Index.write(self._chunks, self._file)
        return SortedRun(self._file.source, index, rows, size, overhead)
