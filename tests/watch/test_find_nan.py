"""`watch(find_nan=True)` in one process."""

import pickle
import types
from collections import OrderedDict

import pytest
import torch
from torch import nn

from jobs.models import Net, Trap, batch, loss_of
from lbsummary import SummaryWarning
from lbsummary.torch import NonFinite, NonFiniteError, watch

QUIET = pytest.mark.filterwarnings("ignore::lbsummary.SummaryWarning")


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
    assert found == [None] + [NonFinite(2, 0, "block.1", phase)] * 3
    assert [warning.category for warning in caught].count(SummaryWarning) == 1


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


class Wired(nn.Module):
    """Its forward pass is the given function of itself and its inputs."""

    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.text, self.fc = wiring, nn.Embedding(3, 4), nn.Linear(5, 4)

    def forward(self, *inputs):
        return self.wiring(self, *inputs)


@QUIET
@pytest.mark.parametrize(
    ("wiring", "value", "culprit"),
    [
        (lambda self, x: self.fc(x.flatten(0, 1)), -torch.inf, ("fc", "input")),
        (lambda self, x: self.text(torch.tensor(1)) * self.fc(x), torch.nan, ("fc", "input")),
        (lambda self, x: torch.distributions.Normal(self.fc(x) * torch.nan, 1, False), 0, ("Wired", "forward")),
    ],
)
def test_the_culprit_among_functions_and_branches(summary, anywhere, wiring, value, culprit):
    def loss(model, x):
        x[0, 0, 0] = value
        output = model(x)
        return getattr(output, "loc", output).square().mean()

    assert hunt(summary, Wired(wiring), 1, id, loss=loss) == [NonFinite(1, 0, *culprit)]


@QUIET
def test_a_masked_output_in_a_skipped_step_does_not_hide_the_cause(summary):
    model = Wired(lambda self, x: self.fc(x).masked_fill(torch.arange(4) == 3, -torch.inf))
    scaler, spoiled = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2.0**-20), []

    def loss(model, x):
        with torch.autocast("cpu", torch.float16):
            return -model(x * torch.nan if spoiled else x).float().log_softmax(-1)[..., 0].mean()

    found = hunt(summary, model, 3, lambda step: step == 3 and spoiled.append(step), scaler, loss)
    assert found == [None, None, NonFinite(3, 0, "fc", "input")] and scaler.get_scale() < 1


@QUIET
def test_a_whole_step_inside_the_block(summary, anywhere):
    model = Net()
    model.block[1].armed = "forward"
    with watch(model, summary, find_nan=True) as watcher, watcher.step(1):
        loss_of(model, batch(0)).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        summary.flush()
        assert watcher.first_nonfinite == NonFinite(1, 0, "block.1", "forward")


class Labelled(nn.Module):
    """NaN marks a missing label."""

    def __init__(self):
        super().__init__()
        self.fc, self.trap, self.error = nn.Linear(5, 1), Trap(), nn.MSELoss()
        self.shift, self.divisor, self.masks = nn.Identity(), 1, "before"

    def forward(self, x, labels):
        output, labels = self.trap(self.fc(x)) / self.divisor, self.shift(labels * 1)
        if self.masks == "after":  # The loss is finite, but its gradient is not.
            return (output - labels).square().where(labels.isfinite(), 0).mean()
        known = labels.isfinite() if self.masks else slice(None)
        return self.error(output[known], labels[known]), labels + 1


def labelled_loss(model, x):
    output = model(x, x[..., :1].where(x[..., :1] > 0, torch.nan))
    return output[0] if isinstance(output, tuple) else output


@QUIET
@pytest.mark.parametrize(
    ("owner", "name", "value", "when", "culprit"),
    [
        ("trap", "armed", "forward", 3, ("trap", "forward")),
        ("trap", "armed", "forward", 1, ("trap", "forward")),
        ("trap", "armed", "backward", 3, ("trap", "backward")),
        ("", "divisor", 0, 3, ("Labelled", "forward")),
        ("", "masks", None, 1, ("fc", "input")),
        ("", "masks", "after", 1, ("fc", "input")),
    ],
)
def test_labels_that_are_masked_out_do_no_harm(summary, anywhere, owner, name, value, when, culprit):
    model = Labelled()
    prepare = lambda step: step == when and setattr(model.get_submodule(owner), name, value)  # noqa: E731
    assert hunt(summary, model, when, prepare, loss=labelled_loss) == [None] * (when - 1) + [
        NonFinite(when, 0, *culprit)
    ]


@QUIET
def test_a_running_variance_that_overflows_is_found(summary, anywhere):
    model, scales = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(5, 2)), []
    model.register_buffer("unset", torch.tensor([torch.inf, torch.nan]))
    loss = lambda model, x: loss_of(model, x * scales[-1])  # noqa: E731
    found = hunt(summary, model, 3, lambda step: scales.append(1e20 if step == 3 else 1), loss=loss)
    assert found == [None, None, NonFinite(3, 0, "0", "forward")]


@QUIET
def test_a_bad_input_that_makes_the_model_raise_is_the_cause(summary):
    model = Wired(lambda self, x: torch.distributions.Normal(self.fc(x), 1, validate_args=True))
    with watch(model, summary, find_nan=True) as watcher, pytest.raises(ValueError, match="loc"), watcher.step(1):
        model(batch(0) * torch.nan)
    summary.flush()
    assert watcher.first_nonfinite == NonFinite(1, 0, "fc", "input")


def test_the_verdict_ends_the_one_warning_of_a_flush(summary):
    model = Net()
    model.block[1].armed = "forward"
    with watch(model, summary, find_nan=True) as watcher, watcher.step(0):
        loss_of(model, batch(0)).backward()
    with pytest.warns(SummaryWarning) as caught:
        summary.flush()
    (lines,) = [str(warning.message).splitlines() for warning in caught]
    assert len(lines) == 6 and lines[-1] == str(NonFinite(0, 0, "block.1", "forward"))


@QUIET
@pytest.mark.parametrize("wait", [True, False])
def test_stop_on_nan_spares_the_steps_that_a_named_scaler_skips(summary, written, anywhere, wait):
    model, scaler = Net(), types.SimpleNamespace(is_enabled=lambda: True)
    with watch(model, summary, stop_on_nan=True, scaler=scaler) as watcher, pytest.raises(NonFiniteError) as raised:
        for step in range(1, 5000):
            model.block[1].armed = {1: "backward", 3: "forward"}.get(step)
            model.zero_grad()
            with watcher.step(step):
                loss_of(model, batch(0)).backward()
            summary.flush(wait=wait)
    assert pickle.loads(pickle.dumps(raised.value)).first == NonFinite(3, 0, "block.1", "forward")
    assert str(raised.value) in written().text("lbsummary/first_nonfinite") and (step == 3 or not wait)


@QUIET
def test_only_a_scaler_that_is_used_for_this_model_excuses_it(summary):
    other, scale = torch.amp.GradScaler("cpu"), torch.amp.GradScaler.scale
    other.scale(loss_of(Net(), batch(0))).backward()
    model = Net()
    model.block[1].armed = "backward"
    with watch(model, summary, find_nan=True) as watcher:
        with watcher.step(0):
            loss_of(model, batch(0)).backward()
        other.scale(torch.ones(1))
        summary.flush()
    assert watcher.first_nonfinite == NonFinite(0, 0, "block.1", "backward")
    assert [anomaly.kind for anomaly in watcher.anomalies] == ["nonfinite"] and torch.amp.GradScaler.scale is scale


@QUIET
def test_a_bad_gradient_scans_no_heap(summary, monkeypatch):
    """A list of all objects holds the program's half-built tuples, which then raise SystemError."""
    monkeypatch.setattr("gc.get_objects", lambda: pytest.fail("the heap is scanned"))
    model = Net()
    model.block[1].armed = "backward"
    with watch(model, summary, find_nan=True) as watcher, watcher.step(0):
        loss_of(model, batch(0)).backward()
    summary.flush()
    assert watcher.first_nonfinite.module == "block.1"


@QUIET
@pytest.mark.parametrize(("bad", "expected"), [({0: "backward", 3: "backward"}, 1), ({2: "inf", 3: "inf"}, 3)])
def test_steps_that_go_back_within_one_flush(summary, written, bad, expected):
    model = Net()
    with watch(model, summary, every=999, find_nan=True) as watcher:
        for count, step in enumerate([1, 2, 3] * 2):
            model.block[1].armed = bad.get(count)
            model.zero_grad()
            with watcher.step(step):
                loss_of(model, batch(0)).backward()
    summary.reduce_scalar("later", 1, 0)
    assert written().scalar("later") == 1 and watcher.first_nonfinite.step == expected


class Box:
    def __init__(self, tensor):
        self.value = tensor


class SlottedBox:
    __slots__ = ("value",)
    __init__ = Box.__init__


class SealedBox:
    """Shows its tensor to no inspection."""

    def __init__(self, tensor):
        self.get = lambda: tensor

    value = property(lambda self: self.get())


class Boxing(Trap):
    def forward(self, x):
        return self.box(super().forward(x))


class Unboxing(nn.Module):
    def forward(self, box):
        return box.value * 2


@pytest.mark.parametrize("opened_by", ["parent", "layer"])
@pytest.mark.parametrize(("box", "culprit"), [(Box, "boxing"), (SlottedBox, "boxing"), (SealedBox, "(unseen code)")])
def test_a_tensor_in_an_object_of_its_own(summary, written, box, culprit, opened_by):
    unbox = (lambda self, box: box.value) if opened_by == "parent" else lambda self, box: self.unboxing(box)
    model = Wired(lambda self, x: unbox(self, self.boxing(self.fc(x))) + 1)
    model.boxing, model.unboxing = Boxing(), Unboxing()
    model.boxing.box = box
    with pytest.warns(SummaryWarning) as caught, watch(model, summary, every=2, find_nan=True) as watcher:
        for step in range(2):
            model.boxing.armed = "forward" if step else None
            with watcher.step(step):
                loss_of(model, batch(0)).backward()
        log = written()
    assert watcher.first_nonfinite == NonFinite(1, 0, culprit, "forward")
    if box is SealedBox:
        assert "'activations/boxing' is left out: no tensor is found" in str(caught[0].message)
        assert "code that find_nan cannot see" in str(watcher.first_nonfinite)
    else:
        assert log.scalar("activations/boxing/mean") == pytest.approx(model.fc(batch(0)).mean().item())


def inner_loss(model, x):
    kept = []
    with model.first.register_forward_hook(lambda *hooked: kept.append(hooked[2])):
        return loss_of(model, x) + (kept[0] * 0).sqrt().sum()


def gradient_penalty(model, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    return (slope * 0).sqrt().sum()


def spoiled_by_a_hook(model, x):
    model.first.weight.register_hook(lambda gradient: gradient * torch.nan)
    return loss_of(model, x)


def checkpointed_code(model, x):
    def passes(x):
        hidden = model.first(x)
        return model.last(hidden + (hidden * 0).sqrt())

    return torch.utils.checkpoint.checkpoint(passes, x.requires_grad_(), use_reentrant=True).sum()


@QUIET
@pytest.mark.parametrize(
    "loss",
    [
        inner_loss,
        gradient_penalty,
        spoiled_by_a_hook,
        checkpointed_code,
        pytest.param(lambda model, x: loss_of(model, x) + (model.first.weight * 0).sqrt().sum(), id="weight penalty"),
    ],
)
def test_no_layer_is_blamed_for_the_gradient_of_other_code(summary, anywhere, loss):
    model = nn.Sequential(OrderedDict(first=nn.Linear(5, 4), act=nn.Tanh(), last=nn.Linear(4, 2)))
    assert hunt(summary, model, 1, id, loss=loss) == [NonFinite(1, 0, "(unseen code)", "backward")]


@QUIET
def test_no_layer_is_blamed_for_a_gradient_that_is_spoiled_after_the_backward_pass(summary):
    with watch(model := Net(), summary, find_nan=True) as watcher, watcher.step(0):
        loss_of(model, batch(0)).backward()
        model.first.bias.grad /= 0
    summary.flush()
    assert watcher.first_nonfinite == NonFinite(0, 0, "(unseen code)", "backward")


@QUIET
@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
def test_a_parent_is_not_blamed_for_a_scripted_layer(summary):
    model = nn.Sequential(nn.Linear(5, 4), torch.jit.script(Log()), nn.Linear(4, 4))
    assert hunt(summary, model, 1, id) == [NonFinite(1, 0, "(unseen code)", "forward")]
