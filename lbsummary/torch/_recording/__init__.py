"""The full record of a step: the statistics of each weight, gradient, activation, update and optimizer state."""

from .masks import checked_masks
from .recording import Recording

__all__ = ["Recording", "checked_masks"]
