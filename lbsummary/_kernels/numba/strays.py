"""Counts the values that miss the window in a hash table. With few, irregular distinct values, that is all of them.

The table is one vector: pairs of (bin, count), then the places of the pairs in use, then room for one block's bins.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._stats.keys import MAGNITUDE_BITS
from .bins import hashed, key_of
from .compiler import part_of_a_loop
from .sweep import NEGATIVE, WIDTH

BLOCK = 2**13  # Small enough to be read again from the cache, and for one origin to serve all of it.
_PAIR_BITS = 14
_PAIRS = 2**_PAIR_BITS
MOST_STRAYS = _PAIRS // 4  # A quarter full, the table still has room for a whole block.
_IDLE_PAIRS = 64  # Values that are no strays are counted here in turn, which is quicker than to skip them.
_USED = 2 * (_PAIRS + _IDLE_PAIRS)
_BATCH = 256
_NO_BIN = -(2**63)  # No finite value has this key.


def new_strays() -> NDArray[np.int64]:
    strays = np.zeros(_USED + _PAIRS + 2 * _BATCH, np.int64)
    strays[:_USED:2] = _NO_BIN
    return strays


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
def place_of(magnitude: Any, window: Any) -> Any:
    """WIDTH for a value that misses the window."""
    shift, start, width, off_grid, _ = window
    place = (magnitude >> shift) - start
    return place if (np.uint64(place) < np.uint64(width)) & (magnitude & off_grid == 0) else WIDTH


@part_of_a_loop
def count_one_by_one(block: Any, table: Any, window: Any) -> None:
    """For a block that is too short for a vector."""
    for index in range(len(block)):
        place = place_of(magnitude_at(block, index), window)
        if place < WIDTH:
            table[place + (NEGATIVE if block[index] < 0 else 0)] += 1


@part_of_a_loop
def places_in(block: Any, window: Any) -> Any:
    """The lowest and the highest place among the values that lie in the window."""
    lowest, highest = np.int32(WIDTH), np.int32(0)
    for index in range(len(block) if window[2] else 0):
        place = np.int32(place_of(magnitude_at(block, index), window))
        lowest, highest = min(lowest, place), max(highest, np.int32(place & (WIDTH - 1)))
    return np.int64(lowest), np.int64(highest)


@part_of_a_loop
def keeps_bits(values: Any, window: Any, key_shift: int) -> bool:
    """Where each float32 is a stray and a bin of its own, its bits stand for its key, as they hash faster."""
    return bool(values.itemsize == 4 and not key_shift and not window[2])


@part_of_a_loop
def add_strays(block: Any, window: Any, key_shift: int, strays: Any, in_use: int) -> int:
    """Count the finite values, other than zeros, that miss the window. Returns how many pairs are then in use."""
    totals, used = strays[1:], strays[_USED:]
    keys, places = used[_PAIRS:], used[_PAIRS + _BATCH :]
    for start in range(0, len(block), _BATCH):
        batch = block[start : start + _BATCH]
        # Hashed first, in a loop that vectorises: a load may have to wait until all earlier stores know their address.
        found = 0
        if keeps_bits(block, window, key_shift):
            for index in range(len(batch)):
                bits, is_stray = np.float32(batch[index]).view(np.uint32), is_ordinary(batch[index])
                pair = np.uint32(np.uint32(bits ^ (bits >> 15)) * np.uint32(0x2C1B3C6D)) >> (32 - _PAIR_BITS)
                keys[index] = np.int64(bits) if is_stray else _NO_BIN
                places[index] = 2 * (np.int64(pair) if is_stray else _PAIRS + (index & (_IDLE_PAIRS - 1)))
            found = 1
        else:
            for index in range(len(batch)):
                key = key_of(batch[index]) >> key_shift
                is_stray = (place_of(magnitude_at(batch, index), window) == WIDTH) & is_ordinary(batch[index])
                keys[index] = key if is_stray else _NO_BIN
                pair = hashed(key, _PAIR_BITS)
                places[index] = 2 * (np.int64(pair) if is_stray else _PAIRS + (index & (_IDLE_PAIRS - 1)))
                found |= is_stray
        for index in range(len(batch) if found else 0):
            key, at = keys[index], np.uint64(places[index])
            while strays[at] != key:
                if strays[at] == _NO_BIN:
                    strays[at], used[in_use], in_use = key, at, in_use + 1
                else:
                    at = (at + np.uint64(2)) & np.uint64(2 * _PAIRS - 2)
            totals[at] += 1
    return in_use


@part_of_a_loop
def take_strays(strays: Any, bins: Any, counts: Any, are_bits: bool) -> None:
    """Move the pairs in use, as many as `bins` is long, out of the table."""
    for index in range(len(bins)):
        at = strays[_USED + index]
        bins[index], counts[index] = strays[at], strays[at + 1]
        if are_bits:
            bins[index] = key_of(np.uint32(strays[at]).view(np.float32))
        strays[at], strays[at + 1] = _NO_BIN, 0
