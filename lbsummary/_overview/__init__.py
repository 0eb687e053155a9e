"""The overview: rules that find anomalies, and the cards that show them. It knows no framework and does no I/O.

`Overview` is its plug-in on rank 0, for `watch` and for a plain Summary. `lbsummary show` feeds an `Analysis` itself.
"""

from .analysis import Analysis
from .findings import Anomaly
from .harm import does_harm
from .plugin import Overview
from .tags import Tensor, tensor_of

__all__ = ["Analysis", "Anomaly", "Overview", "Tensor", "does_harm", "tensor_of"]
