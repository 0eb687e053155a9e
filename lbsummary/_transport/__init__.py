"""The transports, which move bytes between ranks: over MPI, over torch.distributed, or nowhere."""

from .base import Transport
from .choice import SELF_BY_DEFAULT, is_said_self, members_of, open_transport, place_in

__all__ = ["SELF_BY_DEFAULT", "Transport", "is_said_self", "members_of", "open_transport", "place_in"]
