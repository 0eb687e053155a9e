"""Rank 0's account of one round: who has been heard, and what they offer."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from .._records import wire
from .ledger import Parts
from .messages import Blame, Farewell, Report


@dataclass
class Tally:
    """No rank is heard twice: a report that covers a rank which is heard already is dropped whole."""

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
