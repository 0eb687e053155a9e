"""Vanishing: a layer's activation or gradient has fallen far below its own past and below its neighbours."""

from collections.abc import Iterator, Sequence

from .. import thresholds as limits
from ..family import Family, Track
from ..findings import VANISHING, times
from ..tags import ACTIVATIONS, GRADIENTS
from .base import Rule, Run
from .outliers import Outlier, Outliers, is_an_output, spans_of

_RECORDS = 2


class Collapses(Rule):
    """For two records, it is a hundredth of the least of its last 64, and a tenth of what its neighbours have been.

    It may have taken up to 32 records for that. Of a gradient's fall, what all gradients share does not count.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._outliers = Outliers(run, VANISHING)

    def on_layers(self, family: Family, tracks: Sequence[Track]) -> None:
        if family.name not in (ACTIVATIONS, GRADIENTS):
            return
        found: list[Outlier] = []
        if any(map(_may_have_fallen, tracks)):
            live = [track for track in family.tracks.values() if track.step == family.step and track.is_live]
            if 2 * len(live) > sum(track.is_live for track in family.tracks.values()):  # Else more of the step is due.
                found += self._collapsed(family, live)
        self._outliers.add(family, tracks, found)

    def _collapsed(self, family: Family, live: Sequence[Track]) -> Iterator[Outlier]:
        shared: dict[int, float] = {}  # By the step from which the fall is measured.
        for track in filter(_may_have_fallen, live):
            past = track.past
            for since in spans_of(track, _RECORDS):
                if since not in shared:
                    shared[since] = _least_fall(live, since) if family.name == GRADIENTS else 1.0
                fall = _fall_of(track, since) / shared[since] / past.margin(since)
                sudden = since == past.steps[-_RECORDS]
                if fall <= limits.SUSPICIOUS or self._is_excused(family, track, sudden):
                    continue
                is_low = past.latest < family.typical(since) / shared[since] / limits.SUSPICIOUS
                factor = past.usual(since) / past.latest
                text = f"1/{times(factor)} of its usual size"
                yield Outlier(track, past.steps[-_RECORDS], text, factor, sudden, fall > limits.COLLAPSE and is_low)
                break

    def _is_excused(self, family: Family, track: Track, sudden: bool) -> bool:
        if track.pauses.began_at_zero and not sudden:  # It swings widely while it finds its size.
            return True
        if family.name == GRADIENTS:  # An expert may get few tokens.
            return family.is_noise(track) or track.tensor.is_expert
        return is_an_output(self.run, family, track)


def _may_have_fallen(track: Track) -> bool:
    return track.is_live and track.past.latest * limits.SUSPICIOUS < track.past.values[0]


def _fall_of(track: Track, since: int) -> float:
    return min(track.past.before(since)) / max(track.past.values[-_RECORDS:])


def _least_fall(live: Sequence[Track], since: int) -> float:
    """Convergence and an easy batch take all gradients down at once. Only the rest is a layer's doing."""
    falls = [_fall_of(track, since) for track in live if track.past.steps[0] < since]
    return max(min(falls), 1.0)
