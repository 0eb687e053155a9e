"""Measures a vector that fits the cache, in NumPy. It has no table to clear, so small tensors cost little."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._stats import EMPTY_HISTOGRAM, Histogram, Measurement, Moments, Need
from .._stats.keys import bins_of


def measure_block(values: NDArray[Any], need: Need, shift: int = 0) -> Measurement:
    """`shift` is one that the histogram of the whole tensor is known to reach."""
    if not len(values):
        return Measurement()
    values = values.copy()  # The passes below must agree, even if another process is writing to the tensor.
    if need == Need.HISTOGRAM:
        values.sort()
        least, greatest = float(values[0]), float(values[-1])
    else:
        least, greatest = float(np.minimum.reduce(values)), float(np.maximum.reduce(values))
    if not (math.isfinite(least) and math.isfinite(greatest)):
        moments, histogram = measure_block(values[np.isfinite(values)], need, shift)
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
        zeros = int(np.count_nonzero(values == 0))
    if need == Need.HISTOGRAM:
        histogram = Histogram.of_sorted(bins_of(values, shift), None, shift)
    return Measurement(Moments(len(values), origin, offset, spread, least, greatest, 0, 0, 0, zeros), histogram)
