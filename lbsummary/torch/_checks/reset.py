"""Reset: in the first steps of a run that resumes, an optimizer that keeps a state begins without one."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..._overview.findings import RESET
from ..._overview.tags import WEIGHTS
from .._model import Holding
from .._probes import Scene
from .base import Check, is_zero

_FIRST_STEPS = 2  # Optimizers may take turns. And before so many steps, one may have had no turn.
_EVIDENCE = (
    "the run resumes at step {}, but its {} begins without a state. "
    "Save the optimizer's state_dict() with the weights, and load it"
)


class Reset(Check):
    kind = RESET

    def __init__(self) -> None:
        self._steps = 0
        self._fresh: set[int] = set()  # The ids of the optimizers that are stepping without a state.

    def begin(self, scene: Scene) -> None:
        super().begin(scene)
        self.is_done = (scene.recorder.resume_step or 0) < _FIRST_STEPS

    def before_update(self, optimizer: Optimizer, holdings: Sequence[Holding]) -> None:
        if not self.is_done and not _remembers(optimizer):
            self._fresh.add(id(optimizer))

    def after_update(self, optimizer: Optimizer, holdings: Sequence[Holding]) -> None:
        if not self.is_done and id(optimizer) in self._fresh and _remembers(optimizer):
            evidence = _EVIDENCE.format(self.scene.recorder.resume_step, type(optimizer).__name__)
            self.report(self.scene.step.number, f"{WEIGHTS}/{holdings[0].name}", evidence)
            self.is_done = True
        self._fresh.discard(id(optimizer))

    def end(self) -> None:
        if self.scene.step.updaters:
            self._steps += 1
        self.is_done |= self._steps >= _FIRST_STEPS


def _remembers(optimizer: Optimizer) -> bool:
    """Whether it has tensors from earlier steps. Some optimizers make theirs at once, with a count of 0."""
    states = [state for state in optimizer.state.values() if isinstance(state, dict)]
    return any(_has_tensors(state) and not is_zero(state.get("step")) for state in states)


def _has_tensors(state: dict[Any, Any]) -> bool:
    return any(isinstance(value, Tensor) for name, value in state.items() if name != "step")
