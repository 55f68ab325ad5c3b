"""The profiler, on real jobs. Each function takes far longer than all else, however busy the machine is."""

import asyncio
import json
import os
import subprocess
import sys
import time
from collections import Counter, deque
from itertools import count

import pytest

import minimr
from minimr.report.export import findings_of
from minimr.report.verdict import Verdict
from minimr.task.meter import Meter

pytestmark = pytest.mark.skipif(
    not getattr(sys, "_is_gil_enabled", lambda: True)(), reason="the profiler is off without the GIL"
)


def found_in(result):
    return findings_of(Verdict(result.record))


def sampled(result, kind="function"):
    """Seconds by name and step."""
    steps, seconds = result.record["steps"], {}
    for activity in result.record["activities"]:
        if activity["kind"] == kind:
            seconds[activity["name"], steps[activity["step"]]["name"]] = sum(
                line["seconds"] for line in activity["lines"]
            )
    return seconds


def helper(seconds):
    time.sleep(seconds)  # The slow line.


def waits(record):
    helper(0.02)
    return [record]


async def awaits(record):
    await asyncio.sleep(0.05)  # The slow line.
    return [record]


def test_the_line_is_named_with_its_source(engine):
    found = found_in(engine.run(minimr.records(range(20)).flat_map(waits)))
    line = found["profile"][0]
    assert (line["function"], line["file"]) == ("helper", "test_profiler.py")
    assert line["line"] == helper.__code__.co_firstlineno + 1 and "The slow line" in line["source"]
    assert line["worker_seconds"] > 0.3
    assert next(cause["name"] for cause in found["causes"] if cause["kind"] == "function") == "waits"


@pytest.mark.parametrize("function", [waits, awaits])
def test_functions_on_threads_and_the_event_loop_are_seen(inline, function):
    found = found_in(inline.run(minimr.records(range(24)).flat_map(function, threads=4)))
    assert "The slow line" in found["profile"][0]["source"]


def test_time_in_c_counts(inline):
    haystack = [0] * 500_000

    def adds(n):
        return sum(haystack)

    def searches(n):
        return n in haystack

    for function, records in ((adds, [1] * 300), (searches, [1] * 150), (time.sleep, [0.1] * 10)):
        causes = found_in(inline.run(minimr.records(records).map(function)))["causes"]
        assert causes[0]["name"] == function.__name__


def test_a_line_that_lets_go_of_the_gil_is_not_blamed_for_the_others(inline, tmp_path):
    def computes(n):
        total = sum(number * number for number in range(20_000))
        tmp_path.stat()
        return total

    lines = found_in(inline.run(minimr.records(range(300)).map(computes)))["profile"]
    assert "number * number" in lines[0]["source"]


def test_the_slowest_key_and_record_are_named(inline, tmp_path):
    (tmp_path / "in.txt").write_text("".join(f"{n}\n" for n in range(50)))

    def pair(line):
        time.sleep(0.3 if line == "17" else 0)
        yield line, 1

    def count(key, values):
        time.sleep(0.3 if key == "42" else 0)
        yield key, len(values)

    found = found_in(inline.run(minimr.Job(input=tmp_path / "in.txt", map=pair, reduce=count)))
    assert found["slowest_keys"][0]["key"] == "'42'"
    assert found["slowest_records"][0]["record"] == f"'17' in {tmp_path / 'in.txt'}, line 18"


def test_a_slow_batch_is_not_blamed_on_its_last_record(inline):
    result = inline.run(minimr.records(range(100)).map(abs).map_batches(lambda batch: time.sleep(0.2)))
    assert not found_in(result)["slowest_records"]


def fused(function):
    sides = {
        side: {"path": minimr.records([{"k": n} for n in range(10)]), "key": "k"}
        for side in ("left", "right")
    }
    steps = [
        {"name": "match", "join": sides},
        {"name": "score", "map": function},
        {"name": "last", "filter": bool},
    ]
    return minimr.Job(steps=steps)


def test_a_fused_step_has_its_own_time(inline):
    def scores(row):
        helper(0.1)
        return [row]

    result = inline.run(fused(scores))
    assert sampled(result)["scores", "score"] > 0.75
    assert max(found_in(result)["steps"], key=lambda step: step["seconds"])["name"] == "score"


def test_a_fused_step_has_its_own_failure(inline, tmp_path):
    with pytest.raises(minimr.JobFailed):
        inline.run(fused(lambda row: 1 / 0), output=tmp_path / "out")
    record = json.loads((tmp_path / "_out.failed" / "_run.json").read_text())
    assert Verdict(record).finding.headline == "The job failed in step score."


def test_it_leaves_no_trace_and_can_be_turned_off(inline):
    interval, slow = sys.getswitchinterval(), minimr.records(range(3)).flat_map(waits)
    assert sampled(inline.run(slow)) and sys.getswitchinterval() == interval
    assert not sampled(inline.run(slow, profile=False))


def test_looking_at_a_stack_is_safe_from_the_garbage_collector():
    script = """
import gc, time, minimr
from minimr.task import profiler
profiler._SHORTEST_GAP = profiler._LONGEST_GAP = 1e-4
gc.callbacks.append(lambda *_: time.sleep(0))  # Lets the task go on in the middle of a collection.
gc.set_threshold(3)

def deep(depth):
    return deep(depth - 1) if depth else 0

def busy(_):
    end = time.monotonic() + 1
    while time.monotonic() < end:
        list(map(deep, (3, 200, 1, 400)))

minimr.records([1]).map(busy).collect(workers=0)
print(gc.isenabled())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"


LONG = range(3000)  # A float is looked for in it item by item, with no point at which a thread could look.


def cheap(n):
    return n


def searches_first(n):
    if n + 0.5 in LONG:  # The slow line.
        return False
    text = str(n)
    return bool(text)


def searches_and_yields(n):
    if n + 0.5 not in LONG:  # The slow line.
        yield n


def largest_function(result):
    """Its name, and its share of the time in all functions."""
    shares = [share for share in found_in(result)["shares"] if share["kind"] == "function"]
    return shares[0]["name"], shares[0]["seconds"] / sum(share["seconds"] for share in shares)


@pytest.mark.parametrize(
    ("call", "function"),
    [
        ("filter", lambda n: n + 0.5 not in LONG),  # The slow line.
        ("filter", searches_first),
        ("flat_map", searches_and_yields),
        ("distinct", searches_first),
    ],
)
def test_an_operator_is_not_blamed_on_the_next_function_or_line(inline, call, function):
    result = inline.run(getattr(minimr.records(range(3000)).map(abs), call)(function).map(cheap))
    name, share = largest_function(result)
    assert name == function.__name__ and share > 0.75
    if sys.version_info >= (3, 11):
        assert "The slow line" in found_in(result)["profile"][0]["source"]


def test_a_function_that_lets_go_of_the_gil_is_not_blamed_for_the_others(inline):
    data = minimr.records(range(3000)).filter(searches_first).filter(lambda n: os.getcwd())
    assert largest_function(inline.run(data))[0] == "searches_first"


def test_a_rare_slow_operator_among_quick_calls_is_found_with_its_record(engine):
    def rare(n):
        return n % 10_000 == 4711 and 0.5 in range(4 * 10**6)

    result = engine.run(minimr.records(range(40_000)).map(rare).map(cheap))
    assert largest_function(result)[0] == "rare"
    assert found_in(result)["slowest_records"][0]["record"].endswith("4711")


def test_a_rare_slow_operator_before_a_yield_is_found(inline):
    def rare(n):
        yield n % 10_000 == 4711 and 0.5 in range(6 * 10**6)

    assert largest_function(inline.run(minimr.records(range(40_000)).flat_map(rare).map(cheap)))[0] == "rare"


def test_a_long_call_that_is_timed_does_not_stand_for_the_others():
    meter, calls = Meter("step", "map", [cheap]), count()

    def timed(n):
        return meter.result(lambda n: next(calls) == 100 and time.sleep(0.1), n)

    for call, some in meter.in_turns(range(10**6), abs, timed):
        deque(map(call, some), 0)
    assert meter.calls == 10**6 and 100 < next(calls) < 10**5
    assert (
        meter.timed_seconds > 0.1 and meter.untimed_seconds < 10
    )  # It would be 100 s or so, without a bound.


class Slowly(minimr.Aggregate):
    def start(self):
        return 0

    def add(self, state, value):
        time.sleep(0.3 * (value == 7))
        return state + value

    def merge(self, state, other):
        return state + other


def slow_on_seven(*given):
    time.sleep(0.3 * (7 in given[-1]))
    return 0


@pytest.mark.parametrize(
    "reduced",
    [
        lambda rows: rows.group_by("k").aggregate(m=("v", slow_on_seven)),
        lambda rows: rows.group_by("k").aggregate(m=("v", Slowly())),
        lambda rows: rows.map(lambda row: (row["k"], row["v"])).reduce_by_key(lambda *_: [], slow_on_seven),
    ],
)
def test_a_slow_key_is_named_under_any_function(inline, reduced):
    rows = minimr.records([{"k": f"key {n % 100}", "v": n} for n in range(200)])
    assert found_in(inline.run(reduced(rows)))["slowest_keys"][0]["key"] == "'key 7'"


def test_a_slow_record_is_named_among_calls_that_overlap(inline):
    data = minimr.records(range(40)).map(lambda n: time.sleep(0.5 * (n == 20)), threads=4)
    assert found_in(inline.run(data))["slowest_records"][0]["record"] == "20"


def seconds_by_kind(result):
    return Counter({share["kind"]: share["seconds"] for share in found_in(result)["shares"]})


def test_grouping_is_not_taken_for_reading(inline, tmp_path):
    (tmp_path / "in.txt").write_text("one two three four five six seven eight nine ten\n" * 30_000)
    data = minimr.read(tmp_path / "in.txt").flat_map(str.split).group_by(0).count()
    seconds = seconds_by_kind(inline.run(data))
    assert seconds["shuffle"] > 2 * seconds["read"]


def test_a_reducer_reads_no_input(inline):
    rows = minimr.records([{"k": n % 100, "v": n} for n in range(4000)])
    record = inline.run(rows.join(rows, on="k").filter(lambda row: False), reducers=2).record
    reducers = [task for task in record["steps"][0]["tasks"] if task["kind"] == "reduce"]
    kinds = {record["activities"][n]["kind"] for task in reducers for n, _ in task["activities"]}
    assert "join" in kinds and "read" not in kinds


def test_a_debugger_keeps_its_trace(inline):
    def trace(*event):
        return None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        inline.run(minimr.records(range(50)).filter(searches_first))
        assert sys.gettrace() is trace
    finally:
        sys.settrace(before)
