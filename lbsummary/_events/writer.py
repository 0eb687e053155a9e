"""Puts the events of merged records into the file, in an order that TensorBoard keeps."""

import operator
import time
from collections.abc import Collection

from tensorboardX.proto.event_pb2 import Event

from .._base.notices import Notices
from .._kernels import AT_ONCE
from .._records import Batch
from .._records.tensors import with_pieces_joined
from .canvas import EventCanvas
from .catalogue import Catalogue
from .file import EventFile
from .folders import open_folder
from .resume import Resume
from .sinks import open_sink

_REPEATS = {
    False: "Each point holds only what its own flush brought, so the values are partial if a step was cut in two, or "
    "if ranks flush at different paces. Flush on all ranks once a step is complete, or pass flush_secs=",
    True: "The earlier point is too old to be added to, so the values are partial if both are parts of one",
}


class Writer:
    """Rank 0's log of one run."""

    def __init__(
        self,
        logdir: str,
        resume_step: int | None,
        notices: Notices,
        automatic: bool = False,
        append: bool = True,
        file_suffix: str = "",
    ) -> None:
        self.points = 0
        folder = open_folder(logdir, file_suffix)
        self._resume = None if resume_step is None else Resume(folder, resume_step)
        self._file = EventFile(open_sink(folder, append, _first_event, notices), notices)
        self._catalogue, self._canvas = Catalogue(notices), EventCanvas(notices)
        self._on_repeats, self._digest = _REPEATS[automatic], notices.digest

    @property
    def has_backlog(self) -> bool:
        return self._file.has_backlog

    def add(self, batch: Batch, asked: Collection[str] = ()) -> dict[str, float]:
        """Returns the last value of each scalar tag that is `asked` for and has a point in the batch."""
        catalogue, canvas, records = self._catalogue, self._canvas, with_pieces_joined(batch)
        # The Rust loader drops what is followed by an earlier step.
        keys = sorted((key for key in records if key.tag), key=operator.attrgetter("step"))
        if keys:
            self._hide_earlier_runs(records)
        values = canvas.watch_for(asked)
        for index, key in enumerate(keys):
            if index % AT_ONCE == 0:
                canvas.prepare(records[one] for one in keys[index : index + AT_ONCE])
            series = catalogue[key[:2]]
            if event := canvas.draw(key, records[key], series):
                if series.last_step is not None and key.step <= series.last_step:
                    repeat = f"'{key.tag}' is written for step {key.step} after step {series.last_step}"
                    canvas.warn("steps", f"{repeat}; TensorBoard will hide points. {self._on_repeats}")
                self._file.add(event)
                series.last_step = key.step
            self.points += 1
        self._digest.release()
        return values

    def append(self, event: bytes) -> None:
        """Add a serialised event as it is."""
        if self._resume is not None:
            self._hide_earlier_runs({})
        self._file.add(event)

    def commit(self) -> None:
        """Bring what was added into the file. Raises SummaryError if events had to be dropped."""
        self._file.commit()

    def close(self) -> None:
        try:
            self._hide_earlier_runs({})  # A run without records still does.
            self._file.commit()
        finally:
            self._file.close()

    def _hide_earlier_runs(self, first_points: Batch) -> None:
        resume, self._resume = self._resume, None
        if resume is None:
            return
        overwritten: set[str] = set()
        for key, record in first_points.items():
            if key.tag and key.step == resume.step:
                self._canvas.draw(key, record, self._catalogue[key[:2]])
                overwritten.update(self._canvas.tags_drawn())
        for event in resume.events(overwritten):
            self._file.add(event)


def _first_event() -> bytes:
    event: bytes = Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString()
    return event
