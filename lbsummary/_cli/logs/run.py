"""Reads a run's event files, and gives the points that TensorBoard shows in the order of their steps.

TensorBoard has two loaders, and a point counts if both keep it. The Rust one forgets a tag's points at and after the
step of a new one. The Python one forgets all points at and after the step of a restart marker, but for a run's first.

Most logs are nearly in order, so the latest steps wait in a small window, where they can still be added to or
forgotten. If the log reaches back past the window, or if a file holds a point that is older than those of the files
before it, the log is read once more, and sorted.
"""

import contextlib
import heapq
import math
import posixpath
from collections.abc import Iterator
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError
from tensorboardX.proto.event_pb2 import Event, SessionLog

from ..._events.framing import FRAME, is_damaged_at, read_events
from ..._overview.listing import ANOMALIES
from ..._overview.story import Story
from ..terminal import Progress, cause_of
from .places import Place, Sizes
from .points import Kind, Value, kind_of, value_of
from .sorting import Point, by_step

Step = tuple[int, dict[str, Value]]  # A step and its points by tag, in the order of writing.

_TRIES = 3  # A growing object in a bucket is replaced whole, which breaks off a read of it.
_BETWEEN_REPORTS = 2**20  # In bytes.
_WINDOW_POINTS, _LEAST_WINDOW_STEPS = 2**12, 4


class OutOfOrder(Exception):
    """The log has changed steps that were already given out. The run has gone back to its start."""


class _Clock:
    """Tells whether the order of a run's files is also the order in which each tag was written."""

    def __init__(self) -> None:
        self.is_in_order = True
        self._path = ""
        self._latest: dict[str, float] = {}  # By tag.
        self._before: dict[str, float] = {}  # The same, in the files before the current one.

    def watch(self, points: Iterator[Point]) -> Iterator[Point]:
        for point in points:
            if point.path != self._path:
                self._path, self._before = point.path, dict(self._latest)
            if point.tag is None:
                earlier = max(self._before.values(), default=0.0)
            else:
                earlier = self._before.get(point.tag, 0.0)
                if point.wall_time > self._latest.get(point.tag, 0.0):
                    self._latest[point.tag] = point.wall_time
            if point.wall_time < earlier:
                self.is_in_order = False
            yield point


class Run:
    """A reader of one run. It remembers how far it has come in each file, so it can follow a log that grows."""

    def __init__(self, name: str, place: Place) -> None:
        self.name, self.place = name, place
        self.failures: list[str] = []
        self._start_over(must_sort=False)

    def _start_over(self, must_sort: bool) -> None:
        self.kinds: dict[str, Kind] = {}  # Of all tags, in the order of writing.
        self.damage: dict[str, str] = {}
        self.wall_time, self.story = 0.0, Story()
        self._must_sort, self._clock = must_sort, _Clock()
        self._sizes: Sizes = {}  # Of the files that were read as far as they go.
        self._offsets: dict[str, int] = {}
        self._heeds_markers = self._has_started = False
        self._pending: dict[int, dict[str, Value]] = {}
        self._pending_steps: list[int] = []  # A heap.
        self._last_steps: dict[str, int] = {}
        self._given_out: float = -math.inf

    @property
    def is_log(self) -> bool:
        return not self.failures or any(self._offsets.values())

    def read(self, files: Sizes, progress: Progress) -> Iterator[Step]:
        """The steps that have not been given out yet, except those in the `window()`. May raise OutOfOrder."""
        if self._has_changed_behind(files):
            self._start_over(must_sort=False)
            raise OutOfOrder
        points, pending, last_steps = self._clock.watch(self._points(files, progress)), self._pending, self._last_steps
        is_sorted = self._must_sort and not self._offsets
        for step, tag, value, _, _ in by_step(points) if is_sorted else points:
            if step <= self._given_out or not (is_sorted or self._clock.is_in_order):
                self._start_over(must_sort=True)
                raise OutOfOrder
            if tag is None or step < last_steps.get(tag, step):
                self._forget(step, tag)
            if tag is None:
                continue
            last_steps[tag] = step
            if step not in pending:
                pending[step] = {}
                heapq.heappush(self._pending_steps, step)
            pending[step][tag] = value
            while len(pending) > _LEAST_WINDOW_STEPS and len(pending) * len(last_steps) > _WINDOW_POINTS:
                self._given_out = oldest = heapq.heappop(self._pending_steps)
                if found := pending.pop(oldest):
                    yield oldest, found

    def window(self) -> list[Step]:
        """The latest steps, as they stand."""
        return [(step, self._pending[step]) for step in sorted(self._pending) if self._pending[step]]

    def rewind(self) -> None:
        """Go back to the start. A run that was found to be out of order is still known to be."""
        self._start_over(self._must_sort)

    def _has_changed_behind(self, files: Sizes) -> bool:
        """Whether a file has shrunk or gone, or has grown though a later one was read, whose points must win."""
        last = max(self._sizes, default="")
        if any(files.get(path, -1) < size for path, size in self._sizes.items()):
            return True
        return any(path < last and size != self._sizes.get(path) for path, size in files.items())

    def _forget(self, first_step: int, tag: str | None) -> None:
        for points in (points for step, points in self._pending.items() if step >= first_step):
            if tag is None:
                points.clear()
            else:
                points.pop(tag, None)

    def _points(self, files: Sizes, progress: Progress) -> Iterator[Point]:
        self.failures, done, total = [], 0, max(sum(files.values()), 1)
        for path, size in files.items():
            next_report = 0
            for event in self._events(path, size):
                if (offset := self._offsets[path]) > next_report:
                    progress.show(f"{self.name}: {min((done + offset) / total, 1):.0%}")
                    next_report = offset + _BETWEEN_REPORTS
                if values := event.summary.value:
                    step, wall_time = event.step, self._time_of(event)
                    self.wall_time = max(self.wall_time, wall_time)
                    for value in values:
                        tag = value.tag or value.node_name
                        if tag == ANOMALIES and value.tensor.string_val:
                            self.story.read_card(step, b"".join(value.tensor.string_val))
                        self.story.read_point(tag, step, wall_time)
                        if tag not in self.kinds:
                            self.kinds[tag] = kind_of(value)
                        yield Point(step, tag, value_of(value, self.kinds[tag]), wall_time, path)
                elif event.file_version:
                    self._heeds_markers = event.file_version != "brain.Event:1"
                elif _is_marker(event) and self._heeds_markers:
                    if self._has_started:
                        self.story.resume(event.step)
                        yield Point(event.step, None, None, self._time_of(event), path)
                    self._has_started = True
                elif event.log_message.message:
                    self.story.read_note(event.log_message.message, self._time_of(event))
            done += size

    def _time_of(self, event: Any) -> float:
        """An event without a time counts as written after those before it."""
        wall_time: float = event.wall_time
        return wall_time if wall_time > 0 else self.wall_time

    def _events(self, path: str, size: int) -> Iterator[Any]:
        """A file's new events. What cannot be read is noted in `failures` or `damage`."""
        if size == self._sizes.get(path):
            return
        name = path if path == self.name else f"{self.name}: {posixpath.basename(path)}"
        for _ in range(_TRIES):
            try:
                with self.place.open(path) as file:
                    for event, end in _events_from(file, self._offsets.setdefault(path, 0)):
                        self._offsets[path] = end
                        yield event
                    is_damaged = is_damaged_at(file, offset := self._offsets[path], size)
                break
            except Exception as error:  # Each driver has errors of its own.
                failure = f"{name}: {cause_of(error)}"
        else:
            self.failures.append(failure)
            return
        self.damage.pop(path, None)
        if is_damaged and not offset and "tfevents" not in self.name + path:
            self.failures.append(f"{name}: not an event file")
            return
        if is_damaged:
            self.damage[path] = f"{name}: damaged at byte {offset:,}; the last {size - offset:,} bytes are not read"
        self._sizes[path] = size


def _is_marker(event: Any) -> bool:
    return bool(event.session_log.status == SessionLog.START)


def _events_from(file: BinaryIO, offset: int) -> Iterator[tuple[Any, int]]:
    """Each event with the offset of its end, up to the first damaged one."""
    file.seek(offset)
    with contextlib.suppress(DecodeError):
        for data in read_events(file):
            offset += len(data) + FRAME
            yield Event.FromString(data), offset
