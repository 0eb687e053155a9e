"""Nonfinite: something holds NaN or Inf."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..._records.vitals import INF, NAN
from .. import thresholds as limits
from ..findings import NONFINITE, Finding
from ..observations import NUMBER
from ..signs import SignHistory, is_output
from ..tags import (
    ACTIVATION_GRADIENTS,
    ATTENTION,
    GRADIENT_NORM,
    GRADIENTS,
    LOSS,
    TOTAL_NORM,
    UPDATES,
    Meaning,
    is_of_episodes,
    meaning_of,
)
from .base import Rule, Run, Seen

_TEXT = "NaN or Inf"
# A weight of zero has no finite ratio of update. The other two show in the activations or the gradients.
_PASSED_OVER = (UPDATES, ATTENTION, ACTIVATION_GRADIENTS)


def does_harm(is_scaled: bool, bad_steps: int) -> bool:
    """A gradient scaler overflows as a matter of course, and skips those steps. `bad_steps` have come in a row."""
    return not is_scaled or bad_steps >= limits.SKIPPED_STEPS


@dataclass(eq=False)
class _Spell:
    """Tags that went bad together."""

    finding: Finding
    bad_tags: int  # Those that still are.
    is_overflow: bool  # Whether it may be a scaler's.
    is_listed: bool = True
    records: int = 1


class NonFiniteRecords(Rule):
    """A point holds NaN or Inf, on any rank. An activation's -inf is taken for a mask.

    Three things are taken back once they are finite: gradients that overflow, as a scaler skips their steps; a number
    other than a loss that had no value at first; and a mean over episodes, of which none had ended.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._spells: dict[str, _Spell] = {}  # By each tag that is bad now.
        self._last_bad: dict[str, int] = {}  # The step, for each tag that was.
        self._have_had_episodes: set[str] = set()

    def on_points(self, step: int, points: Sequence[Seen]) -> None:
        new: list[Seen] = []
        going_on: set[_Spell] = set()
        for point in points:
            tag = point.observation.tag
            if not is_bad(point):
                if tag in self._spells:
                    self._recover(tag)
                elif point.is_first and is_of_episodes(tag):
                    self._have_had_episodes.add(tag)
            elif (spell := self._spells.get(tag)) is not None and step > spell.finding.step:
                going_on.add(spell)
                self._last_bad[tag] = step
            elif self._is_news(point, step):
                new.append(point)
        for spell in going_on:
            self._go_on(spell)
        if new:
            self._begin_spells(step, new)

    def _is_news(self, point: Seen, step: int) -> bool:
        tag = point.observation.tag
        is_idle = tag in self._have_had_episodes and _is_a_plain_number(point)
        if point.tensor.family in _PASSED_OVER or is_idle or self.ledger.is_expected(NONFINITE, point.tensor):
            return False
        if (spell := self._spells.pop(tag, None)) is not None:  # Its step is written again, or is another epoch's.
            spell.bad_tags -= 1
            return spell.finding not in self.ledger or step < spell.finding.step
        last = self._last_bad.get(tag)
        self._last_bad[tag] = step
        return last is None or not 0 < step - last <= limits.AFTERMATH_STEPS

    def _begin_spells(self, step: int, points: list[Seen]) -> None:
        groups: dict[tuple[str, str], list[Seen]] = {}
        for point in points:
            tensor = point.tensor
            is_alone = _may_be_a_placeholder(point) or (_is_a_gradient(point) and not tensor.is_of_a_layer)
            groups.setdefault((tensor.prefix, tensor.name if is_alone else tensor.family), []).append(point)
        for group in groups.values():
            origin = min(group, key=lambda point: self.run.order.position(point.tensor))
            has_inf = any(point.level.level == math.inf for point in group)
            is_scaled = any(origin.observation.tag.startswith(prefix) for prefix in self.run.scaled)
            # A norm over all gradients does not tell an overflow's Inf from a NaN.
            is_overflow = _is_a_gradient(origin) and (has_inf or is_scaled or not origin.tensor.is_of_a_layer)
            finding = Finding(
                step,
                NONFINITE,
                origin.tensor,
                _TEXT,
                origin.level.rank,
                others=len(group) - 1,
                has_inf=has_inf,
                is_provisional=is_overflow or _may_be_a_placeholder(origin),
            )
            spell = _Spell(finding, len(group), is_overflow, is_listed=not (is_overflow and is_scaled))
            if spell.is_listed:
                self.ledger.add(finding)
            self._spells |= {point.observation.tag: spell for point in group}

    def _go_on(self, spell: _Spell) -> None:
        spell.records += 1
        if spell.is_overflow and spell.finding.is_provisional and does_harm(True, spell.records):
            spell.finding = self.ledger.amend(spell.finding, is_provisional=False)
            if not spell.is_listed:
                self.ledger.add(spell.finding)

    def _recover(self, tag: str) -> None:
        spell = self._spells.pop(tag)
        spell.bad_tags -= 1
        if is_of_episodes(tag):
            self._have_had_episodes.add(tag)
        if spell.finding.is_provisional:
            self._last_bad.pop(tag, None)
            if not spell.bad_tags:
                self.ledger.withdraw(spell.finding)


@dataclass
class _BadSteps:
    """Those in a row of one model."""

    count: int = 0
    gradients: Finding | None = None  # For bad gradients, which a scaler may be skipping.


class NonFiniteSigns(Rule):
    """The first vital sign that is NaN or Inf is the origin.

    An output's Inf may be a mask, and counts only if it is new and something later is bad too. Bad gradients do not
    count while a scaler skips their steps, and its overflow does not if they are finite again.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._bad_steps: dict[SignHistory, _BadSteps] = {}

    def on_signs(self, history: SignHistory) -> None:
        signs, columns = history.now, history.bad_columns
        if history.has_gone_back:
            self._bad_steps.pop(history, None)
        if not columns:
            self._recover(history)
            return
        bad = self._bad_steps.setdefault(history, _BadSteps())
        bad.count += 1
        name = signs.names[columns[0]]
        is_backward = not is_output(name) and name != LOSS
        # After a scaler's skipped steps, a bad output has a cause of its own.
        follows_skipped_steps = bad.gradients is not None and bad.gradients not in self.ledger and not is_backward
        if bad.count == 1 or follows_skipped_steps:
            finding = self._finding(history, columns, is_backward)
            bad.gradients = finding if is_backward else None
            if not is_backward:
                self.ledger.add(finding)
        has_just_done_harm = does_harm(signs.is_scaled, bad.count) and (
            bad.count == 1 or not does_harm(signs.is_scaled, bad.count - 1)
        )
        if bad.gradients is not None and has_just_done_harm:
            self.ledger.add(bad.gradients)

    def _recover(self, history: SignHistory) -> None:
        if (bad := self._bad_steps.get(history)) is None:
            return
        if history.now.is_scaled and bad.gradients is not None and bad.gradients.has_inf:
            self.ledger.withdraw(bad.gradients)
        if GRADIENT_NORM in history.now.names or bad.gradients is None:  # Else no gradient has been seen to be finite.
            del self._bad_steps[history]

    def _finding(self, history: SignHistory, columns: Sequence[int], is_backward: bool) -> Finding:
        signs, first = history.now, columns[0]
        name = signs.names[first]
        origin = history.origin_among_gradients(~np.isfinite(signs.norms)) if is_backward else None
        is_alone = signs.ranks[0, first] >= 0 and len(signs.values) > 1 and signs.values[1, first] < INF
        return Finding(
            signs.step,
            NONFINITE,
            origin or history.subject_of(name),
            f"{_TEXT}, made in it or just before" if is_output(name) else _TEXT,
            int(signs.ranks[0, first]) if is_alone else None,
            has_inf=any(signs.values[0, column] != NAN for column in columns),
        )


def is_bad(point: Seen) -> bool:
    level = point.level.level
    return level is not None and not level < math.inf


def _is_a_gradient(point: Seen) -> bool:
    tag = point.observation.tag
    return point.tensor.family == GRADIENTS or meaning_of(tag) is Meaning.GRADIENT_NORM or tag.endswith(TOTAL_NORM)


def _is_a_plain_number(point: Seen) -> bool:
    is_loss = meaning_of(point.observation.tag) is Meaning.LOSS
    return NUMBER in point.observation.statistics and not point.tensor.is_of_a_layer and not is_loss


def _may_be_a_placeholder(point: Seen) -> bool:
    return point.is_first and _is_a_plain_number(point)
