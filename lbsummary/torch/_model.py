"""A model as its author wrote it, without the wrappers of DDP, FSDP, checkpointing and torch.compile."""

import enum
from typing import Any, NamedTuple

import torch
from torch import nn

from .._backends.torch import is_dtensor
from ._holdings import Holding, Sharing
from ._sharded import Managed, Zero3Holding, managed_parameters
from ._tensors import tensors_in
from ._wrappers import Kind, Wrappers, class_of, kind_of, peeled

_PARAMETER_BOXES = (nn.ParameterList, nn.ParameterDict)


class Role(enum.Enum):
    LEAF = enum.auto()
    ATTENTION = enum.auto()  # nn.MultiheadAttention, which applies its `out_proj` without calling it.
    OWNER = enum.auto()  # Has children, and parameters of its own.
    PARENT = enum.auto()


class Layer(NamedTuple):
    name: str
    module: nn.Module  # The one to hook: for a compiled module its wrapper, whose hooks run outside the compiled code.
    role: Role
    is_compiled: bool
    output_name: str | None  # None if its output is never recorded.

    @property
    def is_innermost(self) -> bool:
        """Whether no layer can be seen inside it."""
        return self.is_compiled or self.role in (Role.LEAF, Role.ATTENTION)


class _Node(NamedTuple):
    path: str
    name: str
    compiled: nn.Module | None  # What to hook, if its code is compiled.
    is_hidden: bool


class Model:
    """Names and parameters as they are now: FSDP and lazy modules swap parameters as they run."""

    def __init__(self, root: nn.Module, wrappers: Wrappers, runs_eagerly: bool = False) -> None:
        self.layers: list[Layer] = []  # Those that can take hooks.
        self.opaque: list[str] = []  # Compiled, scripted or fused: hooks do not see inside.
        self.nodes: dict[nn.Module, _Node] = {}
        self._wrappers, self.runs_eagerly = wrappers, runs_eagerly
        self._visit(root, "", is_hidden=False)
        self.name = next(iter(self.nodes.values())).name
        self._managed: Managed = managed_parameters(wrappers, self.nodes)
        for module, node in self.nodes.items():
            if not node.is_hidden:
                self._add_layer(module, node)

    def compiled_from_outside(self) -> list[Layer]:
        """The wrappers of torch.compile that run this model's modules, but are no part of it."""
        hooked, found = {layer.module for layer in self.layers}, []
        for wrapper in () if self.runs_eagerly else self._wrappers.of_kind(Kind.COMPILED):
            if wrapper not in hooked and (node := self.nodes.get(peeled(wrapper)[0])) and not node.is_hidden:
                found.append(Layer(node.name, wrapper, Role.PARENT, True, None))
        return found

    def holdings(self) -> list[Holding]:
        """A tied parameter appears once, under its first name."""
        found: dict[int, Holding] = {}
        for module, (path, layer, _, _) in self.nodes.items():
            managed = self._managed.get(module, {})
            for name, maker in managed.items():
                if id(maker) not in found:
                    found[id(maker)] = maker(f"{path}.{name}" if path else name, layer, module)
            for name, parameter in module._parameters.items():
                if (
                    parameter is None
                    or name in managed
                    or id(parameter) in found
                    or _is_stand_in(parameter, self._managed)
                ):
                    continue
                kind = Zero3Holding if hasattr(parameter, "ds_tensor") else Holding
                found[id(parameter)] = kind(f"{path}.{name}" if path else name, layer, module, parameter)
        return list(found.values())

    def sharing(self, holdings: list[Holding], ranks: int, replicated: bool | None) -> Sharing:
        claims = self._wrappers.claims

        def is_parallel() -> bool:
            return any(type(h) is not Holding or is_dtensor(h.parameter) or h.parameter in claims for h in holdings)

        self._wrappers.read_claims(is_parallel)
        return Sharing(ranks, replicated, claims, is_parallel())

    def _visit(self, outermost: nn.Module, path: str, is_hidden: bool) -> None:
        module, wrappers = peeled(outermost)
        if module in self.nodes:
            return
        for wrapper in wrappers:
            self._wrappers.note(wrapper)
        compiled = next((wrapper for wrapper in wrappers if kind_of(wrapper) is Kind.COMPILED), None)
        if compiled is None and getattr(module, "_compiled_call_impl", None) is not None:
            compiled = module
        compiled = None if self.runs_eagerly else compiled
        self.nodes[module] = _Node(path, path or class_of(module).__name__, compiled, is_hidden)
        is_hidden |= compiled is not None or _is_attention(module) or isinstance(module, torch.jit.ScriptModule)
        for name, child in module.named_children():
            self._visit(child, f"{path}.{name}" if path else name, is_hidden or name == "parametrizations")

    def _add_layer(self, module: nn.Module, node: _Node) -> None:
        if node.compiled is not None or isinstance(module, torch.jit.ScriptModule):
            self.opaque.append(node.name)
            if node.compiled is None:
                return
        role = self._role_of(module)
        output_name = f"{node.path}.out_proj".lstrip(".") if role is Role.ATTENTION else node.name
        hooked = module if node.compiled is None else node.compiled
        self.layers.append(Layer(node.name, hooked, role, node.compiled is not None, output_name))

    def _role_of(self, module: nn.Module) -> Role:
        if _is_attention(module):
            return Role.ATTENTION
        children = module._modules
        if children.keys() <= {"parametrizations"}:
            return Role.LEAF
        owns = (
            any(parameter is not None and name != "_flat_param" for name, parameter in module._parameters.items())
            or module in self._managed
            or "parametrizations" in children
            or any(isinstance(child, _PARAMETER_BOXES) for child in children.values())
        )
        return Role.OWNER if owns else Role.PARENT


def _is_attention(module: nn.Module) -> bool:
    """FSDP2 makes a subclass."""
    return isinstance(module, nn.MultiheadAttention) and type(module).forward is nn.MultiheadAttention.forward


def _is_stand_in(parameter: Any, managed: Managed) -> bool:
    """A lazy module's placeholder, or a flat parameter whose members are known."""
    if getattr(parameter, "_is_flat_param", False):
        return all(info.module in managed for info in parameter._param_infos)
    return issubclass(type(parameter), nn.UninitializedParameter)  # On torch 2.4, any DTensor passes isinstance().


def may_run_fused(module: nn.Module, inputs: Any) -> bool:
    """Any hook in such a layer would turn off its fused kernel, and so change the results."""
    if not isinstance(module, nn.TransformerEncoderLayer) or module.training:
        return False
    return not (torch.is_grad_enabled() and any(t.requires_grad for t in (*tensors_in(inputs), *module.parameters())))
