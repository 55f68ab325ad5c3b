"""The shape of the run record, for those who write it and those who read it. Times are seconds from its start.

A key is added only as an optional one, so that every record of this format can still be read.
"""

from typing import TypedDict

FORMAT = 1
# The sidecars, which tell of a run. They have these names in a folder of their own, such as a failed run's.
# Beside the output `out`, they are out.run.json and so on.
RECORD_NAME = "_run.json"
REPORT_NAME = "_report.html"
BAD_RECORDS_NAME = "_bad_records.jsonl"
SIDECARS = (RECORD_NAME, REPORT_NAME, BAD_RECORDS_NAME)
MANIFEST_NAME = "_manifest.json"
SUCCESS_NAME = "_SUCCESS"
BAD_REPLICAS = "bad replicas passed over"  # A counter that the store keeps.


class Phase(TypedDict):
    name: str  # read, map, combine, sort, spill, scan, plan, route, shuffle, merge, reduce, join or write
    start: float
    end: float


# What a phase counts as, where no sample says more.
KIND_OF_PHASE = {
    "scan": "read",
    "combine": "aggregate",
    "merge": "spill",
    "route": "plan",
} | {
    name: name for name in ("listing", "read", "unpack", "sort", "spill", "plan", "shuffle", "join", "write")
}


class LineRecord(TypedDict):
    function: str
    file: str
    line: int
    source: str
    seconds: float  # Of all workers together.


class ActivityRecord(TypedDict):
    """Something that the profiler found tasks doing."""

    # function, setup, rate, backoff, start-up, read, unpack, pass, convert, shuffle, sort, spill, aggregate,
    # join, plan, write or compress
    kind: str
    step: int
    name: str  # Of a function or a `per_worker` factory; order_by for its sort.
    role: str  # What the function is to the job, such as map, reduce or combine.
    lines: list[LineRecord]


class SlowItem(TypedDict):
    kind: str  # key or record
    name: str
    seconds: float  # In the user's functions.


class CallsRecord(TypedDict):
    """One task's calls of a function that gets batches, or has `threads`, a `rate` or `retry`."""

    function: tuple[str, str]  # The names of its step and its operator.
    threads: int
    rate: float | None
    size: int  # The most records in one call.
    calls: int
    records: int
    seconds: float  # Of all those calls together, without the waits before them.
    longest: float  # Of one call.
    smallest: tuple[int, float]  # The records and seconds of the call with the fewest records.


class _Task(TypedDict):
    kind: str  # scan, map, plan, route, combine, reduce, sort (for order_by) or limit
    index: int  # For a reduce, the reducer. A takeover keeps the index of the task that it relieves.
    attempt: int
    worker: int
    state: str  # succeeded, failed, lost, timed out, superseded or cancelled
    start: float
    end: float
    cpu: float
    peak_rss: int
    keys: int
    records_in: int
    records_out: int
    bytes_spilled: int  # Written to disk early, or merged through it, for want of memory.
    phases: list[Phase]


class TaskRecord(_Task, total=False):
    input: str  # What a map read, in words.
    bytes_in: int
    core_wait: float  # For how long it was ready to run, but had no core.
    local: bool  # Only for a map over a stored block.
    takeover: int  # 1, 2, ... among the tasks of one index; absent from the planned task.
    taken_from: int  # The worker that was relieved.
    spills: list[float]  # When the task spilled.
    error: str
    failed_on: str  # The record that its error names, in full.
    stage: int
    divisible: bool  # Whether its stage allows takeovers.
    concurrency: int  # The most workers that its stage may use.
    calls: list[CallsRecord]
    activities: list[tuple[int, float]]  # Positions in the run's `activities`, with seconds.
    slowest: list[SlowItem]


class _HotKey(TypedDict):
    key: str  # Its repr.
    records: int
    pieces: int


class HotKey(_HotKey, total=False):
    share: float  # Of the records that were shuffled, before any combining.
    reducers: list[int]
    handling: str  # whole, cut, combined (in the maps, so that little was shuffled) or copied (join side)


class _Step(TypedDict):
    name: str
    partitioner: str | None
    plan_bytes: int
    hot_keys: list[HotKey]
    tasks: list[TaskRecord]


class StepRecord(_Step, total=False):
    operation: str  # map, reduce or join
    reducers: int
    fixed_reducers: bool  # The job has set their number, so it does not grow with the workers.
    reducer: str  # plain, combiner, or the name of a built-in reducer
    needs_whole_keys: bool  # No partitioner can cut a key for its reducer.
    join: str  # inner, left, right, full, semi or anti
    strategy: str  # repartition or broadcast
    copied: str  # The side that a broadcast copied: left or right.
    # Exact, with reused work. Only a run that has done all its work has them.
    records_in: int
    records_out: int
    all_columns: bool  # It reads every column of a table, where `select` could leave some out.
    fused: bool  # Some of the step's work ran inside another step's tasks.
    fused_with: list[int]  # The other steps whose work ran inside its tasks.
    place: str  # Of the lambda that it is named after, such as job.py:12.
    # By map, reduce or sort: the records that its reused tasks had read, and those of all its finished tasks.
    reused: dict[str, tuple[int, int]]


class _Worker(TypedDict):
    worker: int
    samples: list[tuple[float, float, int]]  # Time, share of one core, resident bytes.


class WorkerRecord(_Worker, total=False):
    host: str
    ready: float  # When it had first loaded the job's code.
    start_cpu: float  # What its process had used before its first task, if that was in this run.


class _BadRecordNote(TypedDict):
    file: str
    line: int | None
    cause: str
    text: str


class BadRecordNote(_BadRecordNote, total=False):
    step: str  # These two are set if a function failed on the record.
    traceback: str


class ReuseNote(TypedDict):
    """How much of a step's work an earlier run had done."""

    step: str
    reused: int  # Tasks.
    run: int
    reason: str  # Why any had to run.


class _OptionalOutput(TypedDict, total=False):
    appends: dict[str, str]  # By the digest of each job that has appended, an id of its latest append.
    # By column, its type's name. Where the format has no types, only of the partition columns and the declared ones.
    schema: dict[str, str]


class OutputRecord(_OptionalOutput):
    """An output folder's manifest holds this too, under "output" and without the path."""

    path: str
    format: str
    columns: list[str] | None  # None where the records were not dicts.
    header: bool
    records: int  # With those that the run has appended to, but without those of the partitions that it kept.
    # By name: the size, and CRC-32s of the first 64 KiB, unpacked, of the first line's letters and digits, and
    # of all stored bytes. A one-file output lacks the last, as do the outputs of earlier releases.
    files: dict[str, list[int]]


class _Run(TypedDict):
    format: int
    state: str  # succeeded, failed or interrupted
    seconds: float
    counters: dict[str, float]
    steps: list[StepRecord]


class RunRecord(_Run, total=False):
    name: str
    version: str
    started: str  # ISO 8601, in UTC.
    backend: str  # inline, processes or dask
    memory: int  # Each worker's budget in bytes.
    cores: int  # Of the master's machine.
    takeover: bool  # The setting.
    code_bytes: int  # The pickled functions and closures, which each worker is sent.
    activities: list[ActivityRecord]
    workers: list[WorkerRecord]
    master: list[Phase]  # What the master did by itself: listing, source, write, fetch or publish.
    reuse: list[ReuseNote]
    report: str  # The report's path, if it is not beside the output.
    bad_records: int
    bad_record_samples: list[BadRecordNote]
    output: OutputRecord  # The output that this copy of the record was stored with.
    siblings: list[OutputRecord]  # Only in older records: other files that shared this record's name.
    error: str
    resume: str  # How to go on from the work that a failed run has kept.


def record_text(record: RunRecord) -> str:
    import json

    return json.dumps(record, default=float)
