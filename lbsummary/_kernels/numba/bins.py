"""The compiled form of `_stats/histogram.py`: it merges and packs histograms into the same bins and the same bytes.

Where the outcome of a comparison is as good as random, these loops compute with it instead of branching on it. An
unsigned index spares the check for a negative one.
"""

from typing import Any

import numpy as np

from ..._stats import MOST_BINS
from ..._stats.histogram import HEADER, WIDE
from ..._stats.keys import reordered
from .compiler import part_of_a_loop

ROOM = 2**14  # The length of each vector of bins or counts that the loops work in.
LONGEST_PACKED = HEADER.size + 17 * MOST_BINS
_HEADER = HEADER.size

part_of_a_loop(reordered)
END = 2**63 - 1  # Closes a vector of bins. No finite value has this key.


@part_of_a_loop
def key_of(value: Any) -> Any:
    return reordered(np.float64(np.float64(value) + 0.0).view(np.int64))


@part_of_a_loop
def value_of(key: Any) -> Any:
    return np.int64(reordered(key)).view(np.float64)


@part_of_a_loop
def hashed(key: Any, bits: int) -> Any:
    """Unsigned: the key of -x is the complement of that of x, and a signed shift would give both one hash."""
    word = np.uint64(key)
    return (word ^ (word >> np.uint64(29))) * np.uint64(0x2545F4914F6CDD1D) >> np.uint64(64 - bits)


@part_of_a_loop
def shift_needed(bins: Any) -> int:
    """The least further shift after which ascending bins, which may repeat, are few enough."""
    if len(bins) <= MOST_BINS:
        return 0
    lower, upper = bins[:-1], bins[1:]
    low, high, shift = 0, 63, 0
    while low < high:
        changes, bit = 0, np.uint64(1) << np.uint64(shift)
        for index in range(len(lower)):
            changes += int(np.uint64(lower[index] ^ upper[index]) >= bit)
        if changes < MOST_BINS:
            high = shift
        else:
            low = shift + 1
        shift = low if low < 3 else (low + high) // 2  # A merge seldom needs more than two.
    return low


@part_of_a_loop
def coarsen(bins: Any, counts: Any, shift: Any) -> int:
    """Shift ascending bins in place, and add up those that are then equal. Returns how many are left."""
    if not len(bins):
        return 0
    last, total, at = bins[0] >> shift, 0, np.uint64(0)
    for index in range(len(bins)):
        this = bins[index] >> shift
        is_new = np.int64(this != last)
        at += np.uint64(is_new)
        total = (total & (is_new - 1)) + counts[index]
        bins[at], counts[at], last = this, total, this
    return int(np.int64(at) + 1)


@part_of_a_loop
def pack(shift: int, bins: Any, counts: Any, packed: Any) -> int:
    """Returns the number of bytes. It leaves `bins` in disorder."""
    length = len(bins)
    if not length:
        return 0
    gaps, wide, last = packed[_HEADER:], np.uint64(0), 0
    for index in range(length):
        gap, last = bins[index] - last, bins[index]
        gaps[index] = min(np.uint64(gap), np.uint64(WIDE))
        if np.uint64(gap) >= np.uint64(WIDE):
            bins[wide] = gap
            wide += np.uint64(1)
    used = planes = 0
    for index in range(length):
        used |= counts[index]
    while used:
        used, planes = used >> 8, planes + 1
    wides = np.int64(wide)
    packed[0], packed[1] = shift, planes
    packed[2], packed[3], packed[4], packed[5] = length, length >> 8, wides, wides >> 8
    _write_planes(bins[:wides], 8, gaps[length:])
    _write_planes(counts, planes, gaps[length + 8 * wides :])
    return int(_HEADER + length + 8 * wides + planes * length)


@part_of_a_loop
def unpack(packed: Any, bins: Any, counts: Any) -> int:
    """Returns the number of bins. The shift is the first byte."""
    length, wides = np.int64(packed[2]) + 256 * np.int64(packed[3]), np.int64(packed[4]) + 256 * np.int64(packed[5])
    gaps = packed[_HEADER:]
    _read_planes(gaps[length:], 8, counts[:wides])
    last, wide = np.int64(0), np.uint64(0)
    for index in range(length):
        gap = np.int64(gaps[index])
        if gap == WIDE:
            gap = counts[wide]
            wide += np.uint64(1)
        last += gap
        bins[index] = last
    _read_planes(gaps[length + 8 * wides :], np.int64(packed[1]), counts[:length])
    return int(length)


@part_of_a_loop
def _write_planes(numbers: Any, planes: int, packed: Any) -> None:
    for plane in range(planes):
        row, shift = packed[plane * len(numbers) :], 8 * plane
        for index in range(len(numbers)):
            row[index] = numbers[index] >> shift


@part_of_a_loop
def _read_planes(packed: Any, planes: Any, numbers: Any) -> None:
    for index in range(len(numbers)):
        numbers[index] = packed[index]
    for plane in range(1, planes):
        row, shift = packed[plane * len(numbers) :], 8 * plane
        for index in range(len(numbers)):
            numbers[index] |= np.int64(row[index]) << shift


@part_of_a_loop
def coarsen_and_pack(shift: int, bins: Any, counts: Any, packed: Any) -> int:
    """Pack the histogram of ascending bins that do not repeat. Returns the number of bytes."""
    length, more = len(bins), shift_needed(bins)
    if more:
        length = coarsen(bins, counts, more)
    return pack(shift + more, bins[:length], counts[:length], packed)


def merge_groups(packed: Any, starts: Any, group_ends: Any, work: Any, merged: Any, merged_ends: Any) -> None:
    """Merge each group of packed histograms, none of which is empty.

    Part i begins at `starts[i]`, and group g ends before part `group_ends[g]`.
    """
    part_bins, part_counts, first, written = work[4], work[5], 0, 0
    for group in range(len(group_ends)):
        parts, first = starts[first : group_ends[group]], group_ends[group]
        shift = length = 0
        for start in parts:
            shift = max(shift, int(np.int64(packed[start])))
        bins, counts, spare_bins, spare_counts = work[0], work[1], work[2], work[3]
        for start in parts:
            if length + MOST_BINS >= ROOM:
                more = shift_needed(bins[:length])
                length, shift = coarsen(bins[:length], counts[:length], more), shift + more
            part = unpack(packed[start:], part_bins, part_counts)
            if packed[start] < shift:
                part = coarsen(part_bins[:part], part_counts[:part], shift - np.int64(packed[start]))
            bins[length] = part_bins[part] = END
            length = _add(bins, counts, part_bins, part_counts, spare_bins, spare_counts)
            bins, counts, spare_bins, spare_counts = spare_bins, spare_counts, bins, counts
        written += coarsen_and_pack(shift, bins[:length], counts[:length], merged[written:])
        merged_ends[group] = written


@part_of_a_loop
def _add(bins: Any, counts: Any, other_bins: Any, other_counts: Any, sum_bins: Any, sum_counts: Any) -> int:
    """Both runs of bins close with END. Returns the length of their sum."""
    mine = theirs = at = np.uint64(0)
    while True:
        one, other = bins[mine], other_bins[theirs]
        while one == other:  # In long runs, where a branch is quicker.
            if one == END:
                return int(np.int64(at))
            sum_bins[at], sum_counts[at] = one, counts[mine] + other_counts[theirs]
            mine, theirs, at = mine + np.uint64(1), theirs + np.uint64(1), at + np.uint64(1)
            one, other = bins[mine], other_bins[theirs]
        lower = min(one, other)
        take_mine, take_theirs = np.int64(one == lower), np.int64(other == lower)
        sum_bins[at], sum_counts[at] = lower, (counts[mine] & -take_mine) + (other_counts[theirs] & -take_theirs)
        mine, theirs, at = mine + np.uint64(take_mine), theirs + np.uint64(take_theirs), at + np.uint64(1)
