"""The mergeable value behind every scalar statistic."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from operator import mul
from typing import NamedTuple


class Moments(NamedTuple):
    """Count, mean, spread and range of the finite elements, and counts of the others.

    `merge` is associative and commutative up to float64 rounding, with `Moments()` as its identity. It neither
    cancels nor overflows: the mean is kept in two parts, and the spread as a root, never as a sum of squares.
    """

    finite: float = 0  # An int, unless weighted.
    origin: float = 0.0  # The mean of the finite elements is origin + offset.
    offset: float = 0.0
    spread: float = 0.0  # Root mean square deviation from that mean.
    least: float = math.inf  # An int where float64 would round it.
    greatest: float = -math.inf
    nans: int = 0
    positive_infs: int = 0
    negative_infs: int = 0
    zeros: int = 0

    @classmethod
    def of_number(cls, number: float) -> Moments:
        if math.isfinite(number):
            return cls(finite=1, origin=number, least=number, greatest=number, zeros=1 if number == 0 else 0)
        if math.isnan(number):
            return cls(nans=1)
        return cls(positive_infs=1) if number > 0 else cls(negative_infs=1)

    @classmethod
    def of_floats(cls, fields: Sequence[float]) -> Moments:
        """From a kernel's row of results, in which the counts are floats too."""
        finite, origin, offset, spread, least, greatest, *counts = fields
        return cls(int(finite), origin, offset, spread, least, greatest, *map(int, counts))

    @classmethod
    def pooled(cls, parts: Sequence[Moments]) -> Moments:
        """The merge of all, in one step."""
        if len(parts) > 2:
            sizes, origins, offsets, spreads, least, greatest, *counts = zip(*parts, strict=True)
            finite, origin = sum(sizes), origins[sizes.index(max(sizes))]
            shares = [size / (finite or 1) for size in sizes]
            means = [(its - origin) + offset for its, offset in zip(origins, offsets, strict=True)]
            offset = sum(map(mul, shares, means))
            around = map(math.hypot, spreads, [mean - offset for mean in means])
            spread = math.hypot(*map(mul, map(math.sqrt, shares), around))
            if math.isfinite(spread):  # Otherwise the means lie further apart than float64 reaches.
                return cls(finite, origin, offset, spread, min(least), max(greatest), *map(sum, counts))
        return functools.reduce(cls.merge, parts) if parts else cls()

    def merge(self, other: Moments) -> Moments:
        finite = self.finite + other.finite
        if not (self.finite and other.finite):
            only = self if self.finite else other
            origin, offset, spread = only.origin, only.offset, only.spread
        else:
            mine, theirs = self.finite / finite, other.finite / finite
            gap = (other.origin - self.origin) + (other.offset - self.offset)
            origin, offset = self.origin, self.offset + gap * theirs
            between = gap * math.sqrt(mine * theirs)
            if not math.isfinite(offset):  # The means lie further apart than float64 reaches.
                origin, offset = self.center * mine + other.center * theirs, 0.0
                between = (other.center / 2 - self.center / 2) * (2 * math.sqrt(mine * theirs))
            spread = math.hypot(self.spread * math.sqrt(mine), other.spread * math.sqrt(theirs), between)
        return Moments(
            finite,
            origin,
            offset,
            spread,
            min(self.least, other.least),
            max(self.greatest, other.greatest),
            self.nans + other.nans,
            self.positive_infs + other.positive_infs,
            self.negative_infs + other.negative_infs,
            self.zeros + other.zeros,
        )

    def weighted(self, weight: float) -> Moments:
        """Each element counted `weight` times. Only the mean stays meaningful."""
        return self._replace(finite=self.finite * weight) if weight else Moments()

    def rescaled(self, factor: float) -> Moments:
        """The mean and spread of elements that were divided by `factor` for measuring."""
        center = self.center
        rest = (self.origin - center) + self.offset
        return self._replace(origin=center * factor, offset=rest * factor, spread=self.spread * factor)

    @property
    def center(self) -> float:
        """The mean of the finite elements."""
        return self.origin + self.offset

    @property
    def root_mean_square(self) -> float:
        """Of the finite elements."""
        return math.hypot(self.center, self.spread)

    @property
    def magnitude(self) -> float:
        """The greatest absolute value among the finite elements."""
        return max(self.greatest, -self.least)

    @property
    def infs(self) -> int:
        return self.positive_infs + self.negative_infs

    @property
    def nonfinite(self) -> int:
        return self.nans + self.positive_infs + self.negative_infs

    @property
    def size(self) -> float:
        return self.finite + self.nonfinite

    # The statistics of all elements. They carry NaN and Inf as NumPy does, and are None where no element defines them.

    def mean(self) -> float | None:
        if self.nans or (self.positive_infs and self.negative_infs):
            return math.nan
        if self.infs:
            return math.inf if self.positive_infs else -math.inf
        return self.center if self.finite else None

    def total(self) -> float | None:
        """The sum. One that is whole up to the mean's rounding is made whole, so that counts come out exact."""
        if self.nonfinite:
            return self.mean()
        total = self.center * self.finite
        noise = 2**-46 * self.finite * (abs(self.origin) + self.root_mean_square)
        return float(round(total)) if noise < 2**-8 and abs(total - round(total)) <= noise else total

    def stdev(self) -> float | None:
        if self.nonfinite:
            return math.nan
        if self.finite > 1:
            return self.spread * math.sqrt(self.finite / (self.finite - 1))
        return 0.0 if self.finite else None

    def minimum(self) -> float | None:
        if self.nans:
            return math.nan
        if self.negative_infs:
            return -math.inf
        return self.least if self.size else None

    def maximum(self) -> float | None:
        if self.nans:
            return math.nan
        if self.positive_infs:
            return math.inf
        return self.greatest if self.size else None

    def norm(self) -> float:
        if self.nonfinite:
            return math.nan if self.nans else math.inf
        return self.root_mean_square * math.sqrt(self.finite)

    def squared_norm(self) -> float:
        return self.norm() * self.norm()

    def rms(self) -> float | None:
        if self.nonfinite:
            return self.norm()
        return self.root_mean_square if self.finite else None

    def absmax(self) -> float | None:
        if self.nonfinite:
            return self.norm()
        return max(abs(self.least), abs(self.greatest)) if self.finite else None

    def zero_fraction(self) -> float | None:
        return self.zeros / self.size if self.size else None
