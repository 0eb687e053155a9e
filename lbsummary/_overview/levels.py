"""A tensor's level: the one number by which the rules and the maps know it at a step.

It is the root mean square, or the nearest thing that was logged. For a tensor that is no layer's it is the greatest
magnitude, in which a local instability shows first. It is 0 if all elements are, Inf if some are Inf, and NaN if some
are NaN and none is Inf. None means that nothing is wrong, but that the size is not known.
"""

import math
from collections.abc import Mapping

from .._stats import Moments, Need
from .tags import ACTIVATIONS, ATTENTION, TENSORS

HISTOGRAM = "histogram"
COUNTS = ("nan_count", "inf_count")
_FINGERPRINT = ("mean", "stdev", "min", "max")
_SIZES = ("rms", "stdev", "2norm", "absmax")  # The best first.


def level_of_moments(moments: Moments, family: str, need: Need) -> float | None:
    """Of a tensor that is not empty. An activation's -inf is taken for a mask."""
    if moments.nans or moments.positive_infs or (moments.negative_infs and family != ACTIVATIONS):
        return math.inf if moments.infs else math.nan
    if moments.negative_infs:
        return None
    if family == ATTENTION:  # The greatest logit.
        return moments.greatest if moments.greatest > 0 else None
    is_rms = need >= Need.MOMENTS and family != TENSORS
    return moments.root_mean_square if is_rms else float(moments.magnitude)


def level_of_statistics(values: Mapping[str, float], family: str) -> tuple[float | None, str]:
    """The level, and the name of the statistic behind it. Under HISTOGRAM, `values` has the root mean square."""
    if not math.isfinite(sum(values.values())) or values.get("nan_count") or values.get("inf_count"):
        if family == ACTIVATIONS and _is_masked(values):
            return None, ""
        return math.inf if values.get("inf_count") or any(map(math.isinf, values.values())) else math.nan, ""
    if family == TENSORS and ("absmax" in values or {"min", "max"} <= values.keys()):
        return values.get("absmax") or max(values.get("max", 0.0), -values.get("min", 0.0)), "range"
    for name in _SIZES:
        if name in values:
            return math.hypot(values[name], values.get("mean", 0.0) if name == "stdev" else 0.0), name
    if "min" in values and "max" in values:
        return max(values["max"], -values["min"]), "range"
    if HISTOGRAM in values:
        return values[HISTOGRAM], HISTOGRAM
    if "zero_fraction" in values:
        return float(values["zero_fraction"] < 1), "zero_fraction"
    return None, ""


def _is_masked(values: Mapping[str, float]) -> bool:
    """A NaN or a +inf would have spoiled the mean and the maximum."""
    tops = [values[name] for name in ("mean", "max") if name in values]
    if tops:
        return all(top < math.inf for top in tops)
    return values.get("min") == -math.inf and not values.get("nan_count")


def fingerprint_of_statistics(values: Mapping[str, float]) -> tuple[float, ...] | None:
    """What changes when a weight does. In float32, fewer statistics than these could all hide a small change."""
    return tuple(values[name] for name in _FINGERPRINT) if values.keys() >= set(_FINGERPRINT) else None
