"""The kernel that needs only NumPy. It also serves small tensors, which would gain nothing from compiled code."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._stats import EMPTY_HISTOGRAM, Measurement, Moments, Need
from .block import measure_block
from .host import HostKernel
from .window import WIDTH, Window, measure_in_windows

_BLOCK = 2**16  # With its float64 copy, a block stays in the second-level cache.
_MOST_UNMERGED = 16


class NumpyKernel(HostKernel):
    """Sorts short vectors, and counts long ones in a window with `np.bincount`."""

    name = "numpy"

    def measure_floats(self, values: NDArray[Any], need: Need) -> Measurement:
        if len(values) <= _BLOCK:
            return measure_block(values, need)
        if need == Need.HISTOGRAM:
            return measure_in_windows(values, _count_run)
        blocks = (values[at : at + _BLOCK] for at in range(0, len(values), _BLOCK))
        return Measurement.merge([measure_block(block, need) for block in blocks])

    def count_patterns(self, patterns: NDArray[Any]) -> NDArray[np.int64]:
        counts = np.zeros(256**patterns.itemsize, np.int64)
        for start in range(0, len(patterns), 4 * _BLOCK):
            counts += np.bincount(patterns[start : start + 4 * _BLOCK], minlength=len(counts))
        return counts


def _count_run(values: NDArray[Any], window: Window) -> tuple[int, Measurement]:
    moments = Moments()
    table, strays = np.zeros(2 * WIDTH + 2, np.int64), [Measurement()]
    for start in range(0, len(values), _BLOCK):
        block = values[start : start + _BLOCK].copy()
        moments = moments.merge(of_block := measure_block(block, Need.MOMENTS).moments)
        slots = _slots_of(block, window)
        counts = np.bincount(slots)
        table[: len(counts)] += counts
        if int(counts[2 * WIDTH :].sum()) > of_block.zeros:
            outside = block.compress((slots >= 2 * WIDTH) & (block != 0))
            strays.append(measure_block(outside, Need.HISTOGRAM, window.key_shift))
            strays = strays if len(strays) <= _MOST_UNMERGED else [Measurement.merge(strays)]
    counted = Measurement(moments, window.histogram(table, values.dtype, moments.zeros, EMPTY_HISTOGRAM))
    return len(values), Measurement.merge([counted, Measurement(Moments(), Measurement.merge(strays).histogram)])


def _slots_of(block: NDArray[Any], window: Window) -> NDArray[Any]:
    """The two slots past the window are for strays and zeros."""
    signed, unsigned = block.view(f"i{block.itemsize}"), block.view(f"u{block.itemsize}")
    places = unsigned << 1
    places >>= window.shift + 1
    places -= places.dtype.type(window.start)
    if window.off_grid:
        places |= (unsigned & places.dtype.type(window.off_grid) != 0) * places.dtype.type(WIDTH)
    slots: NDArray[Any] = places.clip(places.dtype.type(0), places.dtype.type(WIDTH), out=places).view(signed.dtype)
    slots += slots
    slots -= signed >> (8 * block.itemsize - 1)
    return slots
