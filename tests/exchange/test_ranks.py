"""Real ranks, read back by TensorBoard's loader, against NumPy on the concatenated data."""

import json

import numpy as np
import pytest
from pytest import approx

from jobs.shards import field, rank_number, shard, whole
from launching import JOBS, ROOT, run
from lbsummary import Summary
from reading import Log, assert_histogram, assert_stats

NIST = ROOT.parent / "shared" / "nist"
JOB_SHAPES = [*(pytest.param(("mpirun", n), marks=pytest.mark.mpi) for n in range(1, 6)), ("torchrun", 4)]


@pytest.fixture(scope="module", params=JOB_SHAPES, ids=str)
def job(request, tmp_path_factory):
    launcher, size = request.param
    folder = tmp_path_factory.mktemp("calls")
    finished = run(folder, JOBS / "calls.py", NIST, launcher=launcher, ranks=size, preload="torch")
    finished.size = size
    for name in ("calls", "odd", "chosen", "simulation", "trainers", "nist", "subgroup"):
        assert [finished.result(name, rank).get("message") for rank in range(size)] == [None] * size
    return finished


def test_statistics_are_those_of_the_whole_tensor(job):
    log, values = Log(job.folder / "calls"), whole(job.size).astype(np.float64)
    assert log.scalar("mean") == approx(values.mean(), rel=1e-6)
    assert log.scalar("weighted") == approx(np.average(range(job.size), weights=range(1, job.size + 1)))
    assert log.scalar("ones") == 1
    assert log.scalar("min") == values.min()
    assert log.scalar("max") == -1
    assert log.scalar("stdev") == approx(values.std(ddof=1), rel=1e-6)
    assert log.scalar("norm") == approx(np.linalg.norm(values), rel=1e-6)
    assert log.scalar("squared") == approx(values @ values, rel=1e-6)
    assert_stats(log, "stats", values)
    assert {tag: log.scalar(tag) for tag in log.tags if tag.startswith("empty")} == dict.fromkeys(
        ["empty/2norm", "empty/nan_count", "empty/inf_count"], 0
    )
    assert job.result("calls", 0)["warnings"] == []


def test_histogram_equals_one_process(job, tmp_path):
    with Summary(tmp_path) as summary:
        summary.reduce_histogram("alone", whole(job.size), 0)
    alone, log = Log(tmp_path).histogram("alone"), Log(job.folder / "calls")
    for histogram in (log.histogram("histogram"), log.histogram("stats/histogram")):
        assert_histogram(histogram, whole(job.size))
        assert (histogram.bucket_limit, histogram.bucket) == (alone.bucket_limit, alone.bucket)


def test_sums_trees_and_numbers_of_ranks(job):
    log, values = Log(job.folder / "simulation"), whole(job.size).astype(np.float64)
    numbers = np.array([rank_number(rank) for rank in range(job.size)])
    expected = {"sum": values.sum(), "count": (values > 0.5).sum(), "once": 3, "copied/w/2norm": 5}
    expected |= {"tree/a/0/max": values.max(), "tree/a/0/2norm": np.linalg.norm(values)}
    expected |= {f"tree/b/{rank}/max": rank for rank in range(job.size)}
    expected |= {f"seconds/{name}": getattr(numbers, name)() for name in ("min", "mean", "max")}
    expected |= {"seconds/min_rank": numbers.argmin(), "seconds/max_rank": numbers.argmax()}
    assert {tag: log.scalar(tag) for tag in expected} == approx(expected, rel=1e-6)
    assert_histogram(log.histogram("seconds/histogram"), numbers)
    for rank in range(job.size):
        facts = job.result("simulation", rank)
        assert facts["read"] == {tag: expected[tag] for tag in ("count", "seconds/max_rank")} and not facts["warnings"]


def test_a_field_equals_one_process(job, tmp_path):
    with Summary(tmp_path) as summary:
        summary.reduce_field("alone", field(), 0, offset=(0, 0), shape=field().shape)
    assert np.array_equal(Log(job.folder / "simulation").pixels("field"), Log(tmp_path).pixels("alone"))


def test_ranks_write_the_statistics_that_all_of_them_name(job):
    log, values = Log(job.folder / "chosen"), whole(job.size).astype(np.float64)
    assert {tag: log.scalar(tag) for tag in log.tags} == {
        "same/rms": approx(np.sqrt(np.mean(values**2))),
        "same/absmax": np.abs(values).max(),
        "same/p90": approx(np.percentile(values, 90), rel=0.01),
        "mixed/max": values.max(),
    }
    assert len(job.result("chosen", 0)["warnings"]) == (job.size > 1)


def test_copies_count_once(job):
    log = Log(job.folder / "calls")
    assert_stats(log, "copy", shard(0, 1))
    assert log.scalar("copies") == 5
    assert log.scalar("mixed") == approx((9 + 4 * job.size) ** 0.5)
    assert log.scalar("rounded") == 2


def test_scalars_meet_by_tag(job):
    log = Log(job.folder / "calls")
    assert (log.scalar("loss"), log.scalar("acc"), log.scalar("last_only")) == (1, 100, 6)
    assert log.scalar("upper") == 20 + job.size // 2
    assert log.scalar("sum") == job.size**2 / 2
    assert [log.scalar(f"rank{rank}/each") for rank in range(job.size)] == list(range(0, 2 * job.size, 2))
    assert log.text("text") == "from 0"


def test_images_are_padded_and_tiled_in_rank_order(job):
    log = Log(job.folder / "calls")
    assert log.pixels("lowest").tolist() == [[0, 128, 255]]
    assert log.pixels("big").shape == (1500, 1000, 3) and not log.pixels("big").any()
    tiles = log.pixels("tiles")
    corners = [tuple(np.argwhere(tiles == 10 * rank + 10)[0]) for rank in range(job.size)]
    assert corners == sorted(corners)
    assert [(tiles == 10 * rank + 10).sum() for rank in range(job.size)] == [(4 + r) * (6 - r) for r in range(job.size)]


def test_only_rank_0_writes(job):
    assert len(list((job.folder / "calls").iterdir())) == 1 and not list(job.folder.glob("unused*"))
    for rank in range(job.size):
        facts = job.result("calls", rank)
        assert (facts["rank"], facts["size"], facts["logdir"], facts["enabled"]) == (rank, job.size, "calls", True)
        assert facts["imported_writer"] == (rank == 0)


def test_oddities_warn_once_and_are_written(job):
    log, last = Log(job.folder / "odd"), job.size - 1
    assert np.isnan([value for tag in ("nan_first", "nan_last") for _, value in log.series(tag)]).sum() == 4
    assert log.series("both") == [(7, 1), (8, 1)] and log.histogram("both/histogram").num == 2
    expected = [
        "'nan_first' holds 1 NaN and 0 Inf at step 7, first on rank 0\n"
        f"'nan_last' holds 1 NaN and 0 Inf at step 7, first on rank {last}",
        "tag 'both' is used by two calls (scalar and histogram); the second is written as 'both/histogram'",
    ]
    said = job.result("odd", 0)["warnings"]
    differing = [text for text in said if text not in expected]
    assert len(said) == len(expected) + len(differing) and len(differing) == (job.size > 1)
    assert all("'differs'" in text and "step 7" in text and f"and rank {last} differ" in text for text in differing)


def test_trainers_reduce_apart(job):
    log = Log(job.folder / "trainers")
    for trainer in range(min(job.size, 2)):
        assert log.scalar(f"model{trainer}/mean") == np.mean(range(trainer, job.size, 2))
    assert log.scalar(f"model{(job.size - 1) % 2}/rank{job.size - 1}/each") == job.size - 1


def test_a_given_communicator_is_the_whole_job(job):
    for half in range(min(job.size, 2)):
        assert Log(job.folder / f"half{half}").scalar("sum") == sum(range(half, job.size, 2))


@pytest.mark.skipif(not NIST.exists(), reason="NIST's reference data is not here")
def test_nist_certified_values(job):
    log, sets = Log(job.folder / "nist"), json.loads((NIST / "certified.json").read_text())["sets"]
    assert len(sets) == 9
    for name, certified in sets.items():
        for statistic in ("mean", "stdev"):
            assert log.scalar(f"{name}/{statistic}") == approx(certified[statistic], rel=2.0**-23)
