"""Checks for plugin authors. Each raises AssertionError with the rule that the plugin broke.

>>> import minimr
>>> check_partitioner(minimr.partitioner("skd"))
"""

import os
import pickle
import random
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from datetime import date
from decimal import Decimal
from numbers import Integral
from typing import Any

import cloudpickle

from minimr.api.engine import run
from minimr.api.job import Job
from minimr.api.sources import records
from minimr.errors import MinimrError, brief
from minimr.keys import Key, rank, sorted_keys
from minimr.plugins import KeyCounts, Partitioner, Placement, Plan, is_ranges, preferred_workers

_MIXED_KEYS = (
    None,
    -3,
    1,
    2.5,
    float("nan"),
    "",
    "oak",
    b"oak",
    date(2020, 2, 29),
    frozenset("ab"),
    (1, None),
)
_EQUAL_KEYS = ((1, 1.0, True, Decimal(1)), ((1, None), (1.0, None)), (float("nan"), float("nan")))
_CAPACITIES = ([1], [0, 0], [1, 1, 0], [2, 2], [3, 3, 3, 1], [7, 6, 6, 6, 6])


class _Sizes:
    """A `KeySizes` that, like the engine's, has neither a length nor an index. Its workers' numbers have gaps."""

    def __init__(self, sizes: dict[Key, int], sides: int) -> None:
        self._sizes = sizes
        self._sides = sides
        self.workers = sorted({worker for counts in self.counts() for worker in counts.by_worker})

    def __iter__(self) -> Iterator[tuple[Key, int]]:
        return ((key, self._sizes[key]) for key in sorted_keys(self._sizes))

    def counts(self) -> Iterator[KeyCounts]:
        for number, (key, size) in enumerate(self):
            part = size * (number % 4) // 3
            workers = +Counter({(0, 2, 9)[number % 3]: size - part, 5: part})
            yield KeyCounts(
                key, size, (size,) if self._sides == 1 else (part, size - part), dict(workers), size
            )


def _require(holds: object, rule: str) -> None:
    # Not `assert`, which `python -O` removes.
    if not holds:
        raise AssertionError(rule)


def check_partitioner(partitioner: Partitioner) -> None:
    """Tries its plans on no keys, one key, skewed keys and keys of mixed types, then runs jobs with it."""
    skewed = {number: 1000 // (number + 1) for number in range(200)}
    samples: list[dict[Key, int]] = [{}, {"oak": 5}, skewed, dict.fromkeys(_MIXED_KEYS, 3)]
    for sizes in samples if getattr(partitioner, "needs_sizes", True) else samples[:1]:
        for reducers, sides in ((1, 1), (2, 1), (2, 2), (7, 2), (7, 1)):
            given = _Sizes(sizes, sides)
            plan = partitioner.plan(given, reducers)
            _check_workers(plan, partitioner, reducers, given.workers)
            _check_plan(plan, [*sizes, *_MIXED_KEYS], reducers)
            if getattr(partitioner, "ordered", False):
                _require(
                    is_ranges(plan) and plan.owners == sorted(plan.owners),
                    "With `ordered = True`, the plan must be a RangePlan whose owners ascend.",
                )
    _check_other_process(plan)
    _check_jobs(partitioner)


def _check_workers(plan: Plan, partitioner: Partitioner, reducers: int, known: list[int]) -> None:
    try:
        wanted = preferred_workers(plan, partitioner, reducers)
    except Exception as error:
        raise AssertionError(f"`worker_for` must give a worker or None for every reducer: {error}") from error
    _require(
        not known or set(wanted) <= {None, *known},
        f"`worker_for` gives {wanted}, but the workers in `sizes.workers` are {known}.",
    )


def _check_plan(plan: Plan, keys: list[Key], reducers: int) -> None:
    try:
        copy = pickle.loads(pickle.dumps(plan))
    except Exception as error:
        raise AssertionError(f"The plan must survive pickling: {error}") from error
    for key in keys:
        reducer = _reducer(plan, key)
        _require(
            isinstance(reducer, Integral) and reducer in range(reducers),
            f"The key {brief(key)} goes to reducer {brief(reducer)}, which is not one of 0 to {reducers - 1}.",
        )
        _require(
            _reducer(plan, key) == _reducer(copy, key) == reducer,
            f"The key {brief(key)} must go to the same reducer every time, also in a copy of the plan.",
        )
    for equal in _EQUAL_KEYS:
        found = {_reducer(copy, key) for key in equal}
        _require(len(found) == 1, f"{brief(equal)} are one key, and must go to one reducer.")


def _reducer(plan: Plan, key: Key) -> Any:
    try:
        return plan.reducer_for(key)
    except Exception as error:
        raise AssertionError(
            f"The plan must answer for any key, seen or not, such as {brief(key)}."
        ) from error


def _check_other_process(plan: Plan) -> None:
    keys = [*_MIXED_KEYS, *(f"word {number}" for number in range(40))]
    code = (
        "import pickle, sys; sys.path[:] = sys.argv[1:]; plan, keys = pickle.load(sys.stdin.buffer); "
        "print([int(plan.reducer_for(key)) for key in keys])"
    )
    seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    other = subprocess.run(
        [sys.executable, "-c", code, *sys.path],
        input=cloudpickle.dumps((plan, keys)),
        env=os.environ | {"PYTHONHASHSEED": seed},
        capture_output=True,
    )
    _require(
        other.returncode == 0, f"The plan fails in another process:\n{other.stderr.decode(errors='replace')}"
    )
    _require(
        other.stdout.decode().splitlines()[-1] == str([int(_reducer(plan, key)) for key in keys]),
        "A key must go to the same reducer in every process. Use minimr.keys.stable_hash, not hash().",
    )


def _check_jobs(partitioner: Partitioner) -> None:
    # Only a plain reducer needs every key whole, and a hot key tempts a plan to cut it.
    keys = _MIXED_KEYS * 8 + ("oak",) * 200
    pairs, counts = records([(key, 1) for key in keys]), sorted(Counter(map(rank, keys)).items())
    for reducer in (lambda key, ones: [(key, len(ones))], "sum"):
        result = _run(Job(input=pairs, reduce=reducer), partitioner)
        _require(
            sorted((rank(key), count) for key, count in result) == counts,
            "In a job with this partitioner, one key went to several reducers.",
        )
    left, right = ([{"key": number % each} for number in range(30)] for each in (3, 5))
    job = Job(
        join={"left": {"path": records(left), "key": "key"}, "right": {"path": records(right), "key": "key"}}
    )
    rows = Counter(row["key"] for row in _run(job, partitioner))
    _require(rows == dict.fromkeys(range(3), 60), "A join with this partitioner loses or repeats rows.")


def _run(job: Job, partitioner: Partitioner) -> list[Any]:
    try:
        return list(run(job, partitioner=partitioner, reducers=5, workers=0, split_size=1000))
    except MinimrError as error:
        raise AssertionError(f"A job fails with this partitioner: {error}") from error


def check_placement(placement: Placement) -> None:
    """Tries it on no blocks, on blocks with no records, and on nodes with equal and unequal room."""
    rng = random.Random(0)
    for capacities in _CAPACITIES:
        for most in (0, 100):
            histograms = [tuple(rng.randint(0, most) for _ in range(4)) for _ in range(sum(capacities))]
            nodes = placement.place(histograms, tuple(capacities))
            _check_nodes("place", nodes, capacities)
            if histograms and hasattr(placement, "improve"):
                _check_nodes("improve", placement.improve(histograms, list(nodes)), capacities)
            if histograms and hasattr(placement, "sample"):
                for count in {1, (len(histograms) + 1) // 2, len(histograms)}:
                    chosen = list(placement.sample(histograms, count))
                    _require(
                        len(chosen) == count == len(set(chosen).intersection(range(len(histograms)))),
                        f"`sample` must give {count} different blocks of {len(histograms)}, not {brief(chosen)}.",
                    )


def _check_nodes(method: str, nodes: list[int], capacities: list[int]) -> None:
    _require(
        len(nodes) == sum(capacities) and all(isinstance(node, Integral) for node in nodes),
        f"`{method}` must give one node number for each of the {sum(capacities)} blocks: {brief(nodes)}.",
    )
    held = [list(nodes).count(node) for node in range(len(capacities))]
    _require(held == capacities, f"From `{method}`, the nodes must get {capacities} blocks, not {held}.")
