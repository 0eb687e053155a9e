"""The table of statistics. A new one is a new row."""

from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from .measurement import Need
from .moments import Moments


class Statistic(NamedTuple):
    """How much of a tensor must be measured for a statistic, and how it follows from the result."""

    need: Need
    value: Callable[[Moments], float | None] | None  # None for the histogram, which is not one number.


STATISTICS = {
    "mean": Statistic(Need.MOMENTS, Moments.mean),
    "stdev": Statistic(Need.MOMENTS, Moments.stdev),
    "min": Statistic(Need.RANGE, Moments.minimum),
    "max": Statistic(Need.RANGE, Moments.maximum),
    "2norm": Statistic(Need.MOMENTS, Moments.norm),
    "2norm_squared": Statistic(Need.MOMENTS, Moments.squared_norm),
    "nan_count": Statistic(Need.RANGE, attrgetter("nans")),
    "inf_count": Statistic(Need.RANGE, attrgetter("infs")),
    "zero_fraction": Statistic(Need.HISTOGRAM, Moments.zero_fraction),
    "histogram": Statistic(Need.HISTOGRAM, None),
}
