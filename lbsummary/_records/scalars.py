"""The records of single numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from .._stats import Histogram, Moments
from .base import OVERHEAD, Canvas, Chosen, Key, first_ranks

_FIXED_POINT = 2**1074  # Times this, every finite float64 is an integer.


@dataclass(slots=True)
class Scalar(Chosen):
    """One rank's number."""

    number: float
    nonfinite_ranks: tuple[int, ...] = ()  # Also those whose number is not the one that is written.

    @classmethod
    def of_number(cls, wall_time: float, priority: tuple[int, int], number: float) -> Scalar:
        rank, _ = priority
        return cls(wall_time, priority, number, () if math.isfinite(number) else (rank,))

    @classmethod
    def merge(cls, parts: Sequence[Scalar]) -> Scalar:
        chosen = min(parts, key=lambda part: part.priority)
        if not any(part.nonfinite_ranks for part in parts):
            return chosen
        return replace(chosen, nonfinite_ranks=first_ranks([part.nonfinite_ranks for part in parts]))

    def render(self, _key: Key, canvas: Canvas) -> None:
        if not math.isfinite(self.number):
            canvas.nonfinite(Moments.of_number(self.number), self.priority[:1])
        canvas.scalar("", self.number)


class Total(NamedTuple):
    """A sum of numbers, kept exactly, so that large terms which cancel do not swallow small ones."""

    wall_time: float
    fixed_point: int  # The sum of the finite terms.
    nonfinite: Moments = Moments()  # Counts the other terms.
    nonfinite_ranks: tuple[int, ...] = ()

    @classmethod
    def of_number(cls, wall_time: float, number: float, rank: int) -> Total:
        if not math.isfinite(number):
            return cls(wall_time, 0, Moments.of_number(number), (rank,))
        numerator, denominator = number.as_integer_ratio()
        return cls(wall_time, numerator * (_FIXED_POINT // denominator))

    @classmethod
    def merge(cls, parts: Sequence[Total]) -> Total:
        times, sums, nonfinite, holders = zip(*parts, strict=True)
        if not any(holders):
            return cls(times[0], sum(sums))
        return cls(times[0], sum(sums), functools.reduce(Moments.merge, nonfinite), first_ranks(holders))

    def footprint(self) -> int:
        return 2 * OVERHEAD

    def to_wire(self) -> tuple[tuple[Any, ...], None]:
        return (self.wall_time, self.fixed_point, tuple(self.nonfinite), self.nonfinite_ranks), None

    @classmethod
    def from_wire(cls, fields: tuple[Any, ...], _histogram: Histogram) -> Total:
        wall_time, fixed_point, nonfinite, holders = fields
        return cls(wall_time, fixed_point, Moments._make(nonfinite), holders)

    @property
    def number(self) -> float | None:
        if self.nonfinite_ranks:
            return self.nonfinite.mean()
        try:
            return self.fixed_point / _FIXED_POINT
        except OverflowError:
            return math.inf if self.fixed_point > 0 else -math.inf

    def render(self, _key: Key, canvas: Canvas) -> None:
        if self.nonfinite_ranks:
            canvas.nonfinite(self.nonfinite, self.nonfinite_ranks)
        canvas.scalar("", self.number)
