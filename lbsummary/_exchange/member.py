"""The side of every rank but 0: merge the children's reports, send them up, await the verdict."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

from .._records import Batch, merge_batches, wire
from . import limits
from .effects import Settled
from .machine import DEVICE_STALL, OPENING_ROUNDS, Machine, State
from .messages import Blame, Farewell, Message, Nudge, Report, RollCall, Status, Summons, Verdict

_ENOUGH_BYTES = 2**20  # A report takes on no further flush past this size.


@dataclass
class _Mail:
    """What has come and gone in one round."""

    reports: dict[int, Report] = field(default_factory=dict)
    verdict: Verdict | None = None
    status: Status | None = None
    root_since: float | None = None  # When rank 0 began what its status describes.
    summoned: bool = False
    summons_passed_on: bool = False
    called: bool = False
    excused: bool = False
    nudged: bool = False
    sent_directly: bool = False


class Member(Machine):
    """The machine of any rank but 0. It keeps each of its flushes until a verdict says that it is written."""

    def __init__(self, rank: int, size: int, timeout: float, period: float | None) -> None:
        super().__init__(rank, size, timeout, period)
        self._mail: defaultdict[int, _Mail] = defaultdict(_Mail)
        self._dismissal: Verdict | None = None
        self._first = 0  # The number of the oldest flush in the queue.
        self._carried: Batch = {}  # Came too late for a round that a failure cut short, and goes with the next.
        self._most_offered = 1

    def receive(self, sender: int, message: Message) -> None:
        assert not isinstance(message, Farewell | Nudge)  # Those go to rank 0 only.
        if isinstance(message, Verdict) and message.final:
            self._dismissal = message
        if message.round < self._round:
            return
        mail = self._mail[message.round]
        if isinstance(message, Report):
            mail.reports[sender] = message
        elif isinstance(message, Verdict):
            mail.verdict = message
        elif isinstance(message, Status):
            mail.status, mail.root_since = message, None
        mail.summoned |= isinstance(message, Summons)
        mail.called |= isinstance(message, RollCall)

    def _step(self) -> None:
        mail = self._mail[self._round]
        if self.state is State.LEAVING:
            self._linger()
            return
        if mail.summoned and not mail.summons_passed_on:
            mail.summons_passed_on = True
            self._send(self._place.children, Summons(self._round))
        in_round = self.state in (State.GATHERING, State.AWAITING)
        if in_round and mail.verdict is not None:
            self._accept(mail.verdict, mail)
        elif self._dismissal is not None and (mail.verdict is None or not self._flushes):
            self._tidy = False
            self._end(self._dismissal.blame)
        elif self._failure is not None:
            self._say_farewell(self._failure)
        elif in_round:
            self._report(mail)
            self._wait(mail)
        else:
            self._begin_round(wanted=mail.summoned or mail.called or mail.verdict is not None)
            if self.state is State.FETCHING and mail.called and not mail.excused:
                mail.excused = True
                self._send([0], Status(self._round, DEVICE_STALL, self._waited))

    def _report(self, mail: _Mail) -> None:
        if mail.called and not mail.sent_directly:
            mail.sent_directly = True
            self._send([0], self._merged_report([], direct=True))
        elif self.state is State.GATHERING and len(mail.reports) == len(self._place.children):
            assert self._place.parent is not None
            reports = [mail.reports.pop(child) for child in self._place.children]
            self._send([self._place.parent], self._merged_report(reports, direct=False))
        else:
            return
        if self.state is State.GATHERING:
            self._enter(State.AWAITING)

    def _merged_report(self, below: list[Report], direct: bool) -> Report:
        own, parting = self._holdings(self._most_offered)
        is_leaving = not own
        flushes, size = [], 0
        for batch, *others in zip(own or [{}], *(report.flushes for report in below), strict=False):
            flushes.append(wire.encode(merge_batches([batch, *map(wire.decode, others)])))
            if (size := size + len(flushes[-1])) > _ENOUGH_BYTES:
                break
        leaving = (self.rank,) * is_leaving + tuple(rank for report in below for rank in report.leaving)
        partings = [parting if is_leaving else {}, *(wire.decode(report.parting) for report in below)]
        return Report(self._round, direct, flushes, leaving, wire.encode(merge_batches(partings)))

    def _holdings(self, most: int | None = None) -> tuple[list[Batch], Batch]:
        """The oldest unwritten flushes, and the parting records. What is carried goes with the first of these."""
        batches = [*itertools.islice(self._flushes, most), self._parting or {}]
        batches[0] = merge_batches([self._carried, batches[0]])
        return batches[:-1], batches[-1]

    def _wait(self, mail: _Mail) -> None:
        if self._parting is not None and self._waited > limits.PATIENCE and not (self._flushes and self._patient):
            self._say_farewell({})  # The others are still at work. Rank 0 finds the message at its next flush.
            return
        unsummoned = self.automatic and not mail.summoned and self._waited > limits.SOON
        if not mail.nudged and (self._is_overdue or unsummoned):
            mail.nudged = True
            self._send([0], Nudge(self._round))
        stall = "" if mail.status is None else mail.status.stall
        if self._should_warn() and (stall or mail.status is None):  # Otherwise rank 0 says whom all are waiting for.
            self._warn_of_waiting([0], stall and f"It {stall}.")
        if self._now > self._deadline(mail) or self._link.broken:
            blame = {0: f"{stall} for over {self._timeout:g} s" if stall else self._missed_deadline()}
            self._say_farewell(blame)
            self._end(blame)

    def _deadline(self, mail: _Mail) -> float:
        if mail.status is None:
            opening = limits.TIME_TO_OPEN if 0 < self._round < OPENING_ROUNDS else 0.0
            return self._since + max(self._timeout, opening) + limits.GRACE
        if mail.root_since is None:
            mail.root_since = self._now - mail.status.seconds
        margin = limits.GRACE if mail.status.stall else limits.TIME_TO_MERGE
        return max(mail.root_since, self._since) + self._timeout + margin

    def _accept(self, verdict: Verdict, mail: _Mail) -> None:
        if verdict.relay:
            self._send(self._place.children, verdict)
        settled = [self._flushes.popleft() for _ in range(min(verdict.flushes, len(self._flushes)))]
        self._carried = {} if verdict.counted else merge_batches([self._carried, *settled])
        self._first += verdict.flushes
        self._most_offered = 2 * verdict.flushes  # A backlog is worked off in ever larger rounds.
        self._tidy = verdict.tidy and not (mail.nudged or mail.sent_directly)
        self._effects.append(Settled(len(settled), {} if verdict.final else verdict.blame, verdict.replies))
        del self._mail[self._round]
        if verdict.final:
            self._end(verdict.blame)
        else:
            self._next_round(verdict.left)

    def _say_farewell(self, blame: Blame) -> None:
        flushes, parting = self._holdings()
        failed = self._failure is not None or bool(blame)
        self._send([0], Farewell(self._first, [*map(wire.encode, flushes)], wire.encode(parting), failed, blame))
        self._tidy = False
        self._link = self._link._replace(sending=True)  # The driver has yet to see this message.
        self._enter(State.LEAVING)

    def _linger(self) -> None:
        """A failing rank's exit may end the job, so it gives rank 0 time to write. Any other only sends its message."""
        if self._dismissal is not None:
            self._end(self._dismissal.blame)
        elif self._failure is not None:
            if self._waited > limits.PATIENCE or self._link.broken:
                self._end({})
        elif self._waited > self._timeout or self._link.broken:
            self._end({0: self._missed_deadline()})
        elif not self._link.sending:
            self._end({})
