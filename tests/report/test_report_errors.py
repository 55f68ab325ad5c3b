"""What a failure says: the right step, how to resume, and bad records that can be read again."""

import json
import sys
import traceback
from datetime import date

import pytest

import minimr
from minimr.cli import main

ROWS = [{"n": n, "day": date(2024, 1, n + 1), "town": "Köln"} for n in range(9)]


def picky(row):
    if row["n"] % 2:
        raise KeyError("odd")
    return row


def report_of(capsys, output, format="text"):
    assert main(["report", str(output), "--format", format]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("max_errors", [2, 0.1])
@pytest.mark.parametrize("workers", ["inline", "processes"])
def test_too_many_errors_are_blamed_on_the_fused_step_that_had_them(
    request, workers, max_errors, tmp_path, capsys
):
    chain = minimr.records(ROWS).filter(bool).map(picky).map(str).group_by(len).count()
    with pytest.raises(minimr.JobFailed) as caught:
        request.getfixturevalue(workers).run(chain, output=tmp_path / "out", max_errors=max_errors)
    assert str(caught.value).count("in the step") == 1 and "in the step 'map(picky)'" in str(caught.value)
    assert "The job failed in step map(picky)." in report_of(capsys, tmp_path / "out")


def test_a_record_that_cannot_be_read_is_no_functions_fault(tmp_path):
    (tmp_path / "in.jsonl").write_text("1\n2\n{oops\n")
    with pytest.raises(minimr.JobFailed, match="line 3") as caught:
        minimr.read(tmp_path / "in.jsonl").map(str).collect(workers=0)
    assert "step" not in str(caught.value)


def test_an_unnamed_step_is_called_after_all_that_it_does(inline):
    with pytest.raises(minimr.JobFailed, match=r"in the step 'map\+reduce'"):
        inline.run(minimr.Job(input=minimr.records(ROWS), map=lambda row: [(1, picky(row)["n"])], reduce=sum))


def test_a_lambda_that_fails_is_placed(tmp_path, capsys):
    chain = minimr.records(ROWS).map(lambda row: row)
    chain, line = chain.map(lambda row: row["missing"]), sys._getframe().f_lineno
    with pytest.raises(minimr.JobFailed, match=f"test_report_errors.py:{line}"):
        chain.write(tmp_path / "out", workers=0)
    found = json.loads(report_of(capsys, tmp_path / "out", "json"))
    assert found["headline"] == f"The job failed in step map(lambda) at test_report_errors.py:{line}."


@pytest.mark.parametrize("workers", ["inline", "processes"])
def test_a_traceback_is_short_and_a_notebooks_has_only_the_users_frames(request, workers):
    with pytest.raises(minimr.JobFailed) as caught:
        request.getfixturevalue(workers).run(minimr.records(ROWS).map(picky).map(str))
    shown = caught.value._render_traceback_()
    assert len(shown) < 15 and "JobFailed: KeyError: 'odd'" in shown
    assert all(__file__ in line for line in shown if line.startswith("  File"))
    assert "".join(traceback.format_exception(caught.value)).count("  File") <= 4


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize("batched", [False, True])
def test_skipped_records_can_be_fed_back(tmp_path, batched):
    rows = minimr.records(ROWS)
    chain = rows.map_batches(lambda batch: list(map(picky, batch))) if batched else rows.map(picky)
    chain.write(tmp_path / "out", max_errors=9, workers=0)
    notes = minimr.read(tmp_path / "out.bad_records.jsonl").collect(workers=0)
    expected = [row | {"day": row["day"].isoformat()} for row in ROWS[1::2]]
    assert [note["record"] for note in notes] == [json.loads(note["text"]) for note in notes] == expected


@pytest.mark.filterwarnings("ignore:.*skipped")
def test_a_skipped_record_that_json_cannot_hold_is_described(tmp_path):
    odd = [float("nan"), len, "text \udcff", 10**5000]
    minimr.records(odd).map(picky).write(tmp_path / "out", max_errors=9, workers=0)
    notes = list(map(json.loads, (tmp_path / "out.bad_records.jsonl").read_text().splitlines()))
    assert [note["text"] for note in notes[:3]] == ["nan", repr(len), odd[2]]
    assert [note.get("record") for note in notes] == [None, None, odd[2], None]
