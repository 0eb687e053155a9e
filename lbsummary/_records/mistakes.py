"""The record of a mistake in the training loop that a rank has seen by itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .base import Canvas, Key, Plain, first_ranks

MISTAKE = "mistake"  # The call. The tag is the watcher's prefix, and then the kind.


@dataclass(slots=True)
class Mistake(Plain):
    """A rank's report for the overview, which lists it. It has no chart."""

    wall_time: float
    kind: str
    since: int  # The first step that shows it.
    name: str  # The tag that it concerns, without the prefix.
    evidence: str
    ranks: tuple[int, ...]  # The lowest few that report it.
    stands: bool = True  # False takes the earlier reports of this kind back.

    @classmethod
    def merge(cls, parts: Sequence[Mistake]) -> Mistake:
        first = min(parts, key=lambda part: (not part.stands, part.since, part.ranks))
        return replace(first, ranks=first_ranks([part.ranks for part in parts if part.stands == first.stands]))

    def render(self, _key: Key, _canvas: Canvas) -> None:
        pass
