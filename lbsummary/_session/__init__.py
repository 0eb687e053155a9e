"""A Summary's life on one rank: open, record, flush, close."""

from .null import NullRecorder, NullSession
from .recorder import Recorder
from .session import Session

__all__ = ["NullRecorder", "NullSession", "Recorder", "Session"]
