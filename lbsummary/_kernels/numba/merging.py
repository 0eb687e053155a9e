"""Merges many groups of packed histograms in one compiled call."""

from typing import Any

import numpy as np

from ..._stats import MOST_BINS
from .bins import ROOM, coarsen, settle, shift_needed, unpack
from .compiler import part_of_a_loop

_END = 2**63 - 1  # No finite value has this key.


def merge_groups(packed: Any, starts: Any, group_ends: Any, work: Any, merged: Any, merged_ends: Any) -> None:
    """Part i begins at `starts[i]`, and group g ends before part `group_ends[g]`. No part is empty."""
    first = written = 0
    for group in range(len(group_ends)):
        parts, first = starts[first : group_ends[group]], group_ends[group]
        shift = length = 0
        for start in parts:
            shift = max(shift, int(np.int64(packed[start])))
        bins, counts, spare_bins, spare_counts, part_bins, part_counts = (
            work[0],
            work[1],
            work[2],
            work[3],
            work[4],
            work[5],
        )
        for start in parts:
            if length + MOST_BINS >= ROOM:
                more = shift_needed(bins[:length])
                length, shift = coarsen(bins[:length], counts[:length], more), shift + more
            part = unpack(packed[start:], part_bins, part_counts)
            if packed[start] < shift:
                part = coarsen(part_bins[:part], part_counts[:part], shift - np.int64(packed[start]))
            bins[length] = part_bins[part] = _END
            length = _add(bins, counts, part_bins, part_counts, spare_bins, spare_counts)
            bins, counts, spare_bins, spare_counts = spare_bins, spare_counts, bins, counts
        written += settle(shift, bins[:length], counts[:length], merged[written:])
        merged_ends[group] = written


@part_of_a_loop
def _add(bins: Any, counts: Any, other_bins: Any, other_counts: Any, sum_bins: Any, sum_counts: Any) -> int:
    """Both runs of bins close with _END. Returns the length of their sum."""
    mine = theirs = at = np.uint64(0)
    while True:
        one, other = bins[mine], other_bins[theirs]
        while one == other:  # In long runs, where a branch is quicker.
            if one == _END:
                return int(np.int64(at))
            sum_bins[at], sum_counts[at] = one, counts[mine] + other_counts[theirs]
            mine, theirs, at = mine + np.uint64(1), theirs + np.uint64(1), at + np.uint64(1)
            one, other = bins[mine], other_bins[theirs]
        lower = min(one, other)
        take_mine, take_theirs = np.int64(one == lower), np.int64(other == lower)
        sum_bins[at], sum_counts[at] = lower, (counts[mine] & -take_mine) + (other_counts[theirs] & -take_theirs)
        mine, theirs, at = mine + np.uint64(take_mine), theirs + np.uint64(take_theirs), at + np.uint64(1)
