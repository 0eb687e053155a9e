"""The state machine of one rank, and what rank 0 (`Root`) and the other ranks (`Member`) do alike.

Theory of operation
-------------------
A collective would do the job if no rank ever failed. But it cannot be cancelled, and it cannot say who is missing. So
the ranks exchange plain messages, and every wait has a deadline. The machine has no I/O and no clock: its driver tells
it of flushes, messages and the time, and carries out the effects that `advance` returns. The tests run it on a
simulated network in just that way. The network need only keep the order of each pair's messages.

The ranks work in numbered rounds, and a message of an earlier round is ignored. In a good round:

    Member:  IDLE -> GATHERING -> AWAITING -> IDLE
    Root:    IDLE -> GATHERING -> WRITING  -> IDLE

There is one kind of round. A rank joins it when its program flushes, or else when rank 0's clock strikes and a Summons
comes down the tree. It is GATHERING until its children have sent their Reports. It merges those with all that it has
recorded, sends one Report up, and is AWAITING. Rank 0 writes, and only then sends the Verdict down, since a rank that
has its verdict may end the job. The first two rounds open the log, and the clock starts after them.

A flush is only a count. Each Report says how many its ranks have made, and the Verdict how many all have. A rank whose
flush is not among those joins the next round at once, which ends when the last rank flushes or the clock strikes. So
rank 0 knows who is behind, and expels them if a program has waited for them for `timeout`.

Three rules make each record count once:

1. A member keeps its records until a Verdict says that they have arrived, so it can always send them again.
2. Rank 0 hears each rank once in a round. It drops a Report that covers a rank which it has heard (see `Tally`).
3. A rank that leaves says which records it has reported in which round, and rank 0 knows if it was heard then.

The tree is only the quick way. Once a round is overdue, or a rank leaves out of turn, rank 0 sends a RollCall to those
that it lacks, and each reports its own records directly. So nothing is stuck behind a dead inner node. After
`limits.SILENCE` the round goes on without those that do not answer, whose records come with a later one. The Verdict
then goes to each rank directly, and names those that have left, from which all build the next tree. A member that has
waited long sends a Nudge, and rank 0's Status says whether it waits for others or for its disk. A member's deadline is
later than rank 0's, which knows more.

A member leaves in one of two ways. If it closes, its next Report says so, and its Verdict is final. If none comes
in seconds, or if it has failed, it sends a Farewell with all that it holds, and is LEAVING until that is through. A
failed rank's exit may end the job, so rank 0 then writes within `limits.HURRY`. It goes on until it is alone, or fails.
"""

import abc
import enum
import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from .._base.errors import name_ranks
from .._base.ranges import ranges_of
from . import limits
from .effects import Collect, Effect, Ended, Send, Warn
from .messages import Blame, Flushes, Load, Message, merge_loads
from .tree import place_in_tree

OPENING_ROUNDS = 2  # All ranks meet in the first. The second tells them whether rank 0 could open the log.
DEVICE_STALL = "has waited for its device"
DISK_STALL = "has waited for its disk"


class State(enum.Enum):
    """What a rank is doing."""

    JOINING = "waits for the link to the other ranks"
    IDLE = "waits for a flush or the clock"
    GATHERING = "waits for the reports of the ranks below it"
    AWAITING = "has reported, and waits for the verdict"
    WRITING = "waits for its write"
    LEAVING = "has handed over all that it had"
    ENDED = "is out of the job"


# Any state may also end. Only rank 0 writes, and only the other ranks await, leave, and miss a round while idle.
TRANSITIONS = {
    State.JOINING: {State.IDLE},
    State.IDLE: {State.GATHERING, State.LEAVING, State.IDLE},
    State.GATHERING: {State.AWAITING, State.WRITING, State.IDLE, State.LEAVING},
    State.AWAITING: {State.IDLE, State.LEAVING},
    State.WRITING: {State.IDLE},
    State.LEAVING: set(),
}


class Offer(NamedTuple):
    """What one rank brings to one round."""

    load: Load
    flushes: Flushes
    is_leaving: bool


class Link(NamedTuple):
    """The state of the transport."""

    connected: bool = True
    sending: bool = False  # A message to rank 0 still needs this process in order to get through.
    trouble: str = ""  # Why messages are not getting through, if it knows.
    broken: bool = False  # They never will again.


class Machine(abc.ABC):
    """One rank's side of the protocol. Tell it what has happened, call `advance`, and carry out the effects."""

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        self.rank, self.state = rank, State.JOINING
        self.period: float | None = None  # That of the clock, once it runs.
        self._timeout = timeout
        self._ranks: Sequence[int] = range(size)
        self._place = place_in_tree(self._ranks, rank)
        self._round = 0
        self._made = 0  # This rank's flushes.
        self._awaited = 0  # The one that it waits for.
        self._flushed = 0  # How many all ranks have made.
        self._excuse = ""  # Why its next flush is late.
        self._offer: Offer | None = None  # In the present round.
        self._is_collecting = False
        self._parting: Load | None = None  # Set once this rank wants to leave.
        self._failure: Blame | None = None  # Set if that is because of an exception.
        self._stall_limit = math.inf
        self._now = math.nan
        self._since = math.nan  # When the present wait began.
        self._round_began = math.nan
        self._waiting_since: float | None = None  # That of the program, in a flush or a close.
        self._parted_at: float | None = None
        self._link = Link()
        self._warned = False  # Of the present wait.
        self._tidy = False  # No other rank will send here again.
        self._effects: list[Effect] = []

    @property
    def parent(self) -> int | None:
        return self._place.parent

    @property
    def children(self) -> Collection[int]:
        return self._place.children.keys()

    @property
    def is_at_rest(self) -> bool:
        """Whether only its own program can give it work."""
        return self.state is State.IDLE and self.period is None and not (self._wants_a_round or self._excuse)

    def start_clock(self, period: float) -> None:
        """From now on rounds also begin by themselves, that many seconds apart. Every rank must be told."""
        self.period = period

    def count_flushes(self, made: int, awaited: int, is_stalled: bool = False) -> None:
        """How many flushes are ready to be offered, and the number of the latest that the program waits for, or 0.

        `is_stalled` says that a further one waits for a device.
        """
        self._made, self._awaited = made, awaited
        self._excuse = DEVICE_STALL if is_stalled else ""

    def offer(self, load: Load) -> None:
        """The answer to a Collect."""
        self._is_collecting = False
        if self._parting is None:
            behind = {self._excuse: ranges_of([self.rank])}
            flushes = Flushes(least=self._made, most=self._made, awaited=self._awaited, behind=behind)
            self._offer = Offer(load, flushes, is_leaving=False)
        else:
            self._offer = Offer(merge_loads([load, self._parting]), Flushes(most=self._made), is_leaving=True)
            self._parting = {}

    @abc.abstractmethod
    def hurry(self) -> None:
        """Have the clock strike soon."""

    def close(self, parting: Load, *, timeout: float = math.inf) -> None:
        """Leave in good order."""
        self._parting = merge_loads([self._parting or {}, parting])
        self._timeout = min(self._timeout, timeout)

    def abandon(self, parting: Load, blame: Blame) -> None:
        """Leave within seconds. `blame` is empty if the exception only passes on what other ranks did."""
        self.close(parting)
        self._failure = blame

    def limit_stalls(self, seconds: float) -> None:
        """The process is about to end, so from now on a write that makes no progress is given up."""
        self._stall_limit = min(self._stall_limit, seconds)

    @abc.abstractmethod
    def receive(self, sender: int, message: Message) -> None: ...

    def advance(self, now: float, link: Link) -> list[Effect]:
        """Make every transition that is due."""
        self._now, self._link = now, link
        if math.isnan(self._since):
            self._since = self._round_began = now
        if self._parting is not None and self._parted_at is None:
            self._parted_at = now
        if self._parting is None and self._awaited <= self._flushed:
            self._waiting_since = None
        elif self._waiting_since is None:
            self._waiting_since = now
        before = None
        while (self.state, self._round) != before and self.state is not State.ENDED:
            before = self.state, self._round
            if self.state is State.JOINING:
                self._join()
            else:
                self._step()
        effects, self._effects = self._effects, []
        return effects

    @abc.abstractmethod
    def _step(self) -> None:
        """Make at most one transition."""

    @property
    def _waited(self) -> float:
        return self._now - self._since

    @property
    def _wants_a_round(self) -> bool:
        return self._made > self._flushed or self._parting is not None

    def _collected(self) -> Offer | None:
        """This rank's offer for the round. If there is none yet, the driver is asked for it."""
        if self._offer is None and not self._is_collecting:
            self._is_collecting = True
            self._effects.append(Collect())
        return self._offer

    def _enter(self, state: State) -> None:
        assert state in TRANSITIONS[self.state], (self.state, state)
        if state is not State.AWAITING:  # Gathering and awaiting are one wait.
            self._since, self._warned = self._now, False
        self.state = state

    def _end(self, blame: Blame) -> None:
        self.state = State.ENDED
        self._effects.append(Ended(blame, self._tidy))

    def _join(self) -> None:
        if self._link.connected:
            self._enter(State.IDLE)
        elif self._failure is not None:
            self._end({})
        elif self._waited > self._timeout:
            others = [rank for rank in self._ranks if rank != self.rank]
            unsure = "" if len(others) == 1 else "(at least one of them) "
            self._end(dict.fromkeys(others, unsure + self._missed_deadline()))
        elif self._should_warn(self._waited):
            self._warn_of_waiting("the other ranks")

    def _next_round(self, flushed: int, left: Iterable[int]) -> None:
        self._round, self._round_began = self._round + 1, self._now
        self._flushed, self._offer = flushed, None
        if gone := set(left) - {self.rank}:
            self._ranks = [rank for rank in self._ranks if rank not in gone]
            self._place = place_in_tree(self._ranks, self.rank)
        self._enter(State.IDLE)

    def _send(self, ranks: Iterable[int], message: Message) -> None:
        if receivers := list(ranks):
            self._effects.append(Send(receivers, message))

    def _should_warn(self, waited: float) -> bool:
        """True once in each long wait."""
        if self._warned or waited <= limits.WARN_AFTER:
            return False
        self._warned = True
        return True

    def _warn_of_waiting(self, awaited: str | Iterable[int], cause: str = "", waiter: str = "") -> None:
        who = awaited if isinstance(awaited, str) else name_ranks(awaited)
        waiter = waiter or f"rank {self.rank}"
        waiting = f"{waiter} has waited {limits.WARN_AFTER:g} s for {who}"
        self._effects.append(Warn(f"{waiting}, and gives up after {self._timeout:g} s. {cause or self._advice()}"))

    def _cause_of_delay(self, stall: str) -> str:
        """What to blame a rank for that is too late. `stall` is its excuse, if it has given one."""
        if stall:
            return f"{stall} for over {self._timeout:g} s"
        return self._missed_deadline()

    def _missed_deadline(self) -> str:
        if self._link.trouble:
            return f"could not be reached: {self._link.trouble}"
        return f"did not arrive within {self._timeout:g} s. {self._advice()}"

    def _advice(self) -> str:
        if self._round == 0:
            return "Every rank must construct the Summary: do not put it under `if rank == 0:`."
        if self._round < OPENING_ROUNDS:
            return "Rank 0 has not opened the log: its disk, or its import of tensorboardX, may be stalled."
        return "If any rank calls flush(), all must. A rank may also be stopped, or in a call that keeps the GIL."
