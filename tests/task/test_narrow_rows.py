"""A function that is given only the columns which it reads cannot tell, and neither can its job."""

import csv
import random

import pyarrow
import pytest
from pyarrow import parquet
from support import force_takeovers

import minimr
from minimr import JobFailed
from minimr.task.narrow_rows import columns_read

KEPT = []


def test_only_look_ups_of_fixed_names_count_as_reading():
    def twice(row):
        n = row["n"]
        yield n
        yield row["name"] if n else row.get("n")

    def changes(row):
        row["n"] += 1

    def rebinds(row):
        row = {"n": row["id"]}
        return row["n"]

    assert columns_read([twice]) == ["n", "name"]
    assert columns_read([lambda row, k=1: row.get("a", 0) + k, lambda row: row["b"]["c"]]) == ["a", "b"]
    name = "n"
    others = [
        changes, rebinds, len, lambda row: row, lambda row: row[name], lambda row: row[0], lambda *rows: rows[0]["n"],
        lambda row: row["a" + name], lambda row: row.get("a" + name), lambda row: row.pop("n"), lambda row: {**row},
        lambda row: KEPT.append(row), lambda row: locals(), lambda row: (lambda: row["n"]), lambda row: "n" in row,
        lambda row: row["a" if name else "b"], lambda row: max(row.get, "n"), lambda row: row + "n",
        lambda row: (row["n"], row), lambda row: row.get("n", row),
    ]  # fmt: skip
    assert [columns_read([own]) for own in others] == [None] * len(others)


@pytest.fixture(scope="module", params=["csv", "parquet"])
def table(request, tmp_path_factory):
    rng = random.Random(0)
    rows = [
        {"id": n, "Name": f"name {rng.randrange(9)}", "n": rng.randrange(10), "note": f"note {n}"}
        for n in range(300)
    ]
    path = tmp_path_factory.mktemp("table") / f"rows.{request.param}"
    minimr.records(rows).write(path, workers=0)
    return minimr.read(path, types={"id": int, "n": int} if request.param == "csv" else None), rows


def doubled(row):
    row["n"] *= 2
    return row


def each_of(row):
    for _ in range(row["n"] % 3):
        yield {"id": row["id"], "n": row["n"], "Name": "made"}


def by(key):
    return (lambda data: data.order_by(key)), lambda rows: sorted(rows, key=key)


def where(test):
    return (lambda data: data.filter(test)), lambda rows: filter(test, rows)


STEPS = [
    where(lambda row: row["n"] > 2),
    where(lambda row: row["id"] % 3 and row.get("Name") != "name 1"),
    where(lambda row: row.get("absent") is None),
    where(lambda row: len(row) > 2),
    by(lambda row: -row["n"]),
    (lambda data: data.map(doubled), lambda rows: map(doubled, rows)),
    (lambda data: data.flat_map(each_of), lambda rows: [own for row in rows for own in each_of(row)]),
    (
        lambda data: data.select("n", "id", "Name"),
        lambda rows: [{name: row[name] for name in ("n", "id", "Name")} for row in rows],
    ),
]


@pytest.mark.parametrize("seed", range(25))
def test_chains_of_functions_that_read_columns(inline, table, monkeypatch, seed):
    rng = random.Random(seed)
    force_takeovers(monkeypatch, rng, rng.choice([0, 0.02]))
    data, rows = table[0], list(map(dict, table[1]))
    for chained, plain in rng.choices(STEPS, k=rng.randint(1, 4)):
        data, rows = chained(data), list(plain(rows))
    assert list(inline.run(data, kernels="arrow")) == rows


def test_a_name_in_another_case_is_found(inline, table):
    data, rows = table
    found = inline.run(data.filter(lambda row: row["name"] == "name 3"), kernels="arrow")
    assert list(found) == [row for row in rows if row["Name"] == "name 3"]


@pytest.mark.parametrize("method", ["map", "filter", "order_by"])
def test_an_error_shows_the_whole_record(inline, table, method):
    data = table[0].filter(lambda row: row["n"] >= 0) if method == "map" else table[0]
    messages = []
    for kernels in ("python", "arrow"):
        with pytest.raises(JobFailed, match="note 7'") as failure:
            inline.run(getattr(data, method)(lambda row: 1 / (row["id"] - 7)), kernels=kernels)
        messages.append(str(failure.value).partition("report")[0])
    assert messages[0] == messages[1]


def test_a_filter_that_changes_a_list_in_a_row(inline, tmp_path):
    minimr.records([{"tags": [n]} for n in range(20)]).write(tmp_path / "in.parquet", workers=0)
    data = minimr.read(tmp_path / "in.parquet").filter(lambda row: not row["tags"].append(0))
    assert list(inline.run(data, kernels="arrow")) == [{"tags": [n, 0]} for n in range(20)]


def test_a_filtered_table_is_written_like_its_rows(engine, table, tmp_path):
    data, rows = table
    engine.run(data.filter(lambda row: row["n"] > 4), output=tmp_path / "out.csv", kernels="arrow")
    with open(tmp_path / "out.csv", newline="") as file:
        expected = [{name: str(value) for name, value in row.items()} for row in rows if row["n"] > 4]
        assert list(csv.DictReader(file)) == expected


@pytest.mark.parametrize("is_known", [False, True])
def test_the_types_after_a_filter_do_not_depend_on_the_kernels(inline, tmp_path, is_known):
    small = pyarrow.array(range(20), "int8")
    parquet.write_table(pyarrow.table({"n": small, "x": small.cast("float32")}), tmp_path / "in.parquet")
    data = minimr.read(tmp_path / "in.parquet")
    data = data if is_known else data.map_batches(lambda table: table, format="arrow")
    for kernels in ("python", "arrow"):
        inline.run(
            data.filter(lambda row: row["n"] > 2), output=tmp_path / f"{kernels}.parquet", kernels=kernels
        )
    assert parquet.read_table(tmp_path / "python.parquet").equals(
        parquet.read_table(tmp_path / "arrow.parquet")
    )
