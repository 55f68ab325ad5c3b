"""What the reports of real runs say of their steps: which lambda, how many records, and how much was reused."""

import html
import json
import re
import runpy
import sys

import pytest

import minimr
from minimr.cli import main
from minimr.report.rendering import report
from minimr.report.verdict import Verdict

LAMBDAS = """import minimr
chain = (
    minimr.records(range(1000))
    .filter(lambda n: n % 10)
    .map(lambda n: n + 1000).map(lambda n: n - 1000)
    .filter(lambda n: n < 100)
    .flat_map(lambda n: [(n % 2, n)] * 3)
    .reduce_by_key(sum)
)
result = minimr.run(chain, workers=0, checkpoint=CHECKPOINT)
"""
STEPS = [
    ("filter(lambda) at sift.py:4", 1000, 900),
    ("map(lambda) at sift.py:5", 900, 900),
    ("map(lambda) at sift.py:5 #2", 900, 900),
    ("filter(lambda) at sift.py:6", 900, 90),
    ("flat_map(lambda) at sift.py:7", 90, 270),
    ("reduce_by_key(sum)", 270, 2),
]


def words_of(record, format):
    """What a reader sees, on one line."""
    shown = report([Verdict(record)], format)
    if format != "text":
        shown = html.unescape(re.sub(r"(?s)<(script|style).*?</\1>|<[^>]*>", " ", shown))
    return " ".join(shown.split())


def run_script(folder, source, checkpoint=None):
    (folder / "sift.py").write_text(source)
    return runpy.run_path(str(folder / "sift.py"), {"CHECKPOINT": checkpoint}, "__main__")


def test_each_lambda_has_its_place_and_its_records(tmp_path):
    record = run_script(tmp_path, LAMBDAS)["result"].record
    steps = json.loads(report([Verdict(record)], "json"))["steps"]
    assert [(step["name"], step["records_in"], step["records_out"]) for step in steps] == STEPS
    for format in ("text", "html"):
        shown = words_of(record, format)
        assert all(f"{name} {taken:,} {given:,}" in shown for name, taken, given in STEPS)
        assert "900 90 -90%" in shown and "90 270 3.0×" in shown
    fused = "fused with " + ", ".join(name for name, _, _ in STEPS[:-1])
    assert fused in words_of(record, "text") and fused in words_of(record, "svg")


def test_a_chain_is_named_after_its_output_or_else_its_script(tmp_path):
    script = run_script(tmp_path, LAMBDAS)
    assert script["result"].record["name"] == "sift.py"
    assert script["chain"].write(f"{tmp_path}/totals/", workers=0).record["name"] == "totals"


def test_moving_a_lambda_down_its_script_costs_no_reuse(tmp_path):
    run_script(tmp_path, LAMBDAS, tmp_path / "kept")
    record = run_script(tmp_path, "\n" + LAMBDAS, tmp_path / "kept")["result"].record
    shown = words_of(record, "html")
    assert "All the work was reused" in shown and "filter(lambda) at sift.py:5 100%" in shown
    assert "Timeline" not in shown and "busy" not in shown and " 0 s " not in words_of(record, "svg")


def fussy(line, folder):
    if line == "last" and not (folder / "mended").exists():
        raise KeyError(line)
    return line


@pytest.fixture
def stopping(tmp_path, monkeypatch):
    """Gives a chain that fails in its last file, after 30 of its 40 records."""
    monkeypatch.setattr("minimr.resume.reuse.KeptWork.is_keeping", lambda _: True)
    lines = [[f"{file} {n}" for n in range(10)] for file in "abcd"]
    lines[-1][0] = "last"
    for name, own in zip("abcd", lines):
        (tmp_path / f"{name}.txt").write_text("\n".join(own) + "\n")
    chain = minimr.read(tmp_path / "*.txt").map(lambda line: fussy(line, tmp_path))
    return chain.filter(bool).group_by(len).count(), sys._getframe().f_lineno - 1


@pytest.mark.parametrize("format", ["text", "html"])
def test_a_failure_says_how_to_resume_and_the_next_run_what_it_reused(stopping, tmp_path, capsys, format):
    chain, line = stopping
    keys = {"workers": 0, "split_size": 45}
    with pytest.raises(minimr.JobFailed):
        chain.write(tmp_path / "out", **keys)
    assert main(["report", str(tmp_path / "out"), "--format", format]) == 0
    shown = capsys.readouterr().out
    assert "resume=True" in shown and "job again" not in shown

    (tmp_path / "mended").touch()
    shown = words_of(chain.write(tmp_path / "out", resume=True, **keys).record, format)
    assert "resumed" in shown[:100]
    for words in (f".py:{line} 75%", "filter(bool) 75%", "group_by(len) 75% of its map, 0% of its reduce"):
        assert words in shown


def test_reducers_that_were_reused_get_no_lanes(tmp_path):
    def total(key, values):
        if key == 3 and not (tmp_path / "mended").exists():
            raise KeyError(key)
        yield key, len(values)

    chain = minimr.records([(n % 8, n) for n in range(80)]).reduce_by_key(total)
    keys = {"workers": 0, "checkpoint": tmp_path / "kept", "reducers": 8}
    with pytest.raises(minimr.JobFailed):
        minimr.run(chain, **keys)
    (tmp_path / "mended").touch()
    record = minimr.run(chain, **keys).record
    ran = sorted(str(task["index"]) for task in record["steps"][0]["tasks"] if task["kind"] == "reduce")
    shown = words_of(record, "text")
    assert re.findall(r"reducer (\d) [·█]", shown) == ran and 0 < len(ran) < 8
    assert f"8 reducers, of which {len(ran)} ran and the others were reused" in shown
    assert f"100% of its map, {1 - len(ran) / 8:.0%} of its reduce" in shown and "imbalance" not in shown
