"""Joins a histogram's fine bins into the few hundred buckets that are written.

Each of the seven percentiles that TensorBoard's Distributions tab draws gets a bucket of one bin, so it is read as
closely as the bins allow. The span between the outer two is cut into equal cells. Outside it, cells grow with the
distance, so that an outlier costs two buckets and takes no resolution from the rest.

`_kernels/numba/buckets.py` is the compiled form of this module, and gives the same buckets bit for bit.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .histogram import Histogram
from .keys import Integers, bins_of, lower_edges

Floats = NDArray[np.float64]

DRAWN = np.array([0.0668, 0.1587, 0.3085, 0.5, 0.6915, 0.8413, 0.9332])
CORE_CELLS = 120  # With the wider end buckets, no bucket in the span exceeds 1% of it by more than one bin.
MOST_BUCKETS = 340
THIN = 2.0**-20  # A bucket of this share of its value keeps a width when TensorBoard casts its edges to float32.
LARGEST, SMALLEST = float(np.finfo(np.float64).max), 5e-324
_MOST_CATEGORIES = 256
_TAIL_GROWTH = 20  # A tail cell is this many times narrower than its distance from the span.


class Buckets(NamedTuple):
    """A histogram as it is written. A bucket holds its lower edge; the last, up to the greatest value, holds both."""

    limits: Floats  # The upper edges.
    counts: Floats


def join_bins(histogram: Histogram, least: float, greatest: float) -> Buckets:
    shift, bins, counts = histogram.arrays()
    totals = np.zeros(len(counts) + 1, np.int64)
    counts.cumsum(out=totals[1:])
    if least == greatest:
        return Buckets(np.array([greatest], np.float64), totals[-1:].astype(np.float64))
    drawn = totals.searchsorted((DRAWN * int(totals[-1])).astype(np.int64), "right") - 1
    stride = 1
    with np.errstate(all="ignore"):
        low, high = lower_edges(bins[[drawn[0], drawn[-1]]], shift).tolist()
        low = max(low, least)
        if drawn[0] == drawn[-1]:
            width, cells, pins = max(_spike_width(shift, bins, int(drawn[0]), low), SMALLEST), 0, bins[:0]
        else:
            width, cells = max(high / CORE_CELLS - low / CORE_CELLS, SMALLEST), CORE_CELLS
            pins = _pins(shift, bins[drawn], width, least, greatest)
        while True:
            # Each edge moves down to the start of its bin, which keeps the counts exact.
            edges = np.concatenate((bins_of(_cell_edges(low, width, cells, stride, least, greatest), shift), pins))
            edges.sort()
            buckets = _count_between(shift, bins, totals, edges, least, greatest)
            if len(buckets.counts) <= MOST_BUCKETS:
                return buckets
            stride *= 2


def with_integers_apart(buckets: Buckets, histogram: Histogram, least: float, greatest: float) -> Buckets:
    """Small integers are mostly categories, such as experts. No bucket that holds one spans another."""
    if not (1 < greatest - least < _MOST_CATEGORIES and least % 1 == 0 and greatest % 1 == 0):
        return buckets
    shift, bins, counts = histogram.arrays()
    if shift or len(bins) > _MOST_CATEGORIES:
        return buckets
    values = lower_edges(bins, shift)
    if (values % 1).any():
        return buckets
    places = buckets.limits[:-1].searchsorted(values, "right")
    lows = np.append(least, buckets.limits)[places]  # The edges of each value's bucket.
    highs = np.append(buckets.limits[:-1], greatest + 0.5)[places]
    cuts_below, cuts_above = values[lows <= values - 1] - 0.5, values[highs > values + 1] + 0.5
    limits = np.union1d(buckets.limits, np.append(cuts_below, cuts_above))
    counted = np.bincount(limits[:-1].searchsorted(values, "right"), counts, len(limits))
    return Buckets(limits, counted.astype(np.float64))


@functools.cache
def tail_steps() -> Floats:
    """The distances of a tail's edges from the span, in cells."""
    steps: Floats = _TAIL_GROWTH * np.expm1(np.arange(1, 700 * _TAIL_GROWTH) / _TAIL_GROWTH)
    return steps


def _spike_width(shift: int, bins: Integers, index: int, value: float) -> float:
    """A thin width for a bin that holds nearly all values."""
    distances = np.abs(lower_edges(bins[max(index - 1, 0) : index + 2], shift) - value)
    gap = float(distances[distances > 0].min(initial=LARGEST))
    return min(max(abs(value), gap) * THIN, gap)


def _pins(shift: int, bins: Integers, cell: float, least: float, greatest: float) -> Integers:
    """Edges on both sides of these bins, further out where a bin is thinner than float32 can tell."""
    starts, ends = lower_edges(bins, shift), np.fmin(lower_edges(bins + 1, shift), greatest)
    margins = np.where(bins == 0, cell, np.abs(starts)) * THIN
    below, above = bins_of(ends - margins, shift), bins_of(starts + margins, shift)
    pins = np.concatenate((np.minimum(bins, below), np.maximum(bins + 1, above)))
    values = lower_edges(pins, shift)
    inside: Integers = pins[(values > least + abs(least) * THIN / 4) & (values < greatest - abs(greatest) * THIN / 4)]
    return inside


def _cell_edges(low: float, width: float, cells: int, stride: int, least: float, greatest: float) -> Floats:
    """Of the span from `low`, and every `stride`-th one of its tails."""
    # In halves, as the distance between two float64 values may overflow.
    scale = 2.0 if max(greatest, -least) > LARGEST / 4 else 1.0
    low, step, least, greatest = low / scale, max(width / scale, SMALLEST), least / scale, greatest / scale
    # Half a cell out, so that a value repeated at either end of the span lies in the middle of its bucket.
    core = low + np.arange(-0.5, cells + 1) * step
    tail = tail_steps()[stride - 1 :: stride]
    left = core[0] - tail[: tail.searchsorted((core[0] - least) / step)][::-1] * step
    right = core[-1] + tail[: tail.searchsorted((greatest - core[-1]) / step)] * step
    edges = np.concatenate((left, core, right))
    # TensorBoard's page loses an end bucket that has next to no width.
    return edges[edges.searchsorted(least + step / 4, "right") : edges.searchsorted(greatest - step / 4)] * scale


def _count_between(
    shift: int, bins: Integers, totals: Integers, edges: Integers, least: float, greatest: float
) -> Buckets:
    edges = edges[edges.searchsorted(bins[0], "right") :]
    below = np.concatenate((totals[:1], totals[bins.searchsorted(edges)], totals[-1:]))
    limits = np.concatenate(((least,), lower_edges(edges, shift), (greatest,)))
    distinct = np.ones(len(limits), bool)
    np.not_equal(limits[1:-1], limits[:-2], out=distinct[1:-1])
    limits, below = limits[distinct], below[distinct]
    # An edge between two empty buckets says nothing.
    useful = np.ones(len(limits), bool)
    np.not_equal(below[2:], below[:-2], out=useful[1:-1])
    limits, below = limits[useful], below[useful]
    return Buckets(limits[1:], (below[1:] - below[:-1]).astype(np.float64))
