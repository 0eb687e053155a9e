"""The rules for layers that have died or stand still. They tell those from idle, unused and zero-initialised ones."""

import re
import statistics
from collections.abc import Iterator, Mapping

from ..family import Family, Frame, Track
from ..findings import DEAD, STUCK, Finding
from ..tags import ACTIVATIONS, GRADIENTS, WEIGHTS

_PATIENCE = 2  # Records in a row with all zeros.
_LONG_PATIENCE = 10  # For a flat loss; and times its longest pause, for a tensor that has paused before.
_STILLBORN = 3
_STUCK_STEPS = 16
_LAST_NUMBER = re.compile(r"(.*\D)\d+(\D*)")


def dead_activations(families: Mapping[str, Family]) -> Iterator[Finding]:
    """An output has been all zeros for two records. Zeros that follow zeros are not `sudden`, as they are no cause."""
    if (activations := families.get(ACTIVATIONS)) is None or not activations.idle:
        return
    names, places = list(activations.order.places), activations.order.places
    for track in activations.idle:
        place = places[track.tensor.name]
        before = activations.tracks[names[place - 1]] if place else None
        if _activation_is_dead(track, before, families):
            yield _death(track, sudden=before is None or not before.idle)


def revived_activations(family: Family, frame: Frame) -> Iterator[Finding]:
    """An output that comes back after ten records of zeros stays listed."""
    for track, _ in frame.live if family.name == ACTIVATIONS else ():
        if track.idle >= _LONG_PATIENCE and track.has_a_past and not (track.longest_idle or track.is_expert):
            yield _death(track, sudden=True)


def dead_gradients(families: Mapping[str, Family]) -> Iterator[Finding]:
    """A gradient has been all zeros for two records, though its layer runs."""
    activations, gradients = families.get(ACTIVATIONS), families.get(GRADIENTS)
    if gradients is None or not (silent := [track for track in gradients.idle if _has_stopped(track)]):
        return
    # When all gradients are zero, the loss is flat. A dead layer could do that too, but its activations would tell.
    if len(gradients.idle) == len(gradients.tracks):
        silent = [track for track in silent if activations is None and track.idle >= _LONG_PATIENCE]
    last_runs = {} if activations is None else _last_runs(activations)
    taking_turns = {_siblings(track) for track in gradients.tracks.values() if _is_on_and_off(track, gradients)}
    for track in silent:
        last_run = last_runs.get(track.tensor.layer, track.step)
        unused = track.is_expert or last_run < track.previous_step or last_run <= track.idle_since
        if not (unused or gradients.is_noise(track) or _siblings(track) in taking_turns):
            yield _death(track, sudden=True)


def stuck_weights(families: Mapping[str, Family]) -> Iterator[Finding]:
    """For 16 steps and 3 records, a weight has had gradients and has not changed, while others have.

    Gradients do not count if they are rounding noise, or have fallen to a hundredth.
    """
    weights, gradients = families.get(WEIGHTS), families.get(GRADIENTS)
    if weights is None or gradients is None or weights.changing_records < 2:
        return
    typical = statistics.median(track.greatest for track in gradients.tracks.values())
    for name, track in weights.tracks.items():
        if track.unchanged_since < track.previous_step and (gradient := gradients.tracks.get(name)) is not None:
            since = max(track.unchanged_since, gradient.present_since)
            gets_gradients = gradient.step == gradients.step and not gradient.idle and gradient.greatest > typical - 3
            gets_gradients &= gradient.size + gradients.shared > gradient.greatest - 2  # Else it has converged.
            if gets_gradients and since < gradient.previous_step and gradient.step - since >= _STUCK_STEPS:
                text = f"gets gradients, but has not changed in {track.step - since:,} steps"
                yield Finding(since, STUCK, track.tensor.tag, text, track.tensor, sudden=False)


def _is_on_and_off(track: Track, gradients: Family) -> bool:
    return not track.has_lived or (track.longest_idle > 0 and not gradients.is_noise(track))


def _siblings(track: Track) -> tuple[str, str]:
    """The same for `mlps.0.weight` and `mlps.1.weight`."""
    name = track.tensor.name
    return (match[1], match[2]) if (match := _LAST_NUMBER.fullmatch(name)) else (name, "")


def _death(track: Track, sudden: bool) -> Finding:
    return Finding(track.idle_since, DEAD, track.tensor.tag, "all zeros", track.tensor, sudden=sudden)


def _has_stopped(track: Track) -> bool:
    pause = track.longest_idle or (track.began_at_zero and not track.has_a_past)
    return track.has_lived and track.idle >= max(_PATIENCE, _LONG_PATIENCE * pause)


def _activation_is_dead(track: Track, before: Track | None, families: Mapping[str, Family]) -> bool:
    is_fed = before is not None and not before.idle and _parent(before) == _parent(track)
    if track.has_lived:
        return _has_stopped(track) and (is_fed or not track.is_expert)  # An expert without tokens may be given zeros.
    if before is None or before.idle or track.idle < _STILLBORN or not {WEIGHTS, GRADIENTS} <= families.keys():
        return False
    # It never gave anything but zeros. That is a fault if it has no weights to blame, and starves the layer before it.
    starved = any(idle.tensor.layer == before.tensor.layer for idle in families[GRADIENTS].idle)
    inside = f"{track.tensor.name}."
    return starved and not track.is_expert and not any(name.startswith(inside) for name in families[WEIGHTS].tracks)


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
