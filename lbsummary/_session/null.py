"""The two parts that make a Summary the dummy."""

from collections.abc import Sequence
from typing import Any


class NullRecorder:
    """Takes every recording call, and does not look at its arguments."""

    def call(self, *_arguments: Any) -> None:
        pass


class NullSession:
    """Has nothing to write, and nobody to wait for."""

    def flush(self, _wait: bool, _read: Sequence[str]) -> dict[str, float]:
        return {}

    def close(self) -> None:
        pass

    def abandon(self, _error: BaseException) -> None:
        pass
