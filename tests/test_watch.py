"""`watch` in one process."""

import functools

import pytest
import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from jobs.models import Net, Trap, batch, loss_of
from lbsummary import DummySummary, SummaryWarning
from lbsummary.debug import BlobType, Finding, Location
from lbsummary.torch import NonFinite, watch
from reading import assert_stats

QUIET = pytest.mark.filterwarnings("ignore::lbsummary.SummaryWarning")


@pytest.fixture(params=["host", "device"])
def anywhere(request):
    if request.param == "device":
        request.getfixturevalue("accelerator")


def names(log, kind):
    return {tag.split("/")[1] for tag in log.tags if tag.startswith(kind)}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("blocks", [1, 3])
def test_micro_batches_and_checkpoints_count_once(summary, written, anywhere, reentrant, blocks):
    model = Net(reentrant)
    with watch(model, summary, every=1, find_nan=True) as watcher:
        for part in batch(0).chunk(blocks):
            with watcher.step(0):
                for micro_batch in part.chunk(2):
                    loss_of(model, micro_batch).backward()
    log, first = written(), model.first(batch(0)).detach()
    assert_stats(log, "activations/first", first)  # Before the in-place ReLU.
    assert_stats(log, "activations/block.0", model.block[0](first.relu()).detach())
    assert_stats(log, "weights/first.weight", model.first.weight.detach())
    assert_stats(log, "gradients/first.weight", model.first.weight.grad)
    assert log.scalar("gradients/total_2norm") == pytest.approx(
        nn.utils.clip_grad_norm_(model.parameters(), 1e9).item()
    )
    assert watcher.first_nonfinite is None


def test_tied_frozen_unused_and_sparse(summary, written):
    model = nn.ModuleDict(
        {"embed": nn.Embedding(9, 4, sparse=True), "a": nn.Linear(4, 4), "b": nn.Linear(4, 4), "idle": nn.Linear(1, 1)}
    )
    model.b.weight = model.a.weight
    model.a.bias.requires_grad_(False)
    with watch(model, summary, find_nan=True) as watcher, watcher.step(0), torch.autocast("cpu", torch.bfloat16):
        output = model.b(model.a(model.embed(torch.tensor([1, 1, 5]))))
        output.sum().backward()
    log = written()
    assert names(log, "weights/") == {name for name, _ in model.named_parameters()}
    assert names(log, "gradients/") == {"embed.weight", "a.weight", "b.bias", "total_2norm"}
    assert_stats(log, "gradients/embed.weight", model.embed.weight.grad.to_dense())
    assert_stats(log, "activations/b", output.detach().float())


def test_choices_and_an_optimizer_inside_the_block(summary, written):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with watch(model, summary, every=2, include=["block.*"], weights=False) as watcher:
        for step in range(3):
            with watcher.step(step):
                loss_of(model, batch(step) / 9).backward()
                gradient = model.block[0].bias.grad.clone()
                optimizer.step()
                optimizer.zero_grad()
    log = written()
    assert names(log, "activations/") == {"block.0", "block.1", "block.2"} and not names(log, "weights/")
    assert [step for step, _ in log.series("gradients/block.0.bias/mean")] == [0, 2]
    assert_stats(log, "gradients/block.0.bias", gradient)


def test_hooks_come_off(summary, written):
    model = Net()
    with watch(model, summary, every=1, find_nan=True) as watcher, pytest.raises(KeyError), watcher.step(0):
        raise KeyError
    with watcher.step(1):
        loss_of(model, batch(0)).backward()
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert not _global_optimizer_post_hooks
    assert not written().tags


@pytest.mark.parametrize(
    ("options", "work", "words"),
    [
        ({}, lambda model: model(batch(0)), "no gradients"),
        ({"gradients": False}, lambda model: None, "no forward pass"),
        ({"include": ["frist*"], "gradients": False}, lambda model: None, "matches no name"),
    ],
)
def test_seeing_nothing_is_never_silent(summary, monkeypatch, options, work, words):
    monkeypatch.setattr("lbsummary.torch._watcher._has_compiled", lambda: False)
    model = Net()
    with watch(model, summary, **options) as watcher, pytest.warns(SummaryWarning, match=words), watcher.step(0):
        work(model)


@pytest.mark.parametrize("how", ["wrapped", "in place", "function", "function, compiled before"])
def test_compile_says_what_it_hides(summary, written, how):
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(5, 3), nn.Tanh())
    if how == "in place":
        model.compile(backend="aot_eager", fullgraph=False)
    call = (
        model
        if how == "in place"
        else torch.compile(model if how == "wrapped" else lambda x: model(x), backend="aot_eager", fullgraph=True)
    )
    if how.endswith("before"):
        call(batch(0))
    watcher = watch(call if how == "wrapped" else model, summary, every=1, find_nan=True)
    with watcher, pytest.warns(SummaryWarning, match="cannot see inside torch.compile") as caught:
        for step in range(2):
            with watcher.step(step):
                call(batch(0)).sum().backward()
    assert sum(warning.category is SummaryWarning for warning in caught) == 1
    assert_stats(written(), "gradients/0.weight", model[0].weight.grad)


def test_selective_checkpointing_does_not_notice(summary, written):
    model = nn.Sequential(nn.Linear(5, 3), nn.Tanh(), nn.Linear(3, 3))
    contexts = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.PREFER_SAVE)
    with watch(model, summary, find_nan=True) as watcher, watcher.step(0):
        checkpoint(model, batch(0), use_reentrant=False, context_fn=contexts).sum().backward()
    assert_stats(written(), "activations/2", model(batch(0)).detach())


@QUIET
def test_debug_information(summary, anywhere):
    model = Net()
    model.block[1].armed = "backward"
    with watch(model, summary) as watcher:
        assert len(watcher.debug_information()) == 0
        with watcher.step(0):
            loss_of(model, batch(0)).backward()
    report = watcher.debug_information()
    weight, _, output, relu, *_ = report
    assert (weight.name, weight.size, weight.blob_type) == ("first.weight", (8, 5), BlobType.PARAM)
    assert (output.name, output.location, output.diff_nan_count > 0) == ("first", Location.TOP, True)
    assert output.data_min == model.first(batch(0)).min().item() and relu.data_min == 0
    assert report.detect_last_nan() == Finding("block.0", "diff nan")
    summary.close()


def hunt(summary, model, steps, prepare, scaler=None, loss=loss_of):
    """What `first_nonfinite` is after each step."""
    optimizer, found = torch.optim.SGD(model.parameters(), lr=0.01), []
    with watch(model, summary, every=999, find_nan=True) as watcher:
        for step in range(1, steps + 1):
            prepare(step)
            with watcher.step(step):
                value = loss(model, batch(step))
                (scaler.scale(value) if scaler else value).backward()
            (scaler.step(optimizer), scaler.update()) if scaler else optimizer.step()
            optimizer.zero_grad()
            summary.flush()
            found.append(watcher.first_nonfinite)
    return found


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("armed", "phase"), [("forward", "forward"), ("inf", "forward"), ("backward", "backward")])
def test_find_nan(summary, anywhere, reentrant, armed, phase):
    model = Net(reentrant)
    with pytest.warns(SummaryWarning, match="step 2 on rank 0") as caught:
        found = hunt(summary, model, 4, lambda step: setattr(model.block[1], "armed", armed if step == 2 else None))
    assert found == [None] + [NonFinite(2, 0, "block.1", phase)] * 3 and len(caught) == 1


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores, self.softmax, self.trap = nn.Linear(5, 4), nn.Softmax(-1), Trap()
        self.divisor = 1

    def forward(self, x, mask):
        return self.trap(self.softmax(self.scores(x) + mask) / self.divisor)


class Log(nn.Module):
    def forward(self, x):
        return x.relu().log()


@QUIET
@pytest.mark.parametrize(
    ("owner", "name", "value", "culprit"), [("trap", "armed", "forward", "trap"), ("", "divisor", 0, "Masked")]
)
def test_a_mask_does_not_hide_the_cause(summary, owner, name, value, culprit):
    model, mask = Masked(), torch.full((4, 4), -torch.inf).triu(1)
    prepare = lambda step: step == 3 and setattr(model.get_submodule(owner), name, value)  # noqa: E731
    found = hunt(summary, model, 3, prepare, loss=lambda model, x: model(x, mask=mask).square().mean())
    assert found == [None, None, NonFinite(3, 0, culprit, "forward")]


@QUIET
@pytest.mark.parametrize("after", [[], [nn.Dropout(0.1), nn.Linear(4, 4)]])
def test_a_minus_inf_that_does_harm_is_the_cause(summary, after):
    assert hunt(summary, nn.Sequential(nn.Linear(5, 4), Log(), *after), 1, id) == [NonFinite(1, 0, "1", "forward")]


@QUIET
def test_a_bad_loss_and_bad_weights_are_told_apart(summary):
    model = Net()
    assert hunt(summary, model, 1, id, loss=lambda *both: loss_of(*both) * torch.nan) == [
        NonFinite(1, 0, "(loss)", "backward")
    ]
    assert hunt(summary, model, 1, id) == [NonFinite(1, 0, "first", "weights")]


@QUIET
@pytest.mark.parametrize(("armed", "steps"), [("forward", 6), ("backward", 26)])
def test_steps_that_a_scaler_skips_do_not_hide_the_cause(summary, armed, steps):
    model, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2.0**-6)

    def loss(model, inputs):
        with torch.autocast("cpu", torch.float16):
            return model(inputs).float().square().mean()

    def prepare(step):
        model.block[1].armed = armed if step >= 6 else None
        if step == 6:
            assert scaler.get_scale() < 2.0**24
            scaler.set_backoff_factor(0.5)

    found = hunt(summary, model, steps, prepare, scaler, loss)
    assert found[:5] == [None] * 5 and (found[-1].module, found[-1].phase) == ("block.1", armed)
    scaler._scale = None  # Later tests must not find it.


def test_the_dummy_hooks_nothing():
    model = Net()
    with pytest.warns(SummaryWarning, match="dummy"):
        watcher = watch(model, DummySummary(), find_nan=True)
    with watcher, watcher.step(0):
        assert not any(module._forward_hooks for module in model.modules())
