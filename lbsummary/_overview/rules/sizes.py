"""The rules that hold a tensor's size against its own past, and against its neighbours: the others of its family.

All sizes and thresholds are in decades.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ..family import Family, Frame, Track
from ..findings import figure, times
from ..tags import GRADIENTS

_EXPLOSION = 1.3
_COLLAPSE = 2.0
_SUSPICION = 1.0
_ABOVE_NEIGHBOURS = 0.5
_BELOW_NEIGHBOURS = 1.0
_LEAST_HEIGHT, _HEIGHT_AND_GROWTH = 0.7, 2.7
_BEYOND_OTHER_WEIGHTS = 0.7
_LARGE_LOGIT = 1.5
_EXPONENTIAL = 1.4
_KEEPS_ITS_PACE = 0.8
_LEAP, _SETTLED_RECORDS = 5.0, 8
_NEXT_TO_NOTHING = -6.0


class Outlier(NamedTuple):
    """A tensor that a rule has noticed."""

    track: Track
    text: str
    decades: float = 0.0
    sudden: bool = True  # Whether it happened between two records.
    certain: bool = True  # Otherwise it only counts as the origin of what is certain.
    step: int | None = None  # The first that shows it, if that is an earlier one.


def nonfinite(family: Family, frame: Frame) -> Iterator[Outlier]:
    """It holds a NaN or an Inf."""
    return (Outlier(track, "NaN or Inf", sudden=family.bad_records <= 1) for track in frame.bad)


def jumped(family: Family, frame: Frame) -> Iterator[Outlier]:
    """It is over 20 times its usual size, and over 3 times its neighbours'."""
    top, all_rise = max(frame.expected.values(), default=0.0), frame.shared - frame.falling > _ABOVE_NEIGHBOURS
    for track, size in frame.live:
        if track.has_a_past and (rise := size - frame.expected[track]) > _SUSPICION + track.margin:
            sudden = size - family.shared - track.size > _SUSPICION
            # What began at zero, or leaves a plateau slowly or with the rest, may grow as large as any other.
            neighbours = top if track.began_at_zero or all_rise or not sudden else family.typical
            certain = rise > _EXPLOSION + track.margin and size > neighbours + _ABOVE_NEIGHBOURS
            yield Outlier(track, f"{times(rise)} times its usual size", rise, sudden, certain)


def collapsed(family: Family, frame: Frame) -> Iterator[Outlier]:
    """For two records, it is under a hundredth of its usual size and a tenth of its neighbours'."""
    for track, size in frame.live:
        fall = min(track.peak, track.usual + frame.falling) - size
        if not (track.has_a_past and fall > _SUSPICION + track.margin):
            track.lows = 0
            continue
        if not track.lows:
            track.fell_suddenly = track.size + frame.falling - size > _SUSPICION
        if family.name == GRADIENTS:  # An expert may get few tokens.
            is_excused = family.is_noise(track) or track.is_expert
        else:
            is_excused = _is_the_output(family, track)
        is_excused |= track.began_at_zero and not track.fell_suddenly  # It swings widely while it finds its size.
        is_low = fall > _COLLAPSE + track.margin and size < family.typical - _BELOW_NEIGHBOURS and not is_excused
        track.lows = track.lows + 1 if is_low else 0
        text, certain = f"1/{times(fall)} of its usual size", track.lows >= 2
        step = track.previous_step if certain else None
        yield Outlier(track, text, 0.0 if is_excused else fall, track.fell_suddenly, certain, step)


def outgrew_training(family: Family, frame: Frame) -> Iterator[Outlier]:
    """An activation has grown far faster than in proportion to the steps, to far above where the model began.

    The two factors, of at least 10 and 5, multiply to over 500. This needs only one earlier record.
    """
    ceiling = max(_quantile([track.first_size for track in family.tracks.values() if track.records], 0.75), 0.0)
    for track, size in frame.live:
        if track.records and not track.began_at_zero and (height := size - max(track.first_size, ceiling)) > 0:
            step, base = track.base_record  # What began small may catch up at any pace.
            growth = size - max(base, ceiling - 1) - track.allowance_at(frame.step) + track.allowance_at(step)
            if growth > _SUSPICION:
                certain = height > _LEAST_HEIGHT and height + growth > _HEIGHT_AND_GROWTH
                certain &= not _is_the_output(family, track)
                yield Outlier(track, _growth(step, base, size), height + growth, False, certain)


def saturates_attention(family: Family, frame: Frame) -> Iterator[Outlier]:
    """The greatest logit is over 30, and has grown 10 times as fast as in proportion to the steps.

    Its growth counts from 1, as a softmax hardly tells smaller logits apart.
    """
    for track, size in frame.live:
        if track.records and size > _LARGE_LOGIT:
            step, base = track.base_record
            growth = size - max(base, 0.0) - track.allowance_at(frame.step) + track.allowance_at(step)
            if growth > _SUSPICION:
                yield Outlier(track, _growth(step, base, size), growth, sudden=False)


def outgrew_other_weights(family: Family, frame: Frame) -> Iterator[Outlier]:
    """A weight is over 20 times its first size, and has grown 5 times as much as the typical weight."""
    known = [(track, size) for track, size in frame.live if track.records]
    firsts = [track.first_size for track, _ in known]
    small, large = _quantile(firsts, 0.25), max(firsts, default=0.0)
    typical = _quantile([size - track.first_size for track, size in known if not track.began_at_zero], 0.5)
    for track, size in known:
        # One that began at or near zero, such as a bias or a gate, may grow as large as any other.
        is_seed = track.began_at_zero or track.first_size < small - _ABOVE_NEIGHBOURS
        growth = size - (large if is_seed else track.first_size)
        if growth > _EXPLOSION and growth > typical + _BEYOND_OTHER_WEIGHTS:
            sudden = size - track.size > _SUSPICION
            yield Outlier(track, _growth(track.first_step, track.first_size, size), growth, sudden)


def grows_exponentially(family: Family, frame: Frame) -> Iterator[Outlier]:
    """A tensor's greatest size so far has grown 25-fold, and as fast in the second half of that time as in the first.

    A field that fills up, or that follows a change of its source, slows down instead. The foot of a front that
    arrives is exponential too. So what began at next to nothing counts only above 1, or once it has had a slower time.
    """
    for track, size in frame.live:
        past = track.peaks[:-1]  # It takes two strides to tell a pace.
        if not past or size <= track.peaks[-1][1]:
            continue
        start, base = next((record for record in reversed(past) if record[1] < size - _EXPONENTIAL), (None, 0.0))
        if start is not None:
            between = [record for record in track.peaks if record[0] > start]
            step, middle = min(between, key=lambda record: abs(2 * record[0] - start - frame.step))
            early, late = (middle - base) / (step - start), (size - middle) / (frame.step - step)
            if middle - base > 0.2 and late > _KEEPS_ITS_PACE * early and (size > 0 or _has_arrived(track, early)):
                yield Outlier(track, _growth(start, base, size), size - base, sudden=False)


def _has_arrived(track: Track, pace: float) -> bool:
    if not (track.began_at_zero or track.first_size < _NEXT_TO_NOTHING):
        return True
    stretches = zip(track.peaks, track.peaks[4:], strict=False)
    return any(high - low < pace * (end - start) / 4 for (start, low), (end, high) in stretches)


def leapt(family: Family, frame: Frame) -> Iterator[Outlier]:
    """A tensor that had hardly grown for 8 records is 100,000 times as large as it has ever been, and above 1."""
    for track, size in frame.live:
        earlier = track.peaks[-_SETTLED_RECORDS][1] if len(track.peaks) >= _SETTLED_RECORDS else -math.inf
        if size > max(track.greatest + _LEAP, 0.0) and track.greatest - earlier < _ABOVE_NEIGHBOURS:
            text = f"jumped from at most {figure(10**track.greatest)} to {figure(10 ** min(size, 308))}"
            yield Outlier(track, text, size - track.greatest)


def _is_the_output(family: Family, track: Track) -> bool:
    """The model's output goes towards its target, which may be zero or huge."""
    return family.order.places[track.tensor.name] == len(family.tracks) - 1


def _growth(step: int, earlier: float, size: float) -> str:
    return f"grew from {figure(10**earlier)} at step {step} to {figure(10 ** min(size, 308))}"


def _quantile(sizes: list[float], share: float) -> float:
    return sorted(sizes)[math.floor(share * len(sizes))] if sizes else 0.0
