"""A job's steps, as calls of `Dataset`'s methods."""

from collections.abc import Mapping
from typing import Any

from minimr.api.dataset import Dataset
from minimr.api.sources import narrowed, open_source
from minimr.config.job import sources_of, step_read_by
from minimr.config.spec import Output, SourceOptions, Step
from minimr.config.typed import CallKeys
from minimr.config.values import ColumnsOrFunction
from minimr.ops.read import Read
from minimr.ops.write import Write
from minimr.plan.settings import PlanStep


class StepChain:
    """Makes the chain of one step. `earlier` has the dataset of each step before it, by name."""

    def __init__(self, step: Step, earlier: Mapping[str, Dataset[Any]], folder: str | None) -> None:
        self._step = step
        self._earlier = earlier
        self._folder = folder
        self._own = PlanStep(str(step.name), step.reducers, step.partitioner)

    def dataset(self, filter_first: bool) -> Dataset[Any]:
        step, own = self._step, self._own
        data = self._input()._in_step(own)
        calls: Any = {key: getattr(step, key) for key in CallKeys.__annotations__}
        calls["retry_on"] = step.retry_on and step.retry_on.classes
        if step.filter and filter_first:
            data = data.filter(step.filter.call, **calls)
        if step.map:
            data = data.flat_map(step.map.call, **calls)
        if step.map_batches:
            data = data.map_batches(
                step.map_batches.call, step.batch_size or 1024, step.batch_format or "list", **calls
            )
        if step.filter and not filter_first:
            data = data.filter(step.filter.call, **calls)
        if step.distinct and step.distinct.wanted:
            data = data._in_step(self._apart("distinct", step.reduce or step.aggregate))
            data = data.distinct(_key(step.distinct.key))._in_step(own)
        if step.reduce:
            order = step.sort_values and (
                step.sort_values.wanted if step.sort_values.key is None else step.sort_values.key
            )
            reducer: Any = step.reduce
            data = data._in_step(own, step.sort).reduce_by_key(
                reducer, step.combine and step.combine.call, order
            )
        if step.aggregate:
            results = step.aggregate.results
            columns: Any = {name: "count" if given[0] is None else given for name, given in results.items()}
            data = (data.group_by(_key(step.group_by)) if step.group_by else data).aggregate(**columns)
        if step.order_by:
            data = data.order_by(_key(step.order_by))
        if step.shuffle:
            earlier = step.join or step.reduce or step.aggregate or step.distinct
            data = data._in_step(self._apart("shuffle", earlier)).shuffle(step.seed or 0)._in_step(own)
        if step.limit is not None:
            data = data.limit(step.limit)
        if step.with_index:
            data = data.with_index()
        if isinstance(step.output, Output):
            return Dataset(Write(data.plan_node(), own, step.output, self._folder))
        # Reports list the steps that have a node, so one that does nothing gets a union of one input.
        return data if data.plan_node().step is own else data.union()

    def _apart(self, what: str, other_shuffle: object) -> PlanStep:
        """A report shows one shuffle by key for each step, so a second one gets a step of its own."""
        own = self._own
        return PlanStep(f"{own.name} ({what})", own.reducers, own.partitioner) if other_shuffle else own

    def _input(self) -> Dataset[Any]:
        step = self._step
        if join := step.join:
            own = self._apart(
                "join", step.reduce or step.aggregate or (step.distinct and step.distinct.wanted)
            )
            left, right = self._source(join.left, own), self._source(join.right, own)
            how: Any = join.how
            left = left._in_step(own, step.sort and not step.reduce)
            return left.join(right, _key(join.left.key), _key(join.right.key), how, join.select)
        if step.input is None:
            return list(self._earlier.values())[-1]
        first, *others = (self._source(source, self._own) for source in sources_of(step))
        return first.union(*others) if others else first

    def _source(self, source: SourceOptions, step: PlanStep) -> Dataset[Any]:
        if source.path.records is not None:
            data: Dataset[Any] = Dataset(source.path.records.plan_node())
        elif (name := step_read_by(source)) is not None:
            data = self._earlier[name]
        else:
            data = Dataset(Read(source, self._folder, open_source))
        return narrowed(data, source, step)


def _key(given: ColumnsOrFunction | None) -> Any:
    """As a chain takes it: one field, or a list of several."""
    if given is None or callable(given.value):
        return given and given.value
    return list(given.value) if len(given.value) > 1 else given.value[0]
