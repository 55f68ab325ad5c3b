"""From the logical plan to stages of tasks.

The planner has each node plan itself, in the order of their making. An operator is only added to its input's
pipelines. A shuffle or an output runs them, and a shuffle starts new ones. So all between two shuffles is fused.
"""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from minimr.data.columns import ColumnNames, folded
from minimr.plan.context import Demand, PlanContext
from minimr.plan.fusion import StageBuilder
from minimr.plan.graph import Graph
from minimr.plan.node import Node
from minimr.plan.pipeline import Records
from minimr.plan.resolved import ResolvedJob
from minimr.plan.settings import PlannedRun
from minimr.plan.stages import Planning, Sizing
from minimr.plan.text_numbers import check_order
from minimr.record import StepRecord
from minimr.task.budget import Budget
from minimr.task.task import Sink
from minimr.util.callables import lambda_place

# Each operator of a task is a frame on the stack, and a user's function needs room there too.
_MOST_FUSED = 64


class Choice(NamedTuple):
    """What went into the planning of one node, beside the job itself. A run that resumes must choose alike."""

    workers: int
    split_size: int | None  # For a node that reads.


class Planner:
    """Finds the job's input as soon as it is made, so that a wrong path or column is refused before any work.

    `run` is a generator: it yields a stage and is sent what the stage's tasks did, and so it can plan each stage
    from the true sizes of the last. The master runs it again from the start when lost work has come back different.

    >>> import minimr
    >>> from minimr.config.spec import Settings
    >>> from minimr.plan.stages import Done
    >>> plan = minimr.records(["a", "b"]).group_by(0).count().logical_plan()
    >>> planning = Planner(ResolvedJob.of(plan, Settings(), {}), Budget.of(10**9)).run(workers=2)
    >>> next(planning).kind, planning.send(Done((0,), [])).kind
    ('map', 'reduce')
    """

    def __init__(
        self,
        resolved: ResolvedJob,
        budget: Budget,
        scratch: str = "",
        place: str | None = None,
        span: Callable[[str], AbstractContextManager[None]] = lambda name: nullcontext(),
    ) -> None:
        self._resolved = resolved
        self._budget = budget
        self.graph = graph = Graph([*resolved.plan.others, resolved.plan.result], place)
        self.sinks: dict[Node, Sink] = {}  # To be filled once the outputs are staged.
        self.choices: dict[int, Choice] = {}  # By the node's place in the graph.
        self.has_stored_between_steps = False
        self.notes = [
            StepRecord(name=name, operation="map", partitioner=None, plan_bytes=0, hot_keys=[], tasks=[])
            for name in graph.step_names.values()
        ]
        run = PlannedRun(
            resolved.settings, resolved.auto, budget, scratch, place, self.notes, span, self.sinks
        )
        steps = list(graph.step_names)
        numbers = {step: number for number, step in enumerate(steps)}
        self.contexts: dict[Node, PlanContext] = {}
        for node in graph.nodes:
            # A node without a step counts towards the last one before it.
            step = (
                numbers[node.step]
                if node.step
                else max((self.contexts[n].step for n in graph.inputs[node]), default=0)
            )
            whole, top = node in graph.read_whole, graph.tops.get(node)
            demand = Demand(graph.wanted[node], graph.readers[node], node in graph.ids_wanted, whole, top)
            self.contexts[node] = PlanContext(
                run, demand, step, self.notes[step], resolved.distribution(steps[step])
            )
            node.prepare(self.contexts[node])
            # Not part of the name, or a new line in the script would keep the step's work from being reused.
            if "lambda" in steps[step].name and (
                places := list(filter(None, map(lambda_place, node.functions)))
            ):
                self.notes[step].setdefault("place", places[-1])
        self.inputs = [context.input for context in self.contexts.values() if context.input]
        self.columns: dict[Node, ColumnNames] = {}  # As far as they are known before any work.
        self._declared = self._check_columns()

    def _check_columns(self) -> set[tuple[str, object]]:
        """Refuses a name that is sure to be wrong. Gives each step with the columns that it is sure to get."""
        columns = self.columns
        declared: set[tuple[str, object]] = set()
        for node, context in self.contexts.items():
            given = [columns[source] for source in self.graph.inputs[node]]
            columns[node] = context.input.columns if context.input else node.columns(given)
            check_order(node.compares, given[0] if given else None)
            if node.step:
                declared.update((context.name, folded(name)) for names in given for name in names or ())
        return declared

    @property
    def paths(self) -> list[str]:
        """The files and folders that the job's records come from."""
        earlier = filter(
            os.path.exists, (path for context in self.contexts.values() for path in context.made_from)
        )
        return list(dict.fromkeys([*(path for source in self.inputs for path in source.paths), *earlier]))

    def functions(self) -> list[Any]:
        """All of the user's code that tasks will need."""
        found = [function for node in self.graph.nodes for function in node.functions]
        found += [self._resolved.distribution(step).partitioner.plugin for step in self.graph.step_names]
        found += [own for context in self.contexts.values() for own in context.needed_objects]
        return list({id(code): code for code in found}.values())

    def run(self, workers: int) -> Planning[Records]:
        """Yields the stages, and gives the result's records, which are stored unless the plan ends in an output.

        Each stage says which earlier ones' files must stay, unless a checkpoint needs them all.
        """
        self._retained: set[int] = set()
        planning = self._plan_all(workers)
        try:
            stage = next(planning)
            while True:
                retained = None if self._resolved.settings.checkpoint else frozenset(self._retained)
                done = yield stage._replace(retained=retained)
                self._retained.update(done.stages)
                stage = planning.send(done)
        except StopIteration as stop:
            result: Records = stop.value
            return result

    def _plan_all(self, workers: int) -> Planning[Records]:
        """`planned` has each node's records, as pipelines yet to run, until its last reader has been planned."""
        graph, result = self.graph, self._resolved.plan.result
        stages = StageBuilder(self.notes, self._declared, self._resolved.exact_names)
        unplanned_readers = graph.readers.copy()
        planned: dict[Node, Records] = {}
        kept_to_the_end: set[int] = set()
        for position, (node, context) in enumerate(self.contexts.items()):
            context.stages, context.sizing = stages, self._sizing(position, context, workers)
            planned[node] = yield from self._plan(node, [planned[source] for source in graph.inputs[node]])
            unplanned_readers.subtract(graph.inputs[node])
            for spent in (*graph.inputs[node], node):
                if not unplanned_readers[spent] and spent is not result:
                    planned.pop(spent, None)
            kept_to_the_end.update(context.retained)
            needs = (
                need for own in planned.values() for pipeline in own.pipelines for need in pipeline.needs
            )
            self._retained = kept_to_the_end.union(needs)
        for step, notes in enumerate(self.notes):
            notes["records_in"] = stages.counts[step, "records_in"]
            notes["records_out"] = stages.counts[step, "records_out"]
        return planned[result]

    def _sizing(self, position: int, context: PlanContext, workers: int) -> Sizing:
        settings = self._resolved.settings
        stated = settings.split_size.bytes if settings.split_size else None
        sizing = Sizing(workers, self._budget, stated, bool(settings.checkpoint))
        split_size = sizing.split_for(context.input.size) if context.input else None
        choice = self.choices.setdefault(position, Choice(workers, split_size))
        return sizing._replace(workers=choice.workers, split_size=stated or choice.split_size)

    def _plan(self, node: Node, inputs: list[Records]) -> Planning[Records]:
        context = self.contexts[node]
        for number, source in enumerate(self.graph.inputs[node]):
            if self._is_kept_apart(source, inputs[number], node):
                self.has_stored_between_steps = True
                stored = yield from context.store(inputs[number], line="keep the records in the checkpoint")
                inputs[number] = inputs[number]._replace(pipelines=stored.pipelines)
            if self.graph.enters_step(source, node):
                inputs[number] = context.stages.counting(inputs[number], (context.step, "records_in"))
                if node.is_output:  # Its step does nothing but write.
                    inputs[number] = context.stages.counting(inputs[number], (context.step, "records_out"))
        if inputs and self.columns[self.graph.inputs[node][0]] is None:
            check_order(node.compares, inputs[0].columns)  # The workers have read the headers meanwhile.
        records = (yield from node.plan(context, inputs))._replace(step=context.step)
        if node in self.graph.step_ends:
            if not node.step:  # The job only reads.
                records = context.stages.counting(records, (context.step, "records_in"))
            records = context.stages.counting(records, (context.step, "records_out"))
        if not node.inputs and records.columns and context.demand.columns is None:
            context.notes["all_columns"] = True
        if not context.demand.ids:
            records = records._replace(pipelines=[own._replace(ids=None) for own in records.pipelines])
        if not context.demand.readers and not node.is_output:
            line = "return the records" if node is self._resolved.plan.result else "drop the records"
            return (yield from context.store(records, with_origins=False, line=line))
        if self.graph.is_shared(node) or max(len(own.operators) for own in records.pipelines) >= _MOST_FUSED:
            return (yield from context.store(records))
        return records

    def _is_kept_apart(self, source: Node, records: Records, reader: Node) -> bool:
        """A checkpoint stores what a step's functions make, so that mending the next does not call those again."""
        if not (self._resolved.settings.checkpoint and self._resolved.can_store and reader.record_functions):
            return False
        steps = {own.step for pipeline in records.pipelines for own in pipeline.operators if own.functions}
        # Storing would cost a limit its early end.
        return bool(steps) and self.contexts[reader].name not in steps and source in self.graph.read_whole
