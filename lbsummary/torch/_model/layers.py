"""A model as its author wrote it, without the wrappers of DDP, FSDP, checkpointing and torch.compile."""

import enum
import functools
import itertools
import operator
import weakref
import zlib
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._backends.torch import is_dtensor
from .. import _compat
from .._gates import compiled_call, compiled_calls_in
from .parameters import Holding, Sharing
from .sharded import Managed, is_flat_and_known, is_placeholder, managed_parameters
from .wrappers import Kind, Wrappers, class_of, kind_of, peeled
from .zero import holding_class

_PARAMETER_BOXES = (nn.ParameterList, nn.ParameterDict)


class Role(enum.Enum):
    """What a module has inside."""

    LEAF = enum.auto()
    ATTENTION = enum.auto()  # nn.MultiheadAttention, which applies its `out_proj` without calling it.
    OWNER = enum.auto()  # Has children, and parameters of its own.
    PARENT = enum.auto()


class Layer(NamedTuple):
    """A module whose calls can be seen."""

    name: str
    module: nn.Module  # The one to put a gate on: for a compiled module its wrapper, which runs outside its code.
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
    compiled: nn.Module | None  # What to put a gate on, if its code is compiled.
    is_hidden: bool


class Model:
    """A model's layers and parameters. It is walked once, and is good until it changes or gets new wrappers."""

    def __init__(
        self, root: nn.Module, wrappers: Wrappers, ranks: int, replicated: bool | None, sees_all: bool
    ) -> None:
        """With `sees_all`, code inside torch.compile is seen, or it is turned off."""
        self._ranks, self._replicated, self._wrappers, self.sees_all = ranks, replicated, wrappers, sees_all
        self.with_scripts: set[str] = set()  # The layers that call a scripted one, whose calls are not seen.
        self.layers: list[Layer] = []  # Those whose calls can be seen.
        self.opaque: list[str] = []  # Compiled or scripted: the calls inside are not seen.
        self.nodes: dict[nn.Module, _Node] = {}
        self._own_wrappers: list[nn.Module] = []
        self._visit(root, "", is_hidden=False)
        self.name = next(iter(self.nodes.values())).name
        self._managed: Managed = managed_parameters(wrappers, self.nodes)
        for module, node in self.nodes.items():
            if not node.is_hidden:
                self._add_layer(module, node)
        self._engines, self._ddps = self._around(Kind.DEEPSPEED), self._around(Kind.DDP)
        self.layer_at = {layer.module: layer for layer in (*self._compiled_from_outside(), *self.layers)}
        self.entries = self._entries_below(root)
        self._is_lazy = False
        self._last_stepped: tuple[list[Any], list[Holding]] = [], []
        self.holdings = self._find_holdings()  # All parameters. A tied one appears once, under its first name.
        self.holding_named = {holding.name: holding for holding in self.holdings}
        modules = [*self.nodes, *self._own_wrappers]
        self._attributes = [vars(module) for module in modules]
        self._views = [_compat.children_of(module).values() for module in modules]
        # FSDP swaps the parameters that it manages as it runs.
        self._views += [_compat.parameters_of(module).values() for module in modules if module not in self._managed]
        self._walked, self._wrapper_count = self._parts(), wrappers.count

    @property
    def is_current(self) -> bool:
        """Whether it still has the modules and parameters that it was walked with."""
        if self._is_lazy:
            return False
        parts = self._parts()
        return len(parts) == len(self._walked) and all(map(operator.is_, parts, self._walked))

    @property
    def has_new_wrappers(self) -> bool:
        return self._wrapper_count != self._wrappers.count

    @property
    def engines(self) -> list[Any]:
        """Those of DeepSpeed that run it."""
        return [engine for reference in self._engines if (engine := reference()) is not None]

    @property
    def is_synced(self) -> bool:
        """Whether its DDPs, if it has any, have averaged the gradients of the last pass."""
        return all(getattr(reference(), "require_forward_param_sync", False) for reference in self._ddps)

    @functools.cached_property
    def sharing(self) -> Sharing:
        self._wrappers.read_claims()
        known = self._wrappers.claims
        claims = {id(one.parameter): known[one.parameter] for one in self.holdings if one.parameter in known}
        is_parallel = bool(claims) or any(
            type(one) is not Holding or is_dtensor(one.parameter) for one in self.holdings
        )
        return Sharing(self._ranks, self._replicated, claims, is_parallel)

    @functools.cached_property
    def trainable(self) -> list[Holding]:
        """Those that were when it was first asked, or else all."""
        return [one for one in self.holdings if one.parameter.requires_grad] or self.holdings

    @functools.cached_property
    def spread(self) -> int:
        """Over how many ranks its wrappers and meshes spread it."""
        return max([1, *(one.ranks for one in self.holdings), *(one.ranks for one in self.sharing.claims.values())])

    @functools.cached_property
    def tensor_parallel_group(self) -> int | None:
        """The lowest of the ranks that compute on one batch together with this one, if any do."""
        meshes = {id(layout.mesh): layout.mesh for holding in self.holdings if (layout := holding.layout)}
        with _compat.unobserved():
            return min((int(mesh.mesh.min()) for mesh in meshes.values() if mesh.size() > 1), default=None)

    @functools.cached_property
    def place(self) -> int:
        """A checksum that tells apart a pipeline's stages, or the slices of a model that is split by hand."""
        groups = {claim.group for claim in self.sharing.claims.values()}
        meshes = {id(mesh): mesh for one in self.holdings if (mesh := getattr(one.parameter, "device_mesh", None))}
        with _compat.unobserved():
            groups |= {int(mesh.mesh.min()) for mesh in meshes.values() if self.tensor_parallel_group is None}
        return zlib.crc32(ascii((list(self.holding_named), sorted(groups)[:1])).encode())

    def layer_of(self, module: nn.Module) -> Layer | None:
        """Also of a module whose calls are not seen, or of its wrapper. None if it is no part of the model."""
        node = self.nodes.get(peeled(module)[0])
        return node and Layer(node.name, module, Role.PARENT, False, node.name)

    def compiled_modules(self) -> set[nn.Module]:
        """Those whose code torch.compile runs."""
        found = {layer.module for layer in self.layer_at.values() if layer.is_compiled}
        found |= {layer.module for layer in self.layers if _compat.has_compiled_forward(layer.module)}
        return found | {peeled(module)[0] for module in found}

    def stepped_by(self, optimizer: Any) -> list[Holding]:
        """The list must not be changed."""
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        earlier, holdings = self._last_stepped
        if len(parameters) != len(earlier) or not all(map(operator.is_, parameters, earlier)):
            holdings = [holding for parameter in parameters for holding in self._held.get(id(parameter), ())]
            if len(holdings) == len(parameters):  # Other models' parameters must not be kept alive.
                self._last_stepped = parameters, holdings
        return holdings

    @functools.cached_property
    def _held(self) -> dict[int, list[Holding]]:
        """By the id of what an optimizer has. FSDP1's flat parameter has several."""
        held: dict[int, list[Holding]] = {}
        for holding in self.holdings:
            held.setdefault(id(holding.parameter), []).append(holding)
        return held

    def _parts(self) -> list[Any]:
        return [*itertools.chain.from_iterable(self._views), *compiled_calls_in(self._attributes)]

    def _around(self, kind: Kind) -> list[weakref.ref[nn.Module]]:
        return [weakref.ref(one) for one in self._wrappers.of_kind(kind) if self._is_around(one)]

    def _is_around(self, wrapper: nn.Module) -> bool:
        inner = getattr(wrapper, "module", None)
        return isinstance(inner, nn.Module) and any(module in self.nodes for module in inner.modules())

    def _compiled_from_outside(self) -> list[Layer]:
        """The wrappers of torch.compile that run this model's modules, but are no part of it."""
        found = []
        for wrapper in self._wrappers.of_kind(Kind.COMPILED):
            node = self.nodes.get(peeled(wrapper)[0])
            if node is not None and not node.is_hidden and not self.sees_all:
                found.append(Layer(node.name, wrapper, Role.PARENT, True, None))
        return found

    def _entries_below(self, root: nn.Module) -> set[nn.Module]:
        """The modules that a program is likely to call: the model, its children, and the compiled wrappers."""
        compiled = [one for one in self._wrappers.of_kind(Kind.COMPILED) if peeled(one)[0] in self.nodes]
        inner = peeled(root)[0]
        entries, waiting = {inner, *compiled}, list(inner.children())
        while waiting:
            child = peeled(waiting.pop())[0]
            if child not in self.layer_at:
                continue
            entries.add(child)
            if is_container(child):
                waiting += child.children()
        return {module for module in entries if not isinstance(module, torch.jit.ScriptModule)}

    def _find_holdings(self) -> list[Holding]:
        found: dict[int, Holding] = {}
        for module, (path, layer, _, _) in self.nodes.items():
            managed, lead = self._managed.get(module, {}), f"{path}." if path else ""
            for name, maker in managed.items():
                if id(maker) not in found:
                    found[id(maker)] = maker(lead + name, layer, module)
            for name, parameter in module.named_parameters(recurse=False):
                if name in managed or id(parameter) in found or is_flat_and_known(parameter, self._managed):
                    continue
                if is_placeholder(parameter):
                    self._is_lazy = True
                else:
                    kind = holding_class(parameter, is_in_engine=bool(self._engines))
                    found[id(parameter)] = kind(lead + name, layer, module, parameter)
        return list(found.values())

    def _visit(self, outermost: nn.Module, path: str, is_hidden: bool) -> None:
        module, wrappers = peeled(outermost)
        if module in self.nodes:
            return
        for wrapper in wrappers:
            self._wrappers.note(wrapper)
        self._own_wrappers += wrappers
        compiled = next((wrapper for wrapper in wrappers if kind_of(wrapper) is Kind.COMPILED), None)
        if compiled is None and compiled_call(module) is not None:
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
                callers = (one for one in reversed(self.layers) if not is_container(one.module))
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


def is_container(module: nn.Module) -> bool:
    """Whether it only holds other modules, and cannot be called."""
    return type(module).forward is nn.Module.forward


def _is_attention(module: nn.Module) -> bool:
    """Whether it is torch's own attention, or the subclass that FSDP2 makes of it."""
    return isinstance(module, nn.MultiheadAttention) and type(module).forward is nn.MultiheadAttention.forward
