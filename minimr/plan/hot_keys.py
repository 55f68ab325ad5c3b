"""Hot keys for the run record: the maps name the candidates, and the reducers count them exactly."""

from collections import Counter
from collections.abc import Sequence
from math import sqrt

from minimr.errors import brief
from minimr.keys import Key, Rank, rank
from minimr.plan.stages import Done
from minimr.record import HotKey
from minimr.task.context import TaskResult

_MOST = 10
_LEAST_SHARE = 0.001


class HotKeys:
    """`watched` are the candidates, which every reducer looks out for, and so must be few."""

    def __init__(self, maps: Sequence[TaskResult], cut_keys: Sequence[Key]) -> None:
        mapped: Counter[Rank] = Counter()
        keys: dict[Rank, Key] = {}
        for key, records in (heavy for result in maps for heavy in result.heavy):
            keys.setdefault(rank(key), key)
            mapped[rank(key)] += records
        self._records = sum(result.records_out for result in maps)
        watched = {ranked: keys[ranked] for ranked, _ in mapped.most_common(2 * _MOST)}
        cut = {rank(key): key for key in cut_keys}
        most_cut = {ranked: cut[ranked] for ranked, _ in Counter(map(rank, cut_keys)).most_common(2 * _MOST)}
        self.watched = list((most_cut | watched).values())

    def describe(
        self, reduced: Done, combined: Done | None = None, folded: bool = False, null: Sequence[Key] = ()
    ) -> list[HotKey]:
        reducers, counted = self._seen(reduced)
        pieces, counted_in_pieces = self._seen(combined) if combined else (reducers, counted)
        hot_keys, other_keys = [], sum(result.keys for result in reduced.results) - 1
        for position, key in enumerate(self.watched):
            records = counted_in_pieces[position] or counted[position]
            count = max(len(pieces[position]), 1)
            if count > 1 or self._is_hot(records, other_keys):
                hot_keys.append(
                    HotKey(
                        key="None" if key in null else brief(key),
                        records=records,
                        share=records / max(self._records, records),
                        pieces=count,
                        reducers=sorted(reducers[position]),
                        handling="cut" if count > 1 else "combined" if folded else "whole",
                    )
                )
        return sorted(hot_keys, key=lambda hot: -hot["records"])[:_MOST]

    def _is_hot(self, records: int, other_keys: int) -> bool:
        """Whether it has twice the records of the mean key, by more than chance would give it."""
        mean = max(self._records - records, 0) / max(other_keys, 1)
        return records >= max(2, _LEAST_SHARE * self._records, 2 * mean + 4 * sqrt(mean))

    def _seen(self, done: Done) -> tuple[list[set[int]], list[int]]:
        tasks: list[set[int]] = [set() for _ in self.watched]
        records = [0] * len(self.watched)
        for index, result in done.numbered:
            for position, count in result.watched.items():
                tasks[position].add(index)
                records[position] = max(records[position], count)
        return tasks, records
