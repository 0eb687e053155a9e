"""Records that tell rank 0 about the flush itself, and are never written. Their tag is empty, as no user's can be."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .base import OVERHEAD, Canvas, Key, Plain

ASKED = Key("asked", "", 0)
MODES = Key("modes", "", 0)
PROGRESS = Key("progress", "", 0)

SeriesName = tuple[str, str]  # A call and a tag.


@dataclass(slots=True)
class Names(Plain):
    """Every name that any rank gave: the tags that are ASKED for, or the MODES of flushing."""

    names: frozenset[str]
    wall_time: float = 0.0

    @classmethod
    def merge(cls, parts: Sequence[Names]) -> Names:
        return cls(frozenset().union(*(part.names for part in parts)))

    def render(self, _key: Key, _canvas: Canvas) -> None:
        pass


@dataclass(slots=True)
class Progress(Plain):
    """For each series, how far the slowest of the ranks that log it has come.

    That is two steps, the latest that it has logged and the latest that it has logged or passed by, and whether the
    series counts in the busiest series' steps on all ranks. If it does not, no rank can have passed a step by.
    """

    steps: dict[SeriesName, tuple[int, int, bool]]
    wall_time: float = 0.0

    @classmethod
    def merge(cls, parts: Sequence[Progress]) -> Progress:
        steps = dict(parts[0].steps)
        for part in parts[1:]:
            for series, theirs in part.steps.items():
                mine = steps.setdefault(series, theirs)
                if mine != theirs:
                    steps[series] = min(mine[0], theirs[0]), min(mine[1], theirs[1]), mine[2] and theirs[2]
        return cls(steps)

    def footprint(self) -> int:
        return OVERHEAD * len(self.steps)

    def render(self, _key: Key, _canvas: Canvas) -> None:
        pass
