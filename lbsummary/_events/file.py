"""An event file that is appended to without a thread or a buffer, and survives a full disk."""

import os
import re
import socket
import struct
import time
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from google_crc32c import value as crc32c

from .._base.errors import SummaryError
from .._base.notices import Notices

MOST_HELD = 2**30
_PREFIX = "events.out.tfevents."
_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")


class EventFile:
    """One run's file. Bytes that the disk refuses are held, and written in order once it takes them again."""

    def __init__(self, folder: str, notices: Notices) -> None:
        os.makedirs(folder, exist_ok=True)
        self.path, self._descriptor = _create_last(folder)
        self._notices = notices
        self._written = 0
        self._held = bytearray()
        self._failure: OSError | None = None

    def append(self, events: Iterable[bytes]) -> None:
        """What cannot be written now is held. Raises SummaryError only if events had to be dropped."""
        self._drain()
        held, headers, dropped = self._held, dict[int, bytes](), 0
        for event in events:
            if len(held) + len(event) > MOST_HELD:
                self._drain()
                if self._failure is not None:
                    dropped += 1
                    continue
            header = headers.get(len(event))
            if header is None:
                length = _LENGTH.pack(len(event))
                header = headers[len(event)] = length + _checksum(length)
            held += header + event + _checksum(event)
        self._drain()
        if dropped:
            raise SummaryError(
                f"the limit of 1 GiB of held events is reached, and {dropped:,} more were dropped: "
                f"cannot write {self.path} ({self._failure})"
            )

    def close(self) -> None:
        self._drain()
        try:
            os.close(self._descriptor)
        except OSError as error:  # A network file system may report a failed write only now.
            raise SummaryError(f"cannot write {self.path} ({error})") from error
        if self._held:
            raise SummaryError(
                f"{len(self._held):,} bytes of events are lost: cannot write {self.path} ({self._failure})"
            )

    def _drain(self) -> None:
        """A torn record is finished byte for byte, since TensorBoard reads nothing past a damaged one."""
        try:
            while self._held:
                count = os.pwrite(self._descriptor, self._held, self._written)
                self._written += count
                del self._held[:count]
        except OSError as error:
            if self._failure is None:
                self._notices.warn(f"cannot write {self.path} ({error}); events are held until that is possible again")
            self._failure = error
        else:
            self._failure = None


def event_files(folder: str) -> list[str]:
    """The names of a run's files, in the order in which TensorBoard loads them."""
    return sorted(name for name in os.listdir(folder) if "tfevents" in name)


def read_events(file: BinaryIO) -> Iterator[bytes]:
    """The serialised events up to the first damaged one."""
    while len(header := file.read(12)) == 12 and header[8:] == _checksum(header[:8]):
        event = file.read(_LENGTH.unpack_from(header)[0])
        if file.read(4) != _checksum(event):
            return
        yield event


def _checksum(data: bytes) -> bytes:
    crc = crc32c(data)
    return _CHECKSUM.pack(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _create_last(folder: str) -> tuple[str, int]:
    """A new file whose name sorts after those of earlier runs, even if their clocks were ahead."""
    host = re.sub(r"[^\w.-]", "_", socket.gethostname())
    while True:
        seconds, microseconds = divmod(time.time_ns() // 1000, 10**6)
        latest = max((name for name in event_files(folder) if re.match(_PREFIX + r"\d{10}\b", name)), default="")
        if latest >= f"{_PREFIX}{seconds:010d}.{microseconds:06d}":
            seconds = int(latest[len(_PREFIX) :][:10]) + 1
        path = os.path.join(folder, f"{_PREFIX}{seconds:010d}.{microseconds:06d}.{host}")
        try:
            return path, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except FileExistsError:
            continue
