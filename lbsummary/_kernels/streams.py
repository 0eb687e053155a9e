"""Every call into CUDA's streams and events. ROCm builds of torch answer to the same names."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Queue(NamedTuple):
    """Where torch puts a thread's operations on a device. They run in the order in which they were queued."""

    device: torch.device
    stream: Any = None  # None for a device that is not CUDA.

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Make this the thread's device and stream. Triton launches on those, wherever its arguments lie."""
        if self.stream is None:
            yield
        else:
            with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
                yield

    def mark(self) -> Any:
        """An event that follows all that is queued so far. Waiting for it sleeps, and leaves the core to training."""
        if self.stream is None:
            return _Passed()
        event = torch.cuda.Event(blocking=True)
        event.record(self.stream)
        return event

    def upload(self, tensor: Tensor) -> Tensor:
        """Only a copy from pinned memory never waits. Torch keeps that memory until the copy has run."""
        if self.stream is None:
            return tensor
        with self.entered():
            return tensor.pin_memory().to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> tuple[Tensor, Any]:
        """A tensor in pinned host memory, and the event after which it holds the values."""
        with self.entered():
            return tensor.to("cpu", non_blocking=True), self.mark()


class _Passed:
    """The event of the CPU, whose operations have run when they return."""

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


def current_queue(device: torch.device) -> Queue:
    """This thread's queue on the device. Raises ValueError while a CUDA graph is being captured on it."""
    if not has_streams(device):
        return Queue(device)
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            raise ValueError(
                "a tensor cannot be recorded during CUDA graph capture, as a replay would log nothing: "
                "keep the tensor, and record it after graph.replay()"
            )
        return Queue(device, torch.cuda.current_stream(device))


def has_streams(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_initialized()  # A fake tensor may name a GPU that is not there.


def joined_on_host(parts: Sequence[Tensor], events: Iterable[Any]) -> Tensor:
    """Vectors that are finished after `events`, end to end, in one copy. Its own stream lets it pass later work."""
    queue = _side_queue(parts[0].device)
    with queue.entered():  # Also for the waits: a new thread is on GPU 0, where CUDA could take memory for a context.
        for event in events:
            event.synchronize()
        joined, arrival = queue.download(torch.cat(list(parts)))
        arrival.synchronize()
    return joined


def polled(queue: Queue, tensor: Tensor) -> Callable[[], Tensor | None]:
    """Start a copy to the host. The function gives None until it has arrived, and never waits."""
    copy, arrival = queue.download(tensor)
    return lambda: copy if arrival.query() else None


@functools.cache
def _side_queue(device: torch.device) -> Queue:
    return Queue(device, torch.cuda.Stream(device, priority=-1) if has_streams(device) else None)
