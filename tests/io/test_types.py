"""Types from any source, through batches and partitions, to any output."""

import json
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy
import pandas
import polars
import pyarrow as pa
import pytest
from pyarrow import parquet
from support import cli, reads_missing_vectors

import minimr
from minimr import InvalidJob, JobFailed

ID = 1234567890123456789
SPLITS = pytest.mark.parametrize("split_size", [1, 10**6])


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def collect(processes):
    return lambda data, **settings: list(processes.run(data, **settings))


@pytest.fixture
def write(processes):
    def write(data, path="out.parquet", split_size=None, **keys):
        keys = keys if "." in path else {"format": "parquet"} | keys
        processes.run(data, output={"path": path, **keys}, split_size=split_size)
        return parquet.read_table(path) if keys.get("format", path).endswith("parquet") else None

    return write


def saved(name, content, **keys):
    """The file as a dataset."""
    if isinstance(content, str):
        Path(name).write_text(content)
    else:
        parquet.write_table(pa.table(content), name, row_group_size=1)
    return minimr.read(name, **keys)


def shards(*records):
    """Each record in a file of its own."""
    for number, record in enumerate(records):
        Path(f"s{number}.jsonl").write_text(json.dumps(record) + "\n")
    return minimr.read("s*.jsonl")


def same(batch):
    return batch


# Batches


@pytest.mark.parametrize("size", [1, 2, 9])
def test_large_integers_beside_none_stay_exact_in_pandas(size, collect):
    rows = [{"id": ID, "in": [ID, None]}, {"id": None, "in": None}, {"id": 1, "in": []}]
    for data in (minimr.records(rows), saved("a.parquet", pa.Table.from_pylist(rows))):
        assert collect(data.map_batches(same, size, "pandas")) == rows
        frame = data.to_pandas(workers=0)
        assert frame["id"].dtype == "Int64" and frame["id"][0] == ID
    assert minimr.records([(ID, 0.5), (None, ID)]).to_pandas(workers=0).to_numpy()[
        [0, 1], [0, 1]
    ].tolist() == [ID, ID]


def test_a_missing_vector_does_not_round_the_others(collect):
    columns = {"v": pa.array([None, [ID]], pa.list_(pa.int64(), 1))}
    data = saved("a.parquet", columns) if reads_missing_vectors() else minimr.records(pa.table(columns))
    assert collect(data.map_batches(same, format="pandas")) == [{"v": None}, {"v": [ID]}]


def test_every_batch_has_the_columns_and_their_types(collect):
    table = saved("a.csv", "k,x\na,\nb,1.5\n", types={"x": "float"})
    assert collect(table.map_batches(lambda t: [str(t["x"].type)], 1, "arrow")) == ["double"] * 2
    assert collect(table.map_batches(lambda f: [str(f["x"].dtype)], 1, "pandas")) == ["float64"] * 2
    documents = saved("a.jsonl", '{"x": null}\n{"x": 1}\n', types={"x": "float"})
    for data in (documents, documents.select("x")):
        assert collect(data.map_batches(lambda t: [str(t["x"].type)], 1, "arrow")) == ["double"] * 2
    for format in ("pandas", "arrow", "numpy"):
        late = (
            shards({"a": 1}, {"a": 2, "b": "x"})
            .sample(1)
            .order_by("a")
            .map_batches(lambda t: {"b": t["b"]}, 1, format)
        )
        assert collect(late, split_size=1) == [{"b": None}, {"b": "x"}]


@SPLITS
def test_a_date_beside_a_datetime_is_refused_after_pandas_too(split_size, write):
    data = minimr.records([{"t": date(2024, 1, 2)}, {"t": datetime(2024, 1, 2, 3)}])
    with pytest.raises(JobFailed, match="date and datetime in one column"):
        write(data.map_batches(same, format="pandas"), split_size=split_size)


def test_a_table_stands_for_its_rows(collect):
    rows, one = [{"a": 1}, {"a": 2}], minimr.records([0])

    def yielding(_):
        yield pandas.DataFrame(rows)

    assert collect(one.flat_map(lambda _: pandas.DataFrame(rows))) == rows
    assert collect(one.group_by(0).reduce(lambda key, values: pa.Table.from_pylist(rows))) == rows
    assert collect(one.map_batches(yielding)) == rows
    for columns in ({"a": [1, 2]}, {"a": numpy.array([1, 2])}, polars.DataFrame(rows, {"a": polars.Int128})):
        assert collect(minimr.records(columns)) == rows


def test_what_a_table_function_returns(collect):
    data = minimr.records([{"a": 1}, {"a": 2}])
    for format in ("pandas", "arrow"):
        with pytest.raises(JobFailed, match="NoneType"):
            collect(data.map_batches(lambda _: None, format=format))
    assert collect(data.map_batches(lambda table: table["a"], format="arrow")) == [1, 2]


def test_an_index_is_a_column_unless_it_numbers_the_rows(collect):
    frame = pandas.DataFrame({"v": [1, 2]}, pandas.to_datetime(["2024-01-01", "2024-01-02"]))
    assert collect(minimr.records(frame[1:])) == [{"index": datetime(2024, 1, 2), "v": 2}]
    assert collect(minimr.records(frame.reset_index(drop=True).iloc[[1, 0]])) == [{"v": 2}, {"v": 1}]


def test_periods_and_intervals_are_keys(collect):
    frame = pandas.DataFrame({"month": pandas.PeriodIndex(["2024-10", "2024-09", "2024-10"], freq="M")})
    frame["band"] = pandas.cut([15, 1, 12], [0, 10, 20])
    for name in frame:
        counts = minimr.records(frame).group_by(name).count().order_by("0 desc")
        assert collect(counts, split_size=1) == [(frame[name][0], 2), (frame[name][1], 1)]


def test_pandas_gets_back_the_periods_that_it_saved():
    frame = pandas.DataFrame(
        {"p": pandas.period_range("2024", periods=2, freq="M"), "i": pandas.interval_range(0, 2)}
    )
    frame.to_parquet("a.parquet")
    minimr.read("a.parquet").map_batches(same, format="pandas").write("b.parquet", workers=0)
    assert pandas.read_parquet("b.parquet").equals(frame)


# Text that holds numbers


@pytest.mark.parametrize(
    "step",
    [
        lambda data: data.order_by("price desc"),
        lambda data: data.filter(bool).select("Price").aggregate(most=("price", "max")),
        lambda data: data.group_by("k", "price").min(),
        lambda data: data.group_by("k").reduce("last", sort_values="price"),
        lambda data: data.join(data.select("k"), "k").aggregate(best=("price", minimr.top(1))),
    ],
)
def test_untyped_numbers_are_not_ordered_as_text(step, collect):
    with pytest.raises(InvalidJob, match=r"'100' comes before '25'.*`types`"):
        collect(step(saved("a.csv", "k,price\na,9\na,100\na,\na,25\n")))
    assert collect(step(saved("a.csv", "k,price\na,9\na,100\n", types={"price": "str"})))
    assert collect(step(saved("b.csv", "k,price\na,09\na,10\n")))
    assert collect(step(saved("c.csv", "k,price\na,9\na,10\na,free\n")))


def test_untyped_numbers_in_many_files(collect):
    for number in range(20):
        Path(f"{number:02}.csv").write_text(f"n\n{number}\n")
    with pytest.raises(minimr.MinimrError, match="`types`"):
        collect(minimr.read("*.csv").order_by("n"))


def test_untyped_numbers_in_the_store():
    saved("a.csv", "n\n9\n10\n")
    assert cli("store", "put", "a.csv", "a.csv", "--store", "store").returncode == 0
    with pytest.raises(InvalidJob, match="`types`"):
        minimr.read("store:a.csv").order_by("n").collect(store="store", workers=0)


def test_untyped_ids_do_not_miss_numbers_in_silence(collect):
    table, documents = saved("a.csv", "id\n1\n2\n"), shards({"id": 1}, {"id": 2}, {"id": "guest"})
    for joined in (table.join(documents, "id"), documents.join(table, "id")):
        with pytest.raises(JobFailed, match="one type under `types`"):
            collect(joined)
    assert len(collect(minimr.read("a.csv", types={"id": int}).join(documents, "id"))) == 2


# Parquet


@pytest.mark.parametrize("format", ["parquet", "csv", "jsonl"])
def test_partition_columns_come_back_with_their_types(format, processes, collect):
    keys = {"month": 10, "paid": False, "day": date(2024, 1, 2), "zip": "007", "rate": Decimal("1.500")}
    keys |= {"at": datetime(2024, 1, 2, 3, tzinfo=timezone.utc), "share": 1.234, "hash": 2**63}
    rows = [{"v": "a"} | keys, {"v": "b"} | dict.fromkeys(keys)]
    result = processes.run(
        minimr.records(rows), output={"path": "out", "format": format, "partition_by": list(keys)}
    )
    for found in (sorted(result, key=str), sorted(collect(minimr.read("out")), key=str)):
        assert found == rows and list(map(type, found[0].values())) == list(map(type, rows[0].values()))
    assert {row["month"] for row in collect(minimr.read("out", types={"month": str}))} == {"10", None}


def test_maps_huge_integers_and_nanoseconds_pass_a_filter(write):
    columns = {
        "map": pa.array([[("a", 1)], [("b", 2)]], pa.map_(pa.string(), pa.int8())),
        "huge": pa.array([2**63 + 1, 1], "uint64"),
        "times": pa.array([[1], [1000]], pa.list_(pa.timestamp("ns"))),
    }
    kept = saved("a.parquet", columns).filter(lambda row: isinstance(row["map"], dict))
    assert write(kept).equals(pa.table(columns))


def test_arrays_keep_their_types(write):
    rows = [{"v": numpy.ones(2, "float32"), "in": {"ids": numpy.ones((1, 2), "uint16")}}, {"v": None}]
    assert write(minimr.records(rows)).schema.types == [
        pa.list_(pa.float32()),
        pa.struct({"ids": pa.list_(pa.list_(pa.uint16()))}),
    ]


@SPLITS
def test_files_of_like_types_make_one_table(split_size, write):
    for name, kind in (("a", pa.list_), ("b", pa.large_list)):
        words = pa.array([f"{name}{n}" for n in range(100)]).cast(pa.dictionary(pa.int8(), pa.string()))
        parquet.write_table(
            pa.table({"w": words, "l": pa.array([[1]] * 100, kind(pa.int64()))}), f"{name}.parquet"
        )
    write(minimr.read("?.parquet"), split_size=split_size)
    assert pandas.read_parquet("out.parquet")["w"].nunique() == 200


@pytest.mark.parametrize(
    "values",
    [
        [{}, {"k": 1}, None],
        [[{}], [], [{"k": [None]}, {"k": [0.5]}]],
        [Decimal("9.99"), 10, Decimal("0.001")],
        [1, 2**63, None],
        [datetime(2024, 1, 1, tzinfo=timezone(timedelta(hours=hours))) for hours in (1, 2)],
        [{}, None],
    ],
)
def test_one_schema_however_the_tasks_fall(values, write):
    data = minimr.records(range(len(values))).map(lambda n: {"x": values[n]})
    whole = write(data)
    assert write(data.map_batches(list, 1), "apart", split_size=1).equals(whole)
    assert len(duckdb.sql("FROM 'apart/*.parquet'").fetchall()) == len(values)


def test_no_rows_make_a_readable_file(write):
    data = saved("a.csv", "k,n\na,1\n", types={"n": int})
    nothing = data.filter(lambda _: False)
    for number, (empty, types) in enumerate(
        [
            (data.map_batches(lambda _: []), {"0": "null"}),
            (data.map_batches(lambda table: table[:0], format="arrow"), {"k": "string", "n": "int64"}),
            (saved("a.jsonl", '{"n": 1}', types={"n": int}).filter(lambda _: False), {"n": "int64"}),
            (nothing.order_by("n").select("n"), {"n": "int64"}),
            (nothing.join(data, "k"), {"k": "string", "n": "int64", "n_right": "int64"}),
            (
                nothing.group_by("k").aggregate(m=("n", "mean"), c="count"),
                {"k": "string", "m": "double", "c": "int64"},
            ),
        ]
    ):
        assert write(empty, f"{number}.parquet").schema == pa.schema(types)
        assert duckdb.sql(f"FROM '{number}.parquet'").fetchall() == []
    right = nothing.map(same).select("k", "note")
    assert write(data.join(right, "k", how="left")).to_pylist() == [{"k": "a", "n": 1, "note": None}]


@pytest.mark.parametrize("mode", [{"overwrite": "partitions"}, {"append": True}])
@pytest.mark.parametrize(("first", "second", "declared"), [(None, "text", "str"), (1, 1.5, "float")])
def test_one_schema_from_night_to_night(first, second, declared, mode, write):
    def night(day, value, path, **keys):
        return write(minimr.records([{"day": day, "v": value}]), path, partition_by="day", **mode, **keys)

    night(1, first, "plain")
    with pytest.raises(JobFailed, match=r"'v' is .* `schema`"):
        night(2, second, "plain")
    with pytest.raises(JobFailed, match="'day' is int"):
        night("two", first, "plain")
    assert len(parquet.read_table("plain")) == 1
    for path, values, keys in (
        ("turned", [second, first], {}),
        ("told", [first, second], {"schema": {"v": declared}}),
    ):
        for day, value in enumerate(values):
            night(day, value, path, **keys)
        assert len({parquet.read_schema(part) for part in Path(path).glob("*/*")}) == 1
        assert [
            v for (v,) in duckdb.sql(f"SELECT v FROM '{path}/*/*.parquet' ORDER BY day").fetchall()
        ] == values
        assert json.loads(Path(path, "_manifest.json").read_text())["output"]["schema"] == {
            "v": declared,
            "day": "int",
        }


def test_files_that_gained_a_column_or_spell_it_otherwise(collect):
    saved("a.parquet", {"k": [1]})
    saved("b.parquet", {"k": [2], "new": ["x"]})
    joined = minimr.read("?.parquet").join(minimr.records([{"k": 1}, {"k": 2}]), "k").order_by("k")
    assert collect(joined) == [{"k": 1, "new": None}, {"k": 2, "new": "x"}]
    both = saved("a.csv", "x,y\n1,2\n").union(saved("b.csv", "Y,X\n4,3\n"))
    assert collect(both) == collect(both.sample(1)) == [{"x": "1", "y": "2"}, {"x": "3", "y": "4"}]


# An output's schema


def test_a_declared_schema(write):
    rows = [{"id": 1, "v": [0.1], "m": {"a": 1}, "p": 0.1}, {"id": 2, "v": None, "m": {}, "p": 2}]
    schema = {
        "v": "list<float32>",
        "id": pa.uint8(),
        "m": "map<str, int>",
        "p": "decimal(9, 2)",
        "later": date,
    }
    types = [
        pa.uint8(),
        pa.list_(pa.float32()),
        pa.map_(pa.string(), pa.int64()),
        pa.decimal128(9, 2),
        pa.date32(),
    ]
    table = write(minimr.records(rows), "out", split_size=1, schema=schema)
    assert table.schema.types == types and table["p"].to_pylist() == [Decimal("0.1"), 2]
    assert write(minimr.records([]).map(same), schema=table.schema).schema == table.schema
    saved("a.csv", "a\n1\n")
    Path("job.yaml").write_text(
        "input: {path: a.csv, types: {a: int}}\noutput: {path: a.parquet, schema: {a: int8}}\n"
    )
    minimr.run(minimr.Job.load("job.yaml"), workers=0)
    assert parquet.read_schema("a.parquet").types == [pa.int8()]


@pytest.mark.parametrize("path", ["out.parquet", "out.csv", "out.jsonl"])
def test_a_value_that_does_not_fit_fails_the_job(path):
    misfits = [(300, "int8"), (1.5, "int"), ("1", "int"), (True, "int"), (1, "str"), (1e300, "float32")]
    misfits += [(datetime(2024, 1, 2, 3), "date"), (Decimal("1.234"), "decimal(9, 2)"), (ID, "float")]
    misfits += [({"a": 1, "b": 2}, pa.struct({"a": pa.int64()})), ([1], pa.list_(pa.int64(), 2))]
    for value, kind in misfits:
        with pytest.raises(JobFailed, match=r"`schema` cannot hold .*'x'"):
            minimr.records([{"x": value}]).write(path, schema={"x": kind}, workers=0)
    with pytest.raises(InvalidJob, match="neither one of"):
        minimr.records([]).write(path, schema={"x": "floot"}, workers=0)
    with pytest.raises(InvalidJob, match="Did you mean 'price'"):
        saved("a.csv", "price\n1\n").write(path, schema={"prize": "str"}, workers=0)
    assert not Path(path).exists()


def test_schema_and_show(capsys):
    table = saved("a.csv", "item,n,paid\ntea,5,yes\n\x1b[2J,,no\n", types={"n": int, "paid": bool})
    assert table.order_by(lambda _: 1 / 0).schema() == {"item": "str", "n": "int", "paid": "bool"}
    assert saved("a.parquet", {"v": pa.array([[1]], pa.list_(pa.float32()))}).schema() == {
        "v": "list<float32>"
    }
    assert shards({"a": 1, "b": 1}, {"a": 0.5, "b": "x"}).schema(workers=0) == {
        "a": "float",
        "b": "int | str",
    }
    table.show(workers=0)
    lines = capsys.readouterr().out.splitlines()
    assert [lines[0].split(), lines[2].split()] == [["item", "n", "paid"], ["tea", "5", "True"]]
    assert len(lines) == 4 and "\x1b" not in lines[3]


# `bool` and `datetime`


def read_as(kind, *texts, **keys):
    data = saved("a.tsv", "k\tv\n" + "".join(f"k\t{text}\n" for text in texts), types={"v": kind}, **keys)
    return [row["v"] for row in data.collect(workers=0)]


def test_truths():
    assert read_as("bool", "true", "TRUE", "t", " Yes", "1", "WAHR", "") == [True] * 6 + [None]
    assert read_as("bool", "False", "f", "N", "0", "fAlse", "FAUX") == [False] * 6
    for text in ("2", "-1", "maybe"):
        with pytest.raises(JobFailed, match="is not true or false"):
            read_as("bool", text)


def test_datetimes():
    texts = ["2024-04-13T15:04:00", "2024-04-13 15:04", "13.04.2024 15:04:00,0", "4/13/2024 3:04 PM"]
    texts += ["Apr 13, 2024, 3:04:00 p.m.", "2024-04-13 15:04:00.0000000"]
    assert read_as("datetime", *texts) == [datetime(2024, 4, 13, 15, 4)] * len(texts)
    zoned = [
        "2024-04-13T13:04:00Z",
        "2024-04-13 15:04:00+02",
        "2024-04-13 13:04 UTC",
        "2024-04-13 07:34:00 -0530",
    ]
    assert set(read_as("datetime", *zoned)) == {datetime(2024, 4, 13, 13, 4, tzinfo=timezone.utc)}
    assert read_as("datetime", "03/04/2024 12:30 AM", "13/04/2024 9:00")[0] == datetime(2024, 4, 3, 0, 30)
    assert read_as("datetime", "03/04/2024", date_order="mdy") == [datetime(2024, 3, 4)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("03/04/2024 10:00", "`date_order`"),
        ("2024-04-03 10:00 CST", "zone 'CST'"),
        ("45385.5", "count days or seconds"),
        ("1712101210123", "count days or seconds"),
        ("2024-04-03 10:00:00.123456789", "finer than a microsecond"),
        ("2024-04-03 25:00", "time of day"),
        ("2024-04-03-05:00", "not a date"),
        ("3/4/24 10:00", "not a date"),
    ],
)
def test_a_doubtful_datetime_is_refused_with_its_cause(text, cause):
    with pytest.raises(JobFailed, match=cause):
        read_as("datetime", text)


def test_an_aggregate_of_all_records_names_no_key(collect):
    with pytest.raises(minimr.JobFailed, match=r"^`sum` fails: a value is text"):
        collect(saved("a.csv", "n\n9\n").aggregate(total=("n", sum)))
