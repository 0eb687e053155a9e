"""Reads one run's event files, and later only what was added to them."""

import math
import posixpath
from collections.abc import Callable
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError
from tensorboardX.proto.event_pb2 import Event, SessionLog

from ..._events.framing import FRAME, is_damaged_at, read_events
from ..terminal import Progress
from .contents import Contents
from .places import Place, Sizes, cause

_TRIES = 3  # A growing object in a bucket is replaced whole, which breaks off a read of it.
_BETWEEN_REPORTS = 2**20


class Run:
    """A resume marker hides what came before it from its step on. If some of that was read, the run is read again."""

    def __init__(self, name: str, place: Place, is_wanted: Callable[[str], bool]) -> None:
        self.place, self._name, self._is_wanted = place, name, is_wanted
        self.failures: list[str] = []
        self._markers: dict[tuple[str, int], int] = {}  # By path and offset, the step.
        self._start_over()

    @property
    def is_log(self) -> bool:
        return not self.failures or any(self._offsets.values())

    def read(self, files: Sizes, progress: Progress) -> None:
        if any(files.get(path, -1) < size for path, size in self._sizes.items()):
            self._markers.clear()
            self._start_over()
        while True:
            self.failures, done, total = [], 0, max(sum(files.values()), 1)
            for path, size in files.items():

                def report(offset: int, done: int = done, total: int = total) -> None:
                    progress.show(f"{self._name}: {min((done + offset) / total, 1):.0%}")

                if size != self._sizes.get(path):
                    self._read_file(path, size, report)
                done += size
            if not self._is_outdated:
                break
            self._start_over()
        self.contents.finish_step()

    def _start_over(self) -> None:
        self.contents = Contents(self._is_wanted)
        self.damage: dict[str, str] = {}
        self._sizes: Sizes = {}  # Of the files that were read as far as they go.
        self._offsets: dict[str, int] = {}
        self._is_outdated = False

    def _read_file(self, path: str, size: int, report: Callable[[int], None]) -> None:
        name = path if path == self._name else f"{self._name}: {posixpath.basename(path)}"
        for _ in range(_TRIES):
            try:
                with self.place.open(path) as file:
                    self._read_on(path, file, report)
                    is_damaged = is_damaged_at(file, self._offsets[path], size)
                break
            except Exception as error:  # Each driver has errors of its own.
                failure = f"{name}: {cause(error)}"
        else:
            self.failures.append(failure)
            return
        offset = self._offsets[path]
        self.damage.pop(path, None)
        if is_damaged and not offset and "tfevents" not in self._name + path:
            self.failures.append(f"{name}: not an event file")
            return
        if is_damaged:
            self.damage[path] = f"{name}: damaged at byte {offset:,}; the last {size - offset:,} bytes are not read"
        self._sizes[path] = size

    def _read_on(self, path: str, file: BinaryIO, report: Callable[[int], None]) -> None:
        offset = reported = self._offsets.get(path, 0)
        hidden_from, add = self._hidden_from(path, offset), self.contents.add
        try:
            report(file.seek(offset))
            for data in read_events(file):
                try:
                    event = Event.FromString(data)
                except DecodeError:
                    return
                if values := event.summary.value:
                    if (step := event.step) < hidden_from and not self._is_outdated:
                        add(step, event.wall_time, values)
                elif event.session_log.status == SessionLog.START:
                    hidden_from = self._pass_marker(path, offset, event)
                offset += len(data) + FRAME
                if offset - reported > _BETWEEN_REPORTS:
                    report(reported := offset)
        finally:
            self._offsets[path] = offset

    def _pass_marker(self, path: str, offset: int, event: Any) -> float:
        if (path, offset) not in self._markers:
            self._markers[path, offset] = event.step
            self._is_outdated |= self.contents.greatest_step >= event.step
        return self._hidden_from(path, offset + 1)

    def _hidden_from(self, path: str, offset: int) -> float:
        return min((step for place, step in self._markers.items() if place >= (path, offset)), default=math.inf)
