"""`workers: 0`: tasks run in the calling thread, with nothing pickled but records, so a debugger sees all."""

from contextlib import nullcontext

from minimr.backends.executor import Executor
from minimr.backends.local import LocalBackend
from minimr.scheduler.protocol import Assign, Close, Failed, FromWorker, Launch, News, Ready, ToWorker
from minimr.task.failures import Failure
from minimr.task.pacing import RateSchedule
from minimr.task.usage import Watch
from minimr.task.user_context import uses_of_built_objects
from minimr.util.machine import resident_bytes


class InlineBackend(LocalBackend):
    name = "inline"

    def __init__(self) -> None:
        super().__init__(1)
        self.outbox: list[FromWorker] = []
        self._assigned: Assign | None = None
        self._executor: Executor | None = None
        self._watch: Watch | None = None

    def begin(self, launch: Launch) -> None:
        super().begin(launch)
        # All else that this process has read before the job counts by its value, in the functions' fingerprints.
        self._watch = Watch() if launch.options.kept else None
        self._executor = Executor(self.env._replace(book=RateSchedule().book), self._watch)
        self.outbox = [Ready(0, self.env.host)]
        if self._watch:
            with launch.project:
                self._watch.uses.update(uses_of_built_objects(self._watch))
                self.outbox = [
                    Ready(0, self.env.host, outdated=self._watch.outdated(launch.options.earlier_uses))
                ]

    def send(self, worker: int, message: ToWorker) -> None:
        if isinstance(message, Assign):
            self._assigned = message
        elif isinstance(message, Close) and self._executor:
            self._assigned = None
            with self.launch.project:
                self.outbox.append(self._executor.close_objects())

    def receive(self, timeout: float) -> News:
        assign, self._assigned = self._assigned, None
        if assign and self._executor:
            context = self._executor.context_for(assign)
            try:
                with self.launch.project, self._watch or nullcontext():
                    result = self._executor.execute(assign, context)
            except SystemExit as stop:
                failure = Failure(
                    f"A function called sys.exit with status {stop.code}\n  {context.origin or ''}"
                )
                result = Failed(assign.attempt, failure, context.result, stop)
            result.task_result.peak_rss = resident_bytes()
            self.outbox.append(result)
        messages, self.outbox = self.outbox, []
        return [(0, message) for message in messages]

    def kill(self, worker: int) -> None:
        self._assigned = None
        self.outbox.append(Ready(0, self.env.host))

    def end(self) -> None:
        if self._executor:  # An interrupted job has had no time to ask for this.
            self._executor.close_objects()
        self._assigned = self._executor = self._watch = None
        super().end()

    def close(self) -> None:
        pass
