"""Rank 0 decides which of all ranks' sightings is the job's first NaN or Inf."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from .._base.display import printable

_MOST_SKIPPED = 20  # By then a scaler that began at 65,536 is scaling down, so the overflow is not its doing.
_PLACES = {
    "input": "in the input of",
    "forward": "in the forward pass of",
    "backward": "in the backward pass of",
    "weights": "in the weights of",
}


class Stage(enum.IntEnum):
    """The parts of a step, in order."""

    BEFORE = 0  # The weights, as the step begins.
    FORWARD = 1
    BACKWARD = 2
    REDUCED = 3  # The gradients after the ranks have exchanged them.
    UPDATED = 4  # The weights after the optimizer.

    @property
    def may_be_skipped(self) -> bool:
        return self in (Stage.BACKWARD, Stage.REDUCED)


class Sighting(NamedTuple):
    """The first NaN or Inf that one rank saw in one step."""

    stage: Stage
    position: int  # In execution order, within the stage.
    module: str
    phase: str


@dataclass(frozen=True)
class NonFinite:
    """Where the job's first NaN or Inf was made, not where it spread to.

    `phase` is "input", "forward", "backward" or "weights". `module` is the layer's name; for an input, that of the
    first layer to run; and "(loss)" if the gradient was bad before it reached the model.
    """

    step: int
    rank: int
    module: str
    phase: str

    def __str__(self) -> str:
        place = f"{_PLACES[self.phase]} '{printable(self.module)}' (phase: {self.phase})"
        return f"the first NaN or Inf was made at step {self.step} on rank {self.rank}, {place}"


class Judge:
    """Weighs the sightings of one trainer's ranks, in the order of steps and stages."""

    def __init__(self, scaler_is_in_use: Callable[[], bool]) -> None:
        self.first: NonFinite | None = None
        self._scaler_is_in_use = scaler_is_in_use
        self._settled = False
        # A run of steps with bad gradients that have not reached the weights: its cause, last step and length.
        self._suspect: NonFinite | None = None
        self._last_bad_step: int | None = None
        self._bad_steps = 0

    def weigh(self, found: NonFinite, stage: Stage, previous_step: int | None, optimizer_has_stepped: bool) -> None:
        if self._settled:
            return
        same_step = self._last_bad_step == found.step
        continues = self._suspect is not None and (same_step or self._last_bad_step == previous_step)
        if stage.may_be_skipped:
            if not same_step:
                self._bad_steps = self._bad_steps + 1 if continues else 1
                # Bad sums without a new cause are the earlier step's, still accumulating.
                self._suspect = self._suspect if continues and stage == Stage.REDUCED else found
                self._last_bad_step = found.step
            if self.first is None and (self._bad_steps >= _MOST_SKIPPED or not self._scaler_is_in_use()):
                self.first = self._suspect
            return
        self._settled = True
        if continues and (stage == Stage.BEFORE or (stage == Stage.UPDATED and same_step)):
            self.first = self._suspect  # The bad gradients were applied.
        elif self.first is None or optimizer_has_stepped:
            self.first = found  # Any earlier bad gradients were skipped, and did no harm.
