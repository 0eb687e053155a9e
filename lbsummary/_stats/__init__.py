"""Plain values with an associative merge. Nothing here knows of tensors, ranks or files."""

from .histogram import EMPTY_HISTOGRAM, MOST_BINS, Histogram
from .measurement import Measurement, Need
from .moments import Moments
from .statistics import STATISTICS, USUAL, Selection, selection_of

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
