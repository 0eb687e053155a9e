"""The exchange on a simulated network: each record is written exactly once, and the blame is right."""

import contextlib
import itertools
import random

import pytest

from lbsummary._exchange import limits, tree
from lbsummary._flushing import held_points
from simulation import USUAL, Failed, Interrupted, Job, every

SIZES = [2, 3, 5, 9, 30, 200]


def cases(count):
    """Many small jobs and a few large ones."""
    return [(size, seed) for size in SIZES for seed in range(max(count // size, 2))]


@pytest.fixture(autouse=True)
def deep_tree(monkeypatch):
    monkeypatch.setattr(tree, "FAN_IN", 3)


@pytest.fixture(params=[USUAL, None], ids=["clock", "no clock"])
def clock(request):
    return request.param


def train(rank, steps, think=0.02, waits=lambda: True):
    for step in steps:
        yield rank.job.random.random() * think
        rank.record(step)
        yield from rank.flush(wait=waits())


def test_any_mix_of_flushes_and_early_closes(clock):
    def program(rank):
        draw = rank.job.random
        steps, share = draw.choice([12, 12, draw.randrange(12)]), draw.choice([0, 0.5, 1])
        yield from train(rank, range(steps), draw.choice([0, 0.02, 0.02, 2.4]), lambda: draw.random() < share)
        if draw.random() < 0.5:
            rank.record(steps)
        yield from rank.close()

    for size, seed in cases(150):
        job = Job(size, program, seed, clock=clock).run()
        job.assert_each_point_is_written_once_and_whole()
        assert not job.blamed(), (size, seed)


def test_rank_0_hears_from_its_children_only(clock):
    def program(rank):
        yield from train(rank, range(5))
        yield from rank.close()

    assert Job(200, program, clock=clock, delay=0.001).run().messages_to_root == 3 * (2 + 5 + 1)


def test_a_backlog_is_worked_off_in_few_rounds(clock):
    def program(rank):
        yield from train(rank, range(500), think=0, waits=lambda: False)
        yield from rank.close()

    job = Job(9, program, clock=clock).run()
    job.assert_each_point_is_written_once_and_whole()
    assert job.writes < 20


@pytest.mark.parametrize("survive", [False, True])
@pytest.mark.parametrize("wait", [False, True])
def test_a_failure_is_blamed_on_its_rank_and_costs_no_record(clock, wait, survive):
    def program(rank):
        for step in range(8):
            yield rank.job.random.random() * 0.05
            rank.record(step)
            if (rank.rank, step) == fault:
                failed_at.append(rank.job.now)
                yield from rank.abandon()
                return
            with contextlib.suppress(*[Failed] * survive):
                yield from rank.flush(wait)
        with contextlib.suppress(Failed):
            yield from rank.close()

    for size, seed in cases(60):
        fault, failed_at = (random.Random(seed).randrange(size), seed % 5), []
        job = Job(size, program, seed, delay=0.002, clock=clock).run()
        assert job.blamed() == {fault[0]} and job.ranks[fault[0]].ended_at < failed_at[0] + 4
        job.assert_nothing_is_counted_twice()
        assert [(one.kind, one.rank) for one in job.incidents] == [("crash", fault[0])]
        if survive and fault[0]:
            job.assert_each_point_ends_up_whole()
            assert not wait or all(len(writes) == 1 for writes in job.points.values())
        elif wait:
            assert all(job.points["ranks", step] == [job.recorded["ranks", step]] for step in range(fault[1] + 1))
        else:  # A rank that learns of the failure leaves, whatever step it has reached.
            assert all(job.points["ranks", step][-1][fault[0]] == 1 for step in range(fault[1] + 1))


def test_a_slow_rank_beside_a_failed_one_is_added_later(clock):
    def program(rank):
        rank.record(0)
        if rank.rank == failed:
            yield from rank.abandon()
            return
        yield 2 * limits.HURRY * (rank.rank == slow)
        for step in (1, 2, 3):
            with contextlib.suppress(Failed):
                yield from rank.flush()
            if rank.rank == slow and step == leaves_at:
                break
            rank.record(step)
        yield from rank.close()

    for (failed, slow), leaves_at in itertools.product(itertools.permutations(range(1, 6), 2), (1, 2, 9)):
        job = Job(6, program, slow + leaves_at, clock=clock).run()
        job.assert_nothing_is_counted_twice()
        assert job.blamed() == {failed}
        assert {point: writes[-1] for point, writes in job.points.items()} == job.recorded


def test_a_rank_that_freezes_at_any_transition_is_the_only_one_blamed(clock):
    def program(rank):
        try:
            yield from train(rank, range(3))
            yield from rank.close()
        except Interrupted:
            yield from rank.freeze()

    for victim, moment in itertools.product(range(7), range(1, 14)):
        job = Job(7, program, moment, clock=clock)
        job.ranks[victim].interrupt_at = moment
        job.run().assert_nothing_is_counted_twice()
        assert job.blamed() <= {victim}, (victim, moment)
        if victim:
            assert all(+(job.recorded[point] - writes[-1]) in ({}, {victim: 1}) for point, writes in job.points.items())
            assert max(rank.ended_at or 0 for rank in job.ranks) < 2 * job.timeout


@pytest.mark.parametrize("reaction", ["exit", "raise", "go on"])
@pytest.mark.parametrize("victims", [[0], [1], [2], [0, 1, 2, 3, 4]], ids=str)
def test_an_interruption_at_every_transition(clock, reaction, victims):
    def program(rank):
        steps = iter(range(4))
        while True:
            try:
                yield from train(rank, steps) if reaction != "go on" else resumable(rank, steps)
                yield from rank.close()
            except Interrupted:
                if reaction == "go on":
                    continue
                yield from rank.close() if reaction == "exit" else rank.abandon()
            return

    def resumable(rank, steps):
        for step in steps:
            rank.record(step)
            yield from rank.flush()

    for moment, seed in itertools.product(range(1, 25), range(3)):
        job = Job(5, program, seed, clock=clock)
        for victim in victims:
            job.ranks[victim].interrupt_at = moment
        job.run().assert_nothing_is_counted_twice()
        assert job.blamed() <= set(victims if reaction == "raise" else ()), (moment, seed)
        if reaction != "raise":
            job.assert_each_point_is_written_once_and_whole()


@pytest.mark.parametrize("inside", [[1, 2], [0], [0, 2], [2]], ids=str)
def test_last_records_meet_although_a_signal_found_only_some_ranks_in_a_flush(clock, inside):
    def program(rank):
        rank.record(0)
        if rank.rank in inside:
            yield from rank.flush(wait=False)
        yield 1 + rank.job.random.random()
        rank.record(1, "final")
        yield from rank.close()

    for seed in range(20):
        Job(3, program, seed, clock=clock).run().assert_each_point_ends_up_whole()


@pytest.mark.parametrize("victim", range(6))
def test_a_stalled_device_is_named(clock, victim):
    def program(rank):
        if rank.rank == victim:
            rank.stall_device()
        try:
            yield from train(rank, range(1))
        except Failed:
            yield from rank.abandon(own_fault=False)

    job = Job(6, program, clock=clock)
    job.after(3 * job.timeout, lambda: job.ranks[victim].waiting and job.ranks[victim].resume(Failed()))
    for rank in job.run().ranks:
        if rank.rank != victim:
            assert rank.all_blame == {victim: "has waited for its device for over 20 s"}
            assert rank.ended_at < job.timeout + 8


def test_a_stalled_disk_is_named(clock):
    def program(rank):
        yield 2
        yield from train(rank, range(1))

    job = Job(6, program, clock=clock)
    job.disk_stalls_at = 2
    job.after(40, lambda: job.ranks[0].resume(Failed()))
    root, *members = job.run().ranks
    assert [rank.all_blame for rank in members] == [{0: "has waited for its disk for over 20 s"}] * 5
    assert max(rank.ended_at for rank in members) < job.timeout + 5
    assert root.ended_at < 44 and "disk" in root.warnings[0]


def test_a_slow_rank_draws_one_warning_and_no_blame(clock):
    def program(rank):
        yield 100 * (rank.rank == 7)
        yield from train(rank, range(2))
        yield from rank.close()

    job = Job(30, program, timeout=200, clock=clock).run()
    job.assert_each_point_ends_up_whole()
    assert not job.incidents
    assert [(rank.rank, len(rank.warnings)) for rank in job.ranks if rank.warnings] == [(0, 1)] and not job.blamed()
    assert "60 s for rank 7," in job.ranks[0].warnings[0]


def test_by_the_clock_points_are_whole_and_timely_at_any_pace():
    def program(rank):
        yield rank.job.random.random() * 0.9
        pace = rank.job.random.choice([0.01, 0.1, 0.5])
        for step in range(12):
            for tag, at in [("loss", step), ("epoch", step // 4)][: 1 + (step % 4 == 3)]:
                rank.record(at, tag)
                last_part[tag, at] = rank.job.now
            if rank.rank == 1:
                rank.record(step, "only rank 1")
                last_part["only rank 1", step] = rank.job.now
            if rank.rank != 1 or step == 0:
                rank.record(step, "rank 1 stops")
            yield pace
            if step == 3:  # Until here, a rank that has not logged "epoch" yet could not be known to.
                yield max(4 - rank.job.now, 0)
        yield rank.job.random.choice([0, 15])
        yield from rank.close()

    for size, seed in cases(40):
        last_part = {}
        job = Job(size, program, seed, clock=every(2.0), delay=0.001, timeout=60).run()
        job.assert_each_point_is_written_once_and_whole()
        assert all(job.written_at[point] < at + 3.2 * job.clock.period for point, at in last_part.items())
        assert all(job.written_at["rank 1 stops", step] < 17 for step in range(11)) and not job.blamed()


def test_by_the_clock_a_rank_is_awaited_for_a_tag_that_it_logs():
    def program(rank):
        rank.record(5000, "loss")
        rank.record(0, "epoch")
        yield 10 * rank.rank
        rank.record(5001, "loss")
        rank.record(1, "epoch")
        yield 20 - rank.job.now
        yield from rank.close()

    Job(2, program, clock=every(1.0)).run().assert_each_point_is_written_once_and_whole()


@pytest.fixture
def impatient(monkeypatch):
    """A rank that first logs a tag 5 s after another is too late for its first point."""
    monkeypatch.setattr(held_points, "LONGEST_QUIET", 1.0)


@pytest.mark.parametrize("step", [100, 0], ids=["in step", "by epoch"])
def test_by_the_clock_a_new_tag_waits_for_ranks_that_are_still_evaluating(step):
    def program(rank):
        if trains:
            rank.record(100, "loss")
        yield rank.job.random.random() * 25
        for more in range(3):
            rank.record(step + more, "eval")
        yield 50 - rank.job.now
        yield from rank.close()

    for size, seed in itertools.product([2, 5], range(4)):
        trains = seed % 2
        job = Job(size, program, seed, clock=every(1.0), timeout=100).run()
        job.assert_each_point_ends_up_whole()
        assert (trains and not step) or all(len(writes) == 1 for writes in job.points.values())
        assert max(job.written_at.values()) < 29


def test_by_the_clock_a_new_tag_waits_for_a_rank_that_has_yet_to_pass_its_step():
    def program(rank):
        for step in range(10):
            rank.record(step, "loss")
            yield 0.5 * rank.rank
        yield 3 * rank.rank
        rank.record(9, "eval")
        yield 20 - rank.job.now
        yield from rank.close()

    Job(3, program, clock=every(1.0)).run().assert_each_point_is_written_once_and_whole()


@pytest.mark.parametrize("others_go_on", [True, False])
def test_by_the_clock_a_tag_of_one_rank_waits_only_until_the_others_go_on_or_for_30_s(others_go_on):
    def program(rank):
        if rank.rank == 1:
            rank.record(0, "mine")
        for step in range(40):
            if others_go_on and rank.rank != 1:
                rank.record(step, "theirs")
            yield 1
        yield from rank.close()

    job = Job(9, program, clock=every(1.0), timeout=100).run()
    job.assert_each_point_is_written_once_and_whole()
    assert job.written_at["mine", 0] == pytest.approx(3 if others_go_on else 32, abs=2)


def test_by_the_clock_a_late_part_rewrites_its_point_and_those_after_it(impatient):
    def program(rank):
        yield 10 * rank.rank
        for step in range(3 - 2 * rank.rank):
            rank.record(step)
        yield 20 - rank.job.now
        yield from rank.close()

    job = Job(2, program, clock=every(1.0)).run()
    assert job.points == {("ranks", 0): [{0: 1}, {0: 1, 1: 1}], ("ranks", 1): [{0: 1}] * 2, ("ranks", 2): [{0: 1}] * 2}
    assert not job.ranks[0].warnings


def test_by_the_clock_no_rank_passes_by_a_step_of_a_tag_with_steps_of_its_own():
    """Rank 1 cannot know it yet: so far the tag was at its greatest step, as after an evaluation before training."""

    def program(rank):
        rank.record(0, "own")
        rank.record(500, "other")
        yield 5 + 10 * rank.rank
        rank.record(1, "own")
        yield 20 - rank.job.now
        yield from rank.close()

    Job(2, program, clock=every(1.0)).run().assert_each_point_is_written_once_and_whole()


def test_by_the_clock_a_late_point_does_not_hide_those_after_it(impatient):
    def program(rank):
        yield 10 * rank.rank
        for step in [3] if rank.rank else [1, 5, 7]:
            rank.record(step)
        yield 20 - rank.job.now
        yield from rank.close()

    job = Job(2, program, clock=every(1.0)).run()
    assert [step for _, step in job.order] == [1, 5, 7, 3, 5, 7]


def test_by_the_clock_a_part_that_is_too_old_is_kept_under_another_tag(monkeypatch, impatient):
    monkeypatch.setattr(held_points, "_MOST_REMEMBERED", 2000)

    def program(rank):
        yield 5 * rank.rank
        for step in [range(10), [9], [0]][rank.rank]:
            rank.record(step)
        yield 20 - rank.job.now
        yield from rank.close()

    job = Job(3, program, clock=every(1.0)).run()
    assert job.points["ranks", 9][-1] == {0: 1, 1: 1}
    assert job.points["ranks", 0] == [{0: 1}] and job.points["late/ranks", 0] == [{2: 1}]
    assert ["'late/ranks'" in warning for warning in job.ranks[0].warnings] == [True]


def test_by_the_clock_whole_points_make_room_before_any_is_cut_short(monkeypatch):
    monkeypatch.setattr(held_points, "_MOST_HELD", 8000)

    def program(rank):
        for step in range(21 - rank.rank):
            for tag in "abc":
                rank.record(step, tag)
        yield 15
        for tag in "abc" * rank.rank:
            rank.record(20, tag)
        yield from rank.close()

    job = Job(2, program, clock=every(10.0)).run()
    job.assert_each_point_is_written_once_and_whole()
    assert job.written_at["a", 0] < 11, "new tags are not held for a period when there is no room"


# The large ones once lost a point or split it in two.
@pytest.mark.parametrize("seeds", [range(200), [1534, 2546, 3162, 3482]], ids=["fresh", "known"])
def test_any_mix_of_failures_paces_and_closes_ends_in_whole_points(monkeypatch, seeds):
    monkeypatch.setattr(tree, "FAN_IN", 2)

    def program(rank):
        steps, share = draw.choice([10, 10, draw.randrange(10)]), draw.choice([0, 0.5, 1])
        think = draw.choice([0, 0.02, 0.02, 1, 4])
        for step in range(steps):
            yield draw.random() * think * draw.choice([1, 1, 1, 0])
            rank.record(step)
            if failures.get(rank.rank) == step:
                yield from rank.abandon()
                return
            if not period:
                with contextlib.suppress(Failed):
                    yield from rank.flush(draw.random() < share)
        if draw.random() < 0.5:
            rank.record(steps)
        yield draw.choice([0, 0, 1, 5])
        with contextlib.suppress(Failed):
            yield from rank.close()

    for seed in seeds:
        draw = random.Random(seed)
        size, period = draw.choice([2, 3, 4, 6, 9]), draw.choice([None, None, 0.3, 2.0])
        failing = draw.sample(range(1, size), min(size - 1, draw.choice([0, 0, 1, 1, 2, 3])))
        failures = {rank: draw.randrange(10) for rank in failing}
        job = Job(
            size,
            program,
            seed,
            clock=every(period) if period else draw.choice([USUAL, None]),
            timeout=60,
            delay=draw.choice([0.001, 0.01, 0.05]),
        ).run()
        assert job.blamed() <= set(failures), seed
        assert {point: writes[-1] for point, writes in job.points.items()} == job.recorded, seed


def test_by_the_clock_a_failure_is_written_at_once_while_the_others_are_busy():
    def program(rank):
        yield 1
        rank.record(0)
        yield 1
        if rank.rank == failed:
            yield from rank.abandon()
        else:
            yield 10
            with contextlib.suppress(Failed):
                yield from rank.close()

    for size, seed in cases(20):
        failed = seed % size
        job = Job(size, program, seed, clock=every(100.0), delay=0.002).run()
        job.assert_each_point_is_written_once_and_whole()
        assert job.written_at["ranks", 0] <= job.ranks[failed].ended_at < 5 and job.blamed() == {failed}


def test_by_the_clock_a_closed_rank_0_does_not_stay_for_ever():
    def program(rank):
        for step in range(30 * rank.rank):
            rank.record(step)
            yield 1
        yield 100 * rank.rank
        with contextlib.suppress(Failed):
            yield from rank.close()

    job = Job(2, program, clock=every(2.0)).run()
    job.assert_each_point_is_written_once_and_whole()
    assert 30 + job.timeout - 2 < job.ranks[0].ended_at < 30 + job.timeout + 5 and job.blamed() == {1}
