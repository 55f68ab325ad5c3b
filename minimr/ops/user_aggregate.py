"""An `Aggregate` of the user's. Its methods are called as a combiner is, so an error names the key, or skips it."""

from collections.abc import Iterable, Sequence
from copy import copy
from functools import partial, reduce
from typing import Any

from minimr.data.column import Column, values_of
from minimr.keys import Key
from minimr.ops.aggregates import BUILT_IN
from minimr.ops.group_values import Combine
from minimr.ops.statistics import Top
from minimr.plan.context import PlanContext
from minimr.shuffle.aggregate import Aggregate
from minimr.shuffle.groups import Groups
from minimr.task.context import TaskContext
from minimr.util.tags import tagged


def is_users(reducer: object) -> bool:
    return isinstance(reducer, Aggregate) and not type(reducer).__module__.startswith("minimr.")


def users_code_in(reducer: object) -> list[Any]:
    """Of any kind of reducer."""
    if isinstance(reducer, Top):
        return reducer.by.key.functions
    return [reducer] if callable(reducer) or is_users(reducer) else []


def planned(reducer: str | Aggregate, context: PlanContext) -> Aggregate:
    """The aggregate as this step runs it."""
    if isinstance(reducer, str):
        return BUILT_IN[reducer]
    if is_users(reducer) or (users_code_in(reducer) and context.run.settings.max_errors):
        return UserAggregate(reducer, context.name)
    if isinstance(reducer, Top):
        reducer = copy(reducer)
        reducer.step = context.name
    return reducer


@tagged("aggregate")
class UserAggregate(Aggregate):
    """A state is a tuple of one item: the user's state, which may be None, or a `FailedKey`.

    The operator that follows finishes it, since that has the key.
    """

    def __init__(self, own: Aggregate, step: str) -> None:
        self.name = type(own).__name__
        self.own = own
        self._step = step
        self._methods = own.add, own.start, own.merge

    def in_task(self, context: TaskContext) -> Aggregate:
        bound = copy(self)
        bound._context = context
        return bound

    def fold_groups(self, groups: Groups) -> Column:
        return self._states(folded, groups, groups.tuples())

    def merge_groups(self, groups: Groups) -> Column:
        if groups.are_single:
            return groups.values
        return self._states(_merged, groups, ([state for (state,) in own] for own in groups.tuples()))

    def finish_all(self, states: Column) -> Column:
        return states

    def _states(self, method: Any, groups: Groups, items: Iterable[Sequence[Any]]) -> Column:
        call = Combine(partial(method, self.own)).in_step(self._step)
        call.functions = self._methods
        return list(zip(call.results(zip(values_of(groups.keys), items), self._context)))

    _context: TaskContext


def folded(aggregate: Aggregate, key: Key, values: Iterable[Any]) -> Any:
    return reduce(aggregate.add, values, aggregate.start())


def _merged(aggregate: Aggregate, key: Key, states: Iterable[Any]) -> Any:
    return reduce(aggregate.merge, states)


def finished(aggregate: Aggregate, state: tuple[Any]) -> Any:
    return aggregate.finish(state[0])
