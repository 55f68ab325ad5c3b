"""The master's account of what workers have used, and of how much of that is still as they found it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from minimr.resume.journal import DAMAGED, Entry, Used
from minimr.task.usage import Usage, Use


class UsedSoFar(NamedTuple):
    """All that a worker had used when one of its attempts ended."""

    log: str
    uses: int  # The length of the log.
    modules: dict[str, str]
    definitions: tuple[tuple[str, str], ...]


class UsageLogs:
    """A log is what one worker has used in one run, in order. Each of its tasks rests on a first part of it.

    Only workers can tell whether a use is out of date, since a cluster's have their own files and environment.
    """

    def __init__(self) -> None:
        self._logs: defaultdict[str, list[Use]] = defaultdict(list)
        self._latest: dict[str, UsedSoFar] = {}  # Of this run's logs.
        self._journaled: dict[str, int] = {}  # Their lengths in the journal.
        self._answers: list[frozenset[Use]] = []  # What workers have found out of date.
        self._first_outdated: dict[str, int] = {}

    def recall(self, line: Used) -> None:
        if line.start == len(self._logs[line.log]):  # Otherwise, a line before it is damaged.
            self._logs[line.log] += line.uses

    def earlier_uses(self) -> frozenset[Use]:
        return frozenset(use for log in self._logs.values() for use in log)

    def answer(self, outdated: frozenset[Use]) -> None:
        if outdated not in self._answers:
            self._answers.append(outdated)
            self._first_outdated.clear()

    def change(self, entry: Entry) -> str:
        """Why no worker would now find all that the entry has used, as a clause. Empty if one would."""
        log = self._logs[entry.log]
        if entry.uses > len(log):
            return DAMAGED
        if entry.log not in self._first_outdated:
            firsts = (next((n for n, use in enumerate(log) if use in own), len(log)) for own in self._answers)
            self._first_outdated[entry.log] = max(firsts, default=0)
        first = self._first_outdated[entry.log]
        return log[first].change() if first < entry.uses and entry.log not in self._latest else ""

    def extend(self, usage: Usage) -> UsedSoFar:
        self._logs[usage.log] += usage.uses
        _, _, modules, definitions = self._latest.get(usage.log) or UsedSoFar("", 0, {}, ())
        latest = self._latest[usage.log] = UsedSoFar(
            usage.log,
            len(self._logs[usage.log]),
            modules | usage.modules if usage.modules else modules,
            definitions + tuple(usage.definitions),
        )
        return latest

    def unjournaled(self) -> list[Used]:
        starts = ((log, self._journaled.get(log, 0)) for log in self._latest)
        return [Used(log, start, new) for log, start in starts if (new := self._logs[log][start:])]

    def note_journaled(self) -> None:
        self._journaled = {log: latest.uses for log, latest in self._latest.items()}

    def lines_for(self, entries: Iterable[Entry]) -> Iterator[Used]:
        lengths: dict[str, int] = {}
        for entry in entries:
            lengths[entry.log] = max(entry.uses, lengths.get(entry.log, 0))
        return (Used(log, 0, self._logs[log][:length]) for log, length in lengths.items())
