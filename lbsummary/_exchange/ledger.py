"""Rank 0's account of the records that have arrived and are not yet written, by the number of their flush."""

from collections import defaultdict

from .._records import Batch, merge_batches

_MOST_UNMERGED = 32
_LATEST_PART = 3  # In flushes: a late rank may bring its flush, then its parting records, and those may be held.


class Parts(dict[int, Batch]):
    """The batches of one flush, by sender. They merge in rank order, so the result does not depend on the network."""

    def add(self, sender: int, batch: Batch) -> None:
        if batch:
            self[sender] = merge_batches([self.get(sender, {}), batch])
        if len(self) > _MOST_UNMERGED:
            merged = self.merged()
            self.clear()
            self[0] = merged

    def merged(self) -> Batch:
        return merge_batches([self[sender] for sender in sorted(self)])


class Ledger:
    """A batch may arrive before its flush is due, from a rank that has left, or after it, from one that was late."""

    def __init__(self) -> None:
        self.written = 0  # The number of flushes so far.
        self._flushes: defaultdict[int, Parts] = defaultdict(Parts)
        self._partings: defaultdict[int, Parts] = defaultdict(Parts)
        self._held: Batch = {}
        self._incomplete: Batch = {}  # Written without the ranks that were late.
        self._flushes_to_keep = 0

    @property
    def ahead(self) -> int:
        """How many more flushes it takes to write all that is here."""
        return max([*self._flushes, *self._partings, self.written - (not self._held)]) + 1 - self.written

    def add(self, flush: int, sender: int, batch: Batch, *, parting: bool = False) -> None:
        """`parting` marks what a rank recorded between its last flush and an orderly close."""
        if batch:
            (self._partings if parting else self._flushes)[max(flush, self.written)].add(sender, batch)

    def take(self, *, hold: bool) -> Batch:
        """The next flush, merged.

        With `hold`, parting records that meet nothing in it wait for one more flush. A signal that ends a job finds
        some ranks inside a flush and others before it, so their last records come one flush apart.
        """
        batch = merge_batches([self._held, self._flushes.pop(self.written, Parts()).merged()])
        parting, self._held = self._partings.pop(self.written, Parts()).merged(), {}
        self.written += 1
        if hold and parting:
            latest = {key[:2]: key.step for key in sorted(batch, key=lambda key: key.step)}
            self._held = {key: part for key, part in parting.items() if latest.get(key[:2], key.step - 1) < key.step}
            parting = {key: part for key, part in parting.items() if key not in self._held}
        return merge_batches([batch, parting])

    def completed(self, batch: Batch, *, ranks_are_late: bool) -> Batch:
        """A point that was written without a late rank is written again, whole, when that rank's part comes."""
        if self._incomplete:
            batch = merge_batches([{key: part for key, part in self._incomplete.items() if key in batch}, batch])
        self._flushes_to_keep = _LATEST_PART if ranks_are_late else self._flushes_to_keep - (not self.ahead)
        if self._flushes_to_keep > 0:
            self._incomplete |= batch
        else:
            self._incomplete = {}
        return batch
