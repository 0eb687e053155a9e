"""What the kernels for host memory share: any type and any strides become blocks of two plain kinds.

A very large block is spread over the cores that this rank has to itself.
"""

import abc
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._base import subnormals
from .._base.launcher import ranks_on_this_host
from .._stats import Histogram, Measurement, Moments, Need
from .._stats.keys import bins_of
from .interface import Array, values_by_pattern
from .payoff import HISTOGRAM, MOMENTS, RANGE, SHORT_HISTOGRAM, SORTED, Job, Work

SMALL = 2**14  # Up to this many elements, a copy is quicker than a buffered iterator or a table of bit patterns.
MOST_WIDENED = 2**19  # The same against the table, if a compiled loop reads the copy.
_BUFFER_BYTES = 2**22  # For elements that must be gathered or converted first.
_FLOAT32 = np.dtype(np.float32)
_EXACT_INTEGERS = 2**53
_LEAST_SAFE, _GREATEST_SAFE = 1e-130, 1e130  # Between these magnitudes, squared deviations neither overflow nor vanish.
ELEMENTS_A_THREAD = 2**23  # Below this, starting a thread costs more than it saves.
_MOST_THREADS = 4  # More would only share the same memory bus, and each has tables of its own.

Result = TypeVar("Result")


class HostKernel(abc.ABC):
    """A Kernel for an Array. A subclass supplies the two inner loops.

    Another thread or process may be writing to the array. The result must still be that of some blend of its states.
    """

    is_quiet = False  # Whether `measure_floats` is safe from NumPy's floating-point warnings by itself.

    @abc.abstractmethod
    def measure_floats(self, values: NDArray[Any], need: Need) -> Measurement:
        """Measure a contiguous vector of native float32 or float64."""

    @abc.abstractmethod
    def count_patterns(self, patterns: NDArray[Any]) -> NDArray[np.int64]:
        """How often each value occurs in a vector of uint8 or uint16."""

    def widen(self, array: Array) -> NDArray[Any]:
        """The values of 8- or 16-bit floats, in a type that NumPy has."""
        return array.widen()

    def prefers_widening(self, size: int, need: Need) -> bool:
        """Whether an 8- or 16-bit tensor is widened to float32, rather than counted by its bit patterns."""
        return size <= SMALL

    def measure_each(self, arrays: Sequence[Array], need: Need) -> list[Measurement]:
        return [self.measure(array, need) for array in arrays]

    @subnormals.keeping
    def measure(self, array: Array, need: Need) -> Measurement:
        data = array.data
        if self.is_quiet and is_one_plain_piece(array):
            return self.measure_floats(data.ravel(), need)  # The usual case, which needs none of the steps below.
        with np.errstate(all="ignore"):  # The user's setting may turn an overflow that is handled here into an error.
            if data.itemsize <= 2 and not self.prefers_widening(data.size, need):
                return _measure_patterns(array, need, self)
            if array.pattern_values is not None or data.dtype == np.float16:
                array = Array(self.widen(array), array.type_name, None, array.mask)
            dtype = array.data.dtype
            fits_float32 = dtype.itemsize <= 2 or (dtype.kind == "f" and dtype.itemsize == 4)
            if fits_float32:
                return _merge_blocks(array, "f4", lambda block: self.measure_floats(block, need))
            wide = f"{dtype.kind}8" if dtype.itemsize == 8 else "f8"
            return _merge_blocks(array, wide, lambda block: _measure_wide(block, need, self))


def job_for_floats(need: Need, size: int, itemsize: int) -> Job:
    """The compiled loops that `measure_floats` takes for such a vector."""
    type_name = "float32" if itemsize == 4 else "float64"
    if need == Need.RANGE:
        return Job(RANGE, type_name)
    if need == Need.MOMENTS:
        return Job(MOMENTS, type_name)
    if size <= SORTED:
        return Job(SHORT_HISTOGRAM)
    return Job(HISTOGRAM, type_name)


def job_for_patterns(work: Work, elements: NDArray[Any]) -> Job:
    """The compiled loop for work on the bit patterns of 8- or 16-bit elements."""
    return Job(work, "uint8" if elements.itemsize == 1 else "uint16")


def pieces(values: NDArray[Any], length: int) -> list[NDArray[Any]]:
    return [values[at : at + length] for at in range(0, len(values), length)]


def is_one_plain_piece(array: Array) -> bool:
    """Whether it is float32 that a loop can take as it lies, on one thread."""
    data, flags = array.data, array.data.flags
    is_plain = data.dtype == _FLOAT32 and array.mask is None and flags.c_contiguous and flags.aligned
    return is_plain and data.size < ELEMENTS_A_THREAD


def _blocks(array: Array, dtype: str) -> Iterator[NDArray[Any]]:
    """Contiguous vectors of `dtype` that together hold the unmasked elements. Each is valid until the next."""
    data = array.data
    if array.mask is None and data.flags.aligned:
        data = data if data.flags.c_contiguous else data.transpose(np.argsort(data.strides)[::-1])
        # 64-bit integers are converted later, so they too must come in bounded blocks.
        if data.size <= SMALL or (data.flags.c_contiguous and data.dtype == dtype and dtype not in ("i8", "u8")):
            yield data.astype(dtype, order="C", copy=False).reshape(-1)
            return
    operands: list[NDArray[Any]] = [data]
    types = [dtype]
    if array.mask is not None:
        operands.append(array.mask)
        types.append("bool")
    flags: Any = [["readonly", "contig", "aligned"]] * len(operands)
    iterator = np.nditer(
        operands,
        ["external_loop", "buffered", "zerosize_ok"],
        flags,
        types,
        casting="unsafe",
        buffersize=min(_BUFFER_BYTES // 8, max(data.size, 1)),
    )
    block: Any
    for block in iterator:
        if array.mask is None:
            yield block
        else:
            values, is_masked = block
            yield values[~is_masked]


def _merge_blocks(array: Array, dtype: str, measure: Callable[[NDArray[Any]], Measurement]) -> Measurement:
    merged: list[Measurement] = []
    for block in _blocks(array, dtype):
        merged = [Measurement.merge(merged + spread_over_cores(measure, block))]
    return Measurement.merge(merged)


def _measure_patterns(array: Array, need: Need, kernel: HostKernel) -> Measurement:
    """For 8- and 16-bit types, one count for each bit pattern yields every statistic."""
    dtype = array.data.dtype
    unsigned = np.dtype(f"u{dtype.itemsize}")
    values = values_by_pattern(dtype.newbyteorder("=")) if array.pattern_values is None else array.pattern_values
    patterns = array._replace(data=array.data.view(unsigned.newbyteorder(dtype.byteorder)))
    counts = np.zeros(len(values), np.int64)
    for block in _blocks(patterns, unsigned.str):
        for part in spread_over_cores(kernel.count_patterns, block):
            counts += part
    return _measure_counted(values, counts, need)


def _measure_counted(values: NDArray[Any], counts: NDArray[np.int64], need: Need) -> Measurement:
    """Measure a tensor in which `values[i]`, a float32, occurs `counts[i]` times."""
    occurring = (counts != 0).nonzero()[0]
    values, counts = values[occurring].astype(np.float64), counts[occurring]
    nans, above, below = (int(counts[where].sum()) for where in (values != values, values == np.inf, values == -np.inf))
    if nans or above or below:
        finite = np.isfinite(values)
        values, counts = values[finite], counts[finite]
    size = int(counts.sum())
    if not size:
        return Measurement(Moments(nans=nans, positive_infs=above, negative_infs=below))
    mean = float((values * counts).sum()) / size
    spread = math.sqrt(float((np.square(values - mean) * counts).sum()) / size)
    zeros = int(counts[values == 0].sum())
    moments = Moments(size, mean, 0.0, spread, float(values.min()), float(values.max()), nans, above, below, zeros)
    if need < Need.HISTOGRAM:
        return Measurement(moments)
    return Measurement(moments, Histogram.of_unsorted(bins_of(values), counts))


def _measure_wide(values: NDArray[Any], need: Need, kernel: HostKernel) -> Measurement:
    """Measure float64 or 64-bit integers. Those that float64 arithmetic would spoil are measured anew, with care."""
    measured = kernel.measure_floats(values.astype(np.float64, copy=False), need)
    peak = measured.moments.magnitude
    if values.dtype.kind == "f":
        is_safe = need == Need.RANGE or peak <= 0 or _LEAST_SAFE < peak < _GREATEST_SAFE
        careful = _measure_extreme_floats
    else:
        is_safe = peak < _EXACT_INTEGERS
        careful = _measure_large_integers
    if is_safe:
        return measured
    measured = Measurement()
    for piece in pieces(values, _BUFFER_BYTES // 32):  # Copied, as it is read several times and the tensor may change.
        measured = Measurement.merge([measured, careful(piece.copy(), need, kernel)])
    return measured


def _measure_extreme_floats(values: NDArray[Any], need: Need, kernel: HostKernel) -> Measurement:
    moments, histogram = kernel.measure_floats(values, need)
    _, exponent = math.frexp(moments.magnitude)
    factor = math.ldexp(1.0, exponent - 1)
    scaled = kernel.measure_floats(values / factor, Need.MOMENTS).moments.rescaled(factor)
    return Measurement(moments._replace(origin=scaled.origin, offset=scaled.offset, spread=scaled.spread), histogram)


def _measure_large_integers(values: NDArray[Any], need: Need, kernel: HostKernel) -> Measurement:
    moments, histogram = kernel.measure_floats(values.astype(np.float64), need)
    least, greatest = int(values.min()), int(values.max())
    moments = moments._replace(least=least, greatest=greatest)
    if need > Need.RANGE and greatest - least < _EXACT_INTEGERS:
        # The values are close together and far from zero, so float64 has rounded their differences away.
        origin = least >> 11 << 11  # At most 53 bits are left, so float64 holds it exactly.
        near = kernel.measure_floats((values - values.dtype.type(origin)).astype(np.float64), Need.MOMENTS).moments
        moments = moments._replace(origin=float(origin), offset=near.center, spread=near.spread)
    return Measurement(moments, histogram)


def spread_over_cores(work: Callable[[NDArray[Any]], Result], values: NDArray[Any]) -> list[Result]:
    """The results of `work` on consecutive pieces of `values`."""
    threads = min(len(values) // ELEMENTS_A_THREAD, _MOST_THREADS)
    if threads > 1:
        threads = min(threads, own_cores())
    if threads < 2:
        return [work(values)]

    def work_quietly(piece: NDArray[Any]) -> Result:
        with np.errstate(all="ignore"):  # Each thread has its own setting.
            return work(piece)

    first, *others = np.array_split(values, threads)
    with ThreadPoolExecutor(len(others), "lbsummary-kernel") as pool:
        try:
            futures = [pool.submit(work_quietly, piece) for piece in others]
        except RuntimeError:  # No thread can start: a process limit, or the interpreter is shutting down.
            return [work(values)]
        return [work(first), *(future.result() for future in futures)]


def own_cores() -> int:
    """A cautious count: the cores are taken to be shared by all ranks on the host, even if each rank is pinned."""
    neighbours = ranks_on_this_host()
    if neighbours is None or not hasattr(os, "sched_getaffinity"):
        return 1
    cores = min(len(os.sched_getaffinity(0)), _cpu_quota()) // neighbours
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    if requested.isdecimal():
        cores = min(cores, int(requested))
    return max(cores, 1)


@functools.cache
def _cpu_quota() -> int:
    """The cores' worth of time that a container may use."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names).split())
        except (OSError, ValueError):  # Absent, or "max".
            continue
        if quota > 0:
            return quota // period
    return os.cpu_count() or 1
