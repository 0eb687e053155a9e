"""The past of one number: a tensor's level, a vital sign or a scalar. Every rule that has a threshold asks it."""

import bisect
import math
import statistics
from array import array
from typing import NamedTuple

import numpy as np

from . import thresholds as limits

_MOST_PEAKS = 64
_BASELINE = 4  # The records before a value, against which its rise is taken for the scatter.


class Peak(NamedTuple):
    """The greatest value up to a step."""

    step: int
    value: float


class Rise(NamedTuple):
    """How far a value stands above the usual one. All three factors are measured from `zero`."""

    factor: float
    usual: float
    scatter: float  # The rise that one record in ten has.
    steepest: float  # The greatest that any has had.
    zero: float  # Below all values, since a loss may be negative.


class Past:
    """A number's latest values, and the course of its greatest one. Its memory does not grow with the steps."""

    __slots__ = ("_length", "_peak_steps", "_peaks", "count", "first", "greatest", "steps", "values")

    def __init__(self, length: int = limits.TENSOR_RECORDS) -> None:
        self.values, self.steps = array("d"), array("q")
        self.count = 0
        self.first, self.greatest = Peak(0, 0.0), -math.inf
        self._length, self._peaks, self._peak_steps = length, array("d"), array("q")

    def learn(self, step: int, value: float) -> None:
        """A step that is not the latest replaces those from it on."""
        if self.steps and step <= self.steps[-1]:
            self._rewind(step)
        if not self.count:
            self.first = Peak(step, value)
        self.count += 1
        if len(self.values) == self._length:
            del self.values[0], self.steps[0]
        self.values.append(value)
        self.steps.append(step)
        if value > self.greatest:
            self.greatest = value
        if len(self._peaks) == _MOST_PEAKS:  # The older half is thinned out, so a slow growth stays in sight.
            del self._peaks[1 : _MOST_PEAKS // 2 : 2], self._peak_steps[1 : _MOST_PEAKS // 2 : 2]
        self._peaks.append(self.greatest)
        self._peak_steps.append(step)

    @property
    def latest(self) -> float:
        return self.values[-1]

    @property
    def is_at_its_peak(self) -> bool:
        """Whether the latest value is greater than all before it."""
        return len(self._peaks) > 1 and self._peaks[-1] > self._peaks[-2]

    @property
    def peaks(self) -> list[Peak]:
        return list(map(Peak, self._peak_steps, self._peaks))

    def before(self, step: int) -> "array[float]":
        """The values that are remembered of earlier steps."""
        return self.values[: bisect.bisect_left(self.steps, step)]

    def usual(self, before: int) -> float:
        return statistics.median(self.before(before)[-limits.RECENT_RECORDS :])

    def age_at(self, step: int) -> int:
        return step - self.first.step + 1

    def margin(self, since: int) -> float:
        """What may have happened between the record before this step and the latest one, in a healthy run.

        A short past says little, and a warm-up makes a number grow with the square of time.
        """
        place = bisect.bisect_left(self.steps, since)
        records = self.count - (len(self.values) - place)
        warm_up = (self.age_at(self.steps[-1]) / self.age_at(self.steps[place - 1])) ** 2
        return max(float(10 ** (1 / records)), warm_up)

    def growth(self, floor: float) -> tuple[float, Peak]:
        """How much faster than in proportion to the steps it has grown, and from where.

        A value below the `floor` may catch up at any pace.
        """

        def age(step: int) -> int:
            return max(step - self.first.step, 1)

        base = min(self.peaks[:-1], key=lambda peak: peak.value / age(peak.step))
        return self.latest / max(base.value, floor) * age(base.step) / age(self.steps[-1]), base

    def rise_to(self, value: float) -> Rise | None:
        """For a value that has not been learned. None unless it is above all recent ones."""
        if value <= max(self.values[-limits.RECENT_RECORDS :]):
            return None
        least, usual = min(self.values), statistics.median(self.values[-limits.RECENT_RECORDS :])
        zero = 0.0 if least > 0 else least - 4 * (max(self.values) - least)
        if least <= zero or math.isinf(max(value, *self.values) - zero):
            return None
        if (factor := (value - zero) / (usual - zero)) < limits.LEAST_RISE:
            return None
        sizes = np.log10(np.array(self.values) - zero)
        baselines = np.median(np.lib.stride_tricks.sliding_window_view(sizes, _BASELINE)[:-1], 1)
        rises = sizes[_BASELINE:] - baselines
        scatter = max(np.quantile(rises, 0.9), np.median(np.abs(rises))) * (1 + limits.LEARNING_STEPS / len(sizes))
        return Rise(factor, usual, _factor_of(scatter), _factor_of(rises.max()), zero)

    @property
    def is_calm(self) -> bool:
        """Whether it has lately changed little from one record to the next."""
        recent = np.array(self.values[-limits.RECENT_RECORDS :])
        return bool(recent.min() > 0 and np.quantile(np.abs(np.diff(np.log(recent))), 0.9) < math.log(limits.CALM))

    def _rewind(self, step: int) -> None:
        kept, kept_peaks = bisect.bisect_left(self.steps, step), bisect.bisect_left(self._peak_steps, step)
        self.count = self.count - (len(self.values) - kept) if kept else 0
        kept_peaks = kept_peaks if kept else 0
        del self.values[kept:], self.steps[kept:], self._peaks[kept_peaks:], self._peak_steps[kept_peaks:]
        self.greatest = self._peaks[-1] if self._peaks else -math.inf


def _factor_of(decades: float) -> float:
    """It is capped, so that a power of it still fits a float."""
    return float(10 ** min(decades, 30))
