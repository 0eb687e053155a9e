"""The records of one number a rank."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .._kernels import Array, NumpyKernel, resolved
from .._stats import Histogram, Measurement, Moments, Need
from .base import OVERHEAD, Canvas, Key, Plain, first_ranks

MOST_BANDS = 64


class Ranks(NamedTuple):
    """The ranks' numbers, and who gave the extreme ones. Its size does not grow with the number of ranks."""

    wall_time: float
    measurement: Measurement
    nonfinite_ranks: tuple[int, ...]
    # Keys of which the least wins. As in NumPy's argmin and argmax, NaN beats every number, and then the lowest rank.
    lowest: tuple[bool, float, int]
    highest: tuple[bool, float, int]
    bands: dict[int, tuple[float, int]]  # For each run of ranks, by its first: its greatest number, and that rank.
    is_time: bool = False  # Whether the numbers are a timer's seconds.

    @classmethod
    def of_number(cls, wall_time: float, number: float, measurement: Measurement, rank: int, size: int) -> Ranks:
        is_number = not math.isnan(number)
        order = number if is_number else 0.0
        holders = () if math.isfinite(number) else (rank,)
        band = {band_of(rank, size): (number if math.isfinite(number) else math.inf, rank)}
        return cls(wall_time, measurement, holders, (is_number, order, rank), (is_number, -order, rank), band)

    @classmethod
    def merge(cls, parts: Sequence[Ranks]) -> Ranks:
        times, measurements, holders, lows, highs, all_bands, kinds = zip(*parts, strict=True)
        bands: dict[int, tuple[float, int]] = {}
        for first, greatest in (item for theirs in all_bands for item in theirs.items()):
            bands[first] = max(bands.get(first, greatest), greatest)
        return cls(
            times[0], Measurement.merge(measurements), first_ranks(holders), min(lows), min(highs), bands, all(kinds)
        )

    def footprint(self) -> int:
        return 2 * OVERHEAD + 2 * self.measurement.histogram.bins.nbytes + 16 * len(self.bands)

    def to_wire(self) -> tuple[tuple[Any, ...], Histogram]:
        wall_time, (moments, histogram), *others = self
        return (wall_time, tuple(moments), *others), histogram

    @classmethod
    def from_wire(cls, fields: tuple[Any, ...], histogram: Histogram) -> Ranks:
        wall_time, moments, *others = fields
        return cls(wall_time, Measurement(Moments._make(moments), histogram), *others)

    def render(self, _key: Key, canvas: Canvas) -> None:
        moments = self.measurement.moments
        if moments.nonfinite:
            canvas.nonfinite(moments, self.nonfinite_ranks)
        canvas.scalar("/min", moments.minimum())
        canvas.scalar("/mean", moments.mean())
        canvas.scalar("/max", moments.maximum())
        (*_, min_rank), (*_, max_rank) = self.lowest, self.highest
        canvas.scalar("/min_rank", min_rank)
        canvas.scalar("/max_rank", max_rank)
        canvas.histogram("/histogram", self.measurement)


@dataclass(slots=True)
class Times(Plain):
    """A timer's seconds. Each rank's blocks add up, in whatever rounds they come, so it keeps one for each rank."""

    wall_time: float
    size: int  # That of the job.
    seconds: dict[int, float]  # By rank.

    @classmethod
    def merge(cls, parts: Sequence[Times]) -> Times:
        seconds = dict(parts[0].seconds)
        for part in parts[1:]:
            for rank, more in part.seconds.items():
                seconds[rank] = seconds.get(rank, 0.0) + more
        return cls(parts[0].wall_time, parts[0].size, seconds)

    def footprint(self) -> int:
        return OVERHEAD + 100 * len(self.seconds)

    def compared(self) -> Ranks:
        values = Array(np.fromiter(self.seconds.values(), np.float64), "float64")
        bands: dict[int, tuple[float, int]] = {}
        for rank, seconds in self.seconds.items():
            band = band_of(rank, self.size)
            bands[band] = max(bands.get(band, (seconds, rank)), (seconds, rank))
        lowest = min((True, seconds, rank) for rank, seconds in self.seconds.items())
        highest = min((True, -seconds, rank) for rank, seconds in self.seconds.items())
        measurement: Measurement = resolved(NumpyKernel().measure(values, Need.HISTOGRAM))
        return Ranks(self.wall_time, measurement, (), lowest, highest, bands, is_time=True)

    def render(self, key: Key, canvas: Canvas) -> None:
        self.compared().render(key, canvas)


def band_of(rank: int, size: int) -> int:
    """The first rank of the run of ranks that it lies in."""
    return rank - rank % math.ceil(size / MOST_BANDS)
