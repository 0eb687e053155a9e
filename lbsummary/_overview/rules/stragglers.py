"""The rule for a rank that is steadily slower than the others."""

import itertools
import re
import statistics
from collections import deque
from collections.abc import Sequence

from ..findings import STRAGGLER, Finding, figure

_WINDOW, _SLOW_STEPS = 20, 18
_FACTOR, _LEAST_SECONDS = 1.5, 0.002
_SHORT_WINDOW, _GREAT_FACTOR = 10, 5.0
_MOST_FINDINGS = 8
_WAITING = re.compile("wait|barrier|sync|comm|halo|exchange|send|recv|allreduce|all_reduce|gather|bcast", re.IGNORECASE)


class StragglerRule:
    """In 18 of 20 steps of a timer, one rank takes over 1.5 times as long as the typical other, and 2 ms longer.

    If it takes 5 times as long, 10 steps in a row will do.
    """

    def __init__(self, tag: str) -> None:
        self.findings: dict[int, tuple[Finding, float]] = {}  # By rank, with how many times as long it takes.
        self.is_of_a_pair = False
        self._tag = tag
        self._steps = deque[tuple[int, float, dict[int, float]]](maxlen=_WINDOW)  # With the typical and slow times.

    def add(self, step: int, times: Sequence[tuple[float, int]]) -> None:
        """`times` are seconds, each with its rank."""
        if len(times) < 2:
            return
        while self._steps and self._steps[-1][0] >= step:
            self._steps.pop()
        self.is_of_a_pair = len(times) == 2
        typical = statistics.median_high(sorted(seconds for seconds, _ in times)[:-1])
        slow = {rank: seconds for seconds, rank in times if seconds > max(_FACTOR * typical, typical + _LEAST_SECONDS)}
        self._steps.append((step, typical, slow))
        for rank in sorted(slow.keys() - self.findings.keys(), key=slow.__getitem__, reverse=True):
            if len(self.findings) < _MOST_FINDINGS:
                self._check(rank)

    def _check(self, rank: int) -> None:
        hits = [(step, typical, slow[rank]) for step, typical, slow in self._steps if rank in slow]
        latest = itertools.islice(reversed(self._steps), _SHORT_WINDOW)
        far_slower = sum(slow.get(rank, 0.0) > _GREAT_FACTOR * typical for _, typical, slow in latest)
        if len(hits) >= _SLOW_STEPS or far_slower == _SHORT_WINDOW:
            is_slow = "".join("x" if rank in slow else " " for _, _, slow in self._steps)
            first = is_slow.index("xxx")  # A stray slow step before is not where it began.
            _, others, own = map(statistics.median, zip(*hits, strict=True))
            text = f"takes {_duration(own)} where the others take {_duration(others)}"
            text += f", in {is_slow[first:].count('x')} of {len(is_slow) - first} steps"
            found = Finding(self._steps[first][0], STRAGGLER, self._tag, text, rank=rank)
            self.findings[rank] = found, own / (others or _LEAST_SECONDS)


def one_for_each_cause(rules: Sequence[StragglerRule]) -> list[Finding]:
    """A slow rank shows in each timer around the slow part. That in which it stands out most is named.

    Of two ranks, the one that waits for the other seems slow too. The cause is taken to be the one that shows first,
    unless its tag speaks of waiting. The `rules` are in the order of their timers.
    """
    found = [item for rule in rules for item in rule.findings.values()]
    if found and all(rule.is_of_a_pair for rule in rules):
        first = min((finding for finding, _ in found), key=lambda one: (bool(_WAITING.search(one.tag)), one.step))
        found = [item for item in found if item[0].rank == first.rank or abs(item[0].step - first.step) > _WINDOW]
    return list({finding.rank: finding for finding, _ in sorted(found, key=lambda item: item[1])}.values())


def _duration(seconds: float) -> str:
    return f"{figure(seconds * 1000)} ms" if seconds < 1 else f"{figure(seconds)} s"
