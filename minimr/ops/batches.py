"""`map_batches`: a function of the user's, called for many records at a time.

A batch is gathered as a list of parts, each a `Batch` that knows where it came from. It becomes a list, a
DataFrame, an Arrow table or a dict of arrays only for the call.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Any

from minimr.data.arrays import array_batch, to_numpy
from minimr.data.batch import Batch, Rows
from minimr.data.columns import ColumnNames
from minimr.data.frames import array_values, table_batch, to_arrow, to_pandas
from minimr.data.schema import Schema, types_of
from minimr.data.shapes import copied_batches
from minimr.errors import JobFailed, brief
from minimr.ops.given import GivenSplits
from minimr.ops.group import Group
from minimr.ops.map import Apply
from minimr.ops.read import Read
from minimr.plan.context import PlanContext
from minimr.plan.node import upstream
from minimr.plan.pipeline import Pipeline, Records
from minimr.plan.stages import Planning
from minimr.task.calling import CallGuard, Calling, Tries, may_skip
from minimr.task.context import TaskContext
from minimr.task.failures import StepError
from minimr.task.operator import Function
from minimr.task.pacing import CallOptions
from minimr.task.sharing import are_immutable, copy_of
from minimr.task.stream import BatchStream, Stream
from minimr.util.tags import tagged

if TYPE_CHECKING:
    from minimr.task.threads import CallPool

Parts = list[Batch]

_CONVERSIONS = {"pandas": to_pandas, "arrow": to_arrow, "numpy": to_numpy}
# So many calls for single records that fail alike, with no success in between, are taken for an outage.
_OUTAGE_CALLS = 32
_LEAST_OUTAGE_RECORDS = 4


class MapBatches(Calling):
    name = "map_batches"
    schema: ColumnNames = None  # Of its input, so that every table has the same columns and types.

    # The state of one attempt, which has its own copy of the operator.
    _memory = 0
    _pool: "CallPool | None" = None
    _failing_alike: tuple[str, int] = ("", 0)  # An error, and on how many records in a row it has come.
    _any_passed = False  # Of the batch that is being halved.

    def __init__(
        self, function: Function, size: int, format: str, options: CallOptions = Calling.options
    ) -> None:
        super().__init__(function, options)
        self.size = self.reads_ahead = size
        self.format = format

    def apply(self, stream: Stream, context: TaskContext) -> Stream:
        return BatchStream(copy(self)._batches(stream, context), context)

    @tagged("convert")
    def _batches(self, stream: Stream, context: TaskContext) -> Iterator[Batch]:
        self._memory = context.budget.batch
        batches = self._in_turn(self._gathered(stream, context), context)
        if self.options.threads:
            self._pool = self.new_pool(context)
            results = self.threaded(batches, self._pool, context)
        else:
            results = (self.outcome(parts, Tries(self, parts, context).run, context) for parts in batches)
        for own in results:
            with context.at(None):
                yield from own

    def _gathered(self, stream: Stream, context: TaskContext) -> Iterator[Parts]:
        """Each with `size` records, but for the last."""
        parts: Parts = []
        room = self.size
        for batch in _singly(stream, context) if stream.by_record else stream.batches():
            while batch.size >= room:
                yield [*parts, batch.between(0, room)]
                batch, parts, room = batch.between(room, batch.size), [], self.size
            if batch.size:
                parts.append(batch)
                room -= batch.size
        if parts:
            yield parts

    def _in_turn(self, batches: Iterable[Parts], context: TaskContext) -> Iterator[Parts]:
        """Makes each batch the task's place in the input, for as long as it is worked on."""
        tracker, begun = context.tracker, 0
        for whole in batches:
            units, begun = tracker.units_begun() - begun, tracker.units_begun()
            # Halving would cost a worker each time, so a batch that has cost one is taken record by record.
            is_suspect = context.trace and _size(whole) > 1 and self.guard(whole, context).is_suspect
            for parts in _cut(whole, range(_size(whole) + 1)) if is_suspect else [whole]:
                with tracker.in_multiples_of(units), _at(parts, context):
                    yield parts

    def caller(self, context: TaskContext) -> Callable[[Parts], Any]:
        # The function may change its records before it fails, and will get them again.
        gets_copies = context.is_guarded or bool(self.options.retry)
        return lambda parts: self.function(self._converted(parts, gets_copies))

    @tagged("convert")
    def _converted(self, parts: Parts, copies: bool) -> Any:
        if self.format != "list":
            if copies:
                parts = [own if own.names else Rows(_copies(own.records())) for own in parts]
            return _CONVERSIONS[self.format](parts, self.schema)
        records = [record for part in parts for record in part.records()]
        return _copies(records) if copies else records

    def copy(self, record: Parts) -> Parts:
        return record  # Each call makes its own.

    def size_of(self, record: Parts) -> int:
        return _size(record)

    @tagged("convert")
    def outputs(self, record: Parts, result: Any) -> list[Batch]:
        if (table := table_batch(result, self.schema) or array_batch(result)) is not None:
            return [table]
        if (values := array_values(result)) is not None:
            return [Rows(values)]
        may_be_none = result is None and self.format == "list"
        if isinstance(result, (Mapping, str, bytes, tuple)) or not (
            isinstance(result, Iterable) or may_be_none
        ):
            raise JobFailed(
                f"The function returned a value of type {type(result).__name__}: {brief(result)}. "
                "Return a list of records, a DataFrame, an Arrow table or a dict of arrays."
            )
        if not isinstance(result, Iterator):
            return list(copied_batches(() if result is None else result, self._memory))
        batches: list[Batch] = []
        for is_table, items in groupby(map(self._yielded, result), lambda item: isinstance(item, Batch)):
            batches += items if is_table else copied_batches(items, self._memory)  # noqa: B031
        return batches

    def _yielded(self, item: Any) -> Any:
        """A `Batch` if it stands for several records."""
        table = array_batch(item) if self.format == "numpy" else None
        return table or table_batch(item, self.schema) or item

    def subject(self, record: Parts) -> Any:
        return record[0].slice(0, 1).records()[0]

    def guard(self, record: Parts, context: TaskContext) -> CallGuard:
        return CallGuard(self.step, self.subject(record), context, is_batch=_size(record) > 1)

    def passed(self, record: Parts, context: TaskContext) -> None:
        super().passed(record, context)
        self._failing_alike, self._any_passed = ("", 0), True

    def failed(self, record: Parts, error: Exception, context: TaskContext) -> Iterable[Any]:
        """Under `max_errors`, halves the batch until its bad records are alone, and skips those."""
        size = _size(record)
        if may_skip(error, context):
            self._any_passed = False
            return list(self._searched(record, error, context))
        failure = context.failure(self.step, self.subject(record))
        if size == 1:
            raise failure from error
        last = record[-1].between(record[-1].size - 1, record[-1].size).origin
        end = f" that ends in {last.source.path}, line {last.line}" if last and last.line else ""
        raise StepError(f"in a batch of {size:,} records{end}; the first is\n  {failure}") from error

    def _searched(self, parts: Parts, error: Exception, context: TaskContext) -> Iterator[Batch]:
        """The results for the good records of a batch that has failed."""
        size = _size(parts)
        if size == 1 or not may_skip(error, context):
            with _at(parts, context):
                yield from self._skipped(parts, error, context)
            return
        # Both halves are called before either is searched, so that a good one shows early that the service is up.
        halves = list(_cut(parts, [0, size // 2, size]))
        for half, outcome in zip(halves, [self._try(half, context) for half in halves]):
            yield from self._searched(half, outcome, context) if isinstance(outcome, Exception) else outcome

    def _try(self, parts: Parts, context: TaskContext) -> Iterable[Batch] | Exception:
        with _at(parts, context):
            # Several records are called again anyway, as halves.
            tries = Tries(self, parts, context, may_retry=_size(parts) == 1)
            try:
                outputs = (
                    self._pool.submit(tries, context.user_context.file).result()
                    if self._pool
                    else tries.run()
                )
            except Exception as error:
                return error
        self.passed(parts, context)
        return outputs

    def _skipped(self, parts: Parts, error: Exception, context: TaskContext) -> Iterable[Batch]:
        if not may_skip(error, context):
            return self.failed(parts, error, context)
        text = re.sub("0x[0-9a-f]+", "", f"{type(error)} {error}")  # Without the addresses of objects.
        records = self._failing_alike[1] + 1 if text == self._failing_alike[0] else 1
        self._failing_alike = text, records
        enough = max(_OUTAGE_CALLS // (self.options.retry + 1), _LEAST_OUTAGE_RECORDS)
        if records >= enough and not self._any_passed and self.size > 1:
            raise StepError(
                f"{context.failure(self.step, self.subject(parts))}\n  {records} records in a row have failed like "
                "this, each alone, so the fault is not the records'. `max_errors` skips no more."
            ) from error
        return super().failed(parts, error, context)


@contextmanager
def _at(parts: Parts, context: TaskContext) -> Iterator[None]:
    files = {part.origin and part.origin.source.path for part in parts}
    reading, context.user_context.file = context.user_context.file, files.pop() if len(files) == 1 else None
    with context.at(parts[0].origin):
        yield
    context.user_context.file = reading


def _copies(records: Sequence[Any]) -> list[Any]:
    return list(records if are_immutable(map(type, records)) else map(copy_of, records))


def _singly(stream: Stream, context: TaskContext) -> Iterator[Batch]:
    """Each record as a batch, which remembers where it came from."""
    for record in stream.records():
        batch = Rows([copy_of(record) if stream.borrowed else record])
        batch.origin = context.origin
        yield batch


def _size(parts: Parts) -> int:
    return sum(part.size for part in parts)


def _cut(parts: Parts, bounds: Sequence[int]) -> Iterator[Parts]:
    """The records from each bound to the next."""
    for start, stop in pairwise(bounds):
        piece = []
        for part in parts:
            if start < part.size and stop > 0:
                piece.append(part.between(max(start, 0), min(stop, part.size)))
            start, stop = start - part.size, stop - part.size
        yield piece


class ApplyToBatches(Apply):
    operator: MapBatches

    def plan(self, context: PlanContext, inputs: Sequence[Records]) -> Planning[Records]:
        def in_whole_batches(pipeline: Pipeline) -> Pipeline:
            splits = pipeline.sources
            if isinstance(splits, GivenSplits) and all(own.gives_result for own in pipeline.operators):
                return pipeline._replace(sources=GivenSplits(splits.iterate, self.operator.size))
            return pipeline

        records = inputs[0]
        # Only reading all of a JSON file tells its keys, and each table must have them all.
        if (
            records.columns is None
            and self.operator.format != "list"
            and context.demand.whole
            and self._gets_documents()
        ):
            records = yield from context.store(records._replace(step=context.step), with_lines=True)
        pipelines = list(map(in_whole_batches, records.pipelines))
        return (yield from super().plan(context, [records._replace(pipelines=pipelines)]))

    def _gets_documents(self) -> bool:
        """Whether its records are as they were read, so that no function has chosen their keys."""
        earlier = upstream(self.inputs)
        return any(isinstance(node, Read) for node in earlier) and not any(
            isinstance(node, Group) or (isinstance(node, Apply) and not node.operator.passes_records)
            for node in earlier
        )

    def operator_for(self, records: Records) -> Calling:
        if self.operator.format == "list" or not records.columns:
            return self.operator
        operator = copy(self.operator)
        operator.schema = Schema(records.columns, types_of(records.columns))
        return operator

    def describe(self) -> str:
        return f"{super().describe()}, {self.operator.size:,} records at a time as {self.operator.format}"
