"""Writing one task's records into a file for each partition, in one pass.

However many partitions there are, only one file is open at a time, and memory is bounded: records are collected
up to a limit, and then put away by partition.
"""

import os
import pickle
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import lru_cache
from typing import Any

from minimr.data.batch import Batch, Rows, as_table
from minimr.data.columns import ColumnIndex
from minimr.data.record_file import RecordBlock, RecordFile
from minimr.data.scalars import plain_column
from minimr.data.schema import NULL, TYPE_NAMES, Schema, type_names, types_of, wide_name
from minimr.data.values import texts_of
from minimr.errors import JobFailed, brief
from minimr.io.formats import Part, Shape
from minimr.io.formats.lines import LineFormat
from minimr.io.fs.compression import compress
from minimr.io.read.folders import folder_for
from minimr.io.write.writers import RollingWriter, Writing, holding

Key = Any  # The text of one column's value, or None; a tuple of those for several columns.

_LINE_OVERHEAD = 50  # Bytes that Python needs for a line in a list.


def partition_writer(
    writing: Writing, path: str, columns: Sequence[str] | None, memory: int
) -> "PartitionWriter":
    """The parts' paths start with `path`."""
    appends_lines = writing.kind.has_lines and not (writing.rows_per_file or writing.bytes_per_file)
    return (_Lines if appends_lines else _Batches)(writing, path, columns, memory)


class PartitionWriter:
    """The partitions' columns are left out of the files, as other tools do."""

    def __init__(self, writing: Writing, path: str, columns: Sequence[str] | None, memory: int) -> None:
        self._writing = writing
        self._path = path
        self._memory = memory
        self._size = 0
        self._positions = lru_cache(maxsize=256)(self._find_positions)
        # By partition column: None once a record has had it, and until then the columns of one that has not.
        self.lacking: dict[str, tuple[str, ...] | None] = {}
        others = [columns[at] for at in self._positions(tuple(columns))[1]] if columns else []
        self._columns = Schema(others, types_of(columns))
        self._planned = type_names(columns)
        self._key_types: set[tuple[str, str]] = set()

    def _find_positions(self, names: tuple[Any, ...]) -> tuple[list[int | None], list[int]]:
        """Of the partitions' columns, and of the others."""
        found = list(map(ColumnIndex.of(tuple(names)).find, self._writing.partition_by))
        for name, position in zip(self._writing.partition_by, found):
            if position is not None or name not in self.lacking:
                self.lacking[name] = None if position is not None else tuple(map(str, names))
        return found, [position for position in range(len(names)) if position not in found]

    def _separate(self, batch: Batch) -> tuple[Sequence[Key], Batch]:
        """Each record's key, and the records without their keys."""
        batch = batch if batch.names is not None else as_table(batch.records()) or batch
        if batch.names is None:
            values, rest = zip(*map(self._separate_one, batch.records()))
            return self._keys(list(zip(*values))), Rows(rest)
        found, others = self._positions(batch.names)
        keys = self._keys([[None] * batch.size if at is None else batch.column(at) for at in found])
        return keys, self._without_keys(batch, others)

    def _separate_one(self, record: Any) -> tuple[list[Any], dict[Any, Any]]:
        if not isinstance(record, dict):
            raise JobFailed(f"`partition_by` needs dicts, and got {brief(record)}.")
        found, others = self._positions(names := tuple(record))
        values = list(record.values())
        return [None if at is None else values[at] for at in found], {names[at]: values[at] for at in others}

    def _keys(self, columns: Sequence[Sequence[Any]]) -> Sequence[Key]:
        """As text, since 1, 1.0 and True are equal but get different folders."""
        texts = []
        for name, column in zip(self._writing.partition_by, columns):
            if not (kinds := set(map(type, column))) <= {str, type(None)}:
                column = plain_column(list(column), kinds)
                kinds, values, column = set(map(type, column)), column, texts_of(column, "partitioned")
                if "" in column:
                    column = [None if value is None else text for value, text in zip(values, column)]
            self._key_types.update((name, self._type_name(name, kind)) for kind in kinds)
            texts.append(column)
        return texts[0] if len(texts) == 1 else list(zip(*texts))

    def _type_name(self, column: str, kind: type) -> str:
        if kind is type(None):
            return NULL.name
        found = next((name for base, name in TYPE_NAMES.items() if issubclass(kind, base)), "str")
        return planned if wide_name(planned := self._planned.get(column, "")) == found else found

    def _without_keys(self, batch: Batch, others: list[int]) -> Batch:
        if not others:
            raise JobFailed("`partition_by` names all columns, so nothing is left to write in the files.")
        return batch.select(others, tuple((batch.names or ())[at] for at in others))

    def _folder(self, key: Key) -> str:
        names = self._writing.partition_by
        try:
            return folder_for(names, key if len(names) > 1 else [key])
        except ValueError as error:
            raise JobFailed(f"`partition_by` cannot make a folder for {brief(key)}: {error}.") from None

    def write(self, batch: Batch) -> None:
        raise NotImplementedError

    def finish(self) -> list[Part]:
        parts = self._finished()
        return [part._replace(key_types=tuple(sorted(self._key_types))) for part in parts]

    def _finished(self) -> list[Part]:
        raise NotImplementedError

    def close(self) -> None:
        pass


class _Lines(PartitionWriter):
    """Encodes each batch whole, deals out its lines, and appends those to the partitions' files."""

    def __init__(self, writing: Writing, path: str, columns: Sequence[str] | None, memory: int) -> None:
        super().__init__(writing, path, columns, min(memory, 16_000_000))
        format = writing.kind
        assert isinstance(format, LineFormat)
        self._encoder = format.encoder(self._columns or None)
        self._lines: defaultdict[Key, list[bytes]] = defaultdict(list)
        self._shape = self._encoder.columns  # Under which the oldest collected line was encoded.
        self._parts: dict[Key, Part] = {}

    def write(self, batch: Batch) -> None:
        with holding(self._writing.format):
            keys, rest = self._separate(batch)
            lines = self._encoder.lines(rest)
        if not self._lines:
            self._shape = self._encoder.columns
        deque(map(list.append, map(self._lines.__getitem__, keys), lines), maxlen=0)
        self._size += sum(map(len, lines)) + _LINE_OVERHEAD * len(lines)
        if self._size > self._memory:
            self._flush()

    def _flush(self) -> None:
        compression, header = self._writing.compression, self._encoder.header()
        header = header and compress(header, compression)
        for key, lines in self._lines.items():
            data = compress(b"\n".join(lines) + b"\n", compression)
            if (part := self._parts.get(key)) is None:
                path = f"{self._path}-{len(self._parts)}{self._writing.suffix}"
                part, data = Part(path, 0, Shape(self._shape, len(header)), self._folder(key)), header + data
            with open(part.path, "ab") as file:
                file.write(data)
            self._parts[key] = part._replace(records=part.records + len(lines))
        self._lines.clear()
        self._size = 0

    def _finished(self) -> list[Part]:
        self._flush()
        columns, parts = self._encoder.columns, []
        for part in self._parts.values():
            if part.shape.columns != columns:  # A later record has brought a new one.
                ragged = part.shape._replace(columns=columns, ragged=True)
                part = self._writing.refitted(part._replace(shape=ragged), Shape(columns))
            parts.append(part)
        return parts


class _Batches(PartitionWriter):
    """For any format, and for limits. Batches wait in one temporary file, until each part is written."""

    def __init__(self, writing: Writing, path: str, columns: Sequence[str] | None, memory: int) -> None:
        super().__init__(writing, path, columns, min(memory, 64_000_000))
        self._pending: list[Batch] = []
        self._blocks: defaultdict[Key, list[RecordBlock]] = defaultdict(list)
        self._aside = RecordFile.temporary(os.path.dirname(path))

    def write(self, batch: Batch) -> None:
        if batch.names is None and not all(isinstance(record, dict) for record in batch.records()):
            self._separate(batch)  # Refuses them.
        with holding(self._writing.format):
            self._pending.append(batch := self._writing.kind.merged([batch]))
        if (table := batch.arrow()) is not None:
            self._size += table.nbytes
        else:  # Python's objects take several times as much room as their pickle.
            few = batch.slice(0, min(batch.size, 16))
            self._size += 6 * len(pickle.dumps(few)) * batch.size // few.size
        if self._size > self._memory // 2:
            for key, own in self._groups():
                self._aside.append(own, own.size)
                self._blocks[key].append(self._aside.blocks[-1])

    def _groups(self) -> Iterator[tuple[Key, Batch]]:
        if not self._pending:
            return
        batch, self._pending, self._size = self._writing.kind.merged(self._pending), [], 0
        if batch.arrow() is not None:
            yield from self._arrow_groups(batch)
            return
        keys, rest = self._separate(batch)
        positions: defaultdict[Key, list[int]] = defaultdict(list)
        deque(map(list.append, map(positions.__getitem__, keys), range(batch.size)), maxlen=0)
        yield from ((key, rest.take(own)) for key, own in positions.items())

    def _arrow_groups(self, batch: Batch) -> Iterator[tuple[Key, Batch]]:
        """Sorts the rows by key without making a Python value for each."""
        import pyarrow.compute as compute

        from minimr.data.frames import arrow_batch

        table, (found, others) = batch.arrow(), self._positions(batch.names or ())
        codes = None
        for column in (table.column(at) for at in found if at is not None):
            column = column.cast(getattr(column.type, "value_type", column.type)).combine_chunks()
            own = column.dictionary_encode("encode").indices.cast("int64")
            both = own if codes is None else compute.add(compute.multiply(codes, len(table)), own)
            codes = both if codes is None else both.dictionary_encode().indices.cast("int64")
        if codes is None:
            yield self._separate(batch.slice(0, 1))[0][0], self._without_keys(batch, others)
            return
        # Codes count up in the order of first appearance, which is also that of their counts.
        sizes = codes.value_counts().field("counts")
        starts = compute.subtract(compute.cumulative_sum(sizes), sizes)
        table = table.take(compute.array_sort_indices(codes))
        rest = self._without_keys(arrow_batch(table), others)
        keys, _ = self._separate(arrow_batch(table.take(starts)))
        for key, start, size in zip(keys, starts.to_pylist(), sizes.to_pylist()):
            yield key, rest.slice(start, start + size)

    def _finished(self) -> list[Part]:
        last: defaultdict[Key, list[Batch]] = defaultdict(list)
        for key, batch in self._groups():
            last[key].append(batch)
        parts = []
        for number, key in enumerate(dict.fromkeys([*self._blocks, *last])):
            folder, path = self._folder(key), f"{self._path}-{number}"
            with closing(RollingWriter(self._writing, path, self._columns)) as writer:
                for block in self._blocks[key]:
                    writer.write(*self._aside.read(block))
                for batch in last[key]:
                    writer.write(batch)
                parts += [part._replace(folder=folder) for part in writer.finish()]
        return parts
