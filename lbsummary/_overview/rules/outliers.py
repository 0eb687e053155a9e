"""Turns the tensors that stand out in one record into one finding, which names their origin."""

from collections.abc import Sequence
from typing import NamedTuple

from .. import thresholds as limits
from ..family import Family, Track
from ..findings import Finding, figure
from ..past import Peak
from ..tags import ACTIVATIONS
from .base import Run


class Outlier(NamedTuple):
    """A tensor that a rule has noticed."""

    track: Track
    step: int  # The first that shows it.
    text: str
    factor: float
    sudden: bool  # Whether it happened between two records.
    is_certain: bool = True  # Otherwise it only counts as the origin of what is certain.


class Outliers:
    """Those of one kind. A tensor is news only if it has been calm for a while."""

    def __init__(self, run: Run, kind: str) -> None:
        self._run, self._kind = run, kind
        self._last_ill: dict[Track, tuple[int, int]] = {}  # The number of the record, and its step.
        self._latest: dict[Track, tuple[Finding, float]] = {}  # With the size then, until the next record.

    def add(self, family: Family, tracks: Sequence[Track], outliers: Sequence[Outlier]) -> None:
        ledger, order = self._run.ledger, self._run.order
        self._notice_what_lasts(tracks)
        outliers = [one for one in outliers if not ledger.is_expected(self._kind, one.track.tensor)]
        certain = [one for one in outliers if one.is_certain]
        new = [one for one in certain if self._is_calm(one.track, family)]
        if new:
            bar = max(one.factor for one in new) ** 0.5
            suspects = [one for one in outliers if one.factor > bar and self._is_calm(one.track, family)]
            origin = min(new + suspects, key=lambda one: order.position(one.track.tensor))
            track, step = origin.track, min(one.step for one in new)
            others = len({one.track for one in new} - {track})
            rank = track.now.rank if step == track.step else None
            finding = ledger.add(Finding(step, self._kind, track.tensor, origin.text, rank, others, origin.sudden))
            self._latest[track] = finding, track.past.latest
        for one in certain:
            self._last_ill[one.track] = family.records, family.step

    def _is_calm(self, track: Track, family: Family) -> bool:
        if track not in self._last_ill:
            return True
        record, step = self._last_ill[track]
        is_run_again = step >= family.step and track.previous_step >= track.step
        return is_run_again or family.records - record > limits.SLOW_RECORDS

    def _notice_what_lasts(self, tracks: Sequence[Track]) -> None:
        for track in [track for track in self._latest if track in tracks]:
            finding, size = self._latest.pop(track)
            if track.is_live and track.step > finding.step and track.past.latest > size / limits.SUSPICIOUS:
                self._run.ledger.amend(finding, lasts=True)


def spans_of(track: Track, latest: int) -> list[int]:
    """The steps at which a sudden change in the `latest` records, and a slow one, would have begun.

    Each has at least two records before it.
    """
    past = track.past
    lengths = [length for length in (latest, limits.SLOW_RECORDS) if len(past.steps) >= length + 2]
    return [past.steps[-length] for length in lengths]


def is_an_output(run: Run, family: Family, track: Track) -> bool:
    """The model's output goes towards its target, which may be zero or huge. So does each head's, as a critic's."""
    if family.name != ACTIVATIONS:
        return False
    names = list(run.order.places(family.prefix, ACTIVATIONS))
    place = names.index(track.tensor.name)
    if place == len(names) - 1:
        return True
    head, dot, rest = track.tensor.name.partition(".")
    return bool(dot) and rest.isdecimal() and not names[place + 1].startswith(head + dot)


def growth_text(start: Peak, size: float) -> str:
    return f"grew from {figure(start.value)} at step {start.step} to {figure(size)}"
