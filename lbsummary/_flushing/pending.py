"""The one place where the user's threads hand over records and requests.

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
from .._base.threads import Wakeup
from .._exchange.messages import Blame, Reply
from .._kernels import Later
from .._records import Batch, Key, Record

MOST_BYTES = 2**30
_UNMERGED_BYTES = 2**23  # Past this much, the entries are merged without waiting for a flush.
_UNFLUSHED_SECONDS = 300.0


class Action(enum.Enum):
    FLUSH = enum.auto()
    TICK = enum.auto()  # A flush that the clock has asked for.
    CLOSE = enum.auto()
    ABANDON = enum.auto()
    COMMIT = enum.auto()  # The drafts of some keys are final.
    HURRY = enum.auto()  # With automatic flushing: do not wait for the clock.


@dataclass(eq=False)
class Request:
    """Applies to the records that were added before it."""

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
        self.released = 0  # The bytes that are merged away or written. Only the engine changes this.
        self.make_room: Callable[[], None] = lambda: None
        self.remind = False  # Whether to warn if records pile up for minutes and nobody flushes.
        self._notices = notices
        self._first_at: float | None = None
        self._added, self._next_merge = 0, _UNMERGED_BYTES

    def add(self, key: Key, record: Coming, draft: bool = False) -> None:
        """A `draft` replaces the earlier draft of its key, and the clock does not flush it until it is committed."""
        if self.closed:
            raise SummaryError("this Summary is closed")
        if record is None or self.discarding:
            return
        size = record.size if isinstance(record, Later) else record.footprint()
        if self._added + size - self.released > MOST_BYTES:
            raise SummaryError(
                "this record would exceed the limit of 1 GiB pending: flush more often, and wait for a flush if "
                "earlier ones are still unfinished"
            )
        self._added += size
        self.entries.append((key, record, draft, size))
        if self._added > self._next_merge:
            self._next_merge = self._added + _UNMERGED_BYTES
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
