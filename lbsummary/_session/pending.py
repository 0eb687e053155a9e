"""A rank's records between two flushes."""

import threading
from collections import deque
from collections.abc import Callable

from .._base.errors import SummaryError
from .._kernels import Later, Soon
from .._records import Batch, Key, Record, merge_records

MOST_BYTES = 2**30


class Pending:
    """Safe to use from several threads, and from a signal handler that interrupts it."""

    def __init__(self) -> None:
        self._closed = False
        self._lock = threading.RLock()
        self._batch: Batch = {}
        self._fetches: deque[tuple[Key, Later[Record | None], bool]] = deque()
        self._bytes = 0

    def add(self, key: Key, record: Soon[Record | None], replace: bool = False) -> None:
        with self._lock:
            if isinstance(record, Later):
                self._reserve(record.size)
                self._fetches.append((key, record, replace))
            elif record is not None:
                self._put(key, record, replace, self._reserve)

    def take(self, on_error: Callable[[Exception], None], close: bool = False) -> Batch:
        """Records stay here until the end, so that an interruption costs none."""
        with self._lock:
            self._closed |= close
            waiting = len(self._fetches)
        for _ in range(waiting):
            key, later, replace = self._fetches[0]
            try:
                record = later.fetch()
            except Exception as error:  # A failed device must not cost the other records, or strand the other ranks.
                record = None
                on_error(error)
            with self._lock:
                self._fetches.popleft()
                if record is not None:
                    self._put(key, record, replace, lambda _reserved_already: None)
        with self._lock:
            batch, self._batch, self._bytes = self._batch, {}, 0
        return batch

    def _put(self, key: Key, record: Record, replace: bool, reserve: Callable[[int], None]) -> None:
        earlier = self._batch.get(key)
        if earlier is None:
            reserve(record.footprint())
            self._batch[key] = record
            return
        merged = record if replace else merge_records([earlier, record])
        reserve(merged.footprint() - earlier.footprint())
        if self._batch.get(key) is earlier:
            self._batch[key] = merged
        else:  # A signal handler has flushed or recorded meanwhile.
            self._put(key, record, replace, reserve)

    def _reserve(self, size: int) -> None:
        if self._closed:
            raise SummaryError("this Summary is closed")
        if self._bytes + size > MOST_BYTES:
            raise SummaryError("this record would exceed the limit of 1 GiB pending: call flush() more often")
        self._bytes += size
