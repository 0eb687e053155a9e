"""The table of statistics. A new one is a new row."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from .measurement import Measurement, Need
from .percentiles import percentile

_PERCENTILE = re.compile(r"p([0-9]{1,3}(?:\.[0-9]{1,12})?)")


class Statistic(NamedTuple):
    """How much of a tensor must be measured for a statistic, and how it follows from the result."""

    need: Need
    value: Callable[[Measurement], float | None] | None  # None for the histogram, which is not one number.


STATISTICS = {
    "mean": Statistic(Need.MOMENTS, lambda measured: measured.moments.mean()),
    "total": Statistic(Need.MOMENTS, lambda measured: measured.moments.total()),
    "stdev": Statistic(Need.MOMENTS, lambda measured: measured.moments.stdev()),
    "min": Statistic(Need.RANGE, lambda measured: measured.moments.minimum()),
    "max": Statistic(Need.RANGE, lambda measured: measured.moments.maximum()),
    "2norm": Statistic(Need.MOMENTS, lambda measured: measured.moments.norm()),
    "2norm_squared": Statistic(Need.MOMENTS, lambda measured: measured.moments.squared_norm()),
    "nan_count": Statistic(Need.RANGE, lambda measured: measured.moments.nans),
    "inf_count": Statistic(Need.RANGE, lambda measured: measured.moments.infs),
    "zero_fraction": Statistic(Need.MOMENTS, lambda measured: measured.moments.zero_fraction()),
    "histogram": Statistic(Need.HISTOGRAM, None),
    "rms": Statistic(Need.MOMENTS, lambda measured: measured.moments.rms()),
    "absmax": Statistic(Need.RANGE, lambda measured: measured.moments.absmax()),
}


def statistic_named(name: str) -> Statistic | None:
    """A row of the table, or a percentile from `p0` to `p100`."""
    if (match := _PERCENTILE.fullmatch(name)) and float(match[1]) <= 100:
        return Statistic(Need.HISTOGRAM, functools.partial(percentile, percent=float(match[1])))
    return STATISTICS.get(name)
