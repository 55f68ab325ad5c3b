"""Running jobs from Python."""

from __future__ import annotations

import os
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

from minimr.config import typed
from minimr.config.job import overridden, resolved_settings
from minimr.config.typed import takes
from minimr.errors import PACKAGE_FOLDER, InvalidJob, MinimrError
from minimr.util.signals import uninterrupted
from minimr.util.terminal import inert

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from minimr.api.result import Result
    from minimr.config.spec import Settings
    from minimr.plan.resolved import LogicalPlan, ResolvedJob
    from minimr.record import RunRecord
    from minimr.scheduler.protocol import Backend

T = TypeVar("T", covariant=True)

# The engines whose `with` blocks have been entered, the innermost last.
_entered: ContextVar[tuple[Engine, ...]] = ContextVar("minimr_engines", default=())


class Runnable(Protocol):
    """A `Job` or a `Dataset`."""

    def logical_plan(self) -> LogicalPlan: ...


class RunnableRecords(Runnable, Protocol[T]):
    """A `Dataset`."""

    def __iter__(self) -> Iterator[T]: ...


class Engine:
    """Keeps its workers warm from one job to the next. Its settings override those of every job it runs.

    Inside its `with` block, a dataset's actions use it.
    """

    @takes(typed.RunKeys)
    def __init__(self, **settings: Unpack[typed.RunKeys]) -> None:
        self._settings: dict[str, Any] = dict(settings)
        self._backends: dict[object, Backend] = {}  # At most one, under what it was made for.
        self._lock = threading.Lock()
        weakref.finalize(self, _close_all, self._backends)

    def __enter__(self) -> Engine:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(tuple(engine for engine in _entered.get() if engine is not self))
        self.close()

    def close(self) -> None:
        """Stops the workers."""
        _close_all(self._backends)

    @overload
    def run(self, job: RunnableRecords[T], **settings: Unpack[typed.RunKeys]) -> Result[T]: ...
    @overload
    def run(self, job: Runnable, **settings: Unpack[typed.RunKeys]) -> Result[Any]: ...
    @takes(typed.RunKeys)
    def run(self, job: Runnable, **settings: Unpack[typed.RunKeys]) -> Result[Any]:
        """Runs the job. Calls from several threads take turns."""
        try:
            result = self.run_quietly(job, settings)
        except MinimrError as error:
            # The engine's frames would only bury the user's own, which are in the error's cause.
            raise error.with_traceback(None) from error.__cause__
        _warn_of_skipped(result.record)
        return result

    def run_quietly(self, job: Runnable, settings: Mapping[str, Any]) -> Result[Any]:
        """As `run`, but it leaves skipped records for the caller to tell of."""
        given = overridden(self._settings, settings)
        if not hasattr(job, "logical_plan"):
            raise InvalidJob(
                f"Expected a Job or a Dataset, not a {type(job).__name__}. Job.load(path) reads a job file."
            )
        with self._lock:
            began = time.monotonic()
            # Workers start first, and the engine's own modules are imported meanwhile.
            chosen = resolved_settings(given, getattr(job, "settings", {}), getattr(job, "project", None))
            backend = self._backend_for(chosen[0])
            from minimr.api.run import run_job

            resolved = resolve(job.logical_plan(), given.get("output"), *chosen)
            # A function that runs in this process must not wait for the engine that it runs on.
            token = _entered.set(())
            try:
                return run_job(resolved, backend, began)
            finally:
                _entered.reset(token)

    def _backend_for(self, settings: Settings) -> Backend:
        from minimr.util.machine import usable_cores

        workers = usable_cores() if settings.workers is None else settings.workers
        wanted = (settings.cluster.target if settings.cluster else None, workers)
        if wanted not in self._backends:
            self.close()
            self._backends[wanted] = _new_backend(*wanted)
        return self._backends[wanted]


def _warn_of_skipped(record: RunRecord) -> None:
    """A script has no summary, as the command line has, to tell it that records are missing from its result."""
    if count := record.get("bad_records"):
        cause = record["bad_record_samples"][0]["cause"]
        level, frame = 1, sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith(PACKAGE_FOLDER + os.sep):
            level, frame = level + 1, frame.f_back
        skipped = "1 record was" if count == 1 else f"{count:,} records were"
        warnings.warn(inert(f"{skipped} skipped. The first cause: {cause}"), RuntimeWarning, level)


def resolve(plan: LogicalPlan, output: Any, settings: Settings, called: Mapping[str, Any]) -> ResolvedJob:
    from minimr.plan.resolved import ResolvedJob
    from minimr.scheduler.outputs import with_output

    return ResolvedJob.of(plan if output is None else with_output(plan, output), settings, called)


def _new_backend(cluster: Any, workers: int) -> Backend:
    if cluster is not None:
        from minimr.backends.dask import connect

        return connect(cluster)
    if not workers:
        from minimr.backends.inline import InlineBackend

        return InlineBackend()
    from minimr.backends.pool import ProcessPool

    with uninterrupted():  # Until there is a back end, nothing would stop the processes.
        pool = ProcessPool(workers)
        from minimr.backends.process import ProcessBackend

        return ProcessBackend(pool)


def _close_all(backends: dict[object, Backend]) -> None:
    while backends:
        backends.popitem()[1].close()


@overload
def run(job: RunnableRecords[T], **settings: Unpack[typed.RunKeys]) -> Result[T]: ...
@overload
def run(job: Runnable, **settings: Unpack[typed.RunKeys]) -> Result[Any]: ...
@takes(typed.RunKeys)
def run(job: Runnable, **settings: Unpack[typed.RunKeys]) -> Result[Any]:
    """Runs a job on workers of its own, or a dataset on the engine whose `with` block it is in.

    `settings` override the job's, and may also give its `output`.
    """
    if _entered.get() and isinstance(job, Iterable):
        return _entered.get()[-1].run(job, **settings)
    with Engine() as engine:
        return engine.run(job, **settings)


def explain(job: Runnable, settings: Mapping[str, Any]) -> str:
    from minimr.plan import explain

    return explain.explain(_resolved(job, settings))


def planned_columns(job: Runnable, settings: Mapping[str, Any]) -> tuple[str, ...] | None:
    """Those of the job's result, as far as they are known before any work."""
    from minimr.plan.planner import Planner
    from minimr.task.budget import Budget

    resolved = _resolved(job, settings)
    return Planner(resolved, Budget.of(1 << 40)).columns[resolved.plan.result]


def _resolved(job: Runnable, settings: Mapping[str, Any]) -> ResolvedJob:
    plan = job.logical_plan()
    given = overridden(_entered.get()[-1]._settings if _entered.get() else {}, settings)
    return resolve(plan, given.get("output"), *resolved_settings(given, plan.settings, plan.project))
