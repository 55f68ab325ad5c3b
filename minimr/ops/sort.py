"""`order_by`: a shuffle under the sort key, whose reducers get ranges of keys in order and only merge."""

from collections.abc import Callable, Iterator, Sequence
from datetime import date
from functools import partial
from typing import Any, NamedTuple

from minimr.data import kernels
from minimr.data.batch import InputBatch, Tuples, as_batch
from minimr.data.column import Column, Descending, Positions, take, value_at
from minimr.data.columns import ColumnNames, Names, present
from minimr.data.fields import Field, KeyFields, comparable
from minimr.plan.context import PlanContext
from minimr.plan.node import Node, both, check_fields
from minimr.plan.pipeline import Pipeline, Records, SourceSpec
from minimr.plan.settings import Distribution, PlanStep
from minimr.plan.shuffle import Shuffle
from minimr.plan.stages import Planning
from minimr.shuffle.map_output import ExternalSorter
from minimr.shuffle.reader import KeyRange, Slice
from minimr.shuffle.slices import merged, read_slices, rows_in
from minimr.task.context import TaskContext
from minimr.task.fields import FieldReader
from minimr.task.stream import CountedStream, Stream
from minimr.util.tags import tagged

_LARGEST_SMALL_TOP = 100_000
_ORDERED = (int, float, str, bytes, date)  # Two values of one of these compare as keys do, or not at all.
_BATCH_SIZE = 4096  # Few enough to stay in the cache on their way through the operators.


class Sort(Node):
    """A term is a field, or text such as "price desc". Before a limit, each task keeps only its first records."""

    def __init__(self, source: Node, step: PlanStep, terms: Sequence[Field]) -> None:
        fields, self.descends = zip(*map(order_term, terms))
        self.terms, self.compares = KeyFields(fields, True), fields
        super().__init__([source], step, self.terms.functions)

    def columns(self, inputs: Sequence[ColumnNames]) -> ColumnNames:
        check_fields(self.terms.fields, inputs[0], "order_by")
        return inputs[0]

    def needs(self, wanted: Names) -> list[Names]:
        return [both(wanted, self.terms.names)]

    def describe(self) -> str:
        terms = zip(self.terms.fields, self.descends)
        return "order_by " + ", ".join(
            f"{KeyFields.of(field)}{' desc' if down else ''}" for field, down in terms
        )

    def plan(self, context: PlanContext, inputs: Sequence[Records]) -> Planning[Records]:
        records, top = inputs[0], context.demand.top
        needed = present(records.columns, self.needs(context.demand.columns)[0]) if records.uniform else None
        sink = SortSink(self.terms, self.descends, top, needed, context.name)
        first = "" if top is None else f" the first {top:,}"
        maps = yield from context.end(records, sink, f"shuffle{first} for {self.describe()}")
        are_few = top is not None and top <= _LARGEST_SMALL_TOP
        reducers = 1 if are_few else context.distribution.reducers
        shuffle = Shuffle(context, 0, Distribution(reducers, context.run.auto, False))
        shares = yield from shuffle.share([maps], in_order=True, how=None, cuttable=True)
        sources = [SourceSpec(SortedSource(own)) for own in shares.key_ranges]
        lines = (f"read {maps.name} in order",)
        pipeline = Pipeline(sources, maps.size, lines, (), "sort", context.step, shares.needs, not are_few)
        return records._replace(pipelines=[pipeline], stored=None)


@tagged("sort", sink=True)
class SortSink(NamedTuple):
    """Shuffles each record under its sort key."""

    terms: KeyFields
    descends: Sequence[bool]
    top: int | None  # If set, only so many of the first are wanted.
    columns: ColumnNames  # If every record has the same ones: those that are needed.
    step: str

    def write(self, stream: Stream, context: TaskContext) -> None:
        sorter = ExternalSorter(context, None, context.file, self.top)
        reader = FieldReader(self.terms.fields, self.step, context)
        narrower = FieldReader(self.columns or (), self.step, context)
        counted = CountedStream(stream)
        drops = None if self.top is None else partial(self._is_out, sorter)
        for columns, batch in reader.columns(counted, with_records=True, drops=drops):
            columns = list(map(comparable, columns))
            # Before a limit, most records cost one comparison, and are never sorted.
            if (contenders := self._contenders(columns[0], sorter.last_of_top)) is not None:
                columns, batch = [take(column, contenders) for column in columns], batch.take(contenders)
            terms = [
                Descending([column], batch.size) if down else column
                for column, down in zip(columns, self.descends)
            ]
            if batch.size:
                keys = Tuples(terms, batch.size) if len(terms) > 1 else terms[0]
                sorter.add(keys, narrower.table(batch) if self.columns else batch)
        sorter.close()
        context.result.records_out = counted.count()

    def _first_term(self, keys: Column) -> Column:
        term = keys.parts[0] if len(self.descends) > 1 else keys
        return term.parts[0] if self.descends[0] else term

    def _is_out(self, sorter: ExternalSorter, terms_of: Callable[[Any], Any]) -> Callable[[Any], bool] | None:
        """Tells a record that is sure to come after the last of the top so far, by the first value in its key."""
        if sorter.last_of_top is None:
            return None
        limit = value_at(self._first_term(sorter.last_of_top), 0)
        term_of = terms_of if len(self.descends) == 1 else _first_of(terms_of)
        while type(limit) is tuple and limit:
            limit, term_of = limit[0], _first_of(term_of)
        if (kind := type(limit)) not in _ORDERED:
            return None
        if self.descends[0]:
            return lambda record: type(term := term_of(record)) is kind and term < limit
        return lambda record: type(term := term_of(record)) is kind and term > limit

    def _contenders(self, first_term: Column, last: Column | None) -> Positions | None:
        """The records that may come before the `last` of the top so far. None stands for all."""
        if last is None:
            return None
        last = self._first_term(last)
        while isinstance(first_term, Tuples) and isinstance(last, Tuples) and first_term.parts and last.parts:
            first_term, last = first_term.parts[0], last.parts[0]
        return kernels.at_most(first_term, value_at(last, 0), self.descends[0])


def _first_of(tuple_of: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda record: items[0] if type(items := tuple_of(record)) is tuple and items else None


@tagged("sort")
class SortedSource(NamedTuple):
    """Gives the records that were shuffled under their sort keys."""

    key_ranges: Sequence[KeyRange]

    def read(self, context: TaskContext) -> Iterator[InputBatch]:
        for part in read_slices(self.key_ranges, (), context):
            context.enter("write")
            data, first, total = part.data, 0, rows_in(part.data)
            for groups in (
                [merged(data)] if isinstance(data, Slice) else (own.load() for own in data.sides[0])
            ):
                for start in range(0, groups.rows, _BATCH_SIZE):
                    batch = as_batch(take(groups.values, range(start, min(start + _BATCH_SIZE, groups.rows))))
                    yield InputBatch(part.place(total, first), batch)
                    first += batch.size

    def finish(self, context: TaskContext) -> None:
        context.result.records_in = context.tracker.close()


def order_term(term: Any) -> tuple[Field, bool]:
    """The field in a term such as "price desc", and whether it descends."""
    if not isinstance(term, str):
        return term, False
    name, _, direction = term.strip().rpartition(" ")
    if not name or direction.lower() not in ("asc", "desc"):
        return term.strip(), False
    return name.strip(), direction.lower() == "desc"
