"""`watch` under DeepSpeed, against one process. `make test-wrappers` runs this folder."""

import pytest
import torch

from jobs.models import Net, batch, loss_of
from launching import JOBS, run
from reading import Log, assert_stats


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("deepspeed"), {"DS_ACCELERATOR": "cpu"}
    return run(folder, JOBS / "deepspeed_stages.py", launcher="torchrun", ranks=2, env=env, timeout=900)


@pytest.mark.parametrize("watched", ["engine", "inner", "early"])
@pytest.mark.parametrize("stage", range(4))
def test_each_number_is_right_or_left_out(job, stage, watched):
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
        if stage == 0 and parameter.requires_grad:
            assert_stats(log, f"gradients/{name}", parameter.grad, rtol=1e-4)
    assert any(tag.startswith("gradients/") for tag in log.tags) == (stage == 0)
    *others, _verdict = facts["warnings"]
    if watched == "early":  # Its first block ran before the model had a wrapper.
        assert "before/weights at step -2, but no wrapper" in others.pop()
    assert [f"ZeRO stage {stage}" in warning for warning in others] == [True] * (stage > 0), others
    assert job.result(f"{watched}{stage}", 1)["warnings"] == []
