"""The portable kernel for torch tensors: torch's own operations, on any device, with the host's results.

No shape here depends on the data and no value is read, so nothing waits for the device until the result is fetched.
"""

import enum
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from .._base.internals import peaks_and_maxima
from .._stats import MOST_BINS, Histogram, Measurement, Moments, Need
from .._stats.keys import MAGNITUDE_BITS, reordered
from .backlog import in_backlog
from .interface import Later, Soon
from .streams import current_queue, fetch_each_later, is_plain, refuse_capture

_BLOCK = 2**21  # Bounds the scratch memory, at about 100 bytes an element.
_EXPONENT_BITS = 0x7FF << 52


class Flaw(enum.IntEnum):
    """A flaw is the worst that is wrong with a tensor."""

    NONE = 0
    NEGATIVE_INF = 1  # Which may be an attention mask.
    NAN_OR_INF = 2


class TorchKernel:
    """The TensorKernel that sorts each block in float64, which is slow but needs nothing that a device might lack."""

    device_type: str | None = None

    def measure(self, tensor: Tensor, need: Need) -> Soon[Measurement]:
        refuse_capture(tensor.device)
        return _start_measuring(tensor, need)

    def measure_each(self, tensors: Sequence[Tensor], need: Need) -> list[Soon[Measurement]]:
        return [self.measure(tensor, need) for tensor in tensors]

    def screen(self, tensors: Sequence[Tensor]) -> Later[list[int]]:
        refuse_capture(tensors[0].device)
        # Torch has no multi-tensor minimum. The greatest magnitude tells as well whether all is finite.
        ends = fetch_later(torch.stack(peaks_and_maxima(list(tensors))).view(2, -1))
        return Later(lambda: flaws_between(zip(*ends.fetch().tolist(), strict=True)), ends.size)


def flaws_between(ends: Iterable[Sequence[float]]) -> list[int]:
    """From each tensor's least value, or its greatest magnitude, and its greatest value. NaN must carry into both."""
    return [_flaw_between(other, greatest) for other, greatest in ends]


def _flaw_between(other: float, greatest: float) -> Flaw:
    if math.isnan(greatest) or greatest == math.inf:
        return Flaw.NAN_OR_INF
    if not math.isfinite(other):
        return Flaw.NEGATIVE_INF
    return Flaw.NONE


def hold(tensor: Tensor) -> Later[Tensor]:
    """Keep a tensor's present values on its device, and bring them to the host when they are asked for."""
    refuse_capture(tensor.device)
    return fetch_later(tensor.to_dense().clone(memory_format=torch.contiguous_format))


def fetch_later(result: Tensor) -> Later[Tensor]:
    """The same without a copy, for a contiguous tensor that nothing will write again."""
    dtype, shape, size = result.dtype, result.shape, result.numel() * result.element_size()
    if result.is_mps:  # Metal may abort the process if a second thread uses it, so this thread waits for the copy.
        copy = result.cpu()
        return Later(lambda: copy, size)
    if not is_plain(result):
        return Later(lambda: _after_all_work(result).cpu(), size)
    (stored,) = fetch_each_later([result], current_queue(result.device))
    return Later(lambda: torch.from_numpy(stored.fetch()).view(dtype).view(shape), size)


def _after_all_work(tensor: Tensor) -> Tensor:
    """A copy to the host waits only for the current stream, and the work may have been queued on another."""
    synchronize = getattr(getattr(torch, tensor.device.type, None), "synchronize", None)
    if synchronize is not None and tensor.numel():
        synchronize(tensor.device)
    return tensor


def _start_measuring(tensor: Tensor, need: Need) -> Soon[Measurement]:
    rows: list[Tensor] = []
    histogram = _DeviceHistogram(tensor.device) if need == Need.HISTOGRAM else None
    for part in blocks(tensor, _BLOCK):
        # Only a copy is read twice, as another stream or process may be writing. Widening copies the narrower types.
        block = part.clone() if part.element_size() == 8 else part
        values = block.to(torch.float64)
        finite = values.isfinite()
        least = values.where(finite, torch.inf).amin()
        rows.append(_moments_row(block, values, finite, least, need))
        if histogram is not None:
            histogram.add(values, finite, least)
    if not rows:
        return Measurement()
    # One result: a row of moments for each block, and then the histogram's shift, keys and counts.
    fields, length = len(rows[0]), len(rows[0]) * len(rows)
    counted = () if histogram is None else (histogram.shift[None], histogram.keys, histogram.counts)

    def read(result: Tensor) -> Measurement:
        words = result.numpy()
        table = words[:length].view(np.float64).reshape(-1, fields)
        moments = Measurement.merge([Measurement(_moments_of(row)) for row in table.tolist()]).moments
        if need < Need.HISTOGRAM:
            return Measurement(moments)
        shift = int(words[length])
        keys, counts = words[length + 1 :].reshape(2, -1)
        return Measurement(moments, Histogram(shift, keys[counts > 0] >> shift, counts[counts > 0]))

    held = fetch_later(torch.cat((torch.cat(rows).view(torch.int64), *counted)))
    measured = Later(lambda: read(held.fetch()), held.size)
    return measured if histogram is None else in_backlog(measured)


def blocks(tensor: Tensor, length: int) -> Iterator[Tensor]:
    """Vectors of at most `length` that together hold the elements. Each is a view, or a copy if there are gaps."""
    if tensor.numel() > length:
        rows = length // (tensor.numel() // len(tensor))
        parts = tensor.split(rows) if rows else tensor.unbind()
        for part in parts:
            yield from blocks(part, length)
    elif tensor.numel():
        yield tensor.reshape(-1)


def _moments_row(block: Tensor, values: Tensor, finite: Tensor, least: Tensor, need: Need) -> Tensor:
    """The fields of Moments, then the factor by which the mean and spread were scaled down."""
    size, greatest = finite.sum(), values.where(finite, -torch.inf).amax()
    origin = offset = spread = zeros = torch.zeros_like(least)
    factor = torch.ones_like(least)
    if need >= Need.MOMENTS:
        if block.element_size() == 8 and not block.is_floating_point():
            # Split into upper and lower bits, each of which float64 holds exactly. Torch has no arithmetic for uint64.
            bits = block.view(torch.int64)
            upper = (bits >> 11 << 11).view(block.dtype).to(torch.float64)
            origin = upper.amin()
            deviations = (upper - origin) + (bits & 0x7FF)
        else:  # A power of two that keeps squares within range.
            peak = torch.maximum(greatest, -least).clamp(2.0**-1022, 2.0**1023)
            factor = (peak.view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
            origin = least.nan_to_num(posinf=0.0) / factor
            deviations = (values / factor - origin).where(finite, 0.0)
        offset = deviations.sum() / size.clamp(min=1)
        spread = ((deviations - offset).where(finite, 0.0).square().sum() / size.clamp(min=1)).sqrt()
        zeros = (values == 0).sum()
    others = (values.isnan().sum(), values.isposinf().sum(), values.isneginf().sum(), zeros)
    fields = (size, origin, offset, spread, least, greatest, *others, factor)
    return torch.stack([field.to(torch.float64) for field in fields])


def _moments_of(row: list[float]) -> Moments:
    *fields, factor = row
    return Moments.of_floats(fields).rescaled(factor)


def _keys_of(values: Tensor) -> Tensor:
    return reordered(values.where(values != 0, 0.0).view(torch.int64))


class _DeviceHistogram:
    """A Histogram in tensors of fixed size. A bin is held as the key of one of its values; unused ones count 0."""

    def __init__(self, device: torch.device) -> None:
        self.shift = torch.zeros((), dtype=torch.int64, device=device)
        self.keys = torch.zeros(MOST_BINS, dtype=torch.int64, device=device)
        self.counts = torch.zeros_like(self.keys)
        self._least = torch.full((), torch.inf, dtype=torch.float64, device=device)
        self._positions = torch.arange(MOST_BINS, device=device)

    def add(self, values: Tensor, finite: Tensor, least: Tensor) -> None:
        self._least = torch.minimum(self._least, least)
        counts = torch.cat((self.counts, finite.to(torch.int64)))
        # Unused bins and non-finite values count 0. They take the least value's key, so they occupy no bin themselves.
        keys, order = torch.cat((self.keys, _keys_of(values))).where(counts > 0, _keys_of(self._least)).sort()
        differences = keys[1:] ^ keys[:-1]
        differences = differences.where(differences >= 0, MAGNITUDE_BITS)
        # The least shift that leaves at most MOST_BINS bins is the one that wipes out this difference.
        one_too_many = differences.topk(MOST_BINS, sorted=False).values.amin()
        self.shift = torch.maximum(self.shift, ((one_too_many >> self._positions[:63]) != 0).sum())
        bin_after = ((differences >> self.shift) != 0).cumsum(0)
        last_of_bin = torch.searchsorted(bin_after, self._positions, right=True)
        totals = counts[order].cumsum(0)[last_of_bin]
        self.keys, self.counts = keys[last_of_bin], totals.diff(prepend=totals.new_zeros(1))
