"""The rules for the vital signs of every step: a spike, a NaN or Inf, and steady growth."""

from __future__ import annotations

import itertools
import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..._records.vitals import INF, NAN
from ..findings import EXPLODING, MOST_FINDINGS, NONFINITE, SPIKE, Finding, figure
from ..tags import ACTIVATION_GRADIENTS, ACTIVATIONS, BATCH, GRADIENT_NORM, GRADIENTS, LOSS, Tensor

MOST_SKIPPED = 20  # By then a scaler that began at 65,536 is scaling down, so the overflow is not its doing.
AROUND = 16  # The steps on either side of a spike that its card shows.
_WINDOW, _RECENT, _LEAST_PAST = 200, 16, 8  # In steps.
_AFTERMATH = 12  # Steps without a spike, after which the next one is news.
_HABIT = 3  # So many spikes within the window become a part of what is usual.
_EARLY_LEAP = 30.0
_LOSS_OF_ALL = 0.26  # Where no rank stands out, the others cannot show what the loss would have been.
_STEADY_GROWTH, _STEADY_STEPS = 20.0, 64
_CALM = 0.05  # Decades of scatter.
_FADING = 10 ** (-1 / 5000)  # A sign's greatest value is forgotten by a decade in this many steps.
_MOST_CARDS = 4

Vector = NDArray[np.float64]


class _Threshold(NamedTuple):
    """How far one kind of sign must jump above its usual value."""

    least: float  # In decades.
    least_if_calm: float  # The same, for a sign that scatters as little as a loss does.
    scatters: float
    lead: float  # The factor by which a rank must lead the next one, to be named.
    what: str


_OF_LOSS = _Threshold(0.17, 0.17, 6.0, 1.4, "the loss")
_OF_NORM = _Threshold(1.2, 1.0, 4.5, 1.0, "the gradient norm")
# One rank's gradients in the first layers jump a hundredfold in healthy runs.
_THRESHOLDS = {
    ACTIVATIONS: _Threshold(0.7, 0.7, 8.0, 1.4, "its output"),
    ACTIVATION_GRADIENTS: _Threshold(2.7, 2.7, 7.0, 4.0, "the gradient of an output"),
    GRADIENTS: _Threshold(2.7, 2.7, 6.0, 4.0, "a weight's own gradient"),
}
_NEAR_THE_LOSS = _Threshold(2.7, 0.3, 7.0, 1.8, "")  # For the gradients of the last two outputs, which follow the loss.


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


class _Jump(NamedTuple):
    """How far a sign stands above its past."""

    column: int
    decades: float
    usual: float
    is_spike: bool
    is_unusual: bool  # Enough to say where a spike began, but not to make one.
    rank: int | None  # The one that stands out.
    is_shared: bool  # A second rank has jumped too.


class _Past:
    """The latest values of one sign on its two leading ranks, and the greatest of the run."""

    def __init__(self) -> None:
        self.firsts: deque[float] = deque(maxlen=_WINDOW)
        self.seconds: deque[float] = deque(maxlen=_RECENT)
        self.peak = self.early = -math.inf
        self.count = 0

    def learn(self, first: float, second: float) -> None:
        self.firsts.append(first)
        self.seconds.append(second)
        self.peak, self.count = max(first, self.peak * _FADING), self.count + 1
        if self.count == _LEAST_PAST:
            self.early = float(np.median(self.firsts))

    def jump(self, column: int, values: Vector, rank: int, threshold: _Threshold, allowance: float) -> _Jump | None:
        """A spike is far beyond the sign's own scatter, and beyond each rise of its last 200 steps.

        Half as far will do for twice the greatest value of the run. Once the sign has fallen by a decade, only such
        a record counts. The `allowance` is taken off the rise.
        """
        value, second = float(values[0]), float(values[1]) if len(values) > 1 else -math.inf
        if self.count < _LEAST_PAST:
            return self._early_jump(column, value, second, rank) if threshold is _OF_LOSS else None
        if value <= (recent := max(itertools.islice(reversed(self.firsts), _RECENT))):
            return None
        past = np.array(self.firsts)
        least, usual = past.min(), float(np.median(past[-_RECENT:]))
        zero = 0.0 if least > 0 else least - 4 * (past.max() - least)  # A loss may be negative, and a gradient zero.
        if usual <= zero or (rise := math.log10((value - zero) / (usual - zero)) - allowance) < _OF_LOSS.least:
            return None
        # The scatter is the rise that one step in ten has, over the four steps before it.
        sizes = np.log10(past - zero)
        rises = sizes[4:] - np.median(np.lib.stride_tricks.sliding_window_view(sizes, 4)[:-1], 1)
        scatter = float(max(np.quantile(rises, 0.9), np.median(np.abs(rises)))) * (1 + _LEAST_PAST / len(past))
        needed = threshold.least_if_calm if scatter < _CALM else threshold.least
        is_far = rise > threshold.scatters * scatter and rise > rises.max() + 0.1
        is_record = value > 2 * self.peak and rise > threshold.scatters * scatter / 2
        has_fallen = least > 0 and usual < self.early / 10
        usual_second = float(np.median(self.seconds))
        second_rise = math.log10((second - zero) / (usual_second - zero)) if min(second, usual_second) > zero else 0.0
        leads = rank >= 0 and second > -math.inf and value - zero > threshold.lead * (second - zero)
        needed = _LOSS_OF_ALL if threshold is _OF_LOSS and not leads else needed
        is_spike = rise > needed and (is_record or (is_far and not has_fallen))
        return _Jump(
            column,
            rise,
            usual,
            is_spike,
            is_unusual=is_spike or (is_far and rise > min(needed, 0.3)),
            rank=rank if leads and second_rise < rise / 2 else None,
            is_shared=second > recent and second_rise > rise / 2,
        )

    def _early_jump(self, column: int, value: float, second: float, rank: int) -> _Jump | None:
        """Before there is a scatter to go by, only 30 times a steady loss is a spike."""
        if self.count < 2 or not 0 < self.peak < 10 * min(self.firsts) or value < _EARLY_LEAP * self.peak:
            return None
        usual, is_alone = float(np.median(self.firsts)), rank >= 0 and -math.inf < second < 2 * self.peak
        return _Jump(column, math.log10(value / usual), usual, True, True, rank if is_alone else None, not is_alone)

    def grown_from(self, value: float) -> float | None:
        """Its greatest value of 64 steps ago, if it has since grown 20 times as much as the square of the steps."""
        if self.count < 1.5 * _STEADY_STEPS or value < max(self.peak, 1.0):
            return None
        earlier = max(itertools.islice(self.firsts, len(self.firsts) - _STEADY_STEPS))
        allowed = _STEADY_GROWTH * (self.count / (self.count - _STEADY_STEPS)) ** 2
        return earlier if 0 < earlier * allowed < value else None


class VitalsRules:
    """The vital signs of one model, or one loss, step by step. Its memory does not grow with the steps."""

    def __init__(self, prefix: str, loss_tag: str = "") -> None:
        self.findings: list[Finding] = []
        self.spikes: deque[Spike] = deque(maxlen=_MOST_CARDS)
        self.growth: Finding | None = None  # It only stands in until a full record names the layer.
        self._spike_counts: deque[int] = deque(maxlen=_HABIT)
        self._prefix, self._loss_tag = prefix, loss_tag or prefix + LOSS
        self._pasts: dict[str, _Past] = {}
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
        is_habit = len(self._spike_counts) == _HABIT and self._count - self._spike_counts[0] < _WINDOW
        if not (is_bad or (is_new_spike and not is_habit)):  # A spike must not hide the next one.
            self._learn(signs)
        self._latest.append(signs)

    def _learn(self, signs: Signs) -> None:
        for name, column in zip(signs.names, signs.values[:2].T.tolist(), strict=True):
            if -INF < column[0] < INF:
                past = self._pasts.get(name) or self._pasts.setdefault(name, _Past())
                if self.growth is None and name.startswith(ACTIVATIONS + "/") and (base := past.grown_from(column[0])):
                    tag, tensor = self._named(name, None)
                    text = f"grew from {figure(base)} to {figure(column[0])} in {_STEADY_STEPS} steps"
                    self.growth = Finding(signs.step, EXPLODING, tag, text, tensor, sudden=False)
                past.learn(column[0], column[-1])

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
        not count while a scaler skips their steps, and an Inf in them does not if they are finite again.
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
            if self._pending is not None and self._pending.has_inf and self._pending in self.findings:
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
            if not (is_backward and signs.is_scaled):
                self._keep(found)
        elif self._pending is not None and self._bad_steps == MOST_SKIPPED and signs.is_scaled:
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

    def _jumps(self, signs: Signs) -> list[_Jump]:
        # The mean over a smaller batch than usual scatters more.
        allowance, found = 0.0, []
        if BATCH in signs.names and (past := self._pasts.get(BATCH)) is not None:
            smallness = signs.values[0, signs.names.index(BATCH)] / np.median(list(past.firsts)[-_RECENT:])
            allowance = math.log10(max(smallness, 1.0)) / 2
        last = [name for name in signs.names if name.startswith(ACTIVATION_GRADIENTS) and name in self._pasts][:2]
        for column, (name, value) in enumerate(zip(signs.names, signs.values[0].tolist(), strict=True)):
            if name != BATCH and value < INF and (past := self._pasts.get(name)) is not None:
                rank, values = int(signs.ranks[0, column]), signs.values[:, column]
                threshold = _NEAR_THE_LOSS if name in last else _threshold_of(name)
                found.append(past.jump(column, values, rank, threshold, allowance))
        return [jump for jump in found if jump is not None]

    def _note_spike(self, signs: Signs, first: _Jump, spikes: dict[str, _Jump], rank: int | None) -> None:
        name, origin = signs.names[first.column], None
        shown = first if first.is_spike else spikes.get(LOSS) or next(iter(spikes.values()))
        if name != LOSS and not name.startswith(ACTIVATIONS + "/"):
            rises = self._rises_of_gradients(signs)
            origin = self._origin_among_gradients(signs, rises > max(0.5, np.nanmax(rises, initial=0) / 2))
            shown = spikes.get(GRADIENT_NORM) or shown
        sign, value = signs.names[shown.column], float(signs.values[0, shown.column])
        what = (
            "a later output" if sign.startswith(ACTIVATIONS + "/") and shown is not first else _threshold_of(sign).what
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


def norms_by_step(steps: list[Signs], parameters: tuple[str, ...]) -> Vector:
    """A row for each parameter and a column for each step, with NaN where it had no gradient."""
    norms = np.full((len(parameters), len(steps)), np.nan)
    for column, signs in enumerate(steps):
        known = dict(zip(signs.parameters, np.where(np.isnan(signs.norms), np.inf, signs.norms).tolist(), strict=True))
        norms[:, column] = [known.get(name, math.nan) for name in parameters]
    return norms


def _threshold_of(sign: str) -> _Threshold:
    return {LOSS: _OF_LOSS, GRADIENT_NORM: _OF_NORM}.get(sign) or _THRESHOLDS[sign.partition("/")[0]]
