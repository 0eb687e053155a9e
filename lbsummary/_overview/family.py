"""What the rules remember of each layer's tensors: the weights, activations or gradients of one model."""

import statistics
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from . import thresholds as limits
from .past import Past
from .tags import GRADIENTS, Tensor

_NEVER = -(2**64)


class Level(NamedTuple):
    """A tensor at one step."""

    tensor: Tensor
    level: float | None
    basis: str = ""  # The statistic behind the level.
    rank: int | None = None  # The one that holds its NaN or Inf, or else its greatest value, if that rank stands out.
    fingerprint: Hashable = None


@dataclass(slots=True)
class Pauses:
    """The records in which a tensor was all zeros."""

    length: int = 0  # Of the present one, in records.
    since: int = _NEVER
    longest: int = 0  # Of those that have ended.
    just_ended: int = 0  # The length of the one that the latest record has ended.
    began_at_zero: bool = False


@dataclass(slots=True, eq=False)
class Track:
    """One tensor's records so far. Its `past` has only the levels that are finite and above zero."""

    tensor: Tensor
    now: Level
    past: Past = field(default_factory=Past)
    pauses: Pauses = field(default_factory=Pauses)
    step: int = _NEVER
    previous_step: int = _NEVER
    unchanged_since: int = _NEVER
    present_since: int = _NEVER  # From this step on, each record of its family has had it, and not as zeros.

    @property
    def is_live(self) -> bool:
        """Whether its latest record has a size."""
        return bool(self.past.steps) and self.past.steps[-1] == self.step

    @property
    def is_idle(self) -> bool:
        return self.pauses.length > 0

    def add(self, step: int, now: Level, family_step: int) -> None:
        """`family_step` is that of the family's record before."""
        if now.basis and self.now.basis and now.basis != self.now.basis:  # A resumed run may log other statistics.
            self.past = Past()
        if step <= self.pauses.since:
            self.pauses.length = 0
        if now.fingerprint is None or now.fingerprint != self.now.fingerprint or not _NEVER < self.step < step:
            self.unchanged_since = step
        if self.is_idle or self.step < family_step or not _NEVER < self.step < step:
            self.present_since = step
        self.previous_step, self.step, self.now = self.step, step, now
        self.pauses.just_ended = 0
        if now.level == 0:
            self._rest()
        elif now.level is not None and now.level < float("inf"):
            self._wake()
            self.past.learn(step, now.level)

    def _rest(self) -> None:
        pauses = self.pauses
        if not pauses.length:
            pauses.since = self.step
        if self.step > self.previous_step or not pauses.length:
            pauses.length += 1
        pauses.began_at_zero |= not self.past.count

    def _wake(self) -> None:
        pauses = self.pauses
        if not pauses.longest and self.past.count > 1:
            pauses.just_ended = pauses.length
        if self.past.count or pauses.length > limits.DEAD_RECORDS:  # A zero-initialised layer shows that many.
            pauses.longest = max(pauses.longest, pauses.length)
        pauses.length = 0


class Family:
    """The tensors of one kind under one prefix. A step may come in parts."""

    def __init__(self, prefix: str, name: str) -> None:
        self.prefix, self.name = prefix, name
        self.tracks: dict[str, Track] = {}
        self.step = self.previous_step = _NEVER
        self.records = 0
        self._greatest: dict[int, list[float]] = {}  # By step, for as long as the latest record lasts.

    @property
    def stride(self) -> int:
        """The steps between the last two records."""
        return self.step - self.previous_step if _NEVER < self.previous_step < self.step else 0

    def add(self, step: int, levels: Sequence[Level]) -> list[Track]:
        if step != self.step:
            self.previous_step, self.step = self.step, step
            self.records += 1
            self._greatest = {}
        added = []
        for level in levels:
            if (track := self.tracks.get(level.tensor.name)) is None:
                track = self.tracks[level.tensor.name] = Track(level.tensor, level)
            track.add(step, level, self.previous_step)
            added.append(track)
        return added

    def top(self, before: int) -> float:
        """The greatest size that any of its tensors had before a step."""
        return max(self._greatest_before(before), default=0.0)

    def typical(self, before: int) -> float:
        """The same for the median tensor."""
        return statistics.median_high(self._greatest_before(before) or [0.0])

    def is_noise(self, track: Track) -> bool:
        """Whether it is a gradient that has never been more than rounding."""
        return self.name == GRADIENTS and track.past.greatest < limits.ROUNDING_NOISE * self.typical(self.step)

    def _greatest_before(self, step: int) -> list[float]:
        if step not in self._greatest:
            earlier = (track.past.before(step) for track in self.tracks.values())
            self._greatest[step] = sorted(max(values) for values in earlier if values)
        return self._greatest[step]
