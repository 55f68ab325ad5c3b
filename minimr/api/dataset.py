"""Jobs as chains of methods. The larger operations are imported on first use, which a small job would feel.

>>> import minimr
>>> words = minimr.records(["to be", "or not to be"]).flat_map(str.split)
>>> words.group_by(str).count().order_by("1 desc", 0).take(2, workers=0)
[('be', 2), ('to', 2)]
"""

# The overloads of `join` tell dicts from other records, which a checker cannot prove to be apart.
# mypy: disable-error-code=overload-overlap
from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from inspect import isasyncgenfunction, isgeneratorfunction
from itertools import pairwise
from math import fsum
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, Protocol, TypeVar, overload

from minimr.api.arguments import bare, call_options, check_keys, checked_for, column_names, key_of, seed_of
from minimr.api.engine import explain, planned_columns, run
from minimr.api.reducers import for_node, quantile, top
from minimr.config import typed
from minimr.config.checking import argument
from minimr.config.typed import BatchSize, CallKeys, Count, Fraction, Key, takes
from minimr.config.values import (
    Aggregates,
    CombineFunction,
    Reducer,
    ValueOrder,
    function_of,
    grouping_problems,
    whole_of,
)
from minimr.data.columns import ColumnNames
from minimr.data.fields import KeyFields
from minimr.data.schema import type_names
from minimr.errors import InvalidJob, brief
from minimr.io.fs.remote import shown
from minimr.ops.cache import Cache, CacheClaim
from minimr.ops.group import Group
from minimr.ops.limit import Limit
from minimr.ops.map import Apply, Filter, FlatMap, Map
from minimr.ops.read import Read
from minimr.ops.sample import Sample
from minimr.ops.select import Select
from minimr.ops.union import Union
from minimr.ops.value_key import ValueKey
from minimr.ops.with_index import WithIndex
from minimr.plan.node import Node
from minimr.plan.resolved import LogicalPlan
from minimr.plan.settings import PlanStep
from minimr.task.calling import Calling
from minimr.util.callables import function_name

if TYPE_CHECKING:
    from typing import TypeGuard

    from typing_extensions import Unpack

    from minimr.api.result import Result

    class _Array(Protocol):
        """A DataFrame, an Arrow table, a Series or a numpy array."""

        @property
        def shape(self) -> Any: ...

    _Table = _Array | Mapping[str, Any]


T = TypeVar("T", covariant=True)
U = TypeVar("U")
K = TypeVar("K")
V = TypeVar("V")
Row = dict[str, Any]
Fields = str | int | Sequence[typed.Field]
KeyOf = Fields | Callable[[U], Any]  # A key of records of the type U.
_Pairing = Literal["inner", "left", "right", "full", "cross"]
_TableFormat = Literal["pandas", "arrow", "numpy"]
_Records = Sequence[U] | Iterator[U] | AsyncIterable[U] | None
_List = list  # `GroupedDataset` has a method of that name.

_MOST_CALLS_SHOWN = 8
_RECORDS_FOR_SCHEMA = 1000


class _Text(str):
    """Shows its lines as lines, also as the value of a notebook's cell."""

    __repr__ = str.__str__


class Dataset(Generic[T]):
    """Records that are computed when an action, such as `collect` or `write`, asks for them.

    A dataset never changes: each method gives a new one, and each can be used any number of times. A key is a
    column, a tuple position, a function of the record, or a list of those.
    """

    def __init__(self, node: Node, claims: tuple[CacheClaim, ...] = (), columns: ColumnNames = None) -> None:
        self._node = node
        self._claims = claims  # On the caches that it is computed from.
        self._columns = columns  # As far as the chain itself tells them.
        self._own_step: PlanStep | None = None
        self._in_order = False

    def _in_step(self, step: PlanStep | None, in_order: bool = False) -> Dataset[T]:
        """For job files: the calls that follow belong to this step, and `in_order` its keys come out sorted."""
        twin = Dataset[T](self._node, self._claims, self._columns)
        twin._own_step, twin._in_order = step, in_order
        return twin

    def _step(self, name: str) -> PlanStep:
        return self._own_step or PlanStep(name)

    def plan_node(self) -> Node:
        return self._node

    def logical_plan(self) -> LogicalPlan:
        return LogicalPlan("", self._node)

    def __repr__(self) -> str:
        node, calls = self._node, list[str]()
        while node.inputs and len(calls) < _MOST_CALLS_SHOWN:
            calls.insert(0, node.step.name if node.step else type(node).__name__.lower())
            node = node.inputs[0]
        start = "…" if node.inputs else "records"
        if isinstance(node, Read):
            start = f"read({brief(', '.join(map(shown, node.source.path.patterns)), 80)})"
        return f"<minimr.Dataset: {'.'.join([start, *calls])}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Dataset cannot be used inside a function; `collect` it first, or `join` with it")

    def _then(self, node: Node, *others: Dataset[Any]) -> Dataset[Any]:
        inputs = (self, *others)
        claims = tuple(dict.fromkeys(claim for dataset in inputs for claim in dataset._claims))
        return Dataset(node, claims, node.columns([dataset._columns for dataset in inputs]))._in_step(
            self._own_step
        )

    def _apply(self, kind: type[Apply], operator: Calling) -> Dataset[Any]:
        step = self._step(f"{operator.name}({function_name(operator.function)})")
        return self._then(kind(self._node, step, operator))

    def _call(self, kind: type[Calling], f: Any, keys: CallKeys) -> Dataset[Any]:
        function = checked_for(kind.name, function_of, f, "record", may_wait=True)
        if kind is not FlatMap and (isgeneratorfunction(function) or isasyncgenfunction(function)):
            raise InvalidJob(
                f"`{kind.name}` takes a function that returns, but {function_name(function)} yields. Use `flat_map`."
            )
        return self._apply(Apply, kind(function, call_options(kind.name, function, keys)))

    @overload
    def map(self, f: Callable[[T], Awaitable[U]], **keys: Unpack[CallKeys]) -> Dataset[U]: ...
    @overload
    def map(self, f: Callable[[T], U], **keys: Unpack[CallKeys]) -> Dataset[U]: ...
    @takes(CallKeys)
    def map(self, f: Callable[[T], Any], **keys: Unpack[CallKeys]) -> Dataset[Any]:
        """`f(record)` for each record. The `keys` are for slow calls, here and in the next three methods.

        Each worker has `threads` calls under way, and at most `concurrency` workers make any. In the whole job, at
        most `rate` start in a second. One that raises `retry_on` is made again, up to `retry` times.
        """
        return self._call(Map, f, keys)

    @takes(CallKeys)
    def flat_map(
        self,
        f: Callable[[T], Iterable[U] | AsyncIterable[U] | Awaitable[Iterable[U] | None] | None],
        **keys: Unpack[CallKeys],
    ) -> Dataset[U]:
        """All that `f` yields, or returns in a list, for each record."""
        return self._call(FlatMap, f, keys)

    @overload
    def filter(self, f: Callable[[T], TypeGuard[U]], **keys: Unpack[CallKeys]) -> Dataset[U]: ...
    @overload
    def filter(self, f: Callable[[T], object], **keys: Unpack[CallKeys]) -> Dataset[T]: ...
    @takes(CallKeys)
    def filter(self, f: Callable[[T], object], **keys: Unpack[CallKeys]) -> Dataset[Any]:
        """The records for which `f` is true."""
        return self._call(Filter, f, keys)

    # fmt: off
    @overload
    def map_batches(self, f: Callable[[_List[T]], _Records[U] | Awaitable[_Records[U]]], size: int = 1024,
                    format: Literal["list"] = "list", **keys: Unpack[CallKeys]) -> Dataset[U]: ...
    @overload
    def map_batches(self, f: Callable[[_List[T]], _Table | Awaitable[_Table]], size: int = 1024,
                    format: Literal["list"] = "list", **keys: Unpack[CallKeys]) -> Dataset[Any]: ...
    @overload
    def map_batches(self, f: Callable[[Any], Any], size: int = 1024, *,
                    format: _TableFormat, **keys: Unpack[CallKeys]) -> Dataset[Any]: ...
    @overload
    def map_batches(self, f: Callable[[Any], Any], size: int,
                    format: _TableFormat, **keys: Unpack[CallKeys]) -> Dataset[Any]: ...
    # fmt: on
    @takes(CallKeys)
    def map_batches(
        self,
        f: Callable[[Any], Any],
        size: int = 1024,
        format: typed.BatchFormat = "list",
        **keys: Unpack[CallKeys],
    ) -> Dataset[Any]:
        """`f` gets up to `size` records as a list, a DataFrame, an Arrow table or a dict of arrays, and returns any."""
        from minimr.ops.batches import ApplyToBatches, MapBatches

        argument("map_batches", "`format`", format, typed.BatchFormat)
        function = checked_for("map_batches", function_of, f, "batch", may_wait=True)
        size, options = (
            argument("map_batches", "`size`", size, BatchSize),
            call_options("map_batches", function, keys),
        )
        return self._apply(ApplyToBatches, MapBatches(function, size, format, options))

    def select(self, *columns: str) -> Dataset[Row]:
        """Dicts of these columns. A table's other columns are not even read."""
        given = columns[0] if len(columns) == 1 else columns
        return self._then(Select(self._node, self._step("select"), column_names("select", given)))

    def sample(self, fraction: float, seed: int = 0) -> Dataset[T]:
        """Each record with that chance: the same ones for the same `seed`, whatever the splits and workers."""
        fraction = argument("sample", "the fraction", fraction, Fraction)
        return self._then(
            Sample(self._node, self._step("sample"), "sample", 0, fraction, seed_of("sample", seed))
        )

    def split(self, *fractions: float, seed: int = 0) -> tuple[Dataset[T], ...]:
        """A dataset for each fraction, which add up to 1. Every record is in exactly one, in every action."""
        shares = [argument("split", "a fraction", fraction, Fraction) for fraction in fractions]
        total, seed = checked_for("split", whole_of, shares), seed_of("split", seed)
        bounds = [fsum(shares[:count]) / total for count in range(len(shares) + 1)]
        return tuple(
            self._then(Sample(self._node, self._step("split"), "split", low, high, seed))
            for low, high in pairwise(bounds)
        )

    def shuffle(self, seed: int = 0) -> Dataset[T]:
        """All records in a random order: the same for the same `seed`, however the work is divided."""
        from minimr.ops.random_order import RandomOrder

        return self._then(RandomOrder(self._node, self._step("shuffle"), seed_of("shuffle", seed)))

    def union(self, *others: Dataset[U] | Result[U]) -> Dataset[T | U]:
        """This one's records, then theirs."""
        datasets = [dataset_of("union", other) for other in others]
        return self._then(
            Union([self._node, *(other._node for other in datasets)], self._step("union")), *datasets
        )

    def distinct(self, key: KeyOf[T] | None = None) -> Dataset[T]:
        """The first record of each key, in input order. With no key, of each set of equal records."""
        from minimr.ops.distinct import Distinct

        fields = None if key is None else bare(key_of("distinct", key))
        return self._then(Distinct(self._node, self._step("distinct"), fields))

    @overload
    def reduce_by_key(
        self: Dataset[tuple[K, V]],
        reducer: Callable[[K, Sequence[V]], Iterable[U] | None],
        combine: Callable[[K, Sequence[V]], V] | None = None,
        sort_values: bool | KeyOf[V] | None = None,
    ) -> Dataset[U]: ...
    @overload
    def reduce_by_key(
        self: Dataset[tuple[K, Any]], reducer: Literal["count", "count_distinct"]
    ) -> Dataset[tuple[K, int]]: ...
    @overload
    def reduce_by_key(
        self: Dataset[tuple[K, V]], reducer: Literal["sum", "min", "max"]
    ) -> Dataset[tuple[K, V]]: ...
    @overload
    def reduce_by_key(
        self: Dataset[tuple[K, V]],
        reducer: Literal["list"],
        *,
        sort_values: bool | KeyOf[V] | None = None,
    ) -> Dataset[tuple[K, _List[V]]]: ...
    @overload
    def reduce_by_key(
        self: Dataset[tuple[K, V]],
        reducer: Callable[[_List[V]], U],  # Python's own `sum`, `len`, `min`, `max` or `list`.
        *,
        sort_values: bool | KeyOf[V] | None = None,
    ) -> Dataset[tuple[K, U]]: ...
    @overload
    def reduce_by_key(
        self: Dataset[tuple[K, V]],
        reducer: Literal["first", "last"],
        *,
        sort_values: bool | KeyOf[V] | None = None,
    ) -> Dataset[tuple[K, V]]: ...
    @overload
    def reduce_by_key(
        self: Dataset[tuple[K, V]],
        reducer: Literal["mean", "std", "median"] | typed.Folding,
        *,
        sort_values: bool | KeyOf[V] | None = None,
    ) -> Dataset[tuple[K, Any]]: ...
    @overload  # `sum` adds tuples position by position, which Python's own cannot.
    def reduce_by_key(
        self: Dataset[tuple[K, Sequence[Any]]], reducer: typed.BuiltInReducer
    ) -> Dataset[tuple[K, Any]]: ...
    @overload
    def reduce_by_key(
        self: Dataset[Sequence[Any]], reducer: str, combine: Any = None, sort_values: Any = None
    ) -> Dataset[Any]: ...
    @overload
    def reduce_by_key(
        self: Dataset[_List[Any]], reducer: typed.Reducer, combine: Any = None, sort_values: Any = None
    ) -> Dataset[Any]: ...
    def reduce_by_key(self, reducer: Any, combine: Any = None, sort_values: Any = None) -> Dataset[Any]:
        """Of `(key, value)` pairs: what `reducer(key, values)` yields, or `(key, result)` for a built-in reducer."""
        return self._group("reduce_by_key", None, KeyFields((), False), reducer, combine, sort_values)

    def _group(
        self,
        method: str,
        key: KeyFields | None,
        value: KeyFields,
        reducer: Any,
        combine: Any,
        sort_values: Any,
    ) -> Dataset[Any]:
        reducing = checked_for(method, Reducer, reducer)
        combiner = None if combine is None else checked_for(method, CombineFunction, combine)
        order = (
            None
            if sort_values is None or sort_values is False
            else checked_for(method, ValueOrder, sort_values)
        )
        for _, problem in grouping_problems(reducing, combiner, order):
            raise InvalidJob(f"`{method}`: {problem}")
        combining = combiner.call if combiner else None
        given = for_node(reducing)
        step = self._step(f"{method}({key or reducing.built_in or function_name(given)})")
        if given == "count_distinct":
            from minimr.ops.count_distinct import counted_by_key

            counts = counted_by_key(self._node, step, key, value, self._in_order)
            return Dataset(counts, self._claims)._in_step(self._own_step)
        sorting = bool(order) if not order or order.key is None else ValueKey(order.key)
        node = Group(self._node, step, key, value, given, combining, sorting, self._in_order)
        return self._then(node)

    @overload
    def group_by(self, key: Callable[[T], K], value: None = None) -> GroupedDataset[K, T]: ...
    @overload
    def group_by(self, key: Callable[[T], K], value: Callable[[T], V]) -> GroupedDataset[K, V]: ...
    @overload
    def group_by(self, key: Callable[[T], K], value: Fields) -> GroupedDataset[K, Any]: ...
    @overload
    def group_by(self, key: Fields, value: None = None) -> GroupedDataset[Any, T]: ...
    @overload
    def group_by(self, key: Fields, value: Callable[[T], V]) -> GroupedDataset[Any, V]: ...
    @overload
    def group_by(self, key: Fields, value: Fields) -> GroupedDataset[Any, Any]: ...
    def group_by(self, key: Key, value: Key | None = None) -> GroupedDataset[Any, Any]:
        """Brings together the values of each key. `value` is given like a key; the default is the record."""
        return GroupedDataset(
            self, key_of("group_by", key), None if value is None else key_of("group_by", value)
        )

    def aggregate(self, /, **columns: typed.Aggregated) -> Dataset[Row]:
        """One dict for all records together; see `GroupedDataset.aggregate`."""
        return self._aggregate(KeyFields((), True), columns)

    def _aggregate(self, key: KeyFields, columns: Mapping[str, Any]) -> Dataset[Row]:
        from minimr.ops.aggregation import Aggregation
        from minimr.ops.count_distinct import with_distinct_counts

        checked_columns = checked_for("aggregate", Aggregates, columns).results
        results = {name: (field, for_node(reducer)) for name, (field, reducer) in checked_columns.items()}
        step = self._step(f"aggregate({key})" if key.fields else "aggregate")
        node = Aggregation(self._node, step, bare(key), results)
        data = self._then(node)
        if any(reducer == "count_distinct" for _, reducer in results.values()):
            data._node = with_distinct_counts(node)
        return data

    # fmt: off
    @overload
    def join(self, other: Dataset[U] | Result[U], on: KeyOf[T], right_on: KeyOf[U] | None = None, *,
             how: Literal["semi", "anti"]) -> Dataset[T]: ...
    @overload  # Only records of unknown type match `NoReturn`. They could give dicts or pairs.
    def join(self: Dataset[NoReturn], other: Dataset[U], on: Key | None = None, right_on: KeyOf[U] | None = None,
             how: _Pairing = "inner", select: Sequence[str] | None = None) -> Dataset[Any]: ...
    @overload
    def join(self, other: Dataset[NoReturn] | Result[Any], on: KeyOf[T] | None = None, right_on: Key | None = None,
             how: _Pairing = "inner", select: Sequence[str] | None = None) -> Dataset[Any]: ...
    @overload
    def join(self: Dataset[Mapping[str, Any]], other: Dataset[Mapping[str, Any]], on: KeyOf[T] | None = None,
             right_on: Key | None = None, how: typed.How = "inner", select: Sequence[str] | None = None,
             ) -> Dataset[Row]: ...
    @overload
    def join(self, other: Dataset[U], on: KeyOf[T] | None = None, right_on: KeyOf[U] | None = None,
             how: Literal["inner", "cross"] = "inner") -> Dataset[tuple[T, U]]: ...
    @overload
    def join(self, other: Dataset[U], on: KeyOf[T], right_on: KeyOf[U] | None = None, *,
             how: Literal["left"]) -> Dataset[tuple[T, U | None]]: ...
    @overload
    def join(self, other: Dataset[U], on: KeyOf[T], right_on: KeyOf[U] | None = None, *,
             how: Literal["right"]) -> Dataset[tuple[T | None, U]]: ...
    @overload
    def join(self, other: Dataset[U], on: KeyOf[T], right_on: KeyOf[U] | None = None, *,
             how: Literal["full"]) -> Dataset[tuple[T | None, U | None]]: ...
    # fmt: on
    def join(
        self, other: Any, on: Any = None, right_on: Any = None, how: Any = "inner", select: Any = None
    ) -> Dataset[Any]:
        """Merged dicts; or `(left, right)` if either side's records are not dicts, with None for a missing side."""
        from minimr.ops.join import Join
        from minimr.ops.join_sides import JoinSpec

        right = dataset_of("join", other)
        argument("join", "`how`", how, typed.How)
        if how == "cross" and (on is not None or right_on is not None):
            raise InvalidJob("`join`: a cross join pairs all records, and so has no key.")
        if how != "cross" and on is None:
            raise InvalidJob("`join` needs the key to join `on`. To pair all records, pass how='cross'.")
        left_key = KeyFields((), False) if on is None else bare(key_of("join", on))
        right_key = left_key if right_on is None else bare(key_of("join", right_on))
        spec = JoinSpec(
            (left_key, right_key), how, None if select is None else column_names("select", select)
        )
        step = self._step(f"join({left_key})" if on is not None else "join")
        return self._then(Join(self._node, right._node, step, spec, self._in_order), right)

    def order_by(self, *terms: KeyOf[T]) -> Dataset[T]:
        """Sorted by columns or positions, such as `"price desc"` or `0`, or by functions. Ties keep their order."""
        from minimr.ops.sort import Sort

        fields = [field for term in terms or [()] for field in key_of("order_by", term).fields]
        return self._then(Sort(self._node, self._step("order_by"), fields))

    def limit(self, n: int) -> Dataset[T]:
        """The first `n` records. After `order_by`, the rest are never sorted."""
        count = argument("limit", "the number of records", n, Count)
        return self._then(Limit(self._node, self._step("limit"), count))

    def with_index(self) -> Dataset[tuple[int, T]]:
        """`(number, record)`, from 0 in the dataset's order."""
        return self._then(WithIndex(self._node, self._step("with_index")))

    def cache(self) -> Dataset[T]:
        """The same records, computed at the first action and kept in scratch space while this object lives."""
        claim = CacheClaim(self._claims)
        return Dataset(Cache(self._node, claim.slot), (claim,), self._columns)

    @takes(typed.ActionKeys)
    def collect(self, **settings: Unpack[typed.ActionKeys]) -> _List[T]:
        """All records, in a list."""
        return list(self._run(settings))

    @takes(typed.ActionKeys)
    def take(self, n: int, **settings: Unpack[typed.ActionKeys]) -> _List[T]:
        """The first `n` records. It reads little more than it must."""
        return self.limit(argument("take", "the number of records", n, Count)).collect(**settings)

    @takes(typed.ActionKeys)
    def count(self, **settings: Unpack[typed.ActionKeys]) -> int:
        """The number of records."""
        return int(self.aggregate(count="count").collect(**settings)[0]["count"])

    @takes(typed.ActionKeys)
    def to_pandas(self, **settings: Unpack[typed.ActionKeys]) -> Any:
        """All records, in a DataFrame."""
        return self._run(settings).to_pandas()

    @takes(typed.ActionKeys)
    def schema(self, **settings: Unpack[typed.ActionKeys]) -> dict[str, str]:
        """By column, the name of its type: from the files and `types`, or else from the first records."""
        from minimr.api.preview import inferred_names

        check_keys(settings, typed.ActionKeys)
        columns = planned_columns(self, settings)
        if columns and len(known := type_names(columns)) == len(columns):
            return {name: known[name] for name in columns}
        result = self.limit(_RECORDS_FOR_SCHEMA)._run(settings)
        return inferred_names(list(result), result.columns) | type_names(result.columns)

    @takes(typed.ActionKeys)
    def show(self, n: int = 20, **settings: Unpack[typed.ActionKeys]) -> None:
        """Prints the first `n` records as a table."""
        from minimr.api.preview import table_text

        result = self.limit(argument("show", "the number of records", n, Count))._run(settings)
        print(table_text(list(result), result.columns))

    def _run(self, settings: typed.ActionKeys) -> Result[T]:
        check_keys(settings, typed.ActionKeys)
        return run(self, **settings)

    def __iter__(self) -> Iterator[T]:
        return iter(run(self))

    @takes(typed.WriteActionKeys)
    def write(self, path: typed.Path, **keys: Unpack[typed.WriteActionKeys]) -> Result[Any]:
        """Writes a folder of parts, or one file if `path` has a format's extension. It also takes settings."""
        check_keys(keys, typed.WriteActionKeys)
        settings: Any = dict(keys)
        output = {key: settings.pop(key) for key in typed.WriteKeys.__annotations__ if key in settings}
        return run(self, **settings | {"output": output | {"path": path}})

    @takes(typed.RunKeys)
    def explain(self, **settings: Unpack[typed.RunKeys]) -> str:
        """The stages as text, with what is fused, shuffled and copied. Nothing is run."""
        return _Text(explain(self, settings))


def dataset_of(method: str, given: Any) -> Dataset[Any]:
    if isinstance(given, Dataset):
        return given
    if isinstance(given, typed.HasRecords):
        return Dataset(given.plan_node())
    raise InvalidJob(
        f"`{method}` takes a Dataset, not {brief(given, 80)}. Make one with minimr.read(...) or minimr.records(...)."
    )


class GroupedDataset(Generic[K, V]):
    """The values of each key. All but `reduce` and `aggregate` give `(key, result)` pairs."""

    def __init__(self, dataset: Dataset[Any], key: KeyFields, value: KeyFields | None) -> None:
        self._dataset = dataset
        self._key = key
        self._value = value

    def __repr__(self) -> str:
        return f"<minimr.GroupedDataset by {self._key}: call aggregate, reduce, or a reducer such as count or sum>"

    def reduce(
        self,
        f: Callable[[K, Sequence[V]], Iterable[U] | None] | str | typed.Folding,
        combine: Callable[[K, Sequence[V]], V] | None = None,
        sort_values: bool | KeyOf[V] | None = None,
    ) -> Dataset[U]:
        """All that `f(key, values)` yields. The values are in input order, or in that of `sort_values`."""
        value = self._value or KeyFields.of(None)
        return self._dataset._group("group_by", self._key, value, f, combine, sort_values)

    def aggregate(self, /, **columns: typed.Aggregated) -> Dataset[Row]:
        """Dicts of the key's columns and of these, each `"count"` or `(value, reducer)`. None is passed over."""
        if self._value:
            raise InvalidJob("`aggregate` names its own values, so `group_by` takes no `value` before it.")
        return self._dataset._aggregate(self._key, columns)

    def count(self) -> Dataset[tuple[K, int]]:
        value = self._value or KeyFields((), True)  # No column need be read only to be counted.
        return self._dataset._group("group_by", self._key, value, "count", None, None)

    def sum(self) -> Dataset[tuple[K, V]]:
        return self.reduce("sum")

    def mean(self) -> Dataset[tuple[K, Any]]:
        return self.reduce("mean")

    def min(self) -> Dataset[tuple[K, V]]:
        return self.reduce("min")

    def max(self) -> Dataset[tuple[K, V]]:
        return self.reduce("max")

    def first(self) -> Dataset[tuple[K, V]]:
        return self.reduce("first")

    def last(self) -> Dataset[tuple[K, V]]:
        return self.reduce("last")

    def count_distinct(self) -> Dataset[tuple[K, int]]:
        return self.reduce("count_distinct")

    def std(self) -> Dataset[tuple[K, float | None]]:
        return self.reduce("std")

    def median(self) -> Dataset[tuple[K, Any]]:
        return self.reduce("median")

    def quantile(self, q: float) -> Dataset[tuple[K, Any]]:
        return self.reduce(quantile(q))

    def top(self, k: int, key: KeyOf[V] | None = None) -> Dataset[tuple[K, _List[V]]]:
        return self.reduce(top(k, key))

    def list(self) -> Dataset[tuple[K, _List[V]]]:
        return self.reduce("list")
