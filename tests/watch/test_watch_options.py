"""What `watch` records of unusual models and loops, and its options."""

import copy
import gc
import math
import types
import weakref

import pytest
import torch
from torch import nn

from jobs.models import ADAM, Net, batch, loss_of
from launching import run
from lbsummary import Summary, SummaryWarning
from lbsummary.torch import watch
from reading import Log, assert_stats

NEW_TORCH = pytest.mark.skipif(not hasattr(torch.compiler, "set_stance"), reason="needs torch 2.6")


def names(log, kind):
    return {tag[len(kind) :].split("/")[0] for tag in log.tags if tag.startswith(kind)}


def steps(log, tag):
    return [step for step, _ in log.series(tag)]


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("flush_secs", [None, 0.001])
def test_a_gan_shows_the_gradients_that_were_applied(tmp_path, inside, flush_secs):
    model = nn.ModuleDict({"g": nn.Linear(5, 3), "d": nn.Linear(3, 1)})
    optimizers, applied = {name: torch.optim.SGD(part.parameters(), lr=0.1) for name, part in model.items()}, {}

    def apply(name):
        applied[name] = model[name].weight.detach().clone(), [p.grad.clone() for p in model[name].parameters()]
        optimizers[name].step()

    with (
        Summary(tmp_path, flush_secs=flush_secs) as summary,
        watch(model, summary, every=1, activations=False) as watcher,
    ):
        for step in range(3):
            for name, sign in (("d", 1), ("g", -7)):
                optimizers[name].zero_grad()
                with watcher.step(step):
                    (sign * model.d(model.g(batch(step))).square().mean()).backward()
                    inside and apply(name)
                inside or apply(name)
    log = Log(tmp_path)
    for name, (weight, gradients) in applied.items():
        assert_stats(log, f"weights/{name}.weight", weight)
        assert_stats(log, f"gradients/{name}.weight", gradients[0])
    norm = torch.cat([gradient.ravel() for _, both in applied.values() for gradient in both]).norm().item()
    assert steps(log, "gradients/total_2norm") == [0, 1, 2]
    assert log.series("gradients/total_2norm")[-1][1] == pytest.approx(norm)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.inner = nn.Parameter(torch.full((3,), 2.0)), nn.Linear(5, 3)

    def forward(self, x):
        return self.inner(x) * self.scale, torch.ones(9)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = nn.Sequential(nn.Linear(5, 3), nn.Tanh()), nn.Linear(3, 7)

    def forward(self, x):
        logits = self.head(self.block(x))
        return {"loss": logits.square().mean(), "logits": logits}


def test_a_module_with_a_weight_and_a_child_is_recorded(summary, written):
    model = nn.ModuleDict({"scaled": Scaled()})
    with watch(model, summary, gradients=False) as watcher, watcher.step(0):
        output, _ = model.scaled(batch(0))
    assert names(log := written(), "activations/") == {"scaled", "scaled.1", "scaled.inner"}
    assert_stats(log, "activations/scaled", output.detach())


def test_include_selects_parents(summary, written):
    model = Language()
    with watch(model, summary, gradients=False, include=["activations/block", "Language"]) as watcher, watcher.step(0):
        output = model(batch(0))
    assert names(log := written(), "activations/") == {"block", "Language", "Language.loss"}
    assert_stats(log, "activations/block", model.block(batch(0)).detach())
    assert_stats(log, "activations/Language", output["logits"].detach())


def test_complex_tensors_show_their_magnitudes(summary, written, anywhere):
    model, x = nn.Sequential(nn.Linear(5, 3, dtype=torch.cfloat)), batch(0).to(torch.cfloat)
    weight = model[0].weight.detach().clone()
    with watch(model, summary, updates=True, find_nan=True) as watcher, watcher.step(0):
        (output := model(x)).abs().sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    log, gradient = written(), model[0].weight.grad
    assert_stats(log, "weights/0.weight", weight.abs())
    assert_stats(log, "activations/0", output.detach().abs())
    assert log.scalar("gradients/total_2norm") == pytest.approx(math.hypot(gradient.norm(), model[0].bias.grad.norm()))
    assert log.scalar("updates/0.weight/ratio") == pytest.approx(0.1 * float(gradient.norm() / weight.norm()), rel=1e-5)


def test_quantised_storage_is_left_out_with_one_warning(summary, written):
    model = nn.Sequential(*(nn.Linear(5, 5) for _ in range(6)))
    for layer in model[:5]:
        layer.codes = nn.Parameter(torch.full((3,), torch.nan), requires_grad=False)
        layer.codes.quant_state = types.SimpleNamespace()
    with pytest.warns(SummaryWarning, match="'weights/0.codes'.* and 2 more are left out: a quantised") as caught:
        with watch(model, summary, every=1, find_nan=True) as watcher:
            for step in range(2):
                with watcher.step(step):
                    model(batch(0)).sum().backward()
    log = written()
    assert len(caught) == 1 and watcher.first_nonfinite is None
    assert not any("codes" in tag for tag in log.tags) and steps(log, "gradients/total_2norm") == [0, 1]


def test_a_failure_of_watch_never_reaches_the_training(summary):
    model = Net()
    with watch(model, summary, every=1, find_nan=True) as watcher:
        loss_of(model, batch(0)).backward()
        summary.close()
        with pytest.warns(SummaryWarning, match="left out.*closed"), watcher.step(1):
            loss_of(model, batch(0)).backward()


def test_prefixes_keep_models_and_evaluations_apart(summary, written):
    one, two = Net(), nn.Sequential(nn.Linear(5, 2))
    with watch(one, summary, prefix="one/") as first, watch(two, summary, prefix="two/") as second:
        with first.step(0), second.step(0):
            (loss_of(one, batch(0)) + loss_of(two, batch(0))).backward()
        with second.step(0, prefix="eval/"), torch.no_grad():
            output = two(batch(1))
        with second.step(0, prefix="probe/"):
            loss_of(two, batch(2)).backward()
    log = written()
    assert names(log, "") - {"_overview", "!verdict"} == {"one", "two", "eval", "probe"}
    assert names(log, "eval/two/") == {"weights", "activations"}
    assert_stats(log, "eval/two/activations/0", output)
    assert_stats(log, "two/activations/0", two(batch(0)).detach())
    assert_stats(log, "probe/two/gradients/0.weight", two[0].weight.grad)


def test_fewer_statistics_and_histograms_make_a_fifth_of_the_log(tmp_path):
    model, sizes = nn.Sequential(nn.Linear(5, 200), nn.Tanh(), nn.Linear(200, 50)), []
    for name, options in (("all", {}), ("few", {"stats": ["rms", "absmax", "histogram"], "histogram_every": 20})):
        with Summary(tmp_path / name) as summary, watch(model, summary, every=2, **options) as watcher:
            for step in range(80):
                with watcher.step(step):
                    loss_of(model, batch(step)).backward()
        sizes.append(sum(path.stat().st_size for path in (tmp_path / name).iterdir()))
    log = Log(tmp_path / "few")
    assert names(log, "weights/0.weight/") == {"rms", "absmax", "histogram"} and sizes[1] <= sizes[0] / 5
    assert [point.step for point in log.events.Histograms("activations/1/histogram")] == [0, 20, 40, 60]
    assert steps(log, "gradients/total_2norm") == steps(log, "activations/1/rms") == list(range(0, 80, 2))


@pytest.mark.parametrize("place", ["inside", "after", "around"])
def test_updates_and_optimizer_state(summary, written, anywhere, place):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), **ADAM)

    def passes():
        optimizer.zero_grad()
        with watcher.step(step):
            loss_of(model, batch(step)).backward()
            place == "inside" and optimizer.step()

    with watch(model, summary, every=2, updates=True, optimizer_state=True) as watcher:
        for step in range(3):  # noqa: B007
            before = copy.deepcopy(model)
            optimizer.step(passes) if place == "around" else passes()
            place == "after" and optimizer.step()
    log, change = written(), (model.first.weight - before.first.weight).norm() / before.first.weight.norm()
    assert log.series("updates/first.weight/ratio")[1:] == [(2, pytest.approx(change.item(), rel=1e-5))]
    assert names(log, "optimizer/first.weight/") == {"exp_avg", "exp_avg_sq"}
    assert_stats(log, "optimizer/first.weight/exp_avg_sq", optimizer.state[model.first.weight]["exp_avg_sq"])
    assert "norm.bias" not in names(log, "updates/") | names(log, "optimizer/")


def test_updates_without_an_optimizer_draw_a_warning(summary):
    with pytest.warns(SummaryWarning, match="no torch.optim.Optimizer"):
        with watch(model := Net(), summary, updates=True) as watcher, watcher.step(0):
            loss_of(model, batch(0)).backward()


def test_a_compiled_language_model_has_a_tag_for_each_output(summary, written):
    torch.compiler.reset()
    model = torch.compile(Language(), backend="eager")
    with pytest.warns(SummaryWarning, match="torch.compile"), watch(model, summary) as watcher, watcher.step(0):
        (output := model(batch(0)))["loss"].backward()
    assert names(log := written(), "activations/") == {"Language", "Language.loss"}
    assert_stats(log, "activations/Language", output["logits"].detach())


def test_blocks_that_are_compiled_in_place_show_their_outputs(summary, written):
    torch.compiler.reset()
    model = nn.Sequential(Scaled())
    model[0].compile(backend="eager")
    compiled = model[0]._compiled_call_impl
    with pytest.warns(SummaryWarning, match="torch.compile"), watch(model, summary) as watcher, watcher.step(0):
        (output := model(batch(0))[0]).sum().backward()
    assert_stats(written(), "activations/0", output.detach())
    assert model[0]._compiled_call_impl is compiled


@NEW_TORCH
@pytest.mark.parametrize("watched", ["wrapper", "inner"])
def test_recorded_steps_can_run_eagerly(summary, written, watched):
    torch.compiler.reset()
    inner, graphs, runs = Language(), [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *inputs: runs.append(step) or graph(*inputs)

    model = torch.compile(inner, backend=backend)
    with watch(model if watched == "wrapper" else inner, summary, every=3, compiled="eager") as watcher:
        for step in range(1, 8):
            with watcher.step(step):
                model(batch(step))["loss"].backward()
    assert (len(graphs), runs) == (1, [1, 2, 4, 5, 7])
    assert_stats(written(), "activations/block.1", inner.block(batch(6)).detach())


@pytest.mark.parametrize(
    "options", [{"prefix": 1}, {"stats": ["mode"]}, {"histogram_every": 0}, {"scaler": 1}, {"compiled": "yes"}], ids=str
)
def test_a_bad_option_is_named(summary, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        watch(Net(), summary, **options)


@pytest.mark.parametrize("removed", [True, False])
def test_a_dropped_watcher_lets_go_of_its_model(summary, removed):
    with (watcher := watch(model := Net(), summary, find_nan=True)).step(0):
        loss_of(model, batch(0)).backward()
    removed and watcher.remove()
    reference = weakref.ref(model)
    del model, watcher
    gc.collect()
    assert reference() is None


def test_an_old_torch_is_refused_by_name(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.3.1+cpu'")
    finished = run(tmp_path, "-c", "import lbsummary.torch", check=False)
    assert "needs torch 2.4 or later, and this is 2.3.1" in finished.err


class SharpnessAware(torch.optim.SGD):
    """Climbs before it runs its closure, which takes an argument, and clears the gradients when it is done."""

    @torch.no_grad()
    def step(self, closure):
        (weight,) = self.param_groups[0]["params"]
        weight += 10
        torch.enable_grad()(closure)(closure.scale)
        weight -= 10 + weight.grad
        self.state[weight]["last"], weight.grad = weight.grad, None


def test_an_optimizer_that_moves_the_weights_around_its_closure(summary, written):
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 4)

    def passes(scale):
        model.zero_grad()
        model(torch.ones(1)).mul(scale).backward()

    passes.scale = 3
    with watch(model, summary, updates=True, optimizer_state=True) as watcher, watcher.step(0):
        passes(1)
        SharpnessAware(model.parameters()).step(passes)
    tags = ["weights/weight/mean", "gradients/weight/mean", "updates/weight/ratio", "optimizer/weight/last/mean"]
    assert list(map(written().scalar, tags)) == [4, 3, 0.75, 3]


def test_what_is_no_closure_reaches_the_optimizer_as_it_is(summary):
    class Takes(torch.optim.SGD):
        def step(self, closure):
            return closure

    model, losses = nn.Linear(1, 1), torch.ones(3)
    with watch(model, summary, gradients=False) as watcher, watcher.step(0):
        model(torch.ones(1))
        assert Takes(model.parameters()).step(model) is model
        assert Takes(model.parameters()).step(closure=losses) is losses


@pytest.mark.skipif(not hasattr(torch.optim, "Adafactor"), reason="needs torch 2.5")
def test_one_process_records_a_state_of_any_shape(summary, written):
    optimizer = torch.optim.Adafactor((model := Net()).parameters())
    with watch(model, summary, optimizer_state=True) as watcher, watcher.step(0):
        loss_of(model, batch(0)).backward()
        optimizer.step()
    assert_stats(written(), "optimizer/first.weight/row_var", optimizer.state[model.first.weight]["row_var"])


def test_a_prefixed_block_that_clears_the_gradients_keeps_them(summary, written):
    model = nn.Linear(5, 3)
    with watch(model, summary, every=1) as watcher:
        for step in range(50):
            with watcher.step(step, prefix="train/"):
                model.zero_grad()
                model(batch(0)).sum().backward()
    assert steps(written(), "train/gradients/total_2norm") == list(range(50))


class Lookahead(torch.optim.Optimizer):
    """Every fifth step goes half of the way back. Without `hooked`, torch knows nothing of its step()."""

    def __init__(self, inner, hooked):
        if hooked:
            super().__init__(inner.param_groups, {})
        self.inner, self.param_groups, self.count = inner, inner.param_groups, 0
        self.slow = self.param_groups[0]["params"][0].detach().clone()

    def step(self):
        self.inner.step()
        self.count += 1
        if self.count % 5 == 0:
            self.slow = self.param_groups[0]["params"][0].data.lerp_(self.slow, 0.5).clone()


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("place", ["inside", "after", "flushed", "never removed"])
def test_the_ratio_is_that_of_the_whole_update(summary, written, hooked, place):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = type("Lookahead", (Lookahead,), {"step": Lookahead.step})(
        torch.optim.SGD(model.parameters(), 0.1), hooked
    )
    watcher = watch(model, summary, every=1, updates=True)
    for step in range(5):
        model.zero_grad()
        with watcher.step(step):
            model(torch.ones(1)).backward()
            place == "inside" and optimizer.step()
        place == "inside" or optimizer.step()
        place == "flushed" and summary.flush()
    place == "never removed" or watcher.remove()
    expected = [0.1, 0.1 / 0.9, 0.1 / 0.8, 0.1 / 0.7, 0.25]
    assert written().series("updates/weight/ratio") == [(n, pytest.approx(x, 1e-5)) for n, x in enumerate(expected)]


def test_two_optimizers_of_one_weight_make_one_update(summary, written):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    with watch(model, summary, updates=True) as watcher:
        with watcher.step(0):
            model(torch.ones(1)).backward()
        for rate in (0.1, 0.2):
            torch.optim.SGD(model.parameters(), rate).step()
    assert written().scalar("updates/weight/ratio") == pytest.approx(0.3)


def test_an_infinite_update_is_called_so(summary):
    model = nn.Linear(1, 1, bias=False)
    with watch(model, summary, updates=True) as watcher, watcher.step(0):
        model(torch.full((1,), 1e30)).backward()
        torch.optim.SGD(model.parameters(), 1e30).step()
    with pytest.warns(SummaryWarning, match="'updates/weight/ratio' holds 0 NaN and 1 Inf at step 0") as caught:
        summary.flush()
    assert "float32" not in "".join(str(warning.message) for warning in caught)


def test_a_layers_name_stays_text_in_every_warning(summary):
    name = "\x1b[2J\nlayer"
    model = nn.ModuleDict({name: nn.Linear(5, 3)})
    with pytest.warns(SummaryWarning) as caught:
        with watch(model, summary, find_nan=True, prefix=name) as watcher, watcher.step(0):
            torch.vmap(model[name])(batch(0))
            model[name](batch(0) * torch.nan).sum().backward()
        summary.flush()
    text = "".join(str(warning.message) for warning in caught)
    assert "\x1b" not in text and "\nlayer" not in text and text.count("\\x1b[2J\\nlayer") > 3
