"""The records of tensors: shards that add up, and copies of which one stands for all."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from .._base.errors import name_ranks
from .._kernels import merge_each
from .._stats import STATISTICS, USUAL, Histogram, Measurement, Moments, Need, Selection
from .._stats.statistics import selection_named
from .base import OVERHEAD, Batch, Canvas, Key, first_ranks
from .batch import merge_gathered
from .variants import Variant, merged_variants, odd_and_usual

STATS = "stats"  # The call that shows several statistics. Each other call for tensors is named after its only one.
UNSHOWN = "unshown"  # The call for copies that are only compared.
# What becomes of a point whose copies differ. The overview lists the first two as diverged. The last outweighs all.
LIST, WARN, LEAVE_OUT, _GAP = range(4)
# Two steps of rounding in each narrow type. Wider ones get the accuracy of the statistics themselves.
_TOLERANCES = (("float8", 0.25), ("bfloat16", 2.0**-7), ("float16", 2.0**-10))


@functools.cache
def need_of(call: str, replicated: bool = False) -> Need:
    """How much to measure for a call that is given no selection."""
    return (USUAL if call == STATS else Selection((call,))).need_for(replicated)


@functools.cache
def tolerance_of(type_name: str) -> float:
    """How far rounding may move a value of this type, relative to its tensor's scale."""
    return next((tolerance for name, tolerance in _TOLERANCES if name in type_name), 1e-6)


class Peak(NamedTuple):
    """Which rank holds a tensor's finite element of the greatest magnitude."""

    magnitude: float = -1.0
    rank: int = -1
    runner_up: float = -1.0  # The greatest on any other rank, or -1 if no other rank has a part.

    @classmethod
    def of(cls, moments: Moments, rank: int) -> Peak:
        return cls(float(max(moments.greatest, -moments.least, 0)), rank) if moments.size else cls()

    @classmethod
    def of_mean(cls, moments: Moments, rank: int) -> Peak:
        """For a mean, the ranks are compared by their own means."""
        return cls(abs(moments.center), rank) if moments.finite else cls()

    @classmethod
    def merge(cls, parts: Sequence[Peak]) -> Peak:
        magnitude, rank, _ = max(parts)
        return cls(magnitude, rank, max(part.runner_up if part.rank == rank else part.magnitude for part in parts))


class Shards(NamedTuple):
    """The measurement of some or all shards of one tensor."""

    wall_time: float
    measurement: Measurement
    nonfinite_ranks: tuple[int, ...] = ()
    selection: Selection = USUAL  # For the call STATS. Beyond its need, the measurement may lack some parts.
    peak: Peak = Peak()
    remainder: Fraction | None = None  # The share of a distributed array that is here without the rest of it.

    @classmethod
    def of_rank(
        cls, wall_time: float, measurement: Measurement, rank: int, selection: Selection = USUAL, pieces: int = 1
    ) -> Shards:
        """`pieces` is the number of shards, if this is one of a distributed array."""
        moments, remainder = measurement.moments, None if pieces == 1 else Fraction(1, pieces)
        holders = (rank,) if moments.nonfinite else ()
        return cls(wall_time, measurement, holders, selection, Peak.of(moments, rank), remainder)

    @classmethod
    def merge(cls, parts: Sequence[Shards]) -> Shards:
        return cls.merge_each([parts])[0]

    @classmethod
    def merge_each(cls, groups: Sequence[Sequence[Shards]]) -> list[Shards]:
        columns = [[*zip(*parts, strict=True)] for parts in groups]
        merged = merge_each([measurements for _, measurements, *_ in columns])
        return [
            cls(
                times[0],
                measurement,
                first_ranks(holders) if any(holders) else (),
                Selection.merge(selections),
                Peak.merge(peaks),
                (sum(filter(None, remainders), Fraction()) % 1 or None) if any(remainders) else None,
            )
            for measurement, (times, _, holders, selections, peaks, remainders) in zip(merged, columns, strict=True)
        ]

    def footprint(self) -> int:
        return 2 * OVERHEAD + self.measurement.histogram.nbytes

    def to_wire(self) -> tuple[tuple[Any, ...], Histogram]:
        wall_time, (moments, histogram), holders, selection, peak, remainder = self
        ratio = remainder and remainder.as_integer_ratio()
        return (wall_time, tuple(moments), holders, selection.names, selection.left_out, ratio, *peak), histogram

    @classmethod
    def from_wire(cls, fields: tuple[Any, ...], histogram: Histogram) -> Shards:
        wall_time, moments, holders, names, left_out, ratio, *peak = fields
        measurement, remainder = Measurement(Moments._make(moments), histogram), ratio and Fraction(*ratio)
        return cls(wall_time, measurement, holders, selection_named(names, left_out), Peak(*peak), remainder)

    def render(self, key: Key, canvas: Canvas) -> None:
        moments = self.measurement.moments
        if moments.nonfinite:
            canvas.nonfinite(moments, self.nonfinite_ranks)
        if self.remainder:
            canvas.warn(
                "shards",
                f"'{key.tag}' is left out at step {key.step}, as only some ranks have logged their shards of it. "
                "Every rank that holds a part of a distributed array must make the call",
            )
            return
        if left_out := self.selection.left_out:
            canvas.warn(
                "stats",
                f"the ranks or calls that log '{key.tag}' at step {key.step} give different stats=. What only some "
                f"of them ask for is left out: {', '.join(left_out)}",
            )
        for name, (_, value_of) in self.selection.statistics if key.call == STATS else [("", STATISTICS[key.call])]:
            suffix = name and "/" + name
            if value_of is None:
                canvas.histogram(suffix, self.measurement)
            else:
                canvas.scalar(suffix, value_of(self.measurement))


class Copy(NamedTuple):
    """A tensor, or one piece of it, that several ranks hold. The lowest rank's stands for all."""

    shards: Shards
    rank: int
    tolerance: float
    variants: tuple[Variant, ...] = ()  # Each one's moments, if the copies differ.
    if_apart: int = WARN
    nonfinite_ranks: tuple[int, ...] = ()  # Those whose copies hold NaN or Inf, once several are merged.
    # If ranks have read the piece at several moments, this is which. Its key's piece then begins with that and a colon.
    moment: int = 0
    ranks: int = 1  # How many copies are merged in it. A rank whose calls came in several rounds counts for each.

    @classmethod
    def gap(cls, wall_time: float, rank: int) -> Copy:
        """A piece that this rank cannot give, and has warned of. The whole point is left out."""
        return cls(Shards(wall_time, Measurement()), rank, 0.0, if_apart=_GAP)

    @property
    def wall_time(self) -> float:
        return self.shards.wall_time

    @property
    def is_left_out(self) -> bool:
        return self.if_apart == _GAP or (self.if_apart == LEAVE_OUT and bool(self.variants))

    @property
    def hidden_nonfinite(self) -> tuple[int, ...]:
        """The ranks whose copies hold NaN or Inf, if the one that is written does not."""
        return () if self.shards.nonfinite_ranks else self.nonfinite_ranks

    @classmethod
    def merge(cls, parts: Sequence[Copy]) -> Copy:
        by_rank: dict[int, list[Copy]] = {}
        for part in parts:
            by_rank.setdefault(part.rank, []).append(part)
        copies = [cls._join(by_rank[rank]) for rank in sorted(by_rank)]
        filled = [copy for copy in copies if copy.shards.measurement.moments.size] or copies
        agree = functools.partial(_agree, tolerance=max(part.tolerance for part in parts))
        variants = merged_variants((variant for copy in filled for variant in copy._all_variants()), agree)
        return filled[0]._replace(
            variants=variants if len(variants) > 1 else (),
            if_apart=max(part.if_apart for part in parts),
            nonfinite_ranks=first_ranks([part.nonfinite_ranks + part.shards.nonfinite_ranks for part in parts]),
            ranks=sum(copy.ranks for copy in copies),
        )

    def footprint(self) -> int:
        return self.shards.footprint()

    def to_wire(self) -> tuple[tuple[Any, ...], Histogram]:
        fields, histogram = self.shards.to_wire()
        variants = [(tuple(moments), rank, holders) for moments, rank, holders in self.variants]
        return tuple(self._replace(shards=fields, variants=variants)), histogram  # type: ignore[arg-type]

    @classmethod
    def from_wire(cls, fields: tuple[Any, ...], histogram: Histogram) -> Copy:
        packed: Any = cls(*fields)
        variants = tuple(Variant(Moments._make(moments), rank, holders) for moments, rank, holders in packed.variants)
        return cls(*fields)._replace(shards=Shards.from_wire(packed.shards, histogram), variants=variants)

    def render(self, key: Key, canvas: Canvas) -> None:
        if key.call == UNSHOWN:
            return
        if self.variants and self.if_apart != LIST:
            self._warn(key, canvas)
        if not self.is_left_out:
            self.shards.render(key, canvas)

    def _warn(self, key: Key, canvas: Canvas) -> None:
        low, high = sorted(variant.rank for variant in odd_and_usual(self.variants))
        if self.is_left_out:
            canvas.remark(
                "copies",
                f"'{key.tag}' is left out at step {key.step}: rank {low} and rank {high} seem to hold copies of it, "
                "but they differ. If they are shards, pass replicated=False. A gradient must be averaged before the "
                "update, and not inside it",
            )
            return
        holders = self.hidden_nonfinite
        canvas.warn(
            ("copies", bool(holders)),  # A NaN is news, even after the copies have drifted apart.
            f"'{key.tag}' is logged as replicated, but at step {key.step} the copies of rank {low} and rank {high} "
            f"differ; that of rank {self.rank} is written"
            + (f", which lacks the NaN or Inf on {name_ranks(holders)}" if holders else ""),
        )

    def _all_variants(self) -> tuple[Variant, ...]:
        return self.variants or (Variant(self.shards.measurement.moments, self.rank, self.ranks),)

    @classmethod
    def _join(cls, calls: list[Copy]) -> Copy:
        """One rank's several calls are shards of its copy."""
        if len(calls) == 1:
            return calls[0]
        is_own = all(call.ranks == 1 for call in calls)
        return calls[0]._replace(
            shards=Shards.merge([call.shards for call in calls]),
            tolerance=max(call.tolerance for call in calls),
            variants=next((call.variants for call in calls if call.variants), ()),
            ranks=1 if is_own else sum(call.ranks for call in calls),
        )


def _agree(mine: Moments, theirs: Moments, tolerance: float) -> bool:
    """Whether these could be two copies' moments."""
    if mine == theirs:
        return True
    if _nonfinite_counts(mine) != _nonfinite_counts(theirs):
        return False
    if not math.isclose(mine.finite, theirs.finite, rel_tol=1e-12):
        return False
    typical, peak = mine.root_mean_square, mine.magnitude
    return (
        max(abs(mine.center - theirs.center), abs(mine.spread - theirs.spread)) <= tolerance * typical
        and max(abs(mine.least - theirs.least), abs(mine.greatest - theirs.greatest)) <= tolerance * peak
    )


class Repeatable(NamedTuple):
    """An output that may not depend on the batch, as a position table's. If all ranks have it, it counts once."""

    shards: Shards
    single: Shards | None  # One rank's part, for as long as all are equal.
    mark: int  # A checksum of that part.
    batches: tuple[int, int]  # The least and the greatest checksum of the ranks' batches.

    @property
    def wall_time(self) -> float:
        return self.shards.wall_time

    @property
    def whole(self) -> Shards:
        """Ranks with one batch have equal outputs anyway."""
        least, greatest = self.batches
        return self.single if self.single is not None and least != greatest else self.shards

    @classmethod
    def merge(cls, parts: Sequence[Repeatable]) -> Repeatable:
        first = parts[0]
        is_equal = all(part.single is not None and part.mark == first.mark for part in parts)
        batches = min(min(part.batches) for part in parts), max(max(part.batches) for part in parts)
        shards = Shards.merge([part.shards for part in parts])
        return cls(shards, first.single if is_equal else None, first.mark, batches)

    def footprint(self) -> int:
        return 2 * self.shards.footprint()

    def to_wire(self) -> tuple[tuple[Any, ...], Histogram]:
        fields, histogram = self.shards.to_wire()
        single = None
        if self.single is not None:
            its_fields, its_histogram = self.single.to_wire()
            single = its_fields, its_histogram.packed() if its_histogram else b""
        return (fields, single, self.mark, self.batches), histogram

    @classmethod
    def from_wire(cls, fields: tuple[Any, ...], histogram: Histogram) -> Repeatable:
        shards, single, mark, batches = fields
        part = None
        if single is not None:
            its_fields, its_histogram = single
            part = Shards.from_wire(its_fields, Histogram.of_packed(its_histogram))
        return cls(Shards.from_wire(shards, histogram), part, mark, batches)

    def render(self, key: Key, canvas: Canvas) -> None:
        self.whole.render(key, canvas)


def _nonfinite_counts(moments: Moments) -> tuple[int, int, int]:
    return moments.nans, moments.positive_infs, moments.negative_infs


def with_pieces_joined(batch: Batch) -> Batch:
    """Once all ranks' records are merged, each piece is there once, and a tensor's pieces add up like shards."""
    if all(key.piece is None for key in batch):
        return batch
    points: dict[Key, list[Any]] = {}
    for key, record in _with_moments_chosen(batch).items():
        whole = record.whole if isinstance(record, Repeatable) else record
        points.setdefault(key if key.piece is None else key._replace(piece=None), []).append(whole)
    split = {key: [*map(_shards_in, pieces)] for key, pieces in points.items() if len(pieces) > 1}
    for key, joined in merge_gathered(split).items():
        copies = [piece for piece in points[key] if isinstance(piece, Copy)]
        if isinstance(joined, Shards) and copies:
            worst = max(copies, key=lambda copy: (copy.is_left_out, bool(copy.variants), bool(copy.nonfinite_ranks)))
            joined = worst._replace(shards=joined)
        points[key] = [joined]
    return {key: pieces[0] for key, pieces in points.items()}


def _with_moments_chosen(batch: Batch) -> Batch:
    """Of a piece that was read at several moments, the earliest counts that all its ranks have and agree on."""
    chosen: Batch = {}
    for key, record in batch.items():
        if isinstance(record, Copy) and record.moment and key.piece is not None:
            key = key._replace(piece=key.piece.partition(":")[2])
            if isinstance(other := chosen.get(key), Copy):
                record = min(other, record, key=lambda copy: (-copy.ranks, bool(copy.variants), copy.moment))
        chosen[key] = record
    return chosen


def measurements_in(records: Iterable[Any]) -> list[Measurement]:
    """Those of the tensors among these records."""
    return [_shards_in(record).measurement for record in records if type(record) in (Shards, Copy)]


def _shards_in(record: Shards | Copy) -> Shards:
    return record.shards if isinstance(record, Copy) else record
