"""Places a window for a vector by a sample of it. A poor window costs time, never accuracy.

A window is (shift, start, width, off_grid, busiest slot). A value's place is (its bits without the sign >> shift) -
start. It misses the window unless that is below the width and it has none of the bits in `off_grid`.
"""

from typing import Any

import numpy as np

from ..._stats import MOST_BINS
from ..._stats.keys import MANTISSA_BITS
from .bins import hashed, key_of
from .compiler import part_of_a_loop
from .strays import is_ordinary, magnitude_at, place_of
from .sweep import LANES, NEGATIVE, WIDTH

SAMPLE = 2**12
MARK_BITS = 14
_MOST_VISITS = 2**12
_USUAL_SHIFT = 43  # Where the search begins: a sample of a bell needs about this much.
_CANDIDATES, _JURY = 16, 256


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
        return key_shift, (0, 0, 0, 0, 0)
    start = (low >> shift) - (slack - slack // 4)  # Unseen values are more often smaller than larger.

    # The first few values, one of each cache line, stand for the window's centre and for the busiest slot.
    jury, most_near, most_equal, busiest = keys[:_JURY], 0, _JURY // 8, -1
    for candidate in range(0, min(len(keys), _CANDIDATES * LANES), LANES):
        own, near, equal = keys[candidate] >> key_shift, 0, 0
        for index in range(len(jury)):
            near += int(np.uint64((jury[index] >> key_shift) - own + WIDTH // 4) < np.uint64(WIDTH // 2))
            equal += jury[index] >> key_shift == own
        if slack < 0 and near > most_near:
            most_near, start = near, (magnitude_at(sample, candidate) >> shift) - WIDTH // 2
        if equal > most_equal:
            most_equal, busiest = equal, candidate

    # Float32 subnormals are spaced unlike their float64 keys. They stay outside, as do Inf and NaN.
    first_normal, infinity = (1 << mantissa) >> shift, (exponents << mantissa) >> shift
    start = max(min(start, infinity - WIDTH), first_normal)
    width, off_grid, slot = min(WIDTH, infinity - start), 0 if key_shift else (1 << shift) - 1, 0
    if busiest >= 0:
        place = place_of(magnitude_at(sample, busiest), (shift, start, width, off_grid, 0))
        slot = 0 if place == WIDTH else place + (NEGATIVE if sample[busiest] < 0 else 0)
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
            line += stride - (lines if line + stride >= lines else 0)
        useful, kept = 0, np.uint64(0)
        for index in range(len(fresh)):
            useful += is_ordinary(fresh[index])
        for index in range(len(fresh) if useful < len(fresh) else 0):
            value = fresh[kept] = fresh[index]
            kept += np.uint64(is_ordinary(value))
        found += useful
    return found


@part_of_a_loop
def _sure_shift(keys: Any, known_shift: int, marks: Any) -> int:
    """Each bin sets the mark at its hash, which needs no sort. Two may share one, so the count is never too high."""
    low, high = known_shift, 63 if len(keys) > MOST_BINS else 0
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
