"""Turning the winning attempts' parts into a published output."""

import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from minimr.errors import InvalidJob, JobFailed, MinimrError
from minimr.formats.extensions import compression_of
from minimr.formats.run_records import fingerprint, outputs_in
from minimr.formats.writers import Part, align_parts, extension_of, format_of_file, join_parts
from minimr.record import BAD_RECORDS_NAME, RECORD_NAME, SUCCESS_NAME, OutputRecord, beside
from minimr.runtime.output.disk import sync
from minimr.runtime.output.staging import Staging
from minimr.runtime.output.target import Target


class Publisher:
    """Call `check`, `open`, `assemble`, `seal`, `check` and `publish` in turn, and `close` in any case."""

    def __init__(self, target: Target, format: str | None) -> None:
        self.target = target
        self.format = format or format_of_file(target.shown) or "tsv"
        if self.format == "parquet" and target.one_file and compression_of(target.shown):
            raise InvalidJob(
                f"Parquet is compressed inside, so the output {target.shown} must end in .parquet."
            )
        self._staging = Staging(target)
        # Named afresh by each run, in case a dead run's worker is still writing.
        self.workspace = os.path.join(self._staging.path, os.urandom(6).hex())

    @contextmanager
    def _explained(self, kind: type[MinimrError] = JobFailed) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise kind(f"Cannot write the output {self.target.shown}: {error.strerror or error}.") from error

    def check(self) -> None:
        with self._explained(InvalidJob):
            self.target.check()

    def open(self) -> None:
        with self._explained(InvalidJob):
            self._staging.open()
            os.mkdir(self.workspace)
        # Another run may have published since the first look, or a dead one's old output has come back.
        self.check()

    def assemble(self, parts: Sequence[Part]) -> OutputRecord:
        """Puts the parts in their final form, still out of sight."""
        new = self._staging.new
        with self._explained():
            # A warm worker has the umask of the moment when it started.
            mode = os.stat(self.workspace).st_mode & 0o666
            if self.target.one_file:
                whole = os.path.join(self.workspace, os.path.basename(self.target.path))
                join_parts(parts, self.format, whole)
                files = {os.path.basename(whole): fingerprint(whole)}
                _move(whole, new, mode)
            else:
                parts = align_parts(parts, self.format)
                os.mkdir(new)
                files = {}
                for number, part in enumerate(parts):
                    name = f"part-{number:05}.{extension_of(self.format)}"
                    _move(part.path, os.path.join(new, name), mode)
                    files[name] = fingerprint(os.path.join(new, name))
        columns = list(dict.fromkeys(name for part in parts for name in part.columns or ())) or None
        return OutputRecord(
            path=self.target.shown,
            format=self.format,
            columns=columns,
            header=any(part.header for part in parts),
            records=sum(part.records for part in parts),
            files=files,
        )

    def siblings(self, same_run: Iterable[OutputRecord]) -> list[OutputRecord]:
        """The files that would lose their description when this output's record replaces theirs."""
        if not self.target.one_file:
            return []
        record = beside(self.target.path, RECORD_NAME)
        folder, own_name = os.path.split(self.target.path)
        earlier = {os.path.basename(output["path"]): output for output in outputs_in(record)}
        found = {name: old for name, old in earlier.items() if os.path.exists(os.path.join(folder, name))}
        for output in same_run:
            if (
                format_of_file(output["path"])
                and beside(os.path.realpath(output["path"]), RECORD_NAME) == record
            ):
                found[os.path.basename(output["path"])] = output
        return [output for name, output in found.items() if name != own_name]

    def seal(self, documents: Mapping[str, str], bad_records: Sequence[str]) -> None:
        """Adds texts by their names in a folder, and the joined files of bad records, and syncs it all."""
        new, one_file = self._staging.new, self.target.one_file
        folder = self._staging.path if one_file else new
        with self._explained():
            if bad_records:
                _concatenate(bad_records, os.path.join(folder, BAD_RECORDS_NAME))
            texts = documents if one_file else {**documents, SUCCESS_NAME: ""}
            for name, text in texts.items():
                with open(
                    os.path.join(folder, name), "w", encoding="utf-8", errors="backslashreplace"
                ) as file:
                    file.write(text)
            # An output that its owner has made private stays so. Not all file systems have modes.
            with suppress(OSError):
                owner = stat.S_IRUSR if one_file else stat.S_IRWXU
                os.chmod(new, stat.S_IMODE(os.stat(self.target.path).st_mode) | owner)
            # The workers have synced the parts. Syncing the rest at the end lets it share one journal commit.
            for name in (*texts, *([BAD_RECORDS_NAME] if bad_records else ())):
                sync(os.path.join(folder, name))
            sync(new)

    def publish(self) -> None:
        with self._explained():
            self._staging.swap_in()

    def close(self) -> None:
        self._staging.close()


def _move(source: str, target: str, mode: int) -> None:
    os.rename(source, target)
    with suppress(OSError):
        os.chmod(target, mode)


def _concatenate(sources: Sequence[str], target: str) -> None:
    with open(target, "wb") as whole:
        for source in sources:
            with open(source, "rb") as file:
                shutil.copyfileobj(file, whole)
