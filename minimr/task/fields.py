"""Reading keys and values out of records.

A field is a column's name, a position in a tuple, an attribute's name, or a function of the record. A dict that
lacks a column has None there, as JSON objects often do. The planner fails a job in which every record lacked it.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice, repeat, tee
from operator import itemgetter
from typing import Any

from minimr.data.batch import Batch, Columns, Rows, Tuples, as_batch, parts_of
from minimr.data.column import Column, Composite, concat, is_array
from minimr.data.columns import MOST_COLUMNS, ColumnIndex, Row, folded, keys_of, row_changes
from minimr.data.fields import Field, KeyFields, position_of
from minimr.data.shapes import copied_batches, copied_pairs, usable_key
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

    def columns(
        self, stream: Stream, with_records: bool = False, are_keys: bool = False
    ) -> Iterator[tuple[list[Column], Batch]]:
        """Batch by batch, a column for each field. The batch holds the records only `with_records`.

        If the functions' results `are_keys`, one that is no key is refused while the error can name its record.
        """
        functions = [field for field in self._fields if callable(field)]
        names = [field for field in self._fields if not callable(field)]
        # Where records must be copied, copying only the named fields costs less.
        picks = stream.borrowed and not (with_records or None in names)
        pick = self._getter(names, True)
        call = self._getter(functions, len(functions) > 1)
        found: Iterable[Sequence[Column]]
        if not functions:
            source = RecordStream([map(pick, stream.records())], self._context) if picks else stream
            found = (((), batch) for batch in source.batches())
        elif stream.borrowed or self._context.is_guarded:
            both = (lambda own: (call(own), pick(own))) if picks else lambda own: (call(own), own)
            pairs = self._calling(both).apply(stream, self._context)
            found = copied_pairs(pairs.records(), self._context.budget.batch, are_keys)
        else:
            found = self._beside_records(stream, self._calling(call), usable_key if are_keys else None)
        for results, rest in found:
            batch = as_batch(rest)
            made = iter(parts_of(results, 0) if len(functions) > 1 else [results])
            named = iter(parts_of(batch, 0)) if picks else (self._column(batch, name) for name in names)
            with self._context.at(None):
                yield [next(made if callable(field) else named) for field in self._fields], batch

    def pairs(self, stream: Stream, key: KeyFields, value: KeyFields) -> Iterator[tuple[Column, Column]]:
        """Batch by batch, the keys and the values. Its fields are theirs."""
        width = len(key.fields)
        for own, batch in self.columns(stream, are_keys=not value.functions):
            yield key.combine(own[:width], batch.size), value.combine(own[width:], batch.size)

    def _calling(self, function: Callable[[Any], Any]) -> Calling:
        calling = Calling(function).in_step(self._step)
        calling.functions, calling.gives_result = list(filter(callable, self._fields)), True
        return calling

    def _beside_records(
        self, stream: Stream, calling: Calling, checked: Callable[[Any], Any] | None
    ) -> Iterator[tuple[Column, Batch]]:
        """For records that need no copy. A table stays in its columns, unless a function changes its rows."""
        tables: list[Batch] = []

        def rows_of(batch: Batch) -> Iterable[Any]:
            tables[:] = [batch] if _has_flat_rows(batch) else []
            return batch.each()

        context = self._context
        for segment in stream.segments(rows_of):
            (given, held), changes = tee(segment), row_changes()
            if parts := list(copied_batches(calling.results(given, context), context.budget.batch, checked)):
                results = concat([part.parts[0] if isinstance(part, Rows) else part for part in parts])
                if tables and changes == row_changes():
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
        width = len(set(map(folded, fields)))

        def get(record: Any) -> Any:
            # This is the commonest case of `_field`: a dict with all fields, and no other spelling of one.
            if type(record) in _DICTS and not unseen and (len(record) == width or are_seen(record)):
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


def _has_flat_rows(batch: Batch) -> bool:
    """Whether it is a table whose records can change only in ways that `row_changes` counts."""
    is_flat = (
        not isinstance(part, Composite) and not (is_array(part) and part.type.num_fields)
        for part in batch.parts
    )
    return isinstance(batch, Columns) and batch.kind is Row and all(is_flat)
