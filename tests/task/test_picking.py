"""Fields of the records that a function makes, whatever kinds those are, and dropping records before their copy."""

import math
import random
from collections import defaultdict, namedtuple
from dataclasses import dataclass

import pytest
from support import tasks_of

import minimr
from minimr.keys import rank

Hit = namedtuple("Hit", "url size")


@dataclass
class Visit:
    url: str
    size: int


KINDS = [
    Hit,
    Visit,
    lambda url, size: {"url": url, "size": size},
    lambda url, size: {"size": size, "more": [], "url": url},
    lambda url, size: {"URL": url, "size": size},
    lambda url, size: defaultdict(list, url=url, size=size),
]


@pytest.mark.parametrize("seed", range(12))
def test_fields_of_records_whose_kind_changes(inline, seed):
    rng = random.Random(seed)
    by_position = seed % 3 == 0
    kinds = [Hit, lambda *both: both, lambda *both: list(both)] if by_position else KINDS
    given = [(rng.randrange(len(kinds)), rng.choice("abc"), rng.randrange(99)) for _ in range(100)]
    given.sort(key=lambda own: own[0] * (seed % 2))
    url, size = (0, -1) if by_position else ("url", "size")
    hits = minimr.records(given).map(lambda own: kinds[own[0]](*own[1:]))
    expected = {key: [own[2] for own in given if own[1] == key] for key in "abc"}
    assert dict(inline.run(hits.group_by(url, size).reduce("list"))) == expected
    found = inline.run(hits.group_by([lambda hit: 0, url], size).reduce("list"))
    assert {key: sizes for (_, key), sizes in found} == expected


POOLS = [
    [250, 251, *range(500)],
    [*range(9), 2.5, True, None, math.nan],
    ["a", "ab", "b" * 100, b"a", (1, "a")],
]
POOLS.append([(5, 5), (5, 6), *((n // 9, n % 9) for n in range(99)), (), 3, ("a",), ((1,), 2)])


def refilled(values):
    record = {}
    for number, value in values:
        record.update(key=value, number=number)
        yield record


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("kernels", ["python", "arrow"])
def test_the_top_and_the_distinct_records_of_a_function(inline, seed, kernels):
    rng = random.Random(seed)
    values = list(enumerate(rng.choices(POOLS[seed % 4][:2], k=400) + rng.choices(POOLS[seed % 4], k=400)))
    made = minimr.records(range(0, 800, 2)).flat_map(lambda at: refilled(values[at : at + 2]))
    key = rng.choice(["key", lambda record: record["key"]])

    def numbers(data):
        result = inline.run(data, kernels=kernels, memory="1MB", split_size="1MB")
        assert sum(task["records_out"] for task in tasks_of(result, "map")[:1]) == 800
        return [record["number"] for record in result]

    descends = key == "key" and rng.random() < 0.5
    ordered = sorted(values, key=lambda own: rank(own[1]), reverse=descends)
    top = made.order_by("key desc" if descends else key).limit(7)
    assert numbers(top) == [number for number, _ in ordered[:7]]
    firsts = {rank(value): number for number, value in reversed(values)}
    assert numbers(made.distinct(key)) == sorted(firsts.values())
