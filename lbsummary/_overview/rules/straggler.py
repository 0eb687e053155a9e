"""Straggler: one rank is steadily slower than the others."""

import re
import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from .. import thresholds as limits
from ..findings import STRAGGLER, Finding, figure
from ..observations import Leader
from ..tags import Tensor
from .base import Rule, Run, Seen

_MOST_RANKS = 8  # For one timer.
_WAITING = re.compile("wait|barrier|sync|comm|halo|exchange|send|recv|allreduce|all_reduce|gather|bcast", re.IGNORECASE)


class _Step(NamedTuple):
    """One step of a timer."""

    number: int
    typical: float
    slow: dict[int, float]  # The seconds, by rank.


class _Slowness(NamedTuple):
    finding: Finding
    factor: float


class Stragglers(Rule):
    """In 18 of 20 steps of a timer, one rank takes over 1.5 times as long as the typical other, and 2 ms longer.

    If it takes 5 times as long, 10 steps in a row will do. A slow rank shows in each timer around the slow part, and
    that in which it stands out most is named. Of two ranks, the one that waits for the other seems slow too. The cause
    is then taken to be the one that shows first, unless its tag speaks of waiting.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._steps: dict[Tensor, deque[_Step]] = {}
        self._found: dict[Tensor, dict[int, _Slowness]] = {}  # By timer and rank.
        self._are_two_ranks, self._has_news = True, False

    def on_points(self, step: int, points: Sequence[Seen]) -> None:
        for point in points:
            observation = point.observation
            is_compared = observation.is_time and len(observation.leaders) > 1
            if is_compared and not self.ledger.is_expected(STRAGGLER, point.tensor):
                self._add(point.tensor, step, observation.leaders)

    def conclude(self) -> None:
        if not self._has_news:
            return
        self._has_news = False
        found = [one for by_rank in self._found.values() for one in by_rank.values()]
        if self._are_two_ranks:
            first = min((one.finding for one in found), key=lambda one: (bool(_WAITING.search(one.tag)), one.step))
            found = [
                one
                for one in found
                if one.finding.rank == first.rank or abs(one.finding.step - first.step) > limits.TIMER_STEPS
            ]
        worst = {one.finding.rank: one.finding for one in sorted(found, key=lambda one: one.factor)}
        self.ledger.set_state(STRAGGLER, "", worst.values())

    def _add(self, timer: Tensor, step: int, times: Sequence[Leader]) -> None:
        steps = self._steps.setdefault(timer, deque(maxlen=limits.TIMER_STEPS))
        found = self._found.setdefault(timer, {})
        while steps and steps[-1].number >= step:
            steps.pop()
        self._are_two_ranks &= len(times) == 2
        typical = statistics.median_high(seconds for seconds, _ in times[1:])
        bar = max(limits.SLOWER * typical, typical + limits.SLOWER_SECONDS)
        slow = {rank: seconds for seconds, rank in times if seconds > bar}
        steps.append(_Step(step, typical, slow))
        for rank in slow:
            if rank not in found and len(found) < _MOST_RANKS and (slowness := _slowness(timer, rank, list(steps))):
                found[rank], self._has_news = slowness, True


def _slowness(timer: Tensor, rank: int, steps: list[_Step]) -> _Slowness | None:
    hits = [step for step in steps if rank in step.slow]
    latest = steps[-limits.FAR_SLOWER_STEPS :]
    far_slower = [step for step in latest if step.slow.get(rank, 0.0) > limits.FAR_SLOWER * step.typical]
    if len(hits) < limits.SLOW_STEPS and len(far_slower) < limits.FAR_SLOWER_STEPS:
        return None
    # A stray slow step before is not where it began.
    first = next(n for n in range(len(steps)) if all(rank in step.slow for step in steps[n : n + 3]))
    own, others = statistics.median(step.slow[rank] for step in hits), statistics.median(one.typical for one in hits)
    count = sum(rank in step.slow for step in steps[first:])
    text = f"takes {_duration(own)} where the others take {_duration(others)}, in {count} of {len(steps) - first} steps"
    return _Slowness(
        Finding(steps[first].number, STRAGGLER, timer, text, rank), own / (others or limits.SLOWER_SECONDS)
    )


def _duration(seconds: float) -> str:
    return f"{figure(seconds * 1000)} ms" if seconds < 1 else f"{figure(seconds)} s"
