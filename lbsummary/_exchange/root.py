"""Rank 0's side of the protocol: it collects, writes and answers."""

import math

from .._records import Batch, wire
from . import limits
from .effects import Settled, Warn, Write
from .ledger import Ledger, Tally
from .machine import DEVICE_STALL, DISK_STALL, Machine, State
from .messages import Blame, Farewell, Message, Nudge, Reply, Report, RollCall, Status, Summons, Verdict

_STALLS = {State.FETCHING: DEVICE_STALL, State.GATHERING: "", State.WRITING: DISK_STALL}


class Root(Machine):
    """Rank 0's machine. Only it writes, so after its own close it goes on for as long as any other rank does."""

    def __init__(self, rank: int, size: int, timeout: float, period: float | None) -> None:
        super().__init__(rank, size, timeout, period)
        self._ledger, self._tally = Ledger(), Tally()
        self._late_since: dict[int, int] = {}  # Ranks that a hurried round left out, and the first flush they owe.
        self._dismissals: dict[int, int] = {}  # Failed ranks that stay until this many flushes are written.
        self._farewells: list[tuple[int, Farewell]] = []  # Came during a write, and belong to the next round.
        self._relayed: Verdict | None = None
        self._last_blame: Blame = {}
        self._parted = False
        self._failed_at = self._news_at = self._progress_at = math.nan
        # Of the round that is being written.
        self._taken = self._own_taken = 0
        self._is_last = False
        self._replies: dict[int, Reply] | None = None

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
        elif isinstance(message, Status):
            tally.excuses[sender] = f"{message.stall} for over {self._timeout:g} s"
        elif isinstance(message, Report) and self.state is not State.WRITING:
            tally.count(sender, message, [sender] if message.direct else self._place.children[sender])

    def progressed(self) -> None:
        """The write under way is slow, but not stalled."""
        self._progress_at = math.nan

    def written(self, replies: dict[int, Reply]) -> None:
        """The answer to a Write."""
        self._replies = replies

    def _step(self) -> None:
        tally = self._tally
        if self._failure is not None and math.isnan(self._failed_at):
            self._failed_at = self._now
        if self.state in _STALLS:
            self._answer_nudges(_STALLS[self.state])
        if self.state is State.WRITING:
            self._await_write()
        elif self.state is State.GATHERING:
            self._gather()
        else:
            wanted = len(tally.heard) > 1 or bool(tally.unanswered) or self._link.broken
            resting = self._parted and self.automatic and self._failure is None
            if not resting or wanted or self._now >= min(self._due, self._news_at + self._timeout):
                self._begin_round(wanted and len(self._ranks) > 1)
            if self.automatic and self.state is not State.IDLE and not tally.summoned:
                tally.summoned = True
                self._send(self._place.children, Summons(self._round))

    def _answer_nudges(self, stall: str) -> None:
        tally = self._tally
        if stall != tally.answer:
            tally.answer, tally.unanswered = stall, tally.unanswered | tally.answered
        if tally.unanswered:
            self._send(sorted(tally.unanswered), Status(self._round, stall, self._waited))
            tally.answered, tally.unanswered = tally.answered | tally.unanswered, set()

    def _take_farewell(self, sender: int, farewell: Farewell) -> None:
        tally = self._tally
        if sender not in self._ranks:
            return
        tally.irregular = True
        tally.blame |= farewell.blame
        if sender not in tally.heard:
            self._file(sender, farewell)
        elif sender not in tally.leaving:  # Which of its flushes the round takes from its report is not known yet.
            tally.overlapping[sender] = farewell
        tally.heard.add(sender)
        tally.leaving.add(sender)

    def _file(self, sender: int, farewell: Farewell) -> None:
        """Enter what is not yet written in the ledger. With automatic flushing, all of it is due at once."""
        ledger = self._ledger
        owed = self._late_since.pop(sender, ledger.written)
        for number, flush in enumerate([*farewell.flushes, farewell.parting], farewell.first):
            is_parting = number == farewell.first + len(farewell.flushes)
            if flush and (number >= owed or is_parting):
                due = ledger.written if self.automatic else max(number, ledger.written)
                ledger.add(due, sender, wire.decode(flush), parting=is_parting and not farewell.failed)
                if farewell.failed:
                    self._dismissals[sender] = due + 1

    def _gather(self) -> None:
        tally = self._tally
        failing = self._failure is not None and (not self._flushes or self._now > self._failed_at + limits.HURRY)
        if failing:
            tally.blame |= self._failure or self._last_blame
        if tally.blame and tally.hurried_since is None:
            tally.hurried_since = self._now
        if len(tally.heard) < len(self._ranks):
            if not tally.called and (tally.irregular or tally.blame or self._is_overdue):
                self._call_the_roll()
            if self._should_warn():
                self._warn_of_waiting(self._unheard())
            if tally.hurried_since is not None:
                if self._now <= min(tally.hurried_since, self._failed_at if failing else math.inf) + limits.HURRY:
                    return
            elif self._waited > self._timeout or self._link.broken:
                self._expel({rank: tally.excuses.get(rank, self._missed_deadline()) for rank in self._unheard()})
            else:
                return
        self._conclude(failing)

    def _call_the_roll(self) -> None:
        self._tally.called = self._tally.irregular = True
        unheard = self._unheard()
        if self._relayed is not None:  # A rank that should have passed it on may be gone.
            self._send(unheard, self._relayed._replace(relay=False))
        self._send(unheard, RollCall(self._round))

    def _unheard(self) -> list[int]:
        return [rank for rank in self._ranks if rank not in self._tally.heard]

    def _expel(self, blame: Blame) -> None:
        self._tally.blame |= blame
        self._tally.leaving.update(blame)

    def _conclude(self, failing: bool) -> None:
        """Write first: once a rank has its verdict, it may end the job."""
        tally, ledger = self._tally, self._ledger
        unheard = self._unheard() if len(tally.heard) < len(self._ranks) else []
        late = {rank: self._late_since.get(rank, ledger.written) for rank in unheard if rank not in tally.leaving}
        self._late_since = {rank: first for rank, first in self._late_since.items() if rank not in tally.heard} | late
        offered = [len(flushes) for flushes in (tally.offers, self._flushes) if flushes]
        self._taken = 1 if late else min(offered, default=1)
        self._enter_round_in_ledger(everything=failing)
        hold = not (self.automatic or tally.blame)
        batches = [ledger.take(hold=hold) for _ in range(self._taken)]
        for sender, farewell in tally.overlapping.items():
            self._file(sender, farewell)
        if self.automatic and self._parted:
            self._give_up_on_silence(batches)
        alone = len(tally.leaving) == len(self._ranks) - 1
        self._is_last = failing or (alone and self._parted and not self._flushes)
        if self._is_last:
            batches += [ledger.take(hold=True) for _ in range(ledger.ahead)]
            batches += [ledger.take(hold=False)] if ledger.ahead else []
        if not self.automatic:  # With automatic flushing, late parts are the writing side's business.
            batches = [ledger.completed(batch, ranks_are_late=bool(late)) for batch in batches]
        if late and len(batches) > 1 and any(batches[1:]):
            self._effects.append(Warn("the last points of the log lack the ranks that were too far behind"))
        self._effects.append(Write(batches, not late, bool(tally.blame), self._is_last, self._is_last and alone))
        self._replies, self._progress_at = None, self._now
        self._enter(State.WRITING)

    def _enter_round_in_ledger(self, everything: bool) -> None:
        tally, ledger = self._tally, self._ledger
        for number, parts in enumerate((tally.offers or [])[: self._taken], ledger.written):
            for sender, batch in parts.items():
                ledger.add(number, sender, batch)
        for sender, batch in tally.partings.items():
            ledger.add(ledger.written, sender, batch, parting=True)
        parting_is_due = everything or not self._flushes
        self._own_taken = len(self._flushes) if everything else min(self._taken, len(self._flushes))
        for number in range(ledger.written, ledger.written + self._own_taken):
            ledger.add(number, 0, self._flushes.popleft())
        if self._parting is not None and parting_is_due:
            ledger.add(ledger.written + self._own_taken, 0, self._parting, parting=True)
            self._parting, self._parted = {}, True

    def _give_up_on_silence(self, batches: list[Batch]) -> None:
        """Automatic rounds go on whatever the other ranks' programs do, so a closed rank 0 must look for records."""
        if math.isnan(self._news_at) or any(key.call for batch in batches for key in batch):
            self._news_at = self._now
        if self._now < self._news_at + self._timeout:
            return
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
        elif self._should_warn():
            self._effects.append(Warn(f"rank 0 {DISK_STALL} for {limits.WARN_AFTER:g} s"))

    def _answer(self, replies: dict[int, Reply]) -> None:
        tally, others = self._tally, len(self._ranks) - 1
        self._tidy = not (tally.irregular or tally.blame or tally.answered or tally.unanswered)
        verdict = Verdict(self._round, self._taken, tally.blame, replies, tidy=self._tidy)
        if not (tally.irregular or tally.blame) and len(tally.leaving) in (0, others):
            self._relayed = verdict._replace(final=bool(tally.leaving))
            self._send(self._place.children, self._relayed)
        else:  # Not down the tree: a rank that should pass it on may be gone.
            self._relayed = None
            self._answer_each(verdict._replace(relay=False))
        dismissed = [rank for rank, due in self._dismissals.items() if due <= self._ledger.written or self._is_last]
        self._send(dismissed, verdict._replace(relay=False, final=True, tidy=False))
        self._dismissals = {rank: due for rank, due in self._dismissals.items() if rank not in dismissed}
        self._effects.append(Settled(self._own_taken, tally.blame, replies))
        self._last_blame = tally.blame or self._last_blame
        if self._is_last:
            self._end({})
            return
        self._tally = Tally()
        self._next_round(tally.leaving)
        while self._farewells:
            self._take_farewell(*self._farewells.pop(0))

    def _answer_each(self, verdict: Verdict) -> None:
        tally = self._tally
        groups: dict[tuple[bool, bool], list[int]] = {}
        for rank in self._ranks[1:]:
            if rank not in self._dismissals:
                groups.setdefault((rank in tally.heard, self._is_last or rank in tally.leaving), []).append(rank)
        for (counted, final), ranks in groups.items():
            left = () if final else tuple(tally.leaving)
            self._send(ranks, verdict._replace(left=left, counted=counted, final=final))
