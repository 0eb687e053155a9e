"""The internal recording interface. No recording call communicates or waits for a device."""

import itertools
import time
from collections.abc import Callable
from typing import Any

from .._base import dynamo, subnormals
from .._base.display import printable
from .._kernels import Soon, note_histogram, then
from .._records import Key, Record
from .._records.tensors import STATS, Copy, Peak, Shards
from .._stats import USUAL, Measurement, Need, Selection
from . import arguments
from .session import Session

_MOST_CHECKED_TAGS = 2**16


class Recorder:
    """The interface through which the public calls, `watch` and other clients record."""

    def __init__(self, session: Session, rank: int, size: int, prefix: str) -> None:
        self.rank, self.size, self.prefix = rank, size, prefix
        self.notices = session.notices
        self.add, self.hurry, self.raise_errors = session.pending.add, session.hurry, session.raise_errors
        self.plugins, self.await_news, self.raise_alarms = session.plugins, session.await_news, session.raise_alarms
        self.keep_pace, self._session = session.keep_pace, session
        self.add_placed = session.pending.add_placed
        self.span, self.resume_step = session.span, session.resume_step
        self.flushes_together = session.flushes_together
        self._checked_tags: dict[str, str] = {}
        self._calls = itertools.count()
        self.keep_notes, self.overview = session.keep_notes, session.overview
        session.close_when_dropped(self)

    @property
    def closed(self) -> bool:
        return self._session.pending.closed

    @dynamo.untraced
    def call(self, function: Callable[..., None], tag: Any, *others: Any) -> None:
        """Run one of `calls`, and name the tag in its complaint about bad input."""
        try:
            (subnormals.keeping(function) if subnormals.are_flushed() else function)(self, tag, *others)
        except (TypeError, ValueError) as error:
            name = tag if isinstance(tag, str) else repr(tag)
            shown = printable(name if len(name) <= 200 else f"{name[:200]}...")
            raise arguments.renamed(error, f"tag '{shown}': {error}") from None

    def key(self, call: str, tag: Any, step: Any, piece: str | None = None) -> Key:
        """Checks a user's tag and step, and puts the trainer's prefix before the tag."""
        full_tag = self._checked_tags.get(tag) if type(tag) is str else None
        if full_tag is None:
            full_tag = self.prefix + arguments.tag_of(tag)
            if type(tag) is str and len(self._checked_tags) < _MOST_CHECKED_TAGS:
                self._checked_tags[tag] = full_tag
        if type(step) is not int or not 0 <= step < 2**63:
            step = arguments.whole_number(step, "step")
        return Key(call, full_tag, step, piece)

    def priority(self) -> tuple[int, int]:
        """For a record of which only one is kept: it beats this rank's earlier ones, and those of higher ranks."""
        return self.rank, -next(self._calls)

    def measured(
        self,
        key: Key,
        measured: Soon[Measurement],
        tolerance: float = 0.0,
        selection: Selection = USUAL,
        pieces: int = 1,
    ) -> None:
        """Record shards of a tensor, or a copy if the key names a piece.

        For the call "stats", `selection` is what to write, and `measured` must meet its `need_for`.
        """
        now = time.time()
        if key.call == "histogram" or (key.call == STATS and selection.need == Need.HISTOGRAM):
            note_histogram()

        def to_record(measurement: Measurement) -> Record:
            shards = Shards.of_rank(now, measurement, self.rank, selection, pieces)
            if key.call == "mean":
                shards = shards._replace(peak=Peak.of_mean(measurement.moments, self.rank))
            return shards if key.piece is None else Copy(shards, self.rank, tolerance)

        self.add(key, then(measured, to_record))


class NullRecorder:
    """The dummy's recorder. It takes every recording call, and does not look at its arguments."""

    def call(self, *_: Any) -> None:
        pass
