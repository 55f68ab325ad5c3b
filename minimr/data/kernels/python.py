"""The kernels in plain Python. They take any values, and they define what the Arrow kernels must give.

Rows are grouped by `bounds`: group `g` has the rows from `bounds[g]` up to `bounds[g + 1]`.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

from minimr.keys import Key, dict_keys, sort_order


def group(keys: Sequence[Key]) -> tuple[list[int], list[int]]:
    """The rows in the order of their keys, and the bounds of each key's rows in that. Equal keys keep their order.

    >>> group(["b", "a", "b"])
    ([1, 0, 2], [0, 1, 3])
    """
    rows_by_key: defaultdict[Key, list[int]] = defaultdict(list)
    for row, key in enumerate(dict_keys(keys)):
        rows_by_key[key].append(row)
    groups = list(rows_by_key.values())
    order, bounds = [], [0]
    for number in sort_order([keys[rows[0]] for rows in groups]):
        order += groups[number]
        bounds.append(len(order))
    return order, bounds


def index(keys: Sequence[Key]) -> dict[Key, int]:
    """The position of each of some distinct keys."""
    return {key: position for position, key in enumerate(dict_keys(keys))}


def find(positions: dict[Key, int], keys: Sequence[Key]) -> list[int]:
    """Each key's position in an `index`. For a key that is not there, the one after the last.

    >>> find(index(["a", "b"]), ["b", "x", "a"])
    [1, 2, 0]
    """
    absent = len(positions)
    return [positions.get(key, absent) for key in dict_keys(keys)]


def sizes(bounds: Sequence[int]) -> list[int]:
    return [stop - start for start, stop in pairwise(bounds)]


def shifted(numbers: Sequence[int], by: int) -> list[int]:
    return [number + by for number in numbers]


def group_numbers(bounds: Sequence[int]) -> list[int]:
    """For each row, the number of its group."""
    return [number for number, size in enumerate(sizes(bounds)) for _ in range(size)]


def totals(numbers: Sequence[int], bounds: Sequence[int]) -> list[int]:
    return [sum(numbers[start:stop]) for start, stop in pairwise(bounds)]


def running(numbers: Sequence[Any]) -> list[Any]:
    """The totals so far, from 0 on. Of the groups' sizes, those are their bounds."""
    return list(accumulate(numbers, initial=0))


def bounds_of(bounds: Sequence[int], chosen: Sequence[int]) -> list[int]:
    """The bounds of the `chosen` groups, if they are put one after the other."""
    return running([bounds[number + 1] - bounds[number] for number in chosen])


def members(bounds: Sequence[int], chosen: Sequence[int]) -> tuple[list[int], list[int]]:
    """The rows of each chosen group in turn; and for each of those, which choice it was. This pairs a join's rows.

    >>> members([0, 1, 3], [1, 1, 0])
    ([1, 2, 1, 2, 0], [0, 0, 1, 1, 2])
    """
    rows, choices = [], []
    for choice, number in enumerate(chosen):
        for row in range(bounds[number], bounds[number + 1]):
            rows.append(row)
            choices.append(choice)
    return rows, choices


def at_most(values: Sequence[Any], limit: Any, descends: bool) -> list[int]:
    """The positions of the values that do not come after `limit`. Raises TypeError if they do not compare."""
    if descends:
        return [position for position, value in enumerate(values) if value >= limit]
    return [position for position, value in enumerate(values) if value <= limit]


def of_pairs(function: Callable[[int, int], int], first: Sequence[int], second: Sequence[int]) -> list[int]:
    """The function's result for the two counts at each position."""
    return list(map(function, first, second))
