"""Rank 0 decides which of all ranks' sightings is the job's first NaN or Inf."""

from __future__ import annotations

import enum
import functools
import gc
import time
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._arguments import markdown_of
from .._display import printable
from .._notices import Notices
from .._recorder import Recorder
from .._records import Batch, Chosen, Key, Record

_TEXT_TAG = "lbsummary/first_nonfinite"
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


class Sighting(NamedTuple):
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
    def __init__(self, name: str, recorder: Recorder, notices: Notices) -> None:
        self.first: NonFinite | None = None
        self.optimizer_has_stepped = False
        self._name, self._recorder, self._notices = name, recorder, notices
        self._settled = False
        # A run of steps with bad gradients that have not reached the weights: its cause, last step and length.
        self._suspect: NonFinite | None = None
        self._last_bad_step: int | None = None
        self._bad_steps = 0

    def to_record(self, sighting: Sighting, step: int, previous_step: int | None) -> tuple[Key, Record]:
        """On any rank. Of each step and stage, the exchange keeps the earliest sighting."""
        value = (sighting.module, sighting.phase, previous_step)
        record = Chosen(time.time(), (sighting.position, self._recorder.rank), value)
        return ("sighting", self._name, step, str(int(sighting.stage))), record

    def read(self, batch: Batch) -> Batch:
        """On rank 0. Takes the sightings out of the batch, and puts a verdict's text in."""
        before = self.first
        for key in sorted(key for key in batch if key[:2] == ("sighting", self._name)):
            record = batch.pop(key)
            assert isinstance(record, Chosen) and key[3] is not None
            module, phase, previous_step = record.value
            if not self._settled:
                self._weigh(NonFinite(key[2], record.priority[1], module, phase), Stage(int(key[3])), previous_step)
        if self.first is not None and self.first != before:
            self._notices.warn(str(self.first))
            text = Chosen(time.time(), (0, 0), markdown_of(str(self.first), is_markdown=False))
            batch[self._recorder.key("text", _TEXT_TAG, self.first.step)] = text
        return batch

    def _weigh(self, found: NonFinite, stage: Stage, previous_step: int | None) -> None:
        same_step = self._last_bad_step == found.step
        continues = self._suspect is not None and (same_step or self._last_bad_step == previous_step)
        if stage in (Stage.BACKWARD, Stage.REDUCED):
            if not same_step:
                self._bad_steps = self._bad_steps + 1 if continues else 1
                # Bad sums without a new cause are the earlier step's, still accumulating.
                self._suspect = self._suspect if continues and stage == Stage.REDUCED else found
                self._last_bad_step = found.step
            if self.first is None and (self._bad_steps >= _MOST_SKIPPED or not self._scaler_is_in_use):
                self.first = self._suspect
            return
        self._settled = True
        if continues and (stage == Stage.BEFORE or (stage == Stage.UPDATED and same_step)):
            self.first = self._suspect  # The bad gradients were applied.
        elif self.first is None or self.optimizer_has_stepped:
            self.first = found  # Any earlier bad gradients were skipped, and did no harm.

    @functools.cached_property
    def _scaler_is_in_use(self) -> bool:
        """A scaler leaves no trace in the model or the graph. This search runs once, at the first bad gradient."""
        scaler_type = torch.amp.GradScaler
        return any(
            issubclass(type(o), scaler_type) and getattr(o, "_scale", None) is not None for o in gc.get_objects()
        )
