"""`records`: Python objects as a job's input. The master pickles them to disk, and each task carries its share."""

import io
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from importlib.util import source_hash
from itertools import chain, count, islice
from math import ceil, inf
from types import FunctionType
from typing import Any, NamedTuple

from minimr.data.arrays import array_batch
from minimr.data.batch import Batch, InputBatch, Place, Rows
from minimr.data.column import Column, Composite, Pickles, values_of
from minimr.data.columns import Alike, ColumnNames, keys_of, kinds_of, merged_columns
from minimr.data.copying import ATOMS
from minimr.data.frames import schema_of, table_batch
from minimr.data.record_file import RecordBlock, RecordFile
from minimr.data.shapes import copied_batches
from minimr.data.shipping import pickler, ship, unship
from minimr.data.typed import memory_of
from minimr.errors import JobFailed
from minimr.plan.context import PlanContext
from minimr.plan.node import Node
from minimr.plan.pipeline import Pipeline, Records, SourceSpec
from minimr.plan.stages import Planning
from minimr.task.context import TaskContext
from minimr.task.failures import failure_of
from minimr.task.record_ids import RecordIds, content_hash
from minimr.util.tags import tagged

_LARGEST_SPLIT = 4_000_000
_FIRST_TAKEN, _MOST_TAKEN = 16, 10_000  # Records at a time, under a limit.


class Given(Node):
    """`made_from` are files whose readers alone may see these records."""

    keeps_ids = True

    def __init__(self, iterable: Iterable[Any], made_from: Sequence[str] = ()) -> None:
        super().__init__([], None)
        self.iterable = iterable
        self.made_from = made_from
        self._taken: GivenInput | None = None  # From an iterator, which gives its records only once.

    def describe(self) -> str:
        return "read the given records"

    def prepare(self, context: PlanContext) -> None:
        run, is_listed = context.run, isinstance(self.iterable, (list, tuple))
        split_size = run.settings.split_size.bytes if run.settings.split_size else inf
        given = self._taken or GivenInput(self.iterable, run.scratch, int(min(run.budget.batch, split_size)))
        context.input, context.made_from = given, self.made_from
        if run.is_dry:  # Looking at any other iterable could use its records up.
            given.found = keys_of(self.iterable) if is_listed else given.found  # type: ignore[arg-type]
            return
        self._taken = given if isinstance(self.iterable, Iterator) else None
        with run.span("source"):
            given.take(None if context.demand.whole or is_listed else _FIRST_TAKEN)
        context.outcome = given.is_whole  # As it is now, since planning must go alike if it starts again.

    def plan(self, context: PlanContext, inputs: Sequence[Records]) -> Planning[Records]:
        yield from ()
        given, is_whole = context.input, context.run.is_dry or context.outcome
        assert isinstance(given, GivenInput)
        splits = partial(given.sources, min(context.sizing.split_for(given.size), _LARGEST_SPLIT), is_whole)
        sources = [NO_RECORDS] if context.run.is_dry else GivenSplits(splits)
        pipeline = Pipeline(sources, given.size, (self.describe(),), ids=RecordIds(""))
        if is_whole:
            pipeline = pipeline._replace(records=given.records)
        return Records([pipeline], given.found if is_whole else None, is_known=is_whole)


class GivenInput:
    """Takes an iterable's records as far as they are asked for, so that they need neither fit in memory nor end."""

    paths: Sequence[str] = ()
    nodes: Sequence[str] = ()

    def __init__(self, iterable: Iterable[Any], scratch: str, batch_size: int) -> None:
        self.is_whole = False
        self._file = RecordFile.temporary(scratch)
        self._table = table_batch(iterable) or array_batch(iterable)
        # The keys of the dicts so far.
        self.found: ColumnNames = schema_of(self._table) if self._table else ()
        self._batch_size = batch_size
        self._iterable = iterable
        self._records: Iterator[Any] | None = None
        self._failure = ""
        # By their first record, of the batches whose bytes will not serve.
        self._identities: dict[int, Any] = {}

    @property
    def size(self) -> int:
        return self._file.size

    @property
    def records(self) -> int:
        return self._file.records

    @property
    def columns(self) -> ColumnNames:
        return self.found if self.is_whole or not self._file.records else None

    def identity(self) -> bytes | None:
        """Record by record, since the batches depend on `memory`."""
        from hashlib import blake2b

        digest = blake2b()
        for data in _Pickles(self._file, self._file.blocks, {}):
            digest.update(array("q", map(content_hash, unship(data).records())))
        return digest.digest() if self.is_whole else None

    def take(self, total: int | None) -> None:
        """Until it has so many records, or all."""
        if self._failure:
            raise JobFailed(
                f"The iterator given to `records` cannot start over, and failed earlier: {self._failure}"
            )
        if self.is_whole or (total is not None and total <= self._file.records):
            return
        self._failure = "it was interrupted"
        try:
            for batch in self._batches(total):
                # A class of the script's is pickled with a random token, and without the variables that it reads.
                if b"cloudpickle" in (data := ship(batch)):
                    self._identities[self._file.records] = _without_code(batch)
                self._file.append_pickle(data, batch.size)
                if self.found is not None and not self._table:
                    self.found = merged_columns([self.found, batch.names or keys_of(batch.records())])
        except Exception as error:
            self._failure = failure_of(error).message
            raise JobFailed(f"Cannot take the given records: {self._failure}") from error
        self._failure, self.is_whole = "", bool(self._table) or total is None or self._file.records < total

    def _batches(self, total: int | None) -> Iterator[Batch]:
        if table := self._table:
            first = table.slice(0, min(table.size, 100))
            rows = max(1, self._batch_size * first.size // max(len(ship(first)) * 4, 1))
            return (table.slice(start, min(start + rows, table.size)) for start in range(0, table.size, rows))
        if self._records is None:
            self._records = iter(self._iterable)
        records = islice(self._records, total and total - self._file.records)
        if type(self._iterable) in (list, tuple):
            lists = iter(lambda: list(islice(records, _MOST_TAKEN)), [])
            return chain.from_iterable(map(self._of_listed, lists))
        return self._copies(records)

    def _copies(self, records: Iterable[Any]) -> Iterator[Batch]:
        return map(_with_objects, copied_batches(records, self._batch_size))

    def _of_listed(self, records: list[Any]) -> Iterable[Batch]:
        """Nothing changes a list's records meanwhile, so plain values need not be looked at one by one."""
        if not (kinds := kinds_of(records)) <= ATOMS:
            return self._copies(records)
        if len(records) == 1 or memory_of(Alike(records) if len(kinds) == 1 else records) <= self._batch_size:
            return [Rows(records)]
        middle = len(records) // 2
        return chain(self._of_listed(records[:middle]), self._of_listed(records[middle:]))

    def sources(self, split_size: int, all_at_once: bool, multiple: int) -> Iterator[SourceSpec]:
        """At least one. Unless they are `all_at_once`, each is a little larger than the one before."""
        blocks, first = self._file.blocks, 0
        for number in count(1):
            most = inf if all_at_once else first + number * _FIRST_TAKEN
            # The last split may have ended in the middle of a block.
            start = stop = bisect_right(blocks, first, key=lambda block: block.first + block.records)
            end, size = first, 0
            while size < split_size and end < most:
                if stop == len(blocks):
                    self.take(int(min(most, end + _MOST_TAKEN)))
                if stop == len(blocks):
                    break
                block = blocks[stop]
                size, end, stop = size + block.blob[1], block.first + block.records, stop + 1
            end = min(first + ceil((end - first) / multiple) * multiple, self.records)
            if end > first or not first:
                own = blocks[start : bisect_right(blocks, end - 1, key=lambda block: block.first)]
                pickles = _Pickles(self._file, own, self._identities)
                source = GivenSource(pickles, [block.first for block in own], range(first, end))
                yield SourceSpec(source, size, f"the given records from number {first + 1} on", size)
            if end == first:
                return
            first = end


class GivenSplits:
    """Each has a `multiple` of so many records, so that a batch function gets whole batches."""

    def __init__(self, iterate: Callable[[int], Iterator[SourceSpec]], multiple: int = 1) -> None:
        self.iterate = iterate
        self._multiple = multiple

    def __iter__(self) -> Iterator[SourceSpec]:
        return self.iterate(self._multiple)


class _Pickles:
    """Some of a file's batches. They are read only when the task that carries them is sent."""

    def __init__(
        self, file: RecordFile, blocks: Sequence[RecordBlock], identities: Mapping[int, Any]
    ) -> None:
        self._identities = identities
        self._file = file
        self._blocks = blocks

    def __iter__(self) -> Iterator[bytes]:
        return (data for block in self._blocks for data in self._file.pickles(block))

    def identity(self) -> list[Any]:
        return [self._identities.get(block.first) or self._file.pickles(block) for block in self._blocks]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


@tagged("read")
class GivenSource(NamedTuple):
    pickles: Iterable[bytes]  # Of batches.
    firsts: Sequence[int]  # The number, among all given records, of each batch's first.
    numbers: range = range(1)  # Those of its own records. They count as one block, to be divided anywhere.

    def read(self, context: TaskContext) -> Iterator[InputBatch]:
        context.enter("map")
        start, stop = self.numbers.start, self.numbers.stop
        for data, first, following in zip(self.pickles, self.firsts, [*self.firsts[1:], stop]):
            low = max(first, start)
            if not context.tracker.covers(0, low - start):
                return
            if (0, following - start) > context.tracker.start:
                batch = unship(data).between(low - first, following - first)
                place = Place(0, low - start, len(self.numbers), 1)
                yield InputBatch(place, batch, ids=partial(range, low, following))

    def finish(self, context: TaskContext) -> None:
        context.result.records_in = context.records_read()


# An empty input still has one task, so that it gives an output.
NO_RECORDS = SourceSpec(GivenSource([], []), 0, "no records", 0)


def _with_objects(column: Column) -> Any:
    """A plain pickle only names a class of the script's, and a worker must be sent the class itself."""
    if isinstance(column, Composite) and not isinstance(column, Pickles):
        return column.like(list(map(_with_objects, column.parts)), len(column))
    return values_of(column)


def _without_code(batch: Any) -> tuple[bytes, list[Any]]:
    """A digest of its data, and the classes and functions in it."""
    code: list[Any] = []

    def by_number(obj: Any) -> tuple[Any, ...] | None:
        if obj is int or not isinstance(obj, (type, FunctionType)):
            return None
        code.append(obj)
        return int, (len(code),)

    pickler(data := io.BytesIO(), visit=by_number).dump(batch)
    return source_hash(data.getvalue()), code
