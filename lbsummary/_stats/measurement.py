"""A measurement is the result of reading a tensor once. Every statistic follows from it."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from .histogram import EMPTY_HISTOGRAM, Histogram
from .moments import Moments


class Need(enum.IntEnum):
    """The level to which a tensor is measured. Each level includes those before it."""

    RANGE = 0  # Size, least, greatest, and the counts of NaN and Inf.
    MOMENTS = 1  # Mean, spread, and the count of zeros.
    HISTOGRAM = 2


class Measurement(NamedTuple):
    """The moments and histogram of some elements. Merging two gives those of all their elements."""

    moments: Moments = Moments()
    histogram: Histogram = EMPTY_HISTOGRAM

    @classmethod
    def merge(cls, parts: Sequence[Measurement]) -> Measurement:
        if len(parts) == 1:
            return parts[0]
        return cls(
            Moments.pooled([part.moments for part in parts]), Histogram.merge([part.histogram for part in parts])
        )
