"""Pickling a job's functions and tasks for workers in other processes."""

import os
import pickle
import sys
from functools import cached_property
from typing import Any

from minimr.backends.shipping.pickling import Inspector, refusal
from minimr.backends.shipping.script_state import ScriptState, StateRequest
from minimr.data.shipping import Shared, ship, with_lists
from minimr.errors import JobFailed
from minimr.scheduler.protocol import Answer, Assign, Launch, Question, ToWorker
from minimr.task.pacing import RateRequest, RateSchedule


class Shipment:
    """A job's functions and each stage's `Shared` lists are pickled once, and sent once to each worker.

    Tasks refer to them by number, so a reducer's message does not grow with the number of maps.
    """

    def __init__(self, launch: Launch) -> None:
        self._project = launch.project
        self._numbers = {id(function): number for number, function in enumerate(launch.functions)}
        self._rates = RateSchedule()
        self._stage = -1
        # Each list is held beside its pickle, so that no other object can take its `id`.
        self._lists: dict[int, tuple[Shared, bytes]] = {}
        self._held: dict[int, set[int]] = {}  # The lists that each worker has.
        with self._project:
            self.path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
            inspector = Inspector()
            try:
                state = ScriptState.capture(launch.functions, inspector)
            except Exception as error:
                name = inspector.culprit()
                raise refusal(f"`{name}`" if name else "a function", str(error)) from error
        self.functions = pickle.dumps(state)
        self._job, self._classes = state.job, inspector.classes

    @cached_property
    def _modules(self) -> Any:
        from minimr.backends.shipping.module_state import ScriptModules

        return ScriptModules(self._classes)

    def answer(self, question: Question) -> bytes:
        """The pickled `Answer` to a `RateRequest` or a `StateRequest`."""
        request = question.subject
        value = self._rates.book(request) if isinstance(request, RateRequest) else self._state(request)
        return pickle.dumps(Answer(question.number, value), pickle.HIGHEST_PROTOCOL)

    def _state(self, request: StateRequest) -> Any:
        """What a worker has asked about the user's modules, or the error for it to raise."""
        if request.job != self._job:
            return JobFailed("The job is over.")
        try:
            with self._project:
                return getattr(self._modules, request.method)(*request.arguments)
        except Exception as error:
            return JobFailed(f"The script's modules cannot be read: {error!r}")

    def encode(self, message: ToWorker, worker: int) -> bytes:
        if isinstance(message, Assign):
            try:
                with self._project:
                    message = message._replace(task=self._ship_task(message, worker))
            except Exception as error:
                raise JobFailed(f"A task cannot be sent to the workers: {error}") from error
        return pickle.dumps(message, pickle.HIGHEST_PROTOCOL)

    def _ship_task(self, assign: Assign, worker: int) -> bytes:
        if assign.cache != self._stage:
            self._stage, self._lists, self._held = assign.cache, {}, {}
        used: dict[int, Shared] = {}
        shipped = ship(assign.task, self._numbers, apart=used)
        for number in used.keys() - self._lists.keys():
            self._lists[number] = (used[number], ship(used[number], self._numbers))
        held = self._held.setdefault(worker, set())
        lacking = {number: self._lists[number][1] for number in used.keys() - held}
        held.update(lacking)
        return with_lists(shipped, lacking, held)

    def forget(self, worker: int) -> None:
        """The worker is a new process, which has nothing that the old one was sent."""
        self._held.pop(worker, None)

    def decode(self, data: bytes) -> Any:
        try:
            with self._project:
                return pickle.loads(data)
        except Exception as error:
            raise JobFailed(
                f"A task's keys or plan cannot be loaded outside its worker: {error!r}"
            ) from error
