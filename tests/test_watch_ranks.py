"""`watch` on real ranks, against one process on the whole batch."""

import functools

import numpy as np
import pytest
import torch

from jobs.models import Net, batch, loss_of
from launching import JOBS, MPI, run
from reading import Log, assert_stats

SHAPES = [pytest.param(("mpirun", 3), marks=MPI.marks), ("torchrun", 3), ("torchrun", 4)]


@pytest.fixture(scope="module", params=SHAPES, ids=str)
def job(request, tmp_path_factory):
    launcher, size = request.param
    folder = tmp_path_factory.mktemp("watch")
    finished = run(folder, JOBS / "watching.py", launcher=launcher, ranks=size, env={"JOB_USES_TORCH": "1"})
    finished.size, finished.plans = size, ("ddp", "fsdp", "own") if size == 3 else ("hsdp", "fsdp_tp", "tp")
    return finished


@pytest.fixture(scope="module")
def whole_tensors():
    """Those of step 2, by tag."""
    model, found = Net(), {}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def keep(name, _module, _inputs, output):
        found[f"activations/{name}"] = output.detach().clone()

    for name in ("first", "relu", "block.0", "block.1", "block.2", "norm", "last"):
        model.get_submodule(name).register_forward_hook(functools.partial(keep, name))
    for step in range(3):
        optimizer.step()
        optimizer.zero_grad()
        loss_of(model, batch(step)).backward()
    found["activations/pair"] = found["activations/norm"] + 1
    for name, parameter in model.named_parameters():
        found[f"weights/{name}"] = parameter.detach()
        if parameter.grad is not None:
            found[f"gradients/{name}"] = parameter.grad
    return {tag: tensor.numpy() for tag, tensor in found.items()}


def test_statistics_equal_one_process_on_the_whole_batch(job, whole_tensors):
    gradients = np.concatenate([v.ravel() for tag, v in whole_tensors.items() if tag.startswith("gradients/")])
    for plan in job.plans:
        facts, log = job.result(plan, 0), Log(job.folder / plan)
        assert (facts.get("message"), facts["warnings"]) == (None, [])
        assert {tag.removesuffix("/mean") for tag in log.tags if tag.endswith("/mean")} == whole_tensors.keys()
        for tag, values in whole_tensors.items():
            if "tp" not in plan or not tag.startswith("activations/"):
                assert_stats(log, tag, values, rtol=1e-4)
        steps, norms = zip(*log.series("gradients/total_2norm"), strict=True)
        assert steps == (0, 2) and norms[1] == pytest.approx(np.linalg.norm(gradients), rel=1e-5)


def test_losses_stay_bit_for_bit(job):
    for facts in (job.result(plan, rank) for plan in job.plans for rank in range(job.size)):
        assert facts["watched"] == facts["unwatched"] and len(facts["watched"]) == 3


def test_the_first_nan_is_found_where_it_was_made(job):
    places = {"input": "first", "forward": "block.1", "backward": "block.1", "weights": "block.2"}
    for name, phase in ((f"{plan}_{phase}", phase) for plan in job.plans[:2] for phase in places if job.size == 3):
        facts = job.result(name, 0)
        assert facts.get("found") == [3, 2, places[phase], phase], (name, facts)
        (warning,) = facts["warnings"]
        assert "step 3 on rank 2" in warning and warning in Log(job.folder / name).text("lbsummary/first_nonfinite")
        assert job.result(name, 1)["found"] is None


def test_a_pipeline_stage_is_not_blamed_for_what_it_receives(job):
    assert job.result("pipeline", 0)["found"] == [1, 1, "1", "forward"]


def test_find_nan_on_one_rank_costs_no_other_record(job):
    facts = job.result("rank_1_alone", 0)
    (warning,) = facts["warnings"]
    assert facts["error"] is None and "on every rank" in warning and "step 1 on rank 1" in warning
    assert Log(job.folder / "rank_1_alone").series("ranks") == [(1, job.size), (2, job.size)]


def test_dtensor_shards_count_once_and_copies_not_again(job):
    log, facts = Log(job.folder / "dtensors"), job.result("dtensors", 0)
    tags = [f"layout{index}" for index in range(4 if job.size == 3 else 7)] + ["hidden"] * (job.size == 4)
    for tag in tags:
        assert_stats(log, tag, np.arange(10) - 3)
    assert log.scalar("sum") == 2 and facts["warnings"] == []
    assert "'partial'" in facts["partial"] and "redistribute" in facts["partial"]
