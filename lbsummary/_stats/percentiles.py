"""Percentiles from a histogram's bins. Each of the two elements that one lies between is placed within its own bin.

A bin is narrower than D/1024 of its values, where D is the number of powers of two that the data occupies, counting
each sign apart: were the bins half as wide, more than 2,048 would be occupied. At shift 0 a bin is one value.
"""

import math

import numpy as np

from .histogram import Histogram
from .keys import Integers, lower_edges
from .measurement import Measurement


def percentile(measurement: Measurement, percent: float) -> float | None:
    """As NumPy's, by its default method. Infinities take their place in the order."""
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
