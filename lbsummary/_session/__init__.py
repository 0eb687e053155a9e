"""A Summary's life on one rank: open, record, flush, close."""

from .recorder import NullRecorder, Recorder
from .session import NullSession, Session

__all__ = ["NullRecorder", "NullSession", "Recorder", "Session"]
