"""When rank 0 takes a point to be whole, on a clock that the test sets."""

import pytest

from lbsummary._base.notices import Notices
from lbsummary._flushing.held_points import LONGEST_QUIET, HeldPoints
from lbsummary._flushing.trails import Trails
from lbsummary._records import Key
from lbsummary._records.bookkeeping import Progress
from lbsummary._records.tensors import Shards
from lbsummary._stats import Measurement, Moments

KEY = Key("mean", "x", 0)


def half(rank):
    return {KEY: Shards.of_rank(0.0, Measurement(Moments.of_number(1.0)), rank, pieces=2)}


@pytest.fixture
def held():
    """Half of a distributed array, from rank 0. Rank 1 has logged a later step of another tag, and is busy since."""
    points, ranks = HeldPoints(1.0, 2, Notices()), [Trails(), Trails()]
    for trails in ranks:
        trails.placed(Key("mean", "other", 5), False)
    ranks[0].placed(KEY, False)
    points.note(Progress.merge([trails.progress() for trails in ranks]), 2)
    points.hold(half(0), 0, now=0.0)
    return points


def test_a_part_of_a_distributed_array_waits_for_the_rest(held):
    assert not held.take_due(now=LONGEST_QUIET - 1, awaited=0)
    held.hold(half(1), 0, now=LONGEST_QUIET - 1)
    whole = held.take_due(now=LONGEST_QUIET + 1, awaited=0)[KEY]
    assert (whole.remainder, whole.measurement.moments.size) == (None, 2)


def test_it_does_not_wait_for_ever(held):
    assert held.take_due(now=LONGEST_QUIET, awaited=0)[KEY].remainder == 0.5
