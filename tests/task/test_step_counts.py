"""Records in and out of every step, against plain Python."""

import os
import random
import time
from itertools import pairwise

import pytest

import minimr


def counts(result):
    return [(step["records_in"], step["records_out"]) for step in result.record["steps"]]


def twice(row):
    yield row
    yield {"n": row["n"] + 1}


def sums(key, rows):
    return [{"n": key + len(rows)}] * (key % 3)


def rows_of(numbers):
    return [{"n": n} for n in numbers]


SMALL = minimr.records(rows_of([1, 2, 2, 4, 7]))
CALLS = [
    lambda data: data.map(lambda row: {"n": row["n"] * 3 % 50}),
    lambda data: data.map(dict, threads=3),
    lambda data: data.filter(lambda row: row["n"] % 3),
    lambda data: data.flat_map(twice),
    lambda data: data.flat_map(lambda row: [row] * (row["n"] % 3)),
    lambda data: data.map_batches(lambda rows: [row for row in rows if row["n"] % 5], 7),
    lambda data: data.select("n"),
    lambda data: data.sample(0.7, seed=1),
    lambda data: data.shuffle(seed=1),
    lambda data: data.distinct("n"),
    lambda data: data.order_by("n"),
    lambda data: data.group_by("n").reduce(sums),
    lambda data: data.group_by("n").aggregate(rows="count"),
]


@pytest.mark.parametrize("seed", range(12))
def test_each_step_of_a_chain_counts_what_it_would_give_alone(inline, seed, tmp_path):
    rng, data, sizes = random.Random(seed), minimr.records(rows_of(range(200))), [200]
    for call in rng.choices(CALLS, k=4):
        data = call(data)
        sizes.append(len(list(inline.run(data))))
    settings = rng.choice([{}, {"max_errors": 1}, {"checkpoint": tmp_path / "kept"}])
    result = inline.run(data, **settings)

    assert counts(result) == list(pairwise(sizes))


@pytest.mark.parametrize("settings", [{}, {"reducers": 4}])
@pytest.mark.parametrize(("how", "rows"), [("inner", 5), ("left", 101), ("anti", 96)])
def test_a_join_counts_both_sides(inline, settings, how, rows):
    joined = minimr.records(rows_of(range(100))).join(SMALL, on="n", how=how).map(dict)
    assert counts(inline.run(joined, **settings)) == [(105, rows), (rows, rows)]


def test_records_that_two_steps_read_count_once_for_each(inline):
    odd = minimr.records(range(10)).filter(lambda n: n % 2)
    both = odd.map(abs).union(odd.filter(lambda n: n > 4))
    assert counts(inline.run(both)) == [(10, 5), (5, 5), (5, 3), (8, 8)]


def test_a_limit_counts_the_records_that_passed(inline):
    tested, mapped = [], []
    data = minimr.records(range(1000)).filter(lambda n: tested.append(n) or n % 10 == 0).map(mapped.append)
    found = counts(inline.run(data.limit(3)))
    assert found == [(len(tested), len(mapped)), (len(mapped), len(mapped)), (len(mapped), 3)]
    assert 21 <= len(tested) < 1000


def test_skipped_records_go_in_and_not_out(inline, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"n": 0}\n{"n": 1}\nnot JSON\n{"n": 2}\n')
    data = minimr.read(tmp_path / "in.jsonl").map(lambda row: 2 // row["n"]).group_by(lambda n: 1 / (n - 1))
    assert counts(inline.run(data.count(), max_errors=2, max_bad_records=1)) == [(3, 2), (2, 1)]


def test_a_step_of_a_job_file_is_counted_at_its_ends(inline, tmp_path):
    first = {"map": lambda n: [(n % 4, 1)] * 2, "distinct": True, "reduce": "sum", "output": tmp_path / "a"}
    job = minimr.Job(steps=[{"input": minimr.records(range(20)), **first}, {"output": tmp_path / "b"}])
    assert counts(inline.run(job)) == [(20, 4), (40, 4), (4, 4)]
    assert counts(inline.run(minimr.records(range(7)))) == [(7, 7)]


def test_takeovers_a_lost_worker_and_reuse_change_no_count(processes, tmp_path):
    (tmp_path / "in.txt").write_text("".join(f"{n}\n" for n in range(300)))
    died = tmp_path / "died"

    def slow(line):
        if line == "200" and not os.access(died, os.F_OK):
            os.mkdir(died)
            os._exit(1)
        time.sleep(0.002)
        return int(line) % 3

    data = minimr.read(tmp_path / "in.txt").filter(slow).group_by(len).count()
    first, again = (processes.run(data, checkpoint=tmp_path / "kept") for _ in range(2))
    assert counts(first) == counts(again) == [(300, 200), (200, 3)]
    assert again.record["reuse"][0]["reused"]
