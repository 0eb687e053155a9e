"""Decides for each tensor whether the Triton programs take it, and falls back for good if they fail.

Before a variant of the programs gets a user's tensor, a trial holds it against the portable kernel on a small sample.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._stats import Measurement, Need
from ..interface import Array, Later, Soon, resolved, warn_of_fallback
from ..numpy import NumpyKernel
from ..streams import Queue, current_queue, fetch_later, is_plain, polled
from ..torch import TorchKernel, hold
from .launch import INTERPRETED, TYPES, Scratch, axes_of, measurement_of, start_measuring
from .screening import PATTERNS, start_screening

SMALL = 2**13  # A copy of this many float32 is no larger than a result, and takes one launch.
_NUMPY_TYPES = {torch.float64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool}
# Whether the programs were right, or None while the device has yet to say. Asking never waits.
Trial = Callable[[], bool | None]

_ROWS = 91
_LENGTH = _ROWS * 99  # Several programs, and a last tile that is not full.


class TritonKernel:
    """The TensorKernel for GPUs. The portable kernel takes other types, and all tensors until a trial has passed."""

    device_type: str | None = "cpu" if INTERPRETED else "cuda"

    def __init__(self) -> None:
        self._portable = TorchKernel()
        self._has_failed = False
        self._trials: dict[Hashable, Trial] = {}
        self._passed: set[Hashable] = set()
        self._idle_scratch: dict[torch.device, tuple[Queue, Scratch]] = {}
        self._lock = threading.RLock()  # Triton's interpreter keeps its state in globals.

    def measure(self, tensor: Tensor, need: Need) -> Soon[Measurement]:
        size, dtype, counting = tensor.numel(), tensor.dtype, need == Need.HISTOGRAM
        if is_plain(tensor) and size <= SMALL and (dtype in TYPES or dtype in _NUMPY_TYPES):
            copy = hold(tensor)
            return Later(lambda: _measure_on_host(copy.fetch(), need), copy.size)
        if is_plain(tensor) and dtype in TYPES and not self._has_failed:
            queue, has_gaps = current_queue(tensor.device), axes_of(tensor)[0] is not None
            with self._launching(queue), self._scratch(queue) as scratch:
                variant = (dtype, counting, has_gaps)
                if self._is_proven((queue.device, *variant), lambda: measuring_trial(queue, *variant, scratch)):
                    result = fetch_later(start_measuring(tensor, counting, scratch), queue)
                    return Later(lambda: measurement_of(result.fetch(), dtype, size), result.size)
        return self._portable.measure(tensor, need)

    def screen(self, tensors: Sequence[Tensor]) -> Later[list[int]]:
        queue, dtype = current_queue(tensors[0].device), tensors[0].dtype
        if dtype in PATTERNS and all(is_plain(tensor) and tensor.is_contiguous() for tensor in tensors):
            with self._launching(queue):
                if self._is_proven((queue.device, dtype), lambda: screening_trial(queue, dtype)):
                    flaws = fetch_later(start_screening(tensors, queue), queue)
                    return Later(lambda: flaws.fetch().view(np.int64).tolist(), flaws.size)
        return self._portable.screen(tensors)

    def _is_proven(self, variant: Hashable, start_trial: Callable[[], Trial]) -> bool:
        """No record rests on a variant that has not passed, so a failed trial leaves nothing to take back."""
        if self._has_failed:
            return False
        if variant not in self._passed:
            if variant not in self._trials:
                self._trials[variant] = start_trial()
            outcome = self._trials[variant]()
            if outcome is None:
                return False
            if not outcome:
                raise ArithmeticError("its result for a sample is wrong")
            self._passed.add(variant)
        return True

    @contextlib.contextmanager
    def _launching(self, queue: Queue) -> Iterator[None]:
        """If the block fails, the caller goes on after it, and no block launches anything again."""
        with self._lock, queue.entered(), np.errstate(all="ignore"):  # The interpreter computes in NumPy.
            try:
                yield
            except torch.cuda.OutOfMemoryError:  # No fault of the programs, and the portable kernel needs more.
                raise
            except Exception as error:  # A missing C compiler, an old GPU and an old Triton each raise their own kind.
                if not self._has_failed:
                    self._has_failed = True
                    warn_of_fallback("triton", f"{type(error).__name__}: {error}")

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


def _measure_on_host(copy: Tensor, need: Need) -> Measurement:
    array = Array((copy.float() if copy.dtype in TYPES else copy).numpy(), str(copy.dtype).removeprefix("torch."))
    return NumpyKernel().measure(array, need)


def measuring_trial(queue: Queue, dtype: torch.dtype, counting: bool, has_gaps: bool, scratch: Scratch) -> Trial:
    trials = []
    for sample in _samples(dtype):
        expected = resolved(TorchKernel().measure(sample, Need.HISTOGRAM if counting else Need.MOMENTS))
        rows = sample.view(torch.uint8).view(_ROWS, -1)
        uploaded = queue.upload(torch.cat([rows, ~rows], 1) if has_gaps else rows).view(dtype)
        result = start_measuring(uploaded[:, : _LENGTH // _ROWS], counting, scratch)

        def is_right(words: NDArray[Any], expected: Measurement = expected) -> bool:
            return _agree(measurement_of(words, dtype, _LENGTH), expected)

        trials.append(_trial(queue, result, is_right))

    def outcome() -> bool | None:
        outcomes = [trial() for trial in trials]
        return None if None in outcomes else all(outcomes)

    return outcome


def screening_trial(queue: Queue, dtype: torch.dtype) -> Trial:
    sample = torch.ones(5 * _LENGTH, dtype=dtype, device="cpu")
    sample[_LENGTH], sample[3 * _LENGTH - 1], sample[3 * _LENGTH + 5000] = -math.inf, math.nan, math.inf
    expected = TorchKernel().screen(sample.split(_LENGTH)).fetch()
    result = start_screening(queue.upload(sample).split(_LENGTH), queue)
    return _trial(queue, result, lambda flaws: flaws.tolist() == expected)


def _trial(queue: Queue, result: Tensor, is_right: Callable[[NDArray[Any]], bool]) -> Trial:
    arrived = polled(queue, result)
    return lambda: None if (copy := arrived()) is None else is_right(copy.numpy())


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


def _agree(found: Measurement, expected: Measurement) -> bool:
    mine, theirs = found.moments, expected.moments
    return (
        mine._replace(origin=theirs.origin, offset=theirs.offset, spread=theirs.spread) == theirs
        and abs(mine.center - theirs.center) <= 1e-9 * theirs.root_mean_square
        and math.isclose(mine.spread, theirs.spread, rel_tol=1e-9)
        and found.histogram.shift == expected.histogram.shift
        and np.array_equal(found.histogram.bins, expected.histogram.bins)
        and np.array_equal(found.histogram.counts, expected.histogram.counts)
    )
