"""Why a run took as long as it did: its causes, by the seconds that removing each would save.

The causes are the shares of the wall time. But waiting is not a cause by itself, so each wait is put down to what
held the task up, such as a hot key. And the work that went on during such a wait does not compete with it: on
two workers, a reducer's function would otherwise always outrank the hot key that left one of them idle.
"""

from collections.abc import Iterator
from typing import NamedTuple

from minimr.record import SlowItem
from minimr.report.accounting import COMPRESSED, RETRIES, Account, Wait
from minimr.report.advice import (
    USE_AUTO,
    USE_TAKEOVER,
    Adviser,
    against_hot_key,
    in_small_batches,
    is_mostly_code,
)
from minimr.report.measures import (
    StageMeasures,
    StepMeasures,
    TaskMeasures,
    TimeUse,
    WholeKey,
    elapsed,
    largest,
    summed,
    total_seconds,
)
from minimr.report.words import (
    about,
    capital,
    clipped,
    counted,
    duration,
    name_of,
    percent,
    times,
)

SKEWED = 1.5
FEW_RECORDS = 1000  # Under this many, chance alone makes reducers uneven.
_SHORTEST_WAIT = 0.05
_SLOW_SECONDS = 0.1
_SLOW_HANDLING = 10e-6  # For a record. The engine needs so long only if it comes in a small batch.
_PER_BATCH = ("read", "pass", "convert", "shuffle", "sort", "aggregate", "write")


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
        self._adviser = Adviser(account)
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
                "straggler",
                task.title,
                wait.seconds,
                headline,
                detail,
                USE_TAKEOVER,
                step.number,
                task,
                label,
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
            advice = f"{USE_AUTO}, under which idle workers take over the rest of a slow reducer's keys."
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
        advice = against_hot_key(step.record, key)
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
            USE_TAKEOVER
            if step.record["partitioner"] == "auto"
            else f"{USE_AUTO}, which plans from the work that the maps really produced.",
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
            f"{f' Waiting for it cost {duration(wait)}.' if wait else ''} {self._adviser.hottest_line(functions[0])}"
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
            calls = in_small_batches([task])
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
        if activity.kind == "start-up" and is_mostly_code(run.run, seconds):
            activity = TimeUse("code")
        tasks = self._adviser.doing(activity)
        subject = capital(name_of(activity.kind, activity.name, activity.role))
        headline = f"{subject} took {duration(seconds)}, {percent(seconds, run.seconds)} of the run."
        detail, advice = self._adviser.explained(activity, tasks)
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


def _sets_the_time(stage: StageMeasures, seconds: float) -> bool:
    return seconds > max(0.7 * elapsed(stage.done), _SLOW_SECONDS)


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
