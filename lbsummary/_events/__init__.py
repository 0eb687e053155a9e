"""Rank 0's log: merged records become TensorBoard events in files. Importing this imports tensorboardX."""

from .writer import Writer

__all__ = ["Writer"]
