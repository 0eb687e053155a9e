"""Turns merged records into events, and says what is odd about them."""

import math
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.types_pb2 import DT_STRING

from .._buckets import join_bins
from .._errors import name_ranks
from .._measurement import Measurement
from .._moments import Moments
from .._notices import Notices
from .._records import Batch, Chosen, Copy, Gallery, Key, Pixels, Record, Shards, Total
from . import pictures
from .event_file import EventFile
from .resume import Resume
from .series import STATISTICS, Catalogue, Series

_FLOAT32_MAX = 3.4028235677973362e38  # The greatest that still rounds to a finite float32.


class Writer:
    def __init__(self, folder: str, resume_step: int | None, notices: Notices) -> None:
        self._file = EventFile(folder, notices)
        self._notices = notices
        self._catalogue = Catalogue(notices)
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
            yield from self._events(self._with_copies_added(self._unwritten[0]))
            self._points_done = 0
            self._unwritten.popleft()

    def _with_copies_added(self, batch: Batch) -> Batch:
        """Now that each piece is there once, copies are shards like any other."""
        if all(key[3] is None for key in batch):
            return batch
        pieces: dict[Key, list[Record]] = {}
        for (call, tag, step, _), record in batch.items():
            pieces.setdefault((call, tag, step, None), []).append(record)
            if isinstance(record, Copy) and record.disagreeing:
                self._notices.warn_once(
                    ("copies", tag),
                    f"'{tag}' is logged as replicated, but at step {step} the copies of rank {record.disagreeing[0]} "
                    f"and rank {record.disagreeing[1]} differ; that of rank {record.rank} is written",
                )
        return {key: parts[0] if len(parts) == 1 else Shards.merge(parts) for key, parts in pieces.items()}

    def _events(self, batch: Batch) -> Iterator[bytes]:
        catalogue = self._catalogue
        points = [(step, tag, catalogue[call, tag], record) for (call, tag, step, _), record in batch.items()]
        points.sort(key=lambda point: point[0])  # The Rust loader drops what is followed by an earlier step.
        if (resume := self._resume) is not None:
            at_start = [point for point in points if point[0] == resume.step and _is_never_blank(point[3])]
            yield from resume.events({tag for point in at_start for tag in point[2].tags.values()})
            self._resume = None
        event = Event()
        values = event.summary.value
        for step, tag, series, record in points[self._points_done :]:
            del values[:]
            try:
                self._add_values(values, tag, step, series, record)
            except Exception:
                self._points_done += 1  # It would fail again, and hold up all that follows.
                raise
            if values:
                if series.last_step is not None and step <= series.last_step:
                    self._note_repeat(tag, step, series.last_step)
                event.step, event.wall_time = step, record.wall_time
                yield event.SerializeToString()
                series.last_step = step
            self._points_done += 1

    def _add_values(self, values: Any, tag: str, step: int, series: Series, record: Record) -> None:
        for name, written in series.tags.items():
            if isinstance(record, Chosen):
                if name == "scalar":
                    number = record.value
                    if not -_FLOAT32_MAX <= number <= _FLOAT32_MAX:
                        moments = Moments.of_number(number)
                        self._note_nonfinite(tag, step, moments, record.priority[:1])
                        number = self._fit(tag, step, number, moments)
                    values.add(tag=written, simple_value=number)
                elif name == "text":
                    _add_text(values, written, record.value)
                else:
                    self._add_image(values, written, [record.value[1]], record.value[0])
            elif isinstance(record, Gallery):
                self._add_image(values, written, [pixels for _, pixels in record.images], "PNG")
            else:
                moments = record.measurement.moments
                self._note_nonfinite(tag, step, moments, record.nonfinite_ranks)
                if name == "histogram":
                    _add_histogram(values, written, record.measurement)
                elif (number := record.value() if isinstance(record, Total) else STATISTICS[name](moments)) is not None:
                    values.add(tag=written, simple_value=self._fit(tag, step, number, moments))

    def _note_repeat(self, tag: str, step: int, last_step: int) -> None:
        self._notices.warn_once(
            ("steps", tag),
            f"'{tag}' is written for step {step} after step {last_step}; TensorBoard will hide points. "
            "Flush only once all of a step is recorded, or pass resume_step= after a restart",
        )

    def _note_nonfinite(self, tag: str, step: int, moments: Moments, ranks: tuple[int, ...]) -> None:
        if moments.nonfinite:
            self._notices.warn_once(
                ("nonfinite", tag),
                f"'{tag}' holds {moments.nans} NaN and {moments.infs} Inf at step {step}, first on {name_ranks(ranks)}",
            )

    def _fit(self, tag: str, step: int, number: float, moments: Moments) -> float:
        """Within float32, or infinite."""
        if not abs(number) > _FLOAT32_MAX:
            return number
        if math.isfinite(number) or not moments.nonfinite:
            self._notices.warn_once(
                ("range", tag),
                f"'{tag}' reaches {number:.6g} at step {step}, which TensorBoard's float32 cannot hold",
            )
        return math.copysign(math.inf, number)

    def _add_image(self, values: Any, tag: str, images: list[Pixels], encoding: str) -> None:
        if not images:
            return
        picture, count = pictures.tile(images)
        if count < len(images):
            message = f"'{tag}' shows {count} of its {len(images)} images: more would pass the limit of 64 Mi pixels"
            self._notices.warn_once(("pixels", tag), message)
        image = values.add(tag=tag).image
        image.width, image.height, image.colorspace = *picture.size, len(picture.getbands())
        image.encoded_image_string = pictures.encode(picture, encoding)


def _is_never_blank(record: Record) -> bool:
    """Whether each of the record's series gets a point."""
    if isinstance(record, Gallery):
        return bool(record.images)
    return isinstance(record, Chosen) or record.measurement.moments.finite > 0


def _add_histogram(values: Any, tag: str, measurement: Measurement) -> None:
    moments = measurement.moments
    if not moments.finite:
        return
    histo = values.add(tag=tag).histo
    histo.min, histo.max, histo.num = moments.least, moments.greatest, moments.finite
    histo.sum = moments.center * moments.finite
    histo.sum_squares = moments.root_mean_square * moments.root_mean_square * moments.finite
    limits, counts = join_bins(measurement.histogram, histo.min, histo.max)
    histo.bucket_limit.extend(limits)
    histo.bucket.extend(counts)


def _add_text(values: Any, tag: str, text: bytes) -> None:
    value = values.add(tag=tag)
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = DT_STRING
    value.tensor.tensor_shape.dim.add(size=1)
    value.tensor.string_val.append(text)
