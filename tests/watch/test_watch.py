"""`watch` in one process."""

import copy
import functools
import io

import pytest
import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks
from torch.utils import checkpoint

from jobs.models import Net, batch, loss_of
from lbsummary import DummySummary, SummaryWarning
from lbsummary.debug import BlobType, Finding, Location
from lbsummary.torch import watch
from reading import assert_stats

QUIET = pytest.mark.filterwarnings("ignore::lbsummary.SummaryWarning")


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
    model, others = Net(), set(_global_optimizer_post_hooks)
    with watch(model, summary, every=1, find_nan=True) as watcher, pytest.raises(KeyError), watcher.step(0):
        raise KeyError
    with watcher.step(1):
        loss_of(model, batch(0)).backward()
    assert not any(module._compiled_call_impl for module in model.modules())
    assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())
    assert set(_global_optimizer_post_hooks) <= others
    log = written()
    assert not names(log, "gradients/") and not names(log, "activations/")
    assert [step for step, _ in log.series("weights/block.0.bias/max")] == [0]


@pytest.mark.parametrize(
    ("options", "work", "words"),
    [
        ({}, lambda model: model(batch(0)), "no gradients"),
        ({"gradients": False}, lambda model: None, "no forward pass"),
        ({"include": ["frist*"], "gradients": False}, lambda model: None, "matches no name"),
    ],
)
def test_seeing_nothing_is_never_silent(summary, options, work, words):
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
    (message,) = [str(warning.message) for warning in caught if warning.category is SummaryWarning]
    assert ("only did not run" in message) == how.startswith("function"), "there, watch can only guess"
    assert_stats(written(), "gradients/0.weight", model[0].weight.grad)


@pytest.mark.skipif(not hasattr(checkpoint, "CheckpointPolicy"), reason="needs torch 2.5")
def test_selective_checkpointing_does_not_notice(summary, written):
    model = nn.Sequential(nn.Linear(5, 3), nn.Tanh(), nn.Linear(3, 3))
    contexts = functools.partial(
        checkpoint.create_selective_checkpoint_contexts, lambda *_, **__: checkpoint.CheckpointPolicy.PREFER_SAVE
    )
    with watch(model, summary, find_nan=True) as watcher, watcher.step(0):
        checkpoint.checkpoint(model, batch(0), use_reentrant=False, context_fn=contexts).sum().backward()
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


def test_the_dummy_hooks_nothing():
    model = Net()
    with pytest.warns(SummaryWarning, match="dummy"):
        watcher = watch(model, DummySummary(), find_nan=True)
    with watcher, watcher.step(0):
        assert not any(module._compiled_call_impl for module in model.modules())


def test_compiled_code_is_not_compiled_anew_each_step(summary):
    torch.compiler.reset()
    model, graphs = nn.Sequential(nn.Linear(5, 3), nn.Tanh()), []
    call = torch.compile(lambda x: model(x), backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    with pytest.warns(SummaryWarning, match="torch.compile"), watch(model, summary, every=2, find_nan=True) as watcher:
        for step in range(12):
            with watcher.step(step):
                call(batch(0)).sum().backward()
    assert len(graphs) == 1


@pytest.mark.parametrize("find_nan", [False, True])
def test_an_encoder_keeps_its_fused_kernel_where_it_has_one(summary, written, find_nan):
    model, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 3, 8)
    with watch(model, summary, every=1, gradients=False, find_nan=find_nan) as watcher:
        with watcher.step(0):
            model(x)
        with pytest.warns(SummaryWarning, match="fused"), watcher.step(1), torch.profiler.profile() as profile:
            torch.no_grad()(model)(x)
    assert "aten::_transformer_encoder_layer_fwd" in {event.name for event in profile.events()}
    assert [step for step, _ in written().series("activations/linear1/mean")] == [0]


def test_attention_shows_its_output(summary, written):
    model, x = nn.ModuleDict({"attn": nn.MultiheadAttention(5, 1)}), batch(0)
    with watch(model, summary, gradients=False) as watcher, watcher.step(0):
        output, _ = model.attn(x, x, x)
    assert_stats(written(), "activations/attn.out_proj", output.detach())


def test_copies_made_during_a_step_are_plain_models(summary, written):
    model, file = nn.Sequential(nn.Linear(5, 3)), io.BytesIO()
    with watch(model, summary, gradients=False, find_nan=True) as watcher, watcher.step(0):
        torch.save(model, file)
        output = model(batch(0))
        assert torch.equal((copied := copy.deepcopy(model))(batch(0)), output)
    assert not any(module._compiled_call_impl for module in copied.modules())
    assert b"lbsummary" not in file.getvalue()
    assert_stats(written(), "activations/0", output.detach())


def test_a_vectorised_jacobian(summary):
    model = nn.Sequential(nn.Linear(5, 3), nn.Tanh())
    with watch(model, summary, gradients=False, find_nan=True) as watcher, watcher.step(0):
        jacobian = torch.autograd.functional.jacobian(model, batch(0)[0, 0], vectorize=True)
    assert torch.allclose(jacobian, torch.autograd.functional.jacobian(model, batch(0)[0, 0]))


@pytest.mark.parametrize("by_name", [False, True])
def test_an_optimizer_with_a_closure(summary, written, by_name):
    model, seen = Net(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def closure():
        optimizer.zero_grad()
        loss_of(model, batch(0)).backward()
        seen.append((model.last.bias.detach().clone(), model.last.bias.grad.clone()))

    with watch(model, summary, every=1) as watcher:
        for step in range(2):
            with watcher.step(step):
                optimizer.step(closure=closure) if by_name else optimizer.step(closure)
    log = written()
    assert_stats(log, "weights/last.bias", seen[1][0])
    assert_stats(log, "gradients/last.bias", seen[1][1])


def test_two_models_on_one_summary_draw_a_warning(summary):
    with pytest.warns(SummaryWarning) as caught:
        with watch(Net(), summary):
            watch(Net(), summary).remove()
        watch(Net(), summary).remove()
    assert ["ModuleDict" in str(warning.message) for warning in caught] == [True, False, False, False]


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
def test_a_scripted_layer_hides_only_its_own_outputs(summary, written):
    model = nn.Sequential(torch.jit.script(nn.Linear(5, 3)), nn.Tanh())
    with pytest.warns(SummaryWarning, match="TorchScript"), watch(model, summary) as watcher, watcher.step(0):
        (output := model(batch(0))).sum().backward()
    assert_stats(log := written(), "activations/1", output.detach())
    assert_stats(log, "gradients/0.weight", model[0].weight.grad)


def test_a_module_that_only_has_the_name_of_a_wrapper(summary, written):
    model = type("ActivationWrapper", (nn.Sequential,), {})(nn.Linear(5, 3))
    with watch(model, summary) as watcher, watcher.step(0):
        model(batch(0)).sum().backward()
    assert_stats(written(), "gradients/0.weight", model[0].weight.grad)


def test_outputs_under_vmap_are_left_out_with_a_warning(summary, written):
    model = nn.Sequential(nn.Linear(5, 3))
    with pytest.warns(SummaryWarning, match="torch.vmap"), watch(model, summary) as watcher, watcher.step(0):
        torch.vmap(model)(batch(0)).sum().backward()
    assert names(written(), "gradients/") == {"0.weight", "0.bias", "total_2norm"}


def test_a_container_is_not_taken_for_a_compiled_layer(summary, written):
    torch.compiler.reset()
    model = nn.ModuleDict({"layer": nn.Linear(5, 3), "scales": nn.ParameterList([torch.ones(1)])})
    loss = torch.compile(lambda output, scale: (output * scale).sum(), backend="eager")
    with watch(model, summary) as watcher, watcher.step(0):
        loss(model.layer(batch(0)), model.scales[0]).backward()
    assert names(written(), "activations/") == {"layer"}


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
def test_a_trace_made_during_a_step_holds_only_the_model(summary, accelerator):
    model = nn.Sequential(nn.Linear(5, 3))
    with watch(model, summary, gradients=False, find_nan=True) as watcher, watcher.step(0):
        traced = torch.jit.trace(model, batch(0))
    assert [node.kind() for node in traced.inlined_graph.nodes() if "aten::" in node.kind()] == ["aten::linear"]
