"""The way of pending records through the exchange and into the file, on threads that no signal handler interrupts."""

from .drivers import start_driver
from .endings import Failure, Incident
from .engine import Clock, Engine
from .pending import Action, Rekeyed, Request
from .plugins import Answer, Plugin
from .publisher import Publisher

__all__ = [
    "Action",
    "Answer",
    "Clock",
    "Engine",
    "Failure",
    "Incident",
    "Plugin",
    "Publisher",
    "Rekeyed",
    "Request",
    "start_driver",
]
