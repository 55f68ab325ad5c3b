"""The folder in which a job's finished work is kept, and its journal.

Workers write their tasks' files straight into the folder. The master appends a line to the journal for each piece
of work that it commits, so all that the journal names is whole, whenever the run is killed. Each line has a
checksum, and one that fails it is passed over. The lines are pickles, which is why only a folder that nobody else
can write is ever read.
"""

import os
import pickle
import shutil
import time
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple
from zlib import crc32

from minimr.data.blobs import Location, is_private
from minimr.errors import InvalidJob
from minimr.io.fs.locks import LOCK_NAME, FolderLock
from minimr.io.fs.scratch import (
    JOURNAL_NAME,
    KEPT_PREFIX,
    cache_folder,
    has_expired,
    host_marker,
    remove_kept,
)
from minimr.task.budget import Budget
from minimr.task.range_tracker import Position
from minimr.task.usage import Use

if TYPE_CHECKING:
    from minimr.resume.loaded_code import Loaded

DAMAGED = "its kept files were damaged or gone"
_LOCK_TRIES = 25


class JobName(NamedTuple):
    """Tells the jobs apart that share a checkpoint. It counts as the same job while two of these three match."""

    steps: tuple[str, ...]
    sources: tuple[str, ...]
    outputs: tuple[str, ...]

    def is_like(self, other: "JobName") -> bool:
        steps, sources, outputs = (ours == theirs for ours, theirs in zip(self, other))
        if not self.outputs:  # That neither has an output says little, so the steps must match.
            return steps and (sources or outputs)
        return steps + sources + outputs >= 2


class TaskKey(NamedTuple):
    """Digests of all that a task's result is known to depend on before it runs."""

    input: bytes
    code: bytes
    options: bytes


class Entry(NamedTuple):
    """One committed span of a task. A later entry for the same span replaces an earlier one."""

    job: JobName
    key: TaskKey
    span: int
    start: Position
    stop: Position
    budget: Budget
    digest: int
    revised: bool  # Whether the span has ever given other bytes.
    location: Location | None
    files: Mapping[str, tuple[str, int]]  # For each of `Succeeded.files`: where it is kept, and its checksum.
    result: bytes  # A pickled `Succeeded`, which may need the job's own modules.
    log: str  # With `uses`: it has used the first so many of what `Used` lines have under this name.
    uses: int
    loaded: "Loaded"
    code: Mapping[str, bytes]  # The digests of what it had `loaded`.

    @property
    def paths(self) -> list[str]:
        return [path for path, _ in self.files.values()] + ([self.location.path] if self.location else [])

    @property
    def size(self) -> int:
        """A file's digest has its size in the high bits."""
        return sum(digest >> 32 for digest in (self.digest, *(own for _, own in self.files.values())))


class Planned(NamedTuple):
    """A stage's tasks, whether or not they were finished. It lets a later run say what has changed."""

    job: JobName
    step: str
    kind: str
    keys: Sequence[TaskKey]
    parts: Sequence[Mapping[str, bytes]]  # Of the fingerprint of each of their different codes.
    unkept: str  # Why some of their finished work could not be kept.


class Used(NamedTuple):
    """A stretch of all that one worker has used in one run, such as files and environment variables."""

    log: str
    start: int
    uses: Sequence[Use]


class Divided(NamedTuple):
    """How a run has divided its work. Only a run that does the same has the same tasks."""

    job: JobName
    input_size: int
    choices: Mapping[int, Any]  # `Planner.choices`


class Freed(NamedTuple):
    """Spans whose files are gone. They still count, for as long as no task needs to read them."""

    spans: frozenset[int]


Line = Entry | Planned | Used | Divided | Freed


class KeptFolder:
    """A job's kept files and their journal. One run at a time holds its lock, from `open` to `close`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._journal = os.path.join(path, JOURNAL_NAME)
        self._lock = FolderLock(path)

    @classmethod
    def of_checkpoint(cls, setting: str) -> "KeptFolder":
        folder = cls(os.path.join(setting, "minimr-work"))
        try:
            os.makedirs(setting, 0o700, exist_ok=True)
            if not is_private(os.path.realpath(setting)):
                raise PermissionError("another user could write in it, and so make this job run their code")
            folder.open(tries=1)
        except OSError as error:
            raise InvalidJob(
                f"Cannot use the `checkpoint` folder {setting}: {error.strerror or error}."
            ) from None
        return folder

    @classmethod
    def of_outputs(cls, outputs: Sequence[str], scratch: str) -> "KeptFolder":
        """Raises OSError if it cannot be used."""
        name = ascii((os.getuid(), outputs)).encode()
        folder = cls(os.path.join(scratch, f"{KEPT_PREFIX}{crc32(name):08x}{crc32(name[::-1]):08x}"))
        if has_expired(folder.path):
            remove_kept(folder.path)
        # Another run may hold the lock for a moment, to see whether the folder is in use.
        folder.open(_LOCK_TRIES)
        with open(os.path.join(folder.path, host_marker()), "w"):
            return folder

    def open(self, tries: int) -> None:
        for _ in range(tries):
            os.makedirs(self.path, 0o700, exist_ok=True)
            if not is_private(self.path):
                raise PermissionError(f"another user could write in {self.path}")
            with suppress(FileNotFoundError):
                if self._lock.acquire():
                    return
            time.sleep(0.02)
        raise OSError("another run is using it")

    def read(self) -> Iterator[Line]:
        with suppress(OSError), open(self._journal, "rb") as file:
            for text in file if is_private(self._journal) else ():
                with suppress(Exception):  # Damaged, cut short, or from another version.
                    data = b64decode(text)
                    is_whole = crc32(data[4:]).to_bytes(4, "little") == data[:4]
                    if is_whole and isinstance(line := pickle.loads(data[4:]), Line):
                        yield line

    def append(self, lines: Iterable[Line], path: str | None = None) -> None:
        descriptor = os.open(path or self._journal, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        with open(descriptor, "wb") as file:
            for data in map(pickle.dumps, lines):
                # The line break comes first, to end a line that a killed run has left unfinished.
                file.write(b"\n" + b64encode(crc32(data).to_bytes(4, "little") + data))

    def rewrite(self, lines: Iterable[Line]) -> None:
        draft = f"{self._journal}.{os.urandom(4).hex()}"
        self.append(lines, draft)
        os.replace(draft, self._journal)

    def hold(self, file: str, name: str, parents: Sequence[str]) -> str:
        """Gives a file a second name that outlasts the run. A link needs a folder on the file's own disk."""
        for number, parent in enumerate([None, *parents]):
            with suppress(OSError):
                folder = self.path if parent is None else self._folder_in(parent, number, file)
                os.link(file, os.path.join(folder, name))
                return os.path.join(folder, name)
        return shutil.copyfile(file, os.path.join(self.path, name))

    def _folder_in(self, parent: str, number: int, file: str) -> str:
        """A hidden folder in `parent`, for files on that disk. A link in this folder leads to it."""
        folder = os.path.join(parent, f".{os.path.basename(self.path)}")
        if os.stat(parent).st_dev == os.stat(file).st_dev:
            with suppress(FileExistsError):
                os.symlink(folder, os.path.join(self.path, f"link-{number}"))
            os.makedirs(folder, 0o700, exist_ok=True)
        if not is_private(folder):
            raise PermissionError(folder)
        return folder

    def register(self) -> None:
        """Lets `minimr clean` find the folder, in whichever `scratch` it is."""
        if registry := _registry():
            with suppress(OSError):
                os.makedirs(registry, 0o700, exist_ok=True)
                os.symlink(self.path, os.path.join(registry, f"{crc32(os.fsencode(self.path)):08x}"))

    def close(self, entries: Sequence[Entry]) -> None:
        """Removes all files but those of the `entries`, and with none of those, the folder."""
        if not entries:
            self._lock.release(remove=False)
            remove_kept(self.path)
            registered()  # Which forgets this folder.
            return
        wanted = {os.path.basename(path) for entry in entries for path in entry.paths}
        wanted |= {JOURNAL_NAME, LOCK_NAME}
        with suppress(OSError):
            folders = [self.path]
            for folder in folders:
                for item in list(os.scandir(folder)):
                    if item.is_symlink():
                        folders += filter(is_private, [os.readlink(item.path)])
                    elif item.name not in wanted:
                        os.unlink(item.path)
        self._lock.release(remove=False)


def _registry() -> str | None:
    return (cache := cache_folder()) and os.path.join(cache, "kept")


def registered() -> list[str]:
    """The folders of kept work that this user's runs have left. Those that are gone are forgotten."""
    folders = []
    with suppress(OSError):
        for link in list(os.scandir(_registry() or "")):
            if os.path.isdir(link.path):
                folders.append(os.readlink(link.path))
            else:
                os.unlink(link.path)
    return folders
