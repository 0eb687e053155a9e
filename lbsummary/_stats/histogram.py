"""A histogram that is the same however its data is split and in whatever order the parts are merged.

Values are counted in the bins of `keys`, at the least shift at which at most MOST_BINS bins are occupied. More data can
only raise that shift, so a merge shifts all parts to the coarsest, adds, and shifts on if needed.

It waits, travels and enters the compiled loops packed as bytes:

| Bytes | Hold |
|---|---|
| 1, 1 | The shift, and the number of planes that the greatest count needs |
| 2, 2 | The numbers of bins and of wide gaps, low byte first |
| One a bin | Its gap from the bin before it, or from 0. WIDE stands for the next of the wide gaps. |
| 8 planes | The wide gaps |
| The rest | The planes of the counts |

A plane is one byte of each number, the lowest bytes first. A bell's bins take about three bytes each.
"""

from __future__ import annotations

import bisect
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .keys import Integers

MOST_BINS = 2048
_BITS = [np.uint64(1 << bit) for bit in range(64)]
HEADER = struct.Struct("<BBHH")
WIDE = 255


class Arrays(NamedTuple):
    """A histogram that is not packed."""

    shift: int
    bins: Integers
    counts: Integers


class Histogram:
    """A histogram is its occupied bins, in ascending order, and their counts. It is false if there are none.

    It keeps the form in which it was made, arrays or packed bytes, and converts on each request for the other.
    """

    __slots__ = ("_form",)

    def __init__(self, shift: int, bins: Integers, counts: Integers) -> None:
        self._form: Arrays | bytes = Arrays(shift, bins, counts) if len(bins) else b""

    @classmethod
    def of_packed(cls, packed: bytes) -> Histogram:
        histogram = object.__new__(cls)
        histogram._form = packed
        return histogram

    def __bool__(self) -> bool:
        return bool(self._form)

    def packed(self) -> bytes:
        return self._form if isinstance(self._form, bytes) else _pack(*self._form)

    def arrays(self) -> Arrays:
        return _unpack(self._form) if isinstance(self._form, bytes) else self._form

    @property
    def shift(self) -> int:
        return self.arrays().shift

    @property
    def bins(self) -> Integers:
        return self.arrays().bins

    @property
    def counts(self) -> Integers:
        return self.arrays().counts

    @property
    def nbytes(self) -> int:
        return len(self._form) if isinstance(self._form, bytes) else 2 * self._form.bins.nbytes

    @classmethod
    def of_sorted(cls, bins: Integers, counts: Integers | None, shift: int) -> Histogram:
        """From ascending bins at `shift`, which may repeat. Without `counts`, each stands for one value."""
        bins, counts = _add_repeats(bins, counts)
        if len(bins) > MOST_BINS:
            # Two neighbouring bins become one once the highest bit in which they differ is shifted out.
            differences = (bins[1:] ^ bins[:-1]).view(np.uint64)
            more = bisect.bisect(_BITS, False, key=lambda bit: int(np.count_nonzero(differences >= bit)) < MOST_BINS)
            bins, counts = _add_repeats(bins >> more, counts)
            shift += more
        return cls(shift, bins, counts)

    @classmethod
    def of_unsorted(cls, bins: Integers, counts: Integers, shift: int = 0) -> Histogram:
        """From bins at `shift` in any order, which may repeat."""
        order = bins.argsort(kind="stable")  # Merges runs that are sorted already.
        return cls.of_sorted(bins[order], counts[order], shift)

    @classmethod
    def merge(cls, parts: Sequence[Histogram]) -> Histogram:
        parts = [part for part in parts if part]
        if len(parts) < 2:
            return parts[0] if parts else EMPTY_HISTOGRAM
        shifts, bins, counts = zip(*[part.arrays() for part in parts], strict=True)
        shift = max(shifts)
        shifted = [of_part >> (shift - its_shift) for its_shift, of_part in zip(shifts, bins, strict=True)]
        return cls.of_unsorted(np.concatenate(shifted), np.concatenate(counts), shift)


def _add_repeats(bins: Integers, counts: Integers | None) -> tuple[Integers, Integers]:
    is_edge = np.empty(len(bins) + 1, bool)
    is_edge[0] = is_edge[-1] = True
    np.not_equal(bins[1:], bins[:-1], out=is_edge[1:-1])
    edges = is_edge.nonzero()[0]
    starts = edges[:-1]
    if counts is None:
        return bins[starts], edges[1:] - starts
    if len(starts) == len(bins):
        return bins, counts
    return bins[starts], np.add.reduceat(counts, starts)


EMPTY_HISTOGRAM = Histogram.of_packed(b"")


def _pack(shift: int, bins: Integers, counts: Integers) -> bytes:
    """No bins are no bytes."""
    if not len(bins):
        return b""
    gaps = bins.copy()
    gaps[1:] -= bins[:-1]
    unsigned = gaps.view(np.uint64)
    wide, planes = gaps[unsigned >= WIDE], (int(counts.max()).bit_length() + 7) // 8
    narrow = np.minimum(unsigned, np.uint64(WIDE)).astype(np.uint8).tobytes()
    return HEADER.pack(shift, planes, len(bins), len(wide)) + narrow + _planes(wide, 8) + _planes(counts, planes)


def _unpack(packed: bytes) -> Arrays:
    if not packed:
        return Arrays(0, np.empty(0, np.int64), np.empty(0, np.int64))
    shift, _, length, wide = HEADER.unpack_from(packed)
    data = np.frombuffer(packed, np.uint8, offset=HEADER.size)
    bins = data[:length].astype(np.int64)
    if wide:
        bins[bins == WIDE] = _numbers(data[length : length + 8 * wide].reshape(8, wide))
    return Arrays(shift, bins.cumsum(out=bins), _numbers(data[length + 8 * wide :].reshape(-1, length)))


def _planes(numbers: Integers, count: int) -> bytes:
    return np.ascontiguousarray(numbers, "<i8").view(np.uint8).reshape(-1, 8).T[:count].tobytes()


def _numbers(planes: NDArray[np.uint8]) -> Integers:
    numbers = np.zeros(planes.shape[1], "<i8")
    numbers.view(np.uint8).reshape(-1, 8).T[: len(planes)] = planes
    return numbers
