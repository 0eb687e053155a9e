"""A SummaryWriter without its `add_*` calls: the constructor, the defaults for step and time, flushing and closing."""

from __future__ import annotations

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType, TracebackType
from typing import Any, TypeVar

from .._session import arguments
from .._summary import Summary
from . import inputs
from .handle import Settings, SummaryHandle, When

_Self = TypeVar("_Self", bound="WriterBase")


class WriterBase:
    """The base of SummaryWriter, which documents the arguments."""

    _default_step = 0
    _default_time: float | None = None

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
        comm: Any = "self",
        append: bool = True,
    ) -> None:
        if comet_config and not comet_config.get("disabled"):
            raise ValueError("comet_config is not supported: lbsummary writes only TensorBoard's files")
        if "/" in filename_suffix:
            raise ValueError(f"filename_suffix cannot hold a slash: {filename_suffix!r}")
        default = os.path.join("runs", f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}")
        self.logdir = self.log_dir = arguments.folder_of(logdir or log_dir or default)
        folder = self.logdir if ":/" in self.logdir else os.path.abspath(self.logdir)
        step = None if purge_step is None else inputs.step_of(purge_step)
        self.scalar_dict: dict[str, list[list[Any]]] = {}
        self._handle = SummaryHandle(Settings(folder, step, flush_secs, filename_suffix, append, write_to_disk))
        self._open(comm)

    @property
    def summary(self) -> Summary:
        """The Summary behind this writer, for `reduce_*` and `watch`. After `close()` it is a new one."""
        return self._handle.summary()

    @property
    def file_writer(self) -> FileWriter:
        """For scripts that build protos of their own."""
        return FileWriter(self)

    @property
    def all_writers(self) -> dict[str, FileWriter]:
        """For scripts that flush each of them. One flushes all runs."""
        return {self.logdir: self.file_writer}

    def get_logdir(self) -> str:
        """The run's folder. With several ranks, it is rank 0's on all."""
        return self.logdir

    @contextlib.contextmanager
    def use_metadata(self: _Self, *, global_step: Any = None, walltime: float | None = None) -> Iterator[_Self]:
        """The step and time for the calls in this block that give none."""
        outer = self._default_step, self._default_time
        self._default_step = outer[0] if global_step is None else inputs.step_of(global_step)
        self._default_time = outer[1] if walltime is None else float(walltime)
        try:
            yield self
        finally:
            self._default_step, self._default_time = outer

    def flush(self) -> None:
        """In one process, all is written when this returns. With several ranks it only raises what has gone wrong."""
        self._handle.flush()

    def close(self) -> None:
        """Write all that is left. A later call begins a new file, in which only rank 0's values are written."""
        self._handle.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(
        self, _type: type[BaseException] | None, error: BaseException | None, _traceback: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self._handle.close(error)

    def _open(self, comm: Any) -> None:
        self._handle.open(comm)
        if self._handle.rank > 0:
            self.logdir = self.log_dir = self._handle.settings.folder

    def _get_file_writer(self) -> FileWriter:
        """Private in the other writers too, but Lightning and many scripts call it."""
        return self.file_writer

    def _when(self, step: Any, walltime: Any) -> When:
        if type(step) is not int or not 0 <= step < 2**63:
            step = self._default_step if step is None else inputs.step_of(step)
        if walltime is None:
            walltime = self._default_time
        return step, time.time() if walltime is None else float(walltime)

    def _is_rank_0(self) -> bool:
        recorder = self._handle.recorder()
        return recorder is not None and recorder.rank == 0

    def _add_built(self, build: Callable[[ModuleType], Any], step: Any = None, walltime: Any = None) -> None:
        """On rank 0, `build` is given the module `protos`, and returns a summary or a list of events."""
        if not self._is_rank_0():
            return
        from . import protos

        when, built = self._when(step, walltime), build(protos)
        events = built if isinstance(built, list) else [protos.event_of(built)]
        self._handle.add_events(events, when)


class FileWriter:
    """The part that scripts use of the other writers' `file_writer`. It takes the protos of both."""

    def __init__(self, writer: WriterBase) -> None:
        self._writer = writer
        self.get_logdir, self.flush, self.close = writer.get_logdir, writer.flush, writer.close

    def add_summary(self, summary: Any, global_step: Any = None, walltime: float | None = None) -> None:
        self._writer._add_built(lambda _protos: summary, global_step, walltime)

    def add_event(self, event: Any, step: Any = None, walltime: float | None = None) -> None:
        self._writer._add_built(lambda protos: [protos.copy_of(event)], event.step if step is None else step, walltime)
