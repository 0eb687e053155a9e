"""The fast kernel: compiles the loops on first use, and steers their counting window."""

import functools
import hashlib
import inspect
import types
from typing import Any

import llvmlite.binding
import numba
import numpy as np
from numpy.typing import NDArray

from .._histogram import Histogram, keys_of
from .._measurement import Measurement, Need
from .._moments import Moments
from . import loops, numpy_kernel, sweep
from .sweep import SLOTS, STRAY_SLOT, WINDOW, ZERO_SLOT

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set")

_FIRST_LOOK = 2**14  # Values that are sorted to place the first window.
_RUN_GROWTH = 32  # The window is placed anew each time this many times more values have been seen.
_LONGEST_RUN = 2**31  # The counters have 32 bits.
_PADDING = 80  # Keeps the same counter of two tables out of one cache set.


def measure_floats(values: NDArray[Any], need: Need) -> Measurement:
    """Measure a contiguous vector of native float32 or float64."""
    if need < Need.HISTOGRAM:
        return Measurement(_scan(values, need, None, None, 0, 0, 0)[1])
    done = min(_FIRST_LOOK, len(values))
    seen = numpy_kernel.measure_floats(values[:done], need)
    while done < len(values):
        run = values[done : done + min(done * _RUN_GROWTH, _LONGEST_RUN)]
        read, part = _count_run(run, seen.histogram)
        done += read
        seen = Measurement.merge([seen, part])
    return seen


def count_patterns(patterns: NDArray[Any]) -> NDArray[np.int64]:
    """How often each value occurs in a vector of uint8 or uint16."""
    counts = np.zeros(256**patterns.itemsize, np.int64)
    for start in range(0, len(patterns), _LONGEST_RUN):
        tables = np.zeros((4, len(counts) + _PADDING), np.uint32)
        _pattern_loop(patterns.dtype)(patterns[start : start + _LONGEST_RUN], tables)
        counts += tables.sum(axis=0, dtype=np.uint32)[: len(counts)]
    return counts


def _scan(values: NDArray[Any], need: Need, *counting: Any) -> tuple[int, Moments]:
    origin = np.zeros(1)
    read, finite, *rest = _scan_loop(values.dtype, need)(values, origin if need else None, *counting)
    return read, Moments(finite, float(origin[0]), *rest)


def _count_run(values: NDArray[Any], seen: Histogram) -> tuple[int, Measurement]:
    """Count at the shift that the values seen so far have reached: the whole tensor's can only be greater."""
    unsigned = np.dtype(f"u{values.itemsize}")
    limits = np.finfo(values.dtype)
    # The same shift for the values' own bits, or a finer one: the window must fit between zero and infinity.
    shift = min(max(seen.shift - (52 - limits.nmant), 0), limits.bits - 1 - WINDOW.bit_length())
    start = _place_window(seen, values.dtype, shift)
    table, strays = np.zeros(SLOTS, np.uint32), np.zeros((2**loops.STRAY_BITS, 2), np.int64)
    read, moments = _scan(values, Need.HISTOGRAM, table, strays, seen.shift, shift, start)

    slots = (table[:STRAY_SLOT] != 0).nonzero()[0]
    is_negative = (slots & 1).astype(bool)
    slots = np.concatenate((slots[is_negative][::-1], slots[~is_negative]))
    members = (((slots >> 1) + start) << shift).astype(unsigned).view(values.dtype) * (1 - 2 * (slots & 1))
    strays = strays[(strays[:, 1] != 0).nonzero()[0]]
    zeros = int(table[ZERO_SLOT:].sum())
    bins, counts = [keys_of(members) >> seen.shift, strays[:, 0]], [table[slots], strays[:, 1]]
    if zeros:
        bins.append(np.array([0]))
        counts.append(np.array([zeros]))
    zeros += int(np.count_nonzero(values[read - read % sweep.LANES : read] == 0))  # The last few went to the strays.
    histogram = Histogram.of_unsorted(np.concatenate(bins), np.concatenate(counts), seen.shift)
    return read, Measurement(moments._replace(zeros=zeros), histogram)


def _place_window(seen: Histogram, dtype: np.dtype[Any], shift: int) -> int:
    """The first of the shifted magnitudes that the table counts: around all that were seen, else around most."""
    nonzero = seen.bins != 0
    magnitudes = np.abs(seen.lower_edges(seen.bins[nonzero])).astype(dtype).view(f"i{dtype.itemsize}") >> shift
    start = 0
    if len(magnitudes):
        low, high = int(magnitudes.min()), int(magnitudes.max())
        if high - low < WINDOW:
            start = (low + high - WINDOW) // 2 + 1
        else:
            order = magnitudes.argsort()
            totals = seen.counts[nonzero][order].cumsum()
            start = int(magnitudes[order[totals.searchsorted(totals[-1] / 2)]]) - WINDOW // 2
    # Float32 subnormals are spaced unlike their float64 keys. They stay outside, as do Inf and NaN.
    limits = np.finfo(dtype)
    first_normal, infinity = (1 << limits.nmant) >> shift, ((2 * limits.maxexp - 1) << limits.nmant) >> shift
    return int(max(min(start, infinity - WINDOW), first_normal))


@functools.cache
def _scan_loop(dtype: np.dtype[Any], need: Need) -> Any:
    origin = numba.float64[::1] if need else numba.none
    tables = (numba.uint32[::1], numba.int64[:, ::1]) if need == Need.HISTOGRAM else (numba.none, numba.none)
    return _compile(loops.scan, _vector_of(dtype), origin, *tables, numba.int64, numba.int64, numba.int64)


@functools.cache
def _pattern_loop(dtype: np.dtype[Any]) -> Any:
    return _compile(loops.count_patterns, _vector_of(dtype), numba.uint32[:, ::1])


def _vector_of(dtype: np.dtype[Any]) -> Any:
    return numba.types.Array(numba.from_dtype(dtype), 1, "C", readonly=True)


def _compile(function: Any, *signature: Any) -> Any:
    # Numba numbers a function's cache files in order of arrival, so ranks that compile different variants at once
    # can swap them. A name for each signature, processor and source gives every variant files of its own.
    identity = (signature, numba.__version__, llvmlite.binding.get_host_cpu_features().flatten())
    variant = types.FunctionType(function.__code__, function.__globals__)
    try:
        digest = hashlib.sha256(repr((identity, inspect.getsource(sweep))).encode()).hexdigest()
        variant.__qualname__ = f"{function.__name__}_{digest[:16]}"
        return numba.njit(signature, nogil=True, cache=True)(variant)
    except Exception:  # The cache is read-only, full or damaged; a true compile error comes again.
        return numba.njit(signature, nogil=True)(variant)
