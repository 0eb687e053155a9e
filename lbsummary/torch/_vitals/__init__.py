"""The vital signs of every step. Taking them never waits for a device.

After the all-reduce every rank has the same gradients, so the parameters' norms can name a layer, but no rank. For that
there are *local signs*.
"""

from .probe import SUBJECT, VitalSigns
from .signs import LOSS_NOTES

__all__ = ["LOSS_NOTES", "SUBJECT", "VitalSigns"]
