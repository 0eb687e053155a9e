"""Plug-ins: clients that work on rank 0's merged records, such as the overview and the search for the first NaN."""

from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from .._base.notices import Notices
from .._exchange.messages import Reply
from .._records import Batch, Key, Record, merge_batches

_Own = TypeVar("_Own", bound=Record)


class Answer(NamedTuple):
    """What a plug-in makes of one flush."""

    points: Batch  # To be written beside the others.
    news: Any = None  # For the same plug-in on every rank, in plain values.


class Plugin(Generic[_Own]):
    """A client of the log. Every rank adds one, and records under its `call` what is meant for rank 0's alone.

    Override what is needed. A failure in `process` costs that flush's answer, and one warning.
    """

    name: str  # For messages.
    call: str  # Set when it is added. It is the same on all ranks that add plug-ins of this name in the same order.

    def process(self, own: dict[Key, _Own], points: Batch, last: bool) -> Answer:
        """On rank 0's writing thread, whenever points are written.

        `own` are the merged records of its call, which are never written. `points` are about to be written, and must
        not be changed. They are the `last` ones when the log is about to be closed.
        """
        return Answer({})

    def learn(self, news: Any) -> None:
        """On a background thread of every rank, once the points that came with the news are written."""

    def alarm(self, in_step: bool) -> Exception | None:
        """On the user's thread: an error to raise now. `in_step` says that all ranks have just met in a flush."""
        return None

    def before_flush(self, closing: bool) -> None:
        """On the thread that calls `flush()` or `close()`, while it can still record."""

    def last_words(self) -> str:
        """On the user's thread: a warning of what would be lost, now that this rank has left by an exception."""
        return ""


class Plugins:
    """The plug-ins of one rank."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._by_call: dict[str, Plugin[Any]] = {}  # Replaced, not changed, as other threads go through it.

    def __iter__(self) -> Iterator[Plugin[Any]]:
        return iter(self._by_call.values())

    def add(self, plugin: Plugin[Any]) -> None:
        namesakes = [other for other in self if other.name == plugin.name]
        plugin.call = f"{plugin.name} {len(namesakes)}"
        self._by_call = self._by_call | {plugin.call: plugin}

    def split(self, batch: Batch) -> tuple[Batch, Batch]:
        """The plug-ins' own records, and the rest."""
        calls = self._by_call
        if not calls:
            return {}, batch
        own = {key: record for key, record in batch.items() if key.call in calls}
        if not own:
            return {}, batch
        return own, {key: record for key, record in batch.items() if key not in own}

    def process(self, own: Batch, points: Batch, last: bool, reply: Reply) -> Batch:
        """The points with the plug-ins' additions. Their news goes into `reply`."""
        batches = [points]
        for call, plugin in self._by_call.items():
            try:
                answer = plugin.process({key: part for key, part in own.items() if key.call == call}, points, last)
            except Exception as error:
                self._notices.failed(call, f"the {plugin.name} has failed, and may be incomplete", error)
                continue
            batches.append(answer.points)
            if answer.news is not None:
                reply[call] = answer.news
        return merge_batches(batches)

    def learn(self, reply: Reply) -> None:
        for call, news in reply.items():
            if call in self._by_call:
                self._by_call[call].learn(news)
