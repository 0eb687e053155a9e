"""The protocol that brings every rank's records to rank 0 exactly once. `machine` has its theory of operation."""

from .machine import Link, Machine, State
from .member import Member
from .root import Root

__all__ = ["Link", "Machine", "Member", "Root", "State"]
