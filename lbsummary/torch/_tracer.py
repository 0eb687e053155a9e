"""Finds where a NaN or Inf first appears on this rank.

Each check keeps only a tensor's least and greatest value, on its device. They are read after the step, or for an
accelerator at the flush, so checking never waits.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._backends.torch import local_tensor
from .._kernels import Soon, then
from .._kernels.screen import Flagged, Screen
from ._judge import Sighting, Stage
from ._model import Layer, Weight, is_recomputing, is_transformed, tensors_in, unobserved

_LOSS = "(loss)"
_MARK = "lbsummary"
_AFTER_ALL_LAYERS = 2**40
_TAKE_MASKS = (nn.Softmax, nn.LogSoftmax, nn.Softmax2d)


@dataclass(slots=True)
class _Check:
    stage: Stage
    position: int
    module: str
    phase: str
    source: int | None  # The check of the tensor that this one was computed from, where that is known.


class Checks:
    """In the order in which they were made."""

    def __init__(self) -> None:
        self.made: list[_Check] = []
        self._screen = Screen()
        self._lock = threading.Lock()  # DataParallel and autograd have a thread for each device.

    def add(self, tensors: Iterable[tuple[Tensor, _Check]]) -> int | None:
        """The number of the first of these checks, or None if no tensor has floats to check."""
        with unobserved():
            found = [(values, check) for tensor, check in tensors if (values := _real_values(tensor)) is not None]
            with self._lock:
                first = len(self.made)
                self.made += [check for _, check in found]
                self._screen.add([values for values, _ in found], first)
        return first if found else None

    def add_weights(self, weights: Iterable[Weight], stage: Stage) -> None:
        self.add((w.parameter, _Check(stage, position, w.layer, "weights", None)) for position, w in enumerate(weights))

    def add_gradients(self, weights: list[Weight]) -> None:
        self.add(
            (weight.parameter.grad, _Check(Stage.REDUCED, position, weight.layer, "backward", None))
            for position, weight in enumerate(reversed(weights))
            if weight.parameter.grad is not None
        )

    def seal(self) -> Soon[Sighting | None]:
        """The first sighting among the checks since the last call."""
        return then(self._screen.take(), functools.partial(_first_sighting, self.made))


def _first_sighting(made: list[_Check], odd: Flagged) -> Sighting | None:
    for index in sorted(odd):
        check = made[index]
        if check.stage == Stage.FORWARD and odd[index]:
            continue  # A mask, unless something worse is computed from it.
        cause = check
        while cause.source in odd:
            cause = made[cause.source]
        # Harm in the backward pass stays there, as a gradient scaler may yet skip the step.
        position = cause.position if cause.stage == check.stage else check.position
        return Sighting(check.stage, position, cause.module, cause.phase)
    return None


def _real_values(tensor: Tensor) -> Tensor | None:
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.is_meta or is_transformed(tensor):
        return None
    values = local_tensor(tensor)
    if values.layout != torch.strided:
        values = values._values() if values.is_sparse else values.values()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    return values if values.numel() else None


class Tracer:
    """Checks what crosses a module's boundary, forwards and backwards, and blames the module whose code made it."""

    def __init__(self) -> None:
        self.checks = Checks()
        self.handles: list[RemovableHandle] = []
        self._running_by_thread: defaultdict[int, list[tuple[Layer, int | None]]] = defaultdict(list)
        self._checked: dict[int, tuple[weakref.ref[Tensor], int, int | None]] = {}
        self._inputs: list[int] = []  # Checks of the model's inputs, until a layer takes them.
        self._inputs_are_named = False
        self._forward_position = self._backward_position = 0
        self._this_step = object()

    @property
    def _running(self) -> list[tuple[Layer, int | None]]:
        """The layers that this thread is in, each with the check of its first input."""
        return self._running_by_thread[threading.get_ident()]

    def enter(self, layer: Layer, arguments: Any) -> None:
        inputs = list(tensors_in(arguments))
        parent, parents_input = self._running[-1] if self._running else (None, None)
        self._claim(inputs, None if parent is None else parent.name)
        indices: list[int | None] = []
        if not is_recomputing():
            self._forward_position += 1
            if parent is None:
                indices = [self._check(tensor, layer.name, "input") for tensor in inputs]
                self._inputs = [i for i in indices if i is not None and self.checks.made[i].phase == "input"]
                self._inputs_are_named = False
            else:
                indices = [self._check(tensor, parent.name, "forward", parents_input) for tensor in inputs]
            if layer.output_name is not None and any(index is not None for index in indices):
                self._name_inputs(layer, indices)
        self._running.append((layer, indices[0] if indices else None))

    def _name_inputs(self, layer: Layer, taken: list[int | None]) -> None:
        """After the first layer that takes that very tensor; failing one, after the first that takes any floats."""
        for index in self._inputs:
            if index in taken or not self._inputs_are_named:
                self.checks.made[index].module = layer.name
        self._inputs, self._inputs_are_named = [index for index in self._inputs if index not in taken], True

    def leave(self, layer: Layer, output: Any) -> None:
        if not self._running or self._running[-1][0] is not layer:
            return  # An earlier hook raised before this module was entered.
        _, first_input = self._running.pop()
        outputs = list(tensors_in(output))
        self._claim(outputs, layer.name)
        if is_recomputing():
            return
        self._forward_position += 1
        # Only of torch's own layers do we know that -inf in the first input is no mask.
        is_plain = type(layer.module).__module__.startswith("torch.nn") and not isinstance(layer.module, _TAKE_MASKS)
        source = first_input if layer.is_leaf and is_plain else None
        for tensor in outputs:
            index = self._check(tensor, layer.name, "forward", source, again=layer.is_leaf and not is_plain)
            if not self._running and tensor.grad_fn is not None:
                hook = functools.partial(self._check_gradients, _LOSS, [tensor.output_nr], index)
                self.handles.append(tensor.grad_fn.register_prehook(hook))

    def _check(
        self, tensor: Tensor, module: str, phase: str, source: int | None = None, again: bool = False
    ) -> int | None:
        """Most inputs are an earlier output, and need no second look."""
        version = -1 if tensor.is_inference() else tensor._version
        known = self._checked.get(id(tensor))
        if not again and known is not None and known[0]() is tensor and known[1] == version:
            return known[2]
        # An input that awaits a gradient comes from an earlier pipeline stage, whose own finding must win.
        is_handed_on = phase == "input" and tensor.requires_grad and tensor.is_leaf
        position = self._forward_position + _AFTER_ALL_LAYERS * is_handed_on
        index = self.checks.add([(tensor, _Check(Stage.FORWARD, position, module, phase, source))])
        self._checked[id(tensor)] = (weakref.ref(tensor), version, index)
        return index

    def _claim(self, ends: list[Tensor], module: str | None) -> None:
        """Give `module` the autograd nodes that lead to `ends` and have no owner yet, and hook those at the boundary.

        Hooks on tensors or modules would miss views, in-place layers and the gradients that FSDP2 reduces.
        """
        claim = (self._this_step, object())
        waiting: list[Any] = [tensor.grad_fn for tensor in ends if tensor.grad_fn is not None]
        while waiting:
            node = waiting.pop()
            if node.metadata.get(_MARK, (None,))[0] is self._this_step:
                continue
            node.metadata[_MARK] = claim
            if module is None:  # Made outside the model.
                continue
            if hasattr(node, "variable"):  # A parameter's gradient, before any all-reduce.
                self.handles.append(node.register_prehook(functools.partial(self._check_gradients, module, [0], None)))
                continue
            leaving = []
            for index, (child, _) in enumerate(node.next_functions):
                if child is not None:
                    mark = child.metadata.get(_MARK, (None,))
                    if mark[0] is not self._this_step:
                        waiting.append(child)
                    elif mark is not claim:
                        leaving.append(index)
            if leaving:
                self.handles.append(node.register_hook(functools.partial(self._check_gradients, module, leaving, None)))

    def _check_gradients(self, module: str, which: list[int], source: int | None, gradients: Any, *_: Any) -> None:
        self._backward_position += 1
        for gradient in {id(gradients[index]): gradients[index] for index in which}.values():
            if gradient is not None:
                self.checks.add(
                    [(gradient, _Check(Stage.BACKWARD, self._backward_position, module, "backward", source))]
                )
