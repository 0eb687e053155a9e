"""Tells spikes from the setbacks of a loss whose target moves, as when a target network is refreshed."""

import itertools
import statistics
from collections import deque
from dataclasses import dataclass

from .. import thresholds as limits
from ..findings import Finding, Ledger
from ..past import Past

_BASELINE = 4  # Steps.
_MOST_SETBACKS = 16


@dataclass
class _Setback:
    """A rise of the loss. Unlike a bad batch's, it is still there at the next step."""

    count: int  # Of the steps so far.
    base: float
    height: float
    is_mild: bool
    spike: Finding | None  # The one that was listed for it.
    lingers: bool | None = None
    has_recovered: bool = False


class Habits:
    """Setbacks are a habit if three are evenly spaced, or if three mild ones come within 200 steps and pass.

    The spikes that were listed for them are then taken back.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._setbacks: deque[_Setback] = deque(maxlen=_MOST_SETBACKS)

    def add(self, count: int, value: float, past: Past, spike: Finding | None) -> Finding | None:
        """`value` has not been learned. Returns the `spike` that is to be listed at this step, if any."""
        self._follow(value)
        before = past.values[-_BASELINE:]
        base = statistics.median(before)
        is_going_on = bool(self._setbacks) and self._setbacks[-1].count == count - 1
        if is_going_on or base <= 0 or value <= limits.OF_LOSS.rise * max(before):
            return spike
        is_mild = value <= limits.MILD * max(before)
        if spike is not None and is_mild and self._is_a_habit():
            spike = self._ledger.amend(spike, is_provisional=True)
        self._setbacks.append(_Setback(count, base, value, is_mild, spike))
        return spike

    def _follow(self, value: float) -> None:
        if not self._setbacks:
            return
        latest = self._setbacks[-1]
        if latest.lingers is None:
            latest.lingers = value > latest.base * (latest.height / latest.base) ** (1 / 3)
            if not latest.lingers:
                self._confirm(self._setbacks.pop())
        for setback in self._setbacks:
            if setback.spike is not None:
                self._weigh(setback, value)

    def _weigh(self, setback: _Setback, value: float) -> None:
        assert setback.spike is not None
        setback.has_recovered |= value < setback.base * (setback.height / setback.base) ** (1 / 3)
        is_frequent = setback.is_mild and setback.has_recovered and setback.spike.rank is None and self._is_frequent()
        if is_frequent or self._is_on_the_beat(setback):
            self._ledger.withdraw(setback.spike)
            setback.spike = None
        elif value > limits.MILD * setback.height:
            self._confirm(setback)

    def _confirm(self, setback: _Setback) -> None:
        if setback.spike is not None and setback.spike.is_provisional:
            self._ledger.amend(setback.spike, is_provisional=False)
        setback.spike = None

    def _is_a_habit(self) -> bool:
        return self._is_frequent() or any(map(self._is_on_the_beat, self._setbacks))

    def _is_frequent(self) -> bool:
        counts = [setback.count for setback in self._setbacks if setback.is_mild]
        spans = zip(counts, counts[limits.HABIT - 1 :], strict=False)
        return any(last - first < limits.SIGN_STEPS for first, last in spans)

    def _is_on_the_beat(self, setback: _Setback) -> bool:
        """Whether it is one of three that are evenly spaced. The run's first step counts as one."""
        counts = {1, *(one.count for one in self._setbacks)}
        for first, second in itertools.combinations(sorted(counts), 2):
            third = 2 * second - first
            if third in counts and (setback.count - first) % (second - first) == 0:
                return True
        return False
