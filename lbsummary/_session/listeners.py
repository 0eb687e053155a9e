"""Lets a client on rank 0 read the merged records of its own kind, and answer with records to be written."""

import itertools
from collections.abc import Callable

from .._base.notices import Notices
from .._records import Batch

Listener = Callable[[Batch], Batch]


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

    def hear(self, batch: Batch) -> Batch:
        """What is to be written. A listener that fails costs only its own records."""
        for call, listener in list(self._by_call.items()):
            if own := {key: record for key, record in batch.items() if key.call == call}:
                batch = {key: record for key, record in batch.items() if key.call != call}
                try:
                    batch |= listener(own)
                except Exception as error:
                    self._notices.warn_once(call, f"the {call} could not be read, and are left out: {error!r}")
        return batch
