"""The records of an event file: a length, an event, and a checksum of each."""

import functools
import struct
from collections.abc import Iterator
from typing import BinaryIO

from google_crc32c import value as crc32c

_HEADER = 12  # The bytes of a length and its checksum.
FRAME = _HEADER + 4  # The bytes that a record adds to its event.
_LONGEST_EVENT = 2**31  # Protobuf's limit.
_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")


def framed(event: bytes) -> bytes:
    return _header(len(event)) + event + _checksum(event)


def read_events(file: BinaryIO) -> Iterator[bytes]:
    """The serialised events up to the first damaged one."""
    while (length := _length_in(file.read(_HEADER))) is not None:
        event = file.read(length)
        if file.read(_CHECKSUM.size) != _checksum(event):
            return
        yield event


def is_damaged_at(file: BinaryIO, offset: int, size: int) -> bool:
    """Whether what could not be read is more than a torn last record, which a writer may yet finish."""
    if size - offset < _HEADER:
        return False
    file.seek(offset)
    length = _length_in(file.read(_HEADER))
    return length is None or offset + length + FRAME <= size


def first_boundary(records: bytearray, least: int) -> int:
    """The end of the first record that reaches `least` bytes, or else of the last one."""
    if len(records) <= least:
        return len(records)
    end = 0
    while end < least:
        end += _LENGTH.unpack_from(records, end)[0] + FRAME
    return end


def _length_in(header: bytes) -> int | None:
    """The length of the event that follows, or None if the header is damaged or cut off."""
    if header[_LENGTH.size :] != _checksum(header[: _LENGTH.size]):
        return None
    length: int = _LENGTH.unpack_from(header)[0]
    return length if length < _LONGEST_EVENT else None


@functools.lru_cache(4096)
def _header(length: int) -> bytes:
    packed = _LENGTH.pack(length)
    return packed + _checksum(packed)


def _checksum(data: bytes) -> bytes:
    crc = crc32c(data)
    return _CHECKSUM.pack(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
