"""A rank's records between two flushes."""

import threading
from collections.abc import Callable, Iterable

from ._errors import SummaryError
from ._records import Batch, Key, Record, footprint, merge_records

MOST_BYTES = 2**30

# Yields records whose numbers are still on an accelerator.
Fetch = Callable[[], Iterable[tuple[Key, Record]]]


class Pending:
    """Safe to use from several threads."""

    def __init__(self) -> None:
        self._closed = False
        self._lock = threading.Lock()
        self._batch: Batch = {}
        self._fetches: list[tuple[Fetch, bool]] = []
        self._bytes = 0

    def add(self, key: Key, record: Record, replace: bool = False) -> None:
        with self._lock:
            earlier = self._batch.get(key)
            if earlier is None:
                self._reserve(footprint(record))
            else:
                record = record if replace else merge_records([earlier, record])
                self._reserve(footprint(record) - footprint(earlier))
            self._batch[key] = record

    def add_later(self, fetch: Fetch, size: int, replace: bool = False) -> None:
        with self._lock:
            self._reserve(size)
            self._fetches.append((fetch, replace))

    def take(self, on_error: Callable[[Exception], None], close: bool = False) -> Batch:
        with self._lock:
            self._closed |= close
            batch, fetches = self._batch, self._fetches
            self._batch, self._fetches, self._bytes = {}, [], 0
        for fetch, replace in fetches:
            try:
                for key, record in fetch():
                    batch[key] = merge_records([batch[key], record]) if key in batch and not replace else record
            except Exception as error:  # A failed device must not cost the other records, or strand the other ranks.
                on_error(error)
        return batch

    def _reserve(self, size: int) -> None:
        if self._closed:
            raise SummaryError("this Summary is closed")
        if self._bytes + size > MOST_BYTES:
            raise SummaryError("this record would exceed the limit of 1 GiB pending: call flush() more often")
        self._bytes += size
