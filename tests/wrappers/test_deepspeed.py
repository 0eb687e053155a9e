"""`watch` under DeepSpeed, against one process. `make test-wrappers` runs this folder."""

import numpy as np
import pytest
import torch

from jobs.models import Net, batch, loss_of
from jobs.zero_cases import CASES, STEPS
from launching import JOBS, run
from reading import Log, assert_stats


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("deepspeed"), {"DS_ACCELERATOR": "cpu"}
    return run(folder, JOBS / "deepspeed_stages.py", launcher="torchrun", ranks=2, env=env, timeout=900)


@pytest.mark.parametrize("watched", ["engine", "inner", "early"])
@pytest.mark.parametrize("stage", range(4))
def test_the_engine_or_its_model_is_watched_before_or_after_wrapping(job, stage, watched):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        optimizer.step()
        optimizer.zero_grad()
        loss_of(model, batch(step)).backward()
    facts, log = job.result(f"{watched}{stage}", 0), Log(job.folder / f"{watched}{stage}")
    assert (facts.get("message"), facts["found"]) == (None, [3, 1, "block.1", "forward"])
    for name, parameter in model.named_parameters():
        assert_stats(log, f"weights/{name}", parameter.detach(), rtol=1e-4)
        if parameter.requires_grad:
            assert_stats(log, f"gradients/{name}", parameter.grad, rtol=1e-4)
    *others, _verdict = facts["warnings"]
    assert others == []
    assert job.result(f"{watched}{stage}", 1)["warnings"] == []


@pytest.fixture(scope="module")
def zero(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zero")
    env = {"DS_ACCELERATOR": "cpu", "TORCHDYNAMO_DISABLE": "1", "LBSUMMARY_KERNEL": "numpy"}  # Nothing to compile.
    return run(folder, JOBS / "zero_gradients.py", launcher="torchrun", ranks=2, env=env, timeout=900)


def facts_of(job, name, warnings=()):
    """Rank 0's, of a scenario without an error, and with one warning for each of these phrases."""
    facts, other = job.result(name, 0), job.result(name, 1)
    assert (facts.get("message"), other.get("message"), other["warnings"]) == (None, None, [])
    assert len(facts["warnings"]) == len(warnings), facts["warnings"]
    assert all(phrase in warning for phrase, warning in zip(warnings, facts["warnings"], strict=True)), facts
    return facts


def values(log, tag, steps=range(STEPS)):
    assert [step for step, _ in log.series(tag)] == list(steps), tag
    return [value for _, value in log.series(tag)]


@pytest.mark.parametrize("name", CASES)
def test_gradients_are_those_of_one_process_on_the_whole_batch(zero, name):
    facts, log, model, totals = facts_of(zero, name), Log(zero.folder / name), Net(), []
    assert facts["watched"] == facts["unwatched"] and facts["is_restored"]
    assert min(facts["watched"]["collectives"]) > 0
    rtol = 0.05 if CASES[name].types else 1e-4  # The one process computes in float32.
    for step, weights in enumerate(torch.load(zero.folder / f"{name}.0.pt")):
        model.load_state_dict(weights)
        model.zero_grad()
        loss_of(model, batch(step)).backward()
        gradients = {key: p.grad for key, p in model.named_parameters() if p.requires_grad}
        totals.append(float(torch.cat([gradient.flatten() for gradient in gradients.values()]).norm()))
        for key, gradient in gradients.items():
            assert values(log, f"gradients/{key}/2norm")[step] == pytest.approx(float(gradient.norm()), rtol), key
    for key, gradient in gradients.items():
        # Under autocast, stage 3 has gathered the reference in float16.
        assert_stats(log, f"weights/{key}", weights[key], 1e-3 if name == "3-autocast" else 1e-6)
        assert log.histogram(f"gradients/{key}/histogram").num == gradient.numel()
        if not CASES[name].types:
            assert_stats(log, f"gradients/{key}", gradient, rtol)
    assert min(totals) > 0.2  # So they were clipped afterwards.
    np.testing.assert_allclose(values(log, "gradients/total_2norm"), totals, rtol)
    np.testing.assert_allclose(values(log, "vitals/gradient_2norm"), values(log, "gradients/total_2norm"), 1e-5)
    assert not any("norm.bias" in tag or "eval/" in tag for tag in log.tags if "gradient" in tag)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_bad_batch_is_named_with_its_step_and_rank(zero, stage):
    facts = facts_of(zero, f"bad{stage}")
    assert facts["found"] == [[45, "spike", 1]]
    assert bool(facts["skipped"]) == (stage == 2)  # Overflows under a loss scale are no finding.


@pytest.mark.parametrize(
    ("name", "warning", "kept"),
    [
        ("unoptimized", "its optimizer lacks", "last.weight"),
        ("muon", "Muon puts its updates", "last.bias"),
    ],
)
def test_what_cannot_be_read_is_left_out_with_one_warning(zero, name, warning, kept):
    facts_of(zero, name, [warning])
    tags = Log(zero.folder / name).tags
    assert not {"gradients/total_2norm", "vitals/gradient_2norm"} & tags
    assert {key for key in ("last.weight", "last.bias") if f"gradients/{key}/2norm" in tags} == {kept} - {None}


def test_gradients_are_read_as_the_engine_steps_if_they_are_not_reduced_before(zero):
    facts_of(zero, "unmanaged")
    expected = values(Log(zero.folder / "updates"), "gradients/total_2norm", range(2))
    np.testing.assert_allclose(
        values(Log(zero.folder / "unmanaged"), "gradients/total_2norm", range(2)), expected, 1e-5
    )


@pytest.mark.parametrize("style", ["nothing", "number"])
@pytest.mark.parametrize("name", ["0-accumulation", "1-fp16", "2-autocast", "2-offload", "3-fp16"])
def test_the_numbers_are_the_same_without_a_block(zero, name, style):
    facts = facts_of(zero, f"{name}-{style}")
    log, expected = Log(zero.folder / f"{name}-{style}"), Log(zero.folder / f"{name}-block")
    tags = [tag for tag in expected.tags if tag.endswith(("2norm", "loss")) and not tag.startswith("eval/")]
    assert {tag: log.series(tag) for tag in tags} == {tag: expected.series(tag) for tag in tags} and len(tags) > 20
    assert log.series("activation_gradients/last/max")[0][1] < 0.2, "a loss scale would make it about 10"
    assert facts["watched"] == zero.result(f"{name}-block", 0)["watched"]


def test_updates_are_left_out_with_one_warning(zero):
    facts_of(zero, "updates", ["updates= and optimizer_state= have recorded nothing"])
    assert not any(tag.startswith("updates/") for tag in Log(zero.folder / "updates").tags)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_transformers_callback(zero, stage):
    name, steps = f"trainer{stage}", (1, 2, 3)
    assert facts_of(zero, name)["stage"] == stage
    log = Log(zero.folder / name)
    for key, gradient in torch.load(zero.folder / f"{name}.0.pt").items():
        assert values(log, f"gradients/{key}/2norm", steps)[0] == pytest.approx(float(gradient.norm()), 1e-4), key
    for tag in ("gradients/total_2norm", "vitals/gradient_2norm"):
        np.testing.assert_allclose(values(log, tag, steps), values(log, "train/grad_norm", steps), 1e-5)
