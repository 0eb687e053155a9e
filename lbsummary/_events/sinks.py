"""The three ways in which records reach a folder: appended to a file, in a new file each time, or in objects."""

import contextlib
import errno
import os
from collections.abc import Callable
from typing import Protocol

from .._base.notices import Notices
from .folders import Folder, LocalFolder, RemoteFolder, new_names
from .framing import FRAME, first_boundary, framed, read_events

MANY_FILES = 1000
OBJECT_BYTES = 2**23
OBJECT_UPLOADS = 100


class Sink(Protocol):
    """Stores each record once, however often a write fails."""

    path: str  # For messages.

    def write(self, held: bytearray) -> None:
        """Take records off the front of `held` until none is left, or raise OSError. More may follow them later."""

    def close(self, held: bytearray) -> int:
        """How many of the bytes that are still held are lost."""


def open_sink(folder: Folder, append: bool, first_event: Callable[[], bytes], notices: Notices) -> Sink:
    """Each kind writes a file at once, so that a folder which takes none is an OSError now."""
    if isinstance(folder, RemoteFolder):
        return Objects(folder, append, first_event, notices)
    return (GrowingFile if append else ClosedFiles)(folder, first_event, notices)


class GrowingFile:
    """One file that stays open. A torn record is finished byte for byte, as TensorBoard reads nothing past it."""

    def __init__(self, folder: LocalFolder, first_event: Callable[[], bytes], notices: Notices) -> None:
        self._folder, self._first_event, self._notices = folder, first_event, notices
        self._descriptor = -1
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
        os.close(self._descriptor)
        return len(held) - self._sent

    def _begin(self) -> None:
        os.makedirs(self._folder.path, exist_ok=True)
        earlier = self._descriptor
        self.path, self._descriptor = self._folder.create(new_names(self._folder))
        self._start = framed(self._first_event())
        self._size = 0
        self._sent = 0  # How much of what is held is in the file.
        with contextlib.suppress(OSError):
            os.close(earlier)

    def _append(self, held: bytearray) -> None:
        while self._size < len(self._start):
            self._size += os.pwrite(self._descriptor, self._start[self._size :], self._size)
        while self._sent < len(held):
            with memoryview(held)[self._sent :] as unsent:
                count = os.pwrite(self._descriptor, unsent, self._size)
            self._size, self._sent = self._size + count, self._sent + count
        held.clear()
        self._sent = 0

    def _is_intact(self) -> bool:
        try:
            opened = os.fstat(self._descriptor)
            return opened.st_size == self._size and os.path.samestat(opened, os.stat(self.path))
        except OSError as error:
            return not _is_gone(error)


class ClosedFiles:
    """A new file for each write, filled from its start and closed at once, which is all that a bucket mount allows."""

    def __init__(self, folder: LocalFolder, first_event: Callable[[], bytes], notices: Notices) -> None:
        self.path = folder.path
        self._folder, self._first_event, self._notices = folder, first_event, notices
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
        start = framed(self._first_event())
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
                stored = sum([len(event) + FRAME for event in read_events(file)][1:])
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
    """An object cannot grow, so it is replaced by a longer one until it is large or has been uploaded often.

    A failed upload may have arrived all the same. So the next one has the same name, and begins with the same bytes.
    """

    def __init__(self, folder: RemoteFolder, append: bool, first_event: Callable[[], bytes], notices: Notices) -> None:
        self.path = folder.path
        self._folder, self._append, self._first_event, self._notices = folder, append, first_event, notices
        self._names, self._files = new_names(folder), 0
        self._begin()
        self._upload(bytearray())

    def write(self, held: bytearray) -> None:
        while held:
            if self._uploads >= (OBJECT_UPLOADS if self._append else 1) or len(self._stored) >= OBJECT_BYTES:
                self._begin()
            self._upload(held)

    def close(self, held: bytearray) -> int:
        return len(held)

    def _begin(self) -> None:
        self._name, self._stored, self._uploads = next(self._names), framed(self._first_event()), 0
        self._files += 1
        if not self._append:
            _warn_of_many(self._files, self.path, self._notices)

    def _upload(self, held: bytearray) -> None:
        count = first_boundary(held, OBJECT_BYTES - len(self._stored))
        longer = self._stored + held[:count]
        self._folder.put(self._name, longer)
        self._stored, self._uploads = longer, self._uploads + 1
        del held[:count]


def _is_gone(error: OSError) -> bool:
    return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


def _warn_of_loss(path: str, notices: Notices) -> None:
    notices.warn_once("gone", f"{path} was deleted, replaced or truncated; later points go to a new file")


def _warn_of_many(files: int, folder: str, notices: Notices) -> None:
    if files == MANY_FILES + 1:
        notices.warn(
            f"this run has written over {MANY_FILES:,} files to {folder}, which slows TensorBoard down. With "
            "append=False each write is a new file, so write seldom: pass flush_secs=60 or more in place of flush()"
        )
