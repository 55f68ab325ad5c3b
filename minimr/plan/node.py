"""The logical plan: a graph of nodes that says what a job computes. Each kind of node has its file in `ops/`."""

from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any

from minimr.data.columns import ColumnNames, Names, column_meant
from minimr.data.fields import Field
from minimr.plan.context import PlanContext
from minimr.plan.pipeline import Records
from minimr.plan.settings import PlanStep
from minimr.plan.stages import Planning
from minimr.plan.variables import variables_of

_numbers = count()


class Node:
    """One operation on the records of its `inputs`. It never changes, and can be the input of any number of others.

    Two questions are asked of all nodes before any work. `columns` looks forward, so that a wrong name is refused
    at once. `needs` looks back, so that readers and joins can leave out the columns that nobody reads.

    >>> import minimr
    >>> node = minimr.records([]).select("a", "b").order_by("b").plan_node()
    >>> node.describe(), node.columns([("a", "b")]), sorted(node.needs(frozenset("a"))[0])
    ('order_by b', ('a', 'b'), ['a', 'b'])
    """

    streams = False  # Whether it gives each record's results in order, and before its input has ended.
    takes: int | None = None  # If set, it reads only so many records of its input.
    compares: Sequence[Field] = ()  # The fields of its input whose order decides its result.
    is_output = False  # Whether it has a use even if nothing reads it.
    # See `record_ids` for these three.
    keeps_ids = False  # Whether each of its records can be traced to one record of its input.
    wants_ids = False
    is_salted = False  # Whether it makes new ids or draws by them, which no two nodes may do alike.

    def __init__(
        self,
        inputs: Sequence["Node"],
        step: PlanStep | None,
        record_functions: Sequence[Any] = (),
        key_functions: Sequence[Any] = (),
    ) -> None:
        """It calls the user's `record_functions` for each record of its input, and the others after a shuffle."""
        self.inputs = tuple(inputs)
        self.step = step
        self.record_functions = record_functions
        self.functions = [*key_functions, *record_functions]
        self.number = next(_numbers)  # Higher than that of any of its inputs.
        self.has_ids: bool = self.keeps_ids and all(own.has_ids for own in inputs)
        # The salted nodes on the way to here. A cache in between changes nothing.
        self.depth: int = max((own.depth for own in inputs), default=0) + self.is_salted
        self.variables = variables_of(self.functions)

    def inputs_at(self, place: str | None) -> tuple["Node", ...]:
        """Those that the workers at this place must compute for it; see `Backend.place`."""
        return self.inputs

    def columns(self, inputs: Sequence[ColumnNames]) -> ColumnNames:
        """Those that it gives, given its inputs'. Refuses a name that is sure to be wrong."""
        return inputs[0]

    def needs(self, wanted: Names) -> list[Names]:
        """The columns that it reads from each input, if those `wanted` are read from it."""
        return [wanted] * len(self.inputs)

    def describe(self) -> str:
        """A line for `explain`."""
        raise NotImplementedError

    def prepare(self, context: PlanContext) -> None:
        """Called once before any work, to find the input or to refuse the job."""

    def plan(self, context: PlanContext, inputs: Sequence[Records]) -> Planning[Records]:
        """Gives its records as pipelines, after yielding the stages that must run before those can."""
        raise NotImplementedError


def upstream(
    last: Iterable[Node], inputs_of: Callable[[Node], Iterable[Node]] = lambda node: node.inputs
) -> set[Node]:
    """These nodes, and all that they are computed from."""
    found, waiting = set(), list(last)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += inputs_of(node)
    return found


def both(first: Names, second: Names) -> Names:
    """The columns that two readers need together."""
    return None if first is None or second is None else first | second


def check_fields(fields: Iterable[Field], columns: ColumnNames, method: str) -> None:
    for name in fields:
        if columns and isinstance(name, (str, int)) and name not in columns:
            column_meant(str(name), columns, f"For `{method}`, the input")
