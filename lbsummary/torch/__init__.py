"""Watch a PyTorch model, sharded or not, and find the rank and layer of its first NaN."""

from ._judge import NonFinite
from ._watcher import Watcher, watch

__all__ = ["NonFinite", "Watcher", "watch"]
