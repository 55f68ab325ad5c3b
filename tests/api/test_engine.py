"""An engine from job to job."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc

import psutil
import pytest
from faults import at_call, die, hang, is_gone, wait_for, waiting_for_help
from projects import ROOT

import minimr


def counting(**keys):
    return minimr.Job(input=minimr.records("abca"), map=lambda letter: [(letter, 1)], reduce=sum, **keys)


def each(mapper, tasks=1, **keys):
    return minimr.Job(input=minimr.records(range(tasks)), map=mapper, split_size=1, **keys)


COUNTS = {"a": 2, "b": 1, "c": 1}


@pytest.fixture
def interrupt():
    """Gives a function that is a Ctrl-C to this process, from any worker."""
    master, before = os.getpid(), signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: os.kill(master, signal.SIGINT)
    signal.signal(signal.SIGINT, before)


def test_an_engine_outlives_a_job_that_fails_while_other_tasks_run(engine):
    with pytest.raises(minimr.JobFailed, match="ZeroDivisionError"):
        engine.run(each(lambda number: hang() if number else 1 / 0, 2))
    assert dict(engine.run(counting())) == COUNTS


def test_an_engine_outlives_an_interrupted_job(engine, interrupt, tmp_path):
    job = each(lambda _: interrupt() or hang(), output=tmp_path / "out", scratch=tmp_path)
    with pytest.raises(KeyboardInterrupt):
        engine.run(job)
    wait_for(lambda: os.listdir(tmp_path) == [])
    assert dict(engine.run(counting())) == COUNTS


def test_an_engine_outlives_code_that_never_finishes_loading(interrupt):
    def stall():
        interrupt()
        hang()

    class Endless:
        def __call__(self, record):
            return [record]

        def __reduce__(self):
            return stall, ()

    with minimr.Engine(workers=1) as engine:
        with pytest.raises(KeyboardInterrupt):
            engine.run(each(Endless()))
        assert dict(engine.run(counting())) == COUNTS


def test_a_worker_that_died_between_jobs_is_replaced():
    with minimr.Engine(workers=1, retries=0) as engine:
        [pid] = engine.run(each(lambda _: [os.getpid()]))
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: is_gone(pid))
        assert dict(engine.run(counting())) == COUNTS


def test_workers_stay_warm_and_follow_the_environment_and_folder(monkeypatch, tmp_path):
    job = each(lambda _: [(os.getpid(), os.environ.get("COLOUR"), os.getcwd())])
    with minimr.Engine(workers=1) as engine:
        [(pid, _, _)] = engine.run(job)
        monkeypatch.setenv("COLOUR", "teal")
        monkeypatch.chdir(tmp_path)
        assert list(engine.run(job)) == [(pid, "teal", str(tmp_path))]
    assert not psutil.pid_exists(pid)


def test_warm_workers_pick_up_a_changed_module(engine, tmp_path):
    (tmp_path / "in.txt").write_text("a\nb\nc\nd\n")
    (tmp_path / "fns.py").write_text("import helper\ndef read(line):\n    yield helper.VERSION\n")
    (tmp_path / "job.yaml").write_text("input: in.txt\nmap: fns:read\nsplit_size: 2")
    for version in range(3):
        (tmp_path / "helper.py").write_text(f"VERSION = {version}\n")
        assert list(engine.run(minimr.Job.load(tmp_path / "job.yaml"))) == [version] * 4


def test_a_module_that_changes_during_a_job_is_loaded_again_for_the_next(tmp_path, monkeypatch):
    (tmp_path / "edited.py").write_text("VERSION = 1\n")
    monkeypatch.syspath_prepend(tmp_path)

    def read_and_edit(_):
        import time

        import edited

        time.sleep(0.02)  # File times are coarser than the clock.
        (tmp_path / "edited.py").write_text("VERSION = 2\n")
        yield edited.VERSION

    with minimr.Engine(workers=1) as engine:
        assert [*engine.run(each(read_and_edit)), *engine.run(each(read_and_edit))] == [1, 2]


def test_per_worker_builds_once_in_each_worker(engine, tmp_path):
    def build():
        with open(tmp_path / "builds", "a") as file:
            print(os.getpid(), file=file)
        return os.getpid()

    model = minimr.per_worker(build)
    users = {pid for _ in range(3) for pid in engine.run(each(lambda _: [model()], 12))}
    assert sorted(map(int, (tmp_path / "builds").read_text().split())) == sorted(users)


def test_no_network_socket_is_opened():
    script = """
import psutil, minimr
def sockets(_):
    for process in (psutil.Process(), psutil.Process().parent()):
        yield len((getattr(process, "net_connections", None) or process.connections)("inet"))
print(*minimr.run(minimr.Job(input=minimr.records([1]), map=sockets), workers=2))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "0 0\n"


def test_a_fork_can_use_and_close_an_engine_without_harming_its_parents_workers():
    script = """
import os, sys, minimr
engine, job = minimr.Engine(workers=1), minimr.Job(input=minimr.records([1]), map=lambda _: [os.getpid()])
first = list(engine.run(job))
if os.fork() == 0:
    sys.exit(list(engine.run(job)) == first)
print(os.wait()[1], list(engine.run(job)) == first)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60) == "0 True\n"


def test_too_many_workers_for_the_descriptors_is_explained_and_leaves_none():
    script = """
import resource, psutil, minimr
resource.setrlimit(resource.RLIMIT_NOFILE, (16, 16))
try:
    minimr.run(minimr.Job(input=minimr.records([1])), workers=20)
except minimr.JobFailed as error:
    print("fewer `workers`" in str(error), psutil.Process().children())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60) == "True []\n"


def test_hundreds_of_jobs_leak_nothing(tmp_path):
    # In a process of its own, where no other test's threads and sockets come and go.
    script = f"import pathlib; from api import test_engine; test_engine.look_for_leaks(pathlib.Path({str(tmp_path)!r}))"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT / "tests").returncode == 0


def look_for_leaks(tmp_path):
    me, ballast = psutil.Process(), "x" * 100_000

    def run_jobs(engine, jobs):
        for number in range(jobs):
            job = each(
                lambda n: [(n, ballast)], 2, reduce=list, partitioner="hash", scratch=tmp_path / "scratch"
            )
            assert len(list(engine.run(job))) == 2
            if number % 20 == 0:
                engine.run(counting(output=tmp_path / "out", overwrite=True))
                with pytest.raises(minimr.JobFailed):
                    engine.run(each(lambda n: 1 / 0, scratch=tmp_path / "scratch"))

    def in_worker(_):
        gc.collect()
        # A heartbeat has a file open for a moment.
        descriptors = min(time.sleep(0.005) or len(os.listdir("/dev/fd")) for _ in range(5))
        yield len(gc.get_objects()), descriptors, threading.active_count()

    def holdings(engine):
        [(objects, *counts)] = engine.run(each(in_worker))
        gc.collect()
        counts += [len(me.children()), me.num_fds(), threading.active_count()]
        return counts, objects, tracemalloc.get_traced_memory()[0]

    gc.collect()
    outside = len(me.children()), me.num_fds()
    with minimr.Engine(workers=1) as engine:
        run_jobs(engine, 21)  # Some modules are imported only when a path is first taken.
        counts, _, _ = holdings(engine)
        engine.run(each(lambda _: at_call(tmp_path / "calls", 1, die)))
        run_jobs(engine, 1)
        tracemalloc.start()
        try:
            _, objects, held = holdings(engine)
            run_jobs(engine, 200)
            later_counts, later_objects, later_held = holdings(engine)
        finally:
            tracemalloc.stop()
    assert later_counts == counts, (counts, later_counts)
    assert os.listdir(tmp_path / "scratch") == []
    assert later_objects - objects < 200 and later_held - held < 200_000, (
        later_objects - objects,
        later_held - held,
    )
    assert (len(me.children()), me.num_fds()) == outside


def test_a_worker_that_starts_after_its_job_has_ended_loads_nothing_and_serves_the_next(
    tmp_path, monkeypatch
):
    from minimr.backends import child

    gate, loads = tmp_path / "gate", tmp_path / "loads"

    class Noted:
        def __reduce__(self):
            return exec, (f"import os; print(os.getpid(), file=open({str(loads)!r}, 'a'))",)

    noted, wait = Noted(), waiting_for_help(tmp_path / "callers")
    monkeypatch.setattr("minimr.backends.pool.usable_cores", lambda: 2)
    with minimr.Engine(workers=2) as engine:
        with pytest.raises(minimr.JobFailed):  # Its input fails at once, so only the first worker is started.
            engine.run(minimr.records(1 / 0 for _ in "a"))
        held = f"import os, time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.01)\n"
        monkeypatch.setattr(child, "_BOOT", held + child._BOOT)
        result = engine.run(minimr.records([1]).map(lambda _: noted or os.getpid()))
        assert [worker["worker"] for worker in result.record["workers"]] == [0, 1]
        gate.touch()
        assert len(set(engine.run(minimr.records(range(300)).map(lambda _: wait() or os.getpid())))) == 2
    assert loads.read_text().split() == list(map(str, result))


def test_a_small_job_imports_only_what_it_uses():
    script = "import sys, minimr; minimr.records('ab').group_by(str).count().collect(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60).split()
    assert not {"minimr.ops.join", "minimr.resume.reuse", "minimr.report.page", "pyarrow"} & set(loaded)
