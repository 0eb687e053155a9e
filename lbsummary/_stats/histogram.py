"""A histogram that is the same however its data is split and in whatever order the parts are merged.

Values are counted in the bins of `keys`, at the least shift at which at most MOST_BINS bins are occupied. More data can
only raise that shift, so a merge shifts all parts to the coarsest, adds, and shifts on if needed.
"""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .keys import Integers

MOST_BINS = 2048
_BITS = [np.uint64(1 << bit) for bit in range(64)]


class Histogram(NamedTuple):
    """The occupied bins, in ascending order, and their counts."""

    shift: int
    bins: Integers
    counts: Integers

    @classmethod
    def of_sorted(cls, bins: Integers, counts: Integers | None = None, shift: int = 0) -> Histogram:
        """From ascending bins at `shift`, which may repeat. Without `counts`, each stands for one value."""
        bins, counts = _add_repeats(bins, counts)
        if len(bins) > MOST_BINS:
            # Two neighbouring bins become one once the highest bit in which they differ is shifted out.
            differences = (bins[1:] ^ bins[:-1]).view(np.uint64)
            more = bisect.bisect(_BITS, False, key=lambda bit: int(np.count_nonzero(differences >= bit)) < MOST_BINS)
            bins, counts = _add_repeats(bins >> more, counts)
            shift += more
        return cls(shift, bins, counts)

    @classmethod
    def of_unsorted(cls, bins: Integers, counts: Integers, shift: int = 0) -> Histogram:
        if len(counts) and int(counts.max()) >> shift == 0:
            # The counts fit into the bits that the shift has freed, and a plain sort is far quicker than argsort.
            packed = bins << shift | counts
            packed.sort()
            return cls.of_sorted(packed >> shift, packed & ((1 << shift) - 1), shift)
        order = bins.argsort(kind="stable")  # Merges runs that are sorted already.
        return cls.of_sorted(bins[order], counts[order], shift)

    @classmethod
    def merge(cls, parts: Sequence[Histogram]) -> Histogram:
        if len(parts) == 1:
            return parts[0]
        shift = max(part.shift for part in parts)
        bins = np.concatenate([part.bins >> (shift - part.shift) for part in parts])
        return cls.of_unsorted(bins, np.concatenate([part.counts for part in parts]), shift)


def _add_repeats(bins: Integers, counts: Integers | None) -> tuple[Integers, Integers]:
    is_edge = np.empty(len(bins) + 1, bool)
    is_edge[0] = is_edge[-1] = True
    np.not_equal(bins[1:], bins[:-1], out=is_edge[1:-1])
    edges = is_edge.nonzero()[0]
    starts = edges[:-1]
    if counts is None:
        return bins[starts], edges[1:] - starts
    if len(starts) == len(bins):
        return bins, counts
    return bins[starts], np.add.reduceat(counts, starts)


EMPTY_HISTOGRAM = Histogram(0, np.empty(0, np.int64), np.empty(0, np.int64))
