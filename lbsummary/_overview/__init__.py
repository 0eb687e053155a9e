"""The overview: rules that find anomalies, and the cards that show them. It knows no framework.

An `Analysis` takes `Observation`s and shows them to the rules. `Overview` is the plug-in on rank 0 that makes those of
a running job's records, and `lbsummary show` makes them of a log.
"""

from .analysis import Analysis
from .findings import Anomaly
from .observations import Observation
from .plugin import Overview
from .rules.nonfinite import does_harm
from .tags import Tensor, tensor_of

__all__ = ["Analysis", "Anomaly", "Observation", "Overview", "Tensor", "does_harm", "tensor_of"]
