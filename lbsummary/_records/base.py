"""What every kind of record has in common."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from .._stats import Histogram, Measurement, Moments

OVERHEAD = 400  # About the bytes that a record and its key take in memory.

Pixels: TypeAlias = tuple[int, int, int, bytes]  # Height, width, channels, and that many bytes.


class Key(NamedTuple):
    """Records with the same key are parts of one point, and are of one kind."""

    call: str  # Two calls with one tag do not mix. Warnings and the tag of the second one use this name.
    tag: str
    step: int
    piece: str | None = None  # For a tensor of which ranks hold copies: which shard of it this is a copy of.


class Canvas(Protocol):
    """Where a record shows itself. Each `suffix` is added to the record's tag, and None shows nothing this time."""

    def scalar(self, suffix: str, value: float | None) -> None: ...

    def histogram(self, suffix: str, measurement: Measurement) -> None: ...

    def picture(self, suffix: str, tiles: Sequence[Pixels], encoding: str) -> None: ...

    def text(self, suffix: str, markdown: bytes) -> None: ...

    def nonfinite(self, moments: Moments, ranks: Sequence[int]) -> None:
        """The data behind the values that follow holds NaN or Inf, on these ranks among others."""

    def warn(self, topic: Hashable, message: str) -> None:
        """Once for each tag and topic."""

    def remark(self, topic: str, line: str) -> None:
        """The same, but a flush's remarks on one topic are lines of one warning."""


class Record(Protocol):
    """What a recording call leaves behind: an immutable value that merges, travels and shows itself."""

    @property
    def wall_time(self) -> float: ...

    @classmethod
    def merge(cls, parts: Sequence[Any]) -> Record:
        """Associative, and independent of the order of the parts, apart from float64 rounding and the wall time."""

    def footprint(self) -> int:
        """Roughly the bytes that it holds."""

    def to_wire(self) -> tuple[tuple[Any, ...], Histogram | None]:
        """Its fields as plain values, and its histogram, which travels packed."""

    @classmethod
    def from_wire(cls, fields: tuple[Any, ...], histogram: Histogram) -> Record: ...

    def render(self, key: Key, canvas: Canvas) -> None: ...


Batch: TypeAlias = dict[Key, Record]


class Plain:
    """The wire form of a dataclass whose fields are all plain values."""

    __slots__ = ()
    __match_args__: tuple[str, ...]  # The names of the fields, which the dataclass fills in.

    def footprint(self) -> int:
        return OVERHEAD

    def to_wire(self) -> tuple[tuple[Any, ...], None]:
        return tuple([getattr(self, name) for name in self.__match_args__]), None

    @classmethod
    def from_wire(cls, fields: tuple[Any, ...], _histogram: Histogram) -> Any:
        return cls(*fields)


def first_ranks(groups: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """The few lowest ranks in these groups, for a warning to name."""
    return tuple(sorted(set().union(*groups))[:4])
