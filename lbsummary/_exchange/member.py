"""The side of every rank but 0: merge the children's reports, send them up, await the verdict."""

from collections import defaultdict
from dataclasses import dataclass, field

from . import limits
from .effects import Settled, Silence
from .machine import OPENING_ROUNDS, Machine, Offer, State
from .messages import (
    Blame,
    Farewell,
    Flushes,
    Load,
    Message,
    Nudge,
    Report,
    RollCall,
    Status,
    Summons,
    Verdict,
    decode,
    encode,
    merge_loads,
)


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
    nudged: bool = False
    sent_directly: bool = False
    missed_root: bool = False

    @property
    def stall(self) -> str:
        """What holds rank 0 up, if it has said so and that is not other ranks."""
        return "" if self.status is None else self.status.stall


class Member(Machine):
    """The machine of any rank but 0. It keeps its records until a verdict says that they have arrived."""

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        super().__init__(rank, size, timeout)
        self._mail: defaultdict[int, _Mail] = defaultdict(_Mail)
        self._dismissal: Verdict | None = None
        self._carried: Load = {}  # Came too late for its round, and goes with the next.
        self._is_hurried = False

    def hurry(self) -> None:
        self._is_hurried = self.period is not None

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
        elif isinstance(message, Summons):
            mail.summoned = True
        elif isinstance(message, RollCall):
            mail.called = True

    def _step(self) -> None:
        mail = self._mail[self._round]
        if self.state is State.LEAVING:
            self._linger()
            return
        if mail.summoned and not mail.summons_passed_on:
            mail.summons_passed_on = True
            self._send(self._place.children, Summons(self._round))
        if mail.verdict is not None:
            self._accept(mail.verdict, mail)
        elif self._dismissal is not None:
            self._tidy = False
            self._end(self._dismissal.blame)
        elif self._failure is not None:
            self._say_farewell(self._failure)
        elif self.state is not State.IDLE:
            self._report(mail)
            self._wait(mail)
        elif self._wants_a_round or mail.summoned or mail.called:
            self._enter(State.GATHERING)
        else:
            self._listen_for_root(mail)

    def _report(self, mail: _Mail) -> None:
        is_direct = mail.called and not mail.sent_directly
        has_gathered = self.state is State.GATHERING and len(mail.reports) == len(self._place.children)
        if not (is_direct or has_gathered):
            return
        offer = self._collected()
        if offer is None:
            return
        if is_direct:
            mail.sent_directly = True
            self._send([0], self._merged_report(offer, [], direct=True))
        else:
            assert self._place.parent is not None
            below = [mail.reports.pop(child) for child in self._place.children]
            self._send([self._place.parent], self._merged_report(offer, below, direct=False))
        if self.state is State.GATHERING:
            self._enter(State.AWAITING)

    def _merged_report(self, offer: Offer, below: list[Report], direct: bool) -> Report:
        load = merge_loads([self._carried, offer.load, *(decode(report.load) for report in below)])
        flushes = Flushes.merge([offer.flushes, *(Flushes(*report.flushes) for report in below)])
        leaving = [self.rank] if offer.is_leaving else []
        leaving += [rank for report in below for rank in report.leaving]
        return Report(self._round, direct, encode(load), tuple(flushes), tuple(leaving))

    def _wait(self, mail: _Mail) -> None:
        self._listen_for_root(mail)
        if self._link.broken:
            self._give_up(mail)
        elif self._waiting_since is not None:  # Only then may a silent rank 0 cost this one its part in the job.
            self._wait_for_program(mail, self._now - max(self._since, self._waiting_since))

    def _wait_for_program(self, mail: _Mail, waited: float) -> None:
        if self._parted_at is not None and self._now - self._parted_at > limits.PATIENCE:
            self._say_farewell({})
            return
        is_kept_waiting = self._parting is not None and self.period is not None and waited > limits.SOON
        if waited > min(limits.WARN_AFTER, self._timeout) / 2 or (is_kept_waiting and not mail.summoned):
            self._nudge(mail)
        root_awaits_others = mail.status is not None and not mail.stall  # Then it says whom all are waiting for.
        if not root_awaits_others and self._should_warn(waited):
            self._warn_of_waiting([0], f"It {mail.stall}." if mail.stall else "")
        if waited > self._longest_wait(mail, self._now - waited):
            self._give_up(mail)

    def _longest_wait(self, mail: _Mail, since: float) -> float:
        if mail.status is None:
            opening = limits.TIME_TO_OPEN if 0 < self._round < OPENING_ROUNDS else 0.0
            return max(self._timeout, opening) + limits.GRACE
        if mail.root_since is None:
            mail.root_since = self._now - mail.status.seconds
        margin = limits.GRACE if mail.status.stall else limits.TIME_TO_MERGE
        return max(mail.root_since - since, 0.0) + self._timeout + margin

    def _give_up(self, mail: _Mail) -> None:
        blame = {0: self._cause_of_delay(mail.stall)}
        self._say_farewell(blame)
        self._end(blame)

    def _listen_for_root(self, mail: _Mail) -> None:
        """Rank 0 reports a hang. If it is the one that hangs, the next rank must."""
        if self._is_hurried and self.state is State.IDLE:
            self._is_hurried = False
            self._nudge(mail)
        is_next_after_root = self.rank == self._ranks[1]
        if self.period is None or not is_next_after_root or mail.status is not None or mail.missed_root:
            return
        silence = self._now - self._round_began - self.period
        limit = min(limits.WARN_AFTER, self._timeout)
        if silence > limit / 2:
            self._nudge(mail)
        if silence > limit:
            mail.missed_root = True
            self._effects.append(Silence(limit))

    def _nudge(self, mail: _Mail) -> None:
        if not mail.nudged:
            mail.nudged = True
            self._send([0], Nudge(self._round))

    def _accept(self, verdict: Verdict, mail: _Mail) -> None:
        if verdict.relay:
            self._send(self._place.children, verdict)
        if verdict.counted:
            self._carried = {}
        elif self._offer is not None:
            self._carried = merge_loads([self._carried, self._offer.load])
        self._tidy = verdict.tidy and not (mail.nudged or mail.sent_directly)
        self._effects.append(Settled(verdict.flushed, {} if verdict.final else verdict.blame, verdict.replies))
        del self._mail[self._round]
        if verdict.final:
            self._end(verdict.blame)
        else:
            self._next_round(verdict.flushed, verdict.left)

    def _say_farewell(self, blame: Blame) -> None:
        reported: Load = {}
        rest = self._parting or {}
        if self._offer is None:
            rest = merge_loads([rest, self._carried])
        else:
            reported = merge_loads([self._carried, self._offer.load])
        self._send([0], Farewell(self._round, encode(reported), encode(rest), blame))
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
