"""Each method of a chain, on every back end."""

import asyncio
import gc
import inspect
import operator
import os
import re
import threading
import time
from collections import namedtuple
from dataclasses import dataclass
from statistics import median

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from faults import names_in
from projects import python, write_files
from support import cli, tasks_of

import minimr
from minimr import InvalidJob, Job, JobFailed, read, records
from minimr.data import batch

SALES = [
    {"shop": "a", "qty": 1, "price": 2.5},
    {"shop": "b", "qty": 2, "price": None},
    {"shop": "a", "qty": 3, "price": 0.5},
    {"shop": None, "qty": 4},
]


@pytest.fixture
def sales(tmp_path):
    (tmp_path / "sales.csv").write_text("Shop,qty,note\n" + "".join(f"s{n % 3},{n},x\n" for n in range(30)))
    return read(tmp_path / "sales.csv", types={"qty": int})


def test_all_between_two_shuffles_is_one_task_and_pickles_nothing(engine):
    chain = (
        records(range(10))
        .map(lambda n: (threading.Lock(), n))
        .filter(lambda pair: pair[1] % 2)
        .flat_map(lambda pair: [(pair[1] % 3, 1)])
        .reduce_by_key(sum)
        .map(lambda pair: (threading.Lock(), pair))
        .map(lambda held: held[1])
    )
    result = engine.run(chain, reducers=1)
    assert sorted(result) == [(0, 2), (1, 2), (2, 1)]
    assert [task["kind"] for task in tasks_of(result)] == ["map", "reduce"]
    assert [step.get("fused", False) for step in result.record["steps"]] == [True] * 3 + [False] + [True] * 2


def test_a_dataset_is_lazy_and_can_be_used_again(inline):
    calls = []
    doubled = records(iter([1, 2])).map(lambda n: calls.append(n) or 2 * n)
    assert calls == []
    with inline:
        assert (doubled.collect(), doubled.count(), doubled.take(1), list(doubled)) == (
            [2, 4],
            2,
            [2],
            [2, 4],
        )
        calls.clear()
        assert doubled.union(doubled).collect() == [2, 4, 2, 4] and calls == [1, 2]


def test_actions_use_the_engine_of_their_with_block():
    pids = records([0]).map(lambda _: os.getpid())
    with minimr.Engine(workers=1):
        assert pids.collect() == pids.collect() != [os.getpid()]
        assert pids.collect(workers=0) == [os.getpid()]


def test_aggregate_passes_over_none(engine):
    chain = (
        records(SALES)
        .group_by("shop")
        .aggregate(
            n="count", priced=("price", "count"), total=("price", sum), all=("qty", list), mid=("qty", median)
        )
    )
    assert list(engine.run(chain.order_by("shop"))) == [
        {"shop": None, "n": 1, "priced": 0, "total": None, "all": [4], "mid": 4},
        {"shop": "a", "n": 2, "priced": 2, "total": 3.0, "all": [1, 3], "mid": 2},
        {"shop": "b", "n": 1, "priced": 0, "total": None, "all": [2], "mid": 2},
    ]
    assert list(engine.run(records(SALES).aggregate(most=(lambda sale: -sale["qty"], "max")))) == [
        {"most": -1}
    ]
    assert list(engine.run(records([]).aggregate(n="count", s=("x", "sum")))) == [{"n": 0, "s": None}]
    by_function = records(SALES).group_by(lambda sale: sale["qty"] % 2).aggregate(mean=("qty", "mean"))
    assert list(engine.run(by_function.order_by("key"))) == [{"key": 0, "mean": 3}, {"key": 1, "mean": 2}]


Point = namedtuple("Point", "x y")


@dataclass
class Box:
    size: list


def test_distinct_takes_any_equal_records(engine):
    given = [
        {"a": 1, "b": [2]},
        {"b": [2.0], "a": 1},
        [1],
        (1,),
        Point(1, 2),
        (1, 2),
        Box([1]),
        Box([1]),
        {1},
        {1},
    ]
    assert list(engine.run(records(given).distinct())) == [given[n] for n in (0, 2, 3, 4, 6, 8)]
    assert list(engine.run(records([Point(2, 0), Point(1, 1), Point(2, 2)]).distinct("x"))) == [
        (2, 0),
        (1, 1),
    ]


def test_a_join_of_other_records_than_dicts_gives_pairs(engine):
    totals = records([("a", 1), ("a", 2), ("b", 5)]).reduce_by_key(sum)
    shops = records([{"id": "a"}, {"id": "c"}])
    assert sorted(engine.run(totals.join(shops, 0, "id", how="full")), key=repr) == [
        (("a", 3), {"id": "a"}),
        (("b", 5), None),
        (None, {"id": "c"}),
    ]
    assert list(engine.run(totals.join(shops, 0, "id", how="anti"))) == [("b", 5)]
    assert list(engine.run(records("ab").join(records([1]), how="cross"))) == [("a", 1), ("b", 1)]
    assert (
        list(engine.run(shops.join(shops.limit(1), how="cross").select("id_right")))
        == [{"id_right": "a"}] * 2
    )


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_frame_gives_its_rows(engine, frame):
    columns = {"a": [1, 2, 3], "b": ["x", None, "z"]}
    result = engine.run(records(frame(columns)), split_size=100)
    assert list(result) == [{"a": 1, "b": "x"}, {"a": 2, "b": None}, {"a": 3, "b": "z"}]
    pd.testing.assert_frame_equal(result.to_pandas(), pd.DataFrame(columns))


@pytest.mark.parametrize(
    ("format", "function"),
    [
        ("list", lambda rows: [{"n": len(rows), "sum": sum(row["qty"] for row in rows)}]),
        ("pandas", lambda frame: pd.DataFrame({"n": [len(frame)], "sum": [frame["qty"].sum()]})),
        ("arrow", lambda table: pa.table({"n": [len(table)], "sum": [sum(table["qty"].to_pylist())]})),
    ],
)
def test_map_batches(engine, sales, format, function):
    for chain in (sales, sales.map(dict)):
        assert list(engine.run(chain.map_batches(function, 20, format), takeover=False)) == [
            {"n": 20, "sum": 190},
            {"n": 10, "sum": 245},
        ]


@pytest.mark.parametrize(
    ("format", "function"),
    [
        ("pandas", lambda frame: frame.assign(b=frame["a"] * 2)),
        ("arrow", lambda t: t.append_column("b", t["a"])),
    ],
)
def test_parquet_passes_through_batches_without_becoming_python_values(
    inline, tmp_path, monkeypatch, format, function
):
    pq.write_table(
        pa.table({"a": pa.array(range(5000), "int16"), "unread": ["x"] * 5000}), tmp_path / "in.parquet"
    )
    monkeypatch.setattr(batch.Batch, "records", None)
    monkeypatch.setattr(batch.Batch, "columns", None)
    inline.run(
        read(tmp_path / "in.parquet").select("a").map_batches(function, 999, format),
        output=tmp_path / "o.parquet",
    )
    table = pq.read_table(tmp_path / "o.parquet")
    assert table.schema == pa.schema({"a": "int16", "b": "int16"}) and table["a"].to_pylist() == list(
        range(5000)
    )


def test_calls_on_threads_overlap_and_keep_their_order(engine):
    meeting = minimr.per_worker(lambda: threading.Barrier(4, timeout=30))

    def together(n):
        meeting().wait()
        time.sleep(0.001 * (3 - n % 4))
        minimr.increment("calls")
        return n * n

    result = engine.run(records(range(16)).map(together, threads=4), takeover=False)
    assert (list(result), result.counters) == ([n * n for n in range(16)], {"calls": 16})


def test_async_functions(engine, sales):
    async def is_odd(row):
        await asyncio.sleep(0.001 * (row["qty"] % 3))
        return row["qty"] % 2

    async def twice(row):
        yield row["qty"]
        yield os.path.basename(minimr.current_file())

    found = list(engine.run(sales.filter(is_odd, threads=8).flat_map(twice)))
    assert found == [item for n in range(1, 30, 2) for item in (n, "sales.csv")]


def fails_on_17(row):
    return [1 / (row["qty"] - 17)]


def generates_until_17(row):
    yield 1 / (row["qty"] - 17)


@pytest.mark.parametrize(
    ("step", "chain"),
    [
        ("map(fails_on_17)", lambda sales: sales.map(dict).map(fails_on_17)),
        ("map(fails_on_17)", lambda sales: sales.map(fails_on_17, threads=3)),
        ("map(fails_on_17)", lambda sales: sales.map(dict, threads=3).select("qty").map(fails_on_17)),
        ("filter(fails_on_17)", lambda sales: sales.filter(fails_on_17).order_by("qty")),
        ("flat_map(fails_on_17)", lambda sales: sales.flat_map(fails_on_17).map(str)),
        ("flat_map(generates_until_17)", lambda sales: sales.map(dict).flat_map(generates_until_17).map(str)),
        ("group_by(lambda)", lambda sales: sales.group_by(lambda row: fails_on_17(row)[0], "qty").list()),
        ("distinct", lambda sales: sales.distinct(fails_on_17)),
        ("order_by", lambda sales: sales.order_by(fails_on_17)),
        ("join(lambda)", lambda sales: sales.join(records([{"k": 1}]), lambda row: fails_on_17(row)[0], "k")),
    ],
)
def test_an_error_names_the_step_file_line_and_record(engine, sales, step, chain):
    with pytest.raises(JobFailed, match="ZeroDivisionError") as failure:
        engine.run(chain(sales))
    assert f"in the step {step!r}" in str(failure.value)
    assert "sales.csv, line 19, on the record {'Shop': 's2', 'qty': 17" in str(failure.value)


@pytest.mark.parametrize("before", [lambda sales: sales, lambda sales: sales.map(dict)])
def test_a_batch_that_fails_is_not_called_again_and_is_named_by_its_lines(inline, sales, before):
    calls = []
    with pytest.raises(JobFailed, match="ZeroDivisionError") as failure:
        inline.run(
            before(sales).map_batches(lambda rows: calls.append(1) or list(map(fails_on_17, rows)), 12)
        )
    assert re.search(
        r"(?s)batch of 12 records that ends in \S*sales.csv, line 25.*sales.csv, line 14,", str(failure.value)
    )
    assert len(calls) == 2 and "in the step 'map_batches(lambda)'" in str(failure.value)


def test_reducers_that_only_look_pairwise_are_accepted():
    own_max = eval("lambda a, b: max(a, b)", {"max": lambda key, values: [values[-1]]})
    pairs = records([("k", [1]), ("k", [2])])
    assert pairs.reduce_by_key(own_max).collect(workers=0) == [[2]]
    assert pairs.reduce_by_key(lambda a, b: b[0] + b[1]).collect(workers=0) == [1, 2]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda d: d.map(3), "expected a function"),
        (lambda d: d.map(lambda a, b: 0), r"called with \(record\)"),
        (lambda d: d.map(generates_until_17), "yields. Use `flat_map`"),
        (lambda d: d.filter(generates_until_17), "yields. Use `flat_map`"),
        (lambda d: d.reduce_by_key(operator.add), "all its values"),
        (lambda d: d.reduce_by_key(lambda x, y: x + y), "not two values"),
        (lambda d: d.reduce_by_key(lambda x, y: (x[0] + y[0], x[1] + y[1])), "not two values"),
        (lambda d: d.group_by("a").reduce(lambda x, y: max(x, y)), "not two values"),
        (lambda d: d.reduce_by_key(lambda k, v: [v], combine=lambda x, y: x + y), "not two values"),
        (lambda d: d.count(output="a.csv"), r"use \.write"),
        (lambda d: d.write("a", fromat="csv"), "Did you mean 'format'"),
        (lambda d: read("a.csv", workers=2), "Pass it to the action"),
        (lambda d: d.map(str, threads=0), "`threads` is a whole number"),
        (lambda d: d.map_batches(list, format="torch"), "list, pandas, arrow or numpy"),
        (lambda d: d.map_batches(list, size=0), "`size`"),
        (lambda d: d.select(), "names of one or more columns"),
        (lambda d: d.select("a").order_by("b"), "no column 'b'"),
        (lambda d: d.sample(10), "from 0 to 1"),
        (lambda d: d.union([1]), "takes a Dataset"),
        (lambda d: d.group_by(None), "expected a column"),
        (lambda d: d.group_by("a").aggregate(n="cnt"), "is `count`, or a value and a reducer"),
        (lambda d: d.group_by("a").aggregate(n=("b", "summ")), "Did you mean 'sum'"),
        (lambda d: d.group_by("a").aggregate(a="count"), "'a' twice"),
        (lambda d: d.reduce_by_key(sum, combine=lambda k, v: v), "takes no `combine`"),
        (lambda d: d.join(d), "needs the key"),
        (lambda d: d.join(d, "a", how="cross"), "has no key"),
        (lambda d: d.join(d, "a", how="outer"), "is one of inner"),
        (lambda d: d.join(d, ["a", "b"], "a"), "differ in length"),
        (lambda d: d.order_by(), "expected a column"),
        (lambda d: d.limit(-1), "at least 0"),
        (lambda d: read("a.csv", tpyes={}), "Did you mean 'types'"),
    ],
)
def test_a_bad_call_is_refused_at_once(call, words):
    with pytest.raises(InvalidJob, match=words):
        call(records([]))


def test_a_wrong_column_is_refused_before_any_work_or_else_once_no_record_has_it(inline, sales):
    with pytest.raises(InvalidJob, match="Did you mean 'qty'"):
        inline.run(sales.filter(pytest.fail).group_by("shop").aggregate(n=("qtty", "sum")))
    with pytest.raises(JobFailed, match=r"No record has the column 'qtty'\. Did you mean 'qty'"):
        inline.run(sales.map(dict).select("qtty"))


def test_take_does_not_read_every_file(inline, tmp_path):
    write_files(tmp_path, {f"in/{n:02}.txt": "a\nb\n" for n in range(40)})
    assert len(tasks_of(inline.run(read(tmp_path / "in").limit(3), split_size=4), "map")) < 10


def counted(n):
    minimr.increment("calls")
    return n


def test_a_cache_is_computed_once_and_goes_with_its_dataset(engine, tmp_path):
    scratch = {"scratch": tmp_path / "scratch"}
    state = records(range(100)).map(counted).cache()
    assert engine.run(state.limit(1), **scratch).counters == {"calls": 100}
    for _ in range(3):
        state = state.map(lambda n: n + 1).cache()
        assert engine.run(state.aggregate(n="count"), **scratch).counters == {}
    assert list(engine.run(state, **scratch)) == list(range(3, 103))
    assert len(list((tmp_path / "scratch").glob("*/0"))) == 1
    del state
    gc.collect()
    assert names_in(tmp_path / "scratch") == []


def test_a_lost_cache_is_made_again(processes, tmp_path):
    cached = records(range(5)).map(counted).cache()
    processes.run(cached, scratch=tmp_path)
    for chain in (cached, cached.map(abs)):
        next(tmp_path.glob("*/0")).write_bytes(b"damaged")
        result = processes.run(chain, scratch=tmp_path)
        assert (list(result), result.counters) == ([0, 1, 2, 3, 4], {"calls": 5})


def test_a_cache_of_a_scripts_objects_outlasts_its_workers():
    code = """
import dataclasses, minimr
@dataclasses.dataclass
class Item:
    n: int
items = minimr.records([1, 2]).map(Item).cache()
print(items.count(workers=1), items.map(lambda item: item.n).collect(workers=1))
"""
    assert python("-c", code) == "2 [1, 2]\n"


def test_a_long_chain(inline):
    chain = records([0])
    for _ in range(1500):
        chain = chain.map(lambda n: n + 1)
    assert list(inline.run(chain)) == [1500]


def test_datasets_and_results_are_inputs_of_jobs(inline, tmp_path):
    written = records([{"k": "a"}]).write(tmp_path / "out", format="jsonl", workers=0)
    join = {
        "left": {"path": written, "key": "k"},
        "right": {"path": records([{"k": "a", "n": 1}]), "key": "k"},
    }
    joined = inline.run(Job(join=join))
    assert list(inline.run(Job(input=[joined, records([2]).map(str), tmp_path / "out"]))) == [
        {"k": "a", "n": 1},
        "2",
        {"k": "a"},
    ]


JOB = """
    steps:
      - name: big
        input: {path: a.csv, types: {size: int}}
        filter: fns:is_big
      - input: [step:big, {path: b.jsonl, select: [url, size]}]
        map_batches: fns:doubled
        batch_size: 2
        batch_format: pandas
        distinct: true
        group_by: url
        aggregate: {hits: count, bytes: [size, sum]}
        order_by: url
"""
FILES = {
    "job.yaml": JOB,
    "a.csv": "url,size\nx,1\nx,5\nx,5\ny,7\n",
    "b.jsonl": '{"url": "x", "size": 2, "other": 0}\n',
    "fns.py": "is_big = lambda row: row['size'] > 1\ndoubled = lambda frame: frame.assign(size=2 * frame['size'])",
}


def test_the_new_keys_of_a_job_file(tmp_path):
    write_files(tmp_path, FILES)
    assert cli("run", "job.yaml", cwd=tmp_path).stdout == "url\thits\tbytes\nx\t2\t14\ny\t1\t14\n"
    explained = cli("explain", "job.yaml", cwd=tmp_path).stdout
    assert "union of" in explained and "shuffle combined values by url, under auto" in explained


@pytest.mark.parametrize(("order", "expected"), [(("filter", "map"), [-2]), (("map", "filter"), [])])
def test_a_steps_filter_applies_where_it_is_written(inline, order, expected):
    keys = {"filter": lambda n: n > 1, "map": lambda n: [-n]}
    assert list(inline.run(Job(input=records([1, 2]), **{key: keys[key] for key in order}))) == expected


def test_explain_runs_nothing_and_shows_what_is_fused_shuffled_and_copied(sales):
    chain = sales.join(sales.select("shop"), "shop").group_by("shop").count().map(pytest.fail)
    stages = chain.explain().split("\n\n")
    assert len(stages) == 3
    assert "copy to every worker" in stages[0]
    assert "only the columns Shop" in stages[1] and "(broadcast)" in stages[1] and "shuffle" in stages[1]
    assert "reduce the keys of stage 2 with count\n  map " in stages[2]
    assert "repartition" in chain.explain(partitioner="hash")


@pytest.mark.parametrize(
    "chain",
    [
        lambda sales: sales.sample(0.5).order_by("qty desc").limit(3),
        lambda sales: sales.group_by("shop").count().sample(0.5),
        lambda sales: sales.map_batches(list).sample(0.5).cache(),
        lambda sales: sales.distinct("shop").map(str),
        lambda sales: sales.join(records([{"shop": "s1"}]), "shop").map(str),
        lambda sales: sales.map(dict).join(sales, "shop", how="full"),
    ],
)
def test_explain_lists_the_stages_that_run(inline, sales, chain):
    text = chain(sales).explain(reducers=1)
    tasks = tasks_of(inline.run(chain(sales), reducers=1))
    assert text.count("Stage ") == len([t for t in tasks if t["kind"] in ("map", "reduce", "sort", "limit")])


def test_a_notebook_shows_the_chain_and_its_stages():
    chain = read(__file__).map(str.split).cache().limit(1)
    assert repr(chain).endswith(".map(split).cache.limit>") and repr(chain.explain()).startswith("Stage 1")


@pytest.mark.parametrize(
    ("function", "key"), [(Job, "input"), (minimr.run, "workers"), (minimr.Engine, "memory"), (read, "types")]
)
def test_the_keys_are_named_parameters(function, key):
    assert key in inspect.signature(function).parameters


def test_the_typed_keys_are_the_job_files():
    from minimr.config import spec, typed
    from minimr.io.read.layout import ReadOptions

    assert set(typed.JobKeys.__annotations__) == set(spec.json_schema()["properties"])
    assert set(vars(ReadOptions.of())) == {*typed.ParsingKeys.__annotations__, "max_record_size"}


@pytest.mark.parametrize("how", ["semi", "anti"])
def test_a_filtering_join_leaves_documents_as_they_are(inline, how):
    documents = [{"id": 1, "a": 1}, {"b": 2, "id": 2}, {"ID": 3}, {"c": [4], "id": 4}]
    kept = minimr.records(documents).join(minimr.records([(2, 0), (3, 0)]), "id", 0, how=how)
    expected = documents[1:3] if how == "semi" else documents[::3]
    assert sorted(inline.run(kept), key=repr) == sorted(expected, key=repr)


def test_a_column_that_some_dicts_lack_is_none_there(inline):
    records = minimr.records([{"p": 2}, {}, {"p": 1, "q": 0}])
    assert list(inline.run(records.order_by("P"))) == [{}, {"p": 1, "q": 0}, {"p": 2}]
