"""Stale gradients: a gradient that was applied was not cleared, a backward pass added to it, and it was applied again.

A gradient that anybody changes between the update and a backward pass is taken care of, and does not count. A few
parameters are followed at a time, in turns.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch.optim import Optimizer

from ..._kernels import then
from ..._kernels.norms import Norm, fetched, norms_of
from ..._overview import thresholds as limits
from ..._overview.findings import STALE_GRADIENTS
from ..._overview.tags import GRADIENTS
from .._changes import head_of
from .._compat import unobserved, version_of
from .._model import Holding
from .._model.optimizers import is_torchs_own
from .base import Check, GradientMark

_MOST_FOLLOWED = 8
_EVIDENCE = (
    "it was applied at step {} and not cleared, and the next backward pass added to it. "
    "Call zero_grad() between an update and the next backward()"
)


@dataclass
class _Applied:
    """A gradient since its update."""

    mark: GradientMark
    step: int
    repeats: int  # How often in a row it has been stale.
    is_sure: bool  # Otherwise the optimizer may only have counted it, to apply the sum later.
    has_grown: bool = False
    norms: list[Norm] = field(default_factory=list)  # As each backward pass began. `grad.data.zero_()` shows only here.


@dataclass
class _Updating:
    """A parameter as an optimizer's step began."""

    mark: GradientMark
    weight_version: object
    repeats: int


class StaleGradients(Check):
    kind = STALE_GRADIENTS

    def __init__(self) -> None:
        self._applied: dict[Holding, _Applied] = {}
        self._updating: dict[Holding, _Updating] = {}
        self._turn = 0
        self._updates = 0  # Since the last backward pass began.

    def begin_backward(self) -> None:
        self._updates = 0
        self._applied = {holding: one for holding, one in self._applied.items() if one.mark.is_unchanged}
        if not self._applied:
            return
        with unobserved():
            norms = norms_of([head_of(holding.parameter.grad) for holding in self._applied])
        for (holding, applied), norm in zip(list(self._applied.items()), norms, strict=True):
            applied.norms.append(norm)
            if isinstance(norm, float) and norm == 0:
                del self._applied[holding]

    def end_backward(self) -> None:
        for holding, applied in list(self._applied.items()):
            if not applied.mark.is_there or (mark := GradientMark.of(holding)) is None:
                del self._applied[holding]
                continue
            applied.has_grown |= mark.version != applied.mark.version
            applied.mark = mark

    def before_update(self, optimizer: Optimizer, holdings: Sequence[Holding]) -> None:
        repeats = self._judge(holdings)
        self._updates += 1
        if self.is_done or self._updates > _MOST_FOLLOWED:  # Each parameter may have an optimizer of its own.
            return
        self._turn += 1
        stride = max(math.ceil(len(holdings) / _MOST_FOLLOWED), 1)
        for holding in list(repeats) or holdings[self._turn % stride :: stride]:
            if (mark := GradientMark.of(holding)) is not None:
                self._updating[holding] = _Updating(mark, version_of(holding.parameter), repeats.get(holding, 0))

    def after_update(self, optimizer: Optimizer, holdings: Sequence[Holding]) -> None:
        updating, self._updating = self._updating, {}
        for holding, before in updating.items():
            is_plain = is_torchs_own(optimizer)
            if is_plain or before.mark.is_unchanged:  # Some of torch's use the gradient as scratch memory.
                is_sure = is_plain or version_of(holding.parameter) != before.weight_version
                self._follow(holding, before.repeats, is_sure)

    def after_update_by_hand(self, holdings: Sequence[Holding]) -> None:
        self._judge(holdings)
        for holding in holdings:
            self._follow(holding, repeats=0, is_sure=True)

    def _follow(self, holding: Holding, repeats: int, is_sure: bool) -> None:
        if (mark := GradientMark.of(holding)) is not None:
            self._applied[holding] = _Applied(mark, self.scene.step.number, repeats, is_sure)

    def _judge(self, holdings: Sequence[Holding]) -> dict[Holding, int]:
        """These are applied. Returns how often in a row each has been stale, where that proves nothing yet."""
        if not self._applied:
            return {}
        followed = [self._applied.pop(holding) for holding in holdings if holding in self._applied]
        grown = [applied for applied in followed if applied.has_grown]
        stale = [one for one in grown if one.is_sure or one.repeats >= limits.ACCUMULATING_STEPS]
        if not stale:
            return {applied.mark.holding: applied.repeats + 1 for applied in grown}
        last = stale[-1]
        with unobserved():
            was_never_zero = then(fetched(last.norms), all)
        name = f"{GRADIENTS}/{last.mark.holding.name}"
        self.report(
            self.scene.step.number - last.repeats, name, _EVIDENCE.format(last.step - last.repeats), was_never_zero
        )
        self.is_done = was_never_zero is True
        return {}
