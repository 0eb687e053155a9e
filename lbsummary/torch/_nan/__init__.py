"""The search for the job's first NaN or Inf: each rank checks its tensors, and rank 0 picks the earliest finding."""

from .search import Search
from .verdicts import NonFinite

__all__ = ["NonFinite", "Search"]
