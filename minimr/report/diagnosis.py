"""Why a run took as long as it did: its causes, by the seconds that removing each would save.

The causes are the shares of the wall time. But waiting is not a cause by itself, so each wait is put down to what
held the task up, such as a hot key. And the work that went on during such a wait does not compete with it: on
two workers, a reducer's function would otherwise always outrank the hot key that left one of them idle.
"""

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from minimr.record import CallsRecord, OutputRecord, RunRecord, SlowItem, StepRecord
from minimr.report.accounting import COMPRESSED, RETRIES, Account, Wait
from minimr.report.measures import (
    StageMeasures,
    StepMeasures,
    TaskMeasures,
    TimeUse,
    WholeKey,
    cpu_share,
    elapsed,
    handling,
    largest,
    needs_whole_keys,
    summed,
    total_seconds,
)
from minimr.report.stage_model import StageModel
from minimr.report.words import (
    about,
    capital,
    clipped,
    counted,
    duration,
    first_line,
    name_of,
    percent,
    times,
    uncapital,
)
from minimr.util.units import format_size

SKEWED = 1.5
FEW_RECORDS = 1000  # Under this many, chance alone makes reducers uneven.
_SHORTEST_WAIT = 0.05
_SLOW_SECONDS = 0.1
_SMALL_BATCH, _QUICK_BATCH = 200, 0.02  # Records, and seconds.
_SLOW_HANDLING = 10e-6  # For a record. The engine needs so long only if it comes in a small batch.
_PER_BATCH = ("read", "pass", "convert", "shuffle", "sort", "aggregate", "write")
_LARGE_CODE = 1_000_000
_MANY_PARTITIONS = 100
_TINY_FILE = 100_000
_AUTO = "Use `partitioner: auto`"
_TAKEOVER = "Set `takeover: true`, so that idle workers take over the rest of a slow task."
_LARGER_BATCHES = "Raise the batch size to some thousands."
_FEWER_FILES = "Join the small files into a few large ones."


class Cause(NamedTuple):
    kind: str
    name: str
    seconds: float
    headline: str
    detail: str = ""
    advice: str = ""  # Our own words alone, with settings between backticks.
    step: int | None = None
    culprit: TaskMeasures | None = None
    label: str = ""  # Written on the timeline, at the culprit.
    floor: float = 0  # The time of one key or record, which no number of workers shortens.


class Diagnosis:
    """`causes` has the largest first. No second counts for two of them, so together they fit in the wall time."""

    def __init__(self, account: Account) -> None:
        self._account = account
        self._run = account.run
        self._seconds = {found: s for found, s in account.shares.items() if found.kind != "waiting"}
        self._waits: dict[TimeUse, Wait] = {}  # Those that count toward an activity.
        self._beside: list[tuple[TimeUse, float, float]] = []  # Work, its seconds and the wait's.
        waits = {wait.stage: wait for wait in account.waits}
        by_stage = {stage: list(self._of_stage(stage, waits.get(stage))) for stage in self._run.stages}
        self._yield_to_waits()
        self._find_small_batches()
        causes = [cause for stage, own in by_stage.items() for cause in self._with_floor(stage, own)]
        self.causes = sorted([*causes, *self._of_activities()], key=lambda cause: -cause.seconds)

    def _yield_to_waits(self) -> None:
        """Discounts the work done during a wait, unless the rest of that work outweighs the wait anyway."""
        for activity, seconds, wait in self._beside:
            if (rest := self._seconds.get(activity, 0) - seconds) < wait:
                self._seconds[activity] = max(rest, 0)

    def _with_floor(self, stage: StageMeasures, causes: list[Cause]) -> list[Cause]:
        """If one key or record takes most of a stage's time, all other changes can save only the rest of that."""
        first = max(causes, key=lambda cause: cause.floor, default=None)
        if not first or not _sets_the_time(stage, first.floor):
            return causes
        worked = summed((found, self._account.wall(t, s)) for t in stage.done for found, s in t.spent.items())
        lost = 1 - min((elapsed(stage.done) - first.floor) / (sum(worked.values()) or 1), 1)
        before = sum(self._seconds.values())
        for activity, seconds in worked.items():
            most = max(self._account.shares.get(activity, 0) - lost * seconds, 0)
            self._seconds[activity] = min(self._seconds.get(activity, 0), most)
        detail = f"{first.detail} No number of workers ends the run in under {duration(first.floor)}."
        gained = min(before - sum(self._seconds.values()), max(first.floor / 2 - first.seconds, 0))
        return [first._replace(seconds=first.seconds + max(gained, 0), detail=detail)]

    # Waits, and the keys and records behind them.

    def _of_stage(self, stage: StageMeasures, wait: Wait | None) -> Iterator[Cause]:
        """Puts the wait down to the division of the work, to a slow key or record, or else to the task's activity."""
        if wait and wait.seconds < _SHORTEST_WAIT:
            self._add(TimeUse("scheduling"), wait.seconds)
            wait = None
        outliers, cause = self._outliers(stage), None
        if wait:
            spent = wait.spent
            cause, owner = self._of_wait(wait, spent), largest(spent)
            source = wait.tasks[0].record.get("input", "")
            if cause:
                outliers = [(task, item) for task, item in outliers if task not in wait.tasks]
                yield cause
            elif any(task.time_of(item) >= wait.seconds / 2 for task, item in outliers if task in wait.tasks):
                yield self._slow_items(stage, outliers, wait.seconds)
                outliers = []
            else:
                if COMPRESSED.search(source) and not wait.tasks[0].slowest and owner.kind != "setup":
                    unpacking = (found for found in spent if found.kind == "unpack")
                    owner = next(unpacking, TimeUse("unpack", stage.step.number))
                self._add(owner, wait.seconds)
                self._waits[owner] = wait
            whole, keys = sum(spent.values()), stage.whole_keys if cause and cause.kind == "hot key" else ()
            # A hot key's own time is its own too, even where the other workers were still busy.
            own = (self._account.wall(key.task, key.seconds) for key in keys if key.task in wait.tasks)
            beside = max([wait.beside, *own])
            self._beside += [
                (activity, beside * seconds / whole, wait.seconds)
                for activity, seconds in spent.items()
                if cause or (activity != owner and owner in self._waits)
            ]
        if outliers:
            yield self._slow_items(stage, outliers, 0)
        if not (cause and cause.kind == "hot key"):
            yield from self._cheap_skew(stage, cause)

    def _add(self, activity: TimeUse, seconds: float) -> None:
        self._seconds[activity] = max(self._seconds.get(activity, 0) + seconds, 0)

    def _of_wait(self, wait: Wait, spent: dict[TimeUse, float]) -> Cause | None:
        """The cause, if a better division of the stage's work would have saved the wait."""
        stage, step, seconds = wait.stage, wait.stage.step, total_seconds(wait.tasks)
        task = max(wait.tasks, key=lambda task: task.seconds)
        if largest(spent).kind in ("setup", "start-up"):
            return None
        cost = f"Waiting for it cost {duration(wait.seconds)}."
        for key in stage.whole_keys:
            if key.task in wait.tasks and key.seconds >= max(wait.seconds, seconds / 2) / 2:
                # A lighter key's reducer can end last just by starting later.
                if (heaviest := stage.whole_keys[0]).task not in wait.tasks:
                    cost = f"Waiting for the last reducer cost {duration(wait.seconds)}."
                return self._hot_key(step, heaviest, min(wait.seconds, heaviest.task.seconds), cost)
        one_item = any(own.time_of(item) >= seconds / 2 for own in wait.tasks for item in own.slowest)
        if one_item or stage.takeovers or COMPRESSED.search(task.record.get("input", "")):
            return None
        if stage.divisible:
            headline = f"{capital(task.title)} kept the other workers waiting."
            detail = f"It took {duration(seconds)}. {cost}"
            label = f"slowest: {task.title}, {duration(seconds)}"
            return Cause(
                "straggler", task.title, wait.seconds, headline, detail, _TAKEOVER, step.number, task, label
            )
        if stage.kind != "reduce":
            return None
        workers, reducers = len(self._run.workers), len(stage.planned)
        detail = f"{_load_of(step, task.index)} {cost}"
        load, slowness = sum(own.load for own in wait.tasks), seconds * reducers / stage.work
        if reducers < workers or seconds < 1.2 * stage.work / reducers:
            if step.keys <= reducers:
                return None
            kind, name = "too few reducers", counted(reducers, "reducer")
            headline = f"Workers stood idle: {workers} of them had {name} to run."
            advice = f"Raise `reducers` to {4 * workers}, or leave it unset."
            label = "the others waited for it"
        elif load >= step.mean_load * (1 + slowness) / 2:  # Its records explain half of its extra time.
            return self._uneven_plan(step, task, wait.seconds, cost)
        elif largest(spent).kind not in ("function", "reduce"):
            return None
        else:
            kind, name = "slow key", task.title
            headline = (
                f"{capital(task.title)} was slowest because its keys were slow, not because they were large."
            )
            detail += "".join(f" The slowest was {clipped(item['name'])}." for item in task.slowest[:1])
            advice = f"{_AUTO}, under which idle workers take over the rest of a slow reducer's keys."
            label = f"slowest: {duration(seconds)} for {counted(task.record['keys'], 'key')}"
        return Cause(kind, name, wait.seconds, headline, detail, advice, step.number, task, label)

    def _cheap_skew(self, stage: StageMeasures, told: Cause | None) -> Iterator[Cause]:
        """Skew that no worker waited for is still worth knowing of, since more workers would."""
        step, fullest, workers = stage.step, stage.step.fullest, len(self._run.workers)
        if not fullest or not set(fullest.done) & set(stage.done):
            return
        key = next(iter(stage.whole_keys), None)
        is_slow = key is not None and key.is_timed and key.seconds >= max(_SLOW_SECONDS, stage.work / 10)
        key = key if is_slow or (key and key.load >= step.mean_load) else None
        seconds, more = key.seconds if key else fullest.work, 16 * workers
        if not is_slow and (
            step.imbalance < SKEWED or (fullest.load < FEW_RECORDS and seconds < _SLOW_SECONDS)
        ):
            return
        cost = (
            f"On {counted(workers, 'worker')} that cost little. "
            f"On {more} it would cost {about(max(seconds - stage.work / more, 0))}."
        )
        if key:
            yield self._hot_key(step, key, 0, "" if _sets_the_time(stage, seconds) else cost)
        elif not stage.takeovers and not told:
            yield self._uneven_plan(step, max(fullest.done, key=lambda task: task.load), 0, cost)

    def _hot_key(self, step: StepMeasures, key: WholeKey, seconds: float, cost: str) -> Cause:
        name, index = key.hot["key"], key.task.index
        holds = f"holds {percent(key.hot.get('share') or key.hot['records'] / (step.records or 1))} of the records"
        if not key.is_timed and key.share > key.hot["records"] / key.task.record["records_in"]:
            holds = "matches many rows on both sides"
        standing = _standing(step, index)
        headline = f"Reducer {index} was {standing} because the hot key {clipped(name)} {holds}."
        detail = f"{_load_of(step, index)} The key stayed whole, and took {about(key.seconds)}. {cost}"
        if key.is_timed:
            headline = f"The hot key {clipped(name)} {holds}, and took {duration(key.seconds)}."
            standing, detail = (
                "hot",
                f"One call gets the whole key, so no other worker could help reducer {index}. {cost}",
            )
        label = f"{standing}: key {clipped(name, 24)} {holds}"
        advice = _against_hot_key(step.record, key)
        return Cause(
            "hot key",
            name,
            seconds,
            headline,
            detail.strip(),
            advice,
            step.number,
            key.task,
            label,
            key.seconds,
        )

    def _uneven_plan(self, step: StepMeasures, task: TaskMeasures, seconds: float, cost: str) -> Cause:
        standing = _standing(step, task.index)
        own = [key.hot for key in step.whole_keys if key.task.index == task.index][:1]
        heaviest = "".join(
            f" Its heaviest key is {clipped(hot['key'])}, with {counted(hot['records'], 'record')}."
            for hot in own
        )
        return Cause(
            "uneven plan",
            task.title,
            seconds,
            f"Reducer {task.index} was {standing} because the plan gave it too many records.",
            f"{_load_of(step, task.index)}{heaviest} {cost}",
            _TAKEOVER
            if step.record["partitioner"] == "auto"
            else f"{_AUTO}, which plans from the work that the maps really produced.",
            step.number,
            task,
            f"{standing}: too many records",
        )

    def _outliers(self, stage: StageMeasures) -> list[tuple[TaskMeasures, SlowItem]]:
        """The keys or records that took far longer than the rest, the slowest first."""
        hot = stage.hot_names
        found = [
            (task, item)
            for task in stage.done
            for item in task.slowest
            if (item["kind"] != "key" or item["name"] not in hot)
            and (seconds := task.time_of(item)) >= max(_SLOW_SECONDS, stage.work / 20)
            and stage.units > 1
            and seconds >= 10 * (stage.work - seconds) / (stage.units - 1)
            and any(activity.kind == "function" for activity in task.spent)
        ]
        return sorted(found, key=lambda pair: -pair[1]["seconds"])

    def _slow_items(
        self, stage: StageMeasures, outliers: list[tuple[TaskMeasures, SlowItem]], wait: float
    ) -> Cause:
        seconds, functions = wait, []
        for task, item in outliers:
            in_functions = {found: s for found, s in task.spent.items() if found.kind == "function"}
            functions.append(largest(in_functions))
            own = min(self._account.wall(task, task.time_of(item)), self._seconds.get(functions[-1], 0))
            self._add(functions[-1], -own)
            seconds += own
        task, item = outliers[0]
        kind, name, took = clipped(item["kind"]), clipped(item["name"], 80), duration(task.time_of(item))
        rest = stage.work - sum(own.time_of(slow) for own, slow in outliers)
        others = ", ".join(clipped(slow["name"]) for _, slow in outliers[1:4])
        detail = (
            f"The others took {duration(max(rest, 0) / max(stage.units - len(outliers), 1))} on average."
            f"{f' Also slow: {others}.' if others else ''}"
            f"{f' Waiting for it cost {duration(wait)}.' if wait else ''} {self._hottest_line(functions[0])}"
        )
        return Cause(
            f"slow {kind}",
            item["name"],
            seconds,
            f"The slow {kind} {name} took {took} in the function {clipped(functions[0].name)}.",
            detail.strip(),
            f"Speed up the function on that {kind}, or filter it out: no other worker can take over part of a call.",
            functions[0].step,
            task,
            f"slow {kind} {clipped(item['name'], 24)}: {took}",
            task.time_of(item),
        )

    # Work, of the user's and of the engine's.

    def _find_small_batches(self) -> None:
        """The engine's work for each batch is the batch size's fault, wherever in the task it is done."""
        numbers = {step.record["name"]: step.number for step in self._run.steps}
        for task in self._run.tasks:
            work = {found: s for found, s in task.spent.items() if found.kind in _PER_BATCH}
            calls = _in_small_batches([task])
            if calls and sum(work.values()) > _SLOW_HANDLING * calls["records"]:
                for found, seconds in work.items():
                    moved = min(self._account.wall(task, seconds), self._seconds.get(found, 0))
                    self._add(found, -moved)
                    self._add(TimeUse("small batches", numbers.get(calls["function"][0])), moved)

    def _of_activities(self) -> Iterator[Cause]:
        """The engine's work of one kind is one cause, whichever steps it was done for."""
        groups: dict[TimeUse, dict[TimeUse, float]] = {}
        for activity, seconds in self._seconds.items():
            whole = activity if activity.kind == "function" else activity._replace(step=None)
            groups.setdefault(whole, {})[activity] = seconds
        for group in groups.values():
            if seconds := sum(group.values()):
                yield self._of_activity(largest(group), seconds)

    def _of_activity(self, activity: TimeUse, seconds: float) -> Cause:
        run = self._run
        if activity.kind == "start-up" and _is_mostly_code(run.run, seconds):
            activity = TimeUse("code")
        tasks = self._doing(activity)
        subject = capital(name_of(activity.kind, activity.name, activity.role))
        headline = f"{subject} took {duration(seconds)}, {percent(seconds, run.seconds)} of the run."
        detail, advice = self._explained(activity, tasks)
        culprit, label = None, ""
        if (wait := self._waits.get(activity)) and wait.seconds >= seconds / 4:
            culprit = max(wait.tasks, key=lambda task: task.seconds)
            label = f"slowest: {culprit.title}, {duration(total_seconds(wait.tasks))}"
            source = f" ({clipped(culprit.record['input'], 70)})" if "input" in culprit.record else ""
            detail += f" Of that time, {duration(wait.seconds)} was waiting for {culprit.title}{source}."
        elif activity == RETRIES and tasks:
            culprit = max(tasks, key=lambda task: task.seconds)
            label = f"{clipped(culprit.record['state'])}, and run again"
        name = activity.name or activity.kind
        return Cause(
            activity.kind, name, seconds, headline, detail.strip(), advice, activity.step, culprit, label
        )

    def _doing(self, activity: TimeUse) -> list[TaskMeasures]:
        if activity == RETRIES:
            return [task for task in self._run.tasks if not task.succeeded]
        return [task for task in self._run.tasks if activity in task.spent]

    def _hottest_line(self, activity: TimeUse) -> str:
        own = [line for line in self._account.lines if line.activity == activity]
        whole = sum(task.spent.get(activity, 0) for task in self._run.tasks)
        if 2 * sum(line.worker_seconds for line in own) <= whole:  # Most of its time has no known line.
            return ""
        line, share = own[0], percent(own[0].seconds, sum(line.seconds for line in own))
        source = f": {clipped(line.source, 100)}" if line.source else "."
        return f"Line {line.line} of {clipped(os.path.basename(line.file))} is {share} of its time{source}"

    def _explained(self, activity: TimeUse, tasks: list[TaskMeasures]) -> tuple[str, str]:
        """More about the activity, and what would help."""
        run = self._run
        step = run.steps[activity.step].record if activity.step is not None else None
        match activity.kind:
            case "function" | "map" | "reduce":
                return self._about_function(activity, tasks)
            case "setup":
                return (
                    f"It runs once in each worker, so more workers do not shorten it. {self._hottest_line(activity)}",
                    "Make the factory faster. Jobs that share one `minimr.Engine` also share what it has built.",
                )
            case "rate":
                return (
                    "More workers or threads would not help.",
                    "Raise `rate` if the service allows it, or call it for batches.",
                )
            case "backoff":
                return (
                    "",
                    "Set a lower `rate` if the service refuses calls, or raise `threads` so that others go on.",
                )
            case "start-up":
                helps = not _was_warm(run.run) and run.run.get("backend") != "inline"
                advice = "For many short jobs, keep the workers warm in a `minimr.Engine`." if helps else ""
                return self._hottest_line(activity), advice
            case "code":
                return (
                    f"With the variables that they use, they are {format_size(run.run['code_bytes'])} for each worker.",
                    "Build or load large data in a `per_worker` factory, or `join` it, so that it need not be sent.",
                )
            case "small batches" | "convert":
                if calls := _in_small_batches(run.tasks, step):
                    return f"Each batch had at most {counted(calls['size'], 'record')}.", _LARGER_BATCHES
                return "", f"Let the function take its batches in another format{self._or_select}."
            case "source":
                return (
                    "The master runs through them alone, before any task starts.",
                    "Give `records` something cheap, such as names or numbers, and do the slow part in a `map`.",
                )
            case "listing" | "read":
                return self._about_input(activity.kind)
            case "unpack":
                return (
                    "A compressed file can only be unpacked from its start, by one worker at a time.",
                    "Split the input into several files, or keep it uncompressed or as `.zst`.",
                )
            case "fan-out":
                taken = sum(task.record["records_in"] for task in tasks)
                given = sum(task.record["records_out"] for task in tasks)
                return (
                    f"It turned {counted(taken, 'row')} into {given:,}.",
                    "Check that the key is the one you mean. Filter or aggregate a side before the join.",
                )
            case "spill":
                spilled = [task.record["bytes_spilled"] for task in run.tasks if task.record["bytes_spilled"]]
                budget = f" from {format_size(run.run['memory'])}" if "memory" in run.run else ""
                return (
                    f"Memory ran short, so {counted(len(spilled), 'task')} spilled {format_size(sum(spilled))}.",
                    f"Raise `memory`{budget}, if the machine has room.",
                )
            case "sort" if activity.name:
                has_limit = any(own.record["name"].startswith("limit") for own in run.steps)
                limit = "" if has_limit else " Add a `limit` if only the first records matter."
                return "", f"Sort less: filter the records first{self._or_select}.{limit}"
            case "sort" | "shuffle" if step and step.get("reducer") == "plain":
                return "", "Shuffle less: add a combiner (`combine`), or yield smaller values."
            case "sort" | "shuffle" | "join":
                return "", f"Shuffle less: filter the records early{self._or_select}."
            case "plan" if step and step["partitioner"] != "auto":
                return "The reducers wait for the plan.", f"{_AUTO}, which plans on all workers at once."
            case "write" | "publish":
                return _about_output(run.run.get("output"), in_tasks=bool(tasks))
            case "compress":
                return (
                    "",
                    "Write `.zst`, which is many times as fast as `.xz`, `.bz2` or `.gz`, or do not compress.",
                )
            case "fetch":
                return "", "Write the records to an output, instead of returning them."
            case "scheduling" if len(run.tasks) > 20 * len(run.workers):
                return (
                    f"Workers were idle between {counted(len(run.tasks), 'task')}.",
                    "Make fewer tasks: leave `reducers` unset."
                    if any(own.record.get("fixed_reducers") for own in run.steps)
                    else "Make fewer tasks: raise `split_size`, or join small files.",
                )
            case "retries" if tasks:
                worst = max(tasks, key=lambda task: task.seconds).record
                reason = f": {first_line(worst['error'], 160).rstrip('.')}" if "error" in worst else ""
                detail = f"{counted(len(tasks), 'attempt')} had to be made again ({clipped(worst['state'])}{reason})."
                return detail, against_losses(worst["state"])
        return "", ""

    def _about_function(self, activity: TimeUse, tasks: list[TaskMeasures]) -> tuple[str, str]:
        line, whole = self._hottest_line(activity), total_seconds(tasks)
        # The engine and other functions may compute while this one only waits.
        waits = (1 - cpu_share(tasks)) * whole > 0.75 * sum(task.spent[activity] for task in tasks)
        stage = max(
            self._run.stages, key=lambda stage: sum(task.spent.get(activity, 0) for task in stage.done)
        )
        has_threads = any(own["threads"] > 1 for task in tasks for own in task.record.get("calls", ()))
        can_thread = waits and activity.role in ("map", "flat_map", "filter", "map_batches")
        if stage.done and (limit := StageModel(stage, len(self._run.workers)).limit()):
            advice = f"Make {'that line' if line else 'the function'} faster."
            if can_thread and not has_threads and stage.units > len(stage.done):
                advice = "Set `threads` if it waits for a server or disk."
            return (
                f"More workers would help little, because of {limit.reason}. {line}",
                limit.advice or advice,
            )
        if waits:
            more = f"{'Raise' if has_threads else 'Set'} `threads`" if can_thread else "Raise `workers`"
            # Only the task's own thread is watched, and only Linux tells.
            is_sure = not has_threads and all("core_wait" in task.record for task in tasks)
            return (
                f"It mostly waited{' in its calls, and not for a core' if is_sure else ''}. {line}",
                f"{more} if it waits for a server or disk"
                + ("." if is_sure else ", but not if it waited for a free core."),
            )
        if activity.kind != "function":
            return "", "Run it with `profile: true` to see which function and line that is."
        faster = f"Make {'that line' if line else 'the function'} faster"
        step = None if activity.step is None else self._run.steps[activity.step].record
        if activity.role == "map_batches" and (calls := _in_small_batches(tasks, step)):
            return (
                f"It was called for at most {counted(calls['size'], 'record')} at a time. {line}",
                f"{_LARGER_BATCHES} If that does not help, {uncapital(faster)}.",
            )
        if (for_core := sum(task.record.get("core_wait", 0) for task in tasks)) > whole / 4:
            return (
                f"It waited for a core for {percent(for_core, whole)} of its time, since all were busy. {line}",
                f"{faster}, or run the job where each worker has a free core.",
            )
        return line, f"{faster}, or give the job more cores."

    @property
    def _or_select(self) -> str:
        can_select = any(step.record.get("all_columns") for step in self._run.steps)
        return ", or `select` the columns that you need" if can_select else ""

    def _about_input(self, kind: str) -> tuple[str, str]:
        maps = [task.record for task in self._run.tasks if "bytes_in" in task.record and task.succeeded]
        more = (re.search(r" and ([\d,]{1,12}) more files?$", task.get("input", "")) for task in maps)
        files = sum(1 + int(f"0{found[1]}".replace(",", "")) for found in more if found)
        size = sum(task["bytes_in"] for task in maps)
        if files >= 100 and size < _TINY_FILE * files:
            return f"The input is about {files:,} files of {format_size(size / files)} each.", _FEWER_FILES
        if kind == "listing":
            return "", "Name the input's folders more narrowly, or join small files into large ones."
        is_text = any(re.search(r"\.(csv|tsv|jsonl?)\b", task.get("input", "")) for task in maps)
        parquet = ", or keep the input as Parquet" if is_text else ""
        return "", f"Give the job more cores{self._or_select}{parquet}."


def _in_small_batches(tasks: Iterable[TaskMeasures], step: StepRecord | None = None) -> CallsRecord | None:
    """Some calls of a batch function that were so quick and so many that larger batches would save time."""
    for calls in (calls for task in tasks for calls in task.record.get("calls", ())):
        name, operator = calls["function"]
        is_small = calls["size"] < _SMALL_BATCH and calls["seconds"] < _QUICK_BATCH * calls["calls"]
        if (
            operator == "map_batches"
            and is_small
            and calls["calls"] > 1
            and (not step or step["name"] == name)
        ):
            return calls
    return None


def _was_warm(run: RunRecord) -> bool:
    """Whether an earlier job had started the workers. Only the profiler tells."""
    return bool(run.get("activities")) and not any("start_cpu" in worker for worker in run.get("workers", ()))


def _is_mostly_code(run: RunRecord, start_up: float) -> bool:
    """Whether the functions' size explains the start-up. Pickles of small objects take about 80 ns a byte."""
    size = run.get("code_bytes", 0)
    return size >= _LARGE_CODE and (_was_warm(run) or size * 80e-9 > start_up)


def _about_output(output: OutputRecord | None, in_tasks: bool) -> tuple[str, str]:
    if output and (partitions := len(set(map(os.path.dirname, output["files"])))) >= _MANY_PARTITIONS:
        each = counted(output["records"] // partitions, "record")
        return (
            f"It has {partitions:,} partitions of about {each}, and every file has a cost.",
            "Give `partition_by` a column with fewer values, such as a month in place of a day.",
        )
    if output and output["path"].lower().endswith(".xlsx"):
        return "A workbook is packed by one process.", "Write CSV or Parquet, unless it must be a workbook."
    is_one_file = output and not in_tasks and "part-" not in "".join(output["files"])
    return (
        "",
        "Write a folder, whose parts need no joining." if is_one_file else "Write fewer records or columns.",
    )


def against_losses(state: str) -> str:
    if state == "timed out":
        return "Raise `timeout`, or find what makes the function hang."
    return "Find why the worker went away. If the system killed it for memory, lower `memory` or `workers`."


def _sets_the_time(stage: StageMeasures, seconds: float) -> bool:
    return seconds > max(0.7 * elapsed(stage.done), _SLOW_SECONDS)


def _against_hot_key(step: StepRecord, key: WholeKey) -> str:
    """Only what the step can do, and has not done already."""
    reducer, is_combined = step.get("reducer"), handling(key.hot) == "combined"
    if reducer in ("plain", "list"):
        return (
            "Add a combiner (`combine`) or use a built-in reducer such as `sum`, so that the key's records "
            "are folded in parallel."
        )
    if key.is_timed and reducer == "aggregate" and not is_combined:
        return "Write the function as a `minimr.Aggregate`, so that the key's records are folded in parallel."
    if key.is_timed:
        return "Speed up the function on that key, or filter the key out if you do not need it."
    if needs_whole_keys(step):
        return "Filter that key out early if you do not need it, or `sample` its records: the reducer needs them all."
    if step["partitioner"] == "auto":
        return "Filter that key out early if you do not need it, or raise `reducers` so that `auto` cuts it."
    if "join" in step or reducer:
        return f"{_AUTO}, which cuts a hot key into pieces for several reducers."
    return f"{_AUTO}, which cuts a hot key in a join, or under a combiner or built-in reducer."


def _standing(step: StepMeasures, index: int) -> str:
    if max(step.reducers, key=lambda reducer: reducer.seconds).index == index:
        return "slowest"
    return "fullest" if step.fullest and step.fullest.index == index else "overloaded"


def _load_of(step: StepMeasures, index: int) -> str:
    reducer = next(reducer for reducer in step.reducers if reducer.index == index)
    if len(step.reducers) == 1:
        return f"The only reducer took {duration(reducer.seconds)}."
    return (
        f"Reducer {index} had {times(reducer.load / (step.mean_load or 1))} times the mean load, "
        f"and took {duration(reducer.seconds)} against a mean of {duration(step.mean_work)}."
    )
