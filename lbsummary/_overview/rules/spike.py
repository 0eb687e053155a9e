"""Spike: a vital sign, or one of the program's own losses, jumps at one step. `jumps` says how far it must."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from ..._records.vitals import ABSENT, INF
from .. import thresholds as limits
from ..findings import SPIKE, Finding, figure
from ..signs import AROUND, SignHistory, Spike, is_output, norms_by_step
from ..tags import ACTIVATION_GRADIENTS, GRADIENT_NORM, LOSS, Tensor
from .base import Rule, Run
from .habits import Habits
from .jumps import Jump, jumps_in


@dataclass
class _Course:
    """The spikes so far of one model. Times are counts of steps."""

    habits: Habits
    last_time: int | None = None
    last_rank: int | None = None
    shared_times: deque[int] = field(default_factory=lambda: deque(maxlen=limits.HABIT))


class Spikes(Rule):
    """One cause is one finding: what follows a spike closely is its aftermath, unless it is one rank's again.

    A spike is not learned, so that it does not hide the next one, unless it is the third on all ranks in 200 steps.
    After another optimizer's long turn, the first step is on new data, and is no spike.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._courses: dict[SignHistory, _Course] = {}

    def on_signs(self, history: SignHistory) -> None:
        if history not in self._courses or history.has_gone_back:
            self._courses[history] = _Course(Habits(self.ledger))
        if history.is_hurt or history.waited >= limits.LONG_TURN_STEPS:
            return
        course, jumps = self._courses[history], jumps_in(history)
        spike = self._new_spike(history, course, jumps) if any(jump.is_spike for jump in jumps) else None
        finding = None if spike is None else spike.finding
        name = LOSS if LOSS in history.pasts else GRADIENT_NORM
        if name in history.pasts and name in history.now.names:
            value = history.tops[history.now.names.index(name)]
            is_of_a_layer = finding is not None and is_output(spike.sign if spike else "")
            if ABSENT < value < INF and not is_of_a_layer:
                finding = course.habits.add(history.count, value, history.pasts[name], finding)
        if spike is not None and finding is not None and self.ledger.add(finding) in self.ledger:
            history.spikes.append(spike)

    def _new_spike(self, history: SignHistory, course: _Course, jumps: list[Jump]) -> Spike | None:
        spikes = {history.now.names[jump.column]: jump for jump in jumps if jump.is_spike}
        first = next(jump for jump in jumps if jump.is_unusual)
        rank = _rank_of(history, first, spikes, jumps)
        is_aftermath = _is_aftermath(course, history.count, rank)
        course.last_time, course.last_rank = history.count, rank
        if is_aftermath:
            return None
        if rank is None:
            course.shared_times.append(history.count)
        times = course.shared_times
        history.is_to_be_learned = len(times) == limits.HABIT and history.count - times[0] < limits.SIGN_STEPS
        return _spike_of(history, first, spikes, rank)


def _is_aftermath(course: _Course, time: int, rank: int | None) -> bool:
    if course.last_time is None:
        return False
    if rank is None:
        return time - course.last_time <= limits.QUIET_STEPS
    return rank == course.last_rank and time - course.last_time <= 1


def _rank_of(history: SignHistory, first: Jump, spikes: dict[str, Jump], jumps: list[Jump]) -> int | None:
    """The one to which all the signs that name a rank point, if no other has jumped too."""
    if first.is_shared or (LOSS in spikes and spikes[LOSS].is_shared):
        return None
    local = [jump for jump in spikes.values() if history.now.ranks[0, jump.column] >= 0] or jumps
    suspects = {jump.rank for jump in (first, *local) if jump.rank is not None}
    return suspects.pop() if len(suspects) == 1 else None


def _spike_of(history: SignHistory, first: Jump, spikes: dict[str, Jump], rank: int | None) -> Spike:
    signs = history.now
    name, subject = signs.names[first.column], history.subject_of(signs.names[first.column])
    shown = first if first.is_spike else spikes.get(LOSS) or next(iter(spikes.values()))
    if name != LOSS and not is_output(name):
        subject = _origin_among_gradients(history) or subject
        shown = spikes.get(GRADIENT_NORM) or shown
    what = _what(signs.names[shown.column], is_first=shown is first)
    text = f"{what} jumped from {figure(shown.usual)} to {figure(history.tops[shown.column])}"
    if rank is not None and shown.rank is not None:
        text += f", while no other rank's passed {figure(signs.values[1, shown.column])}"
    # For the ranks side by side, a sign of the whole job gives way to the rank's own that jumped most.
    own = [jump for jump in (first, *spikes.values()) if signs.ranks[0, jump.column] >= 0]
    side = shown if shown in own or not own else max(own, key=lambda jump: jump.factor)
    ranks = zip(signs.ranks[:, side.column].tolist(), signs.values[:, side.column].tolist(), strict=True)
    known = sorted((rank, value) for rank, value in ranks if value > ABSENT)
    steps = [*list(history.latest)[-AROUND:], signs]
    return Spike(Finding(signs.step, SPIKE, subject, text, rank), signs.names[side.column], known, side.usual, steps)


def _origin_among_gradients(history: SignHistory) -> Tensor | None:
    """A parameter is hit if its gradient stands out from the steps before, by half the exponent of the worst."""
    signs = history.now
    before = norms_by_step(list(history.latest), signs.parameters)
    with np.errstate(all="ignore"):
        rises = signs.norms / np.fmax.reduce(np.where(before < np.inf, before, np.nan), 1, initial=0)
    rises = np.where(np.isfinite(rises), rises, 0.0)
    return history.origin_among_gradients(rises > max(limits.STANDS_OUT, rises.max(initial=0.0) ** 0.5))


def _what(sign: str, is_first: bool) -> str:
    if sign == LOSS:
        return "the loss"
    if sign == GRADIENT_NORM:
        return "the gradient norm"
    kind, _, place = sign.partition("/")
    if is_output(sign):
        return "its output" if is_first else f"the output of {place}"
    if kind == ACTIVATION_GRADIENTS:
        return f"the gradient at the output of {place}"
    return f"the gradient of {place} before the all-reduce"
