"""The collective life of a Summary: open, flush, close."""

import re
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .._base.errors import SummaryError
from .._base.notices import Notices
from .._exchange import Member, Role, Root
from .._records import Batch
from .._transport import Transport
from .arguments import folder_of
from .listeners import Listeners
from .pending import Pending

if TYPE_CHECKING:
    from .._events import Writer

_WRITING, _NO_WRITER, _FAILED = "writing", "no writer", "failed"
_LOCK_WAIT = 1.0  # For another thread's flush, when this one must leave at once.
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://|(s3a?|gc?s|hdfs|https?|az|abfss?):/")  # A Path keeps only one slash.


def import_writer() -> "type[Writer] | str":
    """The writer, or why there is none and what to do about it."""
    try:
        from .._events import Writer
    except Exception as error:  # A protobuf conflict raises TypeError, or an error of protobuf's own.
        cause = str(error).strip().partition("\n")[0]
        return (
            f"tensorboardX or what it needs cannot be imported ({type(error).__name__}: {cause}). "
            "Run `pip install --upgrade tensorboardX protobuf pillow google-crc32c`"
        )
    return Writer


class Session:
    """One rank's part in a job's log, from the constructor to close()."""

    def __init__(self, transport: Transport, timeout: float) -> None:
        self.pending, self.notices = Pending(), Notices()
        self.logdir = ""
        self.uses_mpi = transport.uses_mpi
        self.ended = False
        self.listeners = Listeners(self.notices)
        self._writer: Writer | None = None
        self._write_error: Exception | None = None
        self._lock = threading.RLock()
        self._in_round = self._close_wanted = False
        self._role: Role = (
            Member(transport, timeout, self.notices)
            if transport.rank
            else Root(transport, timeout, self.notices, self._write)
        )

    def open(self, logdir: Any, resume_step: int | None) -> bool:
        """Whether the job has a writer. Rank 0 decides for all."""
        try:
            with self.notices.delivered():
                self._role.join()
                note = None if self._role.rank else self._open_writer(logdir, resume_step)
                state, text = self._role.share(note, final=self._writer is None)
                if state == _FAILED:
                    raise SummaryError(text)
                self.logdir = text
        except BaseException as error:
            self.abandon(error)
            raise
        if state == _NO_WRITER:
            self.ended = True
            self._role.disconnect()
        return state == _WRITING

    def flush(self) -> None:
        with self._lock, self.notices.delivered():
            if self.ended:
                raise SummaryError("this Summary is closed")
            if self._in_round:  # A signal handler interrupted a flush. Its records go with the next one.
                return
            self._in_round = True
            try:
                self._role.flush(self._take())
            finally:
                self._in_round = False
            if self._close_wanted:
                self.close()
            self._raise_write_error()

    def close(self, longest_wait: float | None = None) -> None:
        with self._lock, self.notices.delivered():
            self._close_wanted = True
            if self.ended or self._in_round:  # As above: the interrupted call finishes first, and then closes.
                return
            self._role.timeout = min(self._role.timeout, longest_wait or self._role.timeout)
            self._in_round = True
            try:
                self._role.close(self._take(close=True))
            except BaseException as error:
                self.abandon(error)
                raise
            self._end()

    def abandon(self, error: BaseException) -> None:
        """Hand on what is pending, within seconds, and raise nothing that would mask `error`."""
        if not self._lock.acquire(timeout=_LOCK_WAIT):
            return
        try:
            with self.notices.delivered(may_raise=False):
                if not self.ended:
                    self._attempt(lambda: self._role.abandon(self._take(close=True), error))
                    self._attempt(self._end)
        finally:
            self._lock.release()

    def _attempt(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            self.notices.warn(f"the log may be incomplete: {error}")

    def _open_writer(self, logdir: Any, resume_step: int | None) -> tuple[str, str]:
        try:
            folder = folder_of(logdir)
            if _URL.match(folder):
                return _FAILED, f"logdir '{folder}' is a URL, and only local folders are supported"
            writer_type = import_writer()
            if isinstance(writer_type, str):
                self.notices.warn(f"nothing is logged: {writer_type}")
                return _NO_WRITER, folder
            self._writer = writer_type(folder, resume_step, self.notices)
        except (OSError, TypeError, ValueError) as error:
            return _FAILED, f"rank 0 cannot create a log in '{logdir}': {error}"
        return _WRITING, folder

    def _take(self, close: bool = False) -> Batch:
        def warn(error: Exception) -> None:
            self.notices.warn_once("fetch", f"a record could not be fetched from its device, and is left out: {error}")

        return self.pending.take(warn, close)

    def _write(self, batch: Batch) -> None:
        """An error is kept for later: the round must end first, and at close() the other ranks' rounds too."""
        if self._writer is None:
            return
        try:
            self._writer.write(self.listeners.hear(batch))
        except Exception as error:
            self._write_error = error

    def _raise_write_error(self) -> None:
        error, self._write_error = self._write_error, None
        if error is not None:
            raise error

    def _end(self) -> None:
        self.ended = True
        try:
            if self._writer is not None:
                self._writer.close()
        finally:
            self._role.disconnect()
        self._raise_write_error()
