"""The library's warnings. They cannot interrupt the work, even where the user turns warnings into errors."""

import contextlib
import os
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from types import FrameType
from typing import TypeVar

from .display import printable
from .errors import SummaryWarning
from .urls import without_secrets

NONFINITE = "nonfinite"  # The topic of the digest for NaN and Inf.
_MOST_LINES = 4
_MOST_KEPT = 100
_INTERNAL = (os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__)
_Item = TypeVar("_Item")


class Notices:
    """A source of SummaryWarnings that point at the user's line. Any thread may call `warn`."""

    def __init__(self, postponed: bool = False) -> None:
        """`postponed` warnings wait for `show()`, so that those of a background thread reach the user's thread."""
        self.postponed = postponed
        self.digest = Digest(self.warn)
        self._topics: set[Hashable] = set()
        self._unshown: deque[str] = deque()
        self._raised: deque[Exception] = deque()
        self.kept: deque[str] = deque(maxlen=_MOST_KEPT)  # Those that the log has yet to store.
        self._warned_at = 0.0

    def warn(self, *lines: str) -> None:
        """One warning. A line may quote a user's text, so its control characters and line breaks are spelled out."""
        message = "\n".join(printable(without_secrets(line)) for line in lines)
        if not self._unshown:
            self._warned_at = time.monotonic()
        self._unshown.append(message)
        self.kept.append(message)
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

    @property
    def has_news(self) -> bool:
        return bool(self._unshown)

    def show(self) -> None:
        """If a filter raises a warning instead, that is put off until the end of `delivered()`."""
        for message in drained(self._unshown):
            try:
                warnings.warn(message, SummaryWarning, stacklevel=_user_level())
            except SummaryWarning as raised:
                self._raised.append(raised)

    def show_if_older(self, seconds: float) -> None:
        if self._unshown and time.monotonic() - self._warned_at > seconds:
            self.show()

    def take_kept(self) -> list[str]:
        return list(drained(self.kept))

    def hand_over(self, other: "Notices") -> None:
        """Have another source deliver what this one still holds."""
        other._raised.extend(drained(self._raised))
        for message in drained(self._unshown):
            other.warn(*message.split("\n"))

    @contextlib.contextmanager
    def delivered(self, may_raise: bool = True) -> Iterator[None]:
        """Only one exception can leave the block: the warnings that have to give way to it are printed."""
        try:
            yield
            self.show()
            if may_raise and (first := next(drained(self._raised), None)) is not None:
                raise first
        finally:
            self.show()
            for raised in drained(self._raised):
                print(f"SummaryWarning: {raised}", file=sys.stderr)


class Digest:
    """The warnings of one flush, gathered by topic, as one fault often shows in hundreds of tags.

    Only the thread that writes may use it.
    """

    def __init__(self, warn: Callable[..., None]) -> None:
        self._warn = warn
        self._lines: dict[str, list[str]] = {}
        self._conclusions: dict[str, dict[str, str]] = {}

    def add(self, topic: str, line: str) -> None:
        self._lines.setdefault(topic, []).append(line)

    def conclude(self, topic: str, subject: str, conclusion: str) -> None:
        """Set the last line of this and every later warning on the topic, until the subject gets another."""
        self._lines.setdefault(topic, [])
        self._conclusions.setdefault(topic, {})[subject] = conclusion

    def release(self) -> None:
        gathered, self._lines = self._lines, {}
        open_topics = [topic for topic in gathered if topic not in self._conclusions]
        concluded_topics = [topic for topic in gathered if topic in self._conclusions]
        for topic in open_topics + concluded_topics:
            lines = gathered[topic]
            if len(lines) > _MOST_LINES + 1:
                lines[_MOST_LINES:] = [f"and the like for {len(lines) - _MOST_LINES:,} more tags"]
            self._warn(*lines, *self._conclusions.get(topic, {}).values())


def warn_now(message: str, may_raise: bool = True) -> None:
    """Warn where there is no Summary whose Notices could."""
    notices = Notices()
    with notices.delivered(may_raise):
        notices.warn(message)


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
