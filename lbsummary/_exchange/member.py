"""The side of a round of every rank but 0: merge the children's reports, send them up, await the verdict."""

import math
from dataclasses import dataclass, field

from .._base.notices import Notices
from .._records import Batch, merge_batches, wire
from .._transport import Transport
from . import role
from .messages import Blame, Note, Nudge, Report, RollCall, Verdict
from .role import PATIENCE, Role

_GRACE = 2.0  # Rank 0's own deadline should come first, as it knows more.
_TIME_TO_WRITE = 30.0
_TIME_TO_OPEN = 120.0  # Importing tensorboardX may import torch, from a slow file system.


@dataclass
class _Mail:
    """What has come and gone in one round. It outlives a KeyboardInterrupt."""

    reports: dict[int, Report] = field(default_factory=dict)
    root_is_there: bool = False
    wanted: bool = False
    verdict: Verdict | None = None
    sent_up: bool = False
    sent_directly: bool = False
    nudged: bool = False

    @property
    def sent(self) -> bool:
        return self.sent_up or self.sent_directly


class Member(Role):
    def __init__(self, transport: Transport, timeout: float, notices: Notices) -> None:
        super().__init__(transport, timeout, notices)
        self._own: Batch = {}  # Kept until rank 0 has written it.
        self._queued: Batch = {}  # For the round after one that was interrupted.
        self._mail: dict[int, _Mail] = {}
        self._roots_round = 0
        self._dismissal: Verdict | None = None

    def share(self, note: Note | None, final: bool) -> Note:
        for waited in self._polling():
            verdict = self._read_mail().verdict
            if verdict is not None:
                self._accept(verdict)
                if verdict.note is None:
                    raise self._rank_error(verdict.blame)
                return verdict.note
            if waited > max(self.timeout, _TIME_TO_OPEN) or self._transport.broken:
                break
        self._done = True
        raise self._rank_error({0: "did not open the log: " + self._missed_deadline()})

    def flush(self, batch: Batch) -> None:
        if self._done:
            assert self._error is not None
            raise self._error.with_traceback(None)
        self._queued = merge_batches([self._queued, batch])
        blame = self._take_part(leaving=False) if self._was_interrupted() else {}
        if not blame:
            self._own, self._queued = self._unwritten({}), {}
            blame = self._take_part(leaving=False)
        if blame:
            raise self._rank_error(blame)

    def close(self, batch: Batch) -> None:
        if self._was_interrupted():
            self._leave(batch, {})
        self._own, self._queued = self._unwritten(batch), {}
        blame: Blame = {}
        while not self._done:
            blame |= self._take_part(leaving=True)
        if blame:
            raise self._rank_error(blame)

    def abandon(self, batch: Batch, error: BaseException) -> None:
        self._leave(batch, self._blame_for(error))

    def _leave(self, batch: Batch, blame: Blame) -> None:
        if self._done:
            return
        self._done, self._tidy = True, False
        self._own = self._unwritten(batch)
        self._read_mail()
        if self._dismissal is None:
            self._report_directly(leaving=True, blame=blame)
        for waited in self._polling():  # This rank's exit may end the job: give rank 0 the time to write.
            if self._dismissal is not None or waited > PATIENCE or self._transport.broken:
                return
            self._read_mail()

    def _unwritten(self, batch: Batch) -> Batch:
        return merge_batches([self._own, self._queued, batch])

    def _was_interrupted(self) -> bool:
        return self._round in self._mail and self._mail[self._round].sent

    def _take_part(self, leaving: bool) -> Blame:
        deadline, root_seen_at, warned = self.timeout + _GRACE, math.inf, False
        for waited in self._polling():
            mail = self._read_mail()
            verdict = mail.verdict or self._dismissal
            if verdict is None and self._roots_round > self._round:
                verdict = Verdict(self._round, {})  # Lost in the tree. Any other would have come directly.
            if verdict is not None:
                self._accept(verdict)
                self._tidy &= not (mail.nudged or mail.sent_directly)
                self._done |= leaving and (verdict.counted or mail.sent_directly)
                return verdict.blame
            impatient = leaving and waited > PATIENCE
            if not mail.sent_directly and (mail.wanted or impatient):
                mail.sent_directly = True
                self._report_directly(leaving, {})
            if not mail.sent and len(mail.reports) == len(self._place.children):
                mail.sent_up = True
                self._report_up(mail, leaving)
            if impatient and not self._transport.busy():
                self._done, self._tidy = True, False
                return {}  # The others are still at work. Rank 0 finds the report at its next flush.
            if mail.root_is_there:
                root_seen_at = min(root_seen_at, waited)
                deadline = root_seen_at + self.timeout + _TIME_TO_WRITE
            elif not mail.nudged and self._is_overdue(waited):
                mail.nudged = True
                self._send([0], Nudge(self._round))
            elif waited > role.WARN_AFTER and not warned:
                warned = self._warn_of_waiting("rank 0")
            if waited > deadline or self._transport.broken:
                break
        blame = {0: self._missed_deadline()}
        self._done, self._tidy = True, False
        self._report_directly(leaving=True, blame=blame)
        return blame

    def _report_up(self, mail: _Mail, leaving: bool) -> None:
        reports = [mail.reports.pop(child) for child in self._place.children]
        merged = merge_batches([self._own, *(wire.decode(report.records) for report in reports)])
        leavers = (self.rank,) * leaving + tuple(rank for report in reports for rank in report.leaving)
        assert self._place.parent is not None
        self._send([self._place.parent], Report(self._round, False, wire.encode(merged), leavers, {}))

    def _report_directly(self, leaving: bool, blame: Blame) -> None:
        self._send([0], Report(self._round, True, wire.encode(self._own), (self.rank,) * leaving, blame))

    def _read_mail(self) -> _Mail:
        for sender, message in self._arrivals():
            if sender == 0:
                self._roots_round = max(self._roots_round, message.round)
            if message.round < self._round:
                continue
            mail = self._mail.setdefault(message.round, _Mail())
            if isinstance(message, Report):
                mail.reports[sender] = message
            elif isinstance(message, RollCall):
                mail.root_is_there = True
                mail.wanted |= message.wanted
            elif isinstance(message, Verdict):
                mail.verdict = message
                if message.final:
                    self._dismissal = message
        return self._mail.setdefault(self._round, _Mail())

    def _accept(self, verdict: Verdict) -> None:
        if verdict.relay:
            self._send(self._place.children, verdict)
        if verdict.counted:
            self._own = {}
        self._tidy, self._done = verdict.tidy, verdict.final
        del self._mail[self._round]
        self._next_round(verdict.left)
