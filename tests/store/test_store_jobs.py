import gc
import json
import random
from collections import Counter
from pathlib import Path

import pytest
from support import cli, force_takeovers, tasks_of
from test_store import block_files, homes, ratings_file

import minimr
from minimr.data.batch import ReadContext
from minimr.io.read.layout import ReadOptions
from minimr.ops.read_store import StoredInput
from minimr.record import BAD_REPLICAS


@pytest.fixture
def store(tmp_path):
    store = minimr.Store(tmp_path / "store")
    options = {"block_size": 5000, "key": "rating", "placement": "random", "workers": 0}
    store.put(ratings_file(tmp_path), "ratings", **options)
    return store


def counting(source="store:ratings", **keys):
    return minimr.Job(input=source, map=lambda row: [(row["rating"], 1)], reduce=sum, **keys)


@pytest.fixture
def counts(store, tmp_path):
    return Counter(line[3:] for line in (tmp_path / "ratings.csv").read_text().split()[1:])


def test_strict_locality_maps_each_block_on_its_node(store, counts, processes):
    result = processes.run(counting(), store=store, locality="strict")
    assert dict(result) == counts
    maps, nodes = tasks_of(result, "map"), homes(store.stat("ratings"))
    assert all(task["local"] is True for task in maps)
    assert {(task["index"], task["worker"]) for task in maps} == {
        (n, node % 2) for n, node in enumerate(nodes)
    }


def test_an_idle_worker_takes_another_nodes_blocks(store, tmp_path, processes):
    def wait_for_the_others(row):
        import time

        (tmp_path / f"saw-{row['user']}").touch()
        while row["user"] == "00" and len(list(tmp_path.glob("saw-*"))) < 6:
            time.sleep(0.01)

    (tmp_path / "users.csv").write_text("user\n" + "".join(f"{n:02}\n" for n in range(6)))
    nodes = homes(store.put(tmp_path / "users.csv", "users", block_size=1, nodes=2))
    result = processes.run(minimr.Job(input="store:users", map=wait_for_the_others), store=store, timeout=60)
    maps = tasks_of(result, "map")
    assert all(task["local"] == (task["worker"] == nodes[task["index"]]) for task in maps)
    assert not all(task["local"] for task in maps)


def test_a_worker_reads_its_own_replica_first_and_counts_bad_ones(store, tmp_path, counts, inline):
    store.put(tmp_path / "ratings.csv", "twice", replicas=2)
    source = StoredInput(["twice"], store.path, ReadOptions.of())
    [split] = source._splits
    first, second = split.homes
    Path(split.copies.on(first)).write_text("user,rating\n1,1\n")
    for node, expected in ((second, {}), (first, {BAD_REPLICAS: 1})):
        noted = {}
        context = ReadContext(nodes={node}, increment=noted.__setitem__)
        assert sum(batch.size for batch in split.read(0, None, context)) == 6000
        assert noted == expected
    result = inline.run(counting("store:twice"), store=store)
    assert (dict(result), result.counters) == (counts, {BAD_REPLICAS: 1})


def test_takeovers_inside_blocks(store, counts, inline, monkeypatch):
    force_takeovers(monkeypatch, random.Random(0), chance=0.005)
    result = inline.run(counting(), store=store, locality="strict")
    assert dict(result) == counts
    assert any("takeover" in task for task in tasks_of(result, "map"))


def test_a_jobs_own_keys_go_on_top_of_the_stored_ones(store, tmp_path, inline):
    (tmp_path / "t.dat").write_text("1;2;x\n3;NA;y\n4;5;-\n6;oops;z\n")
    store.put(
        tmp_path / "t.dat",
        "t",
        format="csv",
        delimiter=";",
        columns=["a", "b", "c"],
        types={"a": int},
        block_size=1,
    )
    source = {
        "path": "store:t",
        "types": {"b": float},
        "missing": ["NA", "-"],
        "where": lambda row: row["a"] > 1,
    }
    with pytest.raises(minimr.JobFailed, match="store:t, line 4"):
        inline.run(minimr.Job(input=source), store=store)
    result = inline.run(minimr.Job(input=source), store=store, max_bad_records=1)
    assert list(result) == [{"a": 3, "b": None, "c": "y"}, {"a": 4, "b": 5.0, "c": None}]
    with pytest.raises(minimr.InvalidJob, match="`delimiter`"):
        inline.run(minimr.Job(input={"path": "store:t", "delimiter": ","}), store=store)


@pytest.mark.parametrize("settings", [{}, {"partitioner": "skd", "reducers": 3}])
def test_stored_files_as_join_sides(store, tmp_path, engine, settings):
    users = [{"user": f"{n:02}", "name": f"n{n}"} for n in range(0, 80, 10)]
    (tmp_path / "users.jsonl").write_text("".join(json.dumps(user) + "\n" for user in users))
    store.put(tmp_path / "users.jsonl", "users", block_size=60, nodes=3)

    def joined(ratings, users):
        left = {"path": ratings, "key": "user", "types": {"rating": "float"}}
        right = {"path": users, "key": "user", "where": lambda user: user["name"] != "n10"}
        job = minimr.Job(join={"left": left, "right": right}, store=store.path, locality="strict")
        return Counter(tuple(row.items()) for row in engine.run(job, **settings))

    rows = joined("store:ratings", "store:users")
    assert rows.total() == 500
    assert rows == joined(tmp_path / "ratings.csv", tmp_path / "users.jsonl")


@pytest.mark.parametrize("change", ["balance", "rm", "put"])
def test_a_job_keeps_its_file_whatever_writers_do(store, tmp_path, counts, engine, change):
    (tmp_path / "other.csv").write_text("user,rating\n1,9\n")
    before, folder, mark = set(block_files(store)), store.path, tmp_path / "changed"

    def meddle(row):
        if row["user"] == "00" and not mark.exists():
            mark.touch()
            if change == "put":
                minimr.Store(folder).put(tmp_path / "other.csv", "ratings", overwrite=True)
            else:
                getattr(minimr.Store(folder), change)("ratings")
        yield row["rating"], 1

    result = engine.run(minimr.Job(input="store:ratings", map=meddle, reduce=sum), store=store)
    assert dict(result) == counts
    assert before <= set(block_files(store))
    gc.collect()
    assert store.check(repair=True) == []
    assert before - set(block_files(store))
    assert len(block_files(store)) == sum(file["blocks"] for file in store.ls())


def test_lists_and_patterns_of_names(store, tmp_path, inline):
    for name in ("logs/b", "logs/a"):
        (tmp_path / "log").write_text(f"{name}\n")
        store.put(tmp_path / "log", name)
    for source in ("store:logs/*", ["store:logs/b", "store:logs/a"]):
        job = minimr.Job(input=source, map=lambda line: [(line, minimr.current_file())])
        assert list(inline.run(job, store=store)) == [("logs/a", "store:logs/a"), ("logs/b", "store:logs/b")]
    for source, message in (
        ("store:rating", "Did you mean 'ratings'"),
        ("store:x*", "No file in the store"),
        ({"path": ["store:ratings", "ratings.csv"]}, "not both"),
    ):
        with pytest.raises(minimr.InvalidJob, match=message):
            inline.run(minimr.Job(input=source), store=store)


@pytest.mark.parametrize("output", ["store", "store/files", "store/nodes/0"])
def test_an_output_cannot_replace_the_store(store, tmp_path, inline, output):
    with pytest.raises(minimr.InvalidJob):
        inline.run(counting(output=tmp_path / output), store=store, overwrite=True)
    assert store.check() == []


def test_where_the_store_is_looked_for(store, tmp_path, counts, inline, monkeypatch):
    monkeypatch.setenv("MINIMR_STORE", store.path)
    assert dict(inline.run(counting())) == counts
    monkeypatch.delenv("MINIMR_STORE")
    Path(store.path).rename(tmp_path / ".minimr-store")
    (tmp_path / "job.yaml").write_text("input: store:ratings\nlimit: 2\nworkers: 0\n")
    (tmp_path / "elsewhere").mkdir()
    assert len(cli("run", "../job.yaml", cwd=tmp_path / "elsewhere").stdout.splitlines()) == 3
