"""What a kernel is: the Array or tensor that it takes, and the result that a device may still be computing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._base.internals import warn_of_loss
from .._stats import Measurement, Need

VARIABLE = "LBSUMMARY_KERNEL"

Value = TypeVar("Value")
Value_co = TypeVar("Value_co", covariant=True)
Other = TypeVar("Other")
Elements_contra = TypeVar("Elements_contra", contravariant=True)


class Later(Generic[Value_co]):
    """A result that is not ready yet."""

    __slots__ = ("_fetch", "_parts", "_size")

    def __init__(self, fetch: Callable[[], Value_co], size: int = 0, parts: Sequence[Later[Any]] = ()) -> None:
        """It holds `size` bytes of its own, and those of the `parts` that it is made from."""
        self._fetch, self._size, self._parts = fetch, size, parts

    def fetch(self) -> Value_co:
        """Wait for the result, on any thread and as often as wanted."""
        return self._fetch()

    @property
    def size(self) -> int:
        """About the bytes that are still held for it. They shrink as the `backlog` reads its parts."""
        size = self._size
        for part in self._parts:
            size += part.size
        return size


Soon: TypeAlias = Value | Later[Value]


class Kernel(Protocol[Elements_contra]):
    """A kernel measures one dense tensor. All give the same histogram, and the same moments up to float64 rounding."""

    def measure(self, elements: Elements_contra, need: Need, /) -> Soon[Measurement]:
        """Never waits for a device, and keeps no reference to `elements`."""


class TensorKernel(Kernel[Any], Protocol):
    """A kernel for torch tensors, which it measures on their own device."""

    device_type: str | None  # The only one whose tensors it takes, if it does not take all.

    def measure_each(self, tensors: Sequence[Any], need: Need, /) -> list[Soon[Measurement]]:
        """The same for several tensors, which share their device and type, in as few launches as the kernel can."""

    def screen(self, tensors: Sequence[Any], /) -> Later[list[int]]:
        """The `Flaw` of each of these float tensors, which share their device and type, and are not empty."""


def resolved(soon: Soon[Value]) -> Value:
    """The result, once it is there."""
    return soon.fetch() if isinstance(soon, Later) else soon


def then(soon: Soon[Value], change: Callable[[Value], Other]) -> Soon[Other]:
    """`change` of the result: now if that is ready, else when it is fetched."""
    if isinstance(soon, Later):
        return Later(lambda: change(soon.fetch()), parts=(soon,))
    return change(soon)


def together(parts: Sequence[Soon[Any]]) -> Soon[Sequence[Any]]:
    """All these results, ready as soon as the last one is."""
    waiting = [part for part in parts if isinstance(part, Later)]
    if not waiting:
        return parts
    return Later(lambda: [resolved(part) for part in parts], parts=waiting)


class Array(NamedTuple):
    """A user's tensor on the host, not copied if it was there already. Treat it as read-only."""

    data: NDArray[Any]  # For a type that NumPy lacks, the bit patterns.
    type_name: str
    pattern_values: NDArray[np.float32] | None = None  # For such a type, the value of each pattern.
    mask: NDArray[np.bool_] | None = None  # True where an element is to be left out.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    def view(self, select: Callable[[NDArray[Any]], NDArray[Any]]) -> Array:
        """Slice or reshape the data and its mask alike."""
        return self._replace(data=select(self.data), mask=None if self.mask is None else select(self.mask))

    def widen(self, part: NDArray[Any] | None = None) -> NDArray[Any]:
        """The values of `data`, or of a part of it, in a type that NumPy has: bfloat16 and float8 become float32."""
        part = self.data if part is None else part
        return part if self.pattern_values is None else np.asarray(self.pattern_values[part])

    def in_order(self, length: int) -> Iterator[NDArray[Any]]:
        """All values, masked or not, in C order, as vectors of at most `length`. Each is valid until the next."""
        block: Any
        for block in np.nditer(self.data, ["external_loop", "buffered", "zerosize_ok"], order="C", buffersize=length):
            yield self.widen(block)

    def number(self) -> int | float:
        """The one element. An integer stays exact."""
        if self.data.size != 1 or self.mask is not None:
            found = "a masked one" if self.data.size == 1 else f"shape {self.shape}"
            raise ValueError(f"expected one element, got {found}")
        element = self.widen().reshape(())
        return float(element) if element.dtype.kind == "f" else int(element)


@functools.cache
def values_by_pattern(dtype: np.dtype[Any]) -> NDArray[np.float32]:
    """The value of each bit pattern of an 8- or 16-bit type."""
    with np.errstate(invalid="ignore"):
        return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype).astype(np.float32)


def warn_of_fallback(name: str, cause: str) -> None:
    """Say that a device's kernel cannot be used."""
    warn_of_loss(
        f"the {name.capitalize()} kernel cannot be used ({cause.strip()[:500]}). Torch's own operations measure the "
        f"tensors that it cannot, with the same results but more slowly. {VARIABLE}=torch chooses them for all, "
        "without this warning"
    )
