"""Pending records: the queue in which the user's threads hand them over, and their merge into a load for each round.

Each hand-over is a single append to a deque. It has either happened or not, at whatever moment a signal handler raises
or calls back in, so there is no lock to hold and no half-done state to repair.
"""

import enum
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .._base.errors import SummaryError
from .._base.notices import drained
from .._base.threads import Wakeup, Worker
from .._exchange.messages import Blame, Load, Reply, merge_loads
from .._kernels import Later, start_copies
from .._records import Batch, Key, Record, merge_gathered, merge_records
from .._records.bookkeeping import Progress
from .endings import Failure
from .trails import Trails

MOST_BYTES = 2**30
_UNMERGED_BYTES = 2**23  # Past this much, the entries are merged without waiting for a round.


class Action(enum.Enum):
    """What a Request asks for."""

    FLUSH = enum.auto()
    CLOSE = enum.auto()
    ABANDON = enum.auto()
    HURRY = enum.auto()  # Do not wait for the clock.


@dataclass(eq=False)
class Request:
    """A flush, a close or the like. It applies to the records that were added before it."""

    action: Action
    extra: Batch = field(default_factory=dict)  # Bookkeeping that goes with the flush.
    awaited: bool = False  # A thread of the user's set out to wait for it.
    blame: Blame = field(default_factory=dict)  # For ABANDON.
    failure: Failure | None = None  # For that, or for a CLOSE because of an exception.
    timeout: float = math.inf  # For CLOSE: a shorter wait for other ranks than the usual one.
    stall_limit: float = math.inf  # For both: the longest wait for this rank's own device or disk.
    number: int = 0  # For FLUSH: which of this rank's it is, from 1.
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
Entry = tuple[Key, Coming, int]  # With its size. A plain tuple, as each of the user's calls makes one.


class Pending:
    """A rank's records and requests, in the order of the calls."""

    def __init__(self) -> None:
        self.entries: deque[Entry | list[Entry] | Request] = deque()  # A list is what was added by `add_placed`.
        self.closed = False
        self.discarding = False  # This rank is out of the job, and nothing would ever take the records.
        self.added = 0  # In bytes, since the start.
        self.released = 0  # The bytes that are merged away or have reached rank 0. Only the engine changes this.
        self.make_room: Callable[[], None] = lambda: None
        self._next_merge = _UNMERGED_BYTES
        self._step_on_device: int | None = None

    def add(self, key: Key, record: Coming) -> None:
        if self.closed:
            raise SummaryError("this Summary is closed")
        if record is None or self.discarding:
            return
        if not isinstance(record, Later):
            size = record.footprint()
        else:
            size = record.size
            if key.step != self._step_on_device:  # A step has ended, which a failing device must not take along.
                self._step_on_device = key.step
                start_copies()
        self._append((key, record, size), size)

    def add_placed(self, records: Sequence[tuple[Key, Coming]]) -> None:
        """Records whose keys have their laps, and that are this rank's whole part of their points."""
        if self.closed:
            raise SummaryError("this Summary is closed")
        entries: list[Entry] = []
        for key, record in records:
            if isinstance(record, Later):
                entries.append((key, record, record.size))
            elif record is not None:
                entries.append((key, record, record.footprint()))
        if entries and not self.discarding:
            start_copies()
            self._append(entries, sum(size for _, _, size in entries))

    def request(self, request: Request) -> None:
        self.entries.append(request)

    def _append(self, entry: Entry | list[Entry], size: int) -> None:
        if self.added + size - self.released > MOST_BYTES:
            raise SummaryError(
                "this record would exceed the limit of 1 GiB pending: flush more often, and wait for a flush if "
                "earlier ones are still unfinished"
            )
        self.added += size
        self.entries.append(entry)
        if self.added > self._next_merge:
            self._next_merge = self.added + _UNMERGED_BYTES
            self.make_room()


@dataclass
class Bundle:
    """The records up to a request, or up to a strike of the clock."""

    flushes: int  # How many came before.
    batch: Batch = field(default_factory=dict)
    unfetched: deque[tuple[Key, Later[Record | Rekeyed | None]]] = field(default_factory=deque)
    fetched: deque[tuple[Key, Record]] = field(default_factory=deque)
    size: int = 0
    request: Request | None = None
    progress: Progress | None = None  # The rank's, once these records have all gone.

    def take_ready(self) -> Batch:
        """What is not on a device any more."""
        batch, self.batch = self.batch, {}
        for key, record in drained(self.fetched):
            batch[key] = merge_records([batch[key], record]) if key in batch else record
        return batch


class Collector:
    """The merger of pending entries, which also fetches what is still on a device. One thread at a time may use it."""

    def __init__(self, pending: Pending, wake: Callable[[], None]) -> None:
        self.sealed: deque[Bundle] = deque()
        self.requests: deque[Request] = deque()  # Those of the bundles that have become whole.
        self.failures: deque[tuple[Key, Exception]] = deque()
        self.trails, self.hurried = Trails(), False
        self.made = 0  # The flushes that are whole.
        self._pending = pending
        self._open = Bundle(0)
        self._whole: list[Bundle] = []
        self._progress = self.trails.progress()  # As of the last bundle that is whole.
        self._fetcher = Worker("fetcher", wake)

    @property
    def unsealed_bytes(self) -> int:
        return self._open.size

    def collect(self) -> None:
        """Take the entries that are there now. Later ones must wait, or a busy recorder could keep it here."""
        entries = self._pending.entries
        repeats: dict[Key, list[Record]] = {}  # The parts of each point that has several.
        for _ in range(len(entries)):
            entry = entries.popleft()
            if isinstance(entry, tuple):
                self._put(entry, repeats, is_placed=False)
            elif isinstance(entry, list):
                for one in entry:
                    self._put(one, repeats, is_placed=True)
            elif entry.action is Action.HURRY:
                self.hurried = True
            else:
                self._merge(repeats)
                self._seal(entry)
        self._merge(repeats)
        self.notice_whole()

    def notice_whole(self, gives_up: bool = False) -> None:
        """With `gives_up`, a bundle is taken without what its device still has."""
        while self.sealed and (gives_up or not self.sealed[0].unfetched):
            bundle = self.sealed.popleft()
            self._whole.append(bundle)
            self._progress = bundle.progress or self._progress
            if bundle.request is not None:
                self.made = max(self.made, bundle.request.number)
                self.requests.append(bundle.request)

    def take(self) -> tuple[Load, int]:
        """All that is on the host, and the bytes that are then no longer held. It never waits for a device."""
        if self._open.batch or self._open.unfetched:
            self._seal(None)
        self.notice_whole()
        whole, self._whole = self._whole, []
        loads = [{bundle.flushes: batch} for bundle in (*whole, *self.sealed) if (batch := bundle.take_ready())]
        load = loads[0] if len(loads) == 1 else merge_loads(loads)
        return load, sum(bundle.size for bundle in whole)

    def progress(self) -> Progress:
        """As far as all records have been taken."""
        if not self.sealed:
            self._progress = self.trails.progress()
        return self._progress

    def stop(self) -> None:
        self._open, self._whole = Bundle(0), []
        self._fetcher.stop()

    def _seal(self, request: Request | None) -> None:
        bundle, flushes = self._open, self._open.flushes
        bundle.request = request
        if request is not None and request.action is Action.FLUSH:
            flushes += 1
            request.number = flushes
            bundle.batch.update(request.extra)
        self._open = Bundle(flushes)
        self.sealed.append(bundle)
        if bundle.unfetched:
            if request is None:
                bundle.progress = self.trails.progress()
            self._fetcher.run(lambda: self._fetch(bundle))

    def _put(self, entry: Entry, repeats: dict[Key, list[Record]], is_placed: bool) -> None:
        key, record, size = entry
        bundle = self._open
        if not key.serial:
            key = self.trails.placed(key, is_placed)
        bundle.size += size
        if isinstance(record, Later):
            bundle.unfetched.append((key, record))
        elif record is not None and key in bundle.batch:
            repeats.setdefault(key, [bundle.batch[key]]).append(record)
        elif record is not None:
            bundle.batch[key] = record

    def _merge(self, repeats: dict[Key, list[Record]]) -> None:
        if not repeats:
            return
        for key, merged in merge_gathered(repeats).items():
            self._open.batch[key] = merged
            saved = sum(part.footprint() for part in repeats.pop(key)) - merged.footprint()
            self._open.size -= saved
            self._pending.released += saved

    def _fetch(self, bundle: Bundle) -> None:
        while bundle.unfetched:
            key, later = bundle.unfetched[0]
            try:
                record = later.fetch()
                if isinstance(record, Rekeyed):
                    bundle.fetched.append((record.key, record.record))
                elif record is not None:
                    bundle.fetched.append((key, record))
            except Exception as error:  # A failed device must not cost the other records, or strand the other ranks.
                self.failures.append((key, error))
            bundle.unfetched.popleft()
