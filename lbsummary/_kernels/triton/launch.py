"""Queues the programs that measure one tensor, and reads their result on the host."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from ..._base.errors import SummaryError
from ..._stats import Histogram, Measurement, Moments
from ..._stats.keys import bins_of
from . import tables
from .binning import finish, survey
from .reading import refine, sweep

INTERPRETED = not isinstance(sweep, triton.JITFunction)
TYPES = {torch.float32, torch.bfloat16, torch.float16} | {
    dtype for name, dtype in vars(torch).items() if name.startswith("float8_") and isinstance(dtype, torch.dtype)
}

OPTIONS = {"enable_fp_fusion": True}  # Either way is accurate enough, but Triton 3.9 warns unless it is told.

_COARSE, _FINE = tables.COARSE_SLOTS.value, tables.FINE_SLOTS.value


class Geometry(NamedTuple):
    """The sizes into which the work is cut. The results do not depend on it, up to float64 rounding."""

    tile: int  # The elements that a program reads at a time.
    programs: int  # The most that read one tensor.
    chunk: int  # The slots that one program bins: at least the widest merge.


ON_GPU = Geometry(1024, tables.MOST_PROGRAMS.value, 1024)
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
            self.partials = torch.empty(ON_GPU.programs * tables.FIELDS.value, dtype=torch.float64, device=device)


def start_measuring(tensor: Tensor, counting: bool, scratch: Scratch) -> Tensor:
    """The result, which the current stream will fill. Without `counting`, it has no histogram."""
    size, (tile, most_programs, chunk) = tensor.numel(), GEOMETRY
    programs = min(math.ceil(size / (4 * tile)), most_programs)
    elements, byte_values = _as_triton_reads(tensor)
    lengths, strides = axes_of(tensor)
    source = (elements, size, programs, lengths, strides)
    state, counts, rows, row_codes = scratch.state, scratch.counts, scratch.rows, scratch.row_codes
    coding, is_wide = coding_of(tensor.dtype), tensor.dtype == torch.float32
    # A thread's share of a tile. Without gaps it is one load: of 16 bytes, or 8 of float8.
    share = 4 if is_wide or strides else 8
    group = 1 if strides else share
    reading = {"MANTISSA": coding.mantissa_bits, "LEAST_EXPONENT": coding.least_exponent, "TILE": tile, **OPTIONS}
    reading["num_warps"] = ON_GPU.tile // share // (64 if torch.version.hip else 32)
    result = torch.empty(
        tables.RESULT_WORDS if counting else tables.FIELDS.value, dtype=torch.int64, device=tensor.device
    )
    if counting:
        (scratch.all_levels if is_wide else scratch.first_level).zero_()
    sweep[(programs,)](*source, byte_values, state, counts, scratch.partials, COUNTING=counting, GROUP=group, **reading)
    chunks = 1
    for level in range((tables.LEVELS.value if is_wide else 1) if counting else 0):
        if level:
            refine[(programs,)](*source, state, counts, rows, level, **reading)
        chunks = math.ceil((_FINE if level else _COARSE) / chunk)
        survey[(chunks,)](state, counts, rows, row_codes, level, CHUNK=chunk, num_warps=8, **OPTIONS)
    finish[(chunks,)](
        state,
        counts,
        row_codes,
        scratch.partials,
        programs,
        result,
        COUNTING=counting,
        CHUNK=chunk,
        num_warps=8,
        **OPTIONS,
    )
    return result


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


def axes_of(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]] | tuple[None, None]:
    """The lengths and strides of as few axes as reach all elements, the finest first. None if there are no gaps."""
    if tensor.is_contiguous():
        return None, None
    lengths: list[int] = []
    strides: list[int] = []
    # Axes that only repeat come last, so that neighbouring lanes still read neighbouring elements.
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True), key=lambda axis: axis[0] or math.inf):
        if strides and stride == strides[-1] * lengths[-1]:
            lengths[-1] *= length
        elif length > 1:
            lengths.append(length)
            strides.append(stride)
    return (None, None) if strides == [1] else (tuple(lengths), tuple(strides))


def _as_triton_reads(tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    """The elements, and for float8 the value of each byte."""
    if tensor.element_size() == 1:
        patterns = torch.arange(256, dtype=torch.uint8, device=tensor.device)
        return tensor.view(torch.uint8), patterns.view(tensor.dtype).float()
    return tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor, None


def _histogram_of(words: NDArray[np.int64], dtype: torch.dtype, zeros: int) -> Histogram:
    coding, unused_bits = coding_of(dtype), 0 if dtype == torch.float32 else tables.LOW_BITS.value
    length, span_bits = int(words[tables.BIN_COUNT.value]), int(words[tables.SPAN_BITS.value])
    values, counts = coding.values(words[tables.CODES.value :][:length]), words[tables.COUNTS.value :][:length]
    if zeros:
        values, counts = np.append(values, 0.0), np.append(counts, zeros)
    shift = coding.dropped_bits + span_bits if length and span_bits > unused_bits else 0  # Else a bin is one value.
    return Histogram.of_unsorted(bins_of(values, shift), counts, shift)
