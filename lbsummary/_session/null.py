"""The two parts that make a Summary the dummy."""

from collections.abc import Sequence
from typing import Any


class NullRecorder:
    """Takes every recording call, and does not look at its arguments."""

    def call(self, _a: Any, _b: Any, _c: Any, _d: Any, _e: Any = 0, _f: Any = 0, _g: Any = 0, _h: Any = 0, /) -> None:
        """As many parameters as the longest call has. Gathering them with a star would take a fifth longer."""


class NullSession:
    """Has nothing to write, and nobody to wait for."""

    def flush(self, _wait: bool, _read: Sequence[str]) -> dict[str, float]:
        return {}

    def close(self) -> None:
        pass

    def abandon(self, _error: BaseException) -> None:
        pass
