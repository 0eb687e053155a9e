"""Puts the events of merged records into the file, in an order that TensorBoard keeps."""

import time
from collections import deque
from collections.abc import Iterator

from tensorboardX.proto.event_pb2 import Event

from .._base.notices import Notices
from .._records import Batch, Key, Record
from .._records.tensors import with_pieces_joined
from .canvas import EventCanvas
from .catalogue import Catalogue, Series
from .file import EventFile
from .resume import Resume

_Point = tuple[Key, Record, Series]


class Writer:
    """Rank 0's log of one run."""

    def __init__(self, folder: str, resume_step: int | None, notices: Notices) -> None:
        self._file = EventFile(folder, notices)
        self._catalogue, self._canvas = Catalogue(notices), EventCanvas(notices)
        # A signal handler may raise in the middle of a write. The next write, or close(), takes up what is left.
        self._unwritten: deque[Batch] = deque()
        self._points_done = 0
        self._resume = None if resume_step is None else Resume(folder, resume_step)
        self._file.append([Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString()])

    def write(self, batch: Batch) -> None:
        if batch:
            self._unwritten.append(batch)
        self._file.append(self._unwritten_events())

    def close(self) -> None:
        try:
            self._unwritten.append({})  # A run without records still hides the earlier one.
            self._file.append(self._unwritten_events())
        finally:
            self._file.close()

    def _unwritten_events(self) -> Iterator[bytes]:
        while self._unwritten:
            yield from self._events(self._unwritten[0])
            self._points_done = 0
            self._unwritten.popleft()

    def _events(self, batch: Batch) -> Iterator[bytes]:
        points = [(key, record, self._catalogue[key[:2]]) for key, record in with_pieces_joined(batch).items()]
        points.sort(key=lambda point: point[0].step)  # The Rust loader drops what is followed by an earlier step.
        if (resume := self._resume) is not None:
            yield from resume.events(self._tags_at(resume.step, points))
            self._resume = None
        for key, record, series in points[self._points_done :]:
            if event := self._canvas.draw(key, record, series):
                if series.last_step is not None and key.step <= series.last_step:
                    self._canvas.warn(
                        "steps",
                        f"'{key.tag}' is written for step {key.step} after step {series.last_step}; TensorBoard will "
                        "hide points. Flush only once all of a step is recorded, or pass resume_step= after a restart",
                    )
                yield event
                series.last_step = key.step
            self._points_done += 1

    def _tags_at(self, step: int, points: list[_Point]) -> set[str]:
        """The tags that get a point at this step."""
        tags: set[str] = set()
        for key, record, series in points:
            if key.step == step:
                self._canvas.draw(key, record, series)
                tags.update(self._canvas.tags_drawn())
        return tags
