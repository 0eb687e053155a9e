"""A histogram as bytes, in which it waits, travels and enters the compiled loops.

| Bytes | Hold |
|---|---|
| 1, 1 | The shift, and the number of planes that the greatest count needs |
| 2, 2 | The numbers of bins and of wide gaps, low byte first |
| One a bin | Its gap from the bin before it, or from 0. WIDE stands for the next of the wide gaps. |
| 8 planes | The wide gaps |
| The rest | The planes of the counts |

A plane is one byte of each number, the lowest bytes first. A bell's bins take about three bytes each.
"""

import struct

import numpy as np
from numpy.typing import NDArray

from .keys import Integers

HEADER = struct.Struct("<BBHH")
WIDE = 255


def pack(shift: int, bins: Integers, counts: Integers) -> bytes:
    """No bins are no bytes."""
    if not len(bins):
        return b""
    gaps = bins.copy()
    gaps[1:] -= bins[:-1]
    unsigned = gaps.view(np.uint64)
    wide, planes = gaps[unsigned >= WIDE], (int(counts.max()).bit_length() + 7) // 8
    narrow = np.minimum(unsigned, np.uint64(WIDE)).astype(np.uint8).tobytes()
    return HEADER.pack(shift, planes, len(bins), len(wide)) + narrow + _planes(wide, 8) + _planes(counts, planes)


def unpack(packed: bytes) -> tuple[int, Integers, Integers]:
    """The shift, the bins and the counts."""
    if not packed:
        return 0, np.empty(0, np.int64), np.empty(0, np.int64)
    shift, _, length, wide = HEADER.unpack_from(packed)
    data = np.frombuffer(packed, np.uint8, offset=HEADER.size)
    bins = data[:length].astype(np.int64)
    if wide:
        bins[bins == WIDE] = _numbers(data[length : length + 8 * wide].reshape(8, wide))
    return shift, bins.cumsum(out=bins), _numbers(data[length + 8 * wide :].reshape(-1, length))


def _planes(numbers: Integers, count: int) -> bytes:
    return np.ascontiguousarray(numbers, "<i8").view(np.uint8).reshape(-1, 8).T[:count].tobytes()


def _numbers(planes: NDArray[np.uint8]) -> Integers:
    numbers = np.zeros(planes.shape[1], "<i8")
    numbers.view(np.uint8).reshape(-1, 8).T[: len(planes)] = planes
    return numbers
