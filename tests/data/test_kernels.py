"""The Arrow kernels give what the Python ones give, also where Arrow by itself would differ."""

import enum
import math
import operator
import pickle
import random
import subprocess
import sys
from collections import defaultdict
from datetime import date, datetime
from decimal import Decimal
from fractions import Fraction
from itertools import pairwise

import numpy
import pytest
from support import tasks_of

import minimr
from minimr.data import kernels
from minimr.data.batch import Tuples
from minimr.data.column import Descending, compacted, concat, has_arrays, take, values_of
from minimr.data.kernels import arrow, python
from minimr.data.typed import typed, typed_keys
from minimr.keys import rank


class Level(enum.IntEnum):
    LOW = 1


PLAIN = {
    "int": [0, 1, -1, 255, 4096, 10**12],
    "wide int": [0, 2**63 - 1, -(2**63), 2**53 + 1, 2**53],
    "float": [0.0, -0.0, 5e-324, 1.5, -1.5, 1e308, math.inf, -math.inf],
    "text": ["", "a", "a\0", "a\x01", "ab", "é", "\uffff", "\U0001f600"],
    "bytes": [b"", b"a", b"\0", b"\xff", b"a\xff"],
    "bool": [True, False],
    "date": [date.min, date(1969, 12, 31), date(2026, 2, 1), date.max],
}
# Each is something that `pyarrow.array` would change, or refuse, beside the values of some plain type.
ODD = [
    None, 2.5, 1, True, "a", b"b", datetime(2026, 2, 1, 3), Level.LOW, Decimal("1.5"), "\ud800", 2**63, math.nan,
    float("nan"), (1, "a"),
]  # fmt: skip


def column(rng, size):
    pool = rng.choice(list(PLAIN.values())) + rng.choice([[], [], [None], [rng.choice(ODD)]])
    return rng.choices(pool, k=size)


def exactly(values):
    return [(type(value), repr(value)) for value in values]


@pytest.mark.parametrize("seed", range(60))
def test_values_come_back_as_they_were(seed):
    rng = random.Random(seed)
    first, second = column(rng, 30), column(rng, 30)
    records = rng.choice(
        [first, list(zip(first, second)), [{"a": a, "b": [b]} for a, b in zip(first, second)]]
    )
    records += rng.choice([[], [{"c": 1}], [(1, 2, 3)]])
    both = concat([typed(records, True), typed(second, True), typed(records, False)])
    loaded = pickle.loads(pickle.dumps(compacted(take(both, range(3, len(both))))))
    assert exactly(values_of(loaded)) == exactly([*records, *second, *records][3:])


@pytest.mark.parametrize("name", PLAIN)
def test_plain_values_become_arrays_and_a_slice_is_pickled_alone(name):
    array = typed([*PLAIN[name], None] * 1000, True)
    assert has_arrays(array) and len(pickle.dumps(compacted(take(array, range(5, 9))))) < 400


@pytest.mark.parametrize("seed", range(120))
def test_grouping_and_finding(seed):
    rng = random.Random(seed)
    size = rng.choice([9, 60, 60, 5000])
    parts = [
        column(rng, size) if rng.random() < 0.8 else rng.choices(range(10**7), k=size)
        for _ in range(rng.randint(1, 3))
    ]
    parts = [Descending([part], size) if rng.random() < 0.3 else part for part in parts]
    keys = typed_keys(Tuples(parts, size) if len(parts) > 1 else parts[0], True)
    ranks = list(map(rank, values_of(keys)))
    order, bounds = kernels.group(keys)
    assert list(order) == sorted(range(size), key=ranks.__getitem__)
    assert (list(order), list(bounds)) == python.group(values_of(keys))
    assert len(bounds) - 1 == len(set(ranks))
    firsts = [order[bound] for bound in bounds[:-1]][::2]
    positions = {ranks[row]: number for number, row in enumerate(firsts)}
    for is_reused in (False, True):
        found = kernels.finder(take(keys, firsts), is_reused)(keys)
        assert list(found) == [positions.get(own, len(firsts)) for own in ranks]


UNIQUE = {
    "floats": lambda rng: rng.choice(
        [rng.uniform(-1, 1) * 10.0 ** rng.randint(-300, 300)] * 999 + [0.0, -0.0]
    ),
    "texts": lambda rng: "".join(rng.choices("\0ab\x7fé\U0001f600", k=rng.choice([0, 3] + [9, 14] * 400))),
    "texts that start alike": lambda rng: f"https://example.org/{'a' * rng.choice([0, 9])}{rng.random()}",
    "bytes": lambda rng: rng.randbytes(rng.randint(2, 9)),
}


@pytest.mark.parametrize("kind", UNIQUE)
@pytest.mark.parametrize("descends", [False, True])
@pytest.mark.parametrize("repeats", [50, 10_000])
def test_grouping_many_keys(kind, descends, repeats):
    rng = random.Random(0)
    values = [UNIQUE[kind](rng) for _ in range(5000)]
    values += rng.choices(values, k=repeats)
    keys = typed_keys(Descending([values], len(values)) if descends else values, True)
    order, bounds = kernels.group(take(keys, range(1, len(values))))
    assert list(order) == sorted(range(len(values) - 1), key=values[1:].__getitem__, reverse=descends)
    assert len(bounds) - 1 == len(set(values[1:]))


@pytest.mark.parametrize("seed", range(40))
def test_extremes_are_the_first_least_and_greatest(seed):
    rng = random.Random(seed)
    close = [1.0, 1.0 + 2e-16, 1.0 + 5e-16, -1e300], ["prefix-1-a", "prefix-1-b", "prefix-1-ab", "z"]
    pools = rng.choices([*PLAIN.values(), *close], k=rng.randint(1, 3))
    values = list(zip(*(rng.choices(pool, k=200) for pool in pools)))
    bounds = [0, *sorted(rng.sample(range(1, 200), rng.choice([0, 5, 100]))), 200]
    for pick in (min, max):
        expected = [pick(range(*own), key=values.__getitem__) for own in pairwise(bounds)]
        assert list(kernels.extremes(typed(values, True), bounds, pick is max)) == expected


def test_repeated_dates_times_and_decimals_come_back_as_they_were():
    pyarrow = pytest.importorskip("pyarrow")
    for pool in (PLAIN["date"], [datetime(2026, 2, 1, 3), datetime.min], [Decimal("1.50"), Decimal("-0.01")]):
        values = [*pool, None] * 200
        assert exactly(values_of(pyarrow.array(values)[1:])) == exactly(values[1:])


@pytest.mark.parametrize("seed", range(10))
def test_members(seed):
    rng = random.Random(seed)
    bounds = [0, *sorted(rng.choices(range(50), k=20))]
    chosen = rng.choices(range(20), k=rng.choice([0, 1, 40]))
    assert tuple(map(list, arrow.members(bounds, chosen))) == python.members(bounds, chosen)
    assert list(arrow.bounds_of(bounds, chosen)) == python.bounds_of(bounds, chosen)
    assert list(arrow.group_numbers(bounds)) == python.group_numbers(bounds)


NUMBERS = {
    "ints that would wrap": lambda rng: rng.choice([2**62, 2**62 - 1, 5]),
    "ints": lambda rng: rng.randrange(-9, 10**9),
    "prices": lambda rng: round(rng.uniform(-1000, 1000), 2),
    "floats that cancel": lambda rng: rng.choice([1e16, -1e16, 1.0, 1e-16, -0.0]),
    "floats far apart": lambda rng: rng.uniform(-1, 1) * 10.0 ** rng.randint(-200, 200),
    "ints, then floats": lambda rng: rng.choice([1] * 200 + [0.1]),
}


@pytest.mark.parametrize("kind", NUMBERS)
@pytest.mark.parametrize("setting", ["arrow", "python"])
def test_built_in_reducers_are_exact(inline, setting, kind):
    rng, groups = random.Random(1), defaultdict(list)
    rows = [{"k": rng.choice([0, rng.randrange(400)]), "v": NUMBERS[kind](rng)} for _ in range(3000)]
    for row in rows:
        groups[row["k"]].append(row["v"])
    expected = []
    for key, values in sorted(groups.items()):
        total = sum(map(Fraction, values))
        total = float(total) if float in map(type, values) else int(total)
        expected.append((key, total, total / len(values), min(values), max(values)))
    names = {name: ("v", name) for name in ("sum", "mean", "min", "max")}
    chain = minimr.records(rows).group_by("k").aggregate(**names).order_by("k")
    for memory in (40_000, "1GB"):
        found = inline.run(chain, kernels=setting, split_size=9000, memory=memory, reducers=3)
        assert exactly(tuple(row.values()) for row in found) == exactly(expected)


def test_nan_is_one_key_and_the_greatest_value_and_zero_is_one_key(inline):
    pairs = [(key, value) for key in (math.nan, -math.nan, 0.0, -0.0) for value in (1.0, math.nan, 2.0)] * 4
    found = inline.run(minimr.records(pairs).reduce_by_key(max).order_by(0), kernels="arrow")
    assert repr(list(found)) == "[(0.0, nan), (nan, nan)]"


def test_a_join_carries_lists_and_gives_each_row_its_own(inline):
    left, right = [{"k": n % 2} for n in range(20)], [{"k": n, "tags": [n]} for n in range(10)]
    for settings in ({}, {"reducers": 2}):
        chain = (
            minimr.records(left)
            .join(minimr.records(right), "k")
            .map(lambda row: row["tags"].append(0) or row["tags"])
        )
        assert sorted(inline.run(chain, kernels="arrow", **settings)) == [[0, 0]] * 10 + [[1, 0]] * 10


def test_distinct_goes_by_pythons_equality(inline):
    values = [Decimal(1), numpy.int64(1), numpy.int64(2), Decimal(2), 1.0, 3]
    assert list(inline.run(minimr.records(values).distinct())) == [1, 2, 3]


def test_a_record_keeps_what_its_parts_share(engine):
    class Token:
        def __init__(self, text):
            self.text = text

    def tokens(number):
        text = "x" * 80_000
        return number, [Token(text) for _ in range(4000)]

    chain = minimr.records([0, 1]).map(tokens).reduce_by_key(lambda key, values: list(values))
    result = engine.run(chain)
    assert [len({id(token.text) for token in own}) for own in result] == [1, 1]
    assert sum(task["bytes_spilled"] for task in tasks_of(result)) < 1_000_000


IMPORTS = """
import sys
if "blocked" in sys.argv:
    sys.modules["pyarrow"] = None
import minimr
def pairs(n):
    return [((n % 7, str(n % 3)), n / 8) for n in range(n)]
for size, settings in ((100, {}), (120_000, {"memory": "64MB"}), (120_000, {})):
    sums = minimr.records([size]).flat_map(pairs).reduce_by_key(sum)
    chain = sums.join(sums, 0).order_by(lambda pair: -pair[0][1]).distinct()
    joined = chain.collect(workers=0, **settings)
    is_right = sum(pair[0][1] for pair in joined) == size * (size - 1) / 16
    print(len(joined), is_right, sys.modules.get("pyarrow") is not None)
print("pandas" in sys.modules)
"""


@pytest.mark.parametrize("blocked", [False, True])
def test_pyarrow_is_imported_only_where_it_pays_and_is_not_required(blocked):
    ran = subprocess.run([sys.executable, "-c", IMPORTS, "blocked" * blocked], capture_output=True, text=True)
    assert ran.stdout.splitlines() == ["21 True False", "21 True False", f"21 True {not blocked}", "False"], (
        ran.stderr
    )


@pytest.mark.parametrize("most", [3, 2**40])
def test_a_function_of_two_counts(most):
    rng = random.Random(most)
    first, second = (rng.choices([0, 1, most], k=50) for _ in range(2))
    assert list(arrow.of_pairs(operator.mul, first, second)) == python.of_pairs(operator.mul, first, second)
    assert list(arrow.running(first)) == python.running(first)
