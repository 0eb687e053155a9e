"""The Summary behind a SummaryWriter. Unlike a Summary, a writer may be used after `close()`, and in a forked child."""

import dataclasses
import functools
import itertools
import os
from typing import Any

from .._base.urls import is_url
from .._kernels import Soon
from .._records import Key, Record
from .._records.ported import AS_CALLED, Prebuilt, position
from .._session import Recorder
from .._session.arguments import SuffixedFolder
from .._summary import DummySummary, Summary, recorder_of

_FOLDER_SECS = 5.0
_BUCKET_SECS = 120.0  # Each write is an upload or a new file.
_LEAST_SECS = 0.1
_UNAWAITED_BYTES = 2**27
_new_key = functools.partial(tuple.__new__, Key)  # Key() itself is written in Python, and takes twice as long.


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


class Outlet:
    """Opens and reopens the Summary, and gives each record its key."""

    def __init__(self, settings: Settings, rank: int = 0, is_single: bool = True) -> None:
        self.settings, self.rank = settings, rank
        self.is_single = is_single  # Whether the job is one process, and not only this Summary.
        self._summary: Summary = DummySummary(settings.folder, "self")
        self._closed = True
        self._process = os.getpid()
        self._at_once = False  # Nothing will close this Summary, so each call writes its own record.
        self._serials = itertools.count()
        self._latest: dict[tuple[str, str], tuple[int, int, int]] = {}  # The parts of each series' position.
        self._unawaited = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy begins a file of its own when it is first used."""
        return Outlet, (self.settings, self.rank, self.is_single)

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

    def add_alone(self, recorder: Recorder, record: Soon[Record | None], size: int) -> None:
        """A record of about `size` bytes that is written as it is, in the order of the calls."""
        recorder.add(_new_key((AS_CALLED, "", next(self._serials), None)), record)
        self._unawaited += size
        if self._unawaited > _UNAWAITED_BYTES or self._at_once:  # A script that outruns the disk must wait for it.
            self.flush()

    def add_shared(self, recorder: Recorder, series: tuple[str, str], step: int, record: Soon[Record | None]) -> None:
        """This rank's part of a point. If ranks log a step several times, their n-th calls are one point."""
        lap, last_step, repeat = self._latest.get(series, (0, step, -1))
        place = self._latest[series] = lap + (step < last_step), step, repeat + 1 if step == last_step else 0
        recorder.add(Key(*series, position(*place)), record)

    def add_events(self, recorder: Recorder, events: list[Any], when: When, run: str = "", last: bool = False) -> None:
        """Protos that are written as they are. `last` says that their run will get no more."""
        for event in events:
            event.step, event.wall_time = when
        record = Prebuilt(when[1], run, tuple(event.SerializeToString() for event in events), last)
        self.add_alone(recorder, record, record.footprint())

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
