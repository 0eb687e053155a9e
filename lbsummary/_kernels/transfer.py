"""Brings results from a device to the host: all that are waiting, in one copy, when the first is asked for."""

from __future__ import annotations

import collections
import itertools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .interface import Later
from .streams import Queue, joined_on_host

_tickets = itertools.count()


class _Parcel:
    """One result: bytes on its device until it is delivered, and on the host from then on."""

    def __init__(self, result: Tensor, queue: Queue) -> None:
        self.item_size, self.queue = result.element_size(), queue
        self.content: Any = result.view(-1).view(torch.uint8)
        # Drawn after the work is queued and before the event is. So on each stream, the event of the highest ticket
        # follows the work of all lower ones, however the threads were interleaved.
        self.ticket = next(_tickets)
        self.event = queue.mark()

    @property
    def delivered(self) -> bool:
        return isinstance(self.content, np.ndarray)


class _Outbox:
    """The parcels of one device. Only fetching takes the lock, so a recording call never waits for a copy."""

    def __init__(self) -> None:
        # Weak, so that a result which nobody will fetch gives its memory back.
        self.waiting: collections.deque[weakref.ref[_Parcel]] = collections.deque()
        self._lock = threading.RLock()

    def fetch(self, parcel: _Parcel) -> NDArray[np.uint8]:
        if not parcel.delivered:
            with self._lock:
                if not parcel.delivered:
                    # Named outright, since a delivery that was interrupted has taken it off the list.
                    _deliver({parcel, *self._take_waiting()})
        content: NDArray[np.uint8] = parcel.content
        return content

    def _take_waiting(self) -> Iterator[_Parcel]:
        for _ in range(len(self.waiting)):
            if self.waiting and (parcel := self.waiting.popleft()()) is not None:
                yield parcel


_outboxes: dict[torch.device, _Outbox] = {}


def post(result: Tensor, queue: Queue) -> Later[NDArray[np.uint8]]:
    """The bytes of a plain, contiguous tensor that `queue` is computing, and that nothing will write afterwards."""
    outbox = _outboxes.get(queue.device) or _outboxes.setdefault(queue.device, _Outbox())
    parcel = _Parcel(result, queue)
    outbox.waiting.append(weakref.ref(parcel))
    return Later(lambda: outbox.fetch(parcel), result.nbytes)


def is_plain(tensor: Tensor) -> bool:
    """Whether the elements lie in CUDA or host memory as the strides say. Not so in a subclass, or inside vmap."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or not (tensor.is_cuda or tensor.is_cpu):
        return False
    try:
        return tensor.untyped_storage().data_ptr() != 0 and not tensor.is_neg()
    except RuntimeError:
        return False


def _deliver(parcels: set[_Parcel]) -> None:
    # Beside a busy thread, each call into torch may wait milliseconds for the GIL. So this makes none for each parcel.
    by_ticket = sorted(parcels, key=lambda parcel: parcel.ticket)
    ordered = sorted(by_ticket, key=lambda parcel: -parcel.item_size)  # Each then starts aligned for its type.
    # Those that are here already were delivered on their own, or by a signal handler that flushed just now.
    contents = {parcel: content for parcel in ordered if isinstance(content := parcel.content, Tensor)}
    if not contents:
        return
    last_events = {parcel.queue: parcel.event for parcel in by_ticket}.values()
    joined, start = joined_on_host(list(contents.values()), last_events).numpy(), 0
    for parcel, content in contents.items():
        parcel.content = joined[start : (start := start + content.numel())]
