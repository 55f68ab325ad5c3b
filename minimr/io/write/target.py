"""Where a local output and its sidecars go, and whether they may."""

import os
import stat
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property

from minimr.io.read.run_records import UPLOADED_PART, RunRecords, own_sidecars, sidecars_of
from minimr.io.write.committer import Existing, refusal
from minimr.io.write.named_files import folders_of
from minimr.record import BAD_RECORDS_NAME, MANIFEST_NAME, REPORT_NAME, SIDECARS, SUCCESS_NAME

# Earlier releases kept the sidecars in the folder.
_OWN_NAMES = {MANIFEST_NAME, SUCCESS_NAME, *SIDECARS}


def holds(folder: str, path: str) -> bool:
    """Also true of the folder itself. Both are real paths."""
    return os.path.join(path, "").startswith(os.path.join(folder, ""))


class Target:
    """A local output's path, with the checks that keep publishing from destroying a file of the user's.

    `protected` describes, by path, the folders that no output may be or hold. `inputs` are the files and folders
    that the job reads.
    """

    def __init__(
        self, path: str, one_file: bool, protected: Mapping[str, str], inputs: Sequence[str]
    ) -> None:
        self.shown = path
        self.one_file = one_file
        self.inputs = inputs
        # A link to a folder stays a link, and what it points to is replaced.
        parent, name = os.path.split(path)
        self.path = os.path.join(os.path.realpath(parent), name) if one_file else os.path.realpath(path)
        for folder, description in protected.items():
            if holds(self.path, os.path.realpath(folder)):
                raise refusal(path, f"is or holds {description}")

    @cached_property
    def _input_folders(self) -> list[str]:
        return list(filter(os.path.isdir, self.inputs))

    def existing(self) -> Existing:
        """What is there now. Refuses unless all of it may be replaced."""
        for folder in self._input_folders:
            if holds(os.path.realpath(folder), self.path):
                raise refusal(self.shown, f"lies in the input {folder}")
        try:
            mode = os.lstat(self.path).st_mode
        except FileNotFoundError:
            return Existing()
        if stat.S_ISDIR(mode) and not self.one_file:
            return self._existing_folder()
        self._spare_inputs([self.path])
        if not self.one_file:
            raise refusal(
                self.shown, "is a file, but a path without a format's extension is written as a folder"
            )
        if stat.S_ISLNK(mode):
            raise refusal(self.shown, f"is a link to {os.path.realpath(self.path)}")
        if not stat.S_ISREG(mode):
            kind = "a folder" if stat.S_ISDIR(mode) else "no ordinary file"
            raise refusal(self.shown, f"is {kind}, but its extension asks for one file")
        return Existing([os.path.basename(self.path)])

    def _existing_folder(self) -> Existing:
        manifest = RunRecords().manifest_of(self.path)
        files = manifest["files"] if manifest else {}
        own = {os.path.join(self.path, folder) for folder in folders_of(files)}
        entries = {entry.path[len(self.path) + 1 :]: entry for entry in _entries_in(self.path, own)}
        self._spare_inputs([self.path, *(entry.path for entry in entries.values())])
        for name, entry in sorted(entries.items()):
            # macOS leaves a .DS_Store in any folder that has been looked at.
            is_own_name = name in _OWN_NAMES or entry.name == ".DS_Store" or UPLOADED_PART.match(entry.name)
            if not (manifest and entry.is_file(follow_symlinks=False) and (is_own_name or name in files)):
                raise refusal(self.shown, f"holds {name}, which minimr did not write")
        if os.path.ismount(self.path):
            raise refusal(
                self.shown, "is a mount point, which cannot be replaced", "Name a folder inside it."
            )
        return Existing(set(entries), manifest)

    def sidecars(self, taken: Collection[str]) -> tuple[list[str], dict[str, str]]:
        """The old output's sidecars, and the paths for the new ones, which are neither `taken` nor others' files."""
        ways = sidecars_of(self.path, self.one_file)
        own = own_sidecars(self.path, self.one_file)
        old = [path for name, path in own.items() if _is_sidecar(name, path)]
        self._spare_inputs(old)
        for way in reversed(ways) if own == ways[1] else ways:
            used = {path for path in way.values() if path in taken or os.path.lexists(path)}
            if not (foreign := sorted(used.difference(old))):
                return old, way
        raise refusal(self.shown, f"needs the name of {foreign[0]}, which minimr did not write for it")

    def _spare_inputs(self, replaced: Sequence[str]) -> None:
        """Files are compared, not names, which sees through links of both kinds."""
        identities = set(filter(None, map(_identity, replaced)))
        for path in self.inputs if identities else ():
            if _identity(path) in identities:
                raise refusal(self.shown, f"is, holds or links to the input {path}")


def _entries_in(folder: str, own: Collection[str]) -> Iterator[os.DirEntry[str]]:
    """All that is in an output folder, in its partitions, and in the folders that are its `own`."""
    for entry in list(os.scandir(folder)):
        if ("=" in entry.name or entry.path in own) and entry.is_dir(follow_symlinks=False):
            yield from _entries_in(entry.path, own)
        else:
            yield entry


def _is_sidecar(name: str, path: str) -> bool:
    """Whether minimr wrote this file, which lies beside the output's own record."""
    if not os.path.isfile(path) or os.path.islink(path):
        return False
    with open(path, "rb") as file:
        start = file.read(400)
    marks = {REPORT_NAME: b"default-src 'none'; style-src 'unsafe-inline'", BAD_RECORDS_NAME: b'{"file": '}
    return marks.get(name, b"") in start


def _identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino
