"""A join that copies its small side to every worker, and so shuffles nothing."""

import pickle
from collections.abc import Iterator, Sequence
from operator import length_hint
from typing import NamedTuple

from minimr.formats.batch import Split
from minimr.keys import NanKeys
from minimr.shuffle.blobs import Blob
from minimr.shuffle.codec import dumps, pack, unpack
from minimr.shuffle.table import Table
from minimr.tasks.buffers import RowBuffer
from minimr.tasks.context import TaskContext
from minimr.tasks.join import batch_rows, describe_row
from minimr.tasks.join_sides import Side
from minimr.tasks.joined import Joined, Joining
from minimr.tasks.matching import Matcher
from minimr.tasks.packing import Fields, pack_rows
from minimr.tasks.sinks import Destination, Sink
from minimr.tasks.values import column_memory


class Copy(NamedTuple):
    """One split's keys and packed rows, in input order."""

    source: int
    index_blob: Blob
    rows: int
    memory: int
    row_memory: float  # In the batch with the largest rows.
    has_nan: bool

    def tables(self, context: TaskContext, nans: NanKeys) -> Iterator[Table]:
        """Their keys are neither sorted nor distinct."""
        blobs = pickle.loads(context.reader.read(self.source, [self.index_blob])[0])
        for blob in blobs:
            keys, rows = map(unpack, pickle.loads(context.reader.read(self.source, [blob])[0]))
            yield Table(nans.unify_all(keys) if self.has_nan else keys, [1] * len(keys), rows)


class CopyTask(NamedTuple):
    split: Split
    side: Side

    def run(self, context: TaskContext) -> None:
        context.enter("map")
        nans, blobs = NanKeys(), []
        keys: list[object] = []
        rows: list[object] = []
        total = pending = 0
        row_memory = 0.0
        for more_keys, columns in self.side.read(self.split, context, nans):
            more_rows = pack_rows(columns, len(more_keys))
            keys += more_keys
            rows += more_rows
            memory = column_memory(more_keys) + column_memory(more_rows)
            total, pending = total + memory, pending + memory
            row_memory = max(row_memory, memory / max(len(more_keys), 1))
            context.outcome.records_out += len(more_keys)
            if pending >= context.budget.batch:
                blobs.append(context.file.append(dumps((pack(keys), pack(rows)))))
                keys, rows, pending = [], [], 0
        blobs.append(context.file.append(dumps((pack(keys), pack(rows)))))
        index = context.file.append(dumps(blobs))
        count = context.outcome.records_out
        context.outcome.value = Copy(context.file.source, index, count, total, row_memory, bool(nans.seen))


class SortCopyTask(NamedTuple):
    """Turns a side that proved too large to copy into runs, without calling the user's functions again."""

    copy: Copy

    def run(self, context: TaskContext) -> None:
        context.enter("route")
        buffer = RowBuffer(context, None, context.file)
        for table in self.copy.tables(context, buffer.nans):
            buffer.add(table.keys, table.values)
        buffer.close()
        context.outcome.records_in = context.outcome.records_out = self.copy.rows


class BroadcastJoinTask(NamedTuple):
    split: Split
    side: Side
    copies: Sequence[Copy]
    destination: Destination
    joining: Joining

    def run(self, context: TaskContext) -> None:
        if "matcher" not in context.cache:
            context.enter("shuffle")
            nans = NanKeys()
            tables = [table for copy in self.copies for table in copy.tables(context, nans)]
            context.cache["matcher"] = Matcher(self.joining, 1 - self.side.number, tables), nans
            del tables
        matcher, nans = context.cache["matcher"]
        context.enter("join")
        sink = self.destination.open(context)
        batch = batch_rows(max(copy.row_memory for copy in self.copies), context)
        for keys, columns in self.side.read(self.split, context, nans):
            for joined in matcher.rows(matcher.pairs(keys), Fields(columns, len(columns)), batch):
                _deliver(joined, sink, context)
            if sink.full:
                context.outcome.records_in = context.records_read()
                break
        sink.close()


def _deliver(joined: Joined, sink: Sink, context: TaskContext) -> None:
    if not sink.calls_user_code:
        sink.write_joined(joined)
        return
    rows = joined.rows()
    remaining = iter(rows)
    context.subject = lambda: describe_row(rows[-1 - length_hint(remaining)])
    sink.feed(remaining)
    context.subject = str
