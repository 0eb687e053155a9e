"""Measures a torch tensor on its own device, with the same results as on the host.

No shape here depends on the data and no value is read, so nothing waits for the device until the result is fetched.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .._histogram import MAGNITUDE_BITS, MOST_BINS, Histogram
from .._measurement import Measurement, Need
from .._moments import Moments
from .tensors import wait_for

_BLOCK = 2**21  # Bounds the scratch memory, at about 100 bytes an element.
_EXPONENT_BITS = 0x7FF << 52


def start_measuring(tensor: Tensor, need: Need) -> Callable[[], Measurement]:
    """Queue the work on the device. The returned function waits for it and fetches the few kilobytes of results."""
    rows: list[Tensor] = []
    tally = _Tally(tensor.device) if need == Need.HISTOGRAM else None
    for block in _blocks(tensor):
        values = block.to(torch.float64)
        finite = values.isfinite()
        least = values.where(finite, torch.inf).amin()
        rows.append(_moments_row(block, values, finite, least, need))
        if tally is not None:
            tally.add(values, finite, least)
    if not rows:
        return Measurement
    device, table = tensor.device, torch.stack(rows)
    counted = None if tally is None else torch.cat((tally.shift[None], tally.keys, tally.counts))

    def fetch() -> Measurement:
        wait_for(device)
        moments = Measurement.merge([Measurement(_moments_of(row)) for row in table.tolist()]).moments
        if counted is None:
            return Measurement(moments)
        numbers = counted.cpu().numpy()
        shift, (keys, counts) = int(numbers[0]), numbers[1:].reshape(2, -1)
        return Measurement(moments, Histogram(shift, keys[counts > 0] >> shift, counts[counts > 0]))

    return fetch


def _blocks(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.numel() > _BLOCK:
        rows = _BLOCK // (tensor.numel() // len(tensor))
        for part in tensor.split(rows) if rows else tensor.unbind():
            yield from _blocks(part)
    elif tensor.numel():
        yield tensor.reshape(-1)


def _moments_row(block: Tensor, values: Tensor, finite: Tensor, least: Tensor, need: Need) -> Tensor:
    """The fields of Moments, then the factor by which the mean and spread were scaled down."""
    size, greatest = finite.sum(), values.where(finite, -torch.inf).amax()
    origin = offset = spread = zeros = torch.zeros_like(least)
    factor = torch.ones_like(least)
    if need >= Need.MOMENTS:
        if block.dtype == torch.int64:  # Each of the two parts converts exactly.
            upper = (block >> 11 << 11).to(torch.float64)
            origin = upper.amin()
            deviations = (upper - origin) + (block & 0x7FF)
        else:  # A power of two that keeps squares within range.
            peak = torch.maximum(greatest, -least).clamp(2.0**-1022, 2.0**1023)
            factor = (peak.view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
            origin = least.nan_to_num(posinf=0.0) / factor
            deviations = (values / factor - origin).where(finite, 0.0)
        offset = deviations.sum() / size.clamp(min=1)
        spread = ((deviations - offset).where(finite, 0.0).square().sum() / size.clamp(min=1)).sqrt()
    if need == Need.HISTOGRAM:
        zeros = (values == 0).sum()
    others = (values.isnan().sum(), values.isposinf().sum(), values.isneginf().sum(), zeros)
    fields = (size, origin, offset, spread, least, greatest, *others, factor)
    return torch.stack([field.to(torch.float64) for field in fields])


def _moments_of(row: list[float]) -> Moments:
    size, origin, offset, spread, least, greatest, *counts, factor = row
    return Moments(int(size), origin, offset, spread, least, greatest, *map(int, counts)).rescaled(factor)


def _keys_of(values: Tensor) -> Tensor:
    bits = values.where(values != 0, 0.0).view(torch.int64)
    return bits ^ ((bits >> 63) & MAGNITUDE_BITS)


class _Tally:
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
        # What counts 0 joins a bin that is occupied anyway.
        keys, order = torch.cat((self.keys, _keys_of(values))).where(counts > 0, _keys_of(self._least)).sort()
        differences = keys[1:] ^ keys[:-1]
        differences = differences.where(differences >= 0, MAGNITUDE_BITS)
        one_too_many = differences.topk(MOST_BINS, sorted=False).values.amin()
        self.shift = torch.maximum(self.shift, ((one_too_many >> self._positions[:63]) != 0).sum())
        bin_after = ((differences >> self.shift) != 0).cumsum(0)
        last_of_bin = torch.searchsorted(bin_after, self._positions, right=True)
        totals = counts[order].cumsum(0)[last_of_bin]
        self.keys, self.counts = keys[last_of_bin], totals.diff(prepend=totals.new_zeros(1))
