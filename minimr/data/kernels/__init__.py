"""The few operations on whole columns that all grouping, sorting and joining is made of.

Each is written twice: in `python`, plainly and for any values, and in `arrow`. The functions here choose by the
columns that they are given, so that no other code need know which runs. `python` says what each one does.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from types import ModuleType
from typing import Any

from minimr.data.batch import Tuples
from minimr.data.column import (
    FEWEST_IN_ARRAY,
    Column,
    Descending,
    Positions,
    arrow_kernels,
    concat,
    has_arrays,
    is_array,
    values_of,
)
from minimr.data.kernels import python
from minimr.keys import compare_natively


def suited_to(*columns: Column) -> ModuleType:
    """For work on positions alone: Arrow's kernels if these columns have cost its import already."""
    return (
        arrow_kernels() if any(len(own) >= FEWEST_IN_ARRAY and has_arrays(own) for own in columns) else python
    )


def _key_parts(keys: Column, descends: bool = False) -> list[tuple[Column, bool]]:
    if isinstance(keys, (Tuples, Descending)):
        return [
            leaf for part in keys.parts for leaf in _key_parts(part, descends != isinstance(keys, Descending))
        ]
    return [(keys, descends)]


def _in_arrow(kernel: str, keys: Column, *arguments: Any) -> Any:
    parts = _key_parts(keys)
    if parts and len(keys) >= FEWEST_IN_ARRAY and all(is_array(column) for column, _ in parts):
        return getattr(arrow_kernels(), kernel)(parts, *arguments)
    return None


def group(keys: Column, in_order: bool = True) -> tuple[Positions, Positions]:
    """Unless they must be `in_order`, the keys may come in any."""
    if len(keys) and not _key_parts(keys):
        return range(len(keys)), [0, len(keys)]
    return _in_arrow("group", keys, in_order) or python.group(values_of(keys))


def extremes(values: Column, bounds: Positions, greatest: bool) -> Positions | None:
    """Where each group's least or greatest value is. None leaves it to Python's `min` and `max`."""
    positions: Positions | None = _in_arrow("extremes", values, bounds, greatest)
    return positions


def picked(numbers: Sequence[int], positions: Positions, like: Column) -> Sequence[int]:
    """`take` for integers that stay outside Python's lists if the column that they belong to does."""
    if numbers == range(len(numbers)):
        return positions
    if suited_to(like) is python:
        return [numbers[position] for position in positions]
    arrow = arrow_kernels()
    found: Sequence[int] = arrow.view(arrow.take(arrow.integers(numbers), positions))
    return found


def finder(distinct: Column, is_reused: bool) -> Callable[[Column], Positions]:
    """A function that gives the position of each key among the `distinct` ones, or else their number."""
    positions: dict[Any, int] = {}

    def find(keys: Column) -> Positions:
        # Arrow would build its hash table again for each call.
        if has_arrays(keys) and (not is_reused or len(distinct) <= 4 * len(keys)):
            found: Positions | None = _in_arrow("find", concat([distinct, keys]), len(distinct))
            if found is not None:
                return found
        if not positions:
            positions.update(python.index(values_of(distinct)))
        return python.find(positions, values_of(keys))

    return find


def totals(numbers: Column, bounds: Positions, kernels: ModuleType) -> Sequence[int]:
    """Of counts, which are too small to overflow."""
    if kernels is python or not len(numbers):
        return python.totals(values_of(numbers), bounds)
    found: Sequence[int] = kernels.view(kernels.totals(numbers, bounds))
    return found


def at_least(numbers: Sequence[int], least: int, kernels: ModuleType) -> Positions:
    positions: Positions = kernels.at_most(
        numbers if kernels is python else kernels.integers(numbers), least, True
    )
    return positions


def at_most(values: Column, limit: Any, descends: bool) -> Positions | None:
    """Positions among which are all of the values that do not come after `limit`. None stands for all."""
    if is_array(values):
        found: Positions | None = arrow_kernels().at_most(values, limit, descends)
        return found
    if compare_natively(listed := values_of(values)) and compare_natively([limit]):
        with suppress(TypeError):
            return python.at_most(listed, limit, descends)
    return None


def coalesce(first: Column, second: Column) -> Column:
    """The first's values, or where those are None, the second's."""
    if (
        is_array(first)
        and is_array(second)
        and (found := arrow_kernels().coalesce(first, second)) is not None
    ):
        return found
    return [other if value is None else value for value, other in zip(values_of(first), values_of(second))]
