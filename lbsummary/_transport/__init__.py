"""Moves bytes between ranks: over MPI, over torch.distributed, or nowhere."""

from .base import Transport
from .choice import MPI_REMEDY, default_comm, open_transport, place_in

__all__ = ["MPI_REMEDY", "Transport", "default_comm", "open_transport", "place_in"]
