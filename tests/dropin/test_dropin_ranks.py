"""SummaryWriter on three real ranks."""

import numpy as np
import pytest

from launching import JOBS, run
from reading import Log, assert_histogram, read_runs

pytestmark = pytest.mark.mpi
STEPS = [0, 1, 1, 2, 0, 1]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return run(tmp_path_factory.mktemp("writers"), JOBS / "writers.py", launcher="mpirun", ranks=3)


def test_one_run_is_written_without_a_warning(job):
    for rank in range(3):
        result = job.result("world", rank)
        assert (result["error"], result["warnings"]) == (None, [])
        assert (job.folder / result["logdir"]).samefile(job.folder / "world0")
    assert set(read_runs(job.folder / "world0")) == {".", "trial"}
    assert not (job.folder / "world1").exists()


def test_scalars_are_the_mean_of_the_ranks_that_logged_the_point(job):
    log = Log(job.folder / "clock")
    assert job.result("clock", 0)["warnings"] == []
    assert log.series("loss") == [(step, 10 * step + 1) for step in STEPS]
    assert {point.wall_time for point in log.events.Scalars("loss")} == {5.0}
    assert log.series("no_step") == [(0, step + 1) for step in STEPS]
    log = Log(job.folder / "world0")
    assert log.series("skipped") == [(0, 1), (1, 1.5)]
    assert log.series("one_rank") == [(3, 5)] and log.series("greatest") == [(7, 2)]
    assert Log(job.folder / "clock/lines/b").series("lines") == [(step, 2) for step in STEPS]
    assert read_runs(job.folder / "world0")["."]["one_rank"].metadata.display_name == "Shown"


def test_histograms_and_images_are_of_all_ranks(job):
    log = Log(job.folder / "world0")
    assert_histogram(log.histogram("shards"), [*range(1000), *range(2000)])
    assert log.pixels("image")[::4, ::4, 0].tolist() == [[63, 127], [191, 0]]
    assert np.array_equal(log.pixels("images")[::4, ::4], [[50, 100], [100, 0]])
    assert_histogram(Log(job.folder / "bins").histogram("shards"), [0, 1, 2])
    assert ["bins=" in warning for warning in job.result("bins", 0)["warnings"]] == [True]


def test_other_calls_are_those_of_rank_0(job):
    folder = job.folder / "world0"
    assert len(Log(folder).events.Tensors("text/text_summary")) == 1
    assert Log(folder).text("text/text_summary") == "from rank 0" and Log(folder / "trial").scalar("score") == 1
    assert (folder / "00000/default/tensors.tsv").read_text() == "0\n"


def test_after_close_rank_0_goes_on_alone_and_says_so(job):
    assert Log(job.folder / "bins").scalar("rank0/late") == 1 and "late" not in Log(job.folder / "bins").tags
    for rank in range(3):
        assert ["only rank 0's" in warning for warning in job.result("after_close", rank)["warnings"]] == [True]


@pytest.mark.parametrize("name", ["first_point", "last_point"])
def test_a_new_tag_waits_for_a_slow_rank(job, name):
    assert job.result(name, 0)["warnings"] == []
    assert Log(job.folder / name).series("eval") == [(step, 10) for step in range(3)]


def test_a_tight_loop_is_slowed_down_and_loses_nothing(job):
    assert [(job.result("tight", rank)["error"], job.result("tight", rank)["warnings"]) for rank in range(3)] == [
        (None, [])
    ] * 3
    assert Log(job.folder / "tight").series("loss") == [(step, 1) for step in range(1500)]


def test_a_writer_of_one_rank_a_failure_and_no_close(job):
    assert Log(job.folder / "own").scalar("loss") == 1
    assert job.result("failure", 1)["error"] == "KeyError" and job.result("failure", 0)["error"] == "RankError"
    assert Log(job.folder / "failure").scalar("loss") == Log(job.folder / "unclosed").scalar("loss") == 1
