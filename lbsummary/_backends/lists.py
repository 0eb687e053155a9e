"""The backend for lists that hold the arrays of other libraries, such as JAX arrays or torch tensors.

NumPy would gather those, take every rank's copy for a shard, and leave a tensor's storage unable to be resized.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._kernels import Array
from . import numpy
from .interface import Backend, Shard, Spread


class ListBackend:
    """The Backend for nested lists in which some item belongs to one of the `libraries`."""

    def __init__(self, libraries: Sequence[Backend]) -> None:
        self._libraries = libraries

    def backend_of(self, value: object) -> Backend:
        """The backend for any value, be it a list or an item of one. NumPy's takes whatever no other does."""
        for library in self._libraries:
            if library.takes(value):
                return library
        return self if self.takes(value) else numpy

    def takes(self, value: Any, depth: int = 0) -> bool:
        if not isinstance(value, numpy.LISTS) or numpy.holds_only_numbers(value, depth):
            return False
        return any(
            any(library.takes(item) for library in self._libraries) or self.takes(item, depth + 1) for item in value
        )

    def shards(self, value: Any, magnitudes: bool = False) -> list[Shard]:
        _shape_of(value)
        return [shard for item in value for shard in self.backend_of(item).shards(item, magnitudes)]

    def local(self, value: Any, magnitudes: bool = False) -> numpy.HostShard:
        parts = [self.backend_of(item).local(item, magnitudes) for item in value]
        stacked = numpy.local([_with_mask(part.fetched()) for part in parts]).on_host()
        return numpy.HostShard(stacked, any(part.owned for part in parts))

    def spreads(self, value: Any) -> list[Spread]:
        return [spread for item in value for spread in self.backend_of(item).spreads(item)]


def _shape_of(value: Any) -> tuple[int, ...]:
    if not isinstance(value, numpy.LISTS):
        return tuple(np.shape(value))
    shapes = set(map(_shape_of, value))
    if len(shapes) > 1:
        raise ValueError(numpy.RAGGED)
    return (len(value), *next(iter(shapes), ()))


def _with_mask(array: Array) -> Any:
    values = array.widen()
    return values if array.mask is None else np.ma.array(values, mask=array.mask)
