"""Takes a run's levels step by step, and reduces all that the rules find to a few lines for each cause."""

import dataclasses
from collections.abc import Iterable, Mapping

from .deaths import deaths
from .family import Family
from .findings import DEAD, EXPLODING, NONFINITE, Finding
from .tags import ACTIVATIONS, FAMILIES, GRADIENTS, Tensor

_SUDDEN_SPREAD, _SLOW_SPREAD = 3, 100  # Records within which a finding is put down to an earlier one of its kind.
_MOST_CAUSES = 3  # Of one kind at one time.
_NEARBY = 3  # Activations.
MOST_SKIPPED = 20  # By then a scaler that began at 65,536 is scaling down, so the overflow is not its doing.
_MOST_REMEMBERED = 1000


class Analysis:
    """Its memory grows with the number of tensors, and not with that of steps."""

    def __init__(self) -> None:
        self.families: dict[str, dict[str, Family]] = {}  # By prefix and name.
        self.has_scaler = False  # Whether gradients are known to overflow as a matter of course.
        self._skipped_steps: set[int] = set()

    def add(self, prefix: str, family_name: str, step: int, levels: Mapping[str, float | None]) -> None:
        """`levels` are by name, in the order of recording. A tensor's level replaces those from its step on."""
        families = self.families.setdefault(prefix, {})
        if (family := families.get(family_name)) is None:
            family = families[family_name] = Family(prefix, family_name, self._position)
        family.add(step, levels)
        if family.findings and family_name == GRADIENTS and not family.bad_records:
            # Gradients that are finite again never reached the weights: a gradient scaler has skipped their step.
            for found in [found for found in family.findings if found.step < step and self._is_overflow(found)]:
                family.withdraw(found)
                if len(self._skipped_steps) < _MOST_REMEMBERED:
                    self._skipped_steps.add(found.step)

    def forget_sizes(self, tensor: Tensor) -> None:
        """Its levels will be on another scale from now on."""
        self._family(tensor).tracks[tensor.name].records = 0

    def findings(self, nonfinite: Iterable[tuple[str, int]] = ()) -> list[Finding]:
        """The earliest first, and the likely origin before its effects. `nonfinite` are other tags and steps."""
        found = [Finding(step, NONFINITE, tag) for tag, step in nonfinite if step not in self._skipped_steps]
        for families in self.families.values():
            found += deaths(families)
            found += [finding for family in families.values() for finding in family.findings]
        if self.has_scaler and not any(self._is_harmful(finding) for finding in found if finding.kind == NONFINITE):
            found = [finding for finding in found if finding.kind != NONFINITE]
        lines = self._causes(sorted(found, key=self._time))
        return sorted(lines, key=lambda line: (line.step, not self._is_the_point(line, lines)))

    def _is_overflow(self, finding: Finding) -> bool:
        return finding.kind == NONFINITE and (finding.has_inf or self.has_scaler)

    def _is_harmful(self, finding: Finding) -> bool:
        tensor = finding.tensor
        return tensor is None or tensor.family != GRADIENTS or self._family(tensor).bad_records >= MOST_SKIPPED

    def _family(self, tensor: Tensor) -> Family:
        return self.families[tensor.prefix][tensor.family]

    def _depth(self, tensor: Tensor) -> int | None:
        """The place of its layer in the forward pass."""
        activations = self.families[tensor.prefix].get(ACTIVATIONS)
        return None if activations is None else activations.order.places.get(tensor.layer)

    def _position(self, tensor: Tensor) -> tuple[int, ...]:
        """Sorts a family's tensors in the order in which they are computed."""
        family = self._family(tensor)
        place = family.order.places[tensor.name]
        if tensor.family != GRADIENTS:
            return (place,)
        # Parameters are listed as they were declared. One whose layer has no activation goes with the one before it.
        names = list(family.order.places) if self._depth(tensor) is None else [tensor.name]
        depths = (self._depth(tensor._replace(name=name)) for name in reversed(names[: place + 1]))
        if ACTIVATIONS not in self.families[tensor.prefix]:
            return (0, -place)
        return (-next((depth for depth in depths if depth is not None), -1), -place)

    def _time(self, finding: Finding) -> tuple[int, ...]:
        if (tensor := finding.tensor) is None:
            return (finding.step, len(FAMILIES))
        stage = list(self.families).index(tensor.prefix) * (-1 if tensor.family == GRADIENTS else 1)
        return (finding.step, FAMILIES.index(tensor.family), stage, *self._position(tensor))

    def _causes(self, found: list[Finding]) -> list[Finding]:
        lines: list[Finding] = []
        spreading: dict[str, tuple[int, list[int]]] = {}  # By kind: the step of the last finding, and the lines.
        numbers: dict[tuple[str, str], int] = {}
        for finding in found:
            last_step, causes = spreading.get(finding.kind, (0, []))
            if finding.step - last_step > self._reach(finding):
                causes = []
            name = finding.tag if finding.tensor is None else finding.tensor._replace(prefix="").tag
            if (finding.kind, finding.tag) in numbers:  # It has happened there before.
                causes = causes or [numbers[finding.kind, finding.tag]]
            elif not causes or (len(causes) < _MOST_CAUSES and _is_apart(finding, name, [lines[n] for n in causes])):
                numbers[finding.kind, finding.tag] = len(lines)
                causes = [*causes, len(lines)]
                lines.append(finding)
            else:
                cause = lines[causes[-1]]
                lines[causes[-1]] = dataclasses.replace(cause, others=cause.others + 1 + finding.others)
            spreading[finding.kind] = finding.step, causes
        return lines

    def _reach(self, finding: Finding) -> int:
        """In steps."""
        if finding.tensor is None:
            strides = [family.stride for families in self.families.values() for family in families.values()]
            return _SUDDEN_SPREAD * max([1, *strides])
        return (_SUDDEN_SPREAD if finding.sudden else _SLOW_SPREAD) * self._family(finding.tensor).stride

    def _is_the_point(self, line: Finding, lines: list[Finding]) -> bool:
        """A ReLU dies of a large negative input. That input is an explosion too, but the death is what matters."""
        if line.kind != DEAD or line.tensor is None or (depth := self._depth(line.tensor)) is None:
            return False
        first = next(other for other in lines if other.step == line.step)
        if first.kind != EXPLODING or first.tensor is None or (cause := self._depth(first.tensor)) is None:
            return False
        return 0 <= depth - cause <= _NEARBY


def _is_apart(finding: Finding, name: str, causes: list[Finding]) -> bool:
    """Whether it needs a cause of its own: it is in another model, or is a second death behind living layers.

    An activation is no effect of gradients either. Where trouble builds up slowly, they only show it sooner.
    """
    tensor = finding.tensor
    if tensor is None or finding.kind == NONFINITE or any(cause.tag.endswith(name) for cause in causes):
        return False
    if finding.kind == DEAD and tensor.family == ACTIVATIONS:
        return finding.sudden
    earlier = {cause.tensor.family for cause in causes if cause.tensor and cause.tensor.prefix == tensor.prefix}
    return earlier <= ({GRADIENTS} if tensor.family == ACTIVATIONS else set())
