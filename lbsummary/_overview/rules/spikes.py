"""The rules for the vital signs of every step: a spike, a NaN or Inf, and steady growth."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._records.vitals import INF, NAN
from ..findings import EXPLODING, MOST_FINDINGS, NONFINITE, SPIKE, Finding, figure
from ..harm import does_harm
from ..tags import ACTIVATION_GRADIENTS, ACTIVATIONS, BATCH, GRADIENT_NORM, GRADIENTS, LOSS, Tensor
from .jumps import NEAR_THE_LOSS, OF_THE_LAST_WEIGHT, RECENT, STEADY_STEPS, WINDOW, Jump, Past, Vector, threshold_of

AROUND = 16  # The steps on either side of a spike that its card shows.
_AFTERMATH = 12  # Steps without a spike, after which the next one is news.
_HABIT = 3  # So many spikes within the window become a part of what is usual.
_MOST_CARDS = 4
_WITNESSES, _DOUBLED = 3, 0.3


class Signs(NamedTuple):
    """The vital signs of one step, without any loss scale."""

    step: int
    names: tuple[str, ...]  # In the order of computing.
    values: Vector  # A column for each, with the ranks' greatest values in falling order, as in `Leaders`.
    ranks: NDArray[np.int64]  # -1 for a sign of the whole job.
    parameters: tuple[str, ...] = ()
    norms: Vector = np.empty(0)  # Of their gradients.
    is_scaled: bool = False


@dataclass
class Spike:
    """A finding, with what its card shows."""

    finding: Finding
    sign: str
    ranks: list[tuple[int, float]]  # The sign's value on the ranks that are known.
    usual: float
    steps: list[Signs] = field(default_factory=list)  # Those around it, as far as they have come.

    @property
    def is_complete(self) -> bool:
        return sum(signs.step > self.finding.step for signs in self.steps) >= AROUND


class VitalsRules:
    """The vital signs of one model, or one loss, step by step. Its memory does not grow with the steps."""

    def __init__(self, prefix: str, loss_tag: str = "") -> None:
        self.findings: list[Finding] = []
        self.spikes: deque[Spike] = deque(maxlen=_MOST_CARDS)
        self.growth: Finding | None = None  # It only stands in until a full record names the layer.
        self._spike_counts: deque[int] = deque(maxlen=_HABIT)
        self._prefix, self._loss_tag = prefix, loss_tag or prefix + LOSS
        self._pasts: dict[str, Past] = {}
        self._latest: deque[Signs] = deque(maxlen=2 * AROUND)
        self._last_spike: tuple[int, int | None] | None = None  # The count of steps then, and its rank.
        self._count = self._bad_steps = 0
        self._pending: Finding | None = None  # Bad gradients, which a scaler may be skipping.

    def add(self, signs: Signs) -> None:
        """Steps that go back replace the findings from there on. The past still tells what is usual."""
        if self._latest and signs.step <= self._latest[-1].step:
            self._rewind(signs.step)
        self._count += 1
        for spike in self.spikes:
            spike.steps += [] if spike.is_complete else [signs]
        is_bad = self._check_finite(signs)
        is_new_spike = self._check_spike(signs, is_bad)
        if is_new_spike and self._last_spike is not None and self._last_spike[1] is None:
            self._spike_counts.append(self._count)
        is_habit = len(self._spike_counts) == _HABIT and self._count - self._spike_counts[0] < WINDOW
        if not (is_bad or (is_new_spike and not is_habit)):  # A spike must not hide the next one.
            self._learn(signs)
        self._latest.append(signs)

    def _learn(self, signs: Signs) -> None:
        for name, column in zip(signs.names, signs.values[:2].T.tolist(), strict=True):
            if -INF < column[0] < INF:
                past = self._pasts.get(name) or self._pasts.setdefault(name, Past())
                if self.growth is None and name.startswith(ACTIVATIONS + "/") and (base := past.grown_from(column[0])):
                    tag, tensor = self._named(name, None)
                    text = f"grew from {figure(base)} to {figure(column[0])} in {STEADY_STEPS} steps"
                    self.growth = Finding(signs.step, EXPLODING, tag, text, tensor, sudden=False)
                past.learn(column[0], column[-1])
                if self.growth is None and name == LOSS and past.has_climbed():
                    text = f"the loss climbed from {figure(past.early)} to {figure(column[0])}"
                    self.growth = Finding(signs.step, EXPLODING, self._loss_tag, text, None, sudden=False)

    def _rewind(self, step: int) -> None:
        self.findings = [found for found in self.findings if found.step < step]
        self.spikes = deque((spike for spike in self.spikes if spike.finding.step < step), _MOST_CARDS)
        for steps in (self._latest, *(spike.steps for spike in self.spikes)):
            while steps and steps[-1].step >= step:
                steps.pop()
        self._last_spike, self._pending = None, None
        self.growth = self.growth if self.growth and self.growth.step < step else None
        self._spike_counts.clear()
        self._bad_steps = int(any(found.kind == NONFINITE for found in self.findings)) and self._bad_steps

    def _check_finite(self, signs: Signs) -> bool:
        """The first sign that is NaN or Inf is the origin. Returns whether one has done harm.

        An output's Inf may be a mask, and counts only if it is new and something later is bad too. Bad gradients do
        not count while a scaler skips their steps, and its overflow does not if they are finite again.
        """
        top, before = signs.values[0], self._latest[-1] if self._latest else None
        bad = [] if top.max() < INF else [int(column) for column in np.flatnonzero(top >= INF)]
        masks = (
            {name for name, value in zip(before.names, before.values[0], strict=True) if value == INF}
            if bad and before
            else ()
        )
        outputs = [column for column in bad if signs.names[column].startswith(ACTIVATIONS + "/")]
        is_hurt = any(signs.names[column] == LOSS or not signs.is_scaled for column in bad if column not in outputs)
        bad = [c for c in bad if c not in outputs or top[c] == NAN or (is_hurt and signs.names[c] not in masks)]
        if not bad:
            if signs.is_scaled and self._pending and self._pending.has_inf and self._pending in self.findings:
                self.findings.remove(self._pending)
            if GRADIENT_NORM in signs.names or self._pending is None:
                self._bad_steps, self._pending = 0, None
            return False
        self._bad_steps += 1
        first = bad[0]
        is_backward = first not in outputs and signs.names[first] != LOSS
        if self._bad_steps == 1 or (
            self._pending is not None and self._pending not in self.findings and not is_backward
        ):
            # After a scaler's skipped steps, a bad output has a cause of its own.
            is_alone = signs.ranks[0, first] >= 0 and len(signs.values) > 1 and signs.values[1, first] < INF
            tensor = self._origin_among_gradients(signs, ~np.isfinite(signs.norms)) if is_backward else None
            tag, tensor = self._named(signs.names[first], tensor)
            rank, has_inf = int(signs.ranks[0, first]) if is_alone else None, bool(INF in top[bad])
            text = "NaN or Inf, made in it or just before" if first in outputs else "NaN or Inf"
            found = Finding(signs.step, NONFINITE, tag, text, tensor, rank, has_inf=has_inf)
            self._pending = found if is_backward else None
            if not is_backward:
                self._keep(found)
        is_new = self._pending is not None and self._pending not in self.findings
        if self._pending is not None and is_new and does_harm(signs.is_scaled, self._bad_steps):
            self._keep(self._pending)
        return not (is_backward and signs.is_scaled)

    def _check_spike(self, signs: Signs, is_bad: bool) -> bool:
        """One cause is one finding: what follows a spike closely is its aftermath, unless it is one rank's again."""
        jumps = [] if is_bad else self._jumps(signs)
        if not (spikes := [jump for jump in jumps if jump.is_spike]):
            return False
        first = next(jump for jump in jumps if jump.is_unusual)
        is_shared = first.is_shared or any(jump.is_shared for jump in spikes if signs.names[jump.column] == LOSS)
        local = [jump for jump in (spikes or jumps) if signs.ranks[0, jump.column] >= 0] or jumps
        suspects = {jump.rank for jump in (first, *local) if jump.rank is not None}
        rank = suspects.pop() if len(suspects) == 1 and not is_shared else None
        last, self._last_spike = self._last_spike, (self._count, rank)
        if last is not None and self._count - last[0] <= (_AFTERMATH if rank is None else 1 if rank == last[1] else 0):
            return False
        self._note_spike(signs, first, {signs.names[jump.column]: jump for jump in spikes}, rank)
        return True

    def _jumps(self, signs: Signs) -> list[Jump]:
        # The mean over a smaller batch than usual scatters more.
        allowance, found = 0.0, []
        if BATCH in signs.names and (past := self._pasts.get(BATCH)) is not None:
            smallness = signs.values[0, signs.names.index(BATCH)] / np.median(list(past.firsts)[-RECENT:])
            allowance = math.log10(max(smallness, 1.0)) / 2
        known = [name for name in signs.names if name in self._pasts]
        special = dict.fromkeys([name for name in known if name.startswith(ACTIVATION_GRADIENTS)][:2], NEAR_THE_LOSS)
        special |= dict.fromkeys([name for name in known if name.startswith(GRADIENTS)][:1], OF_THE_LAST_WEIGHT)
        for column, (name, value) in enumerate(zip(signs.names, signs.values[0].tolist(), strict=True)):
            if name != BATCH and value < INF and (past := self._pasts.get(name)) is not None:
                rank, values = int(signs.ranks[0, column]), signs.values[:, column]
                threshold = special.get(name) or threshold_of(name)
                found.append(past.jump(column, values, rank, threshold, allowance))
        jumps = [jump for jump in found if jump is not None]
        return [
            jump._replace(is_spike=True, is_unusual=True) if _is_borne_out(jump, jumps, signs) else jump
            for jump in jumps
        ]

    def _note_spike(self, signs: Signs, first: Jump, spikes: dict[str, Jump], rank: int | None) -> None:
        name, origin = signs.names[first.column], None
        shown = first if first.is_spike else spikes.get(LOSS) or next(iter(spikes.values()))
        if name != LOSS and not name.startswith(ACTIVATIONS + "/"):
            rises = self._rises_of_gradients(signs)
            origin = self._origin_among_gradients(signs, rises > max(0.5, np.nanmax(rises, initial=0) / 2))
            shown = spikes.get(GRADIENT_NORM) or shown
        sign, value = signs.names[shown.column], float(signs.values[0, shown.column])
        what = (
            "a later output" if sign.startswith(ACTIVATIONS + "/") and shown is not first else threshold_of(sign).what
        )
        text = f"{what} jumped from {figure(shown.usual)} to {figure(value)}"
        if rank is not None and shown.rank is not None:
            text += f", while no other rank's passed {figure(signs.values[1, shown.column])}"
        tag, tensor = self._named(name, origin)
        self._keep(found := Finding(signs.step, SPIKE, tag, text, tensor, rank))
        # For the ranks side by side, a sign of the whole job gives way to the rank's own that jumped most.
        own = [jump for jump in (first, *spikes.values()) if signs.ranks[0, jump.column] >= 0]
        side = shown if shown in own or not own else max(own, key=lambda jump: jump.decades)
        ranks = zip(signs.ranks[:, side.column].tolist(), signs.values[:, side.column].tolist(), strict=True)
        known = sorted((rank, value) for rank, value in ranks if value > -math.inf)
        steps = [*list(self._latest)[-AROUND:], signs]
        if found in self.findings:
            self.spikes.append(Spike(found, signs.names[side.column], known, side.usual, steps))

    def _rises_of_gradients(self, signs: Signs) -> Vector:
        """For each parameter, in decades over its greatest norm in the steps before."""
        before = norms_by_step(list(self._latest), signs.parameters)
        with np.errstate(all="ignore"):
            rises: Vector = np.log10(
                signs.norms / np.fmax.reduce(np.where(before < np.inf, before, np.nan), 1, initial=0)
            )
        return np.where(np.isfinite(rises), rises, np.nan)

    def _origin_among_gradients(self, signs: Signs, is_hit: NDArray[np.bool_]) -> Tensor | None:
        """The backward pass carries a fault to all earlier layers. So it began at the last one that it has hit.

        If that is the model's last layer, it came from the loss.
        """
        if not is_hit.any():
            return None
        tensor = Tensor(self._prefix, GRADIENTS, signs.parameters[np.flatnonzero(is_hit)[-1]])
        is_last = tensor.layer == tensor._replace(name=signs.parameters[-1]).layer
        return None if is_last and is_hit.mean() > 0.5 else tensor

    def _named(self, sign: str, origin: Tensor | None) -> tuple[str, Tensor | None]:
        if sign.startswith(ACTIVATIONS + "/"):
            origin = Tensor(self._prefix, ACTIVATIONS, sign.partition("/")[2])
        if origin is not None:
            return origin.tag, origin
        return self._loss_tag if sign == LOSS else self._prefix + GRADIENT_NORM, None

    def _keep(self, finding: Finding) -> None:
        if sum(found.kind == finding.kind for found in self.findings) < MOST_FINDINGS:
            self.findings.append(finding)


def _is_borne_out(loss: Jump, jumps: list[Jump], signs: Signs) -> bool:
    """Whether a loss that has jumped too little to be a spike by itself has moved the gradients as never before.

    For one rank's loss, that takes three of its gradients' signs. For that of all, the gradient norm must double.
    """
    if not loss.is_suspect:
        return False
    later = [jump for jump in jumps if jump.is_steepest and jump.column > loss.column]
    if loss.rank is None:
        return any(signs.names[jump.column] == GRADIENT_NORM and jump.decades > _DOUBLED for jump in later)
    return sum(signs.ranks[0, jump.column] in (loss.rank, -1) for jump in later) >= _WITNESSES


def norms_by_step(steps: list[Signs], parameters: tuple[str, ...]) -> Vector:
    """A row for each parameter and a column for each step, with NaN where it had no gradient."""
    norms = np.full((len(parameters), len(steps)), np.nan)
    for column, signs in enumerate(steps):
        known = dict(zip(signs.parameters, np.where(np.isnan(signs.norms), np.inf, signs.norms).tolist(), strict=True))
        norms[:, column] = [known.get(name, math.nan) for name in parameters]
    return norms
