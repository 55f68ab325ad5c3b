"""The scheduler's single decisions. That they add up to exactly-once is the simulation's part."""

import sys

from minimr.scheduler import events as ev
from minimr.scheduler.scheduler import Scheduler


def stage(tasks, *needs, divisible=False):
    return ev.StageAdded([ev.QueuedTask(number) for number in range(tasks)], needs, divisible)


def play(scheduler, *events):
    return [command for event in events for command in scheduler.handle(event)]


def only(kind, commands):
    return [command for command in commands if isinstance(command, kind)]


def with_workers(workers, retries=3, **options):
    scheduler = Scheduler(retries, **options)
    play(scheduler, *map(ev.WorkerJoined, range(workers)))
    return scheduler


def test_a_lost_attempt_is_retried_first_and_given_up_after_the_retries():
    scheduler = with_workers(1, retries=1)
    play(scheduler, stage(5))
    commands = play(scheduler, ev.WorkerLost(0, "boom"), ev.WorkerJoined(0))
    assert commands == [ev.Ended(0, "lost", "boom"), ev.Start(1, 0, 0)]
    assert only(ev.GiveUp, play(scheduler, ev.WorkerLost(0, "again"))) == [ev.GiveUp(0, "again")]


def test_a_worker_that_dies_idle_costs_no_attempt():
    scheduler = with_workers(2, retries=0, timeout=5)
    play(scheduler, stage(1))
    assert play(scheduler, ev.WorkerLost(1, "boom"), ev.Tick(4)) == []


def test_the_timeout_runs_from_the_start_of_the_attempt():
    scheduler = with_workers(1, timeout=5)
    scheduler.handle(stage(1), now=100)
    assert play(scheduler, ev.Tick(1), ev.Tick(105)) == []
    assert only(ev.Kill, play(scheduler, ev.Tick(106))) == [ev.Kill(0)]


def test_the_wait_for_a_slot_does_not_count_toward_the_timeout():
    scheduler = with_workers(1, timeout=5)
    play(scheduler, stage(1), ev.ClockSet(0, running=False))
    assert play(scheduler, ev.Tick(100), ev.ClockSet(0, running=True), ev.Tick(105)) == []
    assert only(ev.Kill, play(scheduler, ev.Tick(106))) == [ev.Kill(0)]


def test_lost_output_that_nobody_needs_is_not_made_again_and_still_counts():
    scheduler = with_workers(1)
    play(scheduler, stage(1), ev.Finished(0, 7, "far"), stage(1, 0), ev.HostLost("far"))
    assert play(scheduler, ev.Finished(1)) == [ev.Ended(1, "succeeded"), ev.StageDone(1)]
    assert [work.winner for work in scheduler.committed(0)] == [0]


def test_the_lost_output_of_several_stages_is_made_again_side_by_side():
    scheduler = with_workers(2)
    play(scheduler, stage(1), ev.Finished(0, 7, "far"), stage(1), ev.Finished(1, 8, "far"), stage(1))
    commands = play(scheduler, ev.HostLost("far"), ev.Finished(2), stage(1, 0, 1))
    assert [start.span for start in only(ev.Start, commands)] == [0, 1]


def test_two_readers_of_one_damaged_file_cost_its_writer_one_attempt():
    scheduler = with_workers(2, retries=1)
    play(scheduler, stage(1), ev.Finished(0, 7), stage(2, 0), ev.OutputLost(0, 1), ev.Finished(3, 7))
    commands = play(scheduler, ev.OutputLost(0, 2))
    assert [start.span for start in only(ev.Start, commands)] == [2]
    assert not only(ev.GiveUp, commands)


def test_the_master_gets_back_lost_output_of_any_stage():
    scheduler = with_workers(1)
    play(scheduler, stage(1), ev.Finished(0, 7), stage(1), ev.Finished(1))
    assert play(scheduler, ev.OutputLost(0)) == [ev.Start(2, 0, 0)]
    assert only(ev.StageDone, play(scheduler, ev.Finished(2, 7))) == [ev.StageDone(1)]


def test_only_a_long_tail_is_taken_over():
    scheduler = with_workers(2)
    play(scheduler, stage(1, divisible=True))
    assert play(scheduler, ev.Progressed(0, 0.01)) == []
    assert play(scheduler, ev.Progressed(0, 5), ev.Progressed(0, 5)) == [ev.AskToSplit(0, 0)]
    assert only(ev.Start, play(scheduler, ev.TailGiven(0, (3, 0)))) == [ev.Start(1, 1, 1)]
    assert scheduler.spans[0].stop == scheduler.spans[1].start == (3, 0)


def test_the_work_for_one_event_does_not_grow_with_the_tasks():
    def lines_run(tasks):
        scheduler, lines = with_workers(4), []
        play(scheduler, stage(tasks), *map(ev.Finished, range(tasks)), stage(tasks, 0, divisible=True))

        def trace(*_):
            lines.append(1)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            play(scheduler, ev.Progressed(tasks, 9), ev.Finished(tasks), ev.Tick(1), ev.WorkerLost(1, "boom"))
        finally:
            sys.settrace(before)
        return len(lines)

    assert lines_run(10_000) == lines_run(10)
