"""Brings every rank's records to rank 0, and never waits without a bound.

A flush is a round. Reports are merged up a tree of the ranks still in the job; rank 0 writes; its verdict goes back
down. When a rank is slow, leaves or fails, rank 0 holds a roll call instead: those it has not heard from report to it
directly. So it learns exactly who is missing, and no rank's records are stuck behind another rank.
"""

from .member import Member
from .role import Role
from .root import Root

__all__ = ["Member", "Role", "Root"]
