"""One fault often shows in hundreds of tags. Their warnings come as one, so that the cause stays in sight."""

from collections.abc import Callable

NONFINITE = "nonfinite"
_MOST_LINES = 4


class Digest:
    """Gathers the warnings of one flush by their topic. Only the thread that writes may use it."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._lines: dict[str, list[str]] = {}
        self._verdicts: dict[str, dict[str, str]] = {}

    def add(self, topic: str, line: str) -> None:
        self._lines.setdefault(topic, []).append(line)

    def conclude(self, topic: str, subject: str, verdict: str) -> None:
        """The last line of this and every later warning on the topic, until the subject has another verdict."""
        self._lines.setdefault(topic, [])
        self._verdicts.setdefault(topic, {})[subject] = verdict

    def release(self) -> None:
        gathered, self._lines = self._lines, {}
        for topic in sorted(gathered, key=self._verdicts.__contains__):
            lines = gathered[topic]
            if len(lines) > _MOST_LINES + 1:
                lines[_MOST_LINES:] = [f"and the like for {len(lines) - _MOST_LINES:,} more tags"]
            self._warn("\n".join([*lines, *self._verdicts.get(topic, {}).values()]))
