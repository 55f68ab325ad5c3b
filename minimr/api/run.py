"""One run of a job on a back end, from finding its input to publishing its output."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from traceback import walk_stack
from typing import NamedTuple, Protocol

from minimr.data.blobs import Unpicklable
from minimr.data.record_file import RecordFile
from minimr.errors import is_engine_file
from minimr.io.fs.remote import shown
from minimr.io.fs.scratch import scratch_parent
from minimr.io.write.appends import JobDigest
from minimr.ops.cache import Cache
from minimr.ops.write import Write
from minimr.plan.pipeline import Records
from minimr.plan.planner import Planner
from minimr.plan.resolved import LogicalPlan, ResolvedJob
from minimr.plan.stages import Planning, Replan
from minimr.record import RunRecord
from minimr.scheduler.master import CacheLost, Master, WorkKeeper
from minimr.scheduler.outputs import JobOutputs
from minimr.scheduler.progress import Observer
from minimr.scheduler.protocol import Backend, Launch
from minimr.scheduler.recorder import Recorder
from minimr.task.budget import Budget, kernels_for, refuse_too_little
from minimr.task.context import TaskOptions
from minimr.task.usage import note_inputs
from minimr.util.signals import uninterrupted


class Completed(NamedTuple):
    record: RunRecord
    returned: RecordFile | None  # The plan's records, if it does not end in an output.
    columns: tuple[str, ...] | None
    inputs: list[str]
    outputs: list[RunRecord]  # The record as it lies beside each output.


class RunKeeper(WorkKeeper, Protocol):
    """Keeps the run's finished work, and offers an earlier run's."""

    def options(self, options: TaskOptions) -> TaskOptions: ...

    def note_reuse(self, record: RunRecord) -> None: ...

    def end(self, succeeded: bool) -> None: ...

    def advice(self) -> str: ...


class JobRun:
    """Sets up the planner, the outputs and the back end for a `Master`, and clears up however that ends.

    `draw` gives the report that goes with an output, and `keep_work` the run's keeper, if it can have one.
    `job_digest` tells whether an append has been made before.
    """

    def __init__(
        self,
        resolved: ResolvedJob,
        backend: Backend,
        observer: Observer,
        draw: Callable[[RunRecord], str | None],
        keep_work: Callable[..., RunKeeper | None],
        job_digest: Callable[[Planner, Write], JobDigest],
    ) -> None:
        self._job_digest = job_digest
        self._keep_work = keep_work
        self._kept: RunKeeper | None = None
        self.recorder = Recorder(resolved.plan.name or _name_of_chain(resolved.plan))
        self._resolved = resolved
        self._settings = resolved.settings
        self._backend = backend
        self._observer = observer
        self._draw = draw
        self._outputs = JobOutputs(resolved)
        self._returned: RecordFile | None = None
        self.inputs: list[str] = []

    def execute(self) -> Completed:
        memory = self._settings.memory.bytes if self._settings.memory else self._backend.default_memory()
        if self._settings.memory and self._backend.name != "inline":
            refuse_too_little(memory)
        budget = Budget.of(
            memory, self._outputs.has_urls, kernels_for(self._settings.kernels, memory, 0) != "python"
        )
        scratch = scratch_parent(self._settings.scratch)
        planner = Planner(self._resolved, budget, scratch, self._backend.place, self.recorder.span)
        self.recorder.watch(planner.notes, self._backend.name, memory)
        self.recorder.record["takeover"] = self._settings.takeover
        self.inputs = planner.paths
        self._kernels = kernels_for(
            self._settings.kernels, memory, sum(source.size for source in planner.inputs)
        )
        note_inputs(self.inputs)
        cleanup, succeeded = ExitStack(), False
        try:
            planner.sinks.update(self._outputs.stage(self.inputs, cleanup).items())
            with self._resolved.plan.project:
                self._outputs.begin_appends(partial(self._job_digest, planner), self._tell)
            self._kept = self._keep_work(
                self._resolved, planner, self._backend, budget, self._outputs, cleanup, self._tell
            )
            cleanup.callback(self._backend.end)
            if kept := self._kept:
                cleanup.callback(lambda: kept.end(succeeded))
            self._backend.begin(self._launch(planner, budget))
            finished = self._run_and_publish(planner)
            succeeded = True
            self._fill_caches(planner)
            self._outputs.add_reports(self.recorder.record, self._draw)
        except Unpicklable:
            if planner.has_stored_between_steps:
                raise Replan(can_store=False) from None
            raise
        except CacheLost:
            for node in planner.graph.nodes:
                if isinstance(node, Cache):
                    node.slot.clear()
            raise Replan() from None
        finally:
            with uninterrupted():
                cleanup.close()
            if not succeeded and (advice := self.advice()):
                self.recorder.record["resume"] = advice
        record = self.recorder.record
        return Completed(record, self._returned, finished.columns, self.inputs, self._outputs.records(record))

    def _tell(self, text: str) -> None:
        with suppress(OSError, ValueError):
            self._observer.printed(f"minimr: {text}\n", "stderr")

    def advice(self) -> str:
        """What to tell of the work that a run which did not succeed has kept, if any."""
        return self._kept.advice() if self._kept else ""

    def _run_and_publish(self, planner: Planner) -> Records:
        workers = self._backend.workers
        self._master = Master(
            lambda: self._plan(planner, workers),
            self._backend,
            self._settings,
            self.recorder,
            self._observer,
            self._outputs.bad_records_folder,
            self._kept,
        )
        try:
            finished = self._master.run()
            self._note_reuse()
            self._publish(planner)
        except BaseException as error:
            self.recorder.record.pop("output", None)
            self._note_reuse()
            state = "failed" if isinstance(error, Exception) else "interrupted"
            self.recorder.finish(state, self._master.results())
            raise
        finally:
            del self._master
        return finished

    def _note_reuse(self) -> None:
        if self._kept:
            self._kept.note_reuse(self.recorder.record)

    def _launch(self, planner: Planner, budget: Budget) -> Launch:
        settings, kept = self._settings, self._kept
        options = TaskOptions(
            budget, settings.max_bad_records, settings.profile, settings.max_errors, settings.record_timeout
        )
        options = (kept.options(options) if kept else options)._replace(kernels=self._kernels)
        return Launch(
            functions=planner.functions(),
            project=self._resolved.plan.project,
            scratch=self._settings.scratch,
            options=options,
            inputs=[path for source in planner.inputs for path in source.paths],
            outputs=[*self._outputs.workspaces, *([options.kept] if options.shared and options.kept else [])],
            nodes=list(dict.fromkeys(node for source in planner.inputs for node in source.nodes)),
            strict=self._settings.locality == "strict",
        )

    def _plan(self, planner: Planner, workers: int) -> Planning[Records]:
        """The planner's stages, and then fetching the records that go back to the caller."""
        finished = yield from planner.run(workers)
        if not isinstance(self._resolved.plan.result, Write):
            # Fetched while planning, so that records lost in the meantime are made again.
            returned = RecordFile.temporary(scratch_parent(self._settings.scratch))
            reader = self._master.reader(finished.pipelines[0].needs)
            with self.recorder.span("fetch"):
                for part in finished.stored or ():
                    for block in part.file.list_blocks(reader):
                        returned.append(part.file.pickles(block, reader), block.records)
            self._returned = returned
        self._locations = self._master.locations(
            need for own in planner.contexts.values() for need in own.retained
        )
        return finished

    def _fill_caches(self, planner: Planner) -> None:
        for node, context in planner.contexts.items():
            # If a file has been lost meanwhile, the cache stays empty and the next job computes it again.
            with uninterrupted(), suppress(OSError):
                if isinstance(node, Cache) and context.outcome and node.slot.claimed:
                    parts = context.outcome.stored
                    kept, release = self._backend.keep([self._locations[part.file.source] for part in parts])
                    node.slot.fill(context.outcome, kept, self._backend.place, self.inputs, release)

    def _publish(self, planner: Planner) -> None:
        with self.recorder.span("write"):
            self._outputs.assemble(lambda node: planner.contexts[node].outcome)
        results = self._master.results()
        record = self.recorder.finish("succeeded", results)
        self._outputs.publish(record, [result.skipped.path for result in results if result.skipped.path])


def _name_of_chain(plan: LogicalPlan) -> str:
    """That of its output, or else of the script that runs it. A notebook has no script."""
    if isinstance(plan.result, Write):
        return os.path.basename(os.path.abspath(shown(plan.result.output.path)))
    callers = (
        frame for frame, _ in walk_stack(sys._getframe()) if not is_engine_file(frame.f_code.co_filename)
    )
    return str(os.path.basename(next(callers).f_globals.get("__file__") or "dataset"))
