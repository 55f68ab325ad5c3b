"""What an output's keys and name ask for, and writing one task's records accordingly."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from minimr.data.batch import Batch
from minimr.data.schema import ColumnType
from minimr.errors import InvalidJob, JobFailed
from minimr.io.formats import Format, Part, Shape, format_named, format_of_file
from minimr.io.fs.compression import EXTENSIONS, compress, compression_of, packing, unpacked_name
from minimr.io.fs.durable import sync_all
from minimr.io.fs.remote import Url
from minimr.io.read.run_records import fingerprint, size_and_checksum

if TYPE_CHECKING:
    from minimr.config.spec import Output

_NEARLY = 0.9
_SLICES_PER_PART = 16  # A part's size is looked at so often, at least.
_OF_TABLES = ("compression", "partition_by", "schema")
# Other programs' kinds of file. Any other unknown extension, as in `run.2024` or `example.com`, names a folder.
_UNWRITABLE = frozenset(
    """
    arrow arrows feather ipc orc avro pq parq lance vortex tfrecord tfrecords recordio pb msgpack cbor bson
    npy npz pkl pickle joblib pt pth safetensors onnx h5 hdf hdf5 nc zarr mat fits rds rda rdata fst dta sav
    sas7bdat xpt arff libsvm bin sqlite sqlite3 db duckdb ddb mdb accdb dbf sql shp gpkg kml gpx
    xls xlsb xlsm ods numbers doc docx odt rtf pdf pptx xml html htm yaml yml toml json5 psv
    png jpg jpeg gif webp tif tiff svg wav flac mp3 mp4
    zip tar tgz tbz2 txz tzst 7z rar lz4 lzo lzma snappy sz br gzip zstd bzip2
    """.split()  # noqa: SIM905
)


class Writing(NamedTuple):
    """How an output's files are written."""

    format: str
    compression: str | None = None
    partition_by: tuple[str, ...] = ()
    one_file: bool = False
    rows_per_file: int | None = None
    bytes_per_file: int | None = None
    schema: tuple[tuple[str, ColumnType], ...] = ()  # The declared types.

    @classmethod
    def of(cls, path: str, output: "Output") -> "Writing":
        """An output is what its name says, or it is refused."""
        format, compression, partition_by = output.format, output.compression, output.partition_columns
        named, packed = format_of_file(path), compression_of(path)
        one_file = bool(named or packed) and not partition_by
        limits = [key for key in ("rows_per_file", "bytes_per_file") if getattr(output, key)]
        kind = format_named(format or named or "tsv")
        extension = os.path.splitext(unpacked_name(path))[1][1:].lower()
        hidden = [column for column in partition_by if column.startswith("_")]
        if "*" in path:
            problem = "has a `*`. For many files, name their folder, and set `format` and `compression`"
        elif not named and extension in _UNWRITABLE:
            problem = (
                f"is named like a .{extension} file, which minimr cannot write. End the name in .csv, .tsv, "
                ".jsonl, .txt, .parquet or .xlsx, or leave out the extension for a folder"
            )
        elif hidden:
            problem = (
                f"cannot be partitioned by {hidden[0]!r}, since other readers pass over folders that start "
                "with an underscore. Rename the column"
            )
        elif one_file and (limits or output.append or format == "file"):
            key = limits[0] if limits else "append" if output.append else "format: file"
            problem = f"is named like one file, but `{key}` needs a folder. Leave out the extension"
            problem += "" if format else f", and set `format: {kind.name}`"
        elif format == "file" and (keys := limits + [key for key in _OF_TABLES if getattr(output, key)]):
            key = keys[0]
            problem = f"takes no `{key}`, since under `format: file` each record is a file as it is"
        elif type(kind).writer is Format.writer and format != "file":
            problem = f"cannot be written as {kind.name}, which can only be read. Set `format`, such as jsonl"
        elif packed and kind.codecs is not None:
            problem = f"must end in .{kind.extension}, since that format is compressed inside"
        elif compression and kind.codecs is not None and compression not in kind.codecs:
            problem = f"takes {' or '.join(kind.codecs) or 'no'} `compression`, not {compression}"
        elif kind.outer(compression) not in (None, packed) and (one_file or packed):
            problem = f"must end in .{EXTENSIONS[compression or '']}, to have `compression: {compression}`"
        elif kind.one_file and not one_file:
            problem = f"must be one file whose name ends in .{kind.extension}, without `partition_by`"
        else:
            _check_library(kind)
            size = output.bytes_per_file.bytes if output.bytes_per_file else None
            schema = tuple(output.schema.types.items()) if output.schema else ()
            return cls(
                kind.name, compression or packed, partition_by, one_file, output.rows_per_file, size, schema
            )
        raise InvalidJob(f"The output {path} {problem}.")

    @property
    def kind(self) -> Format:
        return format_named(self.format)

    @property
    def has_parts(self) -> bool:
        """If not, each record is a file with a name of its own."""
        return self.format != "file"

    @property
    def suffix(self) -> str:
        """Of a part's name."""
        outer = self.kind.outer(self.compression)
        return f".{self.kind.extension}" + (f".{EXTENSIONS[outer]}" if outer else "")

    def join(self, parts: Sequence[Part], shape: Shape, path: str) -> Part:
        """Writes the parts' records as one file of that shape."""
        with open(path, "w+b") as file:
            shape = self.kind.join(parts, shape, file, self.compression)
            self.end(file)
        return Part(path, sum(part.records for part in parts), shape, parts[0].folder)

    def refitted(self, part: Part, shape: Shape) -> Part:
        """Writes the part again, under another name."""
        folder, name = os.path.split(part.path)
        path = os.path.join(folder, f"fitted-{name.removesuffix(self.suffix)}{self.suffix}")
        fitted = self.join([part], shape, path)
        os.unlink(part.path)
        return fitted

    def end(self, file: BinaryIO) -> None:
        """Other tools take a compressed file of no bytes for a damaged one."""
        if not file.tell():
            file.write(compress(b"", self.kind.outer(self.compression)))


def _check_library(format: Format) -> None:
    from importlib.util import find_spec

    if format.library and not find_spec(format.library[0]):
        module, advice = format.library
        raise InvalidJob(f"Writing {format.name} needs {module}. Install {advice}.")


@contextmanager
def holding(format: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RecursionError) as error:
        raise JobFailed(f"The {format} output cannot hold a record: {error}") from None


class PartWriter:
    """Writes one file. Call `close` in any case."""

    def __init__(self, writing: Writing, path: str, columns: Sequence[str] | None) -> None:
        self._writing = writing
        self._path = path + writing.suffix
        self.records = 0
        self._shrinking = 1.0  # Stored bytes for each that is held back, as last measured.
        self._file = open(self._path, "w+b")  # noqa: SIM115
        self._target = packing(self._file, writing.kind.outer(writing.compression))
        self._writer = writing.kind.writer(self._target, columns, writing.compression)

    def write(self, batch: Batch) -> None:
        with holding(self._writing.format):
            self._writer.write(batch)
        self.records += batch.size

    @property
    def _held(self) -> int:
        return self._writer.held + int(getattr(self._target, "held", 0))

    @property
    def size(self) -> float:
        """An estimate, since what is held back has not been compressed yet."""
        return self._file.tell() + self._held * self._shrinking

    def has_reached(self, size: int) -> bool:
        """Whether the file has about so many bytes. When the estimate says so, it makes sure."""
        if self.size < size:
            return False
        stored, held = self._file.tell(), self._held
        with holding(self._writing.format):
            self._writer.flush()
        self._target.flush()
        if self._file.tell() > stored and self._held < held:
            self._shrinking = (self._file.tell() - stored) / (held - self._held)
        return self.size >= _NEARLY * size

    def finish(self) -> list[Part]:
        with holding(self._writing.format):
            part = Part(self._path, self.records, self._writer.finish())
        self._target.flush()
        self._writing.end(self._file)
        self.close()
        return [self._writing.refitted(part, part.shape) if part.shape.ragged else part]

    def close(self) -> None:
        self._file.close()


class RollingWriter:
    """Starts a new part whenever one has `rows_per_file` or `bytes_per_file`. Without a limit, it writes just one."""

    def __init__(self, writing: Writing, path: str, columns: Sequence[str] | None) -> None:
        self._writing = writing
        self._path = path
        self._columns = columns
        self._parts: list[Part] = []
        self._current: PartWriter | None = None
        self._stride = 1  # Under `bytes_per_file`, the records between two looks.

    def _writer(self) -> PartWriter:
        if self._current is None:
            self._current = PartWriter(self._writing, f"{self._path}-{len(self._parts)}", self._columns)
        return self._current

    def write(self, batch: Batch) -> None:
        rows, size = self._writing.rows_per_file, self._writing.bytes_per_file
        start = 0
        while start < batch.size:
            writer = self._writer()
            room = rows - writer.records if rows else self._stride if size else batch.size
            some, before = batch.between(start, min(start + room, batch.size)), writer.size if size else 0
            writer.write(some)
            start += some.size
            if size:
                each = max((writer.size - before) / some.size, 1)
                self._stride = max(1, min(2 * self._stride, int(size / _SLICES_PER_PART / each)))
            if writer.records == rows or (size and writer.has_reached(size)):
                self._parts += writer.finish()
                self._current = None

    def finish(self) -> list[Part]:
        return self._parts + self._writer().finish() if self._current or not self._parts else self._parts

    def close(self) -> None:
        if self._current:
            self._current.close()


def stored(parts: Sequence[Part], workspace: str, writing: Writing, memory: int | None = None) -> list[Part]:
    """Fingerprints parts that have just been written to local files, and syncs or uploads them."""
    measure = partial(fingerprint, whole=not writing.one_file) if writing.has_parts else size_and_checksum
    parts = [part._replace(fingerprint=measure(part.path)) for part in parts]
    if isinstance(workspace, Url):
        from minimr.io.fs.transfers import upload_parts

        return upload_parts(parts, workspace, memory)
    sync_all([part.path for part in parts])
    return parts
