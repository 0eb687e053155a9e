"""SummaryCallback in a real Trainer on two ranks."""

from importlib.metadata import version

import numpy as np
import pytest

from launching import JOBS, run
from reading import Log, assert_stats

UP = "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("transformers"), {"HF_HUB_OFFLINE": "1", "LBSUMMARY_KERNEL": "numpy"}
    return run(folder, JOBS / "hugging_face.py", launcher="torchrun", ranks=2, env=env, check=False, timeout=400)


def log_of(job, name):
    (folder,) = {path.parent for path in (job.folder / name).rglob("*tfevents*")}
    return Log(folder)


def logged(job, name, key, **tolerance):
    rows = [row for row in job.result(name, 0)["history"] if key in row]
    return [(row["step"], pytest.approx(row[key], 1e-5, **tolerance)) for row in rows]


@pytest.mark.parametrize("name", ["ddp", "fsdp", "bf16", "fp16"])
def test_the_numbers_are_the_trainers_own_from_before_clipping(job, name):
    for rank in range(2):
        result = job.result(name, rank)
        assert (result["error"], result["warnings"], result["patched"]) == (None, [], False)
    log = log_of(job, name)
    assert log.series("gradients/total_2norm") == logged(job, name, "grad_norm")
    assert log.series("vitals/gradient_2norm") == logged(job, name, "grad_norm")
    assert log.series("vitals/loss") == logged(job, name, "loss", abs=1e-4)  # Older versions round theirs.
    assert min(norm for _, norm in log.series("gradients/total_2norm")) > 0.1
    assert log.series("train/loss") == logged(job, name, "loss") and len(log.series("train/loss")) == 4
    assert_stats(log, f"weights/{UP}.weight", np.load(job.folder / f"{name}.npy"))
    ranks, micro_batches, batch, tokens, width = 2, 2, 2, 5, 16
    assert log.histogram(f"activations/{UP}/histogram").num == ranks * micro_batches * batch * tokens * width


def test_fsdp_does_shard(job):
    assert job.result("fsdp", 0)["shard"] == 16 * 16 / 2


def test_gradients_are_unscaled_also_without_clipping(job):
    assert [job.result(name, 0)["scaled_steps"] for name in ("fp16", "unclipped")] == [4, 1]
    for tag in ("gradients/total_2norm", "vitals/gradient_2norm"):
        assert log_of(job, "unclipped").scalar(tag) == pytest.approx(log_of(job, "ddp").series(tag)[0][1], 0.02)


def test_the_defaults_record_from_the_first_step_and_name_a_bad_batch_but_no_short_one(job):
    log, result = log_of(job, "defaults"), job.result("defaults", 0)
    assert [step for step, _ in log.series("gradients/total_2norm")] == [1, 2, 3, 5, 9, 17, 33]
    assert log.series("vitals/gradient_2norm") == logged(job, "defaults", "grad_norm")
    losses, theirs = dict(log.series("vitals/loss")), dict(logged(job, "defaults", "loss", abs=1e-4))
    if version("transformers").startswith("4.46."):  # Its own loss weighs the ranks alike, where rank 0 has few labels.
        del losses[25], theirs[25]
    assert losses == theirs
    assert (result["found"], result["warnings"]) == ([[35, "spike", 1]], [])
    assert "rank 1" in log.text("_overview/anomalies")


def test_training_is_unchanged(job):
    losses = [[row["loss"] for row in job.result(name, 0)["history"] if "loss" in row] for name in ("ddp", "unwatched")]
    assert losses[0] == losses[1]


def test_evaluations_text_and_metrics_of_one_rank(job):
    log = log_of(job, "ddp")
    assert log.series("eval/loss") == logged(job, "ddp", "eval_loss") and len(log.series("eval/loss")) == 2
    assert log.series("test/loss") == [(4, pytest.approx(job.result("ddp", 0)["test"]["test_loss"]))]
    assert [step for step, _ in log.series("train/epoch")] == [1, 2, 3, 4]
    assert log.series("train/of_rank_1") == [(1, 7)] and log.series("train/alone") == [(4, 1)]
    assert log.series("train/twice") == [(1, 0.5), (1, 1)]
    assert log.text("train/words/text_summary") == "some text"
    assert '"max_steps": 4' in log.text("args/text_summary") and "llama" in log.text("model_config/text_summary")


def test_a_resumed_run_goes_on_in_its_folder_with_no_point_doubled(job):
    log = log_of(job, "resumed")
    assert job.result("resumed", 0)["warnings"] == []
    assert log.series("train/loss") == logged(job, "resumed", "loss") and len(log.series("train/loss")) == 5
    assert log.series("gradients/total_2norm") == logged(job, "resumed", "grad_norm")
    assert log.series("eval/loss") == logged(job, "resumed", "eval_loss")
    assert [step for step, _ in log.series("train/train_loss")] == [5]


def test_an_attempt_that_ran_out_of_memory_is_forgotten_and_a_failure_between_steps_closes_the_log(job):
    assert (job.result("retried", 0)["error"], job.result("retried", 0)["patched"]) == ("KeyError", False)
    log = log_of(job, "retried")
    assert log.series("train/loss") == logged(job, "retried", "loss") and len(log.series("train/loss")) == 2


def test_each_trial_of_a_search_has_a_folder(job):
    assert len({path.parent for path in (job.folder / "trials").rglob("*tfevents*")}) == 2


def test_stop_on_nan_stops_all_ranks_at_one_step(job):
    results = [job.result("nan", rank) for rank in range(2)]
    assert [result["error"] for result in results] == ["NonFiniteError"] * 2
    assert results[0]["step"] == results[1]["step"] and "rank 1" in results[0]["message"]
    assert "mlp.act_fn" in results[0]["message"] and "step 2" in results[0]["message"]


def test_an_exception_on_one_rank_ends_the_job_with_its_own_traceback(job):
    assert job.status != 0 and "KeyError: 'the cause'" in job.err
    assert "crash  on rank 1: KeyError: 'the cause', at " in job.err
    assert "the cause" in log_of(job, "failed").text("_overview/anomalies")
    assert [step for step, _ in log_of(job, "failed").series("train/loss")] == [1, 2]
