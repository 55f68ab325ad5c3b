"""Where an output goes, and whether it may."""

import os
import re
import stat
from collections.abc import Mapping, Sequence

from minimr.errors import InvalidJob
from minimr.formats.writers import FORMATS, extension_of, format_of_file
from minimr.record import BAD_RECORDS_NAME, RECORD_NAME, REPORT_NAME, SUCCESS_NAME, beside

COMPANIONS = (RECORD_NAME, REPORT_NAME, BAD_RECORDS_NAME)
# macOS leaves the last in any folder that has been looked at.
_OWN_NAMES = {*COMPANIONS, SUCCESS_NAME, ".DS_Store"}


def holds(folder: str, path: str) -> bool:
    """Also true of the folder itself. Both are real paths."""
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


class Target:
    """`protected` describes, by path, the folders that no output may be or hold."""

    def __init__(self, path: str, overwrite: bool, protected: Mapping[str, str]) -> None:
        self.shown = path
        self.one_file = format_of_file(path) is not None
        # A link to a folder stays a link, and what it points to is replaced.
        parent, name = os.path.split(path)
        self.path = os.path.join(os.path.realpath(parent), name) if self.one_file else os.path.realpath(path)
        self.companions = {name: beside(self.path, name) for name in COMPANIONS} if self.one_file else {}
        self._overwrite = overwrite
        self.inputs: Sequence[str] = ()  # The files and folders that the job reads, once they are found.
        for folder, description in protected.items():
            if holds(self.path, os.path.realpath(folder)):
                raise self._refusal(f"is or holds {description}")

    def check(self) -> None:
        """Refuses unless all that publishing would replace may go."""
        for folder in filter(os.path.isdir, self.inputs):
            if holds(os.path.realpath(folder), self.path):
                raise self._refusal(f"lies in the input {folder}")
        try:
            status = os.lstat(self.path)
        except FileNotFoundError:
            status = None
        if self.one_file:
            self._check_file(status)
        elif status:
            self._check_folder(status)

    def _check_file(self, status: os.stat_result | None) -> None:
        companions = [path for path in self.companions.values() if os.path.lexists(path)]
        self._spare_inputs([self.path, *companions] if status else companions)
        if status and stat.S_ISLNK(status.st_mode):
            raise self._refusal(f"is a link to {os.path.realpath(self.path)}")
        if status and not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "no ordinary file"
            raise self._refusal(f"is {kind}, but its extension asks for one file")
        if folder := next(filter(os.path.isdir, companions), None):
            raise self._refusal(f"needs the name of the folder {folder}")
        if status:
            self._need_overwrite(f"The output {self.shown} exists.")
        elif companions and self.companions[RECORD_NAME] not in companions:
            self._need_overwrite(f"The output {self.shown} comes with {companions[0]}, which exists.")

    def _check_folder(self, status: os.stat_result) -> None:
        if not stat.S_ISDIR(status.st_mode):
            self._spare_inputs([self.path])
            raise self._refusal("is a file, but a path without a format's extension is written as a folder")
        with os.scandir(self.path) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        self._spare_inputs([self.path, *(entry.path for entry in entries)])
        recorded = any(entry.name == RECORD_NAME for entry in entries)
        for entry in entries:
            if not (recorded and entry.is_file(follow_symlinks=False) and _is_own_name(entry.name)):
                raise self._refusal(f"holds {entry.name}, which minimr did not write")
        if os.path.ismount(self.path):
            raise self._refusal("is a mount point, which cannot be replaced", "Name a folder inside it.")
        if entries:
            self._need_overwrite(f"The output {self.shown} exists.")

    def _spare_inputs(self, replaced: Sequence[str]) -> None:
        """Files are compared, not names, which sees through links of both kinds."""
        identities = set(filter(None, map(_identity, replaced)))
        for path in self.inputs if identities else ():
            if _identity(path) in identities:
                raise self._refusal(f"is, holds or links to the input {path}")

    def _need_overwrite(self, fact: str) -> None:
        if not self._overwrite:
            raise InvalidJob(f"{fact} To replace it, set `overwrite` (--overwrite).")

    def _refusal(self, fact: str, advice: str = "Choose another output.") -> InvalidJob:
        return InvalidJob(f"The output {self.shown} {fact}. {advice}")


def _is_own_name(name: str) -> bool:
    part = re.fullmatch(r"part-\d{5,}\.(\w+)", name)
    return part[1] in map(extension_of, FORMATS) if part else name in _OWN_NAMES


def _identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
