"""Lets one thread wake another."""

import contextlib
import threading


class Bell:
    """A ring is kept until it is heard. Ringing is safe on any thread, and in a signal handler.

    It is a bare lock. A signal handler can leave an Event locked, and before Python 3.13 a SimpleQueue's get() may
    sleep for ever if its timeout runs out at the wrong moment.
    """

    def __init__(self) -> None:
        self._silent = threading.Lock()
        self._silent.acquire()

    def ring(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._silent.release()

    def wait(self, seconds: float | None = None) -> None:
        self._silent.acquire(timeout=-1 if seconds is None else seconds)
