"""A run harms no file, and shows data to nobody who could not read the input."""

import errno
import fcntl
import gzip
import os
import signal
import stat
import subprocess
import sys
import tempfile
import time

import psutil
import pytest
from faults import first_time, is_gone, names_in, wait_for
from projects import python, write_files
from support import cli, tasks_of

import minimr
from minimr import Job, records
from minimr.io.fs import scratch
from minimr.util.machine import is_in_memory


@pytest.mark.parametrize("overwrite", [False, True])
def test_files_of_the_user_with_a_sidecars_name_are_left_alone(inline, tmp_path, overwrite):
    own = {"sales.report.html": "my report", "sales.run.json": '{"mine": 1}'}
    write_files(tmp_path, own)
    for _ in range(1 + overwrite):
        result = inline.run(
            Job(input=records([("a", 1)]), output=tmp_path / "sales.csv"), overwrite=overwrite
        )
    assert {name: (tmp_path / name).read_text() for name in own} == own
    assert list(result) == [("a", "1")]
    assert set(names_in(tmp_path)) == {*own, "sales.csv", "sales.csv.run.json", "sales.csv.report.html"}
    assert cli("report", tmp_path / "sales.csv").returncode == 0


def test_converting_an_output_keeps_its_sidecars(inline, tmp_path):
    (tmp_path / "raw.csv").write_text("a,b\nx,y\nx\n")
    inline.run(Job(input=tmp_path / "raw.csv", output=tmp_path / "clean.csv"), max_bad_records=1)
    before = {path: path.read_bytes() for path in tmp_path.glob("clean.*")}
    assert tmp_path / "clean.bad_records.jsonl" in before
    inline.run(Job(input=tmp_path / "clean.csv", output=tmp_path / "clean.jsonl"), overwrite=True)
    assert {path: path.read_bytes() for path in before} == before


def open_files(folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and path.stat().st_mode & 0o044]


@pytest.mark.parametrize("output", ["out", "out.csv"])
@pytest.mark.parametrize("hidden_by", ["its mode", "its folder"])
def test_nothing_is_more_readable_than_the_input(engine, tmp_path, output, hidden_by):
    write_files(tmp_path, {"in/secret.csv": "a,b\nx,y\nx\n", "results/.keep": ""})
    (tmp_path / "results/.keep").unlink()
    source = tmp_path / "in/secret.csv"
    source.chmod(0o600) if hidden_by == "its mode" else source.parent.chmod(0o700)
    result = engine.run(Job(input=source, output=tmp_path / "results" / output), max_bad_records=1)
    result.report(tmp_path / "results/again.html")
    with pytest.raises(minimr.JobFailed):
        engine.run(Job(input=source, output=tmp_path / "results/failing"))
    assert (tmp_path / "results/_failing.failed/_run.json").exists()
    assert open_files(tmp_path / "results") == []


@pytest.mark.parametrize("output", ["out", "out.csv"])
def test_nothing_is_more_readable_than_the_output_that_it_replaces(inline, tmp_path, output):
    job = Job(input=records([("a", 1)]), output=tmp_path / output, overwrite=True)
    inline.run(job)
    for path in [*tmp_path.glob("out.csv"), *tmp_path.glob("out/part-*")]:
        path.chmod(0o600)
    inline.run(job)
    assert open_files(tmp_path) == []
    assert stat.S_IMODE(next(tmp_path.rglob("*run.json")).stat().st_mode) == 0o600


@pytest.mark.parametrize("change", ["mv", "rewrite"])
def test_an_input_that_changes_fails_the_job(engine, tmp_path, change):
    source = tmp_path / "rows.txt"
    source.write_text("old\n" * 1000)
    (tmp_path / "new.txt").write_text("new\n" * 1000)

    def meddle(line):
        if first_time(tmp_path / "marker"):
            os.rename(tmp_path / "new.txt", source) if change == "mv" else source.write_text("new\n" * 1100)
        yield line

    with pytest.raises(minimr.JobFailed, match=r"rows\.txt has (been replaced or changed|become shorter)"):
        engine.run(Job(input=source, map=meddle), split_size=200)


@pytest.mark.parametrize("name", ["b.txt", "b.txt.gz"])
def test_an_input_that_grows_is_read_to_its_first_length(inline, tmp_path, name):
    def append(line):
        with (gzip.open if name.endswith("gz") else open)(tmp_path / name, "ab") as file:
            file.write(line.encode() + b"\n")
        yield line

    list(append("b"))
    (tmp_path / "a.txt").write_text("a\n")
    assert list(inline.run(Job(input=tmp_path, map=append))) == ["a", "b"]


@pytest.mark.parametrize("output", ["out", "out.txt"])
def test_a_result_whose_output_was_overwritten_is_an_error(inline, tmp_path, output):
    first, second = (
        inline.run(Job(input=records([word]), output=tmp_path / output, overwrite=True)) for word in "ab"
    )
    assert len(list(second)) == 1
    with pytest.raises(minimr.MinimrError, match="replaced or changed since this job wrote it"):
        list(first)


def test_another_hosts_scratch_is_left_alone_though_its_lock_cannot_be_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    ours = scratch.Scratch(str(tmp_path))
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "elsewhere", "", "", "")))
    scratch.Scratch(str(tmp_path)).remove()
    assert os.listdir(tmp_path) == [os.path.basename(ours.path)]
    ours.remove()


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs a tmpfs")
def test_the_default_scratch_is_not_in_memory(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    assert is_in_memory("/dev/shm") and not is_in_memory(scratch.scratch_parent(None))


def test_a_file_system_without_locks(inline, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def second_run(n):
        with pytest.raises(minimr.InvalidJob, match=r"Another run .* has no locks"):
            minimr.run(Job(input=records([]), output=tmp_path / "out.txt"), workers=0)
        yield n

    monkeypatch.setattr(fcntl, "flock", refuse)
    inline.run(Job(input=records([1]), map=second_run, output=tmp_path / "out.txt", scratch=tmp_path / "s"))
    assert names_in(tmp_path) == ["out.report.html", "out.run.json", "out.txt", "s"]
    assert names_in(tmp_path / "s") == []


def test_a_report_that_cannot_be_drawn_does_not_cost_the_output(inline, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("minimr.report.page.page", lambda *_: 1 / 0)
    assert list(inline.run(Job(input=records(["a"]), output=tmp_path / "out.txt"))) == ["a"]
    assert "The report could not be drawn" in capsys.readouterr().err


JOB = {"job.yaml": "input: in.txt\noutput: out.txt\nworkers: 1", "in.txt": "a\n"}


def test_a_closed_standard_output_is_no_failure(tmp_path):
    write_files(tmp_path, JOB)
    command = f"{sys.executable} -m minimr run job.yaml >&-"
    assert subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True).returncode == 0
    assert (tmp_path / "out.txt").read_text() == "a\n"


def test_an_interruption_while_msgspec_studies_the_keys_waits_until_it_is_done(tmp_path):
    write_files(tmp_path, JOB)
    code = """
import os, signal, sys, minimr.cli
def interrupt(frame, event, _):
    if frame.f_code.co_name == "get_class_annotations":
        sys.setprofile(None)
        os.kill(os.getpid(), signal.SIGINT)
        print("held back", file=sys.__stdout__)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may have had it ignored.
sys.setprofile(interrupt)
print(minimr.cli.main(["run", "job.yaml"]))
"""
    assert python("-c", code, cwd=tmp_path) == "held back\n130\n"


def test_a_stopped_worker_is_named_and_replaced(processes, tmp_path, capsys):
    def freeze(n):
        if first_time(tmp_path / "marker"):
            os.kill(os.getpid(), signal.SIGSTOP)
        yield n

    result = processes.run(Job(input=records([1]), map=freeze))
    assert list(result) == [1]
    assert "stopped by a signal" in tasks_of(result, state="lost")[0]["error"]
    assert "was stopped by a signal" in capsys.readouterr().err


WAITING = """
    import os, pathlib, time, minimr

    def wait(n):
        pathlib.Path("began").write_text(str(os.getpid()))
        while not os.path.exists("go"):
            time.sleep(0.01)
        yield n

    result = minimr.run(minimr.Job(input=minimr.records([1]), map=wait), workers=1, timeout=2.5)
    print([task["state"] for task in result.record["steps"][0]["tasks"]])
"""


def test_suspending_the_whole_job_costs_no_retry(tmp_path):
    write_files(tmp_path, {"main.py": WAITING})
    with subprocess.Popen(
        [sys.executable, "main.py"], cwd=tmp_path, stdout=subprocess.PIPE, text=True
    ) as master:
        wait_for((tmp_path / "began").exists)
        processes = [psutil.Process(master.pid), *psutil.Process(master.pid).children()]
        for process in processes:
            process.suspend()
        time.sleep(3)
        (tmp_path / "go").touch()
        for process in processes:
            process.resume()
            time.sleep(0.2)
        assert master.stdout.read() == "['succeeded']\n"


def test_a_worker_dies_with_its_master_also_where_the_kernel_will_not_see_to_it():
    code = (
        "import sys, time; from minimr.backends import worker; sys.platform = 'darwin'; "
        "worker._die_with_master(0); print(flush=True); time.sleep(600)"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], start_new_session=True, **pipes) as worker:
        worker.stdout.readline()
        worker.stdin.close()
        assert wait_for(lambda: is_gone(worker.pid))


def test_windows_is_sent_to_wsl():
    code = "import sys, minimr.cli; sys.platform = 'win32'; sys.exit(minimr.cli.main(['demo']))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (
        1,
        "minimr: minimr needs Linux or macOS. On Windows, run it inside WSL.\n",
    )
