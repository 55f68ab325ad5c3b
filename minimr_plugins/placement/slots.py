"""The places that nodes offer to blocks."""

from collections.abc import Sequence

from minimr.errors import InvalidJob


def slots(blocks: int, capacities: Sequence[int]) -> list[int]:
    """Each node's number, as often as it has room for a block."""
    if sum(capacities) != blocks or any(capacity < 0 for capacity in capacities):
        raise InvalidJob(f"The capacities {list(capacities)} do not share out {blocks} blocks.")
    return [node for node, capacity in enumerate(capacities) for _ in range(capacity)]
