"""What follows for each node from the nodes that read it."""

from collections import Counter
from collections.abc import Sequence

from minimr.data.columns import Names
from minimr.plan.node import Node, both, upstream
from minimr.plan.settings import PlanStep
from minimr.plan.variables import refuse_changed


class Graph:
    """The nodes that the workers at a `place` must compute for the `ends`, in an order in which they can run.

    >>> import minimr
    >>> last = minimr.records([]).select("a", "b").select("a").limit(3).plan_node()
    >>> graph = Graph([last], None)
    >>> [(node.describe(), graph.wanted[node] and sorted(graph.wanted[node])) for node in graph.nodes]
    [('read the given records', ['a', 'b']), ('select a, b', ['a']), ('select a', None), ('limit 3', None)]
    """

    def __init__(self, ends: Sequence[Node], place: str | None) -> None:
        self.nodes = sorted(upstream(ends, lambda node: node.inputs_at(place)), key=lambda node: node.number)
        self.inputs = {node: node.inputs_at(place) for node in self.nodes}
        self.readers = Counter(source for inputs in self.inputs.values() for source in inputs)
        self.read_whole = {node for node in self.nodes if not self.readers[node]}  # Others feed only limits.
        self.wanted: dict[Node, Names] = dict.fromkeys(self.nodes, frozenset())
        self.wanted.update(dict.fromkeys(self.read_whole))
        self.ids_wanted: set[Node] = set()
        self.tops: dict[Node, int] = {}  # Where its only reader is a limit, that one's count.
        for node in reversed(self.nodes):
            self._ask_of_inputs(node)
        self.step_names = _step_names(self.nodes)
        # A job file's step has several nodes, and there may be another step's between them.
        self._steps_up_to: dict[Node, set[PlanStep | None]] = {}
        self.step_ends: set[Node] = set()  # The nodes that give a step's records.
        self._find_steps()
        refuse_changed(node.variables for node in self.nodes)

    def _ask_of_inputs(self, node: Node) -> None:
        inputs = self.inputs[node]
        for source, needed in zip(inputs, node.needs(self.wanted[node])):
            self.wanted[source] = both(self.wanted[source], needed)
        if node.has_ids and (node.wants_ids or node in self.ids_wanted):
            self.ids_wanted.update(source for source in inputs if source.has_ids)
        if node.takes is not None:
            self.tops.update((source, node.takes) for source in inputs if self.readers[source] == 1)
        elif not node.streams or self.readers[node] > 1 or node in self.read_whole:
            self.read_whole.update(inputs)

    def _find_steps(self) -> None:
        last: dict[PlanStep | None, Node] = {}
        for node in self.nodes:
            self._steps_up_to[node] = {node.step}.union(
                *map(self._steps_up_to.__getitem__, self.inputs[node])
            )
            if node.step and not node.is_output:
                last[node.step] = node
        has_steps = any(node.step for node in self.nodes)
        self.step_ends.update(last.values() if has_steps else (n for n in self.nodes if not self.inputs[n]))

    def enters_step(self, source: Node, node: Node) -> bool:
        """Whether what the `node` reads from this `source` is its step's input."""
        return node.step is not None and node.step not in self._steps_up_to[source]

    def is_shared(self, node: Node) -> bool:
        """Whether its records must be stored, so that they are computed once for several readers."""
        return self.readers[node] > 1 and bool(node.inputs)


def _step_names(nodes: Sequence[Node]) -> dict[PlanStep, str]:
    names: dict[PlanStep, str] = {}
    uses: Counter[str] = Counter()
    for step in dict.fromkeys(node.step for node in nodes if node.step) or [PlanStep("read")]:
        uses[step.name] += 1
        names[step] = step.name if uses[step.name] == 1 else f"{step.name} #{uses[step.name]}"
    return names
