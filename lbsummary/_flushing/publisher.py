"""What rank 0 does with a round's merged records."""

from __future__ import annotations

import math
import time
import uuid
from collections import deque
from typing import TYPE_CHECKING

from .._base.notices import Notices, drained
from .._exchange.effects import Write
from .._exchange.messages import Load, Reply, merge_loads
from .._records import Batch, Key, Record, merge_batches, merge_records
from .._records.batch import Broken
from .._records.bookkeeping import ASKED, CRASHES, MODES, PLACES, PROGRESS, WARNINGS, Names
from .._records.notes import BEGAN, ENDED, TOO_LARGE, WARNING, Note
from .endings import Endings
from .held_points import HeldPoints
from .plugins import Plugins

if TYPE_CHECKING:
    from .._events import Writer

_MOST_WARNINGS = 100


class Publisher:
    """Rank 0's last stage. It shows the records to the plug-ins, writes them, and makes the replies to all ranks."""

    def __init__(self, plugins: Plugins, held: HeldPoints, endings: Endings, notices: Notices) -> None:
        self.writer: Writer | None = None
        self.opening: Reply = {}  # The reply in the first round with a writer.
        self.modes: frozenset[str] = frozenset()
        self.errors: deque[Exception] = deque()
        self.endings, self.author = endings, uuid.uuid4().hex[:12]
        self.keeps_notes = True  # Whether the log stores how the run ended, and its warnings.
        self.notes: deque[Note] = deque()  # Those that other parts want stored. Any thread may add one.
        self.commit_secs = 0.0  # The least time between the clock's writes to the file.
        self._plugins, self._held, self._notices = plugins, held, notices
        self._flushed = 0
        self._asked: dict[int, frozenset[str]] = {}  # By the number of the flush.
        self._own: Load = {}  # The plug-ins' records that wait.
        self._committed_at = time.monotonic()
        self._has_begun = False
        self._warnings: set[str] = set()

    @property
    def wants_a_round(self) -> bool:
        return bool(self._own)

    @property
    def progress(self) -> int:
        """A number that changes while a write is getting on."""
        return 0 if self.writer is None else self.writer.points

    def may_stall(self, write: Write) -> bool:
        """Whether it may have to touch the disk."""
        has_records = any(key is not PROGRESS for batch in write.load.values() for key in batch)
        has_work = self._held or self._own or self._notices.kept or (self.writer and self.writer.has_backlog)
        return bool(has_records or has_work or write.last or write.blame)

    def commit_soon(self) -> None:
        self._committed_at = -math.inf

    def publish(self, write: Write) -> dict[int, Reply]:
        """An error is kept for rank 0's own thread, as the other ranks need their verdict all the same."""
        replies: dict[int, Reply] = {write.flushed: self.opening} if self.opening else {}
        self.opening = {}
        try:
            self._publish(write, replies)
        except Exception as error:
            self.errors.append(error)
        return replies

    def _publish(self, write: Write, replies: dict[int, Reply]) -> None:
        now, flushed_before, self._flushed = time.monotonic(), self._flushed, write.flushed
        waited, self._own = self._own, {}
        status, direct, step = self._sort(write.load, now)
        if isinstance(modes := status.get(MODES), Names):
            self.modes = modes.names
        if (writer := self.writer) is None:
            return
        self._held.note(status.get(PROGRESS), write.ranks)
        incidents = self.endings.incidents
        is_new = self.endings.note_round(write, status.get(PLACES), status.get(CRASHES), step, now)
        is_urgent = is_new or bool(write.blame) or write.last
        # The clock may have cut between two ranks' findings of one step, so each waits for one more round.
        is_patient = not is_urgent and (not waited or write.awaited > write.flushed)
        self._own = merge_loads([waited, self._own])
        for number in self._flushes_to_write(flushed_before, write.flushed):
            points, direct = direct | self._held.take_flushed(number), {}
            self._add(writer, self._take_own(number), points, False, replies)
            values = writer.take_values()
            if asked := self._asked.pop(number, None):
                replies.setdefault(number, {})["values"] = {tag: values[tag] for tag in asked if tag in values}
        points = direct | (self._held.take_all() if is_urgent else self._held.take_due(now, write.awaited))
        own = {} if is_patient else self._take_own(math.inf)
        has_changed = incidents is not self.endings.incidents
        if points or own or write.last or has_changed:
            self._add(writer, own, points, write.last, replies)
        self._add_notes(writer, status.get(WARNINGS), write)
        if write.last:
            writer.close()
        elif is_urgent or has_changed or write.flushed > flushed_before or now >= self._committed_at + self.commit_secs:
            self._committed_at = now
            writer.commit()

    def _sort(self, load: Load, now: float) -> tuple[Batch, Batch, int | None]:
        """Holds what must wait. Returns the bookkeeping, the records that wait for no rank, and the greatest step."""
        status: dict[Key, list[Record]] = {}
        direct: Batch = {}
        step = None
        for flushes, batch in sorted(load.items()):
            own, others = self._plugins.split(batch)
            points: Batch = {}
            for key, record in others.items():
                if key.serial:
                    direct[key] = record
                elif key.call:
                    points[key] = record
                elif key == ASKED and isinstance(record, Names):
                    self._asked[flushes + 1] = self._asked.get(flushes + 1, frozenset()) | record.names
                else:
                    status.setdefault(key, []).append(record)
            if own:
                self._own[flushes] = own
            if points:
                self._held.hold(points, flushes, now)
                step = max(key.step for key in points)
        if direct and step is None:
            step = next(reversed(direct)).step
        return {key: merge_records(parts) for key, parts in status.items()}, direct, step

    def _flushes_to_write(self, before: int, flushed: int) -> list[int]:
        """Several are written as one, except that one whose values are read must be told from those before it."""
        if flushed <= before:
            return []
        read = [number for number in self._asked if number <= flushed]
        return sorted({flushed, *read, *(number - 1 for number in read if number - 1 > before)})

    def _take_own(self, flushed: float) -> Batch:
        return merge_batches([self._own.pop(flushes) for flushes in sorted(self._own) if flushes < flushed])

    def _add(self, writer: Writer, own: Batch, points: Batch, last: bool, replies: dict[int, Reply]) -> None:
        # No plug-in could use these, and the writer warns of them.
        broken: Batch = {key: record for key, record in own.items() if isinstance(record, Broken)}
        own = {key: record for key, record in own.items() if key not in broken}
        news: Reply = {}
        if points:
            self._begin(writer)
        writer.add(merge_batches([self._plugins.process(own, points, last, news), broken]))
        if news:  # Under a number of its own, which is no flush's.
            replies[min([0, *replies]) - 1] = news

    def _begin(self, writer: Writer) -> None:
        """Before the first points, so that a reader knows whose they are."""
        if self.keeps_notes and not self._has_begun:
            self._has_begun = True
            writer.add_note(Note(self.author, BEGAN).to_text())

    def _add_notes(self, writer: Writer, warnings: Record | None, write: Write) -> None:
        texts = [*self._notices.take_kept(), *(sorted(warnings.names) if isinstance(warnings, Names) else ())]
        if not self.keeps_notes:
            return
        notes = []
        if writer.points or texts or write.last:
            self._begin(writer)
        for text in texts:
            if text not in self._warnings and len(self._warnings) < _MOST_WARNINGS:
                self._warnings.add(text)
                notes.append(Note(self.author, WARNING, text))
        if self._has_begun:
            notes += drained(self.notes)
            notes += [Note(self.author, TOO_LARGE, tag) for tag in writer.take_too_large()]
        if write.last:
            notes.append(Note(self.author, ENDED))
        for note in notes:
            writer.add_note(note.to_text())
