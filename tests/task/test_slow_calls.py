"""Retries, the rate, steps on few workers, objects that are closed, and batches on threads."""

import asyncio
import os
import threading
import time
from collections import Counter
from itertools import count

import pytest
from faults import die, first_time
from support import tasks_of

import minimr
from minimr.data.batch import Place
from minimr.scheduler import events as ev
from minimr.scheduler.scheduler import Scheduler
from minimr.task.pacing import CallOptions, Pacer
from minimr.task.range_tracker import RangeTracker
from minimr.task.user_context import UserContext
from minimr.util.machine import usable_cores


def note(path, text):
    with open(path, "a") as file:
        file.write(f"{text}\n")


def noted(path):
    return path.read_text().splitlines() if path.exists() else []


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def short_waits(monkeypatch):
    monkeypatch.setattr("minimr.task.pacing._FIRST_WAIT", 0.001)


def asynchronous(function):
    async def call(record):
        await asyncio.sleep(0)
        return function(record)

    return call


STEPS = {
    "map": lambda data, f, **keys: data.map(f, **keys),
    "threads": lambda data, f, **keys: data.map(f, threads=3, **keys),
    "async": lambda data, f, **keys: data.map(asynchronous(f), threads=3, **keys),
    "flat_map": lambda data, f, **keys: data.flat_map(lambda r: (f(r) for _ in "a"), **keys),
    "batches": lambda data, f, **keys: data.map_batches(lambda b: list(map(f, b)), 2, **keys),
    "async batches": lambda data, f, **keys: data.map_batches(
        asynchronous(lambda b: list(map(f, b))), 2, threads=3, **keys
    ),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_retry_gets_the_record_as_it_was_and_counts_once(inline, short_waits, step):
    calls = Counter()

    def flaky(row):
        minimr.increment("calls")
        row["seen"] += 1
        calls[row["n"]] += 1
        if row["n"] == 3 and calls[3] % 3:
            raise ConnectionError("503")
        return row

    rows = minimr.records([{"n": n, "seen": 0} for n in range(8)])
    result = inline.run(step(rows, flaky, retry=2, retry_on=(KeyError, OSError)))
    assert list(result) == [{"n": n, "seen": 1} for n in range(8)]
    assert (result.counters["calls"], result.counters["retries"]) == (8, 2)
    assert result.counters["seconds waited for retries"] > 0
    for keys, expected in ({"retry": 1}, 2), ({"retry": 5, "retry_on": KeyError}, 1):
        calls.clear()
        with pytest.raises(minimr.JobFailed, match="503"):
            inline.run(step(rows, flaky, **keys))
        assert calls[3] == expected


def test_waits_grow_and_differ():
    pacer = Pacer(("step", "map"), CallOptions(retry=5), 1, None, UserContext())
    waits = [wait for failures in range(6) for wait in pacer.waits(failures)]
    assert len(waits) == 5 and waits == sorted(waits) and waits[0] <= 0.5
    assert list(pacer.waits(1)) != waits[:1]


@pytest.mark.parametrize("name", ["map", "threads", "async"])
def test_the_rate_holds_over_all_workers(engine, name):
    began = time.time()
    starts = STEPS[name](minimr.records(range(20)), lambda _: time.time(), rate=100)
    result = engine.run(starts, split_size=1)
    assert all(start >= began + number / 100 for number, start in enumerate(sorted(result)))
    assert "seconds waited for the rate" in result.counters


def test_only_so_many_workers_run_a_step_and_they_keep_their_model(engine, tmp_path):
    model = minimr.per_worker(lambda: note(tmp_path / "built", minimr.worker_index()) or os.getpid())
    data = minimr.records(range(20)).map_batches(lambda b: [(n, model()) for n in b], 2, concurrency=1)
    rows = [row for _ in range(2) for row in engine.run(data, split_size=1)]
    assert [n for n, _ in rows] == 2 * [*range(20)] and len({process for _, process in rows}) == 1
    assert noted(tmp_path / "built") == ["0"]
    assert len(data.map(str).explain().split("Stage ")) == 4


@pytest.mark.parametrize("engine", ["processes", "cluster"], indirect=True)
@pytest.mark.parametrize("concurrency", [None, 2])
def test_workers_of_one_machine_have_different_indexes(engine, tmp_path, concurrency):
    def meet(_):
        note(tmp_path / "indexes", minimr.worker_index())
        wait_for(lambda: len(noted(tmp_path / "indexes")) == 2)

    engine.run(minimr.records(range(2)).map(meet, concurrency=concurrency), split_size=1)
    assert sorted(noted(tmp_path / "indexes")) == ["0", "1"]


def test_a_step_on_one_worker_gets_all_cores_and_names_its_line(processes, tmp_path, monkeypatch):
    for name in ("OMP", "MKL", "OPENBLAS"):  # A Dask cluster of an earlier test has set them.
        monkeypatch.delenv(f"{name}_NUM_THREADS", raising=False)

    def threads(*earlier):
        return (*earlier, int(os.environ["OMP_NUM_THREADS"]))

    data = minimr.records([0]).map(threads, concurrency=1).map(threads)
    assert list(processes.run(data)) == [((0, usable_cores()), 1)]
    (tmp_path / "in.txt").write_text("1\n2\nx\n")
    with pytest.raises(minimr.JobFailed, match=r"in\.txt, line 3"):
        processes.run(minimr.read(tmp_path / "in.txt").map(str).map(int, concurrency=1))


def test_a_limit_ends_a_step_on_few_workers(inline):
    assert list(inline.run(minimr.records(count()).map(str, concurrency=1).limit(2))) == ["0", "1"]


def buffered_log(folder, before_close=lambda: None):
    def close(lines):
        before_close()
        assert not (folder / "out").exists()
        for line in lines:
            note(folder / "log", line)

    return minimr.per_worker(list, close=close)


def test_objects_are_closed_before_publishing(engine, tmp_path):
    log = buffered_log(tmp_path)
    data = minimr.records(range(1000)).map(lambda n: log().append(n) or n % 3).distinct()
    engine.run(data, output=tmp_path / "out", split_size=1000)
    assert sorted(map(int, noted(tmp_path / "log"))) == [*range(1000)]


def test_a_failure_in_close_publishes_nothing(engine, tmp_path):
    log = buffered_log(tmp_path, lambda: 1 / 0)
    with pytest.raises(minimr.JobFailed, match=r"(?s)ZeroDivisionError.*was closed"):
        engine.run(minimr.records([1]).map(lambda n: len(log())), output=tmp_path / "out", max_errors=5)
    assert not (tmp_path / "out").exists()


def test_objects_are_closed_when_the_job_fails(engine, tmp_path):
    log = buffered_log(tmp_path)
    with pytest.raises(minimr.JobFailed, match="ZeroDivisionError"):
        engine.run(minimr.records([2, 1, 0]).map(lambda n: log().append(n) or 1 / n))
    assert noted(tmp_path / "log") == ["2", "1", "0"]


@pytest.mark.parametrize("engine", ["processes", "cluster"], indirect=True)
@pytest.mark.parametrize("moment", ["closing", "in a later stage"])
def test_a_worker_that_dies_before_closing_loses_no_line(engine, tmp_path, moment):
    def die_once(now):
        if now == moment and first_time(tmp_path / "died"):
            die()

    log = buffered_log(tmp_path, lambda: die_once("closing"))
    data = minimr.records(range(40)).map(lambda n: log().append(n) or n).distinct().order_by(0)
    result = engine.run(data.filter(lambda n: not (log() and die_once("in a later stage"))), split_size=200)
    assert list(result) == sorted(map(int, noted(tmp_path / "log"))) == [*range(40)]


def test_work_whose_object_was_never_closed_is_not_reused(inline, tmp_path):
    def close(lines):
        note(tmp_path / "log", len(lines))
        assert len(noted(tmp_path / "log")) > 1, "down"

    log = minimr.per_worker(list, close)
    data = minimr.records(range(5)).map(lambda n: log().append(n))
    with pytest.raises(minimr.JobFailed, match="down"):
        inline.run(data, checkpoint=tmp_path / "kept")
    for _ in range(2):
        inline.run(data, checkpoint=tmp_path / "kept")
    assert noted(tmp_path / "log") == ["5", "5"]


def test_an_object_made_from_a_closed_one_is_made_again(inline):
    connection = minimr.per_worker(lambda: ["open"], close=list.clear)
    client = minimr.per_worker(lambda: connection())
    for _ in range(2):
        assert list(inline.run(minimr.records([0]).map(lambda n: client()[n]))) == ["open"]


@pytest.mark.parametrize("threads", [None, 4])
def test_a_session_that_needs_the_event_loop_is_made_and_closed_on_it(processes, tmp_path, threads):
    aiohttp = pytest.importorskip("aiohttp")

    async def use(session, n):
        return n if session._loop is asyncio.get_running_loop() else None

    async def close(session):
        await session.close()
        note(tmp_path / "closed", session.closed)

    session = minimr.per_worker(lambda: aiohttp.ClientSession(), close=close)
    data = minimr.records(range(8)).map(lambda n: use(session(), n), threads=threads)
    assert list(processes.run(data)) == [*range(8)] and set(noted(tmp_path / "closed")) == {"True"}


def test_a_limit_costs_one_round_of_the_threads(processes, tmp_path):
    def slow(n):
        note(tmp_path / "calls", n)
        time.sleep(0.3 if n < 3 else 0)
        return n

    data = minimr.records(list(range(1000))).map(slow, threads=32).limit(3)
    assert list(processes.run(data, split_size=4000)) == [0, 1, 2]
    assert len(noted(tmp_path / "calls")) <= 32


def test_batches_run_at_once_on_threads(inline):
    all_there = threading.Barrier(4, timeout=60)
    data = minimr.records(range(24)).map_batches(lambda b: (all_there.wait(), b)[1], 3, threads=4)
    assert list(inline.run(data)) == [*range(24)]


@pytest.mark.parametrize("before", [lambda data: data, lambda data: data.map(abs)], ids=["read", "mapped"])
@pytest.mark.parametrize("split_size", [None, 700])
def test_work_is_divided_in_whole_batches(processes, tmp_path, before, split_size):
    def slow(batch):
        note(tmp_path / "sizes", len(batch))
        wait_for(lambda: len(noted(tmp_path / "sizes")) > 1)
        return batch

    data = before(minimr.records(range(250))).map_batches(slow, 50)
    assert list(processes.run(data, split_size=split_size)) == [*range(250)]
    assert noted(tmp_path / "sizes") == ["50"] * 5


def test_a_tail_is_shared_among_all_idle_workers_at_once():
    tracker, scheduler = RangeTracker(), Scheduler(3)
    tracker.claim(Place(0, 0, 160, 1), 10)
    for worker in range(16):
        scheduler.handle(ev.WorkerJoined(worker))
    scheduler.handle(ev.StageAdded([ev.QueuedTask(0)], divisible=True))
    commands = scheduler.handle(ev.Progressed(0, 22))
    with tracker.in_multiples_of(10):
        while asked := [command for command in commands if isinstance(command, ev.AskToSplit)]:
            commands = scheduler.handle(ev.TailGiven(0, tracker.try_split(asked[0].ways)))
    assert sorted(own.span.start[1] for own in scheduler.running.values()) == [*range(0, 160, 10)]


def test_a_cache_keeps_its_division(inline):
    data = minimr.records(range(3)).map(abs).cache()
    inline.run(data, split_size=1)
    steps = inline.run(data.map(str)).record["steps"]
    assert sum(len(step["tasks"]) for step in steps) == 3


def failing_on(bad, calls):
    def check(n):
        calls.append(n)
        if n in bad:
            raise ValueError("bad")
        return n

    return check


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_share_of_errors_is_judged_for_each_step(inline, step):
    data = minimr.records(range(100)).flat_map(lambda n: [n] if n < 50 else [])
    data = step(data, failing_on(range(5), []))
    with pytest.warns(RuntimeWarning):
        assert list(inline.run(data, max_errors=0.1, split_size=100)) == [*range(5, 50)]
    with pytest.raises(minimr.JobFailed, match=r"5 of 50 have failed.*\(0.09\)"):
        inline.run(data, max_errors=0.09)


def test_a_share_of_errors_fails_the_job_as_soon_as_that_is_sure(inline, processes):
    calls, numbers = [], minimr.records(range(2000))
    with pytest.raises(minimr.JobFailed, match="21 of 2,000"):
        inline.run(numbers.map(failing_on(range(0, 2000, 2), calls)), max_errors=0.01)
    assert len(calls) == 41
    for engine in inline, processes:
        with pytest.raises(minimr.JobFailed, match="first 1,000 have all failed"):
            engine.run(numbers.flat_map(lambda n: range(10**4)).map(lambda n: 1 / 0), max_errors=0.5)


@pytest.mark.parametrize("keys", [{}, {"threads": 2}, {"retry": 3}], ids=str)
def test_an_outage_is_not_searched_for_bad_records(inline, short_waits, keys):
    calls = []
    down = failing_on(range(1024), calls)
    data = minimr.records(range(1024)).map_batches(lambda batch: list(map(down, batch)), 64, **keys)
    with pytest.raises(minimr.JobFailed, match="in a row have failed like this"):
        inline.run(data, max_errors=5000)
    assert len(calls) < 100


@pytest.mark.parametrize("bad", [range(0, 256, 3), range(100)], ids=["scattered", "in a row"])
def test_many_bad_records_are_no_outage(inline, bad):
    check = failing_on(bad, [])
    data = minimr.records(range(256)).map_batches(lambda batch: list(map(check, batch)))
    with pytest.warns(RuntimeWarning):
        assert list(inline.run(data, max_errors=100)) == [n for n in range(256) if n not in bad]


def test_a_batch_that_fails_is_called_once_and_named_by_its_lines(inline, tmp_path):
    (tmp_path / "in.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(1, 7)))
    calls = []

    def insert(rows):
        for row in rows:
            calls.append(row["n"])
            row["n"] = 1 / (row["n"] - 4)

    with pytest.raises(minimr.JobFailed, match=r"(?s)batch of 6 records that ends in .*line 6.*line 1"):
        inline.run(minimr.read(tmp_path / "in.jsonl").map_batches(insert))
    assert calls == [1, 2, 3, 4]


def test_batches_as_arrays(inline, tmp_path):
    np, parquet = pytest.importorskip("numpy"), pytest.importorskip("pyarrow.parquet")
    rows = minimr.records([{"n": n, "text": "x" * n, "pair": [n, 0.5]} for n in range(3)])

    def doubled(batch):
        assert batch["pair"].shape == (len(batch["n"]), 2) and batch["n"].dtype == "int64"
        return {**batch, "pair": np.float32(batch["pair"] * 2)}

    expected = [{"n": n, "text": "x" * n, "pair": [2 * n, 1]} for n in range(3)]
    for function in doubled, lambda batch: iter([doubled(batch)]):
        assert list(inline.run(rows.map_batches(function, 2, "numpy"))) == expected
    inline.run(rows.map_batches(doubled, 2, "numpy"), output=tmp_path / "out.parquet")
    assert parquet.read_schema(tmp_path / "out.parquet").field("pair").type.value_type == "float"
    with pytest.raises(minimr.JobFailed, match="differ in length"):
        inline.run(rows.map_batches(lambda _: {"a": np.zeros(1), "b": np.zeros(2)}))


def test_a_yielded_table_is_a_batch_and_a_yielded_dict_a_record(inline):
    arrow = pytest.importorskip("pyarrow")
    data = minimr.records([0]).map_batches(lambda _: iter([1, arrow.table({"a": [2, 3]}), {"a": [4]}]))
    assert list(inline.run(data)) == [1, {"a": 2}, {"a": 3}, {"a": [4]}]


def test_a_job_file_has_the_same_keys(inline, tmp_path, short_waits):
    (tmp_path / "in.txt").write_text("a\nb\n")
    (tmp_path / "flaky_service.py").write_text(
        "class Busy(Exception): pass\ncalls = []\n"
        "async def ask(batch):\n    calls.append(1)\n    if len(calls) == 1: raise Busy\n    return batch\n"
    )
    keys = "threads: 2\nretry: 1\nretry_on: [OSError, 'flaky_service:Busy']\nrate: 500\nconcurrency: 1\n"
    (tmp_path / "job.yaml").write_text(
        f"input: in.txt\nmap_batches: flaky_service:ask\nmax_errors: 0.1\n{keys}"
    )
    result = inline.run(minimr.Job.load(tmp_path / "job.yaml"))
    assert list(result) == ["a", "b"] and result.counters["retries"] == 1


@pytest.mark.parametrize(
    "keys",
    [{"retry": -1}, {"rate": 0}, {"concurrency": 0}, {"retry": 1, "retry_on": "Oops"}, {"retries": 1}],
    ids=str,
)
def test_wrong_options_are_refused(keys):
    with pytest.raises(minimr.InvalidJob):
        minimr.records([]).map(str, **keys)


def one_dict(n):
    row = {"n": n}
    yield from (row, row, row)


def doubled(record):
    row = record[1] if isinstance(record, tuple) else record.get("inner", record)
    row["n"] *= 2
    return row["n"]


KEPT = {"n": 1}
SHARING = {
    "yielded": lambda one: one.flat_map(one_dict),
    "in a list": lambda one: one.flat_map(lambda n: [{"n": n}] * 3),
    "in a tuple": lambda one: one.flat_map(lambda n: ((0, row) for row in one_dict(n))),
    "in a dict": lambda one: one.flat_map(lambda n: [{"inner": row} for row in one_dict(n)]),
    "returned": lambda one: one.union(one, one).map(lambda n: KEPT),
    "passed on": lambda one: one.flat_map(one_dict).filter(bool).map(lambda row: row),
    "reduced": lambda one: one.group_by(0).reduce(lambda key, _: one_dict(key)),
    "with retries": lambda one: one.flat_map(one_dict, retry=1),
}


@pytest.mark.parametrize("max_errors", [0, 1])
@pytest.mark.parametrize("chain", SHARING.values(), ids=SHARING)
def test_a_record_is_as_if_copied_between_fused_functions(inline, chain, max_errors):
    assert list(inline.run(chain(minimr.records([1])).map(doubled), max_errors=max_errors)) == [2, 2, 2]


def test_what_is_not_shared_or_cannot_be_pickled_is_not_copied(inline):
    lock, made = threading.Lock(), []

    def fresh(_):
        row = {"list": []}
        made.append(id(row))
        return row

    data = minimr.records([0])
    for chain in data.map(fresh).map(lambda row: row), data.flat_map(lambda n: [fresh(n)]):
        assert list(inline.run(chain.map(id), profile=False)) == made[-1:]
    assert list(inline.run(data.map(lambda _: {"lock": lock}).map(lambda row: row["lock"] is lock))) == [True]


def test_a_large_file_is_read_only_when_its_data_is_asked_for(inline, tmp_path):
    (tmp_path / "video.bin").write_bytes(data := b"\1" * 2_000_000)
    files, path = minimr.read(tmp_path / "video.bin", format="file"), str(tmp_path / "video.bin")
    for keys in {}, {"threads": 2}, {"concurrency": 1}, {"retry": 1}:
        assert list(inline.run(files.map(lambda file: file.path, **keys), max_record_size="1MB")) == [path]
    with pytest.raises(minimr.JobFailed, match="over `max_record_size`"):
        inline.run(files.map(lambda file: file.data), max_record_size="1MB")
    assert list(inline.run(files.map(lambda file: (*file, file[1], file.data)))) == [(path, data, data, data)]
    assert list(inline.run(files)) == [(path, data)]


@pytest.mark.parametrize("partitioner", ["auto", "hash"])
def test_the_costliest_reducer_starts_first(inline, partitioner):
    for hot in range(3):
        data = minimr.records([*range(300), *[hot] * 3000]).group_by(0).reduce(lambda key, values: [key])
        tasks = tasks_of(inline.run(data, partitioner=partitioner, reducers=8), "reduce")
        assert tasks[0]["records_in"] > 3000


@pytest.mark.parametrize("threads", [None, 4])
def test_a_report_says_that_the_rate_took_the_time(inline, threads):
    record = inline.run(minimr.records(range(8)).map(str, rate=30, threads=threads)).record
    assert "rate" in {activity["kind"] for activity in record["activities"]}
