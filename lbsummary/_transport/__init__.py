"""The transports, which move bytes between ranks: over MPI, over torch.distributed, or nowhere."""

from .base import Transport
from .choice import open_transport, place_in

__all__ = ["Transport", "open_transport", "place_in"]
