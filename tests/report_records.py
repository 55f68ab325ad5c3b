"""Run records made up for the tests of reports, so that no verdict depends on a clock."""

import random

HOSTILE = "</script><img src=x onerror=alert(1)>\"'&]]>\x1b[2J\x07\u202e\udcff\uffff<!--"


def task(kind, index, start, end, worker=None, **more):
    """Has just the keys that every record must have."""
    return {
        "kind": kind,
        "index": index,
        "attempt": 1,
        "worker": index if worker is None else worker,
        "state": "succeeded",
        "start": start,
        "end": end,
        "cpu": end - start,
        "peak_rss": 50_000_000,
        "keys": 100,
        "records_in": 10_000,
        "records_out": 100,
        "bytes_spilled": 0,
        "phases": [{"name": kind, "start": start, "end": end}],
    } | more


def record(tasks, partitioner="hash", hot_keys=(), **notes):
    step = {"name": "count", "partitioner": partitioner, "plan_bytes": 60, "hot_keys": list(hot_keys)}
    return {
        "format": 1,
        "state": "succeeded",
        "seconds": max((task["end"] for task in tasks), default=0),
        "counters": {},
        "steps": [step | {"tasks": tasks} | notes],
    }


def maps():
    return [task("map", index, 0, 1) for index in range(4)]


def balanced(partitioner="auto", **notes):
    return record(maps() + [task("reduce", index, 1, 3) for index in range(4)], partitioner, **notes)


def skewed(partitioner="hash", key="'guest'", **notes):
    reduces = [task("reduce", index, 1, 2) for index in (0, 1, 3)] + [
        task("reduce", 2, 1, 8, records_in=70_000)
    ]
    return record(maps() + reduces, partitioner, [{"key": key, "records": 60_000, "pieces": 1}], **notes)


def hostile(state="succeeded"):
    """Has `HOSTILE` wherever users' text can be."""
    made = skewed(HOSTILE, HOSTILE, name=HOSTILE)
    made["steps"][0]["tasks"][0] |= {"input": HOSTILE, "error": HOSTILE, "state": "lost"}
    made["steps"][0]["tasks"][1]["phases"][0]["name"] = HOSTILE
    slow = {"kind": "key", "name": HOSTILE, "seconds": 0.9}
    made["steps"][0]["tasks"][2] |= {"activities": [[0, 1]], "slowest": [slow], "failed_on": HOSTILE}
    line = {"function": HOSTILE, "file": HOSTILE, "line": 1, "source": HOSTILE, "seconds": 1}
    made["steps"].append(
        made["steps"][0]
        | {"tasks": [], "fused": True, "place": HOSTILE, "reused": {HOSTILE: [1, 2], "map": [0, 2]}}
    )
    note = dict.fromkeys(("file", "cause", "text", "step", "traceback"), HOSTILE)
    return made | {
        "activities": [{"kind": "function", "step": 0, "name": HOSTILE, "role": HOSTILE, "lines": [line]}],
        "reuse": [{"step": HOSTILE, "reused": 1, "run": 1, "reason": HOSTILE}],
        "state": state,
        "name": HOSTILE,
        "error": HOSTILE,
        "resume": f"{HOSTILE}: {HOSTILE}",
        "counters": {HOSTILE: 1},
        "bad_records": 1,
        "bad_record_samples": [note | {"line": 1}],
    }


def huge(count=10_000, workers=16):
    """Every task has as many phases and spills as the engine ever records."""
    rng, free, tasks = random.Random(0), [0.0] * workers, []
    for number in range(count):
        kind, index = ("map", number) if number < count // 2 else ("reduce", number - count // 2)
        worker = free.index(min(free))
        start, length = free[worker], rng.uniform(0.5, 1.5)
        free[worker] += length
        edges = [start + length * part / 24 for part in range(25)]
        names = [kind, "spill", "sort"] * 8
        details = {
            "phases": [{"name": n, "start": a, "end": b} for n, a, b in zip(names, edges, edges[1:])],
            "spills": edges[1:] * 2,
            "bytes_spilled": rng.randrange(10**9),
            "records_in": rng.randrange(10**7, 2 * 10**7),
            "input": f"/data/{'warehouse/' * 12}events-{number}.csv, bytes 0 to {rng.randrange(10**9)}",
        }
        tasks.append(task(kind, index, start, start + length, worker, **details))
    samples = [[max(free) * n / 400, 0.97, 10**8 + n] for n in range(400)]
    return record(tasks) | {
        "workers": [{"worker": w, "host": "h", "samples": samples} for w in range(workers)]
    }
