"""The hooks of `compiled="graph"`, which torch.compile traces into calls of one custom operation.

The compiled code calls that operation at every step, and it then looks whether anybody listens. So all steps run the
same code. A module is known by a tensor, which is an input of the graph, so blocks that share a graph keep their names.
Importing this module loads the compiler.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .._backends.torch import is_dtensor
from .._base import dynamo
from . import _compat
from ._layer_calls import Event, LayerCalls, Sight
from ._model import Layer, Named, Role, claim_nodes, is_claimed, on_gradient_of, outputs_among, traced_tensors_in
from ._taps import TracedHook

_ARRIVALS = "lbsummary arrivals in a graph"  # In the metadata of autograd's nodes.
_TRACE = object()
_numbers = itertools.count()
_sites: "weakref.WeakValueDictionary[int, _Site]" = weakref.WeakValueDictionary()


@torch.library.custom_op("lbsummary::note", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _note(site: Tensor, event: str, suffix: str, tensors: Sequence[Tensor]) -> None:
    if (found := _sites.get(int(site))) is not None and (calls := found.calls(is_compiled=True)) is not None:
        calls.inside(event, suffix, tensors)


_note.register_fake(lambda *_: None)
_note.register_effect(torch.library.EffectType.ORDERED)  # type: ignore[attr-defined]  # Else it is dead code.


class Listener(Protocol):
    """Knows what is to be done around each layer's calls."""

    def calls_at(self, module: nn.Module) -> LayerCalls | None: ...


class _Site:
    """What the two hooks of one module share."""

    def __init__(self, hooks: "GraphHooks", layer: Layer, sight: Sight) -> None:
        _sites[number := next(_numbers)] = self
        with torch.inference_mode(False):
            self.number = torch.tensor(number, device="cpu")
        self.sends_outputs, self.sends_gradients = Sight.OUTPUTS in sight, Sight.GRADIENTS in sight
        self.sends_crossings, self.is_leaf = Sight.CROSSINGS in sight, layer.role is Role.LEAF
        self._hooks, self._module = hooks, layer.module

    def calls(self, is_compiled: bool = False) -> LayerCalls | None:
        self._hooks.has_run |= is_compiled
        return self._hooks.listener.calls_at(self._module)


class _LastingHook(TracedHook):
    def __init__(self, site: _Site) -> None:
        self.site = site

    def __call__(self, _module: nn.Module, *values: Any) -> None:
        if torch.compiler.is_compiling():
            if not torch.compiler.is_exporting():
                self.trace(*values)
        elif not torch.jit.is_tracing() and (calls := self.site.calls()) is not None:  # type: ignore[attr-defined]
            self.run(calls, *values)

    def run(self, calls: LayerCalls, *values: Any) -> None:
        raise NotImplementedError

    def trace(self, *values: Any) -> None:
        raise NotImplementedError

    def __deepcopy__(self, copies: dict[int, Any]) -> Any:
        return _IdleHook()

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved model gets a builtin that takes any arguments and does nothing."""
        return getattr, ((), "__init__")


class _IdleHook:
    """What a copy of the model has in place of a hook. Unlike that builtin, it can be compiled."""

    def __call__(self, *_: Any) -> None:
        pass

    __reduce__ = _LastingHook.__reduce__


class _Before(_LastingHook):
    def run(self, calls: LayerCalls, *values: Any) -> None:
        calls.enter(*values)

    def trace(self, *values: Any) -> None:
        if self.site.sends_crossings:
            _cross(self.site.number, Event.ENTER, [tensor for _, tensor in traced_tensors_in(values)])


class _After(_LastingHook):
    def run(self, calls: LayerCalls, *values: Any) -> None:
        calls.leave(values[-1])

    def trace(self, *values: Any) -> None:
        (arguments, options, output), site = values, self.site
        found = traced_tensors_in(output) if site.sends_crossings or site.sends_outputs else []
        if site.sends_crossings:
            _cross(site.number, Event.LEAVE, [tensor for _, tensor in found])
        if site.sends_outputs:
            for suffix, tensor in _outputs(found, [*arguments, *options.values()], output, site.is_leaf):
                _give(site.number, Event.OUTPUT, suffix, tensor, site.sends_gradients)
            if not found and not isinstance(output, (int, float, str, tuple, list, dict)) and output is not None:
                _note(site.number, Event.OUTPUT, "", [])

    def trace_tap(self, suffix: str, tensor: Tensor) -> None:
        if not torch.compiler.is_exporting():
            _give(self.site.number, Event.TAP, suffix, tensor, self.site.sends_gradients)


class GraphHooks:
    """Hooks that stay on all modules until `remove()`, as a graph is compiled with those that it finds."""

    def __init__(self, listener: Listener) -> None:
        self.listener, self.has_run = listener, False
        self._key = -id(self)  # Those of torch are never negative.
        self._installed = weakref.WeakKeyDictionary[nn.Module, tuple[_Before, _After]]()
        torch.compiler.reset()  # It would go on using graphs that it has made without the hooks.
        self._was_guarded = _compat.guard_hooks(True)

    def install(self, layers: Sequence[Layer], sight_of: Callable[[Layer], Sight]) -> None:
        for layer in [layer for layer in layers if layer.module not in self._installed]:
            site = _Site(self, layer, sight_of(layer))
            hooks = self._installed[layer.module] = _Before(site), _After(site)
            for table, value in zip(_compat.hook_tables(layer.module), (*hooks, True, True, True), strict=True):
                table[self._key] = value

    def remove(self) -> None:
        _compat.guard_hooks(self._was_guarded)
        for module in list(self._installed):
            del self._installed[module]
            for table in _compat.hook_tables(module):
                table.pop(self._key, None)


def _outputs(found: Named, arguments: list[Any], output: Any, is_leaf: bool) -> Named:
    if isinstance(output, Tensor):
        return found
    if isinstance(output, dict) and any(output is argument for argument in arguments):
        # What it held before is no longer known.
        return [(name, tensor) for name, tensor in found if tensor.is_floating_point()]
    inputs = [tensor for _, tensor in traced_tensors_in(arguments)]
    return outputs_among(found, [any(tensor is other for other in inputs) for _, tensor in found], is_leaf)


# torch.compile leaves the next two as they are. They run when autograd is traced, so their hooks join the graph.


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
@torch.fx.node.has_side_effect
def _give(site: Tensor, event: str, suffix: str, tensor: Tensor, with_gradient: bool) -> None:
    _send(site, event, suffix, [tensor])
    if with_gradient:
        on_gradient_of(tensor, lambda gradient: _send(site, Event.GRADIENT, suffix, [gradient]))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
@torch.fx.node.has_side_effect
def _cross(site: Tensor, event: str, tensors: list[Tensor]) -> None:
    """What crosses a module's boundary, and later the gradients that leave the code which made it."""
    tensors = [tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
    _send(site, event, "", tensors)
    if event == Event.LEAVE:
        for node in {tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None}:
            _hook_arrivals(site, node)
    leaving = Event.LEAVING if event == Event.LEAVE else Event.LEAVING_CALLER
    for node, places in claim_nodes(tensors, _TRACE):
        if places:
            node.register_hook(functools.partial(_send_leaving, site, leaving, places))


def _hook_arrivals(site: Tensor, node: Any) -> None:
    if (earlier := node.metadata.get(_ARRIVALS)) is not None:  # The outermost module speaks for the node.
        earlier.remove()
    if earlier is not None or not is_claimed(node, _TRACE):
        node.metadata[_ARRIVALS] = node.register_prehook(functools.partial(_send, site, Event.ARRIVING, ""))


def _send_leaving(site: Tensor, event: str, places: list[int], gradients: Sequence[Any], _arrived: Any) -> None:
    _send(site, event, "", [gradients[place] for place in places])


def _send(site: Tensor, event: str, suffix: str, tensors: Sequence[Any]) -> None:
    """The operation takes only plain, dense tensors."""
    plain = []
    for tensor in [tensor.detach() for tensor in tensors if tensor is not None]:
        if is_dtensor(tensor) and not any(placement.is_partial() for placement in tensor.placements):
            tensor = tensor.to_local()
        if tensor.layout == torch.strided and not (tensor.is_nested or hasattr(tensor, "__tensor_flatten__")):
            plain.append(tensor)
    _note(site, event, suffix, plain)


# Where a module is called from code that is not compiled, its hooks must not become graphs of their own.
dynamo.never_compile(_LastingHook.__call__)
