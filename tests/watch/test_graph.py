"""`compiled="graph"`: what is recorded inside torch.compile is what the eager model gives."""

import copy
import functools
import io
import math
import shutil

import pytest
import torch
from torch import nn
from torch.utils import checkpoint

from launching import JOBS, run
from lbsummary import Summary, SummaryWarning
from lbsummary._summary import recorder_of
from lbsummary.torch import tap, watch
from reading import Log

pytestmark = [
    pytest.mark.skipif(not hasattr(torch.library, "EffectType"), reason="this torch cannot keep a call in a graph"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch"),
]


class Gate(nn.Linear):
    def forward(self, x):
        logits = super().forward(x)
        scores, choices = logits.softmax(-1).topk(2)
        tap(self, "choices", choices)
        return logits, scores


class Root(nn.Module):
    """Its gradient is NaN at 0, and its output below that."""

    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.tensor(1.0))
        self.register_buffer("factor", torch.tensor(1.0))

    def forward(self, x):
        return (x.square() * self.factor + self.shift).sqrt()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.relu, self.root, self.gate = nn.Linear(4, 4), nn.ReLU(inplace=True), Root(), Gate(4, 4)
        self.register_buffer("glue", torch.tensor(0.0))

    def forward(self, x):
        logits, scores = self.gate(self.root(self.relu(self.up(x))) + self.glue)
        return x + logits * scores.sum(-1, keepdim=True)


class Stack(nn.Module):
    def __init__(self, around=lambda block, x: block(x)):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.head, self.around = nn.ModuleList([Block(), Block()]), nn.Linear(4, 2), around

    def forward(self, x):
        for block in self.blocks:
            x = self.around(block, x)
        return self.head(x)


def selectively(block, x):
    policy = functools.partial(checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    return checkpoint.checkpoint(block, x, use_reentrant=False, context_fn=policy)


def checkpointed(block, x):
    return checkpoint.checkpoint(block, x, use_reentrant=False)


def whole(model, **options):
    return torch.compile(model, fullgraph=True, **{"backend": "aot_eager"} | options)


def by_block(model, **options):
    for block in model.blocks:
        block.compile(fullgraph=True, **{"backend": "aot_eager"} | options)
    return model


def as_a_function(model, **options):
    return whole(lambda x: model(x), **options)


def graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def inputs(length=5):
    return torch.randn(3, length, 4, generator=torch.Generator().manual_seed(length), requires_grad=True)


def train(folder, model, forward, lengths, **options):
    """The log, and each step's output and gradients. The even steps are recorded."""
    results = []
    with Summary(folder) as summary, watch(model, summary, every=2, activation_gradients=True, **options) as watcher:
        for step, length in enumerate(lengths):
            with watcher.step(step, torch.arange(3 * length).view(3, length) % 4 > 0):
                (output := forward(inputs(length))).square().sum().backward()
            results.append([output, *(parameter.grad for parameter in model.parameters())])
            model.zero_grad()
    return Log(folder), results


@pytest.mark.parametrize(
    ("compiled", "around", "options"),
    [
        (whole, None, {}),
        (by_block, None, {}),
        (by_block, checkpointed, {}),
        (whole, selectively, {}),
        pytest.param(
            whole,
            checkpointed,
            {"backend": "inductor", "dynamic": True},
            marks=pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler"),
        ),
    ],
)
def test_the_numbers_are_the_eager_models(tmp_path, compiled, around, options):
    lengths, model = (5, 5, 7 if options else 5), Stack(around) if around else Stack()
    expected, _ = train(tmp_path / "eager", eager := Stack(), eager, lengths)
    log, results = train(tmp_path / "graph", model, compiled(model, **options), lengths, compiled="graph")
    assert graphs() == 1
    assert all(map(torch.equal, *results[:2]))
    assert set(log.tags) == set(expected.tags) > {"activations/blocks.1.gate.choices/mean"}
    for tag in [tag for tag in expected.tags if tag.startswith("activation")]:
        if tag.endswith("histogram"):
            assert log.histogram(tag).num == expected.histogram(tag).num, tag
        elif tag.endswith(("2norm", "mean")):
            assert dict(log.series(tag)) == pytest.approx(dict(expected.series(tag)), 1e-4, 1e-6), tag
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.filterwarnings("ignore::lbsummary.SummaryWarning")
@pytest.mark.parametrize("compiled", [whole, by_block, as_a_function])
def test_find_nan_names_the_layer(summary, compiled):
    model = Stack()
    block, forward, found = model.blocks[1], compiled(model), {}
    faults = {
        ("blocks.1.root", "forward"): {block.root.shift: -9.0},
        ("blocks.1", "forward"): {block.glue: math.nan},
        ("blocks.1.root", "backward"): {block.root.shift: 0.0, block.root.factor: 0.0},
        ("(loss)", "backward"): {},
    }
    with watch(model, summary, find_nan=True, compiled="graph") as watcher:
        for fault, changes in faults.items():
            block.glue.fill_(0.0), block.root.shift.fill_(1.0), block.root.factor.fill_(1.0), model.zero_grad()
            for buffer, value in changes.items():
                buffer.fill_(value)
            watcher._search.__init__(recorder_of(summary), watcher._options, watcher._runner.omissions)
            with watcher.step(len(found)):
                (forward(inputs()).sum() * (1.0 if changes else math.nan)).backward()
            summary.flush()
            found[fault] = watcher.first_nonfinite.module, watcher.first_nonfinite.phase
    assert list(found.values()) == list(faults) and graphs() == 1


def test_a_model_that_has_run_before_and_its_copies(summary, written):
    model = Stack()
    (forward := whole(model, backend="eager"))(inputs())
    with watch(model, summary, compiled="graph", gradients=False) as watcher, watcher.step(0):
        whole(Stack(), backend="eager")(inputs())  # Its graph has no hooks, and must not be taken for the model's.
        forward(inputs())
        whole(copy.deepcopy(model), backend="eager")(inputs())
        torch.save(model.blocks, io.BytesIO())
        assert "lbsummary" not in str(torch.export.export(model, (inputs(),)).graph)
    assert written().histogram("activations/blocks.0.up/histogram").num == inputs().numel()


def test_attention_is_left_out_with_a_warning(summary):
    model = nn.TransformerEncoderLayer(4, 2, 8)
    with pytest.warns(SummaryWarning, match='compiled="eager"'):
        with watch(model, summary, compiled="graph", attention=True) as watcher, watcher.step(0):
            whole(model, backend="eager")(inputs()).sum().backward()


def test_two_ranks_equal_one_process_on_a_padded_batch(tmp_path):
    pytest.importorskip("transformers")
    job = run(tmp_path, JOBS / "inside_ranks.py", launcher="torchrun", ranks=2, preload="torch._dynamo")
    alone = Log(tmp_path / "alone")
    for name in ("eager", "ddp", "fsdp2"):
        facts, log = job.result(name, 0), Log(tmp_path / name)
        assert (facts.get("message"), facts["warnings"]) == (None, []), name
        folders = ("activation", "attention") if name == "eager" else "activation"
        tags = [tag for tag in alone.tags if tag.startswith(folders) and tag.endswith(("2norm", "logit", "entropy"))]
        assert len(tags) > 40
        assert {tag: log.scalar(tag) for tag in tags} == pytest.approx({tag: alone.scalar(tag) for tag in tags}, 1e-4)
