"""What every kind of record has in common."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from .._stats import Histogram, Measurement, Moments

OVERHEAD = 400  # About the bytes that a record and its key take in memory.

Pixels: TypeAlias = tuple[int, int, int, bytes]  # Height, width, channels, and that many bytes.
ScalarForm: TypeAlias = tuple[str, str, int]  # The display name, the description, and 32 or 64 for a tensor.
Series: TypeAlias = tuple[str, str, str | None]  # A call, a tag and a run.
Position: TypeAlias = tuple[int, int, int]  # A lap, a step and a repeat.


class Key(NamedTuple):
    """The address of a record. Records with the same key are parts of one point, and are of one kind."""

    call: str  # Two calls with one tag do not mix. It is empty only for bookkeeping, which is never written.
    tag: str
    step: int
    piece: str | None = None  # For a tensor of which ranks hold copies: which shard of it this is a copy of.
    # The rest is for SummaryWriter, where a call that repeats a step or goes back is a point of its own.
    run: str | None = None  # The subfolder, or "" for the log's own folder. Summary's calls have None.
    lap: int = 0  # How often the steps of this series have gone back.
    repeat: int = 0  # How often this step was logged just before.
    serial: int = 0  # Counts from 1 the calls that wait for no other rank. Those are written in this order.

    @property
    def series(self) -> Series:
        return self.call, self.tag, self.run

    @property
    def position(self) -> Position:
        """Where the point lies in its series."""
        return self.lap, self.step, self.repeat


class Canvas(Protocol):
    """What a record draws itself on. Each `suffix` is added to the record's tag, and None shows nothing this time."""

    def scalar(self, suffix: str, value: float | None, form: ScalarForm | None = None) -> None: ...

    def number(self, wall_time: float, value: float) -> None:
        """A whole event of one scalar that is known to fit float32, under exactly the record's tag."""

    def events(self, serialised: Sequence[bytes]) -> None:
        """Whole events, which are written as they are."""

    def histogram(self, suffix: str, measurement: Measurement) -> None: ...

    def picture(self, suffix: str, tiles: Sequence[Pixels], encoding: str) -> None: ...

    def text(self, suffix: str, markdown: bytes) -> None: ...

    def nonfinite(self, moments: Moments, ranks: Sequence[int]) -> None:
        """The data behind the next values holds NaN or Inf, on these ranks among others. No ranks, no warning."""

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
        """Associative, and independent of the order of the parts, apart from float64 rounding and the wall time.

        A kind that merges many keys faster at once also has a class method `merge_each`, for a list of such lists.
        """

    def footprint(self) -> int:
        """Roughly the bytes that it holds."""

    def to_wire(self) -> tuple[tuple[Any, ...], Histogram | None]:
        """Its fields as plain values, and its histogram, which travels packed."""

    @classmethod
    def from_wire(cls, fields: tuple[Any, ...], histogram: Histogram) -> Record: ...

    def render(self, key: Key, canvas: Canvas) -> None: ...


Batch: TypeAlias = dict[Key, Record]


class Plain:
    """The base of a record that is a dataclass of plain values. It gives the wire form."""

    __slots__ = ()
    __match_args__: tuple[str, ...]  # The names of the fields, which the dataclass fills in.

    def footprint(self) -> int:
        return OVERHEAD

    def to_wire(self) -> tuple[tuple[Any, ...], None]:
        return tuple([getattr(self, name) for name in self.__match_args__]), None

    @classmethod
    def from_wire(cls, fields: tuple[Any, ...], _histogram: Histogram) -> Any:
        return cls(*fields)


@dataclass(slots=True)
class Chosen(Plain):
    """The base of a record that does not add up. A merge keeps the last call of the lowest rank."""

    wall_time: float
    priority: tuple[int, int]  # The rank, and a number that falls with each call. The least wins.

    @classmethod
    def merge(cls, parts: Sequence[Any]) -> Any:
        return min(parts, key=lambda part: part.priority)


def first_ranks(groups: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """The few lowest ranks in these groups, for a warning to name."""
    return tuple(sorted(set().union(*groups))[:4])
