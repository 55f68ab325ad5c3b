"""Files as a job's input. The master only lists them: whatever takes reading many or large files, workers do."""

import os
import shutil
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import groupby, islice, takewhile
from typing import Any, BinaryIO

from minimr.config.spec import Settings, SourceOptions
from minimr.data.columns import Names
from minimr.io.formats import format_named, weight_of
from minimr.io.fs.remote import Url
from minimr.io.fs.scratch import Scratch
from minimr.io.fs.storage import SMALL_FILE, File, Version, close_archives, is_archive, reading
from minimr.io.read.boundaries import Crossing
from minimr.io.read.files import find_files, in_order
from minimr.io.read.inspection import (
    Inspected,
    check_names,
    check_one_format,
    format_for,
    inspected,
    reconciled,
)
from minimr.io.read.known_types import schema_of_files
from minimr.io.read.layout import ReadOptions
from minimr.io.read.splits import (
    AnyPiece,
    Uninspected,
    columns_with_folders,
    crossings,
    goals_of,
    pieces_of,
    plan_splits,
)
from minimr.ops.read import Splits, differing
from minimr.ops.scans import BoundaryScan, Inspection, UnpackingTask
from minimr.plan.context import PlanContext
from minimr.plan.stages import Planning, TaskSpec
from minimr.task.budget import INPUT_WORTH_ARROW
from minimr.util.units import ceil_div

_FEW = 16  # So many files the master inspects itself, which lets it refuse a wrong column before any work.
_MOST_INSPECTED = 1000  # By one task.
_SMALLEST_SHARED = 1_000_000  # Unpacked bytes. Fewer are unpacked again in no time.


class FileInput:
    """Its columns are known at once if it has few files, and else when `split` has run."""

    nodes: Sequence[str] = ()

    def __init__(self, source: SourceOptions, folder: str, settings: Settings, options: ReadOptions) -> None:
        self._options = options
        self._copies: list[_Copy] = []  # They must last while this job reads them.
        copy, as_records = partial(self._copy, source, settings.scratch), options.format != "file"
        self._selections = [
            find_files(pattern, folder, copy, source.storage_options, as_records)
            for pattern in source.path.patterns
        ]
        self._check_formats({})
        self._listed = in_order(self._selections)
        self._stated_split_size = settings.split_size.bytes if settings.split_size else None
        self._apart = bool(settings.checkpoint)
        self._least_for_arrow = 0 if settings.kernels == "arrow" else INPUT_WORTH_ARROW
        self.paths: Sequence[str] = [file.path for file in self._listed if file.source is None]
        self.size = sum(file.size for file in self._listed)
        self.columns: tuple[str, ...] | None = None
        self.tables: Sequence[tuple[str, tuple[str, ...]]] = ()
        self.uniform = False
        # Under a checkpoint, how a file is read must not depend on how many others there are.
        lazy = self._apart or len(self._listed) > _FEW
        self._waiting = [lazy and self._can_wait(file) for file in self._listed]
        self._urgent = urgent = [file for file, waits in zip(self._listed, self._waiting) if not waits]
        self._files: list[Inspected] | None = None  # Set if the master has inspected them.
        if len(urgent) <= _FEW and not any(
            file.size > SMALL_FILE and is_archive(file.path) for file in urgent
        ):
            self._files = self._reconcile(list(inspected(urgent, options)))

    def identity(self) -> tuple[Any, ...]:
        return self._listed, self._options

    def _copy(
        self,
        source: SourceOptions,
        scratch: str | None,
        name: str,
        opener: Callable[[], BinaryIO],
        stamp: str | None,
    ) -> File:
        """A pipe can be read only once. A remote file is copied again, unless its stamp shows that it is the same."""
        latest, key = _COPIES.setdefault(source.path, {}), getattr(name, "address", name)
        if key not in latest or (
            isinstance(name, Url) and (not stamp or stamp != latest[key].file.version.copied)
        ):
            latest[key] = _Copy(scratch, name, opener, stamp)
        self._copies.append(latest[key])
        return latest[key].file

    def _check_formats(self, members: dict[str, list[File]]) -> None:
        """`members` are those of the archives that have been opened, by each archive's path."""
        for name, files, is_folder in self._selections:
            inner = (member for file in files for member in members.get(file.path, (file,)))
            check_one_format(name, inner, self._options, is_folder)

    def _reconcile(self, found: list[Inspected]) -> list[Inspected]:
        members: dict[str, list[File]] = {}
        for file, _ in found:
            if file.archive:
                members.setdefault(file.archive.path, []).append(file)
        if members:
            self._check_formats(members)
        files = list(zip((file for file, _ in found), reconciled(found, self._options)))
        check_names(self._options, found)
        self._note_columns(files)
        return files

    def _note_columns(self, files: list[Inspected]) -> None:
        close_archives()
        kinds: dict[Any, Inspected] = {}
        for file, layout in files:
            kinds.setdefault((id(layout), *dict(file.folders)), (file, layout))
        tables = [(file.path, columns_with_folders(file, layout)) for file, layout in kinds.values()]
        if not any(self._waiting) and all(columns is not None for _, columns in tables):
            self.columns = schema_of_files(files, kinds.values(), self._options)
        self.tables = differing(tables)
        self.uniform = bool(self.columns) and not self.tables

    def _can_wait(self, file: File) -> bool:
        """Whether its reader may inspect it, which saves opening it twice."""
        if self._options.types or file.size > SMALL_FILE or is_archive(file.path):
            return False
        return not format_named(format_for(file, self._options)).tabular

    def split(self, context: PlanContext) -> Planning[Splits]:
        if context.run.is_dry:
            if self._files is None and not any(self._waiting):  # Workers would look at all files.
                self._note_columns(list(islice(inspected(self._urgent, self._options), 1)))
            return Splits([])
        split_size, whole = context.sizing.split_for(self.size), context.demand.whole
        files = self._files if self._files is not None else (yield from self._inspect(self._urgent, context))
        if context.sizing.budget.arrow:
            files = self._for_arrow(files, context.demand.columns)
        crossed = yield from _scan(files, split_size, context)
        shared, needs = (yield from self._unpack(files, context)) if whole and not self._apart else ({}, ())
        if shared:
            others = sum(weight_of(file) for number, (file, _) in enumerate(files) if number not in shared)
            # Only now is the input's true size known.
            sizing = context.sizing._replace(split_size=self._stated_split_size)
            split_size = sizing.split_for(others + sum(p.size for own in shared.values() for p in own))
        origins = groupby(enumerate(files), lambda entry: id(entry[1][0].archive or entry[1][0]))
        pieces: list[AnyPiece] = []
        for listed, waits in zip(self._listed, self._waiting):
            if waits:
                format = format_named(format_for(listed, self._options))
                pieces.append(Uninspected(listed, listed.size, format.blocks(listed)))
                continue
            for number, (file, layout) in next(origins)[1]:
                pieces += shared.get(number) or pieces_of(file, layout, split_size, crossed.get(number, ()))
        splits = plan_splits(pieces, self._options, split_size, self._apart)
        return Splits(splits, needs, _common_folder(self._listed))

    def _for_arrow(self, files: list[Inspected], wanted: Names) -> list[Inspected]:
        """With layouts that tell the parsers of a large input to give columns where they can."""
        names = None if wanted is None or self.uniform else tuple(sorted(map(str, wanted)))
        for_arrow = cache(
            lambda layout: layout._replace(arrow=format_named(layout.format).has_lines, wanted=names)
        )
        total, least = sum(map(weight_of, self._listed)), self._least_for_arrow
        return [
            (file, for_arrow(layout) if (weight_of(file) if self._apart else total) >= least else layout)
            for file, layout in files
        ]

    def _inspect(self, files: list[File], context: PlanContext) -> Planning[list[Inspected]]:
        step = min(ceil_div(len(files), 2 * context.sizing.workers), _MOST_INSPECTED)
        shares = [files[start : start + step] for start in range(0, len(files), step)]
        specs = [TaskSpec(Inspection(share, self._options), len(share), share[0].path) for share in shares]
        done = yield from context.run_tasks("scan", specs)
        answers = (answer for result in done.results for answer in result.value)
        return self._reconcile(
            [
                (member._replace(source=file) if member else file, layout)
                for file, answer in zip(files, answers)
                for member, layout in answer
            ],
        )

    def _unpack(
        self, files: list[Inspected], context: PlanContext
    ) -> Planning[tuple[dict[int, list[AnyPiece]], tuple[int, ...]]]:
        """A file that cannot be cut is unpacked once for all workers, if it is more than one worker's share.

        Gives the pieces by each file's number, and the stages whose scratch files hold them.
        """
        share = max(1.25 * sum(map(weight_of, self._listed)) / context.sizing.workers, _SMALLEST_SHARED)
        large = []
        for _, group in groupby(range(len(files)), lambda n: id(_stream_of(files[n][0]))):
            numbers = list(group)
            file, layout = files[numbers[0]]
            if file.in_solid_archive:
                weight = max(weight_of(_stream_of(file)), sum(files[number][0].size for number in numbers))
            else:
                format = format_named(layout.format)
                weight = weight_of(file) if format.has_lines and not format.can_cut(file, layout) else 0
            if weight > share and context.sizing.workers > 1:
                large.append(numbers)
        if not large:
            return {}, ()
        firsts = [_stream_of(files[numbers[0]][0]) for numbers in large]
        specs = [
            TaskSpec(UnpackingTask([files[number] for number in numbers]), first.size, first.path)
            for numbers, first in zip(large, firsts)
        ]
        done = yield from context.run_tasks("scan", specs)
        return {
            number: [piece._replace(file=files[number][0]) for piece in pieces]
            for numbers, result in zip(large, done.results)
            for number, pieces in zip(numbers, result.value)
        }, done.stages


def _common_folder(files: Sequence[File]) -> str:
    folders = {file.path.rpartition("/")[0] + "/" for file in files}
    first, last = min(folders).split("/")[:-1], max(folders).split("/")[:-1]
    return "/".join(name for name, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, last)))


def _stream_of(file: File) -> File:
    """What must be read from its start to reach the file."""
    return file.archive if file.archive and file.in_solid_archive else file


def _scan(
    files: list[Inspected], split_size: int, context: PlanContext
) -> Planning[dict[int, list[Crossing]]]:
    """By each file's number. Workers share the goals, unless a few small reads of a local file will do."""
    crossed: dict[int, list[Crossing]] = {}
    owners, specs = [], []
    for number, (file, layout) in enumerate(files):
        if not (goals := goals_of(file, layout, split_size)):
            continue
        if file.size <= SMALL_FILE or not (layout.quote or file.source):
            crossed[number] = crossings(file, layout, goals)
            continue
        step = ceil_div(len(goals), 4 * context.sizing.workers)
        for own in (goals[start : start + step] for start in range(0, len(goals), step)):
            owners.append(number)
            specs.append(
                TaskSpec(BoundaryScan(file, layout, (own.start, own.stop, own.step)), len(own), file.path)
            )
    close_archives()
    if specs:
        done = yield from context.run_tasks("scan", specs)
        for number, result in zip(owners, done.results):
            crossed.setdefault(number, []).extend(result.value)
    return crossed


class _Copy:
    """A stream's bytes in a scratch file, which is removed with this object."""

    def __init__(
        self, folder: str | None, name: str, opener: Callable[[], BinaryIO], stamp: str | None
    ) -> None:
        scratch = Scratch(folder)
        weakref.finalize(self, scratch.remove)
        path = os.path.join(scratch.path, "input")
        with reading(name), opener() as stream, open(path, "wb") as file:
            shutil.copyfileobj(stream, file, 1 << 20)
        self.file = File(str(name), Version.of(path)._replace(copied=stamp), path)


# By a source's paths and a stream's name. A copy lasts as long as its source, since a dataset can be used many times.
_COPIES: "weakref.WeakKeyDictionary[Any, dict[str, _Copy]]" = weakref.WeakKeyDictionary()
