"""The engine, which feeds the state machine and carries out its effects. It has no thread: a driver calls `turn`."""

import math
import time
from collections import deque

from .._base import subnormals
from .._base.errors import RankError, SummaryError, name_ranks
from .._base.notices import Notices, drained
from .._base.threads import Wakeup, Worker
from .._exchange import Link, Machine, Member, Root, State, effects, messages
from .._exchange.messages import Blame, Reply
from .._records.bookkeeping import PROGRESS
from .._transport import Transport
from .held_points import HeldPoints, ProgressKeeper
from .pending import Action, Bundle, Collector, Pending, Request
from .plugins import Plugins
from .publisher import Publisher

_EARLY_ROUND_BYTES = 2**26  # With automatic flushing, this much does not wait for the clock.
_LINGER = 0.5
_ENDINGS = (Action.CLOSE, Action.ABANDON)


class Engine:
    """One rank's flushing. The user's threads only add to `pending`, call `wake`, and read the outcome."""

    def __init__(self, transport: Transport, timeout: float, period: float | None, notices: Notices) -> None:
        self.transport, self.period, self._notices = transport, period, notices
        self.pending, self.plugins = Pending(notices), Plugins(notices)
        held = None if period is None else HeldPoints(period, timeout, transport.size, notices)
        self.publisher = Publisher(self.plugins, held)
        self.machine: Machine = (Member if transport.rank else Root)(transport.rank, transport.size, timeout, period)
        self.ended = False
        self.last_error: SummaryError | None = None  # Why this rank is out of the job, if not by its own wish.
        self.active_at = time.monotonic()  # When something last happened.
        wakeup = Wakeup()
        self.wake, self.sleep = wakeup.set, wakeup.wait
        self._collector, self._progress = Collector(self.pending, self.wake), ProgressKeeper()
        self._writing = Worker("writer", self.wake)
        self._written: deque[dict[int, Reply]] = deque()
        self._unread: deque[tuple[int, bytes]] = deque()
        self._points_seen = 0
        self._unsettled: deque[tuple[Request, int]] = deque()  # With the bytes that each holds.
        self._endings: list[Request] = []
        self._fetch_deadline = math.inf
        self._blame: deque[Blame] = deque()
        self._blamed: set[int] = set()
        self._connected = False
        transport.start(self.wake)

    @property
    def is_at_rest(self) -> bool:
        """Whether only a request can give it work."""
        return self.machine.state is State.IDLE and not self.machine.automatic

    @property
    def progress(self) -> tuple[int, int]:
        """Changes when records are written."""
        return self.publisher.progress, self.pending.released

    def take_error(self) -> Exception | None:
        """What has gone wrong since the last call. Only one error can be raised, so the others become warnings."""
        blame: Blame = {}
        for more in drained(self._blame):
            blame |= more
        errors = [*([_rank_error(blame)] if blame else []), *drained(self.publisher.errors)]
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
        # A rank that is not flushing answers nothing, so that the others can tell that it is missing.
        if self._unsettled or self._endings or self._collector.sealed or not self.is_at_rest:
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
                self._collector.hurried = machine.state is not State.IDLE  # A round under way may have missed it.
                machine.hurry()
            if not todo:
                return
            for effect in todo:
                self._carry_out(effect)
            self.active_at = time.monotonic()

    def _hand_in(self) -> None:
        """Give the machine, in order, each flush whose records are all here."""
        sealed, now = self._collector.sealed, time.monotonic()
        if sealed and (limit := sealed[-1][0].stall_limit) < math.inf:
            self._fetch_deadline = min(self._fetch_deadline, now + limit / 3)  # The rest is for the other records.
            self.machine.limit_stalls(limit)
        while sealed:
            request, bundle = sealed[0]
            if bundle.unfetched and now < self._fetch_deadline:
                self.machine.fetching()
                return
            if bundle.unfetched:
                self._notices.warn_once("fetch", "the log is incomplete: records were stuck on a stalled device")
            for key, error in bundle.failures[:]:
                self._notices.failed("fetch", f"'{key.tag}' could not be fetched, and is left out", error)
            self._submit(request, bundle)
            sealed.popleft()  # Only now, so that it is finished if this turn fails.
            self.active_at = now

    def _submit(self, request: Request, bundle: Bundle) -> None:
        batch = bundle.merged()
        if request.action in _ENDINGS:
            self._endings.append(request)
            if request.action is Action.ABANDON:
                self.machine.abandon(batch, request.blame)
            else:  # A flush that its caller has stopped waiting for was interrupted, perhaps because it hung.
                patient = request.patient and not any(flush.awaited for flush, _ in self._unsettled)
                self.machine.close(batch, patient=patient, timeout=request.timeout)
        elif not self._endings:
            if request.action is Action.TICK:
                batch[PROGRESS] = self._progress.progress_after(batch)
            self._unsettled.append((request, bundle.size))
            self.machine.flush(batch | request.extra if request.extra else batch)
        else:  # Another thread has closed meanwhile.
            self._endings.append(request)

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
            self.pending.request(Request(Action.TICK))
            self.wake()
        elif isinstance(effect, effects.Warn):
            self._notices.warn(effect.message)
        else:
            self._end(effect)

    def _write(self, write: effects.Write) -> None:
        def publish() -> None:
            self._written.append(self.publisher.publish(write))

        if any(write.batches) or write.last or self.machine.automatic or self.publisher.has_backlog:
            self._writing.run(publish)
        else:  # Nothing can stall, so the change of threads is saved.
            publish()

    def _settle(self, settled: effects.Settled) -> None:
        self._note(settled.blame)
        if self.machine.state is not State.ENDED:
            self.transport.link_to(self.machine.children)
        for reply in settled.replies.values():
            try:
                self.plugins.learn(reply)
            except Exception as error:
                self._notices.failed("news", "a plug-in has missed news from rank 0", error)
        for place in range(settled.flushes):
            request, size = self._unsettled.popleft()
            self.pending.released += size
            request.reply = settled.replies.get(place, {})
            if place + 1 < settled.flushes or self.machine.state is not State.ENDED:
                request.finish()
            else:  # Its caller must also learn how the job ended.
                self._endings.append(request)
        self._collector.hurried |= self.publisher.wants_a_round

    def _note(self, blame: Blame) -> None:
        if blame:
            self._blamed.update(blame)
            self._blame.append(blame)
            if self.machine.automatic and not self._endings:  # There may be no call soon that could raise it.
                self._notices.warn(str(_rank_error(blame)))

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
        waiting = [entry[0] for entry in (*drained(self._unsettled), *drained(self._collector.sealed))]
        for entry in (*waiting, *self._endings, *drained(self.pending.entries)):
            if isinstance(entry, Request):
                entry.finish()


def _rank_error(blame: Blame) -> RankError:
    by_cause: dict[str, list[int]] = {}
    for rank, cause in sorted(blame.items()):
        by_cause.setdefault(cause, []).append(rank)
    return RankError("; ".join([f"{name_ranks(ranks)} {cause}" for cause, ranks in by_cause.items()][:4]), blame)
