"""Counting `(text, 1)` pairs in a dict, as a word count does. While texts repeat, that beats sorting them."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from minimr.data.typed import memory_of
from minimr.shuffle.map_output import CombiningSorter
from minimr.task.context import TaskContext
from minimr.util.tags import tagged

_LONGEST_STRIDE = 4096
# A larger dict waits for memory at most look-ups, unless its keys repeat.
_MOST_KEYS, _LEAST_REPEATS = 150_000, 4
_ENTRY = 150  # A dict slot, and what writing it out takes.
_NO_PAIR: Any = object()


@tagged("shuffle", sink=True)
def count_ones(pairs: Iterator[Any], sorter: CombiningSorter, context: TaskContext) -> Iterator[Any]:
    """Takes such pairs for as long as they come, repeat and fit in memory. Gives the rest."""
    counts: dict[str, int] = {}
    stride, memory, taken = 1, 0, 0
    rest: list[Any] | None = None
    while (
        rest is None
        and len(counts) <= max(_MOST_KEYS, taken // _LEAST_REPEATS)
        and memory < context.budget.buffer // 2
    ):
        known, rest = len(counts), _count(islice(pairs, stride), counts)
        grown = memory_of(list(islice(reversed(counts), len(counts) - known))) + _ENTRY * (
            len(counts) - known
        )
        memory, taken = memory + grown, taken + stride
        # Keys are measured only between strides, so large ones need short strides.
        stride = max(1, min(4 * stride, _LONGEST_STRIDE, stride * context.budget.batch // max(grown, 1)))
    if totals := list(counts.values()):
        context.result.records_out += sum(totals)
        with context.at(None):
            sorter.add_states(list(counts), totals, totals)
    return chain(rest or (), pairs)


@tagged("shuffle", sink=True)
def _count(pairs: Iterator[Any], counts: dict[str, int]) -> list[Any] | None:
    """None if it has counted all pairs. Else the one that it stopped at, or nothing if there were none."""
    pair, one = _NO_PAIR, 1
    for pair in pairs:
        if type(pair) is not tuple:
            return [pair]
        try:
            key, value = pair
            if value is not one:
                return [pair]
            counts[key] += 1
        except KeyError:
            if type(key) is not str:
                return [pair]
            counts[key] = 1
        except (ValueError, TypeError):
            return [pair]
    return [] if pair is _NO_PAIR else None
