"""Reading keys and values out of records.

A field is a column's name, a position in a tuple, an attribute's name, or a function of the record. A dict that
lacks a column has None there, as JSON objects often do. The planner fails a job in which every record lacked it.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, filterfalse, islice, repeat, tee
from operator import itemgetter
from typing import Any

from minimr.data.batch import Batch, Columns, Rows, Tuples, as_batch, parts_of
from minimr.data.column import Column, concat, is_flat
from minimr.data.columns import MOST_COLUMNS, ColumnIndex, Row, folded, keys_of, row_changes
from minimr.data.fields import Field, KeyFields, position_of
from minimr.data.shapes import copied_batches, usable_key
from minimr.errors import JobFailed, brief
from minimr.task.calling import Calling, narrow_rows
from minimr.task.context import TaskContext
from minimr.task.narrow_rows import columns_read
from minimr.task.picking import picker
from minimr.task.stream import RecordStream, Stream, located

_DICTS = {dict, Row}

# Spares records their copy, if a sink knows that it will not keep them. It is asked for each stretch of records,
# and is given what picks a record's field, or a tuple of several. It gives a test for those to drop, or None.
Drops = Callable[[Callable[[Any], Any]], Callable[[Any], bool] | None]


class FieldReader:
    """Reads the same fields from every record of a task."""

    def __init__(self, fields: Sequence[Field], step: str, context: TaskContext) -> None:
        self._fields = fields
        self._step = step
        self._context = context
        self._unseen = {field for field in fields if isinstance(field, (str, int))}
        self._index = ColumnIndex.of(())  # Of the last table.
        self._sparse: tuple[Sequence[Any], ColumnIndex] = (), self._index  # The last dicts, and their keys.
        self._checked: Sequence[Any] = ()  # The last dicts whose keys were looked at.
        self._names: dict[object, list[str]] = {}  # The fields that are names, by their folded form.
        for name in (field for field in fields if type(field) is str):
            self._names.setdefault(folded(name), []).append(name)
        self._keys_seen: set[Any] = set()  # Of dicts; those that spell a field otherwise are never added.
        self._all_fields = self._getter(fields, True)

    def columns(
        self, stream: Stream, with_records: bool = False, are_keys: bool = False, drops: Drops | None = None
    ) -> Iterator[tuple[list[Column], Batch]]:
        """Batch by batch, a column for each field. The batch holds the records only `with_records`.

        If the functions' results `are_keys`, one that is no key is refused while the error can name its record.
        """
        functions = [field for field in self._fields if callable(field)]
        if stream.borrowed and not functions and (with_records or None in self._fields):
            stream = self._without(stream, drops, self._getter(self._fields, len(self._fields) > 1))
        elif stream.borrowed or (functions and self._context.is_guarded):
            yield from self._copied(stream, with_records, are_keys, drops)
            return
        found: Iterable[tuple[Column, Batch]]
        found = self._beside_records(stream, are_keys) if functions else zip(repeat(()), stream.batches())
        for results, batch in found:
            made = iter(parts_of(results, 0) if len(functions) > 1 else [results])
            with self._context.at(None):
                columns = [next(made) if callable(own) else self._column(batch, own) for own in self._fields]
                yield columns, batch

    def _copied(
        self, stream: Stream, with_records: bool, are_keys: bool, drops: Drops | None
    ) -> Iterator[tuple[list[Column], Batch]]:
        """Of records that may change. Their fields are picked at once, and only those are copied."""
        context, width = self._context, len(self._fields)
        fields = [*self._fields, *[None] * with_records]
        made = [position for position, field in enumerate(fields) if callable(field)]
        pick, as_tuple = self._getter(fields, len(fields) > 1), len(fields) > 1

        def checked(picked: Any) -> Any:
            for position in made:
                usable_key(picked[position] if as_tuple else picked)
            return picked

        if made:
            stream = self._calling(pick).apply(stream, context)
        else:
            stream = RecordStream(map(partial(map, pick), stream.segments()), context)
        records = self._without(stream, drops, itemgetter(slice(width) if width > 1 else 0)).records()
        for batch in copied_batches(records, context.budget.batch, checked if are_keys and made else None):
            parts = list(parts_of(batch, 0)) if as_tuple else [_column_of(batch)]
            with context.at(None):
                yield parts[:width], as_batch(parts[-1]) if with_records else batch

    def _without(self, stream: Stream, drops: Drops | None, fields_of: Callable[[Any], Any]) -> Stream:
        if drops is None:
            return stream
        kept = (filterfalse(test, own) if (test := drops(fields_of)) else own for own in stream.segments())
        return RecordStream(kept, self._context)

    def pairs(self, stream: Stream, key: KeyFields, value: KeyFields) -> Iterator[tuple[Column, Column]]:
        """Batch by batch, the keys and the values. Its fields are theirs."""
        width = len(key.fields)
        for own, batch in self.columns(stream, are_keys=not value.functions):
            yield key.combine(own[:width], batch.size), value.combine(own[width:], batch.size)

    def _calling(self, function: Callable[[Any], Any]) -> Calling:
        calling = Calling(function).in_step(self._step)
        calling.functions, calling.gives_result = list(filter(callable, self._fields)), True
        return calling

    def _beside_records(self, stream: Stream, are_keys: bool) -> Iterator[tuple[Column, Batch]]:
        """The functions' results, for records that need no copy. A table stays in its columns, unless it is changed."""
        context, tables = self._context, list[Batch]()
        functions = [field for field in self._fields if callable(field)]
        calling = self._calling(self._getter(functions, len(functions) > 1))
        checked = usable_key if are_keys else None
        narrow = narrow_rows((context.uses_arrow and columns_read(functions)) or (), context)

        def rows_of(batch: Batch) -> Iterable[Any]:
            rows = narrow(batch)
            tables[:] = [batch] if narrow.table or _has_flat_rows(batch) else []
            return rows

        for segment in stream.segments(rows_of):
            (given, held), changes = tee(segment), row_changes()
            if parts := list(copied_batches(calling.results(given, context), context.budget.batch, checked)):
                results = concat(list(map(_column_of, parts)))
                if tables and (narrow.table or changes == row_changes()):
                    yield results, tables[0].between(0, len(results))
                else:
                    yield results, Rows(list(islice(held, len(results))))
            tables.clear()

    def row(self, record: Any) -> Row:
        return Row(zip(self._fields, self._all_fields(record)))  # type: ignore[arg-type]

    def table(self, batch: Batch) -> Batch:
        """The fields as a table of their own, in the same form as the batch if that is a table with them all."""
        names, table = tuple(self._fields), None
        if isinstance(batch, Columns) and None not in (
            positions := [self._position(name, batch.names) for name in names]
        ):
            self._note_alike_names([batch.names])
            for field in list(self._unseen):
                self._seen(field)
            table = batch.select(positions, names)  # type: ignore[arg-type]
        table = table or Columns(names, [self._column(batch, field) for field in names], batch.size)
        table.origin = batch.origin
        return table

    def _column(self, batch: Batch, field: Any) -> Column:
        if field is None:
            return batch
        if batch.names is not None:
            self._note_alike_names([batch.names])
            if (position := self._position(field, batch.names)) is None:
                self._absent(field, batch.names)
                return [None] * batch.size
            self._seen(field)
            return batch.parts[position]
        if (
            isinstance(batch, Tuples)
            and (at := position_of(field)) is not None
            and 0 <= at < len(batch.parts)
        ):
            self._seen(field)
            return batch.parts[at]
        if batch.objects and (part := batch.objects.part(field)) is not None:
            self._seen(field)
            return part
        records = batch.records()
        kinds = set(map(type, records))
        if kinds <= _DICTS and records is not self._checked:
            self._checked = records
            if not self._keys_seen.issuperset(chain.from_iterable(records)):
                self._note_alike_names(records)
        try:
            if kinds <= _DICTS or (kinds == {tuple} and (at := position_of(field)) is not None):
                column = list(map(itemgetter(field if kinds <= _DICTS else at), records))
                self._seen(field)
                return column
        except LookupError:
            if kinds <= _DICTS and (column := self._sparse_column(records, field)):
                return column
        return list(map(partial(self._field, field), located(batch, self._context)))

    def _sparse_column(self, records: Sequence[Any], field: Any) -> list[Any]:
        """For dicts that do not all have the field. It is empty if they spell it in several ways."""
        if records is not self._sparse[0]:
            self._sparse = records, ColumnIndex.of(keys_of(records) or ())
        index = self._sparse[1]
        if type(field) is not str or (position := index.by_folded.get(folded(field), -1)) is None:
            return []
        if position < 0:
            self._absent(field, index.names)
            return [None] * len(records)
        if self._position(field, index.names) is None:
            return []
        self._seen(field)
        return list(map(dict.get, records, repeat(index.names[position])))

    def _getter(self, fields: Sequence[Field], as_tuple: bool) -> Callable[[Any], Any]:
        return picker(fields, as_tuple, self._field, self._unseen, self._keys_seen)

    def _field(self, field: Any, record: Any) -> Any:
        if isinstance(record, dict):
            if not self._keys_seen.issuperset(record):
                self._note_alike_names([record])
            if not dict.__contains__(record, field):
                if (position := self._position(field, names := tuple(record))) is None:
                    return self._absent(field, names)
                self._seen(field)
                return record[names[position]]
            value = record[field]
        else:
            try:
                if (position := position_of(field)) is None:
                    value = getattr(record, field)
                else:
                    value = (record if isinstance(record, (tuple, list)) else (record,))[position]
            except (AttributeError, IndexError):
                raise self._context.failure(self._step) from JobFailed(
                    f"The record {brief(record)} has no field {field!r}. "
                    "Name a dict's fields by column, and a tuple's by position from 0."
                )
        if self._unseen:
            self._seen(field)
        return value

    def _position(self, field: Any, names: tuple[Any, ...]) -> int | None:
        if names is not self._index.names:
            self._index = ColumnIndex.of(names)._replace(names=names)
        position = self._index.find(field)
        if position is None:
            return self._index.find(str(field)) if type(field) is int else None
        if names[position] != field:
            if (self._step, field) in self._context.exact_names:
                return None
            self._context.result.taken_for.add((self._step, field, names[position]))
        return position

    def _note_alike_names(self, records: Sequence[Collection[Any]]) -> None:
        """Notes where a record has a field and also another spelling of it, which makes those two columns."""
        for key in set(chain.from_iterable(records)) - self._keys_seen:
            names = [name for name in self._names.get(folded(key), ()) if name != key]
            for name in names:
                if any({name, key}.issubset(record) for record in records):
                    self._context.result.side_by_side.add((self._step, name, key))
            if not names and len(self._keys_seen) < MOST_COLUMNS:
                self._keys_seen.add(key)

    def _seen(self, field: str | int) -> None:
        if field in self._unseen:
            self._unseen.discard(field)
            self._context.result.fields[self._step, field] = None

    def _absent(self, field: str | int, names: tuple[Any, ...]) -> None:
        if field in self._unseen:
            self._context.result.fields.setdefault((self._step, field), tuple(map(str, names[:100])))


def _column_of(batch: Batch) -> Column:
    return batch.parts[0] if isinstance(batch, Rows) else batch


def _has_flat_rows(batch: Batch) -> bool:
    """Whether it is a table whose records can change only in ways that `row_changes` counts."""
    return isinstance(batch, Columns) and batch.kind is Row and all(map(is_flat, batch.parts))
