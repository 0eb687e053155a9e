"""How both kernels make a large vector's histogram: most values are counted in a table, which covers a window.

A sample, and later the values seen so far, tell where to put the window, and a shift that the whole vector's histogram
must reach. Values that miss the window, the strays, are counted more slowly: a poor window costs time, never accuracy.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._stats import Histogram, Measurement
from .._stats.keys import Integers, bins_of, lower_edges, own_shift

WIDTH = 2**14  # Shifted magnitudes in the table. Each has two slots: positive, then negative.
LONGEST_RUN = 2**31  # The compiled kernel's counters have 32 bits.

_SAMPLE = 2**13  # Values that are sorted to place the first window.
_FIRST_RUN = 2**22
_RUN_GROWTH = 32  # The window is placed anew each time this many times more values have been seen.


class Window(NamedTuple):
    """A value's place is (its bits without the sign >> shift) - start."""

    key_shift: int  # That of the Histogram.
    shift: int
    start: int
    off_grid: int  # A value with any of these bits is a stray.
    busiest_slot: int  # One that takes a large share of the values, or 0.

    def histogram(self, table: NDArray[Any], dtype: np.dtype[Any], zeros: int, strays: Histogram) -> Histogram:
        """`strays` is at `key_shift`, in any order."""
        positive, negative = ((table[sign : 2 * WIDTH : 2] != 0).nonzero()[0] for sign in (0, 1))
        places = np.concatenate((negative[::-1], positive))
        values = ((places + self.start) << self.shift).astype(f"i{dtype.itemsize}").view(dtype)
        values[: len(negative)] *= -1
        slots = 2 * places
        slots[: len(negative)] += 1
        bins, counts = bins_of(values, self.key_shift), table[slots].astype(np.int64)
        if zeros:
            bins, counts = np.insert(bins, len(negative), 0), np.insert(counts, len(negative), zeros)
        if not strays:
            return Histogram.of_sorted(bins, counts, self.key_shift)
        return Histogram.merge([Histogram(self.key_shift, bins, counts), strays])


def measure_in_windows(
    values: NDArray[Any], count_run: Callable[[NDArray[Any], Window], tuple[int, Measurement]]
) -> Measurement:
    """`count_run` measures the start of a run, and says how many values that was."""
    # An odd stride, so that the sample is not one column of a matrix.
    sample = np.sort(values[:: len(values) // _SAMPLE | 1])
    guide = Histogram.of_sorted(bins_of(sample[np.isfinite(sample)]))
    done, seen = 0, list[Measurement]()
    while done < len(values):
        run = values[done : done + min(max(done * _RUN_GROWTH, _FIRST_RUN), LONGEST_RUN)]
        read, part = count_run(run, _place(guide, values.dtype))
        done, seen = done + read, [Measurement.merge([*seen, part])]
        guide = seen[0].histogram
    return Measurement.merge(seen)


def _place(seen: Histogram, dtype: np.dtype[Any]) -> Window:
    limits = np.finfo(dtype)
    nonzero = seen.bins != 0
    edges, counts = lower_edges(seen.bins[nonzero], seen.shift).astype(dtype), seen.counts[nonzero]
    magnitudes = np.abs(edges).view(f"i{dtype.itemsize}").astype(np.int64)
    if seen.shift:
        shift = own_shift(seen.shift, limits.nmant)
    else:  # Few distinct values, so far. Whole numbers and widened bfloat16 have low bits that are always 0.
        used = int(np.bitwise_or.reduce(magnitudes, initial=1 << limits.nmant))
        shift = (used & -used).bit_length() - 1
    shift = min(shift, limits.bits - 1 - WIDTH.bit_length())  # The window must fit between zero and infinity.
    magnitudes >>= shift
    # Float32 subnormals are spaced unlike their float64 keys. They stay outside, as do Inf and NaN.
    first_normal, infinity = (1 << limits.nmant) >> shift, ((2 * limits.maxexp - 1) << limits.nmant) >> shift
    start = max(min(_start_around(magnitudes, counts), infinity - WIDTH), first_normal)
    slot = 0
    if len(counts) and counts[busiest := counts.argmax()] > seen.counts.sum() / 8:
        slot = 2 * (int(magnitudes[busiest]) - start) + int(edges[busiest] < 0)
    return Window(seen.shift, shift, start, 0 if seen.shift else (1 << shift) - 1, slot if 0 < slot < 2 * WIDTH else 0)


def _start_around(magnitudes: Integers, counts: Integers) -> int:
    """The start of a window that holds all these magnitudes, or else one that is centred on their median."""
    if not len(magnitudes):
        return 0
    low, high = int(magnitudes.min()), int(magnitudes.max())
    if high - low < WIDTH:
        return (low + high - WIDTH) // 2 + 1
    order = magnitudes.argsort()
    totals = counts[order].cumsum()
    return int(magnitudes[order[totals.searchsorted(totals[-1] / 2)]]) - WIDTH // 2
