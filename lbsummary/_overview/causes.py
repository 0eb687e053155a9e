"""Reduces findings to one line for each cause: a fault spreads to other layers, and shows under several rules."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from . import thresholds as limits
from .findings import (
    DEAD,
    EXPLODING,
    NONFINITE,
    RESET,
    SPIKE,
    STALE_GRADIENTS,
    STRAGGLER,
    STUCK,
    VANISHING,
    Finding,
)
from .order import Order, Position
from .tags import ACTIVATIONS, ATTENTION, FORWARD, GRADIENTS, WEIGHTS

_MOST_CAUSES = 3  # Of one kind at one time.
_EFFECTS_OF_MISTAKES = {STALE_GRADIENTS: (EXPLODING, SPIKE), RESET: (SPIKE,), STUCK: (STUCK,)}


class _Time(NamedTuple):
    """The sort key of a finding."""

    step: int
    is_shown_later: bool
    position: Position


@dataclasses.dataclass
class _Outbreak:
    """Findings of one kind that follow one another."""

    last_step: int
    lines: list[int] = dataclasses.field(default_factory=list)  # The places of its causes.


class Causes:
    """Tells origins from effects by the order of computing."""

    def __init__(self, order: Order, strides: Mapping[tuple[str, str], int]) -> None:
        """`strides` are the steps between two records, by prefix and family."""
        self._order, self._strides = order, strides

    def lines(self, found: Iterable[Finding]) -> list[Finding]:
        """The earliest first."""
        lines = self._of_each_kind(sorted(found, key=self._time))
        for place in reversed(range(len(lines))):
            effect = lines[place]
            number = next((n for n, line in enumerate(lines) if n != place and _explains(line, effect)), None)
            if number is None:
                continue
            if lines[number].rank is None and lines[number].step == effect.step:
                lines[number] = dataclasses.replace(lines[number], rank=effect.rank)
            del lines[place]
        return sorted(lines, key=lambda line: (line.step, not self._is_the_point(line, lines)))

    def _time(self, finding: Finding) -> _Time:
        # A weight that jumps shows in its layer's output at once, and that is what is named.
        is_shown_later = finding.tensor.family == WEIGHTS and finding.kind == EXPLODING and finding.sudden
        return _Time(finding.step, is_shown_later, self._order.position(finding.tensor))

    def _of_each_kind(self, found: list[Finding]) -> list[Finding]:
        """Findings of one kind that follow one another have one cause, unless they are apart."""
        lines: list[Finding] = []
        outbreaks: dict[str, _Outbreak] = {}
        places: dict[tuple[str, str], int] = {}  # Of the lines, by kind and tag.
        for finding in found:
            if _stands_alone(finding):
                lines.append(finding)
                continue
            outbreak = outbreaks.get(finding.kind)
            if outbreak is None or finding.step - outbreak.last_step > self._reach(finding):
                outbreak = outbreaks[finding.kind] = _Outbreak(finding.step)
            outbreak.last_step = finding.step
            causes, known = outbreak.lines, places.get((finding.kind, finding.tag))
            if known is not None and (causes or finding.kind != NONFINITE):  # It is no news.
                if not causes:
                    causes.append(known)
                lines[causes[-1]] = _with_effect(lines[causes[-1]], finding, others=0)
            elif not causes or (len(causes) < _MOST_CAUSES and _is_apart(finding, [lines[n] for n in causes])):
                places[finding.kind, finding.tag] = len(lines)
                causes.append(len(lines))
                lines.append(finding)
            else:
                lines[causes[-1]] = _with_effect(lines[causes[-1]], finding, others=1 + finding.others)
        return lines

    def _reach(self, finding: Finding) -> int:
        """The steps within which it is put down to an earlier finding of its kind."""
        stride = self._strides.get((finding.tensor.prefix, finding.tensor.family))
        if stride is None:
            return limits.SPREAD_RECORDS * max([1, *self._strides.values()])
        return (limits.SPREAD_RECORDS if finding.sudden else limits.AFTERMATH_STEPS) * stride

    def _is_the_point(self, line: Finding, lines: list[Finding]) -> bool:
        """Whether it comes first among the lines of its step.

        A ReLU dies of a large negative input. That input is an explosion too, but the death is what matters.
        """
        if line.is_exact:
            return not any(other.step == line.step and other.kind == NONFINITE for other in lines)
        if line.kind != DEAD or (depth := self._order.layer_place(line.tensor)) is None:
            return False
        first = next(other for other in lines if other.step == line.step)
        if first.kind != EXPLODING or (cause := self._order.layer_place(first.tensor)) is None:
            return False
        return 0 <= depth - cause <= limits.SPREAD_RECORDS


def _stands_alone(finding: Finding) -> bool:
    """Some rules give one finding for each cause. And a number that may be a placeholder must hide no other."""
    is_placeholder = finding.is_provisional and not finding.tensor.is_of_a_layer
    return finding.kind in (SPIKE, STRAGGLER) or finding.is_exact or is_placeholder


def _with_effect(cause: Finding, effect: Finding, others: int) -> Finding:
    """The vital signs of the same step may know the rank. After the all-reduce, a gradient's holder says nothing."""
    rank = cause.rank
    if rank is None and cause.kind == NONFINITE and cause.step == effect.step:
        rank = effect.rank if cause.tensor.family == effect.tensor.family or _is_a_sign(cause) else None
    is_provisional = cause.is_provisional and effect.is_provisional
    return dataclasses.replace(cause, rank=rank, others=cause.others + others, is_provisional=is_provisional)


def _is_a_sign(finding: Finding) -> bool:
    return finding.is_of_a_model and not finding.tensor.is_of_a_layer


def _is_apart(finding: Finding, causes: list[Finding]) -> bool:
    """Whether it needs a cause of its own: it is in another model, or is a second death behind living layers.

    An activation is no effect of gradients either. Where trouble builds up slowly, they only show it sooner.
    """
    tensor = finding.tensor
    if finding.kind == NONFINITE or _is_a_sign(finding):
        return False
    if any(cause.tag.endswith(tensor._replace(prefix="").tag) for cause in causes):
        return False
    if finding.kind == DEAD and tensor.family == ACTIVATIONS:
        return finding.sudden
    earlier = {one.tensor.family for one in causes if one.tensor.prefix == tensor.prefix and not _is_a_sign(one)}
    if tensor.family == ATTENTION:  # Its remedy is another one, so it is worth a line also where it follows.
        return ATTENTION not in earlier
    return earlier <= {GRADIENTS} if tensor.family in FORWARD else not earlier


def _explains(cause: Finding, effect: Finding) -> bool:
    """Whether a line is only an effect of one that another rule has found."""
    delay = effect.step - cause.step
    if effect.kind == NONFINITE:  # One that may be harmless by itself is no news after one that is not.
        return effect.is_provisional and cause.kind == NONFINITE and not cause.is_provisional and delay >= 0
    if effect.is_exact or effect.kind == STRAGGLER or (cause.is_provisional and cause.kind != SPIKE):
        return False
    if cause.tensor.is_of_a_layer and effect.tensor.is_of_a_layer and cause.tensor.prefix != effect.tensor.prefix:
        return False
    if cause.is_exact:
        is_in_time = cause.kind == STUCK or 0 <= delay <= limits.AFTERMATH_STEPS
        return effect.kind in _EFFECTS_OF_MISTAKES.get(cause.kind, ()) and effect.rank is None and is_in_time
    if cause.kind in (STRAGGLER, STUCK):
        return False
    if effect.kind == SPIKE:
        return _explains_a_spike(cause, effect, delay)
    if cause.kind == SPIKE:
        return _is_effect_of_a_spike(cause, effect, delay)
    if cause.kind == NONFINITE:
        return delay > 0 and not cause.has_inf and (cause.is_of_a_model or not effect.is_of_a_model)
    if effect.tensor.family == GRADIENTS:  # Gradients go wrong where the weights or the forward pass do.
        may_show_sooner = effect.kind == cause.kind == EXPLODING and not cause.sudden
        earliest = -limits.AFTERMATH_STEPS if may_show_sooner else 0
        return cause.tensor.family in FORWARD and earliest <= delay <= limits.AFTERMATH_STEPS
    is_soon_after = 0 <= delay <= limits.AFTERMATH_STEPS
    return effect.kind in (VANISHING, STUCK) and cause.kind in (EXPLODING, DEAD) and is_soon_after


def _explains_a_spike(cause: Finding, spike: Finding, delay: int) -> bool:
    if cause.kind == SPIKE:  # One step, seen in several losses.
        return 0 <= delay <= limits.SPREAD_RECORDS and cause.tag != spike.tag and not spike.is_of_a_model
    if delay == 0:
        return cause.kind != EXPLODING or _is_more_than_a_spike(cause, spike)
    return 0 < delay <= limits.AFTERMATH_STEPS and spike.rank is None and cause.kind in (EXPLODING, NONFINITE)


def _is_effect_of_a_spike(spike: Finding, effect: Finding, delay: int) -> bool:
    if delay == 0:
        return effect.kind == EXPLODING and not _is_more_than_a_spike(effect, spike)
    if not 0 < delay <= limits.AFTERMATH_STEPS:
        return False
    is_its_harm = spike.rank is not None and effect.kind == EXPLODING and effect.others > 1
    return effect.tensor.family == GRADIENTS or is_its_harm


def _is_more_than_a_spike(explosion: Finding, spike: Finding) -> bool:
    is_in_the_backward_pass = explosion.tensor.is_of_a_layer and explosion.tensor.family not in FORWARD
    is_one_number = explosion.tag == spike.tag and not explosion.tensor.is_of_a_layer
    return explosion.lasts or (spike.rank is None and not is_in_the_backward_pass and not is_one_number)
