"""A flush's work on histograms, in one compiled call for all of them.

Each time a background thread takes the GIL back, the training loop loses far more than a histogram's worth of time.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from ..._stats import Histogram, Measurement
from ..._stats.buckets import CORE_CELLS, MOST_BUCKETS, Buckets, tail_steps
from . import buckets, merging
from .bins import LONGEST_PACKED
from .compiler import compiled, vector
from .workspace import borrow, give_back

WORK = numba.int64[:, ::1]


class CompiledBatches:
    """Making one compiles the loops. Using it never does."""

    def __init__(self) -> None:
        data, numbers, floats, results = vector("u1"), vector("i8"), vector("f8"), vector("i8", True)
        self._merge = compiled(merging.merge_groups, data, numbers, numbers, WORK, vector("u1", True), results)
        self._join = compiled(
            buckets.join_all, data, numbers, floats, floats, WORK, results, vector("f8", True), results
        )
        self._tail = tail_steps()

    def merge(self, groups: Sequence[Sequence[Histogram]]) -> list[Histogram]:
        """The merge of each group. No part may be empty."""
        packed, starts = _joined([part for group in groups for part in group])
        group_ends = np.array([*itertools.accumulate(map(len, groups))], np.int64)
        merged, ends = np.empty(len(groups) * LONGEST_PACKED, np.uint8), np.empty(len(groups), np.int64)
        space = borrow()
        self._merge(packed, starts, group_ends, space.work, merged, ends)
        give_back(space)
        view = merged.data
        return [Histogram.of_packed(view[a:b].tobytes()) for a, b in itertools.pairwise([0, *ends.tolist()])]

    def join(self, measurements: Sequence[Measurement]) -> list[Buckets]:
        """The buckets of each. Each must have finite elements."""
        packed, starts = _joined([histogram for _, histogram in measurements])
        ranges = np.array([end for moments, _ in measurements for end in (moments.least, moments.greatest)], np.float64)
        results, sizes = np.empty(len(starts) * 2 * MOST_BUCKETS), np.empty(len(starts), np.int64)
        space, edges = borrow(), np.empty(2 * len(self._tail) + CORE_CELLS + 3, np.int64)
        self._join(packed, starts, ranges, self._tail, space.work, edges, results, sizes)
        give_back(space)
        joined, end = [], 0
        for size in sizes.tolist():
            middle, end = end + size, end + 2 * size
            joined.append(Buckets(results[middle - size : middle], results[middle:end]))
        return joined


def _joined(histograms: list[Histogram]) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """All their bytes, and where each begins."""
    parts = [histogram.packed() for histogram in histograms]
    starts = np.array([0, *itertools.accumulate(map(len, parts))], np.int64)[:-1]
    return np.frombuffer(b"".join(parts), np.uint8), starts
