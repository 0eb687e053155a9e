"""Brings every rank's records to rank 0, exactly once, and never waits without a bound.

The protocol is a state machine with no I/O and no clock: `Root` on rank 0 and `Member` elsewhere. It works in rounds.
Reports are merged up a tree of the ranks that are still in the job, rank 0 writes, and its verdict goes back down. When
a rank is slow, leaves or fails, rank 0 holds a roll call, and those that it has not heard from report to it directly.
So it learns exactly who is missing, and no rank's records are stuck behind another rank.
"""

from .machine import Link, Machine, State
from .member import Member
from .root import Root

__all__ = ["Link", "Machine", "Member", "Root", "State"]
