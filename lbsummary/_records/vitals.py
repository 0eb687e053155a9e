"""The record of a step's vital signs. It is a few vectors, whose size does not depend on the number of ranks."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._stats import Histogram, Moments
from .base import OVERHEAD, Canvas, Key, first_ranks
from .variants import Variant, merged_variants

VITALS = "vitals"  # The call, and the tag after any prefix.
MOST_RANKS = 8
# So that they sort above all others, a NaN is kept as Inf, and an Inf as the greatest float.
NAN, INF, ABSENT = math.inf, float(np.finfo(np.float64).max), -math.inf
_ROUNDING = 1e-6
_NOISE = 1e-4  # Of the greatest norm. A smaller gradient may be nothing but rounding, which differs between devices.
_MOST_BATCHES = 16

Vector = NDArray[np.float64]
Layout = int  # The checksum of a vector's names.


class Leaders(NamedTuple):
    """For each sign of a layout, the greatest values that ranks have measured, and those ranks."""

    values: Vector  # A column for each sign, in falling order.
    ranks: NDArray[np.int64]

    @classmethod
    def of_rank(cls, values: Sequence[float], rank: int) -> Leaders:
        row = np.array([values], np.float64)
        if not np.isfinite(row).all():
            row = np.nan_to_num(row, nan=NAN, posinf=INF, neginf=ABSENT)
        return cls(row, np.full(row.shape, rank))

    @classmethod
    def merge(cls, parts: Sequence[Leaders]) -> Leaders:
        values, ranks = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        order = np.lexsort((ranks, -values), axis=0)[:MOST_RANKS]
        return cls(np.take_along_axis(values, order, 0), np.take_along_axis(ranks, order, 0))


class Slot(NamedTuple):
    """Which norms a vector holds."""

    group: int | None  # A checksum of the marks, which just its copies share. None for shards, which add up.
    layout: Layout
    moment: int


class Norms(NamedTuple):
    """The norms of some parameters' gradients, as they were at one moment and without the loss scale."""

    variants: tuple[Variant, ...]  # Each is a vector. There is one, unless the ranks' copies differ.
    marks: NDArray[np.int64]  # For copies: a checksum for each, which just its copies share. Empty for shards.
    tolerance: float = 0.0
    is_applied: bool = False  # Whether they are sure to be copies, and an optimizer takes them as they are.
    ranks: int = 1
    is_exact: bool = True  # Whether the copies agree far more closely than the tolerance asks.

    @classmethod
    def of_rank(
        cls, values: Vector, rank: int, marks: NDArray[np.int64], tolerance: float = 0.0, is_applied: bool = False
    ) -> Norms:
        return cls((Variant(values, rank, 1),), marks, tolerance, is_applied)

    @property
    def values(self) -> Vector:
        """Of copies, the lowest rank's."""
        values: Vector = self.variants[0].value
        return values

    @property
    def agree(self) -> bool:
        return len(self.variants) == 1

    def merged(self, other: Norms) -> Norms:
        mine, theirs = self.values, other.values
        if not len(self.marks):
            total = np.where(np.isnan(mine + theirs), np.nan, np.hypot(mine, theirs))
            return self._replace(variants=(self.variants[0]._replace(value=total),))
        agree = functools.partial(_agree, tolerance=self.tolerance)
        return self._replace(
            variants=merged_variants(self.variants + other.variants, agree),
            is_applied=self.is_applied and other.is_applied,
            ranks=self.ranks + other.ranks,
            is_exact=self.is_exact and other.is_exact and _agree(mine, theirs, _ROUNDING),
        )

    def at(self, place: int) -> Norms:
        """That of one parameter."""
        own = (one._replace(value=one.value[place : place + 1]) for one in self.variants)
        variants = merged_variants(own, functools.partial(_agree, tolerance=self.tolerance))
        return self._replace(variants=variants, marks=self.marks[place : place + 1])


class Gradients(NamedTuple):
    """Some parameters' norms, and where their names stand."""

    layout: Layout
    start: int  # The place of the first in the layout.
    norms: Norms


class Vitals(NamedTuple):
    """The loss, each parameter's gradient norm, and the signs that each rank has measured before any all-reduce."""

    wall_time: float
    loss: tuple[float, float]  # The weighted sum over the ranks that told theirs, and the sum of their weights.
    norms: dict[Slot, Norms]
    is_whole: bool  # Whether each rank could read all its gradients.
    signs: dict[Layout, Leaders]
    names: dict[Layout, tuple[str, ...]]  # Only of the layouts that are new.
    is_scaled: bool  # Whether gradients overflow as a matter of course.
    # The ranks by the checksum of their batch. The least checksums are a sample in which equal batches stay together.
    batches: dict[int, tuple[int, ...]]

    @property
    def mean_loss(self) -> float | None:
        total, weight = self.loss
        return total / weight if weight else None

    @property
    def gradient_norm(self) -> float | None:
        return total_of(self.chosen_gradients())

    def chosen_gradients(self) -> list[Gradients]:
        """Each piece of each gradient once. Empty unless all are whole.

        Of a copy's readings, the earliest counts that all its ranks have and agree on. If they agree on none, and
        those are what the optimizers get, the lowest rank's counts.
        """
        if not self.is_whole:
            return []
        chosen = [Gradients(slot.layout, 0, norms) for slot, norms in self.norms.items() if slot.group is None]
        for readings in self._readings_of_copies():
            exact = [one for one in readings if one.norms.agree and one.norms.is_exact]
            agreed = [one for one in readings if one.norms.agree]
            applied = [one for one in readings if one.norms.is_applied]
            if not (candidates := exact or agreed or applied):
                return []
            chosen.append(candidates[0])
        return chosen

    def applied_copies(self) -> list[Gradients]:
        """The gradients that the optimizers of several ranks get, and that should be equal."""
        last_readings = [readings[-1] for readings in self._readings_of_copies()]
        return [one for one in last_readings if one.norms.is_applied and one.norms.ranks > 1]

    def averaged_shards(self) -> tuple[Gradients, Gradients] | None:
        """Two ranks' vectors that are equal in every gradient, although their weights are no copies."""
        seen: dict[tuple[Layout, bytes], Norms] = {}
        for slot, norms in self.norms.items():
            if slot.group is not None and norms.is_applied and norms.values.any() and np.isfinite(norms.values).all():
                other = seen.setdefault((slot.layout, norms.values.tobytes()), norms)
                if not np.array_equal(other.marks, norms.marks):
                    return Gradients(slot.layout, 0, other), Gradients(slot.layout, 0, norms)
        return None

    @classmethod
    def merge(cls, parts: Sequence[Vitals]) -> Vitals:
        norms: dict[Slot, Norms] = {}
        signs: dict[Layout, list[Leaders]] = {}
        batches: dict[int, tuple[int, ...]] = {}
        for part in parts:
            for slot, theirs in part.norms.items():
                norms[slot] = norms[slot].merged(theirs) if slot in norms else theirs
            for layout, leaders in part.signs.items():
                signs.setdefault(layout, []).append(leaders)
            for checksum, ranks in part.batches.items():
                batches[checksum] = first_ranks([batches.get(checksum, ()), ranks])
        totals, weights = zip(*(part.loss for part in parts), strict=True)
        return cls(
            parts[0].wall_time,
            (sum(totals), sum(weights)),
            norms,
            all(part.is_whole for part in parts),
            {layout: Leaders.merge(leaders) for layout, leaders in signs.items()},
            {layout: names for part in parts for layout, names in part.names.items()},
            any(part.is_scaled for part in parts),
            dict(sorted(batches.items())[:_MOST_BATCHES]),
        )

    def footprint(self) -> int:
        vectors = [one.values for one in self.norms.values()] + [one.values for one in self.signs.values()]
        return 3 * OVERHEAD + 2 * sum(vector.nbytes for vector in vectors)

    def to_wire(self) -> tuple[tuple[Any, ...], None]:
        norms = {}
        for slot, (variants, marks, *others) in self.norms.items():
            packed = [(values.tobytes(), rank, holders) for values, rank, holders in variants]
            norms[tuple(slot)] = (packed, marks.tobytes(), *others)
        signs = {
            layout: (len(values), values.tobytes(), ranks.tobytes()) for layout, (values, ranks) in self.signs.items()
        }
        return tuple(self._replace(norms=norms, signs=signs)), None  # type: ignore[arg-type]

    @classmethod
    def from_wire(cls, fields: tuple[Any, ...], _histogram: Histogram) -> Vitals:
        packed: Any = cls(*fields)
        norms = {}
        for slot, (variants, marks, *others) in packed.norms.items():
            unpacked = tuple(Variant(np.frombuffer(values), rank, holders) for values, rank, holders in variants)
            norms[Slot(*slot)] = Norms(unpacked, np.frombuffer(marks, np.int64), *others)
        signs = {
            layout: Leaders(np.frombuffer(values).reshape(rows, -1), np.frombuffer(ranks, np.int64).reshape(rows, -1))
            for layout, (rows, values, ranks) in packed.signs.items()
        }
        return cls(*fields)._replace(norms=norms, signs=signs)

    def render(self, _key: Key, canvas: Canvas) -> None:
        canvas.nonfinite(Moments(), ())  # They draw no warning here: the overview lists them, with their origin.
        canvas.scalar("/loss", self.mean_loss)
        canvas.scalar("/gradient_2norm", self.gradient_norm)

    def _readings_of_copies(self) -> Iterator[list[Gradients]]:
        """For each set of copies, the readings that all its ranks have, the earliest first."""
        copies = {slot: norms for slot, norms in self.norms.items() if slot.group is not None}
        marks = list({slot.group: norms.marks for slot, norms in copies.items()}.values())
        found: dict[int | None, dict[int, Gradients]] = {}
        if len(marks) < 2 or len(np.unique(np.concatenate(marks))) == sum(map(len, marks)):
            for slot, norms in copies.items():
                found.setdefault(slot.group, {})[slot.moment] = Gradients(slot.layout, 0, norms)
        else:  # Ranks that differ in some parameters have sent the others in different vectors.
            for slot, norms in copies.items():
                for place, mark in enumerate(norms.marks.tolist()):
                    by_moment, own = found.setdefault(mark, {}), norms.at(place)
                    if slot.moment in by_moment:
                        own = own.merged(by_moment[slot.moment].norms)
                    by_moment[slot.moment] = Gradients(slot.layout, place, own)
        for by_moment in found.values():
            most = max(one.norms.ranks for one in by_moment.values())
            yield [by_moment[moment] for moment in sorted(by_moment) if by_moment[moment].norms.ranks == most]


def total_of(gradients: Sequence[Gradients]) -> float | None:
    """The norm of all of them together."""
    if not gradients:
        return None
    norms = np.concatenate([one.norms.values for one in gradients])
    return math.nan if np.isnan(norms).any() else math.hypot(*norms.tolist())


def differences(mine: Vector, theirs: Vector, tolerance: float) -> NDArray[np.bool_]:
    """Where two vectors of norms are farther apart than rounding explains."""
    noise = _NOISE * np.max(mine, where=np.isfinite(mine), initial=0.0)
    return ~np.isclose(mine, theirs, tolerance, tolerance * noise, equal_nan=True)


def _agree(mine: Vector, theirs: Vector, tolerance: float) -> bool:
    return mine.tobytes() == theirs.tobytes() or not differences(mine, theirs, tolerance).any()
