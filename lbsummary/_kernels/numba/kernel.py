"""The fast kernel: compiles the loops on first use, and calls them."""

import functools
import hashlib
import inspect
import types
from typing import Any

import llvmlite.binding
import numba
import numpy as np
from numpy.typing import NDArray

from ..._stats import Histogram, Measurement, Moments, Need
from ..host import HostKernel
from ..window import LONGEST_RUN, WIDTH, Window, measure_in_windows
from . import loops, sweep
from .sweep import BUSIEST_SLOT, LANES, SLOTS, ZERO_SLOT

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set")

_PADDING = 80  # Keeps the same counter of two tables out of one cache set.


class NumbaKernel(HostKernel):
    """Sums the moments and counts the histogram in one compiled pass, without the GIL."""

    name = "numba"

    def measure_floats(self, values: NDArray[Any], need: Need) -> Measurement:
        if need < Need.HISTOGRAM:
            return Measurement(_scan(values, need, None, None, (0,) * len(Window._fields))[2])
        return measure_in_windows(values, _count_run)

    def count_patterns(self, patterns: NDArray[Any]) -> NDArray[np.int64]:
        counts = np.zeros(256**patterns.itemsize, np.int64)
        for start in range(0, len(patterns), LONGEST_RUN):
            tables = np.zeros((4, len(counts) + _PADDING), np.uint32)
            _pattern_loop(patterns.dtype)(patterns[start : start + LONGEST_RUN], tables)
            counts += tables.sum(axis=0, dtype=np.uint32)[: len(counts)]
        return counts


def _scan(values: NDArray[Any], need: Need, *counting: Any) -> tuple[int, int, Moments]:
    origin = np.zeros(1)
    read, stray_bins, finite, *rest = _scan_loop(values.dtype, need)(values, origin if need else None, *counting)
    return read, stray_bins, Moments(finite, float(origin[0]), *rest)


def _count_run(values: NDArray[Any], window: Window) -> tuple[int, Measurement]:
    table, strays = np.zeros(SLOTS, np.uint32), np.zeros((2**loops.STRAY_BITS, 2), np.int64)
    read, stray_bins, moments = _scan(values, Need.HISTOGRAM, table, strays, tuple(window))
    table[window.busiest_slot] += table[BUSIEST_SLOT : BUSIEST_SLOT + LANES].sum()
    zeros = int(table[ZERO_SLOT : ZERO_SLOT + LANES].sum())
    bins, counts = strays[(strays[:, 1] != 0).nonzero()[0] if stray_bins else slice(0)].T
    histogram = window.histogram(table, values.dtype, zeros, Histogram(window.key_shift, bins, counts))
    return read, Measurement(moments, histogram)


@functools.cache
def _scan_loop(dtype: np.dtype[Any], need: Need) -> Any:
    origin = numba.float64[::1] if need else numba.none
    tables = (numba.uint32[::1], numba.int64[:, ::1]) if need == Need.HISTOGRAM else (numba.none, numba.none)
    return _compile(
        loops.scan, _vector_of(dtype), origin, *tables, numba.types.UniTuple(numba.int64, len(Window._fields))
    )


@functools.cache
def _pattern_loop(dtype: np.dtype[Any]) -> Any:
    return _compile(loops.count_patterns, _vector_of(dtype), numba.uint32[:, ::1])


def _vector_of(dtype: np.dtype[Any]) -> Any:
    return numba.types.Array(numba.from_dtype(dtype), 1, "C", readonly=True)


def _compile(function: Any, *signature: Any) -> Any:
    # Numba numbers a function's cache files in order of arrival, so ranks that compile different variants at once
    # can swap them. A name for each signature, processor and source gives every variant files of its own.
    identity = (signature, WIDTH, numba.__version__, llvmlite.binding.get_host_cpu_features().flatten())
    variant = types.FunctionType(function.__code__, function.__globals__)
    try:
        digest = hashlib.sha256(repr((identity, inspect.getsource(sweep))).encode()).hexdigest()
        variant.__qualname__ = f"{function.__name__}_{digest[:16]}"
        return numba.njit(signature, nogil=True, cache=True)(variant)
    except Exception:  # The cache is read-only, full or damaged; a true compile error comes again.
        return numba.njit(signature, nogil=True)(variant)
