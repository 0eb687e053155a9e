"""How far each vital sign of a step stands above its own past, and whether that makes a spike."""

import math
import statistics
from typing import NamedTuple

from ..._records.vitals import ABSENT, INF
from .. import thresholds as limits
from ..past import Past, Rise
from ..signs import SignHistory, is_output
from ..tags import ACTIVATION_GRADIENTS, BATCH, GRADIENT_NORM, GRADIENTS, LOSS
from ..thresholds import Bar


class Jump(NamedTuple):
    """One sign's rise."""

    column: int
    factor: float
    usual: float
    is_spike: bool
    is_unusual: bool  # Enough to say where a spike began, but not to make one.
    rank: int | None  # The one that stands out.
    is_shared: bool  # A second rank has jumped too.
    is_steepest: bool = False  # Of all rises in its past.
    is_suspect: bool = False  # A loss that makes a spike if the gradients bear it out.


class _Ranks(NamedTuple):
    """How the leading rank compares with the next one in a sign."""

    lead: float  # 0 if there is no other.
    is_alone: bool
    is_shared: bool


def jumps_in(history: SignHistory) -> list[Jump]:
    """In the order of computing."""
    signs, allowance, found = history.now, _allowance(history), []
    for column, (name, value) in enumerate(zip(signs.names, history.tops, strict=True)):
        past = history.pasts.get(name)
        if past is None or name == BATCH or not ABSENT < value < INF:
            continue
        if past.count < limits.LEARNING_STEPS:
            jump = _early_jump(history, column, past) if name == LOSS else None
        elif (rise := past.rise_to(value)) is not None and rise.factor >= limits.LEAST_RISE * allowance:
            jump = _jump(history, column, rise._replace(factor=rise.factor / allowance))
        else:
            continue
        if jump is not None:
            found.append(jump)
    return [
        one._replace(is_spike=True, is_unusual=True) if _is_borne_out(history, one, found) else one for one in found
    ]


def _jump(history: SignHistory, column: int, rise: Rise) -> Jump:
    """A spike is far beyond the sign's own scatter, and beyond each rise of its last 200 steps.

    Half as far will do for twice the greatest value of the run. Once the sign has fallen tenfold, only that counts.
    """
    name, value, factor = history.now.names[column], history.tops[column], rise.factor
    bar, ranks = _bar_of(history, name), _compare_ranks(history, column, rise)
    leads = ranks.lead > bar.lead
    needed = _needed(history, bar, rise, leads)
    is_new = factor > limits.LEAST_RISE * rise.steepest
    is_far = is_new and factor > rise.scatter**bar.scatters
    is_record = value > limits.RECORD * history.peaks[name] and factor > rise.scatter ** (bar.scatters / 2)
    has_fallen = not rise.zero and rise.usual < history.starts[name].usual / limits.SUSPICIOUS
    is_spike = factor > needed and (is_record or (is_far and not has_fallen))
    if bar is limits.OF_LAST_WEIGHT:
        is_spike = is_spike and is_record and leads
    is_suspect = False
    if name == LOSS and is_new and not has_fallen and not history.has_a_moving_target:
        is_suspect = factor > rise.scatter**limits.SUSPECT_SCATTERS if ranks.is_alone else is_far and factor > bar.rise
    is_named = ranks.is_alone and (is_suspect or (leads and factor > limits.OF_LOSS.rise))
    return Jump(
        column,
        factor,
        rise.usual,
        is_spike,
        is_unusual=is_spike or (is_far and factor > min(needed, limits.RECORD)),
        rank=int(history.now.ranks[0, column]) if is_named else None,
        is_shared=ranks.is_shared,
        is_steepest=factor > rise.steepest,
        is_suspect=is_suspect,
    )


def _needed(history: SignHistory, bar: Bar, rise: Rise, leads: bool) -> float:
    is_calm = rise.scatter < limits.CALM
    if bar is not limits.OF_LOSS:
        return bar.rise_if_calm if is_calm else bar.rise
    if history.has_a_moving_target:
        return limits.EARLY_LEAP
    return bar.rise if leads else limits.LOSS_OF_ALL


def _compare_ranks(history: SignHistory, column: int, rise: Rise) -> _Ranks:
    signs = history.now
    if len(signs.values) < 2 or (second := float(signs.values[1, column])) == ABSENT:
        return _Ranks(0.0, False, False)
    name, zero = signs.names[column], rise.zero
    usual = statistics.median(history.seconds[name])
    has_risen = min(second, usual) > zero and (second - zero) / (usual - zero) > math.sqrt(rise.factor)
    lead = (history.tops[column] - zero) / max(second - zero, 1e-300) if signs.ranks[0, column] >= 0 else 0.0
    is_high = second > max(history.pasts[name].values[-limits.RECENT_RECORDS :])
    return _Ranks(lead, is_alone=lead > limits.LEAST_RISE and not has_risen, is_shared=has_risen and is_high)


def _early_jump(history: SignHistory, column: int, past: Past) -> Jump | None:
    """Before there is a scatter to go by, only 30 times a steady loss is a spike."""
    signs, value, peak = history.now, history.tops[column], past.greatest
    is_steady = past.count > 1 and 0 < peak < limits.SUSPICIOUS * min(past.values)
    if not is_steady or value < limits.EARLY_LEAP * peak or history.has_a_moving_target:
        return None
    usual, rank = statistics.median(past.values), int(signs.ranks[0, column])
    is_alone = rank >= 0 and len(signs.values) > 1 and ABSENT < signs.values[1, column] < limits.RECORD * peak
    return Jump(column, value / usual, usual, True, True, rank if is_alone else None, is_shared=not is_alone)


def _is_borne_out(history: SignHistory, loss: Jump, jumps: list[Jump]) -> bool:
    """Whether a loss that has jumped too little to be a spike by itself has moved the gradients as never before.

    For one rank's loss, that takes three of its gradients' signs. For that of all, the gradient norm must double.
    """
    if not loss.is_suspect:
        return False
    signs = history.now
    later = [jump for jump in jumps if jump.is_steepest and jump.column > loss.column]
    if loss.rank is None:
        return any(signs.names[jump.column] == GRADIENT_NORM and jump.factor > limits.RECORD for jump in later)
    return sum(signs.ranks[0, jump.column] in (loss.rank, -1) for jump in later) >= limits.WITNESSES


def _allowance(history: SignHistory) -> float:
    """The mean over a smaller batch than usual scatters more."""
    if BATCH not in history.now.names or (past := history.pasts.get(BATCH)) is None:
        return 1.0
    usual = statistics.median(past.values[-limits.RECENT_RECORDS :])
    return math.sqrt(max(history.tops[history.now.names.index(BATCH)] / usual, 1.0))


def _bar_of(history: SignHistory, name: str) -> Bar:
    if name == LOSS:
        return limits.OF_LOSS
    if name == GRADIENT_NORM:
        return limits.OF_GRADIENT_NORM
    if is_output(name):
        return limits.OF_OUTPUT
    kind = name.partition("/")[0]
    of_its_kind = [other for other in history.now.names if other.startswith(f"{kind}/") and other in history.pasts]
    if kind == ACTIVATION_GRADIENTS and name in of_its_kind[:2]:
        return limits.NEAR_THE_LOSS
    if kind == GRADIENTS and name == of_its_kind[0]:
        return limits.OF_LAST_WEIGHT
    return limits.OF_GRADIENT
