"""A vector's histogram: from all its values in order, or from one pass that counts them in a window's table."""

from typing import Any

import numpy as np

from ..._stats import MOST_BINS
from ..._stats.keys import MANTISSA_BITS
from .bins import coarsen, key_of, pack, settle, shift_needed
from .compiler import part_of_a_loop
from .scanning import find_moments, scan
from .strays import keeps_bits, take_strays
from .sweep import BUSIEST_SLOTS, MISSED_SLOTS, NEGATIVE, QUEUE, SLOTS, SPREAD

_CHUNK = 32  # Slots that are skipped at once if all are empty.


def measure_sorted(values: Any, work: Any, packed: Any) -> Any:
    """The fields of the Moments of ascending float64, and the number of bytes of their packed histogram."""
    moments = find_moments(values)
    finite = values[moments[8] : moments[8] + moments[0]]  # After the negative infinities.
    bins, counts = work[0][: len(finite)], work[1][: len(finite)]
    for index in range(len(finite)):
        bins[index], counts[index] = key_of(finite[index]), 1
    shift = shift_needed(bins)
    length = coarsen(bins, counts, shift)
    return moments, pack(shift, bins[:length], counts[:length], packed)


def count_run(values: Any, window: Any, key_shift: int, table: Any, strays: Any, copy: Any, work: Any) -> Any:
    """Measure the start of `values`. The stray bins are left in rows 2 and 3 of `work`, in no order.

    Returns the fields of the Moments, the numbers of values read and of stray bins, and the lowest and highest place.
    """
    queue = table[SLOTS:]
    for waiting in range(QUEUE):
        queue[waiting] = MISSED_SLOTS + waiting
    moments, read, stray_bins, used = scan(values, 1.0, table, strays, copy, window, key_shift)
    for waiting in range(QUEUE):
        table[queue[waiting]] += 1
    for missed in range(window[2], window[2] + SPREAD):  # The next window may be wider.
        table[missed] = table[NEGATIVE + missed] = 0
    take_strays(strays, work[2][:stray_bins], work[3], keeps_bits(values, window, key_shift))
    return moments, read, stray_bins, used


def pack_table(
    table: Any,
    window: Any,
    key_shift: int,
    lowest: int,
    highest: int,
    zeros: int,
    mantissa: int,
    work: Any,
    packed: Any,
) -> int:
    """Empty the table into a packed histogram, with the zeros. `mantissa` is that of the values' type, in bits."""
    bins, counts = work[0], work[1]
    shift, start, _, _, busiest = window
    if busiest:
        for slot in range(BUSIEST_SLOTS, BUSIEST_SLOTS + SPREAD):
            table[busiest] += table[slot]
            table[slot] = 0
    end = highest + 1
    while _occupied(table[lowest:end]) + _occupied(table[NEGATIVE + lowest : NEGATIVE + end]) > MOST_BINS:
        for half in (table, table[NEGATIVE:]):
            _add_pairs(half[lowest:end], (start + lowest) & 1, table[MISSED_SLOTS:BUSIEST_SLOTS])
        first, last = (start + lowest) >> 1, (start + end - 1) >> 1
        shift, start, end = shift + 1, first - lowest, lowest + last - first + 1
        key_shift = shift + MANTISSA_BITS - mantissa

    negatives = _take_bins(table[NEGATIVE + lowest : NEGATIVE + end], start + lowest, bins, counts)
    for index in range(negatives // 2):
        other = negatives - 1 - index
        bins[index], bins[other], counts[index], counts[other] = bins[other], bins[index], counts[other], counts[index]
    bins[negatives], counts[negatives] = 0, zeros
    length = negatives + (zeros > 0)
    length += _take_bins(table[lowest:end], start + lowest, bins[length:], counts[length:])
    for index in range(length):
        magnitude = bins[index] << shift
        if mantissa == 23:
            magnitude = np.float64(np.int32(magnitude).view(np.float32)).view(np.int64)
        bins[index] = (~magnitude if index < negatives else magnitude) >> key_shift
    return settle(key_shift, bins[:length], counts[:length], packed)


@part_of_a_loop
def _occupied(slots: Any) -> int:
    occupied = np.uint32(0)
    for index in range(len(slots)):
        occupied = np.uint32(occupied + np.uint32(slots[index] != 0))
    return int(np.int64(occupied))


@part_of_a_loop
def _add_pairs(slots: Any, odd: int, spare: Any) -> None:
    """Join the slots in pairs, which move to the front. If `odd`, the first slot has no partner before it."""
    paired = slots[odd:]
    pairs = len(paired) // 2
    for begin in range(0, pairs, len(spare)):  # Through another vector, or the loop would not vectorise.
        source, target = paired[2 * begin :], paired[begin:]
        length = min(pairs - begin, len(spare))
        for index in range(length):
            spare[index] = source[2 * index] + source[2 * index + 1]
        for index in range(length):
            target[index] = spare[index]
    if len(paired) % 2:
        paired[pairs], pairs = paired[-1], pairs + 1
    rest = paired[pairs:]
    for index in range(len(rest)):
        rest[index] = 0


@part_of_a_loop
def _take_bins(slots: Any, first: int, places: Any, counts: Any) -> int:
    """Move the occupied slots, which are numbered from `first`, out of the table. Returns how many there are."""
    taken = np.uint64(0)
    for begin in range(0, len(slots), _CHUNK):
        chunk = slots[begin : begin + _CHUNK]
        if _occupied(chunk):
            for index in range(len(chunk)):
                places[taken], counts[taken] = first + begin + index, chunk[index]
                taken += np.uint64(chunk[index] != 0)
                chunk[index] = 0
    return int(np.int64(taken))
