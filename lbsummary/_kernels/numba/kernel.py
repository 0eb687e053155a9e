"""The fast kernel: compiles the loops on first use, and calls them."""

import functools
import math
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from ..._stats import Histogram, Measurement, Moments, Need
from ..._stats.keys import MANTISSA_BITS
from ..array import Array, values_by_pattern
from ..host import HostKernel
from . import counting, placing, scanning
from .batches import WORK, CompiledBatches
from .compiler import compiled, vector
from .workspace import borrow, give_back

SORTED = 4000  # Up to this many values, a sort of all is quicker than a sample and a table.
_LONGEST_RUN = 2**31  # The counters have 32 bits.
_PADDING = 80  # Keeps the same counter of two tables out of one cache set.


class NumbaKernel(HostKernel):
    """Sums the moments and counts the histogram in one compiled pass, without the GIL."""

    name = "numba"
    is_quiet = True
    most_widened = 2**19

    def prepare_batches(self) -> CompiledBatches:
        """Compile the loops that do not depend on a tensor's type."""
        _sorted_loop()
        return CompiledBatches()

    def measure_floats(self, values: NDArray[Any], need: Need) -> Measurement:
        if need < Need.HISTOGRAM:
            return Measurement(Moments._make(_scan_loop(values.dtype, need)(values)))
        if len(values) <= SORTED:
            return _measure_short(values)
        measured, read = _count_run(values[:_LONGEST_RUN], 0)
        while read < len(values):
            part, more = _count_run(values[read : read + _LONGEST_RUN], measured.histogram.shift)
            measured, read = Measurement.merge([measured, part]), read + more
        return measured

    def widen(self, array: Array) -> NDArray[Any]:
        data, table = array.data, array.pattern_values
        if not (data.flags.c_contiguous and data.flags.aligned and data.dtype.isnative):
            return array.widen()
        patterns, values = data.reshape(-1).view(f"u{data.itemsize}"), np.empty(data.size, np.float32)
        _widening_loop(patterns.dtype)(patterns, values_by_pattern(data.dtype) if table is None else table, values)
        return values.reshape(data.shape)

    def count_patterns(self, patterns: NDArray[Any]) -> NDArray[np.int64]:
        counts = np.zeros(256**patterns.itemsize, np.int64)
        for start in range(0, len(patterns), _LONGEST_RUN):
            tables = np.zeros((4, len(counts) + _PADDING), np.uint32)
            _pattern_loop(patterns.dtype)(patterns[start : start + _LONGEST_RUN], tables)
            counts += tables.sum(axis=0, dtype=np.uint32)[: len(counts)]
        return counts


def _measure_short(values: NDArray[Any]) -> Measurement:
    ordered, space = values.copy(), borrow()
    ordered.sort()
    if math.isnan(ordered[-1] if len(ordered) else 0):
        ordered[ordered.searchsorted(np.nan) :] = np.nan  # Widening a signalling NaN would make NumPy warn.
    moments, size = _sorted_loop()(ordered.astype(np.float64, copy=False), space.work, space.packed)
    histogram = Histogram.of_packed(space.packed[:size].tobytes())
    give_back(space)
    return Measurement(Moments._make(moments), histogram)


def _count_run(values: NDArray[Any], known_shift: int) -> tuple[Measurement, int]:
    """The measurement of the first values, and how many those are."""
    (place_window, count_run, pack_table), space = _counting_loops(values.dtype), borrow()
    copy = space.copies[values.dtype]
    shift, window = place_window(values, known_shift, copy, space.keys, space.marks)
    fields, read, stray_bins, used = count_run(values, window, shift, space.table, space.strays, copy, space.work)
    moments, mantissa = Moments._make(fields), 23 if values.itemsize == 4 else MANTISSA_BITS
    size = pack_table(space.table, window, shift, *used, moments.zeros, mantissa, space.work, space.packed)
    histogram = Histogram.of_packed(space.packed[:size].tobytes())
    if stray_bins:
        strays = Histogram.of_unsorted(space.work[2, :stray_bins], space.work[3, :stray_bins], shift)
        histogram = Histogram.of_packed(Histogram.merge([histogram, strays]).packed())
    give_back(space)
    return Measurement(moments, histogram), read


@functools.cache
def _scan_loop(dtype: np.dtype[Any], need: Need) -> Any:
    return compiled(scanning.find_moments if need else scanning.find_range, vector(dtype))


@functools.cache
def _sorted_loop() -> Any:
    return compiled(counting.measure_sorted, vector("f8"), WORK, vector("u1", True))


@functools.cache
def _counting_loops(dtype: np.dtype[Any]) -> tuple[Any, Any, Any]:
    values, whole, window = vector(dtype), numba.int64, numba.types.UniTuple(numba.int64, 5)
    table, words, data = vector("u4", True), vector("i8", True), vector("u1", True)
    return (
        compiled(placing.place_window, values, whole, vector(dtype, True), words, data),
        compiled(counting.count_run, values, window, whole, table, words, vector(dtype, True), WORK),
        compiled(counting.pack_table, table, window, whole, whole, whole, whole, whole, WORK, data),
    )


@functools.cache
def _widening_loop(dtype: np.dtype[Any]) -> Any:
    return compiled(scanning.widen, vector(dtype), vector("f4"), vector("f4", True))


@functools.cache
def _pattern_loop(dtype: np.dtype[Any]) -> Any:
    return compiled(scanning.count_patterns, vector(dtype), numba.uint32[:, ::1])
