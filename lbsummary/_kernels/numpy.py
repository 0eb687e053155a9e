"""The kernel that needs only NumPy. It also serves small tensors, which would gain nothing from compiled code.

A short vector is sorted. In a long one, most values are counted in a table that covers a window of magnitudes, which is
twice as quick, and ten times where NumPy has no vectorised sort. A sample, and later the values seen so far, tell where
to put the window. Values that miss it are sorted, so a poor window costs time, never accuracy.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._stats import EMPTY_HISTOGRAM, Histogram, Measurement, Moments, Need
from .._stats.keys import MANTISSA_BITS, Integers, bins_of, lower_edges
from .host import HostKernel, pieces

_BLOCK = 2**16  # With its float64 copy, a block stays in the second-level cache.
_WIDTH = 2**14  # Shifted magnitudes in a window. Each has two slots: positive, then negative.
_SAMPLE = 2**13  # Values that are sorted to place the first window.
_RUN = 2**21  # Values that are counted in one window.


class NumpyKernel(HostKernel):
    """The HostKernel that sorts short vectors, and counts long ones with `np.bincount`."""

    def measure_floats(self, values: NDArray[Any], need: Need) -> Measurement:
        if len(values) <= _BLOCK:
            return _measure_block(values.copy(), need)
        if need < Need.HISTOGRAM:
            return Measurement.merge([_measure_block(block.copy(), need) for block in pieces(values, _BLOCK)])
        # An odd stride, so that the sample is not one column of a matrix.
        sample = values[:: len(values) // _SAMPLE | 1].copy()
        seen = _measure_block(sample, need).histogram
        measured = Measurement()
        for run in pieces(values, _RUN):
            measured = Measurement.merge([measured, *_count_run(run, _place(seen, values.dtype))])
            seen = measured.histogram
        return measured

    def count_patterns(self, patterns: NDArray[Any]) -> NDArray[np.int64]:
        counts = np.zeros(256**patterns.itemsize, np.int64)
        for block in pieces(patterns, 4 * _BLOCK):
            counts += np.bincount(block, minlength=len(counts))
        return counts


def _measure_block(values: NDArray[Any], need: Need, shift: int = 0) -> Measurement:
    """Measure a vector that fits the cache. It is read several times and may be sorted, so it must be our own copy.

    `shift` is one that the whole tensor's histogram is known to reach.
    """
    if not len(values):
        return Measurement()
    if need == Need.HISTOGRAM:
        values.sort()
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
        zeros = int(np.count_nonzero(values == 0))
    if need == Need.HISTOGRAM:
        histogram = Histogram.of_sorted(bins_of(values, shift), None, shift)
    return Measurement(Moments(len(values), origin, offset, spread, least, greatest, 0, 0, 0, zeros), histogram)


class _Window(NamedTuple):
    """The magnitudes that a table covers. A value's place is (its bits without the sign >> shift) - start."""

    key_shift: int  # That of the Histogram.
    shift: int
    start: int
    off_grid: int  # A value with any of these bits misses the window.


def _count_run(values: NDArray[Any], window: _Window) -> list[Measurement]:
    """Parts that merge into the measurement of the values."""
    table, moments, misses = np.zeros(2 * _WIDTH + 2, np.int64), Moments(), []
    for block in map(np.copy, pieces(values, _BLOCK)):
        of_block = _measure_block(block, Need.MOMENTS).moments
        moments = moments.merge(of_block)
        slots = _slots_of(block, window)
        counts = np.bincount(slots)
        table[: len(counts)] += counts
        if int(counts[2 * _WIDTH :].sum()) > of_block.zeros:
            outside = block.compress((slots >= 2 * _WIDTH) & (block != 0))
            misses.append(Measurement(Moments(), _measure_block(outside, Need.HISTOGRAM, window.key_shift).histogram))
    slots = table[: 2 * _WIDTH].nonzero()[0]
    edges = (((slots >> 1) + window.start) << window.shift).astype(f"i{values.itemsize}").view(values.dtype)
    bins, counts = bins_of(np.where(slots & 1, -edges, edges), window.key_shift), table[slots]
    if moments.zeros:
        bins, counts = np.append(bins, 0), np.append(counts, moments.zeros)
    return [Measurement(moments, Histogram.of_unsorted(bins, counts, window.key_shift)), *misses]


def _slots_of(block: NDArray[Any], window: _Window) -> NDArray[Any]:
    """The two slots past the window are for zeros and the values that miss it."""
    signed, unsigned = block.view(f"i{block.itemsize}"), block.view(f"u{block.itemsize}")
    places = unsigned << 1
    places >>= window.shift + 1
    places -= places.dtype.type(window.start)
    if window.off_grid:
        is_off_grid = (unsigned & places.dtype.type(window.off_grid)) != 0
        places |= is_off_grid * places.dtype.type(_WIDTH)  # Far quicker than an assignment through the mask.
    slots: NDArray[Any] = places.clip(places.dtype.type(0), places.dtype.type(_WIDTH), out=places).view(signed.dtype)
    slots += slots
    slots -= signed >> (8 * block.itemsize - 1)  # The shift gives -1 for a negative value, and else 0.
    return slots


def _place(seen: Histogram, dtype: np.dtype[Any]) -> _Window:
    limits = np.finfo(dtype)
    nonzero = seen.bins != 0
    edges = lower_edges(seen.bins[nonzero], seen.shift).astype(dtype)
    magnitudes = np.abs(edges).view(f"i{dtype.itemsize}").astype(np.int64)
    if seen.shift:
        shift = max(seen.shift - (MANTISSA_BITS - limits.nmant), 0)  # The same bins, in the type's own bits.
    else:  # Few distinct values, so far. Whole numbers and widened bfloat16 have low bits that are always 0.
        used = int(np.bitwise_or.reduce(magnitudes, initial=1 << limits.nmant))
        shift = (used & -used).bit_length() - 1  # The place of the lowest bit that is set.
    shift = min(shift, limits.bits - 1 - _WIDTH.bit_length())  # The window must fit between zero and infinity.
    # Float32 subnormals are spaced unlike their float64 keys. They stay outside, as do Inf and NaN.
    first_normal, infinity = (1 << limits.nmant) >> shift, ((2 * limits.maxexp - 1) << limits.nmant) >> shift
    start = max(min(_start_around(magnitudes >> shift, seen.counts[nonzero]), infinity - _WIDTH), first_normal)
    return _Window(seen.shift, shift, start, 0 if seen.shift else (1 << shift) - 1)


def _start_around(magnitudes: Integers, counts: Integers) -> int:
    """The start of a window that holds all these magnitudes, or else one that is centred on their median."""
    if not len(magnitudes):
        return 0
    low, high = int(magnitudes.min()), int(magnitudes.max())
    if high - low < _WIDTH:
        return (low + high - _WIDTH) // 2 + 1
    order = magnitudes.argsort()
    totals = counts[order].cumsum()
    return int(magnitudes[order[totals.searchsorted(totals[-1] / 2)]]) - _WIDTH // 2
