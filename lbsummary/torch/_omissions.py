"""What cannot be recorded rightly is left out, with one warning for each cause in the whole job."""

import time
import zlib
from types import TracebackType
from typing import NamedTuple

from .._base.display import first_few, printable
from .._base.errors import SummaryError
from .._base.notices import Notices
from .._flushing import Answer, Plugin
from .._records import Batch, Key
from .._records.findings import Findings
from .._session import Recorder

# Not any Exception: one that a signal handler raises must reach the program.
FAILURES = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_MOST_CAUSES = 32
_MOST_NAMED = 3


class LeftOutError(ValueError):
    """A tensor cannot be recorded rightly, for the cause in the message. Any other failure is unforeseen."""


class Omissions(Plugin[Findings]):
    """The warnings of what a watcher leaves out. Rank 0 warns at once, and the other ranks tell it their causes."""

    name = "list of omissions"

    def __init__(self, recorder: Recorder, notices: Notices) -> None:
        self._recorder, self._notices = recorder, notices
        self._unsaid: dict[str, tuple[BaseException, dict[str, None]]] = {}  # By cause: an error, and its subjects.
        self._said: set[str] = set()
        recorder.plugins.add(self)

    def add(self, subject: str, error: BaseException) -> None:
        cause = printable(str(error).strip().partition("\n")[0][:300])
        if cause not in self._said and len(self._said) < _MOST_CAUSES:
            _, subjects = self._unsaid.setdefault(cause, (error, {}))
            subjects[subject] = None

    @property
    def has_news(self) -> bool:
        return bool(self._unsaid)

    def guard(self, subject: str) -> "Guard":
        return Guard(self, subject)

    def say(self, step: int) -> None:
        """Warn of the causes that were added since the last call."""
        unsaid, self._unsaid, recorder = self._unsaid, {}, self._recorder
        for cause, (error, subjects) in unsaid.items():
            self._said.add(cause)
            lead = (
                f"{first_few(map(printable, subjects), _MOST_NAMED)} {'is' if len(subjects) == 1 else 'are'} left out"
            )
            topic, is_foreseen = zlib.crc32(cause.encode()), isinstance(error, LeftOutError | SummaryError)
            if recorder.rank > 0 and not recorder.closed:
                finding = f"on rank {recorder.rank}, {lead}", cause if is_foreseen else repr(error)[:300], is_foreseen
                record = Findings(time.time(), {topic: finding}, "{}: {}".format(*finding))
                with self.guard("a warning"):
                    recorder.add_placed([(Key(self.call, "omissions", step), record)])
            elif is_foreseen:
                self._notices.warn_once(topic, f"{lead}: {cause}")
            else:
                self._notices.failed(topic, lead, error)

    def process(self, own: dict[Key, Findings], points: Batch, last: bool) -> Answer:
        for topic, (lead, cause, is_foreseen) in (item for record in own.values() for item in record.first.items()):
            if not self._notices.is_new(topic):
                continue
            if is_foreseen:
                self._recorder.notices.warn(f"{lead}: {cause}")
            else:
                self._recorder.notices.failed(topic, lead, SummaryError(cause))
        return Answer({})


class Guard(NamedTuple):
    """A block in which a failure costs only its subject, and never reaches the training."""

    omissions: Omissions
    subject: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: TracebackType | None) -> bool:
        if error is None or not isinstance(error, FAILURES):
            return False
        self.omissions.add(self.subject, error)
        return True
