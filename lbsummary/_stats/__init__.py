"""Plain values with an associative merge. Nothing here knows of tensors, ranks or files."""

from .histogram import EMPTY_HISTOGRAM, MOST_BINS, Histogram
from .measurement import Measurement, Need
from .moments import Moments
from .selection import USUAL, Selection, selection_of
from .statistics import STATISTICS

__all__ = [
    "EMPTY_HISTOGRAM",
    "MOST_BINS",
    "STATISTICS",
    "USUAL",
    "Histogram",
    "Measurement",
    "Moments",
    "Need",
    "Selection",
    "selection_of",
]
