"""The overview: rules that find anomalies, and the cards that show them. It knows no framework and does no I/O.

`Overview` is its plug-in on rank 0, for `watch` and for a plain Summary. `lbsummary show` feeds an `Analysis` itself.
"""

from .analysis import Analysis
from .findings import Anomaly
from .plugin import Overview
from .rules.spikes import MOST_SKIPPED
from .tags import Tensor, tensor_of

__all__ = ["MOST_SKIPPED", "Analysis", "Anomaly", "Overview", "Tensor", "tensor_of"]
