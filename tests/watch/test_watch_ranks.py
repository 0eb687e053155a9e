"""`watch` on real ranks, against one process on the whole batch."""

import functools

import numpy as np
import pytest
import torch

from jobs.models import ADAM, Net, batch, loss_of
from launching import JOBS, MPI, run
from reading import Log, assert_stats

SHAPES = [pytest.param(("mpirun", 3), marks=MPI.marks), ("torchrun", 3), ("torchrun", 4)]
NEW_TORCH = pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP takes no CPU, and stages infer no shapes")


@pytest.fixture(scope="module", params=SHAPES, ids=str)
def job(request, tmp_path_factory):
    launcher, size = request.param
    folder = tmp_path_factory.mktemp("watch")
    env = {"JOB_USES_TORCH": "1", "LBSUMMARY_KERNEL": "numpy"}
    finished = run(folder, JOBS / "watching.py", launcher=launcher, ranks=size, env=env, preload="torch._dynamo")
    finished.size, finished.plans = size, finished.result("plans", 0)["names"]
    return finished


@pytest.fixture(scope="module")
def whole_tensors():
    """Those of step 2, by tag."""
    model, found = Net(), {}
    optimizer = torch.optim.Adam(model.parameters(), **ADAM)

    def keep(name, _module, _inputs, output):
        found[f"activations/{name}"] = output.detach().clone()

    for name in ("first", "relu", "block.0", "block.1", "block.2", "norm", "last"):
        model.get_submodule(name).register_forward_hook(functools.partial(keep, name))
    for step in range(3):
        optimizer.step()
        optimizer.zero_grad()
        loss_of(model, batch(step)).backward()
    found["activations/pair"], found["activations/pair.both.2"] = (found["activations/norm"] + 1).tensor_split([3], -1)
    found |= {f"weights/{name}": parameter.detach().clone() for name, parameter in model.named_parameters()}
    optimizer.step()
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            found[f"gradients/{name}"] = parameter.grad
            found |= {f"optimizer/{name}/{key}": optimizer.state[parameter][key] for key in ("exp_avg", "exp_avg_sq")}
            before = found[f"weights/{name}"]
            found[f"updates/{name}/ratio"] = (parameter.detach() - before).norm() / before.norm()
    return {tag: tensor.numpy() for tag, tensor in found.items()}


def test_statistics_equal_one_process_on_the_whole_batch(job, whole_tensors):
    gradients = np.concatenate([v.ravel() for tag, v in whole_tensors.items() if tag.startswith("gradients/")])
    for plan in job.plans:
        facts, log = job.result(plan, 0), Log(job.folder / plan)
        assert (facts.get("message"), facts["warnings"]) == (None, []), (plan, facts)
        tags = {tag.removesuffix("/mean") for tag in log.tags if tag.endswith(("/mean", "/ratio"))}
        assert tags == whole_tensors.keys(), plan
        for tag, values in whole_tensors.items():
            if tag.startswith("updates/"):
                assert log.series(tag)[1:] == [(2, pytest.approx(float(values), rel=1e-4))], (plan, tag)
            else:
                assert_stats(log, tag, values, rtol=2e-4)
        steps, norms = zip(*log.series("gradients/total_2norm"), strict=True)
        assert steps == (0, 2) and norms[1] == pytest.approx(np.linalg.norm(gradients), rel=1e-5)


def test_losses_stay_bit_for_bit(job):
    for facts in (job.result(plan, rank) for plan in job.plans for rank in range(job.size)):
        assert facts["watched"] == facts["unwatched"] and len(facts["watched"]) == 3


def test_the_first_nan_is_found_where_it_was_made(job):
    places = {"input": "first", "forward": "block.1", "backward": "block.1", "weights": "block.2"}
    for name, phase in ((f"{plan}_{phase}", phase) for plan in {"ddp", "fsdp"} & {*job.plans} for phase in places):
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


@pytest.fixture
def surprises(job):
    """Each gives rank 0's facts and the log of a scenario in jobs/surprises.py."""
    if "inner_ddp" not in job.plans:
        pytest.skip("these scenarios run in one of the launches")
    return lambda name: (job.result(name, 0), Log(job.folder / name))


def test_experts_that_ddp_ignores_are_shards(surprises):
    facts, log = surprises("experts")
    assert facts["warnings"] == [] and log.scalar("gradients/total_2norm") == 13
    assert log.scalar("gradients/shared.weight/2norm") == 3
    assert_stats(log, "gradients/expert.weight", [4, 12])
    assert log.scalar("updates/expert.weight/ratio") == pytest.approx((160 / 3) ** 0.5)


@NEW_TORCH
def test_fsdp2_trains_after_watched_evaluations(surprises):
    facts, log = surprises("evaluated")
    assert (facts["error"], facts["warnings"]) == (None, [])
    assert_stats(log, "eval/weights/last.weight", Net().last.weight.detach())
    assert "gradients/total_2norm" in log.tags and "eval/gradients/total_2norm" not in log.tags


@pytest.mark.parametrize(("name", "words"), [("ddp", "they differ"), ("fsdp", "had not reduced"), ("flat", "had not")])
def test_gradients_that_are_not_reduced_are_left_out(surprises, job, name, words):
    if name not in job.plans:
        pytest.skip("this torch lacks FSDP on a CPU")
    facts, log = surprises(f"unsynced_{name}")
    (warning,) = facts["warnings"]
    assert words in warning and job.result(f"unsynced_{name}", 1)["warnings"] == []
    assert [step for step, _ in log.series("gradients/total_2norm")] == [0]
    assert [step for step, _ in log.series("gradients/first.weight/2norm")] == [0]
    assert log.scalar("gradients/total_2norm") == pytest.approx(facts["norm"], rel=1e-5)


@pytest.mark.parametrize("name", ["by_hand", "never_removed", "untrained"])
def test_copies_without_a_wrapper_count_once(surprises, name):
    facts, log = surprises(name)
    assert facts["warnings"] == []
    assert_stats(log, "weights/first.weight", Net().first.weight.detach())
    assert_stats(log, "weights/norm.weight", np.ones(8))


def test_parameters_can_be_swapped_after_watching(surprises):
    assert surprises("swapped")[0]["error"] is None


@NEW_TORCH
def test_a_summary_of_one_rank_leaves_sharded_weights_out(surprises):
    facts, log = surprises("self0")
    (warning,) = facts["warnings"]
    assert "shards on 3 ranks" in warning and {tag.split("/")[0] for tag in log.tags} <= {
        "activations",
        "_overview",
        "!verdict",
    }


def test_the_nan_under_compiled_ddp_has_its_rank(surprises):
    assert surprises("compiled")[0]["found"] == [1, 1, "Sequential", "forward"]
    assert surprises("compiled_function")[0]["found"] == [1, 1, "Sequential", "backward"]


def test_each_trainer_has_its_own_verdict(surprises):
    facts, log = surprises("trainers")
    assert facts["found"] == [2, 0, "1", "forward"]
    assert "step 2 on rank 0" in log.text("model0/lbsummary/first_nonfinite")
    assert "step 1 on rank 2" in log.text("model1/lbsummary/first_nonfinite")


@pytest.mark.parametrize("mode", ["waiting", "background", "automatic", "background_late", "automatic_late"])
def test_all_ranks_stop_at_the_same_step(surprises, job, mode):
    assert "step 3 on rank 1" in surprises(f"stop_{mode}")[1].text("lbsummary/first_nonfinite")
    results = [job.result(f"stop_{mode}", rank) for rank in range(3)]
    assert [(facts["error"], facts["first"]) for facts in results] == [("NonFiniteError", [3, 1, "1", "forward"])] * 3
    assert len({facts["step"] for facts in results}) == 1 and (mode != "waiting" or results[0]["step"] == 3)


@NEW_TORCH
def test_fsdp2s_gradients_are_read_after_their_reduce_scatter(surprises):
    assert surprises("unawaited")[0]["waited"]


def test_a_rank_that_fails_alone_says_what_it_saw(surprises, job):
    facts = job.result("asserts", 1)
    assert facts["error"] == "AssertionError"
    assert any("step 1 on rank 1, in the forward pass of '1'" in warning for warning in facts["warnings"])


@pytest.fixture
def meshes(job):
    """The same for jobs/meshes.py."""
    if job.size != 4:
        pytest.skip("these scenarios run in one of the launches")
    return lambda name: (job.result(name, 0), Log(job.folder / name))


def test_experts_with_a_ddp_of_their_own_count_once_for_each_group(meshes):
    facts, log = meshes("grouped_experts")
    assert facts["warnings"] == []
    assert_stats(log, "weights/1.weight", [4, 12])
    assert log.scalar("gradients/total_2norm") == pytest.approx(np.linalg.norm([8, 3, 3]))


@NEW_TORCH
def test_gradients_that_await_the_other_replicas_are_left_out(meshes):
    facts, log = meshes("unreplicated")
    (warning,) = facts["warnings"]
    assert "had not reduced" in warning and [step for step, _ in log.series("gradients/total_2norm")] == [0]


@NEW_TORCH
def test_a_sharded_model_keeps_the_name_of_its_class(meshes):
    assert "activations/Net/mean" in meshes("unreplicated")[1].tags


@NEW_TORCH
def test_the_pass_in_which_a_pipeline_learns_its_shapes_does_not_count(meshes):
    facts, log = meshes("schedule")
    assert (facts["error"], facts["warnings"]) == (None, [])
    for rank in range(4):
        assert_stats(log, f"{rank}/activations/0", np.ones(24))


@NEW_TORCH
def test_a_pipeline_stage_is_not_blamed_for_the_gradient_it_receives(meshes):
    assert meshes("bad_stage")[0]["found"] == [1, 2, "1", "backward"]
    assert meshes("bad_loss")[0]["found"] == [1, 3, "(loss)", "backward"]


def test_copies_of_pipeline_stages_without_a_wrapper_count_once(meshes):
    facts, log = meshes("copied_stages")
    loss_of(model := Net(), batch(0)).backward()
    norm = 2**0.5 * torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9).item()
    assert facts["warnings"] == []
    assert [log.scalar("gradients/total_2norm"), log.scalar("vitals/gradient_2norm")] == pytest.approx([norm] * 2)


def test_a_row_that_all_ranks_broadcast_to_their_samples_counts_once(meshes):
    log = meshes("positions")[1]
    assert_stats(log, "activations/tokens", np.ones(24))
    assert_stats(log, "activations/positions", [0, 1, 2])
    assert_stats(log, "activations/chosen", np.arange(4).repeat(3))
