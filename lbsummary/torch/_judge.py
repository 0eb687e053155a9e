"""Rank 0 decides which of all ranks' sightings is the job's first NaN or Inf."""

from __future__ import annotations

import enum
import functools
import gc
import time
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._base.display import printable
from .._records import Batch, Key
from .._records.findings import Findings
from .._records.text import Text
from .._session import Recorder
from .._session.arguments import markdown_of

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
    """Turns each rank's sightings into records, and on rank 0 weighs them in the order of steps and stages."""

    def __init__(self, recorder: Recorder) -> None:
        self.first: NonFinite | None = None
        self.optimizer_has_stepped = False
        self._recorder = recorder
        self._call = recorder.listen("sightings", self)
        self._settled = False
        # A run of steps with bad gradients that have not reached the weights: its cause, last step and length.
        self._suspect: NonFinite | None = None
        self._last_bad_step: int | None = None
        self._bad_steps = 0

    def key(self, step: int) -> Key:
        return Key(self._call, _TEXT_TAG, step)

    def to_record(self, sighting: Sighting, step: int, previous_step: int | None) -> Findings:
        """On any rank. Of each step and stage, the exchange keeps the earliest sighting."""
        rank = self._recorder.rank
        finding = (sighting.position, rank, sighting.module, sighting.phase, previous_step)
        alone = NonFinite(step, rank, sighting.module, sighting.phase)
        return Findings(
            time.time(),
            {int(sighting.stage): finding},
            f"find_nan must be set on every rank, and rank 0 lacks it. As far as rank {rank} saw, {alone}",
        )

    def learn(self, _news: object) -> None:
        return None

    def hear(self, sightings: Batch) -> tuple[Batch, None]:
        """On rank 0. Returns the text of a new verdict."""
        before = self.first
        for key, record in sorted(sightings.items()):
            assert isinstance(record, Findings)
            for stage, (_, rank, module, phase, previous_step) in sorted(record.first.items()):
                if not self._settled:
                    self._weigh(NonFinite(key.step, rank, module, phase), Stage(stage), previous_step)
        if self.first is None or self.first == before:
            return {}, None
        self._recorder.notices.warn(str(self.first))
        text = Text(time.time(), (0, 0), markdown_of(str(self.first), is_markdown=False))
        return {self._recorder.key("text", _TEXT_TAG, self.first.step): text}, None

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
