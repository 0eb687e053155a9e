"""Lets a client on rank 0 read merged records, and answer to the log and to all ranks."""

import itertools
from typing import Any, Protocol

from .._base.notices import Notices
from .._exchange.messages import Reply
from .._records import Batch, merge_batches


class Listener(Protocol):
    """Both methods are called on a background thread."""

    def hear(self, records: Batch) -> tuple[Batch, Any]:
        """On rank 0. Returns records to be written, and news for all ranks in plain values, or None."""

    def learn(self, news: Any) -> None:
        """On every rank, once those records are written."""


class Observer(Protocol):
    def observe(self, records: Batch, last: bool) -> Batch:
        """On rank 0's writing thread, with all the whole points that are about to be written. Returns more of them.

        It must not change `records`. They are `last` when the log is about to be closed, and may then be none.
        """


class Listeners:
    """Each listener has a call of its own, and the records of that call go to it instead of the file."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._by_call: dict[str, Listener] = {}
        self.observers: dict[Observer, str] = {}  # With their names.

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

    def observe(self, records: Batch, last: bool) -> Batch:
        """The records with the observers' additions. One that fails is not asked again."""
        additions = []
        for observer in list(self.observers):
            try:
                additions.append(observer.observe(records, last))
            except Exception as error:
                self._notices.warn(f"the {self.observers.pop(observer)} has failed, and ends here: {error!r}")
        return merge_batches([records, *additions]) if any(additions) else records

    def learn(self, reply: Reply) -> None:
        for call, news in reply.items():
            if call in self._by_call:
                self._by_call[call].learn(news)
