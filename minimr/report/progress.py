"""Progress while a job runs: a bar on a terminal or in a notebook, and a plain line now and then elsewhere."""

import os
import sys
import threading
import time
import warnings
from contextlib import suppress
from importlib import import_module
from typing import Any, TextIO

from minimr.report.words import clipped, columns_of, duration, is_unnamed
from minimr.scheduler.progress import Observer, Progress

_QUIET_START = 0.3
_FIRST_LINE, _LONGEST_GAP = 2.0, 60.0
_BAR = "{desc} {bar} {percentage:.0f}%{postfix}"


def observer_for(wanted: bool, in_process: bool) -> Observer:
    """Functions that run `in_process` print past the observer, and might start a debugger: no bar."""
    if not wanted or sys.stderr is None:
        return Observer()
    if type(sys.stderr).__module__.startswith("ipykernel"):
        return Bar(sys.stderr, notebook=True)
    if sys.stderr.isatty() and os.environ.get("TERM") != "dumb" and not in_process:
        return Bar(sys.stderr, notebook=False)
    return PlainLines()


def _stage_of(progress: Progress) -> str:
    step = clipped(progress.step, 24)
    # A step with no name of its own is called after its operation, and "reduce: map" would puzzle.
    return progress.kind if is_unnamed(step) and " " not in step else f"{step}: {progress.kind}"


def _rest_of(progress: Progress) -> str:
    parts = []
    if progress.fraction > 0.01 and progress.seconds > 0.2:
        left = progress.seconds * max(1 / progress.fraction - 1, 0)
        parts.append(f"{max(round(left), 1)} s left" if left < 99 else f"{duration(left)} left")
    if progress.units and progress.seconds:
        rate = progress.units / progress.seconds
        parts.append(f"{rate:,.{0 if rate >= 10 else 1}f}/s")
    return ", ".join([*parts, f"{progress.tasks_done} of {progress.tasks} tasks"])


class PlainLines(Observer):
    """The lines come ever more rarely, so that a long job does not flood a log."""

    def __init__(self) -> None:
        super().__init__()
        self._began = time.monotonic()
        self._due = _FIRST_LINE

    def progressed(self, progress: Progress) -> None:
        seconds = time.monotonic() - self._began
        if seconds >= self._due:
            self._due = seconds + min(max(seconds / 2, _FIRST_LINE), _LONGEST_GAP)
            with suppress(OSError):  # Nobody is watching any more, which is no reason to stop the job.
                line = f"{_stage_of(progress)} {progress.fraction:.0%}, {_rest_of(progress)}"
                self.printed(f"[{duration(seconds)}] {line}\n", "stderr")
                sys.stderr.flush()


class Bar(Observer):
    """Steps aside for whatever users' functions print, and leaves nothing behind."""

    def __init__(self, stream: TextIO, notebook: bool) -> None:
        super().__init__()
        self._stream = stream
        self._notebook = notebook
        self._due = time.monotonic() + _QUIET_START
        self._bar: Any = None
        self._mid_line = False

    def progressed(self, progress: Progress) -> None:
        if self._mid_line or time.monotonic() < self._due:
            return
        stage, rest = _stage_of(progress), _rest_of(progress)
        if self._bar is None:
            self._bar = self._new_bar(stage)
        self._bar.n, self._bar.desc, self._bar.postfix = min(progress.fraction, 1), stage, rest
        # tqdm's own look at the size would draw nothing on a terminal that reports none.
        self._bar.ncols = None if self._notebook else min(columns_of(self._stream) - 1, 100)
        self._bar.refresh()

    def _new_bar(self, stage: str) -> Any:
        with warnings.catch_warnings():
            # Without ipywidgets, a notebook gets a bar of text, and a warning.
            warnings.simplefilter("ignore")
            tqdm = import_module("tqdm.auto" if self._notebook else "tqdm").tqdm

        class Plain(tqdm):  # type: ignore[misc,valid-type]
            """By default, tqdm starts a thread and takes a semaphore, for the rest of the process's life."""

            monitor_interval = 0

        Plain.set_lock(threading.RLock())
        return Plain(desc=stage, total=1, file=self._stream, leave=False, nrows=10, bar_format=_BAR)

    def printed(self, text: str, stream: str) -> None:
        if self._bar is not None and not self._mid_line:
            self._bar.clear()
        super().printed(text, stream)
        target = getattr(sys, stream)
        target.flush()
        # Drawing now would erase the start of the user's line.
        if text and target.isatty():
            self._mid_line = not text.endswith("\n")

    def close(self) -> None:
        if self._bar is not None:
            with suppress(OSError):
                self._bar.disable = self._mid_line
                self._bar.close()
            self._bar = None
