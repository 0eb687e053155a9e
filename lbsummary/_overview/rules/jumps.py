"""How far one vital sign stands above its own past, and whether that makes a spike."""

import itertools
import math
from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..tags import ACTIVATION_GRADIENTS, ACTIVATIONS, GRADIENT_NORM, GRADIENTS, LOSS

WINDOW, RECENT, _LEAST_PAST = 200, 16, 8  # In steps.
_EARLY_LEAP = 30.0
_LOSS_OF_ALL = 0.26  # Where no rank stands out, the others cannot show what the loss would have been.
_LEAST_RISE, _SUSPECT_SCATTERS = 0.1, 4.0  # What one rank's loss needs if the gradients bear it out.
_STEADY_GROWTH, STEADY_STEPS = 20.0, 64
_CLIMB = 4.0  # A GAN's loss triples in a healthy run.
_CALM = 0.05  # Decades of scatter.
_FADING = 10 ** (-1 / 5000)  # A sign's greatest value is forgotten by a decade in this many steps.

Vector = NDArray[np.float64]


class _Threshold(NamedTuple):
    """How far one kind of sign must jump above its usual value."""

    least: float  # In decades.
    least_if_calm: float  # The same, for a sign that scatters as little as a loss does.
    scatters: float
    lead: float  # The factor by which a rank must lead the next one, to be named.
    what: str


_OF_LOSS = _Threshold(0.17, 0.17, 6.0, 1.4, "the loss")
_OF_NORM = _Threshold(1.2, 1.0, 4.5, 1.0, "the gradient norm")
# One rank's gradients in the first layers jump a hundredfold in healthy runs.
_THRESHOLDS = {
    ACTIVATIONS: _Threshold(0.7, 0.7, 8.0, 1.4, "its output"),
    ACTIVATION_GRADIENTS: _Threshold(2.7, 2.7, 7.0, 4.0, "the gradient of an output"),
    GRADIENTS: _Threshold(2.7, 2.7, 6.0, 4.0, "a weight's own gradient"),
}
# The last weight's own gradient sees a batch of one repeated token, which moves the others little.
OF_THE_LAST_WEIGHT = _Threshold(0.9, 0.9, 6.0, 10.0, "")
NEAR_THE_LOSS = _Threshold(2.7, 0.3, 7.0, 1.8, "")  # For the gradients of the last two outputs, which follow the loss.


class Jump(NamedTuple):
    """How far a sign stands above its past."""

    column: int
    decades: float
    usual: float
    is_spike: bool
    is_unusual: bool  # Enough to say where a spike began, but not to make one.
    rank: int | None  # The one that stands out.
    is_shared: bool  # A second rank has jumped too.
    is_steepest: bool = False  # Of all rises in its past.
    is_suspect: bool = False  # A loss that makes a spike if the gradients bear it out.


class Past:
    """The latest values of one sign on its two leading ranks, and the greatest of the run."""

    def __init__(self) -> None:
        self.firsts: deque[float] = deque(maxlen=WINDOW)
        self.seconds: deque[float] = deque(maxlen=RECENT)
        self.peak = self.early = -math.inf
        self.count = 0
        self.began_calm = False

    def learn(self, first: float, second: float) -> None:
        self.firsts.append(first)
        self.seconds.append(second)
        self.peak, self.count = max(first, self.peak * _FADING), self.count + 1
        if self.count == _LEAST_PAST:
            self.early, self.began_calm = float(np.median(self.firsts)), self._is_calm()

    def jump(self, column: int, values: Vector, rank: int, threshold: _Threshold, allowance: float) -> Jump | None:
        """A spike is far beyond the sign's own scatter, and beyond each rise of its last 200 steps.

        Half as far will do for twice the greatest value of the run. Once the sign has fallen by a decade, only such
        a record counts. The `allowance` is taken off the rise.
        """
        value, second = float(values[0]), float(values[1]) if len(values) > 1 else -math.inf
        if self.count < _LEAST_PAST:
            return self._early_jump(column, value, second, rank) if threshold is _OF_LOSS else None
        if value <= (recent := max(itertools.islice(reversed(self.firsts), RECENT))):
            return None
        past = np.array(self.firsts)
        least, usual = past.min(), float(np.median(past[-RECENT:]))
        zero = 0.0 if least > 0 else least - 4 * (past.max() - least)  # A loss may be negative, and a gradient zero.
        if usual <= zero or (rise := math.log10((value - zero) / (usual - zero)) - allowance) < _LEAST_RISE:
            return None
        # The scatter is the rise that one step in ten has, over the four steps before it.
        sizes = np.log10(past - zero)
        rises = sizes[4:] - np.median(np.lib.stride_tricks.sliding_window_view(sizes, 4)[:-1], 1)
        scatter = float(max(np.quantile(rises, 0.9), np.median(np.abs(rises)))) * (1 + _LEAST_PAST / len(past))
        needed = threshold.least_if_calm if scatter < _CALM else threshold.least
        is_new = rise > rises.max() + 0.1
        is_far = is_new and rise > threshold.scatters * scatter
        is_record = value > 2 * self.peak and rise > threshold.scatters * scatter / 2
        has_fallen = least > 0 and usual < self.early / 10
        usual_second = float(np.median(self.seconds))
        second_rise = math.log10((second - zero) / (usual_second - zero)) if min(second, usual_second) > zero else 0.0
        lead = (value - zero) / max(second - zero, 1e-300) if rank >= 0 and second > -math.inf else 0.0
        leads, is_alone = lead > threshold.lead, lead > 10**_LEAST_RISE and second_rise < rise / 2
        is_suspect = rise > _SUSPECT_SCATTERS * scatter if is_alone else is_far and rise > _OF_LOSS.least
        is_suspect &= threshold is _OF_LOSS and is_new and not has_fallen
        needed = _LOSS_OF_ALL if threshold is _OF_LOSS and not leads else needed
        is_spike = rise > needed and (is_record or (is_far and not has_fallen))
        is_spike &= threshold is not OF_THE_LAST_WEIGHT or (is_record and leads)
        return Jump(
            column,
            rise,
            usual,
            is_spike,
            is_unusual=is_spike or (is_far and rise > min(needed, 0.3)),
            rank=rank if is_alone and (is_suspect or (leads and rise > _OF_LOSS.least)) else None,
            is_shared=second > recent and second_rise > rise / 2,
            is_steepest=rise > rises.max(),
            is_suspect=is_suspect,
        )

    def _early_jump(self, column: int, value: float, second: float, rank: int) -> Jump | None:
        """Before there is a scatter to go by, only 30 times a steady loss is a spike."""
        if self.count < 2 or not 0 < self.peak < 10 * min(self.firsts) or value < _EARLY_LEAP * self.peak:
            return None
        usual, is_alone = float(np.median(self.firsts)), rank >= 0 and -math.inf < second < 2 * self.peak
        return Jump(column, math.log10(value / usual), usual, True, True, rank if is_alone else None, not is_alone)

    def grown_from(self, value: float) -> float | None:
        """Its greatest value of 64 steps ago, if it has since grown 20 times as much as the square of the steps."""
        if self.count < 1.5 * STEADY_STEPS or value < max(self.peak, 1.0):
            return None
        earlier = max(itertools.islice(self.firsts, len(self.firsts) - STEADY_STEPS))
        allowed = _STEADY_GROWTH * (self.count / (self.count - STEADY_STEPS)) ** 2
        return earlier if 0 < earlier * allowed < value else None

    def has_climbed(self) -> bool:
        """Whether it has gone smoothly to 4 times its early value. Losses that rise in healthy runs are restless."""
        is_high = self.began_calm and min(itertools.islice(reversed(self.firsts), RECENT)) > _CLIMB * self.early
        return is_high and self._is_calm()

    def _is_calm(self) -> bool:
        latest = np.array(self.firsts)[-RECENT:]
        return bool(latest.min() > 0 and np.quantile(np.abs(np.diff(np.log10(latest))), 0.9) < _CALM)


def threshold_of(sign: str) -> _Threshold:
    return {LOSS: _OF_LOSS, GRADIENT_NORM: _OF_NORM}.get(sign) or _THRESHOLDS[sign.partition("/")[0]]
