"""A SummaryWriter's hold on its Summary. Unlike a Summary, a writer still writes after `close()`, a fork or a copy."""

import copy
import dataclasses
import functools
import itertools
import os
import socket
import sys
import threading
import uuid
import weakref
from typing import Any

from .._base.display import printable
from .._base.errors import SummaryError
from .._base.notices import warn_now
from .._base.urls import is_url, public_location
from .._kernels import Soon
from .._records import Key, Record
from .._records.base import Position, Series
from .._records.dropin import Events
from .._session import Recorder
from .._session.arguments import SuffixedFolder, UsualSeconds
from .._session.opening import BUCKET_SECS
from .._summary import DummySummary, Summary, recorder_of
from .._transport import SELF_BY_DEFAULT, is_said_self

_LEAST_SECS = 0.1
_UNAWAITED_BYTES = 2**27  # A script that logs faster than it can be written waits after this much.
_EVENTS = "events"
_UNSEEN_BY_WANDB = (
    "wandb's sync_tensorboard does not see lbsummary's event files, so it uploads nothing of this log. Send those "
    "values with wandb.log(), or keep tensorboardX's or torch's writer for them"
)

When = tuple[int, float]  # A step and a wall time. A NamedTuple would slow each `add_scalar`.


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that it takes to open the Summary again."""

    folder: str  # A URL or an absolute path, as the program may change its working folder. It holds no secret.
    purge_step: int | None
    flush_secs: float | None
    filename_suffix: str
    append: bool
    writes: bool
    secret: str | None  # The key to the whole URL, if `folder` lacks a part of it. A pickle holds only this key.
    said_self: bool  # Whether the user passed comm="self".

    @property
    def location(self) -> str:
        """The folder, with the secrets that it takes to write there."""
        return with_secret(self.folder, self.secret)

    @property
    def period(self) -> float:
        if self.flush_secs is not None:
            return max(self.flush_secs, _LEAST_SECS)
        return UsualSeconds(BUCKET_SECS if is_url(self.folder) or not self.append else 1.0)


def keep_secret(location: str) -> str | None:
    """A key by which this process and its forks find a URL again. None if the location holds no secret."""
    if public_location(location) == location:
        return None
    key = uuid.uuid4().hex
    _whole_urls[key] = location
    return key


def with_secret(folder: str, secret: str | None) -> str:
    """The whole location, from its public part and the key that `keep_secret` gave."""
    if secret is None:
        return folder
    if secret not in _whole_urls:
        raise SummaryError(
            f"this writer comes from a pickle, which does not hold the credentials for '{printable(folder)}'. "
            "Construct a SummaryWriter in this process, or take the credentials out of the URL, and give them "
            "through the driver's variables or fsspec's configuration"
        )
    return _whole_urls[secret]


class SummaryHandle:
    """The Summary behind a writer, which is opened again when needed. Any thread may use it."""

    def __init__(self, settings: Settings, rank: int = 0, is_single: bool = True, at_once: bool = False) -> None:
        self.settings, self.rank = settings, rank
        self.is_single = is_single  # Whether the job is one process, and not only this Summary.
        self._at_once = at_once  # Nothing may ever close the Summary, so each call writes its own record.
        self._summary: Summary = DummySummary(settings.folder, "self")
        self._recorder: Recorder | None = None
        self.is_open = self._has_warned = self._warned_of_wandb = False
        self._lock = threading.RLock()  # Never held in a flush or a close, whose warnings a script may log.
        self._serials = itertools.count(1)
        self._latest: dict[Series, Position] = {}
        self._unawaited = 0
        _handles.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy begins a file of its own when it is first used."""
        return _copy, (self.settings, self.rank, self.is_single, None if self._at_once else _this_process())

    def open(self, comm: Any) -> None:
        """Every rank of `comm` calls this."""
        self.close()
        with self._lock:
            self._start(comm, self.settings.period)
            self.rank, self.is_single, self._at_once = self._summary.rank, self._summary.world_size == 1, False

    def summary(self) -> Summary:
        self.recorder()
        return self._summary

    def recorder(self) -> Recorder | None:
        """None if this process logs nothing."""
        recorder = self._recorder
        if recorder is not None and not recorder.closed:
            return recorder
        with self._lock:
            if not self.is_open or (self._recorder is not None and self._recorder.closed):
                self._reopen()
            return self._recorder

    def add(self, call: str, tag: str, step: int, record: Soon[Record], size: int, run: str = "") -> None:
        """Add a record of about `size` bytes. If ranks log a step several times, their n-th calls are one point."""
        with self._lock:
            if (recorder := self._recorder or self.recorder()) is None:
                return
            is_rank_0s_part = recorder.size == 1 and not self.is_single and call != _EVENTS
            if is_rank_0s_part:  # It must not go on in the chart of all ranks.
                tag = f"rank0/{tag}"
            if recorder.size == 1 or call == _EVENTS:
                key = tuple.__new__(Key, (call, tag, step, None, run, 0, 0, next(self._serials)))  # Key() is slower.
            else:
                key = self._next_key(call, tag, step, run)
            recorder.add(key, record)
        self._unawaited += size
        if recorder.size > 1:
            if self._unawaited > _UNAWAITED_BYTES / 8:  # Two such shares may be pending, and rank 0 gets all ranks'.
                self._unawaited = 0
                recorder.keep_pace()
            return
        if self._at_once or self._unawaited > _UNAWAITED_BYTES:
            self.flush()
        if is_rank_0s_part:
            self._warn_of_one_rank(f"'{tag}' is logged")

    def add_events(self, events: list[Any], when: When, run: str = "") -> None:
        """Add protos that are written as they are."""
        step, wall_time = when
        for event in events:
            event.step, event.wall_time = step, wall_time
        record = Events(wall_time, tuple(event.SerializeToString() for event in events))
        self.add(_EVENTS, "", step, record, record.footprint(), run)

    def flush(self) -> None:
        summary = self._summary
        if (recorder := recorder_of(summary)) is None:
            return
        if recorder.size == 1:  # With several ranks, a flush waits for nothing.
            self._unawaited = 0
        try:
            summary.flush()
        except SummaryError:
            if not recorder.closed:  # Or else all is written by whoever closes it.
                raise

    def close(self, error: BaseException | None = None) -> None:
        with self._lock:
            summary = self._summary
            self._recorder, self.is_open = None, False
        summary.__exit__(None if error is None else type(error), error, None)

    def after_fork(self) -> None:
        """A pool ends its workers by a signal, and another thread of the parent may have held the lock."""
        self._lock = threading.RLock()
        self._recorder, self.is_open = None, False
        self._at_once = True

    def _next_key(self, call: str, tag: str, step: int, run: str) -> Key:
        """The key under which this call meets those of the other ranks."""
        key = Key(call, tag, step, run=run)
        if key.series in self._latest:
            lap, last_step, repeat = self._latest[key.series]
            if step < last_step:
                lap += 1
            key = Key(call, tag, step, run=run, lap=lap, repeat=repeat + 1 if step == last_step else 0)
        self._latest[key.series] = key.position
        return key

    def _start(self, comm: Any, flush_secs: float | None) -> None:
        settings = self.settings
        if is_said_self(comm) and not settings.said_self:  # It is we who go on alone, as after close().
            comm = SELF_BY_DEFAULT
        if settings.writes:
            folder = SuffixedFolder(settings.location, settings.filename_suffix)
            self._summary = Summary(
                folder, comm, resume_step=settings.purge_step, flush_secs=flush_secs, append=settings.append
            )
        self._recorder, self.is_open, self._latest = recorder_of(self._summary), True, {}
        self.settings = dataclasses.replace(settings, folder=self._summary.logdir or "", purge_step=None)
        is_synced = getattr(sys.modules.get("wandb"), "patched", {}).get("tensorboard")
        if is_synced and settings.writes and self._summary.rank == 0 and not self._warned_of_wandb:
            self._warned_of_wandb = True
            warn_now(_UNSEEN_BY_WANDB)

    def _reopen(self) -> None:
        """Never with other ranks, which may not come."""
        if self.rank == 0:
            # The exit handler may have run already, and since Python 3.12 no thread can be started for the clock.
            is_exiting = not threading.main_thread().is_alive()
            self._at_once = self._at_once or is_exiting
            self._start("self", None if is_exiting else self.settings.period)
            return
        if self._summary.enabled:
            self._summary, self._recorder = copy.copy(self._summary), None  # The copy is a dummy.
        if not self.is_single:
            self._warn_of_one_rank(f"rank {self.rank} uses its writer")

    def _warn_of_one_rank(self, what: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn_now(
                f"{what} after close(), in a copy or in a child process, where ranks do not meet: from here on, only "
                "rank 0's values are written, with scalars and histograms under rank0/"
            )


def _this_process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


def _copy(settings: Settings, rank: int, is_single: bool, origin: tuple[str, int] | None) -> SummaryHandle:
    if origin == _this_process():
        return SummaryHandle(settings, rank, is_single)
    return _in_a_worker(settings, rank, is_single)


@functools.lru_cache(8)
def _in_a_worker(settings: Settings, rank: int, is_single: bool) -> SummaryHandle:
    """A pool sends a copy with each task. They share a file."""
    return SummaryHandle(settings, rank, is_single, at_once=True)


def _after_fork() -> None:
    for handle in _handles:
        handle.after_fork()


_whole_urls: dict[str, str] = {}
_handles: weakref.WeakSet[SummaryHandle] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
