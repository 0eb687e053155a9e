"""A model as its author wrote it, without the wrappers of DDP, checkpointing and torch.compile."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

# By the name of any base class, so that none of their packages has to be imported.
_WRAPPED = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}


class Layer(NamedTuple):
    name: str
    module: nn.Module
    is_leaf: bool
    output_name: str | None  # Under which its output is recorded, if it is.


class Weight(NamedTuple):
    name: str
    layer: str
    parameter: Tensor


class Model:
    """Names and parameters as they are now: FSDP2 and lazy modules swap parameters as they run."""

    def __init__(self, root: nn.Module) -> None:
        self.layers: list[Layer] = []  # Those that can take hooks.
        self.opaque: list[str] = []  # Compiled, scripted or fused: hooks do not see inside.
        self.is_data_parallel = False
        self._owners: dict[nn.Module, tuple[str, str]] = {}
        self._visit(root, "", hidden=False)

    def weights(self) -> list[Weight]:
        """A tied weight appears once."""
        found: dict[int, Weight] = {}
        for module, (path, layer) in self._owners.items():
            for name, parameter in module._parameters.items():
                if parameter is not None and not isinstance(parameter, nn.UninitializedParameter):
                    found.setdefault(id(parameter), Weight(f"{path}.{name}" if path else name, layer, parameter))
        return list(found.values())

    def _visit(self, module: nn.Module, path: str, hidden: bool) -> None:
        compiled = None
        while wrapper := next((base.__name__ for base in type(module).__mro__ if base.__name__ in _WRAPPED), None):
            self.is_data_parallel |= wrapper == "DistributedDataParallel"
            if wrapper == "OptimizedModule":
                compiled = compiled or module
            module = getattr(module, _WRAPPED[wrapper])
        if module in self._owners:
            return
        name = path or type(module).__name__
        self._owners[module] = (path, name)
        self.is_data_parallel |= "DDP" in type(module).__name__ and hasattr(module, "set_requires_gradient_sync")
        is_closed = (
            isinstance(module, torch.jit.ScriptModule) or getattr(module, "_compiled_call_impl", None) is not None
        )
        is_opaque = is_closed or compiled is not None
        is_attention = type(module) is nn.MultiheadAttention  # It applies `out_proj` without calling it.
        if not hidden:
            if is_opaque:
                self.opaque.append(name)
            if compiled is not None:  # The wrapper's own hooks run outside the compiled code.
                self.layers.append(Layer(name, compiled, True, name))
            elif is_attention and not is_closed:
                self.layers.append(Layer(name, module, False, f"{path}.out_proj".lstrip(".")))
            elif not is_closed:
                is_leaf = not set(module._modules) - {"parametrizations"}
                self.layers.append(Layer(name, module, is_leaf, name if is_leaf else None))
        for child_name, child in module.named_children():
            child_path = f"{path}.{child_name}" if path else child_name
            self._visit(child, child_path, hidden or is_opaque or is_attention or child_name == "parametrizations")


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif isinstance(value, torch.distributions.Distribution):
        yield from tensors_in(vars(value))
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from tensors_in(getattr(value, field.name, None))


def may_run_fused(module: nn.Module, inputs: Any) -> bool:
    """Any hook in such a layer would turn off its fused kernel, and so change the results."""
    if not isinstance(module, nn.TransformerEncoderLayer) or module.training:
        return False
    return not (torch.is_grad_enabled() and any(t.requires_grad for t in (*tensors_in(inputs), *module.parameters())))


def is_recomputing() -> bool:
    """Activation checkpointing runs the forward pass again, inside the backward pass."""
    return bool(torch._C._current_graph_task_id() != -1)


def unobserved() -> contextlib.AbstractContextManager[Any]:
    """Keeps our operations from dispatch modes: selective checkpointing expects the same ones in both passes."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else contextlib.nullcontext()


def is_transformed(tensor: Tensor) -> bool:
    """Inside torch.vmap or torch.func.grad, a tensor has no values that could leave."""
    functorch: Any = torch._C._functorch
    return bool(functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(tensor))
