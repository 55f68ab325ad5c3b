"""Turning the winning attempts' parts into a published output, on a disk or at a URL.

    out/part-00000.csv ...    The parts. With `partition_by`, they lie in key=value folders.
    out/_manifest.json        Lists them: {"output": {"format": "csv", "files": {"part-00000.csv": ...}, ...}}
    out/_SUCCESS
    out.run.json ...          The sidecars: run record, report and bad records. They quote data, so they lie outside.

A one-file output is its only part, and has no manifest. The `Committer` decides which files make the output, and
its `Destination` makes them appear in one step.
"""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, Protocol

from minimr.data.columns import folded
from minimr.data.schema import NULL, wide_name
from minimr.errors import InvalidJob, JobFailed, brief
from minimr.io.formats import Part, Shape, append_file
from minimr.io.fs.durable import sync
from minimr.io.fs.storage import File
from minimr.io.read.folders import columns_in, partition_of
from minimr.io.write.appends import Append, JobDigest
from minimr.io.write.named_files import refuse_clashes
from minimr.io.write.writers import Writing, stored
from minimr.record import BAD_RECORDS_NAME, RECORD_NAME, REPORT_NAME, OutputRecord

_LEEWAY = 1.25

# What becomes of an output that is there: the setting `overwrite`, or it is appended to.
Mode = bool | Literal["partitions", "append"]


class Existing(NamedTuple):
    """The output that a run would replace."""

    files: Collection[str] = ()  # By their names in the output. Empty if there is no output.
    manifest: OutputRecord | None = None


class Destination(Protocol):
    """The place of one output: a `LocalDestination` or a `RemoteDestination`."""

    path: str  # With links resolved.
    workspace: str  # The folder, out of readers' sight, in which attempts leave their parts.
    local_folder: str  # For this run's own files, on this machine.
    name_tag: str  # What follows the number in a part's name.
    sidecars: Mapping[str, str]  # Their final, local paths, by RECORD_NAME, REPORT_NAME and BAD_RECORDS_NAME.

    def check(self, taken: Collection[str]) -> Existing:
        """Refuses unless all that is there may be replaced. `taken` are the paths of the job's other outputs."""

    def open(self) -> None:
        """Makes the two folders, and refuses if this run could not publish."""

    def kept_file(self, name: str) -> File:
        """One of the old output's."""

    def fetch(self, parts: Sequence[Part], suffix: str) -> list[Part]:
        """The parts as local files, whose names end in `suffix`."""

    def prepare(self, parts: Mapping[str, Part], kept: Collection[str], manifest: dict[str, Any]) -> None:
        """Gives the parts their names, beside the `kept` files of the old output. Readers still get the old one."""

    def draft(self, sidecar: str) -> str:
        """Makes an empty file for a sidecar, with the mode that it may have."""

    def publish(self) -> None:
        """Replaces the old output with what is prepared, and the old sidecars with the drafts."""

    def close(self) -> None:
        """Removes what this run has left."""


class Committer:
    """Publishes one output: whole, or not at all.

    Call `check`, `open`, `check`, `begin_append` if it appends, `assemble`, `check`, `prepare` and `publish` in turn,
    and the destination's `close` in any case.
    """

    def __init__(self, shown: str, destination: Destination, writing: Writing, mode: Mode) -> None:
        self.shown = shown
        self.destination = destination
        self.writing = writing
        self.mode = mode
        self._append: Append | None = None
        self._existing = Existing()
        self._parts: dict[str, Part] = {}
        self._work_has_begun = False

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Trouble before any work is a refusal."""
        kind = JobFailed if self._work_has_begun else InvalidJob
        try:
            yield
        except OSError as error:
            raise kind(f"Cannot write the output {self.shown}: {error.strerror or error}.") from error
        except JobFailed as error:
            if self._work_has_begun:
                raise
            raise InvalidJob(str(error)) from None

    def check(self, taken: Collection[str]) -> None:
        with self._explained():
            self._existing = self.destination.check(taken)
        if self._existing.files and not self.mode:
            raise InvalidJob(f"The output {self.shown} exists. To replace it, set `overwrite` (--overwrite).")
        old = self._existing.manifest
        if self.mode in ("partitions", "append") and old and old["files"]:
            keys = tuple(dict(columns_in(next(iter(old["files"]))))) if old["format"] != "file" else ()
            keeps_files = keys or self.mode == "append"
            if keys != self.writing.partition_by or (keeps_files and old["format"] != self.writing.format):
                key = "append" if self.mode == "append" else "overwrite: partitions"
                raise InvalidJob(
                    f"The output {self.shown} is {old['format']} with `partition_by: [{', '.join(keys)}]`. "
                    f"`{key}` needs the same; to replace all of it, set `overwrite: true` instead."
                )

    def begin_append(self, job: JobDigest, resume: bool) -> bool:
        """False if an earlier run has made this very append, so that this one adds nothing."""
        old = self._existing.manifest
        with self._explained():
            self._append = Append(job, old.get("appends", {}) if old else {}, resume, self.shown)
        return not self._append.is_done

    def open(self) -> None:
        with self._explained():
            self.destination.open()

    def assemble(self, parts: Sequence[Part]) -> None:
        """Puts the parts in their final form, and describes in `output` what they make with the kept files."""
        self._work_has_begun = True
        if self._append and self._append.is_done:
            parts = []
        old, kept = self._existing.manifest, self._kept_files(parts)
        if kept:
            parts = [part for part in parts if part.records]
        with self._explained():
            self._parts = self._named(self._of_one_shape(parts, old if kept else None, kept), kept)
        shapes = dict.fromkeys(part.shape for part in self._parts.values())
        self.output = OutputRecord(
            path=self.shown,
            format=self.writing.format,
            columns=list(dict.fromkeys(name for shape in shapes for name in shape.columns or ())) or None,
            header=any(shape.header for shape in shapes),
            records=sum(part.records for part in self._parts.values()),
            files=kept | {name: list(part.fingerprint) for name, part in self._parts.items()},
        )
        if schema := self._schema(parts, old if kept else None):
            self.output["schema"] = schema
        if old and kept and not parts:
            self.output = {**old, "path": self.shown, "records": 0, "files": kept}
        if self._append:
            self.output["records"] += old["records"] if old and kept else 0
            self.output["appends"] = self._append.appends

    def _schema(self, parts: Sequence[Part], old: OutputRecord | None) -> dict[str, str]:
        """The files' own types, or else the declared ones, and those of the partition columns."""
        found: dict[str, set[str]] = {}
        for name, kind in {pair for part in parts for pair in part.key_types}:
            found.setdefault(name, set()).add(kind)
        schema = {name: kind.name for name, kind in self.writing.schema if name not in found}
        schema |= {name: _key_type(found[name]) for name in self.writing.partition_by if name in found}
        # The partition columns of an earlier release's output stay text.
        for name in set(found) - set(old.get("schema", {})) if old else ():
            del schema[name]
        stored = dict(next(iter(self._parts.values())).shape.types) if self._parts else {}
        for name, before in old.get("schema", {}).items() if old else ():
            pair = {before, schema.get(name, before)} - {NULL.name} or {before}
            schema[name] = pair.pop() if len(pair) == 1 else _key_type(pair)
            if len(pair) > 1 and schema[name] == "str" and name not in stored:
                raise JobFailed(
                    f"The column {name!r} is {before} in {self.shown}, but now {(pair - {before}).pop()}."
                )
        spelled = set(map(folded, stored)) - set(map(folded, found))
        return stored | {
            name: kind for name, kind in schema.items() if name not in stored and folded(name) not in spelled
        }

    def _kept_files(self, parts: Sequence[Part]) -> dict[str, list[int]]:
        """Those of the old output that stay: all in an append, or those of the partitions that get no new ones."""
        old, appends = self._existing.manifest, self.mode == "append"
        if not old or not (appends or (self.mode == "partitions" and self.writing.partition_by)):
            return {}
        # A partition that its owner has deleted stays deleted, and so does a file that is no part.
        unit: Callable[[str], object] = partition_of if self.writing.has_parts else str
        staying = {unit(name) for name in old["files"] if name in self._existing.files}
        if not appends:
            staying -= {unit(f"{part.folder}/") for part in parts}
        elif not old["records"] and not self.writing.partition_by:
            return {}  # Its parts are empty, and need not have the columns.
        return {name: written for name, written in old["files"].items() if unit(name) in staying}

    def _of_one_shape(
        self, parts: Sequence[Part], old: OutputRecord | None, kept: Collection[str]
    ) -> list[Part]:
        """Writes again the parts that lack a column or the like, and joins those that are to be one file.

        `old` describes the `kept` files, which stay beside them.
        """
        kind, size = self.writing.kind, self.writing.bytes_per_file
        shape = kind.common_shape([part for part in parts if part.records] or parts) if parts else Shape()
        if old and parts:
            shape = self._agreeing(shape, old)
            if kind.typed and (name := next((name for name in kept if name in self._existing.files), None)):
                shape = kind.beside(shape, self.destination.kept_file(name))
        groups = [parts] if self.writing.one_file else gathered(parts, size) if size else [[p] for p in parts]
        return [
            group[0] if len(group) == 1 and kind.fits(group[0], shape) else self._joined(group, shape)
            for group in groups
        ]

    def _agreeing(self, shape: Shape, old: OutputRecord) -> Shape:
        """The shape that new parts must have beside the old ones."""
        before, now = old["columns"] or [], shape.columns or ()
        # Without a header, only the manifest names the columns, and it has one list for all files.
        is_bare = not old["header"] and "header" in self.writing.kind.keys
        if not (is_bare or self.mode == "append"):
            return shape
        if set(before) != set(now):
            raise JobFailed(
                f"The files that {self.shown} keeps have other columns than the new ones: "
                f"{brief(before)} and {brief(list(now))}."
            )
        return shape._replace(columns=tuple(before) or None)

    def _joined(self, parts: Sequence[Part], shape: Shape) -> Part:
        destination, suffix = self.destination, self.writing.suffix
        sources = destination.fetch(parts, suffix)
        path = os.path.join(destination.local_folder, f"joined-{os.urandom(6).hex()}{suffix}")
        joined = self.writing.join(sources, shape, path)
        for source in sources:
            os.unlink(source.path)
        return stored([joined], destination.workspace, self.writing)[0]

    def _named(self, parts: Sequence[Part], kept: Collection[str]) -> dict[str, Part]:
        """By their names in the output, which are numbered within each partition, after the `kept` files."""
        if self.writing.one_file:
            return {os.path.basename(self.destination.path): parts[0]}
        if not self.writing.has_parts:
            refuse_clashes(parts, kept, self.shown)
            return {part.name: part for part in parts}
        ending = self.destination.name_tag + self.writing.suffix
        numbers = Counter(map(os.path.dirname, kept))
        named = {}
        for part in sorted(parts, key=lambda part: part.folder):
            named[os.path.join(part.folder, f"part-{numbers[part.folder]:05}{ending}")] = part
            numbers[part.folder] += 1
        return named

    def prepare(self, record: str, bad_records: Sequence[str]) -> None:
        """`record` is the run record's text, and `bad_records` are the tasks' files of those."""
        manifest = {"output": {key: value for key, value in self.output.items() if key != "path"}}
        kept = [name for name in self.output["files"] if name not in self._parts]
        with self._explained():
            self.destination.prepare(self._parts, kept, manifest)
            sync(self._drafted(RECORD_NAME, record))
            if bad_records:
                sync(self._drafted(BAD_RECORDS_NAME, "", bad_records))

    def _drafted(self, sidecar: str, text: str, appended: Sequence[str] = ()) -> str:
        path = self.destination.draft(sidecar)
        with open(path, "wb") as file:
            file.write(text.encode(errors="backslashreplace"))
            for source in appended:
                append_file(source, file)
        return path

    def publish(self) -> None:
        with self._explained():
            self.destination.publish()
        if self._append:
            self._append.note_published()

    def add_report(self, page: str) -> None:
        """To the published output."""
        if not os.path.lexists(path := self.destination.sidecars[REPORT_NAME]):
            os.rename(self._drafted(REPORT_NAME, page), path)


def gathered(parts: Sequence[Part], size: int) -> list[list[Part]]:
    """Neighbours in one partition that together have not much over `size` bytes. Each task's last part is too small.

    >>> parts = [Part("", 1, None, fingerprint=[size]) for size in (10, 3, 8, 5, 10)]
    >>> list(map(len, gathered(parts, 10)))
    [1, 2, 1, 1]
    """
    groups: list[list[Part]] = []
    room = 0.0
    for part in sorted(parts, key=lambda part: part.folder):
        if not groups or part.folder != groups[-1][0].folder or (part.records and part.fingerprint[0] > room):
            groups.append([])
            room = size * _LEEWAY
        groups[-1].append(part)
        room -= part.fingerprint[0]
    return groups


def _key_type(names: set[str]) -> str:
    """The type as which values of all these can be read from their text."""
    if len(names := names - {NULL.name}) < 2:
        return next(iter(names), NULL.name)
    wide = set(map(wide_name, names))
    return next((name for name in ("int", "float", "decimal") if wide <= {"int", name}), "str")


def refusal(output: str, fact: str, advice: str = "Choose another output.") -> InvalidJob:
    return InvalidJob(f"The output {output} {fact}. {advice}")


def names_collide(output: str, name: str) -> JobFailed:
    return JobFailed(
        f"The disk of the output {output} takes {name} for another, whose name differs only in "
        "case or in how an accent is encoded. Give such values one form, or write to another disk."
    )
