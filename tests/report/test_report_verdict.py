import json
import lzma
import random
from pathlib import Path

import pytest
from report_records import balanced, maps, record, skewed, task

import minimr
from minimr.report.export import findings_of
from minimr.report.measures import total_seconds
from minimr.report.verdict import Verdict

ROOT = Path(__file__).parents[2]


def finding_of(made):
    return Verdict(made).finding


def profiled(made, *activities):
    """The run with these activities, each a kind and perhaps a name."""
    blank = {"step": 0, "name": "", "role": "", "lines": []}
    return made | {"activities": [blank | dict(zip(("kind", "name"), each)) for each in activities]}


# By the name of a recorded run: the kinds that its largest cause may have, and what the report must say.
KNOWN_CAUSES = {
    "A slow mapper, beside a cheap hot key": ("function", "slow_mapper"),
    "A slow function, beside a few spills": ("function", "slow_mapper"),
    "A slow reducer, on all keys": ("function", "slow_reducer"),
    "One slow key": ("slow key", "4711"),
    "A slow combiner": ("function", "slow_combiner"),
    "A slow `per_worker` factory": ("setup", "load_model"),
    "A slow generator in `records()`": ("source", ""),
    "10,000 tiny files": ("listing,read", ""),
    "`.xz` output": ("compress", ""),
    "One large `.gz`": ("unpack", ""),
    "A join that turns 40,000 rows into 8 million": ("fan-out", ""),
    "An `order_by`": ("sort", "order_by"),
    "An even word count on 200 reducers": ("function,shuffle,sort,read,scheduling", ""),
    "Zipf keys on 200 reducers": ("function,shuffle,sort,source,read,scheduling,brief", ""),
    "A reducer that is quadratic in its values": ("hot key", ""),
    "A hot key in a join": ("hot key", "key 7"),
    "Too little memory": ("spill", ""),
    "Too few reducers": ("too few reducers", ""),
    "Slow keys under `skd`": ("slow key", ""),
}


def test_recorded_runs_with_a_known_cause():
    """Each is a record, and perhaps that of a second run which has followed the advice."""
    runs = json.loads(lzma.decompress((ROOT / "tests" / "fixtures" / "verdicts.json.xz").read_bytes()))
    found = {name: findings_of(Verdict(made)) for name, (made, _) in runs.items()}
    for name, (made, after) in runs.items():
        (kinds, words), cause = KNOWN_CAUSES[name], found[name]["causes"][0]
        assert cause["kind"] in kinds.split(",") and words in found[name]["headline"], name
        assert not after or made["seconds"] - after["seconds"] >= cause["seconds"] / 2, name
    for name, words in [
        ("10,000 tiny files", "small files"),
        ("A hot key in a join", "`partitioner"),
        ("Too little memory", "`memory"),
        ("Too few reducers", "`reducers"),
        ("Slow keys under `skd`", "`partitioner"),
    ]:
        assert words in found[name]["advice"], name
    assert "`memory`" not in found["A slow function, beside a few spills"]["advice"]
    assert "split_size" not in found["One large `.gz`"]["advice"]
    for name, key in [("A slow mapper, beside a cheap hot key", "'hot'"), ("Zipf keys on 200 reducers", "0")]:
        assert next(cause["name"] for cause in found[name]["causes"] if cause["kind"] == "hot key") == key
    assert found["One slow key"]["slowest_keys"][0]["key"] == "4711"
    even = found["An even word count on 200 reducers"]["causes"]
    assert not any("Waiting for it" in cause["detail"] for cause in even)
    imbalance = found["A reducer that is quadratic in its values"]["imbalance"]
    assert imbalance["time"] > 2 > imbalance["records"]


def generated(rng):
    """A run of some stages, with stragglers, takeovers, lost attempts, late workers and samples."""
    workers, now, steps = rng.randint(1, 6), rng.choice([0, 0.1, 2]), []
    kinds = [("function", "f"), ("function", "g"), ("setup", "h"), ("read",), ("unpack",), ("spill",)]
    ready = [rng.choice([0, now, now + 1]) for _ in range(workers)]
    master = [{"name": rng.choice(["listing", "source"]), "start": 0, "end": now * rng.random()}]
    for _ in range(rng.randint(1, 3)):
        tasks, hot_keys = [], []
        for kind in rng.sample(["map", "plan", "reduce"], rng.randint(1, 3)):
            free = [max(now, moment) for moment in ready]
            for index in range(rng.choice([1, 2, 5, 30])):
                worker = free.index(min(free))
                start, length = free[worker] + rng.choice([0, 0.01]), rng.choice([0, 0.002, 0.3, 0.4, 6])
                free[worker] = start + length
                more = {"records_in": rng.choice([1, 500, 90_000]), "records_out": rng.choice([0, 10**6])}
                if rng.random() < 0.7:
                    more["activities"] = [[rng.randrange(len(kinds)), rng.random()] for _ in range(3)]
                if rng.random() < 0.3:
                    more["slowest"] = [{"kind": "key", "name": str(index), "seconds": length * rng.random()}]
                if kind == "reduce" and rng.random() < 0.2:
                    hot_keys.append(
                        {"key": str(index), "records": more["records_in"], "pieces": 1, "reducers": [index]}
                    )
                more |= rng.choice([{}, {}, {}, {"state": "lost"}, {"takeover": 1}, {"input": "a.gz"}])
                tasks.append(task(kind, index, start, start + length, worker, **more))
            now = max(free) + rng.choice([0, 0.2])
        steps += record(tasks, rng.choice(["hash", "auto"]), hot_keys, **rng.choice([{}, {"join": "inner"}]))[
            "steps"
        ]
    listed = [{"worker": worker, "ready": moment, "samples": []} for worker, moment in enumerate(ready)]
    whole = {
        "steps": steps,
        "seconds": now,
        "master": master,
        "workers": listed,
        "takeover": rng.random() < 0.7,
    }
    return profiled(record([]) | whole, *kinds)


def test_no_claim_exceeds_what_happened():
    for seed in range(400):
        made = generated(random.Random(seed))
        verdict, wall = Verdict(made), max(made["seconds"], 1e-4)
        assert sum(share.seconds for share in verdict.shares) == pytest.approx(wall), seed
        claims = [cause.seconds for cause in verdict.causes]
        assert claims == sorted(claims, reverse=True) and min(claims) >= 0 and sum(claims) <= wall + 1e-6, (
            seed
        )
        assert all(wait.seconds <= total_seconds(wait.tasks) for wait in verdict.account.waits), seed
        assert all(
            cause.seconds <= cause.culprit.seconds for cause in verdict.causes if cause.kind == "hot key"
        )
        forecast = verdict.forecast
        assert forecast.seconds(forecast.workers) == pytest.approx(wall), seed
        assert forecast.seconds(1) > 0 and forecast.floor.seconds > 0, seed


@pytest.mark.parametrize("partitioner", ["hash", "greedy", "skd"])
def test_a_whole_hot_key_in_a_join_calls_for_auto(partitioner):
    finding = finding_of(skewed(partitioner, join="inner"))
    assert finding.headline == "Reducer 2 was slowest because the hot key 'guest' holds 60% of the records."
    assert finding.advice.startswith("Use `partitioner: auto`")
    assert finding.culprit.index == 2 and "'guest'" in finding.label
    assert finding.seconds == 4.5  # Three of four workers wait for six seconds.


@pytest.mark.parametrize("partitioner", ["hash", "auto"])
def test_a_hot_key_under_a_plain_reducer_calls_for_a_combiner(partitioner):
    finding = finding_of(skewed(partitioner, reducer="plain"))
    assert "took about 6.00 s" in finding.detail and "combiner" in finding.advice


def test_the_figures():
    assert {figure.name: figure.value for figure in Verdict(skewed()).figures} == {
        "wall time": "8.00 s",
        "workers busy": "44%",
        "imbalance": "2.8×",
        "in time": "2.8×",
        "heaviest key": "6.00 s",
    }


def test_a_hot_key_that_cost_no_time_comes_second():
    spans = [(0, 7, 70_000), (7, 8, 10_000), (8, 9, 10_000)]
    tasks = [task("reduce", n, start, end, 0, records_in=size) for n, (start, end, size) in enumerate(spans)]
    verdict = Verdict(record(tasks, hot_keys=[{"key": "1", "records": 60_000, "pieces": 1}]))
    assert (verdict.finding.kind, verdict.finding.seconds, verdict.also[0].kind) == ("reduce", 9, "hot key")
    assert "On 1 worker that cost little. On 16 it would cost about 5.44 s." in verdict.also[0].detail


def test_the_fullest_reducer_is_not_called_slowest_unless_it_was():
    made = skewed()
    made["steps"][0]["tasks"][-1]["end"] = 1.9
    assert Verdict(made | {"seconds": 2}).marked.headline.startswith("Reducer 2 was fullest")


def test_a_light_key_is_not_blamed_for_a_full_reducer():
    made = skewed()
    made["steps"][0]["hot_keys"][0]["records"] = 11_000
    assert finding_of(made).kind == "uneven plan"


def test_a_key_that_is_hot_on_both_sides_is_blamed_for_its_rows():
    made = skewed(join="inner")
    made["steps"][0]["tasks"][-1] |= {"records_in": 12_000, "records_out": 1_005_000}
    made["steps"][0]["hot_keys"][0] |= {"records": 2000, "reducers": [2]}
    assert "'guest' matches many rows on both sides" in finding_of(made).headline


def test_one_reducer_with_one_dominant_key_is_not_told_to_add_reducers():
    tasks = [*maps(), task("reduce", 0, 1, 9, records_in=70_000)]
    hot = [{"key": "1", "records": 65_000, "pieces": 1}]
    assert finding_of(record(tasks, hot_keys=hot, reducer="plain")).kind == "hot key"
    assert "Raise `reducers` to 16" in finding_of(record(tasks)).advice


def test_a_tiny_run_is_not_skewed():
    tasks = [task("reduce", n, 0, 0.001 + 0.002 * (n == 0), records_in=9 * (n == 0)) for n in range(4)]
    tasks = [each | {"records_out": 0} for each in tasks]
    verdict = Verdict(record(tasks, hot_keys=[{"key": "1", "records": 9, "pieces": 1}]))
    assert verdict.is_brief and not verdict.also
    assert [figure.name for figure in verdict.figures] == ["wall time", "workers busy"]


@pytest.mark.parametrize(
    ("position", "change", "kind", "advice"),
    [
        (5, {"end": 9}, "slow key", "partitioner: auto"),
        (1, {"end": 9, "input": "big.gz, bytes 0 to 9"}, "unpack", "several files"),
        (5, {"end": 20, "phases": [{"name": "merge", "start": 1, "end": 20}]}, "spill", "memory"),
        (1, {"state": "timed out", "end": 30}, "retries", "timeout"),
        (1, {"kind": "plan", "end": 9, "phases": []}, "plan", "partitioner: auto"),
    ],
)
def test_one_troubled_task(position, change, kind, advice):
    tasks = balanced()["steps"][0]["tasks"]
    tasks[position] |= change
    finding = finding_of(record(tasks))
    assert finding.kind == kind and advice in finding.advice and finding.culprit.index == 1


@pytest.mark.parametrize(
    ("made", "kind", "advice"),
    [
        (record(maps()), "map", "profile: true"),
        (record([each | {"cpu": 0.01} for each in maps()]), "map", "`workers`"),
        (record([task("map", n, 5, 6) for n in range(4)]), "start-up", "Engine"),
        (record([*maps()[1:], task("map", 0, 0, 9)]) | {"takeover": False}, "straggler", "takeover: true"),
    ],
)
def test_runs_without_reducers(made, kind, advice):
    finding = finding_of(made)
    assert finding.kind == kind and advice in finding.advice


def test_takeovers_count_toward_their_reducer():
    made = balanced()
    made["steps"][0]["tasks"].append(task("reduce", 1, 2, 3, 0, takeover=1, taken_from=1))
    reducers = Verdict(made).measures.main.reducers
    assert [reducer.records_in for reducer in reducers] == [10_000, 20_000, 10_000, 10_000]


def test_the_costliest_step_is_named():
    made = skewed(name="second")
    made["steps"].insert(0, record([])["steps"][0])
    assert finding_of(made).headline.startswith("In step second, reducer 2 was slowest")


def test_a_failure_is_blamed_on_the_attempt_that_was_not_made_again():
    tasks = [task("map", 0, 0, 1, state="failed"), task("map", 1, 0, 2, state="lost"), task("map", 1, 2, 3)]
    assert "failed in map task 0" in finding_of(record(tasks) | {"state": "failed"}).headline


def test_a_real_hot_key_is_named(inline):
    job = minimr.Job(
        input=minimr.records([(n if n % 4 == 0 else "hot", n) for n in range(8000)]), reduce=list
    )
    verdict = Verdict(inline.run(job, partitioner="hash", reducers=8).record)
    assert "the hot key 'hot' holds 75% of the records" in verdict.marked.headline


@pytest.mark.parametrize(("workers", "seconds"), [(1, 67), (2, 35), (8, 11), (32, 5)])
def test_a_forecast_shares_the_work_but_not_the_source(workers, seconds):
    tasks = [task("map", n, 3, 35, bytes_in=10**8, records_in=32_000) for n in range(2)]
    made = record(tasks, None) | {"master": [{"name": "source", "start": 0, "end": 3}]}
    forecast = Verdict(made).forecast
    assert forecast.seconds(workers) == pytest.approx(seconds)
    assert forecast.floor.reason == "taking the given records"
