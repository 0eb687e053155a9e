"""Bounds the memory of histograms that a device has counted, and that nobody has fetched yet.

Each takes 33 kB until it is read, and a step with many micro-batches or parameters has tens of thousands. So they go in
*generations*. When one is full, it sets out for the host. A few generations later it has long arrived, and is read and
packed without a wait. From then on it is held like a result of the host's own.
"""

import contextlib
import weakref
from collections import deque

from .._stats import Histogram, Measurement
from .interface import Later, Soon, resolved
from .streams import start_copies

_GENERATION = 480  # About what `start_copies` sends at once.
_MOST_GENERATIONS = 4


class _Waiting(Later[Measurement]):
    """A measurement that may be settled before anyone asks for it."""

    __slots__ = ("__weakref__", "_source")

    def __init__(self, source: Later[Measurement]) -> None:
        self._source: Soon[Measurement] = source

    def fetch(self) -> Measurement:
        return resolved(self._source)

    @property
    def size(self) -> int:
        source = self._source
        return source.size if isinstance(source, Later) else 0

    def settle(self) -> None:
        # After a fault of the device or the kernel, the fetch raises it again, where it is reported with its tag.
        with contextlib.suppress(Exception):
            moments, histogram = self.fetch()
            self._source = Measurement(moments, Histogram.of_packed(histogram.packed()))


# Weak, so that a result which has been written or dropped gives its memory back.
_generations: deque[list[weakref.ref[_Waiting]]] = deque([[]])


def in_backlog(later: Later[Measurement]) -> Later[Measurement]:
    """The same result, which leaves the device early if very many follow it."""
    waiting, newest = _Waiting(later), _generations[-1]
    newest.append(weakref.ref(waiting))
    if len(newest) >= _GENERATION:
        _generations.append([])
        if newest[0]() is not None:  # Otherwise the fetches keep up.
            start_copies()
        if len(_generations) > _MOST_GENERATIONS:
            for reference in _generations.popleft():
                if (old := reference()) is not None:
                    old.settle()
    return waiting
