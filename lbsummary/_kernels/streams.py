"""Every call into CUDA's streams and events, and the copy of results to the host. ROCm answers to the same names.

A step's small results set out for the host in one copy when it ends, so that they survive an error of the device. Any
other stays until one is asked for. All that are waiting then come in one copy.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .interface import Later

_SMALL_RESULT, _MOST_BYTES_AT_ONCE = 2**16, 2**24
_numbers = itertools.count()


class Queue(NamedTuple):
    """A queue is a device and one of its streams. Operations run in the order in which they were queued."""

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
    refuse_capture(device)
    return Queue(device, torch.cuda.current_stream(device))


def refuse_capture(device: torch.device) -> None:
    """Raises ValueError while a CUDA graph is being captured on this thread's stream. Call it before queueing work."""
    if not has_streams(device):
        return
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            raise ValueError(
                "a tensor cannot be recorded during CUDA graph capture, as a replay would log nothing: "
                "keep the tensor, and record it after graph.replay()"
            )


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


class _Copy:
    """A copy on its way to the host. After an error no call to CUDA answers, so its last byte says if it came."""

    def __init__(self, parts: Sequence[Tensor], queue: Queue) -> None:
        with queue.entered():
            joined = torch.cat([*parts, parts[0].new_ones(1)])
            host = torch.empty(len(joined), dtype=torch.uint8, device="cpu", pin_memory=queue.stream is not None)
            self._bytes: NDArray[np.uint8] = host.numpy()
            self._bytes[-1] = 0
            host.copy_(joined, non_blocking=True)
            self._queue, self._arrival = queue, queue.mark()

    def fetch(self) -> NDArray[np.uint8]:
        if self._arrival is not None:
            try:
                with self._queue.entered():
                    self._arrival.synchronize()
            except RuntimeError:
                if not self._bytes[-1]:
                    raise
            self._arrival = None
        return self._bytes


class _Result:
    """One result, as bytes: on its device until it is copied, and on the host from then on."""

    def __init__(self, tensor: Tensor, queue: Queue) -> None:
        self.size, self.item_size, self.queue = tensor.nbytes, tensor.element_size(), queue
        self.content: Any = tensor.view(-1).view(torch.uint8)
        # Drawn after the work is queued and before the event is. So on each stream, the event of the highest number
        # follows the work of all lower ones, however the threads were interleaved.
        self.number = next(_numbers)
        self.event: Any = None
        self.start = 0  # Where it begins in `copy`. It is set first, as another thread may be fetching.
        self.copy: _Copy | None = None  # The one that brings it.

    @property
    def is_on_host(self) -> bool:
        return isinstance(self.content, np.ndarray)


class _Waiting:
    """The results that wait on one device. Only fetching takes the lock, so a recording call never waits for a copy."""

    def __init__(self) -> None:
        # Weak, so that a result which nobody will fetch gives its memory back.
        self.results: collections.deque[weakref.ref[_Result]] = collections.deque()
        self._lock = threading.RLock()

    def fetch(self, result: _Result) -> NDArray[np.uint8]:
        if result.copy is not None and not result.is_on_host:
            result.content = result.copy.fetch()[result.start : result.start + result.size]
        if not result.is_on_host:
            with self._lock:
                if not result.is_on_host:
                    # Named outright, since a copy that was interrupted has taken it off the list.
                    _copy_to_host({result, *self._take_waiting()})
        content: NDArray[np.uint8] = result.content
        return content

    def start_copies(self) -> None:
        by_queue: dict[Queue, dict[_Result, Tensor]] = {}
        room = _MOST_BYTES_AT_ONCE
        for result in list(self._take_waiting()):
            if not isinstance(content := result.content, Tensor):
                continue
            if result.size <= min(room, _SMALL_RESULT):
                by_queue.setdefault(result.queue, {})[result] = content
                room -= result.size
            else:
                self.results.append(weakref.ref(result))
        for queue, contents in by_queue.items():
            results = _widest_first(contents)
            copy = _Copy([contents[result] for result in results], queue)
            start = 0
            for result in results:
                result.start = start
                result.copy = copy
                start += result.size

    def _take_waiting(self) -> Iterator[_Result]:
        for _ in range(len(self.results)):
            if self.results and (result := self.results.popleft()()) is not None:
                yield result


_waiting_on: dict[torch.device, _Waiting] = {}


def start_copies() -> None:
    """If the device has failed, its fetches will say so."""
    for device, waiting in list(_waiting_on.items()):
        with contextlib.suppress(RuntimeError, ValueError):
            if waiting.results:
                refuse_capture(device)
                waiting.start_copies()


def fetch_each_later(tensors: Sequence[Tensor], queue: Queue) -> list[Later[NDArray[np.uint8]]]:
    """The bytes of plain, contiguous tensors that `queue` is computing, and that nothing will write afterwards."""
    waiting = _waiting_on.get(queue.device) or _waiting_on.setdefault(queue.device, _Waiting())
    results = [_Result(tensor, queue) for tensor in tensors]
    event = queue.mark() if results else None
    for result in results:
        result.event = event
        waiting.results.append(weakref.ref(result))
    return [Later(functools.partial(waiting.fetch, result), result.size) for result in results]


def is_plain(tensor: Tensor) -> bool:
    """Whether the elements lie in CUDA or host memory as the strides say. Not so in a subclass, or inside vmap."""
    if type(tensor) is not Tensor or tensor.layout != torch.strided or not (tensor.is_cuda or tensor.is_cpu):
        return False
    try:
        return tensor.untyped_storage().data_ptr() != 0 and not tensor.is_neg()
    except RuntimeError:
        return False


def _copy_to_host(results: set[_Result]) -> None:
    # Beside a busy thread, each call into torch may wait milliseconds for the GIL. So this makes none for each result.
    in_order = sorted(results, key=lambda result: result.number)
    # Those that are here already were copied on their own, or by a signal handler that flushed just now.
    contents = {result: content for result in _widest_first(in_order) if isinstance(content := result.content, Tensor)}
    if not contents:
        return
    last_events = {result.queue: result.event for result in in_order}.values()
    joined = joined_on_host(list(contents.values()), last_events).numpy()
    start = 0
    for result in contents:
        result.content = joined[start : start + result.size]
        start += result.size


def _widest_first(results: Iterable[_Result]) -> list[_Result]:
    """End to end in this order, each starts aligned for its type."""
    return sorted(results, key=lambda result: -result.item_size)
