"""Events, scalars and histograms in protobuf's wire format, which is quicker than handing a proto each number.

Each field is a key, of its number and type, and then its value.
"""

import functools
import struct
from collections.abc import Iterable

from .._stats import Moments
from .._stats.buckets import Buckets

_WALL_TIME, _STEP, _SUMMARY = b"\x09", b"\x10", b"\x2a"  # Of an Event.
_VALUE = b"\x0a"  # Of a Summary.
_TAG, _SIMPLE_VALUE, _HISTO = b"\x0a", b"\x15", b"\x2a"  # Of a Value.
_MIN, _MAX, _NUM, _SUM, _SQUARES, _LIMITS, _COUNTS = 0x09, 0x11, 0x19, 0x21, 0x29, b"\x32", b"\x3a"  # Of a histo.
_FIVE_NUMBERS = struct.Struct("<" + "Bd" * 5)
_float32, _float64 = struct.Struct("<f").pack, struct.Struct("<d").pack


def event(wall_time: float, step: int, values: Iterable[bytes]) -> bytes:
    """Of values from the functions below."""
    body = b"".join(values)
    step_field = _STEP + _varint(step % 2**64) if step else b""
    return b"".join((_WALL_TIME, _float64(wall_time), step_field, _SUMMARY, _varint(len(body)), body))


def value(serialised: bytes) -> bytes:
    """A serialised Summary.Value, as a field of its Summary."""
    return _VALUE + _varint(len(serialised)) + serialised


def scalar(tag: str, number: float) -> bytes:
    """The number must fit float32, or be infinite or NaN."""
    return _scalar_head(tag) + _float32(number)


def histogram(tag: str, moments: Moments, buckets: Buckets) -> bytes:
    size, rms, length = moments.finite, moments.root_mean_square, _varint(buckets.limits.nbytes)
    total, squares = moments.center * size, rms * rms * size
    numbers = _FIVE_NUMBERS.pack(
        _MIN, moments.least, _MAX, moments.greatest, _NUM, size, _SUM, total, _SQUARES, squares
    )
    histo = b"".join((numbers, _LIMITS, length, buckets.limits.tobytes(), _COUNTS, length, buckets.counts.tobytes()))
    return value(_tag(tag) + _HISTO + _varint(len(histo)) + histo)


@functools.lru_cache(2**15)
def _scalar_head(tag: str) -> bytes:
    """All of a scalar's value but the four bytes of its number."""
    return value(_tag(tag) + _SIMPLE_VALUE + _float32(0))[:-4]


def _tag(tag: str) -> bytes:
    encoded = tag.encode()
    return _TAG + _varint(len(encoded)) + encoded


@functools.lru_cache(2**12)
def _varint(number: int) -> bytes:
    """Seven bits a byte, the lowest first. The top bit says that more follow."""
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
