"""Compiled forms of `_stats/histogram.py` and `_stats/packing.py`. They give the same bins and the same bytes.

Where the outcome of a comparison is as good as random, these loops compute with it instead of branching on it. An
unsigned index spares the check for a negative one.
"""

from typing import Any

import numpy as np

from ..._stats import MOST_BINS
from ..._stats.keys import reordered
from ..._stats.packing import HEADER, WIDE
from .compiler import part_of_a_loop

ROOM = 2**14  # The length of each vector of bins or counts that the loops work in.
LONGEST_PACKED = HEADER.size + 17 * MOST_BINS
_HEADER = HEADER.size

part_of_a_loop(reordered)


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
    packed[0], packed[1], packed[2], packed[3], packed[4], packed[5] = (
        shift,
        planes,
        length,
        length >> 8,
        wides,
        wides >> 8,
    )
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
def settle(shift: int, bins: Any, counts: Any, packed: Any) -> int:
    """Pack the histogram of ascending bins that do not repeat. Returns the number of bytes."""
    length, more = len(bins), shift_needed(bins)
    if more:
        length = coarsen(bins, counts, more)
    return pack(shift + more, bins[:length], counts[:length], packed)
