"""Rank 0's log: the events of merged records, each in its run's file, in an order that TensorBoard keeps."""

from __future__ import annotations

import operator
import time
from collections.abc import Callable, Container, Iterator
from typing import Any

from tensorboardX.proto.event_pb2 import Event, SessionLog

from .._base.errors import SummaryError
from .._base.notices import Notices
from .._kernels import AT_ONCE
from .._records import Batch, Key
from .._records.tensors import with_pieces_joined
from .canvas import EventCanvas
from .folders import Folder, open_folder
from .framing import read_events
from .sinks import EventFile

_MOST_OPEN_FILES = 8
_BY_POSITION = operator.attrgetter("lap", "step", "repeat")


class Writer:
    """The writer of the Summary's own run, and of those that `add_scalars` and `add_hparams` put in subfolders."""

    def __init__(
        self,
        logdir: str,
        resume_step: int | None,
        notices: Notices,
        append: bool = True,
        file_suffix: str = "",
        read_earlier: Callable[[Any], None] = lambda _: None,
    ) -> None:
        """With a `resume_step`, `read_earlier` is given each event of the folder's earlier runs."""
        self._read_earlier = read_earlier
        self.points = 0
        self._folder = open_folder(logdir, file_suffix)
        self._resume_step, self._notices, self._append = resume_step, notices, append
        self._canvas = EventCanvas(notices)
        self._last_points: dict[tuple[str, str], tuple[int, int]] = {}  # The lap and step, by call and tag.
        self._files: dict[str, EventFile] = {}  # By run.
        self._resume = self._open("", self._folder)

    @property
    def has_backlog(self) -> bool:
        return any(file.has_backlog for file in self._files.values())

    def add(self, batch: Batch) -> None:
        canvas, records = self._canvas, with_pieces_joined(batch)
        points = sorted([point for point in records.items() if point[0].serial], key=lambda point: point[0].serial)
        if len(points) < len(records):  # The Rust loader drops what is followed by an earlier step.
            keys = sorted([key for key in records if key.call and not key.serial], key=_BY_POSITION)
            points += [(key, records[key]) for key in keys]
        if points:
            self._hide_earlier_runs(records)
        for start in range(0, len(points), AT_ONCE):
            some = points[start : start + AT_ONCE]
            canvas.prepare(record for _, record in some)
            for key, record in some:
                if file := self._files.get(key.run or "") or self._open_subfolder(key.run or ""):
                    for event in canvas.draw(key, record):
                        file.add(event)
                    if key.run is None and canvas.values:
                        self._check_order(key)
                self.points += 1
        self._notices.digest.release()

    def add_note(self, text: str) -> None:
        self._files[""].add(
            Event(wall_time=time.time(), log_message={"level": "INFO", "message": text}).SerializeToString()
        )

    def take_values(self) -> dict[str, float]:
        """The last value of each scalar that was added since the last call, before it was cut to float32."""
        return self._canvas.take_values()

    def take_too_large(self) -> list[str]:
        """The tags that have had their first number beyond float32's range since the last call."""
        tags, self._canvas.too_large = self._canvas.too_large, []
        return tags

    def commit(self) -> None:
        """Bring what was added into the files. Raises SummaryError if events had to be dropped."""
        self._on_each_file(EventFile.commit)

    def close(self) -> None:
        self._hide_earlier_runs({})  # A run without records still does.
        self._on_each_file(EventFile.close)

    def _on_each_file(self, action: Callable[[EventFile], None]) -> None:
        """A run that fails does not hold up the others."""
        failures = []
        for file in self._files.values():
            try:
                action(file)
            except SummaryError as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def _open(self, run: str, folder: Folder) -> Resume | None:
        read = self._read_earlier if not run else lambda _: None
        resume = None if self._resume_step is None else Resume(folder, self._resume_step, self._notices, read)
        self._files[run] = EventFile(folder, self._append, len(self._files) < _MOST_OPEN_FILES, self._notices)
        return resume

    def _open_subfolder(self, run: str) -> EventFile | None:
        try:
            resume = self._open(run, self._folder.subfolder(run))
        except (OSError, ValueError) as error:
            path = f"{self._folder.path}/{run}"
            self._notices.warn_once(("run", run), f"points are left out: cannot create a log in {path!r}: {error}")
            return None
        if resume:
            for event in resume.events(()):
                self._files[run].add(event)
        return self._files[run]

    def _check_order(self, key: Key) -> None:
        series = key.call, key.tag
        lap, step = self._last_points.get(series, (key.lap, key.step))
        self._last_points[series] = key.lap, key.step
        if key.lap > lap and key.step <= step:
            self._notices.warn_once(
                "laps",
                f"'{key.tag}' goes back to step {key.step} after step {step}. The log keeps both, but TensorBoard "
                "hides the earlier points from there on. Count the steps up through all epochs",
            )

    def _hide_earlier_runs(self, first_points: Batch) -> None:
        resume, self._resume = self._resume, None
        if resume is None:
            return
        overwritten: set[str] = set()
        for key, record in first_points.items():
            if key.call and key.run is None and key.step == resume.step:
                self._canvas.draw(key, record)
                overwritten.update(self._canvas.values)
        for event in resume.events(overwritten):
            self._files[""].add(event)


class Resume:
    """The tags of a folder's earlier runs that have points at or after a step."""

    def __init__(self, folder: Folder, step: int, notices: Notices, read: Callable[[Any], None]) -> None:
        self.step = step
        self._outdated: dict[str, None] = {}
        for name in folder.event_files():
            try:
                with folder.open(name) as file:
                    for event in map(Event.FromString, read_events(file)):
                        read(event)
                        if event.step >= step:
                            self._outdated |= dict.fromkeys(value.tag for value in event.summary.value)
            except Exception as error:  # Protobuf and each storage driver have errors of their own.
                notices.warn_once(
                    ("resume", folder.path),
                    f"cannot read {folder.path}/{name} ({error!r}), so TensorBoard may go on showing its points from "
                    f"step {step} on",
                )

    def events(self, overwritten: Container[str]) -> Iterator[bytes]:
        """Those that make both loaders forget the points. `overwritten` tags get a new one at exactly this step."""
        # The Rust loader forgets a tag's later points only when it meets a point of that tag. It is given one of a
        # type that no reader knows any more, and that holds no number.
        event = Event(wall_time=time.time(), step=self.step)
        for tag in self._outdated:
            if tag not in overwritten:
                event.summary.value.add(tag=tag, obsolete_old_style_histogram=b"")
        if event.summary.value:
            yield event.SerializeToString()
        # The Python loader forgets everything from this step on, those points too, at any START but a run's first.
        start = Event(wall_time=time.time(), step=self.step, session_log=SessionLog(status=SessionLog.START))
        yield from [start.SerializeToString()] * 2
