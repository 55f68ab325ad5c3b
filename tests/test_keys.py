import os
import random
from collections import Counter, namedtuple
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, IntEnum
from fractions import Fraction
from uuid import UUID

import pytest
from projects import python
from support import everywhere

import minimr
from minimr.keys import descending, rank, sorted_keys, stable_hash

Pair = namedtuple("Pair", "a b")


class Season(Enum):
    SPRING = "z"
    AUTUMN = "a"


class Level(IntEnum):
    LOW = 1


@dataclass(frozen=True)
class Point:
    x: object
    y: object = None


@dataclass
class Mutable:
    x: int


def nan():
    return float("nan")


def zone(hours):
    return timezone(timedelta(hours=hours))


# As docs/python.md gives it.
ASCENDING = [
    None,
    *(float("-inf"), -(10**30), False, Fraction(1, 3), Decimal("0.5"), 0.75, 2**53, 2**53 + 1, float("inf")),
    nan(),
    *("", "B", "a", "ab", "é", "森"),
    *(b"", b"a", b"\xff"),
    *(date(1999, 12, 31), date(2020, 1, 1)),
    *(datetime(1990, 1, 1), datetime(2020, 1, 1)),
    *(datetime(1980, 1, 1, 12, tzinfo=zone(5)), datetime(1980, 1, 1, 9, tzinfo=zone(0))),
    *(time(1), time(23)),
    *(timedelta(-1), timedelta(seconds=1)),
    *(UUID(int=1), UUID(int=2**127)),
    *(Season.SPRING, Season.AUTUMN),
    *(frozenset(), frozenset({1, "z"}), frozenset({2})),
    *((), (None,), ("a",), ("a", None), Pair("a", 2), ("a", nan()), ("a", ("b",))),
    *(Point(None), Point(1, 2), Point("a")),
]


def counting(keys, **more):
    return minimr.Job(input=minimr.records([(key, 1) for key in keys]), reduce=sum, **more)


def by_rank(pairs):
    return sorted((rank(key), count) for key, count in pairs)


GROUPINGS = {
    "text, None and a tuple": (["oak", None, ("elm", None)] * 6, [("oak", 6), (None, 6), (("elm", None), 6)]),
    "equal numbers": ([1, 1.0, True, Decimal(1), "1"], [(1, 4), ("1", 1)]),
    "mixed": (
        ["b", None, 3, ("a", None), ("a", 2), "b"],
        [(None, 1), (3, 1), ("b", 2), (("a", None), 1), (("a", 2), 1)],
    ),
    "NaN": ([nan(), 2.5, nan(), 2.5, nan()], [(nan(), 3), (2.5, 2)]),
    "NaN in tuples": (
        [("t", x) for x in (nan(), 2.5, nan(), 2.5, nan())],
        [(("t", nan()), 3), (("t", 2.5), 2)],
    ),
    "frozensets": (
        [frozenset(items) for items in ([0, 8], [1], [8, 0], [0], [1], [0, 8])]
        + [(frozenset(s),) for s in ([0, 8], [1], [8, 0])],
        [
            (frozenset([0, 8]), 3),
            (frozenset([1]), 2),
            (frozenset([0]), 1),
            ((frozenset([0, 8]),), 2),
            ((frozenset([1]),), 1),
        ],
    ),
}


@pytest.mark.parametrize("case", GROUPINGS)
def test_keys_group_the_same_everywhere(inline, case):
    keys, groups = GROUPINGS[case]
    for settings in everywhere():
        assert by_rank(inline.run(counting(keys), **settings)) == by_rank(groups), settings


@pytest.mark.parametrize("partitioner", ["auto", "hash", "greedy"])
def test_keys_of_every_type_meet_across_workers(engine, partitioner):
    job = minimr.Job(
        input=minimr.records([(key, 1) for key in ASCENDING] * 3), reduce=lambda k, vs: [(k, len(vs))]
    )
    result = engine.run(job, partitioner=partitioner, reducers=3, split_size=2000)
    assert sorted(map(repr, result)) == sorted(repr((key, 3)) for key in ASCENDING)


@pytest.mark.parametrize("partitioner", ["auto", "skd"])
def test_sorted_output_has_the_documented_order(inline, partitioner):
    keys = random.Random(1).sample(ASCENDING * 2, 2 * len(ASCENDING))
    result = inline.run(counting(keys, sort=True), partitioner=partitioner, reducers=7, split_size=500)
    assert [repr(key) for key, _ in result] == list(map(repr, ASCENDING))


def test_any_few_keys_sort_in_that_order_and_descend_in_its_reverse():
    rng = random.Random(2)
    for _ in range(1000):
        start = rng.randrange(len(ASCENDING))
        keys = [key for key in ASCENDING[start : start + rng.choice([3, 6, 50])] if rng.random() < 0.7]
        shuffled = rng.sample(keys, len(keys))
        assert sorted_keys(shuffled) == keys
        assert sorted(shuffled, key=lambda key: rank(descending(key))) == keys[::-1]


@pytest.mark.parametrize("seed", range(60))
def test_order_by_takes_any_keys_in_either_direction(inline, seed):
    rng = random.Random(seed)
    start = rng.randrange(len(ASCENDING))
    places = range(len(ASCENDING))[start : start + rng.choice([3, 8, 50])]
    picks = [(rng.choice(places), rng.choice(places)) for _ in range(400)]
    signs = [rng.choice([1, -1]) for _ in range(rng.choice([1, 2]))]
    limit = rng.choice([None, 1, 5, 40])
    job = minimr.Job(
        input=minimr.records([(ASCENDING[a], ASCENDING[b], n) for n, (a, b) in enumerate(picks)]),
        order_by=[f"{position} {'asc' if sign > 0 else 'desc'}" for position, sign in enumerate(signs)],
        limit=limit,
    )
    expected = sorted(range(400), key=lambda n: [sign * place for sign, place in zip(signs, picks[n])])
    result = inline.run(job, memory=rng.choice([20_000, 200_000]), split_size="1MB")
    assert [n for _, _, n in result] == expected[:limit]


@pytest.mark.parametrize(
    "equal",
    [
        [1, 1.0, True, Decimal("1.00"), Fraction(1), 1 + 0j, Level.LOW],
        [0, -0.0, Decimal("-0")],
        [nan(), -nan(), Decimal("NaN")],
        [(1, "a"), Pair(1.0, "a")],
        [datetime(2020, 1, 1, 12, tzinfo=zone(2)), datetime(2020, 1, 1, 10, tzinfo=zone(0))],
        [Point(1, nan()), Point(True, nan())],
        [frozenset({nan()}), frozenset({nan()})],
    ],
)
def test_equal_keys_are_one_key(inline, equal):
    assert len(set(map(stable_hash, equal))) == 1
    for partitioner in ("auto", "hash", "greedy"):
        for split_size in (1, 10_000):
            result = inline.run(counting(equal), partitioner=partitioner, reducers=7, split_size=split_size)
            assert [count for _, count in result] == [len(equal)]


def test_hash_picks_the_same_reducers_in_every_process():
    code = """if True:
        import minimr
        plan = minimr.partitioner("hash").plan([], 1000)
        print(*map(plan.reducer_for, ["oak", None, ("elm", None), b"ash", frozenset("fir"), float("nan")]))
    """
    first, second = (python("-c", code, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12")
    assert first == second
    assert len(Counter(first.split())) == 6


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ([1], "type list.*a tuple"),
        (("a", [1]), "type list.*a tuple"),
        ({1}, "type set.*a frozenset"),
        ({"a": 1}, "type dict"),
        (Mutable(1), "type Mutable.*frozen dataclass"),
        (Point([1]), "type list"),
        (range(3), "type range"),
    ],
)
def test_what_cannot_be_a_key_is_named(inline, key, words):
    for partitioner in ("auto", "hash"):
        with pytest.raises(minimr.JobFailed, match=words):
            inline.run(counting([key]), partitioner=partitioner, reducers=1)
