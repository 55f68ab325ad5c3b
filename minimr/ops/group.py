"""`group_by` and `reduce_by_key`: MapReduce itself.

    map       A `GroupSink` takes a key and a value from each record.
    combine   With a combiner or a built-in reducer, it merges the values of a key as far as it has them.
    shuffle   It writes them as runs, sorted by key. The partitioner gives each reducer some ranges of keys.
    reduce    A `GroupSource` merges all runs' shares of those ranges, and `Reduce` calls the function for each key.

>>> import minimr
>>> pairs = minimr.records([("a", 1), ("b", 2), ("a", 3)])
>>> pairs.reduce_by_key(lambda key, values: [(key, values)]).collect(workers=0)
[('a', (1, 3)), ('b', (2,))]
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from minimr.data.batch import Batch, Columns, InputBatch, Tuples, named_key, parts_of
from minimr.data.column import Column, concat, has_arrays, take, values_of
from minimr.data.columns import ColumnNames, Names
from minimr.data.fields import KeyFields
from minimr.data.shapes import copied_pairs
from minimr.data.typed import typed
from minimr.keys import Key
from minimr.ops.aggregates import Sum
from minimr.ops.group_values import Combine, LoadValues, with_sorted_values
from minimr.ops.hot_keys import plan_reducers, state_of_segments
from minimr.ops.map import FlatMap
from minimr.ops.statistics import compared
from minimr.ops.user_aggregate import UserAggregate, finished, folded, planned, users_code_in
from minimr.ops.value_key import ValueKey
from minimr.plan.context import PlanContext
from minimr.plan.node import Node, both, check_fields
from minimr.plan.pipeline import Records
from minimr.plan.settings import PlanStep
from minimr.plan.shuffle import Shuffle
from minimr.plan.stages import Done, Planning
from minimr.shuffle.aggregate import Aggregate
from minimr.shuffle.counting import count_ones
from minimr.shuffle.groups import Groups
from minimr.shuffle.map_output import CombiningSorter, sorter_for
from minimr.shuffle.reader import KeyRange, Slice, SpilledGroup
from minimr.shuffle.runs import Routing
from minimr.shuffle.slices import NumberedSlice, merged, read_slices, rows_in
from minimr.task.context import TaskContext
from minimr.task.fields import FieldReader
from minimr.task.operator import Function
from minimr.task.stream import Stream
from minimr.util.callables import function_name
from minimr.util.tags import tagged

_AGGREGATED_AT_ONCE = 32_768
_BATCH_SIZE = 1024  # Few enough to stay in the cache on their way through the operators.


class Group(Node):
    """Brings each key's values together and reduces them. Without a `key`, the records are `(key, value)` pairs.

    The `reducer` is a function, an `Aggregate` or a built-in one's name. `sort_values` is a key, or whether to sort.
    With `in_order`, the keys come out sorted.
    """

    def __init__(
        self,
        source: Node,
        step: PlanStep,
        key: KeyFields | None,
        value: KeyFields,
        reducer: Function | Aggregate | str,
        combine: Function | None,
        sort_values: ValueKey | bool,
        in_order: bool,
    ) -> None:
        by_key = [*users_code_in(reducer), *users_code_in(combine)]
        by_key += sort_values.key.functions if isinstance(sort_values, ValueKey) else []
        super().__init__([source], step, [*(key.functions if key else ()), *value.functions], by_key)
        self.key = key
        self.value = value
        self.reducer = reducer
        self.combine = combine
        self.sort_values = sort_values
        self.in_order = in_order
        order = sort_values if isinstance(sort_values, ValueKey) else reducer
        self.compares = compared(value.fields, order) if key else ()

    def plan(self, context: PlanContext, inputs: Sequence[Records]) -> Planning[Records]:
        reducer, built_in = self.reducer, None
        if not callable(reducer):
            built_in = planned(reducer, context)
            if (
                self.sort_values and built_in.minds_order
            ):  # Then it must wait for all values, like a function.
                whole = built_in.own if isinstance(built_in, UserAggregate) else built_in
                reducer, built_in = listed if reducer == "list" else partial(_aggregated, whole), None
        aggregate = Combiner(Combine(self.combine).in_step(context.name)) if self.combine else built_in
        shuffle = Shuffle(context, inputs[0].size)
        maps = yield from map_by_key(shuffle, inputs[0], self.key, self.value, aggregate)
        name = function_name(self.reducer) if callable(self.reducer) else planned(self.reducer, context).name
        line = f"reduce the keys of {maps.name} with {name}"
        groups = yield from plan_reducers(
            shuffle,
            maps,
            aggregate,
            GroupSource(built_in, sorts_values=self.sort_values is True and not built_in),
            line,
            self.in_order,
        )
        if isinstance(built_in, UserAggregate):
            groups = context.apply(groups, LoadValues(False, were_combined=True))
            return context.apply(groups, Reduce(partial(_finished, built_in.own), built_in.own))
        if not callable(reducer):
            return groups
        groups = context.apply(groups, LoadValues(self.sort_values, bool(self.combine)))
        return context.apply(groups, Reduce(reducer, self.reducer))

    def prepare(self, context: PlanContext) -> None:
        context.note_shuffle(in_order=self.in_order)

    def columns(self, inputs: Sequence[ColumnNames]) -> ColumnNames:
        check_fields([*(self.key.fields if self.key else ()), *self.value.fields], inputs[0], "group_by")
        return None

    def needs(self, wanted: Names) -> list[Names]:
        return [both(self.key.names, self.value.names) if self.key else None]

    def describe(self) -> str:
        return f"group by {self.key or 'key'}"


def map_by_key(
    shuffle: Shuffle, records: Records, key: KeyFields | None, value: KeyFields, aggregate: Aggregate | None
) -> Planning[Done]:
    combiner = aggregate if aggregate and aggregate.shrinks else None
    sink = GroupSink(shuffle.routing, combiner, key, value, shuffle.context.name)
    what = f"{'combined values ' if combiner else ''}by {'key' if key is None else str(key) or 'one key'}"
    return shuffle.context.end(records, sink, shuffle.describe(what))


@tagged("shuffle", sink=True)
class GroupSink(NamedTuple):
    """Shuffles values by key. Without a `key`, the records are `(key, value)` pairs."""

    routing: Routing | None
    aggregate: Aggregate | None  # Combines a key's values before they are shuffled.
    key: KeyFields | None
    value: KeyFields
    step: str

    @property
    def counts_input(self) -> bool:
        return self.key is None

    def write(self, stream: Stream, context: TaskContext) -> None:
        sorter = sorter_for(context, self.routing, self.aggregate)
        if self.key is None:
            records = stream.records()
            if type(self.aggregate) is Sum and isinstance(sorter, CombiningSorter):
                records = count_ones(records, sorter, context)
            pairs = copied_pairs(records, context.budget.batch)
        else:
            reader = FieldReader([*self.key.fields, *self.value.fields], self.step, context)
            pairs = reader.pairs(stream, self.key, self.value)
        for keys, values in pairs:
            context.result.records_out += len(keys)
            with context.at(None):
                sorter.add(
                    keys, values if context.uses_arrow or not has_arrays(values) else values_of(values)
                )
        sorter.close()


@tagged("shuffle")
class GroupSource(NamedTuple):
    """Gives `(key, values)` for each key of its ranges, in key order; or with an `aggregate`, `(key, result)`."""

    aggregate: Aggregate | None
    names: tuple[Sequence[str], Sequence[str]] | None = (
        None  # The key's and the result's, to give dicts instead.
    )
    sorts_values: bool = False
    key_ranges: Sequence[KeyRange] = ()
    watched: Sequence[Key] = ()  # The hot keys, whose records it counts for the run record.
    folded: frozenset[int] = frozenset()  # Key ranges that hold states even though the maps did not combine.

    def read(self, context: TaskContext) -> Iterator[InputBatch]:
        tracker, aggregate = context.tracker, self.aggregate and self.aggregate.in_task(context)
        for part in read_slices(self.key_ranges, self.watched, context):
            data = part.data
            # A key that does not fit in memory has one value here, which says where its values are.
            groups = merged(data) if isinstance(data, Slice) else Groups([data.key()], [0, 1], [data])
            context.enter("reduce")
            if self.sorts_values:
                groups = with_sorted_values(groups, has_arrays(groups.values))
            first, begun = 0 if tracker.opens(part.block) else tracker.start[1], tracker.units_begun()
            try:
                for start, some in groups.in_pieces(
                    first, _AGGREGATED_AT_ONCE if self.aggregate else _BATCH_SIZE
                ):
                    if not tracker.covers(part.block, start):
                        break
                    place = part.place(len(groups.keys), start)
                    if aggregate:
                        item = InputBatch(place, self._aggregated(aggregate, some, part, context))
                        yield item if self.names else item._replace(describe=named_key)
                    else:
                        values = list(some.tuples()) if isinstance(data, Slice) else [data]
                        yield InputBatch(place, Tuples([some.keys, values], len(values)), describe=named_key)
            finally:
                if done := tracker.units_begun() - begun:
                    rows = groups.bounds[first + done] - groups.bounds[first]
                    context.result.records_in += rows if isinstance(data, Slice) else rows_in(data)

    def _aggregated(
        self, aggregate: Aggregate, groups: Groups, part: NumberedSlice, context: TaskContext
    ) -> Batch:
        are_states = aggregate.shrinks or part.key_range in self.folded
        if isinstance(part.data, SpilledGroup) and not aggregate.merges:
            states = aggregate.fold_spilled(part.data.sides[0], context)
        elif isinstance(part.data, SpilledGroup):
            states = state_of_segments(part.data.sides[0], aggregate, are_states)
        else:
            states = aggregate.merge_groups(groups) if are_states else aggregate.fold_groups(groups)
        keys, results = groups.keys, aggregate.finish_all(states)
        if self.names is None:
            return Tuples([keys, results], len(keys))
        key_names, result_names = self.names
        key_parts = parts_of(keys, len(key_names)) if len(key_names) > 1 else [keys] * len(key_names)
        return Columns([*key_names, *result_names], [*key_parts, *results.parts], len(keys))

    def finish(self, context: TaskContext) -> None:
        context.result.keys = context.tracker.close()


class Reduce(FlatMap):
    name = role = "reduce"
    by_key = True

    def __init__(self, function: Function, given: object = None) -> None:
        """If the job has `given` an `Aggregate`, its methods are what the profiler is to time."""
        super().__init__(function)
        if isinstance(given, Aggregate):
            self.functions = given.finish, given.add

    def caller(self, context: TaskContext) -> Callable[[Any], Any]:
        function = self.function
        return lambda group: function(*group)


@tagged("aggregate")
class Combiner(Aggregate):
    """A user's combiner in the shape of the built-in reducers."""

    name = "combiner"

    def __init__(self, combine: Combine, context: TaskContext | None = None) -> None:
        self._combine = combine
        self._context = context

    def in_task(self, context: TaskContext) -> Aggregate:
        return Combiner(self._combine, context)

    def fold_groups(self, groups: Groups) -> Column:
        """A combined value is a value again, so states merge in the same way."""
        assert self._context is not None
        if groups.are_single:
            return groups.values
        # A key's only value needs no call, and so need not become a Python object.
        several = groups.with_over(groups.sizes(), 1)
        some = groups if len(several) == len(groups.keys) else groups.only(several)
        states = list(self._combine.results(zip(values_of(some.keys), some.tuples()), self._context))
        if some is groups:
            return states
        positions = list(groups.bounds[:-1])
        for number, position in enumerate(several, groups.rows):
            positions[position] = number
        return take(concat([groups.values, typed(states, has_arrays(groups.values))]), positions)

    merge_groups = fold_groups


def listed(key: Key, values: Sequence[Any]) -> list[tuple[Key, list[Any]]]:
    return [(key, list(values))]


def _aggregated(aggregate: Aggregate, key: Key, values: Sequence[Any]) -> list[tuple[Key, Any]]:
    return _finished(aggregate, key, (folded(aggregate, key, values),))


def _finished(aggregate: Aggregate, key: Key, state: tuple[Any]) -> list[tuple[Key, Any]]:
    return [(key, finished(aggregate, state))]
