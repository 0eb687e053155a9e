"""Finds anomalies in layers' statistics, and draws them by layer and step. It knows no framework and does no I/O."""

from .analysis import MOST_SKIPPED, Analysis
from .findings import Anomaly, Finding
from .plugin import Overview
from .tags import Tensor, tensor_of

__all__ = ["MOST_SKIPPED", "Analysis", "Anomaly", "Finding", "Overview", "Tensor", "tensor_of"]
