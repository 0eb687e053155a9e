"""The exact checks of a training loop in one process, each beside what looks the same and is harmless."""

import copy
import math
from collections import OrderedDict

import pytest
import torch
from torch import nn

from lbsummary import Summary
from lbsummary._cli import main
from lbsummary.torch import watch
from reading import Log

pytestmark = pytest.mark.filterwarnings("ignore:watch saw no gradients")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 1)
        self.dropout, self.cut = nn.Dropout(0.1), lambda x: x

    def forward(self, x):
        return self.head(self.dropout(self.cut(self.second(self.first(x).tanh())).tanh()))


class Loop:
    """A healthy one. A case changes its parts."""

    def __init__(self):
        torch.manual_seed(0)
        self.model, self.steps, self.step = Network(), 40, 0
        self.optimizer = torch.optim.Adam(self.model.parameters(), 1e-3)

    def before(self):
        pass

    def clear(self):
        self.optimizer.zero_grad()

    def backward(self):
        x = torch.randn(64, 4)
        (self.model(x) - x[:, :1]).square().mean().backward()

    def update(self):
        self.optimizer.step()

    def run(self, folder, resume_step=None, **options):
        with Summary(folder, resume_step=resume_step) as summary:
            watcher = watch(self.model, summary, **options)
            for self.step in range(self.steps):  # noqa: B020
                self.before()
                self.clear()
                self.backward()
                self.update()
        return watcher.anomalies


class ByHand(Loop):
    def __init__(self):
        super().__init__()
        self.optimizer = None

    def clear(self):
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.grad.data.zero_()

    def update(self):
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter.grad /= 2
                parameter -= 1e-3 * parameter.grad


class OwnOptimizer(torch.optim.Optimizer):
    """It applies the sum of `period` gradients, and then keeps `kept` of it."""

    def __init__(self, parameters, period=1, kept=None):
        super().__init__(parameters, {"lr": 1e-3})
        self.period, self.kept, self.calls = period, kept, 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for parameter in self.param_groups[0]["params"] if self.calls % self.period == 0 else ():
            parameter -= 1e-3 * parameter.grad
            if self.kept is not None:
                parameter.grad *= self.kept


class NeverClears(Loop):
    def clear(self):
        pass


class StopsClearing(Loop):
    def clear(self):
        if self.step < 20:
            self.optimizer.zero_grad(set_to_none=False)


class ClearsOnlySome(Loop):
    def clear(self):
        self.model.first.zero_grad()
        self.model.second.zero_grad()


class NeverClearsByHand(ByHand):
    clear = NeverClears.clear


class NeverClearsWithItsOwn(NeverClears):
    def __init__(self):
        super().__init__()
        self.optimizer = OwnOptimizer(self.model.parameters())


class StaysInEval(Loop):
    def before(self):
        if self.step == 10:
            with torch.no_grad():
                self.model.eval()(torch.randn(8, 4))


class StaysInEvalByHand(ByHand):
    before = StaysInEval.before


class Detaches(Loop):
    def before(self):
        self.model.cut = torch.Tensor.detach


class DetachesLater(Loop):
    def before(self):
        if self.step == 19:
            self.model.cut = torch.Tensor.detach


class CutsItsLossOff(Loop):
    def backward(self):
        self.model(torch.randn(64, 4)).mean().detach().requires_grad_().backward()


class ClearsBeforeTheUpdate(Loop):
    def update(self):
        self.optimizer.zero_grad()
        self.optimizer.step()


class RateFallsToZero(Loop):
    def before(self):
        self.optimizer.param_groups[0]["lr"] = 1e-3 * max(1 - self.step / 5, 0)


class StepsAnotherModel(Loop):
    def __init__(self):
        super().__init__()
        self.model = copy.deepcopy(self.model)


class NeverSteps(Loop):
    def update(self):
        pass


@pytest.mark.parametrize(
    ("loop", "kind", "step", "name", "words"),
    [
        (NeverClears, "stale_gradients", 1, "gradients/", "zero_grad()"),
        (StopsClearing, "stale_gradients", 20, "gradients/", "applied at step 19"),
        (ClearsOnlySome, "stale_gradients", 1, "gradients/head.", "zero_grad()"),
        (NeverClearsByHand, "stale_gradients", 1, "gradients/", "zero_grad()"),
        (NeverClearsWithItsOwn, "stale_gradients", 1, "gradients/", "zero_grad()"),
        (StaysInEval, "eval_mode", 10, "activations/dropout", "train()"),
        (StaysInEvalByHand, "eval_mode", 10, "activations/dropout", "Dropout"),
        (Detaches, "detached", 0, "gradients/second.weight", "first"),
        (DetachesLater, "detached", 19, "gradients/second.weight", "16 steps"),
        (CutsItsLossOff, "detached", 0, "gradients/head.weight", "No layer has one"),
        (ClearsBeforeTheUpdate, "detached", 0, "gradients/head.weight", "No layer has one"),
        (RateFallsToZero, "stuck", 5, "weights/", "learning rate is 0"),
        (StepsAnotherModel, "stuck", 0, "weights/", "no optimizer holds"),
        (NeverSteps, "stuck", 0, "weights/", "never steps"),
    ],
)
def test_a_mistake_is_one_line_that_is_printed_and_stored(tmp_path, capsys, anywhere, loop, kind, step, name, words):
    (found,) = loop().run(tmp_path)
    assert (found.step, found.kind, found.rank) == (step, kind, None)
    assert found.name.startswith(name) and words in found.evidence
    assert capsys.readouterr().err.count(f"  {kind}  ") == 1
    assert main(["show", str(tmp_path)]) == 1 and kind in capsys.readouterr().out


class Accumulates(Loop):
    def clear(self):
        if self.step % 20 == 0:
            self.optimizer.zero_grad(set_to_none=False)

    def update(self):
        if self.step % 20 == 19:
            self.optimizer.step()


class ClearsThroughData(Loop):
    clear = ByHand.clear


class ClearsAfterTheForwardPass(NeverClears):
    def backward(self):
        loss = self.model(torch.randn(64, 4)).square().mean()
        self.optimizer.zero_grad(set_to_none=False)
        loss.backward()


class OptimizerAddsUp(NeverClears):
    def __init__(self):
        super().__init__()
        self.optimizer = OwnOptimizer(self.model.parameters(), period=4, kept=0.0)


class OptimizerKeepsMomentumThere(NeverClears):
    def __init__(self):
        super().__init__()
        self.optimizer = OwnOptimizer(self.model.parameters(), kept=0.5)


class Adversarial(Loop):
    """The generator's backward pass adds to the critic's applied gradients, which are cleared only later."""

    def __init__(self):
        super().__init__()
        self.model = nn.ModuleDict(OrderedDict(generator=nn.Linear(4, 4), critic=Network()))
        self.optimizer, self.other = (torch.optim.Adam(part.parameters(), 1e-3) for part in self.model.values())

    def backward(self):
        self.other.zero_grad(set_to_none=False)
        fake = self.model.generator(torch.randn(64, 4))
        self.model.critic(fake.detach()).sigmoid().mean().backward()
        self.other.step()
        (1 - self.model.critic(fake).sigmoid()).mean().backward()


class AlwaysInEval(Loop):
    def before(self):
        self.model.eval()


class FreezesItsDropout(Loop):
    def before(self):
        self.model.dropout.train(self.step < 10)


class InEvalWithoutDropout(StaysInEval):
    def __init__(self):
        super().__init__()
        self.model.dropout.p = 0.0


class AttacksInEval(Loop):
    def before(self):
        self.model.eval()
        self.backward()
        self.model.train()


class Frozen(Detaches):
    def __init__(self):
        super().__init__()
        self.model.first.requires_grad_(False)
        self.model.second.requires_grad_(False)


class FrozenByNoGrad(Loop):
    def backward(self):
        with torch.no_grad():
            features = self.model.second(self.model.first(torch.randn(64, 4)))
        self.model.head(features).square().mean().backward()


class HasASpareLayer(Loop):
    def __init__(self):
        super().__init__()
        self.model.spare = nn.Linear(2, 2)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 1e-3)


class TrainsItsTrunkInTurns(Loop):
    def before(self):
        self.model.cut = torch.Tensor.detach if self.step % 10 else torch.Tensor.clone


class TrainsItsTrunkLate(Loop):
    def before(self):
        self.model.cut = torch.Tensor.detach if self.step < 25 else torch.Tensor.clone


class WarmsUpFromZero(Loop):
    def before(self):
        self.optimizer.param_groups[0]["lr"] = 1e-3 * (self.step // 20)


class EndsAtZero(Loop):
    def before(self):
        self.optimizer.param_groups[0]["lr"] = 1e-3 * max(1 - self.step / 35, 0)


class HasMasterWeights(Loop):
    def __init__(self):
        super().__init__()
        self.master = copy.deepcopy(self.model)
        self.optimizer = torch.optim.Adam(self.master.parameters(), 1e-3)

    def clear(self):
        self.model.zero_grad()

    def update(self):
        for own, master in zip(self.model.parameters(), self.master.parameters(), strict=True):
            master.grad = own.grad
        self.optimizer.step()
        for own, master in zip(self.model.parameters(), self.master.parameters(), strict=True):
            own.data.copy_(master)


@pytest.mark.parametrize(
    "loop",
    [
        *(Loop, ByHand, Accumulates, ClearsThroughData, ClearsAfterTheForwardPass, Adversarial),
        *(OptimizerAddsUp, OptimizerKeepsMomentumThere),
        *(AlwaysInEval, FreezesItsDropout, InEvalWithoutDropout, AttacksInEval),
        *(Frozen, FrozenByNoGrad, HasASpareLayer, TrainsItsTrunkInTurns, TrainsItsTrunkLate),
        *(WarmsUpFromZero, EndsAtZero, HasMasterWeights),
    ],
)
def test_silent_on(tmp_path, anywhere, loop):
    assert loop().run(tmp_path) == []


@pytest.mark.parametrize(
    ("make", "keeps_a_state"),
    [
        (torch.optim.AdamW, True),
        (torch.optim.Adagrad, True),
        (lambda parameters: torch.optim.SGD(parameters, momentum=0.9), True),
        (torch.optim.SGD, False),
    ],
)
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_resume_without_the_optimizers_state(tmp_path, make, keeps_a_state, is_loaded):
    loop = Loop()
    loop.steps, loop.optimizer = 5, make(loop.model.parameters())
    assert loop.run(tmp_path) == []
    saved, loop.optimizer = loop.optimizer.state_dict(), make(loop.model.parameters())
    if is_loaded:
        loop.optimizer.load_state_dict(saved)
    found = [(anomaly.step, anomaly.kind) for anomaly in loop.run(tmp_path, resume_step=5)]
    assert found == ([(5, "reset")] if keeps_a_state and not is_loaded else [])


def test_updates_without_a_backward_pass_are_steps(tmp_path):
    (loop := CutsItsLossOff()).run(tmp_path)
    norm = pytest.approx(loop.model.head.weight.norm().item())
    assert Log(tmp_path).series("weights/head.weight/2norm") == [(step, norm) for step in (0, 1, 2, 4, 8, 16, 32)]


def test_a_generator_that_is_trained_on_its_detached_output(tmp_path):
    loop = Adversarial()
    loop.model.generator.register_forward_hook(lambda _module, _inputs, output: output.detach())
    assert [found[1:3] for found in loop.run(tmp_path)] == [("gradients/generator.weight", "detached")]


def test_each_optimizer_has_its_turn_in_a_record(tmp_path):
    Adversarial().run(tmp_path)
    for part, steps in (("critic.head", [0, 2, 4, 8, 16, 32, 64]), ("generator", [1, 3, 5, 9, 17, 33, 65])):
        assert [step for step, _ in Log(tmp_path).series(f"gradients/{part}.weight/2norm")] == steps


@pytest.mark.filterwarnings("error::lbsummary.SummaryWarning")
def test_a_step_that_a_scaler_skips_draws_no_warning(tmp_path):
    loop, scaler = Loop(), torch.amp.GradScaler("cpu", 2.0**127, backoff_factor=2.0**-30)
    loop.backward = lambda: scaler.scale(1e3 * loop.model(torch.randn(64, 4)).square().mean()).backward()
    loop.update = lambda: (scaler.step(loop.optimizer), scaler.update())
    assert loop.run(tmp_path) == [] and not math.isfinite(Log(tmp_path).series("gradients/total_2norm")[0][1])


@pytest.mark.parametrize("glob", ["detached", "second", "gradients/sec*"])
def test_what_is_expected_is_neither_listed_nor_shown(tmp_path, capsys, glob):
    assert Detaches().run(tmp_path, ignore=[glob]) == [] and capsys.readouterr().err == ""
    assert main(["show", str(tmp_path)]) == 0


@pytest.mark.filterwarnings("ignore::lbsummary.SummaryWarning")
def test_a_nan_is_printed_once_by_any_summary_and_summed_up(tmp_path, capsys):
    with Summary(tmp_path) as summary:
        for step in range(200):
            summary.reduce_scalar("loss", math.nan if step >= 130 else 1.0, step)
            if step % 10 == 0:
                summary.flush()
        line = capsys.readouterr().err
    assert line.startswith("lbsummary: step 130  nonfinite  loss:") and line.count("\n") == 1
    assert "1 anomaly stands, from step 130" in capsys.readouterr().err
