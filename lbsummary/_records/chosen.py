"""The merge of records that do not add up."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .base import Plain


@dataclass(slots=True)
class Chosen(Plain):
    """Of several such records only one is kept: the lowest rank's, and of its calls the last."""

    wall_time: float
    priority: tuple[int, int]  # The rank, and a number that falls with each call. The least wins.

    @classmethod
    def merge(cls, parts: Sequence[Any]) -> Any:
        return min(parts, key=lambda part: part.priority)
