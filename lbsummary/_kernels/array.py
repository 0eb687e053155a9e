"""The form in which the host's kernels take a tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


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
