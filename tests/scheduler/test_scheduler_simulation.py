"""Random schedules of faults, played against the scheduler by a model that keeps its own books."""

import random
from collections import Counter, deque
from itertools import count

from minimr.scheduler import events as ev
from minimr.scheduler.scheduler import Scheduler
from minimr.task.range_tracker import Remainder

SCHEDULES = 10_000
UNITS = 4
NODES = ("a", "b")
TIMEOUT = 10


class Plan:
    """One stage. A random one writes other bytes each time it is run."""

    def __init__(self, number, rng):
        homes = [(), ("a",), ("b",), NODES] if rng.random() < 0.3 else [()]
        self.tasks = [ev.QueuedTask(n, rng.choice(homes)) for n in range(rng.choice((0, 1, 1, 2, 2, 2, 3)))]
        self.needs = tuple(earlier for earlier in range(number) if rng.random() < 0.7)
        self.divisible = rng.random() < 0.6
        self.random = rng.random() < 0.3
        self.frees = rng.random() < 0.5


class Try:
    """An attempt, as its worker sees it."""

    def __init__(self, id, worker, work, sources):
        self.id, self.worker, self.work, self.stage = id, worker, work.id, work.stage
        self.fresh = work.winner is None
        self.task = work.task.number
        self.units = range(work.start[1], UNITS if work.stop[0] else work.stop[1])
        self.sources = sources
        self.readable = True
        self.digest = None


class World:
    def __init__(self, seed, seen):
        self.rng = rng = random.Random(seed)
        self.seen = seen
        self.plans = [Plan(number, rng) for number in range(rng.randint(1, 4))]
        self.strict = rng.random() < 0.3
        self.retries = rng.choice((1, 99, 99, 99))
        self.faults = self.faults_left = rng.randint(0, 6)
        self.now = 0
        self.numbers = count(1)
        self.journal = {}  # By work: what its stage was planned from, its span, and the attempt.
        self.ending = None
        self.start_master()

    def start_master(self):
        """Nothing is left of the last one but the journal, and the files that it names."""
        self.scheduler = Scheduler(self.retries, TIMEOUT, self.strict, max(self.journal, default=-1) + 1)
        self.workers = {}  # Those that have joined, with their nodes.
        self.absent = list(range(self.rng.randint(2, 3)))
        self.mail = {worker: deque() for worker in self.absent}
        self.late = []  # Events from workers that are gone.
        self.tries = {}
        self.open = {}  # By worker, the attempt that has started and not ended.
        self.working = {}  # Those of them that have not yet sent their result.
        self.winners = {}
        self.planned_from = []  # For each stage, all output before it when it was added.
        self.add_stage(0)

    def outputs(self, stages):
        return {t.work: t.digest for t in self.winners.values() if t.stage in stages}

    def add_stage(self, number):
        plan = self.plans[number]
        self.planned_from[number:] = [self.outputs(range(number))]
        tasks = [task._replace(kept=self.kept_spans(number, task.number)) for task in plan.tasks]
        retained = frozenset(need for later in self.plans[number:] for need in later.needs if need < number)
        self.tell(ev.StageAdded(tasks, plan.needs, plan.divisible, retained if plan.frees else None))

    def kept_spans(self, stage, task):
        spans, covered = [], set()
        for basis, span, own in self.journal.values():
            if (own.stage, own.task, basis) == (stage, task, self.planned_from[stage]) and covered.isdisjoint(
                own.units
            ):
                covered.update(own.units)
                # Damage may show only when the file is read.
                spans.append(span._replace(readable=own.readable or self.rng.random() < 0.3))
        return tuple(sorted(spans, key=lambda span: span.start))

    def on_Adopted(self, attempt, work):
        self.seen["adopted"] += 1
        self.tries[attempt] = self.winners[work] = self.journal[work][2]

    def on_Free(self, works):
        for own in map(self.winners.get, works):
            self.seen["freed"] += 1
            assert not any(own.stage in plan.needs for plan in self.plans[len(self.planned_from) - 1 :])
            own.readable = False

    def tell(self, event):
        for command in self.scheduler.handle(event, self.now):
            if not self.ending:
                getattr(self, f"on_{type(command).__name__}")(*command)
        if not self.ending:
            self.check_invariants()

    def on_Start(self, attempt, worker, number):
        work = self.scheduler.spans[number]
        assert worker in self.workers and worker not in self.open
        assert all(other.work != number for other in self.open.values())
        if self.strict and work.task.homes:
            assert self.workers[worker].intersection(work.task.homes)
            self.seen["strict start"] += 1
        needs = self.plans[work.stage].needs
        assert not any(self.scheduler.stages[need].missing for need in needs)
        sources = [t for t in self.winners.values() if t.stage in needs]
        self.tries[attempt] = self.open[worker] = self.working[worker] = Try(attempt, worker, work, sources)

    def on_AskToSplit(self, attempt, worker, ways):
        own, position = self.tries[attempt], None
        assert self.plans[own.stage].divisible
        if self.working.get(worker) is own and len(own.units) > 1:
            own.units = own.units[: self.rng.randrange(1, len(own.units))]
            position = (0, own.units.stop)
            self.seen["takeover"] += 1
        self.mail[worker].append(ev.TailGiven(attempt, position))

    def on_Kill(self, worker):
        del self.workers[worker]
        self.working.pop(worker, None)
        self.late += self.mail[worker]
        self.mail[worker].clear()
        self.absent.append(worker)

    def on_Ended(self, attempt, state, cause):
        own = self.tries[attempt]
        self.seen[state] += 1
        if state == "superseded":
            self.seen[cause] += 1
            assert self.winners.pop(own.work) is own
            return
        assert self.open.pop(own.worker) is own
        if state == "succeeded":
            assert own.work not in self.winners
            self.winners[own.work] = own
            work = self.scheduler.spans[own.work]
            if self.rng.random() < 0.9:  # Or else its line is damaged, or never written.
                span = ev.KeptSpan(work.id, work.start, work.stop, own.digest, work.host, True)
                self.journal[work.id] = self.planned_from[own.stage], span, own

    def on_GiveUp(self, work, cause):
        assert self.faults - self.faults_left > self.retries
        self.ending = "gave up"

    def on_StageDone(self, last):
        assert not self.open
        self.check_committed(last)
        if last + 1 < len(self.plans):
            self.add_stage(last + 1)
        elif lost := [t for t in self.winners.values() if t.stage == last and not t.readable]:
            self.seen["master misses output"] += 1
            self.tell(ev.OutputLost(lost[0].work))
        else:
            self.ending = "done"

    def check_committed(self, last):
        units = sorted((t.stage, t.task, unit) for t in self.winners.values() for unit in t.units)
        stages = list(enumerate(self.plans[: last + 1]))
        assert units == [
            (n, o.number, unit) for n, plan in stages for o in plan.tasks for unit in range(UNITS)
        ]
        for number, plan in stages:
            assert self.planned_from[number] == self.outputs(range(number))
            inputs = self.outputs(plan.needs)
            committed = [self.tries[work.winner] for work in self.scheduler.committed(number)]
            own = [t for t in self.winners.values() if t.stage == number]
            assert committed == sorted(own, key=lambda t: (t.task, t.units.start))
            assert all({source.work: source.digest for source in t.sources} == inputs for t in own)

    def check_invariants(self):
        scheduler = self.scheduler
        running = {attempt.span.id for attempt in scheduler.running.values()}
        assert scheduler.running.keys() == {t.id for t in self.open.values()}
        assert scheduler.idle.keys() == self.workers.keys() - self.open.keys()
        for stage in scheduler.stages:
            missing = 0
            for work in stage.spans:
                assert work.readable + (work.id in running) + (work.id in stage.queue) == 1
                missing += not work.readable
            assert stage.missing == missing

    def join(self):
        worker = self.absent.pop(self.rng.randrange(len(self.absent)))
        self.workers[worker] = frozenset([NODES[worker % 2]])
        self.tell(ev.WorkerJoined(worker, self.workers[worker]))

    def deliver(self):
        self.tell(self.rng.choice([mail for mail in self.mail.values() if mail]).popleft())

    def deliver_late(self):
        self.seen["late result"] += isinstance(self.late[-1], ev.Finished)
        self.tell(self.late.pop())

    def work(self):
        own = self.rng.choice(list(self.working.values()))
        if self.plans[own.stage].divisible and self.rng.random() < 0.3:
            self.mail[own.worker].append(ev.Progressed(own.id, 1))
            return
        del self.working[own.worker]
        # It may have read a file before that was lost.
        if lost := [source for source in own.sources if not source.readable and self.rng.random() < 0.8]:
            self.mail[own.worker].append(ev.OutputLost(lost[0].work, own.id))
        else:
            own.digest = next(self.numbers) if self.plans[own.stage].random else 0
            rest = None
            if (
                own.fresh
                and self.plans[own.stage].divisible
                and len(own.units) > 1
                and self.rng.random() < 0.3
            ):
                self.seen["commit on the way"] += 1
                own.units = own.units[: self.rng.randrange(1, len(own.units))]
                rest = Remainder((0, own.units.stop), 0.5)
            self.mail[own.worker].append(ev.Finished(own.id, own.digest, f"host {own.worker // 2}", rest))

    def die(self, worker):
        self.on_Kill(worker)
        self.tell(ev.WorkerLost(worker, "killed"))

    def fault(self):
        self.faults_left -= 1
        kind = self.rng.choice(("death", "timeout", "damage", "damage", "damage", "host", "spill", "master"))
        if kind == "death" and self.workers:
            self.die(self.rng.choice(list(self.workers)))
        elif kind == "timeout":
            self.now += self.rng.choice((TIMEOUT // 2 + 1, TIMEOUT + 1))
            self.tell(ev.Tick(self.now))
        elif kind == "damage" and self.winners:
            self.rng.choice(list(self.winners.values())).readable = False
        elif kind == "spill" and self.working:
            worker, own = self.working.popitem()
            self.mail[worker].append(ev.OutputLost(-1, own.id))
        elif kind == "master":
            self.start_master()
        elif kind == "host":
            self.lose_host(self.rng.randrange(2))

    def lose_host(self, host):
        # Every worker there costs an attempt, and a reader may miss a file before the news comes.
        self.faults += 2
        for own in self.tries.values():
            own.readable &= own.worker // 2 != host
        for worker in [worker for worker in self.workers if worker // 2 == host]:
            if not self.ending:
                self.die(worker)
        self.seen["lost host"] += 1
        self.tell(ev.HostLost(f"host {host}"))

    def play(self):
        for _ in range(2_000):
            if self.ending:
                return self.ending
            moves = [self.join] if self.absent else []
            if self.working:
                moves += (self.work, self.work)
            if any(self.mail.values()):
                moves += (self.deliver, self.deliver)
            assert moves, "nothing runs, and the job has not ended"
            if self.late:
                moves.append(self.deliver_late)
            if self.faults_left and self.tries and self.rng.random() < 0.2:
                moves = [self.fault]
            self.rng.choice(moves)()
        raise AssertionError("the job does not end")


def test_all_work_is_committed_exactly_once_from_current_inputs():
    seen = Counter()
    for seed in range(SCHEDULES):
        try:
            seen[World(seed, seen).play()] += 1
        except Exception as error:
            raise AssertionError(f"schedule {seed}") from error
    assert seen["done"] + seen["gave up"] == SCHEDULES
    assert seen["done"] > 0.9 * SCHEDULES
    kinds = [
        *(
            "gave up",
            "lost",
            "timed out",
            "cancelled",
            "late result",
            "lost host",
            "takeover",
            "strict start",
        ),
        *("adopted", "freed", "commit on the way"),
        *("master misses output", "its output was lost", "its input was made again, differently"),
    ]
    assert [kind for kind in kinds if seen[kind] < 20] == [], seen
