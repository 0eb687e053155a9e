"""The engine, which feeds the state machine and carries out its effects. It has no thread: a driver calls `turn`."""

import math
import time
from collections import deque
from typing import NamedTuple

from .._base import subnormals
from .._base.errors import RankError, SummaryError, name_ranks
from .._base.notices import Notices, drained
from .._base.threads import Wakeup, Worker
from .._exchange import Link, Machine, Member, Root, State, effects, limits, messages
from .._exchange.machine import DEVICE_STALL
from .._exchange.messages import Blame, Load, Reply, merge_loads
from .._records import Batch
from .._records.bookkeeping import CRASHES, PLACES, PROGRESS, WARNINGS, Names
from .._transport import Transport
from .endings import HANG, Endings, Incident, Lookout, say
from .held_points import HeldPoints
from .pending import Action, Collector, Pending, Request
from .plugins import Plugins
from .publisher import Publisher

_EARLY_ROUND_BYTES = 2**26  # This much does not wait for the clock.
_LINGER = 0.5
_MOST_CAUSES_NAMED = 4
_LONGEST_POSTPONEMENT = 5.0  # Of a warning, for a flush that would show it at the program's own line.


class Clock(NamedTuple):
    """The pace of a Summary's clock, in seconds."""

    period: float  # Between rounds.
    quiet: float  # After which a point is written that a rank may still add to.
    flushes_wait: bool  # Whether all ranks call flush(), which then waits for them.


class Engine:
    """One rank's flushing. The user's threads only add to `pending`, call `wake`, and read the outcome."""

    def __init__(self, transport: Transport, timeout: float, clock: Clock, notices: Notices) -> None:
        self.transport, self.clock, self._notices = transport, clock, notices
        self.pending, self.plugins = Pending(), Plugins(notices)
        held = HeldPoints(clock.quiet, transport.size, notices)
        self.publisher = Publisher(self.plugins, held, Endings(transport.size, timeout), notices)
        role = Root if transport.rank == 0 else Member
        self.machine: Machine = role(transport.rank, transport.size, timeout)
        self.ended = False
        self.last_error: SummaryError | None = None  # Why this rank is out of the job, if not by its own wish.
        self.active_at = time.monotonic()  # When something last happened.
        wakeup = Wakeup()
        self.wake, self.sleep = wakeup.set, wakeup.wait
        self._collector, self._lookout = Collector(self.pending, self.wake), Lookout(transport.rank)
        self._writing = Worker("writer", self.wake)
        self._written: deque[dict[int, Reply]] = deque()
        self._unread: deque[tuple[int, bytes]] = deque()
        self._points_seen = 0
        self._offered_bytes = 0  # In the present round.
        self._offered_flushes = 0  # How many this rank had made at its last offer.
        self._flushed = 0  # How many all ranks have made.
        self._unsettled: deque[Request] = deque()  # The flushes that are whole, until all ranks have made them.
        self._endings: list[Request] = []  # The requests that are done only when this rank is out of the job.
        self._fetch_deadline = self._stalled_since = math.inf
        self._blame: deque[Blame] = deque()
        self._blamed: set[int] = set()
        self._missed_root_at: set[str] = set()
        self._connected = False
        transport.start(self.wake)

    @property
    def has_blame(self) -> bool:
        """Whether ranks are lost that the program has not been told of."""
        return bool(self._blame)

    @property
    def progress(self) -> tuple[int, int]:
        """Changes when records are written."""
        return self.publisher.progress, self.pending.released

    def take_error(self) -> Exception | None:
        """What has gone wrong since the last call. Only one error can be raised, so the others become warnings."""
        blame: Blame = {}
        for more in drained(self._blame):
            blame |= more
        errors: list[Exception] = [_rank_error(blame)] if blame else []
        errors += drained(self.publisher.errors)
        for other in errors[1:]:
            self._notices.warn(str(other))
        return errors[0] if errors else None

    def has_blamed(self, error: RankError) -> bool:
        """Whether the error is about ranks that this job's own rounds have blamed."""
        return bool(error.ranks) and self._blamed.issuperset(error.ranks)

    @subnormals.keeping
    def collect(self) -> None:
        """Merge what is pending, without communicating."""
        self._collector.collect()

    @subnormals.keeping
    def turn(self) -> None:
        """Do all that can be done without waiting for another rank or a device."""
        try:
            if self.ended:
                self._finish_all()
            else:
                self._turn()
        except Exception as error:  # Whatever it is, nobody may be left waiting for this engine.
            self.last_error = SummaryError(f"logging has failed on rank {self.machine.rank}: {error!r}")
            self.last_error.__cause__ = error
            self.publisher.errors.append(self.last_error)
            self._finish_all()

    def _turn(self) -> None:
        machine, transport = self.machine, self.transport
        self._collector.collect()
        self._hand_in()
        self._connected = self._connected or transport.connect()
        while self._connected and (arrival := transport.receive()) is not None:
            self._unread.append(arrival)
        if transport.warning:
            self._notices.warn_once("transport", transport.warning)
        self._notices.show_if_older(_LONGEST_POSTPONEMENT)
        if not machine.is_at_rest:
            for sender, data in drained(self._unread):
                machine.receive(sender, messages.unpack(data))
                self.active_at = time.monotonic()
        self._advance()

    def _advance(self) -> None:
        machine, transport = self.machine, self.transport
        while not self.ended:
            if isinstance(machine, Root):
                self._report_writing(machine)
            sending = machine.state is State.LEAVING and transport.busy(0)
            link = Link(self._connected, sending, transport.trouble(), transport.broken)
            todo = machine.advance(time.monotonic(), link)
            if self._collector.hurried or self._collector.unsealed_bytes > _EARLY_ROUND_BYTES:
                machine.hurry()
            if not todo:
                return
            for effect in todo:
                self._carry_out(effect)
            self.active_at = time.monotonic()

    def _hand_in(self) -> None:
        """Tell the machine of each request whose records are all here."""
        collector, now = self._collector, time.monotonic()
        waiting = [bundle.request for bundle in collector.sealed if bundle.request is not None]
        limit = min([request.stall_limit for request in (*waiting, *collector.requests)], default=math.inf)
        if limit < math.inf:
            self._fetch_deadline = min(self._fetch_deadline, now + limit / 3)  # The rest is for the other records.
            self.machine.limit_stalls(limit)
        if collector.sealed and now >= self._fetch_deadline:
            self._notices.warn_once("stuck", "the log is incomplete: records were stuck on a stalled device")
            collector.notice_whole(gives_up=True)
        if waiting and not collector.requests:
            self._stalled_since = min(self._stalled_since, now)
        else:
            self._stalled_since = math.inf
        if now - self._stalled_since > limits.WARN_AFTER:
            self._notices.warn_once("device", f"rank {self.machine.rank} {DEVICE_STALL} for {limits.WARN_AFTER:g} s")
        self._take_requests()

    def _take_requests(self) -> None:
        collector = self._collector
        for key, error in drained(collector.failures):
            self._notices.failed("fetch", f"'{key.tag}' could not be fetched, and is left out", error)
        while collector.requests:
            request = collector.requests[0]
            if request.action is not Action.FLUSH:
                self._leave(request)
            if request.action is Action.FLUSH and not self._endings:
                self._unsettled.append(request)
            else:
                self._endings.append(request)
            collector.requests.popleft()  # Only now, so that it is finished if this turn fails.
            self.active_at = time.monotonic()
        awaited = next((request.number for request in reversed(self._unsettled) if request.awaited), 0)
        is_stalled = any(bundle.request is not None for bundle in collector.sealed)
        self.machine.count_flushes(collector.made, awaited, is_stalled)

    def _leave(self, request: Request) -> None:
        status: Batch = {}
        if request.failure is not None:
            status[CRASHES] = request.failure.record(self.machine.rank, self._collector.trails.step)
        load = self._take_load(status)
        if request.action is Action.ABANDON:
            self.machine.abandon(load, request.blame)
        else:
            self.machine.close(load, timeout=request.timeout)

    def _offer(self) -> None:
        collector = self._collector
        load = self._take_load({})
        self._take_requests()  # More may have become whole.
        # A flush that all ranks make at once needs no news of their progress, which takes time with many tags.
        has_new_flush = collector.made > self._offered_flushes
        self._offered_flushes = collector.made
        is_first_offer = has_new_flush and (collector.made == self._flushed + 1 or self._is_awaited())
        if self.machine.period is not None and not (is_first_offer or self._endings):
            status: Batch = {PROGRESS: collector.progress()}
            if self.transport.size > 1:
                status[PLACES] = self._lookout.look(collector.trails.step, time.monotonic())
            load = merge_loads([load, {collector.made: status}])
        elif self._endings and self.machine.rank == 0 and self.transport.size > 1:  # It may wait long in close().
            load = merge_loads([load, {collector.made: {PLACES: self._lookout.look(0, time.monotonic())}}])
        if collector.hurried:
            self.publisher.commit_soon()
        collector.hurried = False
        self.machine.offer(load)

    def _is_awaited(self) -> bool:
        return bool(self._unsettled) and self._unsettled[-1].awaited

    def _take_load(self, status: Batch) -> Load:
        load, size = self._collector.take()
        self._offered_bytes += size
        if self.machine.rank > 0 and (warnings := self._notices.take_kept()):
            status[WARNINGS] = Names(frozenset(warnings))
        return merge_loads([load, {self._collector.made: status}]) if status else load

    def _report_writing(self, root: Root) -> None:
        if self._written:
            root.written(self._written.popleft())
        elif self.publisher.progress != self._points_seen:
            self._points_seen = self.publisher.progress
            root.progressed()

    def _carry_out(self, effect: effects.Effect) -> None:
        if isinstance(effect, effects.Send):
            data = messages.pack(effect.message)
            for rank in effect.ranks:
                self.transport.send(rank, data)
        elif isinstance(effect, effects.Write):
            self._write(effect)
        elif isinstance(effect, effects.Settled):
            self._settle(effect)
        elif isinstance(effect, effects.Collect):
            self._offer()
        elif isinstance(effect, effects.Silence):
            self._say_root_is_silent(effect.seconds)
        elif isinstance(effect, effects.Warn):
            self._notices.warn(effect.message)
        else:
            self._end(effect)

    def _write(self, write: effects.Write) -> None:
        def publish() -> None:
            self._written.append(self.publisher.publish(write))

        if self.publisher.may_stall(write):
            self._writing.run(publish)
        else:  # Nothing can stall, so the change of threads is saved.
            publish()

    def _settle(self, settled: effects.Settled) -> None:
        self._note(settled.blame)
        is_last = self.machine.state is State.ENDED
        if not is_last:
            self.transport.link_to(self.machine.parent, self.machine.children)
        self.pending.released += self._offered_bytes
        self._offered_bytes, self._flushed = 0, settled.flushed
        for reply in settled.replies.values():
            if reply.get("has clock"):
                self.machine.start_clock(self.clock.period)
            try:
                self.plugins.learn(reply)
            except Exception as error:
                self._notices.failed("news", "a plug-in has missed news from rank 0", error)
        # After the loss of a rank no flush waits, as the others may be stuck in a collective with that one.
        while self._unsettled and (self._unsettled[0].number <= settled.flushed or settled.blame):
            request = self._unsettled.popleft()
            request.reply = settled.replies.get(request.number, {})
            if is_last:  # Its caller must also learn how the job ended.
                self._endings.append(request)
            else:
                request.finish()
        self._take_requests()
        if self.publisher.wants_a_round:
            self._collector.hurried = True

    def _note(self, blame: Blame) -> None:
        if blame:
            self._blamed.update(blame)
            self._blame.append(blame)
            if not (self.clock.flushes_wait or self._endings):  # There may be no call soon that could raise it.
                self._notices.warn(str(_rank_error(blame)))

    def _say_root_is_silent(self, seconds: float) -> None:
        if (place := self._lookout.place().own) not in self._missed_root_at:
            self._missed_root_at.add(place)
            evidence = f"rank 0 has not answered for {seconds:.3g} s. Rank {self.machine.rank} is at {place}"
            say(Incident(self._collector.trails.step, HANG, 0, evidence))

    def _end(self, ended: effects.Ended) -> None:
        self._note(ended.blame)
        self.last_error = _rank_error(ended.blame) if ended.blame else None
        tidy, deadline = ended.tidy, time.monotonic() + _LINGER
        while self._connected:
            while self.transport.receive() is not None:
                tidy = False
            if not self.transport.busy() or time.monotonic() > deadline:
                break
            time.sleep(0.0002)
        self.transport.close(tidy)
        self._finish_all()

    def _finish_all(self) -> None:
        self.ended = self.pending.discarding = True
        self._collector.stop()
        self._writing.stop()
        collector = self._collector
        waiting = [*drained(self._unsettled), *drained(collector.requests)]
        waiting += [bundle.request for bundle in drained(collector.sealed) if bundle.request is not None]
        for entry in (*waiting, *self._endings, *drained(self.pending.entries)):
            if isinstance(entry, Request):
                entry.finish()


def _rank_error(blame: Blame) -> RankError:
    by_cause: dict[str, list[int]] = {}
    for rank, cause in sorted(blame.items()):
        by_cause.setdefault(cause, []).append(rank)
    clauses = [f"{name_ranks(ranks)} {cause}" for cause, ranks in by_cause.items()]
    return RankError("; ".join(clauses[:_MOST_CAUSES_NAMED]), blame)
