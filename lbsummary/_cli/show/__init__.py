"""`lbsummary show`: runs in the terminal, from the event files of any writer. Importing this imports tensorboardX."""

from .command import show

__all__ = ["show"]
