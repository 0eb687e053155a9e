"""The table of statistics, and those that are read from the histogram. A new statistic is a new row."""

import functools
import math
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .histogram import Histogram
from .keys import Integers, bins_of, lower_edges
from .measurement import Measurement, Need

_PERCENTILE = re.compile(r"p([0-9]{1,3}(?:\.[0-9]{1,12})?)")
# Rounding to nearest even gives 0 up to and including half the least subnormal, and Inf from half a step past the
# greatest number on. A float8 type's range is its greatest number over the greatest that gives 0.
_FP16_ZERO, _FP16_FINITE = 2.0**-25, math.nextafter(65520, 0)
_E4M3_RANGE, _E5M2_RANGE = 448 / 2.0**-10, 57344 / 2.0**-17


class Statistic(NamedTuple):
    """A row of the table: how much of a tensor must be measured, and how the statistic follows from the result."""

    need: Need
    value: Callable[[Measurement], float | None] | None  # None for the histogram, which is not one number.


# Those that `reduce_stats` writes by default, in the order in which it writes them.
DEFAULT = {
    "mean": Statistic(Need.MOMENTS, lambda measured: measured.moments.mean()),
    "stdev": Statistic(Need.MOMENTS, lambda measured: measured.moments.stdev()),
    "min": Statistic(Need.RANGE, lambda measured: measured.moments.minimum()),
    "max": Statistic(Need.RANGE, lambda measured: measured.moments.maximum()),
    "2norm": Statistic(Need.MOMENTS, lambda measured: measured.moments.norm()),
    "nan_count": Statistic(Need.RANGE, lambda measured: measured.moments.nans),
    "inf_count": Statistic(Need.RANGE, lambda measured: measured.moments.infs),
    "zero_fraction": Statistic(Need.MOMENTS, lambda measured: measured.moments.zero_fraction()),
    "histogram": Statistic(Need.HISTOGRAM, None),
}
# Those that `stats=` may name.
OFFERED = DEFAULT | {
    "rms": Statistic(Need.MOMENTS, lambda measured: measured.moments.rms()),
    "absmax": Statistic(Need.RANGE, lambda measured: measured.moments.absmax()),
    "underflow_fp16": Statistic(Need.HISTOGRAM, lambda measured: _share_up_to(measured, _FP16_ZERO)),
    "overflow_fp16": Statistic(Need.HISTOGRAM, lambda measured: _share_above(measured, _FP16_FINITE)),
    "underflow_e4m3": Statistic(Need.HISTOGRAM, lambda measured: _share_up_to(measured, _peak(measured) / _E4M3_RANGE)),
    "underflow_e5m2": Statistic(Need.HISTOGRAM, lambda measured: _share_up_to(measured, _peak(measured) / _E5M2_RANGE)),
}
# Also those that only a call of their own writes.
STATISTICS = OFFERED | {
    "total": Statistic(Need.MOMENTS, lambda measured: measured.moments.total()),
    "2norm_squared": Statistic(Need.MOMENTS, lambda measured: measured.moments.squared_norm()),
}


def statistic_named(name: str) -> Statistic | None:
    """A row of the table, or a percentile from `p0` to `p100`."""
    if (match := _PERCENTILE.fullmatch(name)) and float(match[1]) <= 100:
        return Statistic(Need.HISTOGRAM, functools.partial(percentile, percent=float(match[1])))
    return STATISTICS.get(name)


def percentile(measurement: Measurement, percent: float) -> float | None:
    """A percentile from the histogram, by NumPy's default method. Infinities take their place in the order.

    Each of the two elements that it lies between is placed within its own bin. docs/histograms.md has the accuracy.
    """
    moments = measurement.moments
    if moments.nans or not moments.size:
        return math.nan if moments.nans else None
    measurement = Measurement(moments, Histogram(*measurement.histogram.arrays()))  # Unpacked once.
    place = percent * (moments.size - 1) / 100
    index, totals = math.floor(place), measurement.histogram.counts.cumsum()
    lower = _element(measurement, totals, index - moments.negative_infs)
    if place == index:
        return lower
    upper = _element(measurement, totals, index + 1 - moments.negative_infs)
    return lower if lower == upper else lower * (index + 1 - place) + upper * (place - index)


def _element(measurement: Measurement, totals: Integers, index: int) -> float:
    """About the value at `index` among the sorted finite elements."""
    moments, (shift, bins, counts) = measurement.moments, measurement.histogram.arrays()
    if not 0 <= index < moments.finite:
        return math.copysign(math.inf, index)
    if index in (0, moments.finite - 1):
        return float(moments.greatest if index else moments.least)
    at = int(totals.searchsorted(index, "right"))
    count, first_key = int(counts[at]), int(bins[at]) << shift
    before = index - (int(totals[at]) - count)
    if first_key == 0 and before < moments.zeros:
        return 0.0
    start, end = lower_edges(np.array([first_key, first_key + (1 << shift) - 1]), 0).tolist()
    # The known end comes first, as a very wide bin may reach into the keys of NaN.
    start, end = max(float(moments.least), start), min(float(moments.greatest), end)
    return float(start + (end - start) * ((before + 0.5) / count))


def _peak(measurement: Measurement) -> float:
    """The greatest magnitude of the finite elements."""
    return max(measurement.moments.greatest, -measurement.moments.least)


def _share_up_to(measurement: Measurement, limit: float) -> float | None:
    above = _share_above(measurement, limit)
    return None if above is None else 1 - above


def _share_above(measurement: Measurement, limit: float) -> float | None:
    """The share of the finite elements other than zeros whose magnitude exceeds `limit`, or None if there are none.

    A bin that the limit cuts is taken to be evenly filled. docs/calls.md has the accuracy.
    """
    moments, (shift, bins, counts) = measurement.moments, measurement.histogram.arrays()
    if moments.finite == moments.zeros:
        return None
    # These are keys, of which ~highest is that of -limit. The outer bins end at the known range, and the counts are
    # rounded up, so the share is 0 exactly if no element exceeds the limit.
    least, greatest, highest = bins_of(np.array([moments.least, moments.greatest, limit], np.float64))
    first, last = np.maximum(bins << shift, least), np.minimum((bins << shift) + ((1 << shift) - 1), greatest)
    width, within = last - first + 1, np.maximum(np.minimum(last, highest) - np.maximum(first, ~highest) + 1, 0)
    above = np.ceil((counts - moments.zeros * (bins == 0)) * ((width - within) / width))
    return float(above.sum() / (moments.finite - moments.zeros))
