"""Stepping a job's flow from stage to stage, and back when stages have been dropped."""

from collections.abc import Callable
from typing import Generic, TypeVar

from minimr.errors import JobFailed, MinimrError
from minimr.flow.stages import Done, Flow, Stage
from minimr.shuffle.blobs import DataLost
from minimr.tasks.attempt import failure_of

T = TypeVar("T")


class Driver(Generic[T]):
    """A flow cannot step back, so a new one is fed the stages that still stand."""

    def __init__(self, new_flow: Callable[[], Flow[T]], done: Callable[[int], Done]) -> None:
        self.stages: list[Stage] = []
        self.result: list[T] = []  # Has one item once the flow has ended.
        self._new_flow = new_flow
        self._done = done
        self._flow: Flow[T] | None = None  # If set, it waits for the last of `stages`.

    def advance(self, finished: int) -> Stage | None:
        """The stage after the first `finished` ones, or None at the end. The flow may raise `DataLost`."""
        flow = self._flow if finished == len(self.stages) else None
        self._flow = None
        del self.stages[finished:]
        first = finished - 1 if flow else 0
        try:
            if flow is None:
                flow = self._new_flow()
                stage = next(flow)
            for number in range(first, finished):
                stage = flow.send(self._done(number))
        except StopIteration as stop:
            self.result.append(stop.value)
            return None
        except (MinimrError, DataLost):
            raise
        except Exception as error:
            # A partitioner plugin plans here, in the master.
            failure = failure_of(error)
            failed = JobFailed(f"{failure.message}\n  while the job's next tasks were planned")
            failed.traceback = failure.traceback
            raise failed from error
        self._flow = flow
        self.stages.append(stage)
        return stage
