"""Merges the pending entries into one batch for each flush, and fetches what is still on a device."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from .._base.notices import Notices
from .._base.threads import Worker
from .._kernels import Later
from .._records import Batch, Key, Record, merge_gathered, merge_records
from .pending import Action, Coming, Pending, Rekeyed, Request


@dataclass
class Bundle:
    """The records between two flushes."""

    batch: Batch = field(default_factory=dict)
    unfetched: deque[tuple[Key, Later[Record | Rekeyed | None]]] = field(default_factory=deque)
    fetched: list[tuple[Key, Record]] = field(default_factory=list)
    size: int = 0

    def merged(self) -> Batch:
        """Without what is still unfetched."""
        for key, record in self.fetched[:]:
            self.batch[key] = merge_records([self.batch[key], record]) if key in self.batch else record
        return self.batch


class Collector:
    """Only one thread at a time may use it."""

    def __init__(self, pending: Pending, notices: Notices, wake: Callable[[], None]) -> None:
        self.sealed: deque[tuple[Request, Bundle]] = deque()
        self.hurried = False
        self._pending, self._notices = pending, notices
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

    def _fetch(self, bundle: Bundle) -> None:
        while bundle.unfetched:
            key, later = bundle.unfetched[0]
            try:
                if (record := later.fetch()) is not None:
                    bundle.fetched.append(record if isinstance(record, Rekeyed) else (key, record))
            except Exception as error:  # A failed device must not cost the other records, or strand the other ranks.
                self._notices.warn_once(
                    "fetch", f"'{key.tag}' could not be fetched from its device, and is left out: {error}"
                )
            bundle.unfetched.popleft()
