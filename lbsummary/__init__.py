"""Exact statistics of distributed tensors, written to TensorBoard by rank 0."""

from ._base.errors import NonFiniteError, RankError, SummaryError, SummaryWarning
from ._dropin import SummaryWriter
from ._summary import DummySummary, Summary

__all__ = ["DummySummary", "NonFiniteError", "RankError", "Summary", "SummaryError", "SummaryWarning", "SummaryWriter"]
__version__ = "0.4.0"

for _public in (DummySummary, NonFiniteError, RankError, Summary, SummaryError, SummaryWarning, SummaryWriter):
    _public.__module__ = __name__  # Tracebacks and pickles name the place that stays.
