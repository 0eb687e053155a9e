"""Rank 0's accounts: who has been heard in this round, and which records are not yet written."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from .._records import Batch, merge_batches, wire
from .messages import Blame, Farewell, Report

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
    """The records that have arrived and are not yet written, by the number of their flush.

    A batch may arrive before its flush is due, from a rank that has left, or after it, from one that was late.
    """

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
            latest = {key.series: key.step for key in sorted(batch, key=lambda key: key.step)}
            self._held = {key: part for key, part in parting.items() if latest.get(key.series, key.step - 1) < key.step}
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


@dataclass
class Tally:
    """The account of one round: who has been heard, and what they offer.

    No rank is heard twice: a report that covers a rank which is heard already is dropped whole.
    """

    heard: set[int] = field(default_factory=lambda: {0})
    leaving: set[int] = field(default_factory=set)
    blame: Blame = field(default_factory=dict)
    offers: list[Parts] | None = None  # As many flushes as every report so far has offered.
    partings: Parts = field(default_factory=Parts)
    overlapping: dict[int, Farewell] = field(default_factory=dict)  # From ranks whose report is among the offers.
    excuses: Blame = field(default_factory=dict)
    unanswered: set[int] = field(default_factory=set)  # Ranks that have asked what rank 0 is doing.
    answered: set[int] = field(default_factory=set)
    answer: str = ""
    irregular: bool = False  # A roll call is due.
    called: bool = False
    summoned: bool = False
    hurried_since: float | None = None

    def count(self, sender: int, report: Report, covered: Sequence[int]) -> None:
        self.irregular |= report.direct
        if not self.heard.isdisjoint(covered):
            self.irregular = True
            return
        self.heard.update(covered)
        self.leaving.update(report.leaving)
        self.partings.add(sender, wire.decode(report.parting))
        offers = [Parts() for _ in report.flushes] if self.offers is None else self.offers
        self.offers = offers[: len(report.flushes)]
        for parts, flush in zip(self.offers, report.flushes, strict=False):
            parts.add(sender, wire.decode(flush))
