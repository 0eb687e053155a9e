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


class Axis(NamedTuple):
    """One axis of a tensor with gaps."""

    length: int
    stride: int


class _Span(NamedTuple):
    """A tensor's elements, by an address and their places after it."""

    address: int
    first: int
    end: int


class _Reading(NamedTuple):
    """The way in which the programs read a type."""

    stored: str  # Their name for it.
    group: int  # The elements that a thread loads at once.
    options: dict[str, Any]  # Of the launch.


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
    dtype, axes = tensor.dtype, axes_of(tensor)
    programs = min(math.ceil(tensor.numel() / (4 * GEOMETRY.tile)), GEOMETRY.programs)
    span = _Span(tensor.data_ptr(), 0, tensor.numel()) if axes else _aligned_span(tensor)
    fine, middle, coarse = axes + [Axis(1, 0)] * (MOST_AXES - len(axes))
    source = (*span, fine.length, middle.length, fine.stride, middle.stride, coarse.stride, programs)
    state, counts, rows, row_codes = scratch.state, scratch.counts, scratch.rows, scratch.row_codes
    mantissa, least_exponent = coding_of(dtype)
    coding = {"MANTISSA": mantissa, "LEAST_EXPONENT": least_exponent}
    stored, group, options = _way_to_read(dtype, has_gaps=bool(axes))
    reading = {"GAPS": bool(axes), **coding, **options}
    binning = {"CHUNK": GEOMETRY.chunk, "num_warps": 8, **OPTIONS}
    words = tables.RESULT_WORDS if counting else tables.FIELDS.value
    result = torch.empty(words, dtype=torch.int64, device=tensor.device)

    is_wide = dtype == torch.float32
    summing = is_wide or not counting  # Else the exact counts give the moments.
    if counting:
        (scratch.all_levels if is_wide else scratch.first_level).zero_()
    outputs = (scratch.byte_values(dtype), state, counts, scratch.partials)
    sweep[(programs,)](*source, *outputs, STORED=stored, SUMMING=summing, COUNTING=counting, GROUP=group, **reading)

    def survey_level(level: int, slots: int) -> int:
        """Returns the number of programs that share the slots."""
        chunks = math.ceil(slots / GEOMETRY.chunk)
        survey[(chunks,)](
            state, counts, rows, row_codes, level, scratch.partials, programs, SUMMING=not summing, **coding, **binning
        )
        return chunks

    chunks = survey_level(0, _COARSE) if counting else 1
    partials = programs if summing else programs + chunks
    if counting and is_wide:
        for level in range(1, tables.LEVELS.value):
            refine[(programs,)](*source, state, counts, rows, level, **reading)
            chunks = survey_level(level, _FINE)
    finish[(chunks,)](state, counts, row_codes, scratch.partials, partials, result, COUNTING=counting, **binning)
    return result


def start_measuring_each(tensors: Sequence[Tensor], need: Need, queue: Queue, scratch: Scratch) -> Tensor:
    """A row of moments for each, by one upload and two launches. They are of one type, not empty, and have no gaps."""
    dtype = tensors[0].dtype
    addresses, firsts, ends = np.array([_aligned_span(tensor) for tensor in tensors], np.int64).T
    share = max(int(ends.sum()) // _PROGRAMS_FOR_MANY, 4 * GEOMETRY.tile)
    programs = np.minimum((ends + share - 1) // share, GEOMETRY.programs)
    first_programs = programs.cumsum() - programs
    table = queue.upload(torch.from_numpy(np.column_stack((first_programs, programs, addresses, firsts, ends))))
    total = int(programs.sum())
    partials = _new_partials(total, queue.device)
    results = torch.empty(len(tensors), tables.FIELDS.value, dtype=torch.int64, device=queue.device)
    stored, group, options = _way_to_read(dtype, has_gaps=False)
    reading = {"STORED": stored, "SUMMING": need > Need.RANGE, "GROUP": group, **options}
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


def axes_of(tensor: Tensor) -> list[Axis]:
    """As few axes as reach all elements, the finest first. Empty if there are no gaps."""
    axes: list[Axis] = []
    if tensor.is_contiguous():
        return axes
    # Axes that only repeat come last, so that neighbouring lanes still read neighbouring elements.
    for axis in sorted(map(Axis, tensor.shape, tensor.stride()), key=lambda axis: axis.stride or math.inf):
        if axes and axis.stride == axes[-1].length * axes[-1].stride:
            axes[-1] = Axis(axes[-1].length * axis.length, axes[-1].stride)
        elif axis.length > 1:
            axes.append(axis)
    return [] if axes == [Axis(tensor.numel(), 1)] else axes


def _aligned_span(tensor: Tensor) -> _Span:
    """From the tensor's address rounded down to a multiple of 16."""
    address = tensor.data_ptr()
    first = address % 16 // tensor.element_size()
    return _Span(address - address % 16, first, first + tensor.numel())


def _way_to_read(dtype: torch.dtype, has_gaps: bool) -> _Reading:
    # A thread's share of a tile. Without gaps it is one load: of 16 bytes, or 8 of float8.
    share = 4 if dtype == torch.float32 or has_gaps else 8
    threads_a_warp = 64 if torch.version.hip else 32
    return _Reading(
        stored="float8" if dtype.itemsize == 1 else str(dtype).removeprefix("torch."),
        group=1 if has_gaps else share,
        options={"TILE": GEOMETRY.tile, "num_warps": ON_GPU.tile // share // threads_a_warp, **OPTIONS},
    )


def _new_partials(rows: int, device: torch.device) -> Tensor:
    return torch.empty(rows * tables.FIELDS.value, dtype=torch.float64, device=device)


def _histogram_of(words: NDArray[np.int64], dtype: torch.dtype, zeros: int) -> Histogram:
    coding = coding_of(dtype)
    unused_bits = 0 if dtype == torch.float32 else tables.LOW_BITS.value
    length, span_bits = int(words[tables.BIN_COUNT.value]), int(words[tables.SPAN_BITS.value])
    values, counts = coding.values(words[tables.CODES.value :][:length]), words[tables.COUNTS.value :][:length]
    if zeros:
        values, counts = np.append(values, 0.0), np.append(counts, zeros)
    shift = coding.dropped_bits + span_bits if length and span_bits > unused_bits else 0  # Else a bin is one value.
    return Histogram.of_unsorted(bins_of(values, shift), counts, shift)
