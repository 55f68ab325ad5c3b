"""Rows grouped by key and stored by column, so that most work on them is one call into C."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, chain, repeat
from operator import itemgetter
from typing import Any, NamedTuple

from minimr.keys import Key, sort_order

Column = Sequence[Any]


def gather(columns: Sequence[Column], positions: Sequence[int]) -> list[Column]:
    """The rows at `positions`."""
    if len(positions) < 2:
        return [[column[position] for position in positions] for column in columns]
    return list(map(itemgetter(*positions), columns))


class Table(NamedTuple):
    """Distinct ascending keys; `counts[i]` consecutive rows of the columns belong to `keys[i]`."""

    keys: list[Key]
    counts: list[int]
    columns: list[Column]

    @classmethod
    def from_rows(cls, keys: Sequence[Key], columns: Sequence[Column]) -> "Table":
        """Sorts rows that each come with their key. Rows of one key keep their order."""
        ordered, *columns = gather([keys, *columns], sort_order(keys))
        counts = Counter(ordered)
        return cls(list(counts), list(counts.values()), columns)

    def row_keys(self) -> Iterable[Key]:
        if sum(self.counts) == len(self.keys):
            return self.keys
        return chain.from_iterable(map(repeat, self.keys, self.counts))

    def between(self, start: int, stop: int) -> "Table":
        """The keys at positions from `start` up to `stop`."""
        if start == 0 and stop == len(self.keys):
            return self
        counts = self.counts[start:stop]
        first = sum(self.counts[:start])
        last = first + sum(counts)
        return Table(self.keys[start:stop], counts, [column[first:last] for column in self.columns])

    def partitions(self, reducer_for: Callable[[Key], int]) -> Iterable[tuple[int, "Table"]]:
        members: defaultdict[int, list[int]] = defaultdict(list)
        for position, key in enumerate(self.keys):
            members[reducer_for(key)].append(position)
        bounds = [0, *accumulate(self.counts)]
        ends = bounds[1:]
        for reducer, positions in sorted(members.items()):
            keys, counts, starts, stops = gather([self.keys, self.counts, bounds, ends], positions)
            one_row_each = bounds[-1] == len(self.keys)
            rows = starts if one_row_each else list(chain.from_iterable(map(range, starts, stops)))
            yield reducer, Table(list(keys), list(counts), gather(self.columns, rows))


def concatenate(tables: Iterable[Table], width: int) -> tuple[list[Key], list[list[Any]]]:
    """Each row's key, and the columns, of all tables in turn."""
    keys: list[Key] = []
    columns: list[list[Any]] = [[] for _ in range(width)]
    for table in tables:
        keys += table.row_keys()
        for column, more in zip(columns, table.columns):
            column += more
    return keys, columns


def values_by_key(tables: Iterable[Table]) -> dict[Key, list[Any]]:
    """Merges tables of one column. A key's values keep the order of the tables."""
    groups: defaultdict[Key, list[Any]] = defaultdict(list)
    for keys, counts, (values,) in tables:
        lists = map(groups.__getitem__, keys)
        if len(values) == len(keys):
            deque(map(list.append, lists, values), 0)
        else:
            bounds = [0, *accumulate(counts)]
            deque(map(list.extend, lists, map(values.__getitem__, map(slice, bounds, bounds[1:]))), 0)
    return groups
