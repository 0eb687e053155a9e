"""The record of one norm over another, each of a whole distributed tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from .._stats import Moments
from .base import OVERHEAD, Canvas, Key, Plain, first_ranks

_Norms = tuple[float, float]


@dataclass(slots=True)
class Ratio(Plain):
    """The norms above and below the line, by piece. Shards are under None and add up; copies count once."""

    wall_time: float
    norms: dict[str | None, _Norms]
    tolerance: float
    disagree: bool = False
    nonfinite_ranks: tuple[int, ...] = ()

    @classmethod
    def merge(cls, parts: Sequence[Ratio]) -> Ratio:
        norms: dict[str | None, _Norms] = {}
        tolerance, disagree = max(part.tolerance for part in parts), any(part.disagree for part in parts)
        for piece, theirs in (item for part in parts for item in part.norms.items()):
            if piece is None:
                norms[None] = _added([norms.get(None, (0.0, 0.0)), theirs])
            else:
                mine = norms.setdefault(piece, theirs)
                disagree |= not all(_agree(*pair, tolerance) for pair in zip(mine, theirs, strict=True))
        return cls(
            parts[0].wall_time, norms, tolerance, disagree, first_ranks([part.nonfinite_ranks for part in parts])
        )

    def footprint(self) -> int:
        return OVERHEAD * (1 + len(self.norms))

    def render(self, key: Key, canvas: Canvas) -> None:
        above, below = _added(list(self.norms.values()))
        if self.disagree:
            canvas.remark("copies", f"'{key.tag}' is left out at step {key.step}: the ranks' copies differ")
        elif below:
            if self.nonfinite_ranks:
                canvas.nonfinite(Moments.of_number(above / below), self.nonfinite_ranks)
            canvas.scalar("", above / below)


def _added(norms: list[_Norms]) -> _Norms:
    return math.hypot(*(above for above, _ in norms)), math.hypot(*(below for _, below in norms))


def _agree(mine: float, theirs: float, tolerance: float) -> bool:
    return math.isclose(mine, theirs, rel_tol=tolerance) or (math.isnan(mine) and math.isnan(theirs))
