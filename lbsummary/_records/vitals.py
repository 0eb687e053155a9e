"""The record of a step's vital signs. It is a few vectors, whose size does not depend on the number of ranks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._stats import Histogram, Moments
from .base import OVERHEAD, Canvas, Key

VITALS = "vitals"  # The call, and the tag after any prefix.
MOST_RANKS = 8
# So that they sort above all others, a NaN is kept as Inf, and an Inf as the greatest float.
NAN, INF, ABSENT = math.inf, float(np.finfo(np.float64).max), -math.inf
_ROUNDING = 1e-6

Vector = NDArray[np.float64]
Layout = int  # The checksum of a vector's names.


class Leaders(NamedTuple):
    """For each sign of a layout, the greatest values that ranks have measured, and those ranks."""

    values: Vector  # A column for each sign, in falling order.
    ranks: NDArray[np.int64]

    @classmethod
    def of_rank(cls, values: Sequence[float], rank: int) -> Leaders:
        row = np.nan_to_num(np.array([values], np.float64), nan=NAN, posinf=INF, neginf=ABSENT)
        return cls(row, np.full(row.shape, rank))

    @classmethod
    def merge(cls, parts: Sequence[Leaders]) -> Leaders:
        values, ranks = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        order = np.lexsort((ranks, -values), axis=0)[:MOST_RANKS]
        return cls(np.take_along_axis(values, order, 0), np.take_along_axis(ranks, order, 0))


class Norms(NamedTuple):
    """The norms of some parameters' gradients, as they were at one moment and without the loss scale."""

    values: Vector
    marks: NDArray[np.int64]  # For copies: a checksum for each, which just its copies share. Empty for shards.
    tolerance: float = 0.0
    ranks: int = 1
    gap: float = 0.0  # The greatest relative difference between those ranks' copies.

    def merged(self, other: Norms) -> Norms:
        mine, theirs = self.values, other.values
        if not len(self.marks):
            return self._replace(values=np.where(np.isnan(mine + theirs), np.nan, np.hypot(mine, theirs)))
        gap = max(self.gap, other.gap, _gap_between(mine, theirs))
        return self._replace(ranks=self.ranks + other.ranks, gap=gap)


class _Choice(NamedTuple):
    """One reading of a copy's norm."""

    layout: Layout
    place: int
    norm: float
    tolerance: float
    ranks: int
    gap: float


class Vitals(NamedTuple):
    """The loss, each parameter's gradient norm, and the signs that each rank has measured before any all-reduce."""

    wall_time: float
    loss: tuple[float, float]  # The weighted sum over the ranks that told theirs, and the sum of their weights.
    # By a checksum of the marks, which is None for shards, by layout, and by the moment. Shards add up.
    norms: dict[tuple[int | None, Layout, int], Norms]
    is_whole: bool  # Whether each rank could read all its gradients.
    signs: dict[Layout, Leaders]
    names: dict[Layout, tuple[str, ...]]  # Only of the layouts that are new.
    is_scaled: bool  # Whether gradients overflow as a matter of course.

    @property
    def mean_loss(self) -> float | None:
        return self.loss[0] / self.loss[1] if self.loss[1] else None

    @property
    def gradient_norm(self) -> float | None:
        if not (chosen := self.chosen_norms()):
            return None
        norms = [norm for _, _, norm in chosen]
        return math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)

    def chosen_norms(self) -> list[tuple[Layout, int, float]] | None:
        """Each piece of each gradient once, with its place in a layout. None unless all are whole.

        Of a copy's readings, the earliest counts that all its ranks have and agree on.
        """
        if not self.is_whole:
            return None
        chosen: list[tuple[Layout, int, float]] = []
        copies = [(layout, moment, norms) for (group, layout, moment), norms in self.norms.items() if group is not None]
        is_plain = len(copies) == 1 and copies[0][2].gap <= copies[0][2].tolerance
        for (group, layout, _), norms in self.norms.items():
            if group is None or is_plain:
                chosen += [(layout, place, norm) for place, norm in enumerate(norms.values.tolist())]
        if is_plain:
            return chosen
        for by_moment in _choices_by_mark(copies).values():
            most = max(choice.ranks for choice in by_moment.values())
            whole = [one for _, one in sorted(by_moment.items()) if one.ranks == most and one.gap <= one.tolerance]
            if not whole:
                return None
            best = next((choice for choice in whole if choice.gap <= _ROUNDING), whole[0])
            chosen.append((best.layout, best.place, best.norm))
        return chosen

    @classmethod
    def merge(cls, parts: Sequence[Vitals]) -> Vitals:
        norms: dict[tuple[int | None, Layout, int], Norms] = {}
        signs: dict[Layout, list[Leaders]] = {}
        for part in parts:
            for place, theirs in part.norms.items():
                norms[place] = norms[place].merged(theirs) if place in norms else theirs
            for layout, leaders in part.signs.items():
                signs.setdefault(layout, []).append(leaders)
        return cls(
            parts[0].wall_time,
            (sum(part.loss[0] for part in parts), sum(part.loss[1] for part in parts)),
            norms,
            all(part.is_whole for part in parts),
            {layout: Leaders.merge(leaders) for layout, leaders in signs.items()},
            {layout: names for part in parts for layout, names in part.names.items()},
            any(part.is_scaled for part in parts),
        )

    def footprint(self) -> int:
        vectors = [one.values for one in self.norms.values()] + [one.values for one in self.signs.values()]
        return 3 * OVERHEAD + 2 * sum(vector.nbytes for vector in vectors)

    def to_wire(self) -> tuple[tuple[Any, ...], None]:
        norms = {place: (one.values.tobytes(), one.marks.tobytes(), *one[2:]) for place, one in self.norms.items()}
        signs = {
            layout: (len(values), values.tobytes(), ranks.tobytes()) for layout, (values, ranks) in self.signs.items()
        }
        return tuple(self._replace(norms=norms, signs=signs)), None  # type: ignore[arg-type]

    @classmethod
    def from_wire(cls, fields: tuple[Any, ...], _histogram: Histogram) -> Vitals:
        packed: Any = cls(*fields)
        norms = {
            place: Norms(np.frombuffer(values), np.frombuffer(marks, np.int64), *others)
            for place, (values, marks, *others) in packed.norms.items()
        }
        signs = {
            layout: Leaders(np.frombuffer(values).reshape(rows, -1), np.frombuffer(ranks, np.int64).reshape(rows, -1))
            for layout, (rows, values, ranks) in packed.signs.items()
        }
        return cls(*fields)._replace(norms=norms, signs=signs)

    def render(self, _key: Key, canvas: Canvas) -> None:
        canvas.nonfinite(Moments(), ())  # They draw no warning here: the overview lists them, with their origin.
        canvas.scalar("/loss", self.mean_loss)
        canvas.scalar("/gradient_2norm", self.gradient_norm)


def _choices_by_mark(copies: Sequence[tuple[Layout, int, Norms]]) -> dict[int, dict[int, _Choice]]:
    """Each copy's readings by their moment. Ranks that differ in other parameters have sent it in different vectors."""
    found: dict[int, dict[int, _Choice]] = {}
    for layout, moment, norms in copies:
        for place, (mark, norm) in enumerate(zip(norms.marks.tolist(), norms.values.tolist(), strict=True)):
            by_moment = found.setdefault(mark, {})
            choice = _Choice(layout, place, norm, norms.tolerance, norms.ranks, norms.gap)
            if (known := by_moment.get(moment)) is not None:
                gap = max(known.gap, choice.gap, _gap_between(np.array([known.norm]), np.array([norm])))
                choice = known._replace(ranks=known.ranks + choice.ranks, gap=gap)
            by_moment[moment] = choice
    return found


def _gap_between(mine: Vector, theirs: Vector) -> float:
    differs = (mine != theirs) & ~(np.isnan(mine) & np.isnan(theirs))
    with np.errstate(invalid="ignore"):
        gaps = np.abs(mine - theirs)[differs] / np.maximum(mine, theirs)[differs]
    return float(np.nan_to_num(gaps, nan=math.inf).max(initial=0.0))
