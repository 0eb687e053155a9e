"""The notes that a log keeps of its run. Each is an event's `log_message`, which gives TensorBoard no chart."""

from __future__ import annotations

import json
from typing import NamedTuple

BEGAN, WARNING, ENDED = "began", "warning", "ended"
IGNORED = "ignored"  # Its text is a prefix, a line break, and a glob for the anomalies that are expected under it.
TOO_LARGE = "too large"  # Its text is a tag for which the log holds Inf in place of a finite number.
_MARK = "lbsummary 1 "  # The number is the version of the format.


class Note(NamedTuple):
    """One note. Its `author` is that of the same process's list of anomalies."""

    author: str
    kind: str
    text: str = ""

    def to_text(self) -> str:
        return _MARK + json.dumps(self._asdict())

    @classmethod
    def from_text(cls, text: str) -> Note | None:
        """None for another program's message, or one that cannot be read."""
        if not text.startswith(_MARK):
            return None
        try:
            fields = json.loads(text.removeprefix(_MARK))
            return cls(*(str(fields[name]) for name in cls._fields))
        except (ValueError, TypeError, KeyError, RecursionError):
            return None
