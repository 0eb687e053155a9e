"""Exploding, for a tensor or a number that is no layer's, such as a solver's field or its residual."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from .. import thresholds as limits
from ..findings import EXPLODING, Finding, figure
from ..observations import NUMBER
from ..past import Past, Peak
from ..tags import Meaning, meaning_of
from .base import Rule, Run, Seen
from .outliers import growth_text


@dataclass(slots=True)
class _Series:
    """One tag's levels, and what has been found in them."""

    basis: str
    past: Past = field(default_factory=lambda: Past(limits.LEAP_RECORDS))
    began_at_zero: bool = False
    finding: Finding | None = None
    start: Peak | None = None  # Of an exponential growth that may yet level off.


class BlowUps(Rule):
    """It grows exponentially, or it leaps. Counters, rates and scales are passed over.

    An instability that a solver is meant to show levels off. So growth is taken back if it does that below 10, or if
    it had begun with the run.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._series: dict[str, _Series] = {}

    def on_points(self, step: int, points: Sequence[Seen]) -> None:
        for point in points:
            observation, (tensor, level, basis, _, _) = point.observation, point.level
            if not point.is_checked or tensor.is_of_a_layer or level is None or not level < math.inf:
                continue
            series = self._series.get(tensor.name)
            if series is None or series.basis != basis:
                series = self._series[tensor.name] = _Series(basis, began_at_zero=not level)
            if not level:
                continue
            series.past.learn(step, level)
            if series.finding in self.ledger:
                self._follow(series, step)
            elif series.past.is_at_its_peak:
                self._check(series, point, step, is_number=observation.statistics.keys() == {NUMBER})

    def _check(self, series: _Series, point: Seen, step: int, is_number: bool) -> None:
        size = series.past.latest
        if is_number and (size <= 1 or meaning_of(point.tensor.name) is Meaning.SETTING):
            return
        least = limits.EXPONENTIAL_NUMBER if is_number else limits.EXPONENTIAL_TENSOR
        if size < least * series.past.first.value:
            return
        peaks = series.past.peaks
        if (start := _start_of_exponential_growth(peaks, least, series.began_at_zero)) is not None:
            text, sudden = growth_text(start, size), False
        elif (base := _base_of_leap(peaks)) is not None:
            text, sudden = f"jumped from at most {figure(base.value)} to {figure(size)}", True
        else:
            return
        is_small = start is not None and size < limits.SUSPICIOUS
        finding = Finding(step, EXPLODING, point.tensor, text, point.level.rank, sudden=sudden, is_provisional=is_small)
        series.finding, series.start = self.ledger.add(finding), start

    def _follow(self, series: _Series, step: int) -> None:
        finding, start, past = series.finding, series.start, series.past
        if finding is None:
            return
        is_the_next_record = len(past.steps) > 1 and past.steps[-2] == finding.step
        if is_the_next_record and not finding.lasts and past.latest > past.greatest / limits.SUSPICIOUS:
            finding = series.finding = self.ledger.amend(finding, lasts=True)
        if start is None:
            return
        if finding.is_provisional and past.greatest >= limits.SUSPICIOUS:
            finding = series.finding = self.ledger.amend(finding, is_provisional=False)
        a_while_ago = step - (finding.step - start.step) / 2
        earlier = max((peak.value for peak in past.peaks if peak.step <= a_while_ago), default=0.0)
        if past.greatest < limits.LEVELS_OFF * earlier:
            series.start = None
            began_with_the_run = start.step - past.first.step < finding.step - start.step
            if finding.is_provisional or began_with_the_run:
                self.ledger.withdraw(finding)
                series.past = Past(limits.LEAP_RECORDS)  # Further growth counts from the new level.


def _start_of_exponential_growth(peaks: Sequence[Peak], least: float, began_at_zero: bool) -> Peak | None:
    """Its greatest size has grown 25-fold, and as fast in the second half of that time as in the first.

    A plain number, which may be anything, must grow 10,000-fold and to above 1. A field that fills up slows down
    instead. The foot of a front that arrives is exponential too, so what began at next to nothing counts only above 1,
    or once it has had a slower time.
    """
    now = peaks[-1]
    start = next((peak for peak in reversed(peaks[:-2]) if peak.value * least < now.value), None)
    if start is None:
        return None
    between = [peak for peak in peaks[:-1] if peak.step > start.step]
    middle = min(between, key=lambda peak: abs(2 * peak.step - start.step - now.step))
    early = _pace(start, middle)
    if middle.value < limits.LEVELS_OFF * start.value or _pace(middle, now) <= limits.KEEPS_ITS_PACE * early:
        return None
    may_be_a_front = now.value <= 1 and (began_at_zero or peaks[0].value < limits.NEXT_TO_NOTHING)
    stretches = zip(peaks, peaks[4:], strict=False)
    if may_be_a_front and not any(_pace(first, last) < early / 4 for first, last in stretches):
        return None
    return start


def _base_of_leap(peaks: Sequence[Peak]) -> Peak | None:
    """It had hardly grown for up to 8 records, and within 8 more it is 100,000 times as large, and above 1."""
    now = peaks[-1]
    for place in reversed(range(max(len(peaks) - 1 - limits.LEAP_RECORDS, 2), len(peaks) - 1)):
        base, earlier = peaks[place], peaks[max(place - limits.LEAP_RECORDS + 1, 0)]
        if now.value > max(limits.LEAP * base.value, 1.0) and base.value < limits.STANDS_OUT * earlier.value:
            return base
    return None


def _pace(first: Peak, last: Peak) -> float:
    return (math.log(last.value) - math.log(first.value)) / (last.step - first.step)
