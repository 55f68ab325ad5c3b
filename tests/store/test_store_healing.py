"""Losing, removing and adding nodes; block samples; who may read what."""

import json
import os
import random
import shutil
import subprocess
import sys
from collections import Counter
from math import dist
from pathlib import Path

import pytest
from support import cli, tasks_of
from test_store import BY_RATING, FORMAT_1, block_files, contents, homes, ratings_file
from test_store_faults import KILLER, assert_tidy

import minimr

DATA = b"k\n" + b"".join(b"%d\n" % (n // 4) for n in range(24))
SIX_BLOCKS = {"block_size": 8, "replicas": 2, "key": "k", "sample": 1, "workers": 0}


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data.csv").write_bytes(DATA)
    return tmp_path / "data.csv"


@pytest.fixture
def store(tmp_path, data):
    """Two replicas on four disks."""
    store = minimr.Store(tmp_path / "store")
    store.nodes(add=[tmp_path / f"disk{n}" for n in range(4)])
    store.put(data, "f", **SIX_BLOCKS)
    return store


def lose(store, node):
    shutil.rmtree(next(own["folder"] for own in store.health() if own["node"] == node))


def holders(store, name="f"):
    return Counter(node for block in store.stat(name)["blocks"] for node in block["nodes"])


@pytest.mark.parametrize("first", range(4))
@pytest.mark.parametrize("step", [1, 2, 3])
def test_lose_remove_repair_and_lose_another(store, first, step):
    lose(store, first)
    lacking = holders(store)[first]
    assert len(store.nodes(remove=first)) == 3
    assert [(fault.node, fault.lost) for fault in store.check()] == [(None, False)] * lacking
    assert [fault.repaired for fault in store.check(repair=True)] == [True] * lacking
    assert_tidy(store)
    lose(store, (first + step) % 4)
    assert contents(store, "f") == DATA


def test_a_drained_node_is_empty_and_numbers_stay(store, tmp_path, data):
    folders = store.nodes()
    assert store.nodes(remove=[1, 2]) == store.nodes(remove=1) == [folders[0], folders[3]]
    assert holders(store) == {0: 6, 3: 6} and os.listdir(tmp_path / "disk1") == []
    assert_tidy(store)
    store.nodes(add=tmp_path / "disk1")
    assert [node["node"] for node in store.put(data, "g", **SIX_BLOCKS)["nodes"]] == [0, 3, 4]
    for wrong in (9, -1, "1", [0, 3, 4]):
        with pytest.raises(minimr.InvalidJob):
            store.nodes(remove=wrong)


def test_a_blocks_last_copy_is_never_given_up(store, data, tmp_path):
    store.put(data, "once", block_size=8)
    before, folder = store.stat("f"), store.nodes()[2]
    os.rename(folder, tmp_path / "unmounted")
    with pytest.raises(minimr.JobFailed, match="last copy of blocks of 'once'"):
        store.nodes(remove=2)
    with pytest.raises(minimr.JobFailed, match="no good copy"):
        store.balance("once")
    assert store.stat("f") == before
    os.rename(tmp_path / "unmounted", folder)
    for path in Path(store.nodes()[3]).glob("f-*/*"):
        path.write_bytes(b"noise")
    store.nodes(remove=[0, 1, 2])
    assert contents(store, "f") == contents(store, "once") == DATA


def test_put_and_repair_go_on_without_a_lost_disk_whose_return_does_good(store, data, tmp_path):
    folders = store.nodes()
    os.rename(folders[1], tmp_path / "unmounted")
    store.put(data, "g", **SIX_BLOCKS)
    assert holders(store, "g") == {0: 4, 2: 4, 3: 4}
    for options in ({"replicas": 4}, {"capacities": [1, 1, 1, 1]}):
        with pytest.raises(minimr.JobFailed, match=r"Node 1's folder .* is missing"):
            store.put(data, "h", **options)
    store.rm("g")
    rescued = {path.name for path in tmp_path.glob("unmounted/*/*")}
    assert all(fault.repaired for fault in store.check(repair=True)) and 1 not in holders(store)
    for path in block_files(store):
        if path.name in rescued:
            path.unlink()
    os.rename(tmp_path / "unmounted", folders[1])
    assert all(fault.repaired for fault in store.check(repair=True))
    assert_tidy(store)


def test_a_node_that_is_no_folder_any_more(tmp_path, data):
    store = minimr.Store(tmp_path / "own")
    store.put(data, "f", **SIX_BLOCKS)
    lose(store, 0)
    Path(store.nodes()[0]).touch()
    assert 0 not in homes(store.put(data, "g", **SIX_BLOCKS))
    store.nodes(remove=0)
    store.check(repair=True)
    assert_tidy(store)


@pytest.mark.parametrize("keyed", [True, False])
def test_balance_spreads_onto_new_nodes(tmp_path, data, keyed):
    store = minimr.Store(tmp_path / "own")
    store.put(data, "f", nodes=2, **SIX_BLOCKS if keyed else {"block_size": 8, "replicas": 2})
    store.nodes(add=tmp_path / "disk")
    assert store.balance("f")["moved"] and holders(store) == {0: 4, 1: 4, 2: 4}
    assert store.balance("f")["moved"] == 0 and contents(store, "f") == DATA
    assert_tidy(store)


@pytest.mark.parametrize(("block_size", "replicas"), [("1MB", 1), ("1MB", 2), (16, 1), (10, 1)])
def test_small_files_are_spread_too(tmp_path, data, block_size, replicas):
    def spread():
        held = sum((holders(store, file["name"]) for file in store.ls()), Counter())
        return [held[node] for node in range(len(store.nodes()))]

    store = minimr.Store(tmp_path / "own")
    for number in range(20):
        blocks = len(store.put(data, str(number), block_size=block_size, replicas=replicas)["blocks"])
    assert spread() == [5 * blocks * replicas] * 4
    store.nodes(add=tmp_path / "disk")
    for _ in range(2):
        store.balance()
    assert max(spread()) - min(spread()) <= 2 and store.balance()["moved"] == 0


@pytest.mark.parametrize(
    "operation",
    ["store.nodes(remove=LOST)", "store.nodes(remove=OTHER)", "store.check(repair=True)", "store.balance()"],
)
def test_a_kill_at_any_step_loses_nothing(tmp_path, data, operation):
    rng, store = random.Random(operation), minimr.Store(tmp_path / "store")
    files = {"f": DATA, "g": DATA[:14]}
    for name, text in files.items():
        data.write_bytes(text)
        store.put(data, name, placement="random", seed=rng.randrange(99), **SIX_BLOCKS)
    lost, other = rng.sample(range(4), 2)
    lose(store, lost)
    Path(store.nodes()[lost]).touch()  # So that it is not simply made again.
    operation = operation.replace("LOST", str(lost)).replace("OTHER", str(other))
    subprocess.run([sys.executable, "-c", KILLER, operation], cwd=tmp_path, check=True)
    survivors = list(map(minimr.Store, sorted((tmp_path / "killed").iterdir())))
    assert len(survivors) > 8
    for survivor in survivors:
        assert {name: contents(survivor, name) for name in files} == files
        eval(operation, {"store": survivor})
        survivor.nodes(remove=lost)
        survivor.check(repair=True)
        assert_tidy(survivor)
        shutil.rmtree(rng.choice(survivor.nodes()))
        assert {name: contents(survivor, name) for name in files} == files


def test_a_store_of_the_first_release_heals_spreads_and_samples(tmp_path, inline):
    store = minimr.Store(shutil.copytree(FORMAT_1, tmp_path / "old"))
    files = {file["name"]: contents(store, file["name"]) for file in store.ls()}
    for name, blocks in (("shop/parts", 1), ("notes", 1)):
        job = minimr.Job(input={"path": f"store:{name}", "block_sample": 0.3})
        assert len(tasks_of(inline.run(job, store=store), "map")) == blocks
    store.nodes(add=[tmp_path / "disk2", tmp_path / "disk3"])
    store.balance()
    assert len(holders(store, "shop/parts")) > 2
    store.nodes(remove=[0, 1])
    assert {name: contents(store, name) for name in files} == files
    assert_tidy(store)


@pytest.mark.parametrize(
    ("in_order", "key"), [(False, "rating"), (True, "rating"), (True, lambda row: row["rating"])]
)
def test_a_block_sample_has_the_files_mix_of_keys(tmp_path, inline, in_order, key):
    def shares(ratings):
        counts = Counter(min(int(float(rating)), 4) for rating in ratings)
        return [counts[group] / len(ratings) for group in range(5)]

    path, store = ratings_file(tmp_path, users=100), minimr.Store(tmp_path / "own")
    header, *lines = path.read_text().splitlines()
    lines.sort(key=lambda line: line.split(",")[1] if in_order else "")
    path.write_text("\n".join([header, *lines, ""]))
    stat = store.put(path, "r", placement="random", **BY_RATING | {"key": key, "block_size": 700})
    result = inline.run(minimr.Job(input={"path": "store:r", "block_sample": 0.1}), store=store)
    ratings, sample = [line.split(",")[1] for line in lines], [row["rating"] for row in result]
    assert len(tasks_of(result, "map")) == 10 and len(stat["blocks"]) == 100
    assert len(sample) == pytest.approx(len(lines) / 10, rel=0.1)
    whole, rng = shares(ratings), random.Random(0)
    draws = (rng.sample(range(0, len(ratings), 100), 10) for _ in range(30))
    errors = [dist(shares([r for at in draw for r in ratings[at : at + 100]]), whole) for draw in draws]
    assert dist(shares(sample), whole) < sum(errors) / len(errors) / 2


def test_a_block_sample_of_many_files_without_a_key(tmp_path, inline):
    store = minimr.Store(tmp_path / "own")
    for number in range(20):
        (tmp_path / "day.txt").write_text(f"{number}\n")
        store.put(tmp_path / "day.txt", f"days/{number:02}")
    for share, expected in ((0.2, [2, 7, 12, 17]), (0.001, [10]), (1, list(range(20)))):
        job = minimr.Job(input={"path": "store:days/*", "block_sample": share})
        assert list(map(int, inline.run(job, store=store))) == expected


def test_the_papers_layout_and_page_from_the_command_line(tmp_path):
    def run(*arguments, status=0):
        done = cli("store", *arguments, cwd=tmp_path)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    (tmp_path / "k.csv").write_text("k\n" + "".join(f"<b>{n // 30}\x1b\n" for n in range(100)))
    options = ["--key=k", "--block-size=60", "--workers=0", "--parts=3", "--placement=random"]
    run("put", "k.csv", "<i>", "--capacities=3,3,3,1", *options)
    run("balance")
    stat = json.loads(run("stat", "<i>", "--json", "-o", "page.html"))
    assert ([node["blocks"] for node in stat["nodes"]], stat["parts"]) == ([3, 3, 3, 1], 3)
    page = (tmp_path / "page.html").read_text()
    assert page.count("<svg") == 1 + 4 + 10 and "&lt;b&gt;3" in page and "<h1>&lt;i&gt;" in page
    assert "<b>3" not in page and "\x1b" not in page
    assert [line.split()[0] for line in run("nodes", "--remove", "1").splitlines()] == ["0", "2", "3"]


@pytest.mark.parametrize(("capacities", "held"), [([2, 0, 1], [4, 0, 2]), ("1, 5", [1, 5])])
def test_capacities_are_shares(store, data, capacities, held):
    stat = store.put(data, "g", block_size=8, capacities=capacities)
    assert [node["blocks"] for node in stat["nodes"]] == held and store.balance("g")["moved"] == 0
    for wrong in ([], [0, 0], [1, -1], "1,x", 3, [1.5]):
        with pytest.raises(minimr.InvalidJob, match="`capacities`"):
            store.put(data, "h", capacities=wrong)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644])
def test_nothing_is_more_readable_than_the_file_that_was_put(store, data, tmp_path, inline, mode):
    umask = os.umask(0o022)
    try:
        store.rm("f")
        data.chmod(mode)
        store.put(data, "f", **SIX_BLOCKS)
        made = [os.stat(path) for path in block_files(store)]
        store.nodes(remove=0)
        lose(store, 1)
        store.check(repair=True)
        store.balance()
        store.get("f", tmp_path / "copy")
        store.draw("f", tmp_path / "page.html")
        inline.run(minimr.Job(input="store:f", output=tmp_path / "out"), store=store)
    finally:
        os.umask(umask)
    later = [
        *block_files(store),
        *Path(store.path).glob("files/*"),
        tmp_path / "copy",
        tmp_path / "page.html",
    ]
    later.append(tmp_path / "out.run.json")
    assert {status.st_mode & 0o777 for status in [*made, *map(os.stat, later)]} == {mode}
