"""`minimr compare`: one job under several partitioners and reducer counts, with a check that the results agree."""

import argparse
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout
from copy import copy
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from minimr.api.engine import Engine
from minimr.api.job import Job
from minimr.api.sources import read
from minimr.cli.report import check_target, positive
from minimr.cli.run import job_and_settings
from minimr.config.job import resolved_settings
from minimr.config.spec import Output
from minimr.errors import JobFailed
from minimr.io.fs.scratch import scratch_parent
from minimr.record import RunRecord
from minimr.report.export import as_json, findings_of
from minimr.report.rendering import write_report
from minimr.report.text import show, table_of_runs
from minimr.report.verdict import Verdict, conclusion, judge_all
from minimr.report.words import columns_of, counted
from minimr.util.terminal import inert

PARTITIONERS = ("hash", "greedy", "skd", "auto")

Digest = tuple[int, int]  # The number of records, and a checksum that does not depend on their order.


class Variant(NamedTuple):
    partitioner: str
    reducers: int | None = None

    def __str__(self) -> str:
        return self.partitioner + (f", {counted(self.reducers, 'reducer')}" if self.reducers else "")


class Trial(NamedTuple):
    variant: Variant
    record: RunRecord
    digests: tuple[Digest, ...]  # Of each output.
    inputs: Sequence[str]


class Comparison:
    """Of each variant's runs, the one with the median time stands for it."""

    def __init__(self, trials: Sequence[Trial], first: Trial) -> None:
        """All `trials` must agree with the `first`, which may have been run only to warm up."""
        self.inputs = first.inputs
        self.trials: dict[Variant, list[Trial]] = {}
        for trial in trials:
            self.trials.setdefault(trial.variant, []).append(trial)
        medians = [
            sorted((trial.record for trial in own), key=lambda record: record["seconds"])[(len(own) - 1) // 2]
            for own in self.trials.values()
        ]
        self.verdicts: list[Verdict] = judge_all(medians, list(map(str, self.trials)))
        self.records = first.digests[-1][0]
        self._first = first
        self._differing = [trial for trial in trials if trial.digests != first.digests]

    @property
    def agree(self) -> bool:
        return not self._differing

    def check(self) -> None:
        if self._differing:
            first, other = self._first, self._differing[0]
            ours, theirs = next(pair for pair in zip(first.digests, other.digests) if pair[0] != pair[1])
            how = "as many, but not the same," if ours[0] == theirs[0] else f"{theirs[0]:,}"
            where = "in its next run" if other.variant == first.variant else f"under {other.variant}"
            raise JobFailed(
                f"The runs should give the same records, but they differ: {counted(ours[0], 'record')} under "
                f"{first.variant}, and {how} {where}. "
                "The result may depend on chance or the order of records, or the input may have changed."
            )


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("job", metavar="JOB.yaml")
    add("--partitioners", metavar="P,P", default=",".join(PARTITIONERS), help="default: %(default)s")
    add("--reducers", metavar="N,N", dest="counts", type=_counts, help="default: as the job has it")
    add("--repeat", metavar="N", type=positive, default=1, help="runs of each; the median is shown")
    add("-o", "--output", metavar="PAGE.html", dest="page", help="also write the comparison as a report")
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--workers", metavar="N", help="worker processes (default: usable cores)")
    add("--cluster", metavar="ADDRESS", help="a Dask scheduler")
    add("--config", metavar="FILE", help="settings that apply where the job file has none")
    add("--set", metavar="KEY=VALUE", action="append", default=[], help="any key, such as memory=256MB")
    # The other flags of `minimr run`.
    parser.set_defaults(reducers=None, partitioner=None, output=None, overwrite=None, resume=None)


def _counts(text: str) -> list[int]:
    return [positive(part) for part in text.split(",")]


def execute(arguments: argparse.Namespace) -> None:
    names = [name.strip() for name in arguments.partitioners.split(",")]
    variants = list(dict.fromkeys(Variant(*pair) for pair in product(names, arguments.counts or [None])))
    # Standard output is for the comparison alone, whatever users' code prints.
    with redirect_stdout(sys.stderr):
        job, settings = job_and_settings(arguments)
        settings.pop("output", None)
        if arguments.page:
            outputs = [
                os.path.join(job.folder, s.output.path) for s in job.steps if isinstance(s.output, Output)
            ]
            check_target(arguments.page, [arguments.job, *outputs])
        comparison = compare(job, settings, variants * arguments.repeat, _temporary_outputs(job, settings))
    verdicts = comparison.verdicts
    if arguments.json:
        sys.stdout.write(as_json(_json_of(comparison)))
    else:
        show(table_of_runs(verdicts, columns_of(sys.stdout)), sys.stdout)
        if comparison.agree:
            print(f"Every run gave the same {counted(comparison.records, 'record')}.")
    if arguments.page:
        write_report(verdicts, arguments.page, sources=comparison.inputs)
    comparison.check()


def _json_of(comparison: Comparison) -> dict[str, Any]:
    runs = [
        {
            "partitioner": variant.partitioner,
            "reducers": variant.reducers or (verdict.measures.main and len(verdict.measures.main.reducers)),
            "times": [trial.record["seconds"] for trial in trials],
            "records": trials[0].digests[-1][0],
            **findings_of(verdict),
        }
        for (variant, trials), verdict in zip(comparison.trials.items(), comparison.verdicts)
    ]
    headline = conclusion(comparison.verdicts)[0] if len(runs) > 1 else runs[0]["headline"]
    return {"headline": headline, "agree": comparison.agree, "runs": runs}


Place = Callable[[Variant, str], AbstractContextManager[Path]]


def _temporary_outputs(job: Job, settings: Mapping[str, Any]) -> Place:
    """They are private, and each is removed once it has been read."""
    chosen = resolved_settings(settings, job.settings, job.project)[0]
    # A cluster's workers share the job's folder, but not this machine's scratch space.
    parent = job.folder if chosen.cluster else scratch_parent(chosen.scratch)

    @contextmanager
    def place(variant: Variant, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="_minimr-compare-", dir=parent) as folder:
            yield Path(folder, name)

    return place


def compare(job: Job, settings: Mapping[str, Any], variants: Sequence[Variant], place: Place) -> Comparison:
    """Runs the variants in turn, on the same workers.

    `place` is given the name of one of the job's outputs, and gives the path to write it to instead.
    """
    for variant in set(variants):  # A misspelt partitioner is refused before any run.
        resolved_settings({**settings, "partitioner": variant.partitioner}, job.settings, job.project)
    with Engine() as engine:
        run = partial(_trial, engine, job, settings, place)
        first = run(variants[0])
        trials = [run(variants[0]) if _was_cold(first.record) else first, *map(run, variants[1:])]
    return Comparison(trials, first)


def _was_cold(record: RunRecord) -> bool:
    """Whether the first run's time says little, since it alone had to start the workers and import libraries."""
    shares = Verdict(record).shares
    once = sum(share.seconds for share in shares if share.activity.kind in ("start-up", "setup"))
    return record["seconds"] < 10 or once > 0.03 * record["seconds"]


def _trial(engine: Engine, job: Job, settings: Mapping[str, Any], place: Place, variant: Variant) -> Trial:
    print(inert(f"Running under {variant}"), file=sys.stderr)
    chosen = resolved_settings(settings, job.settings, job.project)[0]
    own = {**settings, "progress": True, "resume": False, "overwrite": True}
    own |= {"partitioner": variant.partitioner, "reducers": variant.reducers or settings.get("reducers")}
    with ExitStack() as places:
        if chosen.checkpoint:  # No run may reuse the work of another.
            own["checkpoint"] = str(places.enter_context(place(variant, "checkpoint")))
        moved = _with_outputs(job, partial(place, variant), places)
        try:
            result = engine.run(moved, **own)
        except JobFailed as error:
            # The report that it names goes with the temporary output.
            message = re.sub(r"\nThe report of this run is .*", "", str(error))
            error.args = (f"Under {variant}: {message}",)
            raise
        where: dict[str, Any] = {
            "workers": chosen.workers,
            "cluster": chosen.cluster and chosen.cluster.target,
        }
        earlier = [step.output for step in moved.steps[:-1] if isinstance(step.output, Output)]
        outputs = [engine.run(read(output.path), **where) for output in earlier]
        return Trial(variant, result.record, tuple(map(digest, [*outputs, result])), result.inputs)


def _with_outputs(job: Job, place: Callable[[str], AbstractContextManager[Path]], places: ExitStack) -> Job:
    """The job with its outputs moved. Their names stay, to give the format, but .xlsx cannot be read back."""
    moved = copy(job)
    moved.steps = list(job.steps)
    for number, step in enumerate(job.steps):
        if isinstance(step.output, Output):
            name = re.sub(r"(?i)\.xlsx$", ".csv", os.path.basename(step.output.path.rstrip("/."))) or "out"
            path = os.path.abspath(places.enter_context(place(name)))
            moved.steps[number] = replace(step, output=replace(step.output, path=path, append=False))
    return moved


def digest(records: Iterable[Any]) -> Digest:
    """Good for comparing within this process only."""
    count = total = 0
    for record in records:
        try:
            text: object = _ENCODER.encode(record)
        except (TypeError, ValueError, OverflowError):  # Such as a dict whose keys are tuples.
            text = repr(record)
        count, total = count + 1, total + hash(text)
    return count, total


def _plainer(value: Any) -> Any:
    """An array's `repr` leaves items out, and a plain object's has its address."""
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "__dict__", None) or repr(value)


_ENCODER = msgspec.json.Encoder(enc_hook=_plainer, order="deterministic")
