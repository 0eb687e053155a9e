"""Warnings that cannot interrupt the work, even where the user turns warnings into errors."""

import contextlib
import os
import sys
import warnings
from collections.abc import Hashable, Iterator
from types import FrameType

from .errors import SummaryWarning

_INTERNAL = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__)


class Notices:
    """Issues SummaryWarnings that point at the user's line, each topic at most once."""

    def __init__(self) -> None:
        self._topics: set[Hashable] = set()
        self._raised: list[Exception] = []

    def warn(self, message: str) -> None:
        """Shown at once. If a filter raises it instead, that is put off until the end of `delivered()`."""
        try:
            warnings.warn(message, SummaryWarning, stacklevel=_user_level())
        except SummaryWarning as raised:
            self._raised.append(raised)

    def warn_once(self, topic: Hashable, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            self.warn(message)

    @contextlib.contextmanager
    def delivered(self, may_raise: bool = True) -> Iterator[None]:
        """Only one exception can leave the block: the warnings that have to give way to it are printed."""
        try:
            yield
            if self._raised and may_raise:
                raise self._raised.pop(0)
        finally:
            while self._raised:
                print(f"SummaryWarning: {self._raised.pop(0)}", file=sys.stderr)


def _user_level() -> int:
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_INTERNAL):
        frame, level = frame.f_back, level + 1
    return level
