"""What rank 0 does with a round's merged records."""

from __future__ import annotations

import time
from collections import deque
from typing import TYPE_CHECKING

from .._exchange.effects import Write
from .._exchange.messages import Reply
from .._records import Batch, merge_batches
from .._records.batch import Broken
from .._records.bookkeeping import ASKED, MODES, Names
from .held_points import HeldPoints
from .plugins import Plugins

if TYPE_CHECKING:
    from .._events import Writer


class Publisher:
    """Rank 0's last stage. It shows the records to the plug-ins, writes them, and makes the replies to all ranks."""

    def __init__(self, plugins: Plugins, held: HeldPoints | None) -> None:
        self.writer: Writer | None = None
        self.opening: Reply = {}  # The reply until there is a writer, and in the first round with one.
        self.modes: frozenset[str] = frozenset()
        self.errors: deque[Exception] = deque()
        self._plugins, self._held = plugins, held
        self._postponed: Batch = {}

    @property
    def wants_a_round(self) -> bool:
        return bool(self._postponed)

    @property
    def has_backlog(self) -> bool:
        """Whether a write would touch the disk even without new records."""
        return self.writer is not None and self.writer.has_backlog

    @property
    def progress(self) -> int:
        """A number that changes while a write is getting on."""
        return 0 if self.writer is None else self.writer.points

    def publish(self, write: Write) -> dict[int, Reply]:
        """An error is kept for rank 0's own thread, as the other ranks need their verdict all the same."""
        replies: dict[int, Reply] = {0: self.opening} if self.opening else {}
        self.opening = {}
        try:
            self._publish(write, replies)
        except Exception as error:
            self.errors.append(error)
        return replies

    def _publish(self, write: Write, replies: dict[int, Reply]) -> None:
        batches = [merge_batches(write.batches)] if self._held is not None and write.last else write.batches
        if isinstance(modes := batches[0].get(MODES), Names):
            self.modes = modes.names
        if (writer := self.writer) is None:
            return
        for place, batch in enumerate(batches):
            reply: Reply = {}
            own, points = self._due(batch, write)
            # No plug-in could use these, and the writer warns of them.
            broken: Batch = {key: record for key, record in own.items() if isinstance(record, Broken)}
            own = {key: record for key, record in own.items() if key not in broken}
            points = self._plugins.process(own, points, write.last and place + 1 == len(batches), reply)
            asked = batch.get(ASKED)
            if values := writer.add(merge_batches([points, broken]), asked.names if isinstance(asked, Names) else ()):
                reply["values"] = values
            if reply:
                replies[place] = reply
        if write.last:
            writer.close()
        else:
            writer.commit()

    def _due(self, batch: Batch, write: Write) -> tuple[Batch, Batch]:
        """The plug-ins' own records, and the points that are to be written now."""
        own, points = self._plugins.split(batch)
        if self._held is None:
            return own, points
        points = self._held.whole(points, write, time.monotonic())
        # The clock may have cut between two ranks' findings of one step, so each waits for one more round.
        earlier, self._postponed = self._postponed, {}
        if write.urgent or write.last or earlier:
            return merge_batches([earlier, own]), points
        self._postponed = own
        return {}, points
