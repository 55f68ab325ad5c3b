"""Which rows of a join's two sides go together."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress, filterfalse, islice, repeat
from operator import is_not, mul, not_
from typing import NamedTuple

from minimr.keys import Key, sort_order
from minimr.shuffle.budget import Budget
from minimr.shuffle.table import Column, Table, gather, values_by_key
from minimr.tasks.joined import LEFT, Joined, Joining
from minimr.tasks.packing import Fields, PackedRow

_MOST_ROWS = 4096
_SHORT_ROW = 500
_NO_ROW = -1
_UNMATCHED: PackedRow = ()  # No packed row is an empty tuple.
# By kind of join: whether the left side's, and the right side's, unmatched rows are in the output.
KEEPS_UNMATCHED = {
    "inner": (False, False),
    "left": (True, False),
    "right": (False, True),
    "full": (True, True),
    "semi": (False, False),
    "anti": (True, False),
}
FILTERS = ("semi", "anti")


def rows_out(how: str, lefts: Sequence[int], rights: Sequence[int]) -> Iterable[int]:
    """The rows that each key yields, given its rows on each side."""
    if how in FILTERS:
        return map(mul, lefts, map(bool if how == "semi" else not_, rights))
    keeps_left, keeps_right = KEEPS_UNMATCHED[how]
    return map(
        mul,
        map(max, lefts, repeat(1)) if keeps_right else lefts,
        map(max, rights, repeat(1)) if keeps_left else rights,
    )


class Pairs(NamedTuple):
    size: int
    probes: Iterable[int]  # Positions on the probe side.
    builds: Iterable[PackedRow]


class Matcher:
    """Indexes the rows of one side, the build side, for the other side to probe."""

    def __init__(self, joining: Joining, side: int, tables: Sequence[Table]) -> None:
        self._joining = joining
        self._side = side
        self._absent: PackedRow = (None,) * joining.widths[side]
        self._keeps_probe = KEEPS_UNMATCHED[joining.how][1 - side]
        self._keeps_build = KEEPS_UNMATCHED[joining.how][side]
        # A dict that has only ever held text stores no hashes, and visits every key each time that it grows.
        self._row: dict[Key, PackedRow] = {None: ()}
        del self._row[None]
        self._rows: dict[Key, list[PackedRow]] = {}  # In place of `_row`, if any key has several.
        rows = sum(len(table.values) for table in tables)
        if joining.how in FILTERS or rows == sum(len(table.keys) for table in tables):
            for table in tables:
                self._row.update(zip(table.keys, table.values))
        if len(self._row) < rows and joining.how not in FILTERS:
            self._row.clear()
            self._rows = values_by_key(tables)
        # A row is written once for each partner, so a batch's size need not follow from its input's.
        self._may_swell = bool(self._rows) or not all(_are_short(table.values) for table in tables)

    def pairs(self, keys: Sequence[Key], in_order: bool = False) -> Pairs:
        """If the build side's unmatched rows are kept, `keys` must be all that could match it."""
        probes: Sequence[int] = range(len(keys))
        own_keys = self._rows or self._row
        if self._keeps_build and (unmatched := list(filterfalse(set(keys).__contains__, own_keys))):
            keys, probes = [*keys, *unmatched], [*probes, *repeat(_NO_ROW, len(unmatched))]
        if in_order:
            keys, probes = gather([keys, probes], sort_order(keys))
        if self._joining.how in FILTERS:
            found = map(self._row.__contains__, keys)
            probes = list(compress(probes, found if self._joining.how == "semi" else map(not_, found)))
            return Pairs(len(probes), probes, ())
        if self._rows:
            partners = list(map(self._rows.get, keys, repeat([self._absent] if self._keeps_probe else [])))
            counts = list(map(len, partners))
            repeated = chain.from_iterable(map(repeat, probes, counts))
            return Pairs(sum(counts), repeated, chain.from_iterable(partners))
        builds = list(map(self._row.get, keys, repeat(self._absent if self._keeps_probe else _UNMATCHED)))
        if not self._keeps_probe and not all(builds):
            matched = list(map(is_not, builds, repeat(_UNMATCHED)))
            probes, builds = list(compress(probes, matched)), list(compress(builds, matched))
        return Pairs(len(builds), probes, builds)

    def rows(self, pairs: Pairs, probe: Fields, budget: Budget) -> Iterator[Joined]:
        batch = max(1, min(_MOST_ROWS, budget.batch // (20 * len(self._joining.names))))
        if self._keeps_build:
            probe = probe.with_empty_row()  # What `_NO_ROW` finds.
        probes, builds = iter(pairs.probes), iter(pairs.builds)
        for start in range(0, pairs.size, batch):
            size = min(batch, pairs.size - start)
            in_turn = isinstance(pairs.probes, range)
            probed = probe.between(start, start + size) if in_turn else probe.at(list(islice(probes, size)))
            built = Fields.of_packed(list(islice(builds, size)), self._joining.widths[self._side])
            joined = Joined(self._joining, size, (built, probed) if self._side == LEFT else (probed, built))
            yield from joined.within(budget.batch) if self._may_swell else [joined]


def _are_short(rows: Column) -> bool:
    return set(map(type, rows)) <= {str} and max(map(len, rows), default=0) <= _SHORT_ROW
