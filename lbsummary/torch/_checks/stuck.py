"""Stuck, where a rank can see why no weight changes. The overview's own rule goes by the weights' records."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from ..._kernels import then
from ..._kernels.norms import fetched, norms_of
from ..._overview import thresholds as limits
from ..._overview.findings import STUCK
from ..._overview.rules.stuck import is_long_still
from ..._overview.tags import WEIGHTS
from .._changes import head_of, spread
from .._compat import unobserved
from .._model import Holding
from .._probes import Scene
from .base import Check, GradientMark, is_zero

_MOST_SAMPLES = 8
_ZERO_RATE = "no weight has changed for {} steps, as the learning rate is 0. Check the schedule, and how often it steps"
_NO_OPTIMIZER = (
    "no weight has changed in {} turns of the loop, as no optimizer holds these weights. "
    "Make the optimizer from this model's parameters, after the last change to the model"
)
_NO_STEP = (
    "no weight has changed in {} turns of the loop, as the optimizer that holds them never steps. Call its step()"
)


class ZeroRate(Check):
    """Each optimizer's learning rates have been 0 for 16 steps, and for over a tenth of the run.

    If they were so from the start and then rise, that was a warm-up.
    """

    kind = STUCK

    def __init__(self) -> None:
        self._since: int | None = None
        self._has_learned = False
        self._reported = ""  # The name.
        self._is_learning = False  # In the present step.
        self._held: Holding | None = None

    def begin(self, scene: Scene) -> None:
        super().begin(scene)
        self._is_learning, self._held = False, None

    def before_update(self, optimizer: Optimizer, holdings: Sequence[Holding]) -> None:
        if holdings and not self._is_learning:
            self._held = self._held or holdings[0]
            self._is_learning = not all(is_zero(group.get("lr")) for group in optimizer.param_groups)

    def end(self) -> None:
        number = self.scene.step.number
        if self._is_learning:
            if self._reported and not self._has_learned:
                self.withdraw(self._reported)
            self._since, self._has_learned, self._reported = None, True, ""
        elif self._held is not None and not self._reported:
            self._since = number if self._since is None else self._since
            if is_long_still(self._since, number):
                self._reported = f"{WEIGHTS}/{self._held.name}"
                self.report(self._since, self._reported, _ZERO_RATE.format(number - self._since))


class NoUpdates(Check):
    """A model has never been updated, though the loop has gone round 16 times with gradients for it.

    The loop has gone round if the gradients were cleared, or if another model's optimizer has stepped. An update that
    comes after all takes the finding back.
    """

    kind = STUCK

    def __init__(self) -> None:
        self._since = self._turns = 0
        self._weights: list[tuple[Holding, Tensor]] = []  # Some of their first values.
        self._mark: GradientMark | None = None
        self._has_gone_round = False

    def begin_backward(self) -> None:
        passes = self.scene.step.passes
        if self._mark is None or (passes and passes[-1].is_in_eval_mode):
            return
        if self._has_gone_round or not self._mark.is_unchanged:
            self._turns += 1
            if self._turns == limits.STUCK_STEPS:
                self._report()
        self._mark, self._has_gone_round = None, False

    def end_backward(self) -> None:
        if not self._weights:
            trained = [one for one in self.scene.model.holdings if GradientMark.of(one) is not None]
            self._since = self.scene.step.number
            with unobserved():
                self._weights = [(one, head_of(one.stored_weight()).clone()) for one in spread(trained, _MOST_SAMPLES)]
        if self._weights:
            self._mark = GradientMark.of(self._weights[-1][0])

    def after_other_update(self) -> None:
        self._has_gone_round = True

    def before_update(self, optimizer: Optimizer, holdings: Sequence[Holding]) -> None:
        self._stand_down()

    def after_update_by_hand(self, holdings: Sequence[Holding]) -> None:
        self._stand_down()

    def end(self) -> None:
        if self.scene.step.updaters:
            self._stand_down()

    def _stand_down(self) -> None:
        if self._turns >= limits.STUCK_STEPS:
            self.withdraw(f"{WEIGHTS}/{self._weights[0][0].name}")
        self._weights, self._mark, self._turns, self.is_done = [], None, 0, True

    def _report(self) -> None:
        with unobserved():
            changes = [(head_of(holding.stored_weight()) != before).float() for holding, before in self._weights]
            is_unchanged = then(fetched(norms_of(changes)), lambda norms: not any(norms))
        evidence = _NO_STEP if self.scene.has_optimizer() else _NO_OPTIMIZER
        self.report(self._since, f"{WEIGHTS}/{self._weights[0][0].name}", evidence.format(self._turns), is_unchanged)
