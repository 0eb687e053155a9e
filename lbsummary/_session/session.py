"""The collective life of a Summary: open, flush, close."""

import sys
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from .._base import dynamo
from .._base.errors import NonFiniteError, RankError, SummaryError
from .._base.notices import Notices
from .._base.places import describe
from .._exchange import State, limits
from .._flushing import Action, Clock, Engine, Failure, Request, start_driver
from .._flushing.held_points import LONGEST_QUIET
from .._overview import Overview
from .._overview.story import Story
from .._records.bookkeeping import ASKED, MODES, Names
from .._transport import Transport
from .arguments import SuffixedFolder, UsualSeconds
from .opening import DOES_NOT_WAIT, FAILED, WAITS, WRITING, open_log
from .span import Span

_PERIOD, _LONGEST_PERIOD = 1.0, 5.0  # Of the rounds. However seldom points are written, a hang must be noticed.
_WRITERS_PERIOD = 0.3
_LONGEST_WAIT_AT_EXIT = 15.0
_ENDS_OF_DATA = (StopIteration, EOFError)  # A program that closes as it handles one of these has not crashed.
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
        self._transport, self._flush_secs, self._timeout = transport, flush_secs, timeout
        self._unawaited: Request | None = None  # The latest flush that nobody waited for.
        self._paced_bytes = 0
        self._engine = Engine(transport, timeout, _clock_of(flush_secs, timeout, transport.size), self.notices)
        self._driver = start_driver(self._engine, self.notices)
        self.pending, self.plugins = self._engine.pending, self._engine.plugins
        self.pending.make_room = self._driver.make_room
        self.overview = Overview(self.notices, transport.size, self._engine.publisher)  # Only rank 0's is used.

    @property
    def ended(self) -> bool:
        return self.pending.closed and self._engine.ended

    def open(self, logdir: Any, resume_step: int | None, append: bool) -> bool:
        """Whether the job has a writer. Rank 0 decides for all."""
        modes = {WAITS if self._flush_secs is None else DOES_NOT_WAIT, self._driver.no_background} - {""}
        try:
            with self.notices.delivered():
                self._await(Request(Action.FLUSH, {MODES: Names(frozenset(modes))}))
                if self._transport.rank == 0:
                    self._open_log(logdir, resume_step, append)
                state, text = self._await(Request(Action.FLUSH)).reply["opening"]
                if state != WRITING:
                    self.close()
                if state == FAILED:
                    raise SummaryError(text)
        except BaseException as error:
            self.abandon(error)
            raise
        self.logdir, self.resume_step = text, resume_step
        self.notices.postponed = self._flush_secs is None  # Else no call may come that could show a warning.
        return bool(state == WRITING)

    def keep_notes(self) -> None:
        """Have the log store how the run ended, also if it is a SummaryWriter's of one process."""
        self._engine.publisher.keeps_notes = True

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
            if not self.flushes_together:
                self.raise_errors()
            elif wait and not self._engine.has_blame:
                self._await(request)
            else:
                self.pending.request(request)
                self._unawaited = request
                self._engine.wake()
                self.raise_errors()
        values: dict[str, float] = request.reply.get("values", {})
        return values

    def hurry(self) -> None:
        """Have the clock strike soon."""
        if not self._engine.ended:
            self.pending.request(Request(Action.HURRY))
            self._engine.wake()

    def await_news(self, has_come: Callable[[], bool]) -> None:
        """Wait for a plug-in's news, for as long as the clock or the flushes made so far can bring it."""
        deadline = time.monotonic() + self._timeout
        if (request := Request(Action.FLUSH) if self._engine.machine.period else self._unawaited) is not None:
            self._driver.wait_for(request, lambda: has_come() or time.monotonic() > deadline)

    def keep_pace(self) -> None:
        """Wait until what was pending at the previous call of this has reached rank 0."""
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
                if handled is None or at_exit or is_orderly(handled) or isinstance(handled, _ENDS_OF_DATA):
                    self._leave(self._closing(at_exit))
                else:
                    self._close_while_handling(handled)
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
        if self._transport.size == 1:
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
        return Request(Action.CLOSE, timeout=_LONGEST_WAIT_AT_EXIT, stall_limit=_LONGEST_STALL_AT_EXIT)

    def _open_log(self, logdir: Any, resume_step: int | None, append: bool) -> None:
        publisher, flush_secs, story = self._engine.publisher, self._flush_secs, Story()
        if flush_secs is not None and not isinstance(flush_secs, UsualSeconds):
            publisher.commit_secs = flush_secs - self._engine.clock.period / 2
        publisher.keeps_notes = self._transport.size > 1 or not isinstance(logdir, SuffixedFolder)
        verdict = open_log(publisher, logdir, resume_step, append, story, self.notices)
        if resume_step is not None:
            self.overview.inherit(story, resume_step)
        self.overview.folder = verdict[1]
        self.plugins.add(self.overview)
        publisher.opening = {"opening": verdict, "has clock": publisher.modes <= {WAITS, DOES_NOT_WAIT}}

    def _is_passed_on(self, error: BaseException) -> bool:
        """Whether it only tells of other ranks, or is a verdict that all ranks have."""
        return isinstance(error, NonFiniteError) or (isinstance(error, RankError) and self._engine.has_blamed(error))

    def _failure_of(self, error: BaseException) -> Failure | None:
        is_others = isinstance(error, RankError) and self._is_passed_on(error)
        return None if is_others else Failure.of(error)

    def _abandoning(self, error: BaseException) -> Request:
        blame = {} if self._is_passed_on(error) else {self._transport.rank: f"left by an exception ({describe(error)})"}
        return Request(Action.ABANDON, blame=blame, failure=self._failure_of(error), stall_limit=limits.PATIENCE)

    def _close_while_handling(self, error: BaseException) -> None:
        """As in `finally: close()`. The other ranks may close too, or may wait for this one in a collective."""
        engine = self._engine
        progress, since = engine.progress, time.monotonic()

        def is_silent() -> bool:
            nonlocal progress, since
            if engine.progress != progress:
                progress, since = engine.progress, time.monotonic()
            is_own_wait = self._transport.size == 1 or engine.machine.state is State.WRITING
            return time.monotonic() > since + _LONGEST_SILENCE_IN_A_HANDLER and not is_own_wait

        self._leave(Request(Action.CLOSE, failure=self._failure_of(error)), is_silent)
        if not engine.ended:
            self.abandon(error)

    def _leave(self, request: Request, give_up: Callable[[], bool] = lambda: False) -> None:
        if not self.pending.closed:
            for plugin in self.plugins:
                plugin.before_flush(closing=True)
        request.failure = None if self.pending.closed else request.failure  # It has been told already.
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


def _clock_of(flush_secs: float | None, timeout: float, ranks: int) -> Clock:
    if flush_secs is None or isinstance(flush_secs, UsualSeconds):
        period = _WRITERS_PERIOD if flush_secs is not None and ranks == 1 else _PERIOD
        return Clock(min(period, timeout / 4), LONGEST_QUIET, flushes_wait=flush_secs is None)
    return Clock(min(flush_secs, _LONGEST_PERIOD, timeout / 4), min(flush_secs, LONGEST_QUIET), flushes_wait=False)
