"""The records that only SummaryWriter makes. Its histograms and tiles are `Shards` and `Gallery`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._stats import Moments
from .base import OVERHEAD, Canvas, Key, Plain, ScalarForm, first_ranks

_REDUCTIONS: dict[str, Any] = {"mean": sum, "sum": sum, "max": np.max, "min": np.min}  # NumPy's keep a NaN.


@dataclass(slots=True)
class Mean(Plain):
    """A scalar of `add_scalar`: the mean over the ranks that log it."""

    wall_time: float
    moments: tuple[Any, ...]  # The fields of Moments.
    nonfinite_ranks: tuple[int, ...]
    form: ScalarForm | None

    @classmethod
    def of_number(cls, wall_time: float, rank: int, form: ScalarForm | None, number: float) -> Mean:
        return cls(wall_time, tuple(Moments.of_number(float(number))), () if math.isfinite(number) else (rank,), form)

    @classmethod
    def merge(cls, parts: Sequence[Mean]) -> Mean:
        moments = Moments.pooled([Moments._make(part.moments) for part in parts])
        holders = first_ranks([part.nonfinite_ranks for part in parts])
        return cls(parts[0].wall_time, tuple(moments), holders, parts[0].form)

    def footprint(self) -> int:
        return 2 * OVERHEAD

    def render(self, _key: Key, canvas: Canvas) -> None:
        if self.nonfinite_ranks:
            canvas.nonfinite(Moments._make(self.moments), self.nonfinite_ranks)
        canvas.scalar("", self.number, self.form)

    @property
    def number(self) -> float | None:
        return Moments._make(self.moments).mean()


@dataclass(slots=True)
class Reduced(Mean):
    """A trainer's metric, which says how its ranks' values are to be combined."""

    how: str  # "mean", "sum", "max" or "min".
    value: float  # For a mean, the weighted sum.
    weight: float

    @classmethod
    def of_metric(cls, wall_time: float, rank: int, number: float, how: str, weight: float) -> Reduced:
        one = Mean.of_number(wall_time, rank, None, number)
        return cls(wall_time, one.moments, one.nonfinite_ranks, None, how, number * weight, weight)

    @classmethod
    def merge(cls, parts: Sequence[Any]) -> Reduced:
        mean, how = Mean.merge(parts), parts[0].how
        value = _REDUCTIONS[how]([part.value for part in parts])
        weight = sum(part.weight for part in parts)
        return cls(mean.wall_time, mean.moments, mean.nonfinite_ranks, None, how, float(value), weight)

    @property
    def number(self) -> float | None:
        return self.value / self.weight if self.how == "mean" else self.value


@dataclass(slots=True)
class _Whole(Plain):
    """The base of a record whose key has a serial number, so that it neither merges nor travels."""

    wall_time: float

    @classmethod
    def merge(cls, parts: Sequence[Any]) -> Any:
        (only,) = parts
        return only


@dataclass(slots=True)
class Number(_Whole):
    """A single process's scalar that fits float32. It is the most common call, and several times cheaper than Mean."""

    number: float

    def render(self, _key: Key, canvas: Canvas) -> None:
        canvas.number(self.wall_time, self.number)


@dataclass(slots=True)
class Events(_Whole):
    """Serialised events that rank 0 has built."""

    events: tuple[bytes, ...]

    def footprint(self) -> int:
        return OVERHEAD + sum(map(len, self.events))

    def render(self, _key: Key, canvas: Canvas) -> None:
        canvas.events(self.events)
