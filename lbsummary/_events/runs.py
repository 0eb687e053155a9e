"""Writes the records of SummaryWriter, each into its run, and hands all others to the Summary's own Writer."""

import functools
import operator
import os
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.types_pb2 import DT_DOUBLE, DT_FLOAT

from .._base.errors import SummaryError
from .._base.notices import Notices
from .._base.urls import is_url
from .._records import Batch, Key
from .._records.ported import Number, Point, Prebuilt, ScalarForm
from .canvas import EventCanvas
from .catalogue import Catalogue
from .writer import Writer

_PORTED = (Number, Point, Prebuilt)


class Runs:
    """Rank 0's whole log: the Summary's own run, and those that `add_scalars` and `add_hparams` put beside it."""

    def __init__(self, folder: str, open_run: Callable[[str], Writer], notices: Notices) -> None:
        self._own = open_run(folder)
        self._folder = folder if is_url(folder) else os.path.abspath(folder)  # The program may change its folder.
        self._open_run, self._notices = open_run, notices
        self._others: dict[str, Writer] = {}
        self._canvas = EventCanvas(notices)
        # One for each call, so that a tag which two calls use is not renamed.
        self._catalogues: dict[str, Catalogue] = defaultdict(functools.partial(Catalogue, notices))
        self._ported_points = 0
        self._event = Event()  # For each Number in turn.
        self._value = self._event.summary.value.add()

    @property
    def points(self) -> int:
        return self._own.points + self._ported_points

    @property
    def has_backlog(self) -> bool:
        return any(writer.has_backlog for writer in (self._own, *self._others.values()))

    def add(self, batch: Batch, asked: Collection[str] = ()) -> dict[str, float]:
        """Returns the last value of each scalar tag that is `asked` for and has a point in the batch."""
        if ported := [key for key, record in batch.items() if type(record) in _PORTED]:
            for key in sorted(ported, key=operator.itemgetter(2)):
                self._add_ported(batch[key])
                self._ported_points += 1
            batch = {key: record for key, record in batch.items() if key.tag and type(record) not in _PORTED}
        return self._own.add(batch, asked)

    def commit(self) -> None:
        self._on_each(Writer.commit)

    def close(self) -> None:
        self._on_each(Writer.close)

    def _on_each(self, action: Callable[[Writer], None]) -> None:
        """A run that fails does not hold up the others."""
        failures = []
        for writer in (self._own, *self._others.values()):
            try:
                action(writer)
            except SummaryError as error:
                failures.append(error)
        if failures:
            raise failures[0]

    def _add_ported(self, record: Any) -> None:
        if (writer := self._writer_of(record.run) if record.run else self._own) is None:
            return
        if isinstance(record, Number):
            event, value = self._event, self._value
            event.wall_time, event.step = record.wall_time, record.step
            value.tag, value.simple_value = record.tag, record.value
            writer.append(event.SerializeToString())
        elif isinstance(record, Prebuilt):
            self._add_prebuilt(record, writer)
        elif drawn := self._draw(record):
            writer.append(drawn)

    def _add_prebuilt(self, record: Prebuilt, writer: Writer) -> None:
        for event in record.events:
            writer.append(event)
        if record.ends_run and record.run:  # Or a long sweep would run out of file descriptors.
            writer.commit()
            if not writer.has_backlog:
                self._others.pop(record.run).close()

    def _draw(self, point: Point) -> bytes:
        key, series = Key(point.call, point.tag, point.step), self._catalogues[point.call][point.call, point.tag]
        if point.form is None:
            return self._canvas.draw(key, point.part, series)
        values = self._canvas.watch_for([point.tag])
        event = self._canvas.draw(key, point.part, series)
        return event and _in_form(event, values[point.tag], point.form)

    def _writer_of(self, run: str) -> Writer | None:
        if run not in self._others:
            # In a URL, two colons would chain another file system.
            folder = os.path.join(self._folder, run.replace("::", "%3A%3A") if is_url(self._folder) else run)
            try:
                self._others[run] = self._open_run(folder)
            except (OSError, ValueError) as error:
                self._notices.warn_once(
                    ("run", run), f"points are left out: cannot create a log in {folder!r}: {error}"
                )
        return self._others.get(run)


def _in_form(serialised: bytes, number: float, form: ScalarForm) -> bytes:
    event = Event.FromString(serialised)
    value, (display_name, description, bits) = event.summary.value[0], form
    value.metadata.display_name, value.metadata.summary_description = display_name, description
    if bits:
        value.metadata.plugin_data.plugin_name = "scalars"
        value.tensor.dtype = DT_DOUBLE if bits == 64 else DT_FLOAT
        (value.tensor.double_val if bits == 64 else value.tensor.float_val).append(number)
    formed: bytes = event.SerializeToString()
    return formed
