"""What rank 0 and the other ranks share: the tree, the clock and the link."""

import abc
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from .._base.errors import RankError, name_ranks
from .._base.notices import Notices
from .._records import Batch
from .._transport import Transport
from . import messages
from .messages import Blame, Message, Note
from .tree import place_in_tree

WARN_AFTER = 60.0
PATIENCE = 3.0  # How long a rank that leaves stays for the verdict.
HURRY = 1.5  # How long rank 0 waits once a rank has failed: it must write before that rank's exit ends the job.

_SPIN = 0.0003
_LINGER = 0.5
_yield_core: Callable[[], None] = getattr(os, "sched_yield", lambda: time.sleep(0))


class Role(abc.ABC):
    """One rank's side of the exchange."""

    def __init__(self, transport: Transport, timeout: float, notices: Notices) -> None:
        self.timeout = timeout
        self.rank = transport.rank
        self._transport, self._notices = transport, notices
        self._round = 0
        self._ranks: Sequence[int] = range(transport.size)
        self._place = place_in_tree(self._ranks, self.rank)
        self._error: RankError | None = None  # The last one raised here.
        self._connected = self._tidy = False
        self._done = True  # Whether this rank is outside all rounds: not yet connected, or gone.

    @abc.abstractmethod
    def share(self, note: Note | None, final: bool) -> Note:
        """Rank 0's note, on every rank. If it is `final`, no round follows."""

    @abc.abstractmethod
    def flush(self, batch: Batch) -> None:
        """Return once all ranks' records are written."""

    @abc.abstractmethod
    def close(self, batch: Batch) -> None:
        """Leave the job in good order."""

    @abc.abstractmethod
    def abandon(self, batch: Batch, error: BaseException) -> None:
        """Leave within seconds because of `error`, even from the middle of a round."""

    def join(self) -> None:
        """Wait for all ranks to construct their Summary."""
        others = name_ranks(rank for rank in self._ranks if rank != self.rank)
        awaited = others if len(self._ranks) == 2 else f"at least one of {others}"
        warned = False
        for waited in self._polling():
            if self._transport.connect():
                break
            if waited > self.timeout:
                message = f"{awaited} did not arrive within {self.timeout:g} s. {self._advice()}"
                raise RankError(message, set(self._ranks) - {self.rank})
            if waited > WARN_AFTER and not warned:
                warned = self._warn_of_waiting(awaited)
        self._connected, self._done = True, False
        self.flush({})

    def disconnect(self) -> None:
        if self._connected:
            for waited in self._polling():
                for _ in self._arrivals():
                    self._tidy = False
                if not self._transport.busy() or waited > _LINGER:
                    break
        self._transport.close(self._tidy)

    def _polling(self) -> Iterator[float]:
        """The seconds since the start, with pauses that grow: ranks may share cores."""
        start, waited = time.monotonic(), 0.0
        while True:
            yield waited
            if waited < _SPIN:
                _yield_core()
            else:
                time.sleep(min(waited / 16, self._transport.longest_nap))
            waited = time.monotonic() - start

    def _arrivals(self) -> Iterator[tuple[int, Message]]:
        while (arrival := self._transport.receive()) is not None:
            yield arrival[0], messages.unpack(arrival[1])

    def _send(self, ranks: Iterable[int], message: Message) -> None:
        data = b""
        for rank in ranks:
            data = data or messages.pack(message)
            self._transport.send(rank, data)

    def _next_round(self, left: Iterable[int]) -> None:
        self._round += 1
        if gone := set(left) - {self.rank}:
            self._ranks = [rank for rank in self._ranks if rank not in gone]
            self._place = place_in_tree(self._ranks, self.rank)

    def _is_overdue(self, waited: float) -> bool:
        """Whether it is time to find out who is missing."""
        return waited > min(WARN_AFTER, self.timeout) / 2

    def _advice(self) -> str:
        if self._round == 0:
            return "Every rank must construct the Summary: do not put it under `if rank == 0:`."
        return "Every rank must call flush() and close()."

    def _missed_deadline(self) -> str:
        return self._transport.broken or f"did not arrive within {self.timeout:g} s. {self._advice()}"

    def _warn_of_waiting(self, awaited: str) -> bool:
        self._notices.warn(
            f"rank {self.rank} has waited {WARN_AFTER:g} s for {awaited}, and gives up after {self.timeout:g} s. "
            + self._advice()
        )
        return True

    def _blame_for(self, error: BaseException) -> Blame:
        """Nobody new, if the error only passes on what other ranks did."""
        if error is self._error:
            return {}
        return {self.rank: f"left by an exception ({_describe(error)})"}

    def _rank_error(self, blame: Blame) -> RankError:
        by_cause: dict[str, list[int]] = {}
        for rank, cause in sorted(blame.items()):
            by_cause.setdefault(cause, []).append(rank)
        causes = [f"{name_ranks(ranks)} {cause}" for cause, ranks in by_cause.items()]
        self._error = RankError("; ".join(causes[:4]), blame)
        return self._error


def _describe(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {str(error)[:200]}".removesuffix(": ")
    except Exception:
        return type(error).__name__
