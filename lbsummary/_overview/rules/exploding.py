"""Exploding: a layer's tensor, or a vital sign, has grown far beyond its own past and beyond its neighbours."""

import statistics
from collections.abc import Iterator, Sequence

from .. import thresholds as limits
from ..family import Family, Track
from ..findings import EXPLODING, SPIKE, Finding, figure, times
from ..signs import SignHistory
from ..tags import ACTIVATIONS, ATTENTION, GRADIENTS, LOSS, WEIGHTS
from .base import Rule, Run
from .outliers import Outlier, Outliers, growth_text, is_an_output, spans_of


class Explosions(Rule):
    """The methods below state the ways to explode."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._outliers = Outliers(run, EXPLODING)
        self._growths: dict[SignHistory, Finding] = {}

    def on_layers(self, family: Family, tracks: Sequence[Track]) -> None:
        live = [track for track in tracks if track.is_live and track.past.count > 1]
        found: list[Outlier] = []
        if family.name in (ACTIVATIONS, GRADIENTS):
            found += self._jumped(family, live)
        if family.name == ACTIVATIONS:
            found += self._outgrew_training(family, live)
        elif family.name == ATTENTION:
            found += self._saturates_attention(live)
        elif family.name == WEIGHTS:
            found += self._outgrew_other_weights(live)
        self._outliers.add(family, tracks, found)

    def on_signs(self, history: SignHistory) -> None:
        known = self._growths.get(history)
        if known is not None and known.step >= history.now.step:
            del self._growths[history]
        if history not in self._growths and (found := self._grew_steadily(history) or self._climbed(history)):
            self._growths[history] = found

    def conclude(self) -> None:
        """Growth in the vital signs only stands in until a full record or a spike says more."""
        growths = list(self._growths.values())
        if growths and any(one.kind in (EXPLODING, SPIKE) and one not in growths for one in self.ledger):
            growths = [one for one in growths if not one.is_of_a_model]
        self.ledger.set_state(EXPLODING, "", growths)

    def _jumped(self, family: Family, live: Sequence[Track]) -> Iterator[Outlier]:
        """It is 20 times as large as in any of its last 64 records, and 3 times as large as its neighbours have been.

        It may have taken up to 32 records for that.
        """
        risen = [track for track in live if track.past.latest > limits.STANDS_OUT * track.past.values[0]]
        all_rise = len(risen) > 0.75 * len(live)
        for track in risen:
            past = track.past
            for since in spans_of(track, 1):
                rise = past.latest / max(past.before(since)) / past.margin(since)
                if rise <= limits.SUSPICIOUS:
                    continue
                sudden = since == track.step
                # What began at zero, or leaves a plateau slowly or with the rest, may grow as large as any other.
                is_alone = sudden and not (all_rise or track.pauses.began_at_zero)
                neighbours = family.typical(since) if is_alone else family.top(since)
                is_certain = rise > limits.EXPLOSION and past.latest > limits.STANDS_OUT * neighbours
                is_certain &= sudden or not is_an_output(self.run, family, track)
                factor = past.latest / past.usual(since)
                yield Outlier(track, track.step, f"{times(factor)} times its usual size", factor, sudden, is_certain)
                break

    def _outgrew_training(self, family: Family, live: Sequence[Track]) -> Iterator[Outlier]:
        """An activation has grown 10 times as fast as the steps, to 5 times the size at which the model began.

        The two factors multiply to over 500. This needs only one earlier record.
        """
        firsts = sorted(track.past.first.value for track in family.tracks.values() if track.past.count)
        ceiling = max(firsts[3 * len(firsts) // 4], 1.0) if firsts else 1.0
        for track in live:
            past = track.past
            height = past.latest / max(past.first.value, ceiling)
            if height <= 1 or track.pauses.began_at_zero:
                continue
            growth, base = past.growth(floor=ceiling / limits.SUSPICIOUS)
            if growth > limits.SUSPICIOUS:
                is_certain = height > limits.BEYOND_OTHERS and height * growth > limits.GROWTH_AND_HEIGHT
                is_certain = is_certain and not is_an_output(self.run, family, track)
                yield Outlier(track, track.step, growth_text(base, past.latest), height * growth, False, is_certain)

    def _saturates_attention(self, live: Sequence[Track]) -> Iterator[Outlier]:
        """The greatest logit is over 30, and has grown 10 times as fast as the steps.

        Its growth counts from 1, as a softmax hardly tells smaller logits apart.
        """
        for track in live:
            if track.past.latest > limits.LARGE_LOGIT:
                growth, base = track.past.growth(floor=1.0)
                if growth > limits.SUSPICIOUS:
                    yield Outlier(track, track.step, growth_text(base, track.past.latest), growth, sudden=False)

    def _outgrew_other_weights(self, live: Sequence[Track]) -> Iterator[Outlier]:
        """A weight is 20 times its first size, and has grown 5 times as much as the typical weight.

        One that began at or near zero, such as a bias, a gate or a policy's head, counts from the largest first size.
        """
        if not any(track.past.latest > limits.EXPLOSION * track.past.first.value for track in live):
            return
        ordinary = [track.past for track in live if not track.pauses.began_at_zero] or [one.past for one in live]
        firsts = [past.first.value for past in ordinary]
        usual_first = statistics.median_high(firsts)
        usual_growth = statistics.median_high(past.latest / past.first.value for past in ordinary)
        for track in live:
            past = track.past
            is_seed = track.pauses.began_at_zero or past.first.value < usual_first / limits.STANDS_OUT
            growth = past.latest / (max(firsts) if is_seed else past.first.value)
            if growth > max(limits.EXPLOSION, limits.BEYOND_OTHERS * usual_growth):
                sudden = past.latest > limits.SUSPICIOUS * past.values[-2]
                yield Outlier(track, track.step, growth_text(past.first, past.latest), growth, sudden)

    def _grew_steadily(self, history: SignHistory) -> Finding | None:
        """In 64 steps, an output has grown 20 times as much as the square of the steps, to above 1."""
        signs = history.now
        for name, value in history.finite_outputs:
            past = history.pasts.get(name)
            if past is None or past.count < 1.5 * limits.STEADY_STEPS or value < max(past.greatest, 1.0):
                continue
            earlier = max(past.values[: -limits.STEADY_STEPS])
            if 0 < earlier * limits.EXPLOSION * (past.count / (past.count - limits.STEADY_STEPS)) ** 2 < value:
                text = f"grew from {figure(earlier)} to {figure(value)} in {limits.STEADY_STEPS} steps"
                return Finding(signs.step, EXPLODING, history.subject_of(name), text, sudden=False)
        return None

    def _climbed(self, history: SignHistory) -> Finding | None:
        """A loss has gone smoothly to 4 times its first values. Losses that rise in healthy runs are restless."""
        past, start = history.pasts.get(LOSS), history.starts.get(LOSS)
        if past is None or start is None or not start.is_calm or history.has_a_moving_target:
            return None
        if min(past.values[-limits.RECENT_RECORDS :]) > limits.CLIMB * start.usual and past.is_calm:
            text = f"the loss climbed from {figure(start.usual)} to {figure(past.latest)}"
            return Finding(history.now.step, EXPLODING, history.subject_of(LOSS), text, sudden=False)
        return None
