"""What cannot be recorded rightly is left out, with one warning for each cause in the whole job."""

import time
import zlib
from collections.abc import Callable
from types import TracebackType

from .._base.display import printable
from .._base.notices import Notices
from .._flushing import Answer, Plugin
from .._records import Batch, Key
from .._records.findings import Findings
from .._session import Recorder

# Not any Exception: one that a signal handler raises must reach the program.
FAILURES = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_MOST_CAUSES = 32
_MOST_NAMED = 3


class Omissions(Plugin[Findings]):
    """Rank 0 warns at once. The other ranks tell it, in case it has not met the same cause."""

    name = "list of omissions"

    def __init__(self, recorder: Recorder, notices: Notices) -> None:
        self._recorder, self._notices = recorder, notices
        recorder.plugins.add(self)
        self._unsaid: dict[str, dict[str, None]] = {}
        self._said: set[str] = set()

    def add(self, subject: str, error: BaseException) -> None:
        cause = str(error).strip().partition("\n")[0][:300]
        cause = cause if isinstance(error, TypeError | ValueError) else f"{type(error).__name__}: {cause}"
        if cause not in self._said and len(self._said) < _MOST_CAUSES:
            self._unsaid.setdefault(cause, {})[subject] = None

    def guard(self, subject: str) -> "Guard":
        """A failure in the block costs only its subject, and never reaches the training."""
        return Guard(self.add, subject)

    def say(self, step: int) -> None:
        unsaid, self._unsaid = self._unsaid, {}
        for cause, subjects in unsaid.items():
            self._said.add(cause)
            named = ", ".join(map(printable, list(subjects)[:_MOST_NAMED]))
            more = f" and {len(subjects) - _MOST_NAMED:,} more" if len(subjects) > _MOST_NAMED else ""
            message = f"{named}{more} {'is' if len(subjects) == 1 else 'are'} left out: {cause}"
            topic = zlib.crc32(cause.encode(errors="replace"))
            if self._recorder.rank == 0 or self._recorder.closed:
                self._notices.warn_once(topic, message)
                continue
            message = f"on rank {self._recorder.rank}, {message}"
            with self.guard("a warning"):
                self._recorder.add(
                    Key(self.call, "omissions", step), Findings(time.time(), {topic: (message,)}, message)
                )

    def process(self, records: dict[Key, Findings], points: Batch, last: bool) -> Answer:
        for record in records.values():
            for topic, (message,) in record.first.items():
                if self._notices.is_new(topic):
                    self._recorder.notices.warn(message)
        return Answer({})


class Guard:
    __slots__ = ("_add", "_subject")

    def __init__(self, add: Callable[[str, BaseException], None], subject: str) -> None:
        self._add, self._subject = add, subject

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: TracebackType | None) -> bool:
        if isinstance(error, FAILURES):
            self._add(self._subject, error)
        return isinstance(error, FAILURES)
