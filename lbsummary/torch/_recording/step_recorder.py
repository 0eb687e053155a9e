"""Measures parts of tensors, and hands them to the recorder under the tags of one step."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..._backends.torch import TensorShard, measure_each
from ..._flushing import Rekeyed
from ..._kernels import Later, Soon, note_histogram, then, together
from ..._kernels.norms import shared_reads
from ..._records import Key
from ..._records.tensors import LEAVE_OUT, Copy, Shards
from ..._stats import Measurement, Need
from .._compat import unobserved
from .._model import Part
from .._model.identities import is_in_doubt
from .._omissions import FAILURES, Guard, LeftOutError, Omissions
from .._options import Options
from .._probes import Scene
from .masks import Padding, measure_where

_MOST_WAITING_BYTES = 2**21  # On a device, for one tag.


@dataclass
class Blob:
    """A tensor and its gradient as this rank has measured them, for `debug_information`."""

    name: str
    layer: str
    size: tuple[int, ...] = ()
    data: Soon[Measurement] = field(default_factory=Measurement)
    diff: Soon[Measurement] = field(default_factory=Measurement)


class Measured(NamedTuple):
    """A part's measurement, with what it takes to join it with the other ranks'."""

    measurement: Soon[Measurement]
    piece: Soon[str | None] = None
    tolerance: float = 0.0
    counts: bool = True
    may_overflow: bool = False  # As a scaler's gradients do. The overview tells when that does harm, so none warns.


class StepRecorder:
    """All that is written for one prefix and step goes through here."""

    def __init__(self, scene: Scene, omissions: Omissions, options: Options) -> None:
        self.scene, self.options, self.padding = scene, options, Padding(scene)
        self.outputs: list[Blob] = []  # Those of the latest passes.
        self.parameters: dict[str, Blob] = {}
        self._omissions, self._stats = omissions, options.stats_at(scene.step.number)
        self._ahead: dict[tuple[int, Need], Soon[Measurement]] = {}  # By the part's `id`.

    def guard(self, tag: str) -> Guard:
        return self._omissions.guard(f"'{self.scene.prefix}{tag}'")

    def leave_out(self, tag: str, error: Exception) -> None:
        self._omissions.add(f"'{self.scene.prefix}{tag}'", error)

    @contextlib.contextmanager
    def measuring_together(self, parts: Iterable[tuple[Part, bool]]) -> Iterator[None]:
        """Measure these at once, each with its `is_shown`. In the block, `measure` hands out the results."""
        by_need: dict[Need, list[Part]] = {}
        for part, is_shown in parts:
            if part.scale.is_one:  # The others need a copy, so they go one at a time.
                by_need.setdefault(self._need_for(part, is_shown), []).append(part)
        for need, alike in by_need.items():
            with contextlib.suppress(*FAILURES), unobserved():  # `measure` then finds out which one is at fault.
                measured = measure_each([part.values for part in alike], need)
                self._ahead.update(zip([(id(part), need) for part in alike], measured, strict=True))
        try:
            yield
        finally:
            self._ahead.clear()

    def measure(self, part: Part, is_shown: bool = False) -> Soon[Measurement]:
        """At least the moments, from which come the total norm and the comparison of copies."""
        need = self._need_for(part, is_shown)
        if (measured := self._ahead.get((id(part), need))) is None:
            try:
                with unobserved():
                    measured = measure_part(part.unscaled(), need)
            except TypeError as error:  # Of a type that packs several values.
                raise LeftOutError(str(error)) from None
        if isinstance(measured, Measurement) and part.scale.is_one and measured.moments.size == part.values.numel():
            shared_reads.note(part.values, measured.moments.norm())  # For the vital signs.
        return measured

    def measure_parameter(self, name: str, part: Part, is_shown: bool = True) -> Measured:
        """Of a part that goes with the parameter of this name."""
        return Measured(self.measure(part, is_shown), self.scene.piece_of(name, part), part.tolerance, part.counts)

    def shards_of(self, measurement: Measurement) -> Shards:
        step = self.scene.step
        return Shards.of_rank(step.wall_time, measurement, self.scene.recorder.rank, self.options.stats_at(step.number))

    def record(self, key: Key, measured: Measured, name: str = "", moment: int = 0, if_apart: int = LEAVE_OUT) -> None:
        """`name` tells apart the tensors that make one point, and `moment` the readings of one of them.

        `if_apart` is what becomes of the point if its copies differ, provided that they are sure to be copies.
        """
        rank, tolerance = self.scene.recorder.rank, measured.tolerance
        blank = self.shards_of(Measurement())

        def placed(ready: Sequence[Any]) -> Rekeyed:
            measurement, piece = ready
            shards = Shards.of_rank(blank.wall_time, measurement, rank, blank.selection)
            if measured.may_overflow:
                shards = shards._replace(nonfinite_ranks=())
            if piece is None:
                return Rekeyed(key, shards)
            copy = Copy(shards, rank, tolerance, if_apart=LEAVE_OUT if is_in_doubt(piece) else if_apart, moment=moment)
            piece = f"{moment}:{name}@{piece}" if moment else f"{name}@{piece}"
            return Rekeyed(key._replace(piece=piece), copy)

        if measured.counts:
            self.add(key, then(together([measured.measurement, measured.piece]), placed))

    def add(self, key: Key, record: Soon[Rekeyed]) -> None:
        if key.call == "stats" and self._stats.need == Need.HISTOGRAM:
            note_histogram()
        if isinstance(record, Later):
            self.scene.add(key, record)
        else:
            self.scene.add(record.key, record.record)

    def gap(self, key: Key) -> None:
        """This rank lacks a part of the point, so the other ranks' parts are not written either."""
        rank = self.scene.recorder.rank
        self.scene.add(key._replace(piece=f"gap {rank}"), Copy.gap(self.scene.step.wall_time, rank))

    def _need_for(self, part: Part, is_shown: bool) -> Need:
        return self._stats.need_for(replicated=True) if is_shown and part.counts else Need.MOMENTS


def measure_part(part: Part, need: Need) -> Soon[Measurement]:
    return TensorShard(part.values).measure(need) if part.keep is None else measure_where(part.keep, part.values, need)


def merged(parts: Sequence[Soon[Measurement]]) -> Soon[Measurement]:
    return then(together(parts), Measurement.merge)


def folded(parts: list[Soon[Measurement]]) -> list[Soon[Measurement]]:
    """With those merged that are on the host. If many wait on a device, the older ones are fetched, to bound memory."""
    ready = [part for part in parts if not isinstance(part, Later)]
    waiting = [part for part in parts if isinstance(part, Later)]
    if sum(part.size for part in waiting) > _MOST_WAITING_BYTES:
        half = len(waiting) // 2
        ready, waiting = ready + [part.fetch() for part in waiting[:half]], waiting[half:]
    return [Measurement.merge(ready), *waiting] if ready else [*waiting]
