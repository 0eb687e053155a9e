"""The private names of torch that `watch` uses: each is still there, and one that is gone costs a feature."""

import ast
import sys

import pytest
import torch
import torch.utils.flop_counter
from torch import nn

from jobs.models import batch, loss_of
from launching import ROOT
from lbsummary import Summary, SummaryWarning
from lbsummary._base import dynamo
from lbsummary.torch import _compat, watch

NEW_TORCH = pytest.mark.skipif(torch.__version__ < "2.7", reason="an older torch has other names, or none")
PLACES = ("_compat.py", "_model/parameters.py", "_model/sharded.py", "_model/wrappers.py", "_model/zero.py")


def train(summary):
    with watch(model := nn.Sequential(nn.Linear(5, 2)), summary, find_nan=True) as watcher, watcher.step(0):
        loss_of(model, batch(0)).backward()


def test_private_names_stand_only_in_the_files_for_them():
    """The tests on real ranks fail if one of the wrappers' is gone, as they allow no warning."""
    for path in (ROOT / "lbsummary" / "torch").rglob("*.py"):
        tree = ast.parse(path.read_text())
        ours = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)} | {"_replace", "_getframe"}
        names = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        ours |= {node.attr for node in names if getattr(node.value, "id", "") == "self"}
        foreign = {node.attr for node in names if node.attr[0] == "_" and node.attr[1] != "_"} - ours
        assert not foreign or path.as_posix().endswith(PLACES), (path, foreign)


def test_each_private_interface_does_what_we_take_it_to():
    module, tensor, seen = nn.Linear(2, 2), torch.ones(2, requires_grad=True) * 1, []
    handles = [
        module.register_forward_pre_hook(print, with_kwargs=True),
        module.register_forward_hook(print, always_call=True, with_kwargs=True),
    ]
    assert [list(table) for table in _compat.hook_tables(module)] == [[handles[n].id] for n in (0, 1, 0, 1, 1)]
    assert _compat.outer_call(module) is None and _compat.running_ddp() is None
    module.compile(backend="eager")
    assert _compat.outer_call(module) is not None and not _compat.has_compiled()
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert _compat.has_compiled() and _compat.may_compile()
    assert not (_compat.is_in_compiled_region() or _compat.is_in_autograd_function() or _compat.is_fx_tracing())
    assert _compat.plain_call(module).__self__ is module and len(_compat.clipping_places()) == 1
    version = _compat.version_of(tensor)
    assert version == _compat.version_of(tensor) != _compat.version_of(tensor.mul_(2))
    assert _compat.base_of(tensor[:1]) is tensor
    tensor.register_hook(lambda _: seen.append(_compat.is_recomputing()))
    tensor.sum().backward()
    torch.vmap(lambda x: seen.append(_compat.is_transformed(x)) or x)(tensor)
    assert seen == [True, True] and not (_compat.is_recomputing() or _compat.is_transformed(tensor))
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter, _compat.unobserved():
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert counter.get_total_flops() == 0 and _compat.gone == {}


@NEW_TORCH
def test_a_pipeline_stage_has_the_methods_that_we_look_for():
    from torch.distributed.pipelining import PipelineStage

    assert any(hasattr(PipelineStage, name) for name in _compat._REHEARSALS)
    assert hasattr(PipelineStage, "forward_one_chunk") and hasattr(PipelineStage, "is_last")


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (nn.parallel.DistributedDataParallel, "_active_ddp_module"),
        (torch._C, "_current_graph_task_id"),
        (torch._C, "_len_torch_dispatch_stack"),
        (torch._C._functorch, "is_legacy_batchedtensor"),
    ],
)
def test_a_name_that_is_gone_costs_one_warning(summary, written, monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.warns(SummaryWarning, match=f"lacks what watch uses .*{name}") as caught:
        train(summary)
    assert len(caught) == 1 and {"gradients/total_2norm", "activations/0/mean"} <= written().tags


@NEW_TORCH
def test_a_summary_opens_without_the_compilers_private_names(tmp_path, monkeypatch):
    frames = sys.modules["torch._C._dynamo.eval_frame"]
    assert hasattr(frames, "set_code_exec_strategy")
    monkeypatch.delattr(frames, "_FrameAction")
    monkeypatch.setattr(dynamo, "_unannounced", [train])
    with pytest.warns(SummaryWarning, match="_FrameAction") as caught, Summary(tmp_path) as summary:
        train(summary)
    assert len(caught) == 1


@pytest.mark.guarded
def test_a_bug_of_ours_costs_a_warning(summary, monkeypatch):
    monkeypatch.setattr("lbsummary.torch._recording.quantities.Weights._blob_of", lambda *_: None + 1)
    with pytest.warns(SummaryWarning, match="'weights/0.weight'.* are left out: TypeError"):
        train(summary)
