"""Decides for each tensor whether the Triton programs take it, and falls back for good if they fail."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..._stats import Measurement, Need
from ..array import Array
from ..choice import warn_of_fallback
from ..interface import Later, Soon
from ..numpy import NumpyKernel
from ..streams import Queue, current_queue
from ..torch import TorchKernel, hold
from ..transfer import is_plain, post
from .launch import INTERPRETED, TYPES, Scratch, axes_of, measurement_of, start_measuring
from .screening import PATTERNS, start_screening
from .trials import Trial, measuring_trial, screening_trial

SMALL = 2**13  # A copy of this many float32 is no larger than a result, and takes one launch.
_NUMPY_TYPES = {torch.float64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool}


class TritonKernel:
    """A few launches a tensor. The portable kernel takes other types, and all tensors until a trial has passed."""

    name = "triton"
    device_type = "cpu" if INTERPRETED else "cuda"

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
                    result = post(start_measuring(tensor, counting, scratch), queue)
                    return Later(lambda: measurement_of(result.fetch(), dtype, size), result.size)
        return self._portable.measure(tensor, need)

    def screen(self, tensors: Sequence[Tensor]) -> Later[list[int]]:
        """As `TorchKernel.screen`."""
        queue, dtype = current_queue(tensors[0].device), tensors[0].dtype
        if dtype in PATTERNS and all(is_plain(tensor) and tensor.is_contiguous() for tensor in tensors):
            with self._launching(queue):
                if self._is_proven((queue.device, dtype), lambda: screening_trial(queue, dtype)):
                    flaws = post(start_screening(tensors, queue), queue)
                    return Later(lambda: flaws.fetch().view(np.int64).tolist(), flaws.size)
        return self._portable.screen(tensors)

    def _is_proven(self, variant: Hashable, start_trial: Callable[[], Trial]) -> bool:
        """No record rests on a variant that has not passed, so a failed trial leaves nothing to take back."""
        if self._has_failed:
            return False
        if variant not in self._passed:
            if variant not in self._trials:
                self._trials[variant] = start_trial()
            verdict = self._trials[variant]()
            if verdict is None:
                return False
            if not verdict:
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
                    warn_of_fallback(f"{type(error).__name__}: {error}")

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
