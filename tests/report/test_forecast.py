"""The forecast, and what reports say of hot keys. Times come from built or recorded run records."""

import json
import lzma
import random
import threading
import time
from pathlib import Path

import pytest
from report_records import record, task

import minimr
from minimr.report.verdict import Verdict
from minimr.task import threads
from minimr.task.range_tracker import RangeTracker

RECORDED = Path(__file__).parents[1] / "fixtures" / "forecasts.json.xz"


def calls(count, each, size=1, threads=1, rate=None, **more):
    """One task's `calls`, all alike."""
    return [
        {"function": ["count", "map"], "threads": threads, "rate": rate, "size": size, "calls": count}
        | {"records": count * size, "seconds": count * each, "longest": each, "smallest": [size, each]}
        | more
    ]


def in_function(made, role="map"):
    """The run with all its time in one function, which waits."""
    for own in made["steps"][0]["tasks"]:
        own |= {"activities": [[0, own["end"] - own["start"]]], "cpu": 0}
    return made | {"activities": [{"kind": "function", "step": 0, "name": "f", "role": role, "lines": []}]}


def two_maps(seconds, records, **more):
    """One task, half of which a second worker has taken over."""
    halves = [task("map", 0, 0, seconds, n, records_in=records // 2, **more) for n in range(2)]
    halves[1] |= {"takeover": 1, "taken_from": 0}
    return in_function(record(halves, None))


@pytest.mark.parametrize(
    ("made", "seconds", "floor"),
    [
        (two_maps(100, 2000), 12.5, "the time of one record"),
        (two_maps(100, 2000, calls=calls(10, 10, size=100)), 20, "the time of one batch"),
        (two_maps(100, 2000, calls=calls(1000, 20, threads=200)), 20, "the time of one call"),
        (two_maps(100, 1600, calls=calls(40, 10, size=20, threads=4)), 20, "the time of one batch"),
        (two_maps(100, 2000, calls=calls(1000, 0.1, rate=50)), 40, "the rate"),
        (two_maps(100, 2000, concurrency=5), 40, "the step's concurrency"),
        (two_maps(100, 2000, calls=calls(1000, 0.1, longest=40)), 45, "the slowest call"),
    ],
)
def test_what_limits_sixteen_workers(made, seconds, floor):
    forecast = Verdict(made).forecast
    assert forecast.seconds(16) == pytest.approx(seconds, rel=0.05) and forecast.floor.reason == floor
    assert forecast.seconds(2) == pytest.approx(100)


@pytest.mark.parametrize(("last", "seconds"), [(10, 10), (2, 1.25)])
def test_more_reducers_make_smaller_batches_which_may_be_quicker(last, seconds):
    own = calls(2, 10, size=100, records=120, seconds=10 + last, smallest=[20, last])
    tasks = [task("reduce", n, 0, 10 + last, keys=120, calls=own) for n in range(2)]
    assert Verdict(record(tasks, "auto")).forecast.seconds(20) == pytest.approx(seconds, rel=0.05)


def test_a_single_map_that_combines_at_its_end_gains_nothing():
    phases = [{"name": "map", "start": 0, "end": 0.01}, {"name": "sort", "start": 0.01, "end": 9}]
    made = in_function(record([task("map", 0, 0, 9, phases=phases)], "auto"), "combine")
    verdict = Verdict(made)
    assert verdict.forecast.seconds(16) == pytest.approx(9) and "`split_size`" in verdict.finding.advice


@pytest.mark.parametrize(
    ("more", "advice"),
    [
        ({"concurrency": 2}, "Raise `concurrency`"),
        ({"calls": calls(1, 100, size=1000)}, "Lower the batches' `size`"),
        ({"calls": calls(1000, 0.1, rate=22)}, "Raise `rate`"),
        ({"calls": calls(1000, 100, threads=1000)}, "Make the function faster"),
    ],
)
def test_workers_and_threads_are_not_advised_where_they_cannot_help(more, advice):
    assert Verdict(two_maps(100, 2000, **more)).finding.advice.startswith(advice)


def one_long_key(records, handling="whole", **notes):
    """A key takes 3.0 s of 3.7 s. The other worker has taken over the rest of its task, and was never idle."""
    slowest = [{"kind": "key", "name": "'a'", "seconds": 3.0}]
    tasks = [
        task("reduce", 0, 0, 3.7, 0, keys=35, records_in=records + 34, slowest=slowest),
        task("reduce", 1, 0, 2, 1, keys=100, records_in=100),
        task("reduce", 0, 2, 3.7, 1, keys=85, records_in=85, takeover=1, taken_from=0),
    ]
    hot = {"key": "'a'", "records": records, "share": records / (records + 219), "reducers": [0]}
    hot_keys = [hot | {"pieces": 2 if handling == "cut" else 1, "handling": handling}] if records > 1 else []
    return in_function(record(tasks, "auto", hot_keys, **notes), "reduce")


@pytest.mark.parametrize(
    ("made", "kind", "advice"),
    [
        (one_long_key(1, reducer="plain"), "slow key", "Speed up"),
        (one_long_key(150, reducer="plain"), "hot key", "Add a combiner"),
        (one_long_key(150, "cut", reducer="aggregate"), "hot key", "Write the function as"),
        (one_long_key(150, "combined", reducer="combiner"), "hot key", "Speed up"),
        (one_long_key(150, "combined", reducer="aggregate"), "hot key", "Speed up"),
    ],
)
def test_a_key_that_takes_most_of_the_run_is_its_cause_and_its_floor(made, kind, advice):
    verdict = Verdict(made)
    finding, forecast = verdict.finding, verdict.forecast
    assert (finding.kind, finding.name) == (kind, "'a'") and finding.advice.startswith(advice)
    assert "No number of workers ends the run in under 3.00 s" in finding.detail
    assert forecast.floor.reason == "the key 'a'" and 2.99 < forecast.seconds(16) < 3.3


def test_a_hot_key_that_took_no_longer_than_others_is_no_floor():
    made = one_long_key(150, reducer="plain")
    made["steps"][0]["tasks"][0] |= {"slowest": [], "records_out": 35}
    assert Verdict(made).forecast.seconds(16) < 0.7


def test_a_hot_key_is_found_in_its_batch_of_groups():
    made = one_long_key(150, "cut", reducer="list")
    for own in made["steps"][0]["tasks"]:
        own |= {"slowest": [], "calls": calls(20, 0.1, size=5)}
    made["steps"][0]["tasks"][0]["calls"] = calls(7, 3.7 / 7, size=5, longest=3.1)
    verdict = Verdict(made)
    assert (verdict.finding.name, verdict.forecast.floor.reason) == ("'a'", "the key 'a'")


def hashed(**notes):
    """The reducer of the lighter hot key starts late, and ends last."""
    spans = [(0, 0, 4, 40_000), (1, 0, 2, 20_000), (1, 2, 3.9, 19_000), (1, 3.9, 6, 21_000)]
    tasks = [task("reduce", n, a, b, w, records_in=size) for n, (w, a, b, size) in enumerate(spans)]
    hot_keys = [
        {"key": "1", "records": 31_000, "pieces": 1, "reducers": [0]},
        {"key": "2", "records": 11_000, "pieces": 1, "reducers": [3]},
    ]
    return record(tasks, "hash", hot_keys, **notes)


def test_the_heaviest_key_is_blamed_whichever_reducer_ended_last():
    hot = [cause for cause in Verdict(hashed(join="inner")).causes if cause.kind == "hot key"]
    assert [cause.name for cause in hot] == ["1"] and "31% of the records" in hot[0].headline


@pytest.mark.parametrize(("reducer", "can_cut"), [("median", False), ("max", True)])
def test_auto_is_advised_only_if_it_can_cut_the_key(inline, reducer, can_cut):
    step = inline.run(minimr.records([(1, 1)]).reduce_by_key(reducer)).record["steps"][0]
    made = hashed(reducer=step["reducer"], needs_whole_keys=step["needs_whole_keys"])
    assert ("partitioner: auto" in Verdict(made).marked.advice) == can_cut


@pytest.mark.parametrize("partitioner", ["auto", "hash"])
@pytest.mark.parametrize("reducer", ["sum", lambda key, values: [key]])
def test_only_a_key_far_above_the_others_is_hot(inline, partitioner, reducer):
    def hot_keys(keys):
        counts = minimr.records([(key, 1) for key in keys]).reduce_by_key(reducer)
        step = inline.run(counts, partitioner=partitioner, reducers=4).record["steps"][0]
        return [(hot["key"], hot["share"]) for hot in step["hot_keys"]]

    even = list(range(50)) * 60
    assert hot_keys(even) == hot_keys(random.Random(0).choices(range(500), k=3000)) == []
    assert hot_keys(even + [77] * 1000) == [("77", 0.25)]


def test_the_record_has_each_functions_calls(inline):
    job = minimr.records(range(25)).map_batches(list, size=10, threads=2, rate=1000, concurrency=3)
    tasks = [own for step in inline.run(job).record["steps"] for own in step["tasks"] if "calls" in own]
    [[own]] = [own["calls"] for own in tasks]
    found = [own[name] for name in ("threads", "rate", "size", "calls", "records")]
    assert (found, own["smallest"][0], tasks[0]["concurrency"]) == ([2, 1000, 10, 3, 25], 5, 3)


@pytest.mark.parametrize("calls_begun", [3, 8])
def test_a_takeover_leaves_whole_rounds_of_calls_on_threads(inline, monkeypatch, calls_begun):
    trackers, cuts, begun, wait = [], [], threading.Event(), threads.CallPool.has_room_before
    offers = RangeTracker.offers

    def has_room_before(pool, future):
        if trackers[-1].units_begun() == calls_begun and not cuts:
            stop = trackers[-1].stop
            cuts.append(trackers[-1].try_split(3))
            trackers[-1].stop = stop
            begun.set()
        return wait(pool, future)

    monkeypatch.setattr(
        RangeTracker, "offers", lambda own, *given: trackers.append(own) or offers(own, *given)
    )
    monkeypatch.setattr(threads.CallPool, "has_room_before", has_room_before)
    inline.run(minimr.records(range(50)).map(lambda n: begun.wait(30), threads=8))
    assert cuts[0][1] % 8 == 0


def test_recorded_forecasts_are_within_a_fifth_of_real_runs():
    """`python bench/forecast.py --record tests/fixtures/forecasts.json.xz` makes the records."""
    runs = json.loads(lzma.decompress(RECORDED.read_bytes()))
    errors = {name: Verdict(few).forecast.seconds(16) / real - 1 for name, (few, real) in runs.items()}
    assert len(errors) > 20 and not {name: error for name, error in errors.items() if abs(error) > 0.2}


class SlowToFinish(minimr.Aggregate):
    def start(self):
        return 0

    def add(self, state, value):
        return state + value

    merge = add

    def finish(self, state):
        return slow_if_many([1] * state)


def slow_if_many(values):
    time.sleep(0.3 * (len(values) > 9))
    return len(values)


@pytest.mark.parametrize(
    "reduced",
    [
        lambda rows: rows.group_by("k", "v").reduce(lambda key, values: [slow_if_many(values)]),
        lambda rows: rows.group_by("k", "v").reduce(SlowToFinish()),
        lambda rows: rows.group_by("k", "v").reduce(SlowToFinish(), sort_values=True),
        lambda rows: rows.group_by("k").aggregate(m=("v", slow_if_many)),
        lambda rows: rows.group_by("k").aggregate(m=("v", SlowToFinish())),
    ],
)
def test_each_kind_of_reducer_has_its_hot_key_timed(inline, reduced):
    rows = minimr.records([{"k": min(n, 20), "v": 1} for n in range(60)])
    key = Verdict(inline.run(reduced(rows)).record).measures.heaviest
    assert (key.hot["key"], key.is_timed) == ("20", True)
