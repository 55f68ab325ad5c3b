"""One key's values as a reducer gets them: a read-only sequence, on disk if it must be, sorted if asked."""

import pickle
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import Any

from minimr.keys import sort_order
from minimr.shuffle.blobs import Blob
from minimr.shuffle.codec import dumps
from minimr.shuffle.cursor import Segment
from minimr.shuffle.slices import Stretch
from minimr.shuffle.table import Column, Table, gather
from minimr.shuffle.windows import windows
from minimr.tasks.buffers import RowBuffer
from minimr.tasks.calls import Function
from minimr.tasks.context import TaskContext
from minimr.tasks.walk import open_stretch


class DiskValues(Sequence[Any]):
    """Holds one segment in memory at a time."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self._segments = segments
        self._starts = [0, *accumulate(segment.rows for segment in segments)]
        self._held: tuple[int, Column] = (-1, ())

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(segment.load().values for segment in self._segments)

    def __getitem__(self, index: Any) -> Any:
        position = range(len(self))[index]
        if isinstance(position, range):
            return tuple(map(self.__getitem__, position))
        number = bisect_right(self._starts, position) - 1
        held = self._held
        if held[0] != number:
            held = self._held = (number, self._segments[number].load().values)
        return held[1][position - self._starts[number]]

    # In comparisons, messages and output it is the tuple that a smaller key's values would be.
    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, (tuple, DiskValues)) and len(self) == len(other) and tuple(self) == tuple(other)
        )

    def __repr__(self) -> str:
        return f"<{len(self)} values on disk>"

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (list(self),)


def in_memory(values: Sequence[Any], order: Function | None) -> tuple[Any, ...]:
    if order is None or len(values) < 2:
        return tuple(values)
    return tuple(gather([values], sort_order([order(value) for value in values]))[0])


def from_segments(segments: Sequence[Segment], order: Function | None, context: TaskContext) -> Sequence[Any]:
    if sum(segment.rows * segment.row_memory for segment in segments) <= context.budget.data / 4:
        return in_memory(list(DiskValues(segments)), order)
    return DiskValues(segments if order is None else _sorted_on_disk(segments, order, context))


def _sorted_on_disk(segments: Sequence[Segment], order: Function, context: TaskContext) -> list[Segment]:
    file = context.private_file
    buffer = RowBuffer(context, None, file)
    for segment in segments:
        values = segment.load().values
        buffer.add(buffer.nans.unify_all([order(value) for value in values]), values)
    buffer.flush()
    before = file.size
    ordered = [
        Segment(len(table.values), 0, partial(_load, context, file.append(dumps(table.values))))
        for window in windows(Stretch([buffer.runs]), context.reader, context.budget)
        for table in open_stretch(window, context).sorted_tables()
    ]
    context.note_spill(file.size - before)
    return ordered


def _load(context: TaskContext, blob: Blob) -> Table:
    return Table([], [], pickle.loads(context.reader.read(context.private_file.source, [blob])[0]))
