"""What recording calls leave behind, and how records of one call, tag and step merge.

Every `merge` is associative and does not depend on the order of its parts, apart from float64 rounding and the wall
time. Fields are plain values, so that `_wire` can send any record.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from ._measurement import Measurement
from ._moments import Moments

_RANKS_NAMED = 4
_OVERHEAD = 400  # About what a record and its key take in memory.
_FIXED_POINT = 2**1074  # Times this, every finite float64 is an integer.

Pixels = tuple[int, int, int, bytes]  # Height, width, channels, and that many bytes.


class Shards(NamedTuple):
    """Parts of one tensor."""

    wall_time: float
    measurement: Measurement
    nonfinite_ranks: tuple[int, ...]

    @classmethod
    def merge(cls, parts: Sequence[Any]) -> Shards:
        return cls(parts[0].wall_time, Measurement.merge([part.measurement for part in parts]), _first_holders(parts))


class Copy(NamedTuple):
    """A tensor that several ranks hold whole. The lowest rank's stands for all."""

    wall_time: float
    measurement: Measurement
    nonfinite_ranks: tuple[int, ...]
    rank: int
    tolerance: float  # How far rounding may move a value, relative to the tensor's scale.
    disagreeing: tuple[int, ...] = ()  # Two ranks whose copies differ.

    @classmethod
    def merge(cls, parts: Sequence[Copy]) -> Copy:
        by_rank: dict[int, list[Copy]] = {}
        for part in parts:
            by_rank.setdefault(part.rank, []).append(part)
        copies = [cls._join(by_rank[rank]) for rank in sorted(by_rank)]
        first, *others = [copy for copy in copies if copy.measurement.moments.size] or copies
        pairs = [part.disagreeing for part in parts if part.disagreeing]
        pairs += [(first.rank, other.rank) for other in others if not first._agrees_with(other)]
        return first._replace(disagreeing=min(pairs, default=()))

    @classmethod
    def _join(cls, calls: list[Copy]) -> Copy:
        """One rank's several calls are shards of its copy."""
        if len(calls) == 1:
            return calls[0]
        return cls(*Shards.merge(calls), calls[0].rank, max(call.tolerance for call in calls))

    def _agrees_with(self, other: Copy) -> bool:
        mine, theirs = self.measurement.moments, other.measurement.moments
        if mine == theirs:
            return True
        if (mine.nans, mine.positive_infs, mine.negative_infs) != (
            theirs.nans,
            theirs.positive_infs,
            theirs.negative_infs,
        ):
            return False
        if not math.isclose(mine.finite, theirs.finite, rel_tol=1e-12):
            return False
        tolerance = max(self.tolerance, other.tolerance)
        typical, peak = mine.root_mean_square, max(mine.greatest, -mine.least)
        return (
            max(abs(mine.center - theirs.center), abs(mine.spread - theirs.spread)) <= tolerance * typical
            and max(abs(mine.least - theirs.least), abs(mine.greatest - theirs.greatest)) <= tolerance * peak
        )


class Total(NamedTuple):
    """A sum of numbers, kept exactly, so that large terms which cancel do not swallow small ones."""

    wall_time: float
    measurement: Measurement  # Counts the terms that are NaN or Inf.
    nonfinite_ranks: tuple[int, ...]
    fixed_point: int

    @classmethod
    def of_number(cls, wall_time: float, number: float, rank: int) -> Total:
        measurement = Measurement(Moments.of_number(float(number)))
        if not math.isfinite(number):
            return cls(wall_time, measurement, (rank,), 0)
        numerator, denominator = number.as_integer_ratio()
        return cls(wall_time, measurement, (), numerator * (_FIXED_POINT // denominator))

    @classmethod
    def merge(cls, parts: Sequence[Total]) -> Total:
        return cls(*Shards.merge(parts), sum(part.fixed_point for part in parts))

    def value(self) -> float | None:
        if self.measurement.moments.nonfinite:
            return self.measurement.moments.mean()
        try:
            return self.fixed_point / _FIXED_POINT
        except OverflowError:
            return math.inf if self.fixed_point > 0 else -math.inf


class Chosen(NamedTuple):
    """A value of which only one is kept: that with the least `priority`."""

    wall_time: float
    priority: tuple[int, int]  # For users' calls: the rank, and a number that falls with each call.
    value: Any  # A number, UTF-8 text, an image's (format, Pixels), or a finding of `watch`.

    @classmethod
    def merge(cls, parts: Sequence[Chosen]) -> Chosen:
        return min(parts, key=lambda part: part.priority)


class Gallery(NamedTuple):
    """The first `most` images, in the order of ranks and calls."""

    wall_time: float
    most: int
    images: tuple[tuple[tuple[int, int, int], Pixels], ...]  # Each with its rank, call and place in the batch.

    @classmethod
    def merge(cls, parts: Sequence[Gallery]) -> Gallery:
        most = min(part.most for part in parts)
        images = sorted(image for part in parts for image in part.images)
        return cls(parts[0].wall_time, most, tuple(images[:most]))


Record: TypeAlias = Shards | Copy | Total | Chosen | Gallery
# The call, the tag, the step, and for a Copy which piece of the tensor it is. One key always has one type of record.
Key: TypeAlias = tuple[str, str, int, str | None]
Batch: TypeAlias = dict[Key, Record]


def merge_records(parts: Sequence[Any]) -> Record:
    merged: Record = parts[0] if len(parts) == 1 else parts[0].merge(parts)
    return merged


def merge_batches(batches: Iterable[Batch]) -> Batch:
    """Keys keep the order of their first appearance."""
    filled = [batch for batch in batches if batch]
    if len(filled) == 1:
        return filled[0]
    gathered: dict[Key, list[Record]] = {}
    for batch in filled:
        for key, record in batch.items():
            gathered.setdefault(key, []).append(record)
    return {key: merge_records(parts) for key, parts in gathered.items()}


def footprint(record: Record) -> int:
    """Roughly the bytes that a record holds."""
    if isinstance(record, Chosen):
        return _OVERHEAD + (0 if type(record.value) is float else _bytes_in(record.value))
    if isinstance(record, Gallery):
        return _OVERHEAD + _bytes_in(record.images)
    return 2 * _OVERHEAD + 2 * record.measurement.histogram.bins.nbytes


def _bytes_in(value: object) -> int:
    if isinstance(value, tuple):
        return sum(map(_bytes_in, value))
    return len(value) if isinstance(value, bytes) else 0


def _first_holders(parts: Sequence[Any]) -> tuple[int, ...]:
    ranks = {rank for part in parts for rank in part.nonfinite_ranks}
    return tuple(sorted(ranks)[:_RANKS_NAMED])
