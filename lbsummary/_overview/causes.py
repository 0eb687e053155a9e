"""Reduces findings to one line for each cause: a fault spreads to other layers, and shows under several rules."""

import dataclasses
from collections.abc import Mapping

from .family import Family
from .findings import DEAD, EXPLODING, NONFINITE, SPIKE, STRAGGLER, STUCK, VANISHING, Finding
from .tags import ACTIVATIONS, ATTENTION, FAMILIES, FORWARD, GRADIENTS, LOSS, TENSORS, WEIGHTS, Tensor

_SUDDEN_SPREAD, _SLOW_SPREAD = 3, 100  # Records within which a finding is put down to an earlier one.
_AFTERMATH = 100  # Steps within which one is put down to an earlier one of another kind.
_NEXT_RECORD = 50  # Steps within which an explosion of many tensors is put down to one rank's spike.
_MOST_CAUSES = 3  # Of one kind at one time.
_NEARBY = 3  # Activations.


class Causes:
    """Knows the order of computing from the families, and uses it to tell origins from effects."""

    def __init__(self, families: Mapping[str, Mapping[str, Family]]) -> None:
        self._families = families

    def lines(self, found: list[Finding]) -> list[Finding]:
        """The earliest first."""
        lines = self._of_each_kind(sorted(found, key=self._time))
        for line in reversed(lines[:]):
            causes = (other for other in lines if other is not line and _explains(other, line))
            if (cause := next(causes, None)) is not None:
                rank = line.rank if cause.rank is None and cause.step == line.step else cause.rank
                lines = [
                    dataclasses.replace(one, rank=rank) if one is cause and rank != one.rank else one
                    for one in lines
                    if one is not line
                ]
        return sorted(lines, key=lambda line: (line.step, not self._is_the_point(line, lines)))

    def position(self, tensor: Tensor) -> tuple[int, ...]:
        """Sorts a family's tensors in the order in which they are computed."""
        families = self._families.get(tensor.prefix, {})
        places = families[tensor.family].order.places if tensor.family in families else {}
        if (place := places.get(tensor.name)) is None:  # Only the vital signs know it, and a record is more exact.
            return (len(places),)
        if tensor.family != GRADIENTS:
            return (place,)
        if ACTIVATIONS not in families:
            return (0, -place)
        # Parameters are listed as they were declared. One whose layer has no activation goes with the one before it.
        names = list(places)[: place + 1] if self._depth(tensor) is None else [tensor.name]
        depths = (self._depth(tensor._replace(name=name)) for name in reversed(names))
        return (-next((depth for depth in depths if depth is not None), -1), -place)

    def _depth(self, tensor: Tensor) -> int | None:
        """The place of its layer in the forward pass."""
        activations = self._families.get(tensor.prefix, {}).get(ACTIVATIONS)
        return None if activations is None else activations.order.places.get(tensor.layer)

    def _time(self, finding: Finding) -> tuple[float, ...]:
        if (tensor := finding.tensor) is None:
            return (finding.step, FAMILIES.index(ACTIVATIONS) + 0.5 if finding.tag.endswith(LOSS) else len(FAMILIES))
        prefixes = [*self._families, tensor.prefix]
        stage = prefixes.index(tensor.prefix) * (-1 if tensor.family == GRADIENTS else 1)
        # A weight that jumps shows in its layer's output at once, and that is what is named.
        is_shown_later = tensor.family == WEIGHTS and finding.kind == EXPLODING and finding.sudden
        return (
            finding.step,
            len(FAMILIES) if is_shown_later else FAMILIES.index(tensor.family),
            stage,
            *self.position(tensor),
        )

    def _of_each_kind(self, found: list[Finding]) -> list[Finding]:
        """Findings of one kind that follow one another have one cause, unless they are apart."""
        lines: list[Finding] = []
        spreading: dict[str, tuple[int, list[int]]] = {}  # By kind: the step of the last finding, and the lines.
        numbers: dict[tuple[str, str], int] = {}
        for finding in found:
            if finding.kind in (SPIKE, STRAGGLER):  # Their rules give one finding for each cause.
                lines.append(finding)
                continue
            last_step, causes = spreading.get(finding.kind, (0, []))
            if finding.step - last_step > self._reach(finding):
                causes = []
            if (finding.kind, finding.tag) in numbers and (causes or finding.kind != NONFINITE):  # It is no news.
                causes = causes or [numbers[finding.kind, finding.tag]]
                lines[causes[-1]] = _with_effect(lines[causes[-1]], finding, counts=False)
            elif not causes or (len(causes) < _MOST_CAUSES and _is_apart(finding, [lines[n] for n in causes])):
                numbers[finding.kind, finding.tag] = len(lines)
                causes = [*causes, len(lines)]
                lines.append(finding)
            else:
                lines[causes[-1]] = _with_effect(lines[causes[-1]], finding, counts=True)
            spreading[finding.kind] = finding.step, causes
        return lines

    def _reach(self, finding: Finding) -> int:
        """In steps."""
        strides = [family.stride for families in self._families.values() for family in families.values()]
        if (
            finding.tensor is None
            or (family := self._families.get(finding.tensor.prefix, {}).get(finding.tensor.family)) is None
        ):
            return _SUDDEN_SPREAD * max([1, *strides])
        return (_SUDDEN_SPREAD if finding.sudden else _SLOW_SPREAD) * family.stride

    def _is_the_point(self, line: Finding, lines: list[Finding]) -> bool:
        """A ReLU dies of a large negative input. That input is an explosion too, but the death is what matters."""
        if line.kind != DEAD or line.tensor is None or (depth := self._depth(line.tensor)) is None:
            return False
        first = next(other for other in lines if other.step == line.step)
        if first.kind != EXPLODING or first.tensor is None or (cause := self._depth(first.tensor)) is None:
            return False
        return 0 <= depth - cause <= _NEARBY


def _family(finding: Finding) -> str | None:
    return None if finding.tensor is None else finding.tensor.family


def _with_effect(cause: Finding, effect: Finding, counts: bool) -> Finding:
    """The vital signs of the same step may know the rank. After the all-reduce, a gradient's holder says nothing."""
    is_same_time = cause.step == effect.step and _family(cause) in (_family(effect), None)
    rank = effect.rank if cause.rank is None and is_same_time and cause.kind == NONFINITE else cause.rank
    return dataclasses.replace(cause, rank=rank, others=cause.others + counts * (1 + effect.others))


def _is_apart(finding: Finding, causes: list[Finding]) -> bool:
    """Whether it needs a cause of its own: it is in another model, or is a second death behind living layers.

    An activation is no effect of gradients either. Where trouble builds up slowly, they only show it sooner.
    """
    if (tensor := finding.tensor) is None or finding.kind == NONFINITE:
        return False
    if any(cause.tag.endswith(tensor._replace(prefix="").tag) for cause in causes):
        return False
    if finding.kind == DEAD and tensor.family == ACTIVATIONS:
        return finding.sudden
    earlier = {cause.tensor.family for cause in causes if cause.tensor and cause.tensor.prefix == tensor.prefix}
    if tensor.family == ATTENTION:  # Its remedy is another one, so it is worth a line also where it follows.
        return ATTENTION not in earlier
    return earlier <= ({GRADIENTS} if tensor.family in FORWARD else set())


def _explains(cause: Finding, effect: Finding) -> bool:
    """Whether a line is only an effect of one that another rule has found."""
    delay = effect.step - cause.step
    if STRAGGLER in (cause.kind, effect.kind) or effect.kind == NONFINITE or cause.kind == STUCK:
        return False
    if cause.tensor and effect.tensor and cause.tensor.prefix != effect.tensor.prefix:
        return False
    if effect.kind == SPIKE:
        if cause.kind == SPIKE:  # One step, seen in several losses.
            return 0 <= delay <= _SUDDEN_SPREAD and cause.tag != effect.tag and not effect.is_of_a_model
        if delay == 0:
            return cause.kind != EXPLODING or _is_more_than_a_spike(cause, effect)
        return 0 < delay <= _AFTERMATH and effect.rank is None and cause.kind in (EXPLODING, NONFINITE)
    if cause.kind == SPIKE:
        is_same_jump = delay == 0 and effect.kind == EXPLODING and not _is_more_than_a_spike(effect, cause)
        is_its_harm = (
            cause.rank is not None and effect.kind == EXPLODING and effect.others > 1 and delay <= _NEXT_RECORD
        )
        return is_same_jump or (0 < delay <= _AFTERMATH and (_family(effect) == GRADIENTS or is_its_harm))
    if cause.kind == NONFINITE:
        return delay > 0 and not cause.has_inf
    if _family(effect) == GRADIENTS:  # Gradients go wrong where the weights or the forward pass do.
        is_sooner = effect.kind == cause.kind == EXPLODING and not cause.sudden
        return _family(cause) in FORWARD and -_AFTERMATH * is_sooner <= delay <= _AFTERMATH
    return effect.kind in (VANISHING, STUCK) and cause.kind in (EXPLODING, DEAD) and 0 <= delay <= _AFTERMATH


def _is_more_than_a_spike(explosion: Finding, spike: Finding) -> bool:
    return explosion.lasts or (spike.rank is None and _family(explosion) in (*FORWARD, TENSORS))
