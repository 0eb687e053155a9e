"""The mapping between values and the bins of a histogram, which every kernel shares.

A value's key is its float64 bit pattern, rearranged into an integer that sorts like the value. A bin is the set of
values whose keys agree after a right shift, and is numbered by that shifted key.
"""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

MAGNITUDE_BITS = 2**63 - 1
MANTISSA_BITS = 52

Integers = NDArray[np.int64]
Bits = TypeVar("Bits", bound=Any)


def reordered(bits: Bits) -> Bits:
    """The key of a float64 bit pattern, or the pattern of a key: the change is its own inverse.

    It uses only operators, so it serves NumPy arrays, torch tensors and compiled scalars alike.
    """
    return bits ^ ((bits >> 63) & MAGNITUDE_BITS)  # type: ignore[no-any-return]


def bins_of(values: NDArray[Any], shift: int = 0) -> Integers:
    """The bin of each value. Both zeros fall into bin 0."""
    bins: Integers = reordered(np.add(values, 0.0, dtype=np.float64).view(np.int64))
    return bins >> shift if shift else bins


def lower_edges(bins: Integers, shift: int) -> NDArray[np.float64]:
    """The least value of each bin."""
    return reordered(bins << shift).view(np.float64)
