"""A run's folder, on a disk or behind a URL, and the names of its event files. All failures are OSError."""

import contextlib
import os
import re
import socket
import time
from collections.abc import Iterator
from typing import Any, BinaryIO

from .._base.urls import is_url, open_url

_PREFIX = "events.out.tfevents."


class LocalFolder:
    """A folder on a disk. It is created if it is missing, also in the middle of a run."""

    def __init__(self, path: str, file_suffix: str) -> None:
        self.file_suffix = file_suffix
        os.makedirs(path, exist_ok=True)
        self.path = os.path.abspath(path)  # The program may change its working folder.

    def event_files(self) -> list[str]:
        """The names, in the order in which TensorBoard loads them."""
        return sorted(name for name in os.listdir(self.path) if "tfevents" in name)

    def open(self, name: str) -> BinaryIO:
        return open(os.path.join(self.path, name), "rb")

    def put(self, name: str, data: bytes) -> None:
        """Create or replace a file, whole."""
        with open(os.path.join(self.path, name), "wb") as file:
            file.write(data)

    def create(self, names: Iterator[str]) -> tuple[str, int]:
        """The path and descriptor of a new file, under the first of the names that is free."""
        os.makedirs(self.path, exist_ok=True)
        while True:
            path = os.path.join(self.path, next(names))
            with contextlib.suppress(FileExistsError):
                return path, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)


class RemoteFolder:
    """A folder in one of fsspec's file systems."""

    def __init__(self, system: Any, path: str, file_suffix: str) -> None:
        self._system, self._path, self.file_suffix = system, path.rstrip("/"), file_suffix
        self.path: str = system.unstrip_protocol(self._path)  # Without any password that the URL holds.
        # GCS refuses to write one name twice in a second.
        self.seconds_between_puts = 1.0 if self.path.startswith(("gs:", "gcs:")) else 0.0
        # The asynchronous drivers serve object stores, which need no folders. They would create a misspelt bucket.
        if not system.async_impl:
            with _as_os_error():
                system.makedirs(path, exist_ok=True)

    def event_files(self) -> list[str]:
        with _as_os_error():
            try:
                paths = self._system.ls(self._path, detail=False)
            except FileNotFoundError:
                return []
        return sorted(name for path in paths if "tfevents" in (name := path.rpartition("/")[2]))

    def open(self, name: str) -> BinaryIO:
        with _as_os_error():
            file: BinaryIO = self._system.open(f"{self._path}/{name}", "rb")
        return file

    def put(self, name: str, data: bytes) -> None:
        """Create or replace a file, whole."""
        with _as_os_error():
            self._system.pipe_file(f"{self._path}/{name}", data)


Folder = LocalFolder | RemoteFolder


def open_folder(logdir: str, file_suffix: str = "") -> Folder:
    """The folder of a path or a URL. `file_suffix` ends the names of its new event files."""
    if not is_url(logdir):
        return LocalFolder(logdir, file_suffix)
    with _as_os_error():
        system, path = open_url(logdir)
    # fsspec would replace a local file in place, and a kill at that moment would cost earlier flushes.
    if logdir.startswith(("file:", "local:")):
        return LocalFolder(path, file_suffix)
    return RemoteFolder(system, path, file_suffix)


def new_names(folder: Folder) -> Iterator[str]:
    """Names that sort after each other and after those of earlier runs, even if their clocks were ahead."""
    latest = max((name for name in folder.event_files() if re.match(_PREFIX + r"\d{10}\b", name)), default="")
    return (name + folder.file_suffix for name in _names_after(latest))


def _names_after(latest: str) -> Iterator[str]:
    host = re.sub(r"[^\w.-]", "_", socket.gethostname())
    moment = time.time_ns() // 1000
    if latest >= _stem(moment):
        moment = (int(latest[len(_PREFIX) :][:10]) + 1) * 10**6 + moment % 10**6
    while True:
        yield f"{_stem(moment)}.{host}"
        moment = max(moment + 1, time.time_ns() // 1000)


def _stem(microseconds: int) -> str:
    return f"{_PREFIX}{microseconds // 10**6:010d}.{microseconds % 10**6:06d}"


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    """Each driver has errors of its own for a lost connection or a missing key."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}") from error
