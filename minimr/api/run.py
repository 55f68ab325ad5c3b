"""One run of a job on a back end, from finding its input to publishing its output."""

import os
import sys
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from minimr.api.result import Result
from minimr.data.blobs import BlobReader, Unpicklable
from minimr.data.record_file import RecordFile
from minimr.errors import JobFailed, MinimrError
from minimr.io.fs.remote import shown
from minimr.io.fs.scratch import scratch_parent
from minimr.ops.cache import Cache
from minimr.ops.write import Write
from minimr.plan.pipeline import Records
from minimr.plan.planner import Planner
from minimr.plan.resolved import LogicalPlan, ResolvedJob
from minimr.plan.stages import Planning, Replan
from minimr.report.progress import observer_for
from minimr.report.saving import draw, forget_failure, save_failure
from minimr.resume.appends import job_digest
from minimr.scheduler.keeper import WorkKeeper
from minimr.scheduler.master import CacheLost, Master
from minimr.scheduler.outputs import JobOutputs, outputs_of
from minimr.scheduler.protocol import Backend, Launch
from minimr.scheduler.recorder import Recorder
from minimr.task.budget import Budget, kernels_for, refuse_too_little
from minimr.task.context import TaskOptions
from minimr.task.usage import note_inputs
from minimr.util.signals import uninterrupted

if TYPE_CHECKING:
    from minimr.resume.reuse import KeptWork


def run_job(resolved: ResolvedJob, backend: Backend, began: float) -> Result[Any]:
    """Starts over for as long as running shows that the plan was wrong. `began` is by `time.monotonic`."""
    while True:
        try:
            return JobRun(resolved, backend, began).result()
        except Replan as replan:
            resolved = resolved._replace(**replan.changes)


class JobRun:
    """Sets up the planner, the outputs and the back end for a `Master`, and clears up however that ends."""

    def __init__(self, resolved: ResolvedJob, backend: Backend, began: float) -> None:
        self._resolved, self._settings, self._backend = resolved, resolved.settings, backend
        self._outputs = JobOutputs(resolved)
        self._observer = observer_for(self._settings.progress, backend.name == "inline")
        self._recorder = Recorder(resolved.plan.name or _name_of_chain(resolved.plan))
        self._recorder.began = began
        self._kept: KeptWork | None = None
        self._returned: RecordFile | None = None  # The plan's records, if it does not end in an output.
        self._inputs: list[str] = []

    def result(self) -> Result[Any]:
        """If the run fails, the error also says where its report is, and how to resume."""
        record, project = self._recorder.record, self._resolved.plan.project
        try:
            columns = self._execute().columns
        except Replan:  # The job runs again, so this is no failure to report.
            raise
        except MinimrError as error:
            if isinstance(error, JobFailed):
                save_failure(error, record, self._resolved, self._inputs)
            if "resume" in record:
                error.args = (f"{error}\n{record['resume']}",)
            raise
        except KeyboardInterrupt:
            if "resume" in record:
                self._observer.tell(record["resume"])
            raise
        finally:
            self._observer.close()
        forget_failure(self._resolved)
        return Result(record, self._returned, columns, self._inputs, project, self._outputs.records(record))

    def _execute(self) -> Records:
        memory = self._settings.memory.bytes if self._settings.memory else self._backend.default_memory()
        if self._settings.memory and self._backend.name != "inline":
            refuse_too_little(memory)
        may_use_arrow = kernels_for(self._settings.kernels, memory, 0) != "python"
        budget = Budget.of(memory, self._outputs.has_urls, may_use_arrow)
        scratch = scratch_parent(self._settings.scratch)
        planner = Planner(self._resolved, budget, scratch, self._backend.place, self._recorder.span)
        self._recorder.watch(planner.notes, self._backend.name, memory)
        self._recorder.record["takeover"] = self._settings.takeover
        self._inputs = planner.paths
        note_inputs(self._inputs)
        cleanup, succeeded = ExitStack(), False
        try:
            planner.sinks.update(self._outputs.stage(self._inputs, cleanup).items())
            with self._resolved.plan.project:
                self._outputs.begin_appends(partial(job_digest, planner), self._observer.tell)
            if self._settings.checkpoint or self._settings.resume or outputs_of(self._resolved.plan):
                self._keep_work(planner, budget, cleanup)
            cleanup.callback(self._backend.end)
            if kept := self._kept:
                cleanup.callback(lambda: kept.end(succeeded))
            self._backend.begin(self._launch(planner, memory, budget))
            finished = self._run_and_publish(planner)
            succeeded = True
            self._fill_caches(planner)
            self._outputs.add_reports(self._recorder.record, draw)
            return finished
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
                if not succeeded and self._kept and (advice := self._kept.advice()):
                    self._recorder.record["resume"] = advice

    def _keep_work(self, planner: Planner, budget: Budget, cleanup: ExitStack) -> None:
        from minimr.resume.reuse import KeptWork, open_folder

        with uninterrupted():
            if (folder := open_folder(self._resolved, self._observer.tell)) is None:
                return
            self._kept = KeptWork(folder, self._resolved, planner, self._backend, budget, self._outputs)
            cleanup.callback(self._kept.close)
        self._kept.begin(self._observer.tell)

    def _run_and_publish(self, planner: Planner) -> Records:
        workers = self._backend.workers
        self._master = Master(
            lambda: self._plan(planner, workers),
            self._backend,
            self._settings,
            self._recorder,
            self._observer,
            self._outputs.bad_records_folder,
            self._kept or WorkKeeper(),
        )
        try:
            finished = self._master.run()
            self._note_reuse()
            self._publish(planner)
        except BaseException as error:
            self._recorder.record.pop("output", None)
            self._note_reuse()
            state = "failed" if isinstance(error, Exception) else "interrupted"
            self._recorder.finish(state, self._master.map_outputs.results())
            raise
        finally:
            del self._master
        return finished

    def _note_reuse(self) -> None:
        if self._kept:
            self._kept.note_reuse(self._recorder.record)

    def _launch(self, planner: Planner, memory: int, budget: Budget) -> Launch:
        settings, kept = self._settings, self._kept
        options = TaskOptions(
            budget, settings.max_bad_records, settings.profile, settings.max_errors, settings.record_timeout
        )
        kernels = kernels_for(settings.kernels, memory, sum(source.size for source in planner.inputs))
        options = (kept.options(options) if kept else options)._replace(kernels=kernels)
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
        locations = self._master.map_outputs.locations
        if not isinstance(self._resolved.plan.result, Write):
            # Fetched while planning, so that records lost in the meantime are made again.
            returned = RecordFile.temporary(scratch_parent(self._settings.scratch))
            reader = BlobReader(locations(finished.pipelines[0].needs), "", self._backend.fetch)
            with self._recorder.span("fetch"):
                for part in finished.stored or ():
                    for block in part.file.list_blocks(reader):
                        returned.append(part.file.pickles(block, reader), block.records)
            self._returned = returned
        self._locations = locations(need for own in planner.contexts.values() for need in own.retained)
        return finished

    def _fill_caches(self, planner: Planner) -> None:
        for node, context in planner.contexts.items():
            # If a file has been lost meanwhile, the cache stays empty and the next job computes it again.
            with uninterrupted(), suppress(OSError):
                if isinstance(node, Cache) and context.outcome and node.slot.claimed:
                    parts = context.outcome.stored
                    kept, release = self._backend.keep([self._locations[part.file.source] for part in parts])
                    node.slot.fill(context.outcome, kept, self._backend.place, self._inputs, release)

    def _publish(self, planner: Planner) -> None:
        with self._recorder.span("write"):
            self._outputs.assemble(lambda node: planner.contexts[node].outcome)
        results = self._master.map_outputs.results()
        record = self._recorder.finish("succeeded", results)
        self._outputs.publish(record, [result.skipped.path for result in results if result.skipped.path])


def _name_of_chain(plan: LogicalPlan) -> str:
    """That of its output, or else of the script that runs it. A notebook has no script."""
    if isinstance(plan.result, Write):
        return os.path.basename(os.path.abspath(shown(plan.result.output.path)))
    return os.path.basename(getattr(sys.modules["__main__"], "__file__", None) or "job")
