"""Pending records: the queue in which the user's threads hand them over, and their merge into a batch for each flush.

Each hand-over is a single append to a deque. It has either happened or not, at whatever moment a signal handler raises
or calls back in, so there is no lock to hold and no half-done state to repair.
"""

import enum
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .._base.errors import SummaryError
from .._base.notices import Notices
from .._base.threads import Wakeup, Worker
from .._exchange.messages import Blame, Reply
from .._kernels import Later
from .._records import Batch, Key, Record, merge_gathered, merge_records

MOST_BYTES = 2**30
_UNMERGED_BYTES = 2**23  # Past this much, the entries are merged without waiting for a flush.
_UNFLUSHED_SECONDS = 300.0


class Action(enum.Enum):
    """What a Request asks for."""

    FLUSH = enum.auto()
    TICK = enum.auto()  # A flush that the clock has asked for.
    CLOSE = enum.auto()
    ABANDON = enum.auto()
    COMMIT = enum.auto()  # The drafts of some keys are final.
    HURRY = enum.auto()  # With automatic flushing: do not wait for the clock.


@dataclass(eq=False)
class Request:
    """A flush, a close or the like. It applies to the records that were added before it."""

    action: Action
    extra: Batch = field(default_factory=dict)  # Bookkeeping that goes with the flush.
    awaited: bool = False  # A thread of the user's set out to wait for it.
    keys: Sequence[Key] = ()  # For COMMIT.
    blame: Blame = field(default_factory=dict)  # For ABANDON.
    timeout: float = math.inf  # For CLOSE: a shorter wait for other ranks than the usual one.
    patient: bool = True  # For CLOSE: whether to stay until the earlier flushes are written.
    stall_limit: float = math.inf  # For both: the longest wait for this rank's own device or disk.
    reply: Reply = field(default_factory=dict)
    done: bool = False
    wakeup: Wakeup = field(default_factory=Wakeup)

    def finish(self) -> None:
        self.done = True
        self.wakeup.set()


class Rekeyed(NamedTuple):
    """What a `Later` gives if the record's key depends on its values."""

    key: Key
    record: Record


Coming = Record | Later[Record | Rekeyed | None] | None
Entry = tuple[Key, Coming, bool, int]  # With whether it is a draft, and its size.


class Pending:
    """A rank's records and requests, in the order of the calls."""

    def __init__(self, notices: Notices) -> None:
        self.entries: deque[Entry | Request] = deque()
        self.closed = False
        self.discarding = False  # This rank is out of the job, and nothing would ever take the records.
        self.added = 0  # In bytes, since the start.
        self.released = 0  # The bytes that are merged away or written. Only the engine changes this.
        self.make_room: Callable[[], None] = lambda: None
        self.remind = False  # Whether to warn if records pile up for minutes and nobody flushes.
        self._notices = notices
        self._first_at: float | None = None
        self._next_merge = _UNMERGED_BYTES

    def add(self, key: Key, record: Coming, draft: bool = False) -> None:
        """A `draft` replaces the earlier draft of its key, and the clock does not flush it until it is committed."""
        if self.closed:
            raise SummaryError("this Summary is closed")
        if record is None or self.discarding:
            return
        size = record.size if isinstance(record, Later) else record.footprint()
        if self.added + size - self.released > MOST_BYTES:
            raise SummaryError(
                "this record would exceed the limit of 1 GiB pending: flush more often, and wait for a flush if "
                "earlier ones are still unfinished"
            )
        self.added += size
        self.entries.append((key, record, draft, size))
        if self.added > self._next_merge:
            self._next_merge = self.added + _UNMERGED_BYTES
            self.make_room()
        if self.remind:
            self._remind_of_flushing()

    def request(self, request: Request) -> None:
        self.remind &= request.action is not Action.FLUSH
        self.entries.append(request)

    def _remind_of_flushing(self) -> None:
        now = time.monotonic()
        if self._first_at is None:
            self._first_at = now
        elif now - self._first_at >= _UNFLUSHED_SECONDS:
            self.remind = False
            with self._notices.delivered():
                self._notices.warn(
                    "this Summary has recorded for five minutes and written nothing. Call flush() on every rank, or "
                    "pass flush_secs= to have it done for you"
                )


@dataclass
class Bundle:
    """The records between two flushes."""

    batch: Batch = field(default_factory=dict)
    unfetched: deque[tuple[Key, Later[Record | Rekeyed | None]]] = field(default_factory=deque)
    fetched: list[tuple[Key, Record]] = field(default_factory=list)
    failures: list[tuple[Key, Exception]] = field(default_factory=list)
    size: int = 0

    def merged(self) -> Batch:
        """Without what is still unfetched."""
        for key, record in self.fetched[:]:
            self.batch[key] = merge_records([self.batch[key], record]) if key in self.batch else record
        return self.batch


class Collector:
    """The merger of pending entries, which also fetches what is still on a device. One thread at a time may use it."""

    def __init__(self, pending: Pending, wake: Callable[[], None]) -> None:
        self.sealed: deque[tuple[Request, Bundle]] = deque()
        self.hurried = False
        self._pending = pending
        self._open = Bundle()
        self._drafts: dict[Key, tuple[Coming, int]] = {}
        self._fetcher = Worker("fetcher", wake)

    @property
    def unsealed_bytes(self) -> int:
        return self._open.size

    def collect(self) -> None:
        """Take the entries that are there now. Later ones must wait, or a busy recorder could keep it here."""
        entries, repeats = self._pending.entries, dict[Key, list[Record]]()
        for _ in range(len(entries)):
            entry = entries.popleft()
            if isinstance(entry, Request):
                self._take_request(entry, repeats)
            elif entry[2]:
                self._pending.released += self._drafts.get(entry[0], (None, 0))[1]
                self._drafts[entry[0]] = entry[1], entry[3]
            else:
                self._put(entry[0], entry[1], entry[3], repeats)
        self._merge(repeats)

    def stop(self) -> None:
        self._open, self._drafts = Bundle(), {}
        self._fetcher.stop()

    def _take_request(self, request: Request, repeats: dict[Key, list[Record]]) -> None:
        if request.action is Action.HURRY:
            self.hurried = True
            return
        if request.action is not Action.TICK:
            for key in request.keys if request.action is Action.COMMIT else list(self._drafts):
                self._put(key, *self._drafts.pop(key, (None, 0)), repeats)
        if request.action is not Action.COMMIT:
            self._merge(repeats)
            bundle, self._open = self._open, Bundle()
            self.sealed.append((request, bundle))
            if bundle.unfetched:
                self._fetcher.run(lambda: self._fetch(bundle))

    def _put(self, key: Key, record: Coming, size: int, repeats: dict[Key, list[Record]]) -> None:
        bundle = self._open
        bundle.size += size
        if isinstance(record, Later):
            bundle.unfetched.append((key, record))
        elif record is not None and key in bundle.batch:
            repeats.setdefault(key, [bundle.batch[key]]).append(record)
        elif record is not None:
            bundle.batch[key] = record

    def _merge(self, repeats: dict[Key, list[Record]]) -> None:
        for key, merged in (merge_gathered(repeats) if repeats else {}).items():
            self._open.batch[key] = merged
            saved = sum(part.footprint() for part in repeats.pop(key)) - merged.footprint()
            self._open.size -= saved
            self._pending.released += saved

    @staticmethod
    def _fetch(bundle: Bundle) -> None:
        while bundle.unfetched:
            key, later = bundle.unfetched[0]
            try:
                if (record := later.fetch()) is not None:
                    bundle.fetched.append(record if isinstance(record, Rekeyed) else (key, record))
            except Exception as error:  # A failed device must not cost the other records, or strand the other ranks.
                bundle.failures.append((key, error))
            bundle.unfetched.popleft()
