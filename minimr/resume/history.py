"""What a journal's lines come to."""

from collections import defaultdict
from collections.abc import Iterable

from minimr.resume.journal import Divided, Entry, Freed, JobName, Line, Planned, TaskKey, Used
from minimr.resume.usage_logs import UsageLogs


class History:
    """The kept spans of all jobs that share the folder, and how earlier runs of this `job` were planned."""

    def __init__(self, job: JobName, lines: Iterable[Line]) -> None:
        self.job = job
        self.entries: dict[int, Entry] = {}  # By span, the oldest first.
        self.freed: set[int] = set()
        self.logs = UsageLogs()
        self.planned: list[Planned] = []
        self.divided: list[Divided] = []
        self.of_other_jobs: list[Planned | Divided] = []
        self._by_key: defaultdict[TaskKey, dict[int, None]] = defaultdict(dict)
        for line in lines:
            self.add(line)

    def add(self, line: Line) -> None:
        match line:
            case Entry():
                self.entries[line.span] = line
                self._by_key[line.key][line.span] = None
                self.freed.discard(line.span)
            case Freed():
                self.freed |= line.spans
            case Used():
                self.logs.recall(line)
            case _ if not line.job.is_like(self.job):
                self.of_other_jobs.append(line)
            case Planned():
                self.planned.append(line)
            case Divided():
                self.divided.append(line)

    def entries_under(self, key: TaskKey) -> list[Entry]:
        return [self.entries[span] for span in self._by_key.get(key, ())]

    @property
    def size(self) -> int:
        return sum(entry.size for span, entry in self.entries.items() if span not in self.freed)
