"""The rule for a rank that is steadily slower than the others."""

import statistics
from collections import deque
from collections.abc import Sequence

from ..findings import STRAGGLER, Finding, figure

_WINDOW, _SLOW_STEPS = 20, 18
_FACTOR, _LEAST_SECONDS = 1.5, 0.002
_MOST_FINDINGS = 8


class StragglerRule:
    """In 18 of 20 steps of a timer, one rank takes over 1.5 times as long as the typical other, and 2 ms longer."""

    def __init__(self, tag: str) -> None:
        self.findings: list[Finding] = []
        self._tag = tag
        self._steps: deque[tuple[int, float, dict[int, float]]] = deque(
            maxlen=_WINDOW
        )  # With the typical and slow times.

    def add(self, step: int, times: Sequence[tuple[float, int]]) -> None:
        """`times` are seconds, each with its rank."""
        if len(times) < 2:
            return
        while self._steps and self._steps[-1][0] >= step:
            self._steps.pop()
        typical = statistics.median(sorted(seconds for seconds, _ in times)[:-1])
        slow = {rank: seconds for seconds, rank in times if seconds > max(_FACTOR * typical, typical + _LEAST_SECONDS)}
        self._steps.append((step, typical, slow))
        for rank in sorted(slow.keys() - {found.rank for found in self.findings}, key=slow.__getitem__, reverse=True):
            hits = [(step, typical, slow[rank]) for step, typical, slow in self._steps if rank in slow]
            if len(hits) >= _SLOW_STEPS and len(self.findings) < _MOST_FINDINGS:
                steps, others, own = zip(*hits, strict=True)
                text = f"takes {_duration(own)} where the others take {_duration(others)}"
                text += f", in {len(hits)} of {len(self._steps)} steps"
                self.findings.append(Finding(steps[0], STRAGGLER, self._tag, text, rank=rank))


def _duration(seconds: Sequence[float]) -> str:
    typical = statistics.median(seconds)
    return f"{figure(typical * 1000)} ms" if typical < 1 else f"{figure(typical)} s"
