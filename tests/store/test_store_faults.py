import errno
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from test_store import block_files, contents, homes

import minimr

# Four blocks, of which `Halves` puts the two with key 1 on one node.
OLD = b"k\n" + b"1\n" * 8 + b"2\n" * 8
NEW = b"k\n" + b"3\n" * 7
LAYOUT = {"block_size": 8, "nodes": 3, "replicas": 2, "workers": 0}


class Halves:
    def place(self, histograms, capacities):
        return [node for node, capacity in enumerate(capacities) for _ in range(capacity)]


@pytest.fixture
def store(tmp_path):
    (tmp_path / "old.csv").write_bytes(OLD)
    (tmp_path / "new.csv").write_bytes(NEW)
    store = minimr.Store(tmp_path / "store")
    store.put(tmp_path / "old.csv", "f", key="k", sample=1, placement=Halves(), **LAYOUT)
    return store


def replicas_of(store, block):
    return [path for path in block_files(store) if path.name.endswith(f"-{block:06}.block")]


def assert_tidy(store):
    assert store.check() == []
    assert len(block_files(store)) == sum(file["blocks"] * file["replicas"] for file in store.ls())
    assert os.listdir(Path(store.path, "pending")) == []


# Runs an operation on one copy of the store after another, killed after its first step on the disk, its
# second, and so on until it gets through. A file that is opened for writing is killed while still empty.
KILLER = """
import builtins, itertools, os, shutil, signal, sys
import minimr, minimr.ops.read, minimr.io.read.inspection, minimr.config.checking, minimr.api.store

def mortal(call, counts=lambda *_: True):
    def step(*arguments, **options):
        result = call(*arguments, **options)
        if counts(*arguments) and next(steps) == last:
            os.kill(os.getpid(), signal.SIGKILL)
        return result
    return step

os.fsync = lambda descriptor: None  # A kill, unlike a power cut, loses nothing that was written.
for last in itertools.count():
    store = minimr.Store(f"killed/{last:03}")
    if os.path.exists("store"):
        shutil.copytree("store", store.path)
    if not os.fork():
        steps = itertools.count()
        for name in ("mkdir", "rmdir", "link", "unlink", "replace", "fsync"):
            setattr(os, name, mortal(getattr(os, name)))
        builtins.open = mortal(open, lambda path, mode="r", *_: "r" not in mode)
        exec(sys.argv[1])
        os._exit(0)
    if (status := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
        sys.exit(status)
"""


def state_of(store):
    return [(contents(store, file["name"]), homes(store.stat(file["name"]))) for file in store.ls()]


@pytest.mark.parametrize(
    "operation",
    [
        "store.put('new.csv', 'g', block_size=8, replicas=2)",
        "store.put('new.csv', 'f', block_size=8, replicas=2, nodes=4, overwrite=True)",
        "store.balance('f', placement='histogram')",
        "store.rm('f')",
    ],
)
def test_a_kill_at_any_step_leaves_the_old_state_or_the_new(store, tmp_path, operation):
    if "'g'" in operation:
        shutil.rmtree(store.path)
    old = state_of(store)
    subprocess.run([sys.executable, "-c", KILLER, operation], cwd=tmp_path, check=True)
    stores = list(map(minimr.Store, sorted((tmp_path / "killed").iterdir())))
    states = list(map(state_of, stores))
    switch = states.index(states[-1])
    assert states == [old] * switch + [states[-1]] * (len(states) - switch)
    assert switch >= 3 and len(states) - switch >= 3
    for survivor, state in zip(stores, states):
        survivor.put(tmp_path / "new.csv", "~later")
        assert state_of(survivor)[:-1] == state
        assert_tidy(survivor)


def test_data_is_synced_before_the_manifest_names_it(store, tmp_path, monkeypatch):
    synced, renamed, replace = set(), [], os.replace

    def noting_replace(draft, path):
        assert os.stat(draft).st_ino in synced
        if path.endswith(".json"):
            assert all(os.stat(os.path.dirname(block)).st_ino in synced for block in renamed)
        synced.difference_update((os.stat(draft).st_ino, os.stat(os.path.dirname(path)).st_ino))
        renamed.append(path)
        replace(draft, path)

    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "replace", noting_replace)
    store.put(tmp_path / "new.csv", "g", **LAYOUT)
    assert [Path(path).suffix for path in renamed] == [".block"] * 4 + [".json"]
    assert Path(store.path, "files").stat().st_ino in synced


def test_a_full_disk_leaves_the_old_file(store, tmp_path, monkeypatch):
    replace, room = os.replace, iter([True, True, False])

    def filling(draft, path):
        if not next(room):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(draft, path)

    monkeypatch.setattr(os, "replace", filling)
    with pytest.raises(minimr.MinimrError, match=r"Cannot store 'f'.*nodes.*No space left"):
        store.put(tmp_path / "new.csv", "f", overwrite=True, **LAYOUT)
    assert contents(store, "f") == OLD
    assert_tidy(store)


@pytest.mark.parametrize(
    "spoil",
    [
        Path.unlink,
        lambda path: path.write_bytes(path.read_bytes().replace(b"1", b"7", 1)),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes() + b"1\n"),
    ],
)
def test_bad_replicas_are_passed_over_repaired_or_reported(store, tmp_path, inline, spoil):
    spoil(replicas_of(store, 1)[0])
    assert contents(store, "f") == OLD
    assert [(f.name, f.block, f.node, f.repaired, f.lost) for f in store.check()] == [
        ("f", 1, 0, False, False)
    ]
    assert [fault.repaired for fault in store.check(repair=True)] == [True]
    assert_tidy(store)

    for path in replicas_of(store, 1):
        spoil(path)
    assert [(fault.repaired, fault.lost) for fault in store.check(repair=True)] == [(False, True)] * 2
    with pytest.raises(minimr.JobFailed, match="no good copy of block 1 of 'f'"):
        store.get("f", tmp_path / "new.csv")
    assert (tmp_path / "new.csv").read_bytes() == NEW
    assert sorted(os.listdir(tmp_path)) == ["new.csv", "old.csv", "store"]
    with pytest.raises(minimr.JobFailed, match="no good copy of block 1 of 'f'"):
        inline.run(minimr.Job(input="store:f"), store=store, locality="strict")


@pytest.mark.parametrize("node", range(3))
def test_balance_never_drops_the_last_good_copy(store, node):
    for path in Path(store.nodes()[node]).glob("*/*"):
        path.write_bytes(b"noise")
    assert store.balance("f", placement="histogram")["moved"]
    assert contents(store, "f") == OLD


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:100], "damaged: it is not JSON"),
        (lambda text: "[]", "damaged: it has no format"),
        (lambda text: text.replace('["k"]', '["j"]'), "damaged: its checksum"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "format 2.*newer minimr"),
    ],
)
def test_a_bad_manifest_costs_no_block_and_no_other_file(store, tmp_path, spoil, message):
    [manifest] = Path(store.path, "files").iterdir()
    good = manifest.read_text()
    Path(store.path, "pending", f"{manifest.stem}.{'0' * 16}").touch()  # As a killed writer leaves it.
    manifest.write_text(spoil(good))
    with pytest.raises(minimr.JobFailed, match=message):
        store.stat("f")
    store.put(tmp_path / "new.csv", "g")
    assert ["error" in file for file in store.ls()] == [True, False]
    assert [fault.lost for fault in store.check(repair=True)] == [True]
    manifest.write_text(good)
    assert contents(store, "f") == OLD
    manifest.write_text(spoil(good))
    store.rm("f")
    assert_tidy(store)


def test_a_newer_store_is_left_alone(store, tmp_path):
    Path(store.path, "store.json").write_text(json.dumps({"format": 2}))
    before = sorted(Path(store.path).rglob("*"))
    for call in (store.ls, lambda: store.rm("f"), lambda: store.put(tmp_path / "new.csv", "g")):
        with pytest.raises(minimr.JobFailed, match="newer minimr"):
            call()
    assert sorted(Path(store.path).rglob("*")) == before


def test_nodes_on_disks_of_their_own(store, tmp_path):
    spread, disks = minimr.Store(tmp_path / "spread"), [tmp_path / "disk0", tmp_path / "disk1"]
    nodes = spread.nodes(add=disks)
    assert [Path(node).parent for node in nodes] == disks
    with pytest.raises(minimr.InvalidJob, match="already"):
        spread.nodes(add=disks[0])
    spread.put(tmp_path / "old.csv", "f", block_size=8, replicas=2)
    with pytest.raises(minimr.InvalidJob, match="inside the store"):
        spread.get("f", block_files(spread)[0])

    shutil.rmtree(nodes[0])
    assert contents(spread, "f") == OLD
    with pytest.raises(minimr.JobFailed, match="Mount its disk"):
        spread.put(tmp_path / "new.csv", "g", replicas=2)
    assert [fault.repaired for fault in spread.check(repair=True)] == [False] * 4
    os.mkdir(nodes[0])
    assert [fault.repaired for fault in spread.check(repair=True)] == [True] * 4
    assert_tidy(spread)


def test_writers_and_readers_at_once(store, tmp_path):
    def write(path):
        for _ in range(5):
            store.put(path, "f", key="k", sample=1, placement=Halves(), overwrite=True, **LAYOUT)
            store.balance("f")

    def read():
        seen = {contents(store, "f")}
        while not all(writer.done() for writer in writers):
            seen.add(contents(store, "f"))
        return seen

    with ThreadPoolExecutor(3) as pool:
        writers = [pool.submit(write, tmp_path / name) for name in ("old.csv", "new.csv")]
        assert pool.submit(read).result() <= {OLD, NEW}
        assert [writer.result() for writer in writers] == [None, None]
    store.check(repair=True)
    assert_tidy(store)


def test_of_two_processes_that_put_one_name_one_wins(store, tmp_path):
    command = [sys.executable, "-m", "minimr", "store", "put", "--store=fresh", "--block-size=2"]
    puts = [subprocess.Popen([*command, name, "f"], cwd=tmp_path) for name in ("old.csv", "new.csv")]
    statuses = [put.wait() for put in puts]
    assert sorted(statuses) == [0, 2]
    assert contents(minimr.Store(tmp_path / "fresh"), "f") == (OLD, NEW)[statuses.index(0)]
