import random
from collections import namedtuple
from datetime import date
from decimal import Decimal
from operator import itemgetter

import pytest
from support import PARTITIONERS, everywhere, tasks_of

import minimr
from minimr import Job, records

Sale = namedtuple("Sale", "day price")
_rng = random.Random(3)
ROWS = [{"id": n, "shop": _rng.choice("abc"), "unit price": _rng.randrange(9)} for n in range(120)]
PAIRS = [(row["shop"], row["unit price"]) for row in ROWS]
LAYOUTS = [{}, {"reducers": 7, "split_size": 1500}, {"reducers": 2, "memory": 2000}]


def test_a_step_reads_the_one_before_it(engine):
    steps = [{"reduce": "count"}, {"map": lambda pair: [(pair[1], pair[0])], "reduce": list, "sort": True}]
    result = engine.run(Job(input=records((letter, 1) for letter in "abacb"), steps=steps))
    assert [(count, sorted(letters)) for count, letters in result] == [(1, ["c"]), (2, ["a", "b"])]
    assert [step["name"] for step in result.record["steps"]] == ["reduce", "map+reduce"]


def test_a_named_step_can_be_read_by_several_later_ones(engine):
    steps = [
        {"name": "rows", "input": records(ROWS)},
        {"name": "best", "map": lambda row: [(row["shop"], row["unit price"])], "reduce": max},
        {"name": "tops", "map": lambda pair: [{"shop": pair[0], "unit price": pair[1]}]},
        {
            "join": {
                "left": {
                    "path": "step:rows",
                    "key": ["shop", "unit price"],
                    "where": lambda row: row["id"] > 9,
                },
                "right": {"path": "step:tops", "key": ["shop", "unit price"]},
                "how": "semi",
            },
            "order_by": "id",
        },
    ]
    best = {shop: max(price for other, price in PAIRS if other == shop) for shop in "abc"}
    assert list(engine.run(Job(steps=steps))) == [r for r in ROWS[10:] if r["unit price"] == best[r["shop"]]]


def test_records_keep_their_types_between_steps_also_past_an_output(engine, tmp_path):
    sales = [Sale(date(2020, 1, day), Decimal("0.10") * day) for day in (1, 2)]
    steps = [{"input": records(sales), "output": tmp_path / "middle.tsv"}, {"map": lambda sale: [[sale]]}]
    assert repr(list(engine.run(Job(steps=steps)))) == repr([[sale] for sale in sales])
    assert (tmp_path / "middle.tsv").read_text() == "2020-01-01\t0.10\n2020-01-02\t0.20\n"


def test_a_late_failure_publishes_no_earlier_output(inline, tmp_path):
    steps = [{"input": records([0]), "output": tmp_path / "middle"}, {"map": lambda n: [1 / n]}]
    with pytest.raises(minimr.JobFailed, match="ZeroDivisionError"):
        inline.run(Job(steps=steps))
    assert not (tmp_path / "middle").exists()


def test_each_step_may_have_its_own_partitioner(inline):
    steps = [{"input": records(PAIRS), "reduce": sum, "partitioner": "greedy"}, {"reduce": sum}]
    result = inline.run(Job(steps=steps, partitioner="hash"))
    assert [step["partitioner"] for step in result.record["steps"]] == ["greedy", "hash"]


@pytest.mark.parametrize("partitioner", ["auto", "skd"])
def test_sort_orders_the_keys_across_all_parts(engine, tmp_path, partitioner):
    keys = random.Random(0).choices(range(200), k=600)
    job = Job(input=records([(key, 1) for key in keys]), reduce=sum, sort=True, output=tmp_path / "out")
    engine.run(job, partitioner=partitioner, reducers=5, split_size=20_000)
    parts = [path.read_text() for path in sorted((tmp_path / "out").glob("part-*"))]
    assert len(parts) >= 5
    assert "".join(parts) == "".join(f"{key}\t{keys.count(key)}\n" for key in sorted(set(keys)))


@pytest.mark.parametrize("partitioner", ["hash", "greedy"])
def test_sort_needs_a_range_partitioner(inline, partitioner):
    with pytest.raises(minimr.InvalidJob, match=f"auto or skd, not {partitioner}"):
        inline.run(Job(input=records(PAIRS), reduce=sum, sort=True), partitioner=partitioner)


@pytest.mark.parametrize(
    ("data", "order_by", "key"),
    [
        (ROWS, ["unit price desc", "SHOP"], lambda row: (-row["unit price"], row["shop"])),
        (ROWS, "shop DESC", lambda row: -ord(row["shop"])),
        (ROWS, lambda row: row["id"] % 7, lambda row: row["id"] % 7),
        (PAIRS, ["1 desc", 0], lambda pair: (-pair[1], pair[0])),
        ([Sale(*pair) for pair in PAIRS], "price asc", itemgetter(1)),
        ([3, None, "a", 1], 0, [None, 1, 3, "a"].index),
    ],
)
@pytest.mark.parametrize("limit", [None, 0, 10, 1000])
def test_order_by_and_limit_equal_a_stable_sort(inline, data, order_by, key, limit):
    for settings in LAYOUTS:
        result = inline.run(Job(input=records(data), order_by=order_by, limit=limit), **settings)
        assert list(result) == sorted(data, key=key)[:limit], settings


@pytest.mark.parametrize("partitioner", PARTITIONERS)
def test_a_top_n_after_a_reduce(engine, partitioner):
    job = Job(input=records([(n % 10, n) for n in range(100)]), reduce=sum, order_by="1 desc", limit=2)
    assert list(engine.run(job, partitioner=partitioner, reducers=3)) == [(9, 540), (8, 530)]


def test_order_by_names_a_column_that_is_not_there(inline):
    with pytest.raises(minimr.MinimrError, match="Did you mean 'shop'"):
        inline.run(Job(input=records(ROWS), order_by="shops"))


@pytest.mark.parametrize("settings", LAYOUTS)
def test_limit_alone_keeps_the_first_records(inline, settings):
    assert list(inline.run(Job(input=records(ROWS), limit=50), **settings)) == ROWS[:50]
    job = Job(input=records((n % 20, 1) for n in range(60)), reduce=sum, sort=True, limit=4)
    assert list(inline.run(job, **settings)) == [(n, 3) for n in range(4)]


@pytest.mark.parametrize(("order", "key"), [(True, None), (lambda n: -(n // 3), lambda n: -(n // 3))])
def test_sort_values_everywhere(inline, order, key):
    data = PAIRS[:15]
    expected = {shop: sorted((n for other, n in data if other == shop), key=key) for shop, _ in data}
    for number, settings in enumerate(everywhere()):
        reducer = list if number % 3 else lambda shop, values: [(shop, list(values))]
        assert (
            dict(inline.run(Job(input=records(data), reduce=reducer, sort_values=order), **settings))
            == expected
        )


def test_sort_values_past_memory(engine):
    values = random.Random(4).sample(range(8000), 8000)
    job = Job(
        input=records(("k", value) for value in values),
        reduce=lambda key, ordered: [(list(ordered) == list(range(8000)), ordered[4321], len(ordered))],
        sort_values=True,
    )
    result = engine.run(job, memory=100_000)
    assert list(result) == [(True, 4321, 8000)]
    assert any(task["bytes_spilled"] for task in tasks_of(result, "reduce"))


def nothing(record):
    return None


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"reduce": "mean", "sort": True},
        {"reduce": lambda key, values: [1], "sort_values": True},
        {"reduce": sum, "order_by": "1 desc", "limit": 3},
        {"order_by": "name"},
        {"limit": 3},
        {"join": {"left": {"path": "step:first", "key": "k"}, "right": {"path": "step:first", "key": "k"}}},
    ],
)
def test_no_records_give_an_empty_result(inline, tmp_path, keys):
    (tmp_path / "empty.txt").touch()
    firsts = [
        {"input": records([])},
        {"input": tmp_path / "empty.txt"},
        {"input": records([1]), "map": nothing},
    ]
    for first in firsts:
        job = Job(steps=[{"name": "first", **first}, keys])
        for partitioner in ("auto", "skd") if "sort" in keys else PARTITIONERS:
            assert list(inline.run(job, partitioner=partitioner, reducers=3)) == []
    assert list(inline.run(job, output=tmp_path / "out")) == []
    assert (tmp_path / "out/_SUCCESS").exists()


def test_lists_are_ordered_like_tuples(inline):
    values = [[2, [1]], [1, [9]], [1, [3]]]
    by_value = minimr.Job(input=minimr.records([("k", v) for v in values]), reduce=list, sort_values=True)
    assert list(inline.run(by_value)) == [("k", sorted(values))]
    by_column = minimr.Job(input=minimr.records([{"v": v} for v in values]), order_by="v desc")
    assert [row["v"] for row in inline.run(by_column)] == sorted(values, reverse=True)
