"""What the state machine asks its driver to do."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from .messages import Blame, Load, Message, Reply


class Send(NamedTuple):
    """A message to send to each of these ranks."""

    ranks: Sequence[int]
    message: Message


class Collect(NamedTuple):
    """The request to hand in what is pending, with `Machine.offer`."""


class Write(NamedTuple):
    """A round's merged records, for rank 0 to write or to hold. The driver then calls `Root.written`."""

    load: Load
    flushed: int  # How many flushes all ranks have made.
    awaited: int  # The latest that a program waits for.
    ranks: int  # How many have not closed.
    silent: Sequence[int]  # Those of them that have not answered.
    blame: Blame  # If there is any, the job may be killed at any moment.
    last: bool


class Settled(NamedTuple):
    """The end of a round, and with it of the flushes that all ranks have made."""

    flushed: int
    blame: Blame
    replies: dict[int, Reply]


class Silence(NamedTuple):
    """The news that rank 0 has not answered for so long."""

    seconds: float


class Warn(NamedTuple):
    """A warning for the user."""

    message: str


class Ended(NamedTuple):
    """The end of this rank's part in the job."""

    blame: Blame
    tidy: bool  # No other rank will send here again.


Effect: TypeAlias = Send | Collect | Write | Settled | Silence | Warn | Ended
