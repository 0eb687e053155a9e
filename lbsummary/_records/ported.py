"""The records of SummaryWriter. They keep the tag that they were given, and name the run that they belong to.

A script may log a step twice, go back, or give no step, and each such call is a point of its own. So `Key.step` does
not hold the step, but a number that rises with each call: a serial number, or a `position` at which ranks meet.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._stats import Histogram
from .base import OVERHEAD, Canvas, Key, Plain, Record
from .images import Gallery
from .tensors import Shards

AS_CALLED = "as called"  # The call of records that wait for no other rank. Their key has a serial number and no tag.
LEAST_POSITION = 2**128
_SHARED_PARTS: tuple[type[Record], ...] = (Shards, Gallery)

ScalarForm = tuple[str, str, int]  # The display name, the description, and 32 or 64 if it is written as a tensor.


def position(lap: int, step: int, repeat: int) -> int:
    """Sorts by how often the tag's steps have gone back, then by step, then by how often that step was logged."""
    return (lap + 1) * LEAST_POSITION + (step + 2**63 << 64) + repeat


def step_at(place: int) -> int:
    """The user's step behind any `Key.step`."""
    return place if place < LEAST_POSITION else (place % LEAST_POSITION >> 64) - 2**63


@dataclass(slots=True)
class Point:
    """A scalar, histogram or picture. `part` is the usual record for `call`."""

    run: str  # A folder, from the Summary's own.
    call: str
    tag: str
    step: int
    part: Record
    form: ScalarForm | None = None

    @property
    def wall_time(self) -> float:
        return self.part.wall_time

    @classmethod
    def merge(cls, parts: Sequence[Point]) -> Point:
        first = parts[0]
        merged = first.part.merge([point.part for point in parts])
        return cls(first.run, first.call, first.tag, first.step, merged, first.form)

    def footprint(self) -> int:
        return self.part.footprint()

    def to_wire(self) -> tuple[tuple[Any, ...], Histogram | None]:
        fields, histogram = self.part.to_wire()
        kind = _SHARED_PARTS.index(type(self.part))
        return (self.run, self.call, self.tag, self.step, kind, fields, self.form), histogram

    @classmethod
    def from_wire(cls, fields: tuple[Any, ...], histogram: Histogram) -> Point:
        run, call, tag, step, kind, inner, form = fields
        return cls(run, call, tag, step, _SHARED_PARTS[kind].from_wire(inner, histogram), form)

    def render(self, key: Key, canvas: Canvas) -> None:
        self.part.render(key, canvas)


@dataclass(slots=True)
class Number(Plain):
    """The most common call of all, kept small: a single process's scalar that float32 can hold. It never merges."""

    wall_time: float
    run: str
    tag: str
    step: int
    value: float

    @classmethod
    def merge(cls, parts: Sequence[Number]) -> Number:
        return parts[0]

    def render(self, _key: Key, canvas: Canvas) -> None:
        canvas.scalar("", self.value)


@dataclass(slots=True)
class Prebuilt(Plain):
    """Serialised events that go into the file as they are. Only rank 0 has them, so they never merge or travel."""

    wall_time: float
    run: str
    events: tuple[bytes, ...]
    ends_run: bool = False

    @classmethod
    def merge(cls, parts: Sequence[Prebuilt]) -> Prebuilt:
        return parts[0]

    def footprint(self) -> int:
        return OVERHEAD + sum(map(len, self.events))

    def render(self, _key: Key, _canvas: Canvas) -> None:
        pass
