"""What the manifest or run record that lies with a file says about it, if minimr wrote the file."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from zlib import crc32

from minimr.io.formats import format_of_file
from minimr.io.fs.compression import compression_of, unpacked_name
from minimr.io.fs.storage import File, reading
from minimr.io.read.streams import open_whole
from minimr.record import MANIFEST_NAME, RECORD_NAME, SIDECARS, OutputRecord

# These three are of outputs at URLs; see `uploads`.
UPLOADED_PART = re.compile(r"part-\d{5,}-[0-9a-f]{12}\.")
STAGED_FILE = re.compile(r"(^|/)_([^/]+_)?staging/[0-9a-f]{12}/[^/]+$")
UNFINISHED = b'{"output": null}'  # The manifest while the first output's parts arrive.

_CHECKED_BYTES = 64 * 1024
_SIDECAR_ENDS = {name: "." + name.removeprefix("_") for name in SIDECARS}
_LONGEST_STEM = 255 - max(map(len, _SIDECAR_ENDS.values()))


def fingerprint(path: str, whole: bool = False) -> list[int]:
    """As `OutputRecord.files` has it. Without `whole` it is cheap, and still tells the file from another."""
    with open_whole(File.local(path)) as stream:
        first = stream.read(_CHECKED_BYTES)
    # These outlast a byte-order mark, other delimiters and other quotes.
    letters = re.sub(rb"\W", b"", re.split(rb"[\r\n]", first, maxsplit=1)[0])
    start = [os.path.getsize(path), crc32(first), crc32(letters)]
    return [*start, file_checksum(path)] if whole else start


def size_and_checksum(path: str) -> list[int]:
    """The fingerprint of a file whose content is not minimr's to look into."""
    return [os.path.getsize(path), 0, 0, file_checksum(path)]


def file_checksum(path: str) -> int:
    from zlib_ng import zlib_ng

    checksum = 0
    with open(path, "rb", 0) as file:
        while data := file.read(1 << 20):
            checksum = zlib_ng.crc32(data, checksum)
    return checksum


def is_as_written(path: str, now: list[int], name: str, written: list[int]) -> bool:
    """Compares the fingerprint of the file at `path` with that of the written file `name`."""
    if compression_of(path) != compression_of(name):  # It has been compressed or unpacked since.
        return now[1:3] == written[1:3]
    return all(own == other for own, other in zip(now, written))


def shortened(name: str) -> str:
    """A file's name, or a shorter one for it that leaves room for a sidecar's ending."""
    return name if len(os.fsencode(name)) <= _LONGEST_STEM else f"{name[:50]}-{crc32(os.fsencode(name)):08x}"


def sidecars_of(output: str, one_file: bool) -> list[dict[str, str]]:
    """The paths of an output's `SIDECARS`, in two ways. The second is for when another file has taken the first.

    >>> [way["_run.json"] for way in sidecars_of("top.csv", True) + sidecars_of("top", False)]
    ['top.run.json', 'top.csv.run.json', 'top.run.json', 'top.folder.run.json']
    """
    parent, name = os.path.split(output)
    stems = (os.path.splitext(unpacked_name(name))[0], name) if one_file else (name, f"{name}.folder")
    return [
        {sidecar: os.path.join(parent, shortened(stem) + end) for sidecar, end in _SIDECAR_ENDS.items()}
        for stem in stems
    ]


def own_sidecars(output: str, one_file: bool) -> dict[str, str]:
    """The way in which this very output's sidecars are named. Empty if it has no record."""
    for way in sidecars_of(output, one_file):
        for described in RunRecords().outputs_in(way[RECORD_NAME])[:1]:
            path = described["path"]
            if os.path.basename(output) in (os.path.basename(path), os.path.basename(os.path.realpath(path))):
                return way
    return {}


def folders_above(path: str) -> list[tuple[str, str]]:
    """The folders that may be the output which a part belongs to, outermost first, each with the part's name there."""
    folder, _, name = path.rpartition("/")
    found = [(folder, name)]
    while "=" in (last := folder.rpartition("/")[2]):
        folder, name = folder.rpartition("/")[0], f"{last}/{name}"
        found.insert(0, (folder, name))
    return found


def _local_content(path: str) -> bytes | None:
    # A record may be more private than its output, and another run may be replacing it.
    with reading(path), suppress(PermissionError, FileNotFoundError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read()
    return None


class RunRecords:
    """Reads each manifest and run record once. `content` gives a file's bytes, or None if there is no such file."""

    def __init__(self, content: Callable[[str], bytes | None] = _local_content) -> None:
        self.content = lru_cache(maxsize=16)(content)
        # What the file at a path describes, its own output first.
        self.outputs_in = cache(lambda path: outputs_described(self.content(path)))
        self._real_folder = lru_cache(maxsize=16)(os.path.realpath)
        self._candidates = lru_cache(maxsize=1)(lambda path: list(self._find_candidates(path)))

    def manifest_of(self, folder: str) -> OutputRecord | None:
        """Of an output folder. Earlier releases wrote none on a disk, but kept the run record in the folder."""
        for name in (MANIFEST_NAME, RECORD_NAME):
            if outputs := self.outputs_in(f"{folder}/{name}"):
                return outputs[0]
        return None

    def output_of(self, path: str) -> OutputRecord | None:
        """None unless the file is as minimr wrote it."""
        for output, name, now in self._candidates(path):
            if is_as_written(path, now, name, output["files"][name]):
                return output
        return None

    def starts_with_record(self, path: str) -> bool:
        """Whether this is an output without a header that was edited or saved again, and got none then."""
        return any(
            os.path.basename(name) == os.path.basename(path)
            and not output["header"]
            and output["files"][name][2:3] == now[2:]
            for output, name, now in self._candidates(path)
        )

    def _find_candidates(self, path: str) -> Iterator[tuple[OutputRecord, str, list[int]]]:
        """The written files that this one may be, by record and name, with its own fingerprint."""
        folder, own = os.path.split(path)
        real = os.path.join(self._real_folder(folder), own)
        for place in dict.fromkeys((path, os.path.realpath(path) if os.path.islink(path) else real)):
            own, found = os.path.basename(place), []
            for root, name in folders_above(place) if own.startswith("part-") else ():
                if output := self.manifest_of(root):
                    names = dict.fromkeys((name, unpacked_name(name)))
                    found += [(output, name) for name in names if name in output["files"]]
            if format := format_of_file(own):
                # The file may have been renamed with its record, or compressed.
                ways = (*reversed(sidecars_of(place, True)), sidecars_of(unpacked_name(place), True)[1])
                outputs = [output for way in ways for output in self.outputs_in(way[RECORD_NAME])]
                for output in sorted(outputs, key=lambda output: own not in output["files"]):
                    found += [(output, name) for name in output["files"] if format_of_file(name) == format]
            if found:
                now = fingerprint(path)
                yield from ((output, name, now) for output, name in found)

    def is_sidecar(self, path: str) -> bool:
        """Whether this is the record, the report or the bad records of an output beside it."""
        for end in _SIDECAR_ENDS.values():
            if path.endswith(end):
                return bool(self.outputs_in(path.removesuffix(end) + _SIDECAR_ENDS[RECORD_NAME]))
        return False


def outputs_described(text: bytes | None) -> list[OutputRecord]:
    """By a manifest or a run record, its own output first. Nothing, if the text is neither."""
    if text is None:
        return []
    import json

    try:
        record = json.loads(text)
        if record["output"] is None:  # Its first files are arriving.
            return [OutputRecord(path="", format="", columns=None, header=False, records=0, files={})]
        outputs: list[OutputRecord] = [record["output"], *record.get("siblings", ())]
        outputs = [output for output in outputs if output.keys() >= {"format", "columns", "header"}]
        for output in outputs:
            output["path"] = str(output.get("path", ""))
            output["files"] = {name: list(written) for name, written in output.get("files", {}).items()}
        return outputs
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return []


def pending_in(manifest: bytes | None) -> list[str]:
    """The files at a URL that a run has begun to write under `format: file`, and has not published."""
    import json

    return list(json.loads(manifest).get("pending", ())) if manifest and outputs_described(manifest) else []
