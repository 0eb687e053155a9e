"""The handlers that look after open sessions when the process exits, finalises MPI or forks."""

import atexit
import functools
import os
import sys
import weakref
from collections.abc import Callable

from .._base.display import printable
from .session import NullSession, Session

# In the order of opening, which all ranks share. Each has the method that silences its Summary.
_open: dict[Session, weakref.WeakMethod[Callable[[], None]]] = {}


def watch_over(session: Session, silence: Callable[[], None]) -> None:
    _install_handlers()
    _install_process_handler(os.getpid())
    if session.uses_mpi:
        _install_mpi_handler()
    _open[session] = weakref.WeakMethod(silence)
    for other, reference in _open.copy().items():
        if other.ended and reference() is None:  # Its Summary was dropped, and it may have an error to report.
            _close(other, None)


def release(session: Session | NullSession) -> None:
    if isinstance(session, Session) and session.ended:
        _open.pop(session, None)


@functools.cache
def _install_handlers() -> None:
    # A storage driver closes its connections in a finalizer. The first finalizer registers the exit handler of all,
    # and later handlers run earlier, so this makes sure that the logs are closed before it.
    weakref.finalize(_close_all, lambda: None)
    atexit.register(_close_all)
    os.register_at_fork(after_in_child=_silence_all)


@functools.cache
def _install_process_handler(_process_id: int) -> None:
    """A process that multiprocessing forked skips atexit."""
    if "multiprocessing.util" in sys.modules and sys.modules["multiprocessing"].parent_process() is not None:
        sys.modules["multiprocessing.util"].Finalize(None, _close_all, exitpriority=0)


@functools.cache
def _install_mpi_handler() -> None:
    from .._transport.mpi import call_before_finalize

    call_before_finalize(functools.partial(_close_all, only_mpi=True))


def _close_all(only_mpi: bool = False) -> None:
    is_interactive = hasattr(sys, "ps1")  # At a prompt, an earlier exception has not ended the program.
    uncaught = None if is_interactive else getattr(sys, "last_value", None)
    sessions = [session for session in _open.copy() if session.uses_mpi or not only_mpi]
    for session in sessions:  # Rank 0 stays in each until the others leave it, and they may be flushing the next.
        session.begin_exit(uncaught)
    for session in sessions:
        _close(session, uncaught)


def _close(session: Session, uncaught: BaseException | None) -> None:
    _open.pop(session, None)
    try:
        if uncaught is None:
            session.close(at_exit=True)
        else:
            session.abandon(uncaught)
    except Exception as error:  # Nobody is left to catch it.
        print(printable(f"lbsummary: {type(error).__name__} while closing the log at exit: {error}"), file=sys.stderr)


def _silence_all() -> None:
    while _open:
        _, reference = _open.popitem()
        if (silence := reference()) is not None:
            silence()
