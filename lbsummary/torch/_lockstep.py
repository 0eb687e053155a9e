"""Notices parameters that are counted as shards, but are trained as copies by something that `watch` cannot see."""

import time
import zlib
from collections.abc import Sequence

from .._flushing import Answer, Plugin
from .._kernels import Soon, then, together
from .._records import Batch, Key, Record
from .._records.findings import Findings
from .._session import Recorder
from .._stats import Measurement

_MOST_LOOKS = 8


class Lockstep(Plugin[Findings]):
    """Each rank sends a fingerprint of those tensors. The exchange keeps the least and the greatest."""

    name = "check for copies"

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        recorder.plugins.add(self)
        self._looks: set[Key] = set()
        self._common_weights: dict[str, int] = {}

    def send(self, tag: str, step: int, measured: dict[str, Soon[Measurement]], is_trained: bool) -> Key:
        """`tag` ends in "weights" or "gradients". It is a draft: a later block may average the gradients."""
        rank, names = self._recorder.rank, list(measured)

        def to_record(ready: Sequence[Measurement]) -> Record | None:
            moments = [one.moments for one in ready]
            if not any(one.spread or one.center for one in moments) or any(one.nonfinite for one in moments):
                return None
            mark = zlib.crc32(ascii([f"{one.center:.9g} {one.spread:.9g}" for one in moments]).encode())
            ends = {0: (mark, rank), 1: (-mark, -rank), 2: (not is_trained,)}
            return Findings(time.time(), ends, "watch must be called on every rank, and rank 0 lacks it")

        # Only ranks with the same names are compared: the others may be other stages of a pipeline.
        key = Key(self.call, f"{zlib.crc32(ascii(names).encode())} {self._recorder.prefix}{tag}", step)
        if measured and self._recorder.size > 1 and len(self._looks | {key}) <= _MOST_LOOKS:
            self._looks.add(key)
            self._recorder.add(key, then(together(list(measured.values())), to_record), draft=True)
        return key

    def process(self, records: dict[Key, Findings], points: Batch, last: bool) -> Answer:
        for key, record in records.items():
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
