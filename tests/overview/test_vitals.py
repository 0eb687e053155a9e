"""Real training that goes wrong, under `watch` with its defaults."""

import contextlib
import math
import re
import urllib.parse

import pytest
import torch
from torch import nn

from launching import JOBS, run
from lbsummary import DummySummary, Summary
from lbsummary._cli import main
from lbsummary.torch import watch
from reading import Log


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3)), nn.Linear(8, 1))


def loss_of(model):
    inputs = torch.randn(64, 8)
    return (model(inputs) - inputs[:, :1].sin() - torch.randn(64, 1) / 2).square().mean()


def norm_of(model):
    return torch.cat([p.grad.double().ravel() for p in model.parameters() if p.grad is not None]).norm().item()


def train(model, watcher, steps, before=lambda step: None, loss=lambda step, loss: loss):
    optimizer, seen = torch.optim.Adam(model.parameters(), 3e-3), []
    for step in steps:
        with torch.no_grad():
            before(step)
        with watcher.step(step):
            watcher.loss(value := loss(step, loss_of(model)))
            value.backward()
        seen.append((step, value.item(), norm_of(model)))
        optimizer.step()
        optimizer.zero_grad()
    return seen


def test_the_default_records_and_the_vital_signs_of_every_step(summary, written, anywhere):
    with watch(model := perceptron(), summary, stats=["rms"]) as watcher:
        seen = train(model, watcher, range(90, 210))
    log = written()
    assert [step for step, _ in log.series("weights/3.bias/rms")] == [90, 91, 92, 94, 98, 100, 106, 122, 154, 200]
    assert {tag for tag in log.tags if "vitals" in tag} == {"vitals/loss", "vitals/gradient_2norm"}
    assert log.series("vitals/loss") == [(step, loss) for step, loss, _ in seen]
    assert log.series("vitals/gradient_2norm") == [(step, pytest.approx(norm, 1e-6)) for step, _, norm in seen]
    assert watcher.anomalies == []
    assert train(model := perceptron(), watch(model, DummySummary()), range(90, 210)) == seen


@pytest.mark.parametrize("options", [{"spikes": False}, {"overview": False}])
def test_they_can_be_turned_off(summary, written, options):
    train(model := perceptron(), watch(model, summary, **options), range(3))
    assert not any("vitals" in tag for tag in written().tags)


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float32, 1e30), (torch.float32, 1e-30), (torch.bfloat16, 1), (torch.float16, 100)]
)
def test_the_norm_of_a_large_gradient_of_any_size_is_right(summary, anywhere, dtype, size):
    model = nn.Linear(2**20 + 5, 1, bias=False, dtype=dtype)
    with watch(model, summary, every=7) as watcher, watcher.step(1):
        model.weight.grad = (torch.rand(model.weight.shape) * size).to(dtype)
    assert summary.flush(read=["vitals/gradient_2norm"])["vitals/gradient_2norm"] == pytest.approx(
        norm_of(model), 1e-6, 0
    )


@pytest.mark.parametrize("numbering", ["by update", "by batch"])
@pytest.mark.parametrize("clears", ["after", "inside"])
def test_gradients_that_are_not_whole_have_no_norm(summary, written, numbering, clears):
    optimizer, norms = torch.optim.SGD((model := perceptron()).parameters(), 0.1), []
    watcher = watch(model, summary, every=1000)
    for batch in range(3, 14):
        with watcher.step(step := batch // 3 if numbering == "by update" else batch):
            clears == "inside" and batch % 3 == 0 and optimizer.zero_grad()
            watcher.loss(loss := loss_of(model))
            loss.backward()
        if batch % 3 == 2:
            norms.append((step, pytest.approx(norm_of(model))))
            optimizer.step()
            clears == "after" and optimizer.zero_grad()
        summary.flush()
    log = written()
    assert log.series("vitals/gradient_2norm") == norms
    assert [step for step, _ in log.series("vitals/loss")] == list(
        range(1, 5) if numbering == "by update" else range(3, 14)
    )


def test_an_evaluation_has_a_loss_and_no_gradient(summary, written):
    with watch(model := perceptron(), summary, activations=False) as watcher:
        with watcher.step(0):
            loss_of(model).backward()
        for loss in (1.0, torch.tensor([4.0])):
            with watcher.step(0, prefix="eval/"):
                watcher.loss(loss)
        with watcher.step(0, prefix="eval/"), pytest.raises(ValueError, match="loss: expected one element"):
            watcher.loss(torch.ones(2))
    log = written()
    assert log.scalar("eval/vitals/loss") == 2.5 and {"vitals/loss", "eval/vitals/gradient_2norm"}.isdisjoint(log.tags)


def test_a_layer_that_is_swapped_in_counts_at_once(summary, written):
    with watch(model := perceptron(), summary, every=1000) as watcher:
        for step in (1, 2):
            model.zero_grad()
            model[1][0] = nn.Linear(8, 8)
            with watcher.step(step):
                loss_of(model).backward()
    assert written().series("vitals/gradient_2norm")[1] == (2, pytest.approx(norm_of(model)))


def test_a_spike_is_listed_drawn_linked_and_shown(summary, written, capsys):
    with watch(model := perceptron(), summary) as watcher:
        train(model, watcher, range(80), loss=lambda step, loss: loss * (40 if step == 57 else 1))
    log = written()
    ((step, name, kind, _, _),) = (anomaly,) = watcher.anomalies
    assert (step, name, kind, anomaly.rank) == (57, "vitals/loss", "spike", None) and summary.anomalies == [anomaly]
    assert re.fullmatch(r"the loss jumped from 0\.\d+ to [\d.]+", anomaly.evidence)
    assert [picture.step for picture in log.events.Images("_overview/spikes")] == [57]
    link = urllib.parse.unquote(re.search(r"\?tagFilter=(.*)#timeseries", log.text("_overview/anomalies"))[1])
    assert {tag for tag in log.tags if re.search(link, tag)} == {
        "vitals/loss",
        "vitals/gradient_2norm",
        "_overview/spikes",
    }
    assert main(["show", summary.logdir]) == 1
    assert (
        " ".join(capsys.readouterr().out.split("\n\n")[0].split())
        == f"Anomalies step 57 spike vitals/loss: {anomaly.evidence} The run has ended in good order."
    )


@pytest.mark.parametrize(("resume_step", "steps"), [(60, [57, 110]), (50, [110]), (None, [])])
def test_show_lists_what_each_part_of_a_resumed_run_has_stored(tmp_path, capsys, resume_step, steps):
    for first, bad in ((0, 57), (resume_step or 0, 110)):
        with (
            Summary(tmp_path, resume_step=first or None, ignore=["reset"]) as summary,
            watch(model := perceptron(), summary) as watcher,
        ):
            train(
                model,
                watcher,
                range(first, first + 70),
                loss=lambda step, loss, bad=bad: loss * (40 if step == bad else 1),
            )
    assert main(["show", str(tmp_path)]) == bool(steps)
    assert [int(step) for step in re.findall(r"^  step +(\d+)", capsys.readouterr().out, re.MULTILINE)] == steps


@pytest.mark.parametrize("every", [None, 1])
@pytest.mark.parametrize("start", [0, 100])
def test_a_layer_that_grows_steadily(summary, written, every, start):
    model = perceptron()
    with watch(model, summary, every=every, stats=["rms"]) as watcher:
        train(model, watcher, range(start + 101), lambda step: 0 <= step - start < 69 and model[1][0].weight.mul_(1.08))
    log = written()
    ((step, name, kind, _, _),) = watcher.anomalies
    assert kind == "exploding" and name.split("/")[1].startswith("1.0") and start < step <= start + 100
    link = urllib.parse.unquote(re.search(r"\?tagFilter=(.*)#timeseries", log.text("_overview/anomalies"))[1])
    assert {tag.split("/")[1] for tag in log.tags if re.search(link, tag)} == {"1.0", "1.0.weight", "1.0.bias"}


def test_an_output_that_grows_towards_a_large_target_is_healthy(summary):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer, truth = torch.optim.Adam(model.parameters(), 3e-3), 100 * torch.randn(6, 1)
    with watch(model, summary) as watcher:
        for step, x in enumerate(torch.randn(301, 64, 6)):
            with watcher.step(step):
                ((output := model(x)) - x @ truth).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    summary.flush()
    assert output.std() > 100 and watcher.anomalies == []


def test_a_nan_between_records(summary):
    with watch(model := perceptron(), summary) as watcher:
        train(model, watcher, range(25), lambda step: step == 20 and model[1][0].bias.fill_(math.nan))
        summary.flush()
    assert [anomaly[:3] for anomaly in watcher.anomalies] == [(20, "activations/1", "nonfinite")]


def test_a_scaler_that_overflows_is_no_anomaly_here_or_in_show(summary, written):
    model, scaler = perceptron(), torch.amp.GradScaler("cpu", 2.0**8, growth_factor=8, growth_interval=12)
    optimizer = torch.optim.Adam(model.parameters())
    with watch(model, summary, every=1000) as watcher:
        for step in range(1, 200):
            with watcher.step(step), torch.autocast("cpu", torch.float16):
                scaler.scale(loss_of(model)).backward()
            has_overflowed = not math.isfinite(norm_of(model))
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            if has_overflowed and step > 60:
                break
    assert not math.isfinite(written().series("vitals/gradient_2norm")[-1][1])
    assert watcher.anomalies == [] and main(["show", summary.logdir]) == 0


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("failures")
    return run(folder, JOBS / "real_failures.py", launcher="torchrun", ranks=2, preload="torch._dynamo", timeout=400)


def lines(job, name):
    facts = job.result(name, 0)
    assert facts["error"] is None and job.result(name, 1)["found"] == [], facts
    return facts["found"]


@pytest.mark.parametrize("setup", ["ddp", "fsdp2", "accumulation", "compile"])
def test_two_bad_batches_on_one_rank(job, setup):
    assert [(step, kind, rank) for step, _, kind, rank in lines(job, setup)] == [(57, "spike", 1), (64, "spike", 1)]
    log, facts = Log(job.folder / setup), [job.result(setup, rank) for rank in range(2)]
    means = [sum(losses) / 2 for losses in zip(*(told["losses"] for told in facts), strict=True)]
    assert setup == "accumulation" or log.series("vitals/loss") == [(n, pytest.approx(x)) for n, x in enumerate(means)]
    norms = dict(log.series("vitals/gradient_2norm"))
    assert len(norms) == 66 and all(norms[n] == pytest.approx(x, 1e-5) for n, x in log.series("gradients/total_2norm"))


def test_a_rank_is_named_without_a_loss(job):
    assert [(step, kind, rank) for step, _, kind, rank in lines(job, "no_loss")][-1] == (64, "spike", 1)


def test_a_rate_that_is_too_high(job):
    ((step, name, kind, rank),) = lines(job, "high_rate")
    assert step <= 16 and name.startswith("activations/model.layers.0") and (kind, rank) == ("exploding", None)


def test_weights_that_bfloat16_cannot_move(job, capsys):
    assert lines(job, "bfloat16") == [[0, "weights/model.layers.0.input_layernorm.weight", "stuck", None]]
    assert main(["show", str(job.folder / "bfloat16")]) == 1 and "stuck" in capsys.readouterr().out


def test_a_record_that_is_ready_before_earlier_ones_takes_no_names_from_them(summary, accelerator):
    """The last step has nothing on the device."""
    with watch(model := perceptron(), summary, every=1000) as watcher:
        train(model, watcher, range(1, 9), lambda step: step == 7 and model[1][0].bias.fill_(math.nan))
        watcher.step(9)
        watcher.loss(1.0)
    summary.flush()
    assert watcher.anomalies[0][:3] == (7, "activations/1", "nonfinite")


@pytest.mark.parametrize("every", [1000, 1])
def test_an_optimizer_for_each_of_many_parameters(summary, written, anywhere, every):
    def update(parameter):
        squares[-1] += parameter.grad.double().square().sum().item()
        optimizers[parameter].step()
        optimizers[parameter].zero_grad(set_to_none=False)

    model = nn.Sequential(nn.Linear(8, 600), nn.Linear(600, 8), *(nn.Linear(8, 8) for _ in range(6)), nn.Linear(8, 1))
    optimizers, squares = {parameter: torch.optim.SGD([parameter], 1e-3) for parameter in model.parameters()}, []
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(update)
    with watch(model, summary, every=every) as watcher:
        for _ in range(20):
            squares.append(0.0)
            loss_of(model).backward()
    assert written().series("vitals/gradient_2norm") == [
        (n, pytest.approx(x**0.5, 1e-5)) for n, x in enumerate(squares)
    ]
    assert watcher.anomalies == []


def test_a_default_step_takes_the_same_few_operations_at_any_depth(summary, accelerator):
    def operations(layers, is_watched):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8)) for _ in range(layers)), nn.Linear(8, 1))
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        with contextlib.ExitStack() as watching:
            if is_watched:
                watching.enter_context(watch(model, summary, every=1000, prefix=f"{layers}/")).step(1)
            for _ in range(3):
                with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                    loss_of(model).backward()
                    optimizer.step()
                    optimizer.zero_grad()
        outermost = [
            event for event in profile.events() if not getattr(event.cpu_parent, "name", "").startswith("aten")
        ]
        return sum(event.name.startswith("aten::") and "detach" not in event.name for event in outermost)

    few, many = (operations(layers, True) - operations(layers, False) for layers in (20, 60))
    assert 24 < few == many <= 50
