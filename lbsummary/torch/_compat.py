"""The private interfaces of torch that `watch` uses, each with what it costs if it is gone.

The inner state of DDP, FSDP and DeepSpeed is read where each is handled, in `_model/`. Importing this module refuses
a torch that is too old.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, ParamSpec, TypeVar

import torch

_LOWEST = (2, 4)
if tuple(map(int, torch.__version__.split(".")[:2])) < _LOWEST:
    raise ImportError(
        f"lbsummary.torch needs torch {_LOWEST[0]}.{_LOWEST[1]} or later, and this is {torch.__version__}: upgrade it, "
        "or record with Summary's own calls"
    )

_P = ParamSpec("_P")
_Result = TypeVar("_Result")
_REHEARSALS = ("_shape_inference", "_forward_metadata_inference")  # As older and newer torch name it.
_NO_CHANGE = contextlib.nullcontext()
_frame_callback: Any = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", type(None))

gone: dict[str, str] = {}  # For each cost, the error that showed it. The watcher takes them out, and warns.


def private(cost: str, otherwise: Callable[[], Any]) -> Callable[[Callable[_P, _Result]], Callable[_P, _Result]]:
    """Marks a function that uses a private interface. If that is gone, the function returns `otherwise()`."""

    def decorate(use: Callable[_P, _Result]) -> Callable[_P, _Result]:
        @functools.wraps(use)
        def guarded(*arguments: _P.args, **options: _P.kwargs) -> Any:
            try:
                return use(*arguments, **options)
            except (AttributeError, ImportError) as error:
                gone[cost] = str(error)
                return otherwise()

        return guarded

    return decorate


@private('compiled="graph" sees nothing', lambda: ({}, {}, {}, {}, {}))
def hook_tables(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    """A module's hooks before `forward` and after it, those of each that take keywords, and those that always run.

    torch's own registration gives each hook a key of its own, so blocks that are alike could not share their graph.
    """
    keywords = module._forward_pre_hooks_with_kwargs, module._forward_hooks_with_kwargs
    return module._forward_pre_hooks, module._forward_hooks, *keywords, module._forward_hooks_always_called


def outer_call(module: torch.nn.Module) -> Any:
    """What a call of the module runs in place of its hooks and `forward`, as after `module.compile()`, or None.

    If torch stops looking there, no pass is seen, and the watcher says so.
    """
    return vars(module).get("_compiled_call_impl")


def outer_calls_in(attributes: Iterable[dict[str, Any]]) -> list[Any]:
    """Those that some modules have, given the `vars` of each."""
    return [its["_compiled_call_impl"] for its in attributes if "_compiled_call_impl" in its]


def set_outer_call(module: torch.nn.Module, call: Any) -> None:
    if call is None:
        vars(module).pop("_compiled_call_impl", None)
    else:
        vars(module)["_compiled_call_impl"] = call


@private("a watched model cannot be scripted", lambda: None)
def hide_outer_calls_from_torchscript() -> None:
    """It would try to compile the attribute, and fail on its annotation."""
    ignored = torch.jit._recursive.ignored_attributes
    if "_compiled_call_impl" not in ignored:
        ignored.append("_compiled_call_impl")


def plain_call(module: Any) -> Any:
    """What runs the module's hooks and `forward`."""
    return module._call_impl


def is_in_compiled_region() -> bool:
    """Whether torch.compile would compile a function that is called now. An old torch always says no."""
    return _frame_callback() is not None


def is_replica(module: torch.nn.Module) -> bool:
    """Whether DataParallel has made the module, for one call on one device."""
    return bool(vars(module).get("_is_replica"))


def children_of(module: torch.nn.Module) -> Any:
    """The mapping that holds them, which lasts as long as the module."""
    return module._modules


def parameters_of(module: torch.nn.Module) -> Any:
    """The same for its own parameters."""
    return module._parameters


@private("a block with torch.func's transforms may lack its weights", bool)
def is_inside_transform() -> bool:
    """Whether this is inside torch.vmap or torch.func.grad, where even a plain tensor cannot be read."""
    return torch._C._functorch.peek_interpreter_stack() is not None


@private("under DDP's join(), steps must be numbered by watcher.step()", list)
def shadowing_places() -> list[tuple[Any, str]]:
    """The method by which a rank that has run out of inputs takes part in the others' step."""
    ddp, name = torch.nn.parallel.DistributedDataParallel, "_match_all_reduce_for_bwd_pass"
    getattr(ddp, name)
    return [(ddp, name)]


@private("torch.fx's tracing is taken for a pass", bool)
def is_fx_tracing() -> bool:
    tracing: Any = torch.fx._symbolic_trace
    ask = getattr(tracing, "is_fx_symbolic_tracing", None) or tracing.is_fx_tracing  # The newer name, and the older.
    return bool(ask())


@private("a pass that is wholly inside a reentrant checkpoint is taken for an evaluation", bool)
def is_in_autograd_function() -> bool:
    """Whether this is the `forward` of an autograd.Function, in which the grad mode is off also in training."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_recorded_by_autograd(module: torch.nn.Module) -> bool:
    """Of a call that begins now. A reentrant checkpoint and compiled code are recorded only as a whole."""
    return torch.is_grad_enabled() or (module.training and is_in_autograd_function())


@private("gradients are read only when an optimizer gets them", lambda: None)
def after_backward(call: Callable[[], None]) -> None:
    """From inside a backward pass: have this called once it has ended, and DDP and FSDP have reduced the gradients.

    They queue their own calls later than this, so ours queues itself a second time.
    """
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(call))


@private("gradients are read after torch's clipping", list)
def clipping_places() -> list[tuple[Any, str]]:
    """The function that each of torch's ways to clip looks up before it changes anything, however it was imported."""
    module, name = torch.nn.utils.clip_grad, "_group_tensors_by_device_and_dtype"
    getattr(module, name)
    return [(module, name)]


def has_compiled_forward(module: torch.nn.Module) -> bool:
    """As after `module.forward = torch.compile(module.forward)`. If the mark is gone, that is compiled twice."""
    return hasattr(module.forward, "_torchdynamo_orig_callable")


@private("layers inside a compiled function are left out without a warning", bool)
def has_compiled() -> bool:
    """Whether torch.compile has made a graph in this process."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return utilities is not None and utilities.counters["stats"]["unique_graphs"] > 0


@private('under compiled="graph", a watched model may run the graph of an unwatched one of its class', bool)
def guard_hooks(is_wanted: bool) -> bool:
    """Whether new graphs check that a module without hooks still has none. Returns the setting before."""
    config: Any = torch._dynamo.config
    was_wanted, config.skip_nnmodule_hook_guards = not config.skip_nnmodule_hook_guards, not is_wanted
    return was_wanted


def may_compile() -> bool:
    """Whether the compiler is loaded."""
    return "torch._dynamo" in sys.modules


@private("a DDP around the watched model may not be found", lambda: None)
def running_ddp() -> Any:
    """The DDP whose forward pass is under way, or None."""
    return torch.nn.parallel.DistributedDataParallel._active_ddp_module


@private("activations under checkpointing may count twice", lambda: -1)
def backward_pass() -> int:
    """The number of the backward pass that is under way, or -1."""
    return int(torch._C._current_graph_task_id())


def is_recomputing() -> bool:
    """Whether this is inside a backward pass, where activation checkpointing runs the forward pass again."""
    return backward_pass() != -1


@private("selective checkpointing may notice the watcher's operations", contextlib.nullcontext)
def unobserved() -> contextlib.AbstractContextManager[Any]:
    """Keeps our operations from dispatch modes: selective checkpointing expects the same ones in both passes."""
    if not torch._C._len_torch_dispatch_stack() or torch.compiler.is_compiling():  # The compiler traces by modes.
        return _NO_CHANGE
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()


@private("tensors inside torch.vmap are left out with a less clear warning", bool)
def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether the tensor is inside torch.vmap or torch.func.grad, where it has no values that could leave."""
    functorch: Any = torch._C._functorch
    return bool(functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(tensor))


@private("tensors are read again each time", object)
def version_of(tensor: torch.Tensor) -> object:
    """A value that changes when the tensor is changed in place."""
    return None if tensor.is_inference() else (tensor._version, getattr(tensor, "_local_tensor", tensor)._version)


def change_detector(tensor: torch.Tensor) -> Callable[[], bool]:
    """Tells whether the tensor has been changed in place since. It does not keep a plain tensor's memory alive."""
    with unobserved():
        witness = tensor.detach()  # It shares the counter of changes, also once it has other data.
        if type(witness) is torch.Tensor:
            witness.data = witness.new_empty(0)
    version = version_of(witness)
    return lambda: version_of(witness) != version


@private("the gradient of an output that is changed in place is not seen", lambda: None)
def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor of which this one is a view, if it is one."""
    return tensor._base


@private("a Keras model has only its last output", list)
def keras_layers(module: Any) -> list[Any]:
    """The layers inside a Keras layer. Those that it keeps in lists are no children for torch."""
    is_keras = isinstance(module, getattr(sys.modules.get("keras"), "Layer", ()))
    return [layer for layer in module._layers if isinstance(layer, torch.nn.Module)] if is_keras else []


def is_rehearsing() -> bool:
    """Whether a pipeline stage is learning its shapes, by running once on zeros or on memory that was never written."""
    return _pipeline_frame(_REHEARSALS) is not None


def feeds_a_later_stage() -> bool:
    """Whether this forward pass is that of a pipeline stage other than the last."""
    frame = _pipeline_frame(("forward_one_chunk",))
    return frame is not None and not getattr(frame.f_locals.get("self"), "is_last", True)


def _pipeline_frame(names: tuple[str, ...]) -> FrameType | None:
    """A stage leaves no trace in its module, so only the stack tells."""
    frame: FrameType | None = sys._getframe() if "torch.distributed.pipelining" in sys.modules else None
    while frame is not None and frame.f_code.co_name not in names:
        frame = frame.f_back
    return frame
