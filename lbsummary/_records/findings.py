"""The record of what a client has noticed, for the same client on rank 0 to weigh."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .base import Canvas, Key, Plain


@dataclass(slots=True)
class Findings(Plain):
    """For each topic, the finding that sorts first. Rank 0's plug-in for the call takes this record."""

    wall_time: float
    first: dict[Any, tuple[Any, ...]]
    if_unheard: str  # The warning for a job in which rank 0 has no such plug-in.

    @classmethod
    def merge(cls, parts: Sequence[Findings]) -> Findings:
        first: dict[Any, tuple[Any, ...]] = {}
        for part in parts:
            for topic, finding in part.first.items():
                first[topic] = min(first.get(topic, finding), finding)
        return cls(parts[0].wall_time, first, parts[0].if_unheard)

    def render(self, _key: Key, canvas: Canvas) -> None:
        canvas.warn("unheard", self.if_unheard)
