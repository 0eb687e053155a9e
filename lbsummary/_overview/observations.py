"""What the rules are told, by a running job and by `lbsummary show` alike.

A tensor's *level* is the one number by which the rules and the maps know it at a step. It is the root mean square, or
the nearest thing that was logged. For a tensor that is no layer's it is the greatest magnitude, in which a local
instability shows first. It is 0 if all elements are, Inf if some are Inf, and NaN if some are NaN and none is Inf.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .tags import ACTIVATIONS, ATTENTION, TENSORS

NUMBER = ""  # Among the statistics, the value of a tag that has just one chart.
HISTOGRAM = "histogram"  # Among them, a histogram's root mean square.
COUNTS = {"nan_count", "inf_count"}
_SIZES = ("rms", "stdev", "2norm", "absmax")  # The best first.
_GREATEST_FLOAT32 = 3.4e38

Vector = NDArray[np.float64]


class Leader(NamedTuple):
    """One rank's value."""

    value: float
    rank: int  # -1 if it is not known.


class Split(NamedTuple):
    """Two ranks whose copies differ."""

    odd: int
    usual: int


class Observation(NamedTuple):
    """One tag at one step. A log holds only the first two fields."""

    tag: str  # Without a statistic's name.
    statistics: Mapping[str, float]
    fingerprint: Hashable = None  # It changes when the tensor does.
    leaders: Sequence[Leader] = ()  # The greatest values among several ranks, in falling order.
    bad_ranks: tuple[int, ...] = ()  # Those that hold NaN or Inf, even if the statistics are another rank's.
    is_copy: bool = False
    split: Split | None = None
    is_of_each_rank: bool = False  # Then all ranks are among the leaders, or one for each band of many.
    is_time: bool = False


class Signs(NamedTuple):
    """The vital signs of one step, without any loss scale."""

    step: int
    names: tuple[str, ...]  # In the order of computing.
    values: Vector  # A column for each, with the ranks' greatest values in falling order, as in `Leaders`.
    ranks: NDArray[np.int64]  # -1 for a sign of the whole job.
    parameters: tuple[str, ...] = ()
    norms: Vector = np.empty(0)  # Of their gradients.
    is_scaled: bool = False
    batches: Mapping[int, tuple[int, ...]] = {}  # The ranks, by the checksum of their batch.
    are_compared: bool = False  # Whether several ranks' optimizers got copies of the gradients.
    split: Split | None = None  # If those differ.
    differing: tuple[str, ...] = ()  # Their parameters.
    averaged_shards: Split | None = None  # Ranks whose gradients are all equal, and whose weights never were.


def level_of(statistics: Mapping[str, float], family: str) -> tuple[float | None, str]:
    """The level, and the name of the statistic behind it. None means that nothing is wrong, but no size is known."""
    if _is_nonfinite(statistics):
        if family == ACTIVATIONS and _is_masked(statistics):
            return None, ""
        has_inf = statistics.get("inf_count") or any(map(math.isinf, statistics.values()))
        return math.inf if has_inf else math.nan, ""
    level, basis = _size_of(statistics, family)
    return _GREATEST_FLOAT32 if level == math.inf else level, basis


def _is_nonfinite(statistics: Mapping[str, float]) -> bool:
    """The counts decide, since a log holds Inf also for a statistic that is beyond float32."""
    if statistics.get("nan_count") or statistics.get("inf_count"):
        return True
    return not (statistics.keys() >= COUNTS or all(map(math.isfinite, statistics.values())))


def _is_masked(statistics: Mapping[str, float]) -> bool:
    """Whether all that is wrong is -inf. A NaN or a +inf would have spoiled the mean and the maximum."""
    tops = [statistics[name] for name in ("mean", "max") if name in statistics]
    if tops:
        return all(top < math.inf for top in tops)
    return statistics.get("min") == -math.inf and not statistics.get("nan_count")


def _size_of(statistics: Mapping[str, float], family: str) -> tuple[float | None, str]:
    if family == ATTENTION:
        logit = statistics.get(NUMBER, 0.0)
        return logit if logit > 0 else None, "logit"
    has_range = "min" in statistics and "max" in statistics
    if family == TENSORS and "absmax" in statistics:
        return statistics["absmax"], "range"
    if family == TENSORS and has_range:
        return max(statistics["max"], -statistics["min"]), "range"
    for name in _SIZES:
        if name in statistics:
            return math.hypot(statistics[name], statistics.get("mean", 0.0) if name == "stdev" else 0.0), name
    if has_range:
        return max(statistics["max"], -statistics["min"]), "range"
    for name in (HISTOGRAM, NUMBER):
        if name in statistics:
            return abs(statistics[name]), name or "number"
    if "zero_fraction" in statistics:
        return 1.0 if statistics["zero_fraction"] < 1 else 0.0, "zero_fraction"
    return None, ""
