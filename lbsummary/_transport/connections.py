"""Connections of our own to a torch.distributed store.

The group's connection is blocked by any thread that waits on it, ours or the user's. Opening another one can take
seconds, as torch looks up the host's name, so that is done on the side and the result is kept for the next Summary.
"""

import atexit
import contextlib
import threading
import weakref
from typing import Any

import torch.distributed

_USUAL_WAIT = 0.25
_LONGEST_WAIT_AT_EXIT = 10.0

_spares: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
_openers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class Connection:
    """For one thread: the group's own connection, until a private one is open."""

    def __init__(self, group: Any) -> None:
        self.is_private = False
        # Holding this also keeps a server in this process alive after the group is destroyed.
        self._shared: Any = torch.distributed.distributed_c10d._get_process_group_store(group)
        self._store = self._shared
        self._spares = _spares.setdefault(group, [])

    def open(self) -> None:
        # Other stores poll inside their wait(), and older versions of torch cannot open another connection.
        inner = getattr(self._shared, "_underlying_non_prefix_store", None)
        if not self._switch() and type(inner).__name__ == "TCPStore" and hasattr(self._shared, "clone"):
            opener = threading.Thread(target=self._clone, name="lbsummary store opener", daemon=True)
            _openers.add(opener)
            opener.start()
            opener.join(_USUAL_WAIT)
            self._switch()

    def store(self) -> Any:
        if not self.is_private and self._switch():
            self._shared.check(["lbsummary"])  # Its answer shows that what was set on it cannot be overtaken.
        return self._store

    def release(self) -> None:
        if self.is_private:
            self._spares.append(self._store)

    def _switch(self) -> bool:
        with contextlib.suppress(IndexError):
            self._store, self.is_private = self._spares.pop(), True
        return self.is_private

    def _clone(self) -> None:
        with contextlib.suppress(RuntimeError):  # The shared connection then shows what is wrong.
            self._spares.append(self._shared.clone())


@atexit.register
def _await_openers() -> None:
    """A thread that returns from torch's C++ code while the interpreter shuts down aborts the process."""
    for opener in list(_openers):
        opener.join(_LONGEST_WAIT_AT_EXIT)
