"""Takes a run step by step, applies the rules, and reduces all that they find to one line for each cause."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from .causes import Causes
from .family import Detail, Family
from .findings import EXPLODING, NONFINITE, SPIKE, Finding
from .harm import does_harm
from .rules import RECORD_RULES, STATE_RULES
from .rules.idle import revived_activations
from .rules.sizes import Outlier
from .rules.spikes import Signs, VitalsRules
from .rules.stragglers import StragglerRule, one_for_each_cause
from .tags import GRADIENTS, LOSS, TENSORS, Tensor

_CALM = 20  # Records after which a tensor can fall ill anew.
_MOST_REMEMBERED = 1000


class Analysis:
    """The state of all rules for one run. Its memory grows with the number of tensors, and not with that of steps."""

    def __init__(self) -> None:
        self.families: dict[str, dict[str, Family]] = {}  # By prefix and name.
        self.vitals: dict[str, VitalsRules] = {}  # By prefix.
        self.scaled: set[str] = set()  # The prefixes whose gradients are known to overflow as a matter of course.
        self._losses: dict[str, VitalsRules] = {}  # By tag.
        self._timers: dict[str, StragglerRule] = {}
        self._causes = Causes(self.families)
        self._skipped_steps: set[int] = set()

    def add(
        self,
        prefix: str,
        family_name: str,
        step: int,
        levels: Mapping[str, float | None],
        details: Mapping[str, Detail] | None = None,
    ) -> None:
        """`levels` are by name, in the order of recording. A tensor's level replaces those from its step on."""
        families = self.families.setdefault(prefix, {})
        family = families.get(family_name) or families.setdefault(family_name, Family(prefix, family_name))
        frame, outliers = family.read(step, levels, details or {}), dict[str, list[Outlier]]()
        for kind, names, rule in RECORD_RULES:
            outliers.setdefault(kind, []).extend(rule(family, frame) if family_name in names else ())
        for kind, found in outliers.items():
            self._note(family, kind, step, found, frame.has_inf)
        for finding in revived_activations(family, frame):
            family.keep(finding)
        family.learn(frame, has_exploded=any(outlier.certain for outlier in outliers[EXPLODING]))
        if family_name == GRADIENTS and not family.bad_records:
            # Gradients that are finite again never reached the weights: a gradient scaler has skipped their step.
            for finding in [one for one in family.findings if one.step < step and self._is_overflow(one, prefix)]:
                family.withdraw(finding)
                if len(self._skipped_steps) < _MOST_REMEMBERED:
                    self._skipped_steps.add(finding.step)

    def add_vitals(self, prefix: str, signs: Signs) -> None:
        self.vitals.setdefault(prefix, VitalsRules(prefix)).add(signs)

    def add_loss(self, tag: str, step: int, leaders: Sequence[tuple[float, int]], holder: int | None = None) -> None:
        """A finite loss that the program records itself: the greatest ones with their ranks, or one with -1.

        `holder` is the rank whose terms stand out, where the ranks' own losses are not known.
        """
        rules = self._losses.get(tag) or self._losses.setdefault(tag, VitalsRules("", tag))
        values, ranks = zip(*leaders, strict=True)
        rules.add(Signs(step, (LOSS,), np.array(values, float)[:, None], np.array(ranks)[:, None]))
        if holder is not None and rules.findings and rules.findings[-1].step == step:
            rules.findings[-1] = dataclasses.replace(rules.findings[-1], rank=holder)

    def add_times(self, tag: str, step: int, times: Sequence[tuple[float, int]]) -> None:
        self._timers.setdefault(tag, StragglerRule(tag)).add(step, times)

    def forget_sizes(self, tensor: Tensor) -> None:
        """Its levels will be on another scale from now on."""
        self.families[tensor.prefix][tensor.family].tracks[tensor.name].records = 0

    def findings(self, nonfinite: Iterable[tuple[str, int, int | None]] = ()) -> list[Finding]:
        """The earliest first, and the likely origin before its effects. `nonfinite` are other tags, steps and ranks."""
        found = [
            Finding(step, NONFINITE, tag, "NaN or Inf", rank=rank)
            for tag, step, rank in nonfinite
            if step not in self._skipped_steps
        ]
        for families in self.families.values():
            found += [finding for rule in STATE_RULES for finding in rule(families)]
            found += [finding for family in families.values() for finding in family.findings]
        for rules in (*self.vitals.values(), *self._losses.values()):
            found += rules.findings
        if not any(finding.kind in (EXPLODING, SPIKE) for finding in found):
            found += [rules.growth for rules in self.vitals.values() if rules.growth is not None]
        found += one_for_each_cause(list(self._timers.values()))
        if not any(self._is_harmful(finding) for finding in found if finding.kind == NONFINITE):
            found = [finding for finding in found if finding.kind != NONFINITE]
        return self._causes.lines(found)

    def _note(self, family: Family, kind: str, step: int, outliers: Sequence[Outlier], has_inf: bool) -> None:
        """Keeps the origin of those that are newly ill. Other tensors than the layers' each stand for themselves."""
        ill = [outlier for outlier in outliers if outlier.certain]
        for place, found in enumerate(family.findings if outliers else ()):
            if found.kind == kind and any(outlier.track.tensor == found.tensor for outlier in outliers):
                follows = family.tracks[found.tensor.name].previous_step == found.step if found.tensor else False
                family.findings[place] = dataclasses.replace(found, lasts=found.lasts or follows)
        if not (new := [one for one in ill if one.track.falls_ill(kind, family.records, _CALM)]):
            return
        half = max(outlier.decades for outlier in new) / 2
        suspects = [
            one for one in outliers if not one.certain and one.decades > half and kind not in one.track.last_ill
        ]
        if family.name == TENSORS and kind == EXPLODING:
            new.sort(key=lambda outlier: -outlier.decades)
            origin = new[0]
        else:
            origin = min(new + suspects, key=lambda outlier: self._causes.position(outlier.track.tensor))
        tensor, others = origin.track.tensor, len({one.track for one in new} - {origin.track})
        step = min([step, *(outlier.step for outlier in ill if outlier.step is not None)])
        rank = origin.track.detail.rank if origin.step is None else None
        family.keep(Finding(step, kind, tensor.tag, origin.text, tensor, rank, others, origin.sudden, False, has_inf))

    def _is_overflow(self, finding: Finding, prefix: str) -> bool:
        return finding.kind == NONFINITE and (finding.has_inf or prefix in self.scaled)

    def _is_harmful(self, finding: Finding) -> bool:
        tensor = finding.tensor
        if tensor is None or tensor.family != GRADIENTS:
            return True
        family = self.families.get(tensor.prefix, {}).get(GRADIENTS)
        if family is None or finding not in family.findings:  # The vital signs have weighed it.
            return True
        return does_harm(tensor.prefix in self.scaled, family.bad_records)
