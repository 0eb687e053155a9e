"""Finds anomalies in layers' statistics, and draws them by layer and step. It knows no framework and does no I/O."""

from .analysis import Analysis
from .findings import Anomaly, Finding
from .tags import Tensor, tensor_of

__all__ = ["Analysis", "Anomaly", "Finding", "Tensor", "tensor_of"]
