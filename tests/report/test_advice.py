"""Causes that are not the user's code, and advice that the job can follow and has not followed already."""

import os
import subprocess
import sys

import pytest
from report_records import maps, record

import minimr
from minimr.report.verdict import Verdict


def cause_of(result, kind):
    return next(cause for cause in Verdict(result.record).causes if cause.kind == kind)


def table(folder, rows):
    (folder / "in.csv").write_text("a,b\n" + "".join(f"{n},{n}\n" for n in range(rows)))
    return minimr.read(folder / "in.csv", types={"a": "int"})


def test_small_batches_are_blamed_for_the_engines_work(inline, tmp_path):
    pytest.importorskip("pandas")
    result = inline.run(table(tmp_path, 800).map_batches(lambda frame: frame, 4, "pandas"))
    first = next(cause for cause in Verdict(result.record).causes if cause.kind != "start-up")
    assert first.kind == "small batches" and "4 records" in first.detail and "batch size" in first.advice


def test_many_partitions_are_blamed_for_the_writing(inline, tmp_path):
    result = inline.run(table(tmp_path, 150), output={"path": tmp_path / "out", "partition_by": "a"})
    cause = cause_of(result, "write")
    assert "150 partitions" in cause.detail and "`partition_by`" in cause.advice


def test_a_workbook_is_not_told_to_be_a_folder(inline, tmp_path):
    pytest.importorskip("xlsxwriter")
    advice = cause_of(inline.run(table(tmp_path, 10), output=tmp_path / "out.xlsx"), "write").advice
    assert "CSV" in advice and "folder" not in advice


def test_warm_workers_are_not_told_to_stay_warm(processes):
    large, data = os.urandom(3_000_000), minimr.records(range(4))
    warm = [processes.run(data.map(abs)) for _ in range(2)][-1]
    if not any("start_cpu" in worker for worker in warm.record["workers"]):
        assert not cause_of(warm, "start-up").advice
    result = processes.run(data.map(lambda n: large[n]))
    cause = cause_of(result, "code")
    assert "MB for each worker" in cause.detail and "`per_worker`" in cause.advice


@pytest.mark.parametrize("selects", [False, True])
def test_select_is_advised_only_where_columns_are_left(inline, tmp_path, selects):
    rows = table(tmp_path, 20)
    joined = (rows.select("a") if selects else rows).order_by("a")
    made = inline.run(joined, profile=False).record
    advice = [cause.advice for cause in Verdict(made).causes if cause.kind in ("read", "shuffle", "sort")]
    assert advice and all(("`select`" in own) != selects for own in advice)


@pytest.mark.parametrize(
    ("core_wait", "words", "advice"),
    [(0.85, "waited for a core", "free core"), (0, "in its calls", "`threads`")],
)
def test_waiting_for_a_core_is_told_from_waiting_in_a_call(core_wait, words, advice):
    tasks = [task | {"cpu": 0.1, "core_wait": core_wait, "activities": [[0, 1]]} for task in maps()]
    function = {"kind": "function", "step": 0, "name": "f", "role": "map", "lines": []}
    finding = Verdict(record(tasks) | {"activities": [function]}).finding
    assert words in finding.detail and advice in finding.advice


@pytest.mark.skipif(not os.path.exists("/proc/thread-self/schedstat"), reason="only Linux tells")
def test_a_function_that_shares_its_core_has_waited_for_it(inline):
    cores, spin = os.sched_getaffinity(0), "print(flush=True)\nwhile True: pass"
    os.sched_setaffinity(0, [min(cores)])
    rival = subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE)
    try:
        rival.stdout.readline()
        result = inline.run(minimr.records(range(100)).map(lambda n: sum(range(100_000))))
    finally:
        rival.kill()
        rival.communicate()
        os.sched_setaffinity(0, cores)
    assert "waited for a core" in cause_of(result, "function").detail
