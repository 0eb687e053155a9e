"""A vector's histogram: from all its values in order, or from one pass that counts them in a window's table.

A window is (shift, start, width, off_grid, busiest slot). A value's place is (its bits without the sign >> shift) -
start. It misses the window unless that is below the width and it has none of the bits in `off_grid`.
A sample places the window. A poor one costs time, never accuracy.

The inner loops add up the outcomes of comparisons, since a loop with a branch would not vectorise.
"""

from typing import Any

import numpy as np

from ..._stats import MOST_BINS
from ..._stats.keys import MANTISSA_BITS
from .bins import coarsen, coarsen_and_pack, hashed, key_of, pack, shift_needed
from .compiler import part_of_a_loop
from .scanning import (
    NO_WINDOW,
    find_moments,
    is_ordinary,
    keeps_bits,
    magnitude_at,
    place_of,
    scan,
    take_misses,
    width_of,
)
from .sweep import BUSIEST_SLOTS, LANES, MISSED_SLOTS, NEGATIVE, QUEUE, SLOTS, SPREAD, WIDTH

SAMPLE = 2**12
MARK_BITS = 14
_MOST_VISITS = 2**12
_USUAL_SHIFT = 43  # Where the search begins: a sample of a bell needs about this much.
_CANDIDATES, _COMPARED = 16, 256
_CHUNK = 32  # Slots that are skipped at once if all are empty.


def place_window(values: Any, known_shift: int, sample: Any, keys: Any, marks: Any) -> Any:
    """A shift that the histogram is sure to reach, at least `known_shift`, and a window whose slots are no wider."""
    sample = sample[: _take_sample(values, sample[:SAMPLE])]
    keys = keys[: len(sample)]
    mantissa, exponents = (23, 255) if values.itemsize == 4 else (MANTISSA_BITS, 2047)
    low, high, used = 2**63 - 1, 0, 1 << mantissa
    for index in range(len(sample)):
        keys[index], magnitude = key_of(sample[index]), magnitude_at(sample, index)
        low, high, used = min(low, magnitude), max(high, magnitude), used | magnitude
    key_shift = _sure_shift(keys, known_shift, marks)
    shift = max(key_shift - (MANTISSA_BITS - mantissa), 0)
    while not key_shift and not used >> shift & 1:  # Whole numbers and widened bfloat16 have low bits that are all 0.
        shift += 1
    slack = WIDTH - 1 - ((high >> shift) - (low >> shift))
    # A bin that spans powers of two would mix zeros or infinities with other values.
    if low > high or shift > mantissa or (slack < 0 and not key_shift):
        return key_shift, NO_WINDOW
    start = (low >> shift) - (slack - slack // 4)  # Unseen values are more often smaller than larger.

    # The first few values, one of each cache line, stand for the window's centre and for the busiest slot.
    compared = keys[:_COMPARED]
    most_near, most_equal = 0, _COMPARED // 8
    busiest = -1
    for candidate in range(0, min(len(keys), _CANDIDATES * LANES), LANES):
        own, near, equal = keys[candidate] >> key_shift, 0, 0
        for index in range(len(compared)):
            near += int(np.uint64((compared[index] >> key_shift) - own + WIDTH // 4) < np.uint64(WIDTH // 2))
            equal += compared[index] >> key_shift == own
        if slack < 0 and near > most_near:
            most_near, start = near, (magnitude_at(sample, candidate) >> shift) - WIDTH // 2
        if equal > most_equal:
            most_equal, busiest = equal, candidate

    # Float32 subnormals are spaced unlike their float64 keys. They stay outside, as do Inf and NaN.
    first_normal, infinity = (1 << mantissa) >> shift, (exponents << mantissa) >> shift
    start = max(min(start, infinity - WIDTH), first_normal)
    width = min(WIDTH, infinity - start)
    off_grid = 0 if key_shift else (1 << shift) - 1
    slot = 0
    if busiest >= 0:
        place = place_of(magnitude_at(sample, busiest), (shift, start, width, off_grid, 0))
        if place < WIDTH:
            slot = NEGATIVE + place if sample[busiest] < 0 else place
    return key_shift, (shift, start, width, off_grid, slot)


@part_of_a_loop
def _take_sample(values: Any, sample: Any) -> int:
    """Fill `sample` with finite values other than zero, from cache lines all over. Returns how many were found."""
    lines = len(values) // LANES
    stride = divisor = int(lines * 0.6180339887)  # The golden ratio favours no column of a matrix.
    while divisor != 1:  # With a common divisor, the same lines would come again.
        stride += 1
        divisor, rest = stride, lines
        while rest:
            divisor, rest = rest, divisor % rest
    found, line, visits_left = 0, 0, min(lines, _MOST_VISITS)
    while visits_left and found + LANES <= len(sample):
        visits = min((len(sample) - found) // LANES, visits_left)
        fresh, visits_left = sample[found : found + visits * LANES], visits_left - visits
        for visit in range(visits):  # Only copies, so that many lines are on their way from memory at once.
            for index in range(LANES):
                fresh[np.uint64(visit * LANES + index)] = values[np.uint64(line * LANES + index)]
            line += stride
            if line >= lines:
                line -= lines
        useful = 0
        for index in range(len(fresh)):
            useful += is_ordinary(fresh[index])
        if useful < len(fresh):  # The useful ones move to the front.
            kept = np.uint64(0)
            for index in range(len(fresh)):
                value = fresh[kept] = fresh[index]
                kept += np.uint64(is_ordinary(value))
        found += useful
    return found


@part_of_a_loop
def _sure_shift(keys: Any, known_shift: int, marks: Any) -> int:
    """Each bin sets the mark at its hash, which needs no sort. Two may share one, so the count is never too high."""
    if len(keys) <= MOST_BINS:
        return known_shift
    low, high = known_shift, 63
    shift, reach = max(_USUAL_SHIFT, low), 1
    while low < high:
        for index in range(len(keys)):
            marks[hashed(keys[index] >> shift, MARK_BITS)] = 1
        marked = np.uint16(0)
        for index in range(len(marks)):
            marked = np.uint16(marked + marks[index])
            marks[index] = 0
        if shift == _USUAL_SHIFT and MOST_BINS < marked < len(keys) * 3 // 4:  # A step or two short, at most.
            return shift + 1
        if marked > MOST_BINS:
            low, shift = shift + 1, min(shift + reach, (shift + high + 1) // 2)
        else:
            high, shift = shift, max(shift - reach, (low + shift) // 2)
        reach *= 4
    return low


def measure_sorted(values: Any, work: Any, packed: Any) -> Any:
    """The fields of the Moments of ascending float64, and the number of bytes of their packed histogram."""
    moments = find_moments(values)
    size, _, _, _, _, _, _, _, negative_infs, _ = moments
    finite = values[negative_infs : negative_infs + size]
    bins, counts = work[0][: len(finite)], work[1][: len(finite)]
    for index in range(len(finite)):
        bins[index], counts[index] = key_of(finite[index]), 1
    shift = shift_needed(bins)
    length = coarsen(bins, counts, shift)
    return moments, pack(shift, bins[:length], counts[:length], packed)


def count_run(values: Any, window: Any, key_shift: int, table: Any, misses: Any, copy: Any, work: Any) -> Any:
    """Measure the start of `values`. The missed bins are left in rows 2 and 3 of `work`, in no order.

    Returns the fields of the Moments, the numbers of values read and of missed bins, and the lowest and highest place.
    """
    queue = table[SLOTS:]
    for waiting in range(QUEUE):
        queue[waiting] = MISSED_SLOTS + waiting
    moments, read, missed_bins, used = scan(values, 1.0, table, misses, copy, window, key_shift)
    for waiting in range(QUEUE):
        table[queue[waiting]] += 1
    for missed in range(width_of(window), width_of(window) + SPREAD):  # The next window may be wider.
        table[missed] = table[NEGATIVE + missed] = 0
    take_misses(misses, work[2][:missed_bins], work[3], keeps_bits(values, window, key_shift))
    return moments, read, missed_bins, used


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
) -> Any:
    """Empty the table into a packed histogram, with the zeros. Returns the numbers of its bytes and of its values.

    `mantissa` is that of the values' type, in bits.
    """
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
        bins[index], bins[other] = bins[other], bins[index]
        counts[index], counts[other] = counts[other], counts[index]
    length = negatives
    if zeros:
        bins[length], counts[length] = 0, zeros
        length += 1
    length += _take_bins(table[lowest:end], start + lowest, bins[length:], counts[length:])
    counted = 0
    for index in range(length):
        counted += counts[index]
        magnitude = bins[index] << shift
        if mantissa == 23:
            magnitude = np.float64(np.int32(magnitude).view(np.float32)).view(np.int64)
        bins[index] = (~magnitude if index < negatives else magnitude) >> key_shift
    return coarsen_and_pack(key_shift, bins[:length], counts[:length], packed), counted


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
