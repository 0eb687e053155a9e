"""Looks at tensors for NaN and Inf, and tells from the results which of them was the cause.

Each check keeps only a tensor's least and greatest value, on its device. They are read after the step, or for an
accelerator at the flush, so checking never waits.
"""

from __future__ import annotations

import enum
import functools
import math
import threading
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..._backends.torch import local_tensor, wraps_others
from ..._kernels import Soon, then
from ..._kernels.norms import quick_norm
from ..._kernels.screen import Flagged, Screen
from .._compat import is_transformed, unobserved, version_of
from .._model import Holding, Model
from .verdicts import UNSEEN, Sighting, Stage

_LARGE_BUFFER = 2**16  # Such a one is mostly a mask or a table, and is read again only if it is known to have changed.


class Harm(enum.IntEnum):
    """What a NaN in a tensor means, if it comes from an input that the model may yet mask out."""

    NONE = 0
    LIKELY = 1  # The tensor is part of the autograd graph.
    DONE = 2  # It leaves the model, or stays in it.


@dataclass(slots=True)
class Check:
    """One look at a tensor, and whom to blame if it is not finite."""

    stage: Stage
    position: int
    module: str
    phase: str  # Or "start", for a buffer as it is first seen.
    source: int | None = None  # The check of the tensor that this one was computed from, where that is known.
    scope: tuple[int, ...] = ()  # The checks of the inputs of the module whose code made it.
    harm: Harm = Harm.NONE
    label: Hashable = None  # For an input or a buffer: what it is known by from step to step.


class Checks:
    """The checks of one step or update, in the order in which they were made."""

    def __init__(self, harmless: set[Hashable]) -> None:
        """`harmless` gathers, over all steps, the labels of tensors that hold NaN or Inf on purpose."""
        self.made: list[Check] = []
        self._harmless, self._screen = harmless, Screen()
        self._lock = threading.Lock()  # DataParallel and autograd have a thread for each device.

    def add(self, tensors: Iterable[tuple[Tensor | None, Check]]) -> int | None:
        """The number of the first of these checks, or None if no tensor has floats to check."""
        found: list[tuple[Tensor | None, Check]] = []
        with unobserved():
            for tensor, check in tensors:
                if tensor is not None and (norm := quick_norm(tensor)) is not None and norm < math.inf:
                    found.append((None, check))
                elif (values := _real_values(tensor)) is not None:
                    found.append((values, check))
            with self._lock:
                first = len(self.made)
                self.made += [check for _, check in found]
                self._screen.add([values for values, _ in found], first)
        return first if found else None

    def add_weights(self, holdings: Iterable[Holding], stage: Stage) -> None:
        self.add((one.stored_weight(), Check(stage, place, one.layer, "weights")) for place, one in enumerate(holdings))

    def add_gradients(self, holdings: list[Holding]) -> None:
        """What the layers made has been checked on its way, so what only shows now was made by other code."""
        self.add((holding.stored_gradient(), Check(Stage.REDUCED, 0, UNSEEN, "backward")) for holding in holdings)

    def seal(self, failed: bool = False) -> Soon[Sighting | None]:
        """The first sighting among the checks since the last call. A pass that has `failed` counts as harm."""
        return then(self._screen.take(), functools.partial(self._first_sighting, failed))

    def _first_sighting(self, failed: bool, odd: Flagged) -> Sighting | None:
        """A bad input is not at fault until harm is done, as NaN is a common mark for missing labels."""
        made, harmless = self.made, self._harmless
        origins: dict[int, Check] = {}  # For each bad tensor that may come from a bad input: that input.
        suspect: Check | None = None  # The first bad input that has reached the autograd graph.
        for index in sorted(odd):
            check = made[index]
            if check.phase == "start":
                harmless.add(check.label)
            elif check.stage == Stage.FORWARD and odd[index]:
                continue  # A mask, unless something worse is computed from it.
            elif check.phase == "input":
                origins[index] = check
            elif check.label is None or check.label not in harmless:
                inputs = [origins[i] for i in check.scope if i in origins]
                origin = next((one for one in inputs if one.label not in harmless), None)
                if check.stage == Stage.FORWARD and inputs and check.harm < Harm.DONE and (origin or not check.harm):
                    origins[index] = origin or inputs[0]
                    suspect = suspect or (origin if check.harm else None)
                    continue
                if check.stage == Stage.REDUCED:  # Another rank may have made it.
                    return self._sighting(check, odd, None)
                return self._sighting(check, odd, suspect or origin)
        bad_inputs = [one for one in origins.values() if one.label not in harmless]
        if failed and bad_inputs:
            return self._sighting(bad_inputs[0], odd, suspect)
        harmless.update(one.label for one in bad_inputs if suspect is None)
        return None

    def _sighting(self, check: Check, odd: Flagged, bad_input: Check | None) -> Sighting:
        cause = bad_input or check
        while cause.source is not None and odd.get(cause.source):
            cause = self.made[cause.source]
        # Harm in the backward pass stays there, as a gradient scaler may yet skip the step.
        position = cause.position if cause.stage == check.stage else check.position
        return Sighting(check.stage, position, cause.module, cause.phase)


def _real_values(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    if tensor.is_meta or is_transformed(tensor):
        return None
    values = local_tensor(tensor)
    if type(values) is not Tensor and wraps_others(values):
        return None
    if values.is_mkldnn:
        values = values.to_dense()
    elif values.layout != torch.strided:
        values = (values.coalesce() if values.is_sparse else values).values()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    return values if values.numel() else None


class Buffers:
    """Checks the buffers that modules update as they run, such as BatchNorm's running variance.

    One that is not finite when it is first seen is meant to be so, as a quantisation observer's range is.
    """

    def __init__(self) -> None:
        self._marks: dict[tuple[str, str], object] = {}

    def check_new(self, model: Model, checks: Checks) -> list[nn.Module]:
        """Returns the modules whose buffers may change in this step."""
        owners, found = [], []
        for module, node in model.nodes.items():
            buffers = list(_float_buffers(module))
            if buffers and module.training:
                owners.append(module)
            for name, buffer in buffers:
                if (label := (node.name, name)) not in self._marks:
                    self._marks[label] = (id(buffer), version_of(buffer))
                    phase = "weights" if name.startswith("running_") else "start"
                    found.append((buffer, Check(Stage.BEFORE, 0, node.name, phase, label=label)))
        checks.add(found)
        return owners

    def changed(
        self, module: nn.Module, layer: str, position: int, scope: tuple[int, ...]
    ) -> list[tuple[Tensor, Check]]:
        found = []
        for name, buffer in _float_buffers(module):
            label, mark = (layer, name), (id(buffer), version_of(buffer))
            if label in self._marks and (buffer.numel() <= _LARGE_BUFFER or self._marks[label] != mark):
                self._marks[label] = mark
                found.append((buffer, Check(Stage.FORWARD, position, layer, "forward", None, scope, Harm.DONE, label)))
        return found


def _float_buffers(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, buffer in module.named_buffers(recurse=False):
        if not issubclass(type(buffer), nn.UninitializedBuffer) and buffer.is_floating_point():
            yield name, buffer
