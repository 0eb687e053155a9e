"""NumPy arrays, and all that NumPy can view or convert: lists, numbers, DLPack and `__array__`."""

from __future__ import annotations

import functools
import numbers
from collections import deque
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._kernels import Array, kernel_for_array, values_by_pattern
from .._stats import Measurement, Need
from .interface import Shard

LISTS = (list, tuple, deque)
RAGGED = "the list is ragged: its rows differ in length"


class HostShard(Shard):
    """Elements in host memory, which are always ready."""

    def __init__(self, array: Array, owned: bool = True, position: str = "") -> None:
        self._array, self.owned, self.position = array, owned, position
        self.shape, self.type_name = array.data.shape, array.type_name

    def measure(self, need: Need) -> Measurement:
        return kernel_for_array(self._array).measure(self._array, need)

    def on_host(self) -> Array:
        return self._array

    def head(self, rows: int) -> HostShard:
        return HostShard(self._array.view(lambda data: data[:rows]))


def takes(_value: object) -> bool:
    return True


def shards(value: Any) -> list[Shard]:
    return [local(value)]


def local(value: Any) -> HostShard:
    return HostShard(value if isinstance(value, Array) else _view(value))


def _view(value: Any) -> Array:
    data, mask = (value, None) if type(value) is np.ndarray else (_to_ndarray(value), _mask_of(value))
    dtype = data.dtype
    if _is_extension_type(dtype):
        patterns = data.view(np.dtype(f"u{dtype.itemsize}").newbyteorder(dtype.byteorder))
        return Array(patterns, dtype.name, values_by_pattern(dtype.newbyteorder("=")), mask)
    if dtype.kind not in "biuf":
        cause = {"c": "complex numbers", "U": "strings", "S": "bytes"}.get(dtype.kind, f"values of type {dtype}")
        raise TypeError(f"expected real numbers, got {cause}")
    return Array(data, _type_name(dtype), None, mask)


@functools.cache
def _type_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy takes microseconds to spell it.


def _is_extension_type(dtype: np.dtype[Any]) -> bool:
    return dtype.itemsize <= 2 and dtype.type.__module__.startswith("ml_dtypes")


def _to_ndarray(value: Any) -> NDArray[Any]:
    if isinstance(value, LISTS):
        return _from_nested_lists(value)
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    data = np.asarray(value)
    return _from_objects(data) if data.dtype == object else data


def _mask_of(value: Any) -> NDArray[np.bool_] | None:
    """NumPy drops the masks of arrays in a list."""
    if isinstance(value, np.ndarray):
        return np.ma.getmaskarray(value) if hasattr(value, "mask") and np.ma.is_masked(value) else None
    if not isinstance(value, LISTS) or not any(issubclass(t, (np.ndarray, *LISTS)) for t in set(map(type, value))):
        return None
    masks = [_mask_of(item) for item in value]
    shape = next((mask.shape for mask in masks if mask is not None), None)
    return None if shape is None else np.stack([np.zeros(shape, bool) if mask is None else mask for mask in masks])


def _from_nested_lists(items: Sequence[Any]) -> NDArray[Any]:
    try:
        data = np.asarray(items)
    except ValueError as error:
        if "inhomogeneous" not in str(error):
            raise
        raise ValueError(RAGGED) from None
    return _from_objects(data) if data.dtype == object else data


def _from_objects(data: NDArray[Any]) -> NDArray[np.float64]:
    """Python's own numbers: integers past 64 bits, fractions, decimals."""
    for item in data.flat:
        if not isinstance(item, numbers.Real | Decimal):
            raise TypeError(f"expected real numbers, got {type(item).__name__}")
    try:
        return data.astype(np.float64)
    except OverflowError:
        raise ValueError("a number is too large for float64") from None
