"""The record of one number a rank."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._stats import Histogram, Measurement, Moments
from .base import OVERHEAD, Canvas, Key, first_ranks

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
    is_time: bool  # Whether the numbers are a timer's seconds.

    @classmethod
    def of_number(
        cls, wall_time: float, number: float, measurement: Measurement, rank: int, size: int, is_time: bool = False
    ) -> Ranks:
        is_number = not math.isnan(number)
        order, holders = number if is_number else 0.0, () if math.isfinite(number) else (rank,)
        band = {rank - rank % -(-size // MOST_BANDS): (number if math.isfinite(number) else math.inf, rank)}
        return cls(wall_time, measurement, holders, (is_number, order, rank), (is_number, -order, rank), band, is_time)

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
        return (self.wall_time, tuple(self.measurement.moments), *self[2:]), self.measurement.histogram

    @classmethod
    def from_wire(cls, fields: tuple[Any, ...], histogram: Histogram) -> Ranks:
        return cls(fields[0], Measurement(Moments._make(fields[1]), histogram), *fields[2:])

    def render(self, _key: Key, canvas: Canvas) -> None:
        moments = self.measurement.moments
        if moments.nonfinite:
            canvas.nonfinite(moments, self.nonfinite_ranks)
        canvas.scalar("/min", moments.minimum())
        canvas.scalar("/mean", moments.mean())
        canvas.scalar("/max", moments.maximum())
        canvas.scalar("/min_rank", self.lowest[2])
        canvas.scalar("/max_rank", self.highest[2])
        canvas.histogram("/histogram", self.measurement)
