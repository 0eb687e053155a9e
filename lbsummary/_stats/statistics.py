"""The table of statistics, and the selection from it that `stats=` asks for. A new statistic is a new row."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .histogram import Histogram
from .keys import Integers, bins_of, lower_edges
from .measurement import Measurement, Need

_PERCENTILE = re.compile(r"p([0-9]{1,3}(?:\.[0-9]{1,12})?)")
# Rounding to nearest even gives 0 up to and including half the least subnormal, and Inf from half a step past the
# greatest number on. A float8 type's range is its greatest number over the greatest that gives 0.
_FP16_ZERO, _FP16_FINITE = 2.0**-25, math.nextafter(65520, 0)
_E4M3_RANGE, _E5M2_RANGE = 448 / 2.0**-10, 57344 / 2.0**-17


class Statistic(NamedTuple):
    """A row of the table: how much of a tensor must be measured, and how the statistic follows from the result."""

    need: Need
    value: Callable[[Measurement], float | None] | None  # None for the histogram, which is not one number.


# Those that `reduce_stats` writes by default, in the order in which it writes them.
DEFAULT = {
    "mean": Statistic(Need.MOMENTS, lambda measured: measured.moments.mean()),
    "stdev": Statistic(Need.MOMENTS, lambda measured: measured.moments.stdev()),
    "min": Statistic(Need.RANGE, lambda measured: measured.moments.minimum()),
    "max": Statistic(Need.RANGE, lambda measured: measured.moments.maximum()),
    "2norm": Statistic(Need.MOMENTS, lambda measured: measured.moments.norm()),
    "nan_count": Statistic(Need.RANGE, lambda measured: measured.moments.nans),
    "inf_count": Statistic(Need.RANGE, lambda measured: measured.moments.infs),
    "zero_fraction": Statistic(Need.MOMENTS, lambda measured: measured.moments.zero_fraction()),
    "histogram": Statistic(Need.HISTOGRAM, None),
}
# Those that `stats=` may name.
OFFERED = DEFAULT | {
    "rms": Statistic(Need.MOMENTS, lambda measured: measured.moments.rms()),
    "absmax": Statistic(Need.RANGE, lambda measured: measured.moments.absmax()),
    "underflow_fp16": Statistic(Need.HISTOGRAM, lambda measured: _share_up_to(measured, _FP16_ZERO)),
    "overflow_fp16": Statistic(Need.HISTOGRAM, lambda measured: _share_above(measured, _FP16_FINITE)),
    "underflow_e4m3": Statistic(Need.HISTOGRAM, lambda measured: _share_lost(measured, _E4M3_RANGE)),
    "underflow_e5m2": Statistic(Need.HISTOGRAM, lambda measured: _share_lost(measured, _E5M2_RANGE)),
}
# Also those that only a call of their own writes.
STATISTICS = OFFERED | {
    "total": Statistic(Need.MOMENTS, lambda measured: measured.moments.total()),
    "2norm_squared": Statistic(Need.MOMENTS, lambda measured: measured.moments.squared_norm()),
}


def statistic_named(name: str) -> Statistic | None:
    """A row of the table, or a percentile from `p0` to `p100`."""
    if (match := _PERCENTILE.fullmatch(name)) and float(match[1]) <= 100:
        return Statistic(Need.HISTOGRAM, functools.partial(percentile, percent=float(match[1])))
    return STATISTICS.get(name)


@dataclass(frozen=True)
class Selection:
    """A selection names statistics, in a fixed order. Whoever records one has measured at least to its `need`."""

    names: tuple[str, ...]  # Empty only once the histogram is taken away, or after a merge.
    left_out: tuple[str, ...] = ()  # Those that only some parts of a point asked for.

    @functools.cached_property
    def statistics(self) -> list[tuple[str, Statistic]]:
        return [(name, found) for name in self.names if (found := statistic_named(name))]

    @functools.cached_property
    def need(self) -> Need:
        """How much of a shard must be measured. A replicated tensor needs more, as copies are compared by moments."""
        return max((statistic.need for _, statistic in self.statistics), default=Need.RANGE)

    def need_for(self, replicated: bool) -> Need:
        return max(self.need, Need.MOMENTS) if replicated else self.need

    def without_histogram(self) -> Selection:
        """Percentiles stay, and so does the need to count bins for them."""
        return selection_named(tuple(name for name in self.names if name != "histogram"), self.left_out)

    @classmethod
    def merge(cls, parts: Sequence[Selection]) -> Selection:
        """Only what every part asked for is sure to be measured in all of them."""
        if parts.count(parts[0]) == len(parts):
            return parts[0]
        common = set(parts[0].names).intersection(*(part.names for part in parts))
        asked = {name for part in parts for name in (*part.names, *part.left_out)}
        return selection_named(_in_order(common), _in_order(asked - common))


@functools.lru_cache(1024)
def selection_named(names: tuple[str, ...], left_out: tuple[str, ...] = ()) -> Selection:
    """From names that are checked and in order. Equal selections are mostly one object, which is quick to compare."""
    return Selection(names, left_out)


USUAL = selection_named(tuple(DEFAULT), ())


def selection_of(stats: object) -> Selection:
    """Checks a user's `stats`: None for the usual nine, a name, or several. A Selection passes as it is."""
    if stats is None or isinstance(stats, Selection):
        return stats or USUAL
    if isinstance(stats, bytes) or not isinstance(stats, Iterable):
        raise TypeError(f"stats must be a list of names, such as ['mean', 'p99'], not {type(stats).__name__}")
    names = (stats,) if isinstance(stats, str) else tuple(stats)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"stats must hold names, such as 'mean' or 'p99', not {type(name).__name__}")
    return _checked(names)


def is_offered(name: str) -> bool:
    """Whether `stats=` takes this name."""
    return name in OFFERED or (name not in STATISTICS and statistic_named(name) is not None)


@functools.lru_cache(1024)
def _checked(names: tuple[str, ...]) -> Selection:
    if not names:
        raise ValueError("stats is empty: name a statistic, or pass None for the usual nine")
    plain = {name.encode(errors="backslashreplace").decode() for name in names}  # A subclass of str cannot travel.
    for name in sorted(plain):
        if not is_offered(name):
            raise ValueError(
                f"stats has no {name[:40]!r}: choose from {', '.join(OFFERED)}, and percentiles from p0 to p100, "
                "such as p50 or p99.9"
            )
    return selection_named(_in_order(plain), ())


def _in_order(names: set[str]) -> tuple[str, ...]:
    return (*(name for name in OFFERED if name in names), *sorted(names.difference(OFFERED)))


def percentile(measurement: Measurement, percent: float) -> float | None:
    """A percentile from the histogram, by NumPy's default method. Infinities take their place in the order.

    Each of the two elements that it lies between is placed within its own bin. docs/histograms.md has the accuracy.
    """
    moments = measurement.moments
    if moments.nans:
        return math.nan
    if not moments.size:
        return None
    measurement = Measurement(moments, Histogram(*measurement.histogram.arrays()))  # Unpacked once.
    place = percent * (moments.size - 1) / 100
    index, totals = math.floor(place), measurement.histogram.counts.cumsum()
    lower = _element(measurement, totals, index - moments.negative_infs)
    if place == index:
        return lower
    upper = _element(measurement, totals, index + 1 - moments.negative_infs)
    return lower if lower == upper else lower * (index + 1 - place) + upper * (place - index)


def _element(measurement: Measurement, totals: Integers, index: int) -> float:
    """About the value at `index` among the sorted finite elements."""
    moments = measurement.moments
    shift, bins, counts = measurement.histogram.arrays()
    if not 0 <= index < moments.finite:
        return math.copysign(math.inf, index)
    if index == 0:
        return float(moments.least)
    if index == moments.finite - 1:
        return float(moments.greatest)
    at = int(totals.searchsorted(index, "right"))
    count, first_key = int(counts[at]), int(bins[at]) << shift
    before = index - (int(totals[at]) - count)
    if first_key == 0 and before < moments.zeros:
        return 0.0
    start, end = lower_edges(np.array([first_key, first_key + (1 << shift) - 1]), 0).tolist()
    # The known end comes first, as a very wide bin may reach into the keys of NaN.
    start, end = max(float(moments.least), start), min(float(moments.greatest), end)
    return float(start + (end - start) * ((before + 0.5) / count))


def _share_lost(measurement: Measurement, float8_range: float) -> float | None:
    """The share that becomes 0 once the greatest magnitude is scaled to the type's greatest number."""
    return _share_up_to(measurement, measurement.moments.magnitude / float8_range)


def _share_up_to(measurement: Measurement, limit: float) -> float | None:
    above = _share_above(measurement, limit)
    return None if above is None else 1 - above


def _share_above(measurement: Measurement, limit: float) -> float | None:
    """The share of the finite elements other than zeros whose magnitude exceeds `limit`, or None if there are none.

    A bin that the limit cuts is taken to be evenly filled. docs/calls.md has the accuracy.
    """
    moments = measurement.moments
    shift, bins, counts = measurement.histogram.arrays()
    if moments.finite == moments.zeros:
        return None
    # These are keys, of which ~highest is that of -limit. The outer bins end at the known range, and the counts are
    # rounded up, so the share is 0 exactly if no element exceeds the limit.
    least, greatest, highest = bins_of(np.array([moments.least, moments.greatest, limit], np.float64))
    first, last = np.maximum(bins << shift, least), np.minimum((bins << shift) + ((1 << shift) - 1), greatest)
    width = last - first + 1
    within = np.maximum(np.minimum(last, highest) - np.maximum(first, ~highest) + 1, 0)
    without_zeros = np.where(bins == 0, counts - moments.zeros, counts)
    above = np.ceil(without_zeros * ((width - within) / width))
    return float(above.sum() / (moments.finite - moments.zeros))
