"""`count_distinct`: two shuffles, so that one key's many values are shared among all reducers.

The first groups by key and value together, which leaves each such pair once. The second counts those by key. Other
reducers go straight to the second, in rows that have None for the columns of the rest:

    aggregate(total=("n", "sum"), users=("user", "count_distinct"))

    Projected     (key, n, user, True)
    Rearrange     (key, n, True, None)       for each record
    Rearrange     (key, None, None, user)    for each distinct key and user
    Aggregation   the sum at position 1, and the count at position 3
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from minimr.data.batch import Batch, Tuples, parts_of
from minimr.data.column import Column
from minimr.data.columns import ColumnNames, Names
from minimr.data.content_keys import content_keys
from minimr.data.fields import Field, KeyFields
from minimr.data.shapes import copied_pairs
from minimr.ops.aggregation import Aggregation
from minimr.ops.group import Group
from minimr.ops.union import Union
from minimr.plan.context import PlanContext
from minimr.plan.node import Node, both, check_fields
from minimr.plan.pipeline import Records
from minimr.plan.settings import PlanStep
from minimr.plan.stages import Planning
from minimr.task.context import TaskContext
from minimr.task.fields import FieldReader
from minimr.task.operator import Operator
from minimr.task.stream import BatchStream, Stream
from minimr.util.tags import tagged

NAME = "count_distinct"
_KEY = KeyFields.of(0)


def counted_by_key(
    source: Node, step: PlanStep, key: KeyFields | None, value: KeyFields, in_order: bool
) -> Node:
    """Gives `(key, count)`. Without a `key`, the records are `(key, value)` pairs."""
    first = _first_step(step)
    pairs = _distinct(Projected(source, first, key, value, [0], whole=True), first, 1)
    return Group(pairs, step, KeyFields.of("0"), KeyFields((), False), "count", None, False, in_order)


def with_distinct_counts(plain: Aggregation) -> Node:
    """The nodes that stand for an aggregation in which some reducers are `count_distinct`."""
    assert plain.step is not None
    columns = {name: (field, reducer == NAME) for name, (field, reducer) in plain.results.items()}
    used = [own for own in dict.fromkeys(columns.values()) if own[0] is not None]
    value = KeyFields(tuple(field for field, _ in used), True)
    distinct = [number for number, (_, is_distinct) in enumerate(used) if is_distinct]
    steps = [_first_step(plain.step) for _ in distinct]
    rows = Projected(plain.inputs[0], steps[0], plain.key, value, distinct, whole=False)
    width = len(used) + 2
    branches: list[Node] = [
        Rearrange(_distinct(rows, step, number + 1), step, {0: "0", number + 1: str(number + 1)}, width)
        for number, step in zip(distinct, steps)
    ]
    if not all(is_distinct for _, is_distinct in columns.values()):
        others = {at: at for at in range(width) if at - 1 not in distinct}
        branches.append(Rearrange(rows, plain.step, others, width))
    results: dict[str, tuple[Field, Any]] = {
        name: (
            width - 1 if field is None else used.index(columns[name]) + 1,
            "count" if reducer == NAME else reducer,
        )
        for name, (field, reducer) in plain.results.items()
    }
    return Aggregation(Union(branches, plain.step), plain.step, _KEY, results, plain.key_names)


def _first_step(step: PlanStep) -> PlanStep:
    """A report shows one shuffle by key for each step."""
    return PlanStep(f"{step.name} (distinct)", step.reducers, step.partitioner)


def _distinct(rows: Node, step: PlanStep, position: int) -> Node:
    """Dicts of each distinct key and value at that position, under the names of their positions."""
    return Aggregation(rows, step, KeyFields.of([0, position]), {"records": (None, "count")})


class Projected(Node):
    """Gives `(key, *values, True)`. The values that are `counted` become keys. If `whole`, there is just one."""

    def __init__(
        self,
        source: Node,
        step: PlanStep,
        key: KeyFields | None,
        value: KeyFields,
        counted: Collection[int],
        whole: bool,
    ) -> None:
        self.operator = Projection(key, value, counted, whole)
        super().__init__([source], step, self.operator.functions)

    def columns(self, inputs: Sequence[ColumnNames]) -> ColumnNames:
        check_fields(self.operator.fields, inputs[0], NAME)
        return None

    def needs(self, wanted: Names) -> list[Names]:
        key, value = self.operator.key, self.operator.value
        return [both(key.names, value.names) if key else None]

    def describe(self) -> str:
        return "take each record's key and values"

    def plan(self, context: PlanContext, inputs: Sequence[Records]) -> Planning[Records]:
        yield from ()
        return _as_tuples(context.apply(inputs[0], self.operator, self.describe()))


class Rearrange(Node):
    """Gives tuples of this width. `layout` has the field for each position, and the others are None."""

    def __init__(self, source: Node, step: PlanStep, layout: Mapping[int, Field], width: int) -> None:
        super().__init__([source], step)
        self.operator = Rearrangement(layout, width)

    def columns(self, inputs: Sequence[ColumnNames]) -> ColumnNames:
        return None

    def needs(self, wanted: Names) -> list[Names]:
        return [None]

    def describe(self) -> str:
        return "line up the values"

    def plan(self, context: PlanContext, inputs: Sequence[Records]) -> Planning[Records]:
        yield from ()
        return _as_tuples(context.apply(inputs[0], self.operator))


def _as_tuples(records: Records) -> Records:
    return Records([own._replace(from_files=False, ids=None) for own in records.pipelines], step=records.step)


@tagged("shuffle")
class Projection(Operator):
    name = NAME

    def __init__(
        self, key: KeyFields | None, value: KeyFields, counted: Collection[int], whole: bool
    ) -> None:
        self.key = key
        self.value = value
        self.fields = [*(key.fields if key else ()), *value.fields]
        self.functions = [field for field in self.fields if callable(field)]
        self._counted = counted
        self._whole = whole

    def apply(self, stream: Stream, context: TaskContext) -> Stream:
        return BatchStream(self._batches(stream, context), context)

    def _batches(self, stream: Stream, context: TaskContext) -> Iterator[Batch]:
        pairs = (
            FieldReader(self.fields, self.step, context).pairs(stream, self.key, self.value)
            if self.key
            else copied_pairs(stream.records(), context.budget.batch)
        )
        for keys, values in pairs:
            parts = [values] if self._whole else parts_of(values, len(self.value.fields))
            parts = [content_keys(part) if at in self._counted else part for at, part in enumerate(parts)]
            yield Tuples([keys, *parts, [True] * len(keys)], len(keys))


@tagged("shuffle")
class Rearrangement(Operator):
    name = NAME

    def __init__(self, layout: Mapping[int, Field], width: int) -> None:
        self._layout = layout
        self._width = width

    def apply(self, stream: Stream, context: TaskContext) -> Stream:
        def rearranged(columns: list[Column], batch: Batch) -> Batch:
            placed = dict(zip(self._layout, columns))
            return Tuples([placed.get(at, [None] * batch.size) for at in range(self._width)], batch.size)

        found = FieldReader(list(self._layout.values()), self.step, context).columns(stream)
        return BatchStream((rearranged(*own) for own in found), context)
