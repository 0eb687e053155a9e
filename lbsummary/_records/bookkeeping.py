"""Records that tell rank 0 about the flush itself, and are never written. Their call is empty."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .base import OVERHEAD, Canvas, Key, Plain, Position, Series

ASKED = Key("", "asked", 0)
MODES = Key("", "modes", 0)
PROGRESS = Key("", "progress", 0)

# For how many rounds a rank has recorded nothing, and its greatest position in Summary's calls and in SummaryWriter's.
Pace = tuple[int, Position, Position]


@dataclass(slots=True)
class Names(Plain):
    """A set of the names that any rank gave: the tags that are ASKED for, or the MODES of flushing."""

    names: frozenset[str]
    wall_time: float = 0.0

    @classmethod
    def merge(cls, parts: Sequence[Names]) -> Names:
        return cls(frozenset().union(*(part.names for part in parts)))

    def render(self, _key: Key, _canvas: Canvas) -> None:
        pass


@dataclass(slots=True)
class Progress(Plain):
    """How far some ranks have come, with automatic flushing. A merge keeps the slowest.

    `steps` has, for each series, three facts about the ranks that log it: the latest position that all have logged,
    the latest that all have logged or passed by, and whether it counts in the busiest series' steps on all. If it does
    not, no rank can have passed a step by. `absent` has the Pace of the other ranks, for a series that only some log.
    """

    steps: dict[Series, tuple[Position, Position, bool]]
    pace: Pace
    absent: dict[Series, Pace]
    wall_time: float = 0.0

    @classmethod
    def merge(cls, parts: Sequence[Progress]) -> Progress:
        steps = dict(parts[0].steps)
        for part in parts[1:]:
            for series, theirs in part.steps.items():
                mine = steps.setdefault(series, theirs)
                if mine != theirs:
                    steps[series] = min(mine[0], theirs[0]), min(mine[1], theirs[1]), mine[2] and theirs[2]
        absent: dict[Series, list[Pace]] = {}
        for part in parts:
            for series, pace in (dict.fromkeys(steps.keys() - part.steps.keys(), part.pace) | part.absent).items():
                absent.setdefault(series, []).append(pace)
        slowest = _slowest([part.pace for part in parts])
        return cls(steps, slowest, {series: _slowest(paces) for series, paces in absent.items()})

    def footprint(self) -> int:
        return OVERHEAD * len(self.steps)

    def render(self, _key: Key, _canvas: Canvas) -> None:
        pass


def _slowest(paces: Sequence[Pace]) -> Pace:
    idle_rounds, in_summary, in_writer = zip(*paces, strict=True)
    return max(idle_rounds), min(in_summary), min(in_writer)
