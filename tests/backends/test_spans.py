"""One rank's part of a DTensor never passes for the whole."""

import numpy as np
import pytest

from launching import JOBS, run
from reading import Log, assert_histogram, assert_stats

WHOLE = np.arange(16)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spans")
    finished = run(folder, JOBS / "spans.py", launcher="torchrun", ranks=4, preload="torch.distributed.tensor")
    for name in ("default", "self", "replica", "across", "world"):
        results = [finished.result(name, rank) for rank in range(4)]
        assert [(result.get("message"), result["warnings"]) for result in results] == [(None, [])] * 4
    return finished


def test_a_default_writer_on_rank_0_refuses_a_shard_in_every_call(job):
    for refusal in job.result("default", 0)["refusals"]:
        assert refusal.startswith("tag 'bad'") and 'comm="world"' in refusal and 'comm="self"' in refusal
    log = Log(job.folder / "default")
    assert log.tags == {"copies"}
    assert_histogram(log.histogram("copies"), WHOLE)


def test_it_does_so_after_the_process_group_is_gone(job):
    part, copies = job.result("afterwards", 3)["refusals"]
    assert "does not span" in part and copies is None


def test_with_self_a_process_logs_its_part(job):
    for tag in ("part", "reopened"):
        assert_histogram(Log(job.folder / "self3").histogram(tag), WHOLE[8:])


def test_a_group_counts_each_shard_once_though_the_first_copy_is_elsewhere(job):
    for name in ("replica0", "replica1"):
        for tag, values in {"weight": WHOLE, "copies": WHOLE, "complex": 5 * WHOLE}.items():
            assert_stats(Log(job.folder / name), tag, values)


def test_a_group_that_lacks_a_shard_refuses_it(job):
    assert all("does not span" in job.result("across", rank)["refusal"] for rank in range(4))


def test_a_call_that_writes_one_ranks_value_refuses_a_shard_on_all(job):
    assert_histogram(Log(job.folder / "world").histogram("weight"), WHOLE)
    assert all("full_tensor()" in refusal for rank in range(4) for refusal in job.result("world", rank)["refusals"])


def test_a_shard_that_only_rank_0_logs_is_left_out(job):
    assert ["only some ranks have logged" in warning for warning in job.result("some", 0)["warnings"]] == [True] * 2
    log = Log(job.folder / "some")
    assert {tag.partition("/")[0] for tag in log.tags} == {"all", "copies"}
    assert_stats(log, "all", WHOLE)
