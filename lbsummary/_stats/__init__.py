"""Plain values with an associative merge. Nothing here knows of tensors, ranks or files."""

from .histogram import EMPTY_HISTOGRAM, MOST_BINS, Histogram
from .measurement import Measurement, Need
from .moments import Moments
from .statistics import STATISTICS

__all__ = ["EMPTY_HISTOGRAM", "MOST_BINS", "STATISTICS", "Histogram", "Measurement", "Moments", "Need"]
