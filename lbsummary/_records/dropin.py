"""The records that only SummaryWriter makes. Its histograms and tiles are `Shards` and `Gallery`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._stats import Moments
from .base import OVERHEAD, Canvas, Key, Plain, ScalarForm, first_ranks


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
        moments = Moments._make(self.moments)
        if moments.nonfinite:
            canvas.nonfinite(moments, self.nonfinite_ranks)
        canvas.scalar("", moments.mean(), self.form)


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

    value: float

    def render(self, _key: Key, canvas: Canvas) -> None:
        canvas.number(self.wall_time, self.value)


@dataclass(slots=True)
class Events(_Whole):
    """Serialised events that rank 0 has built."""

    events: tuple[bytes, ...]

    def footprint(self) -> int:
        return OVERHEAD + sum(map(len, self.events))

    def render(self, _key: Key, canvas: Canvas) -> None:
        canvas.events(self.events)
