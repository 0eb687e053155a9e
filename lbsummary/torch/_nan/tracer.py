"""Follows the tensors of one step through the model, so that a NaN or Inf is seen where it first appears."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..._backends.torch import local_tensor, wraps_others
from ..._base import dynamo
from .._compat import backward_pass, feeds_a_later_stage, is_recomputing, is_transformed, version_of
from .._layer_calls import Event
from .._model import Holding, Layer, Model, Role, claim_nodes, class_of, is_claimed, tensors_in
from .._omissions import Guard
from .checks import Buffers, Check, Checks, Harm
from .verdicts import UNSEEN, Stage

_LOSS = "(loss)"
_ARRIVALS = "lbsummary arrivals"  # In the metadata of autograd's nodes.
_AFTER_ALL_LAYERS = 2**40
_TAKE_MASKS = (nn.Softmax, nn.LogSoftmax, nn.Softmax2d)


@dataclass(slots=True)
class _Frame:
    """A layer that is running."""

    layer: Layer
    blamed: str  # Its name, unless what it hands on may be the work of code that cannot be seen.
    first_input: int | None  # Each of these is the number of a check.
    inputs: tuple[int, ...]
    graph_pass: int | None = None  # The first backward pass through it that has made a graph.


class Tracer:
    """Checks what crosses a module's boundary, forwards and backwards, and blames the module whose code made it."""

    def __init__(self, model: Model, checks: Checks, buffers: Buffers, guard: Guard) -> None:
        self.checks = checks
        self.handles: list[RemovableHandle] = []
        self.saw_a_layer = False
        self._model, self._buffers, self._guard = model, buffers, guard
        self._with_buffers = dict.fromkeys(buffers.check_new(model, checks), False)  # Whether each was seen to run.
        self._running_by_thread: defaultdict[int, list[_Frame]] = defaultdict(list)
        self._checked: dict[int, tuple[weakref.ref[Tensor], object, int | None]] = {}
        self._unread: list[object] = []  # Outputs that may hold values which cannot be checked.
        self._inputs: list[int] = []  # Checks of the model's inputs, until a layer takes them.
        self._inputs_are_named = False
        self._forward_position = self._backward_position = 0
        self._this_step = object()
        self._in_graphs: dict[str, tuple[_Frame, _Frame | None]] = {}  # By layer: its latest call, and its caller.

    @property
    def _running(self) -> list[_Frame]:
        """The layers that this thread is in."""
        return self._running_by_thread[threading.get_ident()]

    def enter(self, layer: Layer, arguments: Any) -> None:
        self.saw_a_layer = True
        inputs, running = tensors_in(arguments, thorough=True), self._running
        parent = running[-1] if running else None
        self._claim(inputs, parent)
        indices: list[int | None] = []
        if not is_recomputing():
            self._forward_position += 1
            if parent is None:
                indices = [self._check_input(tensor, layer, place) for place, tensor in enumerate(inputs)]
                self._inputs = [i for i in indices if i is not None and self.checks.made[i].phase == "input"]
                self._inputs_are_named = False
            else:
                indices = [self._check(tensor, parent, parent.first_input) for tensor in inputs]
            if layer.is_innermost and any(index is not None for index in indices):
                self._name_inputs(layer, indices)
        by_position, by_name = arguments
        is_fed_unread = any(one is other for other in self._unread for one in (*by_position, *by_name.values()))
        blamed = UNSEEN if is_fed_unread or layer.name in self._model.with_scripts else layer.name
        checked = tuple(index for index in indices if index is not None)
        running.append(_Frame(layer, blamed, indices[0] if indices else None, checked))

    def leave(self, layer: Layer, output: Any) -> None:
        running = self._running
        if not running or running[-1].layer is not layer:
            return  # An earlier hook raised before this module was entered.
        frame, outputs = running.pop(), tensors_in(output, thorough=True)
        if not _can_be_read(output, outputs):
            self._unread.append(output)
            self._doubt_running_layer()
        self._claim(outputs, frame)
        if is_recomputing():
            return
        self._forward_position += 1
        # Only of torch's own layers do we know that -inf in the first input is no mask.
        is_plain = class_of(layer.module).__module__.startswith("torch.nn") and not isinstance(
            layer.module, _TAKE_MASKS
        )
        is_leaf = layer.role is Role.LEAF or layer.is_compiled
        source = frame.first_input if is_leaf and is_plain else None
        # Beside outputs that are trained on, one without a gradient may be the labels, handed back.
        is_trained = not running and any(tensor.requires_grad for tensor in outputs)
        for tensor in outputs:
            index = self._check(tensor, frame, source, again=is_leaf and not is_plain)
            if running or index is None:
                continue
            if tensor.requires_grad or not is_trained:
                self.checks.made[index].harm = Harm.DONE
            if tensor.grad_fn is not None:
                # The gradient may come from a later pipeline stage, whose own finding must win.
                delay = _AFTER_ALL_LAYERS if feeds_a_later_stage() else 0
                hook = functools.partial(self._check_gradients, _LOSS, (), [tensor.output_nr], index, delay=delay)
                self.handles.append(tensor.grad_fn.register_prehook(hook))
                self._check_arrivals(tensor.grad_fn)  # Anew, so that it comes after the check of the loss.
        if layer.module in self._with_buffers:
            self._with_buffers[layer.module] = True
            self.checks.add(self._buffers.changed(layer.module, layer.name, self._forward_position, frame.inputs))

    def cross(self, layer: Layer, event: str, tensors: Sequence[Tensor]) -> None:
        """Compiled code sends tensors without a history, and uses their memory again without a trace."""
        tensors = [tensor.detach() for tensor in tensors]
        if event == Event.ENTER:
            caller = self._running[-1] if self._running else None
            self.enter(layer, (tensors, {}))
            if self._running:
                self._in_graphs[layer.name] = self._running[-1], caller
        elif event == Event.LEAVE:
            self.leave(layer, tensors)
            if layer.module in self._with_buffers:
                self._with_buffers[layer.module] = False  # They are written when the graph ends.
        elif layer.name in self._in_graphs:
            frame, caller = self._in_graphs[layer.name]
            if event == Event.ARRIVING:
                self._check_gradients(UNSEEN if caller else _LOSS, (), None, None, tensors)
            elif (maker := frame if event == Event.LEAVING else caller) is not None:
                self._check_gradients(maker.blamed, maker.inputs, None, None, tensors)

    def hook_parameters(self, holdings: list[Holding]) -> None:
        """For a forward pass that no hook sees. Before the all-reduce, a bad gradient still shows its rank."""
        hook = functools.partial(self._check_own_gradient, self._model.name)
        for parameter in {id(one.parameter): one.parameter for one in holdings if one.parameter.requires_grad}.values():
            self.handles.append(parameter.register_hook(hook))

    def check_unseen_buffers(self) -> None:
        """Those of modules inside compiled code."""
        for module in [module for module, was_seen in self._with_buffers.items() if not was_seen]:
            self.checks.add(self._buffers.changed(module, self._model.nodes[module].name, _AFTER_ALL_LAYERS, ()))

    def _doubt_running_layer(self) -> None:
        if self._running:
            self._running[-1].blamed = UNSEEN

    def _name_inputs(self, layer: Layer, taken: list[int | None]) -> None:
        """After the first layer that takes that very tensor; failing one, after the first that takes any floats."""
        for index in self._inputs:
            if index in taken or not self._inputs_are_named:
                self.checks.made[index].module = layer.name
        self._inputs, self._inputs_are_named = [index for index in self._inputs if index not in taken], True

    def _check_input(self, tensor: Tensor, layer: Layer, place: int) -> int | None:
        # An input that awaits a gradient comes from an earlier pipeline stage, whose own finding must win.
        position = self._forward_position
        if tensor.requires_grad and tensor.is_leaf:
            position += _AFTER_ALL_LAYERS
        label: Hashable = layer.name, place
        return self._once(tensor, Check(Stage.FORWARD, position, layer.name, "input", label=label), again=False)

    def _check(self, tensor: Tensor, maker: _Frame, source: int | None, again: bool = False) -> int | None:
        harm = Harm.LIKELY if tensor.requires_grad else Harm.NONE
        check = Check(Stage.FORWARD, self._forward_position, maker.blamed, "forward", source, maker.inputs, harm)
        return self._once(tensor, check, again)

    def _once(self, tensor: Tensor, check: Check, again: bool) -> int | None:
        """Most inputs are an earlier output, and need no second look. The same goes for gradients."""
        version = version_of(tensor)
        if not again and id(tensor) in self._checked:
            reference, version_then, index = self._checked[id(tensor)]
            if reference() is tensor and version_then == version:
                return index
        index = self.checks.add([(tensor, check)])
        self._checked[id(tensor)] = (weakref.ref(tensor), version, index)
        return index

    def _claim(self, ends: list[Tensor], maker: _Frame | None) -> None:
        """Give `maker` the autograd nodes that lead to `ends` and have no owner yet, and hook those at the boundary.

        A gradient is checked as it leaves the maker's nodes, and as it arrives. If it arrives bad, though no layer has
        made it so, it is from other code: a loss on an inner tensor, a penalty on the weights, or a hook.
        Hooks on tensors or modules would miss views, in-place layers and the gradients that FSDP2 reduces.
        """
        for tensor in ends:
            if maker is not None and (node := tensor.grad_fn) is not None and not is_claimed(node, self._this_step):
                self._check_arrivals(node)
        for node, leaving in claim_nodes(ends, self._this_step, follows=maker is not None):
            if maker is not None and leaving:
                self.handles.append(node.register_hook(functools.partial(self._check_leaving, maker, leaving)))
            elif maker is not None:  # A parameter's gradient, before any all-reduce.
                self._check_arrivals(node)

    def _check_leaving(self, maker: _Frame, which: list[int], gradients: Any, _arrived: Any) -> None:
        """A pass with `create_graph=True` makes nodes that are no layer's. In later passes they feed into its own."""
        if torch.is_grad_enabled() and maker.graph_pass is None:
            maker.graph_pass = backward_pass()
        blamed = maker.blamed if maker.graph_pass in (None, backward_pass()) else UNSEEN
        self._check_gradients(blamed, maker.inputs, which, None, gradients)

    def _check_arrivals(self, node: Any) -> None:
        owner, earlier = node.metadata.get(_ARRIVALS, (None, None))
        if owner is self._this_step:
            earlier.remove()
        handle = node.register_prehook(functools.partial(self._check_gradients, UNSEEN, (), None, None))
        node.metadata[_ARRIVALS] = self._this_step, handle
        self.handles.append(handle)

    def _check_own_gradient(self, module: str, gradient: Tensor) -> None:
        if not self.saw_a_layer:
            self._check_gradients(module, (), [0], None, [gradient])

    def _check_gradients(
        self,
        module: str,
        scope: tuple[int, ...],
        which: list[int] | None,
        source: int | None,
        gradients: Any,
        delay: int = 0,
    ) -> None:
        self._backward_position += 1
        check = Check(Stage.BACKWARD, self._backward_position + delay, module, "backward", source, scope)
        with self._guard:
            for gradient in gradients if which is None else [gradients[index] for index in which]:
                if gradient is not None:
                    self._once(gradient, check, again=module == _LOSS)


def _can_be_read(output: Any, tensors: list[Tensor]) -> bool:
    """Whether all that a layer has handed on can be checked."""
    if not tensors:
        return isinstance(output, int | float | str | tuple | list | dict | None)
    return not any(is_transformed(one) or (wraps_others(one) and wraps_others(local_tensor(one))) for one in tensors)


dynamo.never_compile(Tracer._check_own_gradient, Tracer._check_leaving, Tracer._check_gradients)
