"""What the state machine asks its driver to do."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from .._records import Batch
from .messages import Blame, Message, Reply


class Send(NamedTuple):
    ranks: Sequence[int]
    message: Message


class Collect(NamedTuple):
    """With automatic flushing: hand in what is pending, with `Machine.flush`."""


class Write(NamedTuple):
    """On rank 0: write these merged flushes in order, and then call `Root.written`."""

    batches: list[Batch]
    complete: bool  # Every rank that is still in the job was heard.
    urgent: bool  # A rank has failed, so the job may be killed at any moment.
    last: bool
    deserted: bool = False  # It is the last, and every other rank has left too: no part of any point can follow.


class Settled(NamedTuple):
    """A round is over, and with it this rank's oldest `flushes`."""

    flushes: int
    blame: Blame
    replies: dict[int, Reply]


class Warn(NamedTuple):
    message: str


class Ended(NamedTuple):
    """This rank takes part in no more rounds."""

    blame: Blame
    tidy: bool  # No other rank will send here again.


Effect: TypeAlias = Send | Collect | Write | Settled | Warn | Ended
