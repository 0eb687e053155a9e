"""Dead: an activation or a gradient is all zeros. That is told from idle, unused and zero-initialised layers."""

import re
from collections.abc import Iterator, Sequence

from .. import thresholds as limits
from ..family import Family, Track
from ..findings import DEAD, Finding
from ..tags import ACTIVATIONS, GRADIENTS, WEIGHTS
from .base import Rule, Run

_LAST_NUMBER = re.compile(r"(.*\D)\d+(\D*)")


class Deaths(Rule):
    """A tensor is listed for as long as it stays dead. An output that comes back after ten records stays listed."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._changed: set[str] = set()  # Prefixes.

    def on_layers(self, family: Family, tracks: Sequence[Track]) -> None:
        self._changed.add(family.prefix)
        if family.name == ACTIVATIONS:
            for track in tracks:
                if track.pauses.just_ended >= limits.LONG_DEAD_RECORDS and not track.tensor.is_expert:
                    self.ledger.add(_death(track, sudden=True))

    def conclude(self) -> None:
        while self._changed:
            prefix = self._changed.pop()
            self.ledger.set_state(DEAD, prefix, [*self._dead_activations(prefix), *self._dead_gradients(prefix)])

    def _dead_activations(self, prefix: str) -> Iterator[Finding]:
        """An output has been all zeros for two records. Zeros that follow zeros are no cause, so not `sudden`."""
        if (activations := self.run.families.get((prefix, ACTIVATIONS))) is None:
            return
        before = None
        for name in self.run.order.places(prefix, ACTIVATIONS):
            if (track := activations.tracks.get(name)) is None:
                continue
            if track.is_idle and self._is_dead(track, before):
                yield _death(track, sudden=before is None or not before.is_idle)
            before = track

    def _is_dead(self, track: Track, before: Track | None) -> bool:
        if before is None or before.is_idle:  # An expert without tokens may be given zeros.
            return _has_stopped(track) and not track.tensor.is_expert
        if track.past.count:
            return _has_stopped(track) and (_parent(before) == _parent(track) or not track.tensor.is_expert)
        return self._is_stillborn(track, before)

    def _is_stillborn(self, track: Track, before: Track) -> bool:
        """It never gave anything but zeros, has no weights to blame for that, and starves the layer before it."""
        weights, gradients = (self.run.families.get((track.tensor.prefix, name)) for name in (WEIGHTS, GRADIENTS))
        if weights is None or gradients is None or track.pauses.length <= limits.DEAD_RECORDS:
            return False
        starves = any(one.is_idle and one.tensor.layer == before.tensor.layer for one in gradients.tracks.values())
        has_weights = any(name.startswith(f"{track.tensor.name}.") for name in weights.tracks)
        return starves and not has_weights and not track.tensor.is_expert

    def _dead_gradients(self, prefix: str) -> Iterator[Finding]:
        """A gradient has been all zeros for two records, though its layer runs."""
        activations, gradients = (self.run.families.get((prefix, name)) for name in (ACTIVATIONS, GRADIENTS))
        if gradients is None or not (silent := [track for track in gradients.tracks.values() if _has_stopped(track)]):
            return
        # When all gradients are zero, the loss is flat. A dead layer could do that too, but its activations would tell.
        if all(track.is_idle for track in gradients.tracks.values()):
            silent = [one for one in silent if activations is None and one.pauses.length >= limits.LONG_DEAD_RECORDS]
        last_runs = {} if activations is None else _last_runs(activations)
        taking_turns = {_siblings(track) for track in gradients.tracks.values() if _is_on_and_off(track, gradients)}
        for track in silent:
            last_run = last_runs.get(track.tensor.layer, track.step)
            is_unused = track.tensor.is_expert or last_run < track.previous_step or last_run <= track.pauses.since
            if not (is_unused or gradients.is_noise(track) or _siblings(track) in taking_turns):
                yield _death(track, sudden=True)


def _death(track: Track, sudden: bool) -> Finding:
    return Finding(track.pauses.since, DEAD, track.tensor, "all zeros", sudden=sudden)


def _has_stopped(track: Track) -> bool:
    """One that has paused before, or has hardly begun, must be idle for longer."""
    pauses = track.pauses
    if not (pauses.length and track.past.count):
        return False
    if pauses.longest:
        return pauses.length >= limits.LONG_DEAD_RECORDS * pauses.longest
    has_hardly_begun = pauses.began_at_zero and track.past.count == 1
    return pauses.length >= (limits.LONG_DEAD_RECORDS if has_hardly_begun else limits.DEAD_RECORDS)


def _is_on_and_off(track: Track, gradients: Family) -> bool:
    return not track.past.count or (track.pauses.longest > 0 and not gradients.is_noise(track))


def _siblings(track: Track) -> tuple[str, str]:
    """The same for `mlps.0.weight` and `mlps.1.weight`."""
    name = track.tensor.name
    return (match[1], match[2]) if (match := _LAST_NUMBER.fullmatch(name)) else (name, "")


def _parent(track: Track) -> str:
    return track.tensor.name.rpartition(".")[0]


def _last_runs(activations: Family) -> dict[str, int]:
    """For each module, the last step at which anything in it had an output."""
    steps: dict[str, int] = {}
    for name, track in activations.tracks.items():
        while name:
            steps[name] = max(steps.get(name, track.step), track.step)
            name = name.rpartition(".")[0]
    return steps
