"""Tools for background work: a way to wake a thread, and a thread that runs jobs."""

import contextlib
import queue
import threading
from collections.abc import Callable

from . import subnormals


class Wakeup:
    """A signal from one thread to another, which is kept until a `wait` takes it. A signal handler may set it.

    It is a bare lock. A signal handler can leave an Event locked, and before Python 3.13 a SimpleQueue's get() may
    sleep for ever if its timeout runs out at the wrong moment.
    """

    def __init__(self) -> None:
        self._unset = threading.Lock()
        self._unset.acquire()

    def set(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._unset.release()

    def wait(self, seconds: float | None = None) -> None:
        self._unset.acquire(timeout=-1 if seconds is None else seconds)


def await_end(thread: threading.Thread, seconds: float) -> None:
    """Wait for a thread that was told to end, since a test suite may count threads right after `close()`."""
    if thread.is_alive() and thread is not threading.current_thread():
        thread.join(seconds)


class Worker:
    """A thread for jobs that may stall. It runs them in order and calls `wake` after each. A job must not raise."""

    def __init__(self, name: str, wake: Callable[[], None]) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._wake = wake
        # A daemon, unlike an executor's threads: a stalled call must not keep the process from ending.
        self._thread = threading.Thread(target=self._work, name=f"lbsummary {name}", daemon=True)

    def run(self, job: Callable[[], None]) -> None:
        try:
            if self._thread.ident is None:
                self._thread.start()
        except RuntimeError:  # A limit on processes, or the interpreter is shutting down.
            job()
            self._wake()
        else:
            self._jobs.put(job)

    def stop(self) -> None:
        self._jobs.put(None)
        await_end(self._thread, 0.5)

    @subnormals.keeping
    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()
            del job  # Or its records would be held until the next one.
            self._wake()
