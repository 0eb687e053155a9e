"""A model as its author wrote it, without the wrappers of DDP, FSDP, checkpointing and torch.compile."""

import enum
import functools
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._backends.torch import is_dtensor
from .. import _compat
from .outputs import tensors_in
from .parameters import Holding, Sharing
from .sharded import Managed, holding_of, managed_parameters
from .wrappers import Kind, Wrappers, class_of, is_distributed, kind_of, peeled

_PARAMETER_BOXES = (nn.ParameterList, nn.ParameterDict)


class Role(enum.Enum):
    """What a module has inside."""

    LEAF = enum.auto()
    ATTENTION = enum.auto()  # nn.MultiheadAttention, which applies its `out_proj` without calling it.
    OWNER = enum.auto()  # Has children, and parameters of its own.
    PARENT = enum.auto()


class Layer(NamedTuple):
    """A module that can take hooks."""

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
    """A model's layers as a block begins, and its parameters as they are in the present phase of the step."""

    def __init__(
        self, root: nn.Module, wrappers: Wrappers, ranks: int, replicated: bool | None, sees_all: bool
    ) -> None:
        """With `sees_all`, hooks see inside torch.compile, or it is turned off."""
        if is_distributed():
            wrappers.search()
        self.may_search = False  # Whether the time that another search for wrappers takes may be spent.
        self._ranks, self._replicated = ranks, replicated
        self.with_scripts: set[str] = set()  # The layers that call a scripted one, which can take no hooks.
        self.layers: list[Layer] = []  # Those that can take hooks.
        self.opaque: list[str] = []  # Compiled, scripted or fused: hooks do not see inside.
        self.fused_calls = 0
        self.nodes: dict[nn.Module, _Node] = {}
        self._wrappers, self.sees_all = wrappers, sees_all
        self._visit(root, "", is_hidden=False)
        wrappers.walked = set(map(id, self.nodes))
        self.name = next(iter(self.nodes.values())).name
        self._managed: Managed = managed_parameters(wrappers, self.nodes)
        for module, node in self.nodes.items():
            if not node.is_hidden:
                self._add_layer(module, node)

    def compiled_from_outside(self) -> list[Layer]:
        """The wrappers of torch.compile that run this model's modules, but are no part of it."""
        if _compat.may_compile():
            self._wrappers.search()
        hooked, found = {layer.module for layer in self.layers}, []
        for wrapper in () if self.sees_all else self._wrappers.of_kind(Kind.COMPILED):
            if wrapper not in hooked and (node := self.nodes.get(peeled(wrapper)[0])) and not node.is_hidden:
                found.append(Layer(node.name, wrapper, Role.PARENT, True, None))
        return found

    def layer_of(self, module: nn.Module) -> Layer | None:
        """Also of a module that takes no hooks, or of its wrapper. None if it is no part of the model."""
        node = self.nodes.get(peeled(module)[0])
        return node and Layer(node.name, module, Role.PARENT, False, node.name)

    def note_fused(self, layer: Layer) -> None:
        self.fused_calls += 1
        if layer.name not in self.opaque:
            self.opaque.append(layer.name)

    def begin_phase(self) -> None:
        """Forget the parameters: FSDP and lazy modules swap them as they run."""
        for name in ("holdings", "sharing"):
            vars(self).pop(name, None)

    @functools.cached_property
    def holdings(self) -> list[Holding]:
        """All parameters. A tied one appears once, under its first name."""
        found: dict[int, Holding | None] = {}
        for module, (path, layer, _, _) in self.nodes.items():
            managed, lead = self._managed.get(module, {}), f"{path}." if path else ""
            for name, maker in managed.items():
                if id(maker) not in found:
                    found[id(maker)] = maker(lead + name, layer, module)
            for name, parameter in module.named_parameters(recurse=False):
                if name not in managed and id(parameter) not in found:
                    found[id(parameter)] = holding_of(lead + name, layer, module, parameter, self._managed)
        return [holding for holding in found.values() if holding is not None]

    @functools.cached_property
    def sharing(self) -> Sharing:
        claims, holdings = self._wrappers.claims, self.holdings

        def is_parallel() -> bool:
            return any(type(h) is not Holding or is_dtensor(h.parameter) or h.parameter in claims for h in holdings)

        self._wrappers.read_claims(lambda: self.may_search and not is_parallel())
        return Sharing(self._ranks, self._replicated, claims, is_parallel())

    def stepped_by(self, optimizer: torch.optim.Optimizer) -> list[Holding]:
        stepped = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        return [holding for holding in self.holdings if id(holding.parameter) in stepped]

    def _visit(self, outermost: nn.Module, path: str, is_hidden: bool) -> None:
        module, wrappers = peeled(outermost)
        if module in self.nodes:
            return
        for wrapper in wrappers:
            self._wrappers.note(wrapper)
        compiled = next((wrapper for wrapper in wrappers if kind_of(wrapper) is Kind.COMPILED), None)
        if compiled is None and _compat.compiled_call(module) is not None:
            compiled = module
        compiled = None if self.sees_all else compiled
        self.nodes[module] = _Node(path, path or class_of(module).__name__, compiled, is_hidden)
        is_hidden |= compiled is not None or _is_attention(module) or isinstance(module, torch.jit.ScriptModule)
        for name, child in module.named_children():
            self._visit(child, f"{path}.{name}" if path else name, is_hidden or name == "parametrizations")
        for child in _compat.keras_layers(module):
            self._visit(child, f"{path.removesuffix('_functional').rstrip('.')}.{child.name}".lstrip("."), is_hidden)

    def _add_layer(self, module: nn.Module, node: _Node) -> None:
        if node.compiled is not None or isinstance(module, torch.jit.ScriptModule):
            self.opaque.append(node.name)
            if node.compiled is None:
                callers = (one for one in reversed(self.layers) if type(one.module).forward is not nn.Module.forward)
                above = (one.name for one in callers if one.name == self.name or node.path.startswith(f"{one.name}."))
                self.with_scripts.add(next(above, ""))
                return
        role = self._role_of(module)
        output_name = f"{node.path}.out_proj".lstrip(".") if role is Role.ATTENTION else node.name
        hooked = module if node.compiled is None else node.compiled
        self.layers.append(Layer(node.name, hooked, role, node.compiled is not None, output_name))

    def _role_of(self, module: nn.Module) -> Role:
        if _is_attention(module):
            return Role.ATTENTION
        children = dict(module.named_children())
        if children.keys() <= {"parametrizations"}:
            return Role.LEAF
        owns = (
            any(name != "_flat_param" for name, _ in module.named_parameters(recurse=False))
            or module in self._managed
            or "parametrizations" in children
            or any(isinstance(child, _PARAMETER_BOXES) for child in children.values())
        )
        return Role.OWNER if owns else Role.PARENT


def _is_attention(module: nn.Module) -> bool:
    """Whether it is torch's own attention, or the subclass that FSDP2 makes of it."""
    return isinstance(module, nn.MultiheadAttention) and type(module).forward is nn.MultiheadAttention.forward


def may_run_fused(module: nn.Module, inputs: Any) -> bool:
    """Whether the call may take a fused kernel, which any hook in the layer would turn off, changing the results."""
    if not isinstance(module, nn.TransformerEncoderLayer) or module.training:
        return False
    return not (torch.is_grad_enabled() and any(t.requires_grad for t in (*tensors_in(inputs), *module.parameters())))
