"""What the state machine asks its driver to do."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from .._records import Batch
from .messages import Blame, Message, Reply


class Send(NamedTuple):
    """A message to send to each of these ranks."""

    ranks: Sequence[int]
    message: Message


class Collect(NamedTuple):
    """The clock's request to hand in what is pending, with `Machine.flush`."""


class Write(NamedTuple):
    """Merged flushes for rank 0 to write in order. The driver then calls `Root.written`."""

    batches: list[Batch]
    complete: bool  # Every rank that is still in the job was heard.
    urgent: bool  # A rank has failed, so the job may be killed at any moment.
    last: bool
    deserted: bool = False  # It is the last, and every other rank has left too: no part of any point can follow.


class Settled(NamedTuple):
    """The end of a round, and with it of this rank's oldest `flushes`."""

    flushes: int
    blame: Blame
    replies: dict[int, Reply]


class Warn(NamedTuple):
    """A warning for the user."""

    message: str


class Ended(NamedTuple):
    """The end of this rank's part in the job."""

    blame: Blame
    tidy: bool  # No other rank will send here again.


Effect: TypeAlias = Send | Collect | Write | Settled | Warn | Ended
