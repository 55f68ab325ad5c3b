"""A reducer that can combine a key's values before it has them all."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from minimr.data.column import Column, value_at, values_of
from minimr.errors import JobFailed, brief
from minimr.keys import Key
from minimr.shuffle.groups import Groups
from minimr.shuffle.reader import Segment
from minimr.task.context import TaskContext
from minimr.util.tags import tagged


@tagged("aggregate")
class Aggregate:
    """Values are added to a state, states are merged in input order, and the last state is finished.

    >>> class Longest(Aggregate):
    ...     def start(self): return ""
    ...     def add(self, state, value): return max(state, value, key=len)
    ...     merge = add
    >>> Longest().fold_groups(Groups.of(["k", "k", "j"], ["a", "bc", "d"]))
    ['d', 'bc']

    A user defines `start`, `add`, `merge` and perhaps `finish`. The other methods work on many keys at once, and a
    built-in reducer overrides them to use the kernels.
    """

    name = "aggregate"
    shrinks = True  # Whether folding in the maps leaves less to shuffle.
    merges = True  # If not, it needs all of a key's values at once, and has `fold_spilled`.
    minds_order = True  # Whether `sort_values` can change its result.

    def start(self) -> Any:
        raise NotImplementedError

    def add(self, state: Any, value: Any) -> Any:
        raise NotImplementedError

    def merge(self, state: Any, other: Any) -> Any:
        raise NotImplementedError

    def finish(self, state: Any) -> Any:
        return state

    def in_task(self, context: TaskContext) -> "Aggregate":
        """As one task uses it."""
        return self

    def fold_groups(self, groups: Groups) -> Column:
        """A state for each key, from its values."""
        return self.for_each(groups, lambda values: reduce(self.add, values, self.start()))

    def merge_groups(self, groups: Groups) -> Column:
        """A state for each key, from its states."""
        return (
            groups.values
            if groups.are_single
            else self.for_each(groups, lambda states: reduce(self.merge, states))
        )

    def fold_spilled(self, segments: Sequence[Segment], context: TaskContext) -> Column:
        """The state of one key whose values are on disk."""
        raise NotImplementedError

    def finish_all(self, states: Column) -> Column:
        return [self.finish(state) for state in values_of(states)]

    def for_each(self, groups: Groups, function: Callable[[Sequence[Any]], Any]) -> list[Any]:
        results: list[Any] = []
        try:
            for values in groups.tuples():
                results.append(function(values))
        except (TypeError, ValueError, ArithmeticError) as error:
            raise self.failure(value_at(groups.keys, len(results)), error) from None
        return results

    def failure(self, key: Key, error: Exception) -> JobFailed:
        """An aggregate of all records has the key `()`."""
        place = (
            f"`{self.name}` fails" if key == () else f"`reduce: {self.name}` fails on the key {brief(key)}"
        )
        return JobFailed(f"{place}: {error}.")
