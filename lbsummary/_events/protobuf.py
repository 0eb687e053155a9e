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
_FIVE_NUMBERS, _LIMITS, _COUNTS = struct.Struct("<" + "Bd" * 5), b"\x32", b"\x3a"  # Of a HistogramProto.
_float32, _float64 = struct.Struct("<f").pack, struct.Struct("<d").pack


def event(wall_time: float, step: int, values: Iterable[bytes]) -> bytes:
    """Of values from the functions below."""
    body, step_field = b"".join(values), _STEP + _varint(step % 2**64) if step else b""
    return b"".join((_WALL_TIME, _float64(wall_time), step_field, _SUMMARY, _varint(len(body)), body))


def value(serialised: bytes) -> bytes:
    """A serialised Summary.Value, as a field of its Summary."""
    return _VALUE + _varint(len(serialised)) + serialised


def scalar(tag: str, number: float) -> bytes:
    """The number must fit float32, or be infinite or NaN."""
    return _scalar_head(tag) + _float32(number)


def histogram(tag: str, moments: Moments, buckets: Buckets) -> bytes:
    size, rms, length = moments.finite, moments.root_mean_square, _varint(buckets.limits.nbytes)
    numbers = _FIVE_NUMBERS.pack(
        0x09, moments.least, 0x11, moments.greatest, 0x19, size, 0x21, moments.center * size, 0x29, rms * rms * size
    )
    histo = b"".join((numbers, _LIMITS, length, buckets.limits.tobytes(), _COUNTS, length, buckets.counts.tobytes()))
    return value(_tag(tag) + _HISTO + _varint(len(histo)) + histo)


@functools.lru_cache(2**15)
def _scalar_head(tag: str) -> bytes:
    return value(_tag(tag) + _SIMPLE_VALUE + _float32(0))[:-4]


def _tag(tag: str) -> bytes:
    encoded = tag.encode()
    return _TAG + _varint(len(encoded)) + encoded


@functools.lru_cache(2**12)
def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
