"""A SummaryWriter without its `add_*` calls: the constructor, the defaults for step and time, flushing and closing."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType, TracebackType
from typing import Any, TypeVar

from .._base.notices import warn_now
from .._base.urls import public_location
from .._session import Recorder, arguments
from .._summary import Summary
from .._transport import SELF_BY_DEFAULT, is_said_self
from . import inputs
from .handle import Settings, SummaryHandle, When, keep_secret

_Self = TypeVar("_Self", bound="WriterBase")


class WriterBase:
    """The base of SummaryWriter, which documents the arguments."""

    default_bins = inputs.DEFAULT_BINS
    _default_step = 0
    _default_time: float | None = None
    _all_writers: dict[str, Any] | None = None  # Made when asked for, as its cycle keeps a dropped writer alive.
    _was_closed = False

    def __init__(
        self,
        logdir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float | None = None,
        filename_suffix: str = "",
        write_to_disk: bool = True,
        log_dir: str | os.PathLike[str] | None = None,
        comet_config: Mapping[str, Any] | None = None,
        *,
        comm: Any = SELF_BY_DEFAULT,
        append: bool = True,
    ) -> None:
        if comet_config and not comet_config.get("disabled"):
            raise ValueError("comet_config is not supported: lbsummary writes only TensorBoard's files")
        if "/" in filename_suffix:
            raise ValueError(f"filename_suffix cannot hold a slash: {filename_suffix!r}")
        default = os.path.join("runs", f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}")
        location = arguments.folder_of(logdir or log_dir or default)
        self.logdir = self.log_dir = public_location(location)
        folder = self.logdir if ":/" in self.logdir else os.path.abspath(self.logdir)
        step = None if purge_step is None else inputs.step_of(purge_step)
        self.scalar_dict: dict[str, list[list[Any]]] = {}
        settings = Settings(
            folder=folder,
            purge_step=step,
            flush_secs=flush_secs,
            filename_suffix=filename_suffix,
            append=append,
            writes=write_to_disk,
            secret=keep_secret(location),
            said_self=is_said_self(comm),
        )
        self._handle = SummaryHandle(settings)
        self.purge_step, self.max_queue, self.filename_suffix = purge_step, max_queue, filename_suffix
        self.flush_secs = self._handle.settings.period if flush_secs is None else flush_secs
        self._open(comm)

    @property
    def summary(self) -> Summary:
        """The Summary behind this writer, for `reduce_*` and `watch`. After `close()` it is a new one."""
        summary: Summary = vars(self)["summary"] if "summary" in vars(self) else self._handle.summary()
        return summary

    @summary.setter
    def summary(self, own: Any) -> None:  # A subclass that was written for another writer may use the name.
        vars(self)["summary"] = own

    @property
    def file_writer(self) -> Any:
        """For scripts that build protos of their own. It is None from `close()` until the next call."""
        return None if self._was_closed and not self._handle.is_open else WriterBase._get_file_writer(self)

    @file_writer.setter
    def file_writer(self, writer: Any) -> None:
        self._was_closed = writer is None
        if writer is not None:
            self.all_writers[self.logdir] = writer
            if not isinstance(writer, FileWriter):
                warn_now(
                    "the add_* calls write into the writer's own file, and not through the file_writer that is set"
                )

    @property
    def all_writers(self) -> dict[str, Any]:
        """The `file_writer`, which serves all runs, and any that you add. `flush()` and `close()` reach them all."""
        if self._all_writers is None:
            self._all_writers = {self.logdir: FileWriter(self)}
        return self._all_writers

    @all_writers.setter
    def all_writers(self, writers: dict[str, Any] | None) -> None:
        self._all_writers = writers

    def get_logdir(self) -> str:
        """The run's folder. With several ranks, it is rank 0's on all. A URL's secrets are left out."""
        return self.logdir

    @contextlib.contextmanager
    def use_metadata(self: _Self, *, global_step: Any = None, walltime: float | None = None) -> Iterator[_Self]:
        """The step and time for the calls in this block that give none."""
        outer = self._default_step, self._default_time
        if global_step is not None:
            self._default_step = inputs.step_of(global_step)
        if walltime is not None:
            self._default_time = float(walltime)
        try:
            yield self
        finally:
            self._default_step, self._default_time = outer

    def flush(self) -> None:
        """In one process, all is written when this returns. With several ranks it only raises what has gone wrong."""
        self._handle.flush()
        for writer in self._added_writers():
            writer.flush()

    def close(self) -> None:
        """Write all that is left. A later call begins a new file, in which only rank 0's values are written."""
        self._close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(
        self, _type: type[BaseException] | None, error: BaseException | None, _traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self._close(error)

    def _close(self, error: BaseException | None = None) -> None:
        added = self._added_writers()
        self._all_writers, self._was_closed = None, True
        try:
            self._handle.close(error)
        finally:
            for writer in added:
                writer.flush()
                writer.close()

    def _added_writers(self) -> list[Any]:
        writers = (self._all_writers or {}).values()
        return [one for one in writers if not (isinstance(one, FileWriter) and one._writer is self)]

    def _open(self, comm: Any) -> None:
        self._handle.open(comm)
        if self._handle.rank > 0:
            self.logdir = self.log_dir = self._handle.settings.folder

    def _get_file_writer(self) -> Any:
        """Private in the other writers too, but Lightning and many scripts call it."""
        return self.all_writers.setdefault(self.logdir, FileWriter(self))

    def _when(self, step: Any, walltime: Any) -> When:
        if type(step) is not int or not 0 <= step < 2**63:
            step = self._default_step if step is None else inputs.step_of(step)
        if walltime is None:
            walltime = self._default_time
        return (step, time.time()) if walltime is None else (step, float(walltime))

    def _is_rank_0(self) -> bool:
        recorder = self._handle.recorder()
        return recorder is not None and recorder.rank == 0

    def _record(self, recorder: Recorder, call: Callable[..., None], tag: Any, *others: Any) -> None:
        """Run one of the calls in `points`."""
        try:
            recorder.call(call, tag, self._handle, *others)
        except TypeError as error:
            raise inputs.UnsupportedType(*error.args) from None

    def _check_local(self, tag: Any, *values: Any) -> None:
        """For a call that writes rank 0's values: every rank refuses an array of which it holds only a part."""
        if (recorder := self._handle.recorder()) is not None:
            recorder.call(_check_local, tag, values)

    def _add_built(self, build: Callable[[ModuleType], Any], step: Any = None, walltime: Any = None) -> None:
        """On rank 0, `build` is given the module `protos`, and returns a summary or a list of events."""
        if not self._is_rank_0():
            return
        from . import protos

        when, built = self._when(step, walltime), build(protos)
        events = built if isinstance(built, list) else [protos.event_of(built)]
        self._handle.add_events(events, when)


def _check_local(recorder: Recorder, _tag: Any, values: tuple[Any, ...]) -> None:
    recorder.span.check_local(values)


class FileWriter:
    """The part that scripts use of the other writers' `file_writer`. It takes the protos of both."""

    def __init__(self, writer: WriterBase) -> None:
        self._writer = writer

    @property
    def event_writer(self) -> FileWriter:
        """The layer below has the same calls."""
        return self

    def get_logdir(self) -> str:
        return self._writer.logdir

    def flush(self) -> None:
        self._writer._handle.flush()

    def close(self) -> None:
        self._writer._handle.close()

    def add_summary(self, summary: Any, global_step: Any = None, walltime: float | None = None) -> None:
        self._writer._add_built(lambda _protos: summary, global_step, walltime)

    def add_event(self, event: Any, step: Any = None, walltime: float | None = None) -> None:
        self._writer._add_built(lambda protos: [protos.copy_of(event)], event.step if step is None else step, walltime)
