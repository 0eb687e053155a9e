"""The compiled passes over a tensor's elements."""

import math
from typing import Any

import numpy as np

from .compiler import part_of_a_loop
from .strays import BLOCK, MOST_STRAYS, add_strays, count_one_by_one, place_of, places_in
from .sweep import LANES, SLOTS, WIDTH, sweep

NO_WINDOW = (0, 0, 0, 0, 0)


@part_of_a_loop
def scan(values: Any, with_sums: Any, table: Any, strays: Any, copy: Any, window: Any, key_shift: int) -> Any:
    """The fields of the values' Moments; then the numbers of values read and of stray bins, and the range of places.

    If `with_sums` is None, there is only the range. With a `table`, values are counted in it, or among the `strays` if
    they miss its window; the scan stops early when so many do that another window is called for.

    Another process may be writing to `values`. So whatever follows a count in the table reads the `copy` of the block.
    """
    done = finite = nans = above = below = zeros = stray_bins = 0
    origin = offset = squares = 0.0
    least, greatest, lowest, highest = math.inf, -math.inf, WIDTH, 0
    while done < len(values) and stray_bins < MOST_STRAYS:
        left = len(values) - done
        block = values[done : done + (left if left < LANES else min(left - left % LANES, BLOCK))]
        done += len(block)
        size, pivot = len(block), np.float64(block[0])
        swept = (math.nan, math.nan, math.nan, math.nan, 0, 0, 0)
        if size >= LANES:
            if with_sums is None:
                swept = sweep(block, None, None, None, window, None)
            elif table is None:
                swept = sweep(block, pivot, None, None, window, None)
            elif not window[2]:
                swept = sweep(block, pivot, None, None, window, copy)
            else:
                swept = sweep(block, pivot, table, table[SLOTS:], window, copy)
        if copy is not None:
            for index in range(size if size < LANES else 0):
                copy[index] = block[index]
            block = copy[:size]
        low, high, total, square, block_zeros, smallest, off_grid = swept
        if table is not None and block_zeros < size:
            if size < LANES:
                count_one_by_one(block, table, window)
            first, last = place_of(smallest, window), place_of(_magnitude(max(high, -low), block), window)
            if off_grid or max(first, last) == WIDTH or not (math.isfinite(low) and math.isfinite(high)):
                stray_bins = add_strays(block, window, key_shift, strays, stray_bins)
                first, last = places_in(block, window)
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
        stray_bins,
        (lowest, highest),
    )


def find_range(values: Any) -> Any:
    return scan(values, None, None, None, None, NO_WINDOW, 0)[0]


@part_of_a_loop
def find_moments(values: Any) -> Any:
    return scan(values, 1.0, None, None, None, NO_WINDOW, 0)[0]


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
            zeros += value == 0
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
