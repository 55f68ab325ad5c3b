"""A job: its steps and settings, checked as far as is possible without reading its input."""

import os
from collections.abc import Iterator, Mapping
from itertools import chain, count
from typing import TYPE_CHECKING, Any, NoReturn

from msgspec.structs import replace

from minimr.config.checking import checked, unknown_key
from minimr.config.document import Document, KeyPath
from minimr.config.job import STEP_PREFIX, output_of, path_of, settings_of, sources_of, step_read_by
from minimr.config.project import Project
from minimr.config.spec import SETTINGS, STEP_KEYS, SourceOptions, Step
from minimr.config.typed import CallKeys, JobKeys, takes
from minimr.config.values import grouping_problems
from minimr.errors import InvalidJob, suggestion

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from minimr.plan.resolved import LogicalPlan

_FILE_KEYS = [
    key for key in SourceOptions.__struct_fields__ if key not in ("path", "where", "select", "sample")
]


class Job:
    """Takes the job file's keys, with functions in place of `module:function` and dicts for mappings."""

    @takes(JobKeys)
    def __init__(self, *unnamed: NoReturn, **keys: "Unpack[JobKeys]") -> None:
        if unnamed:
            raise InvalidJob("Job takes named keys, as in Job(input=...). Job.load(path) reads a job file.")
        self._build(Document(dict(keys)), Project(None))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Job":
        """Reads a job file. Its paths and modules are relative to the file."""
        from minimr.config.yaml_reader import read_document

        return cls.from_document(read_document(path_of(path, "A job file")))

    @classmethod
    def from_document(cls, document: Document) -> "Job":
        job = cls.__new__(cls)
        job._build(document, Project(os.path.dirname(os.path.abspath(document.name or "job"))))
        return job

    def _build(self, document: Document, project: Project) -> None:
        self.document = document
        self.project = project
        keys = document.keys
        for key in keys:
            if key not in (known := (*STEP_KEYS, *SETTINGS, "steps")):
                raise unknown_key(document, (key,), known)
        with project:
            own_settings = {key: value for key, value in keys.items() if key in SETTINGS}
            self.settings = settings_of(document._replace(keys=own_settings), self.folder)
            self.steps: list[Step] = []
            self.filters_first: list[bool] = []  # Whether each step's `filter` is written above its map.
            for path, step_keys in self._step_keys():
                self.steps.append(self._step(step_keys, path))
                written = [key for key in step_keys if key in ("filter", "map", "map_batches")]
                self.filters_first.append(written[:1] == ["filter"])
        file_name = os.path.splitext(os.path.basename(document.name or "job"))[0]
        self.name = str(keys.get("name") or file_name)

    @property
    def folder(self) -> str:
        return self.project.folder or os.getcwd()

    def _step_keys(self) -> list[tuple[KeyPath, Mapping[str, Any]]]:
        """Each step's path and keys. An `input` beside `steps` goes to the first, and an `output` to the last."""
        outer = {k: v for k, v in self.document.keys.items() if k not in SETTINGS and v is not None}
        steps = outer.pop("steps", None)
        if steps is None:
            return [((), outer)]
        is_list = isinstance(steps, (list, tuple)) and all(isinstance(step, Mapping) for step in steps)
        if not is_list or not steps:
            raise self.document.error(("steps",), "`steps` is a list of mappings, each after a dash.")
        steps = [dict(step) for step in steps]
        outer.pop("name", None)
        for key, value in outer.items():
            number = 0 if key == "input" else len(steps) - 1
            step = steps[number]
            if key not in ("input", "output") or key in step:
                raise self.document.error((key,), f"in a job with `steps`, `{key}` belongs in one of them.")
            step[key] = value
            if lines := self.document.lines:
                lines |= {("steps", number, *path): n for path, n in lines.items() if path[0] == key}
        return [(("steps", number), step) for number, step in enumerate(steps)]

    def _step(self, keys: Mapping[str, Any], path: KeyPath) -> Step:
        step = checked(keys, Step, self.document, path)
        for key, problem in self._problems(step):
            raise self.document.error((*path, key), problem)
        name = step.name or self._default_name(step)
        return replace(step, name=name, output=output_of(step, self.document, path))

    def _default_name(self, step: Step) -> str:
        """What it does, such as map+reduce, with a number if that name is taken."""
        does = {
            "join": step.join,
            "map": step.map or step.filter or step.map_batches,
            "reduce": step.reduce or step.aggregate,
        }
        operation = "+".join(name for name, given in does.items() if given) or "map"
        taken = {name for earlier in self.steps for name in (earlier.name, *(earlier.split or ()))}
        numbered = (f"{operation} {number}" for number in count(len(self.steps) + 1))
        return next(name for name in chain([operation], numbered) if name not in taken)

    def _problems(self, step: Step) -> Iterator[tuple[str, str]]:
        """Keys that are each valid but do not go together: the one to blame, and the message."""
        earlier = [name for other in self.steps for name in (*(other.split or ()), str(other.name))]
        if step.input and step.join:
            yield "join", "a step has `input` or `join`, not both."
        if not (step.input or step.join or earlier):
            yield "input", "the first step needs `input` or `join`."
        if step.name in earlier:
            yield "name", f"two steps are named {step.name!r}."
        yield from _clashing_keys(step)
        for name in sorted({*earlier, step.name or self._default_name(step)}.intersection(step.split or ())):
            yield "split", f"a step is named {name!r} too."
        for source in sources_of(step):
            for problem in _source_problems(source, earlier):
                yield "join" if step.join else "input", problem

    def logical_plan(self) -> "LogicalPlan":
        # Imported only now, when the workers are starting.
        from minimr.api.steps import StepChain
        from minimr.plan.resolved import LogicalPlan

        named: dict[str, Any] = {}
        for step, filter_first in zip(self.steps, self.filters_first):
            data = StepChain(step, named, self.project.folder).dataset(filter_first)
            if step.split:
                named.update(
                    zip(step.split, data._in_step(None).split(*step.split.values(), seed=step.seed or 0))
                )
            named[str(step.name)] = data
        *others, last = (named[str(step.name)].plan_node() for step in self.steps)
        return LogicalPlan(self.name, last, tuple(others), self.settings, self.project)

    def __repr__(self) -> str:
        return f"<minimr.Job {self.name!r}: {', '.join(str(step.name) for step in self.steps)}>"


def _clashing_keys(step: Step) -> Iterator[tuple[str, str]]:
    yield from grouping_problems(step.reduce, step.combine, step.sort_values)
    if step.sort and not (step.reduce or step.join):
        yield (
            "sort",
            "`sort` orders by key, so it needs `reduce` or `join`. To order records, use `order_by`.",
        )
    if step.group_by and not step.aggregate:
        yield "group_by", "`group_by` needs `aggregate`, such as {n: count}."
    if step.aggregate and step.reduce:
        yield "aggregate", "a step has `reduce` or `aggregate`, not both."
    if step.aggregate and step.sort:
        yield "sort", "to order the dicts of `aggregate`, use `order_by`."
    for key in CallKeys.__annotations__:
        if getattr(step, key) and not (step.map or step.filter or step.map_batches):
            yield key, f"`{key}` needs a `map`, `filter` or `map_batches`."
    if step.retry_on and step.retry is None:
        yield "retry_on", "`retry_on` needs `retry`."
    for key in ("batch_size", "batch_format"):
        if getattr(step, key) and not step.map_batches:
            yield key, f"`{key}` needs `map_batches`."
    if step.sort and step.order_by:
        yield "sort", "a step has `sort` or `order_by`, not both."
    if step.shuffle and (step.sort or step.order_by):
        yield "shuffle", "`shuffle` would undo the step's order."
    if step.seed is not None and not (step.shuffle or step.split):
        yield "seed", "`seed` needs `shuffle` or `split`."


def _source_problems(source: SourceOptions, earlier: list[str]) -> Iterator[str]:
    name, patterns = step_read_by(source), source.path.patterns
    if len(patterns) > 1 and any(pattern.startswith(STEP_PREFIX) for pattern in patterns):
        yield "`step:NAME` is a source of its own, not one of a source's paths."
    if name is not None and name not in earlier:
        yield f"no earlier step is named {name!r}.{suggestion(name, earlier)}"
    for key in _FILE_KEYS:
        if getattr(source, key) and (name is not None or source.path.records is not None):
            yield f"`{key}` is for files; these records are Python objects already."
