"""Joins a histogram's fine bins into the few hundred buckets that are written.

The span between the outer percentiles of TensorBoard's Distributions tab is cut into equal cells. Outside it, cells
grow with the distance, so that an outlier costs two buckets and takes no resolution from the rest.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from .histogram import Histogram
from .keys import Integers, bins_of, lower_edges

_OUTER_PERCENTILE = 0.0668
_CORE_CELLS = 144  # With the wider end buckets, no bucket in the span exceeds 1% of it by more than one bin.
_TAIL_GROWTH = 24  # A tail cell is this many times narrower than its distance from the span.
_MOST_BUCKETS = 400
_LARGEST = float(np.finfo(np.float64).max)


def join_bins(histogram: Histogram, least: float, greatest: float) -> tuple[list[float], list[int]]:
    """Upper edges and counts. A bucket holds its lower edge; the last one, which ends at `greatest`, holds both."""
    totals = np.zeros(len(histogram.counts) + 1, np.int64)
    histogram.counts.cumsum(out=totals[1:])
    if least == greatest:
        return [greatest], [int(totals[-1])]
    with np.errstate(all="ignore"):
        edges = _wanted_edges(histogram, totals, least, greatest)
    while True:
        limits, counts = _count_between(histogram, totals, edges, least, greatest)
        if len(counts) <= _MOST_BUCKETS:
            return limits, counts
        edges = _thin_tails(edges)


_Edges = tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.float64]]  # Left tail, core, right tail.


def _wanted_edges(histogram: Histogram, totals: Integers, least: float, greatest: float) -> _Edges:
    outside = _OUTER_PERCENTILE * int(totals[-1])
    first, last = totals.searchsorted((outside, int(totals[-1]) - outside), "right") - 1
    low, high = lower_edges(histogram.bins[[first, last]], histogram.shift).tolist()
    low = max(low, least)
    if first == last:
        width, core = _spike_width(histogram, int(first), low), _core_steps()[:2]
    else:
        width, core = high / _CORE_CELLS - low / _CORE_CELLS, _core_steps()
    width = max(width, 5e-324)
    # In halves, as the distance between two float64 values may overflow.
    scale = 2.0 if max(greatest, -least) > _LARGEST / 4 else 1.0
    low, step = low / scale, max(width / scale, 5e-324)
    core = low + core * step
    tail = _tail_steps()
    left = core[0] - tail[: tail.searchsorted((core[0] - least / scale) / step)][::-1] * step
    right = core[-1] + tail[: tail.searchsorted((greatest / scale - core[-1]) / step)] * step
    # TensorBoard's page loses an end bucket that has next to no width.
    start, end = least / scale + step / 4, greatest / scale - step / 4
    left, core, right = (
        part[part.searchsorted(start, "right") : part.searchsorted(end)] * scale for part in (left, core, right)
    )
    return left, core, right


def _spike_width(histogram: Histogram, index: int, value: float) -> float:
    """A width for a bin that holds nearly all values: thin, yet not zero when TensorBoard casts it to float32."""
    distances = np.abs(lower_edges(histogram.bins[max(index - 1, 0) : index + 2], histogram.shift) - value)
    gap = float(distances[distances > 0].min(initial=_LARGEST))
    return min(max(abs(value), gap) * 2.0**-20, gap)


def _count_between(
    histogram: Histogram, totals: Integers, edges: _Edges, least: float, greatest: float
) -> tuple[list[float], list[int]]:
    # Each edge moves down to the start of its bin, which keeps the counts exact.
    bins = bins_of(np.concatenate(edges), histogram.shift)
    bins = bins[bins.searchsorted(histogram.bins[0], "right") :]
    below = np.concatenate((totals[:1], totals[histogram.bins.searchsorted(bins)], totals[-1:]))
    limits = np.concatenate(((least,), lower_edges(bins, histogram.shift), (greatest,)))
    distinct = np.ones(len(limits), bool)
    np.not_equal(limits[1:-1], limits[:-2], out=distinct[1:-1])
    limits, below = limits[distinct], below[distinct]
    # An edge between two empty buckets says nothing.
    useful = np.ones(len(limits), bool)
    np.not_equal(below[2:], below[:-2], out=useful[1:-1])
    limits, below = limits[useful], below[useful]
    return limits[1:].tolist(), (below[1:] - below[:-1]).tolist()


def _thin_tails(edges: _Edges) -> _Edges:
    left, core, right = edges
    return left[::-1][1::2][::-1], core, right[1::2]


@functools.cache
def _core_steps() -> NDArray[np.float64]:
    # Half a cell out, so that a value repeated at either end of the span lies in the middle of its bucket.
    return np.arange(_CORE_CELLS + 2, dtype=np.float64) - 0.5


@functools.cache
def _tail_steps() -> NDArray[np.float64]:
    steps: NDArray[np.float64] = _TAIL_GROWTH * np.expm1(np.arange(1, 700 * _TAIL_GROWTH) / _TAIL_GROWTH)
    return steps
