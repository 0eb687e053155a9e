"""The selection of statistics that a user asks for with `stats=`."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .measurement import Need
from .statistics import DEFAULT, OFFERED, STATISTICS, Statistic, statistic_named


@dataclass(frozen=True)
class Selection:
    """A selection names statistics, in a fixed order. Whoever records one has measured at least to its `need`."""

    names: tuple[str, ...]  # Empty only once the histogram is taken away, or after a merge.
    left_out: tuple[str, ...] = ()  # Those that only some parts of a point asked for.

    @functools.cached_property
    def statistics(self) -> list[tuple[str, Statistic]]:
        return [(name, found) for name in self.names if (found := statistic_named(name))]

    @functools.cached_property
    def need(self) -> Need:
        """How much of a shard must be measured. A replicated tensor needs more, as copies are compared by moments."""
        return max((statistic.need for _, statistic in self.statistics), default=Need.RANGE)

    def need_for(self, replicated: bool) -> Need:
        return max(self.need, Need.MOMENTS) if replicated else self.need

    def without_histogram(self) -> Selection:
        """Percentiles stay, and so does the need to count bins for them."""
        return selection_named(tuple(name for name in self.names if name != "histogram"), self.left_out)

    @classmethod
    def merge(cls, parts: Sequence[Selection]) -> Selection:
        """Only what every part asked for is sure to be measured in all of them."""
        if parts.count(parts[0]) == len(parts):
            return parts[0]
        common = set(parts[0].names).intersection(*(part.names for part in parts))
        asked = {name for part in parts for name in (*part.names, *part.left_out)}
        return selection_named(_in_order(common), _in_order(asked - common))


@functools.lru_cache(1024)
def selection_named(names: tuple[str, ...], left_out: tuple[str, ...] = ()) -> Selection:
    """From names that are checked and in order. Equal selections are mostly one object, which is quick to compare."""
    return Selection(names, left_out)


USUAL = selection_named(tuple(DEFAULT), ())


def selection_of(stats: object) -> Selection:
    """Checks a user's `stats`: None for the usual nine, a name, or several. A Selection passes as it is."""
    if stats is None or isinstance(stats, Selection):
        return stats or USUAL
    if isinstance(stats, bytes) or not isinstance(stats, Iterable):
        raise TypeError(f"stats must be a list of names, such as ['mean', 'p99'], not {type(stats).__name__}")
    names = (stats,) if isinstance(stats, str) else tuple(stats)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"stats must hold names, such as 'mean' or 'p99', not {type(name).__name__}")
    return _checked(names)


def is_offered(name: str) -> bool:
    """Whether `stats=` takes this name."""
    return name in OFFERED or (name not in STATISTICS and statistic_named(name) is not None)


@functools.lru_cache(1024)
def _checked(names: tuple[str, ...]) -> Selection:
    if not names:
        raise ValueError("stats is empty: name a statistic, or pass None for the usual nine")
    plain = {name.encode(errors="backslashreplace").decode() for name in names}  # A subclass of str cannot travel.
    for name in sorted(plain):
        if not is_offered(name):
            raise ValueError(
                f"stats has no {name[:40]!r}: choose from {', '.join(OFFERED)}, and percentiles from p0 to p100, "
                "such as p50 or p99.9"
            )
    return selection_named(_in_order(plain), ())


def _in_order(names: set[str]) -> tuple[str, ...]:
    return (*(name for name in OFFERED if name in names), *sorted(names.difference(OFFERED)))
