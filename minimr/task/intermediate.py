"""Intermediate data: records that one task stores in its scratch file, for later tasks or for the caller.

Each item of the `RecordFile` is a batch and its `StoredOrigins`, so that later steps cannot tell that the records
were stored.
"""

import pickle
import sys
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from minimr.data.batch import Batch, InputBatch, Origin, Place, Rows, as_table
from minimr.data.columns import ColumnNames, keys_of, merged_columns
from minimr.data.record_file import RecordBlock, RecordFile
from minimr.data.typed import with_arrays
from minimr.task.context import IntermediateData, TaskContext
from minimr.task.range_tracker import RangeTracker
from minimr.task.record_ids import IdReader, RecordIds
from minimr.task.stream import RecordStream, Stream, in_small_batches
from minimr.util.tags import tagged


class StoredOrigins(NamedTuple):
    """Where the records of a stored batch have come from, as far as that is known."""

    path: str | None = None
    ids: Sequence[int] = ()
    places: Sequence[int | None] = ()  # In the input of the task that stored them; see `packed_place`.

    @classmethod
    def of(cls, path: str | None, ids: Sequence[int], places: Sequence[int | None]) -> "StoredOrigins":
        # A plain copy of a URL's text leaves its credentials behind.
        return cls("".join(path), ids, places) if path else cls(None, ids)


NO_ORIGINS = StoredOrigins()
_PLACES_PER_BLOCK = 1 << 40
_FEWEST_FOR_ARRAYS = 1000  # Whoever loads them must import pyarrow, and that may be the master.


def packed_place(origin: Origin) -> int:
    place = origin.source.place
    return place.block * _PLACES_PER_BLOCK + place.first + origin.position


@tagged("shuffle", sink=True)
class IntermediateWriter:
    def __init__(self, context: TaskContext) -> None:
        self._context = context
        # Records take several times as much room in memory as their pickle.
        self.file = RecordFile(context.file, context.budget.batch // 4)
        self._columns: ColumnNames = ()

    def write(self, batch: Batch, origins: StoredOrigins = NO_ORIGINS) -> None:
        # A table's columns are much faster to pickle than its dicts.
        if isinstance(batch, Rows) and not batch.objects:
            batch = as_table(batch.records()) or batch
        elif self._context.uses_arrow and batch.size >= _FEWEST_FOR_ARRAYS:
            batch = with_arrays(batch)
        if self._columns is not None:
            own = keys_of(batch.records()) if isinstance(batch, Rows) and not batch.objects else batch.names
            self._columns = merged_columns([self._columns, own])
        self.file.append((batch, *origins), batch.size)

    def close(self, first_number: int = 0) -> None:
        if self.file.records:
            # A later job must be sent these too, if it is to load the records.
            classes = [
                name for name, found in vars(sys.modules["__main__"]).items() if isinstance(found, type)
            ]
            self._context.result.data = IntermediateData(
                self.file.share(), self._columns, classes, first_number
            )


@tagged("shuffle", sink=True)
class IntermediateSink(NamedTuple):
    """Stores the records for later tasks. With their origins, those cannot tell that they were stored."""

    with_files: bool = False
    ids: RecordIds | None = None

    def write(self, stream: Stream, context: TaskContext) -> None:
        writer = IntermediateWriter(context)
        if not (self.with_files or self.ids):
            for batch in in_small_batches(stream):
                writer.write(batch)
        else:
            traced = self._by_record if stream.by_record else self._by_batch
            for batch, origins in traced(stream, context):
                writer.write(batch, origins)
        context.enter("write")
        writer.close()
        context.result.records_out = writer.file.records

    def _by_batch(self, stream: Stream, context: TaskContext) -> Iterator[tuple[Batch, StoredOrigins]]:
        for batch in stream.batches():
            ids: Sequence[int] = ()
            places: Sequence[int] = ()
            if origin := batch.origin:
                places = range(place := packed_place(origin), place + batch.size)
                ids = self.ids.in_batch(origin.source)[origin.position :][: batch.size] if self.ids else ()
            if batch.size:
                yield batch, StoredOrigins.of(context.user_context.file, ids, places)

    def _by_record(self, stream: Stream, context: TaskContext) -> Iterator[tuple[Batch, StoredOrigins]]:
        noted: list[
            tuple[str | None, int | None, int | None]
        ] = []  # For each record that is in no batch yet.
        id_of = IdReader(self.ids).id_of if self.ids else None

        def noting(records: Iterable[Any]) -> Iterator[Any]:
            for record in records:
                origin = context.origin
                noted.append(
                    (context.user_context.file, id_of and id_of(origin), origin and packed_place(origin))
                )
                yield record

        for batch in RecordStream(map(noting, stream.segments()), context, stream.borrowed).batches():
            start = 0
            for file, own in groupby(noted[: batch.size], itemgetter(0)):
                _, ids, places = zip(*own)
                yield (
                    batch.slice(start, start + len(ids)),
                    StoredOrigins.of(file, ids if id_of else (), places),
                )
                start += len(ids)
            del noted[: batch.size]


@tagged("read")
def batches_in(pickles: Iterable[bytes], records: int) -> Iterator[tuple[Batch, StoredOrigins]]:
    """The first so many records of a block."""
    for pickled in pickles:
        batch, *origins = pickle.loads(pickled)
        if records > 0:
            yield batch if batch.size <= records else batch.slice(0, records), StoredOrigins(*origins)
        records -= batch.size


StoredRange = tuple[IntermediateData, range]  # Of its blocks.


@tagged("read")
class IntermediateSource(NamedTuple):
    parts: Sequence[StoredRange]

    def blocks(self, context: TaskContext) -> list[tuple[IntermediateData, RecordBlock]]:
        return [
            (data, block)
            for data, own in self.parts
            for block in data.file.list_blocks(context.reader)[own.start : own.stop]
        ]

    def read(self, context: TaskContext) -> Iterator[InputBatch]:
        return (item for _, item in self.numbered(context))

    def numbered(self, context: TaskContext) -> Iterator[tuple[int, InputBatch]]:
        """Each batch with the number of its first record."""
        context.enter("map")
        blocks = self.blocks(context)
        for number in range(context.tracker.start[0], len(blocks)):
            if not context.tracker.covers(number):
                return
            (data, block), first = blocks[number], 0
            for batch, (path, ids, places) in batches_in(
                data.file.pickles(block, context.reader), block.records
            ):
                line_of = partial(_line_of, data.made_from, places, context) if data.made_from else None
                item = InputBatch(
                    Place(number, first, block.records, len(blocks)), batch, path, line_of, partial(list, ids)
                )
                yield data.first_number + block.first + first, item
                first += batch.size

    def finish(self, context: TaskContext) -> None:
        context.result.records_in = context.records_read()


def _line_of(source: Any, places: Sequence[int | None], context: TaskContext, number: int) -> int | None:
    """The line of a stored record. Only an error asks for it, so it is found by reading that place again."""
    if not places or (place := places[number]) is None:
        return None
    block, ordinal = divmod(place, _PLACES_PER_BLOCK)
    rereading = copy(context)
    rereading.tracker, rereading.reading = RangeTracker((block, ordinal)), None
    for item in source.read(rereading):
        if item.place.block == block and ordinal < item.place.first + item.size:
            return item.line_of(ordinal - item.place.first) if item.line_of else None
    return None
