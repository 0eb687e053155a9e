"""Decides for each tensor whether the Triton programs take it.

Before a variant of the programs gets a user's tensor, a trial holds it against the portable kernel on a small sample.
A variant that fails is never used again, and the others go on.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._stats import Measurement, Need
from ..backlog import in_backlog
from ..interface import Array, Later, Soon, resolved, warn_of_fallback
from ..numpy import NumpyKernel
from ..streams import Queue, current_queue, fetch_each_later, is_plain, polled
from ..torch import TorchKernel, flaws_between
from .launch import (
    INTERPRETED,
    MOST_AXES,
    TYPES,
    Scratch,
    axes_of,
    measurement_of,
    start_measuring,
    start_measuring_each,
)

SMALL = 2**13  # A copy of this many float32 is no larger than a result, and takes one launch.
_NUMPY_TYPES = {torch.float64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool}
# Whether the programs were right, or None while the device has yet to say. Asking never waits.
Trial = Callable[[], bool | None]

_FIELDS_OF_A_RANGE = ("least", "greatest", "nans", "positive_infs", "negative_infs")
_SHAPE = (7, 13, 99)
_LENGTH = math.prod(_SHAPE)  # Several programs, and a last tile that is not full.


class Layout(enum.Enum):
    DENSE = "a tensor"
    GAPS = "a tensor with gaps"
    MANY = "many tensors"


class Variant(NamedTuple):
    """All that decides which compiled code runs. Addresses, lengths and strides do not."""

    dtype: torch.dtype
    need: Need
    layout: Layout

    def start(self, tensors: Sequence[Tensor], queue: Queue, scratch: Scratch) -> Tensor:
        """A row of results for each tensor."""
        if self.layout is Layout.MANY:
            return start_measuring_each(tensors, self.need, queue, scratch)
        return start_measuring(tensors[0], self.need == Need.HISTOGRAM, scratch)


class _Started(NamedTuple):
    """Work that is queued: its result on the device, and by each tensor's place, how to read that on the host."""

    result: Tensor
    readers: dict[int, Callable[[NDArray[np.uint8]], Measurement]]


class TritonKernel:
    """The TensorKernel for GPUs. The portable kernel takes other types, and all tensors until a trial has passed."""

    device_type: str | None = "cpu" if INTERPRETED else "cuda"

    def __init__(self) -> None:
        self._portable = TorchKernel()
        self._has_warned = False
        self._trials: dict[tuple[torch.device, Variant], Trial] = {}
        self._verdicts: dict[tuple[torch.device, Variant], bool] = {}
        self._idle_scratch: dict[torch.device, tuple[Queue, Scratch]] = {}
        self._lock = threading.RLock()  # Triton's interpreter keeps its state in globals.

    def measure(self, tensor: Tensor, need: Need) -> Soon[Measurement]:
        return self.measure_each([tensor], need)[0]

    def measure_each(self, tensors: Sequence[Tensor], need: Need) -> list[Soon[Measurement]]:
        queue = current_queue(tensors[0].device)
        waiting = dict(enumerate(tensors))
        started: list[_Started] = []
        found: dict[int, Soon[Measurement]] = {}
        if need < Need.HISTOGRAM and len(tensors) > 1:
            dense = {place: tensor for place, tensor in waiting.items() if _is_dense(tensor)}
            if len(dense) > 1 and (many := self._start(Variant(tensors[0].dtype, need, Layout.MANY), dense, queue)):
                started.append(many)
                waiting = {place: tensor for place, tensor in waiting.items() if place not in dense}
        for place, tensor in waiting.items():
            if one := self._start_alone(place, tensor, need, queue):
                started.append(one)
            else:
                found[place] = self._portable.measure(tensor, need)
        for place, later in _read_later(started, queue).items():
            found[place] = in_backlog(later)
        return [found[place] for place in range(len(tensors))]

    def screen(self, tensors: Sequence[Tensor]) -> Later[list[int]]:
        queue, variant = current_queue(tensors[0].device), Variant(tensors[0].dtype, Need.RANGE, Layout.MANY)
        many = self._start(variant, dict(enumerate(tensors)), queue) if all(map(_is_dense, tensors)) else None
        if many is None:
            return self._portable.screen(tensors)
        parts = _read_later([many], queue).values()

        def flaws() -> list[int]:
            moments = [part.fetch().moments for part in parts]
            return flaws_between((one.minimum() or 0, one.maximum() or 0) for one in moments)

        return Later(flaws, many.result.nbytes)

    def _start_alone(self, place: int, tensor: Tensor, need: Need, queue: Queue) -> _Started | None:
        dtype = tensor.dtype
        if not (tensor.numel() and is_plain(tensor) and (dtype in TYPES or dtype in _NUMPY_TYPES)):
            return None
        if tensor.numel() <= SMALL:
            copy = tensor.clone(memory_format=torch.contiguous_format)
            return _Started(copy, {place: functools.partial(_measure_on_host, dtype, need)})
        if dtype not in TYPES or len(axes := axes_of(tensor)) > MOST_AXES:
            return None
        variant = Variant(dtype, max(need, Need.MOMENTS), Layout.GAPS if axes else Layout.DENSE)
        return self._start(variant, {place: tensor}, queue)

    def _start(self, variant: Variant, tensors: dict[int, Tensor], queue: Queue) -> _Started | None:
        """None unless the variant has passed its trial. So a failed trial leaves no record to take back."""
        key = (queue.device, variant)
        if self._verdicts.get(key) is False:
            return None
        with self._lock, queue.entered(), np.errstate(all="ignore"):  # The interpreter computes in NumPy.
            try:
                with self._scratch(queue) as scratch:
                    if key not in self._verdicts and not self._has_passed(variant, queue, scratch):
                        return None
                    result = variant.start(list(tensors.values()), queue, scratch)
            except torch.cuda.OutOfMemoryError:  # No fault of the programs, and the portable kernel needs more.
                raise
            except Exception as error:  # A missing C compiler, an old GPU and an old Triton each raise their own kind.
                self._verdicts[key] = False
                if not self._has_warned:
                    self._has_warned = True
                    warn_of_fallback("triton", f"on {variant.layout.value} of {variant.dtype}, {error!r}")
                return None
        readers: dict[int, Callable[[NDArray[np.uint8]], Measurement]] = {
            place: functools.partial(_read_row, variant.dtype, len(tensors), row, tensor.numel())
            for row, (place, tensor) in enumerate(tensors.items())
        }
        return _Started(result, readers)

    def _has_passed(self, variant: Variant, queue: Queue, scratch: Scratch) -> bool:
        key = (queue.device, variant)
        if key not in self._trials:
            self._trials[key] = start_trial(variant, queue, scratch)
        if (outcome := self._trials[key]()) is None:
            return False
        if not outcome:
            raise ArithmeticError("its result for a sample is wrong")
        self._verdicts[key] = True
        return True

    @contextlib.contextmanager
    def _scratch(self, queue: Queue) -> Iterator[Scratch]:
        """One is kept for each device. Another stream gets a new one, as the old one's work may not have run yet.

        Dropping the old one is safe: torch's allocator hands its memory out again only on its own stream.
        """
        last_queue, scratch = self._idle_scratch.pop(queue.device, (None, None))
        if scratch is None or last_queue != queue:
            scratch = Scratch(queue.device)
        yield scratch
        self._idle_scratch[queue.device] = (queue, scratch)


def _is_dense(tensor: Tensor) -> bool:
    """Whether `start_measuring_each` takes it."""
    return tensor.dtype in TYPES and is_plain(tensor) and tensor.numel() > 0 and not axes_of(tensor)


def _read_later(started: Sequence[_Started], queue: Queue) -> dict[int, Later[Measurement]]:
    """By place. All wait for one event."""

    def later(stored: Later[NDArray[np.uint8]], read: Callable[..., Measurement], shares: int) -> Later[Measurement]:
        return Later(lambda: read(stored.fetch()), stored.size // shares)

    found = {}
    for one, stored in zip(started, fetch_each_later([one.result for one in started], queue), strict=True):
        for place, read in one.readers.items():
            found[place] = later(stored, read, shares=len(one.readers))
    return found


def _read_row(dtype: torch.dtype, rows: int, row: int, size: int, result: NDArray[np.uint8]) -> Measurement:
    return measurement_of(result.reshape(rows, -1)[row], dtype, size)


def _measure_on_host(dtype: torch.dtype, need: Need, stored: NDArray[np.uint8]) -> Measurement:
    copy = torch.from_numpy(stored).view(dtype)
    array = Array((copy.float() if dtype in TYPES else copy).numpy(), str(dtype).removeprefix("torch."))
    return NumpyKernel().measure(array, need)


def start_trial(variant: Variant, queue: Queue, scratch: Scratch) -> Trial:
    """Queue the variant's work on samples. They start at an odd address, among other values."""
    dtype, need, layout = variant
    cuts = [1, 9, 5000] if layout is Layout.MANY else []
    pending = []
    for sample in _samples(dtype):
        padded = torch.full((*(n + 1 for n in _SHAPE), dtype.itemsize), 0x3C, dtype=torch.uint8, device="cpu")
        place = _with_gaps if layout is Layout.GAPS else _without_gaps
        place(padded).copy_(sample.view(torch.uint8).view(*_SHAPE, -1))
        uploaded = place(queue.upload(padded)).view(dtype)
        result = variant.start(uploaded.view(-1).tensor_split(cuts) if cuts else [uploaded], queue, scratch)
        expected = [resolved(TorchKernel().measure(part, need)) for part in sample.tensor_split(cuts)]
        pending.append((polled(queue, result), expected))

    def outcome() -> bool | None:
        for arrived, expected in pending:
            if (copy := arrived()) is None:
                return None
            for words, one in zip(copy.numpy().reshape(len(expected), -1), expected, strict=True):
                if not _agree(measurement_of(words, dtype, int(one.moments.size)), one, need):
                    return False
        return True

    return outcome


def _with_gaps(padded: Tensor) -> Tensor:
    return padded[1:, 1:, 1:]


def _without_gaps(padded: Tensor) -> Tensor:
    return padded.flatten(0, 2)[1 : _LENGTH + 1].view(*_SHAPE, -1)


def _samples(dtype: torch.dtype) -> list[Tensor]:
    """Random bit patterns, which include subnormals. For float32, also values so close that they need every level."""
    generator = np.random.default_rng(0)  # Not torch's, whose state is the user's.
    patterns = torch.from_numpy(generator.integers(0, 256, _LENGTH * dtype.itemsize, np.uint8)).view(dtype)
    samples = [patterns]
    if dtype == torch.float32:
        close = generator.integers(-20, 20, _LENGTH) + generator.integers(0, 200, _LENGTH) * 2.0**-19
        samples += [torch.from_numpy(values.astype(np.float32)) for values in (close, (1 + close / 1e4) * 1e-39)]
    odd = torch.from_numpy(np.array([0.0, -0.0, np.nan, np.inf, -np.inf], np.float32)).to(dtype).view(torch.uint8)
    patterns.view(torch.uint8)[: len(odd)] = odd
    return samples


def _agree(found: Measurement, expected: Measurement, need: Need) -> bool:
    mine, theirs = found.moments, expected.moments
    if need == Need.RANGE:
        return all(getattr(mine, field) == getattr(theirs, field) for field in _FIELDS_OF_A_RANGE)
    return (
        mine._replace(origin=theirs.origin, offset=theirs.offset, spread=theirs.spread) == theirs
        and abs(mine.center - theirs.center) <= 1e-9 * theirs.root_mean_square
        and math.isclose(mine.spread, theirs.spread, rel_tol=1e-9)
        and found.histogram.shift == expected.histogram.shift
        and np.array_equal(found.histogram.bins, expected.histogram.bins)
        and np.array_equal(found.histogram.counts, expected.histogram.counts)
    )
