"""Rank 0's side of the protocol: it keeps the clock, collects, writes and answers."""

import math

from .._base.ranges import ranks_in
from . import limits
from .effects import Settled, Warn, Write
from .machine import DISK_STALL, OPENING_ROUNDS, Machine, Offer, State
from .messages import (
    CLOSED,
    Blame,
    Farewell,
    Flushes,
    Load,
    Message,
    Nudge,
    Reply,
    Report,
    RollCall,
    Status,
    Summons,
    Verdict,
    decode,
)
from .tally import Tally

_JUST_AFTER = 0.01  # Seconds past a deadline, so that the round which begins then finds it over.


class Root(Machine):
    """Rank 0's machine. Only it writes, so after its own close it goes on for as long as any other rank does."""

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        super().__init__(rank, size, timeout)
        self._tally = Tally()
        self._due = math.inf  # When the clock strikes.
        self._silent_since: dict[int, int] = {}  # For each rank that the last round went on without: the first such.
        self._farewells: list[tuple[int, Farewell]] = []  # Came during a write, and belong to the next round.
        self._relayed: Verdict | None = None
        self._last_blame: Blame = {}
        self._awaited_since: float | None = None  # Of the flush that some rank's program waits for.
        self._has_warned_of_flush = False
        self._most_flushes = 0
        self._news_at: float | None = None  # Once rank 0 has closed: the others' last sign of life.
        self._progress_at = math.nan  # That of the write. NaN stands for the time of the next `advance`.
        # Of the round that is being written.
        self._is_last = False
        self._replies: dict[int, Reply] | None = None

    def start_clock(self, period: float) -> None:
        super().start_clock(period)
        self._due = self._now + period

    def hurry(self) -> None:
        if self.period is not None:
            self._due = min(self._due, self._now + limits.SOON)

    def receive(self, sender: int, message: Message) -> None:
        tally = self._tally
        if isinstance(message, Farewell):
            if self.state is State.WRITING:
                self._farewells.append((sender, message))
            else:
                self._take_farewell(sender, message)
        elif message.round != self._round:
            return
        elif isinstance(message, Nudge):
            tally.unanswered.add(sender)
            if self.period is not None:
                self._due = -math.inf
        elif isinstance(message, Report) and self.state is not State.WRITING:
            covered = [sender] if message.direct else self._place.children[sender]
            tally.count(sender, message, covered)

    def progressed(self) -> None:
        """The write under way is slow, but not stalled."""
        self._progress_at = math.nan

    def written(self, replies: dict[int, Reply]) -> None:
        """The answer to a Write."""
        self._replies = replies

    def _step(self) -> None:
        tally = self._tally
        if self.state is not State.IDLE:
            self._answer_nudges(DISK_STALL if self.state is State.WRITING else "")
        elif self.period is None and self._excuse:  # No round will come that could tell of it.
            self._answer_nudges(self._excuse)
        if self.state is State.WRITING:
            self._await_write()
            return
        is_awaited = max(tally.flushes.awaited, self._awaited) > self._flushed
        if is_awaited and self._awaited_since is None:
            self._awaited_since = self._now
        if self.state is State.GATHERING:
            self._gather()
        elif self._wants_a_round or self._now >= self._due or (tally.blame and self.period is not None):
            self._enter(State.GATHERING)

    def _answer_nudges(self, stall: str) -> None:
        tally = self._tally
        if stall != tally.answer:
            tally.answer = stall
            tally.unanswered |= tally.answered
        if tally.unanswered:
            self._send(sorted(tally.unanswered), Status(self._round, stall, self._waited))
            tally.answered |= tally.unanswered
            tally.unanswered = set()

    def _take_farewell(self, sender: int, farewell: Farewell) -> None:
        tally = self._tally
        if sender not in self._ranks:
            return
        if farewell.round == self._round:
            is_counted = sender in tally.heard
        else:
            is_counted = farewell.round < self._silent_since.get(sender, self._round)
        if not is_counted:
            tally.add(sender, decode(farewell.offered))
        tally.add(sender, decode(farewell.rest))
        tally.irregular = True
        tally.blame |= farewell.blame
        tally.heard.add(sender)
        tally.leaving.add(sender)

    def _gather(self) -> None:
        tally = self._tally
        if self._failure is not None:
            tally.blame |= self._failure or self._last_blame
        if (tally.blame or self._failure is not None) and tally.hurried_since is None:
            tally.hurried_since = self._now
            self._due = min(self._due, self._now + limits.SOON)  # Until then, the others may finish their step.
        if tally.asked_at is None and (self._now >= self._due or self.period is None):
            tally.asked_at = self._now
            if self.period is not None:
                self._send(self._place.children, Summons(self._round))
        is_ready = tally.asked_at is not None or self._wants_a_round
        is_over = is_ready and (len(tally.heard) == len(self._ranks) or self._has_waited_enough())
        if is_over and (offer := self._collected()) is not None:
            self._conclude(offer)

    def _has_waited_enough(self) -> bool:
        """For the ranks that are still unheard."""
        tally = self._tally
        if tally.asked_at is None:
            return self._link.broken
        silence = self._now - tally.asked_at
        is_opening = self._round < OPENING_ROUNDS
        limit = min(limits.WARN_AFTER, self._timeout) if is_opening else min(limits.SILENCE, self._timeout / 2)
        if not tally.called and (tally.irregular or tally.blame or silence > limit / 2):
            self._call_the_roll()
        if is_opening and self._should_warn(silence):
            self._warn_of_waiting(self._unheard())
        if tally.hurried_since is not None:
            return self._now > tally.hurried_since + limits.HURRY
        if is_opening:  # The log cannot be opened without a rank.
            limit = self._timeout
        return self._link.broken or silence > limit

    def _call_the_roll(self) -> None:
        self._tally.called = self._tally.irregular = True
        unheard = self._unheard()
        if self._relayed is not None:  # A rank that should have passed it on may be gone.
            self._send(unheard, self._relayed._replace(relay=False))
        self._send(unheard, RollCall(self._round))

    def _unheard(self) -> list[int]:
        heard = self._tally.heard
        if len(heard) == len(self._ranks):  # The usual case, which must not take longer in a larger job.
            return []
        return [rank for rank in self._ranks if rank not in heard]

    def _expel(self, blame: Blame) -> None:
        self._tally.blame |= blame
        self._tally.leaving.update(blame)

    def _conclude(self, offer: Offer) -> None:
        """Write first: once a rank has its verdict, it may end the job."""
        tally = self._tally
        tally.add(0, offer.load)
        load = tally.merged()
        flushes = Flushes.merge([tally.flushes, offer.flushes])
        unheard = self._unheard()
        self._count_flushes(flushes, unheard)
        if self._link.broken:
            self._expel(dict.fromkeys(unheard, self._missed_deadline()))
        if offer.is_leaving:
            self._give_up_on_idle_ranks(load, flushes)
        self._most_flushes = max(self._most_flushes, flushes.most)
        silent = [rank for rank in unheard if rank not in tally.leaving]
        self._silent_since = {rank: self._silent_since.get(rank, self._round) for rank in silent}
        staying = len(self._ranks) - len(tally.leaving - {0})
        if offer.is_leaving:
            staying -= 1
        self._is_last = self._failure is not None or 0 in tally.leaving or staying == 0
        self._effects.append(Write(load, self._flushed, flushes.awaited, staying, silent, tally.blame, self._is_last))
        self._replies, self._progress_at = None, self._now
        self._enter(State.WRITING)

    def _count_flushes(self, flushes: Flushes, unheard: list[int]) -> None:
        """A rank that a flush has waited too long for is out of the job."""
        flushed = self._flushed if unheard else min(flushes.least, max(self._most_flushes, flushes.most))
        if flushed > self._flushed or flushes.awaited <= flushed or self._tally.blame:
            self._flushed = max(flushed, self._flushed)
            self._awaited_since = None
            self._has_warned_of_flush = False
        if self._awaited_since is None:
            return
        behind = dict.fromkeys(unheard, "")
        if flushes.least < min(flushes.awaited, CLOSED):
            behind |= {rank: excuse for excuse, ranges in flushes.behind.items() for rank in ranks_in(ranges)}
        waited = self._now - self._awaited_since
        if waited > limits.WARN_AFTER and not self._has_warned_of_flush and self._round >= OPENING_ROUNDS:
            self._has_warned_of_flush = True
            self._warn_of_waiting(behind, waiter="a flush")
        if waited > self._timeout:
            self._expel({rank: self._cause_of_delay(excuse) for rank, excuse in behind.items()})
            self._awaited_since = None

    def _give_up_on_idle_ranks(self, load: Load, flushes: Flushes) -> None:
        """Rounds go on whatever the other ranks' programs do, so a closed rank 0 must look for signs of life."""
        has_records = any(key.call for batch in load.values() for key in batch)
        if self._news_at is None or has_records or flushes.most > self._most_flushes:
            self._news_at = self._now
        if self._now >= self._news_at + self._timeout:
            cause = f"neither logged nor closed for {self._timeout:g} s after rank 0 had closed"
            self._expel({rank: cause for rank in self._ranks[1:] if rank not in self._tally.leaving})

    def _await_write(self) -> None:
        if math.isnan(self._progress_at):
            self._progress_at = self._now
        if self._replies is not None:
            self._answer(self._replies)
        elif self._now > self._progress_at + self._stall_limit:
            self._expel({0: f"{DISK_STALL} for over {self._stall_limit:g} s"})
            self._effects.append(Warn(f"the log is incomplete: rank 0 {self._tally.blame[0]}"))
            self._is_last = True
            self._answer({})
        elif self._should_warn(self._waited):
            self._effects.append(Warn(f"rank 0 {DISK_STALL} for {limits.WARN_AFTER:g} s"))

    def _answer(self, replies: dict[int, Reply]) -> None:
        tally = self._tally
        self._tidy = not (tally.irregular or tally.blame or tally.answered or tally.unanswered)
        verdict = Verdict(self._round, self._flushed, tally.blame, replies, tidy=self._tidy)
        is_regular = not (tally.irregular or tally.blame or self._silent_since)
        all_leave = len(tally.leaving) == len(self._ranks) - 1
        all_stay = not (tally.leaving or self._is_last)
        if is_regular and (all_leave or all_stay):
            self._relayed = verdict._replace(final=bool(tally.leaving))
            self._send(self._place.children, self._relayed)
        else:  # Not down the tree: a rank that should pass it on may be gone.
            self._relayed = None
            self._answer_each(verdict._replace(relay=False))
        self._effects.append(Settled(self._flushed, tally.blame, replies))
        self._last_blame = tally.blame or self._last_blame
        if self._is_last:
            self._end({})
            return
        self._tally = Tally(irregular=bool(self._silent_since))
        self._due = self._now + (self.period or math.inf)
        if self._awaited_since is not None and self.period is not None:
            self._due = min(self._due, self._awaited_since + self._timeout + _JUST_AFTER)
        self._next_round(self._flushed, tally.leaving)
        while self._farewells:
            self._take_farewell(*self._farewells.pop(0))

    def _answer_each(self, verdict: Verdict) -> None:
        tally = self._tally
        groups: dict[tuple[bool, bool], list[int]] = {}  # Ranks that get the same verdict share one message.
        for rank in self._ranks[1:]:
            counted = rank in tally.heard
            final = self._is_last or rank in tally.leaving
            groups.setdefault((counted, final), []).append(rank)
        for (counted, final), ranks in groups.items():
            left = () if final else tuple(tally.leaving)
            self._send(ranks, verdict._replace(left=left, counted=counted, final=final))
