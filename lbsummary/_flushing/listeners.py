"""Lets a client on rank 0 read the merged records of its own kind, and answer to the log and to all ranks."""

import itertools
from typing import Any, Protocol

from .._base.notices import Notices
from .._exchange.messages import Reply
from .._records import Batch


class Listener(Protocol):
    """Both methods are called on a background thread."""

    def hear(self, records: Batch) -> tuple[Batch, Any]:
        """On rank 0. Returns records to be written, and news for all ranks in plain values, or None."""

    def learn(self, news: Any) -> None:
        """On every rank, once those records are written."""


class Listeners:
    """Each listener has a call of its own, and the records of that call go to it instead of the file."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._by_call: dict[str, Listener] = {}

    def add(self, name: str, listener: Listener) -> str:
        """The listener's call, which is the same on all ranks that add listeners of this name in the same order."""
        call = next(call for number in itertools.count() if (call := f"{name} {number}") not in self._by_call)
        self._by_call[call] = listener
        return call

    def split(self, batch: Batch) -> tuple[Batch, Batch]:
        """The listeners' records, and the rest."""
        theirs = {key: record for key, record in batch.items() if key.call in self._by_call} if self._by_call else {}
        return theirs, {key: record for key, record in batch.items() if key not in theirs} if theirs else batch

    def hear(self, records: Batch, reply: Reply) -> Batch:
        """The listeners' answers for the log. Their news goes into `reply`. One that fails costs only its records."""
        answers: Batch = {}
        for call in dict.fromkeys(key.call for key in records):
            try:
                answer, news = self._by_call[call].hear(
                    {key: part for key, part in records.items() if key.call == call}
                )
            except Exception as error:
                self._notices.warn_once(call, f"the {call} could not be read, and are left out: {error!r}")
                continue
            answers |= answer
            if news is not None:
                reply[call] = news
        return answers

    def learn(self, reply: Reply) -> None:
        for call, news in reply.items():
            if call in self._by_call:
                self._by_call[call].learn(news)
