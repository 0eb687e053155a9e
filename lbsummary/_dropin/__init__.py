"""SummaryWriter: the calls of tensorboardX's and torch's writers, over a Summary that flushes by itself."""

from .writer import SummaryWriter

__all__ = ["SummaryWriter"]
