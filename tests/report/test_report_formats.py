import html
import io
import json
import re
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from report_records import HOSTILE, balanced, hostile, huge, record, skewed, task

import minimr
from minimr.cli import main
from minimr.report import tables
from minimr.report.rendering import FORMATS, report
from minimr.report.text import show, summary
from minimr.report.verdict import Verdict, judge_all
from minimr.util.terminal import inert


def saved(folder, made, name="run.json"):
    (folder / name).write_text(made if isinstance(made, str) else json.dumps(made))
    return str(folder / name)


@pytest.mark.parametrize("format", ["text", "html", "svg"])
def test_the_verdict_is_readable_without_a_script(format):
    words = re.sub("<script.*</script>", "", report([Verdict(skewed())], format), flags=re.S)
    assert "Reducer 2 was slowest because the hot key 'guest'" in html.unescape(words)


@pytest.mark.parametrize("state", ["succeeded", "failed"])
@pytest.mark.parametrize("copies", [1, 2])
def test_users_text_stays_text(state, copies):
    reports = {name: report(judge_all([hostile(state)] * copies), name, 8) for name in FORMATS}
    assert all(inert(text) == text for text in reports.values())
    assert "<img" not in reports["html"] and "<!--" not in reports["html"]
    assert reports["html"].count("</script>") == 2
    tags = {node.tag.partition("}")[2] for node in ElementTree.fromstring(reports["svg"]).iter()}
    assert tags == {"svg", "title", "style", "rect", "text", "path"}
    assert HOSTILE[:9] in reports["text"]


def test_the_trace_nests_phases_in_tasks_on_a_thread_for_each_worker():
    made = skewed()
    made["steps"][0]["tasks"][0] |= {"phases": [{"name": "map", "start": 0, "end": 1.00001}], "spills": [0.5]}
    made["workers"] = [{"worker": 0, "samples": [[0.5, 0.9, 1000]]}]
    events = json.loads(report([Verdict(made)], "trace"))["traceEvents"]
    slices = [(e["name"], e["tid"], e["ts"], e["dur"]) for e in events if e["ph"] == "X"]
    assert slices[:2] == [("map task 0", 1, 0, 1_000_000), ("map", 1, 0, 1_000_000)]
    assert ("reducer 2", 3, 1_000_000, 7_000_000) in slices
    assert {event["ph"] for event in events} == {"M", "X", "i", "C"}


def test_ten_thousand_tasks_make_a_small_page_and_a_short_summary():
    verdict = Verdict(huge())
    assert len(report([verdict], "html").encode()) < 5_000_000
    assert len(summary(verdict).splitlines()) < 45
    assert "reducers 0-" in summary(verdict)


def test_empty_reducers_have_bars(inline):
    result = inline.run(minimr.Job(input=minimr.records([("a", 1)]), reduce=sum), reducers=5)
    assert re.findall(r"^  reducer (\d)", summary(Verdict(result.record)), re.M) == list("01234")


def test_bars_fall_back_to_ascii():
    stream = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    show(summary(Verdict(skewed(key="'é'"))), stream)
    assert b"#####" in stream.buffer.getvalue()


def test_a_comparison_shares_one_axis(tmp_path, capsys):
    assert main(["report", saved(tmp_path, skewed(), "a.json"), saved(tmp_path, balanced(), "b.json")]) == 0
    text = capsys.readouterr().out
    assert len(re.findall(r"^ +0 +8.00 s$", text, re.M)) == 2
    assert "2.8 times the mean load under hash, and 1.00 under auto" in text


@pytest.mark.parametrize(
    ("name", "format", "start"),
    [
        ("r.html", None, "<!doctype"),
        ("r.SVG", None, "<svg"),
        ("r.json", None, '{"traceEvents"'),
        ("r.txt", None, "job succeeded"),
        ("r.html", "svg", "<svg"),
    ],
)
def test_a_result_writes_its_report(inline, tmp_path, name, format, start):
    inline.run(minimr.Job(input=minimr.records([("a", 1)]), reduce=sum)).report(tmp_path / name, format)
    assert (tmp_path / name).read_text().startswith(start)


def test_a_result_draws_itself_and_refuses_an_unknown_format(inline, tmp_path):
    result = inline.run(minimr.Job(input=minimr.records([("a", 1)]), reduce=sum))
    assert "reducer 0" in "".join(ElementTree.fromstring(result._repr_html_()).itertext())
    with pytest.raises(minimr.InvalidJob, match="Did you mean 'html'"):
        result.report(tmp_path / "r", "htm")


@pytest.mark.parametrize(
    ("damaged", "words"),
    [
        ("", "not JSON"),
        (json.dumps(skewed())[:200], "not JSON"),
        pytest.param("[" * 1_000_000, "nested too deeply", id="deep"),
        ([], "not a run record"),
        ({"format": "1"}, "not a run record"),
        ({"format": 2}, "newer format (2)"),
        ({"format": 1}, "missing required field"),
        (skewed() | {"seconds": float("nan")}, "$.seconds"),
        (skewed() | {"seconds": 1e300}, "$.seconds"),
        (skewed() | {"counters": {"a": []}}, "$.counters"),
        (record([task("map", 0, 0, 1, keys=10**30)]), "$.steps[0].tasks[0].keys"),
    ],
)
def test_a_damaged_record_is_refused(tmp_path, capsys, damaged, words):
    assert main(["report", saved(tmp_path, damaged)]) == 2
    assert words in capsys.readouterr().err


def test_bad_paths_are_refused(tmp_path, capsys):
    good = saved(tmp_path, skewed())
    with open(tmp_path / "vast.json", "wb") as file:
        file.truncate(10**9)
    for arguments, words in [
        ([tmp_path], "Cannot read the run record"),
        ([tmp_path / "vast.json"], "too large"),
        ([good, "-o", tmp_path / "no" / "r.html"], "Cannot write the report"),
        ([good, "-o", good], "which is not a report"),
    ]:
        assert main(["report", *map(str, arguments)]) == 2
        assert words in capsys.readouterr().err


counts = st.sampled_from([0, 1, 3, 5000, 1 << 62])
moments = st.sampled_from([0, 1e-9, 0.5, 7, 1e9])
odd_tasks = st.builds(
    task,
    st.sampled_from(["map", "reduce", "reduce", "plan", "other"]),
    counts,
    moments,
    moments,
    cpu=moments,
    state=st.sampled_from(["succeeded", "succeeded", "lost"]),
    records_in=counts,
    records_out=counts,
    bytes_spilled=counts,
    phases=st.just([]),
)
odd_keys = st.fixed_dictionaries({"key": st.just("1"), "records": counts, "pieces": counts})


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(odd_tasks, max_size=5),
    st.lists(odd_keys, max_size=2),
    counts,
    st.sampled_from(["succeeded", "failed"]),
)
def test_any_record_of_the_right_shape_is_drawn(tasks, hot_keys, reducers, state):
    run = record(tasks, hot_keys=hot_keys, reducers=reducers, join="inner") | {"state": state}
    for format in FORMATS:
        assert report(judge_all([run]), format, 8) and report(judge_all([run, run]), format, 8)


def test_the_json_has_the_findings_and_a_forecast(tmp_path, capsys):
    path = saved(tmp_path, skewed(reducer="plain", fixed_reducers=True))
    assert main(["report", path, "--format", "json", "--workers", "16"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert "'guest'" in found["headline"] and found["profile"] == found["slowest_keys"] == []
    assert found["causes"][0].items() >= {"kind": "hot key", "name": "'guest'", "seconds": 4.5}.items()
    assert found["forecast"]["workers"] == 16 and 7 <= found["forecast"]["seconds"] <= 8
    assert found["forecast"]["floor"]["cause"] == "the key 'guest'"


@pytest.mark.parametrize("format", ["text", "html"])
def test_reused_work_and_skipped_records_are_told(format):
    note = {"file": "", "line": None, "cause": "KeyError: 1", "text": "{}", "step": "parse", "traceback": "T"}
    made = record([]) | {
        "reuse": [{"step": "count", "reused": 3, "run": 1, "reason": "its code has changed"}],
        "bad_records": 600,
        "bad_record_samples": [note],
        "report": "/kept/_report.html",
    }
    text = summary(Verdict(made)) if format == "text" else report([Verdict(made)], format)
    for words in ("3 of 4 tasks", "its code has changed", "600 records skipped", "step parse"):
        assert words in text
    assert "/kept/_bad_records.jsonl" in text


def test_a_large_counter_is_written_out():
    assert "24,691,357,820.5" in summary(Verdict(skewed() | {"counters": {"money": 24691357820.5}}))


def test_no_reducer_is_slower_than_its_run():
    tasks = [task("reduce", 0, 0, 2), task("reduce", 0, 0.5, 2, 1, takeover=1, taken_from=0)]
    assert tables.runs([Verdict(record(tasks))]).rows[0]["slowest reducer"] == "2.00 s"


def test_a_comparison_has_the_hot_keys_and_links_to_its_runs(tmp_path):
    cut = balanced(hot_keys=[{"key": "'guest'", "records": 60_000, "pieces": 3, "share": 0.6}])
    records = [saved(tmp_path, skewed(), "a #1.run.json"), saved(tmp_path, cut, "b.run.json")]
    (tmp_path / "a #1.report.html").touch()
    (tmp_path / "pages").mkdir()
    assert main(["report", *records, "-o", str(tmp_path / "pages" / "both.html")]) == 0
    page = (tmp_path / "pages" / "both.html").read_text()
    assert "kept whole (hash); cut into 3 pieces (auto)" in page and ">60%<" in page
    assert re.findall('<a href="(.*?)"', page) == ["#run-1", "#run-2", "../a%20%231.report.html"]
    assert 'id="run-1"' in page and 'id="run-2"' in page


def test_a_forecast_is_for_the_usual_core_counts():
    verdict = Verdict(record([task("map", n, 0, 9) for n in range(3)]))
    assert re.findall(r"px\"></div>(\d+)", report([verdict], "html")) == ["3", "4", "8", "16", "32", "64"]
    assert "On 16 workers" in report([verdict], "text")


@pytest.mark.parametrize("format", ["text", "html"])
def test_no_time_is_about_under_a_millisecond(format):
    made = record([task("map", 0, 0, 0.0002)])
    assert "about under" not in " ".join(report([Verdict(made)], format, 8).split())


def test_the_time_of_lambdas_is_told_apart():
    made = record(
        [task("map", 0, 0, 6, activities=[[0, 3], [1, 2], [2, 1]])], name="map(lambda)", place="a.py:3"
    )
    made["steps"] += [*record([], name="map(lambda) #2", place="a.py:4")["steps"], *record([])["steps"]]
    made["activities"] = [
        {"kind": "function", "step": n, "name": "<lambda>", "role": "map", "lines": []} for n in range(3)
    ]
    names = [share.name.removeprefix("the map lambda ") for share in Verdict(made).shares]
    assert names == ["at a.py:3", "at a.py:4", "of step count"]
