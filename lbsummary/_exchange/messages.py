"""The messages of a round."""

import marshal
from typing import NamedTuple, TypeAlias

Blame: TypeAlias = dict[int, str]  # What went wrong with which rank.
Note: TypeAlias = tuple[str, str]


class Report(NamedTuple):
    """Records on their way to rank 0."""

    round: int
    direct: bool  # The sender's own records, past the tree. Otherwise those of its whole subtree.
    records: bytes
    leaving: tuple[int, ...]
    blame: Blame


class Nudge(NamedTuple):
    """Asks rank 0 whether it is in this round, so that it is not blamed for the rank that it awaits."""

    round: int


class RollCall(NamedTuple):
    """Rank 0 is in this round."""

    round: int
    wanted: bool  # It lacks the receiver's records.


class Verdict(NamedTuple):
    """The round is over, and what arrived is written."""

    round: int
    blame: Blame
    left: tuple[int, ...] = ()
    relay: bool = True  # To be passed down the tree.
    tidy: bool = True  # No other message of this round is under way.
    counted: bool = True  # The receiver's records were among those written.
    final: bool = False  # Rank 0 takes nothing more from the receiver.
    note: Note | None = None


Message: TypeAlias = Report | Nudge | RollCall | Verdict
_TYPES = (Report, Nudge, RollCall, Verdict)


def pack(message: Message) -> bytes:
    return marshal.dumps((_TYPES.index(type(message)), tuple(message)))


def unpack(data: bytes) -> Message:
    code, fields = marshal.loads(data)
    message: Message = _TYPES[code](*fields)
    return message
