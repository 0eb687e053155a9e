"""SummaryLogger and WatchCallback in a real Trainer on two ranks."""

import importlib.metadata

import numpy as np
import pytest

from launching import JOBS, run
from reading import Log, assert_stats, read_runs

# The oldest version counts the step of a checkpoint twice, for any logger.
RESUMED_STEPS = [0, 1, 1, 2, 3] if importlib.metadata.version("pytorch_lightning")[:4] == "2.0." else [0, 1, 2, 3, 4]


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
    assert log.series("vitals/gradient_2norm") == norms_of(job, name)
    losses = np.reshape([job.result(name, rank)["losses"] for rank in range(2)], (2, 6, 2)).mean((0, 2))
    # Steps 1 and 4 have a validation between their micro-batches, at which Lightning 2.0 clears the gradients.
    whole = [0, 2, 3, 5] if job.result(name, 0)["version"].startswith("2.0.") else range(6)
    told = dict(log.series("vitals/loss"))
    assert list(told) == list(range(6)) and [told[step] for step in whole] == pytest.approx(losses[whole], 1e-5)
    assert log.series("own") == [(step, 10 * step + 0.5) for step in range(6)]
    assert_stats(log, "weights/net.0.weight", np.load(job.folder / f"{name}.npy"))
    ranks, micro_batches, batch, width = 2, 2, 2, 8
    counts = [point.histogram_value.num for point in log.events.Histograms("activations/net.1/histogram")]
    assert len(counts) == 6 and {counts[step] for step in whole} == {ranks * micro_batches * batch * width}


def test_training_is_unchanged(job):
    assert job.result("ddp", 0)["norms"] == job.result("unwatched", 0)["norms"]


def test_fsdp_does_shard(job):
    assert job.result("fsdp", 0)["shard"] == 4 * 8 / 2


def test_the_defaults_record_from_the_first_step_and_name_a_bad_batch(job):
    assert job.result("defaults", 0)["found"][0] == [25, "spike", 1]
    assert [step for step, _ in log_of(job, "defaults").series("gradients/total_2norm")] == [0, 1, 2, 4, 8, 16]


@pytest.mark.parametrize("name", ["reduced", "signalled", "unannounced"])
def test_a_metric_is_what_sync_dist_would_give(job, name):
    assert [(job.result(name, rank)["error"], job.result(name, rank)["warnings"]) for rank in (0, 1)] == [
        (None, [])
    ] * 2
    log = log_of(job, name)
    assert [log.series(f"own/train/{how}_step")[-1] for how in ("max", "sum", "min")] == [(5, 9), (5, 10), (5, 1)]
    assert log.scalar("own/train/mean_epoch") == log.scalar("own/val/mean_epoch/dataloader_idx_1") == 1.5
    own = [tag for tag in log.tags if tag.startswith("own/")]
    assert len(own) == 24
    for tag in own:  # A tag with steps of its own has its first point written again, if a rank is late with it.
        assert dict(log.series(tag)) == dict(log.series(tag.replace("own", "synced"))), tag
    assert name != "signalled" or [step for step, _ in log.series("vitals/loss")] == list(range(6))


def test_under_fabric_rank_0s_values_go_by_its_name_and_the_remedy_works(job):
    assert [job.result("fabric", rank)["error"] for rank in range(2)] == [None, None]
    assert ["under rank0/" in warning for warning in job.result("fabric", 0)["warnings"]] == [True]
    assert ["'loss' is nan at step 1 on rank 1" in text for text in job.result("fabric", 1)["warnings"]] == [True]
    alone = Log(job.folder / "fabric" / "alone")
    assert alone.tags == {"rank0/loss"} and alone.series("rank0/loss") == [(0, 1), (1, 1)]
    log = log_of(job, "fabric")
    assert log.scalar("loss") == 2 and log.scalar("gradients/0.bias/2norm") == pytest.approx(2**0.5)
    assert "activations/0/mean" in log.tags and not any("_module" in tag for tag in log.tags)


def test_gradients_that_a_fused_optimizer_unscales_are_right(job):
    assert job.result("fused", 0)["warnings"] == []
    for tag in ("gradients/total_2norm", "vitals/gradient_2norm"):
        assert log_of(job, "fused").series(tag)[0] == norms_of(job, "fp16")[0]


@pytest.mark.parametrize("name", ["skipping", "every_other"])
def test_gradients_that_no_optimizer_got_are_not_recorded(job, name):
    assert (job.result(name, 0)["error"], job.result(name, 0)["warnings"]) == (None, [])
    assert log_of(job, name).series("gradients/total_2norm") == [(1, norms_of(job, name)[-1][1])]
    assert [step for step, _ in log_of(job, name).series("vitals/gradient_2norm")] == [1]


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
    assert log.series("own") == [(step, 10 * count + 0.5) for count, step in enumerate(RESUMED_STEPS)]
    assert [step for step, _ in log.series("gradients/total_2norm")] == RESUMED_STEPS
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
    assert log.series("batch") == [(step, step) for step in RESUMED_STEPS]
    assert log.series("gradients/total_2norm") == norms_of(job, "manual")[:2]


def test_stop_on_nan_stops_all_ranks_at_one_step(job):
    results = [job.result("nan", rank) for rank in range(2)]
    assert [result["error"] for result in results] == ["NonFiniteError"] * 2
    assert results[0]["step"] == results[1]["step"] and "rank 1" in results[0]["message"]
    assert "net.1" in results[0]["message"] and "step 2" in results[0]["message"]


def test_an_exception_on_one_rank_ends_the_job_with_its_own_traceback(job):
    assert job.status != 0 and "KeyError: 'the cause'" in job.err
    assert "crash  on rank 1: KeyError: 'the cause', at " in job.err
    assert "the cause" in log_of(job, "failed").text("_overview/anomalies")
    assert [step for step, _ in log_of(job, "failed").series("own")] == [0, 1]
