"""Publishing an output at a URL, where there is no lock, and no folder can be renamed.

    out/_staging/RUN/attempt-7.csv    The workspace. Readers pass over it.
    out/part-00000-RUN.csv            A winning attempt's part, copied there once the job has succeeded.
    out/_manifest.json                Lists the parts that are the output.

No name is used twice but the manifest's, and replacing that is one atomic request. minimr reads only the parts that
the manifest lists, so it sees one whole output wherever a run dies. A one-file output is one object.

A run may replace only the manifest that it found when it began. On S3, a conditional write sees to that. Elsewhere,
a run drafts its manifest in its workspace, looks at the published one, and then moves the draft. A run that has
published deletes the workspaces of those that began earlier, so none of them can publish after that. Only then
does it delete the parts that it found, and never one that the manifest lists.

Under `format: file`, the names are the user's, and so say nothing of who wrote them. A run then lists them in the
manifest as "pending" before it copies any. If they replace files of the old output, that manifest has no output.

The sidecars quote data, so they stay on this machine.
"""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from zlib import crc32

from minimr.errors import JobFailed
from minimr.io.formats import Part
from minimr.io.fs import transfers
from minimr.io.fs.permissions import OWNER, write_text
from minimr.io.fs.remote import AccessDenied, RemoteBytes, Url, stamp_of
from minimr.io.fs.storage import File
from minimr.io.read.run_records import STAGED_FILE, UNFINISHED, UPLOADED_PART, outputs_described, pending_in
from minimr.io.write.committer import Existing, names_collide, refusal
from minimr.record import MANIFEST_NAME, SIDECARS, SUCCESS_NAME, OutputRecord

_DOWNLOADS_AT_ONCE = 4
_FALSE_ETAG = f'"{0:032}"'


class RemoteDestination:
    """A `Destination` at a URL. Its sidecars get a folder of their own in `home`.

    `spared` are the URLs of uploaded parts that must outlast this run, for another to resume from.
    """

    def __init__(self, url: Url, one_file: bool, overwrite: bool, home: str, spared: Collection[str]) -> None:
        if url.is_web:
            raise refusal(url, "is on a web server, which can only be read")
        self._url = url
        self.path: str = url
        self._one_file = one_file
        self._overwrite = overwrite
        self._spared = spared
        self._name = url.rpartition("/")[2]
        self._root = url.parent if one_file else url  # The names of files are relative to it.
        self._staging = f"_{self._name}_staging" if one_file else "_staging"
        self._run = os.urandom(6).hex()
        self._workspace = self._root / f"{self._staging}/{self._run}"
        self.workspace: str = self._workspace
        self.name_tag = f"-{self._run}"
        self._home = os.path.join(home, f"{self._name[:50]}-{crc32(url.encode(errors='replace')):08x}")
        self.sidecars: Mapping[str, str] = {name: os.path.join(self._home, name) for name in SIDECARS}
        self.local_folder = ""
        self._found: bytes | str | None = None  # What `_version` gave when this run began.
        self._earlier_runs: set[str] = set()  # Those that have a workspace, dead or alive.
        self._old: OutputRecord | None = None
        self._old_parts: list[str] = []
        self._has_users_names = False
        self._parts: Mapping[str, Part] = {}
        self._may_have_published = False

    def check(self, taken: Collection[str]) -> Existing:
        listed = list(self._staged() if self._one_file else self._url.below())
        if self.local_folder:
            self._refuse_if_replaced()
        else:
            info = self._url.info() if self._one_file or not listed else None
            if info and (info["type"] == "directory") == self._one_file:
                kind = "a folder, but its extension asks for one file" if self._one_file else "a file"
                raise refusal(self._url, f"is {kind}")
            self._found = self._version()
        staged = set(filter(STAGED_FILE.match, listed))
        self._earlier_runs = {name.split("/")[1] for name in staged} - {self._run}
        if self._one_file:
            return Existing([self._name] if self._found else ())
        files = sorted(set(listed) - staged)
        text = self._found if isinstance(self._found, bytes) else None
        self._old = manifest = next(iter(outputs_described(text)), None)
        written = {*pending_in(text), *(manifest["files"] if manifest else ())}
        self._old_parts = [n for n in files if n in written or UPLOADED_PART.match(n.rpartition("/")[2])]
        is_own = manifest or (MANIFEST_NAME in files and self._found is None)
        own = {MANIFEST_NAME, SUCCESS_NAME, *self._old_parts} if is_own else set()
        if foreign := [name for name in files if name not in own]:
            raise refusal(self._url, f"holds {foreign[0]}, which minimr did not write there")
        return Existing(set(files), manifest) if manifest and manifest["format"] else Existing()

    def _staged(self) -> list[str]:
        return [f"{self._staging}/{name}" for name in (self._root / self._staging).below()]

    def _version(self) -> bytes | str | None:
        """What changes whenever a run publishes here. None if no run has."""
        if self._one_file:
            info = self._url.info()
            return None if info is None else f"{info['size']} {stamp_of(info)}"
        manifest = (self._url / MANIFEST_NAME).content()
        return None if manifest == UNFINISHED else manifest

    def _refuse_if_replaced(self) -> None:
        if self._version() != self._found:
            self._may_have_published = False
            raise self._overtaken()

    def _overtaken(self) -> JobFailed:
        return JobFailed(f"Another run has written {self._url} while this one ran.")

    @contextmanager
    def _blaming_a_rival(self) -> Iterator[None]:
        """A run that publishes deletes this one's files. That is then the cause of whatever fails."""
        try:
            yield
        except JobFailed:
            self._refuse_if_replaced()
            raise

    def open(self) -> None:
        """Tries each kind of request that publishing needs, so that a missing right shows before any work."""
        if self._overwrite or self._earlier_runs or self._old_parts:
            try:
                transfers.delete(self._root, [f"part-00000{self.name_tag}.probe"])
            except AccessDenied as error:
                raise refusal(
                    self._url, "cannot be replaced without the right to delete", str(error)
                ) from None
        os.makedirs(os.path.dirname(self._home), OWNER, exist_ok=True)
        os.makedirs(self._home, OWNER, exist_ok=True)
        self.local_folder = tempfile.mkdtemp(prefix=".run-", dir=self._home)
        with self._blaming_a_rival():
            transfers.put(marker := self._workspace / "begun", b"")
            # Some stores with S3's interface ignore or refuse conditions, so a false one is tried.
            refused = self._url.is_s3 and transfers.put_if(marker, b"", _FALSE_ETAG)
            self._is_conditional = refused == transfers.CONDITION_FAILED
            if not self._is_conditional:
                transfers.copy_or_move(marker, self._workspace / "moved", 0)

    def _url_of(self, part: Part) -> Url:
        return self._root / part.path.removeprefix(f"{self._root}/")

    def is_intact(self, part: Part) -> bool:
        """Whether a part that an earlier run uploaded for this output is still there."""
        is_staged_here = part.path.startswith(f"{self._root / self._staging}/")
        info = self._url_of(part).info() if is_staged_here else None
        return info is not None and info["size"] == part.fingerprint[0]

    def kept_file(self, name: str) -> File:
        if (info := (url := self._url / name).info()) is None:
            raise self._overtaken()
        return File.remote(url, info)

    def fetch(self, parts: Sequence[Part], suffix: str) -> list[Part]:
        def download(part: Part) -> Part:
            path = os.path.join(self.local_folder, os.urandom(6).hex() + suffix)
            with open(path, "wb") as file:
                shutil.copyfileobj(RemoteBytes(self._url_of(part), part.fingerprint[0]), file, 1 << 22)
            return part._replace(path=path, remote=False)

        with self._blaming_a_rival():
            return transfers.for_each(self._url, download, parts, _DOWNLOADS_AT_ONCE)

    def prepare(self, parts: Mapping[str, Part], kept: Collection[str], manifest: dict[str, Any]) -> None:
        self._parts = parts
        # With the run in it, no manifest is like an earlier one.
        self._manifest = json.dumps(manifest | {"run": self._run}).encode()
        self._has_users_names = any(part.name for part in parts.values())
        if self._one_file or self._has_users_names:
            return
        if self._found is None:
            self._replace_manifest(UNFINISHED)  # Or the first parts would pass for all.
        self._copy_parts()

    def _announce_files(self) -> None:
        """Lists the files that are about to arrive, so that readers pass over them, and a later run may remove them."""
        old = self._old
        if not (old and old["format"] and self._parts.keys().isdisjoint(old["files"])):
            old = None
        pending = sorted({*self._parts, *self._old_parts}.difference(old["files"] if old else ()))
        text = json.dumps({"output": old, "pending": pending, "run": self._run}).encode()
        self._replace_manifest(text)
        self._found = text
        if not old:
            transfers.delete(self._root, [SUCCESS_NAME])

    def _copy_parts(self) -> None:
        def copy(name: str) -> None:
            part = self._parts[name]
            transfers.copy_or_move(self._url_of(part), self._root / name, part.fingerprint[0])

        with self._blaming_a_rival():
            transfers.for_each(self._url, copy, list(self._parts))
        may_collide = not self._one_file and transfers.has_folders(self._url)
        if may_collide and (lost := self._parts.keys() - self._url.below()):
            self._refuse_if_replaced()
            raise names_collide(self._url, min(lost) if self._has_users_names else os.path.dirname(min(lost)))

    def _replace_manifest(self, text: bytes) -> None:
        """Fails if another run has published since this one began."""
        url = self._url / MANIFEST_NAME
        try:
            if self._is_conditional:
                info = url.info()
                self._refuse_if_replaced()
                if reason := transfers.put_if(url, text, info["ETag"] if info else None):
                    raise JobFailed(f"Cannot write {url}: {reason}.")
            else:
                transfers.put(draft := self._workspace / MANIFEST_NAME, text)
                self._refuse_if_replaced()
                transfers.copy_or_move(draft, url, len(text))
        except JobFailed:
            if url.content() != text:  # If it is, only the answer to the request was lost.
                self._refuse_if_replaced()
                raise

    def draft(self, sidecar: str) -> str:
        write_text(path := os.path.join(self.local_folder, sidecar), "", OWNER)
        return path

    def publish(self) -> None:
        self._may_have_published = True  # Even a request that seems to fail may take effect.
        if self._has_users_names:
            self._announce_files()
        if self._one_file or self._has_users_names:
            self._copy_parts()
        if not self._one_file:
            self._replace_manifest(self._manifest)
        for name, path in self.sidecars.items():
            with suppress(FileNotFoundError):
                os.unlink(path)
            with suppress(FileNotFoundError):
                os.rename(os.path.join(self.local_folder, name), path)
        try:
            if self._earlier_runs:
                earlier = [name for name in self._staged() if name.split("/")[1] in self._earlier_runs]
                transfers.delete(self._root, earlier)
            if not self._one_file:
                self._delete_unlisted(self._old_parts)
                transfers.put(self._url / SUCCESS_NAME, b"")
        except JobFailed as error:
            raise JobFailed(
                f"The output {self._url} is published, but old files may lie beside it, and readers other than "
                f"minimr would read those too. {error}"
            ) from None

    def _delete_unlisted(self, names: Iterable[str]) -> None:
        """Deletes those of these parts that the manifest does not list now."""
        if unlisted := set(names):
            manifest = (self._url / MANIFEST_NAME).content()
            if not (outputs := outputs_described(UNFINISHED if manifest is None else manifest)):
                raise JobFailed(f"The manifest of {self._url} is damaged.")
            unlisted -= {*outputs[0]["files"], *pending_in(manifest)}
            transfers.delete(self._root, sorted(unlisted))

    def close(self) -> None:
        if not self.local_folder:
            return
        shutil.rmtree(self.local_folder, ignore_errors=True)
        with suppress(OSError):  # It holds sidecars.
            os.rmdir(self._home)
        try:
            if not (self._may_have_published or self._one_file or self._has_users_names):
                self._delete_unlisted(self._parts)
            own = (f"{self._staging}/{self._run}/{name}" for name in self._workspace.below())
            transfers.delete(self._root, [name for name in own if self._root / name not in self._spared])
        except JobFailed as error:  # Raised here, it would hide how the run has ended.
            print(f"minimr: Files of this run are left in {self._root}. {error}", file=sys.stderr)
