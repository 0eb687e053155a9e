"""The collective life of a Summary: open, flush, close."""

import sys
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from .._base import dynamo
from .._base.display import printable
from .._base.errors import NonFiniteError, RankError, SummaryError
from .._base.notices import Notices
from .._base.urls import without_secrets
from .._exchange import State, limits
from .._flushing import Action, Engine, Request, start_driver
from .._records.bookkeeping import ASKED, MODES, Names
from .._transport import Transport
from .opening import BY_CALL, BY_CLOCK, FAILED, WRITING, open_log
from .span import Span

_LONGEST_WAIT_AT_EXIT = 15.0
_LONGEST_STALL_AT_EXIT = 60.0
_LONGEST_SILENCE_IN_A_HANDLER = 60.0


class Session:
    """One rank's part in a job's log. It only makes requests and waits for them, so it may be interrupted anywhere."""

    def __init__(self, transport: Transport, timeout: float, flush_secs: float | None) -> None:
        self.notices = Notices(postponed=True)
        self.logdir, self.span = "", Span()
        self.resume_step: int | None = None
        self.flushes_together = flush_secs is None or transport.size == 1  # Whether all ranks call each flush().
        self.uses_mpi = transport.uses_mpi
        self._transport, self._automatic, self._timeout = transport, flush_secs is not None, timeout
        self._unawaited: Request | None = None  # The latest flush that nobody waited for.
        self._paced_bytes = 0
        self._engine = Engine(transport, timeout, flush_secs, self.notices)
        self._driver = start_driver(self._engine, self.notices)
        self.pending, self.plugins = self._engine.pending, self._engine.plugins
        self.pending.make_room = self._driver.make_room

    @property
    def ended(self) -> bool:
        return self.pending.closed and self._engine.ended

    def open(self, logdir: Any, resume_step: int | None, append: bool) -> bool:
        """Whether the job has a writer. Rank 0 decides for all."""
        mode = BY_CALL if not self._automatic else self._driver.no_background or BY_CLOCK
        try:
            with self.notices.delivered():
                self._await(Request(Action.FLUSH, {MODES: Names(frozenset([mode]))}))
                if self._transport.rank == 0:
                    publisher = self._engine.publisher
                    publisher.opening = {"opening": open_log(publisher, logdir, resume_step, append, self.notices)}
                state, text = self._await(Request(Action.FLUSH)).reply["opening"]
                if state != WRITING:
                    self.close()
                if state == FAILED:
                    raise SummaryError(text)
        except BaseException as error:
            self.abandon(error)
            raise
        self.logdir, self.resume_step = text, resume_step
        # With automatic flushing there may be no later call that could show a warning.
        self.notices.postponed = self.pending.remind = not self._automatic
        return bool(state == WRITING)

    @dynamo.untraced
    def flush(self, wait: bool, read: Sequence[str]) -> dict[str, float]:
        """The values of those tags in `read` that have a point in this flush."""
        if self.pending.closed:
            raise SummaryError("this Summary is closed")
        if not wait and self._driver.no_background:
            raise SummaryError(f"flush(wait=False) is not possible: {self._driver.no_background}")
        for plugin in self.plugins:
            plugin.before_flush(closing=False)
        request = Request(Action.FLUSH, {ASKED: Names(frozenset(read))} if read else {})
        with self.notices.delivered():
            if self._automatic and self._transport.size > 1:
                self.raise_errors()
            elif wait:
                self._await(request)
            else:
                self.pending.request(request)
                self._unawaited = request
                self._engine.wake()
                self.raise_errors()
        values: dict[str, float] = request.reply.get("values", {})
        return values

    def hurry(self) -> None:
        """With automatic flushing, have the next round soon."""
        if self._automatic and not self._engine.ended:
            self.pending.request(Request(Action.HURRY))
            self._engine.wake()

    def await_news(self, has_come: Callable[[], bool]) -> None:
        """Wait for a plug-in's news, for as long as the clock or the flushes made so far can bring it."""
        deadline = time.monotonic() + self._timeout
        if (request := Request(Action.FLUSH) if self._automatic else self._unawaited) is not None:
            self._driver.wait_for(request, lambda: has_come() or time.monotonic() > deadline)

    def keep_pace(self) -> None:
        """With automatic flushing, wait until what was pending at the previous call of this has reached rank 0."""
        earlier, self._paced_bytes = self._paced_bytes, self.pending.added
        self.hurry()
        self.await_news(lambda: self.pending.released >= earlier)

    def raise_alarms(self, in_step: bool = False) -> None:
        for plugin in self.plugins:
            if (alarm := plugin.alarm(in_step)) is not None:
                raise alarm

    def raise_errors(self, in_step: bool = False) -> None:
        """Raise what has gone wrong in the background."""
        self.raise_alarms(in_step)
        error = self._engine.take_error()
        if error is None and self._engine.ended:
            self.pending.entries.clear()
            error = None if self.pending.closed else self._engine.last_error
        if error is not None:
            raise error.with_traceback(None)

    def close(self, at_exit: bool = False) -> None:
        handled = sys.exc_info()[1]
        with self.notices.delivered():
            try:
                if isinstance(handled, Exception) and self._transport.size > 1 and not at_exit:
                    self._close_while_handling(handled)
                else:
                    self._leave(self._closing(at_exit))
            except BaseException as error:
                if not is_orderly(error):  # After sys.exit(0), the close goes on, and is awaited again at exit.
                    self.abandon(error)
                raise
            self.raise_errors(in_step=True)

    def abandon(self, error: BaseException) -> None:
        """Hand on what is pending, within seconds, and raise nothing that would mask `error`."""
        with self.notices.delivered(may_raise=False):
            self._leave(self._abandoning(error))
            while (other := self._engine.take_error()) is not None:
                if not isinstance(other, RankError):
                    self.notices.warn(f"the log may be incomplete: {other}")
            for words in filter(None, (plugin.last_words() for plugin in self.plugins)):
                self.notices.warn(words)

    def begin_exit(self, error: BaseException | None) -> None:
        """Begin what `close` at exit or `abandon` will wait for."""
        self._leave(self._closing(at_exit=True) if error is None else self._abandoning(error), give_up=lambda: True)

    def close_when_dropped(self, recorder: object) -> None:
        """A single process's clock stops once nothing can record. Ranks must leave in their program's order."""
        if self._automatic and self._transport.size == 1:
            weakref.finalize(recorder, self._close_in_background).atexit = False

    def _close_in_background(self) -> None:
        """The garbage collector may run this on any thread, also on ours, so it must not wait."""
        if not self.pending.closed:
            self.pending.closed = True
            self.pending.request(Request(Action.CLOSE))
            self._engine.wake()

    def _closing(self, at_exit: bool) -> Request:
        if not at_exit:
            return Request(Action.CLOSE)
        # A rank that stayed for its earlier flushes would blame a slower one after this short timeout.
        return Request(Action.CLOSE, timeout=_LONGEST_WAIT_AT_EXIT, patient=False, stall_limit=_LONGEST_STALL_AT_EXIT)

    def _abandoning(self, error: BaseException) -> Request:
        passed_on = isinstance(error, RankError) and self._engine.has_blamed(error)
        passed_on |= isinstance(error, NonFiniteError)  # The other ranks have the same verdict.
        blame = {} if passed_on else {self._transport.rank: f"left by an exception ({_describe(error)})"}
        return Request(Action.ABANDON, blame=blame, stall_limit=limits.PATIENCE)

    def _close_while_handling(self, error: Exception) -> None:
        """As in `finally: close()`. The other ranks may close too, or may wait for this one in a collective."""
        engine = self._engine
        progress, since = engine.progress, time.monotonic()

        def is_silent() -> bool:
            nonlocal progress, since
            if engine.progress != progress:
                progress, since = engine.progress, time.monotonic()
            is_own_wait = engine.machine.state in (State.FETCHING, State.WRITING)
            return time.monotonic() > since + _LONGEST_SILENCE_IN_A_HANDLER and not is_own_wait

        self._leave(Request(Action.CLOSE), is_silent)
        if not engine.ended:
            self.abandon(error)

    def _leave(self, request: Request, give_up: Callable[[], bool] = lambda: False) -> None:
        for plugin in () if self.pending.closed else self.plugins:
            plugin.before_flush(closing=True)
        self.pending.closed = True
        if not self._engine.ended:
            self.pending.request(request)
            self._driver.wait_for(request, give_up)

    def _await(self, request: Request) -> Request:
        request.awaited = True
        self.pending.request(request)
        self._driver.wait_for(request)
        self.raise_errors(in_step=True)
        return request


class NullSession:
    """The dummy's session. It has nothing to write, and nobody to wait for."""

    def flush(self, _wait: bool, _read: Sequence[str]) -> dict[str, float]:
        return {}

    def close(self) -> None:
        pass

    def abandon(self, _error: BaseException) -> None:
        pass


def is_orderly(error: BaseException) -> bool:
    """Whether leaving by this exception is a way of closing, and no failure."""
    return isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code)


def _describe(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {printable(without_secrets(str(error))[:200])}".removesuffix(": ")
    except Exception:
        return type(error).__name__
