"""The loops that Numba compiles. `kernel` builds them, one for each type of argument."""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable

from ..._stats.keys import MAGNITUDE_BITS, reordered
from ..window import WIDTH
from .sweep import IDLE_SLOT, LANES, QUEUE, STRAY_SLOT, sweep

BLOCK = 2**13  # Small enough to be read again from the cache, and for one origin to serve all of it.
STRAY_BITS = 14
_LAST_PAIR = 2 * 2**STRAY_BITS - 2
_INFINITY_BITS = 0x7FF << 52
_MOST_STRAYS = 2**STRAY_BITS // 4  # A quarter full, the hash table still has room for a whole block.

register_jitable(reordered)


def scan(values: Any, origin: Any, table: Any, strays: Any, window: Any) -> Any:
    """The numbers of values read and of stray bins, then the fields of their Moments.

    Without an `origin` there is no mean or spread. With a `table`, values are counted in it, or in the hash table
    `strays` if they lie outside its window; the scan stops early when so many do that another window is called for.
    """
    queue = np.full(QUEUE, IDLE_SLOT, np.uint32)
    done = finite = nans = above = below = zeros = stray_bins = 0
    offset = squares = 0.0
    least, greatest = math.inf, -math.inf
    while done < len(values) and stray_bins < _MOST_STRAYS:
        left = len(values) - done
        block = values[done : done + (left if left < LANES else min(left - left % LANES, BLOCK))]
        done += len(block)
        size, pivot = len(block), np.float64(block[0])
        low = high = total = square = block_zeros = math.nan
        if size >= LANES:
            if origin is None:
                low, high, total, square, block_zeros = sweep(block, None, table, queue, window)
            else:
                low, high, total, square, block_zeros = sweep(block, pivot, table, queue, window)
        if table is not None:
            for waiting in range(QUEUE):
                table[queue[waiting]] += 1
                queue[waiting] = IDLE_SLOT
            if size < LANES or table[STRAY_SLOT] or table[STRAY_SLOT + 1]:
                table[STRAY_SLOT] = table[STRAY_SLOT + 1] = 0
                stray_bins += _count_strays(block, size < LANES, strays.reshape(-1), window)
        if not (math.isfinite(low) and math.isfinite(high)):
            size, pivot, low, high, total, square, block_zeros, positive, negative = _sweep_one_by_one(block)
            nans += len(block) - size - positive - negative
            above += positive
            below += negative
        least, greatest = min(least, low), max(greatest, high)
        finite += size
        zeros += int(block_zeros)
        if origin is not None and size:
            if finite == size:
                origin[0] = pivot
            gap = (pivot - origin[0]) + total / size - offset
            offset += gap * (size / finite)
            squares += max(square - total * total / size, 0.0) + gap * gap * (size / finite) * (finite - size)
    return (
        done,
        stray_bins,
        finite,
        offset,
        math.sqrt(squares / max(finite, 1)),
        least,
        greatest,
        nans,
        above,
        below,
        zeros,
    )


@register_jitable  # type: ignore[untyped-decorator]
def _sweep_one_by_one(block: Any) -> Any:
    """For a block with NaN or Inf, or too short for a vector."""
    size = zeros = positive = negative = 0
    pivot = total = square = 0.0
    low, high = math.inf, -math.inf
    for element in block:
        value = np.float64(element)
        if math.isfinite(value):
            if not size:
                pivot = value
            size += 1
            zeros += value == 0
            low, high = min(low, value), max(high, value)
            total += value - pivot
            square += (value - pivot) * (value - pivot)
        elif value > 0:
            positive += 1
        elif value < 0:
            negative += 1
    return size, pivot, low, high, total, square, zeros, positive, negative


@register_jitable  # type: ignore[untyped-decorator]
def _count_strays(block: Any, everything: bool, strays: Any, window: Any) -> int:
    """Count the finite values that the table missed in pairs of (bin, count). Returns how many pairs are new."""
    key_shift, shift, start, off_grid, _ = window
    # Hashed first, in a loop that vectorises: a load may have to wait until all earlier stores know their address.
    keys, places = np.empty(len(block), np.int64), np.empty(len(block), np.uint32)
    for index in range(len(block)):
        bits = np.float64(np.float64(block[index]) + 0.0).view(np.int64)
        magnitude = bits & MAGNITUDE_BITS
        is_finite = magnitude < _INFINITY_BITS
        if block.itemsize == 4:
            magnitude = np.int64(np.float32(block[index]).view(np.int32)) & 0x7FFFFFFF
        outside = ((magnitude >> shift) - start) & -WIDTH | magnitude & off_grid
        key = keys[index] = reordered(bits) >> key_shift
        place = (key ^ (key >> 29)) * 0x2545F4914F6CDD1D >> (63 - STRAY_BITS) & _LAST_PAIR
        places[index] = place if is_finite & (everything | ((outside != 0) & (magnitude != 0))) else 1
    added, totals = 0, strays[1:]
    for index in range(len(block)):
        key, at = keys[index], places[index]
        if at == 1:
            continue
        if strays[at] != key or not totals[at]:
            while strays[at] != key and totals[at]:
                at = np.uint32((at + 2) & _LAST_PAIR)
            added += not totals[at]
            strays[at] = key
        totals[at] += 1
    return added


def count_patterns(patterns: Any, tables: Any) -> None:
    """Count into four tables in turn, as increments of one counter (half a ReLU's output) wait for each other."""
    first, second, third, fourth = tables[0], tables[1], tables[2], tables[3]
    whole = len(patterns) // 4
    for group in range(whole):
        first[patterns[4 * group]] += 1
        second[patterns[4 * group + 1]] += 1
        third[patterns[4 * group + 2]] += 1
        fourth[patterns[4 * group + 3]] += 1
    for index in range(4 * whole, len(patterns)):
        first[patterns[index]] += 1
