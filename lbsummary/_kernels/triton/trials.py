"""Holds the compiled programs against the portable kernel on a small sample, before they get a user's tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._stats import Measurement, Need
from ..interface import resolved
from ..streams import Queue, polled
from ..torch import TorchKernel
from .launch import Scratch, measurement_of, start_measuring
from .screening import start_screening

# Whether the programs were right, or None while the device has yet to say. Asking never waits.
Trial = Callable[[], bool | None]

_ROWS = 91
_LENGTH = _ROWS * 99  # Several programs, and a last tile that is not full.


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

    def verdict() -> bool | None:
        verdicts = [trial() for trial in trials]
        return None if None in verdicts else all(verdicts)

    return verdict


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
