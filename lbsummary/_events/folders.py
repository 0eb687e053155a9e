"""A run's folder, on a disk or behind a URL, and the names of its event files. All failures are OSError."""

import contextlib
import os
import posixpath
import re
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeVar

from .._base.urls import is_url, open_url, public_location, without_secrets

_PREFIX = "events.out.tfevents."
_Result = TypeVar("_Result")


class LocalFolder:
    """A folder on a disk. It is created if it is missing, also in the middle of a run."""

    def __init__(self, path: str, file_suffix: str) -> None:
        self.file_suffix = file_suffix
        os.makedirs(path, exist_ok=True)
        self.path = os.path.abspath(path)  # The program may change its working folder.

    def subfolder(self, name: str) -> "LocalFolder":
        return LocalFolder(os.path.join(self.path, name), self.file_suffix)

    def event_files(self) -> list[str]:
        """The names, in the order in which TensorBoard loads them."""
        return sorted(name for name in os.listdir(self.path) if "tfevents" in name)

    def open(self, name: str) -> BinaryIO:
        return open(os.path.join(self.path, name), "rb")

    def get(self, name: str) -> bytes:
        with self.open(name) as file:
            return file.read()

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
        self.path = public_location(system.unstrip_protocol(self._path))
        # GCS refuses to write one name twice in a second.
        self.seconds_between_puts = 1.0 if self.path.startswith(("gs:", "gcs:")) else 0.0
        # The asynchronous drivers serve object stores, which need no folders. They would create a misspelt bucket.
        if not system.async_impl:
            _by_driver(lambda: system.makedirs(path, exist_ok=True))

    def subfolder(self, name: str) -> "RemoteFolder":
        # Whoever reads it by URL would take two colons for a chain of file systems.
        return RemoteFolder(self._system, f"{self._path}/{name.replace('::', '%3A%3A')}", self.file_suffix)

    def event_files(self) -> list[str]:
        try:
            paths = _by_driver(lambda: self._system.ls(self._path, detail=False))
        except FileNotFoundError:
            return []
        return sorted(name for name in map(posixpath.basename, paths) if "tfevents" in name)

    def open(self, name: str) -> BinaryIO:
        """Reading the file raises the driver's own errors."""
        file: BinaryIO = _by_driver(lambda: self._system.open(f"{self._path}/{name}", "rb"))
        return file

    def get(self, name: str) -> bytes:
        data: bytes = _by_driver(lambda: self._system.cat_file(f"{self._path}/{name}"))
        return data

    def put(self, name: str, data: bytes) -> None:
        """Create or replace a file, whole."""
        _by_driver(lambda: self._system.pipe_file(f"{self._path}/{name}", data))


Folder = LocalFolder | RemoteFolder


def open_folder(logdir: str, file_suffix: str = "") -> Folder:
    """The folder of a path or a URL. `file_suffix` ends the names of its new event files."""
    if not is_url(logdir):
        return LocalFolder(logdir, file_suffix)
    system, path = _by_driver(lambda: open_url(logdir))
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
        latest_second = int(latest.removeprefix(_PREFIX)[:10])
        moment = (latest_second + 1) * 10**6 + moment % 10**6
    while True:
        yield f"{_stem(moment)}.{host}"
        moment = max(moment + 1, time.time_ns() // 1000)


def _stem(microseconds: int) -> str:
    return f"{_PREFIX}{microseconds // 10**6:010d}.{microseconds % 10**6:06d}"


def _by_driver(call: Callable[[], _Result]) -> _Result:
    """The result of a call into a driver, whose errors of any type become an OSError that holds no secret."""
    try:
        return call()
    except Exception as error:
        kind = FileNotFoundError if isinstance(error, FileNotFoundError) else OSError
        is_plain = isinstance(error, OSError) or type(error) is ValueError
        cause = str(error) if is_plain else f"{type(error).__name__}: {error}"
    raise kind(without_secrets(cause))  # Out here, the driver's error does not become its context.
