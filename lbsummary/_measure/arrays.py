"""The one conversion from what users pass to a NumPy view of it."""

from __future__ import annotations

import functools
import numbers
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import tensors

_LISTS = (list, tuple, deque)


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


def as_array(value: Any) -> Array:
    """Raises TypeError or ValueError with the cause, unless `value` is a tensor of real numbers."""
    if isinstance(value, Array):
        return value
    if tensors.is_tensor(value):
        tensor = tensors.local_share(value).tensor
        try:
            data, pattern_values = tensors.to_numpy(tensor)
        except RuntimeError as error:  # Inside torch.vmap, or a subclass without plain storage.
            raise TypeError(f"this tensor does not give its values ({error})") from error
        return Array(data, str(tensor.dtype).removeprefix("torch."), pattern_values)
    data, mask = (value, None) if type(value) is np.ndarray else (_to_ndarray(value), _mask_of(value))
    dtype = data.dtype
    if _is_extension_type(dtype):
        patterns = data.view(np.dtype(f"u{dtype.itemsize}").newbyteorder(dtype.byteorder))
        return Array(patterns, dtype.name, values_by_pattern(dtype.newbyteorder("=")), mask)
    if dtype.kind not in "biuf":
        cause = {"c": "complex numbers", "U": "strings", "S": "bytes"}.get(dtype.kind, f"values of type {dtype}")
        raise TypeError(f"expected real numbers, got {cause}")
    return Array(data, _type_name(dtype), None, mask)


def as_number(value: object) -> int | float:
    """The one element of `value`. An integer stays exact."""
    if type(value) is float or (type(value) is int and abs(value) < 2**1023):
        return value
    array = as_array(value)
    if array.data.size != 1 or array.mask is not None:
        found = "a masked one" if array.data.size == 1 else f"shape {array.shape}"
        raise ValueError(f"expected one element, got {found}")
    element = array.widen().reshape(())
    return float(element) if element.dtype.kind == "f" else int(element)


@functools.cache
def values_by_pattern(dtype: np.dtype[Any]) -> NDArray[np.float32]:
    """The value of each bit pattern of an 8- or 16-bit type."""
    with np.errstate(invalid="ignore"):
        return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype).astype(np.float32)


@functools.cache
def _type_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy takes microseconds to spell it.


def _is_extension_type(dtype: np.dtype[Any]) -> bool:
    return dtype.itemsize <= 2 and dtype.type.__module__.startswith("ml_dtypes")


def _to_ndarray(value: Any) -> NDArray[Any]:
    if isinstance(value, _LISTS):
        return _from_nested_lists(value)
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    data = np.asarray(value)
    return _from_objects(data) if data.dtype == object else data


def _mask_of(value: Any) -> NDArray[np.bool_] | None:
    """NumPy drops the masks of arrays in a list."""
    if isinstance(value, np.ndarray):
        return np.ma.getmaskarray(value) if hasattr(value, "mask") and np.ma.is_masked(value) else None
    if not isinstance(value, _LISTS) or not any(issubclass(t, (np.ndarray, *_LISTS)) for t in set(map(type, value))):
        return None
    masks = [_mask_of(item) for item in value]
    shape = next((mask.shape for mask in masks if mask is not None), None)
    return None if shape is None else np.stack([np.zeros(shape, bool) if mask is None else mask for mask in masks])


def _from_nested_lists(items: Sequence[Any]) -> NDArray[Any]:
    try:
        try:
            data = np.asarray(items)
        except (RuntimeError, TypeError):  # Tensors that need grad, or of a type that NumPy lacks.
            data = np.asarray([as_array(item).widen() for item in items])
    except ValueError as error:
        if "inhomogeneous" not in str(error):
            raise
        raise ValueError("the list is ragged: its rows differ in length") from None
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
