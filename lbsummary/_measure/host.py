"""Measures an array in host memory: block by block, whatever its type and strides, on the best kernel at hand."""

import functools
import math
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._measurement import Measurement, Need
from . import numpy_kernel
from .arrays import Array, values_by_pattern
from .threads import spread_over_cores

_SMALL = 2**14  # Up to here NumPy is as quick, and nothing needs compiling or clearing.
_BUFFER_BYTES = 2**22  # For elements that must be gathered or converted first.
_EXACT_INTEGERS = 2**53
_SAFE_MAGNITUDES = (1e-130, 1e130)  # Squared deviations neither overflow nor vanish.


def measure_array(array: Array, need: Need) -> Measurement:
    data = array.data
    kernel = numpy_kernel if data.size <= _SMALL else _best_kernel()[0]
    with np.errstate(all="ignore"):  # The user's setting may turn an overflow that is handled here into an error.
        if data.itemsize <= 2 and data.size > _SMALL:
            return _measure_patterns(array, need, kernel)
        if array.pattern_values is not None:
            array = Array(array.widen(), array.type_name, None, array.mask)
        dtype = array.data.dtype
        if dtype.itemsize <= (4 if dtype.kind == "f" else 2):
            return _merge_blocks(array, "f4", lambda block: kernel.measure_floats(block, need))
        if dtype.kind != "f" and dtype.itemsize == 8:
            return _merge_blocks(array, dtype.kind + "8", lambda block: _measure_int64(block, need, kernel))
        return _merge_blocks(array, "f8", lambda block: _measure_float64(block, need, kernel))


def kernel_status() -> tuple[str, str]:
    """The name of the kernel for large tensors, and why Numba's is not in use, if it is not."""
    kernel, cause = _best_kernel()
    return "numpy" if kernel is numpy_kernel else "numba", cause


@functools.cache
def _best_kernel() -> tuple[ModuleType, str]:
    try:
        from . import compiled
    except Exception as error:  # A Numba that does not match NumPy raises all sorts of things.
        return numpy_kernel, f"{type(error).__name__}: {error}"
    return compiled, ""


def _blocks(array: Array, dtype: str) -> Iterator[NDArray[Any]]:
    """Contiguous vectors of `dtype` that together hold the unmasked elements. Each is valid until the next."""
    data = array.data
    if array.mask is None and data.flags.aligned:
        data = data if data.flags.c_contiguous else data.transpose(np.argsort(data.strides)[::-1])
        # 64-bit integers are converted later, so they too must come in bounded blocks.
        if data.size <= _SMALL or (data.flags.c_contiguous and data.dtype == dtype and dtype not in ("i8", "u8")):
            yield data.astype(dtype, order="C", copy=False).reshape(-1)
            return
    operands: list[NDArray[Any]] = [data] if array.mask is None else [data, array.mask]
    flags: Any = [["readonly", "contig", "aligned"]] * len(operands)
    iterator = np.nditer(
        operands,
        ["external_loop", "buffered", "zerosize_ok"],
        flags,
        [dtype, "?"][: len(operands)],
        casting="unsafe",
        buffersize=min(_BUFFER_BYTES // 8, max(data.size, 1)),
    )
    block: Any
    for block in iterator:
        yield block if array.mask is None else block[0][~block[1]]


def _merge_blocks(array: Array, dtype: str, measure: Callable[[NDArray[Any]], Measurement]) -> Measurement:
    merged: list[Measurement] = []
    for block in _blocks(array, dtype):
        merged = [Measurement.merge(merged + spread_over_cores(measure, block))]
    return Measurement.merge(merged)


def _measure_patterns(array: Array, need: Need, kernel: ModuleType) -> Measurement:
    """For 8- and 16-bit types, one count for each bit pattern yields every statistic."""
    dtype = array.data.dtype
    unsigned = np.dtype(f"u{dtype.itemsize}")
    values = values_by_pattern(dtype.newbyteorder("=")) if array.pattern_values is None else array.pattern_values
    patterns = array._replace(data=array.data.view(unsigned.newbyteorder(dtype.byteorder)))
    counts = np.zeros(len(values), np.int64)
    for block in _blocks(patterns, unsigned.str):
        for part in spread_over_cores(kernel.count_patterns, block):
            counts += part
    return numpy_kernel.measure_counted(values, counts, need)


def _measure_float64(values: NDArray[Any], need: Need, kernel: ModuleType) -> Measurement:
    measured: Measurement = kernel.measure_floats(values, need)
    moments = measured.moments
    peak = max(moments.greatest, -moments.least)
    if need == Need.RANGE or peak <= 0 or _SAFE_MAGNITUDES[0] < peak < _SAFE_MAGNITUDES[1]:
        return measured
    factor = math.ldexp(1.0, math.frexp(peak)[1] - 1)
    length = _BUFFER_BYTES // 32
    parts = [
        kernel.measure_floats(values[at : at + length] / factor, Need.MOMENTS) for at in range(0, len(values), length)
    ]
    scaled = Measurement.merge(parts).moments.rescaled(factor)
    return measured._replace(moments=moments._replace(origin=scaled.origin, offset=scaled.offset, spread=scaled.spread))


def _measure_int64(values: NDArray[Any], need: Need, kernel: ModuleType) -> Measurement:
    measured: Measurement = kernel.measure_floats(values.astype(np.float64), need)
    moments = measured.moments
    if max(moments.greatest, -moments.least) < _EXACT_INTEGERS:
        return measured
    least, greatest = int(values.min()), int(values.max())
    moments = moments._replace(least=least, greatest=greatest)
    if need > Need.RANGE and greatest - least < _EXACT_INTEGERS:
        # Close together and far from zero, their differences were lost in the conversion.
        origin = least >> 11 << 11
        near = kernel.measure_floats((values - values.dtype.type(origin)).astype(np.float64), Need.MOMENTS).moments
        moments = moments._replace(origin=float(origin), offset=near.center, spread=near.spread)
    return measured._replace(moments=moments)
