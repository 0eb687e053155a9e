"""The interface between an array library and the rest of lbsummary."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from .._kernels import Array, Soon, resolved
from .._stats import Measurement, Need

COMPLEX_REMEDY = "pass abs(value), value.real or value.imag"


class Spread(NamedTuple):
    """Where the shards of a distributed array lie. Processes have the numbers that its library gives them."""

    process: int  # This one.
    processes: int  # How many the job has.
    holders: Callable[[], Mapping[str, set[int]]]  # For each shard's position, the processes that have a copy.
    pieces: Callable[[], int]  # How many positions there are.


class Shard(abc.ABC):
    """A shard is a view of the elements of a value that this rank holds. Use it before the recording call returns."""

    shape: tuple[int, ...]
    type_name: str
    owned = True  # False where another rank answers for the same elements.
    position = ""  # Which shard of a distributed tensor this is. Copies of one shard have the same position.
    spread: Spread | None = None  # That of the distributed tensor.

    @abc.abstractmethod
    def measure(self, need: Need) -> Soon[Measurement]:
        """Never waits for a device."""

    @abc.abstractmethod
    def on_host(self) -> Soon[Array]:
        """The elements as they are now. Never waits for a device."""

    @abc.abstractmethod
    def head(self, rows: int) -> Shard:
        """The first rows along the first axis."""

    def fetched(self) -> Array:
        """The elements on the host, for a caller that may wait."""
        return resolved(self.on_host())

    def kept(self) -> Callable[[], Array]:
        """The same, for a caller that looks at them after this call has returned."""
        array = self.fetched()
        return lambda: array


class Backend(Protocol):
    """A module for one array library. Both conversions raise TypeError or ValueError unless given real numbers.

    With `magnitudes`, they also take complex numbers, and give the magnitudes of those.
    """

    def takes(self, value: object, /) -> bool:
        """Whether the value is this library's. It must not import the library."""

    def shards(self, value: Any, /, magnitudes: bool = False) -> Sequence[Shard]:
        """This rank's shards, for statistics."""

    def local(self, value: Any, /, magnitudes: bool = False) -> Shard:
        """What this rank sees of the value, in one piece: for numbers, images and the debugging tools."""

    def spreads(self, value: Any, /) -> Sequence[Spread]:
        """One for each distributed array in the value. It converts nothing."""
