"""Measures parts of tensors, and hands them to the recorder under the tags of one step."""

import contextlib
import time
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ..._backends.torch import TensorShard, measure_each
from ..._flushing import Answer, Plugin, Rekeyed
from ..._kernels import Later, Soon, then, together
from ..._kernels.norms import shared_reads
from ..._records import Batch, Key, Record
from ..._records.findings import Findings
from ..._records.tensors import Copy, Shards, tolerance_of
from ..._session import Recorder
from ..._stats import Measurement, Need
from .._compat import unobserved
from .._model import Part
from .._omissions import FAILURES, Guard, LeftOutError, Omissions
from .._options import Options
from .masks import measure_where

_MOST_COMPARISONS = 8
_LEAST_TOLERANCE = 1e-4  # Where ranks compute the same gradient each by itself, their devices may round differently.


@dataclass
class Blob:
    """A tensor and its gradient as this rank has measured them, for `debug_information`."""

    name: str
    layer: str
    size: tuple[int, ...] = ()
    data: Soon[Measurement] = field(default_factory=Measurement)
    diff: Soon[Measurement] = field(default_factory=Measurement)


class StepRecorder:
    """All that is written for one prefix and step goes through here."""

    def __init__(self, recorder: Recorder, omissions: Omissions, options: Options, prefix: str, step: int) -> None:
        self.recorder, self.options, self.prefix, self.step = recorder, options, prefix, step
        self.outputs: list[Blob] = []  # Those of the latest block.
        self.parameters: dict[str, Blob] = {}
        self.presumed_shards: dict[str, dict[str, Soon[Measurement]]] = {}  # By folder and name.
        self._omissions, self._stats = omissions, options.stats_at(step)
        self._drafts: dict[str, set[Key]] = {}
        self._calls: Counter[str] = Counter()
        self._ahead: dict[tuple[int, Need], Soon[Measurement]] = {}  # By the part's `id`.

    def guard(self, tag: str) -> Guard:
        return self._omissions.guard(f"'{self.prefix}{tag}'")

    def leave_out(self, tag: str, error: Exception) -> None:
        self._omissions.add(f"'{self.prefix}{tag}'", error)

    def key(self, call: str, tag: str, piece: str | None = None) -> Key:
        return self.recorder.key(call, self.prefix + tag, self.step, piece)

    @contextlib.contextmanager
    def measuring_together(self, parts: Iterable[tuple[Part, bool]]) -> Iterator[None]:
        """Measure these at once, each with its `is_shown`. In the block, `measure` hands out the results."""
        by_need: dict[Need, list[Part]] = {}
        for part, is_shown in parts:
            if part.scale == 1:  # The others need a copy, so they go one at a time.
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
        if (measured := self._ahead.get((id(part), need))) is not None:
            return measured
        try:
            with unobserved():
                return measure_part(part.unscaled(), need)
        except TypeError as error:  # Of a type that packs several values.
            raise LeftOutError(str(error)) from None

    def stats(self, tag: str, part: Part, draft: bool = False) -> Soon[Measurement]:
        measured = self.measure(part, is_shown=True)
        if isinstance(measured, Measurement) and measured.moments.size == part.values.numel():  # For the vital signs.
            shared_reads.note(part.values, measured.moments.norm() * part.scale)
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
            shards = Shards.of_rank(now, measurement, rank, stats)
            return Rekeyed(key._replace(piece=piece), Copy(shards, rank, 1.0))

        soon = then(measured, placed)
        self.recorder.add(key, soon) if isinstance(soon, Later) else self.recorder.add(*soon)
        return measured

    def record(self, key: Key, measured: Soon[Measurement], tolerance: float, draft_of: str | None) -> None:
        """A draft is replaced by the next one of its key, until the drafts of that name are committed."""
        self.recorder.measured(key, measured, tolerance, draft_of is not None, self._stats, must_agree=True)
        if draft_of is not None:
            self._drafts.setdefault(draft_of, set()).add(key)

    def draft(self, key: Key, record: Soon[Record | None], name: str) -> None:
        self.recorder.add(key, record, draft=True)
        self._drafts.setdefault(name, set()).add(key)

    def gap(self, call: str, tag: str, is_open: bool) -> None:
        """While this rank's gap is open, the other ranks' parts of the point are not written either."""
        key = self.key(call, tag, f"gap {self.recorder.rank}")
        if is_open or key in self._drafts.get(tag, ()):
            self.draft(key, Copy.gap(time.time(), self.recorder.rank, is_open), tag)

    def commit(self, tags: list[str] | None = None) -> None:
        drafts = [self._drafts.pop(tag, ()) for tag in (list(self._drafts) if tags is None else tags)]
        self.recorder.commit([key for keys in drafts for key in keys])

    def _need_for(self, part: Part, is_shown: bool) -> Need:
        return self._stats.need_for(replicated=True) if is_shown and part.counts else Need.MOMENTS


def measure_part(part: Part, need: Need) -> Soon[Measurement]:
    return TensorShard(part.values).measure(need) if part.keep is None else measure_where(part.keep, part.values, need)


def tolerance_for(part: Part) -> float:
    return max(tolerance_of(str(part.values.dtype)), _LEAST_TOLERANCE)


class ReplicaCheck(Plugin[Findings]):
    """Notices parameters that count as shards, but are trained as copies by something that `watch` cannot see.

    Each rank sends a fingerprint of those tensors, and the exchange keeps the least and the greatest.
    """

    name = "check for copies"

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._compared: set[Key] = set()
        self._common_weights: dict[str, int] = {}
        recorder.plugins.add(self)

    def send(self, out: StepRecorder, folder: str, is_trained: bool) -> None:
        """The fingerprint is a draft, as a later block may average the gradients."""
        rank, measured = self._recorder.rank, out.presumed_shards[folder]

        def to_record(ready: Sequence[Measurement]) -> Record | None:
            moments = [one.moments for one in ready]
            if not any(one.spread or one.center for one in moments) or any(one.nonfinite for one in moments):
                return None
            mark = zlib.crc32(ascii([f"{one.center:.9g} {one.spread:.9g}" for one in moments]).encode())
            ends = {0: (mark, rank), 1: (-mark, -rank), 2: (not is_trained,)}
            return Findings(time.time(), ends, "watch must be called on every rank, and rank 0 lacks it")

        # Only ranks with the same names are compared: the others may be other stages of a pipeline.
        tag = f"{zlib.crc32(ascii(list(measured)).encode())} {self._recorder.prefix}{out.prefix}{folder}"
        key = Key(self.call, tag, out.step)
        if self._recorder.size > 1 and len(self._compared | {key}) <= _MOST_COMPARISONS:
            self._compared.add(key)
            out.draft(key, then(together(list(measured.values())), to_record), "fingerprints")

    def process(self, own: dict[Key, Findings], points: Batch, last: bool) -> Answer:
        for key, record in own.items():
            (least, first), (greatest, final) = record.first[0], record.first[1]
            if least != -greatest or first == -final:
                continue
            # Shards may start from one seed, so weights that are trained must be seen to change together.
            (is_idle,) = record.first[2]
            if key.tag.endswith("gradients") or is_idle or self._common_weights.setdefault(key.tag, least) != least:
                tag = key.tag.partition(" ")[2]
                self._recorder.notices.warn_once(
                    self.call,
                    f"several ranks hold the same {tag} at step {key.step}, but no wrapper makes them copies, so they "
                    "are counted as shards, and their norms and counts are too large. Pass replicated=True to watch(), "
                    "or replicated=False if they are shards",
                )
        return Answer({})
