"""A run's events on their way to storage, which may refuse them for a while."""

from .._base.errors import SummaryError
from .._base.notices import Notices
from .framing import framed
from .sinks import Sink

MOST_HELD = 2**30
_BUFFER = 2**24


class EventFile:
    """Records that the sink refuses are held, and written in order once it takes them again."""

    def __init__(self, sink: Sink, notices: Notices) -> None:
        self._sink, self._notices = sink, notices
        self._held = bytearray()  # Whole records.
        self._dropped = 0
        self._failure: OSError | None = None

    @property
    def has_backlog(self) -> bool:
        return bool(self._held)

    def add(self, event: bytes) -> None:
        held = self._held
        if len(held) + len(event) > (_BUFFER if self._failure is None else MOST_HELD):
            if not self._dropped:  # An attempt may take many seconds to fail, so there is not one for each event.
                self._drain()
            if len(held) + len(event) > MOST_HELD and self._failure is not None:
                self._dropped += 1
                return
        held += framed(event)

    def commit(self) -> None:
        """What cannot be written now is held. Raises SummaryError only if events had to be dropped."""
        self._drain()
        dropped, self._dropped = self._dropped, 0
        if dropped:
            raise SummaryError(
                f"the limit of 1 GiB of held events is reached, and {dropped:,} more were dropped: "
                f"cannot write {self._sink.path} ({self._failure})"
            )

    def close(self) -> None:
        path = self._sink.path
        try:
            lost = self._sink.close(self._held)
        except OSError as error:  # A network file system may report a failed write only now.
            raise SummaryError(f"cannot write {path} ({error})") from error
        if lost:
            raise SummaryError(f"{lost:,} bytes of events are lost: cannot write {path} ({self._failure})")

    def _drain(self) -> None:
        try:
            if self._held:
                self._sink.write(self._held)
        except OSError as error:
            if self._failure is None:
                self._notices.warn(
                    f"cannot write {self._sink.path} ({error}); events are held until that is possible again"
                )
            self._failure = error
        else:
            self._failure = None
