"""What all reduce-side tasks share: walking their stretches slice by slice, within the lease."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minimr.formats.batch import Place
from minimr.keys import Key, Rank, rank
from minimr.shuffle.slices import LoneKey, Slice, Stretch, StretchReader
from minimr.tasks.context import TaskContext


class Step(NamedTuple):
    """One slice of a walk."""

    stretch: int
    block: int
    blocks: int
    data: Slice | LoneKey

    def place(self, units: int, first: int = 0) -> Place:
        return Place(self.block, first, units, self.blocks)


def open_stretch(stretch: Stretch, context: TaskContext) -> StretchReader:
    reader = StretchReader(stretch, context.reader, context.budget)
    before = context.private_file.size
    if reader.too_wide():
        with context.interlude("merge"):
            reader.narrow(context.private_file)
        context.note_spill(context.private_file.size - before)
    return reader


def walk(stretches: Sequence[Stretch], watched: Sequence[Key], context: TaskContext) -> Iterator[Step]:
    """The slices that reach into the lease. Counts the records of the `watched` keys on the way."""
    context.enter("shuffle")
    readers = [open_stretch(stretch, context) for stretch in stretches]
    spans = [(number, span) for number, reader in enumerate(readers) for span in reader.spans()]
    ranks = list(map(rank, watched))
    for block in range(context.lease.start[0], len(spans)):
        if not context.lease.covers(block):
            break
        number, (low, high) = spans[block]
        context.subject = str
        context.enter("shuffle")
        data = readers[number].read((low, high))
        if context.lease.opens(block):
            for position, key in enumerate(ranks):
                if (key == low[0] == high[0] or low < (key, 1) < high) and (rows := _rows_of(key, data)):
                    first_piece = not isinstance(data, LoneKey) or data.first_piece
                    context.outcome.watched[position] = rows if first_piece else 0
        if any(data.sides):
            yield Step(number, block, len(spans), data)
        if block + 1 == len(spans) or spans[block + 1][0] != number:
            readers[number].sides.clear()


def _rows_of(key: Rank, data: Slice | LoneKey) -> int:
    if isinstance(data, LoneKey):
        return sum(data.totals)
    rows = 0
    for table in (table for side in data.sides for table in side):
        position = bisect_left(table.keys, key, key=rank)
        if position < len(table.keys) and rank(table.keys[position]) == key:
            rows += table.counts[position]
    return rows


def rows_in(data: Slice | LoneKey) -> int:
    if isinstance(data, LoneKey):
        return sum(segment.rows for side in data.sides for segment in side)
    return sum(sum(table.counts) for side in data.sides for table in side)
