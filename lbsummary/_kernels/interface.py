"""What a kernel is, and how it returns a result that a device is still computing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

from .._stats import Measurement, Need

Value = TypeVar("Value")
Value_co = TypeVar("Value_co", covariant=True)
Other = TypeVar("Other")
Elements_contra = TypeVar("Elements_contra", contravariant=True)


class Later(Generic[Value_co]):
    """A result that is not ready yet. `fetch()` waits for it, on any thread and as often as wanted.

    `size` is about the bytes that are held until then.
    """

    __slots__ = ("fetch", "size")

    def __init__(self, fetch: Callable[[], Value_co], size: int) -> None:
        self.fetch, self.size = fetch, size


Soon: TypeAlias = Value | Later[Value]


class Kernel(Protocol[Elements_contra]):
    """Measures one dense tensor. All kernels give the same histogram, and the same moments up to float64 rounding."""

    name: str

    def measure(self, elements: Elements_contra, need: Need, /) -> Soon[Measurement]:
        """Never waits for a device, and keeps no reference to `elements`."""


def resolved(soon: Soon[Value]) -> Value:
    """The result, once it is there."""
    return soon.fetch() if isinstance(soon, Later) else soon


def then(soon: Soon[Value], change: Callable[[Value], Other]) -> Soon[Other]:
    """`change` of the result: now if that is ready, else when it is fetched."""
    if isinstance(soon, Later):
        return Later(lambda: change(soon.fetch()), soon.size)
    return change(soon)


def together(parts: Sequence[Soon[Any]]) -> Soon[Sequence[Any]]:
    """All these results, ready as soon as the last one is."""
    sizes = [part.size for part in parts if isinstance(part, Later)]
    return Later(lambda: [resolved(part) for part in parts], sum(sizes)) if sizes else parts
