"""SummaryLogger and WatchCallback in a real Trainer on two ranks."""

import numpy as np
import pytest

from launching import JOBS, run
from reading import Log, assert_stats, read_runs


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("lightning"), {"LBSUMMARY_KERNEL": "numpy"}
    return run(folder, JOBS / "lightning_trainer.py", launcher="torchrun", ranks=2, env=env, check=False, timeout=400)


def log_of(job, name):
    return Log(job.folder / name / "log")


def norms_of(job, name):
    return [(step, pytest.approx(norm, 1e-5)) for step, norm in enumerate(job.result(name, 0)["norms"])]


@pytest.mark.parametrize("name", ["ddp", "fsdp", "bf16", "fp16"])
def test_the_numbers_are_those_from_before_clipping(job, name):
    for rank in range(2):
        assert (job.result(name, rank)["error"], job.result(name, rank)["warnings"]) == (None, [])
    log = log_of(job, name)
    assert log.series("gradients/total_2norm") == norms_of(job, name) and min(job.result(name, 0)["norms"]) > 0.02
    assert log.series("own") == [(step, 10 * step + 0.5) for step in range(6)]
    assert_stats(log, "weights/net.0.weight", np.load(job.folder / f"{name}.npy"))
    ranks, micro_batches, batch, width = 2, 2, 2, 8
    counts = [point.histogram_value.num for point in log.events.Histograms("activations/net.1/histogram")]
    assert counts == [ranks * micro_batches * batch * width] * 6


def test_training_is_unchanged_and_the_weights_are_sharded(job):
    assert job.result("ddp", 0)["norms"] == job.result("unwatched", 0)["norms"]
    assert job.result("fsdp", 0)["shard"] == 4 * 8 / 2


def test_gradients_that_stay_scaled_are_left_out(job):
    assert ["fused optimizer" in warning for warning in job.result("fused", 0)["warnings"]] == [True]
    assert {tag.split("/")[0] for tag in log_of(job, "fused").tags} & {"weights", "gradients"} == {"weights"}


@pytest.mark.parametrize("name", ["skipping", "every_other"])
def test_gradients_that_no_optimizer_got_are_not_recorded(job, name):
    assert (job.result(name, 0)["error"], job.result(name, 0)["warnings"]) == (None, [])
    assert log_of(job, name).series("gradients/total_2norm") == [(1, norms_of(job, name)[-1][1])]


def test_evaluations_hyperparameters_and_metrics_of_one_rank(job):
    log = log_of(job, "ddp")
    assert [value for _, value in log.series("validation")] == [1.5, 3.5, 4.5, 6.5, 6.5]
    assert log.scalar("test") == 0.5 and log.scalar("alone") == 1 and job.result("ddp", 1)["is_writer"]
    assert log.series("of_rank_0") == [(step, 3) for step in range(6)]
    assert log.series("hp_metric") == [(0, -1), (6, 0.5)]
    assert "width: 8" in (job.folder / "ddp/log/hparams.yaml").read_text()
    start = read_runs(job.folder / "ddp/log")["."]["_hparams_/session_start_info"]
    assert b"width" in start.metadata.plugin_data.content


def test_a_resumed_run_has_each_point_once(job):
    log = log_of(job, "resumed")
    assert job.result("resumed", 0)["warnings"] == []
    assert log.series("own") == [(step, 10 * step + 0.5) for step in range(5)]
    assert [step for step, _ in log.series("gradients/total_2norm")] == list(range(5))
    assert log.series("hp_metric") == [(0, -1)]


@pytest.mark.parametrize(("name", "tag"), [("samples", "own"), ("by_hand", "by_hand")])
def test_a_resumed_run_keeps_a_curve_that_counts_other_steps(job, name, tag):
    assert (job.result(name, 0)["error"], job.result(name, 0)["warnings"]) == (None, [])
    assert [step for step, _ in log_of(job, name).series(tag)] == [8, 16, 24, 32]
    assert {path.parts[-3] for path in job.folder.glob("*/log/own_steps.txt")} == {"samples", "by_hand"}


def test_a_finder_is_no_resume(job):
    assert job.result("finder", 0)["error"] is None and log_of(job, "finder").series("hp_metric") == [(0, -1)]


def test_manual_optimization_with_two_optimizers_and_a_resume_by_the_logger_alone(job):
    log = log_of(job, "manual")
    assert (job.result("manual", 0)["error"], job.result("manual", 0)["warnings"]) == (None, [])
    assert log.series("batch") == [(step, step) for step in range(5)]
    assert log.series("gradients/total_2norm") == norms_of(job, "manual")[:2]


def test_stop_on_nan_stops_all_ranks_at_one_step(job):
    results = [job.result("nan", rank) for rank in range(2)]
    assert [result["error"] for result in results] == ["NonFiniteError"] * 2
    assert results[0]["step"] == results[1]["step"] and "rank 1" in results[0]["message"]
    assert "net.1" in results[0]["message"] and "step 2" in results[0]["message"]


def test_an_exception_on_one_rank_ends_the_job_with_its_own_traceback(job):
    assert job.status != 0 and "KeyError: 'the cause'" in job.err
    assert [step for step, _ in log_of(job, "failed").series("own")] == [0, 1]
