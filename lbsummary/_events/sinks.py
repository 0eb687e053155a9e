"""A run's events on their way to storage, and the three sinks that take them there.

Records are appended to a file, put in a new file each time, or uploaded as objects.
"""

import contextlib
import errno
import math
import os
import time
from typing import Protocol

from tensorboardX.proto.event_pb2 import Event

from .._base.display import printable
from .._base.errors import SummaryError
from .._base.notices import Notices
from .folders import Folder, LocalFolder, RemoteFolder, new_names
from .framing import FRAME, first_boundary, framed, read_events

MOST_HELD = 2**30
_BUFFER = 2**24
MANY_FILES = 1000
OBJECT_BYTES = 2**23
OBJECT_UPLOADS = 100


class Sink(Protocol):
    """A way to store records. It stores each once, however often a write fails."""

    path: str  # For messages.

    def write(self, held: bytearray) -> None:
        """Take records off the front of `held` until none is left, or raise OSError. More may follow them later."""

    def close(self, held: bytearray) -> int:
        """How many of the bytes that are still held are lost."""


class EventFile:
    """The events of one run. Those that the sink refuses are held, and written in order once it takes them again."""

    def __init__(self, folder: Folder, append: bool, stays_open: bool, notices: Notices) -> None:
        """Each sink writes a file at once, so that a folder which takes none is an OSError now."""
        self._notices = notices
        if isinstance(folder, RemoteFolder):
            self._sink: Sink = Objects(folder, append, notices)
        elif append:
            self._sink = GrowingFile(folder, stays_open, notices)
        else:
            self._sink = ClosedFiles(folder, notices)
        self._held = bytearray()  # Whole records.
        self._dropped = 0
        self._failure: OSError | None = None

    @property
    def has_backlog(self) -> bool:
        return bool(self._held)

    def add(self, event: bytes) -> None:
        held = self._held
        if len(held) + len(event) > (_BUFFER if self._failure is None else MOST_HELD):
            if not self._dropped:  # An attempt may take many seconds to fail, so there is not one for each event.
                self._drain()
            if len(held) + len(event) > MOST_HELD and self._failure is not None:
                self._dropped += 1
                return
        held += framed(event)

    def commit(self) -> None:
        """What cannot be written now is held. Raises SummaryError only if events had to be dropped."""
        self._drain()
        dropped, self._dropped = self._dropped, 0
        if dropped:
            raise SummaryError(
                f"the limit of 1 GiB of held events is reached, and {dropped:,} more were dropped: "
                f"cannot write {printable(self._sink.path)} ({self._failure})"
            )

    def close(self) -> None:
        try:
            self.commit()
        finally:
            self._close_sink()

    def _close_sink(self) -> None:
        path = printable(self._sink.path)
        try:
            lost = self._sink.close(self._held)
        except OSError as error:  # A network file system may report a failed write only now.
            raise SummaryError(f"cannot write {path} ({error})") from error
        if lost:
            raise SummaryError(f"{lost:,} bytes of events are lost: cannot write {path} ({self._failure})")

    def _drain(self) -> None:
        try:
            if self._held:
                self._sink.write(self._held)
        except OSError as error:
            if self._failure is None:
                self._notices.warn(
                    f"cannot write {self._sink.path} ({error}); events are held until that is possible again"
                )
            self._failure = error
        else:
            self._failure = None


class GrowingFile:
    """A sink that appends to one file. A torn record is finished byte for byte, as TensorBoard reads nothing past it.

    Unless it `stays_open`, the file is opened for each write, since a process may have only so many descriptors.
    """

    def __init__(self, folder: LocalFolder, stays_open: bool, notices: Notices) -> None:
        self._folder, self._stays_open, self._notices = folder, stays_open, notices
        self._descriptor: int | None = None
        self._begin()
        with contextlib.suppress(OSError):  # A full disk is no reason not to start.
            self._append(bytearray())
        self._can_check = self._is_intact()  # Some mounts report sizes and identities that would fail every check.

    def write(self, held: bytearray) -> None:
        if self._can_check and not self._is_intact():
            _warn_of_loss(self.path, self._notices)
            self._begin()
        self._append(held)

    def close(self, held: bytearray) -> int:
        self._release()
        return len(held) - self._sent

    def _begin(self) -> None:
        os.makedirs(self._folder.path, exist_ok=True)
        with contextlib.suppress(OSError):
            self._release()
        self.path, self._descriptor = self._folder.create(new_names(self._folder))
        self._identity = os.fstat(self._descriptor)
        self._start = _first_record()
        self._size = 0
        self._sent = 0  # How much of what is held is in the file.

    def _append(self, held: bytearray) -> None:
        if self._descriptor is None:
            self._descriptor = os.open(self.path, os.O_WRONLY)
        try:
            while self._size < len(self._start):
                self._size += os.pwrite(self._descriptor, self._start[self._size :], self._size)
            while self._sent < len(held):
                with memoryview(held)[self._sent :] as unsent:
                    count = os.pwrite(self._descriptor, unsent, self._size)
                self._size += count
                self._sent += count
        finally:
            if not self._stays_open:
                self._release()
        held.clear()
        self._sent = 0

    def _release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _is_intact(self) -> bool:
        try:
            found = os.stat(self.path)
            size = found.st_size if self._descriptor is None else os.fstat(self._descriptor).st_size
            return size == self._size and os.path.samestat(found, self._identity)
        except OSError as error:
            return not _is_gone(error)


class ClosedFiles:
    """A sink that makes a new file for each write and closes it at once, which is all that a bucket mount allows."""

    def __init__(self, folder: LocalFolder, notices: Notices) -> None:
        self.path = folder.path
        self._folder, self._notices = folder, notices
        self._names, self._files = new_names(folder), 0
        self._unfinished: str | None = None  # A file whose write failed.
        self._write_file(bytearray())
        self._can_check = self._is_intact()

    def write(self, held: bytearray) -> None:
        self._settle_unfinished(held)
        if self._can_check and not self._is_intact():
            _warn_of_loss(self._latest, self._notices)
        try:
            if held:
                self._write_file(held)
        except OSError:
            with contextlib.suppress(OSError):  # At once: TensorBoard's Python loader gets stuck on a removed file.
                self._settle_unfinished(held)
            raise

    def close(self, held: bytearray) -> int:
        with contextlib.suppress(OSError):
            self._settle_unfinished(held)
        return len(held)

    def _write_file(self, held: bytearray) -> None:
        start = _first_record()
        path, descriptor = self._folder.create(self._names)
        self._unfinished = path
        with open(descriptor, "wb") as file:  # A mount uploads, and so fails, on closing.
            file.write(start)
            file.write(held)
        self._latest, self._size, self._unfinished = path, len(start) + len(held), None
        held.clear()
        self._files += 1
        _warn_of_many(self._files, self.path, self._notices)

    def _settle_unfinished(self, held: bytearray) -> None:
        """The records that did reach that file are not written again. If there are none, it is removed."""
        if self._unfinished is None:
            return
        try:
            with open(self._unfinished, "rb") as file:
                sizes = [len(event) + FRAME for event in read_events(file)]
            stored = sum(sizes[1:])  # The first record is the file's own.
        except (FileNotFoundError, NotADirectoryError):
            stored = 0
        if not stored:
            with contextlib.suppress(OSError):
                os.unlink(self._unfinished)
        del held[:stored]
        self._unfinished = None

    def _is_intact(self) -> bool:
        try:
            return os.stat(self._latest).st_size == self._size
        except OSError as error:
            return not _is_gone(error)


class Objects:
    """A sink for a URL. An object cannot grow, so a longer one replaces it until it is large or was uploaded often.

    If the store would refuse that so soon, the next object begins early. A failed upload may have arrived all the same.
    So the next one has the same name, and begins with the same bytes.
    """

    def __init__(self, folder: RemoteFolder, append: bool, notices: Notices) -> None:
        self.path = folder.path
        self._folder, self._append, self._notices = folder, append, notices
        self._names, self._files = new_names(folder), 0
        self._begin()
        self._upload(bytearray())

    def write(self, held: bytearray) -> None:
        while held:
            is_full = self._uploads >= (OBJECT_UPLOADS if self._append else 1) or len(self._stored) >= OBJECT_BYTES
            if is_full or time.monotonic() < self._replaceable_at:
                self._begin()
            self._upload(held)

    def close(self, held: bytearray) -> int:
        return len(held)

    def _begin(self) -> None:
        self._name, self._stored, self._uploads = next(self._names), _first_record(), 0
        self._files += 1
        self._replaceable_at = -math.inf
        if not self._append or self._folder.seconds_between_puts:
            _warn_of_many(self._files, self.path, self._notices)

    def _upload(self, held: bytearray) -> None:
        count = first_boundary(held, OBJECT_BYTES - len(self._stored))
        longer = self._stored + held[:count]
        self._folder.put(self._name, longer)
        self._stored, self._uploads = longer, self._uploads + 1
        self._replaceable_at = time.monotonic() + self._folder.seconds_between_puts
        del held[:count]


def _first_record() -> bytes:
    return framed(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())


def _is_gone(error: OSError) -> bool:
    return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


def _warn_of_loss(path: str, notices: Notices) -> None:
    notices.warn_once("gone", f"{path} was deleted, replaced or truncated; later points go to a new file")


def _warn_of_many(files: int, folder: str, notices: Notices) -> None:
    if files == MANY_FILES + 1:
        notices.warn(
            f"this run has written over {MANY_FILES:,} files to {folder}, which slows TensorBoard down. A write is a "
            "new file with append=False, and on GCS within a second of the last. So call flush() seldom, and leave "
            "flush_secs= at its default"
        )
