"""What the ranks say to each other."""

import marshal
from typing import Any, NamedTuple, TypeAlias

Blame: TypeAlias = dict[int, str]  # What went wrong with which rank.
Reply: TypeAlias = dict[str, Any]  # What rank 0 tells all ranks about one flush, in plain values.


class Report(NamedTuple):
    """Records on their way to rank 0."""

    round: int
    direct: bool  # The sender's own records, past the tree. Otherwise those of its whole subtree.
    flushes: list[bytes]  # The oldest unwritten ones, at least one. The round takes as many as every rank offers.
    leaving: tuple[int, ...]  # The ranks for which this is the last round.
    parting: bytes  # What those recorded after their last flush.


class Farewell(NamedTuple):
    """All that a rank still holds, as it leaves without waiting for a round. Some of it may be written already."""

    first: int  # The number of the first of these flushes.
    flushes: list[bytes]
    parting: bytes
    failed: bool
    blame: Blame


class Nudge(NamedTuple):
    """A question to rank 0 of what it is doing. With automatic flushing, it also asks for the round to begin."""

    round: int


class Status(NamedTuple):
    """Why the sender has not answered yet, so that the right cause is blamed."""

    round: int
    stall: str  # Empty if it waits for other ranks.
    seconds: float


class Summons(NamedTuple):
    """The news that an automatic round has begun. It is passed down the tree."""

    round: int


class RollCall(NamedTuple):
    """Rank 0's request for the receiver's own records, which it lacks."""

    round: int


class Verdict(NamedTuple):
    """Rank 0's word that the round is over, and that what arrived is written."""

    round: int
    flushes: int  # How many the round took.
    blame: Blame
    replies: dict[int, Reply]  # By the flush's place in the round.
    left: tuple[int, ...] = ()
    relay: bool = True  # To be passed down the tree.
    tidy: bool = True  # No other message of this round is under way.
    counted: bool = True  # The receiver's records were among those written.
    final: bool = False  # Rank 0 takes nothing more from the receiver.


Message: TypeAlias = Report | Farewell | Nudge | Status | Summons | RollCall | Verdict
_TYPES = (Report, Farewell, Nudge, Status, Summons, RollCall, Verdict)


def pack(message: Message) -> bytes:
    return marshal.dumps((_TYPES.index(type(message)), tuple(message)))


def unpack(data: bytes) -> Message:
    code, fields = marshal.loads(data)
    message: Message = _TYPES[code](*fields)
    return message
