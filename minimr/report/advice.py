"""What the report says about a cause: its details, and advice that the job can follow and has not followed yet."""

import os
import re
from collections.abc import Iterable

from minimr.record import CallsRecord, OutputRecord, RunRecord, StepRecord
from minimr.report.accounting import RETRIES, Account
from minimr.report.measures import (
    TaskMeasures,
    TimeUse,
    WholeKey,
    cpu_share,
    handling,
    needs_whole_keys,
    total_seconds,
)
from minimr.report.stage_model import StageModel
from minimr.report.words import (
    clipped,
    counted,
    first_line,
    percent,
    uncapital,
)
from minimr.util.units import format_size

_SMALL_BATCH, _QUICK_BATCH = 200, 0.02  # Records, and seconds.
_LARGE_CODE = 1_000_000
_MANY_PARTITIONS = 100
_TINY_FILE = 100_000
USE_AUTO = "Use `partitioner: auto`"
USE_TAKEOVER = "Set `takeover: true`, so that idle workers take over the rest of a slow task."
_LARGER_BATCHES = "Raise the batch size to some thousands."
_FEWER_FILES = "Join the small files into a few large ones."


class Adviser:
    """Explains the time of one kind of work, by what the run record says of the tasks that did it."""

    def __init__(self, account: Account) -> None:
        self._account = account
        self._run = account.run

    def doing(self, activity: TimeUse) -> list[TaskMeasures]:
        if activity == RETRIES:
            return [task for task in self._run.tasks if not task.succeeded]
        return [task for task in self._run.tasks if activity in task.spent]

    def hottest_line(self, activity: TimeUse) -> str:
        own = [line for line in self._account.lines if line.activity == activity]
        whole = sum(task.spent.get(activity, 0) for task in self._run.tasks)
        if 2 * sum(line.worker_seconds for line in own) <= whole:  # Most of its time has no known line.
            return ""
        line, share = own[0], percent(own[0].seconds, sum(line.seconds for line in own))
        source = f": {clipped(line.source, 100)}" if line.source else "."
        return f"Line {line.line} of {clipped(os.path.basename(line.file))} is {share} of its time{source}"

    def explained(self, activity: TimeUse, tasks: list[TaskMeasures]) -> tuple[str, str]:
        """More about the activity, and what would help."""
        run = self._run
        step = run.steps[activity.step].record if activity.step is not None else None
        match activity.kind:
            case "function" | "map" | "reduce":
                return self._about_function(activity, tasks)
            case "setup":
                return (
                    f"It runs once in each worker, so more workers do not shorten it. {self.hottest_line(activity)}",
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
                return self.hottest_line(activity), advice
            case "code":
                return (
                    f"With the variables that they use, they are {format_size(run.run['code_bytes'])} for each worker.",
                    "Build or load large data in a `per_worker` factory, or `join` it, so that it need not be sent.",
                )
            case "small batches" | "convert":
                if calls := in_small_batches(run.tasks, step):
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
                return "The reducers wait for the plan.", f"{USE_AUTO}, which plans on all workers at once."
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
        line, whole = self.hottest_line(activity), total_seconds(tasks)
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
        if activity.role == "map_batches" and (calls := in_small_batches(tasks, step)):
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


def in_small_batches(tasks: Iterable[TaskMeasures], step: StepRecord | None = None) -> CallsRecord | None:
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


def is_mostly_code(run: RunRecord, start_up: float) -> bool:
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


def against_hot_key(step: StepRecord, key: WholeKey) -> str:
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
        return f"{USE_AUTO}, which cuts a hot key into pieces for several reducers."
    return f"{USE_AUTO}, which cuts a hot key in a join, or under a combiner or built-in reducer."
