"""Watch a PyTorch model, sharded or not, and find the rank and layer of its first NaN."""

from .._base.errors import NonFiniteError
from .._overview import Anomaly
from . import _compat  # noqa: F401  First, as an old torch would fail obscurely in the other imports.
from ._nan import NonFinite
from ._taps import tap
from ._watcher import Watcher, watch

__all__ = ["Anomaly", "NonFinite", "NonFiniteError", "Watcher", "tap", "watch"]
