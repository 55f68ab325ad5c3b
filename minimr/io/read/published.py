"""minimr's own outputs as inputs: which of a listing's files belong to them, and reading one back."""

import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from minimr.data.batch import BadRecord, Batch, Rows
from minimr.errors import InvalidJob, JobFailed
from minimr.io.fs.compression import EXTENSIONS, compression_of, unpacked_name
from minimr.io.fs.remote import Url
from minimr.io.fs.storage import File
from minimr.io.read.folders import columns_in
from minimr.io.read.layout import ReadOptions
from minimr.io.read.run_records import (
    STAGED_FILE,
    UPLOADED_PART,
    RunRecords,
    fingerprint,
    folders_above,
    is_as_written,
    pending_in,
)
from minimr.record import MANIFEST_NAME, RECORD_NAME, OutputRecord


def files_to_read(root: str, files: Sequence[File], folders: Mapping[str, Collection[str]]) -> list[File]:
    """Of the files that a folder or glob names, those that are data. Refuses an output that is not whole.

    `root` is the folder that the listing began in: a local path or a `Url`. `folders` maps each folder that is
    read whole, by its path as `File.path` has it, to all names in it, hidden ones too.
    """
    records = RunRecords(partial(_content_beside, root)) if isinstance(root, Url) else RunRecords()
    by_path = {file.path: file for file in files if not records.is_sidecar(file.path)}
    outputs = {folder for folder, names in folders.items() if MANIFEST_NAME in names or RECORD_NAME in names}
    pending: set[str] = set()
    for folder in sorted(outputs):
        if isinstance(root, Url):
            arriving = pending_in(records.content(f"{folder}/{MANIFEST_NAME}"))
            pending.update(f"{folder}/{name}" for name in arriving)
        if (manifest := records.manifest_of(folder)) and manifest["format"] == "file":
            outputs.remove(folder)  # Its files are no parts, but are read like anyone's.
        elif manifest:
            _check_parts(folder, manifest, by_path)
    present = (file for path, file in by_path.items() if path not in pending)
    found = [own for file in present if (own := _if_committed(file, records, outputs))]
    if by_path and not found:
        raise InvalidJob(
            f"{root} has no finished output: the run that writes it has not ended, or has failed."
        )
    return found


def _check_parts(folder: str, manifest: OutputRecord, files: Mapping[str, File]) -> None:
    """Refuses an output folder with a part that is missing or changed."""
    for name, written in manifest["files"].items():
        forms = (name, unpacked_name(name), *(f"{name}.{extension}" for extension in EXTENSIONS.values()))
        file = next(filter(None, (files.get(f"{folder}/{form}") for form in forms)), None)
        if file is None or _has_changed(file, folder, name, written):
            fault = f"has a part that was changed since it was written, {name}" if file else f"lacks {name}"
            glob = "/".join([folder, *"*" * (1 + name.count("/"))])
            raise InvalidJob(
                f"The output {folder} {fault}. To read the parts as they are, use the glob {glob!r}."
            )


def _has_changed(file: File, folder: str, name: str, written: list[int]) -> bool:
    """Reads a local part only if it is not older than the manifest. At a URL, only the size tells."""
    if compression_of(file.path) == compression_of(name) and [file.size] != written[:1]:
        return True
    if isinstance(file.source, Url):
        return False
    manifest = os.path.join(folder, MANIFEST_NAME)
    if os.path.exists(manifest) and os.stat(file.path).st_mtime_ns < os.stat(manifest).st_mtime_ns:
        return False
    return not is_as_written(file.path, fingerprint(file.path, whole=len(written) > 3), name, written)


def _if_committed(file: File, records: RunRecords, outputs: Collection[str]) -> File | None:
    """None for a file that was uploaded for an output, but is not one of its parts: it is old, or not yet valid."""
    if STAGED_FILE.search(file.path):
        return None
    is_uploaded = UPLOADED_PART.match(os.path.basename(file.path))
    for folder, name in folders_above(file.path) if is_uploaded or outputs else ():
        if (is_uploaded or folder in outputs) and (manifest := records.manifest_of(folder)):
            if name not in manifest["files"]:
                return None if is_uploaded else file
            # The manifest of a local file is looked up when the file is inspected.
            if isinstance(file.source, Url) and manifest["files"][name][:1] == [file.size]:
                return file._replace(output={**manifest, "files": {}})
            break
    return file


def _content_beside(url: Url, shown: str) -> bytes | None:
    """Of the URL that is shown so, with the credentials of another on the same host."""
    return Url("/".join([*url.address.split("/")[:3], *shown.split("/")[3:]]), url.options).content()


class Published(NamedTuple):
    """An output's files, as they were when a job had just written them."""

    output: OutputRecord
    files: list[File] | None  # None if some had gone.


def versions_of(output: OutputRecord) -> Published:
    path, names = output["path"], output["files"]
    one_file = list(names) == [path.rpartition("/")[2]] and output["format"] != "file"
    if isinstance(path, Url):
        listed = {name: path.info() for name in names} if one_file else path.below()
        files = [File.remote(path if one_file else path / n, info) for n in names if (info := listed.get(n))]
    else:
        paths = [path] if one_file else [os.path.join(path, name) for name in names]
        files = [File.local(own) for own in paths if os.path.isfile(own)]
    described: OutputRecord = {**output, "files": {}}
    files = [file._replace(folders=columns_in(name), output=described) for file, name in zip(files, names)]
    return Published(output, files if len(files) == len(names) else None)


def read_back(written: Published) -> Iterator[Batch]:
    """The records of an output, in order, if its files are still as they were written."""
    from minimr.io.formats.text import WholeFile
    from minimr.io.read.inspection import inspected
    from minimr.io.read.splits import pieces_of, plan_splits

    path = written.output["path"]
    if not isinstance(path, Url) and not os.path.exists(path):
        raise JobFailed(f"The output {path} is no longer there.")
    if written.files is None or versions_of(written.output) != written:
        raise JobFailed(f"The output {path} has been replaced or changed since this job wrote it.")
    if written.output["format"] == "file":
        for name, file in zip(written.output["files"], written.files):
            with file.open() as opened:
                yield Rows([WholeFile(name, opened.read())])
        return
    # What could be written can be read, whatever its size.
    options = ReadOptions.of(max_record_size=sys.maxsize // 8)
    pieces = (piece for found in inspected(written.files, options) for piece in pieces_of(*found))
    for split in plan_splits(pieces, options, sys.maxsize):
        for item in split.read(0, None):
            if isinstance(item, BadRecord):
                raise JobFailed(f"{item.path}, line {item.line_of()}: {item.cause}")
            yield item.batch
