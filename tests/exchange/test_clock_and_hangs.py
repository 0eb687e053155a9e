"""On the simulated network: what the clock has written by when, and what is said of a hang."""

import contextlib
import itertools

import pytest

from lbsummary._exchange import tree
from simulation import USUAL, Failed, Job, every

LOADER, COLLECTIVE = "data.py:41 in next_batch", "train.py:88 in main"


@pytest.fixture(autouse=True)
def deep_tree(monkeypatch):
    monkeypatch.setattr(tree, "FAN_IN", 3)


def steps(rank, numbers, pace=0.1, flush_every=0):
    for step in numbers:
        rank.record(step)
        rank.job.recorded_at[step] = rank.job.now
        if flush_every and step % flush_every == flush_every - 1:
            yield from rank.flush()
        yield pace


def run(size, program, seed=0, **options):
    job = Job(size, program, seed, delay=0.002, **{"timeout": 600, **options})
    job.recorded_at = {}
    return job.run()


@pytest.mark.parametrize("flush_every", [0, 1, 50])
def test_a_point_is_written_within_3_s_of_the_next_and_the_last_after_30_s(flush_every):
    def program(rank):
        yield from steps(rank, range(60), flush_every=flush_every)
        yield 40
        yield from rank.close()

    for size in (1, 2, 9):
        job = run(size, program)
        job.assert_each_point_is_written_once_and_whole()
        assert all(job.written_at["ranks", step] < job.recorded_at[step + 1] + 3 for step in range(59))
        assert job.written_at["ranks", 59] < job.recorded_at[59] + 33


@pytest.mark.parametrize("in_the_loop", [True, False])
def test_a_tag_of_one_rank_is_written_although_the_job_stands_still(in_the_loop):
    def program(rank):
        for step in range(60):
            rank.record(step)
            if rank.rank == 2 and in_the_loop and 50 <= step < 55:
                rank.record(step, "mine")
            yield 0.001
        for step in range(50, 55) if rank.rank == 2 and not in_the_loop else ():
            rank.record(step, "mine")
        yield 20
        yield from rank.close()

    job = run(4, program, clock=every(0.5))
    job.assert_each_point_is_written_once_and_whole()
    assert max(job.written_at["mine", step] for step in range(50, 55)) < 4


@pytest.mark.parametrize("clock", [USUAL, None, every(0.3)], ids=["usual", "no clock", "flush_secs"])
def test_no_timing_of_flushes_changes_a_point(clock):
    """A mean for each epoch, and steps that start over."""

    def program(rank):
        for number, (lap, step) in enumerate(itertools.product(range(3), range(4))):
            rank.record(step, "restarts", lap)
            rank.record(lap, "epoch")
            yield rank.job.random.choice([0, 0, 0.4, 1.5])
            if number in flushes[rank.job.seed % 4] and (clock is None or clock.flushes_wait):
                yield from rank.flush(wait=rank.job.random.random() < 0.5)
        yield from rank.close()

    flushes = [(), range(12), (1, 6), (3, 7, 11)]
    for size, seed in itertools.product([1, 2, 5], range(12)):
        run(size, program, seed, clock=clock).assert_each_point_ends_up_whole()


@pytest.mark.parametrize("clock", [USUAL, every(120)], ids=["usual", "flush_secs"])
@pytest.mark.parametrize(("size", "stuck", "others"), [(64, 2, "ranks 0-1 and 3-63"), (3, 0, "ranks 1-2")])
def test_a_hang_names_the_rank_that_stands_apart_and_is_withdrawn_when_the_job_goes_on(clock, size, stuck, others):
    def program(rank):
        for first in (0, 21, 42):
            yield from steps(rank, range(first, first + 21))
            rank.place = LOADER if rank.rank == stuck else COLLECTIVE
            yield 80
            if rank.rank == 0 and first == 0:
                standing.extend(rank.job.incidents)
            rank.place = "train.py:1 in main"
        yield from rank.close()

    standing = []
    job = run(size, program, clock=clock)
    ((said_at, hang),) = job.said
    assert 62 < said_at < 75 and standing == [hang] and not job.incidents and not job.blamed()
    assert str(hang) == (
        f"step 20  hang  on rank {stuck}: no rank has recorded for 60 s. "
        f"Rank {stuck} is at {LOADER}; {others} are at {COLLECTIVE}"
    )
    assert job.written_at["ranks", 20] <= said_at + 1
    job.assert_each_point_is_written_once_and_whole()


def test_ranks_that_move_on_without_recording_do_not_hang():
    def program(rank):
        yield from steps(rank, range(5))
        for turn in range(100):
            rank.place = f"evaluate.py:{turn % 7} in run"
            yield 3
        yield from rank.close()

    assert not run(3, program).said


@pytest.mark.parametrize("victim", range(1, 7))
@pytest.mark.parametrize("flush_every", [0, 1])
def test_a_frozen_rank_is_named_and_loses_nothing_if_it_thaws(victim, flush_every):
    def program(rank):
        yield from steps(rank, range(10), flush_every=flush_every)
        rank.place = COLLECTIVE
        yield from rank.freeze(100) if rank.rank == victim else [100]
        yield from steps(rank, range(10, 20), flush_every=flush_every)
        yield from rank.close()

    job = run(7, program, victim)
    ((said_at, hang),) = job.said
    assert said_at < 85 and hang.rank == victim and f"Rank {victim} does not answer; ranks " in hang.evidence
    assert not job.incidents and not job.blamed()
    job.assert_each_point_ends_up_whole()


def test_the_wait_for_a_frozen_rank_is_not_taken_for_a_pause_of_the_program():
    def program(rank):
        yield from steps(rank, range(10), flush_every=1)
        if rank.rank == 2:
            yield from rank.freeze(200)
        rank.record(10)
        yield 200
        yield from rank.close()

    ((said_at, hang), *_) = run(4, program).said
    assert said_at < 85 and "no rank has recorded for 60 s. Rank 2 does not answer" in hang.evidence


def test_another_rank_tells_of_a_frozen_rank_0():
    def program(rank):
        yield from steps(rank, range(10))
        yield from rank.freeze(100) if rank.rank == 0 else [100]
        yield from steps(rank, range(10, 20))
        yield from rank.close()

    job = run(7, program)
    ((said_at, hang),) = job.said
    assert said_at < 65 and hang.rank == 0 and "rank 0 has not answered for 60 s" in hang.evidence
    assert not job.incidents and not job.blamed()
    job.assert_each_point_ends_up_whole()


def test_a_crash_takes_the_newest_point_along_while_the_others_are_stuck():
    def program(rank):
        yield from steps(rank, range(5), flush_every=1)
        rank.record(5)
        if rank.rank == failed:
            yield from rank.abandon()
            return
        yield 50
        with contextlib.suppress(Failed):
            yield from rank.close()

    for failed in range(7):
        job = run(7, program, failed)
        job.assert_each_point_is_written_once_and_whole()
        assert job.written_at["ranks", 5] <= job.ranks[failed].ended_at < 5
        assert [str(one) for one in job.incidents] == [
            f"step 5  crash  on rank {failed}: OSError: no, at train.py:1 in main"
        ]
