"""A flush's work on many histograms at once. It is compiled once a program has recorded enough of them to gain."""

from collections.abc import Sequence

from .._stats import EMPTY_HISTOGRAM, Measurement, Moments
from .._stats.buckets import Buckets, join_bins
from .choice import compiled_batches

AT_ONCE = 512  # Bounds the memory of a call, and the time for which it shows no progress.


def merge_each(groups: Sequence[Sequence[Measurement]]) -> list[Measurement]:
    """`Measurement.merge` of each group."""
    compiled = compiled_batches()
    if compiled is None:
        return [Measurement.merge(group) for group in groups]
    filled = [[histogram for _, histogram in group if histogram] for group in groups]
    several = [parts for parts in filled if len(parts) > 1]
    merged = (one for at in range(0, len(several), AT_ONCE) for one in compiled.merge(several[at : at + AT_ONCE]))
    return [
        Measurement(
            Moments.pooled([moments for moments, _ in group]),
            next(merged) if len(parts) > 1 else parts[0] if parts else EMPTY_HISTOGRAM,
        )
        for group, parts in zip(groups, filled, strict=True)
    ]


def join_each(measurements: Sequence[Measurement]) -> list[Buckets]:
    """The buckets of each measurement, none of whose histograms may be empty."""
    compiled = compiled_batches()
    if compiled is not None and measurements:
        return compiled.join(measurements)
    return [join_bins(histogram, float(moments.least), float(moments.greatest)) for moments, histogram in measurements]
