"""An event file that is appended to in whole records, and survives a full disk and its own deletion."""

import contextlib
import errno
import functools
import os
import re
import socket
import struct
import time
from collections.abc import Callable, Iterator
from typing import BinaryIO

from google_crc32c import value as crc32c

from .._base.errors import SummaryError
from .._base.notices import Notices

MOST_HELD = 2**30
_BUFFER = 2**24
_PREFIX = "events.out.tfevents."
_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")


class EventFile:
    """One run's file. Bytes that the disk refuses are held, and written in order once it takes them again."""

    def __init__(self, folder: str, first_event: Callable[[], bytes], notices: Notices) -> None:
        self._folder = os.path.abspath(folder)  # The program may change its working folder.
        self._first_event, self._notices = first_event, notices
        self._held = bytearray()  # Whole records.
        self._sent = 0  # How much of them is in the file.
        self._dropped = 0
        self._failure: OSError | None = None
        self._descriptor = -1
        self._begin(folder)
        self._can_check = False
        self._drain()
        self._can_check = self._is_intact()  # Some mounts report sizes and identities that would fail every check.

    @property
    def has_backlog(self) -> bool:
        return bool(self._held)

    def add(self, event: bytes) -> None:
        held = self._held
        if len(held) + len(event) > (_BUFFER if self._failure is None else MOST_HELD):
            self._drain()
            if len(held) + len(event) > MOST_HELD and self._failure is not None:
                self._dropped += 1
                return
        held += _framed(event)

    def commit(self) -> None:
        """What cannot be written now is held. Raises SummaryError only if events had to be dropped."""
        self._drain()
        dropped, self._dropped = self._dropped, 0
        if dropped:
            raise SummaryError(
                f"the limit of 1 GiB of held events is reached, and {dropped:,} more were dropped: "
                f"cannot write {self.path} ({self._failure})"
            )

    def close(self) -> None:
        try:
            os.close(self._descriptor)
        except OSError as error:  # A network file system may report a failed write only now.
            raise SummaryError(f"cannot write {self.path} ({error})") from error
        if lost := len(self._held) - self._sent:
            raise SummaryError(f"{lost:,} bytes of events are lost: cannot write {self.path} ({self._failure})")

    def _begin(self, folder: str) -> None:
        """Go on in a new file, with all the records that are held."""
        os.makedirs(folder, exist_ok=True)
        earlier = self._descriptor
        path, self._descriptor = _create_last(folder)
        self.path = os.path.abspath(path)
        self._held[:0] = _framed(self._first_event())
        self._size = self._sent = 0
        with contextlib.suppress(OSError):
            os.close(earlier)

    def _is_intact(self) -> bool:
        try:
            opened = os.fstat(self._descriptor)
            return opened.st_size == self._size and os.path.samestat(opened, os.stat(self.path))
        except OSError as error:
            return error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)

    def _drain(self) -> None:
        """A torn record is finished byte for byte, since TensorBoard reads nothing past a damaged one."""
        try:
            if self._held and self._can_check and not self._is_intact():
                message = f"{self.path} was deleted, replaced or truncated; later points go to a new file"
                self._notices.warn_once("gone", message)
                self._begin(self._folder)
            while self._sent < len(self._held):
                with memoryview(self._held)[self._sent :] as unsent:
                    count = os.pwrite(self._descriptor, unsent, self._size)
                self._size, self._sent = self._size + count, self._sent + count
        except OSError as error:
            if self._failure is None:
                self._notices.warn(f"cannot write {self.path} ({error}); events are held until that is possible again")
            self._failure = error
        else:
            self._held.clear()
            self._sent, self._failure = 0, None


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


def _framed(event: bytes) -> bytes:
    return _header(len(event)) + event + _checksum(event)


@functools.lru_cache(4096)
def _header(length: int) -> bytes:
    packed = _LENGTH.pack(length)
    return packed + _checksum(packed)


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
