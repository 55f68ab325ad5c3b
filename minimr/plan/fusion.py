"""Ending pipelines with sinks, which makes their tasks, and gathering those into stages."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby, islice
from math import inf
from typing import NamedTuple

from minimr.data.columns import ExactNames, folded, header_hint
from minimr.errors import JobFailed, suggestion
from minimr.plan.pipeline import Pipeline, Records, StepCount
from minimr.plan.stages import Done, Planning, Replan, Stage, StagePart, TaskSpec
from minimr.record import StepRecord
from minimr.task.bad_records import FunctionName
from minimr.task.context import TaskResult
from minimr.task.task import FusedTask, Sink


class Ending(NamedTuple):
    """Pipelines, a sink for each, and a line for `explain`."""

    pipelines: Sequence[Pipeline]
    sinks: Sequence[Sink]
    line: str


class _Branch(NamedTuple):
    ending: int
    pipeline: Pipeline
    sink: Sink


def _most_inputs(pipelines: Sequence[Pipeline]) -> dict[FunctionName, int]:
    most: dict[FunctionName, float] = {}
    for pipeline in pipelines:
        records = inf if pipeline.records is None else pipeline.records
        for own in pipeline.operators:
            most[own.step, own.name] = most.get((own.step, own.name), 0) + records
            records = records if own.gives_result or own.passes_records else inf
    return {function: int(records) for function, records in most.items() if records < inf}


class StageBuilder:
    """Serves one pass over the plan, and numbers its stages as `explain` does.

    `declared` has each step with the columns that a header gives it, whether or not any record follows.
    """

    def __init__(
        self, notes: list[StepRecord], declared: Collection[tuple[str, object]], exact_names: ExactNames
    ) -> None:
        self._notes = notes
        self._declared = declared
        self._exact_names = exact_names
        self._step_numbers = {step["name"]: number for number, step in enumerate(notes)}
        self._tasks_begun: Counter[tuple[int, str]] = Counter()  # By step and kind.
        self._stages = 0
        self.counts: Counter[StepCount] = Counter()

    def counting(self, records: Records, count: StepCount) -> Records:
        """The same records, whose number is added to `counts` as soon as it is known."""
        if records.stored is not None:
            self.counts[count] += sum(part.file.records for part in records.stored)
            return records
        marked = [
            own._replace(counted=(*own.counted, (len(own.operators), count))) for own in records.pipelines
        ]
        return records._replace(pipelines=marked)

    def run(
        self, endings: Sequence[Ending], step: int, enough: int | None = None, first_wave: int = 1
    ) -> Planning[list[list[Done]]]:
        """Gives what each pipeline of each ending did. Neighbouring maps share a stage, so that no worker idles.

        With `enough`, maps start in growing waves, and no more start once that many records have come out.
        """
        branches = [
            _Branch(n, *pair) for n, own in enumerate(endings) for pair in zip(own.pipelines, own.sinks)
        ]
        done = [Done((), []) for _ in branches]

        def stage_of(number: int) -> tuple[int, str, int | None]:
            pipeline = branches[number].pipeline
            return step if pipeline.step is None else pipeline.step, pipeline.kind, pipeline.concurrency

        def wants_more() -> bool:
            so_far = Done.of(done)
            return enough is None or not so_far.stages or sum(r.records_out for r in so_far.results) < enough

        operators = [own for branch in branches for own in branch.pipeline.operators]
        steps = frozenset([self._notes[step]["name"], *(own.step for own in operators)])
        most_inputs = _most_inputs([branch.pipeline for branch in branches])
        # If one worker's threads can give all that a limit needs, other workers would only make needless calls.
        is_one_round = enough is not None and any((own.options.threads or 0) >= enough for own in operators)
        first_wave = 1 if is_one_round else first_wave
        for (owner, kind, concurrency), group in groupby(range(len(branches)), stage_of):
            members = {number: branches[number] for number in group}
            parts = self._described(list(members.values()), endings)
            tasks = self._tasks(members, owner, step)
            size = first_wave if enough is not None and kind == "map" else None
            while wants_more() and (wave := list(islice(tasks, size))):
                is_alone, size = is_one_round and size == 1, size and 4 * size
                own = {member: members[member].pipeline for member, _, _ in wave}
                needs = tuple(dict.fromkeys(need for pipeline in own.values() for need in pipeline.needs))
                divisible = not is_alone and all(pipeline.divisible for pipeline in own.values())
                first, specs = self._tasks_begun[owner, kind], [spec for _, _, spec in wave]
                self._tasks_begun[owner, kind] += len(wave)
                stage = Stage(owner, kind, specs, needs, divisible, first, parts=list(parts.values()))
                ran = yield stage._replace(concurrency=concurrency, most_inputs=most_inputs, steps=steps)
                for member in own:
                    name = parts[members[member].ending].name
                    done[member] = Done(done[member].stages + ran.stages, done[member].numbered, (name,))
                for position, result in ran.numbered:
                    member, number, _ = wave[position]
                    done[member].numbered.append((number, result))
        for branch, own_done in zip(branches, done):
            for position, count in branch.pipeline.counted:
                self.counts[count] += sum(result.passed[position] for result in own_done.results)
            for look in branch.pipeline.afterwards if own_done.stages else ():
                look(own_done)
        self._check_columns(Done.of(done).results)
        return [[d for branch, d in zip(branches, done) if branch.ending == n] for n in range(len(endings))]

    def _described(self, branches: Sequence[_Branch], endings: Sequence[Ending]) -> dict[int, StagePart]:
        self._stages += 1
        by_ending = {number: list(own) for number, own in groupby(branches, lambda branch: branch.ending)}
        letters = "abcdefghijklmnopqrstuvwxyz" if len(by_ending) > 1 else [""]
        return {
            number: StagePart(
                f"{self._stages}{letter}", [(*b.pipeline.lines, endings[number].line) for b in own]
            )
            for letter, (number, own) in zip(letters, by_ending.items())
        }

    def _tasks(
        self, members: dict[int, _Branch], owner: int, step: int
    ) -> Iterator[tuple[int, int, TaskSpec]]:
        """Each with the number of its pipeline, and its own number in that."""
        for member, (_, pipeline, sink) in members.items():
            for other in {step, *(self._step_numbers[own.step] for own in pipeline.operators)} - {owner}:
                self._notes[other]["fused"] = True
                self._notes[owner]["fused_with"] = sorted({other, *self._notes[owner].get("fused_with", ())})
            for number, spec in enumerate(pipeline.sources):
                task = FusedTask(
                    spec.source, pipeline.operators, sink, self._notes[step]["name"], self._exact_names
                )
                yield member, number, TaskSpec(task, *spec[1:])

    def _check_columns(self, results: Sequence[TaskResult]) -> None:
        """Each task has judged a missing column by its own records. This does so by all of them."""
        # A task takes "T" for the "t" that a dict lacks. That was wrong if any task has met a dict with both.
        taken = {pair for result in results for pair in result.taken_for}
        if wrong := taken.intersection(pair for result in results for pair in result.side_by_side):
            raise Replan(exact_names=self._exact_names | {(step, name) for step, name, _ in wrong})
        # A column that some records lack is None there, but one that all lack is a mistake.
        seen = {field for result in results for field, others in result.fields.items() if others is None}
        for result in results:
            for (step, name), others in result.fields.items():
                if (
                    others is not None
                    and (step, name) not in seen
                    and (step, folded(str(name))) not in self._declared
                ):
                    advice = suggestion(str(name), others) + header_hint(str(name), others)
                    raise JobFailed(f"No record has the column {name!r}.{advice}\n  in the step {step!r}")
