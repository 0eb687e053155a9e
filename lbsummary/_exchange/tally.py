"""Rank 0's account of one round."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from .messages import Blame, Flushes, Load, Report, decode, merge_loads

_MOST_UNMERGED = 32


@dataclass
class Tally:
    """Who has been heard, and what they have brought.

    No rank is heard twice: a report that covers a rank which is heard already is dropped whole.
    """

    heard: set[int] = field(default_factory=lambda: {0})
    leaving: set[int] = field(default_factory=set)
    blame: Blame = field(default_factory=dict)
    flushes: Flushes = field(default_factory=Flushes)
    loads: dict[int, Load] = field(default_factory=dict)  # By sender.
    unanswered: set[int] = field(default_factory=set)  # Ranks that have asked what rank 0 is doing.
    answered: set[int] = field(default_factory=set)
    answer: str = ""  # The stall that those were told of.
    irregular: bool = False  # A roll call is due.
    called: bool = False  # The roll has been called.
    asked_at: float | None = None  # From when all ranks owe their reports.
    hurried_since: float | None = None

    def count(self, sender: int, report: Report, covered: Sequence[int]) -> None:
        if report.direct:
            self.irregular = True
        if not self.heard.isdisjoint(covered):
            self.irregular = True
            return
        self.heard.update(covered)
        self.leaving.update(report.leaving)
        self.flushes = Flushes.merge([self.flushes, Flushes(*report.flushes)])
        self.add(sender, decode(report.load))

    def add(self, sender: int, load: Load) -> None:
        if sender in self.loads:
            load = merge_loads([self.loads[sender], load])
        self.loads[sender] = load
        if len(self.loads) > _MOST_UNMERGED:
            self.loads = {0: self.merged()}

    def merged(self) -> Load:
        """In rank order, so that the result does not depend on the network."""
        return merge_loads([self.loads[sender] for sender in sorted(self.loads)])
