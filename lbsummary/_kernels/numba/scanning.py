"""The compiled passes over a tensor's elements.

Values that miss the window are counted in a hash table. With few, irregular distinct values, that is all of them. The
table is one vector: pairs of (bin, count), then the places of the pairs in use, then room for one batch's bins.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._stats.keys import MAGNITUDE_BITS
from .bins import hashed, key_of
from .compiler import part_of_a_loop
from .sweep import LANES, NEGATIVE, SLOTS, WIDTH, floats_at, squares_at, sweep

NO_WINDOW = (0, 0, 0, 0, 0)
BLOCK = 2**13  # Small enough to be read again from the cache, and for one origin to serve all of it.
_PAIR_BITS = 14
_PAIRS = 2**_PAIR_BITS
MOST_MISSES = _PAIRS // 4  # A quarter full, the table still has room for a whole block.
_IDLE_PAIRS = 64  # Values that do not miss are counted here in turn, which is quicker than to skip them.
_USED = 2 * (_PAIRS + _IDLE_PAIRS)
_BATCH = 256
_NO_BIN = -(2**63)  # No finite value has this key.


@part_of_a_loop
def scan(values: Any, with_sums: Any, table: Any, misses: Any, copy: Any, window: Any, key_shift: int) -> Any:
    """The fields of the values' Moments; then the numbers of values read and of missed bins, and the range of places.

    If `with_sums` is None, there is only the range. With a `table`, values are counted in it, or among the `misses` if
    they miss its window; the scan stops early when so many do that another window is called for.

    Another process may be writing to `values`. So the range of places comes from the very read that counted them, and
    misses are taken from a `copy` of their block. The counts then need not add up, but the tables stay in order.
    """
    done = finite = nans = above = below = zeros = missed_bins = 0
    origin = offset = squares = 0.0
    least, greatest, lowest, highest = math.inf, -math.inf, WIDTH, 0
    while done < len(values) and missed_bins < MOST_MISSES:
        left = len(values) - done
        length = left if left < LANES else min(left - left % LANES, BLOCK)
        block = values[done : done + length]
        done += len(block)
        size, pivot = len(block), np.float64(block[0])
        swept = (math.nan, math.nan, math.nan, math.nan, 0, 0, 0)
        if size >= LANES:
            if with_sums is None:
                swept = sweep(block, None, None, None, window)
            elif table is None or not width_of(window):
                swept = sweep(block, pivot, None, None, window)
            else:
                swept = sweep(block, pivot, table, table[SLOTS:], window)
        low, high, total, square, block_zeros, smallest, off_grid = swept
        if table is not None and block_zeros < size:
            is_finite = math.isfinite(low) and math.isfinite(high)
            peak = _magnitude(max(high, -low) if is_finite else math.inf, block)
            if off_grid or max(place_of(smallest, window), place_of(peak, window)) == WIDTH:
                for index in range(size):
                    copy[index] = block[index]
                block = copy[:size]
                missed_bins = add_misses(block, window, key_shift, misses, missed_bins)
            if size < LANES:
                first, last = _count_one_by_one(block, table, window)
            else:
                first, last = _nearest_place(smallest, window), _nearest_place(peak, window)
            lowest, highest = min(lowest, first), max(highest, last)
        if not -math.inf < low <= pivot <= high < math.inf:  # The pivot was read apart, and may have changed since.
            size, pivot, low, high, total, square, block_zeros, positive, negative = _sweep_one_by_one(block)
            nans += len(block) - size - positive - negative
            above += positive
            below += negative
        least, greatest = min(least, low), max(greatest, high)
        finite += size
        zeros += block_zeros
        if with_sums is not None and size:
            if finite == size:
                origin = pivot
            gap = (pivot - origin) + total / size - offset
            offset += gap * (size / finite)
            squares += max(square - total * total / size, 0.0) + gap * gap * (size / finite) * (finite - size)
    spread = math.sqrt(squares / max(finite, 1))
    return (
        (finite, origin, offset, spread, least, greatest, nans, above, below, zeros),
        done,
        missed_bins,
        (lowest, highest),
    )


def find_range(values: Any) -> Any:
    moments, _, _, _ = scan(values, None, None, None, None, NO_WINDOW, 0)
    return moments


@part_of_a_loop
def find_moments(values: Any) -> Any:
    moments, _, _, _ = scan(values, 1.0, None, None, None, NO_WINDOW, 0)
    return moments


def find_moments_of_each(spans: Any, results: Any) -> None:
    """Each row of `spans` is the address and the length of a vector of float32. It gets a row of `results`."""
    for row in range(len(spans)):
        values = floats_at(spans[row, 0], spans[row, 1])
        finite, origin, offset, spread, least, greatest, nans, above, below, zeros = find_moments(values)
        fields = (float(finite), origin, offset, spread, least, greatest)
        for index, field in enumerate((*fields, float(nans), float(above), float(below), float(zeros))):
            results[row, index] = field


def sum_squares_of_float32(address: int, length: int) -> Any:
    return squares_at(address, length, "float32")


def sum_squares_of_bfloat16(address: int, length: int) -> Any:
    return squares_at(address, length, "bfloat16")


def sum_squares_of_float16(address: int, length: int) -> Any:
    return squares_at(address, length, "float16")


SUM_SQUARES = {
    "float32": sum_squares_of_float32,
    "bfloat16": sum_squares_of_bfloat16,
    "float16": sum_squares_of_float16,
}


@part_of_a_loop
def _magnitude(value: float, block: Any) -> Any:
    """The bits of a value that is not negative, in the block's type."""
    return np.int64(np.float32(value).view(np.int32)) if block.itemsize == 4 else np.float64(value).view(np.int64)


@part_of_a_loop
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
            if value == 0:
                zeros += 1
            low, high = min(low, value), max(high, value)
            total += value - pivot
            square += (value - pivot) * (value - pivot)
        elif value > 0:
            positive += 1
        elif value < 0:
            negative += 1
    return size, pivot, low, high, total, square, zeros, positive, negative


def widen(patterns: Any, values_by_pattern: Any, values: Any) -> None:
    for index in range(len(patterns)):
        values[index] = values_by_pattern[patterns[index]]


def count_patterns(patterns: Any, tables: Any) -> None:
    """Count into two or four tables in turn, as increments of one counter wait for each other."""
    first, second, third, fourth = tables[0], tables[1], tables[-2], tables[-1]
    whole = len(patterns) // 4
    for group in range(whole):
        first[patterns[4 * group]] += 1
        second[patterns[4 * group + 1]] += 1
        third[patterns[4 * group + 2]] += 1
        fourth[patterns[4 * group + 3]] += 1
    for index in range(4 * whole, len(patterns)):
        first[patterns[index]] += 1


def new_misses() -> NDArray[np.int64]:
    misses = np.zeros(_USED + _PAIRS + 2 * _BATCH, np.int64)
    misses[:_USED:2] = _NO_BIN
    return misses


@part_of_a_loop
def is_ordinary(value: Any) -> Any:
    """Finite, and not zero."""
    return (abs(value) > 0) & (abs(value) < np.inf)


@part_of_a_loop
def magnitude_at(values: Any, index: int) -> Any:
    """A value's own bits, without the sign."""
    if values.itemsize == 4:
        return np.int64(np.float32(values[index]).view(np.int32)) & 0x7FFFFFFF
    return np.float64(values[index]).view(np.int64) & MAGNITUDE_BITS


@part_of_a_loop
def width_of(window: Any) -> Any:
    """0 if there is no window."""
    _, _, width, _, _ = window
    return width


@part_of_a_loop
def place_of(magnitude: Any, window: Any) -> Any:
    """WIDTH for a value that misses the window."""
    shift, start, width, off_grid, _ = window
    place = (magnitude >> shift) - start
    return place if (np.uint64(place) < np.uint64(width)) & (magnitude & off_grid == 0) else WIDTH


@part_of_a_loop
def _nearest_place(magnitude: Any, window: Any) -> Any:
    shift, start, width, _, _ = window
    return max(min((magnitude >> shift) - start, width - 1), 0)


@part_of_a_loop
def _count_one_by_one(block: Any, table: Any, window: Any) -> Any:
    """For a block that is too short for a vector. Returns the lowest and the highest place."""
    lowest, highest = WIDTH, 0
    for index in range(len(block)):
        place = place_of(magnitude_at(block, index), window)
        if place < WIDTH:
            table[place + (NEGATIVE if block[index] < 0 else 0)] += 1
            lowest, highest = min(lowest, place), max(highest, place)
    return lowest, highest


@part_of_a_loop
def keeps_bits(values: Any, window: Any, key_shift: int) -> bool:
    """Where each float32 is a miss and a bin of its own, its bits stand for its key, as they hash faster."""
    return bool(values.itemsize == 4 and not key_shift and not width_of(window))


@part_of_a_loop
def add_misses(block: Any, window: Any, key_shift: int, misses: Any, in_use: int) -> int:
    """Count the finite values, other than zeros, that miss the window. Returns how many pairs are then in use."""
    totals, used = misses[1:], misses[_USED:]
    keys, places = used[_PAIRS:], used[_PAIRS + _BATCH :]
    for start in range(0, len(block), _BATCH):
        batch = block[start : start + _BATCH]
        # Hashed first, in a loop that vectorises: a load may have to wait until all earlier stores know their address.
        found = 0
        if keeps_bits(block, window, key_shift):
            for index in range(len(batch)):
                bits, is_miss = np.float32(batch[index]).view(np.uint32), is_ordinary(batch[index])
                pair = np.uint32(np.uint32(bits ^ (bits >> 15)) * np.uint32(0x2C1B3C6D)) >> (32 - _PAIR_BITS)
                keys[index] = np.int64(bits) if is_miss else _NO_BIN
                places[index] = 2 * (np.int64(pair) if is_miss else _PAIRS + (index & (_IDLE_PAIRS - 1)))
            found = 1
        else:
            for index in range(len(batch)):
                key = key_of(batch[index]) >> key_shift
                is_miss = (place_of(magnitude_at(batch, index), window) == WIDTH) & is_ordinary(batch[index])
                keys[index] = key if is_miss else _NO_BIN
                pair = hashed(key, _PAIR_BITS)
                places[index] = 2 * (np.int64(pair) if is_miss else _PAIRS + (index & (_IDLE_PAIRS - 1)))
                found |= is_miss
        if not found:
            continue
        for index in range(len(batch)):
            key, at = keys[index], np.uint64(places[index])
            while misses[at] != key:
                if misses[at] == _NO_BIN:
                    misses[at], used[in_use] = key, at
                    in_use += 1
                else:
                    at = (at + np.uint64(2)) & np.uint64(2 * _PAIRS - 2)
            totals[at] += 1
    return in_use


@part_of_a_loop
def take_misses(misses: Any, bins: Any, counts: Any, are_bits: bool) -> None:
    """Move the pairs in use, as many as `bins` is long, out of the table."""
    for index in range(len(bins)):
        at = misses[_USED + index]
        bins[index], counts[index] = misses[at], misses[at + 1]
        if are_bits:
            bins[index] = key_of(np.uint32(misses[at]).view(np.float32))
        misses[at], misses[at + 1] = _NO_BIN, 0
