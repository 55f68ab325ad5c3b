"""Each block's histogram, by the paper's sampling.

Equal shares of single records are drawn at random from each part of a block, and their keys are counted by group.
The groups are ranges between given edges, or between edges found in the sample.
"""

import re
import traceback
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date
from decimal import Decimal
from itertools import accumulate, pairwise
from numbers import Real
from random import Random
from typing import Any, NamedTuple

from minimr.data.batch import BadRecord, InputBatch, Origin
from minimr.errors import InvalidJob, JobFailed, MinimrError, brief
from minimr.keys import Key, Rank, rank
from minimr.store.blocks import Original
from minimr.store.manifest import Block, Sampling

KeyChoice = tuple[str, ...] | Callable[[Any], Key]

_NUMBER = re.compile(r"\s*[-+]?(?:(\d{1,100})|(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?)\s*", re.ASCII)
_FEW_KEYS = 1000
_MOST_POINTS = 200_000  # Keys that stand for the whole sample while edges are chosen.


def as_number(key: Key) -> Key:
    """Text that spells a number as that number, so that "9" comes before "10". Anything else as it is."""
    if isinstance(key, str) and (match := _NUMBER.fullmatch(key)):
        return int(key) if match[1] else float(key)
    return float(key) if isinstance(key, Decimal) else key


def _as_text(key: Key) -> str:
    return key.isoformat() if isinstance(key, date) else str(key)


class Bins:
    """Each edge starts a group. Lower keys, and empty ones, form a group before those."""

    def __init__(self, given: Any) -> None:
        if not hasattr(given, "__iter__"):
            raise ValueError(
                f"`bins` is a list of edges, such as [1, 2, 3]. For {brief(given)} groups, use `groups`"
            )
        edges = [edge.strip() for edge in given.split(",")] if isinstance(given, str) else list(given)
        usable = (isinstance(e, (str, Real, Decimal, date)) and e != "" and e == e for e in edges)  # Not NaN.
        if not edges or not all(usable):
            raise ValueError(f"`bins` are numbers, dates or texts, such as 1,2,3,4, not {brief(edges)}")
        self._numeric = all(isinstance(as_number(edge), Real) for edge in edges)
        self._edges = list(map(as_number if self._numeric else _as_text, edges))
        if any(low >= high for low, high in pairwise(self._edges)):
            raise ValueError(f"`bins` must ascend, and {brief(self._edges)} do not")

    def group_of(self, key: Key) -> int:
        if key is None or (isinstance(key, str) and not key.strip()):
            return 0
        value = as_number(key) if self._numeric else _as_text(key)
        if self._numeric and not isinstance(value, Real):
            raise JobFailed(
                f"The `bins` are numbers, but the key {brief(key)} is not. "
                "If it means that there is no value, list it under `missing`."
            )
        return bisect_right(self._edges, value)

    @property
    def labels(self) -> list[str]:
        return [f"< {self._edges[0]}", *(f">= {edge}" for edge in self._edges)]


class KeyTally(NamedTuple):
    """One block's sample: its distinct keys in order, and how many records come before each, and in all."""

    keys: list[Key]
    before: list[int]

    @classmethod
    def of(cls, counts: dict[Key, int]) -> "KeyTally":
        keys = sorted(counts, key=rank)
        return cls(keys, [0, *accumulate(map(counts.__getitem__, keys))])

    def histogram(self, edges: Sequence[Rank]) -> list[int]:
        cuts = [0, *(bisect_left(self.keys, edge, key=rank) for edge in edges), len(self.keys)]
        return [self.before[high] - self.before[low] for low, high in pairwise(cuts)]

    def points(self, most: int) -> Iterator[tuple[Key, float]]:
        """Up to `most` keys, with weights, that are spread as all are."""
        if len(self.keys) <= most:
            return zip(self.keys, (high - low for low, high in pairwise(self.before)))
        step = self.before[-1] / most
        return ((self.keys[bisect_right(self.before, (n + 0.5) * step) - 1], step) for n in range(most))


def even_starts(tallies: Iterable[KeyTally], blocks: int, groups: int) -> list[Key]:
    """The lowest key of each of up to `groups` ranges that hold about equally many records."""
    weights: dict[Rank, float] = {}
    keys: dict[Rank, Key] = {}
    for tally in tallies:
        for key, weight in tally.points(max(_MOST_POINTS // blocks, 2 * groups)):
            ranked = rank(key)
            keys.setdefault(ranked, key)
            weights[ranked] = weights.get(ranked, 0) + weight
    starts: list[Key] = []
    left, load, share = sum(weights.values()), 0.0, 0.0
    for position, (ranked, weight) in enumerate(sorted(weights.items())):
        unopened = groups - len(starts)
        if unopened and (load + weight / 2 > share or len(weights) - position <= unopened):
            starts.append(keys[ranked])
            load, share = 0.0, left / unopened
        load += weight
        left -= weight
    return starts


class BlockSample(NamedTuple):
    number: int
    tally: KeyTally
    full: KeyTally | None  # Of all its records.
    any_key: bool  # Whether any was not None.
    unreadable: int
    first_fault: str


class KeyFailure(NamedTuple):
    """Returned, not raised: the engine would name the block's number as the record that failed."""

    message: str
    traceback: str


def draw(size: int, fraction: float, parts: int, rng: Random) -> Iterator[int]:
    """Positions among `size` records, equally many from each of `parts` stretches; at least one if there is any."""
    wanted = min(max(round(size * fraction), 1), size)
    shares = sorted({wanted * part // parts for part in range(parts + 1)})
    for before, after in pairwise(shares):
        yield from rng.sample(range(size * before // wanted, size * after // wanted), after - before)


class BlockSampler(NamedTuple):
    """The map function of the job that samples a file, whose records are block numbers."""

    original: Original
    key: KeyChoice
    grouping: Bins | int
    fraction: float
    parts: int  # Of each batch, so that a large block is covered as evenly as a small one.
    seed: int

    def __call__(self, number: int) -> list[BlockSample | KeyFailure]:
        rng, any_key, unreadable, first_fault = Random(f"{self.seed} {number}"), False, 0, ""
        counts: Counter[Key] = Counter()
        group_of = self.grouping.group_of if isinstance(self.grouping, Bins) else as_number
        every: Counter[Key] | None = None if callable(self.key) else Counter()
        batch, position = None, 0
        try:
            for item in self.original.records(number, None if callable(self.key) else self.key):
                if isinstance(item, BadRecord):
                    unreadable += 1
                    first_fault = first_fault or f"{item.path}, line {item.line_of()}: {item.cause}"
                    continue
                batch = item
                for position in draw(batch.size, self.fraction, self.parts, rng):
                    key = self._key_at(batch, position)
                    counts[group_of(key)] += 1
                    any_key = any_key or key is not None
                every, batch = _counted_in_full(every, batch, group_of), None
        except Exception as error:
            return [self._failure(error, batch, position)]
        full = None if every is None else KeyTally.of(every)
        return [BlockSample(number, KeyTally.of(counts), full, any_key, unreadable, first_fault)]

    def _key_at(self, batch: InputBatch, position: int) -> Key:
        if callable(self.key):
            key = self.key(Origin(batch, position).record)
        else:
            parts = tuple(column[position] for column in batch.batch.columns())
            key = parts[0] if len(parts) == 1 else parts
        rank(key)  # Refuses what cannot be a key.
        return key

    def _failure(self, error: Exception, batch: InputBatch | None, position: int) -> KeyFailure:
        place = ""
        if batch is not None:
            line = batch.line_of(position) if batch.line_of else None
            place = f"\n  in {batch.path}" + (f", line {line}" if line else "")
            if callable(self.key):
                place += f", on the record {brief(Origin(batch, position).record, 400)}"
        if isinstance(error, MinimrError):
            return KeyFailure(f"{error}{place}", "")
        summary = traceback.TracebackException.from_exception(error)
        summary.stack[:] = [frame for frame in summary.stack if frame.filename != __file__]
        message = f"Sampling failed: {type(error).__name__}: {error}{place}"
        return KeyFailure(message, "".join(summary.format()) if summary.stack else "")


def _counted_in_full(
    counts: Counter[Key] | None, batch: InputBatch, group_of: Callable[[Key], Key]
) -> Counter[Key] | None:
    """`counts` with all keys of a batch of key columns; None once that would cost more than the sample does.

    The columns have been parsed anyway. A tenth of the blocks holds too little of the sample to be chosen well by it.
    """
    if counts is None:
        return None
    columns = batch.batch.columns()
    try:
        own = Counter(columns[0] if len(columns) == 1 else zip(*columns))
        if len(own) + len(counts) > _FEW_KEYS:
            return None
        for key, records in own.items():
            rank(key)
            counts[group_of(key)] += records
    except (TypeError, JobFailed):  # Only a record in the sample must have a usable key.
        return None
    return counts


def _sound(samples: Iterable[BlockSample | KeyFailure]) -> Iterator[BlockSample]:
    for sample in samples:
        if isinstance(sample, KeyFailure):
            error = JobFailed(sample.message)
            error.traceback = sample.traceback
            raise error
        yield sample


def summarise(
    sampler: BlockSampler, samples: Iterable[BlockSample | KeyFailure], blocks: list[Block]
) -> Sampling:
    """Also gives the `blocks` their histograms. `samples` is read more than once, and never held."""
    grouping = sampler.grouping
    starts: Sequence[Key]
    if isinstance(grouping, Bins):
        labels, starts = grouping.labels, range(len(grouping.labels))
    else:
        starts = even_starts((sample.tally for sample in _sound(samples)), len(blocks), grouping)
        labels = ["no value" if start is None else f">= {_shown(start)}" for start in starts]
    edges, unreadable, first_fault, any_key = list(map(rank, starts[1:])), 0, "", False
    counts: dict[int, list[int]] = {}
    for sample in _sound(samples):
        if sample.full and starts:
            counts[sample.number] = sample.full.histogram(edges)
        blocks[sample.number].histogram = sample.tally.histogram(edges) if starts else []
        unreadable += sample.unreadable
        first_fault, any_key = first_fault or sample.first_fault, any_key or sample.any_key
    sampled, label = any(any(block.histogram) for block in blocks), _label(sampler.key)
    if unreadable and not sampled:
        raise JobFailed(f"No record could be read for the sample. {first_fault}")
    # No header could show that the name is misspelt, or that the function lacks its `return`.
    if sampled and not any_key and (callable(sampler.key) or not sampler.original.layout.columns):
        raise InvalidJob(f"The key {label} has no value in any record of the sample.")
    if len(counts) == len(blocks):
        for number, block in enumerate(blocks):
            block.counts = counts[number]
    return Sampling(label, sampler.fraction, labels, unreadable, sampler.parts)


def _shown(key: Key) -> str:
    return str(key) if isinstance(key, (int, float, date)) else brief(key, 40)


def _label(key: KeyChoice) -> str:
    if not callable(key):
        return ", ".join(key)
    return f"{key.__module__}:{key.__name__}" if hasattr(key, "__globals__") else type(key).__name__
