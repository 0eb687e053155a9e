"""Moves pending records through the exchange and into the file, on threads that no signal handler can interrupt."""

from .drivers import BackgroundDriver, BlockingDriver, Driver, start_driver
from .engine import Engine
from .listeners import Listener, Listeners, Observer
from .pending import Action, Pending, Rekeyed, Request
from .publisher import Publisher

__all__ = [
    "Action",
    "BackgroundDriver",
    "BlockingDriver",
    "Driver",
    "Engine",
    "Listener",
    "Listeners",
    "Observer",
    "Pending",
    "Publisher",
    "Rekeyed",
    "Request",
    "start_driver",
]
