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
_COPIES_MAY_DIFFER = 2.0**-7  # Two steps of bfloat16's rounding.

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


class Vitals(NamedTuple):
    """The loss, each parameter's gradient norm, and the signs that each rank has measured before any all-reduce."""

    wall_time: float
    loss: tuple[float, int]  # The sum over the ranks that told theirs, and the number of those.
    norms: dict[tuple[str | None, Layout], Vector]  # By piece, as in `Key`: shards add up, and copies count once.
    is_whole: bool  # Whether every rank has given gradients that are whole, and its copies agree.
    signs: dict[Layout, Leaders]
    names: dict[Layout, tuple[str, ...]]  # Only of the layouts that are new.
    scale: float  # The loss scale that the norms still hold.
    is_scaled: bool  # Whether gradients overflow as a matter of course.

    @property
    def mean_loss(self) -> float | None:
        return self.loss[0] / self.loss[1] if self.loss[1] else None

    @property
    def gradient_norm(self) -> float | None:
        """Without the loss scale."""
        if not (self.is_whole and self.norms):
            return None
        norms = np.concatenate(list(self.norms.values()))
        return math.nan if np.isnan(norms).any() else math.hypot(*norms.tolist()) / (self.scale or 1.0)

    @classmethod
    def merge(cls, parts: Sequence[Vitals]) -> Vitals:
        norms: dict[tuple[str | None, Layout], Vector] = {}
        signs: dict[Layout, list[Leaders]] = {}
        is_whole = all(part.is_whole for part in parts)
        for part in parts:
            for (piece, layout), theirs in part.norms.items():
                if (mine := norms.get((piece, layout))) is None:
                    norms[piece, layout] = theirs
                elif piece is None:
                    norms[piece, layout] = np.where(np.isnan(mine + theirs), np.nan, np.hypot(mine, theirs))
                else:
                    is_whole &= np.allclose(mine, theirs, _COPIES_MAY_DIFFER, 0, equal_nan=True)
            for layout, leaders in part.signs.items():
                signs.setdefault(layout, []).append(leaders)
        return cls(
            parts[0].wall_time,
            (sum(part.loss[0] for part in parts), sum(part.loss[1] for part in parts)),
            norms,
            is_whole,
            {layout: Leaders.merge(leaders) for layout, leaders in signs.items()},
            {layout: names for part in parts for layout, names in part.names.items()},
            max(part.scale for part in parts),
            any(part.is_scaled for part in parts),
        )

    def footprint(self) -> int:
        vectors = [*self.norms.values(), *(array for leaders in self.signs.values() for array in leaders)]
        return 3 * OVERHEAD + sum(vector.nbytes for vector in vectors)

    def to_wire(self) -> tuple[tuple[Any, ...], None]:
        norms = {place: vector.tobytes() for place, vector in self.norms.items()}
        signs = {
            layout: (len(values), values.tobytes(), ranks.tobytes()) for layout, (values, ranks) in self.signs.items()
        }
        return (*self[:2], norms, self.is_whole, signs, *self[5:]), None

    @classmethod
    def from_wire(cls, fields: tuple[Any, ...], _histogram: Histogram) -> Vitals:
        norms = {place: np.frombuffer(data) for place, data in fields[2].items()}
        signs = {
            layout: Leaders(np.frombuffer(values).reshape(rows, -1), np.frombuffer(ranks, np.int64).reshape(rows, -1))
            for layout, (rows, values, ranks) in fields[4].items()
        }
        return cls(fields[0], fields[1], norms, fields[3], signs, *fields[5:])

    def render(self, _key: Key, canvas: Canvas) -> None:
        canvas.nonfinite(Moments(), ())  # They draw no warning here: the overview lists them, with their origin.
        canvas.scalar("/loss", self.mean_loss)
        canvas.scalar("/gradient_2norm", self.gradient_norm)
