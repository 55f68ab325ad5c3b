"""The records that flow from one operator to the next.

A stream is read once, in one of two ways, and the reader chooses. A function of the user's wants `records()`,
one at a time, so that an error or a takeover can point at exactly one. Sinks, joins and writers want
`batches()`, since Python is fast only when one call handles many records.
"""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress, repeat
from operator import length_hint, methodcaller
from typing import Any

from minimr.data.batch import Batch, Cursor, InputBatch, Origin, Rows
from minimr.data.column import has_arrays
from minimr.data.shapes import copied_batches
from minimr.task.context import TaskContext
from minimr.util.tags import tagged

_STRIDE_SECONDS = 0.02

Each = Callable[[Batch], Iterable[Any]]
records_of: Each = methodcaller("each")


class Stream:
    # Whether its records come straight from a function, which may change and yield one object again.
    borrowed = False
    by_record = False  # Whether they are made one by one, so that a batch would no longer know their origins.

    def records(self) -> Iterator[Any]:
        return chain.from_iterable(self.segments())

    def segments(self, each: Each = records_of) -> Iterator[Iterable[Any]]:
        """The records in stretches. Unless they are `borrowed`, each stretch fits in memory.

        Where a stretch is the start of a batch, `each` has been asked for that batch's records.
        """
        raise NotImplementedError

    def batches(self) -> Iterator[Batch]:
        raise NotImplementedError


@tagged("read")
class InputStream(Stream):
    """A source's records, as far as they are this task's. Those not yet handed out can go to another worker.

    With `longest_stride`, it hands out only as many at a time as the task gets through in a moment.
    """

    def __init__(
        self, source: Iterator[InputBatch], context: TaskContext, longest_stride: int | None
    ) -> None:
        self._source = source
        self._context = context
        self._longest = longest_stride
        self._stride = 1

    def _stops(self, item: InputBatch) -> Iterator[int]:
        """Where in the batch each stride ends."""
        self._context.user_context.file = item.path
        if self._longest is None:
            yield item.size
            return
        stop, tracker = 0, self._context.tracker
        if item.place.block == tracker.start[0]:
            stop = max(tracker.start[1] - item.place.first, 0)
        while stop < item.size and tracker.covers(item.place.block, item.place.first + stop):
            # A stride ends where a batch is full, since the records beyond it could not be taken over.
            room = self._longest - tracker.units_begun() % self._longest
            began, taken = time.monotonic(), min(self._stride, item.size - stop, room)
            stop += taken
            yield stop
            slow = time.monotonic() - began > _STRIDE_SECONDS
            self._stride = max(taken // 2, 1) if slow else min(2 * self._stride, self._longest)

    def segments(self, each: Each = records_of) -> Iterator[Iterable[Any]]:
        for item in self._source:
            for stop in self._stops(item):
                yield from self._one_by_one(item, stop, lambda ours: each(_part(item.batch, ours)))  # noqa: B023

    def _one_by_one(
        self, item: InputBatch, stop: int, units: Callable[[range], Iterable[Any]]
    ) -> Iterator[Iterator[Any]]:
        """Iterators over our share of the first `stop` units. What they have not yet given can be taken over."""
        context = self._context
        for ours, permits in context.tracker.offers(item.place, stop):
            context.cursor = cursor = Cursor(item, ours.stop, repeat(True, len(ours)))
            yield compress(compress(units(ours), cursor.countdown), permits)
        context.cursor = None

    def expanded(self, expand: Callable[[Batch], Iterator[tuple[int, Any]]]) -> Iterator[Iterable[Any]]:
        """Segments of what `expand` makes of each batch, which are still handed out by the input's record.

        It gives each result with the position of the record that it comes from, in ascending order.
        """
        waiting: tuple[int, Any] | None = None

        def results_for(positions: Iterator[int]) -> Iterator[Any]:
            nonlocal waiting
            for position in positions:
                while waiting and waiting[0] <= position:
                    if waiting[0] == position:
                        yield waiting[1]
                    waiting = next(results, None)

        for item in self._source:
            self._context.user_context.file = item.path
            results = expand(item.batch)
            waiting = next(results, None)
            yield from map(results_for, self._one_by_one(item, item.size, iter))

    def batches(self) -> Iterator[Batch]:
        for item in self._source:
            for stop in self._stops(item):
                if ours := self._context.tracker.claim(item.place, stop):
                    yield _part(item.batch, ours).traced_to(Origin(item, ours.start))


def _part(batch: Batch, positions: range) -> Batch:
    return batch if len(positions) == batch.size else batch.take(positions)


class RecordStream(Stream):
    """What an operator makes record by record."""

    by_record = True

    def __init__(
        self, segments: Iterable[Iterable[Any]], context: TaskContext, borrowed: bool = True
    ) -> None:
        self._segments = iter(segments)
        self._context = context
        self.borrowed = borrowed

    def segments(self, each: Each = records_of) -> Iterator[Iterable[Any]]:
        return self._segments

    def batches(self) -> Iterator[Batch]:
        context = self._context
        batches: Iterator[Batch] = (
            copied_batches(self.records(), context.budget.batch)
            if self.borrowed
            else map(Rows, filter(None, map(list, self._segments)))
        )
        for batch in batches:
            # What goes wrong with a batch need not concern the record that was read last.
            with context.at(None):
                yield batch


class BatchStream(Stream):
    """What an operator makes batch by batch."""

    def __init__(self, batches: Iterable[Batch], context: TaskContext) -> None:
        self._batches = iter(batches)
        self._context = context

    def segments(self, each: Each = records_of) -> Iterator[Iterable[Any]]:
        return (located(batch, self._context, each) for batch in self._batches)

    def batches(self) -> Iterator[Batch]:
        return self._batches


class CountedStream(Stream):
    """The same records. To count one takes no Python code, only an item from an iterator that knows its length."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.borrowed, self.by_record = stream.borrowed, stream.by_record
        self._countdown = repeat(True, sys.maxsize)
        self._in_batches = 0

    def segments(self, each: Each = records_of) -> Iterator[Iterable[Any]]:
        return map(compress, self._stream.segments(each), repeat(self._countdown))

    def batches(self) -> Iterator[Batch]:
        for batch in self._stream.batches():
            self._in_batches += batch.size
            yield batch

    def count(self) -> int:
        """Those that have been read."""
        return sys.maxsize - length_hint(self._countdown) + self._in_batches


def located(batch: Batch, context: TaskContext, each: Each = records_of) -> Iterator[Any]:
    """The batch's records, such that an error can say where the current one came from."""
    countdown, origin = repeat(True, batch.size), batch.origin
    context.cursor = origin and Cursor(origin.source, origin.position + batch.size, countdown)
    return compress(each(batch), countdown)


_MOST_RECORDS = 4096  # In a batch that is stored or written.


def in_small_batches(stream: Stream) -> Iterator[Batch]:
    for batch in stream.batches():
        if batch.size > _MOST_RECORDS and not has_arrays(batch):
            for start in range(0, batch.size, _MOST_RECORDS):
                yield batch.slice(start, min(start + _MOST_RECORDS, batch.size))
        elif batch.size:
            yield batch
