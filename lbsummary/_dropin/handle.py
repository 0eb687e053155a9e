"""The Summary behind a SummaryWriter. Unlike a Summary, a writer may be used after `close()`, and in a forked child."""

import dataclasses
import itertools
import os
from typing import Any

from .._base.urls import is_url
from .._kernels import Soon
from .._records import Key, Record
from .._records.base import Position, Series
from .._records.dropin import Events
from .._session import Recorder
from .._session.arguments import SuffixedFolder
from .._summary import DummySummary, Summary, recorder_of

_FOLDER_SECS = 5.0
_BUCKET_SECS = 120.0  # Each write is an upload or a new file.
_LEAST_SECS = 0.1
_UNAWAITED_BYTES = 2**27
_EVENTS = "events"


When = tuple[int, float]  # A step and a wall time.


@dataclasses.dataclass
class Settings:
    """All that it takes to open the Summary again."""

    folder: str  # A URL or an absolute path, as the program may change its working folder.
    purge_step: int | None
    flush_secs: float | None
    filename_suffix: str
    append: bool
    writes: bool

    @property
    def period(self) -> float:
        if self.flush_secs is not None:
            return max(self.flush_secs, _LEAST_SECS)
        return _BUCKET_SECS if is_url(self.folder) or not self.append else _FOLDER_SECS


class SummaryHandle:
    """Opens and reopens the Summary, and gives each record its key."""

    def __init__(self, settings: Settings, rank: int = 0, is_single: bool = True) -> None:
        self.settings, self.rank = settings, rank
        self.is_single = is_single  # Whether the job is one process, and not only this Summary.
        self._summary: Summary = DummySummary(settings.folder, "self")
        self._closed = True
        self._process = os.getpid()
        self._at_once = False  # Nothing will close this Summary, so each call writes its own record.
        self._serials = itertools.count(1)
        self._latest: dict[Series, Position] = {}
        self._unawaited = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy begins a file of its own when it is first used."""
        return SummaryHandle, (self.settings, self.rank, self.is_single)

    def open(self, comm: Any) -> None:
        """Every rank of `comm` calls this."""
        self._start(comm, at_once=False)
        self.rank, self.is_single = self._summary.rank, self._summary.world_size == 1

    def summary(self) -> Summary:
        self.recorder()
        return self._summary

    def recorder(self) -> Recorder | None:
        """None if this process logs nothing."""
        recorder = recorder_of(self._summary)
        if recorder is None or recorder.closed:
            self._reopen(ended=recorder is not None)
            return recorder_of(self._summary)
        return recorder

    def add(
        self, recorder: Recorder, call: str, tag: str, step: int, record: Soon[Record], size: int, run: str = ""
    ) -> None:
        """A record of about `size` bytes. If ranks log a step several times, their n-th calls are one point."""
        if recorder.size == 1 or call == _EVENTS:
            recorder.add(Key(call, tag, step, None, run, 0, 0, next(self._serials)), record)
            self._unawaited += size
            if self._unawaited > _UNAWAITED_BYTES or self._at_once:  # A script that outruns the disk must wait for it.
                self.flush()
            return
        lap, last, repeat = self._latest.get((call, tag, run), (0, step, -1))
        key = Key(call, tag, step, None, run, lap + (step < last), repeat + 1 if step == last else 0)
        self._latest[key.series] = key.position
        recorder.add(key, record)

    def add_events(self, recorder: Recorder, events: list[Any], when: When, run: str = "") -> None:
        """Protos that are written as they are."""
        for event in events:
            event.step, event.wall_time = when
        record = Events(when[1], tuple(event.SerializeToString() for event in events))
        self.add(recorder, _EVENTS, "", when[0], record, record.footprint(), run)

    def flush(self) -> None:
        self._unawaited = 0
        if (recorder := recorder_of(self._summary)) is not None and not recorder.closed:
            self._summary.flush()

    def close(self, error: BaseException | None = None) -> None:
        self._closed = True
        self._summary.__exit__(None if error is None else type(error), error, None)

    def _start(self, comm: Any, at_once: bool) -> None:
        self.close()
        settings = self.settings
        if settings.writes:
            self._summary = Summary(
                SuffixedFolder(settings.folder, settings.filename_suffix),
                comm,
                resume_step=settings.purge_step,
                flush_secs=None if at_once else settings.period,
                append=settings.append,
            )
        self._closed, self._at_once, self._process, self._latest = False, at_once, os.getpid(), {}
        self.settings = dataclasses.replace(settings, folder=self._summary.logdir or "", purge_step=None)

    def _reopen(self, ended: bool) -> None:
        """Never with other ranks, which may not come. `ended` says that the Summary is closed."""
        forked = self._process != os.getpid()
        if self.rank > 0:
            self._summary._silence()
        elif self._closed or ended or forked:
            # A pool ends its workers by a signal, and the exit handler that has closed a Summary does not run again.
            self._start("self", at_once=self._at_once or forked or not self._closed)
