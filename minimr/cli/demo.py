"""`minimr demo`: `minimr compare` on a skewed join, in a folder whose other files it leaves alone."""

import argparse
import json
import shlex
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from minimr.api.job import Job
from minimr.cli import demo_tables as tables
from minimr.cli.compare import PARTITIONERS, Variant, compare
from minimr.errors import InvalidJob
from minimr.report.loading import find_record
from minimr.report.rendering import write_report
from minimr.report.text import show, text
from minimr.report.words import columns_of, counted
from minimr.util.terminal import inert

_LIST = ".minimr-demo.json"
_PAGE = "comparison.html"
_MOST_ROWS = 100_000_000
_MOST_SKEW = 10


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", nargs="?", default="minimr-demo", help="default: %(default)s")
    add("--rows", metavar="N", type=int, default=300_000, help="line items (default: %(default)s)")
    add(
        "--skew", metavar="Z", type=float, default=1.5, help="Zipf exponent; 0 is none (default: %(default)s)"
    )


def execute(arguments: argparse.Namespace) -> None:
    rows, skew = arguments.rows, arguments.skew
    if not 1 <= rows <= _MOST_ROWS:
        raise InvalidJob(f"--rows must be from 1 to {_MOST_ROWS:,}, not {rows}.")
    if not 0 <= skew <= _MOST_SKEW:
        raise InvalidJob(f"--skew must be from 0 to {_MOST_SKEW}, not {skew}.")
    try:
        folder = _write_inputs(arguments.folder, rows, skew)
        job, variants = Job.load(folder.path / "job.yaml"), list(map(Variant, PARTITIONERS))
        comparison = compare(job, {}, variants, lambda variant, _: folder.writing(str(variant)))
        comparison.check()
        with folder.writing(_PAGE) as page:
            records = [find_record(str(folder.path / name)) for name in PARTITIONERS]
            write_report(comparison.verdicts, str(page), records=records)
    except OSError as error:
        raise InvalidJob(
            f"The demo cannot use {error.filename or arguments.folder}: {error.strerror}."
        ) from None
    _say("")
    show(text(comparison.verdicts, columns_of(sys.stdout)), sys.stdout)
    ending = (
        f"\nAll four gave the same {counted(comparison.records, 'row')}.\n"
        f"Open the comparison: {page}\n"
        f"Run the job yourself: minimr run {shlex.quote(str(folder.path / 'job.yaml'))}\n"
    )
    show(inert(ending), sys.stdout)


def _say(words: str) -> None:
    print(inert(words), file=sys.stderr)


def _write_inputs(path: str, rows: int, skew: float) -> "DemoFolder":
    files = {
        "orders.tbl": tables.orders(rows),
        "lineitem.tbl": tables.line_items(rows, skew),
        "job.yaml": iter([tables.JOB]),
        "pricing.py": iter([tables.PRICING]),
    }
    folder = DemoFolder(path, [*files, *PARTITIONERS, _PAGE])
    _say(f"Writing {counted(rows, 'line item')} with Zipf {skew:g} order keys, and their orders, to {path}")
    for name, pieces in files.items():
        with folder.writing(name) as target, target.open("w", encoding="utf-8") as file:
            file.writelines(pieces)
    return folder


class DemoFolder:
    """A list of checksums tells the demo's own files from any others."""

    def __init__(self, path: str, names: Iterable[str]) -> None:
        """Refuses the folder if any of `names` holds something that an earlier demo did not leave there."""
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)
        self._list = self.path / _LIST
        self._checksums: dict[str, int | None] = {}  # None while being written.
        if self._list.is_symlink():
            raise self._foreign(_LIST)
        if self._list.exists():
            try:
                self._checksums = msgspec.json.decode(self._list.read_bytes(), type=dict[str, int | None])
            except msgspec.DecodeError:
                raise self._foreign(_LIST) from None
        for name in names:
            if not self._is_free(name):
                raise self._foreign(name)

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        self._note(name, None)
        try:
            yield self.path / name
        finally:
            self._note(name, _checksum(self.path / name))

    def _is_free(self, name: str) -> bool:
        path = self.path / name
        if path.is_symlink():
            return False
        if not path.exists():
            return True
        return name in self._checksums and self._checksums[name] in (None, _checksum(path))

    def _note(self, name: str, checksum: int | None) -> None:
        self._checksums[name] = checksum
        self._list.write_text(json.dumps(self._checksums))

    def _foreign(self, name: str) -> InvalidJob:
        return InvalidJob(
            f"The demo would replace {self.path / name}, which is not as the demo wrote it. "
            "Move it away, or give the demo another folder."
        )


def _checksum(path: Path) -> int:
    total = 0
    for entry in [path, *sorted(path.rglob("*"))]:
        total = zlib.crc32(bytes(entry.relative_to(path)), total)
        if entry.is_file():
            with entry.open("rb") as file:
                while block := file.read(1 << 20):
                    total = zlib.crc32(block, total)
    return total
