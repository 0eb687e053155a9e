"""The kernel that needs only NumPy. It also serves small tensors, which would gain nothing from compiled code."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._histogram import EMPTY_HISTOGRAM, Histogram, keys_of
from .._measurement import Measurement, Need
from .._moments import Moments

_BLOCK = 2**16  # With its float64 copy, a block stays in the second-level cache.


def measure_floats(values: NDArray[Any], need: Need) -> Measurement:
    """Measure a contiguous vector of native float32 or float64."""
    if len(values) <= _BLOCK:
        return _measure_block(values, need, 0)
    parts = [Measurement()]
    for start in range(0, len(values), _BLOCK):
        parts.append(_measure_block(values[start : start + _BLOCK], need, parts[0].histogram.shift))
        if len(parts) > 16:
            parts = [Measurement.merge(parts)]
    return Measurement.merge(parts)


def count_patterns(patterns: NDArray[Any]) -> NDArray[np.int64]:
    """How often each value occurs in a vector of uint8 or uint16."""
    counts = np.zeros(256**patterns.itemsize, np.int64)
    for start in range(0, len(patterns), 4 * _BLOCK):
        counts += np.bincount(patterns[start : start + 4 * _BLOCK], minlength=len(counts))
    return counts


def measure_counted(values: NDArray[Any], counts: NDArray[np.int64], need: Need) -> Measurement:
    """Measure a tensor in which `values[i]`, a float32, occurs `counts[i]` times."""
    occurring = (counts != 0).nonzero()[0]
    values, counts = values[occurring].astype(np.float64), counts[occurring]
    nans, above, below = (int(counts[where].sum()) for where in (values != values, values == np.inf, values == -np.inf))
    if nans or above or below:
        finite = np.isfinite(values)
        values, counts = values[finite], counts[finite]
    size = int(counts.sum())
    if not size:
        return Measurement(Moments(nans=nans, positive_infs=above, negative_infs=below))
    mean = float((values * counts).sum()) / size
    spread = math.sqrt(float((np.square(values - mean) * counts).sum()) / size)
    zeros = int(counts[values == 0].sum())
    moments = Moments(size, mean, 0.0, spread, float(values.min()), float(values.max()), nans, above, below, zeros)
    if need < Need.HISTOGRAM:
        return Measurement(moments)
    return Measurement(moments, Histogram.of_unsorted(keys_of(values), counts))


def _measure_block(values: NDArray[Any], need: Need, shift: int) -> Measurement:
    """`shift` is one that the histogram of the whole tensor is known to reach."""
    if not len(values):
        return Measurement()
    if need == Need.HISTOGRAM:
        values = np.sort(values)
        least, greatest = float(values[0]), float(values[-1])
    else:
        least, greatest = float(np.minimum.reduce(values)), float(np.maximum.reduce(values))
    if not (math.isfinite(least) and math.isfinite(greatest)):
        moments, histogram = _measure_block(values[np.isfinite(values)], need, shift)
        above, below = int(np.count_nonzero(values == np.inf)), int(np.count_nonzero(values == -np.inf))
        nans = len(values) - int(moments.finite) - above - below
        return Measurement(moments._replace(nans=nans, positive_infs=above, negative_infs=below), histogram)
    origin = offset = spread = 0.0
    zeros, histogram = 0, EMPTY_HISTOGRAM
    if need >= Need.MOMENTS:
        origin = float(values[len(values) // 2])
        deviations = values.astype(np.float64)
        deviations -= origin
        offset = float(np.add.reduce(deviations)) / len(values)
        # Not dot(): BLAS would start threads on cores that other ranks are using.
        square = float(np.einsum("i,i->", deviations, deviations)) / len(values)
        spread = math.sqrt(max(square - offset * offset, 0.0))
    if need == Need.HISTOGRAM:
        zero = values.dtype.type(0)
        zeros = int(values.searchsorted(zero, "right") - values.searchsorted(zero))
        bins = keys_of(values)
        bins >>= shift
        histogram = Histogram.of_sorted(bins, None, shift)
    return Measurement(Moments(len(values), origin, offset, spread, least, greatest, 0, 0, 0, zeros), histogram)
