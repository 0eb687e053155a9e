"""The heat maps and anomalies that `watch` puts at the top of TensorBoard."""

import math
from collections import OrderedDict

import pytest
import torch
from torch import nn

from launching import JOBS, run
from lbsummary import Summary, SummaryWarning
from lbsummary._cli import main
from lbsummary._overview import Analysis, maps
from lbsummary.torch import watch
from reading import Log

CARDS = {f"_overview/{name}" for name in ("weights", "activations", "gradients", "anomalies")}
DEAD_LAYER = "activations/blocks.2.relu"


class Residual(nn.Sequential):
    def __init__(self):
        super().__init__(OrderedDict(up=nn.Linear(8, 16), relu=nn.ReLU(), down=nn.Linear(16, 8)))

    def forward(self, x):
        return x + super().forward(x)


def network():
    torch.manual_seed(0)
    return nn.Sequential(OrderedDict(blocks=nn.Sequential(*(Residual() for _ in range(4)))))


def train(model, summary, watcher, fault=lambda block: block.up.bias.data.fill_(-100), steps=20):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for step in range(steps):
        if step == 12:
            fault(model.blocks[2])
        model.zero_grad()
        with watcher.step(step):
            model(torch.randn(32, 8)).square().mean().backward()
        optimizer.step()
        summary.flush()


def cards_of(log):
    return {tag for tag in log.tags if tag.startswith("_overview")}


def test_a_dead_layer_is_named_drawn_and_shown(summary, written, capsys):
    model = network()
    with watch(model, summary, every=1) as watcher:
        train(model, summary, watcher)
        assert watcher.anomalies[0][:3] == (12, DEAD_LAYER, "dead") and len(watcher.anomalies) <= 3
        assert DEAD_LAYER in Log(summary.logdir).text("_overview/anomalies"), "before the log is closed"
    log = written()
    assert cards_of(log) == CARDS and sorted(log.tags)[0] == "!verdict"
    assert log.events.Images("_overview/activations")[-1].step == 19
    black = (log.pixels("_overview/activations")[20:185] == 0).all(-1)
    rows, columns = black.any(1).nonzero()[0], black.any(0).nonzero()[0]
    assert 7 / 12 <= rows.mean() / 167 <= 8 / 12 and len(columns) > 50, "the eighth of twelve rows is black"
    assert main(["show", str(summary.logdir)]) == 1
    assert capsys.readouterr().out.split("\n")[1].split()[:4] == ["step", "12", "dead", DEAD_LAYER + ":"]


@pytest.mark.filterwarnings("ignore::lbsummary.SummaryWarning")
@pytest.mark.parametrize(("factor", "kind"), [(1e3, "exploding"), (math.nan, "nonfinite")])
@pytest.mark.parametrize("stats", [None, ["absmax"]])
def test_the_origin_comes_first(summary, factor, kind, stats):
    model = network()
    watcher = watch(model, summary, every=1, stats=stats)
    train(model, summary, watcher, lambda block: block.up.weight.data.mul_(factor))
    step, name, found, _, _ = watcher.anomalies[0]
    assert (step, found) == (12, kind) and "/blocks.2.up" in name and len(watcher.anomalies) <= 3


def test_a_healthy_run_says_so_and_is_drawn_seldom(summary, written, tmp_path):
    model = network()
    watcher = watch(model, summary, every=1)
    train(model, summary, watcher, lambda _: None, steps=60)
    log = written()
    assert watcher.anomalies == [] and log.text("_overview/anomalies") == "No anomalies."
    drawn = sum(len(one.encoded_image_string) for tag in log.events.Tags()["images"] for one in log.events.Images(tag))
    assert drawn < 0.1 * sum(path.stat().st_size for path in (tmp_path / "log").iterdir())


@pytest.mark.filterwarnings("ignore::lbsummary.SummaryWarning")
def test_a_step_that_a_scaler_skips_is_never_listed(summary):
    model, scaler = network(), torch.amp.GradScaler("cpu", 2.0**127)
    watcher = watch(model, summary, every=1)
    with watcher.step(0):
        scaler.scale(1e9 * model(torch.randn(32, 8)).sum()).backward()
    summary.flush()
    assert not model.blocks[0].up.weight.grad.isfinite().all() and watcher.anomalies == []


def test_each_watcher_has_its_own_anomalies_and_may_opt_out(summary, written):
    watchers = {}
    for prefix, shown, fault in [("a/", True, ()), ("b/", False, ()), ("c/", True, [lambda _: None])]:
        model = network()
        watchers[prefix] = watch(model, summary, every=1, prefix=prefix, overview=shown)
        train(model, summary, watchers[prefix], *fault)
    assert watchers["a/"].anomalies[0][:3] == (12, "a/" + DEAD_LAYER, "dead")
    assert watchers["b/"].anomalies == watchers["c/"].anomalies == []
    assert " b/" not in written().text("_overview/anomalies")


def test_without_the_overview(summary, written):
    model = network()
    train(model, summary, watcher := watch(model, summary, every=4, overview=False))
    assert not cards_of(written()) and watcher.anomalies == []


@pytest.mark.guarded
@pytest.mark.parametrize(("owner", "name", "left"), [(maps, "heat_map", 1), (Analysis, "add", 0)])
def test_a_failure_costs_only_the_overview(tmp_path, monkeypatch, owner, name, left):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    model = network()
    with pytest.warns(SummaryWarning, match="overview.*ZeroDivisionError") as caught, Summary(tmp_path) as summary:
        train(model, summary, watch(model, summary, every=1))
    log = Log(tmp_path)
    assert len(caught) == 1 and len(cards_of(log)) == left and len(log.series("gradients/total_2norm")) == 20


def test_on_ranks_by_the_clock_and_across_pipeline_stages(tmp_path):
    job = run(tmp_path, JOBS / "dying_layer.py", launcher="torchrun", ranks=2, preload="torch._dynamo")
    assert "SummaryWarning" not in job.err
    for name, prefix in (("clock", ""), ("stages", "stage1/")):
        assert job.result(name, 0)["found"][0][:3] == [12, prefix + DEAD_LAYER, "dead"]
        assert job.result(name, 1)["found"] == []
        assert cards_of(Log(tmp_path / name)) == CARDS
