"""The fast kernel's Python side: it compiles the loops on first use, and calls them with memory to work in."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from ..._base import subnormals
from ..._stats import Histogram, Measurement, Moments, Need
from ..._stats.buckets import CORE_CELLS, MOST_BUCKETS, Buckets, tail_steps
from ..._stats.keys import MANTISSA_BITS
from .. import payoff
from ..host import MOST_WIDENED, HostKernel, is_one_plain_piece, job_for_floats, job_for_patterns, pieces
from ..interface import Array, values_by_pattern
from ..payoff import Job
from . import bins, buckets, counting, scanning
from .bins import LONGEST_PACKED, ROOM
from .compiler import compiled, is_cached, vector
from .counting import MARK_BITS
from .scanning import BLOCK, new_misses
from .sweep import LANES, QUEUE, SLOTS

_LONGEST_RUN = 2**31  # The counters have 32 bits.
_COPIED = 2**18  # Values that are copied at a time from a tensor that is changing.
_PADDING = 80  # Keeps the same counter of two tables out of one cache set.
_FREQUENT = 12  # Of 128 sampled values, more than this many equal their neighbour if one value is frequent.


class NumbaKernel(HostKernel):
    """The HostKernel that sums the moments and counts the histogram in one compiled pass, without the GIL."""

    is_quiet = True

    def is_cached(self, job: Job) -> bool:
        return all(is_cached(function, *signature) for function, signature in _signatures(job).items())

    def prepare(self, job: Job) -> None:
        """Compile or load the job's loops now, instead of on first use."""
        loops_of(job)

    def batches(self) -> CompiledBatches:
        return CompiledBatches()

    def sum_squares(self, job: Job, address: int, length: int) -> float:
        """Of the floats at this address, which have the job's type."""
        (loop,) = loops_of(job)
        squares: float = loop(address, length)
        return squares

    def prefers_widening(self, size: int, need: Need) -> bool:
        return size <= MOST_WIDENED

    def measure_each(self, arrays: Sequence[Array], need: Need) -> list[Measurement]:
        if need == Need.MOMENTS:
            return self.measure_together(arrays, self)
        return super().measure_each(arrays, need)

    @subnormals.keeping
    def measure_together(self, arrays: Sequence[Array], other: HostKernel) -> list[Measurement]:
        """The moments of all plain float32 by one compiled call, and those of the rest by the `other` kernel."""
        plain = {place: array.data for place, array in enumerate(arrays) if is_one_plain_piece(array)}
        found = _moments_of_each(plain) if len(plain) > 1 else {}
        return [found.get(place) or other.measure(array, Need.MOMENTS) for place, array in enumerate(arrays)]

    def measure_floats(self, values: NDArray[Any], need: Need) -> Measurement:
        job = job_for_floats(need, len(values), values.itemsize)
        if job.work is payoff.HISTOGRAM:
            return _count_all(values, job)
        (loop,) = loops_of(job)
        if job.work is payoff.SHORT_HISTOGRAM:
            return _measure_short(values, loop)
        return Measurement(Moments._make(loop(values)))

    def widen(self, array: Array) -> NDArray[Any]:
        data, table = array.data, array.pattern_values
        if not (data.flags.c_contiguous and data.flags.aligned and data.dtype.isnative):
            return array.widen()
        patterns, values = data.reshape(-1).view(f"u{data.itemsize}"), np.empty(data.size, np.float32)
        (loop,) = loops_of(job_for_patterns(payoff.WIDENING, patterns))
        loop(patterns, values_by_pattern(data.dtype) if table is None else table, values)
        return values.reshape(data.shape)

    def count_patterns(self, patterns: NDArray[Any]) -> NDArray[np.int64]:
        counts = np.zeros(256**patterns.itemsize, np.int64)
        # Two tables fit the first-level cache. Four are quicker only where one value is frequent, as after a ReLU.
        sample = patterns[:: len(patterns) // 128 | 1]
        has_frequent_value = np.count_nonzero(sample[1:] == sample[:-1]) > _FREQUENT
        (loop,) = loops_of(job_for_patterns(payoff.PATTERNS, patterns))
        for run in pieces(patterns, _LONGEST_RUN):
            tables = np.zeros((4 if has_frequent_value else 2, len(counts) + _PADDING), np.uint32)
            loop(run, tables)
            counts += tables.sum(axis=0, dtype=np.uint32)[: len(counts)]
        return counts


def _moments_of_each(arrays: dict[int, NDArray[Any]]) -> dict[int, Measurement]:
    """By one call, so that the GIL is given up only once."""
    spans = np.array([(data.ctypes.data, data.size) for data in arrays.values()], np.int64)
    results = np.empty((len(spans), len(Moments._fields)))
    (loop,) = loops_of(Job(payoff.MOMENTS_OF_EACH))
    loop(spans, results)
    rows = zip(arrays, results.tolist(), strict=True)
    return {place: Measurement(Moments.of_floats(row)) for place, row in rows}


def _measure_short(values: NDArray[Any], loop: Any) -> Measurement:
    ordered, space = values.copy(), _take_workspace()
    ordered.sort()
    if len(ordered) and math.isnan(ordered[-1]):
        ordered[ordered.searchsorted(np.nan) :] = np.nan  # Widening a signalling NaN would make NumPy warn.
    moments, size = loop(ordered.astype(np.float64, copy=False), space.work, space.packed)
    histogram = Histogram.of_packed(space.packed[:size].tobytes())
    _idle.append(space)
    return Measurement(Moments._make(moments), histogram)


def _count_all(values: NDArray[Any], job: Job) -> Measurement:
    measured, read = _count_run(values[:_LONGEST_RUN], job, 0)
    while read < len(values):
        part, more = _count_run(values[read : read + _LONGEST_RUN], job, measured.histogram.shift)
        measured, read = Measurement.merge([measured, part]), read + more
    return measured


def _count_run(values: NDArray[Any], job: Job, known_shift: int) -> tuple[Measurement, int]:
    """The measurement of the first values, and how many those are."""
    place_window, count_run, pack_table = loops_of(job)
    space = _take_workspace()
    copy = space.copies[values.dtype]
    shift, window = place_window(values, known_shift, copy, space.keys, space.marks)
    fields, read, missed_bins, used = count_run(values, window, shift, space.table, space.misses, copy, space.work)
    moments = Moments._make(fields)
    mantissa = 23 if values.itemsize == 4 else MANTISSA_BITS
    size, counted = pack_table(space.table, window, shift, *used, moments.zeros, mantissa, space.work, space.packed)
    histogram = Histogram.of_packed(space.packed[:size].tobytes())
    if missed_bins:
        bins_missed, counts_missed = space.work[2:4, :missed_bins]
        counted += int(counts_missed.sum())
        misses = Histogram.of_unsorted(bins_missed, counts_missed, shift)
        histogram = Histogram.of_packed(Histogram.merge([histogram, misses]).packed())
    _idle.append(space)
    if counted != moments.finite:  # The tensor has changed between two reads of a block.
        return Measurement.merge([_count_all(piece.copy(), job) for piece in pieces(values[:read], _COPIED)]), read
    return Measurement(moments, histogram), read


@functools.cache
def loops_of(job: Job) -> list[Any]:
    """The job's compiled functions, in the order of `_signatures`."""
    return [compiled(function, *signature) for function, signature in _signatures(job).items()]


def _signatures(job: Job) -> dict[Any, tuple[Any, ...]]:
    """The functions that do a job, each with the types of its arguments."""
    whole, work = numba.int64, numba.int64[:, ::1]
    bytes_out, words_out = vector("u1", writable=True), vector("i8", writable=True)
    match job.work:
        case payoff.RANGE:
            return {scanning.find_range: (vector(job.type_name),)}
        case payoff.MOMENTS:
            return {scanning.find_moments: (vector(job.type_name),)}
        case payoff.MOMENTS_OF_EACH:
            return {scanning.find_moments_of_each: (numba.int64[:, ::1], numba.float64[:, ::1])}
        case payoff.SHORT_HISTOGRAM:
            return {counting.measure_sorted: (vector("f8"), work, bytes_out)}
        case payoff.HISTOGRAM:
            values, copy = vector(job.type_name), vector(job.type_name, writable=True)
            window, table = numba.types.UniTuple(whole, 5), vector("u4", writable=True)
            return {
                counting.place_window: (values, whole, copy, words_out, bytes_out),
                counting.count_run: (values, window, whole, table, words_out, copy, work),
                counting.pack_table: (table, window, whole, whole, whole, whole, whole, work, bytes_out),
            }
        case payoff.WIDENING:
            return {scanning.widen: (vector(job.type_name), vector("f4"), vector("f4", writable=True))}
        case payoff.PATTERNS:
            return {scanning.count_patterns: (vector(job.type_name), numba.uint32[:, ::1])}
        case payoff.SQUARES | payoff.NARROW_SQUARES:
            return {scanning.SUM_SQUARES[job.type_name]: (whole, whole)}
        case payoff.FLUSHING:
            packed, words, floats, floats_out = vector("u1"), vector("i8"), vector("f8"), vector("f8", writable=True)
            return {
                bins.merge_groups: (packed, words, words, work, bytes_out, words_out),
                buckets.join_all: (packed, words, floats, floats, work, words_out, floats_out, words_out),
            }
    raise LookupError(f"there are no loops for {job.work.name}")


class CompiledBatches:
    """A flush's work on many histograms, in one compiled call. Making one compiles the loops; using it never does.

    Each time a background thread takes the GIL back, the training loop loses far more than a histogram's worth of time.
    """

    def __init__(self) -> None:
        self._merge, self._join = loops_of(Job(payoff.FLUSHING))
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
        joined, start = [], 0
        for size in sizes.tolist():
            middle, end = start + size, start + 2 * size
            joined.append(Buckets(limits=results[start:middle], counts=results[middle:end]))
            start = end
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
        padding = -table[SLOTS:].ctypes.data % 64 // table.itemsize  # So that the queue starts a cache line.
        self.table = table[padding:]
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
