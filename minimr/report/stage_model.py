"""How long one stage would take on another number of workers.

Its work is shared out anew, as far as the engine could divide it: not within one call, among no more workers than
its `concurrency`, no faster than its `rate`, and without takeovers, not within one task.
"""

import heapq
from collections.abc import Iterator, Sequence
from math import ceil, log, log2, sqrt
from typing import NamedTuple

from minimr.record import CallsRecord
from minimr.report.accounting import COMPRESSED
from minimr.report.measures import StageMeasures, TaskMeasures, WholeKey, needs_whole_keys, total_seconds
from minimr.report.words import clipped, name_of

# These follow the engine: no split is smaller, and no shorter tail is taken over.
_SMALLEST_SPLIT = 256_000
_SHORTEST_TAIL = 0.15
_HEARTBEAT, _DOUBLING = (
    0.04,
    0.02,
)  # Seconds until the first takeover, and until twice as many workers are busy.


class TimeShare(NamedTuple):
    seconds: float
    reason: str
    advice: str = ""  # What would shorten it, where more workers do not.


class StageModel:
    """A stage takes what each worker pays once, and then its share of the work or what cannot be divided."""

    def __init__(self, stage: StageMeasures, workers: int) -> None:
        self._stage = stage
        self._workers = workers
        self._concurrency = stage.done[0].record.get("concurrency")
        used = len({task.worker for task in stage.done})
        # Each worker pays these once, however many there are.
        self._imports, self._setup = (self._spent(kind) / used for kind in ("start-up", "setup"))
        cpu = sum(task.record["cpu"] for task in stage.done)
        for_core = sum(task.record.get("core_wait", 0) for task in stage.done)
        self.import_cpu = min(self._imports * cpu / (cpu + for_core or 1), cpu / used)
        by_function: dict[tuple[str, ...], list[CallsRecord]] = {}
        for calls in (own for task in stage.done for own in task.record.get("calls", ())):
            if min(calls["calls"], calls["records"], calls["threads"], calls["size"]):
                by_function.setdefault(tuple(calls["function"]), []).append(calls)
        self._calls = list(map(_Calls, by_function.values()))
        paced = self._spent("rate") if any(own.rate for own in self._calls) else 0
        self._work = max(stage.work - (self._imports + self._setup) * used - paced, 0)
        # The work is that of batches and threads, which comes in whole rounds, and a rest that comes in units.
        in_rounds = _together([(own, own.worked, own.each * used) for own in self._calls])
        self._scale = min(self._work / in_rounds, 1) if in_rounds else 0
        self._rest = max(self._work - in_rounds, 0)
        self._units = max(stage.units, len(stage.done))
        self._closing = min(sum(map(_closing_seconds, stage.done)), self._work)
        self._usual = max([self._work / self._units, *(own.each for own in self._calls)])
        slow = list(self._slow_calls())
        self._pieces = [*slow, *self._indivisible(used)]
        self._late = [own for own in slow if stage.takeovers and own.seconds > 3 * self._usual]

    def parts(self, workers: int) -> list[TimeShare]:
        stage, allowed = self._stage, min(workers, self._concurrency or workers)
        first, busy = self._first_tasks(workers), self.busy(workers)
        if stage.takeovers:
            shared = self._evenly(first, busy)
        elif stage.kind == "reduce" and not stage.step.record.get("fixed_reducers"):
            shared = self._with_more_reducers(first, busy)
        else:
            shared = self._as_planned(first, allowed)
        if allowed < workers and busy == allowed and not shared.advice:
            shared = TimeShare(shared.seconds, "the step's concurrency", "Raise `concurrency`.")
        waited = _HEARTBEAT + _DOUBLING * log2(busy / first) if busy > first else 0
        # A slow call that the plan knows nothing of starts when its worker has done half a share, on average.
        late = [own.seconds + waited + max(self._work - own.seconds, 0) / busy / 2 for own in self._late]
        paced = [own.at_the_rate(first) for own in self._calls if own.rate]
        longest = max([shared, *self._pieces, *paced])
        seconds = max([shared.seconds + waited, longest.seconds, *late])
        # The fullest worker's time may be mostly that of one piece.
        piece = max(self._pieces, default=longest)
        named = piece if piece.seconds > longest.seconds * 2 / 3 and not longest.advice else longest
        return [
            TimeShare(self._imports, name_of("start-up")),
            TimeShare(self._setup, "the per_worker set-up"),
            named._replace(seconds=seconds),
        ]

    def more_merging(self, maps: "StageModel", workers: int) -> TimeShare:
        """For reducers: more `maps` combine fewer values each, which leaves more states to be merged here."""
        states, tasks, values = self._stage.records_in, len(maps._stage.done), maps._stage.records_out
        if tasks < 2 or not self._stage.units < states < values:
            return TimeShare(0, "")
        repeats = (states - self._stage.units) / (
            tasks - 1
        )  # The keys that one more map has in common with others.
        more = min(repeats * max(maps.busy(workers) - tasks, 0), values - states)
        each = self._spent("function", "combine") / states
        # A reducer that takes as long for a state as the combiner did for a value probably does the same work.
        reducing, combining = self._spent("function", "reduce") / states, maps._closing / values
        each += reducing if combining / 1.5 < reducing < combining * 1.5 else 0
        step, seconds = self._stage.step.record, more * each
        if step.get("reducer") == "combiner":  # It is not called for a key of which a map has just one value.
            alone = 2 * (states + more) - values + sum(hot["records"] for hot in step["hot_keys"])
            seconds -= min(max(alone, 0), more) * combining
        return TimeShare(max(seconds, 0) / self.busy(workers), "merging what the maps have combined")

    def limit(self) -> TimeShare | None:
        """What holds the stage up, if four times the workers would not take a quarter off its time."""
        now, then = (sum(own.seconds for own in self.parts(times * self._workers)) for times in (1, 4))
        return max(self.parts(4 * self._workers)) if then > now * 3 / 4 else None

    def busy(self, workers: int) -> int:
        """How many of so many workers would get some of the work."""
        most = first = self._first_tasks(workers)
        if self._stage.takeovers:
            pieces = max(ceil(2 * (self._work - self._closing) / _SHORTEST_TAIL), len(self._stage.done))
            most = max(first, min(pieces, self._units))
        return min(workers, self._concurrency or workers, most)

    def _spent(self, kind: str, role: str | None = None) -> float:
        spent = (entry for task in self._stage.done for entry in task.spent.items())
        return sum(seconds for found, seconds in spent if found.kind == kind and role in (None, found.role))

    def _slow_calls(self) -> Iterator[TimeShare]:
        """Those that took longer than the usual one, and not for a key's many records."""
        stage = self._stage
        # The plan starts a whole key first. In the maps, more tasks would each combine fewer of a hot key's values.
        passed_over = {("key", name) for name in stage.hot_names}
        least = 1.25 * self._usual
        for task in stage.done:
            for item in task.slowest:
                if (item["kind"], item["name"]) not in passed_over and task.time_of(item) > least:
                    reason = f"the {clipped(item['kind'])} {clipped(item['name'])}"
                    yield TimeShare(min(task.time_of(item), self._work), reason)
            named = max(map(task.time_of, task.slowest), default=0)
            if task.longest_call > 2 * max(self._usual, named):
                keys = (_the_key(key) for key in stage.whole_keys if key.task is task)
                yield TimeShare(min(task.longest_call, self._work), next(keys, "the slowest call"))

    def _indivisible(self, used: int) -> Iterator[TimeShare]:
        stage, step = self._stage, self._stage.step.record
        for task in stage.done:
            if COMPRESSED.search(task.record.get("input", "")):
                unpacking = sum(s for activity, s in task.spent.items() if activity.kind == "unpack")
                yield TimeShare(unpacking, "unpacking one file")
        for key in stage.whole_keys:
            is_cut = step["partitioner"] == "auto" and not needs_whole_keys(step)
            if key.is_timed or not is_cut:
                yield TimeShare(key.seconds, _the_key(key))
        if not self._calls and self._spent("rate") > stage.work / 4:  # Older records do not give the rate.
            yield TimeShare(self._work / used, "the rate")

    def _first_tasks(self, workers: int) -> int:
        stage = self._stage
        if stage.kind == "map":
            size = sum(task.record.get("bytes_in", 0) for task in stage.done)
            return max(len(stage.planned), min(workers, size // _SMALLEST_SPLIT))
        if stage.step.record.get("fixed_reducers"):
            return len(stage.planned)
        return ceil(len(stage.planned) * workers / self._workers)

    def _evenly(self, first: int, busy: int) -> TimeShare:
        """The fullest worker's time, if the work starts as so many tasks and is then spread over these workers."""
        rest = self._rest * ceil(self._units / busy) / self._units
        rounds = self._scale * _together([(own, own.seconds(first, busy), own.each) for own in self._calls])
        seconds = rest + rounds
        slowest = max(self._calls, key=lambda own: own.worked, default=None)
        if slowest and rounds > rest and slowest.rounds(first) <= busy:
            advice = "Lower the batches' `size`, so that more workers get one." if slowest.size > 1 else ""
            return TimeShare(seconds, f"the time of one {'batch' if slowest.size > 1 else 'call'}", advice)
        if self._closing > self._work / 2 and busy < self._units:
            advice = "Lower `split_size`: each map combines its own records, and no other worker can take that over."
            return TimeShare(seconds, "combining and sorting in the maps", advice)
        if busy >= self._units:
            return TimeShare(
                seconds, f"the time of one {'key' if self._stage.kind == 'reduce' else 'record'}"
            )
        return TimeShare(seconds, "handing out the work")

    def _with_more_reducers(self, reducers: int, busy: int) -> TimeShare:
        even = self._evenly(reducers, busy)
        if self._stage.step.record["partitioner"] != "hash":
            return even
        longest = max((piece.seconds for piece in self._pieces), default=0)
        keys = max(sum(task.record["keys"] for task in self._stage.done), 1)
        mean, each = keys / reducers, max(self._work - longest, 0) / keys
        # Hashing leaves the fullest reducer about this many keys over the mean.
        spread = sqrt(1.5 * mean * log(reducers))
        fullest = max(self._work / busy + spread * each, longest + mean * each)
        return even._replace(seconds=max(even.seconds, fullest))

    def _as_planned(self, first: int, workers: int) -> TimeShare:
        stage = self._stage
        # These stages get more tasks on more workers, if they have one for each already.
        grows = stage.kind in ("map", "plan") and stage.step.record["partitioner"] in ("auto", None)
        if grows and first > len(stage.planned) >= self._workers > 1:
            return self._evenly(first, min(first, workers))
        ends = [0.0] * min(workers, len(stage.planned))
        for own in stage.planned.values():
            heapq.heapreplace(ends, ends[0] + total_seconds(own) * self._work / (stage.work or 1))
        slowest = max(stage.done, key=lambda task: task.seconds)
        return TimeShare(max(ends), slowest.title)


class _Calls:
    """One function's calls in a stage. A worker makes them in rounds, of one call for each thread."""

    def __init__(self, by_task: Sequence[CallsRecord]) -> None:
        self.threads, self.size, self.rate = by_task[0]["threads"], by_task[0]["size"], by_task[0]["rate"]
        calls, self._records = (sum(own[count] for own in by_task) for count in ("calls", "records"))
        self.each, self._mean = sum(own["seconds"] for own in by_task) / calls, self._records / calls
        self.worked = self.each * sum(ceil(own["calls"] / self.threads) for own in by_task)
        # A batch that was smaller than the others shows how much of a call's time is for each record.
        records, seconds = min(tuple(own["smallest"]) for own in by_task)
        slope = (self.each - seconds) / (self._mean - records) if records < 0.9 * self._mean else 0
        self._per_record = min(max(slope, 0), self.each / self._mean)

    def _calls_in(self, tasks: int) -> int:
        """Of each of so many tasks, whose last batch is seldom full."""
        return ceil(self._records / tasks / self.size)

    def _call_seconds(self, records: float) -> float:
        return self.each + self._per_record * (max(records, 1) - self._mean)

    def rounds(self, tasks: int) -> int:
        return min(tasks, self._records) * ceil(self._calls_in(tasks) / self.threads)

    def seconds(self, tasks: int, workers: int) -> float:
        """Of the fullest worker."""
        records = self._records / tasks
        each = self._call_seconds(records / self._calls_in(tasks))
        return max(ceil(self.rounds(tasks) / workers) * each, self._call_seconds(min(records, self.size)))

    def at_the_rate(self, tasks: int) -> TimeShare:
        assert self.rate
        calls = min(tasks * self._calls_in(tasks), self._records)
        advice = "Raise `rate` if the service allows it, or call it for batches."
        return TimeShare((calls - 1) / self.rate + self.each, "the rate", advice)


def _together(times: Sequence[tuple[_Calls, float, float]]) -> float:
    """The time of several functions in one task, given that of each by itself, and that of its last round.

    Those on threads run side by side, so all but the slowest add only that round.
    """
    threaded = sorted((whole, last) for own, whole, last in times if own.threads > 1)
    in_turn = sum(whole for own, whole, _ in times if own.threads == 1)
    return in_turn + sum(whole for whole, _ in threaded[-1:]) + sum(last for _, last in threaded[:-1])


def _closing_seconds(task: TaskMeasures) -> float:
    """A map's time after its last record, when it has nothing left that could be taken over."""
    read = [phase["end"] for phase in task.record["phases"] if phase["name"] != "sort"]
    return max(task.end - max(read), 0) if task.kind == "map" and read else 0


def _the_key(key: WholeKey) -> str:
    return f"the key {clipped(key.hot['key'])}"
