"""Which rows of a join's two sides go together: build an index of one side, and probe it with the other.

A side's rows are `Tuples` of the columns that the output needs. Only their keys are compared. The rows themselves
are then taken by position, so they stay in whatever form of column they have.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from minimr.data import kernels
from minimr.data.batch import Batch, Columns, Rows, Tuples, as_batch
from minimr.data.column import Column, Positions, concat, packed, take
from minimr.data.columns import Row
from minimr.data.typed import largest_of, typed
from minimr.shuffle.groups import Groups
from minimr.shuffle.sides import FILTERS, KEEPS_UNMATCHED, LEFT
from minimr.util.tags import tagged

_MOST_ROWS = 32_768  # In one batch.


class OpenRow(Row):
    """Any column that it lacks may be one of the empty side's."""

    __slots__ = ()

    def __missing__(self, name: str) -> Any:
        return super().__missing__(name) if name in self else None

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if self.__contains__(name) else default


class Joining(NamedTuple):
    """How a join's output follows from the rows of its sides."""

    how: str
    names: tuple[str, ...]
    # For each output column, its position among the left and the right side's columns. A key that both sides of
    # a full join share has both.
    origins: Sequence[tuple[int | None, int | None]]
    widths: tuple[int, int]
    open_ended: bool = False  # A side has no records, so nobody knows its columns.
    as_pairs: bool = False  # Each side has one column, its record, and the output is `(left, right)`.

    def joined(self, side: int, rows: Tuples, partners: Tuples | None) -> Batch:
        """The rows of one side, each beside its partner or beside Nones."""
        others = partners or Tuples([[None] * rows.size] * self.widths[1 - side], rows.size)
        sides = (rows, others) if side == LEFT else (others, rows)
        found = (
            [own.parts[at] for own, at in zip(sides, origin) if at is not None] for origin in self.origins
        )
        columns = [kernels.coalesce(*own) if len(own) > 1 else own[0] for own in found]
        if self.as_pairs:
            return Tuples(columns, rows.size) if len(columns) > 1 else as_batch(columns[0])
        table = Columns(self.names, columns, rows.size)
        return Rows(list(map(OpenRow, table.records()))) if self.open_ended else table


@tagged("join")
class Matcher:
    """Holds the rows of the build side. If it `is_reused`, the other side probes it a batch at a time.

    >>> from minimr.shuffle.sides import RIGHT
    >>> joining = Joining("left", ("item", "name"), [(0, None), (None, 0)], (1, 1))
    >>> matcher = Matcher(joining, RIGHT, Groups.of([2], Tuples([["Ada"]], 1)), 10**6)
    >>> size, batches = matcher.probe(matcher.find([1, 2]), Tuples([["tea", "jam"]], 2))
    >>> [batch.records() for _, batch in batches]
    [[{'item': 'tea', 'name': None}, {'item': 'jam', 'name': 'Ada'}]]
    """

    def __init__(
        self, joining: Joining, side: int, build: Groups, memory: int, is_reused: bool = False
    ) -> None:
        """A batch of output takes about so much `memory`."""
        self._joining = joining
        self._side = side
        self._keys = build.keys
        self.find = kernels.finder(build.keys, is_reused)
        self._memory = memory
        self._kernels = build.suited_kernels
        # A key that is not found leads to one more group. That is empty, unless its row is to be kept.
        keeps_probe = KEEPS_UNMATCHED[joining.how][1 - side]
        if joining.how in FILTERS:
            # Each key gives its row once or not at all, however many partners it has.
            keys = len(build.keys)
            self._bounds = array("q", [0] * (keys + 1) + [1] if keeps_probe else [*range(keys + 1), keys])
        else:
            self._bounds = packed(build.bounds)
            self._bounds.append(build.rows + keeps_probe)
        self._rows = _with_nones(build.values, int(keeps_probe))
        self._largest = largest_of(self._rows)

    def probe(
        self, found: Positions, rows: Tuples, order: Column | None = None
    ) -> tuple[int, Iterator[tuple[Iterable[int], Batch]]]:
        """How many rows come out, and those in batches, each with the positions of its rows among those given.

        `found` is what `find` gives for the rows' keys. With those keys as the `order`, the output is sorted.
        If the build side's unmatched rows are kept, the rows must be all that could match it.
        """
        if KEEPS_UNMATCHED[self._joining.how][self._side]:
            # Each key that only the build side has gets a row of Nones.
            matched = set(found)
            unmatched = [position for position in range(len(self._keys)) if position not in matched]
            found, rows = [*found, *unmatched], _with_nones(rows, len(unmatched))
            order = None if order is None else concat([order, take(self._keys, unmatched)])
        if order is not None:
            positions = kernels.group(order)[0]
            found, rows = kernels.picked(found, positions, order), take(rows, positions)
        ends = self._kernels.bounds_of(self._bounds, found)
        return ends[-1], self._batches(found, ends, _with_nones(rows, 0))

    def _batches(
        self, found: Positions, ends: Positions, rows: Tuples
    ) -> Iterator[tuple[Iterable[int], Batch]]:
        # A row is written once for each partner, so a batch's size need not follow from its input's.
        most = max(1, min(_MOST_ROWS, self._memory // (self._largest + largest_of(rows) + 1)))
        start = 0
        while ends[start] < ends[-1]:
            stop = max(bisect_right(ends, ends[start] + most) - 1, start + 1)
            partners, probes = self._kernels.members(self._bounds, found[start:stop])
            probing = take(rows, range(start, stop))
            for first in range(0, len(probes), most):
                own = probes[first : first + most]
                built = (
                    None if self._joining.how in FILTERS else take(self._rows, partners[first : first + most])
                )
                yield map(start.__add__, own), self._joining.joined(1 - self._side, take(probing, own), built)
            start = stop


def _with_nones(rows: Tuples, count: int) -> Tuples:
    """With so many more rows, in columns that give each row its own copy of a mutable value."""
    parts = (concat([part, [None] * count]) for part in rows.parts)
    return Tuples([typed(part, arrow=False) for part in parts], rows.size + count)
