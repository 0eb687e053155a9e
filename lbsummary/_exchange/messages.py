"""What the ranks say to each other."""

from __future__ import annotations

import marshal
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._base.ranges import Ranges, joined
from .._records import Batch, merge_batches, wire

Blame: TypeAlias = dict[int, str]  # What went wrong with which rank.
Reply: TypeAlias = dict[str, Any]  # What rank 0 tells all ranks about one flush, in plain values.
Load: TypeAlias = dict[int, Batch]  # Records, by the number of flushes that their rank had made before them.
Packed: TypeAlias = dict[int, bytes]  # The same on the wire.

CLOSED = 2**62  # The number of flushes of a rank that leaves, for which no flush need wait.


class Flushes(NamedTuple):
    """How many flushes some ranks have made."""

    least: int = CLOSED
    most: int = 0
    awaited: int = 0  # The latest that a program waits for.
    behind: dict[str, Ranges] = {}  # noqa: RUF012  The ranks that have made the least, by their excuse.

    @classmethod
    def merge(cls, parts: Sequence[Flushes]) -> Flushes:
        least = min(part.least for part in parts)
        behind: dict[str, Ranges] = {}
        for part in parts:
            if part.least == least:
                for excuse, ranks in part.behind.items():
                    behind[excuse] = joined([behind.get(excuse, ()), ranks])
        return cls(least, max(part.most for part in parts), max(part.awaited for part in parts), behind)


class Report(NamedTuple):
    """Records on their way to rank 0."""

    round: int
    direct: bool  # The sender's own records, past the tree. Otherwise those of its whole subtree.
    load: Packed
    flushes: tuple[Any, ...]  # The fields of `Flushes`.
    leaving: tuple[int, ...]  # The ranks for which this is the last round.


class Farewell(NamedTuple):
    """All that a rank still holds, as it leaves without waiting for a round."""

    round: int
    offered: Packed  # What it has reported in that round, which may be written already.
    rest: Packed
    blame: Blame


class Nudge(NamedTuple):
    """A request for the round, and a question to rank 0 of what it is doing."""

    round: int


class Status(NamedTuple):
    """Why rank 0 has not answered yet, so that the right cause is blamed."""

    round: int
    stall: str  # Empty if it waits for other ranks.
    seconds: float


class Summons(NamedTuple):
    """The news that the clock has struck. It is passed down the tree."""

    round: int


class RollCall(NamedTuple):
    """Rank 0's request for the receiver's own records, which it lacks."""

    round: int


class Verdict(NamedTuple):
    """Rank 0's word that the round is over, and that it has what arrived."""

    round: int
    flushed: int  # How many flushes all ranks have made. Those are written.
    blame: Blame
    replies: dict[int, Reply]  # By the flush's number, which counts from 1. Under 0 is what belongs to none.
    left: tuple[int, ...] = ()
    relay: bool = True  # To be passed down the tree.
    tidy: bool = True  # No other message of this round is under way.
    counted: bool = True  # The receiver's records were among those that arrived.
    final: bool = False  # Rank 0 takes nothing more from the receiver.


Message: TypeAlias = Report | Farewell | Nudge | Status | Summons | RollCall | Verdict
_TYPES = (Report, Farewell, Nudge, Status, Summons, RollCall, Verdict)


def pack(message: Message) -> bytes:
    return marshal.dumps((_TYPES.index(type(message)), tuple(message)))


def unpack(data: bytes) -> Message:
    code, fields = marshal.loads(data)
    message: Message = _TYPES[code](*fields)
    return message


def encode(load: Load) -> Packed:
    return {flushes: wire.encode(batch) for flushes, batch in load.items() if batch}


def decode(packed: Packed) -> Load:
    return {flushes: wire.decode(data) for flushes, data in packed.items()}


def merge_loads(loads: Iterable[Load]) -> Load:
    gathered: dict[int, list[Batch]] = {}
    for load in loads:
        for flushes, batch in load.items():
            gathered.setdefault(flushes, []).append(batch)
    return {flushes: merge_batches(batches) for flushes, batches in gathered.items()}
