"""The map side of a shuffle: output is held in memory, sorted by key, and written as runs.

When its share of the memory budget is used up, a buffer spills: it writes what it has as a run and starts anew.
"""

from collections.abc import Sequence
from heapq import nlargest
from operator import itemgetter
from typing import Any, TypeVar

from minimr.data import kernels
from minimr.data.blobs import BlobWriter
from minimr.data.column import Column, concat, take, values_of
from minimr.data.copying import detach
from minimr.data.typed import memory_of, typed, typed_keys
from minimr.keys import Key, Rank, rank
from minimr.shuffle.aggregate import Aggregate
from minimr.shuffle.groups import Groups
from minimr.shuffle.runs import Routing, RunWriter, SortedRun
from minimr.task.context import TaskContext
from minimr.util.tags import tagged

Entry = TypeVar("Entry", bound=tuple[Any, ...])

# A task reports this many of its heaviest keys, and any more that hold this share of its records.
_HEAVY_KEYS, _HEAVY_SHARE = 24, 0.01
_MOST_KEYS = 100
_LIGHT_KEY = 4000  # It has at most one in so many of a run's records.
_LONGEST_KEY = 2_000
_SAMPLED_KEYS = 32
_SORT_SPACE = 130  # For each row.
# A run that fits the processor's caches sorts much faster. Arrow's arrays are smaller than Python's objects.
_PYTHON_RUN, _ARROW_RUN = 32_000, 256_000
_RUNS_OF_A_SIZE = 16  # Then the size doubles, since every reducer must visit every run.
_ROWS_WORTH_ARROW = 100_000  # A small input can make so many, which repay importing it.


@tagged("shuffle", sink=True)
class ExternalSorter:
    """Sorts values that each come with their key into runs, and tells the master enough about the keys to plan.

    With `top`, it keeps only so many of the first values.

    >>> from minimr.task.budget import Budget
    >>> from minimr.task.context import TaskContext
    >>> with TaskContext.for_example(Budget.of(2000)) as context:
    ...     sorter = ExternalSorter(context, None, context.file)
    ...     sorter.add(["b", "a"], [1, 2])
    ...     sorter.add(["a"], [3])
    ...     sorter.close()
    >>> [run.rows for run in sorter.runs], context.result.bytes_spilled > 0
    ([2, 1], True)
    """

    def __init__(
        self, context: TaskContext, routing: Routing | None, file: BlobWriter, top: int | None = None
    ) -> None:
        self.runs: list[SortedRun] = []
        self.last_of_top: Column | None = None  # Its one key, once there are so many.
        self._context = context
        self._file = file
        self._routing = routing
        self._top = top
        # Keys and values are held in the columns in which they were added.
        self._keys: list[Column] = []
        self._values: list[Column] = []
        self._rows = self._memory = self._added = self._records = 0
        self._heavy: dict[Rank, tuple[Key, int]] = {}
        self._key_sample: list[tuple[Key, float]] = []

    def add(self, keys: Column, values: Column) -> None:
        if not len(keys):
            return
        context = self._context
        self._added += len(keys)
        if self._added > _ROWS_WORTH_ARROW and context.env.options.kernels == "auto":
            context.uses_arrow = True
        self._hold(typed_keys(keys, context.uses_arrow), typed(values, context.uses_arrow))
        if self._top is not None and self._rows > 2 * self._top:
            self._keep_top(self._top)
        is_full = self._memory + _SORT_SPACE * self._rows > context.budget.buffer
        if is_full or (self._top is None and self._rows >= self._run_rows()):
            self._make_room(is_full)

    def _run_rows(self) -> int:
        # On a cluster, each run costs every reducer two fetches, which outweighs what the caches save.
        is_large = self._context.uses_arrow or self._context.reader.may_fetch
        return (_ARROW_RUN if is_large else _PYTHON_RUN) << len(self.runs) // _RUNS_OF_A_SIZE

    def _hold(self, keys: Column, values: Column) -> None:
        self._keys.append(keys)
        self._values.append(values)
        self._rows += len(keys)
        self._memory += memory_of(keys) + memory_of(values)

    def _release(self) -> tuple[Column, Column]:
        held = concat(self._keys), concat(self._values)
        self._keys, self._values, self._rows, self._memory = [], [], 0, 0
        return held

    def _keep_top(self, top: int) -> None:
        keys, values = self._release()
        if len(first := kernels.group(keys)[0][:top]):
            self._hold(take(keys, first), take(values, first))
            self.last_of_top = take(keys, first[-1:])

    def _make_room(self, is_full: bool) -> None:
        before = self._file.size
        with self._context.phase("spill" if is_full else "sort"):
            self.flush()
        if is_full:
            self._context.note_spill(self._file.size - before)

    def flush(self) -> None:
        """Writes what is in memory as one run."""
        if self._top is not None and self._rows > self._top:
            self._keep_top(self._top)
        if self._rows:
            memory = self._memory
            self._write(Groups.of(*self._release()), memory)

    def _write(self, groups: Groups, memory: int) -> None:
        self._note_heavy(groups)
        writer = RunWriter(self._file, self._context.budget.chunk, memory / groups.rows)
        writer.add_routed(groups, self._routing)
        self._key_sample = _thinned(self._key_sample + _affordable(writer.key_sample()))
        self.runs.append(writer.finish())

    def _note_heavy(self, groups: Groups) -> None:
        counts: Sequence[int] = groups.records()
        total = (
            groups.rows
            if groups.weights is None
            else kernels.totals(counts, [0, len(counts)], groups.suited_kernels)[0]
        )
        self._records += total
        # A key with few of the records says nothing, unless there are hardly any.
        least = max(total // _LIGHT_KEY, 1) if total > _MOST_KEYS else 0
        if total - len(counts) < least:
            return
        heavy = nlargest(_MOST_KEYS, groups.with_over(counts, least), key=counts.__getitem__)
        for key, count in _affordable(
            list(zip(values_of(take(groups.keys, heavy)), map(counts.__getitem__, heavy)))
        ):
            self._heavy[rank(key)] = key, count + self._heavy.get(rank(key), (key, 0))[1]
        self._heavy = {
            rank(own[0]): own for own in nlargest(2 * _MOST_KEYS, self._heavy.values(), key=itemgetter(1))
        }

    def close(self) -> None:
        """Writes what is left, and adds the runs to the task's output."""
        self._context.cursor = None
        self._context.enter("sort")
        self.flush()
        result, least = self._context.result, _HEAVY_SHARE * self._records
        result.runs += self.runs
        result.key_sample += self._key_sample
        result.heavy += [
            own for place, own in enumerate(self._heavy.values()) if place < _HEAVY_KEYS or own[1] >= least
        ]


def _affordable(entries: list[Entry]) -> list[Entry]:
    """Those whose keys are short enough for the master to hold some for every task."""
    return [entry for entry in entries if detach(entry[0])[1] <= _LONGEST_KEY]


def _thinned(key_sample: list[tuple[Key, float]]) -> list[tuple[Key, float]]:
    """However many runs a task wrote, the master gets only a few of their keys."""
    key_sample.sort(key=lambda sample: rank(sample[0]))
    step = 1 + len(key_sample) // _SAMPLED_KEYS
    groups = [key_sample[start : start + step] for start in range(0, len(key_sample), step)]
    return [(group[-1][0], sum(rows for _, rows in group)) for group in groups]


@tagged("shuffle", sink=True)
class CombiningSorter(ExternalSorter):
    """Folds each key's values into one state before it writes them, and so often need write just one run."""

    def __init__(self, context: TaskContext, routing: Routing | None, aggregate: Aggregate) -> None:
        super().__init__(context, routing, context.file)
        self._aggregate = aggregate.in_task(context)
        self._folded: list[Groups] = []  # In input order, each with one state for each key.
        self._folded_memory = 0  # Counts towards `_memory`.

    def _run_rows(self) -> int:
        return 4 * super()._run_rows()  # The more values are folded at once, the fewer states there are.

    def add_states(self, keys: Column, states: Column, records: Sequence[int]) -> None:
        """Of distinct keys, with the records that each state stands for. No values may have been added before."""
        arrow = self._context.uses_arrow
        self._keep(Groups.of(typed_keys(keys, arrow), typed(states, arrow), records))
        if self._memory > self._context.budget.buffer // 2:
            self._make_room(True)

    def _keep(self, groups: Groups) -> None:
        self._folded.append(groups)
        self._folded_memory += memory_of(groups.keys) + memory_of(groups.values) + _SORT_SPACE * groups.rows
        self._memory = self._folded_memory

    def _fold(self) -> None:
        if self._rows:
            groups = Groups.of(*self._release())
            self._keep(
                groups.with_one_each(typed(self._aggregate.fold_groups(groups), self._context.uses_arrow))
            )

    def _merge(self) -> None:
        if len(self._folded) > 1:
            groups, self._folded, self._folded_memory = Groups.merged(self._folded), [], 0
            self._keep(
                groups.with_one_each(typed(self._aggregate.merge_groups(groups), self._context.uses_arrow))
            )

    def _is_crowded(self, share: int) -> bool:
        rows = sum(groups.rows for groups in self._folded)
        return rows > self._run_rows() // share or self._memory > self._context.budget.buffer // share

    def _make_room(self, is_full: bool) -> None:
        """States are merged only when they fill half of the room, and written if that leaves over a quarter."""
        with self._context.phase("combine"):
            self._fold()
            if not self._is_crowded(2):
                return
            self._merge()
        if self._is_crowded(4):
            super()._make_room(is_full)

    def flush(self) -> None:
        self._fold()
        self._merge()
        if self._folded:
            groups = self._folded.pop()
            self._write(groups, self._memory - _SORT_SPACE * groups.rows)
            self._memory = self._folded_memory = 0


def sorter_for(context: TaskContext, routing: Routing | None, aggregate: Aggregate | None) -> ExternalSorter:
    return (
        CombiningSorter(context, routing, aggregate)
        if aggregate
        else ExternalSorter(context, routing, context.file)
    )
