"""Jobs inside a Python program: objects in, objects out, on workers that stay warm."""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import minimr


class Trip(NamedTuple):
    start: int
    steps: int


def collatz(start: int) -> Iterator[Trip]:
    """Halves an even number, and triples an odd one and adds 1, until it is 1."""
    number, steps = start, 0
    while number != 1:
        number, steps = 3 * number + 1 if number % 2 else number // 2, steps + 1
    yield Trip(start, steps)


def median(digits: int, steps: Sequence[int]) -> Iterator[tuple[int, float]]:
    yield digits, statistics.median_low(steps)


with minimr.Engine() as engine:
    starts = minimr.records(range(1, 10_000))

    (longest,) = engine.run(minimr.Job(input=starts, map=collatz, order_by="steps desc", limit=1))
    print(f"Longest: {longest.start} takes {longest.steps} steps")

    by_length = minimr.Job(
        input=starts,
        map=lambda start: [(len(str(start)), trip.steps) for trip in collatz(start)],
        reduce=median,
        sort=True,
    )
    for digits, steps in engine.run(by_length):
        print(f"Median with {digits} digits: {steps} steps")
