"""Map output on its way into runs: grouped or sorted in memory, and spilled when the budget is used up."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import nlargest
from itertools import accumulate, chain, compress, islice, repeat, takewhile
from operator import length_hint
from typing import Any, NamedTuple

from minimr.errors import JobFailed, brief
from minimr.keys import PLAIN_TYPES, Key, NanKeys, rank, sorted_keys
from minimr.plugins import Plan
from minimr.shuffle.blobs import BlobWriter
from minimr.shuffle.runs import Run, RunWriter
from minimr.shuffle.table import Column, Table
from minimr.tasks.aggregates import Aggregate
from minimr.tasks.context import TaskContext
from minimr.tasks.values import FIXED_SIZE, FIXED_SIZE_TYPES, column_memory, detach

HEAVY_KEYS = 24
_NEW_KEY = 190  # A dict slot and a list, beside the key itself.
_SORT_SPACE = 100  # For each row of a `RowBuffer`.
_FIRST_SHRINK = 64_000_000


class Routing(NamedTuple):
    """A plan that is asked key by key."""

    plan: Plan
    reducers: int

    def reducer_for(self) -> Callable[[Key], int]:
        ask, valid = self.plan.reducer_for, range(self.reducers)

        def checked(key: Key) -> int:
            reducer = ask(key)
            if reducer not in valid:
                raise JobFailed(
                    f"The partitioner sends the key {brief(key)} to reducer {brief(reducer)}, "
                    f"but the reducers are numbered 0 to {self.reducers - 1}."
                )
            return int(reducer)

        return checked


class Buffer:
    def __init__(self, context: TaskContext, routing: Routing | None, file: BlobWriter) -> None:
        self.runs: list[Run] = []
        self.nans = NanKeys()
        self._context = context
        self._file = file
        self._reducer_for = routing.reducer_for() if routing else None
        self._memory = 0
        self._heavy: dict[Key, int] = {}
        self._fence: list[tuple[Key, float]] = []

    def _note_heavy(self, keys: Sequence[Key], counts: Sequence[int]) -> None:
        for position in nlargest(HEAVY_KEYS, range(len(keys)), key=counts.__getitem__):
            self._heavy[keys[position]] = self._heavy.get(keys[position], 0) + counts[position]
        self._heavy = dict(nlargest(4 * HEAVY_KEYS, self._heavy.items(), key=lambda item: item[1]))

    def _write(self, table: Table, memory: float) -> None:
        writer = RunWriter(self._file, self._context.budget.chunk, memory / sum(table.counts))
        writer.add_routed(table, self._reducer_for)
        self._fence += writer.fence()
        self.runs.append(writer.finish(bool(self.nans.seen)))
        self._memory = 0

    def _spill(self) -> None:
        before = self._file.size
        with self._context.interlude("spill"):
            self.flush()
        self._context.note_spill(self._file.size - before)

    def flush(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """Writes what is left, and reports the runs as the task's output."""
        self._context.subject = str
        self._context.enter("sort")
        self.flush()
        outcome = self._context.outcome
        outcome.runs, outcome.fence = self.runs, self._fence
        outcome.heavy = nlargest(HEAVY_KEYS, self._heavy.items(), key=lambda item: item[1])


class RowBuffer(Buffer):
    """Takes rows by the column, each row with its key."""

    def __init__(self, context: TaskContext, routing: Routing | None, file: BlobWriter, width: int) -> None:
        super().__init__(context, routing, file)
        self._keys: list[Key] = []
        self._columns: list[list[Any]] = [[] for _ in range(width)]

    def add(self, keys: Sequence[Key], columns: Sequence[Column]) -> None:
        self._keys += keys
        for column, more in zip(self._columns, columns):
            column += more
        self._memory += sum(map(column_memory, [keys, *columns])) + _SORT_SPACE * len(keys)
        if self._memory > self._context.budget.buffer:
            self._spill()

    def flush(self) -> None:
        if self._keys:
            memory = self._memory - _SORT_SPACE * len(self._keys) // 2
            table = Table.from_rows(self._keys, self._columns)
            self._keys, self._columns = [], [[] for _ in self._columns]
            self._note_heavy(table.keys, table.counts)
            self._write(table, memory)


class PairBuffer(Buffer):
    """Takes `(key, value)` pairs. Before it spills, it tries to combine them or to keep only the `top`."""

    def __init__(
        self, context: TaskContext, routing: Routing | None, aggregate: Aggregate | None, top: int | None
    ) -> None:
        super().__init__(context, routing, context.file)
        self.pairs = 0
        self._aggregate = aggregate
        self._top = top
        self._groups: dict[Key, list[Any]] = {}
        self._folded = 0  # The first value of this many groups is a state.
        self._stride = max(1, min(8192, context.budget.buffer // (8 * FIXED_SIZE)))
        self._limit = self._next_limit()

    def _next_limit(self) -> int:
        if self._aggregate is None and self._top is None:
            return self._context.budget.buffer
        return min(self._context.budget.buffer, max(_FIRST_SHRINK, 4 * self._memory))

    def feed(self, pairs: Iterator[Any]) -> None:
        # `ticks` counts the pairs in C, which keeps a counter out of the loop in `_take`.
        ticks = repeat(True, 1 << 62)
        counted = compress(pairs, ticks)
        taken = self._stride
        while taken == self._stride:
            before = length_hint(ticks)
            self._take(islice(counted, self._stride))
            taken = before - length_hint(ticks)
            self.pairs += taken
            self._memory += taken * FIXED_SIZE
            if self._memory > self._limit:
                self._make_room()

    def _take(self, pairs: Iterable[Any]) -> None:
        """The engine's hottest loop. Only a value or new key of varying size leaves its shortest path."""
        groups = self._groups
        find = groups.get
        fixed_size: type = int
        room = self._limit - self._memory
        for pair in pairs:
            if type(pair) is not tuple and not isinstance(pair, (tuple, list)):
                raise _not_a_pair(pair)
            try:
                key, value = pair
            except ValueError:
                raise _not_a_pair(pair) from None
            if type(value) is not fixed_size:
                if room < 0:
                    room = self._settle(room)
                if type(value) is str:
                    room -= value.__sizeof__()
                elif type(value) in FIXED_SIZE_TYPES:
                    fixed_size = type(value)
                else:
                    value, size = detach(value)
                    room -= size
            try:
                values = find(key)
            except TypeError:
                rank(key)
                raise
            if values is not None:
                values.append(value)
                continue
            if room < 0:
                room = self._settle(room)
            if type(key) in PLAIN_TYPES:
                groups[key] = [value]
                room -= _NEW_KEY + key.__sizeof__()
            else:
                if type(key) is not tuple or not PLAIN_TYPES.issuperset(map(type, key)):
                    key = self.nans.unify(key)
                groups.setdefault(key, []).append(value)
                room -= _NEW_KEY + detach(key)[1]
        self._memory = self._limit - room

    def _settle(self, room: int) -> int:
        self._memory = self._limit - room
        self._make_room()
        return self._limit - self._memory

    def _make_room(self) -> None:
        if self._aggregate or self._top is not None:
            with self._context.interlude("combine"):
                self._shrink()
        if self._memory > self._context.budget.buffer // 2:
            self._spill()
        self._limit = self._next_limit()

    def _shrink(self) -> None:
        if self._top is not None:
            self._keep_top(self._top)
        else:
            self._fold()
        values = list(chain.from_iterable(self._groups.values()))
        self._memory = (
            column_memory(list(self._groups)) + _NEW_KEY * len(self._groups) + column_memory(values)
        )

    def _keep_top(self, top: int) -> None:
        keys = sorted_keys(self._groups)
        groups = list(map(self._groups.__getitem__, keys))
        starts = takewhile(top.__gt__, accumulate(map(len, groups), initial=0))
        self._groups.clear()
        self._groups.update((key, values[: top - start]) for key, values, start in zip(keys, groups, starts))

    def _fold(self) -> None:
        aggregate = self._aggregate
        assert aggregate is not None
        self._context.subject = lambda: f"while combining the key {brief(aggregate.current_key)}"
        keys, groups = list(self._groups), list(self._groups.values())
        grown = [position for position in range(self._folded) if len(groups[position]) > 1]
        earlier = [groups[position].pop(0) for position in grown]
        if self._folded:
            keys = [keys[position] for position in grown] + keys[self._folded :]
            groups = [groups[position] for position in grown] + groups[self._folded :]
        self._note_heavy(keys, list(map(len, groups)))
        states = aggregate.fold(keys, groups)
        states[: len(grown)] = aggregate.merge(keys[: len(grown)], list(zip(earlier, states)))
        for values, state in zip(groups, states):
            values[:] = (state,)
        self._folded = len(self._groups)
        self._context.subject = str

    def flush(self) -> None:
        if not self._groups:
            return
        if self._aggregate or self._top is not None:
            self._shrink()
        keys = sorted_keys(self._groups)
        groups = list(map(self._groups.__getitem__, keys))
        table = Table(keys, list(map(len, groups)), [list(chain.from_iterable(groups))])
        del groups
        self._groups.clear()
        self._folded = 0
        if not self._aggregate:
            self._note_heavy(keys, table.counts)
        if keys:
            self._write(table, self._memory)


def _not_a_pair(value: Any) -> JobFailed:
    return JobFailed(
        f"A step with `reduce` needs (key, value) pairs, and got {brief(value)}. "
        "Let the map function `yield key, value`."
    )
