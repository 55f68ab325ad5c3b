"""Reading keys and values out of records.

A field is a column's name, a position in a tuple, an attribute's name, or a function of the record. A dict that
lacks a column has None there, as JSON objects often do. The planner fails a job in which every record lacked it.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import chain, repeat
from operator import itemgetter
from typing import Any

from minimr.data.batch import Batch, Columns, Tuples
from minimr.data.column import Column
from minimr.data.columns import MOST_COLUMNS, ColumnIndex, Row, folded, items_by_position, keys_of
from minimr.data.copying import ATOMS, detach
from minimr.data.fields import Field, KeyFields, position_of
from minimr.data.shapes import copied_pairs
from minimr.errors import JobFailed, brief
from minimr.task.calling import Calling
from minimr.task.context import TaskContext
from minimr.task.stream import RecordStream, Stream, located

_DICTS = {dict, Row}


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

    def columns(self, stream: Stream, with_records: bool = False) -> Iterator[tuple[list[Column], Batch]]:
        """Batch by batch, a column for each field. The batch holds the records only `with_records`."""
        whole = with_records or None in self._fields
        if not any(map(callable, self._fields)) and (whole or not stream.borrowed):
            for batch in stream.batches():
                yield [self._column(batch, field) for field in self._fields], batch
        elif whole:
            yield from self._beside_records(stream)
        else:
            # Copying the few fields costs less than copying the records.
            get = self._getter(self._fields, True)
            if any(map(callable, self._fields)):
                tuples = self._calling(get, stream, False)
            else:
                tuples = RecordStream([map(get, stream.records())], self._context)
            for batch in tuples.batches():
                yield list(items_by_position(records := batch.records()) or zip(*records)), batch

    def pairs(self, stream: Stream, key: KeyFields, value: KeyFields) -> Iterator[tuple[Column, Column]]:
        """Batch by batch, the keys and the values. Its fields are theirs."""
        if key.functions or value.functions:
            key_of, value_of = self._getter(*key), self._getter(*value)
            pairs = self._calling(lambda record: (key_of(record), value_of(record)), stream, False)
            return copied_pairs(pairs.records(), self._context.budget.batch)
        found, width = self.columns(stream), len(key.fields)
        return (
            (key.combine(own[:width], batch.size), value.combine(own[width:], batch.size))
            for own, batch in found
        )

    def _calling(self, function: Callable[[Any], Any], stream: Stream, passes_records: bool) -> Stream:
        calling = Calling(function).in_step(self._step)
        calling.functions = list(filter(callable, self._fields))
        calling.passes_records, calling.gives_result = passes_records, not passes_records
        return calling.apply(stream, self._context)

    def _beside_records(self, stream: Stream) -> Iterator[tuple[list[Column], Batch]]:
        functions = {at: field for at, field in enumerate(self._fields) if callable(field)}
        call = self._getter(list(functions.values()), len(functions) > 1)
        results: list[Any] = []  # For each record of the next batch.

        def note_result(record: Any) -> bool:
            results.append(result if type(result := call(record)) in ATOMS else detach(result)[0])
            return True

        for batch in self._calling(note_result, stream, True).batches():
            made = dict(zip(functions, zip(*results) if len(functions) > 1 else [results.copy()]))
            results.clear()
            yield [made.get(at) or self._column(batch, field) for at, field in enumerate(self._fields)], batch

    def row(self, record: Any) -> Row:
        return Row(zip(self._fields, self._all_fields(record)))  # type: ignore[arg-type]

    def rows(self, batch: Batch) -> Iterator[Row]:
        """`row` of each record. A table's are made of its columns."""
        return self.table(batch).each() if isinstance(batch, Columns) else map(self.row, batch.each())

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
        """What gives a record's one field, or a tuple of several."""
        if not as_tuple and (not fields or fields[0] is None or callable(fields[0])):
            return (lambda record: 0) if not fields else fields[0] or (lambda record: record)  # type: ignore[return-value]
        if as_tuple and (len(fields) < 2 or not all(isinstance(field, (str, int)) for field in fields)):
            getters = [self._getter([field], False) for field in fields]
            if len(getters) == 1:
                return lambda record: (getters[0](record),)
            return lambda record: tuple([get(record) for get in getters])
        unseen, are_seen, at_once = self._unseen, self._keys_seen.issuperset, itemgetter(*fields)

        def get(record: Any) -> Any:
            if type(record) in _DICTS and not unseen and are_seen(record):  # The commonest case of `_field`.
                try:
                    return at_once(record)
                except KeyError:
                    pass
            found = [self._field(field, record) for field in fields]
            return tuple(found) if as_tuple else found[0]

        return get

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
