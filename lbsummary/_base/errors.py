"""The warning and the errors that users can catch."""

from collections.abc import Iterable
from typing import Any


class SummaryWarning(UserWarning):
    """Something worth knowing about the logged data or the log. Logging goes on."""


class SummaryError(RuntimeError):
    """The job cannot log as asked. What was flushed before stays readable."""


class RankError(SummaryError):
    """Other ranks failed or never arrived. `ranks` lists them in ascending order."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class NonFiniteError(SummaryError):
    """`watch(stop_on_nan=True)` has found a NaN or Inf. `first` is the `NonFinite` that says where."""

    def __init__(self, message: str, first: Any = None) -> None:
        super().__init__(message)
        self.first = first


def name_ranks(ranks: Iterable[int], most: int = 8) -> str:
    """Spell out ranks for a message: 'rank 2', 'ranks 1, 3 and 40 more'."""
    ordered = sorted(ranks)
    text = ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(map(str, ordered[:most]))
    return text if len(ordered) <= most else f"{text} and {len(ordered) - most} more"
