"""Records that tell rank 0 about the ranks themselves, and are no points. Their call is empty."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._base.ranges import Ranges, count_of, joined
from .base import OVERHEAD, Canvas, Key, Plain, Position, Series

ASKED = Key("", "asked", 0)
MODES = Key("", "modes", 0)
WARNINGS = Key("", "warnings", 0)
PROGRESS = Key("", "progress", 0)
PLACES = Key("", "places", 0)
CRASHES = Key("", "crashes", 0)

_MOST_GROUPS = 16
ELSEWHERE = ("",)  # The label of the ranks beyond so many groups.


@dataclass(slots=True)
class _Bookkeeping(Plain):
    @property
    def wall_time(self) -> float:
        return 0.0

    def render(self, _key: Key, _canvas: Canvas) -> None:
        pass


@dataclass(slots=True)
class Names(_Bookkeeping):
    """A set of the texts that any rank gave: the tags that are ASKED for, the MODES of flushing, or the WARNINGS."""

    names: frozenset[str]

    @classmethod
    def merge(cls, parts: Sequence[Names]) -> Names:
        return cls(frozenset().union(*(part.names for part in parts)))


class Reach(NamedTuple):
    """How far the ranks that log a series have come with it. It travels as a plain tuple."""

    latest: Position  # All have given a part of this point, or of a later one.
    done: Position  # None will add to this point or an earlier one.
    passed: Position  # The same, if they count the series in the steps of their busiest ones, and so skipped these.
    is_in_step: bool  # Whether all do.
    counter: int  # Which of the ranks' ways to count steps it goes by.


class Pace(NamedTuple):
    """How far some ranks have come at all. It travels as a plain tuple."""

    idle_rounds: int  # The most for which one has recorded nothing.
    greatest: tuple[Position, ...]  # For each way to count steps, the greatest position that all have reached.


@dataclass(slots=True)
class Progress(_Bookkeeping):
    """How far some ranks have come. A merge keeps the slowest."""

    ranks: int
    reaches: dict[Series, tuple[Any, ...]]
    pace: tuple[Any, ...]
    absent: dict[Series, tuple[Any, ...]]  # For a series that only some ranks log, the pace of the others.

    @classmethod
    def merge(cls, parts: Sequence[Progress]) -> Progress:
        reaches = dict(parts[0].reaches)
        for part in parts[1:]:
            for series, theirs in part.reaches.items():
                mine = reaches.setdefault(series, theirs)
                if mine != theirs:
                    reaches[series] = tuple(map(min, mine, theirs))
        absent: dict[Series, list[tuple[Any, ...]]] = {}
        for part in parts:
            for series, pace in (dict.fromkeys(reaches.keys() - part.reaches.keys(), part.pace) | part.absent).items():
                absent.setdefault(series, []).append(pace)
        slowest = {series: _slowest(paces) for series, paces in absent.items()}
        return cls(sum(part.ranks for part in parts), reaches, _slowest([part.pace for part in parts]), slowest)

    def footprint(self) -> int:
        return OVERHEAD * len(self.reaches)


def _slowest(paces: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
    idle_rounds, greatest = zip(*paces, strict=True)
    return max(idle_rounds), tuple(min(positions) for positions in zip(*greatest, strict=True))


@dataclass(slots=True)
class Groups(_Bookkeeping):
    """Ranks in groups, by their PLACES or their CRASHES. Its size does not grow with the number of ranks."""

    ranks: dict[tuple[Any, ...], Ranges]  # By label.
    details: dict[tuple[Any, ...], str]  # The lowest rank's, for each label.
    step: int  # The greatest that any has recorded.
    seconds: float = 0.0  # The longest that any has stood at its place.

    @classmethod
    def merge(cls, parts: Sequence[Groups]) -> Groups:
        ranks: dict[tuple[Any, ...], Ranges] = {}
        details: dict[tuple[Any, ...], str] = {}
        for part in parts:
            for label, theirs in part.ranks.items():
                label = label if label in ranks or len(ranks) < _MOST_GROUPS else ELSEWHERE
                ranks[label] = joined([ranks.get(label, ()), theirs])
                details.setdefault(label, part.details.get(label, ""))
        return cls(ranks, details, max(part.step for part in parts), max(part.seconds for part in parts))

    @property
    def size(self) -> int:
        return sum(map(count_of, self.ranks.values()))
