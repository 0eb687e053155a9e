"""What a log has stored of its runs: their anomalies, their warnings, and how the last one ended."""

from collections.abc import Callable
from typing import Any

from .._flushing.endings import CRASH, HANG
from .._records.notes import BEGAN, ENDED, IGNORED, TOO_LARGE, WARNING, Note
from .cards import is_card
from .findings import Anomaly, Expected
from .listing import ANOMALIES, DamagedCard, Stored, stored_in
from .tags import GRADIENT_NORM, LOSS, split_statistic, tensor_of

_START = 1  # The status of a restart marker.


class Story:
    """Reads a run's events in the order of writing. Unlike a point, a list of anomalies is not lost with its step."""

    def __init__(self) -> None:
        self.warnings: dict[str, None] = {}
        self.expected: dict[Expected, None] = {}
        self.too_large: set[str] = set()  # The tags for which it holds Inf in place of finite numbers.
        self.is_ended: bool | None = None  # For the last run. None if the log does not say.
        self.damage = ""  # Why a list of anomalies cannot be read.
        self._lists: dict[str, Stored] = {}  # The latest of each process that has written to the log.
        self._author = ""
        self._tags: set[str] = set()
        self._last_time = 0.0  # That of the latest point.
        self._earlier_tags: set[str] = set()  # Those of the runs before, until the present one has written them too.

    @property
    def anomalies(self) -> list[Anomaly]:
        return sorted((one for stored in self._lists.values() for one in stored.anomalies), key=lambda one: one.step)

    @property
    def is_checked(self) -> bool:
        """Whether an overview has applied its rules."""
        return any(stored.is_checked for stored in self._lists.values())

    @property
    def last_incidents(self) -> list[Anomaly]:
        """The last run's crashes and hangs."""
        stored = self._lists.get(self._author)
        return [] if stored is None else [one for one in stored.anomalies if one.kind in (CRASH, HANG)]

    def read(self, event: Any) -> None:
        for value in event.summary.value:
            if value.tag == ANOMALIES and value.tensor.string_val:
                self.read_card(event.step, b"".join(value.tensor.string_val))
            self.read_point(value.tag, event.step, event.wall_time)
        if event.log_message.message:
            self.read_note(event.log_message.message, event.wall_time)
        elif event.session_log.status == _START and self._lists:
            self.resume(event.step)

    def read_card(self, step: int, card: bytes) -> None:
        try:
            if (stored := stored_in(card)) is not None:
                self._lists[stored.author] = stored
        except DamagedCard:
            self.damage = f"the list of anomalies at step {step} is damaged, or is of a later version of lbsummary"

    def read_point(self, tag: str, step: int, wall_time: float) -> None:
        """A run that is started again in its folder replaces the points, and with them what was found in them."""
        self._tags.add(tag)
        self._last_time = max(self._last_time, wall_time)
        if tag in self._earlier_tags:
            self._earlier_tags.remove(tag)
            for author in self._lists.keys() - {self._author}:
                self._keep(author, lambda anomaly: anomaly.step < step or not _is_found_in(anomaly, tag))

    def read_note(self, text: str, wall_time: float) -> None:
        if (note := Note.from_text(text)) is None:
            return
        if note.kind == BEGAN:
            self._author, self.is_ended = note.author, False
            is_later = wall_time >= self._last_time  # Otherwise two writers take turns.
            self._earlier_tags = {tag for tag in self._tags if is_later and self._lists and not is_card(tag)}
        elif note.kind == WARNING:
            self.warnings[note.text] = None
        elif note.kind == IGNORED:
            prefix, _, glob = note.text.rpartition("\n")
            self.expected[Expected(prefix, glob)] = None
        elif note.kind == TOO_LARGE:
            self.too_large.add(note.text)
        elif note.kind == ENDED and note.author == self._author:
            self.is_ended = True

    def resume(self, step: int) -> None:
        """A run begins at this step. It gets over the crash or hang that has ended the one before."""
        for author in self._lists:
            self._keep(author, lambda anomaly: anomaly.step < step)

    def _keep(self, author: str, stands: Callable[[Anomaly], bool]) -> None:
        stored = self._lists[author]
        standing = [one for one in stored.anomalies if stands(one) and one.kind not in (CRASH, HANG)]
        self._lists[author] = stored._replace(anomalies=standing)


def _is_found_in(anomaly: Anomaly, tag: str) -> bool:
    """A watcher's vital signs stand for all its layers, as not each of those has a chart."""
    if tag.endswith(GRADIENT_NORM):
        prefix = tag.removesuffix(GRADIENT_NORM)
        tensor = tensor_of(anomaly.name, prefix)
        return anomaly.name in (tag, prefix + LOSS) or (anomaly.name.startswith(prefix) and tensor.is_of_a_layer)
    return anomaly.name in (tag, split_statistic(tag)[0])
