"""`watch` with one line, in the loops that people write."""

import contextlib
import copy
import gc
import io
import math
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from jobs.loops import Model, batch
from lbsummary import Summary, SummaryWarning
from lbsummary.torch import NonFinite, NonFiniteError, _runner, watch
from reading import Log, assert_stats

FEW = {"every": 1, "stats": ["2norm"]}


def loss_of(model, step=0):
    return model(batch(step)).square().mean()


def norm_of(tensors):
    return pytest.approx(torch.cat([tensor.detach().ravel() for tensor in tensors]).norm().item(), 1e-5)


def gradient_norm(model):
    return norm_of([parameter.grad for parameter in model.parameters()])


def steps_of(log, tag):
    return [step for step, _ in log.series(tag)]


def train(model, optimizer, steps):
    norms = []
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        norms.append(gradient_norm(model))
        optimizer.step()
    return norms


def block_or_nothing(watcher, step, has_block):
    return watcher.step(step) if has_block else contextlib.nullcontext()


@pytest.mark.filterwarnings("ignore::lbsummary.SummaryWarning")
def test_one_line_that_keeps_no_watcher_names_a_nan(summary):
    optimizer = torch.optim.SGD((model := Model()).parameters(), 0.01)
    watch(model, summary)
    gc.collect()
    train(model, optimizer, 20)
    model.block[0].bias.data[0] = math.nan
    train(model, optimizer, 2)
    summary.flush()
    assert [one[:3] for one in summary.anomalies] == [(20, "activations/block.0", "nonfinite")]


def test_the_last_step_of_a_model_that_is_dropped_is_written(summary, written):
    watch(model := Model(), summary)
    norms = train(model, torch.optim.SGD(model.parameters(), 0.01), 2)
    del model
    gc.collect()
    assert written().series("vitals/gradient_2norm") == list(enumerate(norms))


@pytest.mark.parametrize("by_closing", [False, True])
def test_a_watcher_that_has_seen_no_step_says_so(summary, by_closing):
    watcher = watch(model := Model(), summary)
    loss_of(model)
    with pytest.warns(SummaryWarning, match="no training step"):
        summary.close() if by_closing else watcher.remove()
    assert not Log(summary.logdir).tags and model._compiled_call_impl is None


@pytest.mark.parametrize(("resume_step", "steps"), [(None, [6, 9]), (21, [21, 24])])
def test_the_count_begins_where_the_run_resumes(tmp_path, resume_step, steps):
    optimizer = torch.optim.Adam((model := Model()).parameters())
    train(model, optimizer, 5)
    with Summary(tmp_path, resume_step=resume_step) as summary, watch(model, summary, every=3):
        train(model, optimizer, 5)
    assert steps_of(log := Log(tmp_path), "gradients/total_2norm") == steps
    assert steps_of(log, "vitals/gradient_2norm") == list(range(resume_step or 5, (resume_step or 5) + 5))


@pytest.mark.filterwarnings("ignore:.*holds .* NaN and .* Inf")
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_counts_and_no_gradient_holds_its_factor(summary, written, anywhere, fused):
    optimizer, scaler = torch.optim.Adam((model := Model()).parameters(), fused=fused), torch.amp.GradScaler("cpu")
    with watch(model, summary, activation_gradients=True, find_nan=True, **FEW) as watcher:
        for step in range(3):
            (output := model(batch(step))).retain_grad()
            scaler.scale(output.square().mean() * (1e38 if step == 1 else 1)).backward()
            scale = scaler.get_scale()
            scaler.step(optimizer), scaler.update()
            expected = norm_of([output.grad / scale])
            optimizer.zero_grad()
    norms = (log := written()).series("vitals/gradient_2norm")
    assert [(step, math.isfinite(norm)) for step, norm in norms] == [(0, True), (1, False), (2, True)]
    assert log.series("activation_gradients/last/2norm")[2] == (2, expected)
    assert watcher.anomalies == [] and watcher.first_nonfinite is None


@pytest.mark.parametrize("has_block", [False, True])
def test_sharpness_aware_minimisation(summary, written, has_block):
    optimizer, expected = torch.optim.SGD((model := Model()).parameters(), 0.1), []
    watcher = watch(model, summary, **FEW)
    for step in range(3):
        weight = norm_of([model.last.weight])
        with block_or_nothing(watcher, step, has_block):
            loss_of(model, step).backward()
            model.last.weight.data += (push := model.last.weight.grad.clone())
            optimizer.zero_grad()
            loss_of(model, step).backward()
        model.last.weight.data -= push
        expected.append(((step, weight), (step, gradient_norm(model))))
        optimizer.step()
        optimizer.zero_grad()
    log = written()
    assert (
        list(zip(log.series("weights/last.weight/2norm"), log.series("gradients/total_2norm"), strict=True)) == expected
    )


@pytest.mark.parametrize("has_block", [False, True])
def test_evaluations_and_reference_passes_add_nothing(summary, written, has_block):
    optimizer = torch.optim.SGD((model := Model()).parameters(), 0.1)
    watcher = watch(model, summary)

    def validate():
        with block_or_nothing(watcher, 0, has_block):
            with torch.no_grad():
                loss = loss_of(model.eval(), 5) + 100
            watcher.loss(loss.item())
        model.train()

    validate()
    with block_or_nothing(watcher, 0, has_block):
        loss = (output := model(batch(0))).square().mean()
        torch.no_grad()(model)(batch(7))
        watcher.loss(loss.item())
        loss.backward()
    validate()
    optimizer.step()
    validate()
    assert (log := written()).series("vitals/loss") == [(0, loss.item())]
    assert_stats(log, "activations/last", output.detach())


def test_a_validation_that_forgets_no_grad_is_no_part_of_the_next_step(summary, written):
    optimizer = torch.optim.SGD((model := Model()).parameters(), 0.1)
    with watch(model, summary, every=1):
        for _ in range(2):
            train(model, optimizer, 1)
            for step in range(40):
                loss_of(model, step)
    counts = [
        (point.step, point.histogram_value.num) for point in written().events.Histograms("activations/last/histogram")
    ]
    assert counts == [(0, 96), (1, 96)]


def test_a_batch_that_is_passed_over_for_its_nan_is_still_listed(summary, written):
    optimizer = torch.optim.SGD((model := Model()).parameters(), 0.1)
    with watch(model, summary) as watcher:
        watcher.loss(model(batch(0) * math.nan).mean())
        watcher.loss(loss := loss_of(model))
        loss.backward()
        optimizer.step()
    assert written().series("vitals/loss") == [(0, loss.item())]
    assert [one[:3] for one in watcher.anomalies] == [(0, "activations/first", "nonfinite")]


def test_a_block_without_a_backward_pass_has_no_gradient(summary, written):
    optimizer = torch.optim.SGD((model := Model()).parameters(), 0.1)
    with watch(model, summary, **FEW) as watcher:
        for step in range(2):
            with watcher.step(step):
                loss = loss_of(model)
                step or loss.backward()
            optimizer.step()
    log = written()
    assert steps_of(log, "gradients/total_2norm") == steps_of(log, "vitals/gradient_2norm") == [0]
    assert steps_of(log, "activations/last/2norm") == [0, 1]


@pytest.mark.parametrize("has_block", [False, True])
@pytest.mark.parametrize("place", ["forward", "loss", "backward", "optimizer"])
def test_a_step_that_is_run_again_after_running_out_of_memory(summary, written, has_block, place):
    optimizer, failures = torch.optim.SGD((model := Model()).parameters(), 0.1), [1, 2]
    watcher = watch(model, summary)

    def fail(here, *_):
        if here == place and failures:
            raise MemoryError(failures.pop())

    model.last.register_forward_hook(lambda *_: fail("forward"))
    model.first.bias.register_hook(lambda _: fail("backward"))
    optimizer.register_step_pre_hook(lambda *_: fail("optimizer"))
    for _ in range(3):
        with contextlib.suppress(MemoryError), block_or_nothing(watcher, 0, has_block):
            optimizer.zero_grad()
            output = model(batch(len(failures)))
            fail("loss")
            output.square().mean().backward()
            optimizer.step()
    assert_stats(log := written(), "activations/last", output.detach())
    assert log.series("gradients/total_2norm") == [(0, gradient_norm(model))]


def test_steps_that_start_over_in_each_epoch(summary, written):
    optimizer, norms = torch.optim.SGD((model := Model()).parameters(), 0.001), []
    with watch(model, summary, **FEW) as watcher:
        for step in [*range(12)] * 2:
            watcher.step(step)
            norms.append((step, *train(model, optimizer, 1)))
    with pytest.warns(SummaryWarning, match="TensorBoard") as caught:
        log = written()
    assert log.series("gradients/total_2norm") == log.series("vitals/gradient_2norm") == norms
    assert watcher.anomalies == [] and len(caught) == 1


def test_an_optimizer_for_each_parameter_in_the_backward_pass(summary, written):
    model, gradients = Model(), []
    optimizers = {parameter: torch.optim.SGD([parameter], 0.1) for parameter in model.parameters()}

    def apply(parameter):
        gradients.append(parameter.grad)
        optimizers[parameter].step()
        parameter.grad = None

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(apply)
    with watch(model, summary, **FEW):
        for step in range(2):
            gradients.clear()
            weight = norm_of([model.last.weight])
            loss_of(model, step).backward()
    log = written()
    assert (
        log.series("gradients/total_2norm")[1:] == log.series("vitals/gradient_2norm")[1:] == [(1, norm_of(gradients))]
    )
    assert log.series("weights/last.weight/2norm")[1] == (1, weight)


def test_lbfgs_is_one_step_with_the_gradients_of_its_first_call(summary, written):
    optimizer, norms = torch.optim.LBFGS((model := Model()).parameters(), max_iter=3), [[], []]

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        norms[step].append(gradient_norm(model))
        return loss

    with watch(model, summary, **FEW):
        for step in range(2):  # noqa: B007
            optimizer.step(closure)
    assert len(norms[0]) > 1 and written().series("gradients/total_2norm") == [(0, norms[0][0]), (1, norms[1][0])]


def test_a_teacher_that_is_called_with_other_weights(summary, written):
    optimizer, norms = torch.optim.SGD((model := Model()).parameters(), 0.1), []
    teacher = {name: nn.Parameter(3 * parameter.detach()) for name, parameter in model.named_parameters()}
    with watch(model, summary, **FEW):
        for step in range(3):
            torch.func.functional_call(model, teacher, batch(step))
            weight = norm_of([model.last.weight])
            norms.append((step, *train(model, optimizer, 1)))
    log = written()
    assert log.series("gradients/total_2norm") == norms and log.series("weights/last.weight/2norm")[2] == (2, weight)


@pytest.mark.parametrize("has_block", [False, True])
def test_a_loss_that_is_told_after_a_look_at_the_updated_model(summary, written, has_block):
    optimizer, losses = torch.optim.SGD((model := Model()).parameters(), 0.1), []
    with watch(model, summary) as watcher:
        for step in range(3):
            with block_or_nothing(watcher, step, has_block):
                (loss := loss_of(model)).backward()
            optimizer.step()
            model(batch(9)).argmax()
            watcher.loss(loss.detach())
            losses.append((step, loss.item()))
    assert list(dict(written().series("vitals/loss")).items()) == losses


def test_a_validation_that_asks_for_its_inputs_gradient(summary, written):
    optimizer = torch.optim.SGD((model := Model()).parameters(), 0.1)
    with watch(model, summary, every=1):
        for _ in range(2):
            train(model.train(), optimizer, 1)
            torch.autograd.grad(model.eval()(x := batch(9).requires_grad_()).sum(), x)
    counts = [point.histogram_value.num for point in written().events.Histograms("activations/last/histogram")]
    assert counts == [96, 96]


@pytest.mark.parametrize("has_two_scalers", [False, True])
def test_a_backward_pass_of_one_part_leaves_the_others_gradients_as_they_were_read(summary, written, has_two_scalers):
    model, scaler, gradients = nn.ModuleDict({"a": Model(), "b": Model()}), torch.amp.GradScaler("cpu", 64.0), []
    scalers = {"a": scaler, "b": torch.amp.GradScaler("cpu", 4.0) if has_two_scalers else scaler}
    optimizers = {name: torch.optim.SGD(part.parameters(), 0.1) for name, part in model.items()}
    with watch(model, summary, **FEW):
        for name, part in model.items():
            scalers[name].scale(loss_of(part)).backward()
            gradients += [parameter.grad / scalers[name].get_scale() for parameter in part.parameters()]
            if not has_two_scalers:
                scaler.unscale_(optimizers[name])
                nn.utils.clip_grad_norm_(part.parameters(), 0.01)
        nn.utils.clip_grad_norm_(model.parameters(), 1e9)
        for name, optimizer in optimizers.items():
            scalers[name].step(optimizer)
    assert written().series("gradients/total_2norm") == [(0, norm_of(gradients))]


def test_a_gradient_penalty_is_no_step(summary, written):
    optimizer, norms = torch.optim.SGD((model := Model()).parameters(), 0.1), []
    with watch(model, summary, **FEW):
        for step in range(3):
            (slope,) = torch.autograd.grad(model(x := batch(step).requires_grad_()).sum(), x, create_graph=True)
            optimizer.zero_grad()
            (loss_of(model) + slope.square().mean()).backward()
            norms.append((step, gradient_norm(model)))
            optimizer.step()
    assert written().series("gradients/total_2norm") == norms


@pytest.mark.parametrize("how", ["forward", "inner layer first", "checkpoint"])
def test_other_ways_into_the_model(summary, written, how):
    optimizer = torch.optim.SGD((model := Model()).parameters(), 0.1)
    calls = {
        "forward": model.forward,
        "inner layer first": lambda x: model.last(model.block[0](torch.cat([x, x[..., :3]], -1))),
        "checkpoint": lambda x: checkpoint(model, x.requires_grad_(), use_reentrant=True),
    }
    with watch(model, summary, every=3):
        for step in range(4):
            (output := calls[how](batch(step))).sum().backward()
            optimizer.step()
            torch.no_grad()(model)(batch(9))
    assert steps_of(log := written(), "activations/block.0/mean") == steps_of(log, "gradients/total_2norm") == [0, 3]
    assert_stats(log, "activations/last", output.detach())


@pytest.mark.filterwarnings("ignore:watch cannot see inside torch.compile")
@pytest.mark.parametrize("part", ["passes", "optimizer", "clipping", "everything"])
def test_compiled_parts_of_the_loop(summary, written, part):
    if part == "everything" and torch.__version__ < "2.6":
        pytest.skip("this torch shows no step from inside one compiled function, and the watcher says so")

    def run(model, watcher):
        torch.compiler.reset()
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")

        def compiled(name, function):
            return torch.compile(function, backend="eager") if watcher and name == part else function

        passes = compiled("passes", lambda x: model(x).square().mean())
        clip = compiled("clipping", lambda: nn.utils.clip_grad_norm_(model.parameters(), 0.01))
        update = compiled("optimizer", lambda: optimizer.step())

        def train_step(x):
            loss = passes(x)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            norm = clip()
            update(), scaler.update(), optimizer.zero_grad()
            return norm

        train_step = compiled("everything", train_step)
        return [(step, pytest.approx(train_step(batch(step)).item(), 1e-5)) for step in range(3)]

    expected = run(Model(), None)
    run(model := Model(), watch(model, summary, **FEW))
    assert (log := written()).series("gradients/total_2norm") == log.series("vitals/gradient_2norm") == expected


@pytest.mark.filterwarnings("ignore:watch cannot see inside torch.compile")
@pytest.mark.parametrize("has_block", [False, True])
@pytest.mark.parametrize("has_hook", [False, True])
def test_a_model_is_compiled_once(summary, has_block, has_hook):
    torch.compiler.reset()
    optimizer, graphs = torch.optim.SGD((model := Model()).parameters(), 0.1), []
    has_hook and model.block[1].register_forward_hook(lambda *_: None)
    watcher = watch(model, summary)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for step in range(6):
        with block_or_nothing(watcher, step, has_block):
            train(compiled, optimizer, 1)
    assert len(graphs) == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
def test_a_watched_model_can_be_copied_saved_scripted_and_traced(summary, written):
    model = nn.Sequential(nn.Linear(5, 3), nn.Tanh())
    holder = nn.ModuleDict({"model": model, "lstm": nn.LSTM(2, 2)})
    holder.watcher = watch(holder, summary)
    (output := model(batch(0))).sum().backward()
    torch.save(model, file := io.BytesIO())
    assert b"lbsummary" not in file.getvalue() + pickle.dumps(holder.lstm)
    copies = [copy.deepcopy(holder).model, torch.jit.script(model), torch.fx.symbolic_trace(model)]
    assert torch.equal(copies[0](batch(0)), output)
    assert all(torch.equal(torch.no_grad()(one)(batch(0)), output) for one in copies)
    twin = nn.Linear(5, 3)
    vars(twin).update(vars(model[0]), _parameters={name: 0 * one for name, one in model[0].named_parameters()})
    assert not twin(batch(0)).any(), "a module that has another's attributes runs its own code"
    assert_stats(written(), "activations/model.1", output.detach())


def test_an_evaluation_passes_only_the_outer_gates_and_the_model_is_walked_once(summary, monkeypatch):
    model, walks, walk = nn.Sequential(Model()), [], _runner.Model
    monkeypatch.setattr(_runner, "Model", lambda *arguments: walks.append(1) or walk(*arguments))
    with watch(model, summary, every=1):
        train(model, torch.optim.SGD(model.parameters(), 0.1), 5)
        torch.no_grad()(model)(batch(0))
        assert [name for name, module in model.named_modules() if module._compiled_call_impl] == ["", "0"]
    assert len(walks) == 1


def test_watching_a_model_again_counts_nothing_twice(summary, written):
    watch(model := Model(), summary), watch(model, summary)
    norms = train(model, torch.optim.SGD(model.parameters(), 0.1), 1)
    with pytest.warns(SummaryWarning, match="no training step"):
        assert written().series("gradients/total_2norm") == [(0, norms[0])]


@pytest.mark.filterwarnings("ignore::lbsummary.SummaryWarning")
def test_stop_on_nan_needs_no_block(summary):
    optimizer = torch.optim.SGD((model := Model()).parameters(), 0.1)
    watch(model, summary, stop_on_nan=True)
    train(model, optimizer, 3)
    model.block[1].register_forward_hook(lambda _, __, output: output * math.nan)
    with pytest.raises(NonFiniteError) as raised:
        train(model, optimizer, 1)
        summary.flush()
    assert raised.value.first == NonFinite(3, 0, "block.1", "forward")
