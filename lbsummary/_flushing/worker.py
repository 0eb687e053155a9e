"""A thread for calls that may stall, so that the exchange can go on and say why."""

import queue
import threading
from collections.abc import Callable

from .._base import subnormals


class Worker:
    """Runs jobs in order, and calls `wake` after each. A job must catch its own errors."""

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

    @subnormals.keeping
    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()
            del job  # Or its records would be held until the next one.
            self._wake()
