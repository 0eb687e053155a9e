"""The state machine of one rank, and what rank 0 (`Root`) and the other ranks (`Member`) do alike.

Theory of operation
-------------------
A collective would do the job if no rank ever failed. But it cannot be cancelled, and it cannot say who is missing. So
the ranks exchange plain messages, and every wait has a deadline. The machine has no I/O and no clock: its driver tells
it of flushes, messages and the time, and carries out the effects that `advance` returns. The tests run it on a
simulated network in just that way. The network need only keep the order of each pair's messages.

The ranks work in numbered rounds, and a message of an earlier round is ignored. In a good round:

    Member:  IDLE -> [FETCHING] -> GATHERING -> AWAITING -> IDLE
    Root:    IDLE -> [FETCHING] -> GATHERING -> WRITING  -> IDLE

A flush begins it, or with a period the clock, through a Summons that goes down the tree. A rank is FETCHING while its
own records are on a device, and GATHERING until its children have sent their Reports. It merges those with its own
flushes, sends one Report up, and is AWAITING. Rank 0 writes, and only then sends the Verdict down, since a rank that
has its verdict may end the job. The first two rounds open the log.

Three rules make each record count once:

1. A member keeps each flush until a Verdict says that it is written, so it can always send it again.
2. Rank 0 hears each rank once in a round. It drops a Report that covers a rank which it has heard (see `Tally`).
3. Flushes are numbered, so rank 0 can tell which of those that a leaving rank hands in are written (see `Ledger`).

The tree is only the quick way. Once a round is overdue, or a rank leaves out of turn, rank 0 sends a RollCall to those
that it lacks, and each reports its own records directly. So nothing is stuck behind a dead inner node, and whoever is
silent at the timeout is exactly who is to blame. The Verdict then goes to each rank directly, and names those that have
left, from which all build the next tree. A member that has waited long sends a Nudge, and rank 0's Status says whether
it waits for others, for its device or for its disk. A member's deadline is later than rank 0's, which knows more.

A member leaves in one of two ways. If it closes while a round comes about, its Report says so, and its Verdict is
final. If none comes within seconds, or if it has failed, it sends a Farewell with all that it holds, and is LEAVING
until that is through. A failed rank's exit may end the job, so rank 0 then writes within `limits.HURRY`, without any
late ranks; it writes their points again when their parts come. Rank 0 itself goes on until it is alone, or fails.
"""

import abc
import enum
import math
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from .._base.errors import name_ranks
from .._records import Batch, merge_batches
from . import limits
from .effects import Collect, Effect, Ended, Send, Warn
from .messages import Blame, Message
from .tree import place_in_tree

OPENING_ROUNDS = 2  # All ranks meet in the first. The second tells them whether rank 0 could open the log.
DEVICE_STALL = "has waited for its device"
DISK_STALL = "has waited for its disk"


class State(enum.Enum):
    """What a rank is doing."""

    JOINING = "waits for the link to the other ranks"
    IDLE = "has nothing to flush"
    FETCHING = "waits for its own records"
    GATHERING = "waits for the reports of the ranks below it"
    AWAITING = "has reported, and waits for the verdict"
    WRITING = "waits for its write"
    LEAVING = "has handed over all that it had"
    ENDED = "is out of the job"


# Any state may also end. Only rank 0 writes, and only the other ranks await and leave.
TRANSITIONS = {
    State.JOINING: {State.IDLE},
    State.IDLE: {State.FETCHING, State.GATHERING, State.LEAVING},
    State.FETCHING: {State.GATHERING, State.LEAVING},
    State.GATHERING: {State.AWAITING, State.WRITING, State.IDLE, State.LEAVING},
    State.AWAITING: {State.IDLE, State.LEAVING},
    State.WRITING: {State.IDLE},
    State.LEAVING: set(),
}


class Link(NamedTuple):
    """The state of the transport."""

    connected: bool = True
    sending: bool = False  # A message to rank 0 still needs this process in order to get through.
    trouble: str = ""  # Why messages are not getting through, if it knows.
    broken: bool = False  # They never will again.


class Machine(abc.ABC):
    """One rank's side of the protocol. Tell it what has happened, call `advance`, and carry out the effects."""

    def __init__(self, rank: int, size: int, timeout: float, period: float | None) -> None:
        """With a `period`, rounds begin by themselves, that many seconds apart."""
        self.rank, self.state = rank, State.JOINING
        self._timeout, self._period = timeout, period
        self._ranks: Sequence[int] = range(size)
        self._place = place_in_tree(self._ranks, rank)
        self._round = 0
        self._flushes: deque[Batch] = deque()  # Each is kept until it is known to be written.
        self._fetching = False
        self._parting: Batch | None = None  # Set once this rank wants to leave.
        self._failure: Blame | None = None  # Set if that is because of an exception.
        self._patient = True
        self._stall_limit = math.inf
        self._due = math.inf  # The next automatic round.
        self._now = self._since = math.nan  # `_since` is when the present wait began.
        self._link = Link()
        self._warned = self._tidy = False
        self._effects: list[Effect] = []

    @property
    def automatic(self) -> bool:
        return self._period is not None and self._round >= OPENING_ROUNDS

    @property
    def children(self) -> Collection[int]:
        return self._place.children.keys()

    def fetching(self) -> None:
        """A flush was called, but its records are still on a device."""
        self._fetching = True

    def flush(self, batch: Batch) -> None:
        self._fetching = False
        self._flushes.append(batch)

    def hurry(self) -> None:
        """With automatic flushing: begin the next round soon."""
        self._due = min(self._due, self._now + limits.SOON)

    def close(self, parting: Batch, *, patient: bool = True, timeout: float = math.inf) -> None:
        """Leave in good order. A rank that is not `patient` does not stay until its earlier flushes are written."""
        self._fetching = False
        self._parting = merge_batches([self._parting or {}, parting])
        self._patient &= patient
        self._timeout = min(self._timeout, timeout)

    def abandon(self, parting: Batch, blame: Blame) -> None:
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
            self._since = now
        before = None
        while self.state not in (before, State.ENDED):
            before = self.state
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
    def _is_overdue(self) -> bool:
        """Whether it is time to find out who is missing."""
        return self._waited > min(limits.WARN_AFTER, self._timeout) / 2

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
        elif self._should_warn():
            self._warn_of_waiting("the other ranks")

    def _begin_round(self, wanted: bool) -> None:
        """From IDLE or FETCHING. `wanted` says that another rank has begun an automatic round."""
        if self._flushes or self._parting is not None:
            self._enter(State.GATHERING)
            return
        if self.automatic and not self._fetching and (wanted or self._now >= self._due):
            self._fetching = True
            self._effects.append(Collect())
        if self._fetching and self.state is State.IDLE:
            self._enter(State.FETCHING)
        elif self._fetching and self._should_warn():
            self._effects.append(Warn(f"rank {self.rank} {DEVICE_STALL} for {limits.WARN_AFTER:g} s"))

    def _next_round(self, left: Iterable[int]) -> None:
        self._round += 1
        self._due = self._now + (self._period or math.inf)
        if gone := set(left) - {self.rank}:
            self._ranks = [rank for rank in self._ranks if rank not in gone]
            self._place = place_in_tree(self._ranks, self.rank)
        self._enter(State.IDLE)

    def _send(self, ranks: Iterable[int], message: Message) -> None:
        if receivers := list(ranks):
            self._effects.append(Send(receivers, message))

    def _should_warn(self) -> bool:
        """True once in each long wait."""
        due = self._waited > limits.WARN_AFTER and not self._warned
        self._warned |= due
        return due

    def _warn_of_waiting(self, awaited: str | Iterable[int], cause: str = "") -> None:
        who = awaited if isinstance(awaited, str) else name_ranks(awaited)
        waiting = f"rank {self.rank} has waited {limits.WARN_AFTER:g} s for {who}"
        self._effects.append(Warn(f"{waiting}, and gives up after {self._timeout:g} s. {cause or self._advice()}"))

    def _missed_deadline(self) -> str:
        if self._link.trouble:
            return f"could not be reached: {self._link.trouble}"
        return f"did not arrive within {self._timeout:g} s. {self._advice()}"

    def _advice(self) -> str:
        if self._round == 0:
            return "Every rank must construct the Summary: do not put it under `if rank == 0:`."
        if self._round < OPENING_ROUNDS:
            return "Rank 0 has not opened the log: its disk, or its import of tensorboardX, may be stalled."
        if self.automatic:
            return "The process may be stopped, or in a call that never releases the GIL."
        return "Every rank must call flush() and close(), unless the Summary has flush_secs=."
