"""Warnings that cannot interrupt the work, even where the user turns warnings into errors."""

import contextlib
import os
import sys
import warnings
from collections import deque
from collections.abc import Hashable, Iterator
from types import FrameType
from typing import TypeVar

from .digest import Digest
from .errors import SummaryWarning

_INTERNAL = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__)
_Item = TypeVar("_Item")


class Notices:
    """Issues SummaryWarnings that point at the user's line. Any thread may call `warn`."""

    def __init__(self, postponed: bool = False) -> None:
        """`postponed` warnings wait for `show()`, so that those of a background thread reach the user's thread."""
        self.postponed = postponed
        self.digest = Digest(self.warn)
        self._topics: set[Hashable] = set()
        self._unshown: deque[str] = deque()
        self._raised: deque[Exception] = deque()

    def warn(self, message: str) -> None:
        self._unshown.append(message)
        if not self.postponed:
            self.show()

    def warn_once(self, topic: Hashable, message: str) -> None:
        if self.is_new(topic):
            self.warn(message)

    def failed(self, topic: Hashable, consequence: str, error: BaseException) -> None:
        """Warn once of an error that a guard has kept from the program."""
        self.warn_once(topic, f"{consequence}: {error!r}")

    def is_new(self, topic: Hashable) -> bool:
        """True the first time, after which the topic counts as warned of."""
        new = topic not in self._topics
        self._topics.add(topic)
        return new

    def show(self) -> None:
        """If a filter raises a warning instead, that is put off until the end of `delivered()`."""
        for message in drained(self._unshown):
            try:
                warnings.warn(message, SummaryWarning, stacklevel=_user_level())
            except SummaryWarning as raised:
                self._raised.append(raised)

    @contextlib.contextmanager
    def delivered(self, may_raise: bool = True) -> Iterator[None]:
        """Only one exception can leave the block: the warnings that have to give way to it are printed."""
        try:
            yield
            self.show()
            for raised in drained(self._raised) if may_raise else ():
                raise raised
        finally:
            self.show()
            for raised in drained(self._raised):
                print(f"SummaryWarning: {raised}", file=sys.stderr)


def drained(items: deque[_Item]) -> Iterator[_Item]:
    """Each item goes to one caller, also if several threads drain at once."""
    while items:
        try:
            yield items.popleft()
        except IndexError:
            return


def _user_level() -> int:
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_INTERNAL):
        frame, level = frame.f_back, level + 1
    return level
