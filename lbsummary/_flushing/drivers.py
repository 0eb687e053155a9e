"""The two ways to run an engine: on a thread of its own, or on the thread that waits for it."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Protocol

from .._base.notices import Notices
from .._base.threads import await_end
from .._exchange import State
from .engine import Engine
from .pending import Request

_IDLE_NAP = 0.05  # Also how late a deadline may be noticed.
_RESTING_NAP = 0.25
_SLOW_CLOCK_NAP = 0.15  # Even an empty turn costs over 0.1 ms, as the caches are cold.
_UNHURRIED_NAP = 0.01  # Each poll takes the GIL from the training loop, so it is rare unless somebody waits.
_HURRIED_NAP = 0.001
_SPIN = 0.0003
_LONG_WAIT = 0.064  # After which quick polls gain little, and take the cores from the ranks that are awaited.
_SHOW_EVERY = 0.2
_SIGNALS = [int(number) for number in signal.Signals]


class Driver(Protocol):
    """A way to run an engine."""

    no_background: str  # Why nothing happens between the user's calls, if that is so.

    def make_room(self) -> None:
        """Have the pending entries merged, without communicating."""

    def wait_for(self, request: Request, give_up: Callable[[], bool] = ...) -> None:
        """Return once the request is done or given up, showing warnings meanwhile. A signal handler may raise in it."""


def start_driver(engine: Engine, notices: Notices) -> Driver:
    """The background driver wherever it can run, as Python runs signal handlers on the main thread only."""
    if engine.transport.thread_problem:
        return BlockingDriver(engine, notices, engine.transport.thread_problem)
    try:
        return BackgroundDriver(engine, notices)
    except RuntimeError as error:
        return BlockingDriver(engine, notices, f"no thread can be started ({error}). Call a waiting flush() instead")


class BackgroundDriver:
    """The driver that turns the engine on a daemon thread, which sleeps between rounds."""

    no_background = ""

    def __init__(self, engine: Engine, notices: Notices) -> None:
        self._engine, self._notices = engine, notices
        self._awaited: Request | None = None
        self._thread = threading.Thread(target=self._run, name="lbsummary", daemon=True)
        self._thread.start()

    def make_room(self) -> None:
        self._engine.wake()

    def wait_for(self, request: Request, give_up: Callable[[], bool] = lambda: False) -> None:
        self._awaited = request
        self._engine.wake()
        while not (request.done or self._engine.ended or give_up()):
            request.wakeup.wait(_SHOW_EVERY)
            self._notices.show()
        if self._engine.ended:
            await_end(self._thread, 1.0)

    def _run(self) -> None:
        engine = self._engine
        engine.turn()
        while not engine.ended:
            awaited = self._awaited
            hurried = awaited is not None and not awaited.done
            seconds = _rest(engine) if engine.machine.is_at_rest else _nap(engine, hurried)
            _pause(engine, seconds)
            engine.turn()


class BlockingDriver:
    """The driver that turns the engine only while a thread of the user's waits. Signal handlers run between turns."""

    def __init__(self, engine: Engine, notices: Notices, no_background: str) -> None:
        self._engine, self._notices, self.no_background = engine, notices, no_background
        self._lock = threading.Lock()

    def make_room(self) -> None:
        with _handlers_held_back(), self._lock:
            self._engine.collect()

    def wait_for(self, request: Request, give_up: Callable[[], bool] = lambda: False) -> None:
        while True:
            with _handlers_held_back(), self._lock:
                self._engine.turn()
                if request.done or self._engine.ended or give_up():
                    return
                nap = _nap(self._engine, hurried=True)
            self._notices.show()
            _pause(self._engine, nap)


def _pause(engine: Engine, seconds: float | None) -> None:
    """Even the shortest sleep takes 50 to 200 µs, so a pause of 0 only lets others have the core."""
    if seconds == 0:
        os.sched_yield()
    engine.sleep(seconds)


def _rest(engine: Engine) -> float | None:
    """The pause of an engine that only its own program can give work. None lasts until it is woken.

    MPI moves a large message only while both sides poll, and a rank that leaves may send one to rank 0 any time.
    """
    transport = engine.transport
    if transport.wakes:
        return None
    if transport.busy():
        return _UNHURRIED_NAP
    return _RESTING_NAP if transport.rank == 0 else None


def _nap(engine: Engine, hurried: bool) -> float:
    """The pause before the next turn. Pauses grow with the wait, as ranks may share cores."""
    transport = engine.transport
    period = engine.machine.period
    if engine.machine.state is State.IDLE and period is not None and not transport.busy():
        return min(_SLOW_CLOCK_NAP, max(period / 4, _UNHURRIED_NAP))
    if transport.wakes or engine.machine.state in (State.IDLE, State.WRITING):
        return _IDLE_NAP
    waited = time.monotonic() - engine.active_at
    if hurried:
        return _hurried_nap(waited)
    if transport.busy():
        return min(_SPIN + waited / 4, _UNHURRIED_NAP)
    return min(_HURRIED_NAP + 2 * waited, _IDLE_NAP)


def _hurried_nap(waited: float) -> float:
    if waited < _SPIN:
        return 0
    if waited < _LONG_WAIT:
        return min(waited / 16, _HURRIED_NAP)
    return min(waited / 64, _IDLE_NAP)


@contextlib.contextmanager
def _handlers_held_back() -> Iterator[None]:
    """The user's signal handlers run after the block. A signal mask would not do: other threads take the signal."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: handler for number in _SIGNALS if callable(handler := signal.getsignal(number))}
    arrived: list[int] = []
    holding = True

    def hold(number: int, frame: FrameType | None) -> None:
        # A handler that raises while the others are put back leaves this one in place, so it passes signals on.
        if holding:
            arrived.append(number)
        else:
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        holding = False
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in arrived:
            handlers[number](number, None)
