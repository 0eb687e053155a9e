"""Stuck: weights get gradients, and do not change. A rank that can see why reports that by itself."""

from collections.abc import Iterator, Sequence

from .. import thresholds as limits
from ..family import Family, Track
from ..findings import STUCK, Finding
from ..tags import GRADIENTS, WEIGHTS
from .base import Rule, Run

_SOME = "Check that an optimizer holds it, and that its type can take so small a step"
_ALL = "Check the learning rate, and that the update reaches these weights"


class Standstills(Rule):
    """For 16 steps and 3 records, a weight has had gradients and has not changed.

    Either other weights have changed in each of those records, or none has for over a tenth of the run. Gradients do
    not count if they are rounding noise, or have fallen to a hundredth.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._changed: set[str] = set()  # Prefixes.
        self._changing_since: dict[str, int] = {}  # By prefix: the first of the records in each of which one changed.
        self._last_change: dict[str, int] = {}  # The latest of those.

    def on_layers(self, family: Family, tracks: Sequence[Track]) -> None:
        prefix = family.prefix
        self._changed.add(prefix)
        if family.name == WEIGHTS and any(map(_has_changed, tracks)):
            if self._last_change.get(prefix) not in (family.records, family.records - 1):
                self._changing_since[prefix] = family.records
            self._last_change[prefix] = family.records

    def conclude(self) -> None:
        while self._changed:
            prefix = self._changed.pop()
            weights, gradients = (self.run.families.get((prefix, name)) for name in (WEIGHTS, GRADIENTS))
            if weights is not None and gradients is not None:
                self.ledger.set_state(STUCK, prefix, self._findings(weights, gradients))

    def _findings(self, weights: Family, gradients: Family) -> Iterator[Finding]:
        prefix, tracks = weights.prefix, weights.tracks.values()
        others_change = self._changing_since.get(prefix, weights.records) < weights.records
        others_change = others_change and self._last_change[prefix] == weights.records
        known = [track for track in tracks if track.now.fingerprint is not None]
        still_since = max((track.unchanged_since for track in known), default=weights.step)
        none_changes = still_since < weights.previous_step and is_long_still(still_since, weights.step)
        if not (others_change or none_changes):
            return
        for track in known:
            gradient = gradients.tracks.get(track.tensor.name)
            if gradient is None or track.unchanged_since >= track.previous_step or not _matters(gradient, gradients):
                continue
            since = max(track.unchanged_since if others_change else still_since, gradient.present_since)
            if since < gradient.previous_step and gradient.step - since >= limits.STUCK_STEPS:
                seen, advice = ("has not", _SOME) if others_change else ("no weight has", _ALL)
                text = f"gets gradients, but {seen} changed in {track.step - since:,} steps. {advice}"
                yield Finding(since, STUCK, track.tensor, text, sudden=False)


def is_long_still(since: int, step: int) -> bool:
    """Whether training has stood still for longer than a schedule's last steps would."""
    return step - since >= max(limits.STUCK_STEPS, limits.LAST_STEPS * step)


def _has_changed(track: Track) -> bool:
    return track.now.fingerprint is not None and track.unchanged_since == track.step and track.past.count > 1


def _matters(gradient: Track, gradients: Family) -> bool:
    if gradient.step != gradients.step or not gradient.is_live:
        return False
    past = gradient.past
    is_noise = past.greatest < limits.SUSPICIOUS * limits.ROUNDING_NOISE * gradients.typical(gradients.step)
    return not is_noise and past.latest > past.greatest / limits.COLLAPSE
