"""The part of a task's input that an attempt may process, and giving its tail away.

Input is numbered by (block, ordinal): records for a map, keys for a reduce, rows for a join. The worker's
control thread splits off the tail while a user's function may be busy with one slow record.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil
from typing import NamedTuple

from minimr.data.batch import Place

Position = tuple[int, int]
START: Position = (0, 0)
END: Position = (1 << 62, 0)


class Remainder(NamedTuple):
    """What an attempt has left for another, in order to commit the rest."""

    start: Position
    share: float  # Of the attempt's range.


class RangeTracker:
    """Hands out each unit between `start` and `stop` at most once, and can move `stop` back at any moment.

    Every unit is thus processed either by this attempt or by the one that takes over its tail, never by both.
    """

    def __init__(self, start: Position = START, stop: Position = END) -> None:
        self.start = start
        self.stop = stop
        self._next = start  # The first unit that has not been handed out.
        # The task takes a permit from the end for each unit that it begins, and stops at a false one. Each
        # step on a list is atomic, with or without the GIL, so the two threads agree on every unit.
        self._permits: list[bool] = []
        self._place: Place | None = None
        self._units = 0
        self._grain, self._unbegun = 1, 0
        self._is_shared_out = False
        self._lock = threading.Lock()
        self.rest: Remainder | None = None
        self._winding_down = False
        self._made = time.monotonic()
        self._first_unit: float | None = None

    def covers(self, block: int, ordinal: int = 0) -> bool:
        """Whether anything at or after this position is still ours."""
        return (block, ordinal) < self.stop

    def opens(self, block: int) -> bool:
        """Whether the block's first unit is ours. Of two attempts that share a block, that one counts its input."""
        return (block, 0) >= self.start

    def claim(self, place: Place, size: int) -> range:
        """Takes for good what is left of our share of a batch's first `size` units, as positions in the batch."""
        with self._lock:
            return self._advance(place, size)

    def offers(self, place: Place, size: int) -> Iterator[tuple[range, Iterator[bool]]]:
        """Our share of the first `size` units, as positions in the batch, each time with permits for those.

        The task takes a permit for each unit that it begins. The permits end early if the tail has been split off.
        """
        while True:
            with self._lock:
                ours = self._advance(place, size)
                if not ours:
                    return
                self._permits = permits = [True] * len(ours)
            yield ours, iter(permits.pop, False)

    def _advance(self, place: Place, size: int) -> range:
        low = max(self._next, (place.block, place.first))
        high = min(self.stop, (place.block, place.first + size))
        if low >= high:
            return range(0)
        if self._winding_down and self._units:
            begun, left, _ = self._progress()
            self.rest, self.stop = Remainder(low, left / (begun + left or 1)), low
            self._place = None
            return range(0)
        self._first_unit = self._first_unit or time.monotonic()
        self._place, self._next, self._permits = place, high, []
        self._units += high[1] - low[1]
        return range(low[1] - place.first, high[1] - place.first)

    def units_begun(self) -> int:
        with self._lock:
            return self._units - len(self._permits)

    def close(self) -> int:
        """Ends the tracked range, so that nothing more is split off, and returns the units processed."""
        with self._lock:
            self._place = None
        return self.units_begun()

    @contextmanager
    def in_multiples_of(self, units: int, unbegun: int = 0) -> Iterator[None]:
        """For as long as a batch of so many units is worked on, a split leaves whole batches.

        If the batch is still being filled, the `unbegun` units that it lacks stay too.
        """
        before, self._grain, self._unbegun = self._grain, max(self._grain, units), unbegun
        try:
            yield
        finally:
            self._grain, self._unbegun = before, 0

    def try_split(self, ways: int = 2) -> Position | None:
        """Gives up the last of so many about equal shares of what is left, and returns where that starts."""
        with self._lock:
            if self._place is None:
                return None
            self._recall()
            block, ordinal = self._next
            ordinal, units = ordinal + self._unbegun, self._units + self._unbegun
            last_block, end = self._extent(self._place)
            if last_block > block:
                cut = (last_block + 1 - ceil((last_block - block) / ways), 0)
            elif ordinal < end and self._next > self.start:
                left, begun = ceil((end - ordinal) / self._grain), units // self._grain
                # Work that is shared out early among many is divided evenly, since a cache keeps that division.
                self._is_shared_out |= ways > 2
                whole = left + begun if self._is_shared_out and begun * ways <= left else left
                cut = (block, ordinal + (left - ceil(whole / ways)) * self._grain)
            else:
                return None
            self.stop = cut
            return cut

    def wind_down(self) -> None:
        """Ends the range after the current unit. If there are more, `rest` then says where they start."""
        with self._lock:
            self._winding_down = True
            self._recall()

    def _recall(self) -> None:
        """The task's loop ends after its current unit and asks `offers` for more, which sees what has changed."""
        permits, self._permits = self._permits, []
        permits.append(False)
        unused = permits.count(True)
        self._units -= unused
        self._next = (self._next[0], self._next[1] - unused)

    def preparation(self) -> float:
        """The seconds before the first unit, so far."""
        return (self._first_unit or time.monotonic()) - self._made

    def _extent(self, place: Place) -> tuple[int, int]:
        """The last block that is ours, and where our share of the current block ends."""
        last_block = min(place.blocks - 1, self.stop[0] - (self.stop[1] == 0))
        return last_block, min(self.stop, (place.block, place.block_size))[1]

    def progress(self) -> tuple[float, float, float]:
        """In blocks: what has been begun, what is left, and the size of one unit."""
        with self._lock:
            return self._progress()

    def _progress(self) -> tuple[float, float, float]:
        place = self._place
        if place is None:
            return 0, 0, 1
        unit = 1 / max(place.block_size, 1)
        ordinal = self._next[1] - len(self._permits)
        last_block, end = self._extent(place)
        skipped = self.start[1] if self.start[0] == place.block else 0
        begun = place.block - self.start[0] + (ordinal - skipped) * unit
        return begun, max(last_block - place.block, 0) + max(end - ordinal, 0) * unit, unit
