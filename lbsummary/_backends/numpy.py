"""The backend for NumPy arrays, and all that NumPy can view or convert: lists, numbers, DLPack and `__array__`."""

from __future__ import annotations

import functools
import numbers
from collections import deque
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._kernels import Array, host_kernel, values_by_pattern
from .._stats import Measurement, Need
from .interface import COMPLEX_REMEDY, Shard, Spread

LISTS = (list, tuple, deque)
_MOST_AXES = 64  # NumPy's limit.
RAGGED = "the list is ragged: its rows differ in length"


class HostShard(Shard):
    """A shard in host memory, which is always ready."""

    def __init__(self, array: Array, owned: bool = True, position: str = "") -> None:
        self._array, self.owned, self.position = array, owned, position
        self.shape, self.type_name = array.data.shape, array.type_name

    def measure(self, need: Need) -> Measurement:
        return host_kernel().measure(self._array, need)

    def on_host(self) -> Array:
        return self._array

    def head(self, rows: int) -> HostShard:
        return HostShard(self._array.view(lambda data: data[:rows]))


def takes(_value: object) -> bool:
    return True


def shards(value: Any, magnitudes: bool = False) -> list[Shard]:
    return [local(value, magnitudes)]


def local(value: Any, magnitudes: bool = False) -> HostShard:
    return HostShard(value if isinstance(value, Array) else _view(value, magnitudes))


def spreads(_value: Any) -> list[Spread]:
    return []


def _view(value: Any, magnitudes: bool) -> Array:
    data, mask = _data_and_mask(value)
    if data.dtype == object:
        data = _from_objects(data, mask)
    if data.dtype.kind == "c":
        if not magnitudes:
            raise TypeError(f"expected real numbers, got complex ones: {COMPLEX_REMEDY}")
        with np.errstate(all="ignore"):  # In float64, as a finite complex64's magnitude may overflow float32.
            data = np.asarray(np.hypot(data.real, data.imag, dtype=np.float64))
    dtype = data.dtype
    if _is_extension_type(dtype):
        patterns = data.view(np.dtype(f"u{dtype.itemsize}").newbyteorder(dtype.byteorder))
        return Array(patterns, dtype.name, values_by_pattern(dtype.newbyteorder("=")), mask)
    if dtype.kind not in "biuf":
        cause = {"U": "strings", "S": "bytes"}.get(dtype.kind, f"values of type {dtype}")
        raise TypeError(f"expected real numbers, got {cause}")
    return Array(data, _type_name(dtype), None, mask)


@functools.cache
def _type_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy takes microseconds to spell it.


def _is_extension_type(dtype: np.dtype[Any]) -> bool:
    return dtype.itemsize <= 2 and dtype.type.__module__.startswith("ml_dtypes")


def _data_and_mask(value: Any, depth: int = 0) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
    """The elements, and which of them are masked, if any are. `np.asarray` alone would drop every mask."""
    if type(value) is np.ndarray:
        return value, None
    if isinstance(value, LISTS):
        return _stacked(value, depth)
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value), None
    if hasattr(type(value), "__dask_graph__") and value.__dask_graph__() is not None:
        value = value.compute()
    converted = np.asanyarray(value)  # A netCDF4 variable, for one, converts to a masked array.
    data, mask = np.asarray(converted), np.ma.getmask(converted)
    if mask is np.ma.nomask:  # A wrapper, such as a Pint quantity, converts to the bare data and offers the mask apart.
        mask = np.ma.getmask(value)
    is_mask = isinstance(mask, np.ndarray | np.bool_) and mask.dtype == bool and mask.shape in (data.shape, ())
    if not (is_mask and mask.any()):
        return data, None
    return data, np.broadcast_to(mask, data.shape)


def _stacked(items: Sequence[Any], depth: int) -> tuple[NDArray[Any], NDArray[np.bool_] | None]:
    masks: Sequence[NDArray[np.bool_] | None] = ()
    if not holds_only_numbers(items, depth):
        parts, masks = zip(*[_data_and_mask(item, depth + 1) for item in items], strict=True)
        items = [part if part.ndim else part[()] for part in parts]  # NumPy would nest an array of one object.
    try:
        data = np.asarray(items)
    except ValueError as error:
        if "inhomogeneous" not in str(error):
            raise
        raise ValueError(RAGGED) from None
    if all(mask is None for mask in masks):
        return data, None
    return data, np.stack([np.zeros(data.shape[1:], bool) if mask is None else mask for mask in masks])


def holds_only_numbers(items: Sequence[Any], depth: int) -> bool:
    """Whether a list has no item to look into. Raises ValueError at a `depth` that shows a list to hold itself."""
    if depth > _MOST_AXES:
        raise ValueError(f"the lists are nested deeper than the limit of {_MOST_AXES}")
    return all(issubclass(kind, float | int | complex | np.generic) for kind in set(map(type, items)))


def _from_objects(data: NDArray[Any], mask: NDArray[np.bool_] | None) -> NDArray[Any]:
    """Python's own numbers: integers past 64 bits, fractions, decimals. A masked element may be anything."""
    data = data if mask is None else np.where(mask, 0, data)
    for item in data.flat:
        if not isinstance(item, numbers.Complex | Decimal):
            raise TypeError(f"expected real numbers, got {type(item).__name__}")
    is_real = all(isinstance(item, numbers.Real | Decimal) for item in data.flat)
    try:
        return data.astype(np.float64 if is_real else np.complex128)
    except OverflowError:
        raise ValueError("a number is too large for float64") from None
