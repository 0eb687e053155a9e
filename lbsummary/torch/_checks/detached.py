"""Detached: in 16 steps in a row, a layer has run while autograd records, and its optimizer got no gradient for it.

Layers that are frozen, also by `no_grad`, do not count, and neither do experts. If a layer that never had a gradient
gets one after all, it has only joined the training late.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from ..._base.display import first_few
from ..._overview import thresholds as limits
from ..._overview.findings import DETACHED
from ..._overview.tags import GRADIENTS, Tensor
from .._compat import is_recorded_by_autograd
from .._layer_calls import Calls
from .._model import Holding, Layer
from .._probes import Scene
from .base import Check

_ADVICE = "Look for a detach() or a new tensor after it. If its output is not meant to be used, freeze it"
_IF_NONE_HAS = (
    "No layer has one. Check that backward() starts from the model's output, and that no zero_grad() follows it"
)


@dataclass
class _Suspect:
    """A layer without gradients."""

    holding: Holding
    since: int
    is_from_the_start: bool
    steps: int = 1  # In a row, in which it has run. It had no gate in the first, so that is taken on trust.
    is_reported: bool = False
    is_named: bool = False  # Of those that were reported together.

    @property
    def is_due(self) -> bool:
        return self.steps >= limits.DETACHED_STEPS and not self.is_reported


class Detached(Check):
    kind = DETACHED

    def __init__(self) -> None:
        self._suspects: dict[str, _Suspect] = {}  # By layer.
        self._is_first_update = True
        self._ran: dict[str, None] = {}  # The suspects that have, in that order, since their optimizer's last turn.
        self._lacking: dict[str, Holding] = {}  # In the present step.

    def begin(self, scene: Scene) -> None:
        super().begin(scene)
        self._lacking = {}
        scene.suspects = frozenset(name for name, suspect in self._suspects.items() if not suspect.is_reported)

    def calls_for(self, layer: Layer) -> Sequence[Calls]:
        if layer.name not in self.scene.suspects or layer.is_compiled or not layer.is_innermost:
            return ()
        return [Calls(before=functools.partial(self._note_call, layer))]

    def before_update(self, optimizer: Optimizer, holdings: Sequence[Holding]) -> None:
        read = self.scene.step.read_at
        for holding in [one for one in holdings if one.name not in read]:
            if holding.gradient_token is None and holding.parameter.requires_grad and holding.shows_its_gradient:
                self._lacking.setdefault(holding.layer, holding)

    def end(self) -> None:
        step = self.scene.step
        if not (step.updaters and step.has_training):
            return
        is_first, self._is_first_update = self._is_first_update, False
        if not (self._lacking or self._suspects):
            return
        holdings = self.scene.model.holding_named
        served = {holdings[name].layer for name in step.read_at if name in holdings}
        for layer in served & self._suspects.keys():
            self._clear(layer)
        for layer, holding in self._lacking.items():
            if layer not in served and not Tensor("", GRADIENTS, holding.name).is_expert:
                self._count(layer, holding, is_first)
        self._report([layer for layer in self._ran if layer in self._suspects], _ADVICE if served else _IF_NONE_HAS)
        self._ran = {layer: None for layer in self._ran if layer not in served and layer not in self._lacking}

    def _note_call(self, layer: Layer, _inputs: Any) -> None:
        current = self.scene.current_pass()
        if current is not None and current.is_training and is_recorded_by_autograd(layer.module):
            self._ran[layer.name] = None

    def _clear(self, layer: str) -> None:
        suspect = self._suspects.pop(layer)
        if suspect.is_named and suspect.is_from_the_start:
            self.withdraw(f"{GRADIENTS}/{suspect.holding.name}")

    def _count(self, layer: str, holding: Holding, is_first: bool) -> None:
        number = self.scene.step.number
        if (suspect := self._suspects.get(layer)) is None:
            self._suspects[layer] = _Suspect(holding, number, is_first)
        elif layer not in self._ran:
            suspect.steps = 0
        else:
            suspect.since = suspect.since if suspect.steps else number
            suspect.steps += 1

    def _report(self, ran: list[str], advice: str) -> None:
        """The last to run is the nearest to the cut."""
        due = [layer for layer in ran if self._suspects[layer].is_due]
        if not due:
            return
        for layer in due:
            self._suspects[layer].is_reported = True
        last = self._suspects[due[-1]]
        last.is_named = True
        evidence = f"its layer runs and an optimizer holds it, but it has had no gradient for {last.steps} steps"
        if len(due) > 1:
            evidence += f", nor have those of {first_few(due[:-1], 3)}"
        self.report(last.since, f"{GRADIENTS}/{last.holding.name}", f"{evidence}. {advice}")
