"""Queues the programs that measure tensors, and reads their results on the host."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from ..._base.errors import SummaryError
from ..._stats import Histogram, Measurement, Moments, Need
from ..._stats.keys import bins_of
from ..streams import Queue
from . import tables
from .binning import finish, finish_each, survey
from .reading import refine, sweep, sweep_each

INTERPRETED = not isinstance(sweep, triton.JITFunction)
TYPES = {torch.float32, torch.bfloat16, torch.float16} | {
    dtype for name, dtype in vars(torch).items() if name.startswith("float8_") and isinstance(dtype, torch.dtype)
}

OPTIONS = {"enable_fp_fusion": True}  # Either way is accurate enough, but Triton 3.9 warns unless it is told.

_COARSE, _FINE = tables.COARSE_SLOTS.value, tables.FINE_SLOTS.value
_PROGRAMS_FOR_MANY = 2**14  # About this many share the work on several tensors, by their sizes.
MOST_AXES = 3


class Geometry(NamedTuple):
    """The sizes into which the work is cut. The results do not depend on it, up to float64 rounding."""

    tile: int  # The elements that a program reads at a time.
    programs: int  # The most that read one tensor.
    chunk: int  # The slots that one program bins: at least the widest merge.


ON_GPU = Geometry(1024, tables.MOST_PARTIALS.value - _COARSE // 1024, 1024)
# The interpreter takes its time for each operation, hardly for each element.
GEOMETRY = Geometry(8192, 3, 2**17) if INTERPRETED else ON_GPU


class Scratch:
    """The tables for one tensor at a time. Work on one stream runs in order, so a stream can keep using them."""

    def __init__(self, device: torch.device) -> None:
        coarse_end = tables.STATE_WORDS + tables.COPIES.value * _COARSE
        with torch.inference_mode(False):  # A tensor made in inference mode could not be cleared outside it.
            self.all_levels = torch.empty(coarse_end + 2 * _FINE, dtype=torch.int64, device=device)
            self.first_level = self.all_levels[:coarse_end]
            self.state, self.counts = self.all_levels[: tables.STATE_WORDS], self.all_levels[tables.STATE_WORDS :]
            self.rows = torch.empty(_COARSE + _FINE, dtype=torch.int32, device=device)
            self.row_codes = torch.empty(2 * tables.MOST_BINS.value, dtype=torch.int64, device=device)
            self.partials = _new_partials(tables.MOST_PARTIALS.value, device)
        self._byte_values: dict[torch.dtype, Tensor] = {}

    def byte_values(self, dtype: torch.dtype) -> Tensor | None:
        """For float8, the value of each byte."""
        if dtype.itemsize == 1 and dtype not in self._byte_values:
            self._byte_values[dtype] = (
                torch.arange(256, dtype=torch.uint8, device=self.state.device).view(dtype).float()
            )
        return self._byte_values.get(dtype)


def start_measuring(tensor: Tensor, counting: bool, scratch: Scratch) -> Tensor:
    """The result, which the current stream will fill. Without `counting`, it has no histogram."""
    dtype, axes, (tile, most_programs, chunk) = tensor.dtype, axes_of(tensor), GEOMETRY
    programs = partials = min(math.ceil(tensor.numel() / (4 * tile)), most_programs)
    (length0, stride0), (length1, stride1), (_, stride2) = (*axes, *[(1, 0)] * (MOST_AXES - len(axes)))
    span = (tensor.data_ptr(), 0, tensor.numel()) if axes else _aligned_span(tensor)
    source = (*span, length0, length1, stride0, stride1, stride2, programs)
    state, counts, rows, row_codes = scratch.state, scratch.counts, scratch.rows, scratch.row_codes
    is_wide, (mantissa, least_exponent) = dtype == torch.float32, coding_of(dtype)
    coding = {"MANTISSA": mantissa, "LEAST_EXPONENT": least_exponent}
    stored, group, reading = _way_to_read(dtype, bool(axes))
    reading |= {"GAPS": bool(axes), **coding}
    binning = {"CHUNK": chunk, "num_warps": 8, **OPTIONS}
    words = tables.RESULT_WORDS if counting else tables.FIELDS.value
    result = torch.empty(words, dtype=torch.int64, device=tensor.device)
    if counting:
        (scratch.all_levels if is_wide else scratch.first_level).zero_()
    summing = is_wide or not counting  # Else the exact counts give the moments.
    outputs = (scratch.byte_values(dtype), state, counts, scratch.partials)
    sweep[(programs,)](*source, *outputs, STORED=stored, SUMMING=summing, COUNTING=counting, GROUP=group, **reading)
    chunks = 1
    for level in range((tables.LEVELS.value if is_wide else 1) if counting else 0):
        if level:
            refine[(programs,)](*source, state, counts, rows, level, **reading)
        chunks = math.ceil((_FINE if level else _COARSE) / chunk)
        survey[(chunks,)](
            state, counts, rows, row_codes, level, scratch.partials, programs, SUMMING=not summing, **coding, **binning
        )
        partials += 0 if summing else chunks
    finish[(chunks,)](state, counts, row_codes, scratch.partials, partials, result, COUNTING=counting, **binning)
    return result


def start_measuring_each(tensors: Sequence[Tensor], need: Need, queue: Queue, scratch: Scratch) -> Tensor:
    """A row of moments for each, by one upload and two launches. They are of one type, not empty, and have no gaps."""
    spans, dtype = np.array([_aligned_span(tensor) for tensor in tensors], np.int64), tensors[0].dtype
    share = max(int(spans[:, 2].sum()) // _PROGRAMS_FOR_MANY, 4 * GEOMETRY.tile)
    programs = np.minimum(-(-spans[:, 2] // share), GEOMETRY.programs)
    table = queue.upload(torch.from_numpy(np.column_stack((programs.cumsum() - programs, programs, spans))))
    total, (stored, group, reading) = int(programs.sum()), _way_to_read(dtype, has_gaps=False)
    partials = _new_partials(total, queue.device)
    results = torch.empty(len(tensors), tables.FIELDS.value, dtype=torch.int64, device=queue.device)
    reading |= {"STORED": stored, "SUMMING": need > Need.RANGE, "GROUP": group}
    sweep_each[(total,)](table, len(tensors), scratch.byte_values(dtype), partials, **reading)
    finish_each[(len(tensors),)](table, partials, results, num_warps=8, **OPTIONS)
    return results


def measurement_of(result: NDArray[Any], dtype: torch.dtype, size: int) -> Measurement:
    """Raises SummaryError unless the result accounts for each of the `size` elements once."""
    words = result.view(np.int64)
    finite, origin, offset, squares, least, greatest, *others = words[: tables.FIELDS.value].view(np.float64).tolist()
    spread = math.sqrt(max(squares, 0.0) / max(finite, 1))
    moments = Moments(int(finite), origin, offset, spread, least, greatest, *map(int, others))
    if len(words) == tables.FIELDS.value:
        measured, binned = Measurement(moments), moments.finite
    else:
        measured = Measurement(moments, _histogram_of(words, dtype, moments.zeros))
        binned = int(measured.histogram.counts.sum())
    if moments.size != size or binned != moments.finite:
        raise SummaryError(
            f"the Triton kernel counted {binned + moments.nonfinite} of a tensor's {size} elements. "
            "Set LBSUMMARY_KERNEL=torch"
        )
    return measured


def coding_of(dtype: torch.dtype) -> tables.Coding:
    return tables.FLOAT16_CODING if dtype == torch.float16 else tables.FLOAT32_CODING


def axes_of(tensor: Tensor) -> list[tuple[int, int]]:
    """The length and stride of as few axes as reach all elements, the finest first. Empty if there are no gaps."""
    axes: list[tuple[int, int]] = []
    if tensor.is_contiguous():
        return axes
    # Axes that only repeat come last, so that neighbouring lanes still read neighbouring elements.
    for length, stride in sorted(zip(tensor.shape, tensor.stride(), strict=True), key=lambda axis: axis[1] or math.inf):
        if axes and stride == math.prod(axes[-1]):
            axes[-1] = (axes[-1][0] * length, axes[-1][1])
        elif length > 1:
            axes.append((length, stride))
    return [] if axes == [(tensor.numel(), 1)] else axes


def _aligned_span(tensor: Tensor) -> tuple[int, int, int]:
    """The start rounded down to a multiple of 16, and the places after it of the first and the end."""
    address = tensor.data_ptr()
    first = address % 16 // tensor.element_size()
    return address - address % 16, first, first + tensor.numel()


def _way_to_read(dtype: torch.dtype, has_gaps: bool) -> tuple[str, int, dict[str, Any]]:
    """The programs' name for the type, the elements that a thread loads at once, and the options of the launch."""
    # A thread's share of a tile. Without gaps it is one load: of 16 bytes, or 8 of float8.
    share = 4 if dtype == torch.float32 or has_gaps else 8
    options = {"TILE": GEOMETRY.tile, "num_warps": ON_GPU.tile // share // (64 if torch.version.hip else 32), **OPTIONS}
    return "float8" if dtype.itemsize == 1 else str(dtype).removeprefix("torch."), 1 if has_gaps else share, options


def _new_partials(rows: int, device: torch.device) -> Tensor:
    return torch.empty(rows * tables.FIELDS.value, dtype=torch.float64, device=device)


def _histogram_of(words: NDArray[np.int64], dtype: torch.dtype, zeros: int) -> Histogram:
    coding, unused_bits = coding_of(dtype), 0 if dtype == torch.float32 else tables.LOW_BITS.value
    length, span_bits = int(words[tables.BIN_COUNT.value]), int(words[tables.SPAN_BITS.value])
    values, counts = coding.values(words[tables.CODES.value :][:length]), words[tables.COUNTS.value :][:length]
    if zeros:
        values, counts = np.append(values, 0.0), np.append(counts, zeros)
    shift = coding.dropped_bits + span_bits if length and span_bits > unused_bits else 0  # Else a bin is one value.
    return Histogram.of_unsorted(bins_of(values, shift), counts, shift)
