"""One key's values as a reducer gets them: a read-only sequence, on disk if it must be, sorted if asked."""

import pickle
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, compress
from typing import Any

from minimr.data import kernels
from minimr.data.batch import Named, Origin, Tuples, named_key
from minimr.data.blobs import Blob, dumps
from minimr.data.column import Column, arrow_kernels, compacted, concat, has_arrays, take, values_of
from minimr.data.copying import ATOMS, detach
from minimr.data.fields import as_key, comparable
from minimr.data.typed import typed_keys
from minimr.errors import JobFailed, brief
from minimr.keys import Key, compare_natively, sort_order
from minimr.ops.value_key import ValueKey
from minimr.record import BadRecordNote
from minimr.shuffle.groups import Groups
from minimr.shuffle.map_output import ExternalSorter
from minimr.shuffle.reader import KeyRange, Segment, SpilledGroup, windows
from minimr.shuffle.slices import open_key_range
from minimr.task.calling import Calling, error_note, may_skip
from minimr.task.context import TaskContext
from minimr.task.failures import StepError
from minimr.task.meter import Meter
from minimr.util.tags import tagged

KeysOf = Callable[[Column], Column]  # Gives the sort key of each value.

_LOADED_SEGMENTS = 3
_MANY_VALUES = 200  # Of one key, so that Arrow sorts them faster than Python.
_ONLY_IN_A_LIST = next(map(sys.getrefcount, [object()]))  # The references to a value that nobody else holds.


class FailedKey:
    """Stands for the values of a key on which the combiner has failed, so that the reducer skips the key."""

    def __init__(self, note: BadRecordNote) -> None:
        self.note = note


def failed_among(values: Sequence[Any]) -> FailedKey | None:
    return next((value for value in values if type(value) is FailedKey), None)


class Combine(Calling):
    """A combiner sees only some of a key's values, so it cannot skip the key. It leaves a `FailedKey` instead."""

    name = "combine"
    gives_result = by_key = True

    def caller(self, context: TaskContext) -> Callable[[Any], Any]:
        def state(group: tuple[Key, Sequence[Any]]) -> Any:
            if context.is_guarded and (failed := failed_among(group[1])):
                return failed
            combined = self.function(*group)
            if hasattr(combined, "gi_frame"):
                raise JobFailed("The combine function must `return` one value, not a generator.")
            return detach(combined)[0]

        return state

    def item(self, record: Any, origin: Origin | None) -> Named:
        return named_key(record)

    def failed(self, record: Any, error: Exception, context: TaskContext) -> Iterable[Any]:
        if not may_skip(error, context):
            raise StepError(
                f"while combining the key {brief(record[0])}\n  in the step {self.step!r}"
            ) from error
        return [FailedKey({**error_note(self.step, record[0], error, context), "file": "", "line": None})]


@tagged("shuffle")
class LoadValues(Calling):
    """Readies each `(key, values)` for a reducer. `sort_values` is their key, or whether to sort."""

    name = "sort_values"
    gives_result = by_key = True
    may_share = False

    def __init__(self, sort_values: ValueKey | bool, were_combined: bool = False) -> None:
        self.sort_values = sort_values
        self.functions = sort_values.key.functions if isinstance(sort_values, ValueKey) else ()
        self.threads = None
        self.were_combined = were_combined

    def caller(self, context: TaskContext) -> Callable[[Any], Any]:
        by = self.sort_values
        order = by.reader(self.step, context) if isinstance(by, ValueKey) else by
        # One value needs no order, but may be the only one that has the column.
        fewest = 2 if self.functions else 1

        def loaded(group: tuple[Key, Any]) -> tuple[Key, Sequence[Any]]:
            key, values = group
            if type(values) is SpilledGroup:
                return key, from_segments(values.sides[0], order, context)
            # Values that are their own sort keys have been sorted already, those of many keys at once.
            return (
                (key, in_memory(values, order, context.uses_arrow))
                if callable(order) and len(values) >= fewest
                else group
            )

        return loaded

    def meter(self, context: TaskContext) -> Meter:
        """Its calls are mostly the engine's sorting, so `ValueKey` times the functions."""
        return context.meter(self.step, self.name, ())

    def results(self, records: Iterable[Any], context: TaskContext) -> Iterator[Any]:
        # A key that is on disk comes in a batch of its own, and only a `ValueKey` has work to do on the others.
        is_ready = (
            not isinstance(self.sort_values, ValueKey) and (at := context.origin) and at.source.size > 1
        )
        groups = iter(records) if is_ready else super().results(records, context)
        return _without_failed(groups, context) if self.were_combined and context.is_guarded else groups


def _without_failed(groups: Iterable[tuple[Key, Sequence[Any]]], context: TaskContext) -> Iterator[Any]:
    for group in groups:
        if failed := failed_among(group[1]):
            context.bad_records.skip_error(failed.note)
        else:
            yield group


@tagged("shuffle")
class DiskValues(Sequence[Any]):
    """Holds a few segments in memory at a time, and yet behaves like the tuple that a smaller key gets.

    A reducer may change its values in place. So a segment that has changed is written out again when it
    leaves memory, and a value that the reducer still holds keeps its place in the sequence.
    """

    def __init__(self, segments: Sequence[Segment], context: TaskContext) -> None:
        self._segments = list(segments)
        self._context = context
        self._starts = [0, *accumulate(segment.rows for segment in segments)]
        # By segment: its values, with their pickle as it was when they were loaded, if they can change.
        self._loaded: dict[int, tuple[list[Any], bytes | None]] = {}
        self._still_held: dict[int, dict[int, Any]] = {}

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(map(self._iterate, range(len(self._segments))))

    def _iterate(self, number: int) -> Iterable[Any]:
        values, original = self._load(number)
        if original is None:
            return values
        return (self._load(number)[0][position] for position in range(len(values)))

    def __getitem__(self, index: Any) -> Any:
        position = range(len(self))[index]
        if isinstance(position, range):
            return tuple(map(self.__getitem__, position))
        number = bisect_right(self._starts, position) - 1
        return self._load(number)[0][position - self._starts[number]]

    def _load(self, number: int) -> tuple[list[Any], bytes | None]:
        if number not in self._loaded:
            if len(self._loaded) == _LOADED_SEGMENTS:
                self._unload(next(iter(self._loaded)))
            values = list(values_of(self._segments[number].load().values))
            original = None if _are_immutable(values) else dumps(values)
            for position, value in self._still_held.pop(number, {}).items():
                values[position] = value
            self._loaded[number] = values, original
        return self._loaded[number]

    def _unload(self, number: int) -> None:
        values, original = self._loaded.pop(number)
        if original is None:
            return
        if (data := dumps(values)) != original:
            load = partial(_load, self._context, self._context.private_file.append(data))
            self._segments[number] = self._segments[number]._replace(load=load)
        held = map(_ONLY_IN_A_LIST.__lt__, map(sys.getrefcount, values))
        self._still_held[number] = dict(compress(enumerate(values), list(held)))

    # In comparisons, messages and output it is the tuple that a smaller key's values would be.
    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, (tuple, DiskValues)) and len(self) == len(other) and tuple(self) == tuple(other)
        )

    def __repr__(self) -> str:
        return f"<{len(self)} values on disk>"

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (list(self),)


def _are_immutable(values: Sequence[Any]) -> bool:
    kinds = set(map(type, values))
    return kinds <= ATOMS or (kinds == {tuple} and ATOMS.issuperset(map(type, chain.from_iterable(values))))


def _sort_keys(values: Column, order: KeysOf | bool, arrow: bool) -> Column:
    keys = order(values) if callable(order) else values
    return typed_keys(comparable(keys), arrow)


def _sorted(values: Column, order: KeysOf | bool, arrow: bool) -> Column:
    return take(values, kernels.group(_sort_keys(values, order, arrow))[0])


def in_memory(values: Sequence[Any], order: KeysOf, arrow: bool) -> tuple[Any, ...]:
    if arrow and len(values) > _MANY_VALUES:
        return tuple(_sorted(values, order, arrow))
    keys = values_of(order(values))
    return tuple(take(values, sort_order(keys if compare_natively(keys) else list(map(as_key, keys)))))


def with_sorted_values(groups: Groups, arrow: bool) -> Groups:
    """Sorts the values of all keys at once, by the values themselves."""
    if groups.are_single:
        return groups
    numbers = groups.group_numbers()
    keys = Tuples(
        [arrow_kernels().integers(numbers) if arrow else numbers, _sort_keys(groups.values, True, arrow)],
        groups.rows,
    )
    return groups._replace(values=take(groups.values, kernels.group(keys)[0]))


def from_segments(segments: Sequence[Segment], order: KeysOf | bool, context: TaskContext) -> Sequence[Any]:
    if sum(segment.rows * segment.row_memory for segment in segments) > context.budget.data / 4:
        return DiskValues(_sorted_on_disk(segments, order, context) if order else segments, context)
    values = concat([segment.load().values for segment in segments])
    if order:
        values = _sorted(values, order, has_arrays(values))
    return tuple(values_of(values))


def _sorted_on_disk(segments: Sequence[Segment], order: KeysOf | bool, context: TaskContext) -> list[Segment]:
    file = context.private_file
    sorter = ExternalSorter(context, None, file)
    for segment in segments:
        values = segment.load().values
        sorter.add(_sort_keys(values, order, context.uses_arrow), values)
    sorter.flush()
    before = file.size
    ordered = [
        Segment(groups.rows, 0, partial(_load, context, file.append(dumps(compacted(groups.values)))))
        for window in windows(KeyRange([sorter.runs]), context.reader, context.budget)
        for groups in open_key_range(window, context).sorted_groups()
    ]
    context.note_spill(file.size - before)
    return ordered


def _load(context: TaskContext, blob: Blob) -> Groups:
    values = pickle.loads(context.private_file.read(blob))
    return Groups([None], [0, len(values)], values)
