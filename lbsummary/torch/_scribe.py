"""Measures parts of tensors, and hands them to the recorder under the tags of one step."""

import time
from collections import Counter

from .._backends.torch import TensorShard
from .._flushing import Rekeyed
from .._kernels import Later, Soon, then
from .._records import Key
from .._records.tensors import Copy, Shards, tolerance_of
from .._session import Recorder
from .._stats import Measurement, Need, Selection
from ._holdings import Part
from ._omissions import Guard, Omissions
from ._tensors import unobserved

_LEAST_TOLERANCE = 1e-4  # Where ranks compute the same gradient each by itself, their devices may round differently.


class Scribe:
    """All that is written for one prefix and step goes through here."""

    def __init__(self, recorder: Recorder, omissions: Omissions, prefix: str, step: int, stats: Selection) -> None:
        self.recorder, self.prefix, self.step = recorder, prefix, step
        self._omissions, self._stats = omissions, stats
        self._drafts: dict[str, set[Key]] = {}
        self._calls: Counter[str] = Counter()

    def guard(self, tag: str) -> Guard:
        return self._omissions.guard(f"'{self.prefix}{tag}'")

    def leave_out(self, tag: str, error: Exception) -> None:
        self._omissions.add(f"'{self.prefix}{tag}'", error)

    def key(self, call: str, tag: str, piece: str | None = None) -> Key:
        return self.recorder.key(call, self.prefix + tag, self.step, piece)

    def measure(self, part: Part, is_shown: bool = False) -> Soon[Measurement]:
        """At least the moments, from which come the total norm and the comparison of copies."""
        need = self._stats.need_for(replicated=True) if is_shown and part.counts else Need.MOMENTS
        with unobserved():
            return TensorShard(part.values).measure(need)

    def stats(self, tag: str, part: Part, draft: bool = False) -> Soon[Measurement]:
        measured = self.measure(part, is_shown=True)
        if part.counts:
            self.record(self.key("stats", tag, part.piece), measured, tolerance_for(part), tag if draft else None)
        return measured

    def stats_unless_repeated(self, tag: str, part: Part, group: int) -> Soon[Measurement]:
        """For values that are shards or copies within a group of ranks, which only the values themselves tell."""
        measured, now = self.measure(part, is_shown=True), time.time()
        self._calls[tag] += 1
        key, rank, stats = self.key("stats", tag, f"{group} {self._calls[tag]}"), self.recorder.rank, self._stats

        def placed(measurement: Measurement) -> Rekeyed:
            moments = measurement.moments
            piece = f"{key.piece} {moments[4:]} {moments.size} {moments.root_mean_square:.7g}"
            shards = Shards(now, measurement, (rank,) if moments.nonfinite else (), stats)
            return Rekeyed(key._replace(piece=piece), Copy(shards, rank, 1.0))

        soon = then(measured, placed)
        self.recorder.add(key, soon) if isinstance(soon, Later) else self.recorder.add(*soon)
        return measured

    def record(self, key: Key, measured: Soon[Measurement], tolerance: float, draft_of: str | None) -> None:
        """A draft is replaced by the next one of its key, until the drafts of that name are committed."""
        self.recorder.measured(key, measured, tolerance, draft_of is not None, self._stats, must_agree=True)
        if draft_of is not None:
            self._drafts.setdefault(draft_of, set()).add(key)

    def gap(self, call: str, tag: str, is_open: bool) -> None:
        """While this rank's gap is open, the other ranks' parts of the point are not written either."""
        key = self.key(call, tag, f"gap {self.recorder.rank}")
        if is_open or key in self._drafts.get(tag, ()):
            self.recorder.add(key, Copy.gap(time.time(), self.recorder.rank, is_open), draft=True)
            self._drafts.setdefault(tag, set()).add(key)

    def commit(self, tags: list[str] | None = None) -> None:
        drafts = [self._drafts.pop(tag, ()) for tag in (list(self._drafts) if tags is None else tags)]
        self.recorder.commit([key for keys in drafts for key in keys])


def tolerance_for(part: Part) -> float:
    return max(tolerance_of(str(part.values.dtype)), _LEAST_TOLERANCE)
