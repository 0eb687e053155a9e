"""Rank 0's side of a round: collect, write, answer."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from .._base.errors import name_ranks
from .._base.notices import Notices
from .._records import Batch, merge_batches, wire
from .._transport import Transport
from . import role
from .messages import Blame, Note, Nudge, Report, RollCall, Verdict
from .role import HURRY, Role

_MOST_UNMERGED = 32


@dataclass
class _Tally:
    """What the round has brought so far. It outlives a KeyboardInterrupt."""

    batches: dict[int, Batch] = field(default_factory=dict)
    heard: set[int] = field(default_factory=set)
    leaving: set[int] = field(default_factory=set)
    blame: Blame = field(default_factory=dict)
    irregular: bool = False  # A roll call is due.
    called: bool = False


class Root(Role):
    def __init__(self, transport: Transport, timeout: float, notices: Notices, write: Callable[[Batch], None]) -> None:
        super().__init__(transport, timeout, notices)
        self._write = write
        self._tally = _Tally()
        self._last_blame: Blame = {}
        # After a round that a failure cut short: who was late and since when, and what was written without them.
        self._late_since: dict[int, int] = {}
        self._incomplete: Batch = {}

    def share(self, note: Note | None, final: bool) -> Note:
        assert note is not None
        self._send(self._place.children, Verdict(self._round, {}, final=final, note=note))
        self._done = final
        self._next_round(())
        return note

    def flush(self, batch: Batch) -> None:
        self._add(0, batch)
        self._collect()
        if blame := self._conclude():
            raise self._rank_error(blame)

    def close(self, batch: Batch) -> None:
        """Only rank 0 writes, so it goes on for as long as any other rank does."""
        self.flush(batch)
        blame: Blame = {}
        while len(self._ranks) > 1:  # Also for the survivors of a rank that fails meanwhile.
            self._collect()
            blame |= self._conclude()
        self._done = True
        if blame:
            raise self._rank_error(blame)

    def abandon(self, batch: Batch, error: BaseException) -> None:
        if self._done:
            return
        self._add(0, batch)
        self._tally.blame |= self._blame_for(error) or self._last_blame
        self._done = True
        self._collect()
        self._conclude()

    def _collect(self) -> None:
        tally, hurried_until, warned = self._tally, math.inf, False
        tally.heard.add(0)
        for waited in self._polling():
            for sender, message in self._arrivals():
                if isinstance(message, Report):
                    self._take(sender, message)
                elif isinstance(message, Nudge) and message.round == self._round and not tally.called:
                    self._send([sender], RollCall(self._round, wanted=False))
            if len(tally.heard) == len(self._ranks):
                return
            if tally.blame:
                hurried_until = min(hurried_until, waited + HURRY)
                if waited > hurried_until:
                    return
            elif waited > self.timeout or self._transport.broken:
                missing = self._unheard()
                tally.blame |= dict.fromkeys(missing, self._missed_deadline())
                tally.leaving.update(missing)
                return
            if not tally.called and (tally.irregular or tally.blame or self._is_overdue(waited)):
                tally.called = tally.irregular = True
                self._send(self._unheard(), RollCall(self._round, wanted=True))
                self._send(tally.heard - tally.leaving - {0}, RollCall(self._round, wanted=False))
            if waited > role.WARN_AFTER and not warned:
                warned = self._warn_of_waiting(name_ranks(self._unheard()))

    def _take(self, sender: int, report: Report) -> None:
        tally = self._tally
        if report.direct:
            if sender not in self._ranks:
                return
            tally.irregular = True
            tally.blame |= report.blame
            tally.leaving.update(report.leaving)
            # A rank that leaves does not send again, so its report counts even if it comes after its round.
            is_due = report.leaving and report.round >= self._late_since.get(sender, self._round)
            if sender not in tally.heard and (is_due or report.round == self._round):
                self._add(sender, wire.decode(report.records))
            if report.leaving or report.round == self._round:
                tally.heard.add(sender)
        elif report.round == self._round and tally.heard.isdisjoint(subtree := self._place.children[sender]):
            self._add(sender, wire.decode(report.records))
            tally.heard.update(subtree)
            tally.leaving.update(report.leaving)

    def _add(self, sender: int, batch: Batch) -> None:
        batches = self._tally.batches
        batches[sender] = merge_batches([batches[sender], batch]) if sender in batches else batch
        if len(batches) > _MOST_UNMERGED:
            self._tally.batches = {0: self._merged()}

    def _merged(self) -> Batch:
        batches = self._tally.batches
        return merge_batches([batches[sender] for sender in sorted(batches)])

    def _unheard(self) -> list[int]:
        return [rank for rank in self._ranks if rank not in self._tally.heard]

    def _conclude(self) -> Blame:
        """Write first: once a rank has its verdict, it may end the job."""
        tally, batch = self._tally, self._merged()
        late = set(self._unheard()) if len(tally.heard) < len(self._ranks) else set()
        if self._incomplete:
            batch = merge_batches([{key: part for key, part in self._incomplete.items() if key in batch}, batch])
        self._late_since = {rank: self._late_since.get(rank, self._round) for rank in late - tally.leaving}
        self._incomplete = self._incomplete | batch if self._late_since else {}
        self._tally = _Tally()
        try:
            self._write(batch)
        finally:
            self._answer(tally, late)
            self._next_round(tally.leaving)
        self._last_blame = tally.blame or self._last_blame
        return tally.blame

    def _answer(self, tally: _Tally, late: set[int]) -> None:
        self._tidy = not (tally.irregular or tally.blame)
        if self._tidy and len(tally.leaving) in (0, len(self._ranks) - 1):
            self._send(self._place.children, Verdict(self._round, {}))
            return
        left = tuple(tally.leaving)
        for rank in self._ranks[1:]:  # Not down the tree: a rank that should pass it on may be gone.
            final = self._done or rank in tally.leaving
            verdict = Verdict(
                self._round, tally.blame, () if final else left, False, self._tidy, rank not in late, final
            )
            self._send([rank], verdict)
