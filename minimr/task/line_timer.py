"""The time of each line in a few of a function's calls, by tracing them.

Python lets another thread see a stack only at a call or at the end of a loop. So a sample cannot tell
`if word in long_list:` from the next line that makes a call. A trace can, but is too slow for more than a few calls.
"""

import os
import sys
from collections import defaultdict
from collections.abc import Container
from functools import cache
from time import perf_counter
from types import CodeType, FrameType
from typing import Any, NamedTuple

from minimr.errors import PACKAGE_FOLDER

_MOST_EVENTS = 2000  # In one call. The rest of a long loop runs at its own speed.
_SHORTEST_LINE = 1.5e-6  # The time of a quicker one would be mostly the tracing's.
_PAUSE, _PAUSE_PER_EVENT = 0.02, 3e-4  # Between traced calls, so that they cost well under 1%.
_OUR_FOLDERS = (PACKAGE_FOLDER, f"{PACKAGE_FOLDER}_plugins", os.path.dirname(os.__file__))
_NOT_THE_USERS = (*(folder + os.sep for folder in _OUR_FOLDERS), "<frozen")


class CodeLine(NamedTuple):
    function: str
    file: str
    line: int
    source: str = ""


@cache
def is_users_file(file: str) -> bool:
    # Libraries such as dataclasses make code with the file name <string>, and so does `python -c`.
    return not file.startswith(_NOT_THE_USERS) and f"-packages{os.sep}" not in file and file != "<string>"


class LineTimer:
    """Follows the lines of the user's files, and of these `codes`. A library's time goes to the line that called it."""

    def __init__(self, codes: Container[CodeType]) -> None:
        self._codes = codes
        # By line, its seconds without its longest time, and that one. One pause for a core could outweigh all else.
        self._seconds: defaultdict[tuple[CodeType, int], list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._places: list[tuple[CodeType, int]] = []  # A stack.
        self._calls = self._events = 0
        self._quick = self._last = self._due = 0.0
        self._was_cut = False

    def is_due(self, now: float) -> bool:
        # Python 3.10 writes a traced frame's variables back, which can undo what another thread has assigned.
        return now >= self._due and sys.version_info >= (3, 11)

    def start(self) -> None:
        if sys.gettrace() is None and self._events < _MOST_EVENTS:  # A debugger comes first.
            self._places.clear()
            sys.settrace(self._on_event)

    def stop(self) -> None:
        if sys.gettrace() == self._on_event:
            sys.settrace(None)

    def end_call(self) -> None:
        self._due = perf_counter() + max(_PAUSE, _PAUSE_PER_EVENT * self._events)
        self._calls, self._events = self._calls + 1, 0

    def _on_event(self, frame: FrameType, event: str, argument: object) -> Any:
        seconds, places, follows = perf_counter() - self._last, self._places, True
        if places and seconds < _SHORTEST_LINE:
            self._quick += seconds
        elif places:
            rest, longest = self._seconds[places[-1]]
            self._seconds[places[-1]] = [rest + min(seconds, longest), max(seconds, longest)]
        if event == "call":
            code = frame.f_code
            if follows := is_users_file(code.co_filename) or code in self._codes:
                places.append((code, frame.f_lineno))
        elif places and event == "line":
            places[-1] = places[-1][0], frame.f_lineno
        elif places and event == "return":
            places.pop()
        self._events += 1
        if self._events == _MOST_EVENTS:
            self._was_cut = True
            self.stop()
        self._last = perf_counter()
        return self._on_event if follows else None

    def shares(self, mean_call: float) -> dict[CodeLine, float]:
        """Each line's share of the function's time. Empty unless slow lines explain most of a mean call."""
        slow = sum(seconds for seconds, _ in self._seconds.values())
        if slow <= max(self._quick, 0 if self._was_cut else mean_call * (self._calls - 1) / 2):
            return {}
        shares: defaultdict[CodeLine, float] = defaultdict(float)
        for (code, line), (seconds, _) in self._seconds.items():
            if seconds:
                shares[CodeLine(code.co_name, code.co_filename, line)] += seconds / (slow + self._quick)
        return shares
