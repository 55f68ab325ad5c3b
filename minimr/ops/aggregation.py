"""`aggregate`: one dict for each key, with several reducers side by side. It is a `group` whose values are tuples."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count, pairwise
from typing import Any

from minimr.data.batch import Named, Origin, Rows, Tuples, parts_of
from minimr.data.column import Column, Composite, Pickles, Positions, arrow_kernels, is_array, take, values_of
from minimr.data.columns import ColumnNames, Names, Row
from minimr.data.fields import Field, KeyFields
from minimr.data.scalars import plain
from minimr.data.schema import NULL, ColumnType, Schema, derived, type_names, wide_name
from minimr.data.shipping import ship
from minimr.errors import InvalidJob, brief
from minimr.ops.aggregates import Count, Listing
from minimr.ops.given import GivenSource
from minimr.ops.group import GroupSource, map_by_key
from minimr.ops.group_values import failed_among
from minimr.ops.hot_keys import plan_reducers, state_of_segments
from minimr.ops.map import Map
from minimr.ops.statistics import Top, compared
from minimr.ops.user_aggregate import UserAggregate, finished, planned, users_code_in
from minimr.plan.context import PlanContext
from minimr.plan.node import Node, both, check_fields
from minimr.plan.pipeline import Pipeline, Records, SourceSpec
from minimr.plan.settings import PlanStep
from minimr.plan.shuffle import Shuffle
from minimr.plan.stages import Planning
from minimr.shuffle.aggregate import Aggregate
from minimr.shuffle.groups import Groups
from minimr.shuffle.reader import Segment
from minimr.task.context import TaskContext
from minimr.task.operator import Function
from minimr.util.tags import tagged


class Aggregation(Node):
    """A `key` of no fields gives one dict in all.

    `results` has for each column the field to aggregate, or None to count the records; and an `Aggregate`, a
    built-in one's name, or a function of the list of values. `key_names` are by default those of the key's fields.
    """

    def __init__(
        self,
        source: Node,
        step: PlanStep,
        key: KeyFields,
        results: Mapping[str, tuple[Field, str | Aggregate | Function]],
        key_names: Sequence[str] | None = None,
    ) -> None:
        self.key = key
        self.results = results
        self.value = KeyFields(tuple(dict.fromkeys(f for f, _ in results.values() if f is not None)), True)
        functions = (f"key_{number}" if number > 1 else "key" for number in count(1))
        own_names = [next(functions) if callable(part) else str(part) for part in key.fields]
        self.key_names = own_names if key_names is None else key_names
        self.compares = [own for field, reducer in results.values() for own in compared([field], reducer)]
        by_key = [code for _, reducer in results.values() for code in users_code_in(reducer)]
        super().__init__([source], step, [*key.functions, *self.value.functions], by_key)

    def columns(self, inputs: Sequence[ColumnNames]) -> ColumnNames:
        check_fields([*self.key.fields, *self.value.fields], inputs[0], "aggregate")
        names = (*self.key_names, *self.results)
        if twice := [name for name in names if names.count(name) > 1][:1]:
            raise InvalidJob(
                f"`aggregate` would give the column {twice[0]!r} twice. Name one of them otherwise."
            )
        return self._schema(inputs[0])

    def _schema(self, source: ColumnNames) -> Schema:
        keys = {
            name: [(source, field)]
            for name, field in zip(self.key_names, self.key.fields)
            if type(field) is str
        }
        values = derived({name: [(source, field), ((), None)] for name, (field, _) in self.results.items()})
        given, schema = type_names(values), derived(keys)
        types = dict(schema.types)
        for name, (_, reducer) in self.results.items():
            own, kind = reducer if isinstance(reducer, str) else "", wide_name(given.get(name, NULL.name))
            if own in ("count", "count_distinct"):
                types[name] = (ColumnType("int"),)
            elif own in ("min", "max", "first", "last") and name in given:
                types[name] = values.types[name]
            elif own in ("sum", "mean", "std", "median") and kind in ("int", "float", "decimal"):
                types[name] = (ColumnType("float" if kind == "int" and own != "sum" else kind),)
        return Schema((*self.key_names, *self.results), types, schema.untyped)

    def needs(self, wanted: Names) -> list[Names]:
        return [both(self.key.names, self.value.names)]

    def describe(self) -> str:
        return f"aggregate {', '.join(self.results)}"

    def prepare(self, context: PlanContext) -> None:
        context.note_shuffle()

    def plan(self, context: PlanContext, inputs: Sequence[Records]) -> Planning[Records]:
        parts, summaries = [], dict[str, Function]()
        for name, (field, reducer) in self.results.items():
            aggregate = planned("list" if callable(reducer) else reducer, context)
            parts.append((None if field is None else self.value.fields.index(field), aggregate))
            if isinstance(aggregate, UserAggregate):
                summaries[name] = partial(finished, aggregate.own)
            elif callable(reducer):
                summaries[name] = reducer
        several = Several(parts)
        distribution = context.distribution
        if not self.key_names and several.shrinks:  # Each map leaves just one state.
            distribution = distribution._replace(reducers=distribution.reducers or 1)
        shuffle = Shuffle(context, inputs[0].size, distribution)
        maps = yield from map_by_key(shuffle, inputs[0], self.key, self.value, several)
        line = f"{self.describe()} for the keys of {maps.name}"
        if self.key_names or maps.runs or context.run.is_dry:
            source = GroupSource(several, (self.key_names, list(self.results)))
            records = yield from plan_reducers(shuffle, maps, several, source, line)
        else:
            row = GivenSource([ship(Rows([Row(zip(self.results, several.of_nothing()))]))], [0])
            records = Records([Pipeline([SourceSpec(row)], 0, (line,), kind="reduce", step=context.step)])
        if summaries:
            own = [self.results[name][1] for name in summaries]
            called = [reducer.finish if isinstance(reducer, Aggregate) else reducer for reducer in own]
            records = context.apply(records, Summarise(summaries, called, self.key_names))
        return records._replace(columns=self._schema(inputs[0].schema), uniform=True)


class Summarise(Map):
    """Skips the rows for which an `Aggregate` of the user's has failed, and finishes the others."""

    name = "aggregate"

    def __init__(
        self, functions: Mapping[str, Function], called: Sequence[Any], key_names: Sequence[str]
    ) -> None:
        """`called` are the user's own functions behind these."""
        super().__init__(partial(summarised, functions))
        self.functions = called
        self._names = list(functions)
        self._key_names = key_names

    def item(self, record: Any, origin: Origin | None) -> Named:
        key = tuple(record[name] for name in self._key_names)
        return Named("key", brief(key[0] if len(key) == 1 else key))

    def results(self, records: Iterable[Any], context: TaskContext) -> Iterator[Any]:
        return super().results(self._sound(records, context) if context.is_guarded else records, context)

    def _sound(self, rows: Iterable[Any], context: TaskContext) -> Iterator[Any]:
        for row in rows:
            if failed := failed_among([item for name in self._names for item in (row[name] or ())[:1]]):
                context.bad_records.skip_error(failed.note)
            else:
                yield row


def summarised(functions: Mapping[str, Function], row: dict[str, Any]) -> dict[str, Any]:
    """The row with each of these columns, a list of values or a state, replaced by what its function makes of it."""
    return row | {name: function(row[name]) if row[name] else None for name, function in functions.items()}


@tagged("aggregate")
class Several(Aggregate):
    """An aggregate for each field of the values, as in SQL: None is passed over, and no values at all give None.

    Each part has the position of its field in a value, or None to count the records. A state has an item for each.
    """

    name = "aggregate"

    def __init__(self, parts: Sequence[tuple[int | None, Aggregate]]) -> None:
        self._parts = parts
        self.shrinks = all(aggregate.shrinks for _, aggregate in parts)
        self.merges = all(aggregate.merges for _, aggregate in parts)

    def in_task(self, context: TaskContext) -> Aggregate:
        return Several([(at, part.in_task(context)) for at, part in self._parts])

    def fold_spilled(self, segments: Sequence[Segment], context: TaskContext) -> Column:
        """Each part that cannot merge reads the segments by itself."""
        merging = [own for own in self._parts if own[1].merges]
        states = iter(
            parts_of(state_of_segments(segments, Several(merging), False), len(merging)) if merging else ()
        )
        columns = [
            next(states)
            if part.merges or at is None
            else part.fold_spilled(
                [own._replace(load=partial(_field_of, own, at)) for own in segments], context
            )
            for at, part in self._parts
        ]
        return Tuples(columns, 1)

    def fold_groups(self, groups: Groups) -> Column:
        fields = parts_of(groups.values, 0)
        states = [
            part.fold_groups(groups) if at is None else _of_present(part.fold_groups, groups, fields[at])
            for at, part in self._parts
        ]
        return Tuples(states, len(groups.keys))

    def merge_groups(self, groups: Groups) -> Column:
        by_part = zip(self._parts, parts_of(groups.values, len(self._parts)))
        return Tuples(
            [_of_present(part.merge_groups, groups, own) for (_, part), own in by_part], len(groups.keys)
        )

    def finish_all(self, states: Column) -> Column:
        columns = []
        for (_, part), own in zip(self._parts, parts_of(states, len(self._parts))):
            present = _present(own)
            results = part.finish_all(own if present is None else take(own, present))
            columns.append(
                results
                if present is None
                else _spread(results, present, len(own), partial(_of_nothing, part))
            )
        return Tuples(columns, len(states))

    def of_nothing(self) -> list[Any]:
        return [_of_nothing(aggregate) for _, aggregate in self._parts]


def _of_nothing(aggregate: Aggregate) -> Any:
    if isinstance(aggregate, UserAggregate):
        return ([],) if type(aggregate.own) is Top else None
    return aggregate.start() if type(aggregate) in (Count, Listing, Top) else None


def _field_of(segment: Segment, at: int) -> Groups:
    """Those of the segment's values at this position that are not None."""
    groups = segment.load()
    values = parts_of(groups.values, 0)[at]
    values = values if (present := _present(values)) is None else take(values, present)
    return Groups(groups.keys, [0, len(values)], values)


def _present(column: Column) -> Positions | None:
    """The positions of the values that are not None, however numpy and pandas spell that. None stands for all."""
    if is_array(column):
        positions: Positions | None = arrow_kernels().present(column) if column.null_count else None
        return positions
    if isinstance(column, Composite) and not isinstance(column, Pickles):
        return None
    values = values_of(column)
    if not any(kind.__name__ in ("NoneType", "NAType", "NaTType") for kind in set(map(type, values))):
        return None
    return [position for position, value in enumerate(values) if plain(value) is not None]


def _of_present(method: Callable[[Groups], Column], groups: Groups, values: Column) -> Column:
    """A state for each key from those of its `values` that are not None, or else None."""
    if (present := _present(values)) is None:
        return method(Groups(groups.keys, groups.bounds, values))
    bounds = [bisect_left(present, bound) for bound in groups.bounds]
    filled = [position for position, (start, stop) in enumerate(pairwise(bounds)) if start < stop]
    states = (
        method(Groups(take(groups.keys, filled), sorted(set(bounds)), take(values, present)))
        if filled
        else []
    )
    return _spread(states, filled, len(groups.keys), lambda: None)


def _spread(values: Column, positions: Positions, size: int, other: Callable[[], Any]) -> Column:
    """So many values: these at their positions, and the `other` elsewhere."""
    if len(positions) == size:
        return values
    found = dict(zip(positions, values_of(values)))
    return [found[position] if position in found else other() for position in range(size)]
