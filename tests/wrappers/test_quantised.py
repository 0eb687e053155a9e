"""Quantised weights under a trained head. `make test-wrappers` runs this folder."""

import bitsandbytes as bnb
import pytest
import torch
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_, to_nf4

from lbsummary import SummaryWarning
from lbsummary.torch import watch
from reading import assert_stats


class NF4Linear(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(to_nf4(torch.randn(64, 64), 64, 16), requires_grad=False)

    def forward(self, x):
        return x @ self.weight.get_original_weight().T


def torchao_int8():
    quantize_(layer := nn.Linear(64, 64, bias=False), Int8WeightOnlyConfig())
    return layer


LAYERS = {
    "4-bit": lambda: bnb.nn.Linear4bit(64, 64, False, quant_type="nf4").to("cpu"),
    "4-bit in bfloat16": lambda: bnb.nn.Linear4bit(64, 64, False, quant_type="nf4", quant_storage=torch.bfloat16).to(
        "cpu"
    ),
    "8-bit": lambda: bnb.nn.Linear8bitLt(64, 64, False, has_fp16_weights=False).to("cpu"),
    "torchao NF4": NF4Linear,
    "torchao int8": torchao_int8,
}


@pytest.mark.parametrize("kind", LAYERS)
def test_codes_are_not_taken_for_values(summary, written, kind):
    model = nn.Sequential(LAYERS[kind](), nn.Linear(64, 2))
    with pytest.warns(SummaryWarning, match="'weights/0.weight' is left out") as caught:
        with watch(model, summary, every=1, find_nan=True) as watcher:
            for step in range(2):
                with watcher.step(step):
                    model(torch.randn(4, 64)).sum().backward()
    log = written()
    assert sum(warning.category is SummaryWarning for warning in caught) == 1 and watcher.first_nonfinite is None
    assert not any(tag.startswith("weights/0.") for tag in log.tags) and "activations/0/mean" in log.tags
    assert_stats(log, "gradients/1.weight", model[1].weight.grad)


@pytest.mark.parametrize("kind", LAYERS)
def test_a_recording_call_refuses_them(summary, kind):
    with pytest.raises((TypeError, ValueError), match="tag 'w'"):
        summary.reduce_stats("w", LAYERS[kind]().weight, 0)


def test_the_state_of_an_8_bit_optimizer_is_left_out(summary, written):
    model = nn.Linear(128, 64)
    optimizer = bnb.optim.Adam8bit(model.parameters())
    with pytest.warns(SummaryWarning, match="8-bit"), watch(model, summary, optimizer_state=True) as watcher:
        with watcher.step(0):
            model(torch.randn(4, 128)).sum().backward()
        optimizer.step()
    log = written()
    assert not any(tag.startswith("optimizer/weight/") for tag in log.tags)
    assert_stats(log, "optimizer/bias/state1", optimizer.state[model.bias]["state1"])
