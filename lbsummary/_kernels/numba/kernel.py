"""The fast kernel's Python side: it compiles the loops on first use, and calls them with memory to work in."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from ..._base import subnormals
from ..._stats import Histogram, Measurement, Moments, Need
from ..._stats.buckets import CORE_CELLS, MOST_BUCKETS, Buckets, tail_steps
from ..._stats.keys import MANTISSA_BITS
from ..host import HostKernel, is_one_plain_piece, pieces
from ..interface import Array, values_by_pattern
from ..numpy import NumpyKernel
from . import bins, buckets, counting, scanning
from .bins import LONGEST_PACKED, ROOM
from .compiler import compiled, end_rest, is_ready, vector
from .counting import MARK_BITS
from .scanning import BLOCK, new_misses
from .sweep import LANES, QUEUE, SLOTS

SORTED = 4000  # Up to this many values, a sort of all is quicker than a sample and a table.
_LONGEST_RUN = 2**31  # The counters have 32 bits.
_COPIED = 2**18  # Values that are copied at a time from a tensor that is changing.
_PADDING = 80  # Keeps the same counter of two tables out of one cache set.
_WORK = numba.int64[:, ::1]


class NumbaKernel(HostKernel):
    """The HostKernel that sums the moments and counts the histogram in one compiled pass, without the GIL."""

    is_quiet = True
    most_widened = 2**19
    end_rest = staticmethod(end_rest)

    def __init__(self, is_gradual: bool = False) -> None:
        """If it `is_gradual`, NumPy stands in for the loops that are not compiled yet, instead of all waiting."""
        self._is_ready = is_ready if is_gradual else lambda *_: True

    @functools.cached_property
    def gradual(self) -> NumbaKernel:
        return NumbaKernel(is_gradual=True)

    def prepare_batches(self) -> CompiledBatches | None:
        """Compile the loops that do not depend on a tensor's type. None if that is put off."""
        return CompiledBatches() if self._is_ready(CompiledBatches) else None

    def squares_loop(self) -> Callable[[int, int], float] | None:
        """The compiled `scanning.sum_squares`, or None if that is put off."""
        return _squares_loop() if self._is_ready(_squares_loop) else None

    @subnormals.keeping
    def measure_each(self, arrays: Sequence[Array], need: Need) -> list[Measurement]:
        plain = {
            at: array.data for at, array in enumerate(arrays) if need == Need.MOMENTS and is_one_plain_piece(array)
        }
        found = _moments_of_each(plain) if len(plain) > 1 and self._is_ready(_each_loop) else {}
        return [found.get(at) or self.measure(array, need) for at, array in enumerate(arrays)]

    def measure_floats(self, values: NDArray[Any], need: Need) -> Measurement:
        if need < Need.HISTOGRAM:
            if self._is_ready(_scan_loop, values.dtype, need):
                return Measurement(Moments._make(_scan_loop(values.dtype, need)(values)))
        elif len(values) <= SORTED:
            if self._is_ready(_sorted_loop):
                return _measure_short(values)
        elif self._is_ready(_counting_loops, values.dtype):
            return _count_all(values)
        with np.errstate(all="ignore"):
            return NumpyKernel().measure_floats(values, need)

    def widen(self, array: Array) -> NDArray[Any]:
        data, table = array.data, array.pattern_values
        if not (data.flags.c_contiguous and data.flags.aligned and data.dtype.isnative):
            return array.widen()
        patterns, values = data.reshape(-1).view(f"u{data.itemsize}"), np.empty(data.size, np.float32)
        _widening_loop(patterns.dtype)(patterns, values_by_pattern(data.dtype) if table is None else table, values)
        return values.reshape(data.shape)

    def count_patterns(self, patterns: NDArray[Any]) -> NDArray[np.int64]:
        counts = np.zeros(256**patterns.itemsize, np.int64)
        # Two tables fit the first-level cache. Four are quicker only where one value is frequent, as after a ReLU.
        sample = patterns[:: len(patterns) // 128 | 1]
        repeats = np.count_nonzero(sample[1:] == sample[:-1]) > 12
        for run in pieces(patterns, _LONGEST_RUN):
            tables = np.zeros((4 if repeats else 2, len(counts) + _PADDING), np.uint32)
            _pattern_loop(patterns.dtype)(run, tables)
            counts += tables.sum(axis=0, dtype=np.uint32)[: len(counts)]
        return counts


def _moments_of_each(arrays: dict[int, NDArray[Any]]) -> dict[int, Measurement]:
    """By one call, so that the GIL is given up only once."""
    spans = np.array([(data.ctypes.data, data.size) for data in arrays.values()], np.int64)
    _each_loop()(spans, results := np.empty((len(spans), len(Moments._fields))))
    return {
        at: Measurement(Moments._make((int(row[0]), *row[1:6], *map(int, row[6:]))))
        for at, row in zip(arrays, results.tolist(), strict=True)
    }


def _measure_short(values: NDArray[Any]) -> Measurement:
    ordered, space = values.copy(), _take_workspace()
    ordered.sort()
    if math.isnan(ordered[-1] if len(ordered) else 0):
        ordered[ordered.searchsorted(np.nan) :] = np.nan  # Widening a signalling NaN would make NumPy warn.
    moments, size = _sorted_loop()(ordered.astype(np.float64, copy=False), space.work, space.packed)
    histogram = Histogram.of_packed(space.packed[:size].tobytes())
    _idle.append(space)
    return Measurement(Moments._make(moments), histogram)


def _count_all(values: NDArray[Any]) -> Measurement:
    measured, read = _count_run(values[:_LONGEST_RUN], 0)
    while read < len(values):
        part, more = _count_run(values[read : read + _LONGEST_RUN], measured.histogram.shift)
        measured, read = Measurement.merge([measured, part]), read + more
    return measured


def _count_run(values: NDArray[Any], known_shift: int) -> tuple[Measurement, int]:
    """The measurement of the first values, and how many those are."""
    (place_window, count_run, pack_table), space = _counting_loops(values.dtype), _take_workspace()
    copy = space.copies[values.dtype]
    shift, window = place_window(values, known_shift, copy, space.keys, space.marks)
    fields, read, missed_bins, used = count_run(values, window, shift, space.table, space.misses, copy, space.work)
    moments, mantissa = Moments._make(fields), 23 if values.itemsize == 4 else MANTISSA_BITS
    size, counted = pack_table(space.table, window, shift, *used, moments.zeros, mantissa, space.work, space.packed)
    histogram = Histogram.of_packed(space.packed[:size].tobytes())
    if missed_bins:
        counted += int(space.work[3, :missed_bins].sum())
        misses = Histogram.of_unsorted(space.work[2, :missed_bins], space.work[3, :missed_bins], shift)
        histogram = Histogram.of_packed(Histogram.merge([histogram, misses]).packed())
    _idle.append(space)
    if counted != moments.finite:  # The tensor has changed between two reads of a block.
        return Measurement.merge([_count_all(piece.copy()) for piece in pieces(values[:read], _COPIED)]), read
    return Measurement(moments, histogram), read


@functools.cache
def _scan_loop(dtype: np.dtype[Any], need: Need) -> Any:
    return compiled(scanning.find_moments if need else scanning.find_range, vector(dtype))


@functools.cache
def _squares_loop() -> Any:
    return compiled(scanning.sum_squares, numba.int64, numba.int64)


@functools.cache
def _each_loop() -> Any:
    return compiled(scanning.find_moments_of_each, numba.int64[:, ::1], numba.float64[:, ::1])


@functools.cache
def _sorted_loop() -> Any:
    return compiled(counting.measure_sorted, vector("f8"), _WORK, vector("u1", True))


@functools.cache
def _counting_loops(dtype: np.dtype[Any]) -> tuple[Any, Any, Any]:
    values, whole, window = vector(dtype), numba.int64, numba.types.UniTuple(numba.int64, 5)
    table, words, data = vector("u4", True), vector("i8", True), vector("u1", True)
    return (
        compiled(counting.place_window, values, whole, vector(dtype, True), words, data),
        compiled(counting.count_run, values, window, whole, table, words, vector(dtype, True), _WORK),
        compiled(counting.pack_table, table, window, whole, whole, whole, whole, whole, _WORK, data),
    )


@functools.cache
def _widening_loop(dtype: np.dtype[Any]) -> Any:
    return compiled(scanning.widen, vector(dtype), vector("f4"), vector("f4", True))


@functools.cache
def _pattern_loop(dtype: np.dtype[Any]) -> Any:
    return compiled(scanning.count_patterns, vector(dtype), numba.uint32[:, ::1])


class CompiledBatches:
    """A flush's work on many histograms, in one compiled call. Making one compiles the loops; using it never does.

    Each time a background thread takes the GIL back, the training loop loses far more than a histogram's worth of time.
    """

    def __init__(self) -> None:
        _sorted_loop()  # For the small tensors, which come to this kernel from now on.
        data, numbers, floats, results = vector("u1"), vector("i8"), vector("f8"), vector("i8", True)
        self._merge = compiled(bins.merge_groups, data, numbers, numbers, _WORK, vector("u1", True), results)
        self._join = compiled(
            buckets.join_all, data, numbers, floats, floats, _WORK, results, vector("f8", True), results
        )
        self._tail = tail_steps()

    def merge(self, groups: Sequence[Sequence[Histogram]]) -> list[Histogram]:
        """The merge of each group. No part may be empty."""
        packed, starts = _joined([part for group in groups for part in group])
        group_ends = np.array([*itertools.accumulate(map(len, groups))], np.int64)
        merged, ends = np.empty(len(groups) * LONGEST_PACKED, np.uint8), np.empty(len(groups), np.int64)
        space = _take_workspace()
        self._merge(packed, starts, group_ends, space.work, merged, ends)
        _idle.append(space)
        view = merged.data
        return [Histogram.of_packed(view[a:b].tobytes()) for a, b in itertools.pairwise([0, *ends.tolist()])]

    def join(self, measurements: Sequence[Measurement]) -> list[Buckets]:
        """The buckets of each. Each must have finite elements."""
        packed, starts = _joined([histogram for _, histogram in measurements])
        ranges = np.array([end for moments, _ in measurements for end in (moments.least, moments.greatest)], np.float64)
        results, sizes = np.empty(len(starts) * 2 * MOST_BUCKETS), np.empty(len(starts), np.int64)
        space, edges = _take_workspace(), np.empty(2 * len(self._tail) + CORE_CELLS + 3, np.int64)
        self._join(packed, starts, ranges, self._tail, space.work, edges, results, sizes)
        _idle.append(space)
        joined, end = [], 0
        for size in sizes.tolist():
            middle, end = end + size, end + 2 * size
            joined.append(Buckets(results[middle - size : middle], results[middle:end]))
        return joined


def _joined(histograms: list[Histogram]) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """All their bytes, and where each begins."""
    parts = [histogram.packed() for histogram in histograms]
    starts = np.array([0, *itertools.accumulate(map(len, parts))], np.int64)[:-1]
    return np.frombuffer(b"".join(parts), np.uint8), starts


class _Workspace:
    """The memory that the compiled loops work in, about 2 MiB. It is kept, as fresh pages cost more than the work.

    Each call leaves its tables empty, whatever it has read.
    """

    def __init__(self) -> None:
        table = np.zeros(SLOTS + QUEUE + LANES, np.uint32)
        self.table = table[-table[SLOTS:].ctypes.data % 64 // 4 :]  # The queue, at its end, starts a cache line.
        self.misses = new_misses()
        self.work, self.packed = np.empty((6, ROOM + 72), np.int64), np.empty(LONGEST_PACKED, np.uint8)
        self.keys, self.marks = self.work[0], np.zeros(2**MARK_BITS, np.uint8)
        self.copies = {np.dtype(dtype): np.empty(BLOCK, dtype) for dtype in (np.float32, np.float64)}


_idle: list[_Workspace] = []


def _take_workspace() -> _Workspace:
    """Safe on any thread and in a signal handler. After an exception it is dropped, as its tables may hold counts."""
    try:
        return _idle.pop()
    except IndexError:
        return _Workspace()
