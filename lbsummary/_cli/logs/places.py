"""Finds the event files at a path or a URL, by run."""

import os
import posixpath
import stat
from collections import deque
from collections.abc import Iterator
from typing import Any, BinaryIO

from ..._base.urls import is_url, open_url, public_location
from ..terminal import InputError, cause_of

Sizes = dict[str, int]  # By path, in the order in which TensorBoard loads them.


class Place:
    """An event file, or a folder. As in TensorBoard, each folder within it that holds event files is a run."""

    def __init__(self, location: str) -> None:
        self.name = public_location(location).rstrip("/") or location
        self.unread: list[str] = []  # The folders and files that the latest listing could not look into.
        self._system: Any = None
        self._path = location
        if is_url(location):
            try:
                self._system, self._path = open_url(location)
            except Exception as error:
                raise InputError(f"{self.name}: {cause_of(error)}") from None

    def runs(self) -> dict[str, Sizes]:
        root, self.unread = self._path.rstrip("/"), []
        try:
            files = sorted(self._local_files() if self._system is None else self._remote_files())
        except Exception as error:  # Each driver has errors of its own.
            raise InputError(f"{self.name}: {cause_of(error)}") from None
        runs: dict[str, Sizes] = {}
        for path, size in files:
            inside = posixpath.dirname(path[len(root) :]).strip("/")
            runs.setdefault(posixpath.join(self.name, inside) if inside else self.name, {})[path] = size
        if not runs:
            raise InputError(f"{self.name}: holds no event files")
        return dict(sorted(runs.items()))

    def open(self, path: str) -> BinaryIO:
        file: BinaryIO = open(path, "rb", 2**20) if self._system is None else self._system.open(path, "rb")  # noqa: SIM115
        return file

    def _local_files(self) -> Iterator[tuple[str, int]]:
        if not os.path.isdir(self._path):
            yield self._path, os.path.getsize(self._path)
            return
        os.listdir(self._path)  # If this fails, the place itself cannot be read.
        visited: set[str] = set()
        roots = deque([self._path])  # Links come last, so that a run keeps its own name beside one such as `latest`.
        while roots:
            for folder, subfolders, names in os.walk(roots.popleft(), onerror=self._note_unread):
                if (real := os.path.realpath(folder)) in visited:
                    subfolders.clear()
                    continue
                visited.add(real)
                subfolders.sort()
                roots.extend(filter(os.path.islink, [os.path.join(folder, name) for name in subfolders]))
                yield from self._sized(os.path.join(folder, name) for name in names if _is_event_file(name))

    def _sized(self, paths: Iterator[str]) -> Iterator[tuple[str, int]]:
        for path in paths:
            try:
                status = os.stat(path)
            except OSError as error:
                self._note_unread(error)
                continue
            if stat.S_ISREG(status.st_mode):
                yield path, status.st_size

    def _note_unread(self, error: OSError) -> None:
        self.unread.append(f"{error.filename}: {cause_of(error)}")

    def _remote_files(self) -> Iterator[tuple[str, int]]:
        for path, details in self._system.find(self._path, detail=True).items():
            if path == self._path or _is_event_file(posixpath.basename(path)):
                yield path, details["size"] if "size" in details else self._system.size(path)


def is_log(location: str) -> bool:
    """Whether it is a URL, an event file, or a folder with event files somewhere within it."""
    if is_url(location):
        return True
    if not os.path.isdir(location):
        return _is_event_file(os.path.basename(location))
    try:
        return bool(Place(location).runs())
    except InputError:
        return False


def _is_event_file(name: str) -> bool:
    return "tfevents" in name and not name.startswith(".")  # Such as a copy that rsync is still making.
