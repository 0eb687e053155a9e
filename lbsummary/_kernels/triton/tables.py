"""The tables in which the programs count, and what a place in them means.

A finite value other than zero has a code: its binade and sign, then its mantissa. A subnormal has the code of its
float64 form, as with the host's keys, so its binades are cut as finely as any. Level 0 counts the codes without their
last 16 bits, which are zero in all types but float32. While few enough slots are occupied, each becomes a row of the
next level, whose columns are further bits: as many as fit, and at least 8. So level 2 reaches the last bit.
"""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray

from ..._stats import MOST_BINS as _MOST_BINS
from ..._stats.keys import MANTISSA_BITS

# Triton's programs can read only those globals that are a constexpr.
MOST_BINS = tl.constexpr(_MOST_BINS)
LEVELS = tl.constexpr(3)
LOW_BITS = tl.constexpr(16)
COARSE_SLOTS = tl.constexpr(40 * 2 * 2**10)  # Of level 0. float16 needs the most: 40 binades, 2 signs, 10 bits.
FINE_SLOTS = tl.constexpr(_MOST_BINS << 8)  # Of each further level.
COPIES = tl.constexpr(8)  # Of level 0, since atomic additions to one address take turns.
MERGES = tl.constexpr(10)  # Merging 2**9 neighbours brings any level within MOST_BINS.
MOST_PARTIALS = tl.constexpr(1024)  # Rows of moments that are pooled into one result.

# The state: the count of zeros, the bins written so far, and for each level and merge the number of occupied bins.
ZEROS, WRITTEN, OCCUPIED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
COUNTED = tl.constexpr(32)  # Then for each level the number of values in its table.
STATE_WORDS = 40

# A result: the fields of Moments in float64, but with the sum of squared deviations for the spread. Then the number of
# bins, the code bits that each spans, their least codes, and their counts.
FIELDS = tl.constexpr(10)
BIN_COUNT, SPAN_BITS, CODES = tl.constexpr(10), tl.constexpr(11), tl.constexpr(12)
COUNTS = tl.constexpr(12 + _MOST_BINS)
RESULT_WORDS = 12 + 2 * _MOST_BINS


class Coding(NamedTuple):
    """The way in which a type's values become codes."""

    mantissa_bits: int  # Of a code.
    least_exponent: int  # Of the type's least subnormal, as float64 stores it.

    def values(self, codes: NDArray[np.int64]) -> NDArray[np.float64]:
        """The inverse of `code_of`."""
        signed_binades, mantissas = np.divmod(codes, 1 << self.mantissa_bits)
        exponents = (signed_binades >> 1) + self.least_exponent
        bits = signed_binades << 63 | exponents << MANTISSA_BITS | mantissas << self.dropped_bits
        return bits.view(np.float64)

    @property
    def dropped_bits(self) -> int:
        return MANTISSA_BITS - self.mantissa_bits


FLOAT32_CODING = Coding(7 + 16, 1023 - 149)  # It also holds every bfloat16 and float8.
FLOAT16_CODING = Coding(10 + 16, 1023 - 24)


@triton.jit
def code_of(values: tl.tensor, MANTISSA: tl.constexpr, LEAST_EXPONENT: tl.constexpr) -> tl.tensor:
    """The codes of float32 values in two parts: the slots of level 0, and the last 16 bits."""
    UPPER: tl.constexpr = MANTISSA - 16
    is_tiny = tl.abs(values) < 2.0**-100  # Scaled by 2^24, which is exact, no value is subnormal.
    bits = tl.where(is_tiny, values * 2.0**24, values).to(tl.int32, bitcast=True)
    exponent = ((bits >> 23) & 0xFF) + tl.where(is_tiny, 1023 - 127 - 24, 1023 - 127)
    signed_binade = (exponent - LEAST_EXPONENT) * 2 + ((bits >> 31) & 1)
    return (signed_binade << UPPER) | ((bits >> (23 - UPPER)) & ((1 << UPPER) - 1)), bits & 0xFFFF


@triton.jit
def value_of(slot: tl.tensor, MANTISSA: tl.constexpr, LEAST_EXPONENT: tl.constexpr) -> tl.tensor:
    """The float64 that a slot of level 0 counts, for a type of 16 bits or less."""
    UPPER: tl.constexpr = MANTISSA - 16
    signed_binade, mantissa = (slot >> UPPER).to(tl.int64), (slot & ((1 << UPPER) - 1)).to(tl.int64)
    bits = (signed_binade << 63) | (((signed_binade >> 1) + LEAST_EXPONENT) << 52) | (mantissa << (52 - UPPER))
    return bits.to(tl.float64, bitcast=True)


@triton.jit
def room_for_bins(state: tl.tensor) -> tl.tensor:
    """Zero has no slot, but takes a bin."""
    return MOST_BINS - (tl.load(state + ZEROS) > 0).to(tl.int64)


@triton.jit
def plan_of(state: tl.tensor, level: tl.tensor) -> tl.tensor:
    """A level's slots in use (0 if it is not needed), the code bits in its columns, and the code bits below those."""
    coarse_rows = tl.load(state + OCCUPIED)
    middle_bits = tl.full([], 8, tl.int64)
    for bits in tl.static_range(9, LOW_BITS + 1):
        middle_bits += ((coarse_rows << bits) <= FINE_SLOTS).to(tl.int64)
    column_bits = tl.where(level == 1, middle_bits, LOW_BITS - middle_bits)
    bits_below = tl.where(level == 0, LOW_BITS, tl.where(level == 1, LOW_BITS - middle_bits, 0))
    rows = tl.load(state + OCCUPIED + tl.maximum(level - 1, 0) * MERGES)
    is_needed = (rows <= room_for_bins(state)) & (column_bits > 0)
    slots = tl.where(level == 0, COARSE_SLOTS, tl.where(is_needed, rows << column_bits, 0))
    return slots, column_bits, bits_below


@triton.jit
def table_of(counts: tl.tensor, level: tl.tensor) -> tl.tensor:
    return counts + tl.where(level == 0, 0, COPIES * COARSE_SLOTS + (level - 1) * FINE_SLOTS)
