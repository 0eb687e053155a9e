"""What a rule is, and what it is shown."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._records.mistakes import Mistake
from ..family import Family, Level, Track
from ..findings import Ledger
from ..observations import Observation
from ..order import Order
from ..signs import SignHistory
from ..tags import Tensor


@dataclass
class Run:
    """What all rules share."""

    ledger: Ledger = field(default_factory=Ledger)
    order: Order = field(default_factory=Order)
    families: dict[tuple[str, str], Family] = field(default_factory=dict)  # By prefix and name.
    scaled: set[str] = field(default_factory=set)  # The prefixes whose gradients overflow as a matter of course.


class Seen(NamedTuple):
    """An observation, with what the analysis has made of it."""

    observation: Observation
    level: Level
    is_first: bool  # Of its tag.
    is_checked: bool  # Whether it is for all rules, and not only for those of every Summary.

    @property
    def tensor(self) -> Tensor:
        return self.level.tensor


class Rule:
    """One way to find anomalies. It overrides what it looks at, and writes what it finds into the ledger."""

    def __init__(self, run: Run) -> None:
        self.run, self.ledger = run, run.ledger

    def on_points(self, step: int, points: Sequence[Seen]) -> None:
        """Some or all of a step's points."""

    def on_layers(self, family: Family, tracks: Sequence[Track]) -> None:
        """These tracks have just had a record."""

    def on_signs(self, history: SignHistory) -> None:
        """A step's vital signs, or one of the program's own losses, before the history learns them."""

    def on_mistake(self, prefix: str, mistake: Mistake, rank: int | None) -> None:
        """What ranks have seen by themselves. `rank` is the one that has, if it is alone among several."""

    def conclude(self) -> None:
        """The findings are about to be read."""
