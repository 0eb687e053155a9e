"""What the rules remember of the vital signs of one optimizer's part of a model, or of a program's own loss."""

from __future__ import annotations

import math
import statistics
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._records.vitals import ABSENT, INF, NAN
from . import thresholds as limits
from .findings import Finding
from .observations import Signs, Vector
from .past import Past
from .tags import ACTIVATIONS, GRADIENT_NORM, GRADIENTS, LOSS, TENSORS, Tensor, has_a_moving_target

AROUND = 16  # The steps on either side of a spike that its card shows.
_MOST_CARDS = 4
_FADING = 10 ** (-1 / limits.FADING_STEPS)
_ROUNDING = 1e-6


class Start(NamedTuple):
    """How a sign began."""

    usual: float
    is_calm: bool


@dataclass
class Spike:
    """A finding, with what its card shows."""

    finding: Finding
    sign: str
    ranks: list[tuple[int, float]]  # The sign's value on the ranks that are known.
    usual: float
    steps: list[Signs] = field(default_factory=list)  # Those around it, as far as they have come.

    @property
    def is_complete(self) -> bool:
        return sum(signs.step > self.finding.step for signs in self.steps) >= AROUND


class SignHistory:
    """The signs step by step. A sign goes by its greatest value over the ranks, and its past by the count of steps."""

    now: Signs

    def __init__(self, prefix: str, own_tag: str = "") -> None:
        """`own_tag` is that of the program's number, if this is not a watcher's."""
        self.prefix, self.own_tag = prefix, own_tag
        self.has_a_moving_target = has_a_moving_target(own_tag)
        self.count = 0
        self.parameters: frozenset[str] = frozenset()  # Those of its first step that had any.
        self.waited = 0  # Steps of the model's other parts, since its own last one.
        self.latest: deque[Signs] = deque(maxlen=2 * AROUND)  # Those before `now`.
        self.pasts: dict[str, Past] = {}
        self.seconds: dict[str, deque[float]] = {}  # The recent values of the rank that came second.
        self.peaks: dict[str, float] = {}  # The greatest values of the run, which fade.
        self.starts: dict[str, Start] = {}
        self.spikes: deque[Spike] = deque(maxlen=_MOST_CARDS)
        # Of the present step:
        self.tops: list[float] = []
        self.bad_columns: list[int] = []
        self.has_gone_back = False
        self.is_to_be_learned = True

    def fits(self, signs: Signs) -> bool:
        """Whether these may be of the same part of the model."""
        return not (self.parameters and signs.parameters and self.parameters.isdisjoint(signs.parameters))

    def begin(self, signs: Signs) -> None:
        """Steps that go back replace the later ones. The past still tells what is usual."""
        self.now, self.tops = signs, signs.values[0].tolist()
        self.count += 1
        self.parameters = self.parameters or frozenset(signs.parameters)
        self.has_gone_back = bool(self.latest) and signs.step <= self.latest[-1].step
        if self.has_gone_back:
            self.spikes = deque((spike for spike in self.spikes if spike.finding.step < signs.step), _MOST_CARDS)
            for steps in (self.latest, *(spike.steps for spike in self.spikes)):
                while steps and steps[-1].step >= signs.step:
                    steps.pop()
        for spike in self.spikes:
            if not spike.is_complete:
                spike.steps.append(signs)
        self.bad_columns = self._find_bad_columns()
        self.is_to_be_learned = not self.is_hurt

    def end(self) -> None:
        signs = self.now
        if self.is_to_be_learned:
            seconds = signs.values[min(1, len(signs.values) - 1)].tolist()
            for name, value, second in zip(signs.names, self.tops, seconds, strict=True):
                if ABSENT < value < INF:
                    self._learn(name, value, second)
        self.latest.append(signs)
        self.waited = 0

    @property
    def is_hurt(self) -> bool:
        """Whether a NaN or an Inf has spoiled the step, other than in gradients that a scaler skips."""
        if not self.bad_columns:
            return False
        first = self.now.names[self.bad_columns[0]]
        return is_output(first) or first == LOSS or not self.now.is_scaled

    @property
    def finite_outputs(self) -> list[tuple[str, float]]:
        return [pair for pair in zip(self.now.names, self.tops, strict=True) if is_output(pair[0]) and pair[1] < INF]

    def ranks_differ(self, kind: str) -> bool:
        """Whether the ranks differ in any sign whose name begins so, by more than rounding."""
        signs = self.now
        columns = [n for n, name in enumerate(signs.names) if name == kind or name.startswith(f"{kind}/")]
        values = signs.values[:, columns]
        return bool(((values > ABSENT) & ~np.isclose(values, values[0], _ROUNDING, 0)).any())

    def subject_of(self, sign: str) -> Tensor:
        """What a finding in this sign is named after. The gradients' signs have no chart but that of their norm."""
        if is_output(sign):
            return Tensor(self.prefix, ACTIVATIONS, sign.partition("/")[2])
        return Tensor("", TENSORS, self.own_tag or self.prefix + (LOSS if sign == LOSS else GRADIENT_NORM))

    def origin_among_gradients(self, is_hit: NDArray[np.bool_]) -> Tensor | None:
        """The backward pass carries a fault to all earlier layers. So it began at the last one that it has hit.

        If that is the model's last layer, it came from the loss.
        """
        if not is_hit.any():
            return None
        parameters = self.now.parameters
        tensor = Tensor(self.prefix, GRADIENTS, parameters[np.flatnonzero(is_hit)[-1]])
        is_last = tensor.layer == tensor._replace(name=parameters[-1]).layer
        return None if is_last and is_hit.mean() > 0.5 else tensor

    def _find_bad_columns(self) -> list[int]:
        """Those with NaN or Inf, but for outputs whose Inf is a mask."""
        signs = self.now
        bad = [column for column, value in enumerate(self.tops) if value >= INF]
        if not bad:
            return []
        before = self.latest[-1] if self.latest else None
        masks = [] if before is None else [before.names[n] for n in np.flatnonzero(before.values[0] == INF)]
        later = [signs.names[column] for column in bad if not is_output(signs.names[column])]
        does_harm = LOSS in later or (bool(later) and not signs.is_scaled)

        def counts(column: int) -> bool:
            name = signs.names[column]
            return not is_output(name) or self.tops[column] == NAN or (does_harm and name not in masks)

        return list(filter(counts, bad))

    def _learn(self, name: str, value: float, second: float) -> None:
        if (past := self.pasts.get(name)) is None:
            past = self.pasts[name] = Past(limits.SIGN_STEPS)
            self.seconds[name], self.peaks[name] = deque(maxlen=limits.RECENT_RECORDS), value
        past.learn(self.count, value)
        self.seconds[name].append(second)
        self.peaks[name] = max(value, self.peaks[name] * _FADING)
        if past.count == limits.LEARNING_STEPS:
            self.starts[name] = Start(statistics.median(past.values), past.is_calm)


def is_output(sign: str) -> bool:
    return sign.startswith(ACTIVATIONS + "/")


def norms_by_step(steps: list[Signs], parameters: tuple[str, ...]) -> Vector:
    """A row for each parameter and a column for each step, with NaN where it had no gradient."""
    norms = np.full((len(parameters), len(steps)), np.nan)
    for column, signs in enumerate(steps):
        known = dict(zip(signs.parameters, np.where(np.isnan(signs.norms), np.inf, signs.norms).tolist(), strict=True))
        norms[:, column] = [known.get(name, math.nan) for name in parameters]
    return norms
